// Plays scripts to the JavaScript client, as play.py does to the Python SDK: JSON in, and JSON out.

import { readFileSync } from "node:fs";
import { Engine } from "../../relay/bookcast_relay/gateway/static/client/engine.js";
import { Decimal, Refused } from "../../relay/bookcast_relay/gateway/static/client/index.js";

const BOOK_GETTERS = ["age", "bids", "asks", "mid", "spread"];

function describe(value) {
  if (typeof value === "bigint") return { integer: String(value) };
  if (typeof value === "string") return value.replaceAll("gateway", "relay").replace("this token", "this key"); // its words for them
  if (value instanceof Decimal) return value.toString();
  if (Array.isArray(value)) return value.map(describe);
  if (typeof value !== "object" || value === null) return value;
  const fields = { ...value };
  if (value.type === "book") {
    for (const name of BOOK_GETTERS) fields[name] = value[name];
    fields.age = value.age === Infinity ? null : value.age;
    fields.lastLive &&= { seq: value.lastLive.seq, bids: value.lastLive.bids, asks: value.lastLive.asks };
  }
  const snake = (name) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);
  return Object.fromEntries(Object.entries(fields).map(([name, field]) => [snake(name), describe(field)]));
}

function play({ addresses, turns }) {
  let [nowNs, link, seen, questions] = [turns[0].at_ns, null, { sent: [], dialled: [] }, []];
  const network = {
    nowNs: () => nowNs,
    random: () => 0.5,
    timersAreSlow: () => false,
    dial(address) {
      const inbox = [];
      const send = (message) => seen.sent.push(Buffer.from(message).toString("hex"));
      seen.dialled.push(address);
      return (link = { opening: false, failure: null, inbox, send, receive: () => inbox.splice(0), close() {} });
    },
  };
  const engine = new Engine(network, addresses, {}, 2);
  const cancels = [];

  return turns.map((turn) => {
    const events = [];
    nowNs = turn.at_ns;
    if (!turn.away) engine.waited(nowNs);
    for (const message of turn.messages ?? []) link.inbox.push(Uint8Array.from(Buffer.from(message, "hex")));
    link.failure ??= turn.failure ?? null;
    if (turn.subscribe) {
      const { every_update: everyUpdate, ...options } = turn.options ?? {};
      cancels.push(engine.subscribe(turn.subscribe, { ...options, everyUpdate }));
    }
    if ("unsubscribe" in turn) cancels[turn.unsubscribe]();
    if (turn.ask) questions.push(engine.ask(engine.queries[turn.ask[0]](...turn.ask.slice(1)), 10));
    try {
      questions = questions.filter((question) => {
        const { done, value } = question.next();
        if (done) events.push({ type: "answer", items: value });
        return !done;
      });
      if (turn.poll !== false) for (const event of engine.poll()) events.push(event);
    } catch (error) {
      if (!(error instanceof Refused)) throw error;
      events.push({ type: "refused", reason: error.reason });
    }
    const books = (turn.books ?? []).map((name) => engine.book(name));
    const outcome = { ...seen, events: describe(events), books: describe(books) };
    seen = { sent: [], dialled: [] };
    return outcome;
  });
}

process.stdout.write(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map(play)));
