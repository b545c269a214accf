// The candle and volume chart. It is plotted with floats, so the legend shows the exact figures.

import { CandlestickSeries, CrosshairMode, HistogramSeries, createChart } from "../vendor/lightweight-charts/index.mjs";
import { byId, colour, setText } from "./dom.js";
import { moment } from "./figures.js";

/** @import { UTCTimestamp } from "../vendor/lightweight-charts/index.mjs" */
/** @import { Bar } from "../client/index.js" */
/** @import { Columns } from "./figures.js" */

export const BARS_KEPT = 1500;

export class Candles {
  #colours = Object.fromEntries(
    ["buy", "sell", "dim", "line", "grid", "raised", "caution"].map((name) => [name, colour(name)]),
  );
  /** Oldest first. @type {Bar[]} */
  #bars = [];
  /** How many of the bars are up to date in the chart, or null to redraw them all. @type {number | null} */
  #drawn = null;
  #places = -1;
  /** @type {unknown} */
  #pointedTime;
  #note = "";
  #chart;
  #prices;
  #volumes;

  /** @param {() => void} redraw */
  constructor(redraw) {
    const { buy, sell, dim, line, grid, raised } = this.#colours;
    const [hair, fontFamily] = [
      { color: dim, labelBackgroundColor: raised },
      getComputedStyle(document.body).fontFamily,
    ];
    this.#chart = createChart(byId("candles"), {
      autoSize: true,
      // The library's logo is hidden because the footer has the attribution and its link.
      layout: {
        background: { color: "transparent" },
        textColor: dim,
        fontFamily,
        fontSize: 11,
        attributionLogo: false,
      },
      localization: { locale: "en" },
      grid: { vertLines: { color: grid }, horzLines: { color: grid } },
      crosshair: { mode: CrosshairMode.Normal, vertLine: hair, horzLine: hair },
      handleScroll: { vertTouchDrag: false },
      rightPriceScale: { borderColor: line, entireTextOnly: true, scaleMargins: { top: 0.1, bottom: 0.2 } },
      timeScale: { borderColor: line, timeVisible: true, barSpacing: 8, rightOffset: 2 },
    });
    this.#volumes = this.#chart.addSeries(HistogramSeries, {
      priceScaleId: "",
      lastValueVisible: false,
      priceLineVisible: false,
    });
    this.#volumes.priceScale().applyOptions({ scaleMargins: { top: 0.86, bottom: 0 } });
    this.#prices = this.#chart.addSeries(CandlestickSeries, {
      upColor: buy,
      downColor: sell,
      borderUpColor: buy,
      borderDownColor: sell,
      wickUpColor: buy,
      wickDownColor: sell,
    });
    this.#chart.subscribeCrosshairMove(({ time }) => {
      if (time !== this.#pointedTime) redraw();
      this.#pointedTime = time;
    });
  }

  /** @param {string} note shown while there is no bar */
  clear(note) {
    [this.#bars, this.#drawn, this.#note] = [[], null, note];
    this.#chart.timeScale().resetTimeScale();
    this.#prices.priceScale().setAutoScale(true);
  }

  /** @param {Bar[]} history */
  addHistory(history) {
    const firstStart = this.#bars.at(0)?.start ?? Infinity;
    this.#bars = [...history.filter((bar) => bar.start < firstStart), ...this.#bars];
    [this.#drawn, this.#note] = [null, "No trades yet"];
  }

  /** @param {Bar} bar */
  add(bar) {
    const kept = this.#bars.findLastIndex((each) => each.start < bar.start) + 1;
    const rewinds = kept < this.#bars.length - 1 || (this.#bars.at(kept)?.start ?? bar.start) !== bar.start;
    this.#bars.splice(kept, Infinity, bar);
    this.#drawn = this.#drawn === null || rewinds ? null : Math.min(this.#drawn, kept);
    if (this.#bars.length > 2 * BARS_KEPT) [this.#bars, this.#drawn] = [this.#bars.slice(-BARS_KEPT), null];
  }

  /** @param {Columns} columns */
  draw({ price, size }) {
    if (this.#places !== price.places) {
      this.#places = price.places;
      const digits = Math.min(price.places, 15);
      const formatter = new Intl.NumberFormat("en", { minimumFractionDigits: digits }).format;
      this.#prices.applyOptions({ priceFormat: { type: "custom", formatter, minMove: Number(`1e-${digits}`) } });
    }
    const fresh = this.#bars.slice(this.#drawn ?? 0);
    const [prices, volumes] = [fresh.map((bar) => this.#candle(bar)), fresh.map((bar) => this.#volume(bar))];
    if (this.#drawn === null) {
      this.#prices.setData(prices);
      this.#volumes.setData(volumes);
    } else {
      for (const each of prices) this.#prices.update(each);
      for (const each of volumes) this.#volumes.update(each);
    }
    this.#drawn = this.#bars.length;
    const bar =
      this.#bars.findLast((each) => !this.#pointedTime || timeOf(each) === this.#pointedTime) ?? this.#bars.at(-1);
    const figures =
      bar &&
      [bar.open, bar.high, bar.low, bar.close].map((value, index) => `${"OHLC"[index]}\u00a0${price.show(value)}`);
    const warning = bar?.incomplete ? ["may lack trades"] : [];
    setText(
      byId("candle-legend"),
      figures
        ? [moment(bar.start, 0).replace(" ", "\u00a0"), ...figures, `V\u00a0${size.show(bar.volume)}`, ...warning].join(
            "   ",
          )
        : this.#note,
    );
  }

  /** @param {Bar} bar */
  #candle(bar) {
    const [open, high, low, close] = [bar.open, bar.high, bar.low, bar.close].map((value) => value.toNumber());
    const { caution } = this.#colours;
    const hollow = bar.incomplete && { color: "transparent", borderColor: caution, wickColor: caution };
    return { time: timeOf(bar), open, high, low, close, ...hollow };
  }

  /** @param {Bar} bar */
  #volume(bar) {
    const ink = this.#colours[bar.close.compare(bar.open) < 0 ? "sell" : "buy"];
    return { time: timeOf(bar), value: bar.volume.toNumber(), color: `${ink}4d` };
  }
}

/** @param {Bar} bar */
function timeOf(bar) {
  return /** @type {UTCTimestamp} */ (Number(bar.start / 1_000_000_000n));
}
