"""The session protocol: who is admitted, what they send, and why they go."""

import logging
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from bookcast_core.freshness import FAR_FUTURE, SECOND, ClockBound
from bookcast_core.metering.meters import Latencies
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.requests import Ack, Goodbye, Hello, OtherVersion, Restate, SessionRequest, read_requests
from bookcast_core.protocol.wire import CloseReason, Malformed, close_record, pack
from bookcast_core.tape.resume import Cursor
from bookcast_core.transport.ports import Listener
from bookcast_core.trunk.server import REVOKED
from bookcast_relay.chores import STEP_COST, Chore, Series
from bookcast_relay.counters import RelayCounters
from bookcast_relay.fanout.delivery import Delivery
from bookcast_relay.fanout.directory import Directory
from bookcast_relay.fanout.proof import proved
from bookcast_relay.limits import Limits
from bookcast_relay.session.close import Close, over_limit
from bookcast_relay.session.inbox import QueuedRequest, bounded, bounded_hello
from bookcast_relay.session.service import Service
from bookcast_relay.session.state import Session
from bookcast_relay.session.window import Window

_PROBE_NS: Final = 5 * SECOND  # A paused session is sent something this often, which reveals a lost peer.
_STORM_SESSIONS: Final = 8
_RECENT_CLOSES: Final = 256
_ROUTINE_CLOSES: Final = (CloseReason.CLIENT_CLOSED, CloseReason.DISCONNECTED, CloseReason.DRAINING)
_SHORT_MESSAGE_BYTES: Final = 64
_MESSAGE_BYTES: Final = 64  # A waiting message takes this much memory beyond its length.
_RECORD_COST: Final = 6
_REQUEST_COST: Final = 25
_ADMIT_COST: Final = 30
_CLOSE_COST: Final = 40

log = logging.getLogger("bookcast.relay")


class ClosedSession(NamedTuple):
    name: str
    reason: CloseReason
    detail: str
    closed_ns: int


class Sessions:
    def __init__(self, listener: Listener, limits: Limits, latencies: Latencies, clock: Callable[[], int]) -> None:
        self.counters = RelayCounters()
        self.delivery = Delivery(listener, self.counters, limits.silence_seconds * SECOND)
        self.directory = Directory(self.delivery, limits)
        self.service = Service(self.delivery, self.directory, self.counters, clock)
        self.by_peer: dict[bytes, Session] = {}
        self.recent_closes: deque[ClosedSession] = deque(maxlen=_RECENT_CLOSES)
        self.refusal: Close | None = None  # While this is set, every new session is refused with it.
        self._news: dict[int | None, bytes] = {}  # These are the FEED records that a new session is sent first.
        self._latencies = latencies
        self._grants_version = listener.grants_version
        self._joining: dict[Session, None] = {}
        self._goodbyes: dict[bytes, bytes] = {}  # These are sent again to a closed peer that goes on talking.
        self._resumed_next = False
        self._ticks = Series(self.delivery.upkeep)
        self._listener = listener
        self._limits = limits
        self._clock = clock

    @property
    def in_storm(self) -> bool:
        return len(self._joining) >= _STORM_SESSIONS

    def oldest_needed_ns(self) -> int:
        """How far back the session that is furthest behind needs a new epoch's events."""
        proofs = (session.backlogs[0].proof for session in self.by_peer.values() if session.backlogs)
        times = (time_ns for proof in proofs for time_ns in proved(proof) if time_ns is not None)
        return min(times, default=FAR_FUTURE)

    def on_message(self, peer: bytes, message: bytes, first: Record, rest: Iterator[Record], now_ns: int) -> int:
        """Takes a message whose first record has been decoded. Returns the cost. `refuse` takes what it raises."""
        session, cost = self.by_peer.get(peer), _RECORD_COST
        if session is None:
            if goodbye := self._goodbyes.get(peer):
                self._listener.send(peer, [goodbye])
                return cost
            session, cost = self._admit(peer, first, now_ns), _ADMIT_COST
        elif session.undecoded:
            self._hold(session, message, now_ns)
            return cost + len(message) // 1000
        elif not session.closed:
            cost = self._on_record(session, first, now_ns)
        if session.closed:
            return cost
        session.heard_ns = now_ns
        if len(message) > _SHORT_MESSAGE_BYTES:
            self._hold(session, message, now_ns)
            return cost + len(message) // 1000 + self.delivery.start(session, self._decode(session, rest))
        for record in rest:
            cost += self._on_record(session, record, now_ns)
        return cost

    def refuse(self, peer: bytes, error: Exception, now_ns: int) -> int:
        """End a session, or refuse a peer that has none, for what its message has raised. Returns the cost."""
        if isinstance(error, Malformed):
            self.counters.malformed += 1
            error = Close(CloseReason.PROTOCOL_ERROR, f"malformed request: {error}")
        elif not isinstance(error, Close):
            error = Close(CloseReason.INTERNAL_ERROR, self.delivery.faults.note(error, "reading a request"))
        return self.close(peer, error, now_ns)

    def announce(self, slot_number: int | None, description: dict[str, Any] | None) -> None:
        """Tells every session about a feed. With no slot number, the description says why there is no feed."""
        if description is None:
            self._news.pop(slot_number, None)
            return
        record = pack([kinds.FEED, slot_number, description])
        if record != self._news.get(slot_number):
            self._news[slot_number] = record
            for session in self.by_peer.values():
                self.delivery.post(session, record)

    def set_ready(self, ready: bool) -> None:
        """Notes whether the directory is complete. Subscriptions are confirmed only while it is."""
        if ready and not self.service.ready:
            for session in self.by_peer.values():
                if session.unconfirmed:
                    self.delivery.wake(session)
        self.service.ready = ready

    def work(self, now_ns: int) -> int:
        """One step for each of the sessions that have waited longest, up to a step's cost in all."""
        needy, cost = self.delivery.needy, 0
        while needy and cost < STEP_COST:
            session = self._next_needy()
            try:
                cost += self.service.work(session, now_ns)
            except Exception as error:
                self.delivery.fail(session, error)
                cost += _CLOSE_COST
            needy.pop(session, None)
            if session.paused or not (session.undecoded or session.backlogs or self.service.has_requests(session)):
                self._joining.pop(session, None)
            elif not session.undecoded or self.service.has_requests(session):
                needy[session] = None
        if not needy:
            self.delivery.resumed.clear()
        return cost

    def tick(self, now_ns: int) -> None:
        if not self._ticks:
            self._ticks.add(self._tick(now_ns))

    def enforce_grants(self) -> None:
        """Closes each session whose entitlements have changed, so that it reconnects and is matched afresh."""
        if self._grants_version != self._listener.grants_version:
            self._grants_version = self._listener.grants_version
            self.delivery.upkeep.start(self._visit(list(self.by_peer.values()), self._check_grant))

    def close_ending(self, now_ns: int) -> int:
        """Close some of the sessions that have failed. Returns the cost."""
        ending, cost = self.delivery.ending, 0
        while ending and cost < STEP_COST:
            session, close = ending.popitem()
            cost += self.close(session.peer, close, now_ns)
        return cost

    def close(self, peer: bytes, close: Close, now_ns: int) -> int:
        """End a session, or refuse a peer that has none. Returns the cost."""
        delivery, session = self.delivery, self.by_peer.pop(peer, None)
        if session:
            close = delivery.ending.pop(session, close)  # The first reason is the true one.
        reason, detail, closes = close.reason, str(close)[:300], self.counters.closes
        closes[reason] = closes.get(reason, 0) + 1
        try:
            goodbye = close_record(reason, detail, close.retry_ms)
            if session:
                self._goodbyes[peer] = goodbye
                if len(self._goodbyes) > self._limits.sessions:
                    del self._goodbyes[next(iter(self._goodbyes))]
            self._listener.send(peer, [goodbye])
        except Exception as error:
            delivery.faults.note(error, "saying goodbye")
        if session is None:
            if closes[reason].bit_count() == 1:  # Logging only at powers of two keeps a flood out of the log.
                log.warning("refused a peer (%s): %s (%d so far)", reason, detail, closes[reason])
            return _CLOSE_COST
        session.closed = session.paused = True
        for waiting in (delivery.needy, self._joining):
            waiting.pop(session, None)
        self.recent_closes.append(ClosedSession(session.name, reason, detail, now_ns))
        level = logging.DEBUG if reason in _ROUTINE_CLOSES else logging.WARNING
        log.log(level, "closed session %r (%s): %s", session.name, reason, detail)
        return _CLOSE_COST + delivery.start(session, self._free(session))

    def _next_needy(self) -> Session:
        """Resumed sessions get every other step, so that one late acknowledgement does not put them behind a crowd."""
        needy, resumed = self.delivery.needy, self.delivery.resumed
        self._resumed_next = not self._resumed_next
        # The latest goes first, as its books can still be kept from going stale. The rest keep their place in `needy`.
        if self._resumed_next and resumed and (session := resumed.popitem()[0]) in needy:
            return session
        return next(iter(needy))

    def _free(self, session: Session) -> Chore:
        """Frees a closed session in steps, because freeing 100,000 objects at once would stall the relay."""
        session.task = None
        yield from self.directory.forget(session)
        for key in session.cursors.keys():  # noqa: SIM118
            session.cursors.pop(key)
            yield 2
        while session.subscriptions:
            session.subscriptions.popitem()
            yield 1
        for queue in (session.inbox, session.undecoded):
            while queue:
                queue.pop()
                yield 2
        while session.backlogs:
            yield 1 + len(session.backlogs.pop().attachments) // 2
        del session.outbox[1:]

    def _admit(self, peer: bytes, record: Record, now_ns: int) -> Session:
        hello = bounded_hello(record)
        greeting = hello.greeting
        limits, grant = self._limits, self._listener.grant(peer)
        if grant is None or not grant.instruments:
            detail = f"the key {grant.name} is entitled to no instrument" if grant else REVOKED
            raise Close(CloseReason.UNAUTHORIZED, detail)
        if self.refusal:
            raise Close(self.refusal.reason, str(self.refusal), self.refusal.retry_ms)
        if len(self.by_peer) >= limits.sessions:
            full = f"the {limits.role} has its {limits.sessions:,} sessions (--max-sessions)"
            raise Close(CloseReason.BUSY, full, 2000)
        if len(self._joining) >= limits.joining:
            raise Close(CloseReason.BUSY, f"{limits.joining:,} sessions are already joining (--max-joining)", 250)
        clock, window = ClockBound(hello.asked_ns, now_ns), Window(limits.window_bytes)
        session = Session(peer, grant, greeting.name, greeting.sdk, greeting.heartbeat_ns, clock, window)
        self.by_peer[peer] = session
        session.opened_ns = session.heard_ns = now_ns
        self.counters.sessions_opened += 1
        self._joining[session] = self.delivery.needy[session] = None
        session.outbox += self._news.values()
        self.delivery.send(session, now_ns)  # This goes alone, so its acknowledgement measures the bare round trip.
        return session

    def _hold(self, session: Session, message: bytes, now_ns: int) -> None:
        session.heard_ns = now_ns
        session.undecoded.append(message)
        session.inbox_bytes += len(message) + _MESSAGE_BYTES
        self._check_bytes(session)

    def _decode(self, session: Session, records: Iterator[Record]) -> Chore:
        """Reads the rest of the first message that is held, and all that join it meanwhile."""
        try:
            while not session.closed:
                for record in records:
                    yield self._on_record(session, record, self._clock()) + 2 * _RECORD_COST
                    if session.closed:
                        return
                session.inbox_bytes -= len(session.undecoded.popleft()) + _MESSAGE_BYTES
                if not session.undecoded:
                    if session.backlogs or session in self._joining:
                        self.delivery.wake(session)
                    return
                records = read_requests(session.undecoded[0])
        except Malformed as error:
            self.counters.malformed += 1
            raise Close(CloseReason.PROTOCOL_ERROR, f"malformed request: {error}") from None

    def _on_record(self, session: Session, record: Record, now_ns: int) -> int:
        """Returns the cost."""
        if isinstance(record, Ack):
            self._on_ack(session, record, now_ns)
            return _RECORD_COST
        if isinstance(record, Goodbye):
            raise Close(CloseReason.CLIENT_CLOSED, "the client said goodbye")
        if isinstance(record, SessionRequest):
            self._queue(session, bounded(record, now_ns))
        elif isinstance(record, Hello | OtherVersion):
            raise Malformed("a session says hello only once")
        return _REQUEST_COST

    def _on_ack(self, session: Session, ack: Ack, now_ns: int) -> None:
        session.window.acknowledge(ack.seq, ack.away_ns, now_ns, self.delivery.slack_ns)
        session.clock.observe(ack.asked_ns, now_ns)
        session.unread_since_ns = now_ns - ack.unread_ns if ack.unread_ns and ack.unread_ns > 0 else None
        self.delivery.resume_if_drained(session, now_ns)
        if timing := ack.timing:
            histogram = self._latencies["application, conflated" if timing.conflated else "application"]
            histogram.add(timing.newest_ns)
            histogram.max_ns = max(histogram.max_ns, timing.worst_ns)

    def _queue(self, session: Session, queued: QueuedRequest) -> None:
        request, limits = queued.request, self._limits
        if isinstance(request, Restate):
            session.cursors.put(request.name, Cursor.restated(request.cursor, queued.received_ns))
            if len(session.cursors) > limits.instruments:
                raise over_limit(f"a session may resume {limits.instruments:,} instruments (--max-instruments)")
        elif len(session.inbox) >= limits.requests:
            raise over_limit(f"a session may have {limits.requests:,} requests waiting (--max-requests)")
        else:
            session.inbox.append(queued)
            session.inbox_bytes += queued.size
            self.delivery.wake(session)
        self._check_bytes(session)

    def _check_bytes(self, session: Session) -> None:
        if session.inbox_bytes + session.cursors.bytes > (most := self._limits.queued_bytes):
            raise over_limit(f"a session may have {most:,} bytes of requests and cursors waiting (--max-queued-bytes)")

    def _visit(self, sessions: list[Session], visit: Callable[[Session], None]) -> Chore:
        for session in sessions:
            try:
                if not session.closed:
                    visit(session)
            except Exception as error:
                self.delivery.fail(session, error)
            yield 2

    def _tick(self, now_ns: int) -> Chore:
        due = [each for each in self.by_peer.values() if now_ns - each.sent_ns >= each.heartbeat_ns]
        yield from self._visit(due, lambda session: self._beat(session, now_ns))
        splices, waited = self.service.splices, []
        while splices and splices[0][0] <= now_ns:
            if (attachment := splices.popleft()[1]).splice_due_ns:
                waited.append(attachment)
            yield 1
        yield from self.delivery.queue_each(waited)

    def _beat(self, session: Session, now_ns: int) -> None:
        limits = self._limits
        if session.heard_ns < now_ns - limits.silence_seconds * SECOND:
            raise Close(CloseReason.SILENT, f"nothing was heard from the client for {limits.silence_seconds} s")
        if session.paused and sum(map(len, session.outbox)) > limits.queued_bytes:
            detail = f"over {limits.queued_bytes:,} bytes were waiting for the client (--max-queued-bytes)"
            raise Close(CloseReason.TOO_SLOW, detail)
        if now_ns - session.sent_ns >= (_PROBE_NS if session.paused else session.heartbeat_ns):
            self.delivery.unhurried[session] = session.outbox

    def _check_grant(self, session: Session) -> None:
        grant = self._listener.grant(session.peer)
        if grant is None:
            raise Close(CloseReason.UNAUTHORIZED, REVOKED)
        if grant.instruments != session.grant.instruments:
            raise Close(CloseReason.GRANT_CHANGED, "the key's entitlements have changed")
