"""One WebSocket connection to a venue: it connects, subscribes, and replaces a socket that fails or ages."""

import logging
from collections import deque
from collections.abc import Sequence
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_handler.publish.writer import as_reason
from bookcast_handler.venue import Channel, Decoded, Farewell, Heartbeat, Print, Refusal, Restart, Signal, Update
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.followed import Followed, Task
from bookcast_handler.websocket.live.liveness import LATE_NS, RATE_WINDOW_NS, Liveness, RateHistory
from bookcast_handler.websocket.live.ports import Input, Kind

WATCHDOG_NS: Final = 15 * SECOND

_STEADY_NS: Final = 60 * SECOND  # a socket that lasts this long clears the backoff
_SETTLE_NS: Final = 300 * MS
_RETRIES_MAX: Final = 3  # a refused subscription is retried this often, and then the alert stays
_UNANSWERED_PROBES_MAX: Final = 3  # a stalled venue reads them all at once, and more would look like a flood
_OVERLAP_NS: Final = 3 * SECOND
_BACKLOG_BYTES_MAX: Final = 64 << 20

log = logging.getLogger("bookcast.handler")


class _Socket:
    def __init__(self, socket_id: int) -> None:
        self.id = socket_id
        self.liveness: Liveness | None = None  # None until the socket opens
        self.outbox: deque[str] = deque()
        self.opened_ns = self.written_ns = self.probed_ns = 0
        self.probes = 0  # how many have been sent since the last frame came
        self.retire_ns = FAR_FUTURE
        self.backlog: list[tuple[Decoded, Input]] = []  # the frames that a successor gets before it takes over
        self.backlog_bytes = 0

    def settled(self, for_ns: int) -> bool:
        """Whether a heartbeat has come since the last request, which shows that the subscriptions are in force."""
        return self.liveness is not None and not self.outbox and self.liveness.beat_ns >= self.written_ns + for_ns


class Connection:
    def __init__(self, context: Context, shard: int, path: str) -> None:
        self.name = f"connection {shard} ({path})"
        self.channels = context.access.routes[path]
        self.symbols: dict[str, Followed] = {}  # by canonical symbol
        self.fault: str | None = None
        self.last_liveness: Liveness | None = None  # the current socket's, or else the previous one's
        self._context = context
        self._url = context.access.stream_url + path
        self._socket: _Socket | None = None
        self._successor: _Socket | None = None
        self._dial = Task()
        self._refusal: str | None = None
        self._retry = Task()  # the retry of subscriptions that the venue refused
        self._rate = RateHistory()
        self._window_ns = FAR_FUTURE

    @property
    def healthy(self) -> bool:
        return self.liveness is not None and not self.fault

    @property
    def liveness(self) -> Liveness | None:
        return self._socket.liveness if self._socket else None

    @property
    def asking(self) -> bool:
        return bool(self._socket and self._socket.outbox)

    @property
    def written_ns(self) -> int:
        return self._socket.written_ns if self._socket else 0

    @property
    def settled(self) -> bool:
        return self._socket is not None and self._socket.settled(_SETTLE_NS)

    def add(self, symbols: Sequence[Followed]) -> None:
        self.symbols.update({canonical(each.name): each for each in symbols})
        self._rate = RateHistory()
        self._declare(self._sockets())
        self._doubt(self.fault, symbols)
        self._renew(symbols, self.channels)
        self._ask(self._sockets(), symbols, self.channels, wanted=True)

    def remove(self, symbols: Sequence[Followed]) -> None:
        for each in symbols:
            del self.symbols[canonical(each.name)]
        self._rate = RateHistory()
        self._declare(self._sockets())
        self._ask(self._sockets(), symbols, self.channels, wanted=False)
        if not self.symbols:
            for socket in self._sockets():
                self._close(socket)
            self._socket = self._successor = self.fault = self._refusal = self.last_liveness = None

    def resubscribe_books(self, symbols: Sequence[Followed]) -> None:
        self._context.counters.resubscriptions += len(symbols)
        self._renew(symbols, ["book"])
        for wanted in (False, True):
            self._ask(self._sockets(), symbols, ["book"], wanted=wanted)

    def tick(self) -> None:
        context, socket = self._context, self._socket
        if socket and socket.liveness:
            self._watch(socket, socket.liveness)
        if self._successor:
            self._hand_over(self._successor)
        socket = self._socket
        wanted = self.symbols and not self._successor and (socket is None or context.now_ns >= socket.retire_ns)
        if wanted and context.now_ns >= self._dial.due_ns and context.connections.spend(1, context.now_ns):
            new = _Socket(context.expect(self._on_input))
            self._declare([new])
            self._socket, self._successor = (socket, new) if socket else (new, None)
            context.transport.connect(new.id, self._url)
        for each in self._sockets():
            self._write(each)

    def alerts(self) -> list[str]:
        liveness = self.liveness
        late = "the newest event was over a second late" if liveness and liveness.lag_ns > LATE_NS else None
        return [f"{self.name}: {alert}" for alert in (self.fault, late, self._rate.alert, self._refusal) if alert]

    def _sockets(self) -> list[_Socket]:
        return [socket for socket in (self._socket, self._successor) if socket]

    def _declare(self, sockets: Sequence[_Socket]) -> None:
        for socket in sockets:
            self._context.journaled.socket(socket.id, self.symbols, "book" in self.channels, self._context.wall_ns)

    def _on_input(self, item: Input) -> None:
        context = self._context
        socket = self._socket if self._socket and self._socket.id == item.id else self._successor
        assert socket
        if item.kind is Kind.OPENED:
            self._on_open(socket, item)
        elif item.kind is Kind.CLOSED:
            context.counters.rate_limited += context.connections.heed(item)
            self._lose(socket, item.data)
        elif socket.liveness and item.kind is Kind.PING:
            socket.liveness.hear(item.arrived_ns, item.ts_recv)
        elif socket.liveness:
            context.counters.frames += 1
            messages = context.journaled.read(socket.id, item.data, item.ts_recv)
            self._listen(socket, socket.liveness, messages, item)
            if socket is not self._socket:
                context.journaled.hold(socket.id, item.data, messages, item.ts_recv)
                socket.backlog.append((messages, item))
                socket.backlog_bytes += len(item.data)
            elif (fault := socket.liveness.fault(item.arrived_ns)) == self.fault:
                self._note(messages, item)
                context.journaled.take(socket.id, item.data, messages, item.ts_recv)
            else:
                context.journaled.hold(socket.id, item.data, messages, item.ts_recv)
                self._set_fault(fault)  # first, so that late data is never live
                self._note(messages, item)
                context.journaled.release(socket.id, item.ts_recv)

    def _on_open(self, socket: _Socket, item: Input) -> None:
        context, access = self._context, self._context.access
        log.info("%s is open to %s", self.name, self._url)
        socket.liveness = Liveness(access.heartbeat_ns, item.arrived_ns, item.ts_recv, context.least_delay)
        socket.opened_ns = item.arrived_ns
        if access.lifetime_ns:
            socket.retire_ns = item.arrived_ns + access.lifetime_ns * 23 // 24
        socket.outbox.extend(access.greeting)
        symbols = list(self.symbols.values())
        self._ask([socket], symbols, self.channels, wanted=True)
        if socket is self._socket:
            self.last_liveness = socket.liveness
            self._renew(symbols, self.channels)
            self._set_fault(None)
            self._retry, self._refusal = Task(), None
            self._rate.count, self._window_ns = 0, item.arrived_ns + RATE_WINDOW_NS
        self._write(socket)

    def _listen(self, socket: _Socket, liveness: Liveness, messages: Decoded, item: Input) -> None:
        context = self._context
        liveness.hear(item.arrived_ns, item.ts_recv)
        for message in messages:
            if isinstance(message, Update) or (isinstance(message, Print) and "book" not in self.channels):
                if message.ts_event and liveness.observe(message.ts_event, item.ts_recv, item.arrived_ns):
                    context.counters.late += 1
            elif isinstance(message, Heartbeat):
                liveness.beat_ns = item.arrived_ns
            elif isinstance(message, Farewell):
                socket.retire_ns = 0
            elif isinstance(message, Refusal):
                context.counters.refusals += 1
                self._refusal = f"the venue refused a request: {message.reason[:200]!r}"
                if not self._retry.pending and self._retry.failures < _RETRIES_MAX:
                    self._retry.pending, self._retry.due_ns = True, context.retry_at(self._retry.failures + 4)

    def _note(self, messages: Decoded, item: Input) -> None:
        for message in messages:
            if not isinstance(message, Signal) and (followed := self.symbols.get(canonical(message.symbol))):
                self._rate.count += 1
                followed.note(message, item.ts_recv, item.arrived_ns)

    def _watch(self, socket: _Socket, liveness: Liveness) -> None:
        context = self._context
        self._set_fault(liveness.fault(context.read_ns))
        if liveness.failing_since_ns is not None and context.read_ns - liveness.failing_since_ns >= WATCHDOG_NS:
            self._lose(socket, self.fault or "")
        elif context.read_ns >= self._window_ns:
            self._window_ns = context.read_ns + RATE_WINDOW_NS
            if self.fault:
                self._rate.count = 0
            elif self._rate.close_window(context.wall_ns):
                self._lose(socket, "the venue's data has stopped, though its heartbeats go on")
        elif self._retry.pending and context.now_ns >= self._retry.due_ns:
            self._ask_again_for_trades(socket)

    def _ask_again_for_trades(self, socket: _Socket) -> None:
        """Subscribes to trades again after a refusal. A missing book is noticed, but missing trades are not.

        A refusal may not name its symbol, and one bad symbol can fail a whole request, so each is sent separately.
        """
        context = self._context
        self._retry.pending, self._retry.failures, self._refusal = False, self._retry.failures + 1, None
        unheard = {key: each for key, each in self.symbols.items() if "trades" in self.channels and not each.trading}
        context.journaled.interrupt("", context.wall_ns, unheard, ["trades"])
        for each in unheard.values():
            self._renew([each], ["trades"])
            self._ask([socket], [each], ["trades"], wanted=True)

    def _hand_over(self, successor: _Socket) -> None:
        """Switches to the successor once both sockets have overlapped, so that no message falls between them."""
        context, old = self._context, self._socket
        assert old
        if successor.liveness is None:
            return
        if successor.liveness.fault(context.read_ns) or successor.backlog_bytes > _BACKLOG_BYTES_MAX:
            self._lose(successor, "it did not settle")
        elif context.adapter.sequencing.restart is not Restart.NEVER:
            self._lose(old, "it was due to be closed")
        elif successor.settled(_OVERLAP_NS) and self._has_passed(old, successor.written_ns + _OVERLAP_NS):
            self._close(old)
            self._promote(successor)
            context.counters.handovers += 1
            log.info("%s has moved to a new socket", self.name)

    def _has_passed(self, socket: _Socket, moment_ns: int) -> bool:
        return socket.liveness is not None and socket.liveness.beat_ns - socket.liveness.lag_ns >= moment_ns

    def _promote(self, successor: _Socket) -> None:
        self._socket, self._successor = successor, None
        self.last_liveness = successor.liveness or self.last_liveness
        backlog, successor.backlog = successor.backlog, []
        self._context.journaled.release(successor.id, self._context.wall_ns)
        for messages, item in backlog:
            self._note(messages, item)

    def _lose(self, socket: _Socket, cause: str) -> None:
        context = self._context
        self._close(socket)
        context.counters.reconnects += 1
        steady = socket.liveness and context.now_ns - socket.opened_ns >= _STEADY_NS
        self._dial.failures = 0 if steady else self._dial.failures + 1
        self._dial.due_ns = context.retry_at(self._dial.failures)
        failure = "was lost" if socket.liveness else "cannot be made"
        reason = f"the connection to the venue {failure} ({as_reason(cause):.200})"
        log.warning("%s: %s", self.name, reason)
        successor, self._successor = self._successor, None
        if socket is successor:
            return
        self._socket = None
        if socket.liveness:
            context.journaled.interrupt(reason, context.wall_ns, self.symbols, self.channels)
        self._renew(list(self.symbols.values()), self.channels)
        self._set_fault(reason)
        if successor:
            self._promote(successor)

    def _close(self, socket: _Socket) -> None:
        del self._context.receivers[socket.id]
        self._context.journaled.closed(socket.id, self._context.wall_ns)
        self._context.transport.disconnect(socket.id)

    def _set_fault(self, fault: str | None) -> None:
        if fault != self.fault:
            self.fault = fault
            self._doubt(fault, list(self.symbols.values()))

    def _doubt(self, fault: str | None, symbols: Sequence[Followed]) -> None:
        for each in symbols if "book" in self.channels else ():
            self._context.journaled.doubt(each.name, fault, self._context.wall_ns)

    def _renew(self, symbols: Sequence[Followed], channels: Sequence[Channel]) -> None:
        for each in symbols:
            if "book" in channels:
                each.subscribed()
            if "trades" in channels:
                each.tape_task, each.trading = Task(), False

    def _ask(
        self, sockets: Sequence[_Socket], symbols: Sequence[Followed], channels: Sequence[Channel], *, wanted: bool
    ) -> None:
        context, names = self._context, [each.name for each in symbols]
        step = context.access.symbols_per_message
        for socket in sockets:
            for start in range(0, len(names) if socket.liveness else 0, step):
                batch = names[start : start + step]
                socket.outbox.extend(context.adapter.subscription(each, batch, wanted=wanted) for each in channels)

    def _write(self, socket: _Socket) -> None:
        context, access = self._context, self._context.access
        while socket.outbox and context.messages.spend(1, context.now_ns):
            context.transport.send(socket.id, socket.outbox.popleft())
            socket.written_ns = context.now_ns
        probing = access.probe or context.quiet_ns < access.heartbeat_ns
        if socket.liveness and probing and context.now_ns >= self._probe_due_ns(socket, socket.liveness):
            socket.probes = 1 if socket.liveness.heard_ns > socket.probed_ns else socket.probes + 1
            socket.probed_ns = context.now_ns
            if access.probe:
                context.transport.send(socket.id, access.probe)
            else:
                context.transport.ping(socket.id)

    def _probe_due_ns(self, socket: _Socket, liveness: Liveness) -> int:
        """A probe is sent at each heartbeat interval, and sooner on a quiet socket. A ping is sent only then.

        It leaves halfway through the quiet that is allowed, so that the answer is back in time. The answer to a
        subscription is a sign of life too, so none is needed just after one.
        """
        access, quiet_ns = self._context.access, self._context.quiet_ns
        if not socket.probed_ns:
            return socket.opened_ns + _SETTLE_NS
        if socket.probes >= _UNANSWERED_PROBES_MAX and liveness.heard_ns <= socket.probed_ns:
            return FAR_FUTURE
        asked_ns = max(socket.probed_ns, socket.written_ns)
        due_ns = max(asked_ns + quiet_ns, liveness.heard_ns + quiet_ns // 2)
        return min(socket.probed_ns + access.heartbeat_ns, due_ns) if access.probe else due_ns
