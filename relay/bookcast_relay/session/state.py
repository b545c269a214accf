"""A session is a set of cursors into shared logs."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from bookcast_core.auth.grants import Grant
from bookcast_core.freshness import ClockBound
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.records import PhaseMark, TradeMark
from bookcast_core.protocol.subscription import SubscriptionSpec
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


@dataclass(eq=False, repr=False, slots=True)
class Attachment:
    """One session's interest in one instrument. The `floor_` fields are what the client had when it resumed."""

    session: "Session"
    channel: SessionChannel
    demands: Demands  # This has an entry for each interest that selects the instrument.
    spec: SubscriptionSpec
    place: Place = Place.PARKED
    span: SweepSpan | None = None  # This is its channel's span, while it is swept.
    view: SessionView | None = None  # This is set while it is swept with a view.
    opened: bool = False  # The client has been told the instrument's id and the spec.
    bars_sent: bool = False  # The client has been sent the bars from before its place in the events.
    synced: bool = False  # The client has been told that each header's freshness applies to this book.
    state_seq: int | None = None
    event_seq: int | None = None
    resumed: Cursor | None = None  # The client's cursor is kept until its place in the events is found.
    splicer: Resumption | None = None  # This searches a new epoch for the client's last trade.
    phase_splicer: PhaseSplicer | None = None  # This searches a new epoch for the client's last phase.
    splice_due_ns: int | None = None  # The search is tried again then, if no event comes first.
    floor_seq: int = 0
    floor_trade: TradeMark | None = None
    floor_phase: PhaseMark | None = None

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


@dataclass(eq=False, repr=False, slots=True)
class Session:
    peer: bytes
    grant: Grant
    name: str
    sdk: str
    heartbeat_ns: int
    clock: ClockBound
    window: Window
    opened_ns: int = 0
    heard_ns: int = 0
    sent_ns: int = 0
    unread_since_ns: int | None = None  # The oldest event that its application has yet to take arrived then.
    outbox: list[bytes] = field(default_factory=lambda: [b""])  # The first place is kept for the header.
    undecoded: deque[bytes] = field(default_factory=deque)  # The first of these messages is being read.
    inbox: deque[QueuedRequest] = field(default_factory=deque)
    inbox_bytes: int = 0  # This counts `undecoded` and `inbox` together.
    task: Chore | None = None  # This serves its requests. The session is not caught up until it ends.
    paused: bool = False
    pauses: int = 0
    closed: bool = False  # A closed session is paused too, and may stay in the sweep for a few turns.
    intervals: dict[int, int] = field(default_factory=dict)  # This counts its timed views, by interval.
    covered: tuple[int, Proof] = 0, ()  # This caches those views' proof, after the time when it must be redone.
    subscriptions: dict[int, Subscription] = field(default_factory=dict)
    interests: dict[str, Interest] = field(default_factory=dict)  # by pattern
    shared_globs: int = 0  # This many of its globs are in the directory's shared index.
    own_globs: PatternIndex[Interest] | None = None  # Its other globs are here.
    arrivals: dict[str, None] = field(default_factory=dict)  # These new names have yet to be tried on `own_globs`.
    unconfirmed: dict[int, None] = field(default_factory=dict)  # These subscriptions have had no SUBSCRIBED yet.
    attachments: dict[str, Attachment] = field(default_factory=dict)  # by canonical name
    cursors: Cursors = field(default_factory=Cursors)
    backlogs: deque[Backlog] = field(default_factory=deque)
    feeds_behind: set[int] = field(default_factory=set)  # The backlogs hold instruments of only these feeds.
    conflated_updates: int = 0
    resyncs: int = 0
