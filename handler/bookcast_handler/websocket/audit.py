"""Checks a book against a later snapshot, at a venue that gives no checksum."""

from decimal import Decimal
from typing import Final

from bookcast_core.book.numbers import parse, to_decimal
from bookcast_core.book.replica import BookState
from bookcast_handler.venue import Update

_DEPTH: Final = 200

Edges = list[tuple[int, str]]  # per side, the worst price up to which every level is known


class Audit:
    """A copy of the top of the streamed book. It is updated until it can be compared with the snapshot."""

    def __init__(self, book: BookState, seq: int, edges: Edges) -> None:
        self.seq = seq
        self.outrun = False  # the snapshot is ahead of the stream, and differs
        self._sides, self._limits = _top(book, edges)

    def follow(self, after: int, last: int, update: Update) -> bool:
        """Applies an update. Returns False if the stream has a gap, after which no comparison is possible."""
        if after > self.seq:
            return False
        if last > self.seq:
            self.seq, self.outrun = last, False
            for side, changes in enumerate((update.bids, update.asks)):
                for price, size in changes:
                    self._sides[side][_rank(side, to_decimal(parse(price)))] = to_decimal(parse(size))
        return True

    def matches(self, book: BookState, edges: Edges) -> bool:
        for ours, our_limit, theirs, their_limit in zip(self._sides, self._limits, *_top(book, edges)):
            limit = max(our_limit, their_limit)
            if any(ours.get(rank, 0) != theirs.get(rank, 0) for rank in ours.keys() | theirs if rank >= limit):
                return False
        return True


def _rank(side: int, price: Decimal) -> Decimal:
    """Returns a number that is higher for a better price, on either side."""
    return price.copy_negate() if side else price


def _top(book: BookState, edges: Edges) -> tuple[list[dict[Decimal, Decimal]], list[Decimal]]:
    """Returns each side's sizes by rank, and the lowest rank down to which that side is complete."""
    sides, limits = [], []
    for side, (keys, sizes) in enumerate(book.levels.top(_DEPTH)):
        levels = {_rank(side, price): size for price, size in map(book.scale.level, keys, sizes)}
        cut = min(levels) if len(levels) == _DEPTH else Decimal("-Infinity")
        sides.append(levels)
        limits.append(max([cut, *(_rank(side, Decimal(edge)) for each, edge in edges if each == side)]))
    return sides, limits
