"""Events waiting for the application. A book is judged when it is taken, not when it arrived."""

import logging
from collections import deque
from typing import Final

from bookcast._book import Book
from bookcast._events import Bar, Notice, Phase, Trade, TradeBreak, TradeGap
from bookcast._tracked import Tracked
from bookcast_core.freshness import SECOND
from bookcast_core.wire import CloseReason

Event = Book | Trade | Bar | TradeGap | TradeBreak | Phase | Notice

EVENTS_MAX: Final = 500_000

_WARNINGS: Final = ("unmatched", "not_entitled", "no_bars", "torn")

log = logging.getLogger("bookcast")


# Whose it is; the event, or None for that instrument's newest book, whatever that is by then; and a trade's sequence.
Entry = tuple[Tracked | None, Event | None, int]


def _hand_over(tracked: Tracked, bar: Bar) -> Bar | None:
    series = tracked.series.get(round(bar.interval * SECOND))
    if series and bar.final and bar.start >= series.handed_ns:
        series.handed_ns = bar.start + series.interval_ns
        return bar
    return bar if series and bar is series.provisional else None


def _concerns_others(tracked: Tracked, event: Event) -> bool:
    """Than those who asked for trades."""
    asked = tracked.asked
    return (asked.books and isinstance(event, Phase)) or bool(asked.bars and isinstance(event, Phase | TradeGap))


class Mailbox:
    def __init__(self, max_age_ns: int) -> None:
        self.entries: deque[Entry] = deque()
        self.max_age_ns = max_age_ns
        self.discarded = 0

    def notify(self, kind: str, message: str, instrument: str | None = None, reason: CloseReason | None = None) -> None:
        log.log(logging.WARNING if kind in _WARNINGS else logging.INFO, "%s", message)
        self.entries.append((None, Notice(kind, message, instrument, reason), 0))

    def book_is_due(self, tracked: Tracked) -> None:
        if not tracked.queued and tracked.want.books:
            tracked.queued = True
            self.entries.append((tracked, None, 0))

    def take(self, now_ns: int) -> Event | None:
        while self.entries:
            tracked, event, _ = self.entries.popleft()
            if tracked is None:
                return event
            if event is None:
                tracked.queued = False
                if tracked.updates_waiting:  # the newest book must not overtake them
                    self.book_is_due(tracked)
                elif tracked.asked.books:
                    event = tracked.show(tracked.book())
            elif isinstance(event, Book):
                tracked.updates_waiting -= 1
                too_old = tracked.stream.expired if tracked.stream else None
                if not too_old and now_ns - event._currency.proved_ns > self.max_age_ns:
                    too_old = "client: this update is being read too late"
                event = tracked.show(tracked.judge(event, too_old)) if tracked.asked.books else None
            elif isinstance(event, Bar):
                event = _hand_over(tracked, event)
            elif not (tracked.asked.trades or _concerns_others(tracked, event)):
                continue
            if event is not None:
                return event
        return None

    def take_all(self, now_ns: int) -> list[Event]:
        events = []
        while (event := self.take(now_ns)) is not None:
            events.append(event)
        return events

    def drop_updates(self, tracked: Tracked) -> None:
        """They were built on a book that has turned out to be wrong."""
        if tracked.updates_waiting:
            tracked.updates_waiting = 0
            self.entries = deque(
                entry for entry in self.entries if entry[0] is not tracked or not isinstance(entry[1], Book)
            )

    def first_waiting_seq(self, tracked: Tracked) -> int | None:
        return next((seq for owner, _, seq in self.entries if owner is tracked and seq), None)

    def shed_if_full(self) -> None:
        """Only an application that reads books and never the stream gets here. It is told what it has lost."""
        if len(self.entries) <= EVENTS_MAX:
            return
        shed = dict.fromkeys(tracked for tracked, _, _ in self.entries if tracked)
        lost_events = {tracked for tracked, event, _ in self.entries if not isinstance(event, Book | None)}
        self.discarded += len(self.entries)
        self.entries.clear()
        reason = f"the application left more than {EVENTS_MAX:,} events unread"
        self.notify("overflow", reason)
        for tracked in shed:
            if tracked in lost_events:
                self.entries.append((tracked, TradeGap(tracked.name, None, None, reason), 0))
            tracked.queued, tracked.updates_waiting = False, 0
            self.book_is_due(tracked)
