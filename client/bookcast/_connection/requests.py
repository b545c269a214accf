"""What one session sends: requests, a message at a time, and acknowledgements."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.wire import PAGE_BYTES, RawRecord, pack
from bookcast_core.transport.ports import Link

ACK_NS: Final = 75 * MS

_UNREAD_NS: Final = 250 * MS  # a shorter wait is not reported, and a longer one is reported this often
_MESSAGE_BYTES: Final = 56 << 10  # with one more record, still under the 64 KiB that any relay accepts
_UNANSWERED_MESSAGES_MAX: Final = 256

Request = Record | RawRecord


class Requests:
    """Records are made only as they are sent, and only so many are sent to a relay that says nothing."""

    def __init__(self, link: Link, opening: Iterator[Request], changes: Callable[[], Iterator[Request]]) -> None:
        self.queued: deque[Request] = deque()
        self.begun = False
        self.unanswered = 0  # messages sent since the relay was last heard
        self._drained = False
        self._link = link
        self._changes = changes
        self._records = self._all(opening)

    def flush(self, out_of_time: Callable[[], bool], *, changed: bool) -> bool:
        """False if there is more that could be sent."""
        if self._drained and not (changed or self.queued):
            return True
        self._drained = False
        while self.unanswered < _UNANSWERED_MESSAGES_MAX:
            parts, size = [], 0
            while size < _MESSAGE_BYTES and (record := next(self._records)) is not None:
                parts.append(pack(record))
                size += len(parts[-1])
            if parts:
                self.unanswered += 1
                self._link.send(b"".join(parts))
                self.begun = True
            if size < _MESSAGE_BYTES:
                self._drained = True
                break
            if out_of_time():
                return False
        return True

    def _all(self, opening: Iterator[Request]) -> Iterator[Request | None]:
        """Yields each request in turn, and None whenever there is nothing to send."""
        yield from opening
        while True:
            sent = False
            for record in self._changes():
                sent = True
                yield record
            while self.queued:
                sent = True
                yield self.queued.popleft()
            if not sent:
                yield None


class Acknowledgements:
    def __init__(self, link: Link) -> None:
        self.seq = 0  # The sequence of the last message that was read.
        self._link = link
        self._acked_seq = self._unacked_bytes = self._acked_ns = 0
        self._lagging = False  # What the relay was last told.
        self._timing: tuple[int, int, bool] | None = None

    def count(self, size: int, *, excused: bool) -> None:
        if excused and self._acked_seq == self.seq:
            self._acked_seq += 1
        self.seq += 1
        self._unacked_bytes += size

    def note_age(self, age_ns: int, conflated: bool) -> None:
        """How old a message's newest data was when it was read. It goes to the relay, for its operators."""
        _, worst_ns, was_conflated = self._timing or (0, 0, False)
        self._timing = age_ns, age_ns if age_ns > worst_ns else worst_ns, conflated or was_conflated

    def step(self, now_ns: int, away_ns: int, unread_ns: int, *, urgent: bool) -> int:
        """Send one if it is due. Returns when the next will be."""
        lagging, since_ns = unread_ns > _UNREAD_NS, now_ns - self._acked_ns
        if self.seq != self._acked_seq:
            due = urgent or self._unacked_bytes >= PAGE_BYTES or since_ns >= ACK_NS
        else:
            due = lagging and since_ns >= _UNREAD_NS
        if due or lagging != self._lagging:
            self._link.send(pack([kinds.ACK, self.seq, now_ns, away_ns, self._timing, unread_ns if lagging else 0]))
            self._timing, self._lagging = None, lagging
            self._acked_seq, self._acked_ns, self._unacked_bytes = self.seq, now_ns, 0
        if self.seq != self._acked_seq:
            return self._acked_ns + ACK_NS
        return self._acked_ns + _UNREAD_NS if lagging else FAR_FUTURE
