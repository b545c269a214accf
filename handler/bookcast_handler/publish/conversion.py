"""Converts a source's text levels into a book's keys and sizes. Nothing here changes a published book."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from operator import itemgetter
from typing import Final, NamedTuple

from bookcast_core.book.levels import Levels
from bookcast_core.book.numbers import Scale, at_exponent, parse

TextLevels = Sequence[tuple[str, str]]  # price and size, as the venue wrote them

_CACHED_TEXTS: Final = 65_536
_PIECE_LEVELS: Final = 4096  # other threads cannot run during one built-in call, so keep each short
_PRICE: Final = itemgetter(0)
_SIZE: Final = itemgetter(1)


class NeedsFinerScale(Exception):
    pass


class _Integers(dict[str, int]):
    """Converts text to an integer at one exponent, and caches it, since a venue repeats its prices and sizes."""

    __slots__ = ("_exponent", "_signed")

    def __init__(self, exponent: int, signed: bool) -> None:
        self._exponent = exponent
        self._signed = signed

    def __missing__(self, text: str) -> int:
        value, exponent = parse(text)
        if exponent != self._exponent:
            if exponent < self._exponent:
                raise NeedsFinerScale
            value = at_exponent((value, exponent), self._exponent)
        if value < 0 and not self._signed:
            raise ValueError("a level's size is negative")
        if len(self) >= _CACHED_TEXTS:
            self.clear()
        self[text] = value
        return value


@cache
def _converter(exponent: int, *, signed: bool) -> Callable[[str], int]:
    """Instruments share one cache for each exponent, so that memory does not grow with their number."""
    return _Integers(exponent, signed).__getitem__


class Converter:
    """Converts levels for the books of one scale."""

    __slots__ = ("price_of", "scale", "size_of")

    def __init__(self, scale: Scale) -> None:
        self.scale = scale
        self.price_of = _converter(scale.price_exponent, signed=True)
        self.size_of = _converter(scale.size_exponent, signed=False)

    def columns(self, bids: TextLevels, asks: TextLevels) -> tuple[list[int], list[int]]:
        """Returns keys and sizes. Raises ValueError for a bad number, or `NeedsFinerScale` for too fine a one."""
        price_of = self.price_of
        keys = self.scale.keys(map(price_of, map(_PRICE, bids)), map(price_of, map(_PRICE, asks)))
        return keys, [*map(self.size_of, map(_SIZE, [*bids, *asks]))]


class Draft(NamedTuple):
    """A whole book that has not been published."""

    scale: Scale
    levels: Levels


def draft(old: Scale, bids: TextLevels, asks: TextLevels) -> Draft:
    """Returns a book of only these levels. Its first price is the origin of its keys."""
    if not (first := (bids or asks)[:1]):
        return Draft(old, Levels())
    scale = finer_scale(old, first, ())
    origin = at_exponent(parse(first[0][0]), scale.price_exponent)
    return amended(Draft(Scale(scale.price_exponent, scale.size_exponent, origin), Levels()), bids, asks)


def copied(scale: Scale, keys: list[int], sizes: list[int]) -> Draft:
    levels = Levels()
    levels.load(keys, sizes)
    return Draft(scale, levels)


def amended(book: Draft, bids: TextLevels, asks: TextLevels) -> Draft:
    """Returns the book with these changes, at a finer scale if they need one. It may modify `book`."""
    try:
        keys, sizes = Converter(book.scale).columns(bids, asks)
    except NeedsFinerScale:
        return amended(rescaled(book, finer_scale(book.scale, bids, asks)), bids, asks)
    for start in range(0, len(keys), _PIECE_LEVELS):
        book.levels.pending.update(zip(keys[start : start + _PIECE_LEVELS], sizes[start : start + _PIECE_LEVELS]))
        book.levels.settle()
    return book


def finer_scale(old: Scale, bids: TextLevels, asks: TextLevels) -> Scale:
    """Returns the coarsest scale that holds these levels exactly and is at least as fine as `old`."""
    price_exponent = min([old.price_exponent, *(parse(price)[1] for price, _ in chain(bids, asks))])
    size_exponent = min([old.size_exponent, *(parse(size)[1] for _, size in chain(bids, asks))])
    return Scale(price_exponent, size_exponent, at_exponent((old.origin, old.price_exponent), price_exponent))


def rescaled(book: Draft, new: Scale) -> Draft:
    """`new` has the same origin, so each key's distance from it is only multiplied, and the order stands."""
    price_factor = 10 ** (book.scale.price_exponent - new.price_exponent)
    size_factor = 10 ** (book.scale.size_exponent - new.size_exponent)
    keys, sizes = book.levels.columns()
    return copied(new, [(key & ~1) * price_factor + (key & 1) for key in keys], [size * size_factor for size in sizes])
