// The depth ladder: asks above bids, as many levels as fit.

import { Decimal } from "../client/index.js";
import { byId, element, setText } from "./dom.js";
import { Fit } from "./fit.js";

/** @import { Book, Level } from "../client/index.js" */
/** @import { Columns } from "./figures.js" */

const ROW_PIXELS = 20;
const FIXED_PIXELS = 58; // the heading and the middle row

/** Each level with the size at its price and better. @param {readonly Level[]} levels */
export function cumulative(levels) {
  let total = new Decimal(0n);
  return levels.map(([price, size]) => ({ price, size, total: (total = total.add(size)) }));
}

export class Ladder {
  #box = byId("ladder");
  #fit = new Fit(this.#box, "--ladder-width");

  refit() {
    this.#fit.reset();
  }

  /** @param {Book | null} book @param {Columns} columns @param {number} depth the most levels that a book can have */
  draw(book, columns, depth) {
    const box = this.#box;
    drawMiddle(book, columns);
    let rows = Math.min(depth, Math.max(1, Math.floor((box.clientHeight - FIXED_PIXELS) / ROW_PIXELS / 2)));
    // Rows are taller where figures have to wrap, and then fewer fit.
    do {
      drawLevels(book, columns, rows);
      this.#fit.adjust();
    } while (box.scrollHeight > box.clientHeight && --rows);
  }
}

/** @param {Book | null} book @param {Columns} columns @param {number} rows on each side */
function drawLevels(book, columns, rows) {
  const [bids, asks] = [book?.bids, book?.asks].map((levels) => cumulative(levels?.slice(0, rows) ?? []));
  const most = Math.max(...[bids, asks].map((side) => side.at(-1)?.total.toNumber() ?? 0));
  for (const [body, side] of /** @type {const} */ ([
    [byId("bids"), bids],
    [byId("asks"), asks],
  ])) {
    while (body.children.length > rows) body.lastChild?.remove();
    while (body.children.length < rows) body.append(element("tr", "", element("td"), element("td"), element("td")));
    [...body.querySelectorAll("tr")].forEach((row, index) => {
      const level = side.at(side === asks ? rows - 1 - index : index);
      const texts = level
        ? [columns.price.show(level.price), columns.size.show(level.size), columns.size.show(level.total)]
        : [];
      [...row.cells].forEach((cell, column) => setText(cell, texts[column] ?? ""));
      row.style.setProperty("--fill", `${level ? (100 * level.total.toNumber()) / most : 0}%`);
    });
  }
}

/** @param {Book | null} book @param {Columns} columns */
function drawMiddle(book, columns) {
  const { mid, spread } = book ?? {};
  const points =
    mid && spread && mid.mantissa > 0n ? ` · ${((1e4 * spread.toNumber()) / mid.toNumber()).toFixed(2)} bp` : "";
  const label = spread && spread.mantissa <= 0n ? (spread.mantissa ? "Crossed" : "Locked") : "Spread";
  setText(byId("mid"), columns.price.show(mid));
  setText(byId("spread"), spread ? `${label} ${columns.price.show(spread)}${points}` : "");
  setText(byId("sequence"), book ? `seq ${book.seq.toLocaleString("en")}` : "");
}
