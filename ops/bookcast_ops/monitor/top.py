"""The screen of `bookcast top`."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from bookcast_ops.monitor.problems import Severity, Thresholds, problems
from bookcast_ops.monitor.tree import Report
from bookcast_ops.runtime.logs import printable

_WIDE: Final = 105
_STYLES: Final = {Severity.WARNING: "yellow", Severity.CRITICAL: "bold red", Severity.UNKNOWN: "magenta"}


def render(reports: list[Report], rows: int, width: int) -> RenderableType:
    """Every list except that of the nodes is cut to `rows` rows."""
    up = [report for report in reports if not report["down"]]
    found = problems(reports, Thresholds())
    headline = [Text(printable(each.text), _STYLES[each.severity]) for each in found[:rows]]
    if len(found) > rows:
        headline.append(Text(f"and {len(found) - rows} more problems"))
    sessions = sorted(((each, node) for node in up for each in node["sessions"]), key=lambda pair: -pair[0]["lag_ms"])
    stages = sorted(
        ((stage, figures, node) for node in up for stage, figures in node["latency"].items()),
        key=lambda row: -row[1]["p99_ms"],
    )
    history = [(each["ago_s"], node, each["message"]) for node in up for each in node["history"]]
    history += [
        (each["ago_s"], node, f"closed {each['name']} ({each['reason']}): {each['detail']}")
        for node in up
        for each in node["recent_closes"]
    ]
    node_rows = (row for report in reports for row in _node_rows(report))
    session_rows = (
        [each["name"], each["key"], node["name"], each["sdk"]]
        + [f"{each[name]:,.0f}" for name in ("lag_ms", "queued_bytes", "conflated_updates", "resyncs")]
        for each, node in sessions[:rows]
    )
    latency_rows = (
        [f"{stage} (clock {node['clock']})" if stage.startswith("feed ") else stage, node["name"]]
        + [f"{figures[name]:,.2f}" for name in ("p50_ms", "p99_ms", "p999_ms", "max_ms")]
        for stage, figures, node in stages[:rows]
    )
    history.sort(key=lambda row: row[0])
    left_out = ("<epoch", "<upstream") if width < _WIDE else ()
    return Group(
        *headline or [Text(f"All {len(reports)} nodes are well.", "green")],
        _table("<node|<feed|<epoch|<upstream|lag ms|seqs|upd/s|stale|sess|queue|cpu|MB", node_rows, left_out),
        _table("<session|<key|<node|<sdk|lag ms|queued|conflated|resyncs", session_rows),
        _table("<latency, ms|<node|p50|p99|p99.9|max", latency_rows),
        _table("ago|<node|<lately", ([f"{ago:.0f} s", node["name"], text] for ago, node, text in history[:rows])),
    )


def _node_rows(report: Report) -> Iterable[Sequence[str]]:
    who = report["name"] + " (standby)" * report["standby"]
    if report["role"] == "gateway":
        who += f" (control {report['address']})"
    if report["down"] or not report["feeds"]:
        yield who, "DOWN" if report["down"] else "no feed"
    for feed in report["feeds"]:
        fills = [report["counters"].get("queue_fill", 0), *(each["window_fill"] for each in report["sessions"])]
        yield (
            who + " (draining)" * report["draining"],
            feed["name"] + _origin(feed),
            feed["epoch"][:6],
            feed.get("upstream", ""),
            f"{feed['lag_ms']:,.1f}",
            f"{feed['lag_seqs']:,}",
            f"{report['rates'].get('updates', 0):,}",
            f"{feed['stale']}/{feed['instruments']}",
            f"{report['session_count']:,}",
            f"{max(fills):.0%}",
            f"{report['cpu_percent']:.0f}%",
            f"{report['memory_bytes'] / 1e6:.0f}",
        )
    if drops := report.get("counters", {}).get("kernel_drops"):
        yield "", f"{drops:,} kernel drops"


def _origin(feed: dict[str, Any]) -> str:
    notes = [feed["source"]] * (feed["source"] not in ("live", feed["name"])) + ["ended"] * bool(feed.get("ended_at"))
    return f" ({', '.join(notes)})" if notes else ""


def _table(headings: str, rows: Iterable[Sequence[str]], left_out: Sequence[str] = ()) -> RenderableType:
    """A heading that starts with < is text, and the others are figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, 1, 0, 0))
    names = headings.split("|")
    for heading in (name for name in names if name not in left_out):
        is_text = heading.startswith("<")
        table.add_column(
            heading.lstrip("<"), justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for row in rows:
        cells = (cell for name, cell in zip(names, row) if name not in left_out)
        table.add_row(*(Text(printable(cell), "bold red" if cell == "DOWN" else "") for cell in cells))
    return Group(Text(""), table) if table.row_count else Group()
