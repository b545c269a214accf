"""An instrument at the relay, and who is swept with it. Nothing here runs per update per session.

A channel knows sessions (`S`) and their attachments (`A`) only as keys. Each attachment joins and leaves by itself.
"""

from dataclasses import dataclass, field
from typing import Final, Generic, TypeVar

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarsClosed
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import pack
from bookcast_relay.catchup.deltas import NetDeltas

_EARLY_VIEWS_MAX: Final = 64

S = TypeVar("S")
A = TypeVar("A")
OutboxesOf = dict[S, list[bytes]]


def deliver(chunk: bytes, outboxes: OutboxesOf[S], to_send: OutboxesOf[S]) -> None:
    for outbox in outboxes.values():
        outbox.append(chunk)
    to_send |= outboxes


@dataclass(eq=False, repr=False, slots=True)
class View(Generic[S, A]):
    """Computed once for all who want the same depth and interval: a top sent whole, or a net delta per interval."""

    channel: "Channel[S, A]"
    depth: int | None
    interval_ns: int
    seq: int
    members: OutboxesOf[S] = field(default_factory=dict)
    content: object = None  # Every member has this top. It is None if they may differ.
    restate: bool = False  # A digest is due, so the view is sent even if it has not changed.

    def publish(self, to_send: OutboxesOf[S]) -> None:
        channel = self.channel
        book = channel.instrument.book
        if self.seq == book.seq and not self.restate:
            return
        content = None
        if self.depth is None:
            chunk = channel.deltas.after(self.seq) if self.seq < book.seq else b""
            chunk += book.digest_record() if self.restate else b""
        else:
            content = book.levels.top(self.depth), book.fields, book.scale
            chunk = book.snapshot(self.depth) if content != self.content or self.restate else b""
        if chunk:
            deliver(channel.listing.prefix + chunk, self.members, to_send)
        self.seq, self.content, self.restate = book.seq, content, False


@dataclass(eq=False, repr=False, slots=True)
class Listing(Generic[S, A]):
    """The channels of one epoch of one feed."""

    number: int  # This is the relay's own number for the feed.
    feed: Feed[Replica]
    prefix: bytes = b""  # It says which feed the records are from, if the relay has several.
    channels: "dict[int, Channel[S, A]]" = field(default_factory=dict)  # by id
    with_bars: "dict[Channel[S, A], None]" = field(default_factory=dict)  # These may have sessions that want bars.
    ended_ns: int | None = None  # Once another epoch has taken over, this one had been swept up to then.


@dataclass(eq=False, slots=True)
class SweepSpan:
    """A stretch for which a channel's sweep has been unbroken."""

    last_event_seq: int | None = None  # Once the span is over, this is the last event that its sessions were sent.


@dataclass(eq=False, repr=False, slots=True)
class Channel(Generic[S, A]):
    listing: Listing[S, A]
    instrument: Instrument[Replica]
    feed: Feed[Replica] = field(init=False)
    key: str = field(init=False)
    deltas: NetDeltas = field(init=False)
    matched: bool = False  # Nobody is caught up until all earlier subscriptions have been tried on the new name.
    attachments: dict[A, None] = field(default_factory=dict)
    ahead: dict[A, None] = field(default_factory=dict)  # These wait until the relay's book is as new as theirs.
    span: SweepSpan = field(default_factory=SweepSpan)
    stream: OutboxesOf[S] = field(default_factory=dict)  # These get every state record.
    trades: OutboxesOf[S] = field(default_factory=dict)  # These get every event.
    phases: OutboxesOf[S] = field(default_factory=dict)  # These get only the phases among the events.
    bars: OutboxesOf[S] = field(default_factory=dict)  # These get every event, and are told when bars have closed.
    views: dict[tuple[int | None, int], View[S, A]] = field(default_factory=dict)
    splicing: dict[A, S] = field(default_factory=dict)  # These are still looking for their place in the tape.
    phase_splicing: dict[A, None] = field(default_factory=dict)  # These want no trades, and seek their last phase.

    def __post_init__(self) -> None:
        self.feed = self.listing.feed
        self.key = canonical(self.instrument.name)
        self.deltas = NetDeltas(self.instrument)

    def cut(self, last_event_seq: int) -> None:
        """Stop sweeping everyone at once. Each learns where it had got to when it leaves, however much later."""
        self.span.last_event_seq = last_event_seq
        for view in self.views.values():
            view.members = {}
        self.span = SweepSpan()
        for members in self.stream, self.trades, self.phases, self.bars, self.views, self.splicing, self.phase_splicing:
            members.clear()

    def note_digest(self) -> None:
        self.deltas.release_if_unused()
        for view in self.views.values():
            view.restate = True

    def sweep_state(self, records: list[bytes], to_send: OutboxesOf[S]) -> bool:
        """False if a change of status was due in more timed views than one sweep can afford."""
        if self.stream:
            deliver(self.listing.prefix + b"".join(records), self.stream, to_send)
        early = 0
        if self.views:
            status_seq = self.instrument.book.status_seq
            for view in self.views.values():
                if not view.interval_ns or (status_seq > view.seq and (early := early + 1) <= _EARLY_VIEWS_MAX):
                    view.publish(to_send)
        return early <= _EARLY_VIEWS_MAX

    def sweep_events(self, events: list[tuple[int, bytes]], to_send: OutboxesOf[S]) -> None:
        if self.trades:
            deliver(self.listing.prefix + b"".join([data for _, data in events]), self.trades, to_send)
        if self.phases and (phases := [data for kind, data in events if kind == kinds.PHASE]):
            deliver(self.listing.prefix + b"".join(phases), self.phases, to_send)

    def take_splicing(self) -> list[A]:
        """Removes the attachments that were not sent the events just swept, so no bar closes ahead of its trades."""
        splicing, self.splicing = self.splicing, {}
        for session in splicing.values() if self.bars else ():
            self.bars.pop(session, None)
        return list(splicing)

    def take_phase_splicing(self, events: list[tuple[int, bytes]]) -> list[A]:
        """Removes the attachments that are still splicing phases, if a phase was among the events just swept."""
        if all(kind != kinds.PHASE for kind, _ in events):
            return []
        splicing, self.phase_splicing = list(self.phase_splicing), {}
        return splicing

    def closed_record(self) -> bytes:
        return pack(BarsClosed.of(self.instrument.id, self.feed.bars_closed))

    def sweep_closed(self, to_send: OutboxesOf[S]) -> None:
        deliver(self.listing.prefix + self.closed_record(), self.bars, to_send)

    def view_for(self, depth: int | None, interval_ns: int) -> View[S, A]:
        """The view for a newcomer who has the book as it is now."""
        view = self.views.get((depth, interval_ns))
        if view is None:
            view = self.views[depth, interval_ns] = View(self, depth, interval_ns, self.instrument.book.seq)
        elif view.seq != self.instrument.book.seq:
            view.content = None  # The newcomer's top differs, so even a return to the old one must be sent.
        return view

    def drop(self, session: S, attachment: A) -> None:
        for outboxes in self.stream, self.trades, self.phases, self.bars:
            outboxes.pop(session, None)
        self.splicing.pop(attachment, None)
        self.phase_splicing.pop(attachment, None)
