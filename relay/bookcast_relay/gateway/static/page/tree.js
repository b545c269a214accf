// The relay tree, from the same report as `bookcast top`.

import { byId, element, setText } from "./dom.js";
import { duration } from "./figures.js";

/** @typedef {{name: string, source: string, lag_ms: number, fault: string | null, instruments: number, stale: number, upstream?: string}} Feed */
/**
 * A node that is `down` has only the fields that are not optional.
 * @typedef {object} Report
 * @property {string} role
 * @property {string} address
 * @property {string | null} down
 * @property {Feed[]} feeds
 * @property {string[]} upstreams
 * @property {string[]} followers
 * @property {string[]} alerts
 * @property {{name: string, sdk: string, lag_ms: number, queued_bytes: number, conflated_updates: number}[]} sessions
 * @property {string} [reached_at]
 * @property {boolean} [draining]
 * @property {number} [session_count]
 * @property {number} [cpu_percent]
 * @property {number} [memory_bytes]
 * @property {{updates?: number}} [rates]
 * @property {{ago_s: number, level: string, message: string}[]} [history]
 */

const POINTS = 60;
const ROWS = 50;
// As `bookcast check` has them.
const [WARN_LAG_MS, CRITICAL_LAG_MS] = [500, 2000];
const SVG = "http://www.w3.org/2000/svg";

/** The last minute's lags, by node and feed. @type {Map<string, number[]>} */
let lags = new Map();

/** @param {Report[]} nodes */
export function drawTree(nodes) {
  const before = lags;
  lags = new Map();
  const rows = arrange(nodes).flatMap(({ node, guides }) =>
    (node.feeds.length ? node.feeds : [null]).map((feed, index) => {
      const key = `${node.address} ${feed?.name}`;
      if (feed) lags.set(key, [...(before.get(key) ?? []), feed.lag_ms].slice(-POINTS));
      return nodeRow(node, feed, guides, index === 0, lags.get(key) ?? []);
    }),
  );
  byId("tree").replaceChildren(...rows);

  const faults = nodes.flatMap((node) => [
    node.down && `${roleOf(node)} ${node.address} ${node.down}`,
    ...node.feeds.map((feed) => feed.fault),
  ]);
  const alerts = nodes.flatMap((node) => node.alerts.map((alert) => `${node.address}: ${alert}`));
  byId("problems").replaceChildren(
    ...[...new Set(faults)].flatMap((fault) => (fault ? element("li", "bad", fault) : [])),
    ...alerts.map((alert) => element("li", "caution", alert)),
  );
  const well = nodes.filter((node) =>
    (node.feeds.length ? node.feeds : [null]).every((feed) => judge(node, feed)[1] === "buy"),
  );
  setText(byId("tree-summary"), `${well.length} of ${nodes.length} nodes well`);

  const sessions = nodes.flatMap(({ address, sessions }) => sessions.map((session) => ({ ...session, address })));
  byId("sessions").replaceChildren(
    ...sessions
      .sort((one, other) => other.lag_ms - one.lag_ms)
      .slice(0, ROWS)
      .map((each) =>
        row(
          ["text", each.name],
          ["text dim", each.address],
          ["text dim", each.sdk],
          ["", figure(each.lag_ms)],
          ["", figure(each.queued_bytes)],
          ["", figure(each.conflated_updates)],
        ),
      ),
  );
  const events = nodes.flatMap(({ address, history = [] }) => history.map((event) => ({ ...event, address })));
  byId("lately").replaceChildren(
    ...events
      .sort((one, other) => one.ago_s - other.ago_s)
      .slice(0, ROWS)
      .map(({ ago_s, address, level, message }) =>
        row(["dim", duration(ago_s)], ["text dim", address], [level === "info" ? "text" : "text caution", message]),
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

/** A word, and its colour. @param {Report} node @param {Feed | null} feed */
function judge(node, feed) {
  if (node.down || !feed) return [node.down ? "down" : "no feed", "bad"];
  if (feed.fault) return ["fault", "bad"];
  if (feed.lag_ms >= WARN_LAG_MS) return ["lagging", feed.lag_ms >= CRITICAL_LAG_MS ? "bad" : "caution"];
  if (feed.stale) return ["stale books", feed.stale === feed.instruments ? "bad" : "caution"];
  return node.draining ? ["draining", "caution"] : ["well", "buy"];
}

/** @param {Report} node @param {Feed | null} feed @param {string[]} guides @param {boolean} first of its node's rows @param {number[]} history */
function nodeRow(node, feed, guides, first, history) {
  const [word, tone] = judge(node, feed);
  const lines = (first ? guides : continued(guides)).map((guide) => element("i", guide));
  const name = first ? [element("b", "", roleOf(node)), element("span", "dim", node.address)] : [];
  const own = first && !node.down ? node : null;
  return row(
    ["text", element("div", "node", ...lines, ...name)],
    ["text", feed ? feed.name + (["live", feed.name].includes(feed.source) ? "" : ` (${feed.source})`) : ""],
    [tone === "buy" ? "" : tone, figure(feed?.lag_ms, 1)],
    [`text ${tone}`, sparkline(history)],
    ["text", element("span", `badge ${tone}`, word)],
    ["text dim", feed?.upstream ?? ""],
    ["", figure(own?.rates?.updates)],
    ["", feed ? `${liveBooks(feed)} / ${figure(feed.instruments)}` : ""],
    ["", figure(own?.session_count)],
    ["", own ? `${figure(own.cpu_percent)}%` : ""],
    ["", figure(own?.memory_bytes && own.memory_bytes / 1e6)],
  );
}

/** A node counts the books that its handler called live, however long ago that was. @param {Feed} feed */
function liveBooks(feed) {
  return figure(feed.lag_ms >= CRITICAL_LAG_MS ? 0 : feed.instruments - feed.stale);
}

/** @param {Report} node */
function roleOf(node) {
  return node.role === "unknown" ? "node" : node.role;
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
