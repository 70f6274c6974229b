// The dialog that lists and searches the scenes. Uploads come first.

import { $, createElement, handleEvent } from "./dom.js";
import { formatCount } from "./formatting.js";

const MAX_ROWS_PER_GROUP = 50;
const FOCUS_STEP_BY_KEY = { ArrowDown: 1, ArrowUp: -1 };

const collator = new Intl.Collator("en", { numeric: true });

// Returns the scenes whose id contains every word of `searchText`. An exact match comes first.
function searchScenes(scenes, searchText) {
  const words = searchText.toLowerCase().split(/\s+/);
  const isExact = (scene) => scene.scene_id === searchText.trim();
  return scenes
    .filter((scene) => words.every((word) => scene.scene_id.toLowerCase().includes(word)))
    .sort((a, b) => isExact(b) - isExact(a) || b.uploaded - a.uploaded || collator.compare(a.scene_id, b.scene_id));
}

export const getFirstSceneId = (scenes) => searchScenes(scenes, "")[0]?.scene_id;

// Returns a function that opens the dialog with the `scenes` of GET /v1/scenes. `onChoose` receives a scene id.
export function createScenePicker(onChoose) {
  const [dialog, searchInput] = [$("scene-dialog"), $("scene-search")];
  let scenes = [];
  let currentSceneId;

  function chooseScene(id) {
    dialog.close();
    onChoose(id);
  }

  function createRow({ scene_id: id, object_count: objectCount }) {
    const properties = { value: id, ariaCurrent: String(id === currentSceneId), onclick: () => chooseScene(id) };
    return createElement("button", properties, id, createElement("span", {}, formatCount(objectCount, "object")));
  }

  function createGroup([title, group]) {
    const hiddenCount = group.length - MAX_ROWS_PER_GROUP;
    return [
      createElement("h3", {}, `${title} (${group.length.toLocaleString("en")})`),
      ...group.slice(0, MAX_ROWS_PER_GROUP).map(createRow),
      createElement("p", { className: "hint" }, hiddenCount > 0 ? `Search to see ${formatCount(hiddenCount, "more scene")}.` : ""),
    ];
  }

  function showMatches() {
    const groups = Map.groupBy(searchScenes(scenes, searchInput.value), (scene) => (scene.uploaded ? "Uploaded" : "Imported"));
    const elements = groups.size ? [...groups].flatMap(createGroup) : [createElement("p", {}, "No scene matches.")];
    $("scene-list").replaceChildren(...elements);
    $("scene-list").scrollTo(0, 0);
  }

  searchInput.addEventListener("input", showMatches);
  handleEvent($("scene-form"), "submit", () => $("scene-list").querySelector("button")?.click());
  dialog.querySelector(".cancel").addEventListener("click", () => dialog.close());
  dialog.addEventListener("keydown", (event) => {
    if (!(event.key in FOCUS_STEP_BY_KEY)) return;
    event.preventDefault();
    const controls = [searchInput, ...$("scene-list").querySelectorAll("button")];
    controls[controls.indexOf(document.activeElement) + FOCUS_STEP_BY_KEY[event.key]]?.focus();
  });

  return (sceneSummaries, sceneId) => {
    [scenes, currentSceneId, searchInput.value] = [sceneSummaries, sceneId, ""];
    showMatches();
    dialog.showModal();
  };
}
