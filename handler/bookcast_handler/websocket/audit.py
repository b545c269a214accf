"""Checks a book against a later snapshot, at a venue that gives no checksum."""

from decimal import Decimal
from typing import Final

from bookcast_core.book.numbers import parse, to_decimal
from bookcast_core.book.replica import BookState
from bookcast_handler.venue import Update

_DEPTH: Final = 200

Edges = list[tuple[int, str]]  # per side, the worst price up to which every level is known


class Audit:
    """The top of the book as the stream had built it. It follows the stream until it meets the snapshot's book."""

    def __init__(self, book: BookState, seq: int, edges: Edges) -> None:
        self.seq = seq
        self.outrun = False  # the snapshot is ahead of the stream, and differs
        self._sides, self._limits = _top(book, edges)

    def follow(self, after: int, last: int, update: Update) -> bool:
        """False if the stream has skipped, so that there is nothing left to compare."""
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
    """Higher is better, on either side."""
    return price.copy_negate() if side else price


def _top(book: BookState, edges: Edges) -> tuple[list[dict[Decimal, Decimal]], list[Decimal]]:
    """Sizes by rank, and the lowest rank down to which each side is whole."""
    sides, limits = [], []
    for side, (keys, sizes) in enumerate(book.levels.top(_DEPTH)):
        levels = {_rank(side, price): size for price, size in map(book.scale.level, keys, sizes)}
        cut = min(levels) if len(levels) == _DEPTH else Decimal("-Infinity")
        sides.append(levels)
        limits.append(max([cut, *(_rank(side, Decimal(edge)) for each, edge in edges if each == side)]))
    return sides, limits
