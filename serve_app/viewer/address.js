// The page's URL, which holds everything that determines a result. The API key is never part of it.

const DEFAULT_HEADING = 90;

export function readAddress() {
  const parameters = new URLSearchParams(location.search);
  const [task, heading] = [parameters.get("task"), Number.parseFloat(parameters.get("heading"))];
  return {
    sceneId: parameters.get("scene"),
    text: parameters.get("text") ?? "",
    task: ["ground", "ask"].includes(task) ? task : "", // empty if the server chooses it
    heading: Number.isFinite(heading) ? heading : DEFAULT_HEADING,
    usesHeading: parameters.get("from_view") !== "off",
    position: parameters.get("position") ?? "",
  };
}

// Takes the fields that `readAddress` returns. `mode` is "push" to add a history entry, or "replace".
export function writeAddress({ sceneId, text, task, heading, usesHeading, position }, mode) {
  const fields = {
    scene: sceneId,
    text,
    task,
    heading: text || heading !== DEFAULT_HEADING ? String(heading) : "",
    from_view: usesHeading ? "" : "off",
    position,
  };
  const url = new URL(location);
  url.search = new URLSearchParams(Object.entries(fields).filter(([, value]) => value));
  if (url.href !== location.href) history[`${mode}State`](null, "", url);
  document.title = [text, sceneId, "gevlm"].filter(Boolean).join(" · ");
}
