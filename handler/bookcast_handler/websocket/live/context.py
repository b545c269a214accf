"""The state that the parts of a live source share."""

import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from bookcast_handler.venue import Access, Adapter
from bookcast_handler.websocket.journal import JournaledMarket, JournalWriter
from bookcast_handler.websocket.live.budget import Budget, backoff_ns
from bookcast_handler.websocket.live.liveness import LeastDelay
from bookcast_handler.websocket.live.ports import Input, Transport
from bookcast_handler.websocket.market import Market

_SHARE: Final = 0.8
_MESSAGE_SHARE: Final = 0.5  # probes and pongs count too, and TCP can bunch what was paced


@dataclass(slots=True)
class LiveCounters:
    frames: int = 0
    late: int = 0  # messages a second or more slower than the least_delay
    reconnects: int = 0  # connections lost, or never made
    handovers: int = 0  # connections replaced with nothing lost
    resubscriptions: int = 0
    stalled_books: int = 0  # depth stopped, or stayed crossed, on a healthy connection
    refusals: int = 0  # requests on the stream that the venue turned down
    rest_requests: int = 0
    rest_failures: int = 0
    rate_limited: int = 0  # times that the venue said to wait


class Context:
    def __init__(
        self,
        transport: Transport,
        market: Market,
        venue: type[Adapter],
        access: Access,
        jitter: random.Random,
        notes: JournalWriter | None,
    ) -> None:
        self.transport = transport
        self.market = market  # only read this; make changes through `journaled`, so that they are recorded
        self.journaled = JournaledMarket(market, venue, notes)
        self.adapter = venue()  # for work that is not tied to one connection
        self.access = access
        self.counters = LiveCounters()
        self.messages = Budget(access.messages, _MESSAGE_SHARE)
        self.connections = Budget(access.connections, _SHARE)
        self.least_delay = LeastDelay()
        self.receivers: dict[int, Callable[[Input], None]] = {}  # by the id of a socket or request
        self.quiet_ns = access.quiet_ns(0)
        self.now_ns = 0
        self.read_ns = 0  # input is processed up to this time; silence is measured to it, so a backlog is not silence
        self.wall_ns = 0
        self.weight = Budget(access.weight, _SHARE)
        self._jitter = jitter
        self._ids = itertools.count(1)

    def expect(self, receiver: Callable[[Input], None]) -> int:
        new_id = next(self._ids)
        self.receivers[new_id] = receiver
        return new_id

    def retry_at(self, failures: int) -> int:
        return self.now_ns + backoff_ns(failures, self._jitter)
