"""Latency against load, as an SVG that reads on a light or a dark page."""

from collections import defaultdict
from pathlib import Path
from typing import Final

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bookcast_ops import Failure
from bookcast_ops.bench.parts import Outcome
from bookcast_ops.bench.search import P99_MS_MAX, Figures, medians

_INK: Final = "#7d8590"
_LOOKS: Final = {
    "Bookcast": ("#2f81f7", "o"),
    "Redis": ("#e5534b", "s"),
    "NATS": ("#2ea043", "^"),
    "XPUB": ("#bf8700", "D"),
}


def series(outcomes: dict[str, Outcome]) -> dict[str, list[tuple[int, float]]]:
    """Each server's p99 at every rate that `load` or `capacity` tried, as far as the first that it did not carry."""
    runs: dict[str, dict[int, list[Figures]]] = defaultdict(lambda: defaultdict(list))
    for part in ("load", "capacity"):
        for case in outcomes.get(part, {}).get("runs", {}).values():
            for run in case:
                runs[run["server"]][run["rate"]].append(run)
    lines: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for server, by_rate in runs.items():
        for rate in sorted(by_rate):
            figures = medians(by_rate[rate])
            if figures["delivered_ratio"] < 1:
                break
            lines[server].append((rate, figures["p99_ms"]))
    return lines


def draw(outcomes: dict[str, Outcome], path: Path) -> None:
    if not (lines := series(outcomes)):
        raise Failure("there is nothing to draw: run the parts `load` and `capacity` first")
    with matplotlib.rc_context({"svg.hashsalt": "bookcast", "font.size": 11}):
        figure = Figure(figsize=(8.5, 4.6), layout="constrained")
        axes = figure.add_subplot(xscale="log", yscale="log")
        for server, points in lines.items():
            name, _, batched = server.partition(", ")
            colour, marker = _LOOKS[name]
            style, width = "--" if batched else "-", 2.6 if name == "Bookcast" else 1.4
            axes.plot(*zip(*points), style, label=server, color=colour, marker=marker, markersize=4, linewidth=width)
        axes.axhline(P99_MS_MAX, color=_INK, linestyle=":")
        axes.set_xlabel("Updates a second in the feed, to 500 sessions", color=_INK)
        axes.set_ylabel("p99 latency, ms", color=_INK)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(LogLocator(subs=(1, 3)))
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.8g}"))
            axis.set_minor_formatter(NullFormatter())
        axes.tick_params(which="both", colors=_INK)
        axes.spines[:].set_color(_INK)
        axes.grid(color=_INK, alpha=0.25)
        figure.legend(loc="outside right upper", frameon=False, labelcolor=_INK)
        figure.savefig(path, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
