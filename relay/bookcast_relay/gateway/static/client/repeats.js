// The last defence against a repeat: it remembers recent events, and drops any that another epoch sends again.
// A gateway knows only the client's last trade, so it cannot tell when a restarted handler sends old ones under new stamps.

/** @import { Event } from "./events.js" */
/** @import { Stream } from "./tracked.js" */

export const REPEATED = "the feed's new epoch sent trades that match earlier ones, and they were dropped";
const REMEMBERED = 32_768;

/** One for all of a client's instruments. */
export class Repeats {
  /** The epoch that told each event, by the event's identity. @type {Map<string, string>} */
  #newer = new Map();
  /** @type {Map<string, string>} */
  #older = new Map();
  /** Each instrument's last phase. @type {Map<string, {phase: string, epoch: string}>} */
  #phases = new Map();

  /** A dropped trade may have been a new one that only looks the same, so announce each run of them as a gap.
   * @param {Event} event @param {Stream} stream */
  isRepeat(event, { source, epoch }) {
    const identity = identityOf(event, source);
    if (identity === null) return false;
    if (event.type === "phase" && event.tsEvent === event.tsRecv) {
      // The venue gave no time, so each handler has stamped the phase itself, and only its name can be compared.
      const last = this.#phases.get(event.instrument);
      if (last?.phase === event.phase && last.epoch !== epoch) return true;
    }
    if (this.#newer.size >= REMEMBERED) [this.#newer, this.#older] = [new Map(), this.#newer];
    const toldBy = this.#newer.get(identity) ?? this.#older.get(identity) ?? epoch;
    this.#newer.set(identity, toldBy);
    if (event.type === "phase" && toldBy === epoch) this.#phases.set(event.instrument, { phase: event.phase, epoch });
    return toldBy !== epoch;
  }
}

/** @param {Event} event @param {string} source */
function identityOf(event, source) {
  switch (event.type) {
    case "trade":
      // A simulation makes the same trades anew each time that it starts.
      return source === "sim" ? null : JSON.stringify([event.instrument, event.id, `${event.price} ${event.size}`]);
    case "trade_break":
      return JSON.stringify([event.instrument, event.id]);
    case "phase":
      return JSON.stringify([event.instrument, event.phase, `${event.tsEvent}`]);
    default:
      return null;
  }
}
