"""Builds bars from trades. Time moves only with the input, so a replay decides everything as the live run did."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from typing import Any, Final

from bookcast_core import kinds, numbers
from bookcast_core.bars import Closed, Rules
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.numbers import Number, at_exponent
from bookcast_core.wire import pack

_AHEAD_NS: Final = 5 * SECOND


class BarClock:
    """A feed's one timer. It closes each bar at its boundary plus the grace."""

    def __init__(self, rules: Rules, publish: Callable[[bytes], None]) -> None:
        self.rules = rules
        self.closed = Closed()
        self.due_ns = 0 if rules.intervals_ns else FAR_FUTURE  # an earlier time changes nothing
        self.late_trades = 0
        self._publish = publish
        self._step_ns = math.gcd(*rules.intervals_ns)
        self._timers: list[tuple[int, int, int, _Series]] = []
        self._order = count()
        self._lead_ns = 0  # how far the venue's clock has been shown to run ahead of ours
        self._ahead_since_ns: int | None = None  # every trade since then has been further ahead still

    def is_ahead(self, ts_event: int, ts_recv: int) -> bool:
        return ts_event - ts_recv > self._lead_ns + _AHEAD_NS

    def believes(self, ts_event: int, ts_recv: int) -> bool:
        """Not a trade stamped far ahead, whose bar would make all others late, unless all are: then it is our clock."""
        if self.is_ahead(ts_event, ts_recv):
            if self._ahead_since_ns is None:
                self._ahead_since_ns = ts_recv
            if ts_recv - self._ahead_since_ns < _AHEAD_NS:
                return False
            self._lead_ns = ts_event - ts_recv
        self._ahead_since_ns = None
        return True

    def advance(self, ts_recv: int) -> None:
        """All input from before `ts_recv` has been processed."""
        if ts_recv >= self.due_ns:
            through_ns = self.rules.start(ts_recv - self.rules.grace_ns, self._step_ns)
            self.due_ns = through_ns + self._step_ns + self.rules.grace_ns
            self._fire(through_ns, ts_recv, FAR_FUTURE)
            self.announce(Closed(through_ns))

    def end(self, ts_recv: int) -> None:
        """There is no more input. A bar whose time had not run out is incomplete."""
        self._fire(2 * FAR_FUTURE, ts_recv, ts_recv)
        self.due_ns = FAR_FUTURE
        self.announce(Closed(ts_recv, ended=True))

    def announce(self, closed: Closed) -> None:
        self.closed = closed
        if closed.through_ns > 0:
            self._publish(pack([kinds.CLOSED, None, *closed]))

    def watch(self, series: "_Series") -> None:
        heappush(self._timers, (series.end, series.interval_ns, next(self._order), series))

    def _fire(self, through_ns: int, ts_recv: int, heard_ns: int) -> None:
        while self._timers and self._timers[0][0] <= through_ns:
            end, _, _, series = heappop(self._timers)
            if series.bar and series.end == end:
                series.close(ts_recv, doubtful=end > heard_ns or series.owner.tape_in_doubt())


class _Series:
    __slots__ = ("bar", "end", "interval_ns", "owner")

    def __init__(self, owner: "Bars", interval_ns: int) -> None:
        self.owner = owner
        self.interval_ns = interval_ns
        self.bar: list[Any] = []  # the open one, laid out as `Built` is; a list, as each trade changes it
        self.end = 0  # of the open bar, or else of the last

    def add(self, price: Number, size: Number, ts_event: int, ts_recv: int) -> bool:
        """False if the trade's bar has closed."""
        bar = self.bar
        if bar and ts_event < bar[1] + self.interval_ns:
            if ts_event < bar[1]:
                return False
            if price != bar[5]:
                bar[5] = price
                if _exceeds(price, bar[3]):
                    bar[3] = price
                elif _exceeds(bar[4], price):
                    bar[4] = price
            bar[6] = numbers.add(bar[6], size)
            return True
        clock, whole_ns = self.owner.clock, self.owner.whole_ns or 0
        start = clock.rules.start(ts_event, self.interval_ns)
        if bar:
            self.close(ts_recv, doubtful=False)
        if start + self.interval_ns <= max(self.end, clock.closed.through_ns):
            return False
        since, previous = max(whole_ns, self.end), self.end or None
        self.bar = [self.interval_ns, start, price, price, price, price, size, start < whole_ns, since, previous]
        self.end = start + self.interval_ns
        clock.watch(self)
        return True

    def close(self, ts_recv: int, *, doubtful: bool) -> None:
        bar, self.bar = self.bar, []
        bar[7] |= doubtful
        self.owner.publish(kinds.BAR, self.end, ts_recv, *bar)


class Bars:
    """One instrument's open bars."""

    def __init__(self, clock: BarClock, publish: Callable[..., None]) -> None:
        self.clock = clock
        self.publish = publish
        self.tape_in_doubt: Callable[[], bool] = bool  # trades may be missing, and no gap has been declared yet
        self.whole_ns: int | None = None  # no trade since then is missing; None until that is known
        self._began = False
        self._series = [_Series(self, interval_ns) for interval_ns in clock.rules.intervals_ns]

    def begin(self, ts_event: int, ts_recv: int) -> None:
        """The venue is sending this instrument."""
        if not self._began:
            self._began = True
            self.whole_ns = None if self.clock.is_ahead(ts_event, ts_recv) else max(ts_event, ts_recv)

    def add(self, price: Number, size: Number, ts_event: int, ts_recv: int) -> bool:
        """True if the trade is late: it has missed its bar of at least one interval."""
        clock = self.clock
        if ts_recv >= clock.due_ns:
            clock.advance(ts_recv)
        if self._series and not clock.believes(ts_event, ts_recv):
            self.gap()  # it belongs to some bar
            clock.late_trades += 1
            return True
        if self.whole_ns is None:
            self._began, self.whole_ns = True, ts_event + 1
        late = False
        for series in self._series:
            late |= not series.add(price, size, ts_event, ts_recv)
        clock.late_trades += late
        return late

    def gap(self) -> None:
        """Trades are missing from the last one until the next."""
        self._began, self.whole_ns = True, None
        for series in self._series:
            if series.bar:
                series.bar[7] = True

    def open_bars(self) -> list[list[Any]]:
        return [series.bar for series in self._series if series.bar]


def _exceeds(left: Number, right: Number) -> bool:
    if left[1] == right[1]:
        return left[0] > right[0]
    exponent = min(left[1], right[1])
    return at_exponent(left, exponent) > at_exponent(right, exponent)
