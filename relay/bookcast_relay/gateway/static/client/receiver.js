// Folds a gateway's messages into feeds and books.

import { canonical } from "./names.js";
import { OutOfStep, updatesOf } from "./replica.js";
import { readSpec } from "./subscriptions.js";
import { Tape } from "./tape.js";
import { Stream, Tracked } from "./tracked.js";
import { Kind, Malformed, SECOND, integer, list, map, optional, small, text } from "./wire.js";

/** @import { Entry, Mailbox } from "./mailbox.js" */
/** @import { Patterns } from "./subscriptions.js" */
/** @import { WireRecord } from "./wire.js" */
/** @typedef {{stateSeq: bigint, entry: Entry}} Placed */

/** @type {number[]} */
const ABOUT_INSTRUMENT = [Kind.DIGEST, Kind.SYNC, Kind.TAPE, Kind.EXPIRED, Kind.CLOSED, Kind.RECENT];

// Malformed records may cost at most CURES_MAX new sessions in CURES_NS.
const CURES_MAX = 4;
const CURES_NS = 60 * SECOND;

export class Receiver {
  /** By folded name. @type {Map<string, Tracked>} */
  tracked = new Map();
  /** These are the present connection's streams, by the gateway's number for the feed. @type {Map<number, Stream>} */
  streams = new Map();
  /** These have ended, but still vouch for books that no newer stream has taken over. @type {Stream[]} */
  oldStreams = [];
  /** A stream has ended or a book has changed streams, so some of `oldStreams` may be out of use. */
  streamsMoved = false;
  /** Every feed met, by name. @type {Map<string, {epoch: string, source: string, endedAt: bigint | null}>} */
  feeds = new Map();
  /** @type {string | null} */
  noFeed = null;
  /** Why the gateway may lack some feed. @type {string | null} */
  unreached = null;
  gateway = "";
  /** @type {Set<Tracked>} */
  #changed = new Set();
  /** With everyUpdate, one message's books and other events. @type {Map<Tracked, {books: Placed[], others: Placed[]}>} */
  #ordered = new Map();
  /** These are the times of the last few reconnections for malformed records. @type {number[]} */
  #curedNs = Array(CURES_MAX).fill(-Infinity);
  #mailbox;
  #clock;
  #patterns;
  #send;

  /** @param {Mailbox} mailbox @param {() => number} clock @param {Patterns} patterns @param {(record: WireRecord) => void} send */
  constructor(mailbox, clock, patterns, send) {
    this.#mailbox = mailbox;
    this.#clock = clock;
    this.#patterns = patterns;
    this.#send = send;
    this.tape = new Tape(mailbox, clock, (entry, stateSeq) => this.#post(entry, stateSeq));
  }

  /** @param {string} cause */
  endStreams(cause) {
    for (const stream of this.streams.values()) this.#end(stream, cause);
    // The older streams were waiting for this connection too, so they get the same cause.
    for (const stream of this.streams.size || this.noFeed ? this.oldStreams : [])
      [stream.ended, stream.severed] = [cause, true];
    [this.streams, this.noFeed, this.unreached] = [new Map(), null, null];
  }

  /** @param {string} key @param {Tracked} tracked */
  forget(key, tracked) {
    this.tracked.delete(key);
    tracked.touch();
    tracked.ask({ books: false, trades: false, bars: [] });
    tracked.stream = null;
    for (const { byId } of this.streams.values()) if (byId.get(tracked.wireId) === tracked) byId.delete(tracked.wireId);
  }

  /** Returns the records that are about no instrument or feed. @param {unknown[]} records @param {number} sentNs @param {unknown[]} ages @param {unknown[]} quiet */
  receive(records, sentNs, ages, quiet) {
    const others = [];
    let stream = this.streams.get(0);
    try {
      for (const each of records) {
        const record = list(each);
        const kind = small(record[0]);
        if ((kind >= 0 && kind < Kind.FIRST_UNSEQUENCED) || ABOUT_INSTRUMENT.includes(kind)) {
          const tracked = stream?.byId.get(small(record[1]));
          if (stream && tracked) this.#onInstrument(tracked, kind, record, stream);
        } else if (kind === Kind.FROM) {
          stream = this.streams.get(small(record[1]));
          if (!stream) throw new Malformed("a record is from a feed that was never announced");
        } else if (kind === Kind.OPEN && stream) {
          this.#open(stream, small(record[1]), text(record[2]), record[3]);
        } else if (kind === Kind.FEED) {
          this.#onFeed(optional(small, record[1]), map(record[2]));
          stream = this.streams.get(0);
        } else {
          others.push(record);
        }
      }
    } finally {
      this.#postBooks();
    }
    // Proofs advance only now, so that this message's proof never covers a picture that the message replaced.
    for (const [number, { proof }] of this.streams) {
      const provedNs = sentNs - Math.max(optional(small, ages[number]) ?? Infinity, 0);
      if (provedNs > proof.provedNs)
        Object.assign(proof, { provedNs, quietNs: Math.max(optional(small, quiet[number]) ?? 0, 0) });
    }
    return others;
  }

  /** @param {Tracked} tracked @param {number} kind @param {WireRecord} record @param {Stream} stream */
  #onInstrument(tracked, kind, record, stream) {
    const { name } = tracked;
    try {
      if (kind < Kind.FIRST_EVENT) this.#onState(tracked, kind, record, stream.epoch);
      else if (kind < Kind.FIRST_UNSEQUENCED) this.tape.onEvent(tracked, kind, record, stream);
      else if (kind === Kind.SYNC) this.#sync(tracked, record[2], stream);
      else if (kind === Kind.TAPE) this.tape.place(tracked, record, stream.epoch);
      else if (kind === Kind.CLOSED) this.tape.closeBars(tracked, record);
      else if (kind === Kind.RECENT && this.tape.startBars(tracked, record)) this.#changed.add(tracked);
      // A book that could not be read asks for a snapshot at each digest, which limits how often it tries.
      else if (kind === Kind.DIGEST && tracked.flaw) this.#send([Kind.RESYNC, name]);
      else if (kind === Kind.DIGEST && tracked.bookEpoch === stream.epoch) tracked.replica.verify(record);
      else if (kind === Kind.EXPIRED) {
        this.#mailbox.notify(
          "cursor_expired",
          `${name}: the gateway no longer has the updates that we missed, and sent a snapshot`,
          name,
        );
      }
    } catch (error) {
      if (error instanceof OutOfStep) this.#resync(tracked, error);
      else this.#onBadRecord(tracked, kind, record, /** @type {Error} */ (error));
    }
  }

  /** @param {Tracked} tracked @param {OutOfStep} error */
  #resync(tracked, { kind, message }) {
    try {
      this.#postBooks();
      this.#mailbox.dropUpdates(tracked);
      this.#mailbox.notify(kind, `${tracked.name}: ${message}; rebuilding the book`, tracked.name);
      tracked.withheld = `client: ${message}`;
      this.#send([Kind.RESYNC, tracked.name]);
    } finally {
      this.#discardBook(tracked);
    }
  }

  /** A new session cures a passing fault, and loses nothing. One that keeps coming costs only its instrument.
   * @param {Tracked} tracked @param {number} kind @param {WireRecord} record @param {Error} error */
  #onBadRecord(tracked, kind, record, error) {
    const cause = `gateway ${this.gateway} sent a malformed record: ${error.message}`;
    if (!tracked.badKinds.includes(kind) && this.#clock() - this.#curedNs[0] > CURES_NS) {
      this.#curedNs = [...this.#curedNs.slice(1), this.#clock()];
      if (kind < Kind.FIRST_UNSEQUENCED || kind === Kind.RECENT) tracked.badKinds.push(kind);
      this.#discardBook(tracked);
      throw error;
    }
    if (kind >= Kind.FIRST_EVENT) {
      this.tape.announceGap(tracked, null, cause);
      if (kind !== Kind.RECENT && String(record[2]) === String(tracked.eventSeq + 1n)) tracked.eventSeq += 1n;
      return;
    }
    if (!tracked.flaw) {
      this.#mailbox.notify("malformed", `${tracked.name}: ${cause}`, tracked.name, "protocol_error");
      this.#send([Kind.RESYNC, tracked.name]);
    }
    tracked.flaw = cause;
    this.#discardBook(tracked);
  }

  /** Stops trusting the book, because a bad record may be half applied to it. @param {Tracked} tracked */
  #discardBook(tracked) {
    tracked.replica.joined = false;
    this.#touch(tracked);
  }

  /** @param {Tracked} tracked @param {number} kind @param {WireRecord} record @param {string} epoch */
  #onState(tracked, kind, record, epoch) {
    const replaces = kind === Kind.SNAPSHOT || kind === Kind.VIEW;
    for (const update of tracked.spec.everyUpdate && kind === Kind.RUN ? updatesOf(record) : [record]) {
      const moved = replaces
        ? tracked.rebuild(update, epoch)
        : tracked.bookEpoch === epoch && tracked.replica.apply(update);
      if (moved) this.#moved(tracked);
    }
  }

  /** @param {Tracked} tracked @param {unknown} withheld @param {Stream} stream */
  #sync(tracked, withheld, stream) {
    const reason = withheld === null ? null : `gateway ${this.gateway}: ${text(withheld)}`;
    [tracked.stream, tracked.withheld, this.streamsMoved] = [stream, reason, true];
    if (reason) tracked.replica.joined = false;
    this.#moved(tracked);
  }

  /** @param {Tracked} tracked */
  #touch(tracked) {
    tracked.touch();
    this.#changed.add(tracked);
  }

  /** @param {Tracked} tracked */
  #moved(tracked) {
    this.#touch(tracked);
    if (tracked.spec.everyUpdate && !tracked.unsound()) {
      tracked.updatesWaiting += 1;
      this.#post({ tracked, event: tracked.picture() }, tracked.replica.seq);
    }
  }

  /** @param {Entry & {tracked: Tracked}} entry @param {bigint} stateSeq */
  #post(entry, stateSeq) {
    // If everyUpdate has ended in this message, later events must not overtake those that are still being held.
    if (!entry.tracked.spec.everyUpdate && !this.#ordered.has(entry.tracked)) return this.#mailbox.post(entry);
    const lists = this.#ordered.get(entry.tracked) ?? { books: [], others: [] };
    lists[entry.event?.type === "book" ? "books" : "others"].push({ stateSeq, entry });
    this.#ordered.set(entry.tracked, lists);
  }

  #postBooks() {
    const [ordered, changed] = [this.#ordered, this.#changed];
    [this.#ordered, this.#changed] = [new Map(), new Set()];
    // The gateway may send an instrument's events before or after its updates: books go where they belong.
    for (const { books, others } of ordered.values()) {
      let next = 0;
      for (const { stateSeq, entry } of others) {
        while (next < books.length && books[next].stateSeq <= stateSeq) this.#mailbox.post(books[next++].entry);
        this.#mailbox.post(entry);
      }
      for (const { entry } of books.slice(next)) this.#mailbox.post(entry);
    }
    for (const tracked of changed) this.#mailbox.bookIsDue(tracked);
    // Bars have a loop of their own, so that a malformed one cannot keep a book from being delivered.
    for (const tracked of changed) this.tape.previewBars(tracked);
  }

  /** @param {Stream} stream @param {number} id @param {string} name @param {unknown} fields */
  #open(stream, id, name, fields) {
    const [key, spec] = [canonical(name), readSpec(fields)];
    const asked = this.#patterns.askedFor(key);
    if (stream.barred || !asked) return;
    const tracked = this.tracked.get(key) ?? new Tracked(name, asked, spec, this.#clock);
    this.tracked.set(key, tracked);
    stream.byId.set(id, tracked);
    [tracked.spec, tracked.wireId] = [spec, id];
    if (!spec.books) tracked.replica.joined = false;
    if (!spec.trades) this.tape.stopTrades(tracked);
    if (tracked.stream === stream) {
      // Until the book is in step again, this stream's proof does not cover it.
      tracked.touch();
      const still = (tracked.stream = new Stream(stream.name, stream.epoch, stream.source));
      [still.proof, still.expired] = [{ ...stream.proof }, stream.expired];
      this.#end(still, `gateway ${this.gateway}: catching up after a change of subscription`);
    }
  }

  /** @param {number | null} number @param {Record<string, any>} fields */
  #onFeed(number, fields) {
    let fault = optional(text, fields.fault);
    this.noFeed = number === null ? fault : null;
    this.unreached = number === null ? null : optional(text, fields.unreached);
    if (number === null) return this.#mailbox.notify("no_feed", fault || "the gateway has no feed");
    const [name, epoch, source] = [fields.name, fields.epoch, fields.source].map(text);
    let stream = this.streams.get(number);
    if (stream?.epoch !== epoch) {
      if (stream)
        this.#end(stream, `gateway ${this.gateway}: the feed's new epoch does not have this instrument, or not yet`);
      this.streams.set(number, (stream = new Stream(name, epoch, source)));
    }
    const known = this.feeds.get(name) ?? { epoch, source };
    if (known.source === "live" && source !== "live") {
      [stream.barred, fault] = [
        true,
        `gateway ${this.gateway}: its ${name} is a ${source}, and cannot stand in for live`,
      ];
    } else {
      this.feeds.set(name, { epoch, source, endedAt: optional(integer, fields.ended_at) });
      if (known.epoch !== epoch)
        this.#mailbox.notify("epoch_change", `feed ${name} has a new epoch, ${epoch}; rebuilding its books`);
    }
    if (fault !== stream.fault) {
      stream.fault = fault;
      this.#mailbox.notify(fault ? "feed_fault" : "feed_recovered", fault || `feed ${name} is current again`);
    }
  }

  /** @param {Stream} stream @param {string} cause */
  #end(stream, cause) {
    [stream.ended, stream.byId, this.streamsMoved] = [cause, new Map(), true];
    this.oldStreams.push(stream);
  }
}
