// Conversion of API errors to sentences that name the page's controls instead of the API's fields.

import { STATUS } from "./api.js";

const VERB_REPLACEMENTS = { "pass ": "choose ", "omit ": "clear ", "Add ": "Also choose " };

function findControl({ name }, container) {
  const selector = `[data-field="${CSS.escape(name)}"]`;
  return container.querySelector(selector) ?? document.querySelector(selector);
}

const isUnset = (control) => (control.type === "checkbox" ? !control.checked : !control.value);

function formatField({ name, value }, container) {
  const control = findControl({ name }, container);
  const label = control?.labels[0];
  const controlName = control?.ariaLabel ?? (label?.querySelector("span") ?? label)?.textContent.trim() ?? name;
  return value === null ? `“${controlName}”` : `“${controlName}: ${value}”`;
}

// Replaces the verb that ends `text`, which precedes a field, with one that suits a control.
const replaceVerb = (text) => text.replace(/\w+ $/, (verb) => VERB_REPLACEMENTS[verb] ?? verb);

// `container` has the controls that set the request's fields.
export function formatError({ status, message, parts }, container) {
  if (status === STATUS.unauthorized) return "The API key is missing or wrong. Enter it under “API key”.";
  if (status === STATUS.contentTooLarge) return message.replace("the body", "The file");
  if (!parts) return message;
  const text = parts.map((part) => (part.name ? formatField(part, container) : replaceVerb(part))).join("");
  const controls = parts.filter((part) => part.name).map((part) => findControl(part, container));
  const hints = controls.filter((control) => control?.dataset.hint && isUnset(control)).map(({ dataset }) => dataset.hint);
  // The API calls the rows of an edited scene "objects".
  return [`${text.replace(/^objects: /, "")}.`, ...hints].join(" ");
}
