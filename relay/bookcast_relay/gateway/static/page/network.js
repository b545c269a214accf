// The Network view. It asks the gateway for the tree each second, and never shows an old tree as current.

import { byId, setText } from "./dom.js";
import { duration, moment, now } from "./figures.js";
import { getJson } from "./http.js";
import { POINTS, drawTree } from "./tree.js";

/** @import { Access } from "./access.js" */
/** @import { HttpError } from "./http.js" */
/** @import { Overview } from "./tree.js" */

const SURVEY_MS = 1000;
const OLD_MS = 3500; // a survey waits up to 1.6 s for nodes that are silent

export class NetworkView {
  /** @type {{overview: Overview, at: bigint} | null} */
  #report = null;
  /** The last minute's lags, by node and feed. @type {Map<string, number[]>} */
  #lags = new Map();
  #failure = "";
  /** Identifies the latest request, so that older answers are ignored. @type {object | null} */
  #asking = null;
  #dueMs = 0;
  /** @type {unknown[]} */
  #drawn = [];
  #access;
  #redraw;

  /** @param {Access} access @param {() => void} redraw */
  constructor(access, redraw) {
    this.#access = access;
    this.#redraw = redraw;
  }

  /** Clears the view at once, because a hidden tab gets no animation frame in which to do it. */
  clear() {
    [this.#report, this.#lags, this.#failure, this.#asking, this.#dueMs] = [null, new Map(), "", null, 0];
    this.draw();
  }

  async surveyIfDue() {
    const access = this.#access;
    if (access.token && !access.grant?.admin) return access.refreshIfDue();
    if (this.#asking || performance.now() < this.#dueMs) return;
    const asking = (this.#asking = {});
    this.#dueMs = performance.now() + SURVEY_MS;
    try {
      const overview = await getJson("tree", access.token);
      if (asking === this.#asking) this.#take(overview);
    } catch (error) {
      if (asking === this.#asking) this.#fail(/** @type {HttpError} */ (error));
    }
    if (asking === this.#asking) this.#asking = null;
    this.#redraw();
  }

  draw() {
    const report = this.#report;
    const ageMs = report ? Number(now() - report.at) / 1e6 : 0;
    const cause = this.#denial() || this.#failure || (ageMs > OLD_MS ? `waiting for gateway ${location.host}` : "");
    const since = report
      ? `. Below is the network as it was at ${moment(report.at, 0)} UTC, ${duration(ageMs / 1000)} ago.`
      : "";
    byId("network").dataset.state = cause ? "stale" : report ? "live" : "loading";
    setText(byId("network-error"), cause && cause + since);
    if (this.#drawn[0] !== report || this.#drawn[1] !== !cause) drawTree(report?.overview ?? null, this.#lags, !cause);
    this.#drawn = [report, !cause];
  }

  #denial() {
    const { token, grant } = this.#access;
    if (token && !grant) return "the gateway has not accepted this token";
    return grant && !grant.admin ? `this view needs the admin right, which the token of ${grant.name} lacks` : "";
  }

  /** @param {Overview} overview */
  #take(overview) {
    const samples = overview.nodes.flatMap(({ address, feeds }) =>
      feeds.map(({ name, lag_ms }) => ({ key: `${address} ${name}`, lag_ms })),
    );
    this.#lags = new Map(
      samples.map(({ key, lag_ms }) => [key, [...(this.#lags.get(key) ?? []), lag_ms].slice(-POINTS)]),
    );
    [this.#report, this.#failure] = [{ overview, at: now() }, ""];
  }

  /** @param {HttpError} error */
  #fail({ status, message }) {
    if (status === 401 || status === 403) {
      this.clear();
      this.#dueMs = this.#access.token ? performance.now() + SURVEY_MS : Infinity;
      if (this.#access.token) this.#access.refresh();
      else this.#access.ask(message);
    }
    this.#failure = message;
  }
}
