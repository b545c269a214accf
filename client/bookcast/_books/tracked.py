"""One instrument inside the client: its copy of the book, its place in the tape, and whether it can be shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final

import msgspec

from bookcast._books.book import Book, PictureProof, Proof
from bookcast_core.book.levels import Levels, Picture
from bookcast_core.book.numbers import Scale
from bookcast_core.book.replica import LIVE, PARTIAL, STALE, OutOfStep, Replica, State
from bookcast_core.protocol.records import PhaseMark, SnapshotRecord, ViewRecord
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.tape.cursor import Origin, TapeCursor
from bookcast_core.tape.resume import Cursor
from bookcast_core.tape.series import Series

_EPOCHS_REMEMBERED: Final = 8
_SHOWN_STATES: Final = (LIVE, PARTIAL)
_NO_LEVELS: Final = Levels().picture(None)

# A whole book: its levels, `ts_event`, `ts_recv`, scale and fields.
_Copy = tuple[Picture, int, int, Scale, dict[str, Any]]
# What `Tracked.restore` needs: plain attributes, the series with their states, and the book if it was kept.
Saved = tuple[tuple[Any, ...], list[tuple[Series, dict[str, Any]]] | None, _Copy | None]


@dataclass(eq=False)
class Stream:
    """One epoch of one feed, over one connection. Its proof stops moving when either ends."""

    name: str
    epoch: str
    origin: Origin
    proof: Proof
    by_id: dict[int, "Tracked"] = field(default_factory=dict)
    fault: str | None = None  # what the relay says is wrong upstream
    ended: str | None = None
    severed: bool = False  # it was a lost connection that ended it
    barred: bool = False  # It is a replay or a simulation, offered in place of a live feed.
    condemned: bool = False  # its relay went silent: stale now, whatever its age
    expired: str | None = None  # why its books are stale, while they are


def stale_book(
    instrument: str, reason: str, clock: Callable[[], int], like: Book | None, last_live: Book | None
) -> Book:
    picture_proof = last_live._picture_proof if last_live else PictureProof(Proof(clock))
    if like is None:
        return Book(instrument, STALE, reason, None, 0, 0, 0, 0, last_live, _NO_LEVELS, Scale(), {}, picture_proof)
    place = like.epoch, like.seq, 0, like.ts_event, like.ts_recv
    return Book(instrument, STALE, reason, *place, last_live, _NO_LEVELS, like._scale, like._fields, picture_proof)


@dataclass(eq=False, slots=True)
class Tracked:
    name: str
    asked: SubscriptionSpec  # What the application asks for now.
    spec: SubscriptionSpec  # What the relay says that it sends.
    tape: TapeCursor
    _clock: Callable[[], int]
    wire_id: int = -1
    replica: Replica = field(default_factory=lambda: Replica(0))
    book_epoch: str | None = None
    stream: Stream | None = None  # This stream's proof covers the book.
    withheld: str | None = None
    flaw: str | None = None  # What is wrong with a record that keeps the book from being built.
    bad_kinds: tuple[int, ...] = ()  # The kinds of the malformed records that it has had.
    sorting: bool = False  # If this outlives a call, the levels may be half sorted.
    queued: bool = False  # A Book is due in the stream.
    updates_posted: int = 0  # every_update Books are numbered as they enter the stream.
    updates_taken: int = 0
    updates_dropped: int = 0  # Those up to this number are void.
    shown: Book | None = None
    last_live: Book | None = None
    _held_depth: int | None = None  # The depth of the view that the replica holds, or None for a full book.
    _picture: Book | None = None
    _left_at: dict[str | None, int] = field(default_factory=dict)  # The last sequence shown of each earlier epoch.
    _shown_seq: int = 0  # The last sequence shown of this epoch, if it was left and has come back.

    def ask(self, asked: SubscriptionSpec) -> None:
        self.asked = asked
        self.tape.keep_bars(asked.bars)

    def touch(self) -> None:
        """The book has changed, or what vouches for it has."""
        if self._picture is not None:
            picture_proof = self._picture._picture_proof
            picture_proof.last_ns, picture_proof.last_quiet_ns = (
                picture_proof.proof.proved_ns,
                picture_proof.proof.quiet_ns,
            )
            self._picture = None

    def drop_updates(self) -> None:
        """Voids the waiting updates, because their book has turned out to be wrong, or some were shed."""
        self.updates_dropped = self.updates_posted = self.updates_posted + 1

    def has_updates_waiting(self) -> bool:
        return self.updates_taken < self.updates_posted > self.updates_dropped

    def is_shown_as_it_stands(self) -> bool:  # It usually is, once the last every_update Book has been taken.
        return self.shown is self._picture is not None and self.stream is not None and not self.stream.expired

    def save(self) -> Saved:
        """Only every_update pays to keep the book, as any other reader is content with a new snapshot."""
        replica, book = self.replica, None
        if self.spec.every_update and replica.is_joined:
            levels = self._picture._picture if self._picture and not self.spec.depth else self._levels(None)
            book = levels, replica.ts_event, replica.ts_recv, replica.scale, replica.fields
        place = self.book_epoch, self._shown_seq, self._left_at, self._held_depth, self.spec, self.stream, self.withheld
        series = [(each, each.save()) for each in self.tape.series.values()] if self.tape.series else None
        return (msgspec.structs.replace(self.tape), place, replica.seq, self.updates_posted), series, book

    def restore(self, saved: Saved) -> None:
        (self.tape, place, seq, updates_posted), series, book = saved
        self.book_epoch, self._shown_seq, self._left_at, self._held_depth, self.spec, self.stream, self.withheld = place
        for each, state in series or ():
            each.restore(state)
        trusted = self.updates_dropped <= updates_posted
        self.updates_posted = updates_posted if trusted else self.updates_dropped
        self._replace_book(seq, book if trusted else None)

    def discard_book(self) -> None:
        """Drops a book that may be half changed. The relay will send a snapshot that is no older."""
        self._replace_book(self.replica.seq, None)

    def _replace_book(self, seq: int, book: _Copy | None) -> None:
        replica = Replica(0)
        replica.seq = seq
        if book:
            levels, replica.ts_event, replica.ts_recv, replica.scale, replica.fields = book
            for keys, sizes in levels.whole():
                replica.levels.pending.update(zip(keys, sizes))
            replica.levels.sides()
            replica.resume_at(seq)
        self.touch()
        self.replica, self.sorting = replica, False

    def _levels(self, depth: int | None) -> Picture:
        levels = self.replica.levels
        self.sorting = len(levels.pending) > 0
        picture = levels.picture(depth)
        self.sorting = False
        return picture

    def rebuild(self, record: SnapshotRecord, epoch: str) -> bool:
        """Take a snapshot or a view. True if it shows anything new."""
        depth = self.spec.view_depth if isinstance(record, ViewRecord) else None
        if epoch != self.book_epoch:
            # A failover can come back to an epoch by way of a relay that is behind what was shown of it.
            left = self._left_at | {self.book_epoch: max(self.replica.seq, self._shown_seq)}
            self._left_at = dict(list(left.items())[-_EPOCHS_REMEMBERED:])
            self.replica, self.book_epoch, self._shown_seq = Replica(0), epoch, self._left_at.get(epoch, 0)
        replica = self.replica
        comparable = replica.is_joined and depth == self._held_depth
        if comparable and record.seq < replica.seq:
            return False  # part of a replayed stretch of the log that we already have
        seq, before = replica.seq, (replica.levels, replica.fields, replica.scale)
        if not replica.join(record):
            replica.leave()
            raise OutOfStep("instrument_gap", "the relay's book is older than ours")
        self._held_depth, self.flaw = depth, None
        was_behind = seq < self._shown_seq
        if not comparable or was_behind or (depth is None and replica.seq > seq):
            return True
        same_levels = before[0].sides() == replica.levels.sides() and before[2] == replica.scale
        if replica.seq == seq and not same_levels:
            replica.leave()
            raise OutOfStep("digest_mismatch", f"the book at sequence {seq} differs from the relay's")
        return not same_levels or before[1] != replica.fields

    def cursor(self) -> Cursor | None:
        epoch = (self.book_epoch if self.spec.books else None) or self.tape.epoch
        if epoch is None:
            return None
        replica = self.replica
        state_seq = replica.seq if self.book_epoch == epoch else None
        whole = replica.is_joined and self._held_depth is None
        proved_ns = self.stream.proof.proved_ns if self.stream else self._clock()
        tape = self.tape
        event_seq, mark = tape.seq if tape.epoch == epoch else None, tape.trade and tape.trade.bounded()
        phase = tape.phase.mark if tape.phase else PhaseMark(replica.fields.get("phase")).bounded()
        return Cursor(epoch, state_seq, whole, event_seq, tape.has_trades, mark, proved_ns, phase)

    def picture(self) -> Book:
        """The book as it stands, whatever its age."""
        if self._picture is None:
            replica, spec = self.replica, self.spec
            fields = replica.fields
            state: State = fields["state"] if fields["state"] in _SHOWN_STATES else STALE
            proof = self.stream.proof if self.stream else Proof(self._clock)
            self._picture = Book(
                self.name,
                state,
                fields.get("reason"),
                self.book_epoch,
                replica.seq,
                0,
                replica.ts_event,
                replica.ts_recv,
                None,
                self._levels(spec.depth),
                replica.scale,
                fields,
                PictureProof(proof, spec.interval_ns),
            )
        return self._picture

    def unsound(self) -> str | None:
        """Why the copy cannot be shown at any age."""
        if self.withheld or self.flaw:
            return self.withheld or self.flaw
        shallow = self._held_depth is not None and self._held_depth != self.spec.view_depth
        if self.stream is None or not self.replica.is_joined or shallow or self.book_epoch != self.stream.epoch:
            return "client: waiting for the relay's snapshot"
        if self.replica.seq < self._shown_seq:
            return "client: the relay is behind what was already shown of this epoch"
        return None

    def judge(self, picture: Book, too_old: str | None) -> Book:
        if picture.state == STALE:
            reason = too_old or picture.reason or "handler: the book is in a state that this client does not know"
            return stale_book(self.name, reason, self._clock, picture, self.last_live)
        self.last_live = picture
        return stale_book(self.name, too_old, self._clock, picture, picture) if too_old else picture

    def book(self) -> Book:
        expired = self.stream.expired if self.stream else None
        if reason := self.unsound():
            return stale_book(self.name, expired or reason, self._clock, self.last_live, self.last_live)
        return self.judge(self.picture(), expired)

    def unshow(self, shown: Book | None, updates_taken: int) -> None:
        """The application never got what was taken for it."""
        self.shown, self.updates_taken = shown, updates_taken

    def show(self, book: Book) -> Book | None:
        """None if the application knows all this already."""
        shown, self.shown = self.shown, book
        if shown is None:
            return book
        if shown.state == STALE == book.state and (shown.reason, shown.phase) == (book.reason, book.phase):
            return None
        if shown.epoch == book.epoch and shown.state != STALE != book.state:
            if shown.seq == book.seq and shown._picture.lengths == book._picture.lengths:
                self.shown, shown._picture_proof = shown, book._picture_proof  # the application's copy stays proved
                return None
            book.updates = book.seq - shown.seq
        return book
