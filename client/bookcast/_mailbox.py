"""Events waiting for the application. A book is judged when it is taken, not when it arrived."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Final

from bookcast._books.book import Book
from bookcast._books.tracked import Tracked
from bookcast._calls.undo import NO_JOURNAL
from bookcast._events import Bar, Notice, Phase, Trade, TradeBreak, TradeGap
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.wire import CloseReason
from bookcast_core.tape.events import PHASES_LOST
from bookcast_core.tape.interleave import Interleaver

Event = Book | Trade | Bar | TradeGap | TradeBreak | Phase | Notice

EVENTS_MAX: Final = 500_000
BYTES_MAX: Final = 256 << 20  # It counts what varies in size: text, and the levels of every_update books.

# With more than this waiting, reading the stream stops reading the connection, and the relay holds the rest.
_BACKLOG_EVENTS: Final = 10_000
_BACKLOG_BYTES: Final = 32 << 20
_TAKEN_PER_LOOK: Final = 64  # This many events are taken between looks at the clock.
_LEVEL_BYTES: Final = 16
_WARNINGS: Final = ("unmatched", "not_entitled", "no_bars", "torn")

log = logging.getLogger("bookcast")

Arrival = tuple[int, int]  # When an entry arrived, and how many bytes had been posted before it.

# Whose it is; the event, or None for that instrument's newest book, whatever that is by then; a trade's sequence, or
# an every_update book's number; and its arrival.
Entry = tuple[Tracked | None, Event | None, int, Arrival]


def _concerns_others(tracked: Tracked, event: Event) -> bool:
    """Whether the event is for an application that has not asked for trades."""
    asked = tracked.asked
    of_phases = isinstance(event, Phase) or (isinstance(event, TradeGap) and event.reason == PHASES_LOST)
    return (asked.books and of_phases) or bool(asked.bars and isinstance(event, Phase | TradeGap))


def _put_back(queue: deque[Entry], entry: Entry) -> None:
    if not queue or queue[0] is not entry:
        queue.appendleft(entry)


class Mailbox:
    def __init__(self, max_age_ns: int) -> None:
        self.entries: deque[Entry] = deque()
        self.max_age_ns = max_age_ns
        self.journal = NO_JOURNAL  # It undoes whatever the call in progress takes.
        self.posted_bytes = 0
        self.arrival: Arrival = 0, 0  # The arrival of the entries that are being posted.
        self._losses: deque[Entry] = deque()  # these stand for what was shed, and come first
        self._interleaver: Interleaver[Tracked, Entry] = Interleaver()
        self._noted_losses: set[tuple[Tracked | None, type]] = set()

    def __bool__(self) -> bool:
        return bool(self.entries or self._losses)

    def stamp(self, arrived_ns: int) -> None:
        self.arrival = arrived_ns, self.posted_bytes

    def oldest_arrival_ns(self) -> int | None:
        queue = self._losses or self.entries
        return queue[0][3][0] if queue else None

    def is_backlogged(self) -> bool:
        return bool(self.entries) and self._exceeds(_BACKLOG_EVENTS - 1, _BACKLOG_BYTES)

    def is_half_full(self) -> bool:
        return self._exceeds(EVENTS_MAX // 2, BYTES_MAX // 2)

    def notify(self, kind: str, message: str, instrument: str | None = None, reason: CloseReason | None = None) -> None:
        log.log(logging.WARNING if kind in _WARNINGS else logging.INFO, "%s", message)
        self.posted_bytes += len(message)
        self.entries.append((None, Notice(kind, message, instrument, reason), 0, self.arrival))

    def post(self, tracked: Tracked, state_seq: int, event: Event | None, size: int = 0, trade_seq: int = 0) -> None:
        self.posted_bytes += size
        if tracked.spec.every_update:
            self._interleaver.add_event(tracked, state_seq, (tracked, event, trade_seq, self.arrival))
        else:
            self.entries.append((tracked, event, trade_seq, self.arrival))

    def post_update(self, tracked: Tracked) -> None:
        book = tracked.picture()
        (bids, _), (asks, _) = book._picture.top
        self.posted_bytes += _LEVEL_BYTES * (len(bids) + len(asks))
        tracked.updates_posted += 1
        self._interleaver.add_update(tracked, book.seq, (tracked, book, tracked.updates_posted, self.arrival))

    def flush(self) -> None:
        """Lets in what has been posted of `every_update` instruments, now that it can be put in order."""
        self._interleaver.flush(self.entries)

    def book_is_due(self, tracked: Tracked) -> None:
        if not tracked.queued and tracked.spec.books:
            self.entries.append((tracked, None, 0, self.arrival))
            tracked.queued = True

    def withdraw_book(self, tracked: Tracked) -> None:
        """Takes back a book that has to wait for its interval after all."""
        tracked.queued = False
        self.entries.remove(next(entry for entry in self.entries if entry[0] is tracked and entry[1] is None))

    def take(self, now_ns: int, out_of_time: Callable[[], bool] = bool) -> Event | None:
        """None if there is no event, or if time ran out among entries that are no longer wanted."""
        journal = self.journal
        while queue := self._losses or self.entries:
            tracked, event, number, _ = entry = queue[0]
            journal.append(taking := (_put_back, queue, entry))
            queue.popleft()
            if queue is self._losses:
                self._noted_losses.discard((tracked, type(event)))
            if tracked is None:
                return event
            if event is None:
                tracked.queued = False
                if tracked.has_updates_waiting():  # the newest book must not overtake them
                    self.book_is_due(tracked)
                elif tracked.asked.books and not (tracked.updates_taken and tracked.is_shown_as_it_stands()):
                    journal.append((Tracked.unshow, tracked, tracked.shown, tracked.updates_taken))
                    event = tracked.show(tracked.book())
            elif isinstance(event, Book) and number <= tracked.updates_dropped:
                event = None
            elif isinstance(event, Book):
                journal.append((Tracked.unshow, tracked, tracked.shown, tracked.updates_taken))
                tracked.updates_taken = number
                too_old = tracked.stream.expired if tracked.stream else None
                if not too_old and now_ns - event._picture_proof.proved_ns > self.max_age_ns:
                    too_old = "client: this update is being read too late"
                event = tracked.show(tracked.judge(event, too_old)) if tracked.asked.books else None
            elif isinstance(event, Bar):
                event = self._hand_over(tracked, event)
            elif not (tracked.asked.trades or _concerns_others(tracked, event)):
                event = None
            if event is not None:
                return event
            if journal and journal[-1] is taking:
                journal.pop()  # so that an unwanted entry is freed within the turn
            if out_of_time():
                break
        return None

    def take_all(self, now_ns: int, out_of_time: Callable[[], bool] = bool) -> list[Event]:
        events = []
        while (event := self.take(now_ns, out_of_time)) is not None:
            events.append(event)
            if not len(events) % _TAKEN_PER_LOOK and out_of_time():
                break
        return events

    def truncate(self, length: int) -> None:
        self._interleaver.clear()
        while len(self.entries) > length:
            self.entries.pop()

    def clear(self) -> None:
        self.entries.clear()
        self._losses.clear()

    def first_waiting_seq(self, tracked: Tracked) -> int | None:
        trades = (seq for owner, event, seq, _ in self.entries if owner is tracked and type(event) is Trade)
        return next(trades, None)

    def shed_if_full(self) -> None:
        """Only an application that reads books and never the stream gets here. It is told what it has lost."""
        while self._exceeds(EVENTS_MAX, BYTES_MAX):
            tracked, event, _, arrival = self.entries[0]
            if (None, Notice) not in self._noted_losses:
                log.info("%s", _overflow())
                self._note_loss((None, Notice("overflow", _overflow()), 0, arrival))
            if tracked and isinstance(event, Book | None):
                self._note_loss((tracked, None, 0, arrival))
                if event:
                    tracked.drop_updates()
            elif tracked and (tracked, TradeGap) not in self._noted_losses:
                self._note_loss((tracked, TradeGap(tracked.name, None, None, _overflow()), 0, arrival))
            self.entries.popleft()

    def _exceeds(self, events: int, size: int) -> bool:
        entries = self.entries
        return len(entries) > events or (bool(entries) and self.posted_bytes - entries[0][3][1] > size)

    def _note_loss(self, entry: Entry) -> None:
        if (key := (entry[0], type(entry[1]))) not in self._noted_losses:
            self._losses.append(entry)
            self._noted_losses.add(key)

    def _hand_over(self, tracked: Tracked, bar: Bar) -> Bar | None:
        series = tracked.tape.series.get(round(bar.interval * SECOND))
        if series and bar.final and bar.start >= series.handed_ns:
            self.journal.append((setattr, series, "handed_ns", series.handed_ns))
            series.handed_ns = bar.start + series.interval_ns
            return bar
        return bar if series and bar is series.provisional else None


def _overflow() -> str:
    return f"the application left more than {EVENTS_MAX:,} events or {BYTES_MAX >> 20} MiB unread"
