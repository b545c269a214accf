"""Overwriting logs under one byte budget. The writer never waits; a lapped reader learns how much it lost."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import Final, NamedTuple

NEVER: Final = -(1 << 62)

_ENTRY_OVERHEAD: Final = 72  # An entry also costs its bytes object, the allocator's rounding and three slots.
_MARKS: Final = 512
_MARKS_PER_ROUND: Final = 96
_VISITS_PER_MARK: Final = 8192
_SLICES_PER_VISITS: Final = 4  # This much room is kept free for each further mark that trimming every log takes.


class Lost(NamedTuple):
    missed: int


class Page(NamedTuple):
    items: list[bytes]
    seq: int  # the reader's next cursor


@dataclass(eq=False, slots=True)
class LogPool:
    """Evicts the oldest entries of all its logs together.

    A quarter of the budget is shared out equally, so a busy instrument cannot erase a quiet one's history.
    """

    budget: int
    used: int = 0
    count: int = 0  # How many logs share the pool.
    logs: dict["Log", None] = field(default_factory=dict)  # The logs that are not empty.
    next_mark: int = 0
    _marks: list[int] = field(default_factory=list)  # A sample of stamps, one for each slice of the budget.
    _untrimmed: list["Log"] = field(default_factory=list)  # The logs that this round has yet to trim.
    _horizon: int = 0  # A log keeps the entries that are newer than this.
    _share: int = 0  # It also keeps this many bytes, however old they are.

    def mark(self, stamp: int) -> None:
        """Makes room for one more slice. The logs are trimmed in turn, so that no append pays for them all."""
        heappush(self._marks, stamp)
        slice_bytes = self.budget // _MARKS
        room = slice_bytes * (1 + _SLICES_PER_VISITS * (len(self.logs) // _VISITS_PER_MARK))
        visits = 0
        while self.used > self.budget - room and (visits < _VISITS_PER_MARK or self.used > self.budget - slice_bytes):
            if not self._untrimmed:
                marks = [heappop(self._marks) for _ in range(min(_MARKS_PER_ROUND, len(self._marks)))]
                self._horizon, self._share = (marks[-1], self.budget // (4 * self.count)) if marks else (-NEVER, 0)
                self._untrimmed = list(self.logs)
            visits += 1
            if (log := self._untrimmed.pop()).size > self._share:
                log.evict(self._horizon, self._share)
        self.next_mark = self.used + slice_bytes

    def forget(self) -> None:
        """Let go of every log, when its epoch is over. Pools and logs refer to each other."""
        self.next_mark = -NEVER  # a reader can still make a copy log its last entry, and there is nothing left to trim
        self.logs.clear()
        self._untrimmed.clear()


class Log:
    """Entries in sequence order. Each ends at a sequence and is stamped with the feed's clock."""

    __slots__ = ("_pool", "floor", "floor_stamp", "head", "items", "seqs", "size", "stamps")

    def __init__(self, pool: LogPool) -> None:
        self._pool = pool
        pool.count += 1
        self.items: list[bytes] = []
        self.seqs = array("q")
        self.stamps = array("q")
        self.size = 0
        self.head = 0
        self.floor = 0  # The log has everything after this sequence.
        self.floor_stamp = NEVER  # The stamp of the newest entry that is gone.

    def append(self, seq: int, stamp: int, data: bytes) -> None:
        self.seqs.append(seq)
        self.stamps.append(stamp)
        self.items.append(data)
        self.head = seq
        size = len(data) + _ENTRY_OVERHEAD
        pool = self._pool
        if not self.size:
            pool.logs[self] = None
        self.size += size
        pool.used += size
        if pool.used > pool.next_mark:
            pool.mark(stamp)

    def read(self, cursor: int, bytes_max: int) -> Page | Lost | None:
        """What follows `cursor`: at least one entry, or None if there is nothing yet, or how many are gone."""
        if cursor >= self.head:
            return None
        if cursor < self.floor:
            return Lost(self.floor - cursor)
        start = end = self.index_after(cursor)
        while end < len(self.items) and (bytes_max > 0 or end == start):
            bytes_max -= len(self.items[end])
            end += 1
        return Page(self.items[start:end], self.seqs[end - 1])

    def index_after(self, cursor: int) -> int:
        return bisect_right(self.seqs, cursor)

    def cursor_at(self, index: int) -> int:
        """The cursor from which a reader gets entry `index` first."""
        return self.seqs[index - 1] if index else self.floor

    def cursor_since(self, stamp: int) -> int:
        """The cursor of a reader who wants all that was stamped `stamp` or later. It may have been lapped."""
        if stamp <= self.floor_stamp and self.floor:
            return self.floor - 1
        return self.cursor_at(bisect_left(self.stamps, stamp))

    def restart(self, seq: int, stamp: int) -> None:
        """Forget everything, and continue from `seq`."""
        self._drop(len(self.items))
        self.head = self.floor = seq
        self.floor_stamp = stamp

    def evict(self, horizon: int, keep_bytes: int) -> None:
        keep = len(self.items) * keep_bytes // self.size
        count = min(bisect_right(self.stamps, horizon), len(self.items) - keep)
        self._drop(count)

    def _drop(self, count: int) -> None:
        if count:
            freed = sum(map(len, self.items[:count])) + count * _ENTRY_OVERHEAD
            self.floor, self.floor_stamp = self.seqs[count - 1], self.stamps[count - 1]
            del self.items[:count], self.seqs[:count], self.stamps[:count]
            self.size -= freed
            self._pool.used -= freed
            if not self.size:
                self._pool.logs.pop(self, None)
