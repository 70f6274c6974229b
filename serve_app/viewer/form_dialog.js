// The behavior that the upload, edit and remove dialogs share.

import { $, handleEvent } from "./dom.js";
import { formatError } from "./errors.js";

// Awaits `submit(submitter)` when the form is submitted, and shows what it throws. The dialog cannot be closed or
// submitted again meanwhile. Returns a function that resets the form and opens the dialog with a title.
export function attachFormDialog(dialog, submit) {
  const [form, errorText] = [dialog.querySelector("form"), dialog.querySelector(".error")];
  const isBusy = () => form.ariaBusy === "true";

  form.querySelector(".fields")?.append($("scene-fields").content.cloneNode(true));
  form.addEventListener("input", () => (errorText.textContent = ""));
  form.querySelector(".cancel").addEventListener("click", () => isBusy() || dialog.close());
  dialog.addEventListener("cancel", (event) => isBusy() && event.preventDefault());
  handleEvent(form, "submit", async ({ submitter }) => {
    if (isBusy()) return;
    [form.ariaBusy, errorText.textContent] = ["true", ""];
    try {
      await submit(submitter);
    } catch (error) {
      errorText.textContent = formatError(error, form);
    } finally {
      form.ariaBusy = "false";
    }
  });

  return (title) => {
    form.reset();
    errorText.textContent = "";
    form.querySelector("h2").textContent = title;
    dialog.showModal();
  };
}

// Returns the `scene_id` and the conventions that are set. Throws if the id cannot be one segment of a URL's path.
export function readSceneFields(form) {
  const fields = Object.fromEntries([...new FormData(form)].filter(([, value]) => value.trim()));
  if (!fields.scene_id) throw new Error("Enter a name under “Scene id”.");
  if (/\/|^\.\.?$/.test(fields.scene_id)) throw new Error("“Scene id” cannot contain a slash, or be “.” or “..”.");
  return fields;
}
