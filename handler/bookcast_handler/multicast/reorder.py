"""One session's messages, put back in order. The first copy of each number wins, whatever packet it came in."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Final, NamedTuple

from bookcast_core.metering.meters import Histogram
from bookcast_handler.counters import ChannelCounters

_REMEMBERED_GAPS: Final = 256
_STOP: Final = attrgetter("stop")


@dataclass(slots=True)
class Hole:
    """The missing messages numbered from `first` up to, but not including, `stop`."""

    first: int
    stop: int
    opened_ns: int
    waiting_since_ns: int | None = None  # when the retransmission timeout began to run
    asked_ns: int = 0
    asked_stop: int = 0


class Run(NamedTuple):
    messages: list[bytes]
    arrived_ns: int
    ts_recv: int


class ReorderBuffer:
    """Every number from `next` up to `end` is either held or in a hole."""

    def __init__(self, start: int, counters: ChannelCounters, delays: Histogram) -> None:
        self.next = self.end = start
        self.holes: list[Hole] = []
        self.size = 0  # messages held
        self._held: dict[int, Run] = {}  # by first number
        self._gaps: deque[Hole] = deque(maxlen=_REMEMBERED_GAPS)
        self._counters = counters
        self._delays = delays

    def expect(self, end: int, now_ns: int) -> None:
        """Notes that the venue has sent every number below `end`, which opens a hole if some are missing."""
        if end > self.end:
            self._counters.holes += 1
            self.holes.append(Hole(self.end, end, now_ns))
            self.end = end

    def offer(self, first: int, run: Run, *, retransmitted: bool = False) -> int:
        """Keep what is new in the run. Returns how many messages that is."""
        counters, stop, size = self._counters, first + len(run.messages), self.size
        self.expect(first, run.arrived_ns)
        index = bisect_right(self.holes, first, key=_STOP)
        while index < len(self.holes) and (hole := self.holes[index]).first < stop:
            low, high = max(first, hole.first), min(stop, hole.stop)
            self._hold(first, run, low, high)
            if retransmitted:
                counters.retransmitted += high - low
            else:
                counters.reorders += high - low
                self._delays.add(run.arrived_ns - hole.opened_ns)
            rest = [part for part in (replace(hole, stop=low), replace(hole, first=high)) if part.first < part.stop]
            self.holes[index : index + 1] = rest
            index += len(rest)
        if stop > self.end:
            self._hold(first, run, self.end, stop)
            self.end = stop
        new = self.size - size
        if self.holes:
            counters.reorder_depth_max = max(counters.reorder_depth_max, self.size)
        self.count_old(first, stop, len(run.messages) - new, run.arrived_ns, retransmitted)
        return new

    def count_old(self, first: int, stop: int, count: int, now_ns: int, retransmitted: bool = False) -> None:
        """Counts `count` unused messages of this range: as too late if they were given up, else as duplicates."""
        for gap in reversed(self._gaps):
            if gap.stop <= first:
                break
            if gap.first < stop:
                late = min(stop, gap.stop) - max(first, gap.first)
                self._counters.too_late += late
                count -= late
                if not retransmitted:
                    self._delays.add(now_ns - gap.opened_ns)
        self._counters.duplicates += count

    def take(self) -> Run | None:
        """Removes and returns the run that starts at `next`, if it has arrived."""
        run = self._held.pop(self.next, None)
        if run:
            self.next += len(run.messages)
            self.size -= len(run.messages)
        return run

    def give_up(self) -> Hole:
        """Step over the first hole, which `next` has reached."""
        hole = self.holes.pop(0)
        self._gaps.append(hole)
        self.next = hole.stop
        return hole

    def is_blocked(self) -> bool:
        return bool(self.holes) and self.holes[0].first == self.next

    def behind_since_ns(self) -> int | None:
        """Returns when the oldest unapplied message arrived or was found missing, or None if there is none."""
        if self.next == self.end:
            return None
        return self.holes[0].opened_ns if self.is_blocked() else self._held[self.next].arrived_ns

    def _hold(self, first: int, run: Run, low: int, high: int) -> None:
        self._held[low] = Run(run.messages[low - first : high - first], run.arrived_ns, run.ts_recv)
        self.size += high - low
