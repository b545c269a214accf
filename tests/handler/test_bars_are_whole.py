"""A bar that is marked complete holds every rightly stamped trade, whatever the delays, the clocks and other stamps."""

import random
from collections import defaultdict

import pytest

from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarRecord
from bookcast_core.protocol.wire import convert, unpack_one
from bookcast_core.tape.bars import Rules
from bookcast_handler.publish.publication import Publication

T0 = 1_800_000_000 * SECOND
STEP_NS = 100 * MS
YEAR_NS = 365 * 86_400 * SECOND


class Line:
    """A venue that beats each second, an ordered line from it, and a handler's bars. Wrong trades have no size."""

    def __init__(self, lag=0.0, clock_error=0.0, intervals=(1, 5), stamped=True):
        self.publication = Publication(
            Feed("x", "live", "e", 0, 1 << 26), None, Rules(tuple(each * SECOND for each in intervals))
        )
        self.now, self.lag_ns, self.error_ns = T0, round(lag * SECOND), round(clock_error * SECOND)
        self.stamped = stamped
        self.stalled = self.frozen = False
        self.flying, self.right, self.closed_ns = [], defaultdict(list), {}
        self.writers = {name: self.publication.define(f"x:{name}") for name in "AB"}
        self.heard = self.wall
        for writer in self.writers.values():
            writer.commit(self.wall, self.wall, "live")

    @property
    def wall(self):
        return self.now + self.error_ns

    def trade(self, name, wrong_by_ns=0):
        self.flying.append((self.now, name, self.now + wrong_by_ns, int(not wrong_by_ns)))
        if not wrong_by_ns:
            self.right[name].append(self.now)

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(seconds * SECOND / STEP_NS)):
            self.now += STEP_NS
            if self.now % SECOND == 3 * STEP_NS:
                self.flying.append((self.now, None, 0, 0))
            each_step()
            while self.flying and self.flying[0][0] + self.lag_ns <= self.now and not (self.stalled or self.frozen):
                _, name, ts_event, size = self.flying.pop(0)
                self.heard = self.wall
                if name:
                    ts_event = ts_event if self.stamped else self.wall
                    self.writers[name].trade("1", (1, 0), (size, 0), None, ts_event, self.wall)
            if not self.frozen:
                self.publication.clock.hear(self.wall, self.heard, SECOND)
        return self

    def trading(self, seconds, names="AB"):
        return self.run(seconds, lambda: [self.trade(name) for name in names])

    def events(self, name, kind):
        return [each for each in map(unpack_one, self.writers[name].instrument.events.items) if each[0] == kind]

    def bars(self, name, since=0, interval=1):
        bars = [convert(record, BarRecord) for record in self.events(name, kinds.BAR)]
        return [bar for bar in bars if bar.interval_ns == interval * SECOND and since <= bar.start <= self.now]

    def late(self, name):
        return sum(bool(record[11:]) for record in self.events(name, kinds.TRADE) if record[9][0])

    def check(self, names="AB"):
        for name in names:
            for bar in (convert(record, BarRecord) for record in self.events(name, kinds.BAR)):
                due = sum(bar.start <= ts_event < bar.end for ts_event in self.right[name])
                assert bar.incomplete or bar.volume[0] == due, (name, (bar.start - T0) / SECOND, bar)

    def check_recovered(self, settle=10, whole="AB"):
        """After a while of ordinary trading, each second has its complete bar."""
        since = self.trading(settle).now // SECOND * SECOND + SECOND
        self.trading(8).run(5 + self.lag_ns / SECOND).check(whole)
        for name in self.writers:
            assert [(bar.start, bar.incomplete) for bar in self.bars(name, since) if bar.volume[0]][:6] == [
                (since + second * SECOND, False) for second in range(6)
            ]


@pytest.mark.parametrize("lag", [0, 0.3])
def test_a_healthy_feeds_bars_are_complete_and_on_time_whether_busy_or_quiet(lag):
    line = Line(lag).run(1).trading(3, "A")
    for _ in range(5):
        line.trade("B")
        line.run(7.3)
    assert not any(bar.incomplete for name in "AB" for bar in line.bars(name, T0 + SECOND))
    waits = {name: [each[6] - each[5] for each in line.events(name, kinds.BAR) if each[7] == SECOND] for name in "AB"}
    assert set(waits["A"][:-1]) == {line.lag_ns}
    assert len(waits["B"]) == 5 and all(2 * SECOND <= wait <= 2 * SECOND + line.lag_ns for wait in waits["B"])


@pytest.mark.parametrize("stop", ["stalled", "frozen"])
@pytest.mark.parametrize("begins", [0.5, 1.2, 2.8])
@pytest.mark.parametrize("seconds", [1.5, 2.2, 9])
def test_bars_wait_for_a_stalled_venue_or_a_frozen_handler_and_lose_nothing(stop, begins, seconds):
    line = Line().trading(5 + begins)
    setattr(line, stop, True)
    line.trading(seconds, "A")
    setattr(line, stop, False)
    line.run(15).check()
    assert line.late("A") == 0 and sum(bar.volume[0] for bar in line.bars("A", T0)) == len(line.right["A"])


@pytest.mark.parametrize("stop", ["stalled", "frozen"])
@pytest.mark.parametrize("begins", [0.5, 1.2, 2.8])
@pytest.mark.parametrize("seconds", [2.2, 9])
def test_trades_that_are_stamped_on_arrival_after_a_silence_make_their_bars_incomplete(stop, begins, seconds):
    line = Line(stamped=False).trading(5 + begins)
    setattr(line, stop, True)
    line.trading(seconds, "A")
    setattr(line, stop, False)
    line.run(15).check()
    assert not any(bar.incomplete for bar in line.bars("B", T0 + SECOND))
    line.check_recovered()


@pytest.mark.parametrize(("lag", "clock_error"), [(1, 0), (2.5, 0), (30, 0), (0, 3), (0, 3600), (0, -3), (0, -3600)])
def test_a_source_that_runs_behind_and_a_clock_that_is_wrong_still_give_whole_bars(lag, clock_error):
    Line(lag, clock_error).check_recovered(settle=lag + 10)


@pytest.mark.parametrize("step", [-3600, -7, 7, 3600])
def test_bars_go_on_after_a_step_of_the_handlers_clock(step):
    line = Line().trading(5.5)
    line.error_ns = step * SECOND
    line.check_recovered()


@pytest.mark.parametrize("wrong_by_ns", [YEAR_NS, 3600 * SECOND, 8 * SECOND, 3 * SECOND, -20 * SECOND, -YEAR_NS])
@pytest.mark.parametrize(("count", "apart"), [(1, 1), (2, 5.2), (12, 1), (40, 2)])
@pytest.mark.parametrize("traded_before", [0, 3])
def test_wrong_stamps_stop_no_bars(wrong_by_ns, count, apart, traded_before):
    line = Line().run(1).trading(traded_before)
    for _ in range(count):
        line.trade("A", wrong_by_ns)
        line.run(apart)
    # Stamps that are all a few seconds ahead from the very start cannot be told from a clock that is behind.
    line.check_recovered(settle=15, whole="B" if wrong_by_ns == 8 * SECOND and not traded_before else "AB")
    assert line.late("B") == 0


def test_wrong_stamps_among_right_ones_leave_another_instruments_bars_alone():
    line, rng = Line().run(1), random.Random(1)
    line.trade("B")
    errors = [YEAR_NS, -YEAR_NS, 3 * SECOND, 500 * MS, -1500 * MS, -40 * SECOND]
    line.run(30, lambda: (line.trade("A", rng.choice(errors)), line.trade("A"), line.trade("B"))).run(70).check()
    assert line.late("A") == line.late("B") == 0
    assert [bar.incomplete for bar in line.bars("B", T0)] == [False] * 31


@pytest.mark.parametrize("seed", range(60))
def test_no_short_bar_is_complete_through_any_mix_of_faults(seed):
    rng = random.Random(seed)
    line = Line(rng.choice([0, 0, 1, 3, 30]), rng.choice([0, 0, 0.2, -2, 4, 600, -600]))
    line.trading(10)

    def step():
        for name, rate in zip("AB", rates):
            if rng.random() < rate:
                line.trade(name)
        if rng.random() < rates[0] / 10:
            line.trade(rng.choice("AB"), rng.choice([-1, 1]) * rng.choice([MS * 700, 3 * SECOND, 20 * SECOND, YEAR_NS]))

    for _ in range(12):
        rates = rng.choice([0.02, 0.5]), rng.choice([0, 0.02, 0.5])
        line.stalled, line.frozen = rng.random() < 0.2, rng.random() < 0.2
        if rng.random() < 0.2:
            line.lag_ns = rng.choice([0, 1, 3, 30]) * SECOND
        line.run(rng.uniform(0.5, 12), step)
    line.stalled = line.frozen = False
    line.check_recovered(settle=100)
