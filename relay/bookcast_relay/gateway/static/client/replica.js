// A copy of one instrument's state, kept in step by records.

import { Levels } from "./levels.js";
import {
  Kind,
  Malformed,
  decimal,
  exponent,
  integer,
  larger,
  list,
  map,
  optional,
  sequence,
  small,
  text,
  unpack,
} from "./wire.js";

/** @import { Decimal } from "./decimal.js" */
/** @import { WireRecord } from "./wire.js" */
/** @typedef {{priceExponent: number, sizeExponent: number, origin: bigint}} Scale */
/**
 * @typedef {object} Fields
 * @property {string | null} [state]
 * @property {string | null} [reason]
 * @property {string | null} [phase]
 * @property {Decimal} [last]
 * @property {Decimal} [volume]
 * @property {unknown} [bars]
 */

/** The copy can no longer be trusted, and has left the stream until a snapshot joins it again. */
export class OutOfStep extends Error {
  /** @param {"instrument_gap" | "digest_mismatch"} kind @param {string} detail */
  constructor(kind, detail) {
    super(detail);
    this.kind = kind;
  }
}

export class Replica {
  joined = false;
  seq = 0n;
  tsEvent = 0n;
  tsRecv = 0n;
  levels = new Levels();
  /** @type {Scale} */
  scale = { priceExponent: 0, sizeExponent: 0, origin: 0n };
  /** @type {Fields} */
  fields = {};
  /** Only a snapshot that covers every update seen can join. */
  #seen = 0n;

  /** True if the record moved the book on. @param {WireRecord} record */
  apply(record) {
    const [seq, count] = [sequence(record[2]), sequence(record[3])];
    if (count < 1n || count > seq) throw new Malformed("a state record's sequence is out of range");
    this.#seen = larger(this.#seen, seq);
    if (!this.joined || seq <= this.seq) return false;
    if (seq - count > this.seq) this.fail("instrument_gap", `updates ${this.seq + 1n} to ${seq - count} are missing`);
    this.#fold(record, seq);
    return true;
  }

  /** Rebuild from a snapshot or a view. @param {WireRecord} record */
  join(record) {
    const seq = sequence(record[2]);
    if (seq < this.#seen) this.fail("instrument_gap", "the gateway's book is older than ours");
    this.#fold(record, seq);
    [this.joined, this.#seen] = [true, seq];
  }

  /** @param {WireRecord} record a DIGEST */
  verify(record) {
    if (this.joined && integer(record[2]) === this.seq && integer(record[3]) !== this.levels.digest()) {
      this.fail("digest_mismatch", `the digest at sequence ${this.seq} does not match`);
    }
  }

  /** @param {OutOfStep["kind"]} kind @param {string} detail @returns {never} */
  fail(kind, detail) {
    this.joined = false;
    throw new OutOfStep(kind, detail);
  }

  /** @param {WireRecord} record @param {bigint} seq */
  #fold(record, seq) {
    const kind = small(record[0]);
    if (kind <= Kind.VIEW) {
      const [keys, sizes] = [list(record[6]).map(integer), list(record[7]).map(integer)];
      if (keys.length !== sizes.length) throw new Malformed("a state record's columns must be of one length");
      [this.tsEvent, this.tsRecv] = [integer(record[4]), integer(record[5])];
      if (kind === Kind.DELTA) this.fields = { ...this.fields, ...readFields(record[8]) };
      if (kind >= Kind.SNAPSHOT) {
        const [price, size, origin] = list(record[9]);
        if (!("state" in map(record[8]))) throw new Malformed("a snapshot needs a state");
        this.scale = { priceExponent: exponent(price), sizeExponent: exponent(size), origin: integer(origin) };
        [this.fields, this.levels] = [readFields(record[8]), new Levels()];
      }
      keys.forEach((key, index) => this.levels.set(key, sizes[index]));
    }
    this.seq = seq;
  }
}

/** @param {unknown} value @returns {Fields} */
function readFields(value) {
  const entries = Object.entries(map(value)).flatMap(([name, field]) => {
    if (["state", "reason", "phase"].includes(name)) return [[name, optional(text, field)]];
    if (["last", "volume"].includes(name)) return [[name, decimal(field)]];
    return name === "bars" ? [[name, field]] : [];
  });
  return Object.fromEntries(entries);
}

/** A run as runs of one update each. @param {WireRecord} run @returns {WireRecord[]} */
export function updatesOf(run) {
  const count = small(run[3]);
  if (count === 1) return [run];
  const [keys, sizes, steps] = [list(run[6]), list(run[7]), unpack(run[8]).map(integer)];
  if (steps.length !== 3 * count) throw new Malformed("a run's steps do not match its count");
  let [seq, tsEvent, tsRecv, end] = [integer(run[2]) - BigInt(count), integer(run[4]), integer(run[5]), 0];
  for (let at = 0; at < steps.length; at += 3) [tsEvent, tsRecv] = [tsEvent - steps[at + 1], tsRecv - steps[at + 2]];
  const updates = [];
  for (let at = 0; at < steps.length; at += 3) {
    const start = end;
    [end, tsEvent, tsRecv] = [end + Number(sequence(steps[at])), tsEvent + steps[at + 1], tsRecv + steps[at + 2]];
    updates.push([Kind.RUN, run[1], ++seq, 1, tsEvent, tsRecv, keys.slice(start, end), sizes.slice(start, end)]);
  }
  if (end !== keys.length) throw new Malformed("a run's steps do not match its keys");
  return updates;
}
