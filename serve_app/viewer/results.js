// The result panel, and the highlights that correspond to it.

import { $, createElement } from "./dom.js";
import { formatCropUrl, formatObject } from "./formatting.js";

const MAX_LISTED_OBJECTS = 20;
const MAX_NAMED_MATCHES = 4;
const MIN_RUNNER_UP_PROBABILITY = 0.02;

const formatProbability = (probability) => `${(100 * probability).toFixed(1)}%`;

function formatPose({ distance, bearing }, units) {
  if (distance === undefined) return "";
  return `distance ${distance.toFixed(2)} ${units}${bearing === undefined ? "" : `, bearing ${Math.round(bearing)}°`}`;
}

function formatMatches(matches, scene) {
  const names = matches.slice(0, MAX_NAMED_MATCHES).map((id) => {
    return formatObject(scene.boxes.find((box) => box.id === id) ?? { label: "object", id });
  });
  return names.join(", ") + (matches.length > names.length ? ` and ${matches.length - names.length} more` : "");
}

export class ResultPanel {
  #renderer;
  #onObjectClick;
  #highlights = new Map();

  constructor(renderer, onObjectClick) {
    this.#renderer = renderer;
    this.#onObjectClick = onObjectClick;
  }

  // Shows a message with no objects.
  showSummary(summary = "", reason = null) {
    $("summary").textContent = summary;
    $("reason").textContent = reason ? `Reason: ${reason}` : "";
    $("candidates").replaceChildren();
    $("landmarks").replaceChildren();
    $("panel").scrollTo(0, 0);
    this.#renderer.setHighlights((this.#highlights = new Map()));
    this.#markTask(null);
  }

  showGrounding({ objects, matches, status, reason, landmarks }, scene) {
    const names = formatMatches(matches, scene);
    const summaries = { found: `Found: ${names}`, ambiguous: `Ambiguous: ${names}`, none: "No object matches." };
    this.showSummary(summaries[status], reason);
    for (const object of objects) {
      const isRunnerUp = object.probability >= MIN_RUNNER_UP_PROBABILITY;
      const role = matches.includes(object.id) ? "answer" : isRunnerUp ? "runner-up" : "";
      if (status === "none" && !role) continue;
      this.#appendObject("candidates", object, role, formatProbability(object.probability), scene);
    }
    landmarks.forEach((landmark) => this.#appendObject("landmarks", landmark, "landmark", "landmark", scene));
    matches.forEach((id) => this.#highlights.set(id, "answer"));
    this.#markTask("ground");
  }

  showAnswer({ text, objects, confidence, reason }, scene) {
    this.showSummary(`Answer: ${text}`, reason);
    for (const object of objects.slice(0, MAX_LISTED_OBJECTS)) {
      this.#appendObject("candidates", object, "answer", formatProbability(confidence), scene);
    }
    objects.forEach(({ id }) => this.#highlights.set(id, "answer"));
    this.#markTask("ask");
  }

  highlightSelection(id) {
    this.#renderer.setHighlights(new Map([[id, "selected"], ...this.#highlights]));
  }

  #markTask(task) {
    for (const button of [$("find"), $("ask")]) button.ariaCurrent = String(button.value === task);
  }

  #appendObject(listId, object, role, detail, { units, boxes }) {
    if (role) this.#highlights.set(object.id, role);
    const name = createElement("div", {}, formatObject(object), createElement("small", {}, formatPose(object, units)));
    const properties = { className: `swatch ${role}`, title: `id ${object.id}`, onclick: () => this.#onObjectClick(object) };
    const button = createElement("button", properties, name, createElement("span", {}, detail));
    const crop = role && boxes.find((box) => box.id === object.id)?.crop;
    if (crop) button.prepend(createElement("img", { src: formatCropUrl(crop), alt: "" }));
    $(listId).append(createElement("li", {}, button));
  }
}
