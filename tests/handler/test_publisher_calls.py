"""What a `Publisher` makes of each call, read from its own books and logs."""

import itertools
import os
import random
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from bookcast_core.book.replica import LEVELS_MAX, Replica
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import TRADE_ID_CHARACTERS_MAX, BarRecord
from bookcast_core.protocol.trunk import decode_for_relaying
from bookcast_core.protocol.wire import convert, unpack_one
from bookcast_core.transport import sockets
from bookcast_handler import publisher
from bookcast_handler.publisher import Publisher
from bookcast_handler.websocket import recovery

T0 = 1_800_000_000 * SECOND


class JournaledMarket:
    """A publisher on a clock of the test's, whose turns the test takes."""

    def __init__(self, monkeypatch, heartbeat=1.0):
        self.now = 5 * SECOND
        monkeypatch.setattr(publisher, "now_ns", lambda: self.now)
        monkeypatch.setattr(publisher, "time", self)
        monkeypatch.setattr(publisher, "_UNSENT_BYTES_MAX", 1 << 60)
        monkeypatch.setattr(sockets, "now_ns", lambda: self.now)
        monkeypatch.setattr(Publisher, "_serve", lambda _: None)
        self.feed = Publisher("d", "127.0.0.1:0", heartbeat=heartbeat)
        self.handler = self.feed._handler
        self.list("A", "B")

    def time_ns(self):
        return T0 + self.now

    def list(self, *symbols):
        for symbol in symbols:
            self.feed.define(symbol)
            self.feed.snapshot(symbol, [(1, 1)], [(2, 1)])

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(seconds * 10)):
            self.now += 100 * MS
            each_step()
            while self.handler.turn() <= self.now:
                pass
        return self

    def instrument(self, symbol):
        return self.handler.publication.writers[f"d:{symbol.lower()}"].instrument

    def copies(self, symbol):
        """The book as a relay would have it after each record."""
        self.handler.turn()
        replica = Replica(0)
        replica.resume_at(0)
        for item in self.instrument(symbol).states.items:
            assert replica.apply(decode_for_relaying(item))
            yield replica

    def states(self, symbol):
        return [state for state, _ in itertools.groupby(copy.fields["state"] for copy in self.copies(symbol))]

    def levels(self, symbol):
        *_, book = self.copies(symbol)
        return [dict(map(book.scale.level, *side)) for side in book.levels.sides()]

    def events(self, symbol, *wanted):
        logged = self.instrument(symbol).events.items
        assert all(map(decode_for_relaying, logged))
        records = map(unpack_one, logged)
        return [record for record in records if record[0] in (wanted or (kinds.TRADE, kinds.GAP))]

    def bars(self, symbol):
        bars = [convert(record, BarRecord) for record in self.events(symbol, kinds.BAR)]
        return [(bar.volume[0], bar.incomplete) for bar in bars if bar.interval_ns == SECOND]


@pytest.fixture
def new_desk(monkeypatch):
    made = []
    yield lambda **options: made.append(JournaledMarket(monkeypatch, **options)) or made[-1]
    for each in made:
        each.feed._listener.close()
        each.feed._wake_signal.close()


@pytest.fixture
def journaled(new_desk):
    return new_desk()


def test_the_age_counts_from_the_last_call(journaled):
    called_ns, feed = journaled.now, journaled.handler.feed
    journaled.run(0.9)
    assert (feed.as_of_ns, feed.heard_ns, feed.fault) == (journaled.now, called_ns, None)
    journaled.run(1.5)
    assert (feed.as_of_ns, feed.heard_ns) == (called_ns + SECOND, called_ns) and "silent" in feed.fault
    journaled.run(0.1, journaled.feed.heartbeat)
    assert (feed.as_of_ns, feed.fault) == (journaled.now, None)


@pytest.mark.parametrize("symbol", [None, "A"])
def test_neither_mark_stale_nor_a_refused_call_revives_a_book(journaled, symbol):
    journaled.run(5).feed.mark_stale(symbol, "the line is down")
    with pytest.raises(TypeError):
        journaled.feed.trade("B", 1, 0.5, 1)
    assert journaled.run(1).states("A") == journaled.states("B") == ["live", "stale"]
    journaled.run(1, journaled.feed.heartbeat).run(5)
    assert journaled.instrument("A").status == ("stale", "handler: the line is down")
    assert journaled.states("B") == ["live", "stale"] * (2 if symbol else 1)


def test_a_book_comes_back_from_silence_with_the_change_that_ended_it(journaled):
    journaled.run(5).feed.snapshot("A", [(7, 1)], [])
    shown = [
        book.scale.price(book.levels.columns()[0][0])
        for book in journaled.copies("A")
        if book.fields["state"] == "live"
    ]
    assert shown == [1, 7]


@pytest.mark.parametrize("reason", ["caf\udce9.csv", "x" * 10**6, OSError(2, "gone"), ""])
def test_any_reason_makes_the_book_stale_and_can_be_sent(journaled, reason):
    journaled.feed.mark_stale("A", reason)
    fields = unpack_one(journaled.instrument("A").book.snapshot())[8]
    assert fields["state"] == "stale" and len(fields["reason"]) < 520 and str(reason)[:3] in fields["reason"]
    assert journaled.states("B") == ["live"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"size": 0}, "above 0"),
        ({"size": "0.000"}, "above 0"),
        ({"size": Decimal("-1")}, "above 0"),
        ({"price": Decimal("NaN")}, "not a decimal"),
        ({"price": 10**60}, "60 digits"),
        ({"price": 1.5}, "float"),
        ({"id": "x" * (TRADE_ID_CHARACTERS_MAX + 1)}, "1,000 printable"),
        ({"id": 10**5000}, "1,000 printable"),
        ({"id": "\ud800"}, "printable"),
        ({"id": ""}, "printable"),
        ({"id": None}, "None"),
        ({"side": "BUY"}, "'BUY'"),
        ({"ts_event": -1}, "ts_event"),
        ({"ts_event": float("nan")}, "ts_event"),
        ({"ts_event": 9 * 10**18}, "2115"),
        ({"ts_event": 20260105}, "ts_event"),
    ],
    ids=itertools.count(),
)
def test_a_bad_trade_is_an_error_and_a_gap_and_the_next_is_carried(journaled, change, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        journaled.feed.trade("A", **{"id": 1, "price": 1, "size": 1} | change)
    journaled.feed.trade("A", "x" * TRADE_ID_CHARACTERS_MAX, 1, 1)
    assert [(record[0], record[7]) for record in journaled.events("A")] == [
        (kinds.GAP, None),
        (kinds.TRADE, "x" * TRADE_ID_CHARACTERS_MAX),
    ]
    assert journaled.states("A") == ["live"]


def test_a_time_is_read_in_any_unit_and_type(journaled):
    numpy = pytest.importorskip("numpy")
    seconds = T0 // SECOND
    times = [seconds, float(seconds), seconds * 1000, seconds * 10**6, T0, numpy.int64(T0), numpy.uint32(seconds)]
    for number, ts_event in enumerate([*times, datetime.fromtimestamp(seconds, UTC)]):
        journaled.feed.trade("A", numpy.int64(number), numpy.int32(3), 1, ts_event=ts_event)
        assert journaled.events("A")[-1][5:9:2] == [T0, str(number)]
        for call in (journaled.feed.snapshot, journaled.feed.update):
            call("B", [(1, 1)], [], ts_event=ts_event)
            assert journaled.instrument("B").book.ts_event == T0


@pytest.mark.parametrize(("symbol", "tick"), [("X" * 199, 1), ("a\udce9", 1), ("a\nb", 1), (7, 1), ("C", "x")])
def test_a_refused_definition_lists_nothing(journaled, symbol, tick):
    with pytest.raises((ValueError, TypeError)):
        journaled.feed.define(symbol, tick=tick)
    assert [each.name for each in journaled.handler.feed.instruments] == ["d:A", "d:B"]


def test_too_many_levels_are_refused(journaled):
    with pytest.raises(ValueError, match=f"{LEVELS_MAX:,} levels"):
        journaled.feed.snapshot("A", itertools.repeat(("1", "1")), [])
    assert journaled.states("A") == ["live", "stale"]


def test_a_book_cannot_grow_past_the_limit(journaled, monkeypatch):
    monkeypatch.setattr(recovery, "LEVELS_MAX", 100)
    journaled.feed.snapshot("A", [(price, 1) for price in range(80)], [(price, 1) for price in range(200, 220)])
    journaled.feed.update("A", [(90, 1), (91, 1)])
    bids, asks = journaled.levels("A")
    assert (len(bids), len(asks), min(bids), max(bids)) == (80, 20, 2, 91)


@pytest.mark.parametrize("seed", range(10))
def test_large_small_and_refused_changes_give_the_book_that_was_meant(journaled, monkeypatch, seed):
    monkeypatch.setattr(publisher, "_LOCKED_LEVELS_MAX", 8)
    rng, meant = random.Random(seed), [{1: 1}, {2: 1}]

    def number(most):
        return Decimal(rng.randrange(most)).scaleb(-rng.choice([0] * 30 + [1, 3, 9, 30]))

    for _ in range(60):
        sides = [[(number(40) - 5, number(3)) for _ in range(rng.choice([0, 1, 12]))] for _ in range(2)]
        if rng.random() < 0.1:
            with pytest.raises(ValueError):
                journaled.feed.update("A", [*sides[0], (1, -1)], sides[1])
            assert journaled.states("A")[-1] == "stale"
        if journaled.states("A")[-1] == "stale" or rng.random() < 0.1:
            journaled.feed.snapshot("A", *sides)
            meant = [{}, {}]
        else:
            journaled.feed.update("A", *sides)
        meant = [{price: size for price, size in (old | dict(new)).items() if size} for old, new in zip(meant, sides)]
        assert journaled.levels("A") == meant


def test_a_large_update_does_not_undo_what_another_thread_did_meanwhile(journaled, monkeypatch):
    monkeypatch.setattr(publisher, "_LOCKED_LEVELS_MAX", 2)
    amended = publisher.amended
    monkeypatch.setattr(publisher, "amended", lambda *given: journaled.feed.update("A", [(9, 9)]) or amended(*given))
    journaled.feed.update("A", [(3, 1), (4, 1), (5, 1)])
    assert journaled.levels("A")[0] == {1: 1, 3: 1, 4: 1, 5: 1, 9: 9}


def test_suggestions_and_conversions_are_made_while_the_lock_is_free(journaled, monkeypatch):
    held = []
    for name in ("suggest", "draft", "amended"):
        real = getattr(publisher, name)
        monkeypatch.setattr(
            publisher, name, lambda *given, real=real: held.append(journaled.feed._turn._is_owned()) or real(*given)
        )
    with pytest.raises(ValueError, match="not been defined"):
        journaled.feed.update("C")
    journaled.feed.snapshot("A", [(1, 1)], [])
    journaled.feed.update("A", [(price, 1) for price in range(9000)])
    assert held == [False] * 3


def test_marking_every_book_stale_takes_short_turns_and_keeps_the_order_of_calls(journaled):
    symbols = [f"S{number}" for number in range(1500)]
    journaled.list(*symbols)
    journaled.run(0.1).feed.mark_stale()
    marked_ns, journaled.now = journaled.now, journaled.now + MS
    journaled.feed.snapshot(symbols[-1], [(5, 1)], [])
    journaled.feed.trade(symbols[-2], 1, 1, 1)
    counts = [0]
    while counts[-1] < 1501:
        counts.append(Counter(each.status[0] for each in journaled.handler.feed.instruments)["stale"])
        assert journaled.handler.feed.as_of_ns <= marked_ns or counts[-1] == 1501
        journaled.handler.turn()
    assert max(after - before for before, after in itertools.pairwise(counts)) <= 257
    assert journaled.states(symbols[-1]) == ["live", "stale", "live"]
    assert [record[0] for record in journaled.events(symbols[-2])] == [kinds.GAP, kinds.TRADE]


def test_a_bar_that_was_open_through_a_freeze_is_incomplete_and_later_ones_are_whole(journaled):
    ids = itertools.count()
    journaled.run(0.9, journaled.feed.heartbeat).run(1.5, lambda: journaled.feed.trade("A", next(ids), 1, 1))
    journaled.now += 5 * SECOND
    journaled.run(2.5, journaled.feed.heartbeat).run(1, lambda: journaled.feed.trade("A", next(ids), 1, 1)).run(
        3, journaled.feed.heartbeat
    )
    assert journaled.bars("A") == [(10, False), (5, True), (10, False)]


def test_a_bar_waits_for_trades_that_a_short_freeze_held_up(journaled):
    journaled.run(1.9, journaled.feed.heartbeat).feed.trade("A", 1, 1, 1)
    traded_ns = journaled.time_ns()
    journaled.run(2.5).feed.trade("A", 2, 1, 1, ts_event=traded_ns + 1)
    assert journaled.run(8, journaled.feed.heartbeat).bars("A") == [(2, False)]


def test_with_a_long_heartbeat_a_bar_closes_with_no_further_call(new_desk):
    journaled = new_desk(heartbeat=60).run(1.5)
    journaled.feed.trade("A", 1, 1, 1)
    assert journaled.run(2.6).bars("A") == [(1, False)]


def test_a_caller_waits_while_two_mebibytes_are_unsent(monkeypatch):
    serving, serve = threading.Event(), Publisher._serve
    monkeypatch.setattr(Publisher, "_serve", lambda self: serving.wait() and serve(self))
    with Publisher("d", "127.0.0.1:0") as feed:
        feed.define("A")
        feed.snapshot("A", [(price, 1) for price in range(17_000)], [])
        caller = threading.Thread(target=feed.heartbeat)
        caller.start()
        time.sleep(0.1)
        waited = caller.is_alive()
        serving.set()
        caller.join()
    assert waited


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_gets_a_clear_error(journaled):
    with journaled.feed._turn:
        if (child := os.fork()) == 0:
            try:
                journaled.feed.close()
                journaled.feed.trade("A", 1, 1, 1)
            except RuntimeError as error:
                os._exit(0 if "after a fork" in str(error) else 1)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
