"""The interface of a venue adapter. An adapter only translates messages; `recovery` acts on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, Final, Literal, NamedTuple

from bookcast_core.book.replica import BookState
from bookcast_handler.publish.conversion import TextLevels
from bookcast_handler.publish.writer import Side


class Unit(Enum):
    """What one sequence covers."""

    SYMBOL = "symbol"
    CONNECTION = "connection"
    SESSION = "session"
    NONE = "no sequence"


class Increment(Enum):
    """How an update names the one before it."""

    RANGE = "first = previous last + 1"
    CHAIN = "previous = previous last"
    COUNT = "next = first + count of messages"
    CHECKSUM = "a checksum instead"


class Restart(Enum):
    """When the numbering starts again."""

    NEVER = "never"
    EACH_SUBSCRIPTION = "each subscription"
    NEW_SESSION = "under a new session id"
    NEW_SESSION_OR_FALL = "under a new session id, or with a lower number at a later time"


class Alignment(Enum):
    """How a snapshot says where it stands in the stream."""

    FETCHED = "fetched apart, with the last number that it includes"
    FETCHED_NEXT = "fetched apart, with the first number that it lacks"
    IN_STREAM = "in the stream, by position"


@dataclass(frozen=True, slots=True)
class Sequencing:
    unit: Unit
    increment: Increment
    restart: Restart
    heartbeat_has_sequence: bool
    retransmission: bool
    alignment: Alignment


Verifier = Callable[[BookState], bool]


@dataclass(slots=True)
class Snapshot:
    symbol: str
    bids: TextLevels
    asks: TextLevels
    ts_event: int | None = None
    last: int = 0
    depth: int | None = None  # the venue keeps this many levels a side and sends no delete for the rest
    bounded: bool = False  # the venue may have levels beyond these, and will not send them until they change
    verify: Verifier | None = None


@dataclass(slots=True)
class Update:
    symbol: str
    bids: TextLevels
    asks: TextLevels
    ts_event: int | None = None
    first: int = 0
    last: int = 0
    previous: int = 0
    verify: Verifier | None = None


@dataclass(slots=True)
class Print:
    """A trade, as the venue reported it."""

    symbol: str
    id: int | str  # an integer where ids are consecutive
    price: str
    size: str
    side: Side | None
    ts_event: int
    resent: bool = False  # history that comes with a subscription


@dataclass(slots=True)
class Listing:
    symbol: str
    tick: str | None = None
    lot: str | None = None
    trading: bool | None = None  # None if the venue does not say


@dataclass(slots=True)
class Interruption:
    """The venue has stopped sending this book."""

    symbol: str
    reason: str


@dataclass(slots=True)
class Garbled(Interruption):
    """Takes the place of one unreadable message in a frame, so that the frame's other symbols are unharmed."""

    books: bool = True  # False if it was a trade


Message = Snapshot | Update | Print | Listing | Interruption


class Heartbeat:
    """A heartbeat from the venue, or its answer to `Access.probe`."""


class Farewell:
    """The venue will soon close this connection."""


@dataclass(slots=True)
class Position:
    """The frame's number, at a venue that numbers a whole connection. It must come first in `Decoded`."""

    number: int


@dataclass(slots=True)
class Refusal:
    """The venue turned a request down."""

    reason: str


Signal = Heartbeat | Farewell | Position | Refusal  # about the connection, not about a symbol
Decoded = Sequence[Message | Signal]
Channel = Literal["book", "trades"]
CHANNELS: Final[tuple[Channel, ...]] = ("book", "trades")


class Unreadable(ValueError):
    """A message cannot be read. It says what the message was about, so that only that is resynced."""

    def __init__(self, cause: object, symbol: str | None = None, *, books: bool = True) -> None:
        super().__init__(cause)
        self.cause = cause
        self.symbol = symbol  # None if it could have been for any symbol
        self.books = books  # False if it held only trades


class Rate(NamedTuple):
    limit: int
    window_ns: int


class Request(NamedTuple):
    """A GET from the venue's REST interface."""

    path: str
    query: Mapping[str, str | int]
    weight: int = 1


@dataclass(frozen=True, slots=True)
class Access:
    """Where a venue is, and its limits as it states them. The handler keeps a margin below each rate."""

    stream_url: str
    rest_url: str
    routes: Mapping[str, tuple[Channel, ...]]  # each path under `stream_url`, and what it carries
    symbols_per_connection: int
    symbols_per_message: int
    messages: Rate
    connections: Rate
    weight: Rate  # of REST requests
    heartbeat_ns: int
    probe: str | None = None  # sent every `heartbeat_ns`, to draw a heartbeat
    greeting: tuple[str, ...] = ()  # sent first on each connection
    lifetime_ns: int | None = None  # the venue closes a connection of this age
    quiet_probe_ns: int | None = None  # a quiet connection is sent `probe` this often, or a WebSocket ping without one

    def quiet_ns(self, connections: int) -> int:
        """The longest that a healthy connection goes without a frame.

        A venue may count pings among an address's messages, so they are used only while they fit half of that rate.
        """
        if not self.quiet_probe_ns:
            return self.heartbeat_ns
        pings_fit = 2 * connections * self.messages.window_ns <= self.messages.limit * self.quiet_probe_ns
        return self.quiet_probe_ns if self.probe or pings_fit else self.heartbeat_ns


class Adapter(ABC):
    """Translates one venue's protocol. Each connection has its own. Unreadable input raises ValueError."""

    sequencing: ClassVar[Sequencing]
    access: ClassVar[Access]

    @abstractmethod
    def frame(self, data: str) -> Decoded: ...

    @abstractmethod
    def subscription(self, channel: Channel, symbols: Sequence[str], *, wanted: bool) -> str:
        """Returns the message that subscribes to the symbols, or that unsubscribes if not `wanted`."""

    @abstractmethod
    def listing_request(self) -> Request: ...

    @abstractmethod
    def listings(self, data: str) -> tuple[list[Listing], Request | None]:
        """Returns a page of the venue's symbols, and the request for the next page if there is one."""

    def snapshot_requests(self, symbol: str) -> list[Request]:
        """Returns the possible requests for a snapshot, deepest first, if the venue serves them by REST."""
        return []

    def snapshot(self, symbol: str, data: str) -> list[Message]:
        return []

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        """Returns the request for `since` and the trades after it, or None if the venue keeps no history."""
        return None

    def history(self, symbol: str, data: str) -> list[Print]:
        """Returns the trades in a reply to `history_request`, oldest first."""
        return []
