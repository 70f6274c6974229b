// The viewer's state, and the event handlers that change it.

import { readAddress, writeAddress } from "./address.js";
import { callApi, getScenePath, setApiKey, STATUS } from "./api.js";
import { attachControls } from "./controls.js";
import { convertHeading, convertPointToFile, convertPositionToFloor, formatFloorAxes, isTilted, parsePosition } from "./coordinates.js";
import { $, createElement, handleEvent } from "./dom.js";
import { createEditDialog, fetchTable, saveLabel } from "./editing.js";
import { formatCount, formatCropUrl, formatObject, isLongId } from "./formatting.js";
import { SceneRenderer } from "./renderer.js";
import { discardRequest, runRequest, showError } from "./requests.js";
import { ResultPanel } from "./results.js";
import { createScenePicker, getFirstSceneId } from "./scene_picker.js";
import { attachUploadDialog } from "./upload.js";

const ROTATION_DEBOUNCE_MS = 120;

const renderer = new SceneRenderer($("canvas"));
const results = new ResultPanel(renderer, selectObject);
let scene = null; // { id, ...the response of GET /v1/scenes/ID/view }
let query = null; // { text, task, detectedTask }; `task` is empty unless Find or Ask chose it
let headingTasks = []; // the tasks for which the model accepts a heading
let sceneSwitch = null; // resolves when the latest switch has succeeded or failed
let rotationTimer;

const getHeading = () => Number($("heading").value);
const getHeadingForTask = (task) => ($("use-heading").checked && headingTasks.includes(task) ? getHeading() : null);
const getSelectedBox = () => scene.boxes[$("object").selectedIndex];
const fetchSceneList = () => runRequest("sceneList", async () => (await callApi("GET", "scenes")).scenes);

async function initializePage() {
  const model = await runRequest("model", () => callApi("GET", "model"));
  if (!model) return;
  headingTasks = model.capabilities.heading_tasks;
  $("key-form").hidden = true;
  sceneSwitch = restoreAddress();
}

// Opens the first scene if the address names none.
async function restoreAddress() {
  const address = readAddress();
  clearTimeout(rotationTimer);
  ["sceneList", "scene", "query"].forEach(discardRequest);
  if (address.sceneId) $("text").value = address.text;
  const scenes = address.sceneId ? [] : await fetchSceneList();
  if (!scenes) return;
  const id = address.sceneId || getFirstSceneId(scenes);
  if (!id) return closeScene("There are no scenes yet. Press “Upload…”, or drop a file on the page.");
  if (id !== scene?.id && !(await loadScene(id, { onError: closeScene }))) return;
  query = address.text ? { text: address.text, task: address.task } : null;
  $("heading").value = address.heading;
  $("use-heading").checked = address.usesHeading;
  $("position").value = address.position;
  updatePage("replace");
}

// Returns whether it succeeded. Otherwise the current scene stays open.
async function loadScene(id, { notes = [], keepCamera = false, onError } = {}) {
  const fetchView = () =>
    callApi("GET", `${getScenePath(id)}/view`).catch((error) => {
      if (![STATUS.notFound, STATUS.unprocessableContent].includes(error.status)) throw error;
      throw new Error(`There is no scene “${id}”. It may have been renamed or removed. Choose another above.`);
    });
  const view = await runRequest("scene", fetchView, onError);
  if (view) showScene({ id, ...view }, { notes, keepCamera });
  return Boolean(view);
}

function showScene(nextScene, { notes = [], keepCamera = false } = {}) {
  ["query", "caption"].forEach(discardRequest);
  scene = nextScene;
  const view = scene ?? { boxes: [], points: [] };
  renderer.setView(view, { keepCamera });
  $("scene-name").textContent = scene?.id ?? "Choose a scene";
  $("edit").hidden = $("label-form").hidden = !scene?.uploaded;
  $("object-panel").hidden = !scene;
  $("position").placeholder = formatFloorAxes(scene);
  $("object").replaceChildren(...view.boxes.map((box) => new Option(formatObject(box))));
  $("notes").replaceChildren(...notes.map((note) => createElement("li", {}, note)));
  if (scene) showObjectDetails();
}

function closeScene(summary) {
  query = null;
  showScene(null);
  renderer.setSpeakerPosition(null);
  results.showSummary(summary);
}

async function switchScene(id, options) {
  if (!(await loadScene(id, options))) return;
  [query, $("position").value] = [null, ""];
  updatePage("push");
}

function saveAddress(historyMode) {
  const [usesHeading, position] = [$("use-heading").checked, $("position").value];
  writeAddress({ ...query, sceneId: scene?.id, heading: getHeading(), usesHeading, position }, historyMode);
}

// Makes the address, the camera, the speaker and the result agree with the controls.
function updatePage(historyMode) {
  if (!scene) return;
  saveAddress(historyMode);
  const position = parsePosition($("position").value);
  renderer.camera.heading = convertHeading(getHeading(), scene);
  renderer.setSpeakerPosition(position && convertPositionToFloor(position, scene));
  showError("");
  if (!query || position === undefined) {
    discardRequest("query");
    results.showSummary(`${scene.id}: ${formatCount(scene.boxes.length, "object")}`);
  }
  const expectedNumbers = isTilted(scene) ? "three numbers (x, y, z)" : `two numbers (${formatFloorAxes(scene)}) or three, such as 1.5, 2`;
  if (position === undefined) showError(`“Position” needs ${expectedNumbers}.`);
  else if (query) runQuery(query, position);
}

async function runQuery(currentQuery, position) {
  const body = { scene_id: scene.id, text: currentQuery.text };
  async function fetchResult() {
    const task = currentQuery.task || (currentQuery.detectedTask ??= (await callApi("POST", "classify", body)).task);
    return { task, response: await callApi("POST", task, { ...body, heading: getHeadingForTask(task), position }) };
  }
  const result = await runRequest("query", fetchResult, () => results.showSummary());
  if (result?.task === "ask") results.showAnswer(result.response, scene);
  else if (result) results.showGrounding(result.response, scene);
}

function showObjectDetails() {
  const { id, label, crop } = getSelectedBox();
  $("crop").replaceChildren(...(crop ? [createElement("img", { src: formatCropUrl(crop), alt: `Photo of ${label}` })] : []));
  $("object-id").textContent = isLongId(id) ? `id ${id}` : "";
  $("caption").textContent = "";
  $("label").value = label;
}

async function selectObject({ id }) {
  $("object").selectedIndex = Math.max(0, scene.boxes.findIndex((box) => box.id === id));
  showObjectDetails();
  results.highlightSelection(id);
  const body = { scene_id: scene.id, object_id: id, heading: getHeadingForTask("caption") };
  const response = await runRequest("caption", () => callApi("POST", "caption", body));
  if (!response) return;
  $("caption").textContent = response.text;
  $("object-panel").scrollIntoView({ block: "nearest" });
}

// A tap has no Shift key, so it places the speaker wherever it hits the floor and no object.
function handleCanvasClick({ offsetX, offsetY, shiftKey, pointerType }) {
  if (!scene) return;
  const [box, point] = [renderer.pickBox(offsetX, offsetY), renderer.pickFloorPoint(offsetX, offsetY)];
  const isFloorTap = pointerType !== "mouse" && (!box || box.isStructure) && point && renderer.isOnFloor(point);
  if (point && (shiftKey || isFloorTap || $("place").ariaPressed === "true")) {
    $("place").ariaPressed = "false";
    $("position").value = convertPointToFile(point, scene).join(", ");
    updatePage("push");
  } else if (box) {
    selectObject(box);
  }
}

const showCameraHeading = () => ($("heading").value = Math.round(convertHeading(renderer.camera.heading, scene)) % 360);

attachControls(renderer, $("canvas"), {
  onClick: handleCanvasClick,
  onHeadingChange() {
    showCameraHeading();
    clearTimeout(rotationTimer);
    const applyHeading = () => ($("use-heading").checked && query ? updatePage : saveAddress)("replace");
    rotationTimer = setTimeout(() => scene && applyHeading(), ROTATION_DEBOUNCE_MS);
  },
});
attachUploadDialog(({ scene_id: id, notes }) => {
  if (scene?.id === id) closeScene(); // the upload replaced it
  sceneSwitch = switchScene(id, { notes });
});
const openScenePicker = createScenePicker((id) => (sceneSwitch = switchScene(id)));
const openEditDialog = createEditDialog({
  async onSaved({ scene_id: id = scene.id, up }) {
    if (up) $("position").value = ""; // it was on the previous floor
    if (await (sceneSwitch = loadScene(id, { onError: closeScene }))) updatePage("replace");
  },
  onRemoved(id) {
    closeScene(`Removed “${id}”. Choose or upload another scene.`);
    saveAddress("replace");
  },
});

handleEvent($("scene"), "click", async () => {
  const scenes = await fetchSceneList();
  if (scenes) openScenePicker(scenes, scene?.id);
});
handleEvent($("edit"), "click", async () => {
  const table = await runRequest("table", () => fetchTable(scene.id));
  if (table) openEditDialog(table);
});
handleEvent($("text-form"), "submit", async ({ submitter }) => {
  await sceneSwitch; // so that the query uses the selected scene
  if (!scene) return showError("Choose or upload a scene first.");
  if (matchMedia("(pointer: coarse)").matches) $("text").blur(); // the on-screen keyboard would cover the answer
  query = { text: $("text").value, task: submitter?.value };
  updatePage("push");
});
handleEvent($("caption-form"), "submit", () => selectObject(getSelectedBox()));
handleEvent($("object"), "change", () => selectObject(getSelectedBox()));
handleEvent($("label-form"), "submit", async () => {
  const [sceneId, { id }, label] = [scene.id, getSelectedBox(), $("label").value.trim()];
  const isSaved = await runRequest("label", () => saveLabel(sceneId, id, label));
  if (!isSaved || scene?.id !== sceneId || !(await loadScene(sceneId, { keepCamera: true }))) return;
  updatePage("replace");
  selectObject({ id });
});
handleEvent($("key-form"), "submit", () => {
  setApiKey($("key").value);
  initializePage();
});
handleEvent($("heading"), "change", ({ target }) => {
  if (!Number.isFinite(target.valueAsNumber)) showCameraHeading();
  updatePage("replace");
});
handleEvent($("use-heading"), "change", () => updatePage("push"));
handleEvent($("position"), "change", () => updatePage("push"));
handleEvent($("position"), "input", ({ target }) => target.value || updatePage("push")); // its clear button
handleEvent($("place"), "click", ({ target }) => (target.ariaPressed = String(target.ariaPressed !== "true")));
handleEvent($("reset-view"), "click", () => {
  renderer.camera.resetView();
  renderer.requestRedraw();
});
addEventListener("popstate", () => (sceneSwitch = restoreAddress()));
initializePage();
