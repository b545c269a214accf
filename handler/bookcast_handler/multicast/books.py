"""A channel's books: fed its messages in order, and rebuilt from a snapshot when some are lost.

During a rebuild the old `BookBuilder` goes on publishing trades, so the tape lacks only what was really lost.
"""

import logging
from collections import deque
from typing import Final

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_handler.multicast.directory import StockDirectory
from bookcast_handler.multicast.protocol import FeedProtocol, Session
from bookcast_handler.multicast.services import Services, SnapshotConnection
from bookcast_handler.venue import Alignment

JOIN_MESSAGES_MAX: Final = 2_000_000
SNAPSHOT_SILENCE_NS: Final = 15 * SECOND

_RETRY_NS: Final = 100 * MS
_RETRY_NS_MAX: Final = 120 * SECOND  # which keeps a day of refusals within IEX's 1,000 requests
_POLL_NS: Final = MS
_WORK_PER_TURN: Final = 8192  # counted in messages when applying, and in levels when publishing
_APPLY: Final = Verdict.APPLY

Held = tuple[int, list[bytes]]  # the first number, and the messages

log = logging.getLogger("bookcast.handler")


class _Rebuild:
    """One attempt to rebuild the books: the snapshot is applied first, then the messages that came meanwhile."""

    def __init__(self, books: "Books", connection: SnapshotConnection, login: bytes, now_ns: int) -> None:
        self.connection = connection
        self.reader = books.protocol.snapshot_reader(books.session, books.last, login)
        self.builder = books.protocol.builder(books.directory, publishes_tape=False, whole=True)
        self.backlog: deque[list[bytes]] | None = None  # None until the snapshot has joined the stream
        self.heard_ns = self.beat_ns = now_ns
        connection.send(self.reader.request)

    def read(self, now_ns: int, ts_recv: int) -> bool:
        """Applies what the snapshot service has sent. Returns False if it has sent nothing new."""
        if data := self.connection.receive():
            messages = self.reader.read(data)
            self.heard_ns = now_ns if messages else self.heard_ns  # a heartbeat is not progress
            self.builder.load(messages, ts_recv)
        if self.reader.number is not None:
            self.connection.close()
        elif now_ns - self.beat_ns >= SECOND:
            self.beat_ns = now_ns
            self.connection.send(self.reader.heartbeat)
        return bool(data)


class Books:
    def __init__(self, protocol: FeedProtocol, directory: StockDirectory, services: Services) -> None:
        self.protocol = protocol
        self.directory = directory
        self.session: Session = 0
        self.last = 0  # the sequence number of the last message applied or skipped
        self.builder = protocol.builder(directory, publishes_tape=True, whole=False)
        self.failure: str | None = None  # why the last rebuild failed
        self._services = services
        self._counters = directory.counters
        self._joiner: Joiner[Held] = Joiner(JOIN_MESSAGES_MAX if services.snapshots else 0)
        self._rebuild: _Rebuild | None = None
        self._retry_ns = 0
        self._failures = 0
        self._was_whole = False

    def begin(self, session: Session, ts_recv: int) -> None:
        """Starts a new session of the venue, whose books are all empty."""
        self._abandon()
        self.builder.hide("waiting for the venue to list it in this session", ts_recv)
        self.builder = self.protocol.builder(self.directory, publishes_tape=True, whole=True)
        self.session, self.last, self.directory.missing = session, 0, None
        self._joiner.restart()
        self._joiner.join(0)

    def apply(self, messages: list[bytes], ts_recv: int) -> None:
        after = self.last
        self.last = last = after + len(messages)
        self._counters.updates += last - after
        verdict = self._joiner.offer(after, last, (after + 1, messages), last - after)
        if verdict is not _APPLY:
            self._counters.overflows += len(messages) * (verdict is Verdict.OVERFLOW and bool(self._services.snapshots))
        elif self._rebuild and self._rebuild.backlog is not None:
            self._rebuild.backlog.append(messages)
        self.builder.apply(messages, ts_recv)

    def skip(self, stop: int, reason: str, ts_recv: int) -> None:
        """Gives up on the messages numbered below `stop`, which makes every book stale."""
        self._was_whole |= self.builder.whole and self.last > 0
        self.last = stop - 1
        self._joiner.offer(self.last, self.last, (stop, []))
        if self._rebuild and self._rebuild.backlog is not None:
            self._counters.failed_joins += 1
            self._abandon()
        self.builder.lose_place(reason, ts_recv)

    def needs_snapshot(self) -> bool:
        return self.builder.spoiled or not self.builder.whole

    def tick(self, now_ns: int, ts_recv: int, *, current: bool) -> int:
        """Publishes the books once they are complete and the stream is `current`. Returns when to call again."""
        wake_ns = FAR_FUTURE
        if self._services.snapshots and self.needs_snapshot():
            try:
                wake_ns = self._advance_rebuild(now_ns, ts_recv)
            except (OSError, ValueError) as error:
                cause = error.strerror if isinstance(error, OSError) and error.strerror else error
                self.failure = f"the snapshot service failed: {cause}"
                self._counters.note("snapshot_failures", self.failure)
                self._abandon()
                wake_ns = self._back_off(now_ns)
        if current and self.builder.whole and not self.builder.showing:
            self.builder.show()
        return now_ns if self.builder.show_some(_WORK_PER_TURN, ts_recv) else wake_ns

    def _advance_rebuild(self, now_ns: int, ts_recv: int) -> int:
        rebuild = self._rebuild
        if rebuild is None:
            if now_ns < self._retry_ns or not self._services.snapshots:
                return self._retry_ns
            self._joiner.leave()
            self._counters.snapshot_requests += 1
            self._retry_ns = now_ns + _RETRY_NS
            rebuild = self._rebuild = _Rebuild(self, self._services.snapshots(), self._services.login, now_ns)
        busy = rebuild.reader.number is None and rebuild.read(now_ns, ts_recv)
        if rebuild.backlog is None:
            number = rebuild.reader.number
            last = None if number is None else number - (self.protocol.sequencing.alignment is Alignment.FETCHED_NEXT)
            # If the snapshot is ahead of the stream, wait for the stream, or the trades between would be lost.
            if last is None or last > self.last:
                if now_ns - rebuild.heard_ns >= SNAPSHOT_SILENCE_NS:
                    raise ValueError("it has stalled" if last is None else "its snapshot is ahead of the lines")
                return now_ns if busy else now_ns + _POLL_NS
            held = self._joiner.join(last)
            if held is None:
                self._counters.failed_joins += 1
                self.failure = "the snapshot was older than the last gap, or than the messages kept for it"
                self._abandon()
                return self._back_off(now_ns, 2 * SECOND)
            rebuild.backlog = deque(messages[max(0, last + 1 - first) :] for first, messages in held)
        room = 2 * _WORK_PER_TURN
        while rebuild.backlog and room > 0:
            room -= 1 + len(rebuild.backlog[0])
            rebuild.builder.apply(rebuild.backlog.popleft(), ts_recv)
        if not rebuild.backlog:
            self._replace(rebuild, now_ns, ts_recv)
        return now_ns

    def _replace(self, rebuild: _Rebuild, now_ns: int, ts_recv: int) -> None:
        if not rebuild.builder.whole:
            raise ValueError("its snapshot has a message that cannot be read")
        self.builder.hide("waiting for the venue to list it after a snapshot", ts_recv)
        rebuild.builder.take_over(self.builder)
        self.builder, self._rebuild, self.failure, self.directory.missing = rebuild.builder, None, None, None
        self._counters.joins += 1
        self._counters.recoveries += self._was_whole
        self._was_whole = True
        log.info("the books are rebuilt from a snapshot, and in step at message %d", self.last)
        if self.builder.spoiled:
            self._back_off(now_ns)
        else:
            self._failures = 0

    def _back_off(self, now_ns: int, most_ns: int = _RETRY_NS_MAX) -> int:
        self._retry_ns = now_ns + min(_RETRY_NS << self._failures, most_ns)
        self._failures = min(self._failures + 1, 16)
        return self._retry_ns

    def _abandon(self) -> None:
        if self._rebuild:
            self._rebuild.connection.close()
        self._rebuild = None
