// Renaming, correction and removal of an uploaded scene. A change reads the stored rows and writes them back.

import { callApi, getScenePath, STATUS } from "./api.js";
import { $ } from "./dom.js";
import { attachFormDialog, readSceneFields } from "./form_dialog.js";

export const fetchTable = (sceneId) => callApi("GET", getScenePath(sceneId));

export async function saveLabel(sceneId, objectId, label) {
  if (!label) throw new Error("Enter a name under “Label”.");
  const table = await fetchTable(sceneId);
  const row = table.objects.find((object) => object.object_id === objectId);
  if (!row) throw new Error("The scene was replaced, and no longer has this object. Open it again under “Scene”.");
  row.label = label;
  return callApi("PUT", getScenePath(sceneId), table);
}

// A renamed scene is written before the old one is removed, so a failure loses nothing.
async function saveFields(sceneId, changedFields) {
  const table = { ...(await fetchTable(sceneId)), ...changedFields };
  if (table.scene_id === sceneId) return callApi("PUT", getScenePath(sceneId), table);
  await callApi("PUT", getScenePath(table.scene_id), table, { "If-None-Match": "*" }).catch((error) => {
    if (error.status !== STATUS.preconditionFailed) throw error;
    throw new Error(`A different scene named “${table.scene_id}” exists. Choose another “Scene id”.`);
  });
  await callApi("DELETE", getScenePath(sceneId));
}

// Returns a function that opens the dialog for a result of `fetchTable`. `onSaved` receives the fields that changed.
export function createEditDialog({ onSaved, onRemoved }) {
  const form = $("edit-form");
  let table;

  const openEditDialog = attachFormDialog($("edit-dialog"), async () => {
    const changes = Object.entries(readSceneFields(form)).filter(([name, value]) => value !== table[name]);
    if (changes.length) {
      await saveFields(table.scene_id, Object.fromEntries(changes));
      onSaved(Object.fromEntries(changes));
    }
    $("edit-dialog").close();
  });
  const openRemoveDialog = attachFormDialog($("remove-dialog"), async () => {
    await callApi("DELETE", getScenePath(table.scene_id));
    $("remove-dialog").close();
    $("edit-dialog").close();
    onRemoved(table.scene_id);
  });
  $("remove").addEventListener("click", () => openRemoveDialog(`Remove “${table.scene_id}”?`));

  return (storedTable) => {
    table = storedTable;
    openEditDialog(`Edit ${table.scene_id}`);
    for (const control of form.querySelectorAll("[name]")) control.value = table[control.name];
  };
}
