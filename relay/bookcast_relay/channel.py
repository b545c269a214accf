"""An instrument at the relay, and who is swept with it. Nothing here runs per update per session."""

from bookcast_core import kinds
from bookcast_core.book import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.subscription import fold
from bookcast_core.wire import pack
from bookcast_relay.deltas import NetDeltas
from bookcast_relay.session import Attachment, Place, Session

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
        if self.depth is None:
            chunk = channel.deltas.after(self.seq) if self.seq < book.seq else b""
            chunk += book.digest_record() if self.restate else b""
        else:
            content = book.levels.top(self.depth), book.fields, book.scale
            chunk = book.snapshot(self.depth) if content != self.content or self.restate else b""
            self.content = content
        self.seq, self.restate = book.seq, False
        if chunk:
            deliver(channel.prefix + chunk, self.members, to_send)


class Channel:
    __slots__ = (
        "ahead",
        "attachments",
        "bars",
        "deltas",
        "feed",
        "instrument",
        "key",
        "phases",
        "prefix",
        "splicing",
        "stream",
        "trades",
        "views",
    )

    def __init__(self, feed: Feed[Replica], instrument: Instrument[Replica], prefix: bytes) -> None:
        self.feed = feed
        self.instrument = instrument
        self.key = fold(instrument.name)
        self.prefix = prefix  # says which feed the records are from, where there can be several
        self.deltas = NetDeltas(instrument)
        self.attachments: dict[Attachment, None] = {}
        self.stream: Outboxes = {}  # every state record
        self.trades: Outboxes = {}  # every event
        self.phases: Outboxes = {}  # only phase changes
        self.bars: Outboxes = {}  # those of `trades` who are also told when bars have closed
        self.views: dict[tuple[int | None, int], View] = {}
        self.splicing: dict[Attachment, None] = {}  # swept, but still looking for their place in the tape
        self.ahead: list[Attachment] = []  # parked until the book reaches theirs

    def note_digest(self) -> None:
        self.deltas.release_if_unused()
        for view in self.views.values():
            view.restate = True

    def sweep_state(self, records: list[bytes], to_send: Outboxes) -> None:
        if self.stream:
            deliver(self.prefix + b"".join(records), self.stream, to_send)
        if self.views:
            status_seq = self.instrument.book.status_seq
            for view in self.views.values():
                if not view.interval_ns or status_seq > view.seq:
                    view.publish(to_send)

    def sweep_events(self, events: list[tuple[int, bytes]], to_send: Outboxes) -> None:
        if self.trades:
            deliver(self.prefix + b"".join([data for _, data in events]), self.trades, to_send)
        if self.phases and (phases := [data for kind, data in events if kind == kinds.PHASE]):
            deliver(self.prefix + b"".join(phases), self.phases, to_send)

    def closed_record(self) -> bytes:
        return pack([kinds.CLOSED, self.instrument.id, *self.feed.bars_closed])

    def sweep_closed(self, to_send: Outboxes) -> None:
        if self.bars:
            deliver(self.prefix + self.closed_record(), self.bars, to_send)

    def join(self, attachment: Attachment) -> View | None:
        """The attachment has caught up with the heads of the logs. Returns the view that it joins, if any."""
        session, want = attachment.session, attachment.want
        attachment.place = Place.SWEPT
        if attachment.event_seq is None or attachment.splicer:
            self.splicing[attachment] = None
        else:
            (self.trades if want.trades else self.phases)[session] = session.outbox
        if want.bars and attachment.has_every_event():
            self.bars[session] = session.outbox
        if not want.books:
            return None
        key = want.view_depth, want.interval_ns
        if key == (None, 0):
            self.stream[session] = session.outbox
            return None
        view = self.views.get(key)
        if view is None:
            view = self.views[key] = View(self, *key)
        elif view.seq != self.instrument.book.seq:
            view.content = None  # the newcomer's differs, so even a return to the old top must be sent
        view.members[session] = session.outbox
        return view

    def leave(self, attachment: Attachment) -> None:
        """Take the attachment out of the sweep, and write down where it had got to."""
        if attachment.place is not Place.SWEPT:
            return
        session, want = attachment.session, attachment.want
        attachment.place = Place.PARKED
        self.bars.pop(session, None)
        if attachment.event_seq is None or attachment.splicer:
            del self.splicing[attachment]
        else:
            del (self.trades if want.trades else self.phases)[session]
            attachment.event_seq = max(attachment.event_seq, self.instrument.events.head)
        if not want.books:
            return
        key = want.view_depth, want.interval_ns
        if key == (None, 0):
            del self.stream[session]
            reached = self.instrument.states.head  # which ends an entry of the log just there
        else:
            view = self.views[key]
            reached = view.seq
            del view.members[session]
            if not view.members:
                del self.views[key]
        attachment.state_seq = max(attachment.state_seq or 0, reached)
