// The floor grid, the scale bar and the axes. All three are in the units and axes of the scene's file.

import { computeDotProduct, convertPositionToFloor, getFileAxes, getUnitsPerMetre } from "./coordinates.js";
import { $ } from "./dom.js";

const MIN_GRID_PIXELS = 45;
const FLOOR_AXIS_PIXELS = 25;
const VERTICAL_AXIS_PIXELS = 34;
const AXIS_LABEL_PIXELS = 8; // beside the end of the axis

// Returns the smallest of 1, 2 and 5 times a power of ten that is at least `length`.
function roundLengthUp(length) {
  const exponent = Math.floor(Math.log10(length));
  return [1, 2, 5, 10].map((factor) => Number(`${factor}e${exponent}`)).find((candidate) => candidate >= length);
}

function drawGrid(context, view, projectPoint, stepMetres) {
  const fileOrigin = convertPositionToFloor([0, 0], view);
  context.beginPath();
  view.floorBounds.forEach(([min, max], axis) => {
    const first = fileOrigin[axis] + Math.ceil((min - fileOrigin[axis]) / stepMetres) * stepMetres;
    for (let value = first; value <= max; value += stepMetres) {
      const [start, end] = view.floorBounds[1 - axis].map((bound) => projectPoint(...[bound, bound, 0].with(axis, value)));
      context.moveTo(start[0], start[1]);
      context.lineTo(end[0], end[1]);
    }
  });
  context.strokeStyle = "#dee2e6";
  context.stroke();
}

function drawAxes(view, { rightAxis, upAxis }) {
  getFileAxes(view).forEach((direction, index) => {
    const [line, text] = $("axes").children[index].children;
    const [x, y] = [computeDotProduct(direction, rightAxis), -computeDotProduct(direction, upAxis)];
    // A floor axis can project onto the vertical axis, so the latter is longer, and has its label on the left.
    const isVertical = Math.abs(direction[2]) > Math.SQRT1_2;
    const length = isVertical ? VERTICAL_AXIS_PIXELS : FLOOR_AXIS_PIXELS;
    line.setAttribute("x2", length * x);
    line.setAttribute("y2", length * y);
    text.setAttribute("x", length * x + (isVertical || x < -0.1 ? -1 : 1) * AXIS_LABEL_PIXELS);
    text.setAttribute("y", length * y);
  });
}

export function drawGuides(context, view, projection) {
  for (const guide of [$("axes"), $("scale"), $("reset-view")]) guide.toggleAttribute("hidden", !view.boxes.length);
  if (!view.boxes.length) return;
  const pixelsPerUnit = projection.pixelsPerMetre / getUnitsPerMetre(view);
  const step = roundLengthUp(MIN_GRID_PIXELS / pixelsPerUnit);
  $("scale").textContent = `${step} ${view.units}`;
  $("scale").style.width = `${step * pixelsPerUnit}px`;
  drawGrid(context, view, projection.projectPoint, step / getUnitsPerMetre(view));
  drawAxes(view, projection);
}
