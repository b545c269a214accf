"""Venues' calendar times as integer nanoseconds."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Final

import msgspec

Milliseconds = Annotated[int, msgspec.Meta(ge=0, le=4_000_000_000_000)]

_EPOCH: Final = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND: Final = timedelta(microseconds=1)


def epoch_ns(moment: datetime) -> int:
    """A time with no zone is UTC."""
    if not 1970 <= moment.year < 2097:
        raise ValueError(f"the time {moment} is out of range")
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND * 1000


def from_count(count: Decimal, unit_ns: int) -> int:
    """A time given as a number of seconds, or of some other unit, since 1970."""
    if not (count.is_finite() and 0 <= count < 4 * 10**18 // unit_ns):
        raise ValueError(f"the time {count!s:.40} is out of range")
    return int(count * unit_ns)
