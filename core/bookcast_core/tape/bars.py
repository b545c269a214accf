"""Bars as they travel, the rules that they were built by, and a node's memory of the final ones."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Final, NamedTuple

from bookcast_core.book.numbers import Number, check_number
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.wire import Malformed

INTERVAL_NS_MIN: Final = 100 * MS
INTERVAL_NS_MAX: Final = 7 * 86_400 * SECOND
INTERVALS_MAX: Final = 8
HISTORY_BARS_MAX: Final = 1500

_HISTORY_BARS_MIN: Final = 16
_FEED_BARS: Final = 200_000  # for each interval, shared among a feed's instruments
_RECENT_NS: Final = 64 * SECOND


def check_intervals(intervals_ns: Iterable[object]) -> tuple[int, ...]:
    distinct = set()
    for interval_ns in intervals_ns:
        if type(interval_ns) is not int or interval_ns % INTERVAL_NS_MIN or not 0 < interval_ns <= INTERVAL_NS_MAX:
            raise ValueError("a bar's interval must be a multiple of 0.1 seconds, up to a week")
        distinct.add(interval_ns)
    return tuple(sorted(distinct))


class Rules(NamedTuple):
    intervals_ns: tuple[int, ...] = (SECOND, 60 * SECOND)
    origin_ns: int = 0
    grace_ns: int = 2 * SECOND

    @classmethod
    def from_fields(cls, fields: object) -> "Rules":
        match fields:
            case None:
                return cls(())
            case {"intervals_ns": [*intervals], "origin_ns": int(origin_ns), "grace_ns": int(grace_ns)}:
                if len(intervals) > INTERVALS_MAX:
                    raise ValueError(f"bars are built at no more than {INTERVALS_MAX} intervals")
                if abs(origin_ns) < 1 << 62 and 0 <= grace_ns <= INTERVAL_NS_MAX:
                    return cls(check_intervals(intervals), origin_ns, grace_ns)
        raise Malformed("the rules of bars need intervals, an origin and a grace, each in range")

    def start(self, time_ns: int, interval_ns: int) -> int:
        return time_ns - (time_ns - self.origin_ns) % interval_ns

    def base(self, interval_ns: int) -> int | None:
        """The built interval that this one is made from: the longest, which misses the fewest late trades."""
        return max((built for built in self.intervals_ns if interval_ns % built == 0), default=None)

    def refusal(self, interval_ns: int) -> str:
        built = " or ".join(f"{each / SECOND:g} s" for each in self.intervals_ns)
        cause = f"that is no multiple of {built}" if built else "its handler builds none"
        return f"has no bars of {interval_ns / SECOND:g} s: {cause}"


class Built(NamedTuple):
    """One bar of a built interval: the tail of a BAR record."""

    interval_ns: int
    start: int
    open: Number
    high: Number
    low: Number
    close: Number
    volume: Number
    incomplete: bool
    whole_since: int  # from then until `start`, it is certain that nothing traded
    previous_end: int | None  # of the bar before it in this epoch

    @property
    def end(self) -> int:
        return self.start + self.interval_ns

    @classmethod
    def parse(cls, parts: list[Any]) -> "Built":
        match parts[:10]:
            case [int(interval_ns), int(), _, _, _, _, _, bool(), int(), int() | None] if interval_ns > 0:
                bar = cls(*parts[:10])
                for number in bar[2:7]:
                    check_number(number)
                return bar
        raise Malformed("a bar has the wrong shape")


class Closed(NamedTuple):
    """Every bar of a feed that ends by `through_ns` is final. Once a replay has `ended`, so is any other."""

    through_ns: int = 0
    ended: bool = False

    @classmethod
    def parse(cls, parts: object) -> "Closed":
        match parts:
            case [int(through_ns), bool(ended), *_]:
                return cls(through_ns, ended)
        raise Malformed("a closing of bars has the wrong shape")


class _Kept(NamedTuple):
    event_seq: int
    start: int
    record: bytes


class BarHistory:
    """An instrument's newest final bars. They outlast the event log, where trades soon push them out."""

    __slots__ = ("_by_interval", "gap_seq")

    def __init__(self) -> None:
        self.gap_seq = 0  # of the newest GAP
        self._by_interval: dict[int, deque[_Kept]] = {}

    def add(self, record: list[Any], data: bytes, instruments: int) -> None:
        if record[7] in self._by_interval or len(self._by_interval) < INTERVALS_MAX:
            kept = self._by_interval.setdefault(record[7], deque())
            kept.append(_Kept(record[2], record[8], data))
            while len(kept) > min(max(_FEED_BARS // instruments, _HISTORY_BARS_MIN), HISTORY_BARS_MAX):
                kept.popleft()

    def page(self, rules: Rules, interval_ns: int, event_seq: int, count: int | None) -> dict[str, Any]:
        """What makes the last `count` bars of any multiple, as of `event_seq`. With None, the last minute or so."""
        kept = [each for each in self._by_interval.get(rules.base(interval_ns) or 0, ()) if each.event_seq <= event_seq]
        if kept:
            if count is None:
                since_ns = rules.start(kept[-1].start - _RECENT_NS, interval_ns)
            else:
                since_ns = sorted({rules.start(each.start, interval_ns) for each in kept})[-count:][0]
            kept = list(takewhile(lambda each: each.start >= since_ns, reversed(kept)))[::-1]
        gap = bool(kept) and kept[-1].event_seq < self.gap_seq
        return {"items": [each.record for each in kept], "gap": gap}
