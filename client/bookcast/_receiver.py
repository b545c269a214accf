"""Hands each of a relay's records to the part that owns its subject: books, tapes, bars or feeds.

Each call of `apply` is a transaction. If an exception ends it, `roll_back` leaves the mailbox and every tape as they
were before it, so that the cursors say just what the mailbox and the application have.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Final

from bookcast._books.books import Books
from bookcast._books.tracked import Saved, Stream, Tracked
from bookcast._calls.undo import Derived, Journal, undo
from bookcast._connection.errors import BadMessage
from bookcast._connection.feeds import Feeds
from bookcast._mailbox import Mailbox
from bookcast._tape.bars import Bars
from bookcast._tape.tapes import Tapes
from bookcast_core.book.replica import OutOfStep
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.metering.garbage import collect_young
from bookcast_core.protocol import kinds, records
from bookcast_core.protocol.patterns import NameIndex
from bookcast_core.protocol.replies import Expired, FeedRecord, FromFeed, Open, Recent, TapeRecord
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical
from bookcast_core.protocol.wire import Malformed
from bookcast_core.tape.cursor import TapeCursor
from bookcast_core.tape.repeats import Repeats

_OPENINGS_PER_COLLECTION: Final = 256
_NOTHING: Final = SubscriptionSpec(books=False, trades=False)
_CURES: Final = 4  # Instruments' bad records may cost this many new sessions in `_CURES_NS`.
_CURES_NS: Final = 60 * SECOND
_ABOUT_INSTRUMENT: Final = (records.InstrumentRecord, records.BarsClosed)
_STATE_KINDS: Final = frozenset((*range(kinds.FIRST_EVENT), kinds.DIGEST, kinds.SYNC, kinds.EXPIRED))
_TAPE_KINDS: Final = frozenset(
    (*range(kinds.FIRST_EVENT, kinds.FIRST_UNSEQUENCED), kinds.TAPE, kinds.CLOSED, kinds.RECENT)
)


class Receiver:
    def __init__(
        self,
        mailbox: Mailbox,
        clock: Callable[[], int],
        asked_for: Callable[[str], SubscriptionSpec | None],
        send: Callable[[records.Record], None],
        repeats: Repeats | None = None,
    ) -> None:
        self.tracked: dict[str, Tracked] = {}  # By canonical name.
        self.names = Derived(lambda: NameIndex(self.tracked))
        self._journal: Journal = []
        self._books = Books(mailbox, send)
        self._tapes = Tapes(mailbox, self._journal, repeats)
        self.bars = Bars(mailbox, self._tapes, clock, self._journal)
        self.feeds = Feeds(mailbox, clock, self._journal)
        self._mailbox = mailbox
        self._clock = clock
        self._openings = count(1)
        self._asked_for = asked_for
        self._stream: Stream | None = None  # The last records were about this one.
        self._entries_before: int | None = None  # How long the mailbox was when the open transaction began.
        self._applying: Tracked | None = None  # Its book may have changed, and not yet be listed as changed.
        self._saved: dict[Tracked, Saved] = {}
        self._cured_ns = deque([NEVER] * _CURES, _CURES)

    def forget(self, key: str) -> None:
        tracked = self.tracked[key]
        tracked.touch()
        tracked.ask(_NOTHING)
        tracked.stream = None
        for stream in self.feeds.streams.values():
            if stream.by_id.get(tracked.wire_id) is tracked:
                del stream.by_id[tracked.wire_id]
        names = self.names.borrow()
        names.discard(key)
        del self.tracked[key]
        self.names.give_back(names)

    def apply(self, part: Iterable[records.Record], *, first: bool) -> list[records.Record]:
        """Takes the first or a later part of a message. Returns the records that are about no instrument or feed.

        Raises `BadMessage` if the connection should be given up, with the records before the bad one applied.
        """
        others, streams = [], self.feeds.streams
        stream = streams.get(0) if first else self._stream
        changed = self._books.changed = {}
        self._saved, self._applying = {}, None
        self._journal.clear()
        self._entries_before = len(self._mailbox.entries)
        for record in part:
            if type(record) is records.Run or type(record) is records.Delta:
                if not (stream and (tracked := stream.by_id.get(record.id))):
                    continue
                if tracked.spec.every_update or tracked.book_epoch != stream.epoch:
                    self._on_instrument(tracked, record, stream)
                    continue
                try:  # Nearly every record comes this way, so it takes the fewest calls.
                    self._applying = tracked
                    if tracked.replica.apply(record):
                        tracked.touch()
                        changed[tracked] = None
                except OutOfStep as error:
                    self._books.resync(tracked, error)
            elif isinstance(record, Open):
                if stream and not stream.barred:
                    self._open(stream, record)
            elif isinstance(record, _ABOUT_INSTRUMENT):
                if stream and record.id is not None and (tracked := stream.by_id.get(record.id)):
                    self._on_instrument(tracked, record, stream)
            elif isinstance(record, FromFeed):
                if (stream := streams.get(record.number)) is None:
                    raise self._commit_before("records are from a feed that was never announced")
            elif isinstance(record, FeedRecord):
                self.feeds.take(record)
                stream = streams.get(0)
            elif isinstance(record, records.Unreadable):
                self._on_unreadable(record, stream)
            else:
                others.append(record)
        self._stream = stream
        self._commit()
        return others

    def roll_back(self) -> None:
        if self._entries_before is None:
            return
        self._mailbox.truncate(self._entries_before)
        undo(self._journal)
        for tracked in filter(None, (*self._books.changed | self._saved, self._applying)):
            if saved := self._saved.get(tracked):
                tracked.restore(saved)
            else:
                tracked.discard_book()
            tracked.queued = False
            self._mailbox.book_is_due(tracked)
        self._entries_before = None

    def _on_instrument(
        self, tracked: Tracked, record: records.InstrumentRecord | records.BarsClosed, stream: Stream
    ) -> None:
        self._save(tracked)
        try:
            if isinstance(record, records.EventRecord):
                self._tapes.take(tracked, record, stream.origin)
            elif isinstance(record, records.StateRecord):
                self._books.take_state(tracked, record, stream.epoch)
            elif isinstance(record, records.Digest):
                self._books.verify(tracked, record, stream.epoch)
            elif isinstance(record, records.Sync):
                relay = f"relay {self.feeds.relay}: " if self.feeds.relay else ""
                self._books.sync(tracked, stream, None if record.reason is None else relay + record.reason)
            elif isinstance(record, TapeRecord):
                self._tapes.post(tracked, 0, tracked.tape.place(record, stream.epoch))
            elif isinstance(record, records.BarsClosed):
                self._tapes.post(tracked, tracked.replica.seq, tracked.tape.close_bars(record.closed))
            elif isinstance(record, Recent) and self.bars.start(tracked, record):
                self._books.changed[tracked] = None
            elif isinstance(record, Expired):
                message = f"{tracked.name}: the relay no longer has the updates that we missed, and sent a snapshot"
                self._mailbox.notify("cursor_expired", message, tracked.name)
        except OutOfStep as error:
            self._books.resync(tracked, error)
        except Malformed as error:  # A run's steps are checked only when it is split.
            self._on_unreadable(records.Unreadable(str(error), kinds.RUN, record.id), stream)

    def _on_unreadable(self, record: records.Unreadable, stream: Stream | None) -> None:
        """A new session cures a passing fault, and loses nothing. One that keeps coming costs only its instrument."""
        kind = record.kind
        if kind is None or record.id is None or not (kind in _STATE_KINDS or kind in _TAPE_KINDS):
            raise self._commit_before(record.problem)
        if not (stream and (tracked := stream.by_id.get(record.id))):
            return
        self._save(tracked)
        cause = f"relay {self.feeds.relay} sent a malformed record: {record.problem}"
        if kind not in tracked.bad_kinds and self._clock() - self._cured_ns[0] > _CURES_NS:
            self._cured_ns.append(self._clock())
            if kind < kinds.FIRST_UNSEQUENCED or kind == kinds.RECENT:
                tracked.bad_kinds += (kind,)
            self._books.spoil(tracked)
            raise self._commit_before(record.problem)
        if kind in _STATE_KINDS:
            self._books.spoil(tracked, cause)
        else:
            self._tapes.post(tracked, 0, [tracked.tape.gap(cause)])
            tracked.tape.pass_over(record.seq if kind < kinds.FIRST_UNSEQUENCED else None)

    def _commit_before(self, problem: str) -> BadMessage:
        self._commit()
        return BadMessage(problem)

    def _commit(self) -> None:
        self._books.post()
        for tracked in self._books.changed if self.bars.in_use else ():
            if tracked.tape.series:
                self._save(tracked)
                self.bars.post_provisional(tracked)
        self._entries_before = None

    def _save(self, tracked: Tracked) -> None:
        if tracked not in self._saved:
            self._saved[tracked] = tracked.save()

    def _open(self, stream: Stream, record: Open) -> None:
        key = canonical(record.name)
        tracked = self.tracked.get(key)
        if not next(self._openings) % _OPENINGS_PER_COLLECTION:
            collect_young()
        if tracked is None:
            if (asked := self._asked_for(key)) is None:
                return
            names = self.names.borrow()
            names.add(key)
            tracked = self.tracked[key] = Tracked(record.name, asked, asked, TapeCursor(record.name), self._clock)
            self.names.give_back(names)
        self._save(tracked)
        if tracked.spec.every_update and not record.spec.every_update:
            self._mailbox.flush()  # Later trades must not overtake those that wait to be interleaved.
        tracked.spec, tracked.wire_id = record.spec, record.id
        stream.by_id[record.id] = tracked
        if not record.spec.books:
            tracked.replica.leave()
        self._tapes.post(tracked, 0, tracked.tape.follow(trades=record.spec.trades))
        if tracked.stream is stream:  # Until the book is in step again, this stream's proof does not cover it.
            tracked.touch()
            tracked.stream = self.feeds.frozen(stream)
