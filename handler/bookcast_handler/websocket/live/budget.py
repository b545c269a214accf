"""Keeps requests and connection attempts within a venue's rate limits."""

import random
from collections import deque
from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_handler.venue import Rate
from bookcast_handler.websocket.live.ports import Input

# These pauses apply when the answer has no Retry-After. 418 is Binance's ban and 403 is Bybit's.
_PAUSE_SECONDS: Final = {429: 60, 418: 600, 403: 600}
_BACKOFF_NS_MIN: Final = 250 * MS
_BACKOFF_NS_MAX: Final = 30 * SECOND


class Budget:
    """Spends at most `share` of a rate in any window."""

    def __init__(self, rate: Rate, share: float) -> None:
        self.limit = max(1, int(rate.limit * share))
        self.paused_until_ns = 0
        self._window_ns = rate.window_ns
        self._spent: deque[tuple[int, int]] = deque()
        self._total = 0

    def available(self, now_ns: int) -> int:
        while self._spent and self._spent[0][0] <= now_ns - self._window_ns:
            self._total -= self._spent.popleft()[1]
        return 0 if now_ns < self.paused_until_ns else self.limit - self._total

    def spend(self, weight: int, now_ns: int) -> bool:
        if self.available(now_ns) < weight:
            return False
        self._spent.append((now_ns, weight))
        self._total += weight
        return True

    def heed(self, answer: Input) -> bool:
        """Pause if the venue's answer asks for that."""
        stated = answer.retry_after.strip()
        if answer.status not in _PAUSE_SECONDS and not (stated and answer.status >= 400):
            return False
        seconds = int(stated) if stated.isdecimal() and len(stated) < 8 else _PAUSE_SECONDS.get(answer.status, 60)
        self.paused_until_ns = max(self.paused_until_ns, answer.arrived_ns + max(1, seconds) * SECOND)
        return True


def backoff_ns(failures: int, jitter: random.Random) -> int:
    ceiling = min(_BACKOFF_NS_MAX, _BACKOFF_NS_MIN << min(failures, 16))
    return jitter.randint(ceiling // 2, ceiling)
