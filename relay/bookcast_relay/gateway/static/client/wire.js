// Bytes to records and back, and the checks on what a record holds. docs/protocol.md gives the layouts.

import { Decoder, Encoder, ExtData } from "../vendor/msgpack/index.mjs";
import { Decimal } from "./decimal.js";

/** @typedef {any[]} WireRecord */

export const VERSION = 1;
export const Kind = Object.freeze({
  RUN: 0,
  DELTA: 1,
  SNAPSHOT: 2,
  VIEW: 3,
  FIRST_EVENT: 16,
  TRADE: 16,
  GAP: 17,
  PHASE: 18,
  BREAK: 19,
  BAR: 20,
  FIRST_UNSEQUENCED: 32,
  DIGEST: 33,
  CLOSE: 34,
  CLOSED: 36,
  HELLO: 64,
  ACK: 65,
  SUBSCRIBE: 66,
  UNSUBSCRIBE: 67,
  CURSOR: 68,
  RESYNC: 69,
  LIST: 70,
  TRADES: 71,
  BARS: 72,
  DATA: 80,
  FEED: 81,
  FROM: 82,
  OPEN: 83,
  SYNC: 84,
  SUBSCRIBED: 85,
  ANSWER: 86,
  EXPIRED: 87,
  TAPE: 88,
  RECENT: 89,
});

// The client's own times are numbers of nanoseconds. A venue's need all 64 bits, and are bigints.
export const MS = 1e6;
export const SECOND = 1e9;

const BIG_INTEGER = 1;
const BIG_INTEGER_BYTES_MAX = 128;
const EXPONENT_MAX = 60;

/** The gateway sent something that is not the protocol. */
export class Malformed extends Error {}

const extensionCodec = {
  tryToEncode: (/** @type {unknown} */ value) => (value instanceof ExtData ? value : null),
  /** @param {Uint8Array} bytes @param {number} type */
  decode(bytes, type) {
    if (type !== BIG_INTEGER) return null;
    return BigInt.asIntN(
      8 * bytes.length,
      bytes.reduce((sum, byte) => (sum << 8n) | BigInt(byte), 0n),
    );
  },
};

const encoder = new Encoder({ useBigInt64: true, extensionCodec });

/** An integer that may pass 32 bits must be a bigint, or it would go as a float. @param {WireRecord} record */
export function pack(record) {
  return encoder.encode(record);
}

/** Every value in a message. @param {unknown} bytes @returns {any[]} */
export function unpack(bytes) {
  if (!(bytes instanceof Uint8Array)) throw new Malformed("expected binary data");
  const limits = { maxArrayLength: bytes.length, maxExtLength: BIG_INTEGER_BYTES_MAX };
  return [...new Decoder({ useBigInt64: true, extensionCodec, ...limits }).decodeMulti(bytes)];
}

/** The array that a binary holds. @param {unknown} bytes */
export function unpackList(bytes) {
  return list(unpack(bytes)[0]);
}

/** @param {string} expected @returns {never} */
function refuse(expected) {
  throw new Malformed(`expected ${expected}`);
}

/** @param {unknown} value */
export function integer(value) {
  if (typeof value === "bigint") return value;
  return Number.isSafeInteger(value) ? BigInt(/** @type {number} */ (value)) : refuse("an integer");
}

/** A kind, an id or a local time. @param {unknown} value */
export function small(value) {
  const number = Number(integer(value));
  return Math.abs(number) < 2 ** 60 ? number : refuse("a smaller integer");
}

/** @param {unknown} value */
export function sequence(value) {
  const seq = integer(value);
  return seq >= 0n && seq < 1n << 62n ? seq : refuse("a sequence number");
}

/** @param {unknown} value */
export function text(value) {
  return typeof value === "string" ? value : refuse("text");
}

/** @param {unknown} value */
export function flag(value) {
  return typeof value === "boolean" ? value : refuse("true or false");
}

/** @param {unknown} value @returns {any[]} */
export function list(value) {
  return Array.isArray(value) ? value : refuse("an array");
}

/** @param {any} value @returns {Record<string, any>} */
export function map(value) {
  return value && Object.getPrototypeOf(value) === Object.prototype ? value : refuse("a map");
}

/** @param {unknown} value */
export function exponent(value) {
  const number = small(value);
  return Math.abs(number) <= EXPONENT_MAX ? number : refuse(`an exponent from -${EXPONENT_MAX} to ${EXPONENT_MAX}`);
}

/** @param {unknown} value */
export function decimal(value) {
  const [mantissa, power] = list(value);
  return new Decimal(integer(mantissa), exponent(power));
}

/** @template T @param {(value: unknown) => T} read @param {unknown} value */
export function optional(read, value) {
  return value === null || value === undefined ? null : read(value);
}

/** A local time or duration, for the wire. @param {number} ns */
export function wireTime(ns) {
  return BigInt(Math.floor(Math.min(ns, 2 ** 59)));
}

/** An integer of any size, for the wire. @param {bigint} value */
export function wireInteger(value) {
  if (BigInt.asIntN(64, value) === value) return value;
  const bytes = [];
  for (let rest = value; BigInt.asIntN(8 * bytes.length, value) !== value; rest >>= 8n)
    bytes.unshift(Number(rest & 255n));
  return new ExtData(BIG_INTEGER, Uint8Array.from(bytes));
}

/** `Math.max` refuses bigints. @param {bigint} one @param {bigint} other */
export function larger(one, other) {
  return one > other ? one : other;
}
