// What the stream holds besides books. Times are nanoseconds since 1970.

import { Malformed, decimal, integer, optional, text } from "./wire.js";

/** @import { Book } from "./book.js" */
/** @import { Decimal } from "./decimal.js" */
/** @import { WireRecord } from "./wire.js" */

/**
 * @typedef {object} Trade
 * @property {"trade"} type
 * @property {string} instrument
 * @property {string} id
 * @property {bigint} tsEvent
 * @property {bigint} tsRecv
 * @property {Decimal} price
 * @property {Decimal} size
 * @property {"buy" | "sell" | null} side the taker's
 * @property {boolean} late
 */
/**
 * The trades whose `tsEvent` is in the `interval` seconds from `start`.
 * @typedef {object} Bar
 * @property {"bar"} type
 * @property {string} instrument
 * @property {number} interval
 * @property {bigint} start
 * @property {Decimal} open
 * @property {Decimal} high
 * @property {Decimal} low
 * @property {Decimal} close
 * @property {Decimal} volume
 * @property {boolean} final until then it is provisional, and a later Bar with the same start replaces it
 * @property {boolean} incomplete some of its trades may be missing
 */
/** @typedef {{type: "trade_gap", instrument: string, afterId: string | null, beforeId: string | null, reason: string}} TradeGap */
/** @typedef {{type: "trade_break", instrument: string, id: string, tsEvent: bigint, tsRecv: bigint}} TradeBreak */
/** @typedef {{type: "phase", instrument: string, phase: string, tsEvent: bigint, tsRecv: bigint}} Phase */
/** @typedef {{type: "notice", kind: string, message: string, instrument: string | null, reason: string | null}} Notice */
/** @typedef {Book | Trade | Bar | TradeGap | TradeBreak | Phase | Notice} Event */
/** @typedef {{name: string, feed: string, source: string, tickSize: Decimal | null, lotSize: Decimal | null}} Instrument */

/** Every gateway has turned this client away, for a reason that trying again will not cure. */
export class Refused extends Error {
  /** @param {string} message @param {string} reason such as "unauthorized" */
  constructor(message, reason) {
    super(message);
    this.name = "Refused";
    this.reason = reason;
  }
}

/** @param {string} instrument @param {WireRecord} record @returns {Trade} */
export function readTrade(instrument, record) {
  const [id, price, size, side, late] = record.slice(7);
  if (side !== "buy" && side !== "sell" && side !== null) throw new Malformed("a trade's side is buy, sell or nil");
  return {
    type: "trade",
    instrument,
    id: text(id),
    ...readTimes(record),
    price: decimal(price),
    size: decimal(size),
    side,
    late: late === true,
  };
}

/** @param {WireRecord} record an event */
export function readTimes(record) {
  return { tsEvent: integer(record[5]), tsRecv: integer(record[6]) };
}

/** @param {Record<string, any>} fields @returns {Instrument} */
export function readInstrument({ name, feed, source, tick, lot }) {
  return {
    name: text(name),
    feed: text(feed),
    source: text(source),
    tickSize: optional(decimal, tick),
    lotSize: optional(decimal, lot),
  };
}

/** @param {string} instrument @param {string | null} afterId @param {string | null} beforeId @param {string} reason @returns {TradeGap} */
export function tradeGap(instrument, afterId, beforeId, reason) {
  return { type: "trade_gap", instrument, afterId, beforeId, reason };
}
