"""A session is a set of cursors into shared logs."""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from bookcast_core.auth.grants import Grant
from bookcast_core.freshness import ClockBound
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.records import PhaseMark, TradeMark
from bookcast_core.tape.phases import PhaseSplicer
from bookcast_core.tape.resume import Cursor, Resumption
from bookcast_relay.chores import Chore
from bookcast_relay.fanout.channel import Channel, Listing, SweepSpan, View
from bookcast_relay.fanout.proof import Proof
from bookcast_relay.session.cursors import Cursors
from bookcast_relay.session.demands import Demand, Demands
from bookcast_relay.session.inbox import QueuedRequest
from bookcast_relay.session.window import Window

SessionChannel = Channel["Session", "Attachment"]
SessionListing = Listing["Session", "Attachment"]
SessionView = View["Session", "Attachment"]
Outboxes = dict["Session", list[bytes]]


@dataclass(eq=False, slots=True)
class Interest:
    """All of a session's subscriptions to one pattern, merged so that many cost an instrument no more than one."""

    session: "Session"
    pattern: str  # This is in canonical form.
    key: int  # This identifies the interest in each attachment's `demands`.
    demands: Demands | None = None  # This has an entry for each of its subscriptions.
    applied: Demand | None = None  # Its instruments were last given this demand.
    matches: int = 0
    counted_version: int = -1  # The directory had this version when `matches` was counted.


class Subscription(NamedTuple):
    interest: Interest
    key: int  # This identifies the subscription in its interest's `demands`.


class Place(Enum):
    SWEPT = auto()  # It gets each sweep. Its cursors are not updated, since they are at the heads of the logs.
    QUEUED = auto()  # It is waiting for its turn to catch up.
    PARKED = auto()  # It is waiting for the relay's own book to be sound, or to be as new as the client's.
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

    def __init__(self, session: "Session", channel: SessionChannel, demands: Demands) -> None:
        self.session = session
        self.channel = channel
        self.demands = demands  # of the interests that select it
        self.spec = demands.total.spec
        self.place = Place.PARKED
        self.span: SweepSpan | None = None  # of its channel, while it is swept
        self.view: SessionView | None = None  # while it is swept with one
        self.opened = False  # the client has been told the id and the spec
        self.bars_sent = False  # and the bars from before its place in the events
        self.synced = False  # and that the header's freshness now applies to it
        self.state_seq: int | None = None
        self.event_seq: int | None = None
        self.resumed: Cursor | None = None  # kept until its place in the events is found
        self.splicer: Resumption | None = None  # It is looking for its last trade in this epoch.
        self.phase_splicer: PhaseSplicer | None = None  # It is looking for its last phase.
        self.splice_due_ns: int | None = None  # when to look again, if no event comes first
        self.floor_seq = 0  # what the client had from another relay
        self.floor_trade: TradeMark | None = None
        self.floor_phase: PhaseMark | None = None

    def join_sweep(self) -> None:
        """Call it when the attachment has caught up with the heads of the logs."""
        session, channel, spec = self.session, self.channel, self.spec
        self.place, self.span = Place.SWEPT, channel.span
        if self.phase_splicer and not spec.trades:
            channel.phase_splicing[self] = None
        elif self.event_seq is None or self.is_splicing():
            channel.splicing[self] = session
        else:
            (channel.trades if spec.trades else channel.phases)[session] = session.outbox
        if spec.bars and self.has_every_event():
            channel.bars[session], channel.listing.with_bars[channel] = session.outbox, None
        if spec.books and (spec.view_depth or spec.interval_ns):
            self.view = channel.view_for(spec.view_depth, spec.interval_ns)
            self.view.members[session] = session.outbox
        elif spec.books:
            channel.stream[session] = session.outbox

    def note_place(self) -> None:
        """Writes down where the sweep has brought it."""
        instrument, cut_seq = self.channel.instrument, self.span.last_event_seq if self.span else None
        if self.event_seq is not None and not self.is_splicing():
            self.event_seq = max(self.event_seq, instrument.events.head if cut_seq is None else cut_seq)
        if cut_seq is not None:
            self.void()
        elif self.spec.books:
            # Reading the log's head also ends an entry of the log just there.
            self.state_seq = max(self.state_seq or 0, self.view.seq if self.view else instrument.states.head)

    def leave_sweep(self) -> None:
        """This is safe even if it had only half joined."""
        channel, view = self.channel, self.view
        channel.drop(self.session, self)
        if view:
            view.members.pop(self.session, None)
            if not view.members and self.span is channel.span:
                channel.views.pop((view.depth, view.interval_ns), None)
        self.place, self.span, self.view = Place.PARKED, None, None

    def void(self) -> None:
        """The relay cannot vouch for the client's book, so it needs a snapshot."""
        self.state_seq, self.synced = None, False

    def is_splicing(self) -> bool:
        """While this is true, the attachment gets events only from catch-ups, which examine each one."""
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

    turn: Proof  # This was the relay's proof then. It is a new object each turn, so it identifies the turn.
    proof: Proof
    attachments: deque[Attachment]
    ordered: bool = False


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
        self.inbox: deque[QueuedRequest] = deque()
        self.inbox_bytes = 0  # What `undecoded` and `inbox` hold together.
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
