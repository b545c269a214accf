"""What a node is asked, by sessions, followers and operators. None of them is trusted."""

from collections.abc import Iterator
from typing import Annotated, Final

from msgspec import Meta, Struct

from bookcast_core.protocol import kinds, wire
from bookcast_core.protocol.records import PhaseMark, Record, RecordReader, Seq, Time, TradeMark
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import VERSION, RawRecord
from bookcast_core.tape.bars import BarInterval

FEEDS_MAX: Final = 256  # One upstream may offer this many.

Id = Annotated[str, Meta(max_length=200)]  # It names a node or an epoch.

_VERSIONED: Final = frozenset((kinds.HELLO, kinds.POLL, kinds.DRAIN, kinds.INSPECT, kinds.SYMBOLS))
_WITH_MAPS: Final = frozenset((kinds.HELLO, kinds.POLL, kinds.SUBSCRIBE, kinds.CURSOR))


class OtherVersion(Record):
    """Stands for a request in another version of the protocol, whatever its shape."""

    version: int

    def refusal(self) -> str:
        ours = f"this node speaks version {VERSION}"
        return f"protocol version mismatch: {ours}, and was addressed in version {self.version}"


class Greeting(Struct):
    name: str = ""
    sdk: str = ""
    heartbeat_ns: int = 0
    token: str | None = None


class Hello(Record, tag=kinds.HELLO):
    version: int
    asked_ns: Time
    greeting: Greeting


class SessionRequest(Record):
    """It may come only after a hello."""


class Timing(Struct, array_like=True):
    """How old the data was when the client read it."""

    newest_ns: Time
    worst_ns: Time
    conflated: bool


class Ack(SessionRequest, tag=kinds.ACK):
    seq: int
    asked_ns: Time
    away_ns: int
    timing: Timing | None = None
    unread_ns: Time | None = None


class Goodbye(SessionRequest, tag=kinds.CLOSE):
    pass


class CursorFields(Struct):
    epoch: Id
    age_ns: Time
    state_seq: Seq | None = None
    whole: bool = False
    event_seq: Seq | None = None
    trades: bool = False
    trade: TradeMark | None = None
    phase: PhaseMark | None = None


class Restate(SessionRequest, tag=kinds.CURSOR):
    name: str
    cursor: CursorFields


class Subscribe(SessionRequest, tag=kinds.SUBSCRIBE):
    number: int
    pattern: str
    spec: SubscriptionSpec
    age_ns: Time


class Unsubscribe(SessionRequest, tag=kinds.UNSUBSCRIBE):
    number: int


class Resync(SessionRequest, tag=kinds.RESYNC):
    name: str


class ListQuery(SessionRequest, tag=kinds.LIST):
    query: int
    pattern: str
    after: str


class TradesQuery(SessionRequest, tag=kinds.TRADES):
    query: int
    name: str
    count: Annotated[int, Meta(ge=0)]
    event_seq: int | None


class BarsQuery(SessionRequest, tag=kinds.BARS):
    query: int
    name: str
    interval_ns: BarInterval
    count: Annotated[int, Meta(ge=1)]


class TrunkRequest(Record):
    """Handlers and relays answer it alike."""


class Introduction(Struct, omit_defaults=True):
    """Who a follower is. A client that only asks which feeds are healthy leaves it empty."""

    node: Id | None = None
    name: str | None = None
    address: str | None = None
    following: Annotated[dict[Id, bool], Meta(max_length=FEEDS_MAX)] | None = None


class Poll(TrunkRequest, tag=kinds.POLL):
    version: int
    asked_ns: int
    introduction: Introduction


class PageRequest(TrunkRequest):
    epoch: str
    request_id: int


class ReplayRequest(PageRequest, tag=kinds.REPLAY):
    after_seq: int
    room: int


class Wanted(Struct, array_like=True, gc=False):
    id: int
    event_seq: int | None


class FetchRequest(PageRequest, tag=kinds.FETCH):
    since_ns: int | None
    wanted: list[Wanted]
    room: int


class Drain(TrunkRequest, tag=kinds.DRAIN):
    version: int
    force: bool


class Inspect(TrunkRequest, tag=kinds.INSPECT):
    version: int
    sessions: int


class ChangeSymbols(Record, tag=kinds.SYMBOLS):
    version: int
    added: list[str]
    removed: list[str]


_read: Final = RecordReader(
    *(Hello, Ack, Goodbye, Restate, Subscribe, Unsubscribe, Resync, ListQuery, TradesQuery, BarsQuery),
    *(Poll, ReplayRequest, FetchRequest, Drain, Inspect, ChangeSymbols),
).read


def read_requests(message: bytes) -> Iterator[Record]:
    """Each is decoded only when it is asked for, and raises `Malformed` if it is not the protocol."""
    return map(_read_request, wire.requests(message))


def _read_request(raw: RawRecord) -> Record:
    if raw[0] in _VERSIONED and len(raw) > 1 and type(raw[1]) is int and raw[1] != VERSION:
        return OtherVersion(raw[1])
    return _read([_without_nils(each) for each in raw] if raw[0] in _WITH_MAPS else raw)


def _without_nils(value: object) -> object:
    """In a request's map, nil means the same as a key that is left out."""
    return {key: each for key, each in value.items() if each is not None} if type(value) is dict else value
