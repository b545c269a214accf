"""Finds every node from any one, and says what is wrong with them."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Any, Final, NamedTuple

from bookcast_core import kinds
from bookcast_core.address import HANDLER_DEFAULT, RELAY_DEFAULT, Address
from bookcast_core.freshness import MS
from bookcast_core.ports import Link, Network
from bookcast_core.sockets import SocketNetwork
from bookcast_core.trunk.offer import LAGGING_NS
from bookcast_core.wire import BAD_RECORD, VERSION, pack, unpack

Report = dict[str, Any]

TIMEOUT_SECONDS: Final = 0.8
SESSIONS_SHOWN: Final = 50

_NODES_MAX: Final = 1000
_LOCAL_NODES: Final = Address.parse(RELAY_DEFAULT), Address.parse(HANDLER_DEFAULT)


class Surveyor:
    """It remembers what it has found, so that a node that dies does not take its branch out of sight."""

    def __init__(self, network: SocketNetwork, starts: Iterable[Address], timeout_ns: int) -> None:
        self._network = network
        self._known = dict.fromkeys(starts, "unknown")  # with their roles
        self._timeout_ns = timeout_ns

    def survey(self, sessions: int) -> list[Report]:
        known = self._known
        reports = survey(self._network, known or _LOCAL_NODES, sessions, self._timeout_ns)
        guessed = not known
        for report in reports:
            if not report["down"]:
                known[Address.parse(report["reached_at"])] = report["role"]
            elif known.get(Address.parse(report["address"])) == "gateway":  # its upstream knows only that it follows
                report["role"] = "gateway"
        return self.survey(sessions) if guessed and known else reports  # a wrong guess is no missing node


def survey(network: SocketNetwork, starts: Iterable[Address], sessions: int, timeout_ns: int) -> list[Report]:
    """Every node that can be found, worst first. One that does not answer has `down`, saying why."""
    asked: dict[Address, tuple[Link, int]] = {}
    found: dict[Address, Report] = {}
    roles: dict[Address, str] = {}

    def ask(address: Address) -> None:
        if address not in asked and address not in found and len(asked) + len(found) < _NODES_MAX:
            asked[address] = network.dial(address), network.now_ns() + timeout_ns
            asked[address][0].send(pack([kinds.INSPECT, VERSION, sessions]))

    for address in starts:
        ask(address)
    while asked:
        network.wait(min(until_ns for _, until_ns in asked.values()))
        for address, (link, until_ns) in list(asked.items()):
            if (report := _read(network, address, link, until_ns)) is None:
                continue
            link.close()
            del asked[address]
            found[address] = report
            for neighbour in map(Address.parse, report["upstreams"] + report["followers"]):
                ask(neighbour)
            roles |= dict.fromkeys(map(Address.parse, report["followers"]), "relay")
    # One node can be known by several addresses, and be reachable by only some.
    up = {report["node"]: report for report in found.values() if not report["down"]}
    answering = {report["address"] for report in up.values()}
    down = [
        each | {"role": roles.get(at, "unknown")}
        for at, each in found.items()
        if each["down"] and str(at) not in answering
    ]
    return sorted([*down, *up.values()], key=_badness, reverse=True)


def _read(network: Network, address: Address, link: Link, until_ns: int) -> Report | None:
    replies = link.receive(1)
    cause = link.failure or ("does not answer" if network.now_ns() >= until_ns else None)
    refused = link.refused
    try:
        match unpack(replies[0])[0] if replies else None:
            case [kinds.REPORT, {"node": str(), "upstreams": list(), "followers": list()} as report, *_]:
                for neighbour in report["upstreams"] + report["followers"]:
                    Address.parse(str(neighbour))
                return dict(report) | {"down": None, "reached_at": str(address)}
            case [kinds.CLOSE, _, str(detail), *_]:
                cause, refused = f"refused: {detail}", True
    except BAD_RECORD:
        cause = "sent a malformed report"
    if cause is None:
        return None
    nothing: Report = {"lag_ms": None, "sessions": [], "feeds": [], "upstreams": [], "followers": [], "alerts": []}
    return {"role": "unknown", "address": str(address), "down": cause, "refused": refused} | nothing


def is_at_fault(report: Report, feed: dict[str, Any]) -> bool:
    """The nodes below repeat a fault word for word; it begins with the role and address of the one that saw it."""
    return bool(feed["fault"] and feed["fault"].partition(" ")[2].startswith(f"{report['address']}:"))


def describe_stale(feed: dict[str, Any]) -> str:
    examples = [f", such as {name} ({reason})" for name, reason in feed["stale_examples"].items()]
    return f"{feed['stale']} of {feed['instruments']} books of {feed['name']} are stale" + "".join(examples[:1])


def _badness(report: Report) -> tuple[bool, bool, bool, float]:
    feeds = report["feeds"]
    return (
        bool(report["down"]),
        not feeds or any(is_at_fault(report, feed) or feed["stale"] == feed["instruments"] for feed in feeds),
        any(feed["fault"] for feed in feeds),
        max(report["lag_ms"] or 0, report.get("session_lag_ms", 0)),
    )


def unready(report: Report) -> str | None:
    """Why a node should be sent no new sessions or followers."""
    if report["draining"]:
        return "it is draining"
    for feed in report["feeds"]:
        if feed["fault"] or feed["lag_ms"] * MS > LAGGING_NS:
            return str(feed["fault"] or f"{feed['name']} is lagging")
        if feed["stale"] == feed["instruments"]:
            return f"{feed['name']} has no live book"
    return None if report["feeds"] else "it has no feed"


class Severity(IntEnum):
    """With the exit codes of a monitoring plugin."""

    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


class Thresholds(NamedTuple):
    warn_lag_ms: float = 500
    critical_lag_ms: float = 2000
    warn_session_lag_ms: float = 1000


def problems(reports: list[Report], thresholds: Thresholds) -> list[tuple[Severity, str]]:
    """Worst first, each said once."""
    found = [problem for report in reports for problem in _node_problems(report, reports, thresholds)]
    up = [report for report in reports if not report["down"]]
    found += _disagreements("the grants", {report["address"]: report["grants_digest"] for report in up})
    for name in dict.fromkeys(feed["name"] for report in up for feed in report["feeds"]):
        digests = {
            each["address"]: feed["symbols_digest"] for each in up for feed in each["feeds"] if feed["name"] == name
        }
        found += _disagreements(f"the symbols of {name}", digests)
    return sorted(dict.fromkeys(found), key=lambda problem: -problem[0])


def _node_problems(report: Report, reports: list[Report], thresholds: Thresholds) -> Iterator[tuple[Severity, str]]:
    who = f"{report['role'].replace('unknown', 'node')} {report['address']}"
    if report["down"]:
        # An upstream that is gone matters as much as its followers' faults say that it does.
        spare = report["role"] == "unknown" and any(report["address"] in each["upstreams"] for each in reports)
        severity = Severity.UNKNOWN if report["refused"] else Severity.WARNING if spare else Severity.CRITICAL
        yield severity, f"{who} {report['down']}"
        return
    for alert in report["alerts"]:
        yield (
            Severity.WARNING if report["feeds"] else Severity.CRITICAL,
            alert if alert.startswith(who) else f"{who}: {alert}",
        )
    for feed in report["feeds"]:
        if feed["fault"]:
            yield Severity.CRITICAL, feed["fault"]
        elif feed["lag_ms"] >= min(thresholds.warn_lag_ms, thresholds.critical_lag_ms):
            severity = Severity.CRITICAL if feed["lag_ms"] >= thresholds.critical_lag_ms else Severity.WARNING
            yield severity, f"{who}: {feed['name']} lags by {feed['lag_ms']:.0f} ms"
        if feed["stale"]:
            dark = report["role"] != "handler" and feed["stale"] == feed["instruments"]
            yield Severity.CRITICAL if dark else Severity.WARNING, f"{who}: {describe_stale(feed)}"
        if feed.get("standby_ready") is False and not feed["fault"]:
            yield Severity.WARNING, f"{who} has no ready standby for {feed['name']}"
    for session in report["sessions"][:1]:
        if session["lag_ms"] >= thresholds.warn_session_lag_ms:
            yield Severity.WARNING, f"{who}: session {session['name']} lags by {session['lag_ms']:.0f} ms"


def _disagreements(what: str, digests: dict[str, str | None]) -> list[tuple[Severity, str]]:
    groups: dict[str | None, list[str]] = {}
    for address, digest in sorted(digests.items()):
        groups.setdefault(digest, []).append(address)
    sides = " and ".join(", ".join(group) for group in groups.values())
    return [(Severity.WARNING, f"{what} differ between {sides}")] if len(groups) > 1 else []
