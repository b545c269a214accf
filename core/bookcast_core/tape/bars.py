"""The rules by which a handler builds bars, and its word on which are final."""

from collections.abc import Iterable
from typing import Annotated, Final

from msgspec import Meta, Struct

from bookcast_core.freshness import MS, SECOND

INTERVAL_NS_MIN: Final = 100 * MS
INTERVAL_NS_MAX: Final = 7 * 86_400 * SECOND
INTERVALS_MAX: Final = 8
HISTORY_BARS_MAX: Final = 1500

BarInterval = Annotated[int, Meta(gt=0, le=INTERVAL_NS_MAX, multiple_of=INTERVAL_NS_MIN)]


def check_intervals(intervals_ns: Iterable[object]) -> tuple[int, ...]:
    distinct = set()
    for interval_ns in intervals_ns:
        if type(interval_ns) is not int or interval_ns % INTERVAL_NS_MIN or not 0 < interval_ns <= INTERVAL_NS_MAX:
            raise ValueError("a bar's interval must be a multiple of 0.1 seconds, up to a week")
        distinct.add(interval_ns)
    return tuple(sorted(distinct))


class Rules(Struct, frozen=True):
    intervals_ns: Annotated[tuple[BarInterval, ...], Meta(max_length=INTERVALS_MAX)] = (SECOND, 60 * SECOND)
    origin_ns: Annotated[int, Meta(gt=-(1 << 62), lt=1 << 62)] = 0
    grace_ns: Annotated[int, Meta(ge=0, le=INTERVAL_NS_MAX)] = 2 * SECOND

    def start(self, time_ns: int, interval_ns: int) -> int:
        return time_ns - (time_ns - self.origin_ns) % interval_ns

    def base(self, interval_ns: int) -> int | None:
        """The built interval that this one is made from: the longest, which misses the fewest late trades."""
        return max((built for built in self.intervals_ns if interval_ns % built == 0), default=None)

    def refusal(self, interval_ns: int) -> str:
        built = " or ".join(f"{each / SECOND:g} s" for each in self.intervals_ns)
        cause = f"that is no multiple of {built}" if built else "its handler builds none"
        return f"has no bars of {interval_ns / SECOND:g} s: {cause}"


class Closed(Struct, array_like=True, frozen=True, order=True):
    """Every bar of a feed that ends by `through_ns` is final. Once a replay has `ended`, so is any other."""

    through_ns: int = 0
    ended: bool = False
