"""The age of data, with no synchronised clocks."""

from typing import Final

MS: Final = 1_000_000
SECOND: Final = 1_000_000_000
FAR_FUTURE: Final = 1 << 62
STALE_AFTER_NS: Final = 1800 * MS  # a client at the default `max_age` of 2 s calls a book stale at this age

_DRIFT_DIVISOR: Final = 5_000  # two clocks may drift apart by 200 parts per million


class ClockBound:
    """Turns a time on the server's clock into the earliest that it can be on the asker's.

    A question leaves at `asked_ns` and is read no later than `answered_ns`, so the offset is at least their
    difference. Any delay only loosens the bound: data can look older than it is, never newer.
    """

    __slots__ = ("_observed_ns", "offset_ns")

    def __init__(self, asked_ns: int, answered_ns: int) -> None:
        self.offset_ns = asked_ns - answered_ns
        self._observed_ns = answered_ns

    def observe(self, asked_ns: int, answered_ns: int) -> None:
        drift_ns = abs(answered_ns - self._observed_ns) // _DRIFT_DIVISOR
        self.offset_ns = max(self.offset_ns - drift_ns, asked_ns - answered_ns)
        self._observed_ns = answered_ns
