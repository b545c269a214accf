"""The limits that only a gateway has."""

import json
from typing import Any, Final

from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import REQUEST_ITEMS_MAX
from bookcast_ops.bench.limits import source
from bookcast_ops.bench.limits.clients import Script, WebSession
from bookcast_ops.bench.limits.of_sessions import ALL, leave
from bookcast_ops.bench.limits.rig import Rig
from bookcast_ops.bench.limits.source import name
from bookcast_ops.bench.websocket import TEXT, frame
from bookcast_relay.gateway.json.resume_entries import Since, Tape, encode

_BURST_SECONDS: Final = 10
_GLOBS_MAX: Final = 64
_LISTS_MAX: Final = 16
_RESUMED_MAX: Final = 200_000
_RESUMED_PER_REQUEST: Final = 2000


def request_rate(rig: Rig) -> None:
    """Ten scripts each spend a whole burst at once."""
    burst, books = rig.start("gateway", "request_rate") * _BURST_SECONDS - 1, rig.scaled(1000)
    with rig.step("burst"):
        rig.list_books(books)
        crowd = [rig.session(Script) for _ in range(10)]
        for script in crowd:
            for number in range(burst - 10):  # the rest is room for acknowledgements
                script.ask(subscribe=name(number % books), depth=1 + number % 50)
        rig.wait_for("live", min(books, burst - 10), *crowd)
    with rig.step("more"):
        for _ in range(2 * burst):
            crowd[0].ask(unsubscribe=name(0))
        rig.closes(crowd[0], "--max-request-rate")


def strangers(rig: Rig) -> None:
    """WebSockets that say nothing, until they all run out of time together."""
    count = rig.start("gateway", "strangers", "--max-hello-seconds", rig.scaled(10, 3))
    with rig.step("come, and one more"):
        crowd = [rig.session(WebSession, hello=False) for _ in range(count + 1)]
        rig.closes(crowd[0], "--max-strangers")
    with rig.step("run out of time"):
        rig.wait(lambda: all(each.ended for each in crowd))
        rig.closes(crowd[-1], "--max-hello-seconds")
        rig.drop(*crowd)


def unread(rig: Rig) -> None:
    """A client acknowledges without reading, and asks for one book after another."""
    rig.start("gateway", "unread_bytes")
    books = 3
    with rig.step("fill"):
        rig.list_books(books, depth=5000)
        session = rig.session(WebSession)
        session.subscribe([ALL], SubscriptionSpec())
        rig.wait_for("live", books, session)
        rig.sinks.stop_reading(session)
        asked = 0

        def is_closed(report: dict[str, Any]) -> bool:
            """The client is not reading, so it learns from the operator's report what it has been sent."""
            nonlocal asked
            for row in report["sessions"]:
                if row["instruments"] == books and row["window_fill"] and (row["resyncs"] == asked or row["paused"]):
                    session.seq += 1
                    session.acknowledge()
                if row["instruments"] == books and row["resyncs"] == asked:
                    session.say([kinds.RESYNC, name(index)] for index in range(books))
                    asked += books
            return "--max-unread-bytes" in str(report["recent_closes"])

        rig.wait_for_report(is_closed)


def json_limits(rig: Rig) -> None:
    """One script with all the patterns, wildcards and lists that it may have."""
    globs = [f"*:R*{index:02}-*" for index in range(rig.scaled(_GLOBS_MAX))]
    count = rig.start("gateway", "subscriptions", standby=True) - len(globs)
    with rig.step("subscribe"):
        rig.list_books(count)
        script = rig.session(Script)
        for first in range(0, count, REQUEST_ITEMS_MAX):
            script.ask(subscribe=[name(index) for index in range(first, min(first + REQUEST_ITEMS_MAX, count))])
        script.ask(subscribe=globs)
        for _ in range(_LISTS_MAX):
            script.ask(list="*")
        rig.wait_for("live", count, script)
        rig.wait_for("answer", _LISTS_MAX, script)
    with rig.step("run"):
        rig.publish(source.update_books, count, rig.scaled(3000))
    with rig.step("fail over", outage=True):
        rig.fail_over(script)
        leave(rig, script)
    with rig.step("one more"):
        excesses: dict[str, list[dict[str, object]]] = {
            "wildcards": [{"subscribe": [f"x:{index}*" for index in range(_GLOBS_MAX + 1)]}],
            "one request": [{"subscribe": ["x:A"] * (REQUEST_ITEMS_MAX + 1)}],
            "lists": [{"list": "*"}] * (_LISTS_MAX + 1),
        }
        for cause, requests in excesses.items():
            script = rig.session(Script)
            script.socket.sendall(b"".join(frame(TEXT, json.dumps(each).encode()) for each in requests))
            rig.closes(script, cause)


def json_resume(rig: Rig) -> None:
    """Half of the entries are places in a tape, and half say when a pattern was first asked for."""
    rig.start("gateway", "sessions", "--max-request-rate", 10_000)
    count = rig.scaled(_RESUMED_MAX)

    def resume(indexes: range) -> None:
        entries = (Tape(name(index), "0" * 16, 1, None) if index % 2 else Since(name(index), 0) for index in indexes)
        script.ask(resume={entry.key: encode(entry) for entry in entries})

    with rig.step("resume"):
        script = rig.session(Script)
        for first in range(0, count, _RESUMED_PER_REQUEST):
            resume(range(first, min(first + _RESUMED_PER_REQUEST, count)))
        script.ask(list="*")
        rig.wait_for("answer", 1, script)
    if rig.is_full:
        with rig.step("one more"):
            resume(range(count, count + 1))
            rig.closes(script, f"{_RESUMED_MAX:,} entries")
