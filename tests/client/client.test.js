// What is particular to the JavaScript client. test_javascript.py runs it.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Engine } from "../../relay/bookcast_relay/gateway/static/client/engine.js";
import { Client, Decimal } from "../../relay/bookcast_relay/gateway/static/client/index.js";
import { Levels } from "../../relay/bookcast_relay/gateway/static/client/levels.js";
import { sleeplessClock, streamUrl } from "../../relay/bookcast_relay/gateway/static/client/network.js";
import { Kind, MS, SECOND, pack, unpack } from "../../relay/bookcast_relay/gateway/static/client/wire.js";
import { Column, moment } from "../../relay/bookcast_relay/gateway/static/page/figures.js";

const FEED = [Kind.FEED, 0, { name: "x", source: "live", epoch: "e" }];
const OPENING = [FEED, [Kind.OPEN, 0, "x:A", {}], [Kind.TAPE, 0, 0, null, null, null]];
const trade = (seq) => [Kind.TRADE, 0, seq, 1, 0, 0, 0, String(seq), [1, 0], [1, 0], null];

function rig({ opening = false } = {}) {
  const [links, network] = [[], { now: 0, hidden: false, random: () => 0.5 }];
  network.nowNs = () => network.now;
  network.timersAreSlow = () => network.hidden;
  network.dial = () => {
    const link = { opening, failure: null, inbox: [], sent: [], seq: 0, close() {} };
    link.send = (message) => link.sent.push(...unpack(message));
    link.receive = () => link.inbox.splice(0);
    links.push(link);
    return link;
  };
  const engine = new Engine(network, ["g:1"], {}, 2);
  return {
    engine,
    links,
    network,
    sent: (kind) => links.at(-1).sent.filter((record) => record[0] === kind),
    deliver(records, quietNs = 0) {
      const header = [Kind.DATA, ++links.at(-1).seq, 0, BigInt(network.now), [0], [quietNs]];
      links.at(-1).inbox.push(Buffer.concat([header, ...records].map(pack)));
    },
    wait(ns) {
      engine.waited((network.now += ns));
      return engine.poll();
    },
  };
}

test("decimals are exact, and refuse to be floats", () => {
  const [tenth, fifth] = ["0.1", " .20 "].map(Decimal.parse);
  assert.equal(`${tenth.add(fifth)}`, "0.3");
  assert.equal(JSON.stringify([tenth.subtract(fifth).multiply(tenth)]), '["-0.01"]');
  assert.deepEqual([tenth.compare(fifth), fifth.compare(Decimal.parse("+0.2")), fifth.compare(tenth)], [-1, 0, 1]);
  assert.deepEqual([new Decimal(0n, 5).toString(), new Decimal(12345n, -3).toString(2)], ["0", "12.345"]);
  assert.throws(() => tenth < fifth, TypeError);
  for (const bad of [0.1, "", ".", "1,5", "NaN"]) assert.throws(() => Decimal.parse(bad), RangeError);
});

test("a column pads to the most decimals seen, and never rounds", () => {
  const column = new Column();
  column.widen(Decimal.parse("0.2500"));
  const shown = ["-1234567", "-0.5", "9007199254740993.125"].map((text) => column.show(Decimal.parse(text)));
  assert.deepEqual(shown, ["-1,234,567.00", "-0.50", "9,007,199,254,740,993.125"]);
  assert.deepEqual(
    [1767225600123999999n, -1000000n].map((ns) => moment(ns)),
    ["2026-01-01 00:00:00.123", "1969-12-31 23:59:59.999"],
  );
});

test("levels match a plain map, and a picture never changes", () => {
  let state = 1;
  const random = (below) => (state = (state * 48271) % 2147483647) % below;
  const [levels, model, pictures] = [new Levels(), new Map(), []];
  for (let step = 0; step < 30_000; step++) {
    const [key, size] = [BigInt(random(1200) - 600), BigInt(step % 10_000 < 4000 ? random(9) : 0)];
    levels.set(key, size);
    model.set(key, size);
    if (step % 500) continue;
    const best = [...model].filter(([, each]) => each).sort(([one], [other]) => Number(other - one));
    pictures.push([levels.picture(), [0n, 1n].map((side) => best.filter(([each]) => (each & 1n) === side))]);
  }
  for (const [picture, sides] of pictures)
    assert.deepEqual(
      picture.map((chunks) => chunks.flat()),
      sides,
    );
});

test("the clock counts a sleep, and never goes back", () => {
  let [steady, wall] = [0, 1e12];
  const clock = sleeplessClock(
    () => steady,
    () => wall,
  );
  const after = (steadyMs, wallMs) => (([steady, wall] = [steady + steadyMs, wall + wallMs]), clock() / MS);
  assert.deepEqual(
    [after(10, 11), after(10, 3_600_010), after(10, -5000), after(0, 4000)],
    [10, 3_600_020, 3_600_030, 3_604_030],
  );
});

test("an address gets TLS unless it is loopback or says otherwise, and holds no secret", () => {
  const urls = {
    " LOCALHOST:7500 ": "ws://localhost:7500/stream",
    "[::1]:7500": "ws://[::1]:7500/stream",
    "127.0.0.1.example.com:80": "wss://127.0.0.1.example.com:80/stream",
    "http://a.example:1/": "ws://a.example:1/stream",
    "https://a.example/desk/": "wss://a.example/desk/stream",
    "ws://a.example:1/stream": "ws://a.example:1/stream",
  };
  for (const [address, url] of Object.entries(urls)) assert.equal(streamUrl(address).href, url);
  for (const bad of ["", "a:b", "tcp://a:1", "a:1?token=secret", "ws://me:secret@a:1"]) {
    assert.throws(
      () => streamUrl(bad),
      (error) => error instanceof RangeError && !error.message.includes("secret"),
    );
  }
});

test("a bad argument is named, and subscribes to nothing", () => {
  const { engine, sent } = rig();
  const cases = [
    [[], {}, /at least one pattern/],
    [["x:A", " "], {}, /a pattern is text/],
    [["x:A"], { every_update: true }, /no option "every_update"/],
    [["x:A"], { depth: 0 }, /depth must be/],
    [["x:A"], { interval: NaN }, /interval must be/],
    [["x:A"], { interval: 1, everyUpdate: true }, /contradict/],
    [["x:A"], { bars: "60" }, /multiple of 0.1 seconds/],
    [["x:A"], { books: false, trades: false }, /needs books, trades or bars/],
  ];
  for (const [patterns, options, message] of cases) assert.throws(() => engine.subscribe(patterns, options), message);
  assert.deepEqual(sent(Kind.SUBSCRIBE), []);
  assert.throws(() => new Client([], { maxAge: "2" }), /maxAge must be/);
  assert.throws(() => new Client([], { key: "a.key" }), /no option "key"/);
});

test("a socket that is slow to open is waited for, and the hello's clock is read when it has", () => {
  const { engine, links, sent, wait } = rig({ opening: true });
  engine.subscribe(["x:A"], {});
  assert.deepEqual([wait(2900 * MS), links[0].sent], [[], []]);
  assert.equal(wait(100 * MS)[0].kind, "unreachable");
  for (const ns of [SECOND, 5 * SECOND]) wait(ns);
  links[1].opening = false;
  wait(0);
  assert.deepEqual([links.length, sent(Kind.HELLO)[0][2], sent(Kind.SUBSCRIBE).length], [2, 9_000_000_000n, 1]);
});

test("a background tab acknowledges without a timer", () => {
  const { deliver, network, sent, wait } = rig();
  for (network.hidden of [false, false, true]) {
    deliver([]);
    wait(MS);
  }
  assert.deepEqual(
    sent(Kind.ACK).map((record) => record[1]),
    [1n, 3n],
  );
});

test("a pattern that selects nothing is reported once, and an unknown instrument is an error", () => {
  const { deliver, engine, wait } = rig();
  engine.subscribe(["y:*", "z:*"], {});
  deliver([
    [Kind.SUBSCRIBED, 1, 0, null],
    [Kind.SUBSCRIBED, 2, 0, ["x:*"]],
    [Kind.SUBSCRIBED, 1, 0, null],
  ]);
  assert.deepEqual(
    wait(0).map((event) => event.kind),
    ["connected", "unmatched", "not_entitled"],
  );
  const [unknown, slow] = [1, 2].map(() => engine.ask(engine.queries.trades("w:A", 1), 1));
  for (const question of [unknown, slow]) question.next();
  deliver([[Kind.ANSWER, 1, { items: [] }]]);
  assert.throws(() => unknown.next(), /unknown instrument 'w:A'/);
  wait(SECOND);
  assert.throws(() => slow.next(), { name: "TimeoutError", message: "no answer in 1 s: gateway g:1 is slow" });
});

test("a reader with a long backlog stops acknowledging, and one that never reads is told what it lost", () => {
  const { deliver, engine, network, sent } = rig();
  const trades = (first) => Array.from({ length: 20_000 }, (_, index) => trade(first + index));
  engine.subscribe(["x:A"], {});
  for (const records of [[...OPENING, ...trades(1)], []]) {
    deliver(records);
    network.now += 100 * MS;
    assert.ok(engine.nextEvent().next().value);
  }
  assert.equal(sent(Kind.ACK).length, 1);
  for (let first = 20_001; first < 520_000; first += 20_000) {
    deliver(trades(first));
    engine.book("x:A");
  }
  assert.deepEqual(
    engine.poll().map((event) => event.kind ?? event.type),
    ["overflow", "trade_gap", "book"],
  );
});

test("a quiet venue makes a book older, and brings it no nearer to being stale", () => {
  const { deliver, engine, wait } = rig();
  const snapshot = [Kind.SNAPSHOT, 0, 1, 1, 0, 0, [0], [5], { state: "live" }, [0, 0, 7]];
  engine.subscribe(["x:A"], {});
  deliver([...OPENING, snapshot, [Kind.SYNC, 0, null]], 3 * SECOND);
  wait(500 * MS);
  const { state, age, sinceProof } = engine.book("x:A");
  assert.deepEqual([state, age, sinceProof], ["live", 3.5, 0.5]);
});

test("requests are split into messages that any gateway accepts", () => {
  const { engine, links } = rig();
  const messages = [];
  links[0].send = (message) => messages.push(message);
  engine.subscribe(
    Array.from({ length: 3000 }, (_, index) => `x:${index}`),
    {},
  );
  assert.ok(messages.length > 1 && messages.every((message) => message.length < 64 << 10));
  assert.equal(messages.flatMap(unpack).length, 3000);
});
