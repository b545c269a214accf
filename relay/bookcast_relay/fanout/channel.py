"""An instrument at the relay, and who is swept with it. Nothing here runs per update per session."""

from typing import Final

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import pack
from bookcast_relay.catchup.deltas import NetDeltas
from bookcast_relay.session.state import Attachment, Place, Session

_EARLY_VIEWS_MAX: Final = 64

Outboxes = dict[Session, list[bytes]]


def deliver(chunk: bytes, outboxes: Outboxes, to_send: Outboxes) -> None:
    for outbox in outboxes.values():
        outbox.append(chunk)
    to_send |= outboxes


class View:
    """Computed once for all who want the same depth and interval: a top sent whole, or a net delta per interval."""

    __slots__ = ("channel", "content", "depth", "interval_ns", "members", "restate", "seq")

    def __init__(self, channel: "Channel", depth: int | None, interval_ns: int) -> None:
        self.channel = channel
        self.depth = depth
        self.interval_ns = interval_ns
        self.members: Outboxes = {}
        self.seq = channel.instrument.book.seq
        self.content: object = None  # what every member has, if they all have the same
        self.restate = False  # a digest is due

    def publish(self, to_send: Outboxes) -> None:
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


class Listing:
    """The channels of one epoch of one feed."""

    __slots__ = ("channels", "ended_ns", "feed", "number", "prefix", "with_bars")

    def __init__(self, number: int, feed: Feed[Replica]) -> None:
        self.number = number  # the feed's, in this relay
        self.feed = feed
        self.prefix = b""  # says which feed the records are from, where there can be several
        self.channels: dict[int, Channel] = {}  # by id
        self.with_bars: dict[Channel, None] = {}  # those that may have sessions to tell when bars close
        self.ended_ns: int | None = None  # once another epoch has taken over: up to when this one was swept


class SweepSpan:
    """A stretch for which a channel's sweep has been unbroken."""

    __slots__ = ("last_event_seq",)

    def __init__(self) -> None:
        self.last_event_seq: int | None = None  # once it is over: the last event that its sessions were sent


class Channel:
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

    def __init__(self, listing: Listing, instrument: Instrument[Replica]) -> None:
        self.listing = listing
        self.feed = listing.feed
        self.instrument = instrument
        self.key = canonical(instrument.name)
        self.deltas = NetDeltas(instrument)
        self.matched = False  # against the subscriptions from before its listing; until then nobody is caught up
        self.attachments: dict[Attachment, None] = {}
        self.ahead: dict[Attachment, None] = {}  # parked until the book reaches theirs
        self._begin_span()

    def _begin_span(self) -> None:
        self.span = SweepSpan()
        self.stream: Outboxes = {}  # every state record
        self.trades: Outboxes = {}  # every event
        self.phases: Outboxes = {}  # only phase changes
        self.bars: Outboxes = {}  # those of `trades` who are also told when bars have closed
        self.views: dict[tuple[int | None, int], View] = {}
        self.splicing: dict[Attachment, None] = {}  # swept, but still looking for their place in the tape
        self.phase_splicing: dict[Attachment, None] = {}  # or, with no trades, among the phases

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

    def sweep_state(self, records: list[bytes], to_send: Outboxes) -> bool:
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

    def sweep_events(self, events: list[tuple[int, bytes]], to_send: Outboxes) -> None:
        if self.trades:
            deliver(self.listing.prefix + b"".join([data for _, data in events]), self.trades, to_send)
        if self.phases and (phases := [data for kind, data in events if kind == kinds.PHASE]):
            deliver(self.listing.prefix + b"".join(phases), self.phases, to_send)

    def take_splicing(self) -> list[Attachment]:
        """Those who were not sent the events just swept. They must not be told that any later bar has closed."""
        splicing, self.splicing = list(self.splicing), {}
        for attachment in splicing if self.bars else ():
            self.bars.pop(attachment.session, None)
        return splicing

    def take_phase_splicing(self, events: list[tuple[int, bytes]]) -> list[Attachment]:
        """Those who were not sent a phase among the events just swept."""
        if all(kind != kinds.PHASE for kind, _ in events):
            return []
        splicing, self.phase_splicing = list(self.phase_splicing), {}
        return splicing

    def closed_record(self) -> bytes:
        return pack([kinds.CLOSED, self.instrument.id, *self.feed.bars_closed])

    def sweep_closed(self, to_send: Outboxes) -> None:
        deliver(self.listing.prefix + self.closed_record(), self.bars, to_send)

    def join(self, attachment: Attachment) -> None:
        """The attachment has caught up with the heads of the logs."""
        session, spec = attachment.session, attachment.spec
        attachment.place, attachment.span = Place.SWEPT, self.span
        if attachment.phase_splicer and not spec.trades:
            self.phase_splicing[attachment] = None
        elif attachment.event_seq is None or attachment.is_splicing():
            self.splicing[attachment] = None
        else:
            (self.trades if spec.trades else self.phases)[session] = session.outbox
        if spec.bars and attachment.has_every_event():
            self.bars[session], self.listing.with_bars[self] = session.outbox, None
        if not spec.books:
            return
        key = spec.view_depth, spec.interval_ns
        if key == (None, 0):
            self.stream[session] = session.outbox
            return
        view = self.views.get(key)
        if view is None:
            view = self.views[key] = View(self, *key)
        elif view.seq != self.instrument.book.seq:
            view.content = None  # the newcomer's differs, so even a return to the old top must be sent
        attachment.view, view.members[session] = view, session.outbox

    def note_place(self, attachment: Attachment) -> None:
        """Write down where a swept attachment has got to."""
        cut_seq = attachment.span.last_event_seq if attachment.span else None
        if attachment.event_seq is not None and not attachment.is_splicing():
            reached = self.instrument.events.head if cut_seq is None else cut_seq
            attachment.event_seq = max(attachment.event_seq, reached)
        if cut_seq is not None:
            attachment.void()
        elif attachment.spec.books:
            # Reading the log's head also ends an entry of the log just there.
            reached = attachment.view.seq if attachment.view else self.instrument.states.head
            attachment.state_seq = max(attachment.state_seq or 0, reached)

    def drop(self, attachment: Attachment) -> None:
        """Take an attachment out of the sweep, even if it was only half in."""
        session, view = attachment.session, attachment.view
        for outboxes in self.stream, self.trades, self.phases, self.bars:
            outboxes.pop(session, None)
        self.splicing.pop(attachment, None)
        self.phase_splicing.pop(attachment, None)
        if view:
            view.members.pop(session, None)
            if not view.members and attachment.span is self.span:
                self.views.pop((view.depth, view.interval_ns), None)
        attachment.place, attachment.span, attachment.view = Place.PARKED, None, None
