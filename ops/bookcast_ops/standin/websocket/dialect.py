"""What the stand-in must know to speak one venue's protocol."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from bookcast_handler.venue import CHANNELS, Channel, Print, Rate, Update
from bookcast_ops.standin.websocket.model import Level, Product


@dataclass(eq=False)
class Peer:
    """One WebSocket client."""

    path: str
    opened_ns: int
    topics: dict[tuple[Channel, str], str] = field(default_factory=dict)  # the values are topic names
    depths: dict[str, int] = field(default_factory=dict)
    views: dict[str, list[list[Level]]] = field(default_factory=dict)  # the top last sent, where depth is limited
    heartbeats: bool = False
    outbox: deque[str] = field(default_factory=deque)
    outbox_bytes: int = 0
    frames: int = 0
    data_frames: int = 0
    heard: deque[int] = field(default_factory=deque)
    closed: str | None = None


class TopicRequest(NamedTuple):
    wanted: bool
    channel: Channel
    symbol: str
    topic: str = ""
    depth: int | None = None


Products = Mapping[str, Product]
Query = Mapping[str, str]
Response = tuple[list[str], list[TopicRequest]]  # the frames to answer with, and the subscriptions to change


class Dialect(ABC):
    """A request that makes no sense raises LookupError, TypeError, AttributeError or ValueError."""

    symbols: Sequence[str]  # the symbols to simulate when none are given
    stream_path = "/"
    weight: Rate
    messages: Rate | None = None  # the limit on a client's messages, on each connection
    deletes_beyond_depth = True  # a level pushed out of a limited book is sent as deleted
    resent_trades = 0

    def channels(self, path: str) -> Sequence[Channel]:
        """The channels that a WebSocket at this path can carry. There are none if the venue has no such path."""
        return CHANNELS if path == self.stream_path else ()

    def welcome(self, peer: Peer, query: Query) -> Response:
        return [], []

    @abstractmethod
    def hear(self, peer: Peer, request: Any, products: Products, wall_ns: int) -> Response:
        """Handles one message from a client."""

    def snapshot(self, peer: Peer, product: Product) -> str | None:
        return None

    @abstractmethod
    def update(self, peer: Peer, product: Product, update: Update) -> str | None: ...

    @abstractmethod
    def trades(self, peer: Peer, trades: Sequence[Print], *, resent: bool) -> list[str]: ...

    def heartbeat(self, wall_ns: int) -> str:
        """Returns a heartbeat frame, which is sent to the peers that have asked for heartbeats."""
        return ""

    def number(self, frame: str, count: int) -> str | None:
        """Returns the frame with `count` as its sequence number, or None if the venue does not number it."""
        return None

    def weigh(self, path: str, query: Query) -> int:
        return 1

    @abstractmethod
    def answer(self, path: str, query: Query, products: Products) -> str | None:
        """The body of a REST reply, or None for an unknown path."""


def dumps(value: object) -> str:
    return msgspec.json.encode(value).decode()


def iso(ts_ns: int) -> str:
    return f"{datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=ts_ns // 1000):%Y-%m-%dT%H:%M:%S.%fZ}"
