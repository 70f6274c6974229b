// The HTTP client. The API key is stored only in memory.

export const STATUS = {
  unauthorized: 401,
  notFound: 404,
  preconditionFailed: 412,
  contentTooLarge: 413,
  unprocessableContent: 422,
};

let apiKey = "";

export function setApiKey(value) {
  // A header is a byte string, and the server hashes the key's UTF-8 bytes.
  apiKey = String.fromCharCode(...new TextEncoder().encode(value.trim()));
}

export const getScenePath = (sceneId) => `scenes/${encodeURIComponent(sceneId)}`;

// Sends a Blob unchanged and any other `body` as JSON. Throws an Error, with `status` and `parts` set
// if the server responded.
export async function callApi(method, path, body, extraHeaders = {}) {
  const isJson = body !== undefined && !(body instanceof Blob);
  const headers = {
    ...extraHeaders,
    ...(apiKey && { Authorization: `Bearer ${apiKey}` }),
    ...(isJson && { "Content-Type": "application/json" }),
  };
  const options = { method, headers, body: isJson ? JSON.stringify(body) : body };
  const response = await fetch(`v1/${path}`, options).catch(() => {
    throw new Error("Cannot connect to the server.");
  });
  const content = await response.json().catch(() => ({}));
  if (!response.ok) {
    const { status } = response;
    const message = content.error ?? `The server responded with status ${status}.`;
    throw Object.assign(new Error(message), { status, parts: content.parts });
  }
  return content;
}
