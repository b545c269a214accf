"""Folds a relay's records into instruments, and puts what the application should see in the mailbox.

Each call of `receive` is a transaction. If an exception ends it, `roll_back` leaves the mailbox and every tape as they
were before it, so that the cursors say just what the mailbox and the application have.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, Final

from bookcast._books.book import Proof
from bookcast._books.tracked import Saved, Stream, Tracked
from bookcast._calls.undo import Derived, undo
from bookcast._checks import ABOUT_INSTRUMENT, BadMessage, blame, check_record, parse_feed, parse_opening
from bookcast._mailbox import Mailbox
from bookcast._tape.tapes import Tapes
from bookcast_core.book.replica import OutOfStep, updates_of
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.metering.garbage import collect_young
from bookcast_core.protocol import kinds
from bookcast_core.protocol.patterns import NameIndex
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical
from bookcast_core.protocol.wire import BAD_RECORD, CloseReason, Record
from bookcast_core.tape.repeats import Repeats

_OPENINGS_PER_COLLECTION: Final = 256
_NOTHING: Final = SubscriptionSpec(books=False, trades=False)
_CURES: Final = 4  # new sessions that instruments' bad records may cost in `_CURES_NS`
_CURES_NS: Final = 60 * SECOND


class Receiver:
    def __init__(
        self,
        mailbox: Mailbox,
        clock: Callable[[], int],
        asked_for: Callable[[str], SubscriptionSpec | None],
        send: Callable[[Record], None],
        repeats: Repeats | None = None,
    ) -> None:
        self.tracked: dict[str, Tracked] = {}  # by canonical name
        self.names = Derived(lambda: NameIndex(self.tracked))
        self.streams: dict[int, Stream] = {}  # of this connection, by the relay's number for the feed
        self.old_streams: list[Stream] = []  # ended, but perhaps still vouching for books that have not moved on
        self.feeds: dict[str, tuple[str, str]] = {}  # epoch and source of every feed met, by name
        self.no_feed: str | None = None
        self.unreached: str | None = None  # why the relay may lack some feed
        self.relay = ""
        self.tapes = Tapes(mailbox, clock, repeats)
        self.tapes.journal = []
        self._mailbox = mailbox
        self._clock = clock
        self._openings = count(1)
        self._asked_for = asked_for
        self._send = send
        self._stream: Stream | None = None  # the one that the last records were about
        self._entries_before: int | None = None  # in the mailbox, while a transaction is open
        self._changed: dict[Tracked, None] = {}
        self._applying: Tracked | None = None  # it may be changed, and not yet listed as such
        self._saved: dict[Tracked, Saved] = {}
        self._cured_ns = deque([NEVER] * _CURES, _CURES)

    def end_streams(self, cause: str) -> None:
        for stream in self.streams.values():
            self._end(stream, cause)
        for stream in self.old_streams if self.streams or self.no_feed else ():
            stream.ended, stream.severed = cause, True  # the older ones too have been waiting for this connection
        self.streams, self.no_feed, self.unreached = {}, None, None

    def forget(self, key: str) -> None:
        tracked = self.tracked[key]
        tracked.touch()
        tracked.ask(_NOTHING)
        tracked.stream = None
        for stream in self.streams.values():
            if stream.by_id.get(tracked.wire_id) is tracked:
                del stream.by_id[tracked.wire_id]
        names = self.names.borrow()
        names.discard(key)
        del self.tracked[key]
        self.names.give_back(names)

    def receive(self, records: list[Record], sent_ns: int, ages: list[Any], quiet: Sequence[Any] = ()) -> None:
        """A whole message."""
        self.apply(records, first=True)
        self.prove(sent_ns, ages, quiet)

    def apply(self, records: list[Record], *, first: bool) -> list[Record]:
        """The first or a later part of a message. Returns the records that are about no instrument or feed.

        Raises `BadMessage` if the connection should be given up, with the records before the bad one applied.
        """
        others = []
        stream = self.streams.get(0) if first else self._stream
        changed = self._changed = {}
        saved = self._saved = {}
        self._applying = None
        self.tapes.journal.clear()
        self._entries_before = len(self._mailbox.entries)
        for record in records:
            tracked = None
            try:
                kind = record[0]
                if kind < kinds.FIRST_UNSEQUENCED or kind in ABOUT_INSTRUMENT:
                    if not (stream and (tracked := stream.by_id.get(record[1]))):
                        continue
                    if kind > kinds.DELTA or tracked.spec.every_update:
                        if tracked not in saved:
                            saved[tracked] = tracked.save()
                        if kind == kinds.TRADE:
                            self.tapes.on_event(tracked, record, stream)
                        else:
                            self._on_instrument(tracked, record, stream)
                    elif tracked.book_epoch == stream.epoch:
                        # Nearly every record comes this way, so it takes the fewest calls.
                        self._applying = tracked
                        if tracked.replica.apply(record):
                            tracked.touch()
                            changed[tracked] = None
                elif kind == kinds.FROM:
                    if (stream := self.streams.get(record[1])) is None:
                        raise self._commit_before(BadMessage("records are from a feed that was never announced"))
                elif kind == kinds.OPEN and stream:
                    self._open(stream, *parse_opening(record))
                elif kind == kinds.FEED:
                    self._on_feed(*parse_feed(record))
                    stream = self.streams.get(0)
                else:
                    others.append(record)
            except OutOfStep as error:
                assert tracked
                self._resync(tracked, error)
            except BAD_RECORD as error:
                self._on_bad_record(tracked, record, blame(error, check_record, record))
        self._stream = stream
        self._post_books()
        self._entries_before = None
        return others

    def prove(self, sent_ns: int, ages: list[Any], quiet: Sequence[Any]) -> None:
        """Only once all of a message is applied, so that its proof never covers a picture that it replaced."""
        for number, age_ns in enumerate(ages):
            if age_ns is not None and (stream := self.streams.get(number)):
                proof, proved_ns = stream.proof, sent_ns - age_ns if age_ns > 0 else sent_ns
                if proved_ns > proof.proved_ns:
                    quiet_ns = max(quiet[number] or 0, 0) if number < len(quiet) else 0
                    proof.proved_ns, proof.quiet_ns = proved_ns, quiet_ns

    def roll_back(self) -> None:
        if self._entries_before is None:
            return
        self.tapes.discard_unflushed()
        self._mailbox.truncate(self._entries_before)
        undo(self.tapes.journal)
        for tracked in filter(None, (*self._changed | self._saved, self._applying)):
            if saved := self._saved.get(tracked):
                tracked.restore(saved)
            else:
                tracked.discard_book()
            tracked.queued = False
            self._mailbox.book_is_due(tracked)
        self._entries_before = None

    def _on_instrument(self, tracked: Tracked, record: Record, stream: Stream) -> None:
        kind = record[0]
        if kind < kinds.FIRST_EVENT:
            self._on_state(tracked, record, stream.epoch)
        elif kind < kinds.FIRST_UNSEQUENCED:
            self.tapes.on_event(tracked, record, stream)
        elif kind == kinds.DIGEST:
            if tracked.flaw:
                self._send([kinds.RESYNC, tracked.name])  # digests pace the tries for a snapshot that can be read
            elif tracked.book_epoch == stream.epoch:
                tracked.replica.verify(record)
        elif kind == kinds.SYNC:
            self._sync(tracked, record[2], stream)
        elif kind == kinds.TAPE:
            self.tapes.place(tracked, record, stream.epoch)
        elif kind == kinds.CLOSED:
            self.tapes.close_bars(tracked, record)
        elif kind == kinds.RECENT:
            if self.tapes.start_bars(tracked, record):
                self._changed[tracked] = None
        else:
            message = f"{tracked.name}: the relay no longer has the updates that we missed, and sent a snapshot"
            self._mailbox.notify("cursor_expired", message, tracked.name)

    def _resync(self, tracked: Tracked, error: OutOfStep) -> None:
        self.tapes.flush()
        for each in self._changed:
            self._mailbox.book_is_due(each)
        tracked.drop_updates()
        self._mailbox.notify(error.kind, f"{tracked.name}: {error}; rebuilding the book", tracked.name)
        tracked.withheld = f"client: {error}"
        self._on_change(tracked)
        self._send([kinds.RESYNC, tracked.name])

    def _on_bad_record(self, tracked: Tracked | None, record: Record, flaw: BadMessage) -> None:
        """A new session cures a passing fault, and loses nothing. One that keeps coming costs only its instrument."""
        if tracked is None:
            raise self._commit_before(flaw)
        kind, cause = record[0], f"relay {self.relay} sent a malformed record: {flaw}"
        if kind not in tracked.bad_kinds and self._clock() - self._cured_ns[0] > _CURES_NS:
            self._cured_ns.append(self._clock())
            if kind < kinds.FIRST_UNSEQUENCED or kind == kinds.RECENT:
                tracked.bad_kinds += (kind,)
            tracked.replica.leave()  # it may be half applied
            self._on_change(tracked)
            raise self._commit_before(flaw)
        if kind >= kinds.FIRST_EVENT:
            self.tapes.post_gap(tracked, 0, None, cause)
            if kind != kinds.RECENT and record[2:3] == [tracked.event_seq + 1]:
                tracked.event_seq += 1
            return
        if not tracked.flaw:
            self._mailbox.notify("malformed", f"{tracked.name}: {cause}", tracked.name, CloseReason.PROTOCOL_ERROR)
            self._send([kinds.RESYNC, tracked.name])
        tracked.flaw = cause
        tracked.replica.leave()
        self._on_change(tracked)

    def _commit_before(self, flaw: BadMessage) -> BadMessage:
        self._post_books()
        self._entries_before = None
        return flaw

    def _on_state(self, tracked: Tracked, record: Record, epoch: str) -> None:
        if kinds.SNAPSHOT <= record[0] <= kinds.VIEW:
            if tracked.rebuild(record, epoch):
                self._on_change(tracked)
        elif tracked.book_epoch == epoch:
            for update in updates_of(record) if record[0] == kinds.RUN else (record,):
                if tracked.replica.apply(update):
                    self._on_change(tracked)

    def _on_change(self, tracked: Tracked) -> None:
        tracked.touch()
        self._changed[tracked] = None
        if tracked.spec.every_update and not tracked.unsound():
            self.tapes.post_update(tracked)

    def _post_books(self) -> None:
        self.tapes.flush()
        for tracked in self._changed:
            self._mailbox.book_is_due(tracked)
        for tracked in self._changed if self.tapes.has_bars else ():
            if tracked.series:
                self._save(tracked)
                self.tapes.post_provisional_bars(tracked)

    def _save(self, tracked: Tracked) -> None:
        if tracked not in self._saved:
            self._saved[tracked] = tracked.save()

    def _open(self, stream: Stream, instrument_id: int, name: str, spec: SubscriptionSpec) -> None:
        key = canonical(name)
        tracked = self.tracked.get(key)
        if stream.barred:
            return
        if not next(self._openings) % _OPENINGS_PER_COLLECTION:
            collect_young()
        if tracked is None:
            if (asked := self._asked_for(key)) is None:
                return
            names = self.names.borrow()
            names.add(key)
            tracked = self.tracked[key] = Tracked(name, asked, self._clock)
            self.names.give_back(names)
        self._save(tracked)
        tracked.spec, tracked.wire_id = spec, instrument_id
        stream.by_id[instrument_id] = tracked
        if not spec.books:
            tracked.replica.leave()
        if not spec.trades:
            self.tapes.stop_trades(tracked)
        if tracked.stream is stream:  # until it is in step again, this stream's proof does not cover it
            tracked.touch()
            tracked.stream = self._still(stream)

    def _sync(self, tracked: Tracked, withheld: object, stream: Stream) -> None:
        tracked.stream = stream
        tracked.withheld = (
            None if withheld is None else f"relay {self.relay}: {withheld}" if self.relay else str(withheld)
        )
        if withheld is not None:
            tracked.replica.leave()
        self._on_change(tracked)

    def _on_feed(self, fault: str | None, unreached: str | None, feed: tuple[int, str, str, str] | None) -> None:
        self.unreached = unreached
        if feed is None:
            self.no_feed = fault
            self._mailbox.notify("no_feed", fault or "the relay has no feed")
            return
        self.no_feed = None
        number, name, epoch, source = feed
        stream = self.streams.get(number)
        if stream is None or stream.epoch != epoch:
            if stream:
                self._end(stream, f"relay {self.relay}: the feed's new epoch does not have this instrument, or not yet")
            stream = self.streams[number] = Stream(name, epoch, source, Proof(self._clock))
        known_epoch, known_source = known = self.feeds.setdefault(name, (epoch, source))
        if known_source == "live" != source:
            stream.barred, fault = True, f"relay {self.relay}: its {name} is a {source}, and cannot stand in for live"
        elif known_epoch != epoch:
            self.tapes.journal.append((self.feeds.update, {name: known}))
            self.feeds[name] = epoch, source
            self._mailbox.notify("epoch_change", f"feed {name} has a new epoch, {epoch}; rebuilding its books")
        if fault != stream.fault:
            stream.fault = fault
            self._mailbox.notify("feed_fault" if fault else "feed_recovered", fault or f"feed {name} is current again")

    def _end(self, stream: Stream, cause: str) -> None:
        self.old_streams.append(stream)
        stream.ended, stream.by_id = cause, {}

    def _still(self, stream: Stream) -> Stream:
        """A stream with the proof that this one has now. The instruments of one message share it."""
        cause, proof = f"relay {self.relay}: catching up after a change of subscription", stream.proof
        still = Stream(stream.name, stream.epoch, stream.source, Proof(self._clock, proof.proved_ns, proof.quiet_ns))
        still.expired = stream.expired
        for old in self.old_streams[-1:]:
            if (old.epoch, old.proof, old.ended, old.expired) == (still.epoch, still.proof, cause, still.expired):
                return old
        self._end(still, cause)
        return still
