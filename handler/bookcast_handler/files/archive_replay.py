"""A source that serves an archive again, under a new epoch. Its bars are the recorded ones."""

import logging
from collections.abc import Sequence
from itertools import chain
from typing import Any, Final

from bookcast_core.archive.reader import Archive, Item, Track
from bookcast_core.archive.records import Damage, Defined, FeedClosed
from bookcast_core.archive.segments import ArchiveError
from bookcast_core.book.numbers import to_decimal
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol.records import SnapshotRecord, Sync
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.tape.bars import Closed
from bookcast_handler.publish.publication import Publication
from bookcast_handler.publish.writer import Writer

_ITEMS_PER_TURN: Final = 512

log = logging.getLogger("bookcast.handler")


class ArchiveReplay:
    kind = "replay"

    def __init__(
        self, archive: Archive, symbols: Sequence[str] = (), speed: float | None = 1.0, start_after_ns: int = 0
    ) -> None:
        """A `speed` of None plays the archive as fast as possible."""
        items, ahead = archive.play(), []
        for item in items:
            ahead.append(item)
            if item[1] and not isinstance(item[2], Defined):
                break
        if not archive.tracks:
            causes = [record.message for _, _, record in ahead if isinstance(record, Damage)]
            raise ArchiveError("; ".join([f"{archive.path} holds no instrument", *causes[:1]]))
        self.name = next(iter(archive.tracks.values())).feed
        self.ended = False
        self._archive = archive
        self._items = chain(ahead, items)
        self._symbols = set(map(canonical, symbols))
        self._speed = speed
        self._start_ns = start_after_ns
        self._next: Item | None = None
        self._origin_ns = self._ts_recv = 0
        self._writers: dict[Track, Writer] = {}
        self._closed: dict[str, Closed] = {}  # by feed
        self._alerts: list[str] = []

    def start(self, publication: Publication, now_ns: int) -> None:
        self._start_ns += now_ns
        self._publication = publication
        for track in self._archive.tracks.values():
            self._define(track)

    def step(self, now_ns: int) -> int:
        if self.ended or now_ns < self._start_ns:
            return FAR_FUTURE if self.ended else self._start_ns
        due_ns = now_ns
        for _ in range(_ITEMS_PER_TURN):
            item = self._next = self._next or self._read()
            if item is None:
                self._end()
                return FAR_FUTURE
            # An opening snapshot has the time of its last change, which may be old, so it does not set the pace.
            if self._speed and item[0] and (self._origin_ns or not isinstance(item[2], SnapshotRecord)):
                self._origin_ns = self._origin_ns or item[0]
                due_ns = self._start_ns + int((item[0] - self._origin_ns) / self._speed)
                if due_ns > now_ns:
                    break
            self._next = None
            self._play(item)
        return due_ns

    def status(self) -> dict[str, Any]:
        return {"alerts": self._alerts[-10:]}

    def _read(self) -> Item | None:
        try:
            return next(self._items, None)
        except ArchiveError as error:
            self._alert(f"{error}; the replay ends there")
            for writer in self._writers.values():
                writer.mark_stale("the archive cannot be read any further", writer.book.ts_recv)
                writer.phase("closed", writer.book.ts_event, writer.book.ts_recv)
            return None

    def _play(self, item: Item) -> None:
        ts_recv, track, record = item
        self._ts_recv = max(self._ts_recv, ts_recv)
        if isinstance(record, Damage):
            self._alert(record.message)
        elif isinstance(record, FeedClosed):
            self._closed[record.feed] = record.closed
            feeds = {each.feed for each in self._writers}
            earliest = min((self._closed.get(feed, Closed()) for feed in feeds), default=Closed())
            self._publication.clock.announce(earliest)
        elif track and isinstance(record, Defined):
            self._define(track)
        elif track and (writer := self._writers.get(track)):
            if isinstance(record, Sync):
                writer.mark_stale(record.reason or "", ts_recv)
            else:
                writer.repeat(record)

    def _define(self, track: Track) -> None:
        if not self._symbols or self._symbols & {track.key, track.key.partition(":")[2]}:
            tick, lot = (track.definition.get(name) for name in ("tick", "lot"))
            sizes = [f"{to_decimal(size):f}" if size else None for size in (tick, lot)]
            self._writers[track] = self._publication.define(track.name, sizes[0], sizes[1], track.rules)

    def _end(self) -> None:
        self.ended, self._publication.feed.ended_at = True, self._ts_recv
        names = [track.name for track in self._archive.tracks.values()]
        served = {form for track in self._writers for form in (track.key, track.key.partition(":")[2])}
        for symbol in sorted(self._symbols - served):
            self._alert(f"{self._archive.path} has no symbol {symbol!r}; {suggest(symbol, names)}")
        log.info("the replay has ended")

    def _alert(self, message: str) -> None:
        log.warning("%s", message)
        self._alerts.append(message)
