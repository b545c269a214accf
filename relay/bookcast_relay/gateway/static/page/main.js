// The page: one client, two views, and the address bar's fragment saying what is shown.

import { Client, Refused } from "../client/index.js";
import { checkPattern, canonical } from "../client/names.js";
import { Access } from "./access.js";
import { go, place, settle } from "./address.js";
import { Directory } from "./directory.js";
import { byId, element, setText } from "./dom.js";
import { moment, now } from "./figures.js";
import { InstrumentView } from "./instrument.js";
import { NetworkView } from "./network.js";
import { Search } from "./search.js";

/** @import { Notice } from "../client/index.js" */

const INTERVALS = new Map([
  ["1s", 1],
  ["5s", 5],
  ["1m", 60],
  ["5m", 300],
  ["1h", 3600],
]);
const TICK_MS = 100;
const LINK_LOST = ["disconnected", "unreachable", "silence", "session_gap", "malformed"];
const LISTING_MAY_DIFFER = ["connected", "epoch_change"];
// The footer shows it, so that a trader can tell an operator which session is theirs.
const SESSION = `page-${crypto.getRandomValues(new Uint32Array(1))[0].toString(16).padStart(8, "0").slice(2)}`;

const access = new Access(onToken, onGrant);
const network = new NetworkView(access, redraw);
const search = new Search((name) => go("instrument", name), redraw);
const instrumentView = new InstrumentView(redraw);
/** @type {Client} */
let client;
/** @type {Directory} */
let directory;
/** `trouble` says why the gateway has nothing to show, and `misnamed` why the address names no instrument. */
let [trouble, misnamed] = ["", ""];
/** @type {Refused | null} */
let refusal = null;
let notice = { at: 0n, message: "" };
let [connected, drawDue, drawnMs] = [false, false, 0];

/** Show what the address bar says. */
function route() {
  const wanted = place();
  const view = wanted.get("view") === "network" ? "network" : "market";
  const candles = [...INTERVALS.keys()].find((label) => label === wanted.get("candles")) ?? "1s";
  for (const each of ["market", "network"]) {
    byId(each).hidden = each !== view;
    byId(`show-${each}`).ariaPressed = String(each === view);
  }
  if (view !== "network") network.clear();
  for (const button of byId("intervals").children) button.ariaPressed = String(button.textContent === candles);
  const first = directory.instruments.values().next().value;
  if (first && !wanted.get("instrument")) settle("instrument", first.name);
  instrumentView.show(client, refusal ? null : resolve(place().get("instrument")), INTERVALS.get(candles) ?? 1);
  redraw();
}

/** Only a listed name is subscribed to, so a link cannot make the page follow a glob. @param {string | null} asked */
function resolve(asked) {
  misnamed = "";
  if (!asked) return null;
  try {
    // A link made by a form's rules has a plus for each space.
    const listed = directory.find(checkPattern(asked)) ?? directory.find(asked.replaceAll("+", " "));
    if (listed) return listed.name;
    misnamed = access.exclusion(asked) ?? "";
    if (!misnamed && canonical(asked) === canonical(instrumentView.name ?? "")) return instrumentView.name; // its book says why it has gone
    if (directory.version) misnamed ||= `no instrument is named ${asked}`;
  } catch (error) {
    misnamed = /** @type {Error} */ (error).message;
  }
  return null;
}

async function connect() {
  if (client) instrumentView.show(client, null, 0);
  client?.close();
  const own = (client = new Client(new URL(".", location.href).href, { name: SESSION, token: access.token }));
  [directory, refusal, trouble, connected] = [new Directory(own), null, "connecting", false];
  search.reset();
  route();
  const epochs = new Map();
  try {
    for await (const event of own) {
      // A client gives no trade or bar twice, so a recording that is played again needs a new one.
      if (event.type === "book" && isPlayedAgain(event.instrument, epochs)) return void connect();
      if (event.type === "notice") onNotice(event);
      instrumentView.onEvent(own, event);
      // Only a book triggers a redraw. Other events are drawn with the next book, or at the next tick.
      if (event.type === "book" && event.instrument === instrumentView.name) redraw();
    }
  } catch (error) {
    if (!(error instanceof Refused)) throw error;
    onRefusal(error);
  }
}

/** @param {string} instrument @param {Map<string, string>} epochs the first that this client met of each feed */
function isPlayedAgain(instrument, epochs) {
  const feed = client.feed(instrument);
  if (feed?.source !== "replay") return false;
  if (!epochs.has(feed.name)) epochs.set(feed.name, feed.epoch);
  return epochs.get(feed.name) !== feed.epoch;
}

function onToken() {
  notice = { at: 0n, message: "" };
  network.clear();
  connect();
}

function onGrant() {
  if (!access.grant?.admin) network.clear();
  if (refusal?.reason === "unauthorized" && access.grant?.instruments.length) connect();
  else route();
}

/** Closes the client, so that it does not keep reconnecting. @param {Refused} error */
function onRefusal(error) {
  [refusal, trouble, directory, connected] = [error, error.message, new Directory(client), false];
  search.reset();
  route();
  client.close();
  if (error.reason === "unauthorized" && !access.token) access.ask(error.message);
}

/** @param {Notice} notice */
function onNotice({ kind, message }) {
  if (kind === "connected" || LINK_LOST.includes(kind)) connected = kind === "connected";
  if (kind === "connected") {
    trouble = "";
    access.refresh(); // a change of rights closes the session, so they may be new
  }
  if (kind === "no_feed" || LINK_LOST.includes(kind)) trouble = message;
  if (LISTING_MAY_DIFFER.includes(kind)) directory.refreshSoon();
  notice = { at: now(), message };
}

async function relist() {
  const own = directory;
  const changed = await own.refreshIfDue().catch((error) => {
    if (error instanceof Refused && own === directory) onRefusal(error);
  });
  if (!changed || own !== directory) return;
  trouble = own.instruments.size ? "" : "the gateway lists no instrument";
  search.list([...own.instruments.values()]);
  route();
}

function tick() {
  if (performance.now() - drawnMs > TICK_MS) redraw();
  if (connected) relist();
  if (refusal?.reason === "unauthorized") access.refreshIfDue();
  if (!byId("network").hidden && !document.hidden) network.surveyIfDue();
}

function redraw() {
  if (!drawDue) requestAnimationFrame(draw);
  drawDue = true;
}

/** Books are read from the client at each draw, so that one that has gone stale is never painted as live. */
function draw() {
  [drawDue, drawnMs] = [false, performance.now()];
  byId("link").classList.toggle("up", connected);
  setText(byId("clock"), `${moment(now(), 0)} UTC`);
  setText(byId("notice"), notice.message && `${moment(notice.at, 0)} ${notice.message}`);
  search.draw(client, instrumentView.name);
  instrumentView.draw(
    client,
    directory.find(instrumentView.name ?? ""),
    trouble || misnamed || "loading the instruments",
  );
  network.draw();
}

for (const label of INTERVALS.keys()) {
  byId("intervals").appendChild(element("button", "", label)).onclick = () => go("candles", label);
}
for (const view of ["market", "network"]) byId(`show-${view}`).onclick = () => go("view", view);
setText(byId("link"), location.host);
setText(byId("session"), SESSION);
addEventListener("hashchange", route);
setInterval(tick, TICK_MS);
connect();
