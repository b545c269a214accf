// All of the client's logic, with no socket or clock of its own. It works only while the application is calling it,
// so what it acknowledges is what the application has got to.

import { Book } from "./book.js";
import { Connection } from "./connection.js";
import { Mailbox } from "./mailbox.js";
import { checkPattern, canonical } from "./names.js";
import { Queries } from "./queries.js";
import { Receiver } from "./receiver.js";
import { Patterns, checkWant, selected, subscribeRecord } from "./subscriptions.js";
import { Kind, MS, SECOND } from "./wire.js";

/** @import { Network } from "./connection.js" */
/** @import { Event } from "./events.js" */
/** @import { Operation } from "./queries.js" */
/** @import { Pattern, SubscribeOptions } from "./subscriptions.js" */
/** @import { Stream } from "./tracked.js" */

const AWAY_NS = 100 * MS;
const GRACE_NS = 500 * MS;
const READ_EVERY_NS = 20 * MS;
// With more than this waiting, iteration stops reading and the gateway holds the rest.
const BACKLOG_EVENTS = 10_000;

export class Engine {
  closed = false;
  /** When to call `step`, if nothing arrives first. */
  wakeNs = 0;
  #patterns = new Patterns();
  #graceNs = -Infinity;
  #absenceEndedNs = -Infinity;
  #watchedNs;
  #readNs;
  #clock;
  #mailbox;
  #connection;
  #receiver;

  /** @param {Network} network @param {string[]} addresses @param {object} introduction HELLO's map @param {number} maxAge */
  constructor(network, addresses, introduction, maxAge) {
    if (!(typeof maxAge === "number" && maxAge >= 0.01 && maxAge <= 86_400)) {
      throw new RangeError(`maxAge must be from 0.01 to 86400 seconds, not ${maxAge}`);
    }
    this.#clock = () => network.nowNs();
    // Books turn stale a little early, so that the application knows by the time that `maxAge` is reached.
    this.#mailbox = new Mailbox(Math.round(maxAge * 0.9 * SECOND));
    this.#connection = new Connection(network, [...new Set(addresses)], introduction, this.#mailbox, {
      restate: (nowNs) => this.#restate(nowNs),
      onData: (...message) => this.#receiver.receive(...message).forEach((record) => this.queries.onRecord(record)),
      // A conflated book is the newest whenever it is read, so an application that wants no more cannot lag.
      unreadNs: (nowNs) => (this.#patterns.unconflated.size ? this.#mailbox.waitedNs(nowNs) : 0),
      onLost: (cause, silent) => {
        for (const stream of this.#receiver.streams.values()) stream.condemned = silent;
        this.#receiver.endStreams(cause);
      },
    });
    this.#receiver = new Receiver(this.#mailbox, this.#clock, this.#patterns, (record) =>
      this.#connection.send([record]),
    );
    /** @type {Queries} */
    this.queries = new Queries(this.#clock, this.#connection, this.#receiver, this.#patterns, this.#mailbox);
    this.#watchedNs = this.#readNs = this.#clock();
    this.step();
  }

  /** Returns a function that cancels the subscription. @param {string[]} texts @param {SubscribeOptions} options */
  subscribe(texts, options) {
    this.#checkOpen();
    const nowNs = this.#clock();
    const added = this.#patterns.add(texts, checkWant(options), nowNs);
    this.#reconsider(added);
    this.#connection.send([
      ...this.queries.bookmarks(added, nowNs),
      ...added.map((each) => subscribeRecord(each, nowNs)),
    ]);
    this.#graceNs = nowNs + GRACE_NS;
    return () => {
      const removed = added.splice(0);
      for (const pattern of removed) this.#patterns.remove(pattern);
      this.#reconsider(removed);
      this.#connection.send(removed.map((pattern) => [Kind.UNSUBSCRIBE, pattern.id]));
    };
  }

  /** Every event that is waiting. */
  poll() {
    this.#readUnlessBacklogged();
    const [nowNs, events] = [this.#review(), /** @type {Event[]} */ ([])];
    for (let event; (event = this.#mailbox.take(nowNs));) events.push(event);
    if (!events.length) this.#raiseRefusal();
    return events;
  }

  /** The next event, if one can be had without touching the connection. */
  readyEvent() {
    const nowNs = this.#clock();
    return nowNs < Math.min(this.#readNs + READ_EVERY_NS, this.wakeNs) ? this.#mailbox.take(nowNs) : null;
  }

  /** Waits for the next event. It gives null once the client is closed. @returns {Operation<Event | null>} */
  *nextEvent() {
    while (!this.closed) {
      this.#readUnlessBacklogged();
      // After an absence the socket holds only old news, and the new is one round trip away: wait for it.
      if (this.#connection.behind && this.#clock() < this.#graceNs && this.#mailbox.length < BACKLOG_EVENTS) {
        yield this.#graceNs;
        continue;
      }
      const event = this.#mailbox.take(this.#review());
      if (event) return event;
      this.#raiseRefusal();
      yield Infinity;
    }
    return null;
  }

  /** @param {string} instrument */
  book(instrument) {
    const key = canonical(checkPattern(instrument));
    this.step();
    const tracked = this.#receiver.tracked.get(key);
    if (tracked?.asked.books) return tracked.book();
    if (!this.#patterns.askedFor(key)?.books)
      return Book.stale(instrument, "client: no subscription asks for this book");
    return Book.stale(instrument, this.#trouble() ?? "client: the gateway has not listed this instrument");
  }

  /** The feed that an instrument's book came from. @param {string} instrument */
  feed(instrument) {
    const name = this.#receiver.tracked.get(canonical(checkPattern(instrument)))?.stream?.name;
    const feed = name === undefined ? undefined : this.#receiver.feeds.get(name);
    return name !== undefined && feed ? { name, ...feed } : null;
  }

  /** @template T @param {Operation<T>} query @param {number} timeout seconds @returns {Operation<T>} */
  *ask(query, timeout) {
    if (!(timeout >= 0)) throw new RangeError(`timeout must be a number of seconds, zero or more, not ${timeout}`);
    const untilNs = this.#clock() + timeout * SECOND;
    try {
      for (;;) {
        this.step();
        this.#raiseRefusal();
        const next = query.next();
        if (next.done) return next.value;
        if (this.#clock() >= untilNs) {
          const cause = this.#trouble() ?? `gateway ${this.#connection.address} is slow`;
          throw new DOMException(`no answer in ${timeout} s: ${cause}`, "TimeoutError");
        }
        yield Math.min(next.value, untilNs);
      }
    } finally {
      query.return(/** @type {never} */ (undefined));
    }
  }

  /** Read what has arrived, and do whatever is due. */
  step() {
    this.#checkOpen();
    const nowNs = this.#clock();
    const awayNs = nowNs - this.#watchedNs;
    if (awayNs > AWAY_NS) [this.#graceNs, this.#absenceEndedNs] = [nowNs + GRACE_NS, nowNs];
    this.#mailbox.arrivalNs = nowNs;
    this.wakeNs = this.#connection.step(awayNs);
    this.#mailbox.shedIfFull();
    this.#readNs = this.#watchedNs = this.#review();
  }

  /** Notes that the application was waiting for data until `untilNs`, and so was not away. @param {number} untilNs */
  waited(untilNs) {
    this.#watchedNs = Math.max(this.#watchedNs, Math.min(this.#clock(), untilNs));
  }

  close() {
    this.closed = true;
    this.#mailbox.clear();
    this.#connection.close();
  }

  #checkOpen() {
    if (this.closed) throw new Error("the client is closed");
  }

  #trouble() {
    return this.#connection.problem ?? this.#receiver.noFeed;
  }

  /** @param {number} nowNs */
  #restate(nowNs) {
    this.#receiver.gateway = this.#connection.address;
    const cursors = [...this.#receiver.tracked.values()]
      .map((tracked) => tracked.cursor(nowNs))
      .filter((each) => each !== null);
    return [
      ...cursors,
      ...this.queries.bookmarks([...this.#patterns.byId.values()], nowNs),
      ...this.#patterns.restate(nowNs),
    ];
  }

  /** @param {Pattern[]} patterns */
  #reconsider(patterns) {
    for (const key of new Set(patterns.flatMap((pattern) => selected(pattern, this.#receiver.tracked)))) {
      const [tracked, asked] = [this.#receiver.tracked.get(key), this.#patterns.askedFor(key)];
      if (asked) {
        tracked?.ask(asked);
      } else if (tracked) {
        this.#receiver.forget(key, tracked);
        this.queries.forgetBookmark(key);
      }
    }
  }

  #readUnlessBacklogged() {
    if (this.#mailbox.length < BACKLOG_EVENTS) return this.step();
    const nowNs = this.#clock();
    this.#connection.acknowledge(nowNs, nowNs - this.#watchedNs);
  }

  #raiseRefusal() {
    const { refusal } = this.#connection;
    this.#connection.refusal = null;
    if (refusal) throw refusal;
  }

  /** Mark the books of each stream stale or live by its age. Returns the time. */
  #review() {
    const [nowNs, receiver] = [this.#clock(), this.#receiver];
    /** @type {Set<Stream | null>} */
    const flipped = new Set();
    for (const stream of [...receiver.streams.values(), ...receiver.oldStreams]) {
      const expiryNs = stream.proof.provedNs + this.#mailbox.maxAgeNs;
      const expired = nowNs < expiryNs && !stream.condemned ? null : this.#blame(stream, nowNs);
      if (!expired) this.wakeNs = Math.min(this.wakeNs, expiryNs);
      if (expired !== stream.expired) flipped.add(stream);
      stream.expired = expired;
    }
    if (flipped.size || receiver.streamsMoved) {
      const all = [...receiver.tracked.values()];
      const inUse = new Set(all.map((tracked) => tracked.stream));
      [receiver.oldStreams, receiver.streamsMoved] = [receiver.oldStreams.filter((stream) => inUse.has(stream)), false];
      for (const tracked of all) if (flipped.has(tracked.stream)) this.#mailbox.bookIsDue(tracked);
    }
    return nowNs;
  }

  /** @param {Stream} stream @param {number} nowNs */
  #blame(stream, nowNs) {
    const { address, heardNs, sentNs, behind } = this.#connection;
    const halfNs = this.#mailbox.maxAgeNs / 2;
    if (stream.ended) return this.#blameEnded(stream, stream.ended);
    if (stream.fault) return stream.fault;
    if (nowNs < this.#absenceEndedNs + GRACE_NS || nowNs > this.#watchedNs + AWAY_NS)
      return "client: the application has not been reading";
    if (nowNs - heardNs > Math.max(halfNs, 500 * MS)) return `gateway ${address} is silent`;
    if (behind || nowNs - sentNs > halfNs) return `client: the link from gateway ${address} is lagging`;
    return `gateway ${address}: its feed is lagging`;
  }

  /** Says why an ended stream is stale. Its own cause may be long mended, so the present connection's comes first.
   * @param {Stream} stream @param {string} cause */
  #blameEnded(stream, cause) {
    const [{ streams, noFeed, unreached }, gateway] = [this.#receiver, `gateway ${this.#connection.address}`];
    if (!streams.size) return noFeed || cause;
    const successor = [...streams.values()].find(({ name }) => name === stream.name);
    if (!successor) return unreached || `${gateway} has no feed named ${stream.name}`;
    if (successor.fault || !stream.severed) return successor.fault || cause;
    // The book is on its way, so a new reason would only be noise.
    if (this.#patterns.unconfirmed.size || this.#connection.behind) return stream.expired ?? cause;
    return `${gateway} does not offer this instrument to this client`;
  }
}
