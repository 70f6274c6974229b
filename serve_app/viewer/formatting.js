// Names of objects, for the canvas and the lists.

const MAX_CANVAS_LABEL_LENGTH = 24;
const MAX_CANVAS_ID_LENGTH = 6;
const MAX_LISTED_ID_LENGTH = 12;

export const isLongId = (id) => String(id).length > MAX_LISTED_ID_LENGTH;

// Keeps both ends, because generated ids often share a prefix.
const abbreviateId = (id) => (isLongId(id) ? `${String(id).slice(0, 4)}…${String(id).slice(-4)}` : id);

export const formatObject = ({ label, id, room }) => `${label} (id ${abbreviateId(id)}${room ? `, ${room}` : ""})`;

export function formatCanvasLabel({ label, id }, isHighlighted) {
  const text = label.length > MAX_CANVAS_LABEL_LENGTH ? `${label.slice(0, MAX_CANVAS_LABEL_LENGTH)}…` : label;
  return isHighlighted && String(id).length <= MAX_CANVAS_ID_LENGTH ? `${text} ${id}` : text;
}

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const formatCropUrl = (crop) => `data:image/jpeg;base64,${crop}`;
