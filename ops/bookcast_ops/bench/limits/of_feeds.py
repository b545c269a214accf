"""The limits on a feed, its logs and its followers."""

import time
from typing import Final

from bookcast_core.book.replica import LEVELS_MAX
from bookcast_core.feed import INSTRUMENTS_MAX, LOG_BYTES_DEFAULT
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import NAME_CHARACTERS_MAX
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_handler.publisher import Publisher
from bookcast_ops.bench.limits import source
from bookcast_ops.bench.limits.clients import Session
from bookcast_ops.bench.limits.of_sessions import ALL, old_cursors
from bookcast_ops.bench.limits.rig import Rig
from bookcast_ops.bench.limits.source import name, symbol

_CURRENT_MS: Final = 500
_DIGITS_MAX: Final = 60
_UNREAD_MAX: Final = 500_000


def feed(rig: Rig) -> None:
    """The largest feed, with no session on it."""
    rig.start("relay")
    count = rig.scaled(INSTRUMENTS_MAX) - 1
    with rig.step("list"):
        rig.list_books(count, depth=2)
    with rig.step("an undefined symbol, and one more"):
        rig.publisher_refuses("has not been defined", Publisher.update, symbol(count), [(1, 1)])
        if rig.is_full:
            rig.publisher_refuses(f"{INSTRUMENTS_MAX:,} instruments", Publisher.define, symbol(count))
    with rig.step("search the directory"):
        session = rig.session(Session)
        session.say([kinds.LIST, 0, pattern, ""] for pattern in ("*", "*-P", "*9999*"))
        rig.wait_for("answer", 3, session)
    with rig.step("a new relay loads it"):
        rig.wait_for_books(count, rig.add_node("relay", [rig.node.address]))
    with rig.step("the source is lost, and the publisher closes", final=True):
        rig.publish(Publisher.mark_stale)
        rig.wait_for_report(lambda report: sum(feed["stale"] for feed in report["feeds"]) > count)
        rig.publish(Publisher.close)


def log(rig: Rig) -> None:
    """One instrument's trades fill the log, while an application leaves them unread. Then old cursors come."""
    budget = rig.scaled(LOG_BYTES_DEFAULT, 1 << 20)
    rig.start("relay", "sessions", "--max-log-bytes", 2 * budget)  # the calm feed takes half
    unread, first_ns = rig.scaled(_UNREAD_MAX), time.time_ns()
    with rig.step("leave trades unread"):
        rig.list_books(1)
        within, past = readers = [rig.reader(name(0)) for _ in range(2)]
        rig.wait_for("live", 1, *readers)
        within.holding = past.holding = name(0)
        traded = unread - unread // 1000 - 1  # the rest is room for books
        rig.publish(source.print_trades, range(traded), first_ns)
        rig.wait(lambda: all(reader.client.book(name(0)).volume == traded for reader in readers))
    with rig.step("read them"):
        within.holding = None
        rig.wait_for("trade", traded, within)
        rig.drop(within)
    with rig.step("overflow the client, and the log"):
        rig.publish(source.print_trades, range(traded, 2 * unread), first_ns)
        past.holding = None
        rig.wait_for("gap" if rig.is_full else "trade", 1, past)
        rig.drop(past)
    with rig.step("resume from before the log, and from its middle"):
        for traded_ns in (first_ns - 1, first_ns + 1500 * unread):
            session = rig.session(Session)
            session.say(old_cursors(range(1), traded_ns))
            session.subscribe([name(0)], SubscriptionSpec())
            session.say([[kinds.TRADES, 0, name(0), unread, None]])
            rig.wait_for("answer", 1, session)
            rig.wait_for("live", 1, session)
            rig.drop(session)
    with rig.step("a new relay loads it"):
        rig.wait_for_books(1, rig.add_node("relay", [rig.node.address]))


def follower(rig: Rig) -> None:
    """A relay below is frozen while more is published than any queue or log holds for it, and then recovers."""
    rig.start("relay")
    books = rig.scaled(100)
    with rig.step("follow"):
        rig.list_books(books, depth=500)
        edge = rig.add_node("relay", [rig.node.address])
        reader = rig.reader(node=edge)
        reader.client.subscribe(ALL, depth=10)
        rig.wait_for("live", books, reader)
    for title, updates in (("briefly", 2000), ("past the log", 16_000)):
        with rig.step(f"freeze {title}"), rig.frozen(edge):
            rig.publish(source.update_books, books, rig.scaled(updates), 250, 100_000)
        with rig.step("thaw"):
            rig.wait_for_report(lambda report: report["lag_ms"] < _CURRENT_MS, edge)
            rig.wait_for_books(books, edge)
            rig.wait_for("live", books, reader)


def values(rig: Rig) -> None:
    """The longest names and numbers, through every hop."""
    rig.start("relay")
    count, digits = rig.scaled(1000), "9" * _DIGITS_MAX
    symbols = [symbol(index).ljust(NAME_CHARACTERS_MAX - len("x:"), "X") for index in range(count)]
    with rig.step("publish"):
        reader = rig.reader(*(f"x:{each}" for each in symbols))
        rig.publish(_list_long_books, symbols)
        rig.wait_for("live", count, reader)
        rig.wait_for("trade", count, reader)
    with rig.step("one more"):
        rig.publisher_refuses(str(NAME_CHARACTERS_MAX), Publisher.define, f"{symbols[0]}X")
        rig.publisher_refuses("digits", Publisher.update, symbols[0], [(f"9{digits}", 1)])
        session = rig.session(Session)
        session.subscribe([f"x:{symbols[0]}*"], SubscriptionSpec())
        rig.closes(session, str(NAME_CHARACTERS_MAX))


def deep_book(rig: Rig) -> None:
    """One book with all the levels that it may have."""
    rig.start("relay", standby=True)
    depth = rig.scaled(LEVELS_MAX) // 2
    with rig.step("publish"):
        rig.list_books(1, depth=depth)
        reader = rig.reader(name(0))
        rig.wait_for("live", 1, reader)
    with rig.step("run"):
        rig.publish(source.update_books, 1, rig.scaled(5000))
    with rig.step("fail over", outage=True):
        rig.fail_over(reader)


def _list_long_books(publisher: Publisher, symbols: list[str]) -> None:
    numbers = [f"{10**_DIGITS_MAX - step}.{'9' * _DIGITS_MAX}" for step in range(1, 21)]
    for each in symbols:
        publisher.define(each)
        publisher.snapshot(each, zip(numbers[10:], numbers), zip(numbers[:10], numbers))
        publisher.trade(each, 1, numbers[0], 1)
