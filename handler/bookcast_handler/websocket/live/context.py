"""The state that the parts of a live source share, with the budgets that keep it within a venue's rate limits."""

import itertools
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_handler.venue import Access, Adapter, Rate
from bookcast_handler.websocket.journal import JournaledMarket
from bookcast_handler.websocket.live.liveness import LeastDelay
from bookcast_handler.websocket.live.ports import Input, Transport
from bookcast_handler.websocket.market import Market

# These pauses apply when the answer has no Retry-After. 418 is Binance's ban and 403 is Bybit's.
_PAUSE_SECONDS: Final = {429: 60, 418: 600, 403: 600}
_BACKOFF_NS_MIN: Final = 250 * MS
_BACKOFF_NS_MAX: Final = 30 * SECOND
_SHARE: Final = 0.8
_MESSAGE_SHARE: Final = 0.5  # probes and pongs count too, and TCP can bunch what was paced


@dataclass(slots=True)
class LiveCounters:
    frames: int = 0
    late: int = 0  # messages a second or more slower than the fastest
    reconnects: int = 0  # connections lost, or never made
    handovers: int = 0  # connections replaced with nothing lost
    resubscriptions: int = 0
    stalled_books: int = 0  # depth stopped, or stayed crossed, on a healthy connection
    refusals: int = 0  # requests on the stream that the venue turned down
    rest_requests: int = 0
    rest_failures: int = 0
    rate_limited: int = 0  # times that the venue said to wait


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


@dataclass(eq=False)
class Context:
    transport: Transport
    market: Market  # only read this; make changes through `journaled`, so that they are recorded
    journaled: JournaledMarket
    adapter: Adapter  # for work that is not tied to one connection
    access: Access
    _jitter: random.Random

    def __post_init__(self) -> None:
        self.counters = LiveCounters()
        self.messages = Budget(self.access.messages, _MESSAGE_SHARE)
        self.connections = Budget(self.access.connections, _SHARE)
        self.least_delay = LeastDelay()
        self.receivers: dict[int, Callable[[Input], None]] = {}  # by the id of a socket or request
        self.quiet_ns = self.access.quiet_ns(0)
        self.now_ns = 0
        self.read_ns = 0  # input is processed up to this time; silence is measured to it, so a backlog is not silence
        self.wall_ns = 0
        self.weight = Budget(self.access.weight, _SHARE)
        self._ids = itertools.count(1)

    def expect(self, receiver: Callable[[Input], None]) -> int:
        new_id = next(self._ids)
        self.receivers[new_id] = receiver
        return new_id

    def retry_at(self, failures: int) -> int:
        ceiling = min(_BACKOFF_NS_MAX, _BACKOFF_NS_MIN << min(failures, 16))
        return self.now_ns + self._jitter.randint(ceiling // 2, ceiling)
