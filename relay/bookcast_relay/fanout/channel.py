"""An instrument at the relay, and who is swept with it. Nothing here runs per update per session.

A channel knows sessions (`S`) and their attachments (`A`) only as keys. Each attachment joins and leaves by itself.
"""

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


class View(Generic[S, A]):
    """Computed once for all who want the same depth and interval: a top sent whole, or a net delta per interval."""

    __slots__ = ("channel", "content", "depth", "interval_ns", "members", "restate", "seq")

    def __init__(self, channel: "Channel[S, A]", depth: int | None, interval_ns: int) -> None:
        self.channel = channel
        self.depth = depth
        self.interval_ns = interval_ns
        self.members: OutboxesOf[S] = {}
        self.seq = channel.instrument.book.seq
        self.content: object = None  # what every member has, if they all have the same
        self.restate = False  # a digest is due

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


class Listing(Generic[S, A]):
    """The channels of one epoch of one feed."""

    __slots__ = ("channels", "ended_ns", "feed", "number", "prefix", "with_bars")

    def __init__(self, number: int, feed: Feed[Replica]) -> None:
        self.number = number  # the feed's, in this relay
        self.feed = feed
        self.prefix = b""  # says which feed the records are from, where there can be several
        self.channels: dict[int, Channel[S, A]] = {}  # by id
        self.with_bars: dict[Channel[S, A], None] = {}  # those that may have sessions to tell when bars close
        self.ended_ns: int | None = None  # once another epoch has taken over: up to when this one was swept


class SweepSpan:
    """A stretch for which a channel's sweep has been unbroken."""

    __slots__ = ("last_event_seq",)

    def __init__(self) -> None:
        self.last_event_seq: int | None = None  # once it is over: the last event that its sessions were sent


class Channel(Generic[S, A]):
    __slots__ = (
        "ahead",
        "attachments",
        "bars",
        "deltas",
        "feed",
        "instrument",
        "key",
        "listing",
        "matched",
        "phase_splicing",
        "phases",
        "span",
        "splicing",
        "stream",
        "trades",
        "views",
    )

    def __init__(self, listing: Listing[S, A], instrument: Instrument[Replica]) -> None:
        self.listing = listing
        self.feed = listing.feed
        self.instrument = instrument
        self.key = canonical(instrument.name)
        self.deltas = NetDeltas(instrument)
        self.matched = False  # against the subscriptions from before its listing; until then nobody is caught up
        self.attachments: dict[A, None] = {}
        self.ahead: dict[A, None] = {}  # parked until the book reaches theirs
        self._begin_span()

    def _begin_span(self) -> None:
        self.span = SweepSpan()
        self.stream: OutboxesOf[S] = {}  # every state record
        self.trades: OutboxesOf[S] = {}  # every event
        self.phases: OutboxesOf[S] = {}  # only phase changes
        self.bars: OutboxesOf[S] = {}  # those of `trades` who are also told when bars have closed
        self.views: dict[tuple[int | None, int], View[S, A]] = {}
        self.splicing: dict[A, S] = {}  # swept, but still looking for their place in the tape
        self.phase_splicing: dict[A, None] = {}  # or, with no trades, among the phases

    def cut(self, last_event_seq: int) -> None:
        """Stop sweeping everyone at once. Each learns where it had got to when it leaves, however much later."""
        self.span.last_event_seq = last_event_seq
        for view in self.views.values():
            view.members = {}
        self._begin_span()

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
            view = self.views[depth, interval_ns] = View(self, depth, interval_ns)
        elif view.seq != self.instrument.book.seq:
            view.content = None  # The newcomer's top differs, so even a return to the old one must be sent.
        return view

    def drop(self, session: S, attachment: A) -> None:
        for outboxes in self.stream, self.trades, self.phases, self.bars:
            outboxes.pop(session, None)
        self.splicing.pop(attachment, None)
        self.phase_splicing.pop(attachment, None)
