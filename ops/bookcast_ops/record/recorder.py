"""`bookcast record`: a trunk follower that writes each feed to a folder of segments."""

import fcntl
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple

from bookcast_core.archive import segments
from bookcast_core.archive.records import Bookmark
from bookcast_core.feed import LOG_BYTES_DEFAULT
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND, STALE_AFTER_NS
from bookcast_core.log import NEVER
from bookcast_core.metering.meters import Latencies
from bookcast_core.protocol.wire import Malformed
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Network
from bookcast_core.trunk.failover import FeedSelector, Slot
from bookcast_core.trunk.follower import FollowerOutput
from bookcast_ops import Failure
from bookcast_ops.record.archivist import Archivist, Timeline, bookmarks_in

_BLOCK_NS: Final = 500 * MS
_BLOCK_BYTES: Final = 256 << 10
_PAUSE_NS: Final = 500 * MS  # turns are never this far apart unless the recorder itself is held up
_RESUME_EVERY_NS: Final = SECOND  # resume at most this often, as each resumption writes every book
_PAUSED: Final = "the recorder was paused or overloaded"

log = logging.getLogger("bookcast.record")


class Rotation(NamedTuple):
    bytes: int = 32 << 20
    age_ns: int = 3600 * SECOND


class _SegmentWriter:
    """Writes one feed's segments. A file is never reopened: after any stop, the next number begins."""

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
            except (Malformed, segments.ArchiveError) as error:
                log.warning("%s is damaged, and only its start is gone by: %.200s", path, error)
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
        self.size = 0  # the opening is not counted, or books larger than a segment would rotate it for ever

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


class _Recording:
    """Decides when one feed's blocks and segments are written, and when a client would have seen it stale."""

    def __init__(
        self, slot: Slot, folder: Path, rotation: Rotation, started_ns: int, wall_ns: Callable[[], int]
    ) -> None:
        self._slot = slot
        self._folder = folder
        self._rotation = rotation
        self._wall_ns = wall_ns
        self._segment_writer = _SegmentWriter(folder, slot.follower.feed.name)
        self._archivist = Archivist(self._segment_writer.bookmarks(), started_ns)
        self._expiry_ns = FAR_FUTURE  # when the books go stale, unless a newer proof comes
        self._turned_ns = self._resumed_ns = NEVER

    def before_reading(self, now_ns: int) -> None:
        """If the proof has expired, writes what came in time and starts a lapse, since what comes next is late."""
        if now_ns >= self._expiry_ns and not self._archivist.lapse:
            self._write(min(self._turned_ns, self._expiry_ns))
            self._lapse(self._expiry_ns, now_ns)
        self._turned_ns = now_ns

    def after_reading(self, now_ns: int, *, full: bool) -> None:
        slot, segment_writer, archivist = self._slot, self._segment_writer, self._archivist
        follower, holes = slot.follower, archivist.holes
        if now_ns >= max(self._expiry_ns, self._turned_ns + _PAUSE_NS) and not archivist.lapse:
            # The recorder was held up while reading, so late updates are mixed with the others.
            self._lapse(segment_writer.written_ns, now_ns)
        self._take_changes(now_ns)
        moving = slot.has_loaded_epoch
        if slot.serving:
            if archivist.timeline:
                self._expiry_ns = slot.serving.feed.proved_ns + STALE_AFTER_NS
            if archivist.lapse and self._resumed_ns + _RESUME_EVERY_NS <= now_ns < self._expiry_ns:
                self._resumed_ns, full = now_ns, True
                archivist.set_lapse(None, now_ns)
            if moving or full or now_ns >= segment_writer.written_ns + _BLOCK_NS:
                self._write(now_ns)
                aged = segment_writer.size and now_ns >= segment_writer.opened_ns + self._rotation.age_ns
                if not moving and (aged or segment_writer.size >= self._rotation.bytes):
                    segment_writer.begin(archivist.open_segment(slot.serving.feed, now_ns), now_ns)
        if moving:
            self._begin_epoch(now_ns)
        if archivist.holes > holes:
            log.warning("%s: marked %d holes in the archive", follower.feed.name, archivist.holes - holes)

    def close(self, now_ns: int) -> None:
        if self._archivist.feed:
            self.before_reading(now_ns)
            self._segment_writer.add(self._archivist.collect(now_ns, last=True), now_ns)
            self._segment_writer.close()

    def _take_changes(self, now_ns: int) -> None:
        slot, archivist = self._slot, self._archivist
        if slot.serving:
            mirror = slot.serving.mirror
            changed = [mirror.copies[instrument_id] for instrument_id in mirror.changed]
            archivist.due |= dict.fromkeys([*changed, *mirror.happened, *mirror.shifted])
            if changed and archivist.timeline:
                archivist.timeline.observe(changed[-1].book.ts_recv, now_ns, current=not archivist.lapse)
        slot.forget_changes()

    def _begin_epoch(self, now_ns: int) -> None:
        archivist, feed = self._archivist, self._slot.follower.feed
        self._slot.adopt()
        if feed.source != "replay":
            guess_ns = archivist.timeline.at(now_ns) if archivist.timeline else self._wall_ns()
            archivist.timeline = Timeline(feed, now_ns, guess_ns)
            self._expiry_ns = feed.proved_ns + STALE_AFTER_NS
            archivist.lapse = self._reason(now_ns) if now_ns >= self._expiry_ns else None
        self._segment_writer.begin(archivist.open_segment(feed, now_ns), now_ns)
        log.info("recording %s to %s", feed.name, self._folder)

    def _lapse(self, since_ns: int, now_ns: int) -> None:
        self._archivist.set_lapse(self._reason(now_ns), since_ns)
        self._write(now_ns)

    def _reason(self, now_ns: int) -> str:
        feed = (self._slot.serving or self._slot.follower).feed
        return feed.fault or (_PAUSED if now_ns > self._turned_ns + _PAUSE_NS else "the feed is lagging")

    def _write(self, now_ns: int) -> None:
        self._segment_writer.add(self._archivist.collect(now_ns), now_ns)


class Recorder:
    """Raises OSError if the disk fails. What was written until then stays readable."""

    finished = False

    def __init__(
        self,
        network: Network,
        upstreams: Sequence[Address],
        node_id: str,
        folder: Path,
        rotation: Rotation,
        wall_ns: Callable[[], int] = int,
    ) -> None:
        """`wall_ns` gives the time of day, which dates a feed until its own stamps have been seen."""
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
        self._wall_ns = wall_ns
        self._recordings: dict[Slot, _Recording | None] = {}  # None for a feed that cannot be recorded
        output = FollowerOutput(self._count, Latencies())
        self._feeds = FeedSelector(
            network, upstreams, node_id, "recorder", LOG_BYTES_DEFAULT, output, lambda: FAR_FUTURE
        )

    def turn(self) -> int:
        self._for_each(lambda recording: recording.before_reading(self._network.now_ns()))
        wake_ns = self._feeds.turn()
        full = self._unwritten >= _BLOCK_BYTES
        if full:
            self._unwritten = 0
        for slot in self._feeds.slots.values():
            if slot not in self._recordings:
                self._recordings[slot] = self._begin(slot)
            elif self._recordings[slot] is None:
                slot.forget_changes()
        self._for_each(lambda recording: recording.after_reading(self._network.now_ns(), full=full))
        return wake_ns

    def close(self) -> None:
        self._feeds.close()
        self._for_each(lambda recording: recording.close(self._network.now_ns()))
        os.close(self._lock)

    def _count(self, message: bytes, sent_ns: int) -> None:
        self._unwritten += len(message)

    def _begin(self, slot: Slot) -> _Recording | None:
        name = slot.follower.feed.name
        for other in (each.follower.feed.name for each in self._recordings):
            if segments.stem(other) == segments.stem(name):
                log.error("%s is not recorded: its files would have the same names as those of %s", name, other)
                return None
        return _Recording(slot, self._folder, self._rotation, self._started_ns, self._wall_ns)

    def _for_each(self, step: Callable[[_Recording], None]) -> None:
        """Runs `step` on each feed. A bug ends only that feed's recording, unless no other feed is left."""
        for slot, recording in self._recordings.items():
            try:
                if recording:
                    step(recording)
            except OSError:
                raise
            except Exception:
                log.exception("%s is no longer recorded, after an internal error", slot.follower.feed.name)
                self._recordings[slot] = None
                if not any(self._recordings.values()):
                    raise Failure("no feed can be recorded") from None
