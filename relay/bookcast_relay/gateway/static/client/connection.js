// One session at a time, with any of the gateways: hello, acknowledgements, silence, and trying again.

import { Refused } from "./events.js";
import { Kind, MS, SECOND, VERSION, list, pack, small, text, unpack, wireTime } from "./wire.js";

/** @import { Mailbox } from "./mailbox.js" */
/** @import { WireRecord } from "./wire.js" */
/**
 * One connection attempt. It is never retried.
 * @typedef {object} Link
 * @property {boolean} opening nothing can be sent yet
 * @property {string | null} failure
 * @property {(message: Uint8Array<ArrayBuffer>) => void} send
 * @property {() => unknown[]} receive every message that has arrived
 * @property {() => void} close
 */
/**
 * All that the logic knows of the outside.
 * @typedef {object} Network
 * @property {() => number} nowNs never goes back, and counts time asleep
 * @property {() => number} random from 0 to 1
 * @property {() => boolean} timersAreSlow as in a background tab
 * @property {(address: string) => Link} dial
 */
/**
 * @typedef {object} Owner
 * @property {(nowNs: number) => WireRecord[]} restate all that a gateway needs to carry on where the last left off
 * @property {(records: unknown[], sentNs: number, ages: unknown[], quiet: unknown[]) => void} onData
 * @property {(nowNs: number) => number} unreadNs for how long the oldest event has waited for the application
 * @property {(cause: string, silent: boolean) => void} onLost
 */

const ACK_NS = 75 * MS;
// A shorter wait for the application is not reported, and a longer one is reported this often.
const UNREAD_NS = 250 * MS;
const ACK_BYTES = 256 << 10;
const SILENCE_NS = 1500 * MS;
const SILENCE_NS_MAX = 60 * SECOND;
const GREETING_NS = 750 * MS;
// Opening takes several round trips, and a browser holds back a WebSocket that follows failed ones.
const OPENING_NS = 3 * SECOND;
const BACKOFF_NS = 50 * MS;
const BACKOFF_NS_MAX = SECOND;
const STEADY_NS = 2 * SECOND;
// With one more record, a message is still under the 64 KiB that any gateway accepts.
const REQUEST_BYTES = 56 << 10;
const BEHIND = 1;
const NO_REPLY = 4;
const INCURABLE = ["unauthorized", "version_mismatch", "wrong_role", "limit_exceeded"];

export class Connection {
  /** Counts the connection attempts so far. */
  number = 0;
  established = false;
  /** The gateway has more for us than it has sent. */
  behind = false;
  /** The newest message was sent no earlier than this. */
  sentNs = 0;
  heardNs = 0;
  /** @type {string | null} */
  problem = null;
  /** @type {Refused | null} */
  refusal = null;
  /** @type {Link | null} */
  #link = null;
  #greeted = false;
  #seq = 0;
  #ackedSeq = 0;
  #unackedBytes = 0;
  #ackedNs = -Infinity;
  /** The gateway was last told that the application is lagging. */
  #lagging = false;
  #openedNs = 0;
  #deadlineNs = -Infinity;
  #failures = 0;
  #silences = 0;
  #slowOpenings = 0;
  #forgiven = false;
  /** The gateway to try next comes first. @type {{address: string, notBeforeNs: number, refusal?: string, reported?: string}[]} */
  #peers;
  #network;
  #introduction;
  #mailbox;
  #owner;

  /** @param {Network} network @param {string[]} addresses @param {object} introduction @param {Mailbox} mailbox @param {Owner} owner */
  constructor(network, addresses, introduction, mailbox, owner) {
    this.#peers = addresses
      .map((address) => ({ address, notBeforeNs: -Infinity, lot: network.random() }))
      .sort((one, other) => one.lot - other.lot); // A random order spreads clients over the gateways.
    this.#network = network;
    this.#introduction = { ...introduction, heartbeat_ns: wireTime(mailbox.maxAgeNs * 0.375) };
    this.#mailbox = mailbox;
    this.#owner = owner;
  }

  get address() {
    return this.#peers[0].address;
  }

  /** With no session the records are dropped, since `restate` tells the next one all it needs. @param {WireRecord[]} records */
  send(records) {
    if (!this.#link || !this.#greeted) return;
    /** @type {number[]} */
    const bytes = [];
    for (const record of records) {
      for (const byte of pack(record)) bytes.push(byte);
      if (bytes.length > REQUEST_BYTES) this.#link.send(Uint8Array.from(bytes.splice(0)));
    }
    if (bytes.length) this.#link.send(Uint8Array.from(bytes));
  }

  /** Read, acknowledge and reconnect. Returns when to be called again. @param {number} awayNs */
  step(awayNs) {
    const link = this.#link;
    for (const message of link?.receive() ?? []) {
      if (this.#link === link) this.#onMessage(message, this.#network.nowNs());
    }
    const nowNs = this.#network.nowNs();
    if (this.#link?.failure) this.#lose("disconnected", "disconnected", this.#link.failure, nowNs);
    if (!this.#link && nowNs >= this.#deadlineNs) this.#dial(nowNs);
    if (this.#link && !this.#link.opening && !this.#greeted) this.#greet(nowNs);
    if (this.#link && nowNs >= this.#deadlineNs) this.#onDeadline(awayNs, nowNs);
    return Math.min(this.acknowledge(nowNs, awayNs), this.#deadlineNs);
  }

  /** Sends an acknowledgement if one is due. Returns when the next will be. @param {number} nowNs @param {number} awayNs */
  acknowledge(nowNs, awayNs) {
    if (!this.established) return Infinity;
    const unreadNs = this.#owner.unreadNs(nowNs);
    const [lagging, owed] = [unreadNs > UNREAD_NS, this.#seq !== this.#ackedSeq];
    const urgent = owed && (this.behind || this.#unackedBytes >= ACK_BYTES || this.#network.timersAreSlow());
    const dueNs = owed || lagging ? this.#ackedNs + (owed ? ACK_NS : UNREAD_NS) : Infinity;
    if (!urgent && lagging === this.#lagging && nowNs < dueNs) return dueNs;
    this.send([
      [Kind.ACK, BigInt(this.#seq), wireTime(nowNs), wireTime(awayNs), null, wireTime(lagging ? unreadNs : 0)],
    ]);
    [this.#ackedSeq, this.#ackedNs, this.#unackedBytes, this.#lagging] = [this.#seq, nowNs, 0, lagging];
    return lagging ? nowNs + UNREAD_NS : Infinity;
  }

  close() {
    this.send([[Kind.CLOSE, "client_closed", "", 0]]);
    this.#link?.close();
    [this.#link, this.#greeted, this.established, this.behind] = [null, false, false, false];
  }

  /** @param {number} nowNs */
  #dial(nowNs) {
    this.#link = this.#network.dial(this.address);
    this.number += 1;
    this.#lagging = false;
    [this.#seq, this.#ackedSeq, this.#unackedBytes, this.#ackedNs, this.#forgiven] = [0, 0, 0, -Infinity, false];
    this.#deadlineNs = nowNs + OPENING_NS * 2 ** Math.min(this.#slowOpenings, 2);
  }

  /** @param {number} nowNs */
  #greet(nowNs) {
    const firstRound = this.#failures < this.#peers.length - 1; // An untried gateway is worth trying sooner.
    [this.#greeted, this.#openedNs, this.#slowOpenings] = [true, nowNs, 0];
    this.#deadlineNs = nowNs + (firstRound ? GREETING_NS : this.#patienceNs());
    this.send([[Kind.HELLO, VERSION, wireTime(nowNs), this.#introduction], ...this.#owner.restate(nowNs)]);
  }

  /** A slow link may be in the middle of one large snapshot, so each silence in a row is given longer. */
  #patienceNs() {
    const silenceNs = Math.max(SILENCE_NS, Math.floor(this.#mailbox.maxAgeNs * 0.75));
    return Math.max(silenceNs, Math.min(silenceNs * 2 ** Math.min(this.#silences, 8), SILENCE_NS_MAX));
  }

  /** @param {number} awayNs @param {number} nowNs */
  #onDeadline(awayNs, nowNs) {
    if (awayNs > ACK_NS && !this.#forgiven) {
      // If the whole tab was stopped, its socket has yet to be read.
      [this.#forgiven, this.#deadlineNs] = [true, nowNs + ACK_NS];
      return;
    }
    if (this.established) this.#silences += 1;
    if (!this.#greeted) this.#slowOpenings += 1;
    this.#lose("silence", "silent", "is silent", nowNs);
  }

  /** @param {unknown} message @param {number} nowNs */
  #onMessage(message, nowNs) {
    try {
      const [first, ...records] = unpack(message);
      const [kind, ...header] = list(first);
      if (small(kind) === Kind.CLOSE) this.#onClose(text(header[0]), text(header[1]), small(header[2]), nowNs);
      if (small(kind) !== Kind.DATA) return;
      const seq = small(header[0]);
      if (seq <= this.#seq) return;
      if (seq > this.#seq + 1) {
        return this.#lose(
          "session_gap",
          "protocol_error",
          `skipped session messages ${this.#seq + 1} to ${seq - 1}`,
          nowNs,
        );
      }
      const [flags, sentNs, ages] = [small(header[1]), small(header[2]), list(header[3])];
      if (!this.established) this.#establish();
      [this.sentNs, this.heardNs] = [Math.min(sentNs, nowNs), nowNs];
      this.#owner.onData(records, this.sentNs, ages, Array.isArray(header[4]) ? header[4] : []);
      if (flags & NO_REPLY && this.#ackedSeq === this.#seq) this.#ackedSeq = seq;
      [this.#seq, this.behind, this.#forgiven] = [seq, !!(flags & BEHIND), false];
      this.#unackedBytes += /** @type {Uint8Array} */ (message).length;
      if (nowNs - this.#openedNs > STEADY_NS && !this.behind) this.#failures = this.#silences = 0;
      this.#deadlineNs = nowNs + this.#patienceNs();
    } catch (error) {
      this.#lose(
        "malformed",
        "protocol_error",
        `sent a malformed message: ${/** @type {Error} */ (error).message}`,
        nowNs,
      );
    }
  }

  #establish() {
    [this.established, this.problem] = [true, null];
    delete this.#peers[0].refusal;
    for (const peer of this.#peers) delete peer.reported;
    this.#mailbox.notify("connected", `connected to gateway ${this.address}`);
  }

  /** @param {string} reason @param {string} detail @param {number} retryMs @param {number} nowNs */
  #onClose(reason, detail, retryMs, nowNs) {
    const [peer] = this.#peers;
    if (INCURABLE.includes(reason)) {
      [peer.refusal, retryMs] = [`${peer.address}: ${detail}`, 1000];
      // One gateway may just be set up wrongly, so we give up only when all refuse, or the fault is plainly ours.
      const refusals = this.#peers.flatMap((each) => each.refusal ?? []);
      if (reason === "limit_exceeded" || refusals.length === this.#peers.length)
        this.refusal = new Refused(refusals.join("; "), reason);
    }
    peer.notBeforeNs = nowNs + Math.floor(Math.min(Math.max(retryMs, 0), 60_000) * MS * (1 + this.#network.random()));
    const verb = this.established ? "closed the session" : "refused the session";
    this.#lose("disconnected", reason, `${verb} (${reason}): ${detail}`, nowNs);
  }

  /** @param {string} kind @param {string} reason @param {string} cause @param {number} nowNs */
  #lose(kind, reason, cause, nowNs) {
    const [peer, ...rest] = this.#peers;
    this.problem = `gateway ${peer.address} ${cause}`;
    if (peer.reported !== this.problem)
      this.#mailbox.notify(this.established ? kind : "unreachable", this.problem, null, reason);
    peer.reported = this.problem;
    this.close();
    this.#owner.onLost(this.problem, reason === "silent");
    this.#peers = [...rest, peer].sort(
      (one, other) => Math.max(one.notBeforeNs, nowNs) - Math.max(other.notBeforeNs, nowNs),
    );
    const rounds = Math.min(Math.floor(this.#failures++ / this.#peers.length), 10);
    const waitNs = Math.floor(this.#network.random() * Math.min(BACKOFF_NS * 2 ** rounds, BACKOFF_NS_MAX));
    this.#deadlineNs = Math.max(nowNs + waitNs, this.#peers[0].notBeforeNs);
  }
}
