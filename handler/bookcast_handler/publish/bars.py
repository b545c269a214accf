"""Builds bars from trades. Time moves only with the input, so a replay decides everything as the live run did."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from operator import itemgetter
from typing import Any, Final

from bookcast_core.book import numbers
from bookcast_core.book.numbers import Number, at_exponent
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarsClosed
from bookcast_core.protocol.wire import pack
from bookcast_core.tape.bars import Closed, Rules
from bookcast_handler.publish.venue_time import AHEAD_NS, LAG_NS_MAX, VenueTime

_REVIEW_NS: Final = 250 * MS
_CLOSED_AT_ONCE: Final = 512
_OPEN_BARS_MAX: Final = 512  # for each instrument and interval

# An open bar is a list, as each trade changes it. It holds the tail of a BAR record, and its last trade's lag.
_START, _HIGH, _LOW, _CLOSE, _VOLUME, _INCOMPLETE, _WHOLE_SINCE, _PREVIOUS_END, _LAG = 1, 3, 4, 5, 6, 7, 8, 9, 10


class BarClock:
    """A feed's one timer. It closes a bar once the grace is over and the source has delivered all up to its end."""

    def __init__(self, rules: Rules, publish: Callable[[bytes], None], is_held: Callable[[], bool]) -> None:
        """No bar is closed while `is_held`, as a gap may be waiting to be published."""
        self.rules = rules
        self.time = VenueTime(rules.grace_ns)
        self.closed = Closed()
        self.through_ns = 0  # no bar that ends by this time may be opened any more
        self.due_ns = 0 if rules.intervals_ns else FAR_FUTURE  # messages before this time need not call `advance`
        self.busy = False  # more bars are due than one call closes, so call again
        self.late_trades = 0
        self._publish = publish
        self._is_held = is_held
        self._step_ns = math.gcd(*rules.intervals_ns)
        self._timers: list[tuple[int, int, int, _Series]] = []
        self._order = count()

    def advance(self, ts_recv: int) -> None:
        """Notes that all input before `ts_recv` is processed. It is for a source that reports no signs of life."""
        if self._step_ns and (ts_recv >= self.due_ns or self.time.has_stepped_back(ts_recv)):
            self._run(ts_recv, ts_recv)
            boundary_ns = self.time.when(self.through_ns + self._step_ns)
            self.due_ns = 0 if self.busy else min(boundary_ns, ts_recv + _REVIEW_NS)

    def hear(self, ts_recv: int, heard_ns: int, heartbeat_ns: int) -> None:
        """Takes the place of `advance` for a source that reports signs of life, of which `heard_ns` is the last."""
        if self._step_ns:
            self.due_ns = FAR_FUTURE
            self.time.hear(heard_ns, heartbeat_ns)
            self._run(ts_recv, heard_ns)

    def end(self, ts_recv: int, *, lagging: bool = True) -> None:
        """Closes every bar as the input ends, as incomplete if its time is not over. Call again while `busy`."""
        self.due_ns = FAR_FUTURE
        self._fire(2 * FAR_FUTURE, ts_recv, ts_recv, lagging=lagging)
        if not self.busy:
            self.announce(Closed(ts_recv - self.time.lag_ns * lagging, ended=True))

    def announce(self, closed: Closed) -> None:
        self.closed = closed
        if closed.through_ns > 0:
            self._publish(pack(BarsClosed.of(None, closed)))

    def watch(self, series: "_Series", end: int) -> None:
        heappush(self._timers, (end, series.interval_ns, next(self._order), series))

    def _run(self, ts_recv: int, heard_ns: int) -> None:
        self.through_ns = self.rules.start(self.time.advance(ts_recv, heard_ns), self._step_ns)
        self._fire(self.through_ns, ts_recv, heard_ns, lagging=True)
        # Clients close their longer bars by this, so it stays behind our own clock even if the stamps are believed.
        closed = Closed(min(self.through_ns, self.rules.start(ts_recv - self.rules.grace_ns, self._step_ns)))
        if not self.busy and closed != self.closed:
            self.announce(closed)

    def _fire(self, through_ns: int, ts_recv: int, heard_ns: int, *, lagging: bool) -> None:
        timers, self.busy = self._timers, True
        for _ in range(0 if self._is_held() else _CLOSED_AT_ONCE):
            if not timers or timers[0][0] > through_ns:
                self.busy = False
                return
            end, interval_ns, _, series = heappop(timers)
            while series.bars and series.bars[0][_START] + interval_ns <= end:
                # This instrument's trades may run later than the rest of the feed's.
                lag_ns = max(series.bars[0][_LAG], series.owner.lag_ns) * lagging
                series.close(ts_recv, doubtful=end > heard_ns - lag_ns or series.owner.tape_in_doubt())


@dataclass(slots=True, eq=False)
class _Series:
    """One instrument's bars of one interval. Several are open while the oldest may still get trades."""

    owner: "Bars"
    interval_ns: int
    bars: list[list[Any]] = field(default_factory=list)  # oldest first
    previous_end: int | None = None
    floor_ns: int = 0  # No bar may end by this time. It is `previous_end`, unless that bar's stamps proved wrong.

    def add(self, price: Number, size: Number, ts_event: int, ts_recv: int) -> bool:
        """Adds a trade to its bar. Returns False if that bar has closed."""
        bars = self.bars
        if bars and 0 <= ts_event - bars[0][_START] < self.interval_ns:
            bar = bars[0]
        else:
            clock = self.owner.clock
            start = clock.rules.start(ts_event, self.interval_ns)
            while bars and bars[0][_START] < start:
                reached_ns = clock.time.reached(ts_recv, ts_recv - ts_event, bars[0][_LAG])
                over = bars[0][_START] + self.interval_ns <= reached_ns
                if not over and len(bars) < _OPEN_BARS_MAX:
                    break
                self.close(ts_recv, doubtful=not over)
            index = bisect_left(bars, start, key=itemgetter(_START))
            if index == len(bars) or bars[index][_START] != start:
                return self._open(index, start, price, size, ts_recv - ts_event)
            bar = bars[index]
        if price != bar[_CLOSE]:
            bar[_CLOSE] = price
            if _exceeds(price, bar[_HIGH]):
                bar[_HIGH] = price
            elif _exceeds(bar[_LOW], price):
                bar[_LOW] = price
        bar[_VOLUME] = numbers.add(bar[_VOLUME], size)
        bar[_LAG] = ts_recv - ts_event
        return True

    def close(self, ts_recv: int, *, doubtful: bool) -> None:
        bar = self.bars.pop(0)
        bar[_INCOMPLETE] |= doubtful
        bar[_WHOLE_SINCE], bar[_PREVIOUS_END] = max(bar[_WHOLE_SINCE], self.floor_ns), self.previous_end
        self.floor_ns = self.previous_end = bar[_START] + self.interval_ns
        self.owner.publish(kinds.BAR, self.previous_end, ts_recv, *bar[:_LAG])

    def leave_future(self, now_ns: int, ts_recv: int) -> None:
        """Closes bars that wrong stamps opened in the future, since they would block the bars of the present."""
        newest_ns = self.bars[-1][_START] if self.bars else self.floor_ns - self.interval_ns
        if newest_ns > now_ns + AHEAD_NS:
            while self.bars:
                self.close(ts_recv, doubtful=True)
            self.floor_ns = 0

    def _open(self, index: int, start: int, price: Number, size: Number, lag_ns: int) -> bool:
        owner, interval_ns = self.owner, self.interval_ns
        if start + interval_ns <= max(self.floor_ns, owner.clock.through_ns) or len(self.bars) > _OPEN_BARS_MAX:
            return False
        previous_end = self.bars[index - 1][_START] + interval_ns if index else self.previous_end
        since_ns = max(owner.whole_ns, self.floor_ns)
        prices = price, price, price, price
        incomplete = start < owner.whole_ns or owner.clock.time.suspect
        self.bars.insert(index, [interval_ns, start, *prices, size, incomplete, since_ns, previous_end, lag_ns])
        owner.clock.watch(self, start + interval_ns)
        return True


class Bars:
    """One instrument's open bars."""

    def __init__(self, clock: BarClock, publish: Callable[..., None]) -> None:
        self.clock = clock
        self.publish = publish
        self.tape_in_doubt: Callable[[], bool] = bool  # trades may be missing, and no gap has been declared yet
        self.whole_ns = 0  # no trade since this time is missing from a bar
        self.lag_ns = 0  # the last trade's `ts_recv - ts_event`
        self._in_gap = True  # it stays set until a trade shows where the gap ends
        self._began = False
        self._leaps = 0
        self._series = [_Series(self, interval_ns) for interval_ns in clock.rules.intervals_ns]

    def begin(self, ts_event: int, ts_recv: int) -> None:
        """Notes that the venue has begun to send this instrument, so later bars can be complete."""
        if not self._began:
            self._began = True
            if not self.clock.time.is_ahead(ts_recv - ts_event):
                self._in_gap, self.whole_ns = False, max(ts_event, ts_recv)

    def add(self, price: Number, size: Number, ts_event: int, ts_recv: int) -> bool:
        """Adds a trade. Returns True if it is late, which means that it missed its bar of some interval."""
        if not self._series:
            return False
        clock, time, lag_ns = self.clock, self.clock.time, ts_recv - ts_event
        leaps = time.leaps
        time.observe(ts_event, ts_recv)
        if time.leaps != leaps or ts_event < clock.through_ns:
            clock.through_ns = min(clock.through_ns, time.passed_ns)
        if time.is_ahead(lag_ns):
            self.gap()  # its stamp cannot be believed, so some bar will lack this trade
            clock.late_trades += 1
            return True
        if self._leaps != time.leaps and ts_event >= time.passed_ns:
            self._leap(ts_event, ts_recv)
        if not lag_ns and time.follows_silence(ts_recv):
            self.gap()  # it was stamped on arrival, and may belong to any bar since the silence began
        if lag_ns - time.lag_ns <= LAG_NS_MAX:
            self.lag_ns = lag_ns
        if ts_recv >= clock.due_ns:
            clock.advance(ts_recv)
        if self._in_gap:
            # A trade that is stamped too early must not make the gap look shorter than it was.
            self.whole_ns = max(ts_event + 1, 0 if time.is_usual(lag_ns) else ts_recv - time.usual_ns)
            self._began, self._in_gap = True, False
        late = False
        for series in self._series:
            late |= not series.add(price, size, ts_event, ts_recv)
        if late:
            clock.late_trades += 1
            self.whole_ns = max(self.whole_ns, ts_event + 1)  # the timer may go back, and open its bar after all
        return late

    def gap(self) -> None:
        """Notes that trades are missing between the last trade and the next."""
        self._began = self._in_gap = True
        self._spoil_open_bars()

    def doubt(self, until_ns: int) -> None:
        """Notes that trades before `until_ns` may be missing, though none is known to be."""
        self.whole_ns = max(self.whole_ns, until_ns)
        self._spoil_open_bars()

    def open_bars(self) -> list[list[Any]]:
        """Returns each interval's two oldest open bars. A client shows the first that it has not had as final."""
        return [bar[:_LAG] for series in self._series for bar in series.bars[:2]]

    def _spoil_open_bars(self) -> None:
        for series in self._series:
            for bar in series.bars:
                bar[_INCOMPLETE] = True

    def _leap(self, ts_event: int, ts_recv: int) -> None:
        """Starts a gap after the estimate of the venue's time has jumped, since `whole_ns` rested on the old one."""
        self._leaps = self.clock.time.leaps
        self.gap()
        for series in self._series:
            series.leave_future(max(ts_event, ts_recv), ts_recv)


def _exceeds(left: Number, right: Number) -> bool:
    if left[1] == right[1]:
        return left[0] > right[0]
    exponent = min(left[1], right[1])
    return at_exponent(left, exponent) > at_exponent(right, exponent)
