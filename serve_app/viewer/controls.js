// Camera controls and picking, by mouse, touch or keyboard.

import { handleEvent } from "./dom.js";

const DIRECTION_BY_KEY = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const ZOOM_FACTOR_BY_KEY = { "+": 1.2, "=": 1.2, "-": 1 / 1.2 };
const KEY_PAN_PIXELS = 40;
const MAX_CLICK_DISTANCE_PIXELS = 4;
const MAX_TAP_DISTANCE_PIXELS = 10;

// `onClick` receives the pointerup event of a click or a tap that moved nothing.
export function attachControls(renderer, canvas, { onHeadingChange, onClick }) {
  const { camera } = renderer;
  const pointers = new Map(); // the pixel of each pressed pointer, by id
  let isClick = false;
  let isPinch = false;

  function orbitCamera(headingDelta, pitchDelta) {
    camera.orbit(headingDelta, pitchDelta);
    renderer.requestRedraw();
    if (headingDelta) onHeadingChange();
  }

  function panCamera(dx, dy) {
    camera.pan(dx, dy, canvas.clientWidth, canvas.clientHeight);
    renderer.requestRedraw();
  }

  function zoomCamera(factor, x = canvas.clientWidth / 2, y = canvas.clientHeight / 2) {
    camera.zoomAt(factor, x, y, canvas.clientWidth, canvas.clientHeight);
    renderer.requestRedraw();
  }

  // Keeps the scene under both fingers while one of them moves from `previous` to `current`.
  function pinchCamera(previous, current, other) {
    const [previousGap, gap] = [previous, current].map(({ x, y }) => Math.max(1, Math.hypot(x - other.x, y - other.y)));
    panCamera((current.x - previous.x) / 2, (current.y - previous.y) / 2);
    zoomCamera(gap / previousGap, (current.x + other.x) / 2, (current.y + other.y) / 2);
  }

  canvas.addEventListener("pointerdown", ({ pointerId, offsetX: x, offsetY: y }) => {
    pointers.set(pointerId, { x, y });
    [isClick, isPinch] = [pointers.size === 1, pointers.size > 1];
    canvas.setPointerCapture(pointerId);
  });
  canvas.addEventListener("pointermove", ({ pointerId, pointerType, offsetX: x, offsetY: y, buttons, shiftKey }) => {
    const previous = pointers.get(pointerId);
    if (!previous) return;
    const [dx, dy] = [x - previous.x, y - previous.y];
    isClick &&= Math.hypot(dx, dy) <= (pointerType === "mouse" ? MAX_CLICK_DISTANCE_PIXELS : MAX_TAP_DISTANCE_PIXELS);
    if (isClick) return;
    pointers.set(pointerId, { x, y });
    const [, other] = [...pointers].find(([id]) => id !== pointerId) ?? [];
    if (other) pinchCamera(previous, { x, y }, other);
    else if (shiftKey || buttons > 1) panCamera(dx, dy);
    // The finger that remains after a pinch must not change the heading, and with it the answer.
    else if (!isPinch) orbitCamera(-0.4 * dx, 0.3 * dy);
  });
  canvas.addEventListener("pointerup", (event) => {
    if (pointers.delete(event.pointerId) && isClick && event.button === 0) onClick(event);
  });
  canvas.addEventListener("pointercancel", ({ pointerId }) => pointers.delete(pointerId));
  handleEvent(canvas, "contextmenu", () => {});
  handleEvent(canvas, "wheel", ({ deltaY, offsetX, offsetY }) => zoomCamera(Math.exp(-deltaY / 600), offsetX, offsetY));
  canvas.addEventListener("keydown", (event) => {
    const [direction, zoomFactor] = [DIRECTION_BY_KEY[event.key], ZOOM_FACTOR_BY_KEY[event.key]];
    if (!(direction || zoomFactor) || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    if (zoomFactor) zoomCamera(zoomFactor);
    else if (event.shiftKey) panCamera(KEY_PAN_PIXELS * direction[0], KEY_PAN_PIXELS * direction[1]);
    else orbitCamera(-15 * direction[0], -6 * direction[1]);
  });
}
