// An instrument's event sequence: trades, gaps, phases and bars.

import { readTimes, readTrade, tradeGap } from "./events.js";
import { mayStampDifferently, readMark } from "./marks.js";
import { canonical } from "./names.js";
import { REPEATED, Repeats } from "./repeats.js";
import { Series, readBuilt, readRules } from "./series.js";
import { Kind, Malformed, SECOND, integer, optional, sequence, text, unpackList } from "./wire.js";

/** @import { Event, TradeGap } from "./events.js" */
/** @import { Entry, Mailbox } from "./mailbox.js" */
/** @import { Stream, Tracked } from "./tracked.js" */
/** @import { WireRecord } from "./wire.js" */

/** For how long a subscription carries on from the end of a history. */
export const BOOKMARK_NS = 60 * SECOND;
const UNSUBSCRIBED = "for a while, no subscription asked for trades";

export class Tape {
  /** Where a history of bars ended, by interval and folded name. @type {Map<string, {endNs: bigint, readNs: number}>} */
  #barMarks = new Map();
  #repeats = new Repeats();
  #mailbox;
  #clock;
  #post;

  /** @param {Mailbox} mailbox @param {() => number} clock @param {(entry: Entry & {tracked: Tracked}, stateSeq: bigint) => void} post */
  constructor(mailbox, clock, post) {
    this.#mailbox = mailbox;
    this.#clock = clock;
    this.#post = post;
  }

  /** The record is read whole before the cursor moves, so a malformed one is asked for again. @param {Tracked} tracked @param {number} kind @param {WireRecord} record @param {Stream} stream */
  onEvent(tracked, kind, record, stream) {
    const [seq, count, stateSeq] = [sequence(record[2]), sequence(record[3]), integer(record[4])];
    if (count < 1n || count > seq) throw new Malformed("an event's sequence is out of range");
    const afterId = tracked.trade?.id ?? null;
    const event = readEvent(tracked.name, kind, record, afterId);
    const built = kind === Kind.BAR && readBuilt(record.slice(7));
    if (seq <= tracked.eventSeq) return;
    if (seq - count > tracked.eventSeq && tracked.spec.trades) {
      const beforeId = event?.type === "trade" ? event.id : null;
      this.#postGap(tracked, stateSeq, tradeGap(tracked.name, afterId, beforeId, "the gateway skipped events"));
    }
    tracked.eventSeq = seq;
    if (built) {
      for (const series of tracked.series.values()) this.#postAll(tracked, stateSeq, series.add(built));
    } else if (event && this.#repeats.isRepeat(event, stream)) {
      if (event.type !== "trade") return;
      for (const series of tracked.series.values()) series.restamp(event.tsEvent);
      if (!tracked.inGap) this.#postGap(tracked, stateSeq, tradeGap(tracked.name, afterId, null, REPEATED));
    } else if (event?.type === "trade") {
      [tracked.trade, tracked.inGap] = [readMark([event.id, event.tsEvent, event.tsRecv, record[8], record[9]]), false];
      this.#post({ tracked, event, eventSeq: seq }, stateSeq);
      if (!event.late) for (const series of tracked.series.values()) series.expect(event.tsEvent);
    } else if (event?.type === "trade_gap") {
      this.#postGap(tracked, stateSeq, event);
    } else if (event) {
      if (event.type === "phase") {
        // Adding trades starts a tape from when they were asked for, which may be before a phase that has come.
        if (tracked.phase?.epoch === stream.epoch && seq <= tracked.phase.seq) return;
        tracked.phase = { epoch: stream.epoch, seq, event, recurs: record[8] === true };
      }
      // The application gets the book as it stood when the phase began, and then the phase.
      if (event.type === "phase" && tracked.spec.books && !tracked.spec.everyUpdate) this.#mailbox.post({ tracked });
      this.#post({ tracked, event }, stateSeq);
    }
  }

  /** @param {Tracked} tracked @param {WireRecord} record a TAPE @param {string} epoch */
  place(tracked, record, epoch) {
    let [seq, mark] = [sequence(record[2]), optional(readMark, record[3])];
    const [gap, beforeId] = [optional(text, record[4]), optional(text, record[5])];
    const [last, newEpoch] = [tracked.trade, epoch !== tracked.eventEpoch];
    const movesOn = tracked.tapeHasTrades && !newEpoch && seq > tracked.eventSeq;
    // A gateway that is told to drop trades and to add them again starts afresh, and sees no gap in that.
    if (gap || (movesOn && last && mark && mark.id !== last.id))
      this.announceGap(tracked, beforeId, gap || UNSUBSCRIBED);
    if (last && mayStampDifferently(last, mark, newEpoch)) {
      for (const series of tracked.series.values()) series.restamp(mark?.tsEvent);
    }
    if (newEpoch) tracked.tapeLeftSeq = 0n;
    else if (seq < tracked.tapeLeftSeq) [seq, mark] = [tracked.tapeLeftSeq, null]; // The application has had the trades up to there.
    if (newEpoch || movesOn || !tracked.tapeHasTrades) {
      [tracked.eventEpoch, tracked.eventSeq, tracked.trade] = [epoch, seq, mark ?? last];
    }
    tracked.tapeHasTrades = tracked.spec.trades;
  }

  /** The gateway has stopped sending trades. Only an application that has asked for them again is shown the gap.
   * @param {Tracked} tracked */
  stopTrades(tracked) {
    if (!tracked.tapeHasTrades) return;
    this.announceGap(tracked, null, UNSUBSCRIBED);
    [tracked.tapeHasTrades, tracked.tapeLeftSeq, tracked.inGap] = [false, tracked.eventSeq, false];
  }

  /** @param {Tracked} tracked @param {string | null} beforeId @param {string} reason */
  announceGap(tracked, beforeId, reason) {
    this.#postGap(tracked, 0n, tradeGap(tracked.name, tracked.trade?.id ?? null, beforeId, reason));
  }

  /** Returns true if the record begins a new series. @param {Tracked} tracked @param {WireRecord} record a RECENT */
  startBars(tracked, record) {
    const [series, page] = [new Series(tracked.name, integer(record[2]), readRules(record[3])), record[4]];
    if (!tracked.asked.bars.includes(series.intervalNs)) return false;
    const old = tracked.series.get(series.intervalNs);
    if (old?.baseNs === series.baseNs && old.rules.origin === series.rules.origin) {
      this.#postAll(tracked, 0n, old.addPage(page));
      return false;
    }
    tracked.series.set(series.intervalNs, series);
    if (!series.baseNs) this.#mailbox.notify("no_bars", series.refusal, tracked.name);
    const mark = this.#barMarks.get(markKey(series));
    this.#barMarks.delete(markKey(series));
    if (old) {
      [series.finalNs, series.handedNs] = [old.finalNs, old.handedNs];
    } else if (mark && this.#clock() - mark.readNs <= BOOKMARK_NS) {
      series.finalNs = series.handedNs = mark.endNs;
    } else {
      series.addPage(page); // The bars that this completes are from before the subscription.
      series.handedNs = series.finalNs;
      return true;
    }
    this.#postAll(tracked, 0n, series.addPage(page));
    return true;
  }

  /** @param {Tracked} tracked @param {WireRecord} record a CLOSED */
  closeBars(tracked, record) {
    for (const series of tracked.series.values())
      this.#postAll(tracked, tracked.replica.seq, series.close(record.slice(2)));
  }

  /** @param {Tracked} tracked */
  previewBars(tracked) {
    const packed = tracked.replica.fields.bars;
    if (!tracked.series.size || !packed || tracked.eventEpoch !== tracked.bookEpoch || tracked.unsound()) return;
    const openBars = unpackList(packed).map(readBuilt);
    for (const series of tracked.series.values()) {
      const event = series.preview(openBars);
      if (event) this.#mailbox.post({ tracked, event });
    }
  }

  /** A subscription that soon follows a history carries on from its end. @param {Series} history */
  markBars(history) {
    const readNs = this.#clock();
    this.#barMarks.delete(markKey(history));
    this.#barMarks.set(markKey(history), { endNs: history.finalNs, readNs });
    for (const [key, mark] of this.#barMarks) {
      if (readNs - mark.readNs <= BOOKMARK_NS) break;
      this.#barMarks.delete(key);
    }
  }

  /** @param {Tracked} tracked @param {bigint} stateSeq @param {Event[]} events */
  #postAll(tracked, stateSeq, events) {
    for (const event of events) this.#post({ tracked, event }, stateSeq);
  }

  /** @param {Tracked} tracked @param {bigint} stateSeq @param {TradeGap} event */
  #postGap(tracked, stateSeq, event) {
    for (const series of tracked.series.values()) series.gap();
    tracked.inGap = true;
    this.#post({ tracked, event }, stateSeq);
  }
}

/** @param {Series} series */
function markKey(series) {
  return `${series.intervalNs} ${canonical(series.instrument)}`;
}

/** @param {string} instrument @param {number} kind @param {WireRecord} record @param {string | null} afterId @returns {Event | null} */
function readEvent(instrument, kind, record, afterId) {
  switch (kind) {
    case Kind.TRADE:
      return readTrade(instrument, record);
    case Kind.GAP:
      return tradeGap(instrument, optional(text, record[7]) || afterId, optional(text, record[8]), text(record[9]));
    case Kind.PHASE:
      return { type: "phase", instrument, phase: text(record[7]), ...readTimes(record) };
    case Kind.BREAK:
      return { type: "trade_break", instrument, id: text(record[7]), ...readTimes(record) };
    default:
      return null;
  }
}
