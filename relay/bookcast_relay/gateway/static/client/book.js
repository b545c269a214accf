// A book as the application sees it: a picture that never changes, turned into Decimals only where it is read.

import { Decimal } from "./decimal.js";
import { SECOND } from "./wire.js";

/** @import { Chunks } from "./levels.js" */
/** @import { Fields, Scale } from "./replica.js" */
/** @typedef {readonly [price: Decimal, size: Decimal]} Level */
/**
 * @typedef {object} Proof
 * @property {number} provedNs up to when, on the client's clock, something is known to be current
 * @property {number} quietNs for how long before that its source had given no sign of life
 */
/**
 * What a Book is made from. It shares its feed's proof while it is the newest, and then keeps the last that it had.
 * @typedef {object} Picture
 * @property {string | null} epoch
 * @property {bigint} seq
 * @property {bigint} tsEvent
 * @property {bigint} tsRecv
 * @property {Chunks[]} sides
 * @property {number} depth
 * @property {Scale} scale
 * @property {Fields} fields
 * @property {Currency} currency
 */
/** @typedef {{proof: Proof, intervalNs: number, clock: () => number}} Currency */

const [BID, ASK] = [0, 1];
export const UNPROVED = Object.freeze({ provedNs: -Infinity, quietNs: 0 });
const HALF = new Decimal(5n, -1);

/** @type {Picture} */
const NOTHING = {
  epoch: null,
  seq: 0n,
  tsEvent: 0n,
  tsRecv: 0n,
  sides: [[], []],
  depth: Infinity,
  scale: { priceExponent: 0, sizeExponent: 0, origin: 0n },
  fields: {},
  currency: { proof: UNPROVED, intervalNs: 0, clock: () => 0 },
};

export class Book {
  /** @readonly */
  type = /** @type {const} */ ("book");
  /** How many updates it stands for since the last Book of this instrument; 0 after a new start. */
  updates = 0;
  /** @type {(readonly Level[])[]} */
  #levels = [];

  /**
   * @param {string} instrument
   * @param {"live" | "partial" | "stale"} state
   * @param {string | null} reason why it is not live, naming the hop
   * @param {Picture} picture
   * @param {Book | null} lastLive on a stale book: the old picture, for greying out
   */
  constructor(instrument, state, reason, picture, lastLive = null) {
    this.instrument = instrument;
    this.state = state;
    this.reason = reason;
    this.epoch = picture.epoch;
    this.seq = picture.seq;
    this.tsEvent = picture.tsEvent;
    this.tsRecv = picture.tsRecv;
    this.phase = picture.fields.phase ?? null;
    this.lastPrice = picture.fields.last ?? null;
    /** Traded since the epoch began. */
    this.volume = picture.fields.volume ?? new Decimal(0n);
    this.lastLive = lastLive;
    /** This is internal: applications must not use it. */
    this._picture = picture;
    // This keeps the picture out of JSON, spreads and logs.
    Object.defineProperty(this, "_picture", { enumerable: false });
  }

  /** @param {string} instrument @param {string} reason @param {Book | null} like @param {Book | null} lastLive */
  static stale(instrument, reason, like = null, lastLive = null) {
    const { currency } = lastLive?._picture ?? NOTHING;
    const picture = { ...(like?._picture ?? NOTHING), sides: NOTHING.sides, currency };
    return new Book(instrument, "stale", reason, picture, lastLive);
  }

  /** Seconds since the venue's last sign of life that vouches for this picture. Infinite if none ever did. */
  get age() {
    return (this.#sinceProofNs + this._picture.currency.proof.quietNs) / SECOND;
  }

  /** Its age, less any quiet that its venue is allowed between heartbeats. This is what `maxAge` bounds. */
  get sinceProof() {
    return this.#sinceProofNs / SECOND;
  }

  get #sinceProofNs() {
    const { clock, proof, intervalNs } = this._picture.currency;
    return clock() - proof.provedNs + intervalNs;
  }

  /** The levels come best first. There are none if the book is stale. */
  get bids() {
    return (this.#levels[BID] ??= this.#top(BID, this._picture.depth));
  }

  get asks() {
    return (this.#levels[ASK] ??= this.#top(ASK, this._picture.depth));
  }

  get bestBid() {
    return this.#top(BID, 1).at(0) ?? null;
  }

  get bestAsk() {
    return this.#top(ASK, 1).at(0) ?? null;
  }

  get mid() {
    const { bestBid, bestAsk } = this;
    return bestBid && bestAsk && bestBid[0].add(bestAsk[0]).multiply(HALF);
  }

  get spread() {
    const { bestBid, bestAsk } = this;
    return bestBid && bestAsk && bestAsk[0].subtract(bestBid[0]);
  }

  /** @param {number} side @param {number} depth @returns {readonly Level[]} */
  #top(side, depth) {
    const { priceExponent, sizeExponent, origin } = this._picture.scale;
    /** @type {Level[]} */
    const levels = [];
    for (const chunk of this._picture.sides[side]) {
      for (const [key, size] of chunk) {
        if (levels.length === depth) return Object.freeze(levels);
        const price = side === ASK ? origin - (key >> 1n) : origin + (key >> 1n);
        levels.push([new Decimal(price, priceExponent), new Decimal(size, sizeExponent)]);
      }
    }
    return Object.freeze(levels);
  }
}

/** How many levels a book shows, without converting them. @param {Book} book */
export function levelCount({ _picture: { sides, depth } }) {
  const counts = sides.map((chunks) =>
    Math.min(
      depth,
      chunks.reduce((sum, chunk) => sum + chunk.length, 0),
    ),
  );
  return counts[BID] + counts[ASK];
}
