// Requests whose loading state and errors are shown on the page.

import { STATUS } from "./api.js";
import { $ } from "./dom.js";
import { formatError } from "./errors.js";

const latestRequestIds = new Map(); // by request type, so that a stale response never overwrites a newer one
let pendingRequestCount = 0;

function updateLoadingState(requestCountDelta) {
  pendingRequestCount += requestCountDelta;
  $("loading").hidden = !pendingRequestCount;
  $("result").ariaBusy = String(pendingRequestCount > 0);
}

export function showError(message) {
  $("error").textContent = message;
  if (message) $("panel").scrollTo(0, 0);
}

export const discardRequest = (requestType) => latestRequestIds.delete(requestType);

// Returns the result of `send`, or undefined if it failed or was superseded by another request of `requestType`.
// `onError` runs only in the first case.
export async function runRequest(requestType, send, onError = () => {}) {
  const requestId = Symbol();
  latestRequestIds.set(requestType, requestId);
  updateLoadingState(+1);
  try {
    const response = await send();
    if (latestRequestIds.get(requestType) !== requestId) return;
    showError("");
    return response;
  } catch (error) {
    if (latestRequestIds.get(requestType) !== requestId) return;
    onError();
    showError(formatError(error, document));
    if (error.status === STATUS.unauthorized) {
      $("key-form").hidden = false;
      $("key").focus();
    }
  } finally {
    updateLoadingState(-1);
  }
}
