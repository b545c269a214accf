// Events waiting for the application. A book is judged when it is taken, not when it arrived.

import { tradeGap } from "./events.js";
import { checkInterval } from "./series.js";

const PHASES_LOST = "some phases may be missing";

/** @import { Bar, Event } from "./events.js" */
/** @import { Tracked } from "./tracked.js" */
/**
 * With no event it is the instrument's newest book, whatever that is by then. `eventSeq` is a trade's.
 * @typedef {{tracked?: Tracked, event?: Event, eventSeq?: bigint, arrivedNs?: number}} Entry
 */

const EVENTS_MAX = 500_000;

export class Mailbox {
  /** Entries that are posted now are stamped with this time. */
  arrivalNs = 0;
  /** @type {Entry[]} */
  #incoming = [];
  /** These are kept newest first, because `shift` is slow on a long array. @type {Entry[]} */
  #outgoing = [];

  /** @param {number} maxAgeNs */
  constructor(maxAgeNs) {
    this.maxAgeNs = maxAgeNs;
  }

  get length() {
    return this.#incoming.length + this.#outgoing.length;
  }

  /** For how long the oldest event has waited. @param {number} nowNs */
  waitedNs(nowNs) {
    return nowNs - ((this.#outgoing.at(-1) ?? this.#incoming[0])?.arrivedNs ?? nowNs);
  }

  /** @param {Entry} entry */
  post(entry) {
    entry.arrivedNs = this.arrivalNs;
    this.#incoming.push(entry);
  }

  /** @param {string} kind @param {string} message @param {string | null} instrument @param {string | null} reason */
  notify(kind, message, instrument = null, reason = null) {
    this.post({ event: { type: "notice", kind, message, instrument, reason } });
  }

  /** @param {Tracked} tracked */
  bookIsDue(tracked) {
    if (tracked.queued || !tracked.spec.books) return;
    tracked.queued = true;
    this.post({ tracked });
  }

  /** @param {number} nowNs */
  take(nowNs) {
    while (this.length) {
      if (!this.#outgoing.length) [this.#outgoing, this.#incoming] = [this.#incoming.reverse(), []];
      const { tracked, event } = /** @type {Entry} */ (this.#outgoing.pop());
      const handed = tracked ? this.#handOver(tracked, event, nowNs) : event;
      if (handed) return handed;
    }
    return null;
  }

  /** Drops an instrument's waiting updates, because the book that they were built on was wrong. @param {Tracked} tracked */
  dropUpdates(tracked) {
    if (!tracked.updatesWaiting) return;
    tracked.updatesWaiting = 0;
    this.#incoming = this.clear().filter((entry) => entry.tracked !== tracked || entry.event?.type !== "book");
  }

  /** @param {Tracked} tracked */
  firstWaitingSeq(tracked) {
    return this.#entries().find((entry) => entry.tracked === tracked && entry.eventSeq)?.eventSeq;
  }

  /** Empties a full mailbox and reports the loss. Only an application that never reads the stream fills it. */
  shedIfFull() {
    if (this.length <= EVENTS_MAX) return;
    const reason = `the application left more than ${EVENTS_MAX.toLocaleString("en")} events unread`;
    /** @type {Map<Tracked, boolean>} */
    const lostEvents = new Map();
    for (const { tracked, event } of this.clear()) {
      if (tracked) lostEvents.set(tracked, lostEvents.get(tracked) || (!!event && event.type !== "book"));
    }
    this.notify("overflow", reason);
    for (const [tracked, lost] of lostEvents) {
      if (lost) this.post({ tracked, event: tradeGap(tracked.name, null, null, reason) });
      [tracked.queued, tracked.updatesWaiting] = [false, 0];
      this.bookIsDue(tracked);
    }
  }

  /** Empties the mailbox, and returns what it held. */
  clear() {
    const entries = this.#entries();
    [this.#incoming, this.#outgoing] = [[], []];
    return entries;
  }

  #entries() {
    return this.#outgoing.toReversed().concat(this.#incoming);
  }

  /** @param {Tracked} tracked @param {Event | undefined} event @param {number} nowNs @returns {Event | null} */
  #handOver(tracked, event, nowNs) {
    const { books, trades, bars } = tracked.asked;
    if (!event) {
      tracked.queued = false;
      if (!tracked.updatesWaiting) return books ? tracked.show(tracked.book()) : null;
      this.bookIsDue(tracked); // The newest book must not overtake the updates that are waiting.
      return null;
    }
    switch (event.type) {
      case "book": {
        tracked.updatesWaiting -= 1;
        const late = nowNs - event._picture.currency.proof.provedNs > this.maxAgeNs;
        const tooOld = tracked.stream?.expired ?? (late ? "client: this update is being read too late" : null);
        return books ? tracked.show(tracked.judge(event, tooOld)) : null;
      }
      case "bar":
        return handOverBar(tracked, event);
      case "phase":
        return books || trades || bars.length ? event : null;
      case "trade_gap":
        return trades || bars.length || (books && event.reason === PHASES_LOST) ? event : null;
      default:
        return trades ? event : null;
    }
  }
}

/** @param {Tracked} tracked @param {Bar} bar */
function handOverBar(tracked, bar) {
  const series = tracked.series.get(checkInterval(bar.interval));
  if (!series || !bar.final || bar.start < series.handedNs) return bar === series?.provisional ? bar : null;
  series.handedNs = bar.start + series.intervalNs;
  return bar;
}
