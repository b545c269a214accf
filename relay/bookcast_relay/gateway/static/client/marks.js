// The trade and the phase by which a gateway finds a client's place in another epoch.

import { integer, list, optional, text, wireInteger } from "./wire.js";

/** @import { Phase } from "./events.js" */
/** @typedef {{id: string, tsEvent: bigint, tsRecv: bigint | null, price: bigint[] | null, size: bigint[] | null}} TradeMark */

const ID_CHARACTERS_MAX = 1000;
const PHASE_CHARACTERS_MAX = 200;

/** @param {unknown} value `[id, ts_event]`, perhaps with `ts_recv`, a price and a size @returns {TradeMark} */
export function readMark(value) {
  const [id, tsEvent, tsRecv, ...numbers] = list(value);
  const [price, size] = [0, 1].map((at) => optional(list, numbers[at])?.slice(0, 2).map(integer) ?? null);
  return { id: text(id), tsEvent: integer(tsEvent), tsRecv: optional(integer, tsRecv), price, size };
}

/** A very long id could make the cursor too large to send. A gateway then finds the place by the rest. @param {TradeMark} mark */
export function writeMark({ id, tsEvent, tsRecv, price, size }) {
  const fits = id.length <= ID_CHARACTERS_MAX || [...id].length <= ID_CHARACTERS_MAX;
  const numbers = [price, size].map((number) => number && number.map(wireInteger));
  return [fits ? id : "", wireInteger(tsEvent), tsRecv === null ? null : wireInteger(tsRecv), ...numbers];
}

/** @param {{event: Phase, recurs: boolean} | null} last @param {string | null} shown by the book, for when no phase has come */
export function writePhaseMark(last, shown) {
  const phase = last ? last.event.phase : shown;
  const name = phase && [...phase].slice(0, PHASE_CHARACTERS_MAX).join("");
  if (!last) return [name, null, null, null];
  return [name, wireInteger(last.event.tsEvent), wireInteger(last.event.tsRecv), last.recurs || null];
}

/** Whether two handlers may stamp trades differently, given our last trade and the one that the tape resumes after.
 * @param {TradeMark} last @param {TradeMark | null} mark @param {boolean} newEpoch */
export function mayStampDifferently(last, mark, newEpoch) {
  if (mark?.id === last.id) return mark.tsEvent !== last.tsEvent;
  return newEpoch && last.tsEvent === last.tsRecv; // The venue gave no time, so each handler uses its own.
}
