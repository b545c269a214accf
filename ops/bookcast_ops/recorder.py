"""`bookcast record`: a trunk follower that writes each feed to a folder of segments."""

import fcntl
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from bookcast_core.address import Address
from bookcast_core.archive import segments
from bookcast_core.feed import LOG_BYTES_DEFAULT
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.meters import Latencies
from bookcast_core.ports import Network
from bookcast_core.trunk.feeds import Feeds, Slot
from bookcast_core.trunk.follower import Outlet
from bookcast_core.wire import BAD_RECORD
from bookcast_ops import Failure
from bookcast_ops.archivist import Archivist, Bookmark, bookmarks_in

_BLOCK_NS: Final = 500 * MS
_BLOCK_BYTES: Final = 256 << 10

log = logging.getLogger("bookcast.record")


class Rotation(NamedTuple):
    bytes: int = 32 << 20
    age_ns: int = 3600 * SECOND


class _Shelf:
    """One feed's segments. A file is written once: after any stop, the next number begins."""

    def __init__(self, folder: Path, feed: str) -> None:
        self.opened_ns = self.written_ns = self.size = 0
        self._folder = folder
        self._feed = feed
        self._old = segments.find(folder).get(segments.stem(feed), {})
        self._number = max(self._old, default=0)
        self._file: BinaryIO | None = None

    def bookmarks(self) -> dict[str, Bookmark]:
        found: dict[str, Bookmark] = {}
        for path in reversed(self._old.values()):
            try:
                bookmarks_in((records for records, _ in segments.read_blocks(path)), found)
            except segments.Torn as torn:
                log.warning("%s", torn)
            except BAD_RECORD as error:
                raise Failure(f"cannot go on from {path}: {error}") from None
            if found:
                log.info("%s: going on from %s", self._feed, path)
                break
        return found

    def begin(self, opening: bytes, now_ns: int) -> None:
        self.close()
        self._number += 1
        self._file = (self._folder / segments.segment_name(self._feed, self._number)).open("xb")
        self.opened_ns = self.written_ns = now_ns
        self._write(segments.PREAMBLE + segments.block(opening))
        self.size = 0  # or books larger than a segment would rotate it for ever

    def add(self, records: bytes, now_ns: int) -> None:
        self.written_ns = now_ns
        if records:
            self._write(segments.block(records))

    def close(self) -> None:
        if self._file:
            self._write(segments.seal())
            os.fsync(self._file)
            self._file.close()
            self._file = None

    def _write(self, data: bytes) -> None:
        assert self._file
        self.size += self._file.write(data)
        self._file.flush()


class Recorder:
    """Raises OSError if the disk fails. What was written until then stays readable."""

    finished = False

    def __init__(
        self, network: Network, upstreams: Sequence[Address], node_id: str, folder: Path, rotation: Rotation
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._lock)
            raise Failure(f"another recorder is writing to {folder}") from None
        self._network = network
        self._folder = folder
        self._rotation = rotation
        self._started_ns = network.now_ns()
        self._unwritten = 0
        self._shelves: dict[Slot, tuple[_Shelf, Archivist]] = {}
        outlet = Outlet(self._count, Latencies())
        self._feeds = Feeds(network, upstreams, node_id, "recorder", LOG_BYTES_DEFAULT, outlet, lambda: FAR_FUTURE)

    def turn(self) -> int:
        wake_ns = self._feeds.turn()
        now_ns, full = self._network.now_ns(), self._unwritten >= _BLOCK_BYTES
        if full:
            self._unwritten = 0
        for slot in self._feeds.slots.values():
            if slot not in self._shelves:
                shelf = _Shelf(self._folder, slot.follower.feed.name)
                self._shelves[slot] = shelf, Archivist(shelf.bookmarks(), self._started_ns)
            self._record(slot, *self._shelves[slot], now_ns, full)
        return wake_ns

    def close(self) -> None:
        now_ns = self._network.now_ns()
        self._feeds.close()
        for shelf, archivist in self._shelves.values():
            if archivist.feed:
                shelf.add(archivist.collect(now_ns), now_ns)
                shelf.close()
        os.close(self._lock)

    def _count(self, message: bytes, sent_ns: int) -> None:
        self._unwritten += len(message)

    def _record(self, slot: Slot, shelf: _Shelf, archivist: Archivist, now_ns: int, full: bool) -> None:
        follower, holes = slot.follower, archivist.holes
        for each in {follower, slot.serving or follower}:
            mirror = each.mirror
            if each is slot.serving:
                changed = [mirror.copies[instrument_id] for instrument_id in mirror.changed]
                archivist.due |= dict.fromkeys([*changed, *mirror.happened, *mirror.shifted])
            mirror.forget_changes()
        moving = slot.serving is not follower and not follower.mirror.unjoined
        if slot.serving and (moving or full or now_ns >= shelf.written_ns + _BLOCK_NS):
            shelf.add(archivist.collect(now_ns), now_ns)
            aged = shelf.size and now_ns >= shelf.opened_ns + self._rotation.age_ns
            if not moving and (aged or shelf.size >= self._rotation.bytes):
                shelf.begin(archivist.open_segment(slot.serving.feed, now_ns), now_ns)
        if moving:
            slot.serving = follower
            shelf.begin(archivist.open_segment(follower.feed, now_ns), now_ns)
            log.info("recording %s to %s", follower.feed.name, self._folder)
        if archivist.holes > holes:
            log.warning("%s: marked %d holes in the archive", follower.feed.name, archivist.holes - holes)
