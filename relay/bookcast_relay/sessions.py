"""The session protocol: who is admitted, what they ask, and why they go."""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from bookcast_core import kinds
from bookcast_core.bars import check_intervals
from bookcast_core.cursor import Cursor
from bookcast_core.freshness import MS, SECOND, ClockBound, check_time
from bookcast_core.meters import Latencies
from bookcast_core.ports import Listener
from bookcast_core.subscription import Want, check_bars, check_pattern, fold, is_glob, matching
from bookcast_core.trunk.server import REVOKED
from bookcast_core.wire import (
    VERSION,
    CloseReason,
    Malformed,
    Record,
    close_record,
    optional,
    pack,
    version_refusal,
)
from bookcast_relay.counters import RelayCounters
from bookcast_relay.delivery import Delivery
from bookcast_relay.directory import Directory
from bookcast_relay.limits import Limits
from bookcast_relay.queries import list_bars, list_instruments, list_trades
from bookcast_relay.session import Close, Session, Subscription
from bookcast_relay.window import Window

HEARTBEAT_NS: Final = 650 * MS
_HEARTBEAT_NS_MIN: Final = 50 * MS
_PROBE_NS: Final = 5 * SECOND  # how a relay learns that a paused session's peer has gone
_STORM_SESSIONS: Final = 8
_RECENT_CLOSES: Final = 256
_REQUESTS_PER_PAGE: Final = 32
_QUEUED: Final = (kinds.SUBSCRIBE, kinds.UNSUBSCRIBE, kinds.RESYNC, kinds.LIST, kinds.TRADES, kinds.BARS)
_QUERIES: Final[dict[int, Callable[..., object]]] = {
    kinds.LIST: list_instruments,
    kinds.TRADES: list_trades,
    kinds.BARS: list_bars,
}

log = logging.getLogger("bookcast.relay")


class ClosedSession(NamedTuple):
    name: str
    reason: CloseReason
    detail: str
    closed_ns: int


class Sessions:
    def __init__(self, listener: Listener, limits: Limits, latencies: Latencies) -> None:
        self.counters = RelayCounters()
        self.delivery = Delivery(listener, self.counters, limits.silence_seconds * SECOND)
        self.directory = Directory(self.delivery, limits)
        self.by_peer: dict[bytes, Session] = {}
        self.recent_closes: deque[ClosedSession] = deque(maxlen=_RECENT_CLOSES)
        self.refusal: Close | None = None  # given to everyone who calls, while it is set
        self._news: dict[int | None, bytes] = {}  # the FEED records that a newcomer needs
        self._ready = False
        self._latencies = latencies
        self._grants_version = listener.grants_version
        self._joining: dict[Session, None] = {}
        self._goodbyes: dict[bytes, bytes] = {}  # repeated to a peer that missed its own
        self._listener = listener
        self._limits = limits

    def on_message(self, peer: bytes, records: list[Record], now_ns: int) -> None:
        """Raises one of `BAD_RECORD` if it is not the protocol."""
        session = self.by_peer.get(peer)
        try:
            if session is None:
                session = self._admit(peer, records[0], now_ns)
                records = records[1:]
            session.heard_ns = now_ns
            for record in records:
                self._on_record(session, record, now_ns)
        except Close as close:
            self.close(peer, close, now_ns)

    @property
    def in_storm(self) -> bool:
        return len(self._joining) >= _STORM_SESSIONS

    def announce(self, slot_number: int | None, description: dict[str, Any] | None) -> None:
        """Tell everyone of a feed, or with no number, of why there is none."""
        if description is None:
            self._news.pop(slot_number, None)
            return
        record = pack([kinds.FEED, slot_number, description])
        if record != self._news.get(slot_number):
            self._news[slot_number] = record
            for session in self.by_peer.values():
                self.delivery.post(session, record)

    def become_ready(self) -> None:
        """There is now a directory, so a pattern that matches nothing can be told so."""
        if not self._ready:
            self._ready = True
            for session in self.by_peer.values():
                self._confirm(session)

    def work(self, now_ns: int) -> None:
        """One page of the work of the session that has waited longest."""
        delivery = self.delivery
        session = next(iter(delivery.needy))
        del delivery.needy[session]
        try:
            for _ in range(min(len(session.inbox), _REQUESTS_PER_PAGE)):
                if self._serve(session, session.inbox.popleft()):
                    break
            self._confirm(session)
            if not session.inbox:  # so that restated subscriptions merge before any is served
                delivery.catch_up(session, now_ns)
            elif len(session.outbox) > 1:
                delivery.send(session, now_ns)
        except Close as close:
            self.close(session.peer, close, now_ns)
            return
        if (session.inbox or session.backlogs) and not session.paused:
            delivery.needy[session] = None
        else:
            delivery.needy.pop(session, None)
            self._joining.pop(session, None)

    def tick(self, now_ns: int) -> None:
        delivery = self.delivery
        silent_ns = now_ns - self._limits.silence_seconds * SECOND
        for session in [each for each in self.by_peer.values() if now_ns - each.sent_ns >= each.heartbeat_ns]:
            if session.heard_ns < silent_ns:
                detail = f"nothing was heard from the client for {self._limits.silence_seconds} s"
                self.close(session.peer, Close(CloseReason.SILENT, detail), now_ns)
            elif not session.paused or now_ns - session.sent_ns >= _PROBE_NS:
                delivery.unhurried[session] = session.outbox
        while delivery.splices and delivery.splices[0][0] <= now_ns:
            _, attachment = delivery.splices.popleft()
            if attachment.splicer:
                delivery.queue(attachment)

    def enforce_grants(self, now_ns: int) -> None:
        """A session whose instruments have changed reconnects, and is matched afresh."""
        if self._grants_version == self._listener.grants_version:
            return
        self._grants_version = self._listener.grants_version
        for peer, session in list(self.by_peer.items()):
            grant = self._listener.grant(peer)
            if grant is None:
                self.close(peer, Close(CloseReason.UNAUTHORIZED, REVOKED), now_ns)
            elif grant.instruments != session.grant.instruments:
                self.close(peer, Close(CloseReason.GRANT_CHANGED, "the key's entitlements have changed"), now_ns)

    def close_the_lost(self, now_ns: int) -> None:
        while self.delivery.unreachable:
            session = self.delivery.unreachable.pop()
            if self.by_peer.get(session.peer) is session:
                self.close(session.peer, Close(CloseReason.DISCONNECTED, "the connection was lost"), now_ns)
        for session, close in list(self.directory.overfull.items()):
            self.close(session.peer, close, now_ns)

    def close(self, peer: bytes, close: Close, now_ns: int) -> None:
        """End a session, or refuse a peer that has none."""
        reason, detail = close.reason, str(close)[:300]
        goodbye = close_record(reason, detail, close.retry_ms)
        self._listener.send(peer, [goodbye])
        closes = self.counters.closes
        closes[reason] = closes.get(reason, 0) + 1
        session = self.by_peer.pop(peer, None)
        if session is None:
            if closes[reason].bit_count() == 1:  # ever more rarely
                log.warning("refused a peer (%s): %s (%d so far)", reason, detail, closes[reason])
            return
        self.directory.forget(session)
        self.delivery.forget(session)
        self._joining.pop(session, None)
        self._goodbyes[peer] = goodbye
        if len(self._goodbyes) > self._limits.sessions:
            del self._goodbyes[next(iter(self._goodbyes))]
        self.recent_closes.append(ClosedSession(session.name, reason, detail, now_ns))
        routine = reason in (CloseReason.CLIENT_CLOSED, CloseReason.DISCONNECTED, CloseReason.DRAINING)
        log.log(
            logging.DEBUG if routine else logging.WARNING, "closed session %r (%s): %s", session.name, reason, detail
        )

    def said_goodbye(self, peer: bytes) -> bool:
        """Repeats the reason to a closed session that is still talking."""
        if goodbye := self._goodbyes.get(peer):
            self._listener.send(peer, [goodbye])
        return goodbye is not None

    def _admit(self, peer: bytes, hello: Record, now_ns: int) -> Session:
        match hello:
            case [kinds.HELLO, int(version), *_] if version != VERSION:
                raise Close(CloseReason.VERSION_MISMATCH, version_refusal(version))
            case [kinds.HELLO, int(), asked_ns, dict(fields), *_]:
                clock = ClockBound(check_time(asked_ns), now_ns)
            case [int(kind), *_] if kind in (kinds.ACK, kinds.CURSOR, kinds.CLOSE, *_QUEUED):
                raise Close(CloseReason.UNKNOWN_SESSION, "a session must begin with a hello")
            case _:
                raise Malformed("a session must begin with a hello")
        limits, grant = self._limits, self._listener.grant(peer)
        if grant is None or not grant.instruments:
            detail = f"the key {grant.name} is entitled to no instrument" if grant else REVOKED
            raise Close(CloseReason.UNAUTHORIZED, detail)
        if self.refusal:
            raise Close(self.refusal.reason, str(self.refusal), self.refusal.retry_ms)
        if len(self.by_peer) >= limits.sessions:
            raise Close(CloseReason.BUSY, f"the relay has its {limits.sessions:,} sessions (--max-sessions)", 2000)
        if len(self._joining) >= limits.joining:
            raise Close(CloseReason.BUSY, f"{limits.joining:,} sessions are already joining (--max-joining)", 250)
        name, sdk = ((optional(fields, key, str) or "")[:100] for key in ("name", "sdk"))
        heartbeat_ns = min(max(optional(fields, "heartbeat_ns", int) or HEARTBEAT_NS, _HEARTBEAT_NS_MIN), HEARTBEAT_NS)
        session = self.by_peer[peer] = Session(peer, grant, name, sdk, heartbeat_ns, clock, Window(limits.window_bytes))
        session.opened_ns = now_ns
        self.counters.sessions_opened += 1
        self._joining[session] = self.delivery.needy[session] = None
        session.outbox += self._news.values()
        self.delivery.send(session, now_ns)  # alone, so that its acknowledgement measures the bare round trip
        return session

    def _on_record(self, session: Session, record: Record, now_ns: int) -> None:
        limits = self._limits
        match record:
            case [kinds.ACK, int(seq), asked_ns, int(away_ns), *timing]:
                session.window.acknowledge(seq, away_ns, now_ns, self.delivery.slack_ns)
                session.clock.observe(check_time(asked_ns), now_ns)
                self.delivery.resume_if_drained(session, now_ns)
                if timing and timing[0] is not None:
                    newest_ns, worst_ns, conflated = timing[0][:3]
                    histogram = self._latencies["application, conflated" if conflated else "application"]
                    histogram.add(check_time(newest_ns))
                    histogram.max_ns = max(histogram.max_ns, check_time(worst_ns))
            case [kinds.CURSOR, name, dict(fields), *_]:
                session.cursors[fold(check_pattern(name))] = Cursor.from_fields(fields, now_ns)
                if len(session.cursors) > limits.instruments:
                    detail = f"a session may resume {limits.instruments:,} instruments (the relay's --max-instruments)"
                    raise Close(CloseReason.LIMIT_EXCEEDED, detail)
            case [kinds.CLOSE, *_]:
                raise Close(CloseReason.CLIENT_CLOSED, "the client said goodbye")
            case [int(kind), *_] if kind in _QUEUED:
                if len(session.inbox) >= limits.requests:
                    detail = f"a session may have {limits.requests:,} requests waiting (the relay's --max-requests)"
                    raise Close(CloseReason.LIMIT_EXCEEDED, detail)
                session.inbox.append(_checked_request(record, now_ns))
                if not session.paused:
                    self.delivery.needy[session] = None
            case [int(kind), *_] if kind not in (kinds.HELLO, kinds.ACK, kinds.CURSOR):
                pass
            case _:
                raise Malformed("a request has the wrong shape")

    def _serve(self, session: Session, request: Record) -> bool:
        """True if that was a page's worth of work."""
        match request:
            case [kinds.SUBSCRIBE, subscription]:
                self.directory.unsubscribe(session, subscription.id)
                self.directory.subscribe(session, subscription)
                session.unconfirmed.append(subscription)
                return is_glob(subscription.pattern)
            case [kinds.UNSUBSCRIBE, subscription_id]:
                self.directory.unsubscribe(session, subscription_id)
                session.unconfirmed[:] = [each for each in session.unconfirmed if each.id != subscription_id]
            case [kinds.RESYNC, key]:
                if attachment := session.attachments.get(key):
                    self.delivery.queue(attachment)
                    attachment.state_seq, attachment.synced = None, False
                    self.counters.resyncs += 1
                    session.resyncs += 1
            case [kind, query_id, *arguments]:
                query = _QUERIES[kind]
                answer = query(self.directory.channels, session.grant, *arguments) if self._ready else None
                session.outbox.append(pack([kinds.ANSWER, query_id, answer]))
                return True
        return False

    def _confirm(self, session: Session) -> None:
        if self._ready and session.unconfirmed:
            for each in session.unconfirmed:
                matches = len(matching(each.pattern, session.attachments))
                # Said of the pattern alone, so that it tells nothing of what the directory holds.
                beyond = None if matches or session.grant.allows(each.pattern) else session.grant.instruments
                self.delivery.post(session, pack([kinds.SUBSCRIBED, each.id, matches, beyond]))
            session.unconfirmed.clear()


def _checked_request(record: Record, now_ns: int) -> Record:
    """Refused now, while its sender is at hand, and kept in a form of bounded size."""
    match record:
        case [kinds.SUBSCRIBE, int(subscription_id), pattern, dict(want), age_ns, *_]:
            since_ns = now_ns - check_time(age_ns)
            wanted = check_bars(Want.from_fields(want)).as_served()
            subscription = Subscription(subscription_id, fold(check_pattern(pattern)), wanted, since_ns)
            return [kinds.SUBSCRIBE, subscription]
        case [kinds.UNSUBSCRIBE, int(), *_]:
            return record[:2]
        case [kinds.RESYNC, name, *_]:
            return [kinds.RESYNC, fold(check_pattern(name))]
        case [kinds.LIST, int(query_id), pattern, str(after), *_]:
            return [kinds.LIST, query_id, fold(check_pattern(pattern)), fold(after[:1000])]
        case [kinds.TRADES, int(query_id), name, int(count), int() | None as cursor, *_] if count >= 0:
            return [kinds.TRADES, query_id, fold(check_pattern(name)), count, cursor]
        case [kinds.BARS, int(query_id), name, interval_ns, int(count), *_] if count > 0:
            return [kinds.BARS, query_id, fold(check_pattern(name)), *check_intervals([interval_ns]), count]
    raise Malformed("a request has the wrong shape")
