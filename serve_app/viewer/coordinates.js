// Conversions between the view frame (metres, z up) and the units and axes of the scene's file.

const MAX_COORDINATE = 1e12; // as in the API

export const computeDotProduct = (a, b) => a.reduce((sum, value, index) => sum + value * b[index], 0);

// Returns the position in the file frame, rounded to two decimals.
export function convertPointToFile(point, { origin_in_file: origin, axes_in_file: axes }) {
  return origin.map((offset, index) => Number((offset + computeDotProduct(point, axes.map((axis) => axis[index]))).toFixed(2)));
}

// Returns the floor point below `position`, in the view frame. A position of two numbers omits the vertical axis.
export function convertPositionToFloor(position, { origin_in_file: origin, axes_in_file: axes }) {
  const position3d = position.length === 2 ? position.toSpliced(axes[2].findIndex(Boolean), 0, 0) : position;
  const offset = position3d.map((value, index) => value - origin[index]);
  return [...axes.slice(0, 2).map((axis) => computeDotProduct(offset, axis) / computeDotProduct(axis, axis)), 0];
}

// Converts a heading from the view frame to the file frame. The conversion is its own inverse.
export const convertHeading = (degrees, view) => (view?.handedness === "left" ? 360 - (degrees % 360) : degrees) % 360;

// Returns the direction of the file's x, y and z axes in the view frame, as unit vectors.
export function getFileAxes({ axes_in_file: axes }) {
  return [0, 1, 2].map((index) => axes.map((axis) => axis[index] / getUnitsPerMetre({ axes_in_file: axes })));
}

export const getUnitsPerMetre = ({ axes_in_file: axes }) => Math.hypot(...axes[0]);

// Returns whether the file's up direction is not one of its axes. A position then needs all three coordinates.
export const isTilted = (view) => view?.axes_in_file[2].filter(Boolean).length > 1;

// Returns the coordinates of a position on the floor, such as "x, z" if y is up.
export const formatFloorAxes = (view) =>
  isTilted(view) ? "x, y, z" : [..."xyz"].filter((_, index) => !view?.axes_in_file[2][index]).slice(0, 2).join(", ");

// Returns null if `text` is blank, and undefined if it is not two or three coordinates.
export function parsePosition(text) {
  const values = text.split(/[\s,;()[\]]+/).filter(Boolean).map(Number);
  if (!values.length) return null;
  return [2, 3].includes(values.length) && values.every((value) => Math.abs(value) <= MAX_COORDINATE) ? values : undefined;
}
