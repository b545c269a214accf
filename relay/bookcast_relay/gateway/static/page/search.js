// The list of instruments. Only the rows in view exist, and only they are subscribed to.

import { byId, element, instrumentLabel, setText } from "./dom.js";
import { Column } from "./figures.js";
import { entryOf, match } from "./matching.js";

/** @import { Client, Instrument, Subscription } from "../client/index.js" */

const ROW_PIXELS = 28;
const SETTLE_MS = 150;
const PRICE_CHARACTERS_MAX = 18;

export class Search {
  #input = /** @type {HTMLInputElement} */ (byId("search"));
  #scroller = byId("match-scroller");
  /** @type {import("./matching.js").Entry[]} */
  #all = [];
  /** @type {Instrument[]} */
  #matches = [];
  #active = 0;
  /** @type {Map<Instrument, {row: HTMLElement, price: HTMLElement, column: Column}>} */
  #rows = new Map();
  /** @type {Map<string, Subscription>} */
  #quotes = new Map();
  #movedMs = 0;
  #redraw;
  #choose;

  /** @param {(name: string) => void} choose @param {() => void} redraw */
  constructor(choose, redraw) {
    this.#redraw = redraw;
    this.#choose = choose;
    this.#scroller.onscroll = redraw;
    this.#input.oninput = () => this.#filter(true);
    byId("clear-search").onclick = () => {
      this.#clear();
      this.#input.focus();
    };
    this.#input.onkeydown = (event) => this.#onKey(event);
    document.addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target instanceof HTMLInputElement) return;
      event.preventDefault();
      this.#input.select();
      this.#input.focus();
    });
  }

  /** @param {Instrument[]} instruments */
  list(instruments) {
    this.#all = instruments.map(entryOf);
    this.#filter(false);
  }

  /** Call this when the client is replaced, since the old one's subscriptions are gone. */
  reset() {
    this.#quotes.clear();
    this.list([]);
  }

  /** @param {Client} client @param {string | null} current */
  draw(client, current) {
    const { scrollTop, clientHeight } = this.#scroller;
    const first = Math.floor(scrollTop / ROW_PIXELS);
    const visible = this.#matches.slice(first, Math.ceil((scrollTop + clientHeight) / ROW_PIXELS));
    for (const [instrument, { row }] of this.#rows) {
      if (visible.includes(instrument)) continue;
      row.remove();
      this.#rows.delete(instrument);
      this.#movedMs = performance.now();
    }
    visible.forEach((instrument, offset) => {
      const { row, price, column } = this.#rows.get(instrument) ?? this.#addRow(instrument);
      const [index, book] = [first + offset, client.book(instrument.name)];
      row.id = `match-${index}`;
      row.style.top = `${index * ROW_PIXELS}px`;
      row.ariaSelected = String(index === this.#active);
      row.classList.toggle("current", instrument.name === current);
      const stale = book.state === "stale";
      column.widen(book.lastPrice);
      const figure = column.show(book.lastPrice);
      // Part of a price is worse than none, and the instrument's own view has room for all of it.
      const last = figure.length > PRICE_CHARACTERS_MAX ? "too long" : figure;
      setText(price, stale ? (book.epoch ? "stale" : "–") : last);
      price.className = stale && book.epoch ? "bad" : stale || client.feed(instrument.name)?.endedAt ? "dim" : "";
    });
    this.#input.setAttribute("aria-activedescendant", `match-${this.#active}`);
    if (performance.now() - this.#movedMs > SETTLE_MS)
      this.#quote(
        client,
        visible.map(({ name }) => name),
      );
  }

  /** @param {Client} client @param {string[]} names */
  #quote(client, names) {
    for (const [name, quote] of this.#quotes) if (!names.includes(name) && this.#quotes.delete(name)) quote.close();
    for (const name of names.filter((each) => !this.#quotes.has(each))) {
      this.#quotes.set(name, client.subscribe(name, { trades: false, depth: 1, interval: 0.1 }));
    }
  }

  /** @param {Instrument} instrument */
  #addRow(instrument) {
    const [price, column] = [element("span"), new Column()];
    const row = element("div", "", element("span", "", ...instrumentLabel(instrument.name)), price);
    [row.role, row.title] = ["option", `${instrument.name} (${instrument.source})`];
    row.onclick = () => this.#pick(instrument);
    column.widen(instrument.tickSize);
    byId("matches").append(row);
    this.#rows.set(instrument, { row, price, column });
    return { row, price, column };
  }

  #clear() {
    this.#input.value = "";
    this.#filter(true);
  }

  /** @param {boolean} typed */
  #filter(typed) {
    const [query, before] = [this.#input.value, this.#matches.at(this.#active)?.name];
    this.#matches = match(this.#all, query);
    byId("clear-search").hidden = !query;
    const [found, all] = [this.#matches.length, this.#all.length].map((count) => count.toLocaleString("en"));
    setText(byId("match-count"), query.trim() ? `${found} of ${all}` : `${all} instrument${all === "1" ? "" : "s"}`);
    byId("matches").style.height = `${this.#matches.length * ROW_PIXELS}px`;
    if (typed) this.#scroller.scrollTop = 0;
    this.#active = typed
      ? 0
      : Math.max(
          0,
          this.#matches.findIndex(({ name }) => name === before),
        );
    this.#redraw();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const { clientHeight, scrollTop } = this.#scroller;
    const page = Math.floor(clientHeight / ROW_PIXELS);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page }[event.key];
    if (step) {
      event.preventDefault();
      this.#active = Math.max(0, Math.min(this.#active + step, this.#matches.length - 1));
      const top = this.#active * ROW_PIXELS;
      this.#scroller.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW_PIXELS - clientHeight));
      this.#redraw();
    } else if (event.key === "Enter" && !event.isComposing && this.#matches.length) {
      this.#pick(this.#matches[this.#active]);
    } else if (event.key === "Escape") {
      this.#clear();
      this.#input.blur();
    }
  }

  /** @param {Instrument} instrument */
  #pick(instrument) {
    this.#active = this.#matches.indexOf(instrument);
    if (document.activeElement instanceof HTMLElement) document.activeElement.blur();
    this.#choose(instrument.name);
  }
}
