// The tape, newest first, with its gaps, breaks and phases in their places.

import { byId, element, setText } from "./dom.js";
import { moment, today } from "./figures.js";
import { Fit } from "./fit.js";

/** @import { Phase, Trade, TradeBreak, TradeGap } from "../client/index.js" */
/** @import { Columns } from "./figures.js" */
/** @typedef {Trade | TradeGap | TradeBreak | Phase} Print */

export const ROWS_KEPT = 200;

export class Tape {
  /** Oldest first. @type {Print[]} */
  #prints = [];
  /** @type {Map<Print, HTMLElement>} */
  #rows = new Map();
  #changed = true;
  #layout = "";
  /** A gap is still counted after its row has scrolled away. */
  #gaps = 0;
  #fit = new Fit(byId("tape-scroller"), "--tape-width");

  clear() {
    [this.#prints, this.#gaps] = [[], 0];
    this.refit();
  }

  refit() {
    this.#fit.reset();
    this.#changed = true;
  }

  /** The stream may have been read while the history was being asked for. @param {Trade[]} history */
  addHistory(history) {
    const streamed = this.#prints.filter((print) => print.type === "trade");
    const overlap = history.findIndex(({ id, tsEvent }) =>
      streamed.some((each) => each.id === id && each.tsEvent === tsEvent),
    );
    this.#prints = [...(overlap < 0 ? history : history.slice(0, overlap)), ...this.#prints].slice(-ROWS_KEPT);
    [this.#changed, this.#layout] = [true, ""];
  }

  /** @param {Print} print */
  add(print) {
    if (print.type === "trade_gap") this.#gaps += 1;
    if (this.#prints.push(print) > ROWS_KEPT) this.#prints.shift();
    this.#changed = true;
  }

  /** @param {Columns} columns */
  draw(columns) {
    for (const print of this.#changed ? this.#prints : []) {
      if (print.type !== "trade") continue;
      columns.price.widen(print.price);
      columns.size.widen(print.size);
    }
    const layout = `${columns.price.places} ${columns.size.places} ${today()}`;
    if (!this.#changed && layout === this.#layout) return;
    const kept = new Set(layout === this.#layout ? this.#prints : []);
    for (const [print, row] of this.#rows) if (!kept.has(print) && this.#rows.delete(print)) row.remove();
    for (const print of this.#prints.filter((each) => !this.#rows.has(each))) {
      if (print.type === "trade_break") {
        for (const [earlier, row] of this.#rows)
          if (earlier.type === "trade" && earlier.id === print.id) row.classList.add("broken");
      }
      const row = print.type === "trade" ? tradeRow(print, columns) : remarkRow(print);
      this.#rows.set(print, row);
      byId("tape").prepend(row);
    }
    [this.#changed, this.#layout] = [false, layout];
    this.#fit.adjust();
    setText(byId("tape-note"), this.#gaps ? `${this.#gaps} ${this.#gaps === 1 ? "gap" : "gaps"}` : "");
  }
}

/** @param {Trade} trade @param {Columns} columns */
function tradeRow({ id, tsEvent, price, size, side, late }, columns) {
  const row = element(
    "tr",
    "",
    element("td", late ? "text caution" : "text dim", moment(tsEvent)),
    element("td", side ?? "", columns.price.show(price)),
    element("td", "", columns.size.show(size)),
  );
  row.dataset.trade = id;
  row.title = [`Trade ${id}`, side && `the taker ${side === "buy" ? "bought" : "sold"}`, late && "reported late"]
    .filter(Boolean)
    .join(", ");
  return row;
}

/** @param {Exclude<Print, Trade>} print */
function remarkRow(print) {
  const cell = element("td", "text");
  if (print.type === "trade_gap") cell.append(element("b", "", "Gap: "), print.reason);
  else if (print.type === "trade_break")
    cell.append(element("b", "", "Break: "), `the venue cancelled trade ${print.id}`);
  else cell.append(element("b", "", "Phase: "), `${print.phase} at ${moment(print.tsEvent)}`);
  cell.setAttribute("colspan", "3");
  return element("tr", "remark", cell);
}
