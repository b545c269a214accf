"""Flow control by acknowledgement. Sockets hide megabytes, so only the reader's own word counts."""

from collections import deque
from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.wire import Malformed

QUEUEING_NS: Final = 160 * MS  # A message may wait this much longer than the session's shortest round trip.

_MESSAGES_MAX: Final = 2048
_BYTES_MIN: Final = 4096


class Window:
    """Bounded in messages, in time and in bytes. The byte bound follows what the link has shown it can carry."""

    __slots__ = ("_bytes_max", "_flights", "bytes", "late_acks", "limit", "round_trip_ns", "seq")

    def __init__(self, bytes_max: int) -> None:
        self.seq = 0
        self.bytes = 0
        self.late_acks = 0  # Counts the acknowledgements in a row that were late.
        self.limit = self._bytes_max = bytes_max
        self.round_trip_ns = SECOND
        self._flights: deque[tuple[int, int, int]] = deque()  # Each is (time sent, size, bytes then in flight).

    def send(self, size: int, now_ns: int, slack_ns: int) -> bool:
        """Count a message. False if the window is shut behind it. `slack_ns` is delay of the relay's own making."""
        flights = self._flights
        self.seq += 1
        self.bytes += size
        flights.append((now_ns, size, self.bytes))
        return (
            now_ns - flights[0][0] <= self.round_trip_ns + QUEUEING_NS + slack_ns
            and self.bytes < self.limit
            and len(flights) < _MESSAGES_MAX
        )

    def pass_over(self) -> None:
        """Counts a message that needs no acknowledgement. Call it only while none is in flight."""
        self.seq += 1

    def acknowledge(self, seq: int, away_ns: int, now_ns: int, slack_ns: int) -> None:
        """`away_ns` is for how long the client was not reading, which is no fault of its link."""
        flights = self._flights
        if seq > self.seq:
            raise Malformed("an acknowledgement is for a message that was never sent")
        newest, lag_ns = None, self.lag_ns(now_ns)
        while len(flights) > self.seq - seq and flights:
            newest = flights.popleft()
            self.bytes -= newest[1]
        if newest:
            sent_ns, _, in_flight = newest
            self.round_trip_ns = min(self.round_trip_ns, now_ns - sent_ns)
            allowed_ns = self.round_trip_ns + QUEUEING_NS + slack_ns
            self.late_acks = self.late_acks + 1 if lag_ns > allowed_ns else 0
            took_ns = max(now_ns - sent_ns - max(away_ns, 0), MS)
            carried = in_flight * allowed_ns // took_ns
            limit = carried if took_ns > allowed_ns else max(self.limit, carried)
            self.limit = min(max(limit, _BYTES_MIN), self._bytes_max)

    def lag_ns(self, now_ns: int) -> int:
        """The age of the oldest unacknowledged message."""
        return now_ns - self._flights[0][0] if self._flights else 0

    def has_drained(self, now_ns: int) -> bool:
        return (
            self.lag_ns(now_ns) <= self.round_trip_ns + QUEUEING_NS // 2
            and self.bytes <= self.limit // 2
            and len(self._flights) <= _MESSAGES_MAX // 2
        )
