"""The one way a snapshot meets a stream: at the venue, on the trunk and in the SDK.

Buffer, take a snapshot, drop what it covers, then require the very next number. An item spans the numbers
`(after, last]`. Sizes in a book are totals, so an item that starts before the snapshot and ends after it applies.
"""

from collections import deque
from enum import Enum, auto
from operator import itemgetter
from typing import Generic, TypeVar

T = TypeVar("T")


class Verdict(Enum):
    APPLY = auto()  # the next item: apply it now
    COVERED = auto()  # already applied, or in the snapshot
    HELD = auto()  # not joined: kept for the snapshot
    GAP = auto()  # numbers are missing: no longer joined, and the item is held
    OVERFLOW = auto()  # held, but older items were let go: only a newer snapshot can join


class Joiner(Generic[T]):
    """`seq` is the last number applied, or None until a snapshot joins.

    `capacity` bounds the total weight of what is held. With `remember`, applied items are held too, so that a
    snapshot fetched while the stream runs on can replace the book.
    """

    __slots__ = ("_capacity", "_held", "_highest", "_remember", "_weight", "seq")

    def __init__(self, capacity: int, *, seq: int | None = None, remember: bool = False) -> None:
        self.seq = seq
        self._capacity = capacity
        self._remember = remember
        self._held: deque[tuple[int, int, T, int]] | None = None  # most joiners never hold anything
        self._weight = 0
        self._highest: int | None = None

    def offer(self, after: int, last: int, item: T, weight: int = 1) -> Verdict:
        seq = self.seq
        if seq is None:
            return Verdict.HELD if self._hold(after, last, item, weight) else Verdict.OVERFLOW
        if last <= seq:
            return Verdict.COVERED
        if after > seq:
            self.leave()
            self._hold(after, last, item, weight)
            return Verdict.GAP
        self.seq = last
        if self._remember:
            self._hold(after, last, item, weight)
        return Verdict.APPLY

    def join(self, snapshot_seq: int) -> list[T] | None:
        """The items to apply on top of a snapshot, or None, with nothing changed, if it is too old to join."""
        seq, items = snapshot_seq, []
        for after, last, item, _ in sorted(self._held or (), key=itemgetter(1)):
            if last > seq:
                if after > seq:
                    return None
                seq = last
                items.append(item)
        if any(seen is not None and seq < seen for seen in (self.seq, self._highest)):
            return None
        self.seq = seq
        if not self._remember:
            self._held, self._weight = None, 0
        return items

    def resume_at(self, seq: int) -> None:
        """Joins without a snapshot, for a caller that has applied everything up to `seq` by itself."""
        self.seq = seq

    def leave(self) -> None:
        """Wait for a snapshot, one no older than anything seen so far."""
        if self.seq is not None:
            self._highest, self.seq = self.seq, None

    def restart(self) -> None:
        """Wait for a snapshot of a stream whose numbering has begun again."""
        self.seq = self._highest = self._held = None
        self._weight = 0

    def _hold(self, after: int, last: int, item: T, weight: int) -> bool:
        if self._held is None:
            self._held = deque()
        self._held.append((after, last, item, weight))
        self._weight += weight
        if self._highest is None or last > self._highest:
            self._highest = last
        fits = self._weight <= self._capacity
        while self._weight > self._capacity:
            self._weight -= self._held.popleft()[3]
        return fits
