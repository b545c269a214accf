// Bars of one interval, put together from those of a built interval. Each final one comes out once, in order.

import { tradeGap } from "./events.js";
import { Malformed, SECOND, decimal, flag, integer, larger, list, map, optional, unpackList } from "./wire.js";

/** @import { Bar, TradeGap } from "./events.js" */
/** @typedef {ReturnType<typeof readBuilt>} Built */
/** @typedef {ReturnType<typeof readRules>} Rules */

const NEVER = -(1n << 62n);
const INTERVAL_NS_MIN = 0.1 * SECOND;
const INTERVAL_NS_MAX = 7 * 86_400 * SECOND;

/** @param {number} seconds */
export function checkInterval(seconds) {
  const ns = Math.round(seconds * SECOND);
  if (typeof seconds === "number" && ns > 0 && ns <= INTERVAL_NS_MAX && ns % INTERVAL_NS_MIN === 0) return BigInt(ns);
  throw new RangeError(
    `a bar's interval must be a multiple of 0.1 seconds, up to a week, not ${JSON.stringify(seconds)}`,
  );
}

/** @param {unknown} value */
export function readRules(value) {
  const fields = optional(map, value) ?? { intervals_ns: [], origin_ns: 0 };
  const intervals = list(fields.intervals_ns).map((ns) => checkInterval(Number(integer(ns)) / SECOND));
  return { intervals, origin: integer(fields.origin_ns) };
}

/** One bar of a built interval. @param {unknown} tail of a BAR record */
export function readBuilt(tail) {
  const parts = list(tail);
  const [interval, start] = [integer(parts[0]), integer(parts[1])];
  const [open, high, low, close, volume] = parts.slice(2, 7).map(decimal);
  if (interval <= 0n) throw new Malformed("a bar's interval must be above zero");
  const history = {
    incomplete: flag(parts[7]),
    wholeSince: integer(parts[8]),
    previousEnd: optional(integer, parts[9]),
  };
  return { interval, start, end: start + interval, open, high, low, close, volume, ...history };
}

export class Series {
  /** The end of the last final bar; nothing before it comes out again. */
  finalNs = NEVER;
  /** The end of the last final bar that the application has taken. */
  handedNs = NEVER;
  /** The newest provisional bar. Any older one that is still in the mailbox is skipped. @type {Bar | null} */
  provisional = null;
  /** The end of the last built bar. */
  #knownNs = NEVER;
  /** @type {Bar | null} */
  #pending = null;
  /** Built bars are in doubt, up to the first whole one that ends after this. @type {bigint | null} */
  #seamNs = null;
  /** Built bars known to have opened, by end, each as last seen. @type {Map<bigint, Built | null>} */
  #owed = new Map();

  /** @param {string} instrument @param {bigint} intervalNs @param {Rules} rules */
  constructor(instrument, intervalNs, rules) {
    this.instrument = instrument;
    this.intervalNs = intervalNs;
    this.rules = rules;
    /** The longest built interval that divides this one, or 0. */
    this.baseNs = rules.intervals.filter((built) => intervalNs % built === 0n).reduce(larger, 0n);
  }

  /** Says why the handler's bars cannot make this interval. */
  get refusal() {
    const built = this.rules.intervals.map((ns) => `${Number(ns) / SECOND} s`).join(" or ");
    const cause = built ? `that is no multiple of ${built}` : "its handler builds none";
    return `${this.instrument} has no bars of ${Number(this.intervalNs) / SECOND} s: ${cause}`;
  }

  /** Notes a trade that was not late, so that it is a gap if its bar never comes. @param {bigint} tsEvent */
  expect(tsEvent) {
    if (!this.baseNs) return;
    const endNs = this.#start(tsEvent, this.baseNs) + this.baseNs;
    if (!this.#owed.has(endNs)) this.#owed.set(endNs, null);
  }

  /** @param {Built} built */
  add(built) {
    return built.interval === this.baseNs ? [...this.#settle(built.start), ...this.#take(built)] : [];
  }

  /** Takes a page of the gateway's recent final bars. @param {unknown} page */
  addPage(page) {
    const { items, gap } = map(page);
    const events = list(items).flatMap((bytes) => this.add(readBuilt(unpackList(bytes).slice(7))));
    if (gap) this.gap();
    return events;
  }

  gap() {
    this.#pending &&= { ...this.#pending, incomplete: true };
  }

  /** A new handler stamps trades differently, so one may be in its bars and the old one's, or in neither.
   * @param {bigint} tsEvent its stamp for the last trade that the old one gave */
  restamp(tsEvent = NEVER) {
    this.gap();
    this.#seamNs = larger(tsEvent, this.#seamNs ?? tsEvent);
  }

  /** @param {unknown} closed `[through, ended]` */
  close(closed) {
    const [throughNs, ended] = [integer(list(closed)[0]), flag(list(closed)[1])];
    return [...this.#settle(throughNs), ...this.#finish(throughNs, ended)];
  }

  /** The provisional bar, if it has changed. @param {Built[]} openBars */
  preview(openBars) {
    const built = openBars.find((each) => each.interval === this.baseNs && each.end > this.#floorNs);
    if (built) this.#owed.set(built.end, built);
    const bar = built ? this.#extended(built) : this.#pending;
    if (!bar || (this.provisional && Object.values(bar).join() === Object.values(this.provisional).join())) return null;
    return (this.provisional = bar);
  }

  get #floorNs() {
    return larger(this.#knownNs, this.finalNs);
  }

  /** @param {bigint} timeNs @param {bigint} intervalNs */
  #start(timeNs, intervalNs) {
    return timeNs - ((((timeNs - this.rules.origin) % intervalNs) + intervalNs) % intervalNs);
  }

  #missing() {
    return tradeGap(this.instrument, null, null, "final bars are missing");
  }

  /** A handler that dies takes its open bars with it, and its successor may have begun too late to have them. @param {bigint} throughNs */
  #settle(throughNs) {
    const due = [...this.#owed].filter(([endNs]) => endNs <= throughNs).sort(([one], [other]) => Number(one - other));
    return due.flatMap(([endNs, lastSeen]) => {
      this.#owed.delete(endNs);
      if (lastSeen) return this.#take({ ...lastSeen, incomplete: true });
      if (endNs <= this.#floorNs) return [];
      this.gap();
      return [this.#missing()];
    });
  }

  /** @param {Built} built @returns {(Bar | TradeGap)[]} */
  #take(built) {
    if (built.end <= this.#floorNs) return [];
    if (built.wholeSince > this.#knownNs) this.gap();
    const before = this.#finish(built.start);
    const skipped = this.#floorNs > NEVER && (built.previousEnd || NEVER) > this.#floorNs;
    [this.#pending, this.#knownNs] = [this.#extended(built), built.end];
    if (this.#seamNs !== null && built.end > this.#seamNs && !built.incomplete) this.#seamNs = null;
    return [...before, ...(skipped ? [this.#missing()] : []), ...this.#finish(built.end)];
  }

  /** @param {bigint} throughNs @returns {Bar[]} */
  #finish(throughNs, ended = false) {
    const bar = this.#pending;
    if (!bar) return [];
    const cutShort = bar.start + this.intervalNs > throughNs;
    if (cutShort && !ended) return [];
    [this.#pending, this.provisional, this.finalNs] = [null, null, bar.start + this.intervalNs];
    return [{ ...bar, final: true, incomplete: bar.incomplete || cutShort }];
  }

  /** @param {Built} built @returns {Bar} */
  #extended(built) {
    const [start, bar] = [this.#start(built.start, this.intervalNs), this.#pending];
    let { open, high, low, close, volume, incomplete } = built;
    incomplete ||= this.#seamNs !== null || built.wholeSince > larger(start, this.#knownNs);
    if (bar?.start === start) {
      [open, volume] = [bar.open, bar.volume.add(volume)];
      if (bar.high.compare(high) > 0) high = bar.high;
      if (bar.low.compare(low) < 0) low = bar.low;
      incomplete ||= bar.incomplete;
    }
    const interval = Number(this.intervalNs) / SECOND;
    return {
      type: "bar",
      instrument: this.instrument,
      interval,
      start,
      open,
      high,
      low,
      close,
      volume,
      final: false,
      incomplete,
    };
  }
}
