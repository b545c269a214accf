// The relay tree. The gateway judges the nodes, just as `bookcast top` and `bookcast check` do.

import { byId, element, setText } from "./dom.js";
import { duration } from "./figures.js";

/** @typedef {{name: string, source: string, lag_ms: number, ended_at?: number | null, instruments: number, stale: number, upstream?: string}} Feed */
/**
 * A node that is `down` has only the fields that are not optional.
 * @typedef {object} Report
 * @property {string} name its role and its address
 * @property {boolean} standby
 * @property {string} address
 * @property {string | null} down
 * @property {Feed[]} feeds
 * @property {string[]} upstreams
 * @property {string[]} followers
 * @property {{name: string, key: string, sdk: string, lag_ms: number, queued_bytes: number, conflated_updates: number}[]} sessions
 * @property {string} [reached_at]
 * @property {boolean} [draining]
 * @property {number} [session_count]
 * @property {number} [cpu_percent]
 * @property {number} [memory_bytes]
 * @property {{updates?: number}} [rates]
 * @property {{ago_s: number, level: string, message: string}[]} [history]
 */
/** @typedef {{severity: string, state: string, text: string, places: {address: string, feed: string | null}[]}} Problem */
/** @typedef {{nodes: Report[], problems: Problem[]}} Overview */

export const POINTS = 60;
const ROWS = 50;
const SVG = "http://www.w3.org/2000/svg";

/** @param {Overview | null} overview @param {Map<string, number[]>} lags by node and feed @param {boolean} current */
export function drawTree(overview, lags, current) {
  const { nodes, problems } = overview ?? { nodes: [], problems: [] };
  const rows = arrange(nodes).flatMap(({ node, guides }) =>
    (node.feeds.length ? node.feeds : [null]).map((feed, index) => {
      const verdict = current ? judge(node, feed, problems) : ["unknown", "dim"];
      return nodeRow(node, feed, verdict, guides, index === 0, lags.get(`${node.address} ${feed?.name}`) ?? []);
    }),
  );
  fill("tree", rows);
  byId("problems").replaceChildren(...problems.map((problem) => element("li", toneOf(problem), problem.text)));
  const unwell = new Set(problems.flatMap(({ places }) => places.map(({ address }) => address)));
  const summary = `${nodes.length - unwell.size} of ${nodes.length} nodes well`;
  setText(byId("tree-summary"), overview && current ? summary : "");

  const sessions = nodes.flatMap(({ name, sessions }) => sessions.map((session) => ({ ...session, node: name })));
  fill(
    "sessions",
    sessions
      .sort((one, other) => other.lag_ms - one.lag_ms)
      .slice(0, ROWS)
      .map((each) =>
        row(
          ["text", each.name],
          ["text", each.key],
          ["text dim", each.node],
          ["text dim", each.sdk],
          ["", figure(each.lag_ms)],
          ["", figure(each.queued_bytes)],
          ["", figure(each.conflated_updates)],
        ),
      ),
  );
  const events = nodes.flatMap(({ name, history = [] }) => history.map((event) => ({ ...event, name })));
  byId("lately").replaceChildren(
    ...events
      .sort((one, other) => one.ago_s - other.ago_s)
      .slice(0, ROWS)
      .map(({ ago_s, name, level, message }) =>
        row(["dim", duration(ago_s)], ["text dim", name], [level === "info" ? "text" : "text caution", message]),
      ),
  );
}

/** Each node once, under the upstream that it is following, with the lines that lead to it. @param {Report[]} nodes */
function arrange(nodes) {
  const sorted = nodes.toSorted((one, other) => one.address.localeCompare(other.address, "en", { numeric: true }));
  const byAddress = new Map(
    sorted.flatMap((node) => [
      [node.reached_at, node],
      [node.address, node],
    ]),
  );
  /** @type {Map<Report | undefined, Report[]>} */
  const children = new Map();
  for (const node of sorted) {
    const upstreams = [...node.feeds.flatMap((feed) => feed.upstream ?? []), ...node.upstreams];
    const parent =
      upstreams.map((address) => byAddress.get(address)).find(Boolean) ??
      sorted.find((each) => each.followers.includes(node.address));
    children.set(parent, [...(children.get(parent) ?? []), node]);
  }
  /** @type {Map<Report, string[]>} */
  const placed = new Map();
  /** @param {Report} node @param {string[]} guides */
  const place = (node, guides) => {
    if (placed.has(node)) return;
    placed.set(node, guides);
    const below = (children.get(node) ?? []).filter((child) => !placed.has(child));
    for (const child of below) place(child, [...continued(guides), child === below.at(-1) ? "end" : "fork"]);
  };
  // Relays that follow only each other have no root.
  for (const node of [...(children.get(undefined) ?? []), ...sorted]) place(node, []);
  return [...placed].map(([node, guides]) => ({ node, guides }));
}

/** The lines in the rows below. @param {string[]} guides */
function continued(guides) {
  return guides.map((guide) => (guide === "fork" || guide === "through" ? "through" : ""));
}

/** @param {Problem} problem */
function toneOf({ severity }) {
  return severity === "warning" ? "caution" : "bad";
}

/** A word, and its colour. The worst problem is the first. @param {Report} node @param {Feed | null} feed @param {Problem[]} problems */
function judge(node, feed, problems) {
  const worst = problems.find(({ places }) =>
    places.some((place) => place.address === node.address && [null, feed?.name].includes(place.feed)),
  );
  if (worst) return [worst.state, node.down ? "bad" : toneOf(worst)];
  if (node.draining) return ["draining", "caution"];
  return feed?.ended_at ? ["ended", "dim"] : ["well", "buy"];
}

/** @param {Report} node @param {Feed | null} feed @param {string[]} verdict @param {string[]} guides
 * @param {boolean} first of its node's rows @param {number[]} history */
function nodeRow(node, feed, [word, tone], guides, first, history) {
  const lines = (first ? guides : continued(guides)).map((guide) => element("i", guide));
  const [role, ...where] = node.name.split(" ");
  const name = [
    element("b", "", node.standby ? `standby ${role}` : role),
    " ",
    element("span", "dim", where.join(" ")),
  ];
  const own = first && !node.down ? node : null;
  const made = row(
    ["text", element("div", "node", ...lines, element("span", first ? "" : "repeated", ...name))],
    ["text", element("span", `badge ${tone}`, word)],
    ["text", feed ? feed.name + (["live", feed.name].includes(feed.source) ? "" : ` (${feed.source})`) : ""],
    [tone === "buy" ? "" : tone, figure(feed?.lag_ms, 1)],
    [`text ${tone}`, sparkline(history)],
    ["text dim", feed?.upstream ?? ""],
    ["", figure(own?.rates?.updates)],
    ["", feed ? `${figure(feed.instruments - feed.stale)} / ${figure(feed.instruments)}` : ""],
    ["", figure(own?.session_count)],
    ["", own ? `${figure(own.cpu_percent)}%` : ""],
    ["", figure(own?.memory_bytes && own.memory_bytes / 1e6)],
  );
  if (role === "gateway") made.title = `Its control port is ${node.address}`;
  return made;
}

/** On a narrow screen a row is a card, and each figure shows its column's heading. @param {string} id @param {HTMLElement[]} rows */
function fill(id, rows) {
  const headings = [...(byId(id).parentElement?.querySelectorAll("th") ?? [])];
  for (const { children } of rows)
    headings.forEach((heading, column) => children[column].setAttribute("data-heading", heading.textContent ?? ""));
  byId(id).replaceChildren(...rows);
}

/** @param {number[]} values */
function sparkline(values) {
  const [picture, line] = ["svg", "polyline"].map((tag) => document.createElementNS(SVG, tag));
  const most = Math.max(10, ...values); // so that noise of a millisecond looks flat
  const points = values.map((value, index) => `${(POINTS - values.length + index) * 2.5},${22 - (20 * value) / most}`);
  line.setAttribute("points", points.join(" "));
  picture.append(line);
  return picture;
}

/** @param {[className: string, content: Node | string][]} cells */
function row(...cells) {
  return element("tr", "", ...cells.map(([className, content]) => element("td", className, content)));
}

/** @param {number | undefined} value */
function figure(value, digits = 0) {
  return value?.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }) ?? "";
}
