"""One feed's packets, from two lines and a retransmission service, made into one stream.

hole ──the other line, or a late packet──▶ in order
  └─reorder wait─▶ retransmission ──▶ in order
                     └─its wait, or a full buffer─▶ gap: books stale, a `TradeGap`, and a snapshot
"""

import logging
from collections import deque
from dataclasses import asdict
from typing import Any, Final, NamedTuple

from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.metering.meters import Histogram
from bookcast_handler.multicast.books import Books
from bookcast_handler.multicast.directory import StockDirectory
from bookcast_handler.multicast.lines import HEARTBEAT_NS, SILENCE_NS, Line, Lines
from bookcast_handler.multicast.protocol import END_OF_SESSION, FeedProtocol, Session
from bookcast_handler.multicast.reorder import Hole, ReorderBuffer, Run
from bookcast_handler.multicast.services import RecoveryTimeouts, Services
from bookcast_handler.publish.publication import JITTER_NS, SignOfLife
from bookcast_handler.venue import Restart

HISTORY_MESSAGES_MAX: Final = 1000  # a handler that starts later than this into a session starts from a snapshot

_ASK_AGAIN_NS: Final = 50 * MS
_BAR_REVIEW_NS: Final = 100 * MS
_HOLES_ASKED_AT_ONCE: Final = 32
_RELEASED_PER_CALL: Final = 8192
_NUMBER_MAX: Final = 1 << 62
_OVERDUE: Final = "the venue has gone silent"
_SILENT: Final = "no line from the venue has been heard for three heartbeats"

log = logging.getLogger("bookcast.handler")


class _Renumbering(NamedTuple):
    """Marks a restart of the numbering within one session id, by the venue's send times around it."""

    old_ns: int
    new_ns: int
    new_stop: int


_NO_RENUMBERING: Final = _Renumbering(-1, 0, 0)


class Channel:
    def __init__(
        self,
        protocol: FeedProtocol,
        directory: StockDirectory,
        services: Services,
        timeouts: RecoveryTimeouts,
        lines: int,
        *,
        beats: bool = True,
    ) -> None:
        """`beats` is False for a file that holds no heartbeats, because a pause in such a file is not a fault."""
        self.counters = directory.counters
        self.lines = Lines(lines)
        self.books = Books(protocol, directory, services)
        self.session: Session | None = None
        self._protocol = protocol
        self._directory = directory
        self._services = services
        self._retransmitter = services.retransmitter if protocol.sequencing.retransmission else None
        self._timeouts = timeouts
        self._delays = Histogram()
        self._buffer = ReorderBuffer(1, self.counters, self._delays)
        self._retired: deque[Session] = deque(maxlen=64)
        self._renumbering = _NO_RENUMBERING
        self._beats = beats
        self._heard_ns = self._heard_ts_recv = 0
        self._bars_due_ns = 0
        self._complete_ns = 0  # when the last packet arrived after which no message was missing
        self._doubt_ns = 0  # when this host was last seen to have dropped packets
        self._silent = True
        self._current_from = 1  # the books are out of date until the stream reaches this number
        self._ends_at: int | None = None

    def on_packet(self, line: Line | None, packet: bytes, now_ns: int, ts_recv: int) -> None:
        """`line` is None for the retransmission service."""
        protocol, buffer = self._protocol, self._buffer
        self.counters.packets += 1
        try:
            session, first, count, sent_ns = protocol.header(packet)
            stop = first + count if count > 0 else first
            if not 0 < first < _NUMBER_MAX:
                raise ValueError(f"its sequence number is {first}")
            usual = line and session == self.session and stop >= line.end and sent_ns >= self._renumbering.new_ns
            # Each packet comes on both lines, so skip the cost of splitting the second copy.
            needed = count > 0 and not (usual and stop <= buffer.next)
            messages = protocol.messages(packet, count) if needed else []
        except ValueError as error:
            self.counters.note("bad_packets", f"skipped a packet: {error}")
            return
        if line is None:
            if session == self.session and first < buffer.end and not self._is_of_old_numbering(stop, sent_ns):
                buffer.offer(first, Run(messages, now_ns, ts_recv), retransmitted=True)
                self._release()
            return
        line.packets += 1
        line.heard_ns = now_ns
        if usual:
            line.astray_since_ns = None
        elif self._admit(line, packet, now_ns, ts_recv):
            buffer = self._buffer
        else:
            self.counters.stragglers += 1
            return
        if stop > line.end:
            if first <= line.end:
                line.firm_end = stop
            line.end = stop
        if sent_ns > line.sent_ns:
            line.sent_ns = sent_ns
        end = buffer.end
        if stop > end or (stop == end and count <= 0):  # a repeat does not show that the feed is alive
            self._heard_ns, self._heard_ts_recv = now_ns, ts_recv
            if self._silent:
                self._silent, self._current_from = False, first
        if count <= 0:
            self._heartbeat(first, count, now_ns)
            return
        if first < end:
            self.lines.followed(line, first, now_ns)
        if stop > end:
            self.lines.led(line, max(first, end), stop, now_ns)
        if first == end == buffer.next:
            buffer.next = buffer.end = stop
            line.wins += count
            self.books.apply(messages, ts_recv)
        elif stop <= buffer.next:
            buffer.count_old(first, stop, count, now_ns)
        else:
            line.wins += buffer.offer(first, Run(messages, now_ns, ts_recv))
            self._release()
            while buffer.size > self._timeouts.reorder_messages:
                if buffer.is_blocked():
                    self.counters.reorder_overflows += 1
                    self._give_up(ts_recv)
                self._release()

    def tick(self, now_ns: int, read_ns: int, ts_recv: int) -> int:
        """Returns when to call again. Deadlines use `read_ns`, so that unread packets are not taken for lost."""
        if self.session is None:
            return FAR_FUTURE
        buffer = self._buffer
        self._release()
        while buffer.is_blocked() and read_ns >= self._deadline_ns(buffer.holes[0]):
            self._give_up(ts_recv)
            self._release()
        wakes = [self._request_missing(hole, now_ns, read_ns) for hole in buffer.holes[:_HOLES_ASKED_AT_ONCE]]
        if buffer.next < buffer.end:
            wakes.append(self._deadline_ns(buffer.holes[0]) if buffer.is_blocked() else now_ns)
        else:
            self._complete_ns = self._heard_ns
            if not self._silent:  # otherwise bars wait for what may be missing, or for the gap that says so
                self._move_bars(read_ns, ts_recv - (now_ns - read_ns))
        if not self._silent:
            wakes.append(self._heard_ns + SILENCE_NS)
            if read_ns >= wakes[-1]:
                self._silent = True
                self.counters.note("silences", f"every book is stale: {_SILENT}")
                self.books.builder.hide(_SILENT, ts_recv)
        wakes.append(self.books.tick(now_ns, ts_recv, current=not self._silent and buffer.next >= self._current_from))
        if self._ends_at == buffer.next and wakes[-1] > now_ns:
            self._ends_at = 0
            self._directory.close(ts_recv)
        return min(wakes)

    def sign_of_life(self) -> SignOfLife | None:
        return SignOfLife(self._heard_ns, HEARTBEAT_NS, _OVERDUE) if self._beats and self._heard_ns else None

    def doubt(self, now_ns: int) -> None:
        """Notes that this host dropped packets. Only a later packet can show which messages they held."""
        self._doubt_ns = now_ns

    def overdue_since_ns(self, now_ns: int) -> int:
        """Returns when the books began to wait for missing messages, if reordering cannot explain the wait."""
        if self._complete_ns < self._doubt_ns and not self._silent:
            return self._complete_ns
        since_ns = self._buffer.behind_since_ns()
        return since_ns if since_ns is not None and now_ns - since_ns > self._timeouts.reorder_ns else FAR_FUTURE

    def flush(self, ts_recv: int) -> None:
        """Declares every open hole a gap, because no more packets will come for this session."""
        while self._buffer.next < self._buffer.end:
            if self._buffer.is_blocked():
                self._give_up(ts_recv)
            self._release()

    def status(self) -> dict[str, Any]:
        figures = self._delays.figures_ns("reorder_delay") | self.lines.figures()
        return asdict(self.counters) | figures | {"reorder_fill": self._buffer.size / self._timeouts.reorder_messages}

    def alerts(self) -> list[str]:
        unmatched = ", ".join(self._directory.unmatched())
        alerts = [f"the venue has not listed {unmatched:.200}"] if unmatched else []
        if self.session is not None and self.books.needs_snapshot():
            remedy = (
                "waiting for a snapshot" if self._services.snapshots else "there is no snapshot service to mend them"
            )
            alerts.append(f"books are stale: {self.books.failure or remedy}")
        if self._buffer.size > self._timeouts.reorder_messages // 2:
            alerts.append("the reorder buffer is over half full; when it is full, the first hole is a gap")
        return alerts

    def _move_bars(self, read_ns: int, ts_recv: int) -> None:
        clock = self._directory.clock
        if not self._beats:
            clock.advance(ts_recv)
        elif read_ns >= self._bars_due_ns or clock.busy:
            self._bars_due_ns = read_ns + _BAR_REVIEW_NS
            session_is_over = self._ends_at == 0
            clock.hear(ts_recv, ts_recv if session_is_over else self._heard_ts_recv, HEARTBEAT_NS + JITTER_NS)

    def _admit(self, line: Line, packet: bytes, now_ns: int, ts_recv: int) -> bool:
        """Handles a packet that may start a new session or numbering. Returns False if it is from an old one."""
        session, first, count, sent_ns = self._protocol.header(packet)
        stop = first + max(count, 0)
        if session != self.session and session not in self._retired:
            self._begin(session, first, ts_recv)
            return True
        over = session != self.session or self._is_of_old_numbering(stop, sent_ns)
        if not over and stop >= line.end:
            line.astray_since_ns = None
            return True
        may_fall = self._protocol.sequencing.restart is Restart.NEW_SESSION_OR_FALL
        if not over and may_fall and self._protocol.made_ns(packet) > line.sent_ns:
            # A duplicate would have an old time. A lower number with a later time means a restart.
            after_leap = stop >= line.firm_end
            self._begin(session, first, ts_recv)
            if after_leap:
                self._distrust_history(first, ts_recv)
            self._renumbering = _Renumbering(line.sent_ns, sent_ns, stop)
            return True
        if line.astray_since_ns is None or line.astray_since_ns < self._heard_ns - SILENCE_NS:
            line.astray_since_ns = now_ns
        elif self._silent and count != END_OF_SESSION and now_ns - line.astray_since_ns >= SILENCE_NS:
            self._begin(session, first, ts_recv)
            self._distrust_history(first, ts_recv)
            return True
        return not over

    def _is_of_old_numbering(self, stop: int, sent_ns: int) -> bool:
        old_ns, new_ns, new_stop = self._renumbering
        return sent_ns <= old_ns or (sent_ns < new_ns and stop > new_stop)

    def _begin(self, session: Session, first: int, ts_recv: int) -> None:
        if self.session is not None:
            self.flush(ts_recv)
            self._retired.append(self.session)
            self.counters.restarts += 1
            log.info("the venue has started a session again, after message %d", self.books.last)
        self.session, self._renumbering, self._ends_at, self._silent = session, _NO_RENUMBERING, None, True
        self._buffer = ReorderBuffer(1, self.counters, self._delays)
        self.lines.restart()
        self.books.begin(session, ts_recv)
        only_history_can_help = self._retransmitter and not self._services.snapshots
        if first > HISTORY_MESSAGES_MAX and not (self._retired or only_history_can_help):
            log.info("joining the session at message %d: books need a snapshot", first)
            self._buffer.next = self._buffer.end = first
            self.books.skip(first, "the session began before this handler listened; books need a snapshot", ts_recv)

    def _distrust_history(self, first: int, ts_recv: int) -> None:
        """Skips the messages before `first`: they may have been applied already, and would repeat trades."""
        self._buffer.next = self._buffer.end = first
        if first > 1:
            self._lose(first, "the venue's numbering went back", ts_recv)

    def _heartbeat(self, first: int, count: int, now_ns: int) -> None:
        if self._protocol.sequencing.heartbeat_has_sequence:
            self._buffer.expect(first, now_ns)
        if count == END_OF_SESSION and self._ends_at is None:
            self._ends_at = first

    def _release(self) -> None:
        room = _RELEASED_PER_CALL
        while room > 0 and (run := self._buffer.take()):
            room -= len(run.messages)
            self.books.apply(run.messages, run.ts_recv)

    def _deadline_ns(self, hole: Hole) -> int:
        if not self._retransmitter:
            return hole.opened_ns + self._timeouts.reorder_ns
        return FAR_FUTURE if hole.waiting_since_ns is None else hole.waiting_since_ns + self._timeouts.retransmit_ns

    def _request_missing(self, hole: Hole, now_ns: int, read_ns: int) -> int:
        """Requests a hole's messages if a request is due. Returns when the next request will be due."""
        if not self._retransmitter or self.session is None:
            return FAR_FUTURE
        answered = hole.first >= hole.asked_stop
        due_ns = hole.opened_ns + self._timeouts.reorder_ns if answered else hole.asked_ns + _ASK_AGAIN_NS
        if read_ns < due_ns:
            return due_ns
        if hole.waiting_since_ns is None or (answered and not self._services.snapshots):
            hole.waiting_since_ns = now_ns  # with no snapshot service, each answer restarts the timeout
        hole.asked_ns, hole.asked_stop = now_ns, hole.first + self._protocol.request_reach
        self.counters.retransmit_requests += 1
        self._retransmitter(self._protocol.retransmit_request(self.session, hole.first, hole.stop))
        return now_ns + _ASK_AGAIN_NS

    def _give_up(self, ts_recv: int) -> None:
        hole = self._buffer.give_up()
        self.counters.lost += hole.stop - hole.first
        self._lose(hole.stop, f"the venue's messages {hole.first} to {hole.stop - 1} are lost", ts_recv)

    def _lose(self, stop: int, reason: str, ts_recv: int) -> None:
        self.counters.note("gaps", f"every book is stale: {reason}")
        self.books.skip(stop, reason, ts_recv)
        self._directory.trade_gap(reason, ts_recv)
