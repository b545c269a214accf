"""Estimates the present time on a feed's own clock, which is the clock of its `ts_recv`."""

from collections import deque
from typing import Final

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed
from bookcast_core.freshness import SECOND

_SECONDS_REMEMBERED: Final = 16


class Timeline:
    """Covers one epoch. It uses the stamps of new updates, so the recorder's clock need not match the handler's.

    No update arrives before it was stamped, so the least delayed of the recent ones gives the best estimate.
    """

    def __init__(self, feed: Feed[Replica], now_ns: int, guess_ns: int) -> None:
        """`guess_ns` stands for the present until the feed shows better, and is 0 if there is no guess."""
        self._feed = feed
        self._newest_ns = max((each.book.ts_recv for each in feed.instruments), default=0)
        self._offsets: deque[int] = deque(maxlen=_SECONDS_REMEMBERED)  # each second's largest offset
        self._second_ends_ns = 0
        handler_ns = now_ns - feed.clock_offset_ns
        logged = [each.book.ts_recv - each.states.stamps[-1] for each in feed.instruments if each.states.stamps]
        self._first_offset_ns = max(self._newest_ns - handler_ns, min(logged, default=guess_ns - handler_ns))

    def observe(self, ts_recv: int, now_ns: int, *, current: bool) -> None:
        """Takes a new update's stamp. If the feed is not `current`, the stamp cannot evict a better sample."""
        if ts_recv <= self._newest_ns:
            return
        self._newest_ns = ts_recv
        offset_ns = ts_recv - (now_ns - self._feed.clock_offset_ns)
        if current and now_ns >= self._second_ends_ns:
            self._second_ends_ns = now_ns + SECOND
            self._offsets.append(offset_ns)
        elif self._offsets:
            self._offsets[-1] = max(self._offsets[-1], offset_ns)
        else:
            self._first_offset_ns = max(self._first_offset_ns, offset_ns)

    def at(self, local_ns: int) -> int:
        """Converts a time on the recorder's clock to a `ts_recv`."""
        return max(local_ns - self._feed.clock_offset_ns + max(self._offsets, default=self._first_offset_ns), 0)
