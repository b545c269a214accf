// Exact numbers and times, as they are shown.

/** @import { Decimal } from "../client/index.js" */

const THOUSANDS = new Intl.NumberFormat("en");

/** One kind of figure, such as an instrument's prices. It widens to the most decimals seen, and never rounds. */
export class Column {
  places = 0;

  /** @param {Decimal | null | undefined} value */
  widen(value) {
    if (value && -value.exponent > this.places)
      this.places = Math.max(this.places, value.toString().split(".")[1]?.length ?? 0);
  }

  /** @param {Decimal | null | undefined} value */
  show(value) {
    if (!value) return "–";
    return value.toString(this.places).replace(/\d+/, (whole) => THOUSANDS.format(BigInt(whole)));
  }
}

/** @typedef {{price: Column, size: Column}} Columns */

/** Returns the time in nanoseconds since 1970. */
export function now() {
  return BigInt(Date.now()) * 1_000_000n;
}

/** The date in UTC. */
export function today() {
  return new Date().toISOString().slice(0, 10);
}

/** The time in UTC, after its date unless that is today's. @param {bigint} ns since 1970 @param {0 | 3} places */
export function moment(ns, places = 3) {
  const [date, time] = (new Date(Number(ns / 1_000_000n)).toJSON() ?? "?T?").split("T");
  return `${date === today() ? "" : `${date} `}${time.slice(0, places ? 12 : 8)}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 100) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}
