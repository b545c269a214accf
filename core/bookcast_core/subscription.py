"""What a session wants of an instrument, and how patterns name instruments."""

import difflib
import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import Any, Final, NamedTuple

from bookcast_core.bars import INTERVALS_MAX, check_intervals
from bookcast_core.feed import NAME_CHARACTERS_MAX
from bookcast_core.freshness import MS
from bookcast_core.wire import optional

VIEW_DEPTH_MAX: Final = 50
INTERVAL_NS_MIN: Final = 10 * MS
INTERVAL_NS_MAX: Final = 3_600_000 * MS
DEPTH_MAX: Final = 1 << 31


class Want(NamedTuple):
    books: bool = True
    trades: bool = True
    depth: int | None = None
    interval_ns: int = 0
    every_update: bool = False
    bars: tuple[int, ...] = ()  # intervals, in nanoseconds

    def as_served(self) -> "Want":
        """Final bars travel among the trades and open ones with the book, so bars need a little of both."""
        return self._replace(books=True, trades=True, depth=self.depth if self.books else 1) if self.bars else self

    def to_fields(self) -> dict[str, Any]:
        fields = self._asdict()
        bars = fields.pop("bars")
        return fields | {"bars": list(bars)} if bars else fields

    @property
    def view_depth(self) -> int | None:
        """The depth that the relay cuts to. A deeper book is sent whole and cut by the client."""
        shallow = self.depth is not None and self.depth <= VIEW_DEPTH_MAX
        return self.depth if shallow and not self.every_update else None

    def checked(self) -> "Want":
        if not (self.books or self.trades or self.bars):
            raise ValueError("a subscription needs books, trades or bars")
        if self.depth is not None and not (type(self.depth) is int and 1 <= self.depth <= DEPTH_MAX):
            raise ValueError(f"depth must be a whole number from 1 up, or None for the full book, not {self.depth!r}")
        if self.interval_ns and not INTERVAL_NS_MIN <= self.interval_ns <= INTERVAL_NS_MAX:
            raise ValueError("interval must be from 0.01 to 3600 seconds, or None")
        if self.every_update and self.interval_ns:
            raise ValueError("every_update and interval contradict each other: choose one")
        return self

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Want":
        return cls(
            optional(fields, "books", bool) is not False,
            optional(fields, "trades", bool) is not False,
            optional(fields, "depth", int),
            optional(fields, "interval_ns", int) or 0,
            bool(optional(fields, "every_update", bool)),
            check_intervals(optional(fields, "bars", list) or ()),
        ).checked()


def check_bars(want: Want) -> Want:
    """For one subscription. Several may add up to more."""
    if len(want.bars) > INTERVALS_MAX:
        raise ValueError(f"a subscription may have bars of at most {INTERVALS_MAX} intervals")
    return want


def merge(wants: Iterable[Want]) -> Want:
    """The deepest and fastest of overlapping subscriptions."""
    distinct = set(wants)
    if len(distinct) == 1:
        return distinct.pop()
    books = [want for want in distinct if want.books]
    depths = [want.depth or DEPTH_MAX + 1 for want in books]
    return Want(
        books=bool(books),
        trades=any(want.trades for want in distinct),
        depth=max(depths) if books and max(depths) <= DEPTH_MAX else None,
        interval_ns=min((want.interval_ns for want in books), default=0),
        every_update=any(want.every_update for want in books),
        bars=tuple(sorted({interval_ns for want in distinct for interval_ns in want.bars})),
    )


def fold(name: str) -> str:
    """The form in which names and patterns are compared."""
    return name.lstrip("\ufeff").strip().casefold()


def check_pattern(pattern: object) -> str:
    if not isinstance(pattern, str) or not 0 < len(fold(pattern)) <= NAME_CHARACTERS_MAX:
        raise ValueError(
            f"a pattern is text of 1 to {NAME_CHARACTERS_MAX} characters, such as 'binance:BTC*', not {pattern!r:.60}"
        )
    return pattern


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def matching(pattern: str, folded_names: dict[str, Any]) -> list[str]:
    """The folded names that a folded pattern selects."""
    if pattern in folded_names or not is_glob(pattern):
        return [pattern] if pattern in folded_names else []
    return list(filter(re.compile(fnmatch.translate(pattern)).match, folded_names))


def suggest(word: str, known: Sequence[str]) -> str:
    """The end of a message about an unknown name. A symbol typed without its venue is found too."""
    if not known:
        return "none is listed yet"
    typed = fold(word).strip("*")
    forms: dict[str, list[str]] = {}
    for name in known:
        forms.setdefault(fold(name) if ":" in typed else fold(name).rpartition(":")[2], []).append(name)
    if close := difflib.get_close_matches(typed, forms, cutoff=0.7):
        return f"did you mean {' or '.join([name for form in close for name in forms[form]][:3])}?"
    return f"the choices are {', '.join(known[:8])}{' and more' if len(known) > 8 else ''}"
