// The depth chart: cumulative size against price, on either side of the mid.

import { byId, colour, setText } from "./dom.js";
import { cumulative } from "./ladder.js";

/** @import { Book, Decimal } from "../client/index.js" */
/** @import { Columns } from "./figures.js" */

const AXIS_PIXELS = 24;
const TOP_PIXELS = 14;
const LABEL_PIXELS = 80;
const LABEL_GAP_PIXELS = 20;

export class DepthChart {
  #canvas = /** @type {HTMLCanvasElement} */ (byId("depth"));
  #colours = Object.fromEntries(["buy", "sell", "dim", "line", "grid"].map((name) => [name, colour(name)]));
  #font = `11px ${getComputedStyle(document.body).fontFamily}`;
  /** @type {number | null} */
  #pointer = null;

  /** @param {() => void} redraw */
  constructor(redraw) {
    const point = (/** @type {number | null} */ pointer) => {
      this.#pointer = pointer;
      redraw();
    };
    this.#canvas.onpointerdown = this.#canvas.onpointermove = (event) => point(event.offsetX);
    // A finger hides what it touches, so its reading stays until the next touch elsewhere.
    this.#canvas.onpointerleave = (event) => event.pointerType === "mouse" && point(null);
    document.addEventListener("pointerdown", (event) => event.target !== this.#canvas && point(null));
  }

  /** @param {Book | null} book @param {Columns} columns @param {number} depth the most levels that a book can have */
  draw(book, columns, depth) {
    const { clientWidth: width, clientHeight: height } = this.#canvas;
    const [across, down] = [width, height].map((pixels) => Math.round(pixels * devicePixelRatio));
    if (this.#canvas.width !== across || this.#canvas.height !== down)
      [this.#canvas.width, this.#canvas.height] = [across, down];
    const pen = /** @type {CanvasRenderingContext2D} */ (this.#canvas.getContext("2d"));
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, height);
    const centre = book?.mid ?? (book?.bestBid ?? book?.bestAsk)?.[0];
    if (!book || !centre) return setText(byId("depth-legend"), "");
    const [bids, asks] = [book.bids, book.asks].map((levels) =>
      cumulative(levels).map((level) => ({ ...level, offset: level.price.subtract(centre).toNumber() })),
    );
    const reach = Math.max(...[bids, asks].map((side) => Math.abs(side.at(-1)?.offset ?? 0))) * 1.05 || 1;
    const most = Math.max(...[bids, asks].map((side) => side.at(-1)?.total.toNumber() ?? 0));
    const floor = height - AXIS_PIXELS;
    const x = (/** @type {number} */ offset) => (width / 2) * (1 + offset / reach);

    [pen.font, pen.textAlign] = [this.#font, "center"];
    const apart = Math.max(LABEL_PIXELS, pen.measureText(columns.price.show(centre)).width + LABEL_GAP_PIXELS);
    const step = roundStep(Math.max((2 * reach * apart) / width, 10 ** -columns.price.places));
    const first = Math.ceil((centre.toNumber() - reach) / step) * step;
    for (let index = 0; index < width / LABEL_PIXELS; index++) {
      const price = first + index * step;
      const at = Math.round(x(price - centre.toNumber()));
      const label = price.toLocaleString("en", { minimumFractionDigits: Math.min(columns.price.places, 20) });
      pen.fillStyle = this.#colours.grid;
      pen.fillRect(at, 0, 1, floor);
      pen.fillStyle = this.#colours.dim;
      if (Math.min(at, width - at) > pen.measureText(label).width / 2) pen.fillText(label, at, height - 8);
    }
    pen.fillStyle = this.#colours.line;
    pen.fillRect(0, floor, width, 1);

    for (const [side, edge, ink] of /** @type {const} */ ([
      [bids, 0, this.#colours.buy],
      [asks, width, this.#colours.sell],
    ])) {
      if (!side.length) continue;
      const path = new Path2D();
      let y = floor;
      for (const { offset, total } of side) {
        path.lineTo(x(offset), y);
        path.lineTo(x(offset), (y = floor - ((floor - TOP_PIXELS) * total.toNumber()) / most));
      }
      // A side that was cut to `depth` says nothing of what lies beyond, so it is drawn no further.
      const end = side.length < depth ? edge : x(side[side.length - 1].offset);
      path.lineTo(end, y);
      [pen.strokeStyle, pen.fillStyle, pen.lineWidth] = [ink, `${ink}21`, 1.5];
      pen.stroke(path);
      path.lineTo(end, floor);
      pen.fill(path);
    }

    const pointed = this.#pointer === null ? NaN : reach * ((2 * this.#pointer) / width - 1);
    const level = (pointed < 0 ? bids : asks).findLast(({ offset }) => Math.abs(offset) <= Math.abs(pointed));
    pen.fillStyle = this.#colours.dim;
    if (level) pen.fillRect(Math.round(x(level.offset)), 0, 1, floor);
    const legend = level
      ? `${columns.size.show(level.total)} ${pointed < 0 ? "bid" : "offered"} at ${columns.price.show(level.price)} or better`
      : `${sum(bids, "bid", columns)} · ${sum(asks, "ask", columns)}`;
    setText(byId("depth-legend"), legend);
  }
}

/** @param {{total: Decimal}[]} side @param {string} noun @param {Columns} columns */
function sum(side, noun, columns) {
  const levels = side.length === 1 ? noun : `${side.length} ${noun}s`;
  return side.length ? `${columns.size.show(side.at(-1)?.total)} in the best ${levels}` : `no ${noun}s`;
}

/** The least of 1, 2 and 5 times a power of ten that is no smaller. @param {number} least */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}
