// DOM helpers. Labels, rooms, ids and messages are inserted only as text, never as HTML.

export const $ = (id) => document.getElementById(id);

// Strings among `children` become text nodes.
export function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Adds a listener that replaces the event's default action.
export function handleEvent(target, type, listener) {
  target.addEventListener(type, (event) => {
    event.preventDefault();
    listener(event);
  });
}
