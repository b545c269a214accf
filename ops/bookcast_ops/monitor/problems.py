"""What is wrong with a network: the one list that `top`, `check` and the page all show."""

from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from bookcast_ops.monitor.tree import Report


class Severity(IntEnum):
    """The values are the exit codes of a monitoring plugin."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


class Thresholds(NamedTuple):
    warn_lag_ms: float = 500
    critical_lag_ms: float = 2000
    warn_session_lag_ms: float = 1000


class Place(NamedTuple):
    address: str
    feed: str | None = None  # None for the whole node


class Problem(NamedTuple):
    severity: Severity
    state: str  # a word or two, to stand beside each node that has the problem
    text: str
    places: tuple[Place, ...]


def problems(reports: list[Report], thresholds: Thresholds) -> list[Problem]:
    """Returns the problems, worst first. One that several nodes report is listed once."""
    found: dict[str, Problem] = {}
    for problem in _all_problems(reports, thresholds):
        if earlier := found.get(problem.text):
            worse = max(earlier, problem, key=lambda each: each.severity)
            found[problem.text] = worse._replace(places=earlier.places + problem.places)
        else:
            found[problem.text] = problem
    return sorted(found.values(), key=lambda problem: -problem.severity)


def overview(reports: list[Report]) -> dict[str, Any]:
    """Returns the document that `top --json` prints and a gateway's `/tree` serves."""
    described = [
        each._asdict() | {"severity": each.severity.name.lower(), "places": [at._asdict() for at in each.places]}
        for each in problems(reports, Thresholds())
    ]
    return {"nodes": reports, "problems": described}


def describe_stale(feed: dict[str, Any]) -> str:
    examples = [f", such as {name} ({reason})" for name, reason in feed["stale_examples"].items()]
    return f"{feed['stale']} of {feed['instruments']} books of {feed['name']} are stale" + "".join(examples[:1])


def _all_problems(reports: list[Report], thresholds: Thresholds) -> Iterator[Problem]:
    grants: dict[Place, str | None] = {}
    symbols: dict[str, dict[Place, str | None]] = {}
    for report in reports:
        if report["down"]:
            yield _outage(report, reports)
            continue
        grants[Place(report["address"])] = report["grants_digest"]
        for feed in report["feeds"]:
            symbols.setdefault(feed["name"], {})[Place(report["address"], feed["name"])] = feed["symbols_digest"]
            yield from _feed_problems(report, feed, thresholds)
        yield from _node_problems(report, thresholds)
    names = {report["address"]: report["name"] for report in reports}
    yield from _disagreement("grants differ", "the grants", grants, names)
    for feed_name, digests in symbols.items():
        yield from _disagreement("symbols differ", f"the symbols of {feed_name}", digests, names)


def _outage(report: Report, reports: list[Report]) -> Problem:
    # A lost upstream is only a warning: if its followers have no standby, their own faults are critical.
    spare = report["role"] in ("handler", "unknown") and any(report["address"] in each["upstreams"] for each in reports)
    severity = Severity.UNKNOWN if report["refused"] else Severity.WARNING if spare else Severity.CRITICAL
    state = "refused" if report["refused"] else "down"
    return Problem(severity, state, f"{report['name']} {report['down']}", (Place(report["address"]),))


def _feed_problems(report: Report, feed: dict[str, Any], thresholds: Thresholds) -> Iterator[Problem]:
    name, here = report["name"], (Place(report["address"], feed["name"]),)
    if feed["fault"]:
        yield Problem(Severity.CRITICAL, "fault", feed["fault"], here)
    elif feed["lag_ms"] >= min(thresholds.warn_lag_ms, thresholds.critical_lag_ms):
        severity = Severity.CRITICAL if feed["lag_ms"] >= thresholds.critical_lag_ms else Severity.WARNING
        yield Problem(severity, "lagging", f"{name}: {feed['name']} lags by {feed['lag_ms']:.0f} ms", here)
    if feed["stale"]:
        dark = report["role"] != "handler" and feed["stale"] == feed["instruments"]
        severity = Severity.CRITICAL if dark else Severity.WARNING
        yield Problem(severity, "stale books", f"{name}: {describe_stale(feed)}", here)
    if feed.get("standby_ready") is False and not feed["fault"]:
        yield Problem(Severity.WARNING, "no standby", f"{name} has no ready standby for {feed['name']}", here)


def _node_problems(report: Report, thresholds: Thresholds) -> Iterator[Problem]:
    name, here = report["name"], (Place(report["address"]),)
    severity, state = (Severity.WARNING, "alert") if report["feeds"] else (Severity.CRITICAL, "no feed")
    for alert in report["alerts"]:
        yield Problem(severity, state, alert if alert.startswith(name) else f"{name}: {alert}", here)
    for session in report["sessions"][:1]:
        if session["lag_ms"] >= thresholds.warn_session_lag_ms:
            text = f"{name}: session {session['name']} lags by {session['lag_ms']:.0f} ms"
            yield Problem(Severity.WARNING, "slow session", text, here)


def _disagreement(state: str, what: str, digests: dict[Place, str | None], names: dict[str, str]) -> Iterator[Problem]:
    """The problem lies with the nodes outside the largest group, or with all of them if no group is the largest."""
    by_digest: dict[str | None, list[Place]] = {}
    for place, digest in sorted(digests.items()):
        by_digest.setdefault(digest, []).append(place)
    groups = sorted(by_digest.values(), key=len, reverse=True)
    if len(groups) > 1:
        sides = " and ".join(", ".join(names[place.address] for place in group) for group in groups)
        odd = groups[1:] if len(groups[0]) > len(groups[1]) else groups
        places = tuple(place for group in odd for place in group)
        yield Problem(Severity.WARNING, state, f"{what} differ between {sides}", places)
