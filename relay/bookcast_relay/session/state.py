"""A session is a set of cursors into shared logs."""

import sys
from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Final, NamedTuple

from bookcast_core.auth.grants import Grant
from bookcast_core.freshness import ClockBound
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.wire import CloseReason, Record
from bookcast_core.tape.cursor import Cursor
from bookcast_core.tape.events import PhaseMark, TradeMark
from bookcast_core.tape.phases import PhaseSplicer
from bookcast_core.tape.splice import Splicer
from bookcast_relay.chores import Chore
from bookcast_relay.fanout.proof import Proof
from bookcast_relay.session.demands import Demand, Demands
from bookcast_relay.session.window import Window

if TYPE_CHECKING:
    from bookcast_relay.fanout.channel import Channel, SweepSpan, View

_CURSOR_BYTES: Final = 400  # apart from its texts


class Close(Exception):
    """The session must end."""

    def __init__(self, reason: CloseReason, detail: str, retry_ms: int = 0) -> None:
        super().__init__(detail)
        self.reason = reason
        self.retry_ms = retry_ms


@dataclass(eq=False, slots=True)
class Interest:
    """All of a session's subscriptions to one pattern. Many cost its instruments no more than one."""

    session: "Session"
    pattern: str  # canonical
    key: int  # among an attachment's demands
    demands: Demands | None = None  # of its subscriptions
    applied: Demand | None = None  # what its instruments were last given
    matches: int = 0
    counted_version: int = -1  # of the directory, when `matches` was counted


class Subscription(NamedTuple):
    interest: Interest
    key: int  # among its interest's demands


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
        "demands",
        "event_seq",
        "floor_phase",
        "floor_seq",
        "floor_trade",
        "opened",
        "phase_splicer",
        "place",
        "resumed",
        "session",
        "span",
        "spec",
        "splice_due_ns",
        "splicer",
        "state_seq",
        "synced",
        "view",
    )

    def __init__(self, session: "Session", channel: "Channel", demands: Demands) -> None:
        self.session = session
        self.channel = channel
        self.demands = demands  # of the interests that select it
        self.spec = demands.total.spec
        self.place = Place.PARKED
        self.span: SweepSpan | None = None  # of its channel, while it is swept
        self.view: View | None = None  # while it is swept with one
        self.opened = False  # the client has been told the id and the spec
        self.bars_sent = False  # and the bars from before its place in the events
        self.synced = False  # and that the header's freshness now applies to it
        self.state_seq: int | None = None
        self.event_seq: int | None = None
        self.resumed: Cursor | None = None  # kept until its place in the events is found
        self.splicer: Splicer | None = None  # while it looks for its last trade in this epoch
        self.phase_splicer: PhaseSplicer | None = None  # and for its last phase
        self.splice_due_ns: int | None = None  # when to look again, if no event comes first
        self.floor_seq = 0  # what the client had from another relay
        self.floor_trade: TradeMark | None = None
        self.floor_phase: PhaseMark | None = None

    def void(self) -> None:
        """The relay cannot vouch for the client's book, so it needs a snapshot."""
        self.state_seq, self.synced = None, False

    def is_splicing(self) -> bool:
        """Its events are then sent only by catch-ups, which look at each."""
        return bool(self.splicer or self.phase_splicer)

    def stop_splicing(self) -> None:
        self.splicer = self.phase_splicer = self.splice_due_ns = None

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


class Cursors:
    """Those that have been restated and not yet used, by canonical name."""

    __slots__ = ("_by_key", "bytes")

    def __init__(self) -> None:
        self._by_key: dict[str, Cursor] = {}
        self.bytes = 0

    def __len__(self) -> int:
        return len(self._by_key)

    def put(self, key: str, cursor: Cursor) -> None:
        self.pop(key)
        self._by_key[key] = cursor
        self.bytes += _size(key, cursor)

    def pop(self, key: str) -> Cursor | None:
        if cursor := self._by_key.pop(key, None):
            self.bytes -= _size(key, cursor)
        return cursor

    def keys(self) -> list[str]:
        return list(self._by_key)


def _size(key: str, cursor: Cursor) -> int:
    texts = key, cursor.epoch, cursor.trade and cursor.trade.id, cursor.phase and cursor.phase.phase
    return _CURSOR_BYTES + sum(map(sys.getsizeof, texts))


class Session:
    __slots__ = (
        "arrivals",
        "attachments",
        "backlogs",
        "clock",
        "closed",
        "conflated_updates",
        "covered",
        "cursors",
        "feeds_behind",
        "grant",
        "heard_ns",
        "heartbeat_ns",
        "inbox",
        "inbox_bytes",
        "interests",
        "intervals",
        "name",
        "opened_ns",
        "outbox",
        "own_globs",
        "paused",
        "pauses",
        "peer",
        "resyncs",
        "sdk",
        "sent_ns",
        "shared_globs",
        "subscriptions",
        "task",
        "unconfirmed",
        "undecoded",
        "unread_since_ns",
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
        self.unread_since_ns: int | None = None  # when the oldest event that its application has yet to take arrived
        self.outbox: list[bytes] = [b""]  # the first place is the header's
        self.undecoded: deque[bytes] = deque()  # messages, of which the first is being read
        self.inbox: deque[tuple[Record, int]] = deque()  # requests that have been checked, with their sizes
        self.inbox_bytes = 0  # of both
        self.task: Chore | None = None  # serving its requests; it is not caught up until that is done
        self.paused = False
        self.pauses = 0
        self.closed = False  # it is then paused too, and may stay in the sweep for a few turns
        self.intervals: dict[int, int] = {}  # how many timed views of each it is swept with
        self.covered: tuple[int, Proof] = 0, ()  # when to look again at how current those views are, and the answer
        self.subscriptions: dict[int, Subscription] = {}
        self.interests: dict[str, Interest] = {}  # by pattern
        self.shared_globs = 0  # how many of those are in the directory's index
        self.own_globs: PatternIndex[Interest] | None = None  # the rest
        self.arrivals: dict[str, None] = {}  # listings that have yet to be matched against its own globs
        self.unconfirmed: dict[int, None] = {}  # subscriptions, by number
        self.attachments: dict[str, Attachment] = {}  # by canonical name
        self.cursors = Cursors()
        self.backlogs: deque[Backlog] = deque()
        self.feeds_behind: set[int] = set()  # by number: all that those backlogs can hold instruments of
        self.conflated_updates = 0
        self.resyncs = 0
