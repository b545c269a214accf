"""Both sides of a book, by key, and their digest."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import partial, reduce
from itertools import chain, compress, islice
from operator import and_, countOf, lt, or_
from typing import Final

_DIGEST_OFFSET: Final = 506_952_113
_DIGEST_MODULUS: Final = 4_294_967_291
_PICTURE_TOP: Final = 32
_COPIED_WHOLE: Final = 4 * _PICTURE_TOP
_JOURNAL_ENTRY_LEVELS: Final = 4
_FEW_LEVELS: Final = 16
_DEEP_LEVELS: Final = 8192
_KEPT_SORTED_LEVELS: Final = 65_536  # Sorting a deeper book afresh would hold up a node.
_EDITS_MAX: Final = 256  # Each edit may move a whole side, so for more than this, one merge is cheaper.

Side = tuple[list[int], list[int]]  # keys and sizes, worst price first


class Levels:
    """Changes land in `pending`, at the speed of `dict.update`, and are sorted in only when someone looks.

    The best price is last in each list, so the busy end of a deep book is the cheap end to edit.
    """

    __slots__ = ("_base", "_journal", "_journal_room", "_sides", "pending")

    def __init__(self) -> None:
        self.pending: dict[int, int] = {}
        self._sides: tuple[Side, Side] = (([], []), ([], []))
        self._base: tuple[Side, Side] | None = None  # an old copy, shared by the pictures taken since
        self._journal: list[dict[int, int]] = []
        self._journal_room = 0

    def __len__(self) -> int:
        bids, asks = self.sides()
        return len(bids[0]) + len(asks[0])

    def length_bound(self) -> int:
        """The book has no more levels. It takes no sorting."""
        bids, asks = self._sides
        return len(bids[0]) + len(asks[0]) + len(self.pending)

    def load(self, keys: list[int], sizes: list[int]) -> None:
        """Fill an empty book. A very deep one needs no sorting if it comes in the order that `columns` gives."""
        if len(keys) >= _KEPT_SORTED_LEVELS and all(sizes):
            split = bisect_left(keys, 1, key=partial(and_, 1))
            bids, asks = keys[:split], keys[split:]
            if not reduce(or_, bids, 0) & 1 and reduce(and_, asks, 1) and _rises(bids) and _rises(asks):
                self._sides = (bids, sizes[:split]), (asks, sizes[split:])
                return
        self.pending.update(zip(keys, sizes))

    def settle(self) -> None:
        """Sort in a very deep book's changes before there are so many that reading it would take long."""
        if len(self.pending) >= _DEEP_LEVELS and self.length_bound() >= _KEPT_SORTED_LEVELS:
            self.sides()

    def side_length_bound(self) -> int:
        """Neither side has more levels. It takes no sorting."""
        bids, asks = self._sides
        return max(len(bids[0]), len(asks[0])) + len(self.pending)

    def sides(self) -> tuple[Side, Side]:
        """Bids and asks. The lists are the book's own: copy what you keep."""
        pending, sides = self.pending, self._sides
        if not pending:
            return sides
        held = len(sides[0][0]) + len(sides[1][0])
        if len(pending) > held + _FEW_LEVELS:
            self._sort_afresh()
        elif held >= _DEEP_LEVELS and len(pending) > _EDITS_MAX:
            ordered = sorted(pending)
            for side, columns in enumerate(sides):
                _merge(columns, [key for key in ordered if key & 1 == side], pending)
        else:
            for key, size in pending.items():
                keys, sizes = sides[key & 1]
                index = bisect_right(keys, key)
                if index and keys[index - 1] == key:
                    if size:
                        sizes[index - 1] = size
                    else:
                        del keys[index - 1], sizes[index - 1]
                elif size:
                    keys.insert(index, key)
                    sizes.insert(index, size)
        if self._base:
            self._journal.append(pending)
            self._journal_room -= len(pending) + _JOURNAL_ENTRY_LEVELS
            if self._journal_room < 0:
                self._base, self._journal = None, []
        self.pending = {}
        return sides

    def picture(self, depth: int | None) -> "Picture":
        """An unchanging copy, at a cost that does not grow with the book: the deep part is rebuilt if it is read."""
        (bids, bid_sizes), (asks, ask_sizes) = self.sides()
        if depth is None and len(bids) <= _COPIED_WHOLE >= len(asks):
            return Picture(((bids.copy(), bid_sizes.copy()), (asks.copy(), ask_sizes.copy())), (len(bids), len(asks)))
        lengths = (min(len(bids), depth), min(len(asks), depth)) if depth else (len(bids), len(asks))
        if max(lengths) <= _COPIED_WHOLE:
            return Picture(self.top(depth), lengths)
        if self._base is None:
            self._base, self._journal_room = self.top(None), len(bids) + len(asks)
        return Picture(
            self.top(_PICTURE_TOP), lengths, partial(_rebuild, self._base, self._journal, len(self._journal), depth)
        )

    def top(self, depth: int | None) -> tuple[Side, Side]:
        """A copy of the best `depth` levels of each side, or of all."""
        start = -depth if depth else 0
        (bid_keys, bid_sizes), (ask_keys, ask_sizes) = self.sides()
        return (bid_keys[start:], bid_sizes[start:]), (ask_keys[start:], ask_sizes[start:])

    def columns(self, depth: int | None = None) -> Side:
        """Keys and sizes of both sides together, as they go on the wire."""
        bids, asks = self.top(depth)
        return bids[0] + asks[0], bids[1] + asks[1]

    def digest(self) -> int:
        """The digest needs no order, so a book that changes much and is seldom read stays unsorted."""
        bids, asks = self._sides
        levels: Iterable[tuple[int, int]]
        if len(self.pending) > (len(bids[0]) + len(asks[0])) // 4 + _FEW_LEVELS:
            self._unsort()
            levels = self.pending.items()
        else:
            bids, asks = self.sides()
            levels = chain(zip(*bids), zip(*asks))
        total = 0
        for key, size in levels:
            if size:
                term = (key + _DIGEST_OFFSET) * size
                total += term * term
        return total % _DIGEST_MODULUS

    def _unsort(self) -> None:
        """Leave the whole book in `pending`, and few deleted levels with it."""
        bids, asks = self._sides
        if bids[0] or asks[0]:
            self.pending = dict(zip(bids[0] + asks[0], bids[1] + asks[1])) | self.pending
            for column in (*bids, *asks):
                column.clear()
        if 2 * countOf(self.pending.values(), 0) > len(self.pending):
            self.pending = {key: size for key, size in self.pending.items() if size}
        self._base, self._journal = None, []

    def _sort_afresh(self) -> None:
        self._unsort()
        levels = self.pending
        ordered = sorted(compress(levels, levels.values()))
        for side, (keys, sizes) in enumerate(self._sides):
            keys += [key for key in ordered if key & 1 == side]
            sizes += map(levels.__getitem__, keys)


def _rises(keys: list[int]) -> bool:
    return all(map(lt, keys, islice(keys, 1, None)))


def _merge(side: Side, changed: list[int], changes: dict[int, int]) -> None:
    """`changed` is in order. Each level is moved once at most, however many come and go."""
    keys, sizes = side
    first = start = bisect_left(keys, changed[0]) if changed else len(keys)
    new_keys: list[int] = []
    new_sizes: list[int] = []
    for key in changed:
        end = bisect_left(keys, key, start)
        new_keys += keys[start:end]
        new_sizes += sizes[start:end]
        start = end + (end < len(keys) and keys[end] == key)
        if size := changes[key]:
            new_keys.append(key)
            new_sizes.append(size)
    keys[first:start], sizes[first:start] = new_keys, new_sizes


class Picture:
    """`top` holds the best levels of each side, and all of them once `whole` has been called."""

    __slots__ = ("_rebuild", "lengths", "top")

    def __init__(
        self, top: tuple[Side, Side], lengths: tuple[int, int], rebuild: Callable[[], tuple[Side, Side]] | None = None
    ) -> None:
        self.top = top
        self.lengths = lengths
        self._rebuild = rebuild

    def whole(self) -> tuple[Side, Side]:
        if rebuild := self._rebuild:
            self.top, self._rebuild = rebuild(), None
        return self.top


def _rebuild(
    base: tuple[Side, Side], journal: list[dict[int, int]], count: int, depth: int | None
) -> tuple[Side, Side]:
    levels = Levels()
    for (keys, sizes), (old_keys, old_sizes) in zip(levels.sides(), base):
        keys += old_keys
        sizes += old_sizes
    for changes in journal[:count]:
        levels.pending |= changes
    return levels.top(depth)
