// The Bookcast client for browsers and Node. docs/browser.md is its manual.

import { Engine } from "./engine.js";
import { SocketNetwork } from "./network.js";
import { refuseUnknown } from "./subscriptions.js";
import { MS } from "./wire.js";

export { Book } from "./book.js";
export { Decimal } from "./decimal.js";
export { Refused } from "./events.js";

/** @typedef {import("./book.js").Level} Level */
/** @typedef {import("./events.js").Bar} Bar */
/** @typedef {import("./events.js").Event} Event */
/** @typedef {import("./events.js").Instrument} Instrument */
/** @typedef {import("./events.js").Notice} Notice */
/** @typedef {import("./events.js").Phase} Phase */
/** @typedef {import("./events.js").Trade} Trade */
/** @typedef {import("./events.js").TradeBreak} TradeBreak */
/** @typedef {import("./events.js").TradeGap} TradeGap */
/** @typedef {{patterns: string[], close: () => void}} Subscription */

export class Client {
  /** @type {Set<() => void>} */
  #waiters = new Set();
  #wake = () => [...this.#waiters].forEach((waiter) => waiter());
  #network;
  #engine;

  /**
   * Connects to one of the gateways at `addresses`: by default the one that served the page.
   * @param {string | string[]} addresses
   * @param {object} options
   * @param {string} [options.name] what operators see
   * @param {string | null} [options.token]
   * @param {number} [options.maxAge] a book not proved current within so many seconds is stale
   */
  constructor(addresses = [], { name = "javascript", token, maxAge = 2, ...rest } = {}) {
    refuseUnknown(rest);
    const introduction = { name: String(name).slice(0, 100), sdk: "javascript", ...(token && { token: token.trim() }) };
    this.#network = new SocketNetwork([addresses].flat(), this.#wake);
    this.#engine = new Engine(this.#network, [...this.#network.urls.keys()], introduction, maxAge);
    // A background tab's timers may be a minute late.
    globalThis.document?.addEventListener("visibilitychange", this.#wake);
  }

  /**
   * Follow every instrument that matches a glob, now or later.
   * @param {string | string[]} patterns
   * @param {import("./subscriptions.js").SubscribeOptions} options
   * @returns {Subscription}
   */
  subscribe(patterns, options = {}) {
    const texts = [patterns].flat();
    return { patterns: texts, close: this.#engine.subscribe(texts, options) };
  }

  /** Events, until the client is closed. Leaving the loop and iterating again skips and repeats nothing.
   * @returns {AsyncGenerator<Event, void, void>} */
  async *[Symbol.asyncIterator]() {
    for (;;) {
      let event = this.#engine.readyEvent();
      if (!event) {
        const operation = this.#engine.nextEvent();
        let next = operation.next();
        for (; !next.done; next = operation.next()) await this.#wait(next.value);
        event = next.value;
      }
      if (!event) return;
      yield event;
    }
  }

  /** Every event that is waiting, for an application with a loop of its own. */
  poll() {
    return this.#engine.poll();
  }

  /** The newest book, judged now. If there is none, a stale one that says why. @param {string} instrument */
  book(instrument) {
    return this.#engine.book(instrument);
  }

  /** The `name`, `source`, `epoch` and `endedAt` of the feed behind a book, or null. @param {string} instrument */
  feed(instrument) {
    return this.#engine.feed(instrument);
  }

  instruments(pattern = "*", { timeout = 10 } = {}) {
    return this.#ask(this.#engine.queries.instruments(pattern), timeout);
  }

  /** Text that changes whenever `instruments` may have. Asking costs the gateway next to nothing. */
  directoryVersion({ timeout = 10 } = {}) {
    return this.#ask(this.#engine.queries.directoryVersion(), timeout);
  }

  /** Recent trades, oldest first. The stream goes on from the last of them. @param {string} instrument */
  trades(instrument, { last = 100, timeout = 10 } = {}) {
    return this.#ask(this.#engine.queries.trades(instrument, last), timeout);
  }

  /** Recent final bars, oldest first. @param {string} instrument @param {number} interval in seconds */
  bars(instrument, interval, { last = 100, timeout = 10 } = {}) {
    return this.#ask(this.#engine.queries.bars(instrument, interval, last), timeout);
  }

  close() {
    globalThis.document?.removeEventListener("visibilitychange", this.#wake);
    this.#engine.close();
    this.#wake();
  }

  /** @template T @param {import("./queries.js").Operation<T>} query @param {number} timeout */
  async #ask(query, timeout) {
    const operation = this.#engine.ask(query, timeout);
    for (;;) {
      const next = operation.next();
      if (next.done) return next.value;
      await this.#wait(next.value);
    }
  }

  /** Waits for socket activity or a deadline. A timer that fires late counts as the application being away.
   * @param {number} untilNs @returns {Promise<void>} */
  #wait(untilNs) {
    const dueNs = Math.min(untilNs, this.#engine.wakeNs);
    return new Promise((resolve) => {
      const waiter = () => {
        clearTimeout(timer);
        this.#waiters.delete(waiter);
        this.#engine.waited(dueNs);
        resolve();
      };
      const timer = setTimeout(waiter, Math.max(0, Math.ceil((dueNs - this.#network.nowNs()) / MS)));
      this.#waiters.add(waiter);
    });
  }
}
