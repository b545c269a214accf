// What the application has asked for. It is restated to every gateway, so none need remember it.

import { checkPattern, canonical, gramsOfName, gramsOfPattern, isGlob, matcher } from "./names.js";
import { checkInterval } from "./series.js";
import { Kind, SECOND, flag, map, optional, small, wireTime } from "./wire.js";

/**
 * @typedef {object} SubscribeOptions
 * @property {boolean} [books]
 * @property {boolean} [trades]
 * @property {number | number[] | null} [bars] an interval in seconds, or several
 * @property {number | null} [depth] levels a side
 * @property {number | null} [interval] the least seconds between books
 * @property {boolean} [everyUpdate] never conflate
 */
/** @typedef {{books: boolean, trades: boolean, bars: bigint[]}} Asked which events the application is to see */
/** @typedef {Asked & {depth: number, intervalNs: number, everyUpdate: boolean}} SubscriptionSpec */
/** @typedef {{id: number, text: string, spec: SubscriptionSpec, sinceNs: number, warned: boolean, gram: string, selects: (key: string) => boolean}} Pattern */

const VIEW_DEPTH_MAX = 50;
const INTERVALS_MAX = 8;

/** @param {object} rest what is left of some options when the known ones are taken */
export function refuseUnknown(rest) {
  const [name] = Object.keys(rest);
  if (name !== undefined) throw new TypeError(`there is no option ${JSON.stringify(name)}`);
}

/** @param {SubscribeOptions} options @returns {SubscriptionSpec} */
export function checkWant({ books = true, trades = true, bars, depth, interval, everyUpdate = false, ...rest }) {
  refuseUnknown(rest);
  const intervals = [...new Set([bars ?? []].flat().map(checkInterval))].sort((one, other) => Number(one - other));
  if (intervals.length > INTERVALS_MAX)
    throw new RangeError(`a subscription may have bars of at most ${INTERVALS_MAX} intervals`);
  if (!books && !trades && !intervals.length) throw new RangeError("a subscription needs books, trades or bars");
  if (depth != null && !(Number.isInteger(depth) && depth >= 1 && depth <= 2 ** 31)) {
    throw new RangeError(`depth must be a whole number from 1 up, or null for the full book, not ${depth}`);
  }
  if (interval != null && interval !== 0 && !(interval >= 0.01 && interval <= 3600)) {
    throw new RangeError(`interval must be from 0.01 to 3600 seconds, or null, not ${interval}`);
  }
  if (everyUpdate && interval) throw new RangeError("everyUpdate and interval contradict each other: choose one");
  const intervalNs = Math.round((interval ?? 0) * SECOND);
  return {
    books: !!books,
    trades: !!trades,
    depth: depth ?? Infinity,
    intervalNs,
    everyUpdate: !!everyUpdate,
    bars: intervals,
  };
}

/** What an OPEN says will be sent. Its bars are left out: they come by RECENT. @param {unknown} value @returns {SubscriptionSpec} */
export function readSpec(value) {
  const fields = map(value);
  return checkWant({
    books: optional(flag, fields.books) ?? true,
    trades: optional(flag, fields.trades) ?? true,
    depth: optional(small, fields.depth),
    interval: (optional(small, fields.interval_ns) ?? 0) / SECOND,
    everyUpdate: optional(flag, fields.every_update) ?? false,
  });
}

/** The depth that the gateway cuts to. A deeper book is sent whole, and cut here. @param {SubscriptionSpec} spec */
export function viewDepth(spec) {
  return spec.depth <= VIEW_DEPTH_MAX && !spec.everyUpdate ? spec.depth : null;
}

/** @param {Pattern} pattern @param {number} nowNs */
export function subscribeRecord({ id, text, spec, sinceNs }, nowNs) {
  const { books, trades, depth, intervalNs, everyUpdate, bars } = spec;
  const fields = {
    books,
    trades,
    depth: depth === Infinity ? null : depth,
    interval_ns: BigInt(intervalNs),
    every_update: everyUpdate,
  };
  return [Kind.SUBSCRIBE, id, text, bars.length ? { ...fields, bars } : fields, wireTime(nowNs - sinceNs)];
}

export class Patterns {
  /** @type {Map<number, Pattern>} */
  byId = new Map();
  /** @type {Set<number>} */
  unconfirmed = new Set();
  /** The ids of the patterns that ask for trades, bars or every update, none of which can be skipped. @type {Set<number>} */
  unconflated = new Set();
  #nextId = 0;
  /** Each pattern is filed under its rarest gram, so that a name need not be tried against them all. @type {Map<string, Set<Pattern>>} */
  #index = new Map();

  /** @param {string[]} texts @param {SubscriptionSpec} spec @param {number} nowNs */
  add(texts, spec, nowNs) {
    if (!texts.length) throw new RangeError('subscribe needs at least one pattern, such as "binance:BTC*"');
    return texts.map(checkPattern).map((text) => {
      const uses = (/** @type {string} */ gram) => this.#index.get(gram)?.size ?? 0;
      const gram = gramsOfPattern(canonical(text)).reduce((best, each) => (uses(each) < uses(best) ? each : best));
      const pattern = {
        id: ++this.#nextId,
        text,
        spec,
        sinceNs: nowNs,
        warned: false,
        gram,
        selects: matcher(canonical(text)),
      };
      this.byId.set(pattern.id, pattern);
      this.unconfirmed.add(pattern.id);
      if (spec.trades || spec.bars.length || spec.everyUpdate) this.unconflated.add(pattern.id);
      this.#index.set(gram, (this.#index.get(gram) ?? new Set()).add(pattern));
      return pattern;
    });
  }

  /** @param {Pattern} pattern */
  remove(pattern) {
    const group = this.#index.get(pattern.gram);
    group?.delete(pattern);
    if (!group?.size) this.#index.delete(pattern.gram);
    this.byId.delete(pattern.id);
    this.unconfirmed.delete(pattern.id);
    this.unconflated.delete(pattern.id);
  }

  /** @param {number} nowNs */
  restate(nowNs) {
    this.unconfirmed = new Set(this.byId.keys());
    return [...this.byId.values()].map((pattern) => subscribeRecord(pattern, nowNs));
  }

  /** What all the patterns that select a folded name add up to. @param {string} key @returns {Asked | null} */
  askedFor(key) {
    const candidates = [...gramsOfName(key)].flatMap((gram) => [...(this.#index.get(gram) ?? [])]);
    const specs = candidates.filter((pattern) => pattern.selects(key)).map((pattern) => pattern.spec);
    if (!specs.length) return null;
    const asks = (/** @type {"books" | "trades"} */ what) => specs.some((spec) => spec[what]);
    return { books: asks("books"), trades: asks("trades"), bars: [...new Set(specs.flatMap((spec) => spec.bars))] };
  }
}

/** The folded names that a pattern selects. @param {Pattern} pattern @param {Map<string, unknown>} byKey */
export function selected(pattern, byKey) {
  if (isGlob(pattern.text)) return [...byKey.keys()].filter(pattern.selects);
  return [canonical(pattern.text)].filter((key) => byKey.has(key));
}
