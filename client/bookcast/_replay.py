"""An archive in place of a relay. Its records go through the live client's own receiver, so the events are the same."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from bookcast._books.book import Book
from bookcast._books.tracked import stale_book
from bookcast._connection.queries import bars_question, final_bars
from bookcast._engine import Subscription
from bookcast._events import Bar, Instrument
from bookcast._mailbox import Event, Mailbox
from bookcast._receiver import Receiver
from bookcast._subscriptions import Intervals, Patterns, checked_spec
from bookcast_core.archive.reader import Archive, Item, Track
from bookcast_core.archive.records import Damage, Defined, FeedClosed, Ready
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol import replies
from bookcast_core.protocol.patterns import select
from bookcast_core.protocol.records import BarsClosed, InstrumentRecord, SnapshotRecord, Sync
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical, check_pattern, suggest
from bookcast_core.protocol.wire import convert
from bookcast_core.tape.bars import HISTORY_BARS_MAX, Closed
from bookcast_core.times import Time


def replay(path: str | os.PathLike[str], *, start: Time | None = None, end: Time | None = None) -> "Replay":
    """The events of an archive from `bookcast record`, with no servers. Use it as you would a `Client`.

    `start` and `end` are of `ts_recv`: seconds, ms, µs or ns since 1970, a `datetime`, or ISO 8601 text.
    A time with no zone is in UTC.
    """
    return Replay(Archive(Path(path).expanduser(), start, end))


class Replay:
    """Nothing is conflated but by `interval`. With no subscription, it gives every book and trade."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._items: Iterator[Item] = archive.play()
        self._patterns = Patterns()
        self._mailbox = Mailbox(FAR_FUTURE)
        self._receiver = Receiver(self._mailbox, _no_time, self._patterns.asked_for, lambda _: None)
        self._feeds: dict[str, int] = {}
        self._ids: dict[Track, int] = {}
        self._open: dict[Track, SubscriptionSpec] = {}
        self._held: dict[Track, int] = {}  # books that wait for their interval, and until when
        self._moving: set[Track] = set()  # opened in a new epoch, whose snapshot is still to come
        self._now_ns = 0
        self._due_ns = FAR_FUTURE
        self._subscribed = self._ready = self._ended = False

    def subscribe(
        self,
        *patterns: str,
        books: bool = True,
        trades: bool = True,
        bars: Intervals = None,
        depth: int | None = None,
        interval: float | None = None,
        every_update: bool = False,
    ) -> Subscription:
        spec = checked_spec(patterns, books, trades, bars, depth, interval, every_update)
        added = [self._patterns.add(text, spec, 0) for text in patterns]
        self._subscribed = True
        self._reconsider()

        def cancel() -> None:
            while added:
                self._patterns.remove(added.pop())
            self._reconsider()

        return Subscription(patterns, cancel)

    def poll(self, timeout: float | None = None) -> list[Event]:
        """The next events, at once. Empty only at the end."""
        first = next(self, None)
        return [] if first is None else [first, *self._mailbox.take_all(0)]

    def book(self, instrument: str) -> Book:
        """The book as of the last event that was read."""
        tracked = self._receiver.tracked.get(canonical(check_pattern(instrument)))
        if tracked and tracked.asked.books:
            return tracked.book()
        return stale_book(instrument, "archive: no subscription has had this book yet", _no_time, None, None)

    def instruments(self, pattern: str = "*", *, timeout: float = 10.0) -> list[Instrument]:
        """The instruments that the archive has listed so far."""
        tracks = self._tracks()
        found = (tracks[key] for key in sorted(select(canonical(check_pattern(pattern)), tracks)))
        listings = (track.definition | {"feed": track.feed, "source": "replay"} for track in found)
        return [Instrument.from_listing(convert(each, replies.ListedInstrument)) for each in listings]

    def bars(self, instrument: str, interval: float, last: int = 100, *, timeout: float = 10.0) -> list[Bar]:
        """Final bars from before the present, as far back as the segment that holds the start."""
        key, interval_ns = bars_question(instrument, interval, last)
        track = self._tracks().get(key)
        if track is None:
            names = [each.name for each in self.instruments()]
            raise KeyError(f"unknown instrument {instrument!r}; {suggest(instrument, names)}")
        page = track.bars.page(track.rules, interval_ns, track.event_seq, HISTORY_BARS_MAX)
        return final_bars(
            self._receiver,
            replies.BarsAnswer(**page, name=track.name, rules=track.rules, closed=Closed()),
            interval_ns,
            last,
        )

    def close(self) -> None:
        self._items, self._ended = iter(()), True
        self._mailbox.entries.clear()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if not self._subscribed:
            self.subscribe("*")
        while (event := self._mailbox.take(0)) is None:
            if self._ended:
                raise StopIteration
            self._step()
        return event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tracks(self) -> dict[str, Track]:
        while not (self._ready or self._ended):
            self._step()
        return self._archive.tracks

    def _step(self) -> None:
        item = next(self._items, None)
        if item is None:
            self._end()
            return
        ts_recv, track, record = item
        self._now_ns = max(self._now_ns, ts_recv)
        if track is None:
            self._ready |= isinstance(record, Ready)
            if isinstance(record, Damage):
                self._mailbox.notify("torn", record.message)
            elif isinstance(record, FeedClosed):
                for each, spec in self._open.items():
                    if spec.bars and each.feed == record.feed:
                        self._send(each, [BarsClosed.of(0, record.closed)])
        elif isinstance(record, Defined):
            self._restate(track)
        elif track in self._open and isinstance(record, InstrumentRecord):
            tracked = self._receiver.tracked[track.key]
            synced = isinstance(record, SnapshotRecord) and (track in self._moving or tracked.withheld)
            if synced:
                self._moving.discard(track)
            self._send(track, [record, Sync(0, None)] if synced else [record])
            if self._open[track].interval_ns:
                self._pace(track)
        if self._now_ns >= self._due_ns:
            self._release(self._now_ns)

    def _pace(self, track: Track) -> None:
        """A change of state or phase does not wait, as it does not live."""
        tracked = self._receiver.tracked[track.key]
        routine = not track.withheld and track.book.status_seq != track.book.seq
        if routine and tracked.queued and tracked.shown and tracked.shown.state != "stale":
            self._mailbox.withdraw_book(tracked)
            interval_ns = self._open[track].interval_ns
            due_ns = self._held.setdefault(track, self._now_ns - self._now_ns % interval_ns + interval_ns)
            self._due_ns = min(self._due_ns, due_ns)

    def _release(self, now_ns: int) -> None:
        for track in [track for track, due_ns in self._held.items() if due_ns <= now_ns]:
            del self._held[track]
            if track in self._open:
                self._mailbox.book_is_due(self._receiver.tracked[track.key])
        self._due_ns = min(self._held.values(), default=FAR_FUTURE)

    def _reconsider(self) -> None:
        for track in self._archive.tracks.values():
            if self._patterns.asked_for(track.key) != self._open.get(track):
                self._restate(track)

    def _restate(self, track: Track) -> None:
        """Say what a relay would say on opening the instrument."""
        asked = self._patterns.asked_for(track.key)
        if asked is None:
            if self._open.pop(track, None):
                self._receiver.forget(track.key)
            return
        self._open[track] = asked
        if tracked := self._receiver.tracked.get(track.key):
            tracked.ask(asked)
        number = self._feeds.setdefault(track.feed, len(self._feeds))
        news = replies.FeedNews(track.feed, "replay", track.epoch)
        self._receiver.apply([replies.FeedRecord(number, news)], first=True)
        records: list[InstrumentRecord] = [replies.Open(0, track.name, asked.as_served())]
        records.append(replies.TapeRecord(0, track.event_seq, None, None, None))
        for interval_ns in asked.bars:
            page = track.bars.page(track.rules, interval_ns, track.event_seq, None)
            records.append(replies.Recent(0, interval_ns, track.rules, replies.BarsPage(**page)))
        if track.moving:
            self._moving.add(track)
        else:
            records += [track.book_record()] if track.withheld else [track.book_record(), Sync(0, None)]
        self._send(track, records)

    def _send(self, track: Track, records: Sequence[InstrumentRecord | BarsClosed]) -> None:
        number, wire_id = self._feeds[track.feed], self._ids.setdefault(track, len(self._ids))
        for record in records:
            record.id = wire_id
        self._receiver.apply([replies.FromFeed(number), *records], first=True)
        self._receiver.feeds.prove(replies.DataHeader(0, 0, 0, [*[None] * number, 0]), 0)

    def _end(self) -> None:
        self._ended = True
        self._release(FAR_FUTURE)
        tracks = self._archive.tracks
        for pattern in self._patterns.by_id.values():
            if not select(canonical(pattern.text), tracks):
                hint = suggest(pattern.text, [track.name for track in tracks.values()])
                self._mailbox.notify("unmatched", f"no instrument matches {pattern.text!r}; {hint}")


def _no_time() -> int:
    """The archive's own time is the only one, so no book ages while the application thinks."""
    return 0
