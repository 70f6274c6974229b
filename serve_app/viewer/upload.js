// The upload dialog. A file is sent only when the form is submitted, and replaces a scene only when that is confirmed.

import { callApi, getScenePath, STATUS } from "./api.js";
import { $, handleEvent } from "./dom.js";
import { attachFormDialog, readSceneFields } from "./form_dialog.js";
import { showError } from "./requests.js";

const MAX_NAME_LENGTH = 190; // the API's limit of 200, less a suffix such as "-2"

const truncateName = (name) => [...name].slice(-MAX_NAME_LENGTH).join("");

function showConflict(question) {
  $("conflict-question").textContent = question;
  $("keep-both").hidden = $("replace").hidden = !question;
  $("upload").hidden = Boolean(question);
}

// Sends the file's bytes unchanged. Tries `id-2`, `id-3` and so on if `action` is "keep-both".
async function sendFile(file, { scene_id: id, ...conventions }, action) {
  const query = new URLSearchParams({ name: truncateName(file.name), ...conventions });
  const headers = action === "replace" ? {} : { "If-None-Match": "*" };
  const putScene = (sceneId) => callApi("PUT", `${getScenePath(sceneId)}/file?${query}`, file, headers);
  if (action !== "keep-both") return putScene(id);
  for (let suffix = 2; ; suffix++) {
    try {
      return await putScene(`${truncateName(id)}-${suffix}`);
    } catch (error) {
      if (error.status !== STATUS.preconditionFailed) throw error;
    }
  }
}

// Handles the upload button and files that are dropped on the page. `onUploaded` receives the server's response.
export function attachUploadDialog(onUploaded) {
  const form = $("upload-form");
  let file;

  const openDialog = attachFormDialog($("upload-dialog"), async (submitter) => {
    const fields = readSceneFields(form);
    try {
      onUploaded(await sendFile(file, fields, submitter?.id));
      $("upload-dialog").close();
    } catch (error) {
      if (error.status !== STATUS.preconditionFailed) throw error;
      showConflict(`A different scene named “${fields.scene_id}” exists.`);
      $("keep-both").focus();
    }
  });

  // An open dialog keeps its file and what was entered.
  function selectFiles(files) {
    if (!files.length || document.querySelector("dialog[open]")) return;
    if (files.length > 1) return showError("Nothing was uploaded. Drop one file at a time.");
    [file] = files;
    showConflict("");
    openDialog(`Upload ${file.name}`);
    form.elements.scene_id.value = truncateName(file.name.replace(/(?<=[^.])\.[^.]*$/, ""));
  }

  for (const select of form.querySelectorAll("select")) select.prepend(new Option("unspecified", "", true, true));
  form.addEventListener("input", () => showConflict(""));
  handleEvent($("choose-file"), "click", () => $("file").click());
  handleEvent($("file"), "change", ({ target }) => {
    selectFiles(target.files);
    target.value = ""; // so that selecting the same file again fires another change event
  });
  handleEvent(document, "dragover", () => {});
  handleEvent(document, "drop", ({ dataTransfer }) => selectFiles(dataTransfer.files));
}
