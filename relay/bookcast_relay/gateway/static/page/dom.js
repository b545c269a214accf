// The only ways in which the page writes to the document. None parses markup, so what a feed says stays text.

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/** @param {string} tag @param {string} className @param {(Node | string)[]} children */
export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

/** Unchanged text is left alone, so that it can be selected and is not laid out again. @param {Element} target @param {string} text */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** `venue:SYMBOL`, with the venue dimmed. @param {string} name */
export function instrumentLabel(name) {
  const cut = name.indexOf(":") + 1;
  return [element("span", "dim", name.slice(0, cut)), element("span", "", name.slice(cut))];
}

/** A colour from the style sheet, for a canvas. @param {string} name */
export function colour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}
