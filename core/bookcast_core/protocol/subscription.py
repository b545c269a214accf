"""What a session wants of an instrument, and how patterns name instruments."""

import difflib
from collections.abc import Iterable, Sequence
from functools import cache
from heapq import nsmallest
from itertools import pairwise
from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from bookcast_core.freshness import MS
from bookcast_core.protocol.globs import is_glob as is_glob
from bookcast_core.protocol.records import NAME_CHARACTERS_MAX
from bookcast_core.protocol.wire import describe
from bookcast_core.tape.bars import INTERVALS_MAX, BarInterval, check_intervals

VIEW_DEPTH_MAX: Final = 50
INTERVAL_NS_MIN: Final = 10 * MS
INTERVAL_NS_MAX: Final = 3_600_000 * MS
DEPTH_MAX: Final = 1 << 31

_FOLDED_CHARACTERS_MAX: Final = 3  # Case folding turns one character into at most this many.
# These bound the cost of a suggestion, whatever the names.
_SEARCHED_CHARACTERS: Final = 3_000_000
_SHORTLIST_NAMES: Final = 300
_COMPARED_NAMES: Final = 12
_COMPARED_CHARACTERS: Final = 48


class SubscriptionSpec(Struct, frozen=True, gc=False):
    books: bool = True
    trades: bool = True
    depth: Annotated[int, Meta(ge=1, le=DEPTH_MAX)] | None = None
    interval_ns: Annotated[int, Meta(ge=0, le=INTERVAL_NS_MAX)] = 0
    every_update: bool = False
    bars: tuple[BarInterval, ...] = ()

    def as_served(self) -> "SubscriptionSpec":
        """Final bars travel among the trades and open ones with the book, so bars need a little of both."""
        if not self.bars:
            return self
        depth, bars = self.depth if self.books else 1, check_intervals(self.bars)
        return SubscriptionSpec(True, True, depth, self.interval_ns, self.every_update, bars)

    def to_fields(self) -> dict[str, Any]:
        fields = msgspec.structs.asdict(self)
        if not self.bars:
            del fields["bars"]
        return fields

    @property
    def view_depth(self) -> int | None:
        """The depth that the relay cuts to. A deeper book is sent whole and cut by the client."""
        shallow = self.depth is not None and self.depth <= VIEW_DEPTH_MAX
        return self.depth if shallow and not self.every_update else None

    def checked(self) -> "SubscriptionSpec":
        if not (self.books or self.trades or self.bars):
            raise ValueError("a subscription needs books, trades or bars")
        if self.depth is not None and not (type(self.depth) is int and 1 <= self.depth <= DEPTH_MAX):
            given = describe(self.depth)
            raise ValueError(f"depth must be a whole number from 1 up, or None for the full book, not {given}")
        if self.interval_ns and not INTERVAL_NS_MIN <= self.interval_ns <= INTERVAL_NS_MAX:
            raise ValueError("interval must be from 0.01 to 3600 seconds, or None")
        if self.every_update and self.interval_ns:
            raise ValueError("every_update and interval contradict each other: choose one")
        return self


def check_bars(spec: SubscriptionSpec) -> SubscriptionSpec:
    """The limit is for one subscription. Several may add up to more."""
    if len(set(spec.bars)) > INTERVALS_MAX:
        raise ValueError(f"a subscription may have bars of at most {INTERVALS_MAX} intervals")
    return spec


def merge(specs: Iterable[SubscriptionSpec]) -> SubscriptionSpec:
    """The deepest and fastest of overlapping subscriptions."""
    distinct = set(specs)
    if len(distinct) == 1:
        return distinct.pop()
    books = [spec for spec in distinct if spec.books]
    depths = [spec.depth or DEPTH_MAX + 1 for spec in books]
    return SubscriptionSpec(
        books=bool(books),
        trades=any(spec.trades for spec in distinct),
        depth=max(depths) if books and max(depths) <= DEPTH_MAX else None,
        interval_ns=min((spec.interval_ns for spec in books), default=0),
        every_update=any(spec.every_update for spec in books),
        bars=tuple(sorted({interval_ns for spec in distinct for interval_ns in spec.bars})),
    )


def canonical(name: str) -> str:
    """The form in which names and patterns are compared."""
    return name.lstrip("\ufeff").strip().casefold()


def check_pattern(pattern: object) -> str:
    """The limit counts characters as written. Folding can lengthen a name, and its folded form is accepted too."""
    if isinstance(pattern, str):
        text = pattern.lstrip("\ufeff").strip()
        if text and (len(text) <= NAME_CHARACTERS_MAX or _is_canonical_name(text)):
            return pattern
    raise ValueError(
        f"a pattern is text of 1 to {NAME_CHARACTERS_MAX} characters, such as 'binance:BTC*', not {describe(pattern)}"
    )


def _is_canonical_name(text: str) -> bool:
    """Whether some text within the limit folds to this, as "ß" does to "ss"."""
    if len(text) > NAME_CHARACTERS_MAX * _FOLDED_CHARACTERS_MAX or text != text.casefold():
        return False
    expansions = _expansions()
    fewest = [0]  # For each prefix of the text, the fewest characters that fold to it.
    for end in range(1, len(text) + 1):
        best = fewest[end - 1]
        for start in range(max(end - _FOLDED_CHARACTERS_MAX, 0), end - 1):
            if text[start:end] in expansions:
                best = min(best, fewest[start])
        fewest.append(best + 1)
    return fewest[-1] <= NAME_CHARACTERS_MAX


@cache
def _expansions() -> frozenset[str]:
    """What single characters fold to, where that is several. All such characters are in the first plane."""
    return frozenset(folded for folded in map(str.casefold, map(chr, range(1 << 16))) if len(folded) > 1)


def suggest(word: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown name. A symbol typed without its venue is found too."""
    if not known:
        return "none is listed yet"
    typed = canonical(word[:NAME_CHARACTERS_MAX]).strip("*")
    forms: dict[str, list[str]] = {}
    for name in _shortlist(typed, known):
        form = canonical(name) if ":" in typed else canonical(name).rpartition(":")[2]
        forms.setdefault(form[-_COMPARED_CHARACTERS:], []).append(name)
    typed = typed[-_COMPARED_CHARACTERS:]
    pairs = set(pairwise(f" {typed} "))
    likeliest = nsmallest(_COMPARED_NAMES, forms, key=lambda form: len(pairs ^ set(pairwise(f" {form} "))))
    if close := difflib.get_close_matches(typed, likeliest, cutoff=0.7):
        return f"did you mean {' or '.join([name for form in close for name in forms[form]][:3])}?"
    return f"the choices are {', '.join(known[:8])}{' and more' if len(known) > 8 else ''}"


def _shortlist(typed: str, known: Sequence[str]) -> Sequence[str]:
    """A few hundred names at most. A slip leaves the start or the end of a symbol intact, so those are searched for."""
    if len(known) <= _SHORTLIST_NAMES:
        return known
    text = "\n".join(known)[:_SEARCHED_CHARACTERS].casefold() + "\n"
    symbol = typed.rpartition(":")[2] + "\n"
    sizes = [max(len(symbol) * quarters // 4, 1) for quarters in (4, 3, 2, 1)]
    pieces = dict.fromkeys(piece for size in sizes for piece in (symbol[:size], symbol[-size:]))
    lines: dict[int, None] = {}
    for piece in pieces:
        line = position = 0
        for _ in range(_SHORTLIST_NAMES // len(pieces)):
            if (found := text.find(piece, position)) < 0:
                break
            line += text.count("\n", position, found)
            lines[line] = None
            line, position = line + 1, text.index("\n", found) + 1
    return [known[line] for line in lines if line < len(known)]
