// Questions put to the gateway: the directory, recent trades and recent bars.

import { readInstrument, readTrade } from "./events.js";
import { readMark, writeMark } from "./marks.js";
import { checkPattern, canonical } from "./names.js";
import { Series, checkInterval, readRules } from "./series.js";
import { selected } from "./subscriptions.js";
import { BOOKMARK_NS } from "./tape.js";
import { Kind, MS, list, map, optional, sequence, small, text, wireTime } from "./wire.js";

/** @import { Connection } from "./connection.js" */
/** @import { Bar, Instrument, Trade } from "./events.js" */
/** @import { Mailbox } from "./mailbox.js" */
/** @import { Receiver } from "./receiver.js" */
/** @import { Pattern, Patterns } from "./subscriptions.js" */
/** @import { WireRecord } from "./wire.js" */
/** @template T @typedef {Generator<number, T, void>} Operation yields the time by which it must be resumed */

const RETRY_NS = 100 * MS;
const HISTORY_BARS_MAX = 1500;

export class Queries {
  #nextId = 0;
  /** A query's answer is undefined until it comes. @type {Map<number, Record<string, any> | null | undefined>} */
  #answers = new Map();
  /** Each marks where a history of trades ended, so that a subscription can carry on from there. @type {Map<string, {name: string, cursor: object, readNs: number}>} */
  #bookmarks = new Map();
  #clock;
  #connection;
  #receiver;
  #patterns;
  #mailbox;

  /** @param {() => number} clock @param {Connection} connection @param {Receiver} receiver @param {Patterns} patterns @param {Mailbox} mailbox */
  constructor(clock, connection, receiver, patterns, mailbox) {
    this.#clock = clock;
    this.#connection = connection;
    this.#receiver = receiver;
    this.#patterns = patterns;
    this.#mailbox = mailbox;
  }

  /** @param {WireRecord} record */
  onRecord(record) {
    const kind = small(record[0]);
    if (kind === Kind.ANSWER && this.#answers.has(small(record[1])))
      this.#answers.set(small(record[1]), optional(map, record[2]));
    const pattern = kind === Kind.SUBSCRIBED && this.#patterns.byId.get(small(record[1]));
    if (!pattern) return;
    const [matches, entitled, quoted] = [small(record[2]), optional(list, record[3]), `'${pattern.text}'`];
    this.#patterns.unconfirmed.delete(pattern.id);
    if (!pattern.warned && entitled?.length) {
      this.#mailbox.notify(
        "not_entitled",
        `this token may see nothing that matches ${quoted}, only ${entitled.join(", ")}`,
      );
    } else if (!pattern.warned && !matches) {
      this.#mailbox.notify("unmatched", `no instrument matches ${quoted}`);
    }
    pattern.warned = !matches;
  }

  /** @param {Pattern[]} patterns @param {number} nowNs @returns {WireRecord[]} */
  bookmarks(patterns, nowNs) {
    this.#bookmarks = new Map([...this.#bookmarks].filter(([, mark]) => nowNs - mark.readNs < BOOKMARK_NS));
    const keys = new Set(
      patterns.flatMap((pattern) => (pattern.spec.trades ? selected(pattern, this.#bookmarks) : [])),
    );
    return [...this.#bookmarks]
      .filter(([key]) => keys.has(key) && !this.#receiver.tracked.get(key)?.tapeHasTrades)
      .map(([, { name, cursor, readNs }]) => [Kind.CURSOR, name, { ...cursor, age_ns: wireTime(nowNs - readNs) }]);
  }

  /** @param {string} key */
  forgetBookmark(key) {
    this.#bookmarks.delete(key);
  }

  /** @param {string} pattern @returns {Operation<Instrument[]>} */
  *instruments(pattern) {
    /** @type {Instrument[]} */
    const found = [];
    for (;;) {
      const { items, more } = yield* this.#ask(Kind.LIST, checkPattern(pattern), found.at(-1)?.name ?? "");
      for (const item of list(items)) found.push(readInstrument(map(item)));
      if (!more) return found;
    }
  }

  /** Asks for the names after the last possible character, so that the answer has a version and no items. @returns {Operation<string>} */
  *directoryVersion() {
    const { version } = yield* this.#ask(Kind.LIST, "*", "\u{10ffff}");
    return `${this.#connection.number}.${version}`;
  }

  /** @param {string} instrument @param {number} last @returns {Operation<Trade[]>} */
  *trades(instrument, last) {
    const key = canonical(checkPattern(instrument));
    checkCount(last, "trades");
    for (;;) {
      while (this.#isLoading(key)) yield Infinity;
      const tracked = this.#receiver.tracked.get(key);
      let [epoch, cursor] = /** @type {[string | null, bigint | null]} */ ([null, null]);
      if (tracked?.tapeHasTrades && (tracked.asked.trades || tracked.asked.bars.length)) {
        // End just before the first trade that the stream has yet to hand over.
        const waitingSeq = this.#mailbox.firstWaitingSeq(tracked);
        [epoch, cursor] = [tracked.eventEpoch, waitingSeq ? waitingSeq - 1n : tracked.eventSeq];
      }
      const first = yield* this.#ask(Kind.TRADES, instrument, BigInt(last), cursor);
      const name = nameOf(first, instrument);
      let [page, records] = [first, list(first.items)];
      while (page.more && page.epoch === first.epoch) {
        page = yield* this.#ask(
          Kind.TRADES,
          instrument,
          BigInt(last - records.length),
          sequence(records.at(-1)[2]) - 1n,
        );
        records = records.concat(list(page.items));
      }
      if (page.epoch === first.epoch && first.epoch === (epoch ?? first.epoch)) {
        if (cursor === null) this.#bookmark(key, first);
        return records.reverse().map((record) => readTrade(name, list(record)));
      }
      yield* this.#pause();
    }
  }

  /** A history, ending just before the first final bar that the stream has yet to hand over.
   * @param {string} instrument @param {number} interval @param {number} last @returns {Operation<Bar[]>} */
  *bars(instrument, interval, last) {
    const intervalNs = checkInterval(interval);
    checkCount(last, "bars");
    const answer = yield* this.#ask(Kind.BARS, checkPattern(instrument), intervalNs, HISTORY_BARS_MAX);
    const history = new Series(nameOf(answer, instrument), intervalNs, readRules(answer.rules));
    if (!history.baseNs) throw new RangeError(history.refusal);
    /** @type {Bar[]} */
    let bars = [];
    for (const event of [...history.addPage(answer), ...history.close(answer.closed)]) {
      if (event.type === "bar") bars.push(event);
      else bars = []; // Like a history of trades, this one starts after the last hole.
    }
    const live = this.#receiver.tracked.get(canonical(history.instrument))?.series.get(intervalNs);
    if (live) bars = bars.filter((bar) => bar.start < live.handedNs);
    else this.#receiver.tape.markBars(history);
    return last ? bars.slice(-last) : [];
  }

  /** @param {string} key @param {Record<string, any>} answer to TRADES */
  #bookmark(key, { name, epoch, event_seq, trade }) {
    const cursor = {
      epoch: text(epoch),
      state_seq: null,
      whole: false,
      event_seq: sequence(event_seq),
      trades: true,
      trade: optional((value) => writeMark(readMark(value)), trade),
    };
    this.#bookmarks.set(key, { name, cursor, readNs: this.#clock() });
  }

  /** Whether the instrument's trades are subscribed to, but the gateway has not yet said where they start. @param {string} key */
  #isLoading(key) {
    const unplaced = this.#patterns.askedFor(key)?.trades && !this.#receiver.tracked.get(key)?.tapeHasTrades;
    return unplaced && (this.#patterns.unconfirmed.size > 0 || this.#connection.behind);
  }

  /** Asks again after a reconnect, and while the gateway is not ready.
   * @param {number} kind @param {unknown[]} rest @returns {Operation<Record<string, any>>} */
  *#ask(kind, ...rest) {
    const connection = this.#connection;
    for (;;) {
      while (!connection.established) yield Infinity;
      const [id, number] = [++this.#nextId, connection.number];
      this.#answers.set(id, undefined);
      try {
        connection.send([[kind, id, ...rest]]);
        while (this.#answers.get(id) === undefined && connection.number === number) yield Infinity;
        const answer = this.#answers.get(id);
        if (answer) return answer;
      } finally {
        this.#answers.delete(id);
      }
      yield* this.#pause();
    }
  }

  /** @returns {Operation<void>} */
  *#pause() {
    const untilNs = this.#clock() + RETRY_NS;
    while (this.#clock() < untilNs) yield untilNs;
  }
}

/** @param {number} last @param {string} what */
function checkCount(last, what) {
  if (!Number.isSafeInteger(last) || last < 0)
    throw new RangeError(`last must be a whole number of ${what}, not ${last}`);
}

/** @param {Record<string, any>} answer @param {string} asked */
function nameOf(answer, asked) {
  if (!("name" in answer)) throw new RangeError(`unknown instrument '${asked}'`);
  return text(answer.name);
}
