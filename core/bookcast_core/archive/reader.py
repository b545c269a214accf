"""Plays an archive: its feeds merged by time, their books kept and checked, from a start to a proper end."""

import heapq
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from operator import itemgetter
from pathlib import Path
from typing import Any, Final

from bookcast_core import kinds
from bookcast_core.archive import segments
from bookcast_core.archive.ordering import FeedReader, Step
from bookcast_core.archive.segments import ArchiveError
from bookcast_core.bars import BarHistory, Built, Rules
from bookcast_core.book import OutOfStep, Replica
from bookcast_core.freshness import SECOND
from bookcast_core.times import Time, read_time
from bookcast_core.wire import BAD_RECORD, Record, pack, unpack_one

TICK: Final = -2
READY: Final = -3  # the instruments are known, and nothing has happened to them yet

_NO_BOOK: Final = "archive: waiting for a snapshot"


class Track:
    """An instrument, as of the item last played."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.name = self.feed = self.source = self.epoch = ""
        self.definition: dict[str, Any] = {}
        self.rules = Rules(())
        self.book = Replica(0)
        self.withheld: str | None = _NO_BOOK  # why `book` must not be shown
        self.event_seq = 0  # events are numbered afresh, with no holes
        self.bars = BarHistory()
        self.bar_ends: dict[int, int] = {}  # of the last final one, by interval


# `ts_recv`, the instrument if it is about one, and a DEFINE, a state record of one update, a SYNC with a reason,
# an event, a CLOSED that names its feed, a TORN, a TICK or a READY.
Item = tuple[int, Track | None, Record]


class Archive:
    def __init__(self, path: Path, start: Time | None = None, end: Time | None = None) -> None:
        """`path` is a recorder's folder, or one segment."""
        self.path = path
        self.tracks: dict[str, Track] = {}  # by folded name
        self._start_ns = None if start is None else read_time(start, "start", small_seconds=True)
        self._end_ns = None if end is None else read_time(end, "end", small_seconds=True)
        if self._start_ns is not None and self._end_ns is not None and self._end_ns <= self._start_ns:
            raise ArchiveError("the end must be after the start")
        if not segments.is_archive(path):
            cause = "`bookcast record` makes one, and `bookcast handler --replay` plays a venue's capture"
            raise ArchiveError(f"{path} is not an archive: {cause if path.exists() else 'there is no such path'}")
        feeds = [list(each.values()) for each in segments.find(path).values()] if path.is_dir() else [[path]]
        self._feeds = [FeedReader(each, self._start_ns) for each in feeds]
        self._running = len(self._feeds)
        self.size = sum(feed.size for feed in self._feeds)

    def report_progress(self, on_read: Callable[[int], None]) -> None:
        """`on_read` is given the size of each block, which add up to about `size`."""
        for feed in self._feeds:
            feed.on_read = on_read

    def play(self, tick_ns: int = 0) -> Iterator[Item]:
        """With `tick_ns`, a TICK comes before the first item past each multiple of it, while books are as they were."""
        start_ns, now_ns, tick_due_ns, ready = self._start_ns, 0, 0, False
        try:
            for step in heapq.merge(*map(self._steps, self._feeds), key=itemgetter(0)):
                if not self._running:
                    break
                if self._end_ns is not None and step[0] >= self._end_ns:
                    now_ns = self._end_ns
                    break
                now_ns = max(now_ns, step[0])
                if start_ns is not None and now_ns >= start_ns:
                    for track in self.tracks.values():
                        yield from ((start_ns, track, record) for record in self.opening(track))
                    start_ns = None
                if not ready and start_ns is None and step[2][0] != kinds.DEFINE:
                    ready = True
                    yield 0, None, [READY]
                if tick_ns and now_ns > tick_due_ns:
                    tick_due_ns = now_ns + -now_ns % tick_ns
                    yield now_ns, None, [TICK]
                if (item := self._apply(step)) and (start_ns is None or item[2][0] < 0):
                    yield item
            if start_ns is not None:
                last = datetime.fromtimestamp(now_ns // SECOND, UTC)
                raise ArchiveError(f"{self.path} has nothing from that start on; it runs to {last:%Y-%m-%dT%H:%M:%S}")
            yield from filter(None, map(self._apply, self._ending(now_ns)))
        except ArchiveError:
            raise
        except BAD_RECORD as error:
            raise ArchiveError(f"{self.path} holds a malformed record: {error!r:.200}") from None

    def opening(self, track: Track) -> list[Record]:
        """For a reader who comes in now."""
        book = [kinds.SYNC, 0, track.withheld] if track.withheld else unpack_one(track.book.snapshot())
        return [[kinds.DEFINE, 0, track.definition], book]

    def _steps(self, feed: FeedReader) -> Iterator[Step]:
        yield from feed
        self._running -= 1
        yield from feed.lapse()

    def _apply(self, step: Step) -> Item | None:
        ts_recv, key, record = step
        if not key:
            return ts_recv, None, record
        kind = record[0]
        track = self.tracks.get(key) or self.tracks.setdefault(key, Track(key))
        try:
            if kind == kinds.SNAPSHOT:
                track.book, track.withheld = Replica(0), None
                track.book.join(record)
            elif kind < kinds.FIRST_EVENT:
                if track.withheld or not track.book.apply(record) or kind > kinds.DELTA:
                    return None
            elif kind < kinds.FIRST_UNSEQUENCED:
                if kind == kinds.BAR:
                    end_ns = record[7] + record[8]
                    if end_ns <= track.bar_ends.get(record[7], 0):
                        return None  # a standby closed it too
                    track.bar_ends[record[7]] = end_ns
                track.event_seq += 1
                record[2:4] = track.event_seq, 1
                if kind == kinds.BAR:
                    track.bars.add(record, pack(record), len(self.tracks))
                elif kind == kinds.GAP:
                    track.bars.gap_seq = track.event_seq
            elif kind == kinds.DEFINE:
                track.definition, track.name = record[2], record[2]["name"]
                track.rules = Rules.from_fields(record[2].get("bars"))
                track.feed, track.source, track.epoch = record[3].values()
            elif kind == kinds.SYNC:
                track.withheld = record[2]
            else:
                track.book.verify(record)
                return None
        except OutOfStep as error:
            track.withheld = f"archive: {error}"
            record = [kinds.SYNC, 0, track.withheld]
        return ts_recv, track, record

    def _ending(self, now_ns: int) -> Iterator[Step]:
        """As any replay ends: the open bars close, and then the market."""
        for key, track in self.tracks.items():
            packed = track.book.fields.get("bars")
            for bar in map(Built.parse, unpack_one(packed) if packed else ()):
                head = [kinds.BAR, 0, 1, 1, track.book.seq, bar.end, now_ns]
                yield now_ns, key, [*head, *bar._replace(incomplete=True)]
        for feed in dict.fromkeys(track.feed for track in self.tracks.values()):
            yield now_ns, "", [kinds.CLOSED, feed, now_ns, True]
        for key, track in self.tracks.items():
            book = track.book
            if book.fields.get("phase") != "closed":
                yield now_ns, key, [kinds.DELTA, 0, book.seq + 1, 1, book.ts_event, now_ns, [], [], {"phase": "closed"}]
                yield now_ns, key, [kinds.PHASE, 0, 1, 1, book.seq, book.ts_event, now_ns, "closed"]
