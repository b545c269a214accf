"""Plays an archive: its feeds merged by time, from a start to a proper end."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Final

from bookcast_core.archive import segments
from bookcast_core.archive.ordering import ENDED, FeedReader, Step
from bookcast_core.archive.records import Damage, Defined, FeedClosed, Passed, Ready, Tick
from bookcast_core.archive.segments import ArchiveError
from bookcast_core.archive.tracks import Track as Track
from bookcast_core.protocol import records
from bookcast_core.protocol.wire import SEQ_MAX
from bookcast_core.tape.bars import Closed
from bookcast_core.tape.repeats import Repeats
from bookcast_core.times import NUMBER_NS_MIN, Time, format_time, read_time

_BY_OWN_STAMP: Final = (records.TradeRecord, records.BreakRecord, records.GapRecord)
_SEQUENCED: Final = (records.StateRecord, records.EventRecord)
_NO_END: Final = 1 << 80

# Its time, the instrument if it is about one, and a record. That is a state record of one update, a `Sync` with a
# reason, an event, or one of the kinds of news in archive/records.py.
Item = tuple[int, Track | None, records.Record]
_Sourced = tuple[int, str, records.Record, FeedReader]


class Archive:
    def __init__(
        self, path: Path, start: Time | None = None, end: Time | None = None, names: tuple[str, str] = ("start", "end")
    ) -> None:
        """`path` is a recorder's folder, or one segment. `names` are what the user calls the two bounds."""
        self.path = path
        self.tracks: dict[str, Track] = {}  # by canonical name
        if not segments.is_archive(path):
            cause = "`bookcast record` makes one, and `bookcast handler --replay` plays a venue's capture"
            raise ArchiveError(f"{path} is not an archive: {cause if path.exists() else 'there is no such path'}")
        self._segments = [list(each.values()) for each in segments.find(path).values()] if path.is_dir() else [[path]]
        self._start_ns = None if start is None else self._read_bound(start, names[0])
        self._end_ns = _NO_END if end is None else self._read_bound(end, names[1])
        if self._start_ns is not None and self._end_ns <= self._start_ns:
            raise ArchiveError("the end must be after the start")
        self._feeds = [FeedReader(each, self._start_ns) for each in self._segments]
        self._running = self._readable = len(self._feeds)
        self._repeats = Repeats()
        self._owners: dict[str, FeedReader] = {}  # by canonical name, as two feeds may have the same one
        self._definitions: dict[tuple[str, FeedReader], Defined] = {}
        self._clashing: set[FeedReader] = set()
        self.size = sum(feed.size for feed in self._feeds)

    def report_progress(self, on_read: Callable[[int], None]) -> None:
        """`on_read` is given the size of each block, which add up to about `size`."""
        for feed in self._feeds:
            feed.on_read = on_read

    def play(self, tick_ns: int = 0) -> Iterator[Item]:
        """A `Tick` comes before the first item past each multiple of `tick_ns`, while books are as they were."""
        start_ns, now_ns, tick_due_ns, ready = self._start_ns, 0, 0, False
        for ts_recv, key, record, feed in heapq.merge(*map(self._steps, self._feeds), key=itemgetter(0)):
            if not self._running:
                break
            if ts_recv >= self._end_ns and now_ns <= 0:
                raise self._out_of_range("before that end")
            now_ns = min(max(now_ns, ts_recv), self._end_ns)
            if start_ns is not None and now_ns >= start_ns:
                yield from ((start_ns, track, each) for track in self.tracks.values() for each in track.opening())
                start_ns = None
            if not ready and start_ns is None and not isinstance(record, Defined):
                ready = True
                yield 0, None, Ready()
            if tick_ns and now_ns > tick_due_ns:
                tick_due_ns = now_ns + -now_ns % tick_ns
                yield now_ns, None, Tick()
            if now_ns == self._end_ns:
                break
            is_owned = not key or (self._owners.get(key) is feed and isinstance(record, _SEQUENCED))
            for step in [(ts_recv, key, record)] if is_owned else self._arbitrate(ts_recv, key, record, feed):
                if (item := self._apply(step)) and (start_ns is None or isinstance(step[2], Damage)):
                    yield item
        if start_ns is not None:
            raise self._out_of_range("from that start on")
        yield from filter(None, map(self._apply, self._ending(now_ns)))

    def _read_bound(self, value: Time, name: str) -> int:
        try:
            return read_time(value, name)
        except ValueError:
            # A number such as 5 means a time only where the archive itself is from about 1970.
            if not 0 < self._first_ns() < NUMBER_NS_MIN:
                raise
            return read_time(value, name, small_seconds=True)

    def _first_ns(self) -> int:
        return min(filter(None, (next(_times(paths), 0) for paths in self._segments)), default=0)

    def _out_of_range(self, where: str) -> ArchiveError:
        ends = ((max(_times([path]), default=0) for path in reversed(paths)) for paths in self._segments)
        first_ns, last_ns = self._first_ns(), max(next(filter(None, each), 0) for each in ends)
        span = f"it runs from {format_time(first_ns)} to {format_time(last_ns)}" if last_ns else "it is empty"
        return ArchiveError(f"{self.path} has nothing {where}; {span}")

    def _steps(self, feed: FeedReader) -> Iterator[_Sourced]:
        """A trade that came late is played when it came, but it belongs to the span that holds its own `ts_recv`."""
        start_ns, end_ns, over = self._start_ns or 0, self._end_ns, False
        try:
            for ts_recv, key, record in feed:
                over = over or ts_recv >= end_ns
                if over and feed.whole_ns >= end_ns:
                    break
                if over:
                    if ts_recv < end_ns and isinstance(record, _BY_OWN_STAMP):
                        yield ts_recv, key, record, feed
                elif ts_recv >= start_ns or feed.whole_ns >= start_ns or not isinstance(record, _BY_OWN_STAMP):
                    yield ts_recv, key, record, feed
        except ArchiveError as error:
            self._readable -= 1
            if not self._readable:
                raise
            yield 0, "", Damage(str(error)), feed
        if over:
            yield end_ns, "", Passed(), feed
        self._running -= 1
        yield from ((*step, feed) for step in feed.lapse())

    def _arbitrate(self, ts_recv: int, key: str, record: records.Record, feed: FeedReader) -> Iterator[Step]:
        """A name belongs to the first feed that has data under it, until that feed ends."""
        owner = self._owners.get(key)
        if isinstance(record, Defined):
            self._definitions[key, feed] = record
            if owner is feed or key not in self.tracks or self.tracks[key].feed == record.feed:
                yield ts_recv, key, record
        elif owner not in (None, feed):
            if feed not in self._clashing:
                self._clashing.add(feed)
                track, other = self.tracks[key], self._definitions[key, feed].feed
                yield ts_recv, "", Damage(f"feeds {track.feed} and {other} both have {track.name}; the first is played")
        else:
            if owner is None and ts_recv > 0:
                self._owners[key], definition = feed, self._definitions[key, feed]
                if self.tracks[key].feed != definition.feed:
                    yield ts_recv, key, definition
            yield ts_recv, key, record
            if isinstance(record, records.Sync) and record.reason is ENDED:
                self._owners.pop(key, None)

    def _apply(self, step: Step) -> Item | None:
        ts_recv, key, record = step
        if not key:
            return ts_recv, None, record
        track = self.tracks.get(key) or self.tracks.setdefault(key, Track(key))
        told = track.apply(record, self._repeats, len(self.tracks))
        return (ts_recv, track, told) if told else None

    def _ending(self, now_ns: int) -> Iterator[Step]:
        """Closes the open bars and then the market, as the end of any replay does."""
        for key, track in self.tracks.items():
            for bar in records.open_bars(track.book.fields):
                bar.state_seq, bar.ts_event, bar.ts_recv, bar.incomplete = track.book.seq, bar.end, now_ns, True
                yield now_ns, key, bar
        for feed in dict.fromkeys(track.feed for track in self.tracks.values()):
            yield now_ns, "", FeedClosed(feed, Closed(now_ns, ended=True))
        for key, track in self.tracks.items():
            book = track.book
            if book.fields.get("phase") != "closed":
                yield now_ns, key, records.Delta(0, book.seq + 1, 1, book.ts_event, now_ns, [], [], {"phase": "closed"})
                yield now_ns, key, records.PhaseRecord(0, SEQ_MAX, 1, book.seq, book.ts_event, now_ns, "closed")


def _times(paths: list[Path]) -> Iterator[int]:
    with suppress(ArchiveError):
        yield from (ts_recv for ts_recv, _, _ in FeedReader(paths) if ts_recv > 0)
