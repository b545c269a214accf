"""One instrument inside the client: its copy of the book, its place in the tape, and whether it can be shown."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from bookcast._book import Book, Currency, Proof
from bookcast._series import Series
from bookcast_core import kinds
from bookcast_core.book import LIVE, PARTIAL, STALE, OutOfStep, Replica, State
from bookcast_core.cursor import Cursor
from bookcast_core.events import TradeMark
from bookcast_core.levels import Levels
from bookcast_core.numbers import Scale
from bookcast_core.subscription import Want
from bookcast_core.wire import Record

_EPOCHS_REMEMBERED: Final = 8
_SHOWN_STATES: Final = (LIVE, PARTIAL)
_NO_LEVELS: Final = Levels().picture(None)


@dataclass(eq=False)
class Stream:
    """One epoch of one feed, over one connection. Its proof stops moving when either ends."""

    name: str
    epoch: str
    proof: Proof
    by_id: dict[int, "Tracked"] = field(default_factory=dict)
    fault: str | None = None  # what the relay says is wrong upstream
    ended: str | None = None
    barred: bool = False  # a replay or a simulation, where there was a live feed
    condemned: bool = False  # its relay went silent: stale now, whatever its age
    expired: str | None = None  # why its books are stale, while they are


def stale_book(
    instrument: str, reason: str, clock: Callable[[], int], like: Book | None, last_live: Book | None
) -> Book:
    currency = last_live._currency if last_live else Currency(Proof(clock))
    if like is None:
        return Book(instrument, STALE, reason, None, 0, 0, 0, 0, last_live, _NO_LEVELS, Scale(), {}, currency)
    place = like.epoch, like.seq, 0, like.ts_event, like.ts_recv
    return Book(instrument, STALE, reason, *place, last_live, _NO_LEVELS, like._scale, like._fields, currency)


class Tracked:
    __slots__ = (
        "_clock",
        "_held_depth",
        "_left_at",
        "_picture",
        "_shown_seq",
        "asked",
        "book_epoch",
        "event_epoch",
        "event_seq",
        "last_live",
        "name",
        "queued",
        "replica",
        "series",
        "shown",
        "stream",
        "tape_has_trades",
        "trade",
        "updates_waiting",
        "want",
        "wire_id",
        "withheld",
    )

    def __init__(self, name: str, asked: Want, clock: Callable[[], int]) -> None:
        self.name = name
        self.asked = asked  # by the application, now
        self.want = asked  # what the relay says that it sends
        self.wire_id = -1
        self.replica = Replica(0)
        self.book_epoch: str | None = None
        self.stream: Stream | None = None  # whose proof covers the book
        self.withheld: str | None = None
        self.event_epoch: str | None = None
        self.event_seq = 0
        self.tape_has_trades = False
        self.trade: tuple[str, int] | None = None  # the last one's id and `ts_event`
        self.series: dict[int, Series] = {}  # by interval
        self.queued = False  # a Book is due in the stream
        self.updates_waiting = 0  # every_update Books in the stream
        self.shown: Book | None = None
        self.last_live: Book | None = None
        self._clock = clock
        self._held_depth: int | None = None  # of the view that the replica holds; None for a full book
        self._picture: Book | None = None
        self._left_at: dict[str | None, int] = {}  # by epoch
        self._shown_seq = 0  # where this epoch was left, if it has been

    def ask(self, asked: Want) -> None:
        self.asked = asked
        self.series = {interval_ns: each for interval_ns, each in self.series.items() if interval_ns in asked.bars}

    def touch(self) -> None:
        """The book has changed, or what vouches for it has."""
        if self._picture is not None:
            currency = self._picture._currency
            currency.last_ns = currency.proof.proved_ns
            self._picture = None

    def rebuild(self, record: Record, epoch: str) -> bool:
        """Take a snapshot or a view. True if it shows anything new."""
        depth = self.want.view_depth if record[0] == kinds.VIEW else None
        if epoch != self.book_epoch:
            # A failover can come back to an epoch by way of a relay that is behind what was shown of it.
            left = self._left_at | {self.book_epoch: max(self.replica.seq, self._shown_seq)}
            self._left_at = dict(list(left.items())[-_EPOCHS_REMEMBERED:])
            self.replica, self.book_epoch, self._shown_seq = Replica(0), epoch, self._left_at.get(epoch, 0)
        replica = self.replica
        comparable = replica.joiner.seq is not None and depth == self._held_depth
        if comparable and record[2] < replica.seq:
            return False  # part of a replayed stretch of the log that we already have
        seq, before = replica.seq, (replica.levels, replica.fields, replica.scale)
        if replica.join(record) is None:
            replica.joiner.leave()
            raise OutOfStep("instrument_gap", "the relay's book is older than ours")
        self._held_depth = depth
        was_behind = seq < self._shown_seq
        if not comparable or was_behind or (depth is None and replica.seq > seq):
            return True
        same_levels = before[0].sides() == replica.levels.sides() and before[2] == replica.scale
        if replica.seq == seq and not same_levels:
            replica.joiner.leave()
            raise OutOfStep("digest_mismatch", f"the book at sequence {seq} differs from the relay's")
        return not same_levels or before[1] != replica.fields

    def cursor(self) -> Cursor | None:
        epoch = (self.book_epoch if self.want.books else None) or self.event_epoch
        if epoch is None:
            return None
        replica = self.replica
        state_seq = replica.seq if self.book_epoch == epoch else None
        whole = replica.joiner.seq is not None and self._held_depth is None
        proved_ns = self.stream.proof.proved_ns if self.stream else self._clock()
        event_seq = self.event_seq if self.event_epoch == epoch else None
        mark = TradeMark(*self.trade) if self.trade else None
        return Cursor(epoch, state_seq, whole, event_seq, self.tape_has_trades, mark, proved_ns)

    def picture(self) -> Book:
        """The book as it stands, whatever its age."""
        if self._picture is None:
            replica, want = self.replica, self.want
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
                replica.levels.picture(want.depth),
                replica.scale,
                fields,
                Currency(proof, want.interval_ns),
            )
        return self._picture

    def unsound(self) -> str | None:
        """Why the copy cannot be shown at any age."""
        if self.withheld:
            return self.withheld
        shallow = self._held_depth is not None and self._held_depth != self.want.view_depth
        if self.stream is None or self.replica.joiner.seq is None or shallow or self.book_epoch != self.stream.epoch:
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
        if reason := self.unsound():
            return stale_book(self.name, reason, self._clock, self.last_live, self.last_live)
        return self.judge(self.picture(), self.stream.expired if self.stream else None)

    def show(self, book: Book) -> Book | None:
        """None if the application knows all this already."""
        shown, self.shown = self.shown, book
        if shown is None:
            return book
        if shown.state == STALE == book.state and (shown.reason, shown.phase) == (book.reason, book.phase):
            return None
        if shown.epoch == book.epoch and shown.state != STALE != book.state:
            if shown.seq == book.seq and shown._picture.lengths == book._picture.lengths:
                self.shown, shown._currency = shown, book._currency  # the application's copy stays proved
                return None
            book.updates = book.seq - shown.seq
        return book
