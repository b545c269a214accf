// The page: one client, two views, and the address bar's fragment saying what is shown.

import { Client, Refused } from "../client/index.js";
import { checkPattern, fold } from "../client/names.js";
import { Desk } from "./desk.js";
import { byId, element, setText } from "./dom.js";
import { Search } from "./search.js";
import { Token } from "./token.js";
import { drawTree } from "./tree.js";

/** @import { Instrument, Notice } from "../client/index.js" */

const INTERVALS = new Map([
  ["1s", 1],
  ["5s", 5],
  ["1m", 60],
  ["5m", 300],
  ["1h", 3600],
]);
const TICK_MS = 100;
const SURVEY_MS = 1000;
const SURVEY_TIMEOUT_MS = 4000;
const RELIST_MS = 2000;
const LINK_LOST = ["disconnected", "unreachable", "silence", "session_gap", "malformed"];
const LISTING_MAY_DIFFER = ["connected", "epoch_change", "feed_recovered"];

const token = new Token(connect);
const search = new Search((name) => go("instrument", name), redraw);
const desk = new Desk(redraw);
/** @type {Client} */
let client;
/** By folded name. @type {Map<string, Instrument>} */
let directory = new Map();
let [listingDue, listing, listedMs] = [true, false, -Infinity];
/** Why there may be nothing to show. */
let trouble = "";
/** @type {Refused | null} */
let refusal = null;
let [connected, drawDue, drawnMs] = [false, false, 0];
/** Shown when the address names no instrument. @type {string | undefined} */
let first;
let [surveying, surveyRefused] = [false, false];

function place() {
  return new URLSearchParams(location.hash.slice(1));
}

/** @param {string} key @param {string} value */
function go(key, value) {
  const next = place();
  next.set(key, value);
  location.hash = next.toString().replaceAll("%3A", ":");
}

/** Show what the address bar says. */
function route() {
  const wanted = place();
  const view = wanted.get("view") === "network" ? "network" : "market";
  const candles = [...INTERVALS.keys()].find((label) => label === wanted.get("candles")) ?? "1s";
  for (const each of ["market", "network"]) {
    byId(each).hidden = each !== view;
    byId(`show-${each}`).ariaPressed = String(each === view);
  }
  for (const button of byId("intervals").children) button.ariaPressed = String(button.textContent === candles);
  first ??= directory.values().next().value?.name;
  const asked = wanted.get("instrument") || first;
  let name = null;
  try {
    // Only a listed name is subscribed to, so a link cannot make the page follow a glob.
    name = asked ? directory.get(fold(checkPattern(asked)))?.name : null;
    if (asked && !name && directory.size) trouble = `no instrument is named ${asked}`;
    if (asked === desk.name) name ??= asked;
  } catch (error) {
    trouble = /** @type {Error} */ (error).message;
  }
  desk.show(client, refusal ? null : (name ?? null), INTERVALS.get(candles) ?? 1);
  if (view === "market" && refusal?.reason === "unauthorized") token.ask(refusal.message);
  redraw();
}

async function connect() {
  if (client) desk.show(client, null, 0);
  client?.close();
  const own = (client = new Client(new URL(".", location.href).href, { name: "page", token: token.value }));
  [directory, listingDue, refusal, surveyRefused, trouble] = [new Map(), true, null, false, "connecting"];
  [connected, first] = [false, undefined];
  search.reset();
  route();
  try {
    for await (const event of own) {
      if (event.type === "notice") onNotice(event);
      desk.onEvent(event);
      // The book sets the pace, and the rest is drawn with it or at the next tick.
      if (event.type === "book" && event.instrument === desk.name) redraw();
    }
  } catch (error) {
    onRefusal(error);
  }
}

/** The client is closed, so that it does not go on knocking. @param {unknown} error */
function onRefusal(error) {
  if (!(error instanceof Refused)) throw error;
  [refusal, trouble, directory, connected] = [error, error.message, new Map(), false];
  search.reset();
  route();
  client.close();
}

/** @param {Notice} notice */
function onNotice({ kind, message }) {
  if (kind === "connected" || LINK_LOST.includes(kind)) connected = kind === "connected";
  if (kind === "connected") trouble = "the gateway lists no instrument";
  if (kind === "no_feed" || LINK_LOST.includes(kind)) trouble = message;
  listingDue ||= LISTING_MAY_DIFFER.includes(kind);
  setText(byId("notice"), `${new Date().toISOString().slice(11, 19)} ${message}`);
}

async function relist() {
  // A long directory costs the gateway more, so it is asked for less often.
  const rested = performance.now() - listedMs > RELIST_MS + directory.size;
  if (!(listingDue || !desk.name) || !connected || listing || !rested) return;
  const own = client;
  [listingDue, listing] = [false, true];
  const instruments = await own.instruments().catch((error) => (error instanceof Refused ? onRefusal(error) : null));
  [listing, listedMs] = [false, performance.now()];
  listingDue ||= !instruments;
  if (!instruments || own !== client) return;
  directory = new Map(instruments.map((instrument) => [fold(instrument.name), instrument]));
  search.list(instruments);
  route();
}

async function survey() {
  if (surveying || surveyRefused || byId("network").hidden || document.hidden) return;
  surveying = true;
  try {
    const headers = token.value ? { Authorization: `Bearer ${token.value}` } : undefined;
    const response = await fetch("tree", { headers, signal: AbortSignal.timeout(SURVEY_TIMEOUT_MS) });
    const { nodes, error } = await response.json();
    surveyRefused = [401, 403].includes(response.status);
    if (surveyRefused) token.ask(error);
    if (!response.ok) throw new Error(error);
    drawTree(nodes);
    byId("network").dataset.state = "live";
  } catch (error) {
    byId("network").dataset.state = "stale";
    setText(byId("network-error"), /** @type {Error} */ (error).message);
  }
  surveying = false;
}

function redraw() {
  if (!drawDue) requestAnimationFrame(draw);
  drawDue = true;
}

/** Books are read here and not kept from events, so what is painted was judged in the same frame. */
function draw() {
  [drawDue, drawnMs] = [false, performance.now()];
  byId("link").classList.toggle("up", connected);
  setText(byId("clock"), `${new Date().toISOString().slice(11, 19)} UTC`);
  search.draw(client, desk.name);
  desk.draw(client, directory.get(fold(desk.name ?? "")), trouble);
}

for (const label of INTERVALS.keys()) {
  byId("intervals").appendChild(element("button", "", label)).onclick = () => go("candles", label);
}
for (const view of ["market", "network"]) byId(`show-${view}`).onclick = () => go("view", view);
byId("search").onfocus = () => (listingDue = true);
setText(byId("link"), location.host);
addEventListener("hashchange", () => {
  route();
  survey();
});
setInterval(() => {
  if (performance.now() - drawnMs > TICK_MS) redraw();
  relist();
}, TICK_MS);
setInterval(survey, SURVEY_MS);
connect();
