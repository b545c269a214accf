// Keeps every figure of a table whole: its panel widens, then its cells close up, and as a last resort they wrap.

const STEPS = ["tight", "wrapped"];

export class Fit {
  #box;
  #property;

  /** @param {HTMLElement} box holds the table @param {string} property by which the style sheet widens the panel */
  constructor(box, property) {
    this.#box = box;
    this.#property = property;
  }

  /** A panel narrows only when this is called, so that the layout does not jump as figures come and go. */
  reset() {
    document.body.style.removeProperty(this.#property);
    this.#box.classList.remove(...STEPS);
  }

  /** Call it after writing to the table, before the frame is painted. */
  adjust() {
    const box = this.#box;
    const lack = () => box.scrollWidth - box.clientWidth;
    if (lack() > 0) document.body.style.setProperty(this.#property, `${box.offsetWidth + lack() + 1}px`);
    for (const step of STEPS) if (lack() > 0) box.classList.add(step);
  }
}
