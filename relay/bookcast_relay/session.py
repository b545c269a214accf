"""A session is a set of cursors into shared logs."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, NamedTuple

from bookcast_core.cursor import Cursor
from bookcast_core.events import TradeMark
from bookcast_core.freshness import ClockBound
from bookcast_core.grants import Grant
from bookcast_core.splice import Splicer
from bookcast_core.subscription import Want
from bookcast_core.wire import CloseReason, Record
from bookcast_relay.window import Window

if TYPE_CHECKING:
    from bookcast_relay.channel import Channel

Proof = tuple[int | None, ...]  # per feed, the relay's time up to which it is current


def older(proof: Proof, other: Proof) -> Proof:
    """`other` may be from before some feeds appeared."""
    pairs = zip(proof, other + (None,) * len(proof))
    return tuple(None if now is None or then is None else min(now, then) for now, then in pairs)


class Close(Exception):
    """The session must end."""

    def __init__(self, reason: CloseReason, detail: str, retry_ms: int = 0) -> None:
        super().__init__(detail)
        self.reason = reason
        self.retry_ms = retry_ms


class Subscription(NamedTuple):
    id: int
    pattern: str  # folded
    want: Want
    since_ns: int  # when the application asked, however long it then took to connect


class Place(Enum):
    SWEPT = auto()  # gets each sweep; its cursors are the heads of the logs, and are not kept up
    QUEUED = auto()  # waits for its turn to catch up
    PARKED = auto()  # waits for the relay's own copy to be sound, or to reach the client's
    GONE = auto()


class Attachment:
    """One session's interest in one instrument."""

    __slots__ = (
        "bars_sent",
        "channel",
        "event_seq",
        "floor_seq",
        "floor_trade",
        "opened",
        "place",
        "resumed",
        "session",
        "splice_due_ns",
        "splicer",
        "state_seq",
        "subscriptions",
        "synced",
        "want",
    )

    def __init__(self, session: "Session", channel: "Channel", subscription: Subscription) -> None:
        self.session = session
        self.channel = channel
        self.subscriptions: tuple[Subscription, ...] = (subscription,)
        self.want = subscription.want
        self.place = Place.PARKED
        self.opened = False  # the client has been told the id and the want
        self.bars_sent = False  # and the bars from before its place in the events
        self.synced = False  # and that the header's freshness now applies to it
        self.state_seq: int | None = None
        self.event_seq: int | None = None
        self.resumed: Cursor | None = None  # kept until its place in the events is found
        self.splicer: Splicer | None = None  # while it looks for its last trade in this epoch
        self.splice_due_ns: int | None = None  # when to look again, if no event comes first
        self.floor_seq = 0  # what the client had from another relay
        self.floor_trade: TradeMark | None = None

    def is_ahead(self) -> bool:
        return self.floor_seq > self.channel.instrument.book.seq

    def has_every_event(self) -> bool:
        return self.event_seq is not None and self.event_seq >= self.channel.instrument.events.head


@dataclass(slots=True)
class Backlog:
    """Attachments that left the sweep together, and are current up to `proof`."""

    turn: Proof  # the relay's own proof then, which is a new object each turn
    proof: Proof
    attachments: deque[Attachment]
    ordered: bool = False


class Session:
    __slots__ = (
        "attachments",
        "backlogs",
        "clock",
        "conflated_updates",
        "cursors",
        "grant",
        "heard_ns",
        "heartbeat_ns",
        "inbox",
        "intervals",
        "name",
        "opened_ns",
        "outbox",
        "paused",
        "peer",
        "resyncs",
        "sdk",
        "sent_ns",
        "subscriptions",
        "unconfirmed",
        "window",
    )

    def __init__(
        self, peer: bytes, grant: Grant, name: str, sdk: str, heartbeat_ns: int, clock: ClockBound, window: Window
    ) -> None:
        self.peer = peer
        self.grant = grant
        self.name = name
        self.sdk = sdk
        self.heartbeat_ns = heartbeat_ns
        self.clock = clock
        self.window = window
        self.opened_ns = self.heard_ns = self.sent_ns = 0
        self.outbox: list[bytes] = [b""]  # the first place is the header's
        self.inbox: deque[Record] = deque()
        self.paused = False
        self.intervals: set[int] = set()  # of the timed views that it has, or had
        self.subscriptions: dict[int, Subscription] = {}
        self.unconfirmed: list[Subscription] = []  # made before there was a directory to match against
        self.attachments: dict[str, Attachment] = {}  # by folded name
        self.cursors: dict[str, Cursor] = {}  # restated, and not yet used
        self.backlogs: deque[Backlog] = deque()
        self.conflated_updates = 0
        self.resyncs = 0
