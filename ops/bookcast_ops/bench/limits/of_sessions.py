"""The limits on sessions and on what they ask. A scenario that takes a `role` also runs against a gateway."""

import time
from collections.abc import Iterator
from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import TradeMark
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import RawRecord
from bookcast_core.tape.resume import Cursor
from bookcast_core.transport.sockets import now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.limits import source
from bookcast_ops.bench.limits.clients import Session, subscription
from bookcast_ops.bench.limits.rig import Rig
from bookcast_ops.bench.limits.source import name

ALL: Final = f"{source.FEED}:R*"

_WATCHED: Final = 20
_WAVE: Final = 500


def sessions(rig: Rig, role: str) -> None:
    """The most sessions join, each with a watchlist and with a pattern that a later listing matches."""
    count, books = rig.start(role, "sessions", standby=True) - 1, rig.scaled(500, _WATCHED)
    crowd: list[Session] = []
    with rig.step("join"):
        rig.list_books(books)
        while len(crowd) < count:
            wave = [rig.binary_session() for _ in range(min(_WAVE, count - len(crowd)))]
            for number, session in enumerate(wave, len(crowd)):
                watchlist = [name((number + step) % books) for step in range(_WATCHED)]
                session.subscribe([*watchlist, f"*:R{books}-*"], SubscriptionSpec(depth=10, interval_ns=SECOND))
            rig.wait_for("live", _WATCHED, *wave)
            crowd += wave
    with rig.step("run"):
        rig.publish(source.update_books, books, rig.scaled(3000))
    with rig.step("list"):
        rig.list_books(1, books)
        rig.wait_for("live", _WATCHED + 1, *crowd)
    with rig.step("one more"):
        rig.closes(rig.binary_session(), "--max-sessions")
    with rig.step("fail over", outage=True):
        rig.fail_over(*crowd)
    with rig.step("all leave at once"):
        leave(rig, *crowd)


def joining(rig: Rig) -> None:
    """More sessions say hello in the same instant than may be joining at once."""
    count, books = rig.start("relay", "joining"), 100
    with rig.step("storm"):
        rig.list_books(books)
        crowd = [rig.session(Session, hello=False) for _ in range(count + max(count // 2, 50))]
        with rig.frozen(rig.node):
            for session in crowd:
                session.hello(subscription(0, ALL, SubscriptionSpec()))
        rig.refuses("--max-joining", lambda: next((each.ended for each in crowd if each.ended), None))
        rig.wait(lambda: all(each.ended or len(each.live) == books for each in crowd))
        admitted = [each for each in crowd if not each.ended]
        if len(admitted) < count:
            raise Failure(f"only {len(admitted):,} sessions were let in")
    with rig.step("all leave at once"):
        leave(rig, *admitted)


def globs(rig: Rig) -> None:
    """One SDK client has a pattern for each instrument, with wildcards first, last or throughout."""
    count = rig.start("relay", "subscriptions", standby=True)
    forms, late = ("x:R{}-27[01]?[0-3]?-[CP]*", "*:R{}-*", "x:R{}-*"), count // 20 + 1
    with rig.step("subscribe"):
        rig.list_books(count - late)
        reader = rig.reader()
        held = reader.client.subscribe(*(forms[index % 3].format(index) for index in range(count)))
        rig.wait_for("live", count - late, reader)
    with rig.step("list"):
        rig.list_books(late, count - late)
        rig.wait_for("live", count, reader)
    with rig.step("fail over", outage=True):
        rig.fail_over(reader)
    with rig.step("unsubscribe"):
        held.close()
        rig.wait_for_report(lambda report: max(each["instruments"] for each in report["sessions"]) == 2)
    with rig.step("one more"):
        session = rig.session(Session)
        session.subscribe((forms[0].format(index) for index in range(count)), SubscriptionSpec())
        rig.wait_for("live", count, session)
        session.subscribe(["x:one more"], SubscriptionSpec(), count)
        rig.closes(session, "--max-subscriptions")


def overlapping(rig: Rig) -> None:
    """Every subscription covers the same instruments, as when each window of a terminal makes its own."""
    count, books = rig.start("relay", "subscriptions", standby=True), rig.scaled(100)
    with rig.step("subscribe"):
        rig.list_books(books)
        session = rig.session(Session)
        session.say(subscription(number, ALL, SubscriptionSpec(depth=1 + number % 50)) for number in range(count))
        rig.wait_for("subscribed", count, session)
    with rig.step("list"):
        rig.list_books(books, books)
        rig.wait_for("live", 2 * books, session)
    with rig.step("fail over", outage=True):
        rig.fail_over(session)
    with rig.step("unsubscribe from half, and leave"):
        session.say([kinds.UNSUBSCRIBE, number] for number in range(count // 2))
        settle(rig, session)
        leave(rig, session)


def intervals(rig: Rig) -> None:
    rig.start("relay")
    count = rig.scaled(1500)
    with rig.step("subscribe"):
        rig.list_books(count)
        reader = rig.reader()
        held = [reader.client.subscribe(name(index), depth=10, interval=0.1 + index / 1000) for index in range(count)]
        rig.wait_for("live", count, reader)
    with rig.step("run"):
        rig.publish(source.update_books, count, 2 * count)
    with rig.step("unsubscribe, and run"):
        for each in held:
            each.close()
        reader.client.subscribe(ALL)
        rig.publish(source.update_books, count, count)


def instruments(rig: Rig) -> None:
    """One SDK client subscribes to every instrument of the largest feed."""
    count = rig.start("relay", "instruments", standby=True) - 1
    with rig.step("subscribe"):
        rig.list_books(count - 1, depth=2)
        reader = rig.reader(f"{source.FEED}:*")
        rig.wait_for("live", count, reader)
    with rig.step("list, and run"):
        rig.list_books(1, count - 1)
        rig.publish(source.update_books, count, rig.scaled(4000))
        rig.wait_for("live", count + 1, reader)
    with rig.step("fail over", outage=True):
        rig.fail_over(reader)
    with rig.step("one more"):
        reader.client.subscribe("calm:*")
        rig.closes(reader, "--max-instruments")
    with rig.step("resume with a cursor for each, and leave"):
        session = rig.session(Session)
        session.say(old_cursors(range(count), time.time_ns()))
        session.subscribe([ALL], SubscriptionSpec(depth=10))
        rig.wait_for("live", count, session)
        leave(rig, session)


def requests(rig: Rig) -> None:
    """Requests pile up while a session's window is full, and are then all served."""
    count, books = rig.start("relay", "requests"), rig.scaled(1000)
    asks: list[RawRecord] = [[kinds.TRADES, 0, f"x:{source.TRADING}", 10, None], [kinds.LIST, 0, "x:R1?-*", ""]]
    with rig.step("pile up"):
        rig.list_books(books)
        within, past = paused = [rig.session(Session, acknowledging=False) for _ in range(2)]
        for session in paused:
            session.subscribe([f"x:{source.TRADING}"], SubscriptionSpec())
        rig.wait_for_report(lambda report: sum(each["paused"] for each in report["sessions"]) >= 2)
        for session in paused:
            session.say(asks[number % 2] for number in range(count))
    with rig.step("one more"):
        past.say(asks[:1])
        rig.closes(past, "--max-requests")
    with rig.step("serve"):
        within.acknowledge()
        rig.wait_for("answer", count, within)


def request_bytes(rig: Rig, role: str) -> None:
    """A session sends messages of the largest size, one after another, each full of small records."""
    most = rig.start(role, "request_bytes")
    with rig.step("send"):
        session = rig.binary_session()
        session.say(old_cursors(range(rig.scaled(25_000, 1000)), time.time_ns()), most)
        settle(rig, session)
    with rig.step("one more"):
        session.send(bytes(most + 1))
        rig.closes(session, "--max-request-bytes")


def window(rig: Rig) -> None:
    """Sessions stop acknowledging, on a feed of deep books and many updates."""
    most, books = rig.start("relay", "window_bytes"), rig.scaled(200)
    with rig.step("fill"):
        rig.list_books(books, depth=rig.scaled(most // books // 12, 500))
        whole, conflated = crowd = [rig.session(Session, acknowledging=False) for _ in range(2)]
        for session in crowd:
            session.subscribe([ALL], SubscriptionSpec(every_update=session is whole))
        rig.publish(source.update_books, books, rig.scaled(20_000), 10, 10_000)
    with rig.step("catch up"):
        whole.acknowledge()
        conflated.acknowledge()
        rig.wait_for("live", books, whole, conflated)


def silence(rig: Rig) -> None:
    """Many sessions fall silent together. The timeout is shortened, and the other limits are the defaults."""
    rig.start("relay", "sessions", "--max-silence-seconds", 3)
    with rig.step("fall silent"):
        rig.list_books(_WATCHED)
        crowd = [rig.session(Session, hello=False, acknowledging=False) for _ in range(rig.scaled(2000))]
        for session in crowd:
            session.hello(subscription(0, ALL, SubscriptionSpec()))
        rig.wait(lambda: all(each.ended for each in crowd))
        rig.closes(crowd[0], "silent")


def old_cursors(indexes: range, traded_ns: int) -> Iterator[RawRecord]:
    """Returns cursors that name an epoch which has ended, and a trade that the present epoch never had."""
    cursor = Cursor("0" * 16, 1, False, 1, True, TradeMark("unknown", traded_ns), now_ns() - 100 * MS)
    fields = cursor.to_fields(now_ns())
    return ([kinds.CURSOR, name(index), fields] for index in indexes)


def settle(rig: Rig, session: Session) -> None:
    """Requests are served in order, so an answer shows that all before it are done."""
    session.say([[kinds.TRADES, 0, name(0), 1, None]])
    rig.wait_for("answer", session.seen["answer"] + 1, session)


def leave(rig: Rig, *crowd: Session) -> None:
    remaining = rig.inspect(rig.node)["session_count"] - len(crowd)
    rig.drop(*crowd)
    rig.wait_for_report(lambda report: report["session_count"] <= remaining)
