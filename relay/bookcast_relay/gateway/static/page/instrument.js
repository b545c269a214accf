// One instrument: its subscriptions, its quote, and the panels that show it.

import { Book } from "../client/index.js";
import { BARS_KEPT, Candles } from "./candles.js";
import { DepthChart } from "./depth.js";
import { byId, instrumentLabel, setText } from "./dom.js";
import { Column, duration, moment } from "./figures.js";
import { Ladder } from "./ladder.js";
import { ROWS_KEPT, Tape } from "./tape.js";

/** @import { Client, Event, Instrument, Subscription } from "../client/index.js" */

const DEPTH = 50;
const BOOK_INTERVAL = 0.1;
const LOADING_MS = 1000;
const RETRY_MS = 2000;
const STALE_COVER_SECONDS = 1.9;
const SOURCES = new Map([
  ["sim", "Simulated"],
  ["replay", "Replay"],
  ["live", "Live feed"],
]);

export class InstrumentView {
  /** @type {string | null} */
  name = null;
  #interval = 0;
  #columns = { price: new Column(), size: new Column() };
  #tape = new Tape();
  #ladder = new Ladder();
  /** @type {Subscription | null} */
  #book = null;
  /** @type {Subscription | null} */
  #bars = null;
  /** Undefined when the panels must be drawn again. @type {Book | null | undefined} */
  #drawn;
  #chosenMs = performance.now();
  /** @type {Animation | null} */
  #staleCover = null;
  #redraw;
  #candles;
  #depth;

  /** @param {() => void} redraw */
  constructor(redraw) {
    const redrawBook = () => {
      this.#drawn = undefined;
      redraw();
    };
    this.#redraw = redraw;
    this.#candles = new Candles(redraw);
    this.#depth = new DepthChart(redrawBook);
    const sizes = new ResizeObserver(redrawBook);
    for (const id of ["ladder", "depth"]) sizes.observe(byId(id));
    addEventListener("resize", () => this.#refit());
    addEventListener("hashchange", () => this.#refit()); // a view that was hidden could not be measured
  }

  /** @param {Client} client @param {string | null} name @param {number} interval of the candles, in seconds */
  show(client, name, interval) {
    const moved = name !== this.name;
    if (moved) {
      this.#book?.close();
      [this.name, this.#book, this.#drawn, this.#chosenMs] = [name, null, undefined, performance.now()];
      this.#columns = { price: new Column(), size: new Column() };
      this.#tape.clear();
      this.#ladder.refit();
      byId("name").replaceChildren(...instrumentLabel(name ?? ""));
    }
    if (moved || interval !== this.#interval) {
      this.#bars?.close();
      [this.#interval, this.#bars] = [interval, null];
      this.#candles.clear("");
    }
    if (name && !this.#book) {
      const book = (this.#book = client.subscribe(name, { depth: DEPTH, interval: BOOK_INTERVAL }));
      this.#fetch(
        () => this.#book === book,
        () => client.trades(name, { last: ROWS_KEPT }),
        (trades) => this.#tape.addHistory(trades),
      );
    }
    if (name && !this.#bars) {
      const bars = (this.#bars = client.subscribe(name, {
        books: false,
        trades: false,
        bars: interval,
        interval: BOOK_INTERVAL,
      }));
      this.#fetch(
        () => this.#bars === bars,
        () => client.bars(name, interval, { last: BARS_KEPT }),
        (history) => this.#candles.addHistory(history),
      );
    }
  }

  /** @param {Client} client @param {Event} event */
  onEvent(client, event) {
    if (!this.name || event.instrument !== this.name) return;
    if (event.type === "book") {
      // A background tab is never drawn, so its title is updated here.
      if (document.hidden)
        this.#setTitle(event.state !== "stale" && client.feed(this.name)?.endedAt ? "ended" : event.state);
    } else if (event.type === "bar") {
      if (event.interval === this.#interval) this.#candles.add(event);
    } else if (event.type !== "notice") {
      this.#tape.add(event);
    } else if (event.kind === "no_bars") {
      this.#candles.clear(event.message);
    }
  }

  /** @param {Client} client @param {Instrument | undefined} listing @param {string} trouble why there may be no instrument */
  draw(client, listing, trouble) {
    const book = this.name ? client.book(this.name) : Book.stale("", trouble);
    const picture = book.state === "stale" ? book.lastLive : book;
    const { price, size } = this.#columns;

    const feed = this.name ? client.feed(this.name) : null;
    this.#drawState(book, picture, ending(feed, picture));
    const source = feed?.source ?? listing?.source ?? "";
    byId("source").dataset.source = source;
    byId("phase").dataset.phase = book.phase ?? "";
    setText(byId("source"), SOURCES.get(source) ?? source);
    setText(byId("phase"), book.phase ?? "");
    setText(byId("feed"), feed ? `feed ${feed.name} · epoch ${feed.epoch.slice(0, 6)}` : "");
    price.widen(listing?.tickSize);
    size.widen(listing?.lotSize);
    this.#tape.draw(this.#columns);
    if (picture !== this.#drawn) this.#drawBook(picture);
    this.#candles.draw(this.#columns);
    this.#postponeStaleCover(book);
  }

  #refit() {
    this.#tape.refit();
    this.#ladder.refit();
    this.#drawn = undefined;
    this.#redraw();
  }

  /** @param {Book} book @param {Book | null} picture @param {string} end what to say if its feed is over */
  #drawState(book, picture, end) {
    const loading = !picture && performance.now() - this.#chosenMs < LOADING_MS;
    const state = loading ? "loading" : end && book.state !== "stale" ? "ended" : book.state;
    byId("market").dataset.state = state;
    setText(byId("state"), state === "live" ? "current" : state);
    setText(byId("warning-state"), picture ? state : "No book");
    setText(byId("reason"), [book.reason, end].filter(Boolean).join(". "));
    setText(byId("age"), picture && picture.age < Infinity && !end ? `age ${duration(picture.age)}` : "");
    this.#setTitle(state);
  }

  /** If scripts hang or fail, nothing here can grey the book, so the browser is left to cover it. @param {Book} book */
  #postponeStaleCover(book) {
    this.#staleCover?.cancel();
    const delay = 1000 * (STALE_COVER_SECONDS + BOOK_INTERVAL - book.sinceProof);
    this.#staleCover =
      book.state === "stale" ? null : byId("veil").animate({ opacity: [0, 1] }, { delay, duration: 50, fill: "both" });
    if (this.#staleCover) this.#staleCover.startTime = performance.now();
  }

  /** @param {string} state */
  #setTitle(state) {
    const title = [["stale", "ended"].includes(state) && state.toUpperCase(), this.name, "Bookcast"]
      .filter(Boolean)
      .join(" · ");
    if (document.title !== title) document.title = title;
  }

  /** @param {Book | null} book */
  #drawBook(book) {
    const { price, size } = this.#columns;
    for (const level of book ? [...book.bids, ...book.asks] : []) {
      price.widen(level[0]);
      size.widen(level[1]);
    }
    setText(byId("last"), price.show(book?.lastPrice));
    setText(byId("bid"), price.show(book?.bestBid?.[0]));
    setText(byId("ask"), price.show(book?.bestAsk?.[0]));
    setText(byId("volume"), size.show(book?.volume));
    setText(byId("changed"), book?.tsEvent ? moment(book.tsEvent, 0) : "–");
    this.#ladder.draw(book, this.#columns, DEPTH);
    this.#depth.draw(book, this.#columns, DEPTH);
    this.#drawn = book;
  }

  /** Retries until there is an answer or none is wanted. Errors are dropped, as the book's state shows them.
   * @template T @param {() => boolean} wanted @param {() => Promise<T>} ask @param {(answer: T) => void} take */
  async #fetch(wanted, ask, take) {
    while (wanted()) {
      const answer = await ask().catch(() => null);
      if (answer && wanted()) {
        take(answer);
        return this.#redraw();
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
}

/** The message for a feed that has ended. @param {ReturnType<Client["feed"]>} feed @param {Book | null} book */
function ending(feed, book) {
  if (!feed?.endedAt) return "";
  const what = feed.source === "sim" ? "simulation" : "recording";
  const at = book && book.tsEvent > feed.endedAt ? book.tsEvent : feed.endedAt; // the recorder's clock may have been slow
  return `The ${what} ended at ${moment(at, 0)} UTC, and this is how it left the book`;
}
