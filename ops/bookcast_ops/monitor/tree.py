"""Finds every node from any one, and names those that do not answer."""

from collections.abc import Iterable
from typing import Any, Final

from bookcast_core.freshness import MS
from bookcast_core.protocol.records import CloseRecord
from bookcast_core.protocol.requests import Inspect
from bookcast_core.protocol.trunk import ReportRecord, read_reply
from bookcast_core.protocol.wire import VERSION, pack
from bookcast_core.transport.address import HANDLER_DEFAULT, RELAY_DEFAULT, Address
from bookcast_core.transport.ports import Link, Network
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_core.trunk.offer import LAGGING_NS

Report = dict[str, Any]

TIMEOUT_SECONDS: Final = 0.8
SESSIONS_SHOWN: Final = 50

_NODES_MAX: Final = 1000
_ROLES: Final = ("handler", "relay", "gateway")
_LOCAL_NODES: Final = Address.parse(RELAY_DEFAULT), Address.parse(HANDLER_DEFAULT)


class Surveyor:
    """Surveys repeatedly. It remembers the nodes that it found, so that one that dies does not hide its branch."""

    def __init__(self, network: SocketNetwork, starts: Iterable[Address], timeout_ns: int) -> None:
        self._network = network
        self._known: dict[Address, str | None] = dict.fromkeys(starts)  # each address, and the name that its node gave
        self._timeout_ns = timeout_ns

    def survey(self, sessions: int) -> list[Report]:
        known = self._known
        reports = survey(self._network, known or _LOCAL_NODES, sessions, self._timeout_ns)
        guessed = not known
        for report in reports:
            if not report["down"]:
                known[Address.parse(report["reached_at"])] = report["name"]
            elif name := known.get(Address.parse(report["address"])):
                report |= _named(name)
        # Survey again from the nodes that answered, so that a wrongly guessed address is not reported as down.
        return self.survey(sessions) if guessed and known else reports


def survey(network: SocketNetwork, starts: Iterable[Address], sessions: int, timeout_ns: int) -> list[Report]:
    """Returns a report for every node found, worst first. If a node does not answer, `down` says why."""
    asked: dict[Address, tuple[Link, int]] = {}
    found: dict[Address, Report] = {}

    def ask(address: Address) -> None:
        if address not in asked and address not in found and len(asked) + len(found) < _NODES_MAX:
            asked[address] = network.dial(address), network.now_ns() + timeout_ns
            asked[address][0].send(pack(Inspect(VERSION, sessions)))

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
    # One node can be known by several addresses, and be reachable by only some.
    up = {report["node"]: report for report in found.values() if not report["down"]}
    answering = {report["address"] for report in up.values()}
    down = [each for at, each in found.items() if each["down"] and str(at) not in answering]
    for report in down:
        report |= _named(_hearsay(report["address"], list(up.values())))
    for report in up.values():
        report["standby"] = _is_standby(report, up.values())
    return sorted([*down, *up.values()], key=_badness, reverse=True)


def _named(name: str) -> Report:
    role = name.partition(" ")[0]
    return {"name": name, "role": role if role in _ROLES else "unknown"}


def _hearsay(address: str, neighbours: list[Report]) -> str:
    """Returns the best name that others have for a node that does not answer."""
    for report in neighbours:
        if name := report["neighbours"].get(address):
            return str(name)
    for kind, word in ("followers", "relay"), ("upstreams", "upstream"):
        if any(address in report[kind] for report in neighbours):
            return f"{word} {address}"
    return f"node {address}"


def _is_standby(report: Report, others: Iterable[Report]) -> bool:
    """Whether nothing uses this node yet, though some follower could switch one of its feeds to it."""
    addresses, offered = {report["address"], report["reached_at"]}, {feed["name"] for feed in report["feeds"]}
    taken = [feed for each in others if addresses.intersection(each["upstreams"]) for feed in each["feeds"]]
    in_use = report["session_count"] or any(feed["upstream"] in addresses for feed in taken)
    return not in_use and any(feed["name"] in offered for feed in taken)


def _read(network: Network, address: Address, link: Link, until_ns: int) -> Report | None:
    replies = link.receive(1)
    cause = link.failure or ("does not answer" if network.now_ns() >= until_ns else None)
    refused = link.refused
    try:
        match read_reply(replies[0])[0] if replies else None:
            case ReportRecord(
                {"node": str(), "role": _, "address": _, "upstreams": list(), "followers": list()} as report
            ):
                for neighbour in report["upstreams"] + report["followers"]:
                    Address.parse(str(neighbour))
                optional = {"name": f"{report['role']} {report['address']}", "neighbours": {}}
                return optional | dict(report) | {"down": None, "reached_at": str(address)}
            case CloseRecord(detail=detail):
                cause, refused = f"refused: {detail}", True
    except ValueError:
        cause = "sent a malformed report"
    if cause is None:
        return None
    nothing: Report = {"lag_ms": None, "sessions": [], "feeds": [], "upstreams": [], "followers": [], "alerts": []}
    return {"address": str(address), "down": cause, "refused": refused, "standby": False} | nothing


def is_at_fault(report: Report, feed: dict[str, Any]) -> bool:
    """Whether this node saw the fault itself. Nodes below repeat a fault, which begins with the first one's name."""
    return bool(feed["fault"] and feed["fault"].startswith(f"{report['name']}:"))


def _badness(report: Report) -> tuple[bool, bool, bool, float]:
    feeds = report["feeds"]
    return (
        bool(report["down"]),
        not feeds or any(is_at_fault(report, feed) or feed["stale"] == feed["instruments"] for feed in feeds),
        any(feed["fault"] for feed in feeds),
        max(report["lag_ms"] or 0, report.get("session_lag_ms", 0)),
    )


def unready(report: Report) -> str | None:
    """Returns why a node should be sent no new sessions or followers, or None if it is ready."""
    if report["draining"]:
        return "it is draining"
    for feed in report["feeds"]:
        if feed["fault"] or feed["lag_ms"] * MS > LAGGING_NS:
            return str(feed["fault"] or f"{feed['name']} is lagging")
        if feed["stale"] == feed["instruments"]:
            return f"{feed['name']} has no live book"
    return None if report["feeds"] else "it has no feed"
