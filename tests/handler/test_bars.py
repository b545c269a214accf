"""Bars, from a trade at the handler to a `Bar` in the application."""

import json
from decimal import Decimal
from itertools import groupby

import databento_dbn
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from bookcast import Bar, Book, Trade, TradeGap
from bookcast_core.book.numbers import to_decimal
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarRecord
from bookcast_core.protocol.wire import convert, unpack_one
from bookcast_core.tape.bars import Rules
from bookcast_handler.publish.publication import Publication
from bookcast_handler.venue import Print
from support import recordings

T0 = 1_800_000_000 * SECOND


class Bench:
    """One writer. Times are seconds after T0."""

    def __init__(self, rules=Rules((SECOND,), 0, SECOND // 2), began=0):  # noqa: B008
        self.publication = Publication(Feed("x", "live", "e", 0, 1 << 24), None, rules)
        self.clock, self.writer = self.publication.clock, self.publication.define("x:A")
        self.writer.commit(at(began), at(began), "live")

    def trade(self, when, price=100, received=None):
        self.writer.trade("1", (price, 0), (1, 0), None, at(when), at(received or when))

    def events(self, kind):
        return [record for record in map(unpack_one, self.writer.instrument.events.items) if record[0] == kind]

    def built(self):
        return [convert(record, BarRecord) for record in self.events(kinds.BAR)]

    def bars(self):
        return [((bar.start - T0) / SECOND, bar.volume[0], bar.incomplete) for bar in self.built()]


def at(seconds):
    return T0 + round(seconds * SECOND)


def finals(application, interval=None):
    return [bar for bar in application.of(Bar) if bar.final and interval in (None, bar.interval)]


def values(bar):
    return [bar.start, bar.open, bar.high, bar.low, bar.close, bar.volume]


def test_a_trade_on_the_boundary_closes_the_bar_and_an_empty_interval_has_none():
    bench = Bench()
    for when in (0, 0.999999999, 1, 3.2):
        bench.trade(when)
    assert bench.bars() == [(0, 2, False), (1, 1, False)]


@pytest.mark.parametrize("strays", [1, 3])
def test_trades_stamped_far_ahead_make_no_others_late(strays):
    bench = Bench()
    bench.trade(0.1)
    for _ in range(strays):
        bench.trade(86_400, received=0.2)
    for when in (0.3, 1.1, 2.1):
        bench.trade(when)
    assert bench.bars() == [(0, 2, True), (1, 1, False)]
    assert [record[11:] for record in bench.events(kinds.TRADE)] == [[], *[[True]] * strays, [], [], []]


def test_a_first_book_stamped_far_ahead_leaves_later_bars_whole():
    bench = Bench()
    bench.writer = bench.publication.define("x:B")
    bench.writer.commit(at(86_400), at(0), "live")
    for when in (0.1, 1.1, 2.1):
        bench.trade(when)
    assert bench.bars() == [(0, 1, True), (1, 1, False)]


def test_a_handler_whose_clock_is_far_behind_soon_believes_the_venue():
    bench = Bench()
    for second in range(1, 10):
        bench.trade(3600.5 + second, received=second)
    assert bench.bars() == [(3606, 1, True), (3607, 1, False), (3608, 1, False)]
    assert bench.clock.late_trades == 5


def test_the_timer_closes_a_bar_at_its_boundary_plus_the_grace_and_a_late_trade_does_not_reopen_it():
    bench = Bench()
    bench.trade(0.2)
    bench.trade(0.9, received=1.1)
    bench.clock.advance(at(1.499))
    assert bench.bars() == []
    bench.clock.advance(at(1.5))
    bench.trade(0.95, received=1.6)
    bench.clock.advance(at(5))
    bench.trade(1.2, received=5)  # its bar never opened
    bench.clock.end(at(9))
    assert bench.bars() == [(0, 2, False)]
    assert [record[11:] for record in bench.events(kinds.TRADE)] == [[], [], [True], [True]]
    assert bench.clock.late_trades == 2


def test_a_bar_is_incomplete_at_the_start_around_a_gap_in_doubt_and_when_cut_short():
    bench = Bench(began=0.1)
    for when in (0.5, 1.5, 2.5):
        bench.trade(when)
    bench.writer.trade_gap("1", "9", "lost", at(3.1), at(3.1))
    for when in (3.1, 4.5, 5.5):
        bench.trade(when)
    bench.writer.bars.tape_in_doubt = lambda: True
    bench.clock.advance(at(7))
    bench.writer.bars.tape_in_doubt = bool
    bench.trade(7.1)
    bench.clock.end(at(7.2))
    assert [start for start, _, incomplete in bench.bars() if not incomplete] == [1, 4]
    assert len(bench.bars()) == 7


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(-900, 1500), st.integers(-99, 99), st.integers(-2, 0))), st.integers(0, 999))
def test_each_trade_is_in_its_own_bar_or_is_late(steps, origin_ms):
    rules = Rules((SECOND,), origin_ms * MS, 300 * MS)
    bench, when, received = Bench(rules), at(1000), 0
    for step_ms, *price in steps:
        when += step_ms * MS
        received = max(received, when + 50 * MS)
        bench.writer.trade("1", tuple(price), (15, -1), None, when, received)
    bench.clock.end(received)
    timely = [(record[5], to_decimal(record[8])) for record in bench.events(kinds.TRADE) if not record[11:]]
    timely.sort(key=lambda trade: (trade[0] - rules.origin_ns) // SECOND)
    expected = []
    for number, group in groupby(timely, lambda trade: (trade[0] - rules.origin_ns) // SECOND):
        prices = [price for _, price in group]
        ohlc = prices[0], max(prices), min(prices), prices[-1]
        expected.append((number * SECOND + rules.origin_ns, *ohlc, len(prices) * Decimal("1.5")))
    assert [
        (bar.start, *map(to_decimal, (bar.open, bar.high, bar.low, bar.close, bar.volume))) for bar in bench.built()
    ] == expected
    assert sorted({bar[0] for bar in expected}) == [bar[0] for bar in expected]


@pytest.mark.parametrize("name", [*recordings.ALL, "bybit-linear/four-pairs"])
def test_minute_bars_of_the_captures(captures, name):
    application, _ = recordings.play(
        captures / f"{name}.jsonl.gz", books=False, trades=False, bars=60, every_update=False
    )
    for instrument, result in json.loads((captures / f"{name}.expected.json").read_text()).items():
        found = [values(bar) for bar in finals(application) if bar.instrument == instrument]
        assert found == [[start, *map(Decimal, rest)] for start, *rest in result.get("minute_bars", [])]
    assert not application.of(Book | Trade)


def test_minute_bars_equal_the_vendors_own(captures):
    def read(name):
        with zstandard.open(captures / "databento" / f"{name}.dbn.zst") as file:
            decoder = databento_dbn.DBNDecoder()
            decoder.write(file.read())
            return decoder.decode()[1:]

    bench = Bench(Rules(), began=-T0 / SECOND)
    trades = read("esu4-trades")
    for each in trades:
        bench.writer.trade(str(each.sequence), (each.price, -9), (each.size, 0), None, each.ts_event, each.ts_recv)
    bench.clock.end(trades[-1].ts_recv)
    ours = {
        bar.start: [number[0] for number in (bar.open, bar.high, bar.low, bar.close, bar.volume)]
        for bar in bench.built()
        if bar.interval_ns == 60 * SECOND
    }
    theirs = {
        bar.ts_event: [bar.open, bar.high, bar.low, bar.close, bar.volume]
        for bar in read("ohlcv-1m")
        if bar.instrument_id == trades[0].instrument_id and bar.ts_event in ours
    }
    assert len(theirs) == 4
    assert {start: ours[start] for start in theirs} == theirs


def trade_for(world, venue, seconds):
    for _ in range(round(seconds * 4)):
        venue.trade("A", str(world.random.randrange(90, 110)), str(world.random.randrange(1, 9)))
        world.run(0.25)


def truth(venue, interval):
    bars = []
    for number, group in groupby(venue.trades["A"], lambda trade: trade[3] // (interval * SECOND)):
        _, prices, sizes, _ = zip(*group)
        bars.append([number * interval * SECOND, prices[0], max(prices), min(prices), prices[-1], sum(sizes)])
    return bars


def test_history_joins_the_live_bars_whichever_is_asked_for_first(world, venue):
    trade_for(world, venue, 10.5)
    early, late = world.application("early", "r"), world.application("late", "r")
    early.subscribe("x:A", bars=3)
    before = late.call(late.engine.ask(late.engine.queries.bars("X:a", 3, 100), 5))
    trade_for(world, venue, 7)
    late.subscribe("x:A", bars=[3, 1.5])
    early.sleep()
    trade_for(world, venue, 4)
    seen = len(finals(early))
    after = early.call(early.engine.ask(early.engine.queries.bars("x:A", 3, 100), 5))
    early.wake()
    world.run(6)  # no trade closes the last one
    assert before and list(map(values, before + finals(late, 3))) == truth(venue, 3)
    assert list(map(values, after + finals(early)[seen:])) == truth(venue, 3)
    assert not any(bar.incomplete for bar in finals(early) + finals(late))
    assert "no_bars" in late.notices()
    with pytest.raises(ValueError, match="no multiple of 1 s or 60 s"):
        late.call(late.engine.ask(late.engine.queries.bars("x:A", 1.5, 1), 5))


def test_provisional_bars_conflate_and_nobody_else_hears_of_bars(world, venue):
    wanting, other = world.application("wanting", "r"), world.application("other", "r")
    wanting.subscribe("x:A", books=False, trades=False, bars=60)
    other.subscribe("x:A", every_update=True)
    world.run(0.2)
    books = len(other.of(Book))
    wanting.sleep()
    trade_for(world, venue, 3)
    wanting.wake()
    world.run(4)
    *earlier, newest = wanting.of(Bar)
    assert len(earlier) <= 1 and (values(newest), newest.final) == (truth(venue, 60)[0], False)
    assert not wanting.of(Book | Trade) and not other.of(Bar)
    assert len(other.of(Book)) - books == len(venue.trades["A"])


@pytest.mark.parametrize("victim", ["h", "r"])
def test_each_final_bar_comes_once_through_a_failover(world, victim):
    venue = world.venue("A")
    world.handler("h", venue)
    world.handler("standby", venue, lag_ns=120 * MS)
    world.relay("r", "h", "standby")
    world.relay("r2", "standby")
    world.run(0.3)
    application = world.application("d", *(["r"] if victim == "h" else ["r", "r2"]))
    application.subscribe("x:A", bars=[1, 5])
    world.run(0.2)
    trade_for(world, venue, 6.75)
    world.hosts[victim].kill()
    trade_for(world, venue, 6)
    world.run(8)
    assert [list(map(values, finals(application, each))) for each in (1, 5)] == [truth(venue, 1), truth(venue, 5)]
    assert not application.of(TradeGap)


def test_a_bar_that_died_with_its_handler_is_final_as_last_seen_and_incomplete(world, venue):
    application = world.application("c", "r")
    application.subscribe("x:A", bars=[1, 4])
    world.run(4)
    trade_for(world, venue, 1.5)
    world.hosts["h"].kill()
    world.run(0.5)
    world.handler("h", venue)
    world.run(0.5)
    venue.trade("A")
    world.run(6)
    assert [list(map(values, finals(application, each))) for each in (1, 4)] == [truth(venue, 1), truth(venue, 4)]
    assert [bar.incomplete for bar in finals(application)] == [False, True, True, True]


def test_a_long_bar_is_incomplete_if_a_gap_falls_where_no_short_bar_does(world, venue):
    application = world.application("c", "r", checked=False)
    application.subscribe("x:A", bars=10)
    world.run(10)
    venue.trade("A")
    world.run(5)
    world.hosts["h"].source.market.symbols["a"].writer.trade_gap("1", None, "lost", world.now, world.now)
    world.run(8)
    assert [bar.incomplete for bar in finals(application)] == [True]
    assert application.call(application.engine.ask(application.engine.queries.bars("x:A", 10, 5), 5))[0].incomplete


def test_a_late_trade_reaches_the_application_marked(world, venue):
    application = world.application("c", "r", checked=False)
    application.subscribe("x:A")
    world.run(5)
    venue._send(Print("A", 1, "100", "1", "buy", world.now - 4 * SECOND))
    world.run(0.1)
    assert [trade.late for trade in application.of(Trade)] == [True]


@pytest.mark.parametrize("bars", [0, -1, 0.05, "1m", True, float("nan"), float("inf"), range(1, 20)])
def test_an_impossible_interval_is_refused(world, bars):
    with pytest.raises((ValueError, TypeError), match="interval"):
        world.application("c", "r").subscribe("*", bars=bars)
