"""A node's memory of an instrument's final bars."""

from collections import deque
from itertools import takewhile
from typing import Any, Final, NamedTuple

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.records import BarRecord
from bookcast_core.tape.bars import HISTORY_BARS_MAX, INTERVALS_MAX, Rules

_BARS_MIN: Final = 16
_FEED_BARS: Final = 200_000  # For each interval, a feed's instruments share this many.
_RECENT_NS: Final = 64 * SECOND


class _Kept(NamedTuple):
    event_seq: int
    start: int
    record: bytes


class BarHistory:
    """An instrument's newest final bars. They outlast the event log, where trades soon push them out."""

    __slots__ = ("_by_interval", "gap_seq")

    def __init__(self) -> None:
        self.gap_seq = 0  # The event sequence of the newest GAP.
        self._by_interval: dict[int, deque[_Kept]] = {}

    def add(self, bar: BarRecord, data: bytes, instruments: int) -> None:
        if bar.interval_ns in self._by_interval or len(self._by_interval) < INTERVALS_MAX:
            kept = self._by_interval.setdefault(bar.interval_ns, deque())
            kept.append(_Kept(bar.seq, bar.start, data))
            while len(kept) > min(max(_FEED_BARS // instruments, _BARS_MIN), HISTORY_BARS_MAX):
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
