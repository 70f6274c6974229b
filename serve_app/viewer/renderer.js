// Renders a scene's boxes and points on a 2D canvas, and picks the box or floor point at a pixel.

import { OrbitCamera } from "./camera.js";
import { formatCanvasLabel } from "./formatting.js";
import { drawGuides } from "./guides.js";

// Bit k of a corner's index is its sign along axis k. Faces are counterclockwise when viewed from outside.
const FACE_CORNER_INDICES = [[4, 5, 7, 6], [0, 2, 3, 1], [0, 1, 5, 4], [2, 6, 7, 3], [0, 4, 6, 2], [1, 3, 7, 5]];
const STRUCTURE_LABEL_PATTERN = /^(wall|floor|ceiling)s?$/i;
const FLOOR_MARGIN = 0.1; // around the boxes, relative to the radius of the scene
const MAX_LABEL_COUNT = 150;
const LABEL_HEIGHT_PIXELS = 18;

function computeCorners({ center, size, yaw }) {
  const [cos, sin] = [Math.cos(yaw), Math.sin(yaw)];
  return Array.from({ length: 8 }, (_, cornerIndex) => {
    const [x, y, z] = size.map((length, axis) => (((cornerIndex >> axis) & 1) - 0.5) * length);
    return [center[0] + x * cos - y * sin, center[1] + x * sin + y * cos, center[2] + z];
  });
}

// The area is positive for a front-facing polygon.
function computeSignedArea(polygon) {
  return polygon.reduce((sum, [x, y], i) => sum + x * polygon.at(i - 1)[1] - y * polygon.at(i - 1)[0], 0) / 2;
}

function createPath(polygons) {
  const path = new Path2D();
  for (const polygon of polygons) {
    polygon.forEach(([x, y], i) => (i ? path.lineTo(x, y) : path.moveTo(x, y)));
    path.closePath();
  }
  return path;
}

export class SceneRenderer {
  camera = new OrbitCamera();
  #canvas;
  #context;
  #view = { boxes: [], points: [], point_colors: [], floorBounds: [] };
  #highlights = new Map();
  #speakerPosition = null;
  #projectedBoxes = [];
  #isRedrawPending = false;

  constructor(canvas) {
    this.#canvas = canvas;
    this.#context = canvas.getContext("2d");
    new ResizeObserver(() => this.requestRedraw()).observe(canvas);
  }

  // `view` is the response of GET /v1/scenes/ID/view.
  setView(view, { keepCamera = false } = {}) {
    const boxes = view.boxes.map((box) => ({
      ...box,
      corners: computeCorners(box),
      isStructure: STRUCTURE_LABEL_PATTERN.test(box.label),
    }));
    const corners = boxes.flatMap((box) => box.corners);
    if (boxes.length && !keepCamera) this.camera.fitToPoints(corners);
    const margin = FLOOR_MARGIN * this.camera.boundingRadius;
    const floorBounds = [0, 1].map((axis) => {
      const coordinates = corners.map((corner) => corner[axis]);
      return [Math.min(...coordinates) - margin, Math.max(...coordinates) + margin];
    });
    this.#view = { ...view, boxes, floorBounds };
    this.setHighlights(new Map());
  }

  // `highlights` maps an object id to a role, which is the name of a color property in style.css.
  setHighlights(highlights) {
    this.#highlights = highlights;
    this.requestRedraw();
  }

  setSpeakerPosition(point) {
    this.#speakerPosition = point;
    this.requestRedraw();
  }

  pickFloorPoint(x, y) {
    return this.camera.createProjection(this.#canvas.clientWidth, this.#canvas.clientHeight).unprojectToFloor(x, y);
  }

  isOnFloor(point) {
    return this.#view.floorBounds.every(([min, max], axis) => min <= point[axis] && point[axis] <= max);
  }

  // Prefers objects to structure, and then the smallest box, because a larger box can be clicked at other pixels.
  pickBox(x, y) {
    const [deviceX, deviceY] = [x * devicePixelRatio, y * devicePixelRatio];
    const hits = this.#projectedBoxes.filter(({ path }) => this.#context.isPointInPath(path, deviceX, deviceY));
    return hits.sort((a, b) => a.box.isStructure - b.box.isStructure || a.area - b.area)[0]?.box;
  }

  requestRedraw() {
    if (this.#isRedrawPending) return;
    this.#isRedrawPending = true;
    requestAnimationFrame(() => {
      this.#isRedrawPending = false;
      this.#drawScene();
    });
  }

  #drawScene() {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    if (!width || !height) return;
    Object.assign(this.#canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    this.#context.scale(devicePixelRatio, devicePixelRatio);
    const projection = this.camera.createProjection(width, height);
    const { projectPoint } = projection;
    drawGuides(this.#context, this.#view, projection);
    this.#projectedBoxes = this.#view.boxes.map((box) => this.#projectBox(box, projectPoint));
    this.#drawPoints(projectPoint, width, height);
    // Back to front, with highlighted boxes last.
    const drawOrder = this.#projectedBoxes.toSorted((a, b) => !!a.role - !!b.role || b.topCenter[2] - a.topCenter[2]);
    drawOrder.forEach((projectedBox) => this.#drawBox(projectedBox));
    this.#drawLabels(drawOrder.toReversed());
    if (this.#speakerPosition) this.#drawSpeaker(...projectPoint(...this.#speakerPosition));
  }

  #projectBox(box, projectPoint) {
    const corners = box.corners.map((corner) => projectPoint(...corner));
    const faces = FACE_CORNER_INDICES.map((indices) => indices.map((index) => corners[index]));
    const frontFaces = faces.filter((face) => computeSignedArea(face) > 0);
    return {
      box,
      topCenter: projectPoint(box.center[0], box.center[1], box.center[2] + box.size[2] / 2),
      path: createPath(frontFaces),
      area: frontFaces.reduce((sum, face) => sum + computeSignedArea(face), 0),
      role: this.#highlights.get(box.id),
    };
  }

  #drawSpeaker(x, y) {
    const context = this.#context;
    context.fillStyle = "#212529";
    context.font = "600 13px system-ui, sans-serif";
    context.beginPath();
    context.arc(x, y, 6, 0, 2 * Math.PI);
    context.fill();
    // The speaker faces the camera's heading, which is up in the image.
    context.fill(createPath([[[x, y - 18], [x - 5, y - 9], [x + 5, y - 9]]]));
    context.fillText("you", x + 10, y + 4);
  }

  // Rasterizes at half resolution, with a depth buffer.
  #drawPoints(projectPoint, width, height) {
    const { points, point_colors: colors } = this.#view;
    if (!points.length) return;
    const [columnCount, rowCount] = [Math.ceil(width / 2), Math.ceil(height / 2)];
    const image = new ImageData(columnCount, rowCount);
    const depthBuffer = new Float32Array(columnCount * rowCount).fill(Infinity);
    for (let i = 0; i < points.length; i += 3) {
      const [x, y, depth] = projectPoint(points[i], points[i + 1], points[i + 2]);
      const pixelIndex = Math.floor(y / 2) * columnCount + Math.floor(x / 2);
      if (x >= 0 && x < width && depth > 0 && depth < depthBuffer[pixelIndex]) {
        depthBuffer[pixelIndex] = depth;
        image.data.set([colors[i], colors[i + 1], colors[i + 2], 255], 4 * pixelIndex);
      }
    }
    const layer = new OffscreenCanvas(columnCount, rowCount);
    layer.getContext("2d").putImageData(image, 0, 0);
    this.#context.imageSmoothingEnabled = false;
    this.#context.drawImage(layer, 0, 0, 2 * columnCount, 2 * rowCount);
  }

  #drawBox({ box, path, role }) {
    const context = this.#context;
    context.fillStyle = role ? this.#getRoleColor(role) : `rgb(${box.color ?? [150, 155, 160]})`;
    context.strokeStyle = role ? this.#getRoleColor(role) : "#495057";
    context.lineWidth = role ? 2.5 : 1;
    context.lineJoin = "round";
    context.globalAlpha = role ? 0.35 : box.isStructure || this.#view.points.length ? 0.04 : 0.35;
    context.fill(path);
    context.globalAlpha = role ? 1 : box.isStructure ? 0.25 : 0.6;
    context.stroke(path);
    context.globalAlpha = 1;
  }

  // `projectedBoxes` is in priority order. On overlap, a highlighted label moves up, and any other label is omitted.
  #drawLabels(projectedBoxes) {
    const context = this.#context;
    const drawnLabels = [];
    for (const { box, topCenter, role } of projectedBoxes.filter(({ box, role }) => role || !box.isStructure)) {
      const text = formatCanvasLabel(box, Boolean(role));
      context.font = `${role ? "600 13px" : "12px"} system-ui, sans-serif`;
      const halfWidth = context.measureText(text).width / 2 + 4;
      let [x, y] = topCenter;
      const overlaps = (label) =>
        Math.abs(label.x - x) < label.halfWidth + halfWidth && Math.abs(label.y - y) < LABEL_HEIGHT_PIXELS;
      while (role && drawnLabels.some(overlaps)) y -= LABEL_HEIGHT_PIXELS + 1;
      if (drawnLabels.some(overlaps) || (!role && drawnLabels.length >= MAX_LABEL_COUNT)) continue;
      drawnLabels.push({ x, y, halfWidth });
      context.fillStyle = role ? this.#getRoleColor(role) : "rgb(255 255 255 / 75%)";
      context.fillRect(x - halfWidth, y - LABEL_HEIGHT_PIXELS, 2 * halfWidth, LABEL_HEIGHT_PIXELS);
      context.fillStyle = role ? "white" : "#343a40";
      context.fillText(text, x - halfWidth + 4, y - 5);
    }
  }

  #getRoleColor(role) {
    return getComputedStyle(this.#canvas).getPropertyValue(`--${role}`);
  }
}
