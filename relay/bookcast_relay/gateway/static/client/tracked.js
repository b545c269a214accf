// One instrument inside the client: its copy of the book, its place in the tape, and whether it can be shown.

import { Book, UNPROVED, levelCount } from "./book.js";
import { writeMark, writePhaseMark } from "./marks.js";
import { Replica } from "./replica.js";
import { viewDepth } from "./subscriptions.js";
import { Kind, larger, sequence, small, wireTime } from "./wire.js";

/** @import { Proof } from "./book.js" */
/** @import { Phase } from "./events.js" */
/** @import { TradeMark } from "./marks.js" */
/** @import { Fields } from "./replica.js" */
/** @import { Series } from "./series.js" */
/** @import { Asked, SubscriptionSpec } from "./subscriptions.js" */
/** @import { WireRecord } from "./wire.js" */

const EPOCHS_REMEMBERED = 8;

/** One epoch of one feed, over one connection. Its proof stops moving when either ends. */
export class Stream {
  /** @type {Proof} */
  proof = { ...UNPROVED };
  /** @type {Map<number, Tracked>} */
  byId = new Map();
  /** What the gateway says is wrong upstream. @type {string | null} */
  fault = null;
  /** @type {string | null} */
  ended = null;
  /** A lost connection ended this stream. */
  severed = false;
  /** This is a replay or a simulation, and so cannot stand in for the live feed that the client had. */
  barred = false;
  /** Its gateway went silent, so its books are stale now, whatever their age. */
  condemned = false;
  /** Why its books are stale, while they are. @type {string | null} */
  expired = null;

  /** @param {string} name @param {string} epoch @param {string} source */
  constructor(name, epoch, source) {
    this.source = source;
    this.name = name;
    this.epoch = epoch;
  }
}

export class Tracked {
  wireId = -1;
  replica = new Replica();
  /** @type {string | null} */
  bookEpoch = null;
  /** This stream's proof covers the book. @type {Stream | null} */
  stream = null;
  /** @type {string | null} */
  withheld = null;
  /** What is wrong with a record that keeps the book from being built. @type {string | null} */
  flaw = null;
  /** The kinds of this instrument's malformed records that have already cost a new session. @type {number[]} */
  badKinds = [];
  /** @type {string | null} */
  eventEpoch = null;
  eventSeq = 0n;
  tapeHasTrades = false;
  /** The last event before the gateway stopped sending this epoch's trades. */
  tapeLeftSeq = 0n;
  /** @type {TradeMark | null} */
  trade = null;
  /** A gap has been posted since the last trade. */
  inGap = false;
  /** The last phase that was posted. @type {{epoch: string, seq: bigint, event: Phase, recurs: boolean} | null} */
  phase = null;
  /** By interval. @type {Map<bigint, Series>} */
  series = new Map();
  /** A Book is due in the stream. */
  queued = false;
  /** How many everyUpdate Books are in the stream. */
  updatesWaiting = 0;
  /** @type {Book | null} */
  #shown = null;
  /** @type {Book | null} */
  #lastLive = null;
  /** @type {Book | null} */
  #picture = null;
  /** The depth of the view that the replica holds, or null for a full book. @type {number | null} */
  #heldDepth = null;
  /** The highest sequence that the book reached in each epoch that it has left. @type {Map<string | null, bigint>} */
  #leftAt = new Map();
  #clock;

  /** @param {string} name @param {Asked} asked by the application @param {SubscriptionSpec} spec as the gateway says that it sends @param {() => number} clock */
  constructor(name, asked, spec, clock) {
    this.name = name;
    this.asked = asked;
    this.spec = spec;
    this.#clock = clock;
  }

  /** @param {Asked} asked */
  ask(asked) {
    this.asked = asked;
    this.series = new Map([...this.series].filter(([intervalNs]) => asked.bars.includes(intervalNs)));
  }

  /** Call this when the book or its stream changes. The old picture keeps the proof that it had. */
  touch() {
    const currency = this.#picture?._picture.currency;
    if (currency) currency.proof = { ...currency.proof };
    this.#picture = null;
  }

  /** Take a snapshot or a view. True if it shows anything new. @param {WireRecord} record @param {string} epoch */
  rebuild(record, epoch) {
    const depth = small(record[0]) === Kind.VIEW ? viewDepth(this.spec) : null;
    if (epoch !== this.bookEpoch) {
      // A failover can come back to an epoch by way of a gateway that is behind what was shown of it.
      this.#leftAt.set(this.bookEpoch, larger(this.replica.seq, this.#leftAt.get(this.bookEpoch) ?? 0n));
      this.#leftAt = new Map([...this.#leftAt].slice(-EPOCHS_REMEMBERED));
      [this.replica, this.bookEpoch] = [new Replica(), epoch];
    }
    const replica = this.replica;
    const { seq, levels, fields, scale } = replica;
    const comparable = replica.joined && depth === this.#heldDepth;
    if (comparable && sequence(record[2]) < seq) return false;
    const wasBehind = this.#isBehind();
    replica.join(record);
    [this.#heldDepth, this.flaw] = [depth, null];
    if (!comparable || wasBehind || (depth === null && replica.seq > seq)) return true;
    const sameLevels =
      levels.equals(replica.levels) && Object.values(scale).join() === Object.values(replica.scale).join();
    if (replica.seq === seq && !sameLevels)
      replica.fail("digest_mismatch", `the book at sequence ${seq} differs from the gateway's`);
    return !sameLevels || !sameFields(fields, replica.fields);
  }

  /** All that any gateway needs to carry on. @param {number} nowNs @returns {WireRecord | null} */
  cursor(nowNs) {
    const epoch = (this.spec.books && this.bookEpoch) || this.eventEpoch;
    if (epoch === null) return null;
    const fields = {
      epoch,
      state_seq: this.bookEpoch === epoch ? this.replica.seq : null,
      whole: this.replica.joined && this.#heldDepth === null,
      event_seq: this.eventEpoch === epoch ? this.eventSeq : null,
      trades: this.tapeHasTrades,
      trade: this.trade && writeMark(this.trade),
      phase: writePhaseMark(this.phase, this.replica.fields.phase ?? null),
      age_ns: wireTime(nowNs - (this.stream?.proof.provedNs ?? nowNs)),
    };
    return [Kind.CURSOR, this.name, fields];
  }

  /** The book as it stands, whatever its age. */
  picture() {
    if (this.#picture) return this.#picture;
    const { seq, tsEvent, tsRecv, levels, scale, fields } = this.replica;
    const { depth, intervalNs } = this.spec;
    const state = fields.state === "live" || fields.state === "partial" ? fields.state : "stale";
    const currency = { proof: this.stream?.proof ?? UNPROVED, intervalNs, clock: this.#clock };
    const picture = {
      epoch: this.bookEpoch,
      seq,
      tsEvent,
      tsRecv,
      sides: levels.picture(),
      depth,
      scale,
      fields,
      currency,
    };
    return (this.#picture = new Book(this.name, state, fields.reason ?? null, picture));
  }

  /** Why the copy cannot be shown at any age. */
  unsound() {
    if (this.withheld || this.flaw) return this.withheld || this.flaw;
    const shallow = this.#heldDepth !== null && this.#heldDepth !== viewDepth(this.spec);
    if (!this.stream || !this.replica.joined || shallow || this.bookEpoch !== this.stream.epoch) {
      return "client: waiting for the gateway's snapshot";
    }
    return this.#isBehind() ? "client: the gateway is behind what was already shown of this epoch" : null;
  }

  /** @param {Book} picture @param {string | null} tooOld */
  judge(picture, tooOld) {
    if (picture.state === "stale") {
      const reason = tooOld || picture.reason || "handler: the book is in a state that this client does not know";
      return Book.stale(this.name, reason, picture, this.#lastLive);
    }
    this.#lastLive = picture;
    return tooOld ? Book.stale(this.name, tooOld, picture, picture) : picture;
  }

  book() {
    const [reason, expired] = [this.unsound(), this.stream?.expired ?? null];
    if (reason) return Book.stale(this.name, expired ?? reason, this.#lastLive, this.#lastLive);
    return this.judge(this.picture(), expired);
  }

  /** Notes that the application is being shown `book`. Returns null if it holds nothing new. @param {Book} book */
  show(book) {
    const shown = this.#shown;
    this.#shown = book;
    if (!shown) return book;
    if (shown.state === "stale" && book.state === "stale") {
      return shown.reason === book.reason && shown.phase === book.phase ? null : book;
    }
    if (shown.epoch === book.epoch && shown.state !== "stale" && book.state !== "stale") {
      if (shown.seq === book.seq && levelCount(shown) === levelCount(book)) {
        shown._picture.currency = book._picture.currency; // The application's copy must go on being proved current.
        this.#shown = shown;
        return null;
      }
      book.updates = Number(book.seq - shown.seq);
    }
    return book;
  }

  #isBehind() {
    return this.replica.seq < (this.#leftAt.get(this.bookEpoch) ?? 0n);
  }
}

/** @param {Fields} one @param {Fields} other */
function sameFields(one, other) {
  const names = /** @type {(keyof Fields)[]} */ (Object.keys({ ...one, ...other }));
  return names.every((name) => String(one[name]) === String(other[name]));
}
