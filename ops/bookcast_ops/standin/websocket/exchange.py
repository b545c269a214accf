"""The stand-in venue's logic: subscriptions, limits and faults."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

import msgspec

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_handler.venue import CHANNELS, Channel, Print, Snapshot, Update
from bookcast_ops.standin.websocket.dialect import Dialect, Peer, Query, TopicRequest, dumps
from bookcast_ops.standin.websocket.model import NotRecorded, Product
from bookcast_ops.standin.websocket.scripts import Script, ScriptStep

_BAD_REQUEST: Final = (LookupError, TypeError, AttributeError, ValueError, RecursionError)
_EVENTS_PER_STEP: Final = 256
_CLIENT_WAIT_NS: Final = 5 * SECOND  # how long a capture waits for clients to subscribe, or to fetch snapshots
_BUSY_BYTES: Final = 1 << 20
_OUTBOX_BYTES_MAX: Final = 64 << 20
_BAN_SECONDS: Final = 120
_IGNORED_429S_MAX: Final = 8

log = logging.getLogger("bookcast.venue")


@dataclass(slots=True)
class Faults:
    """The faults to inject. A value of zero turns that fault off."""

    gap_every: int = 0
    repeat_every: int = 0
    stall_every_seconds: float = 0
    stall_seconds: float = 0
    disconnect_every_seconds: float = 0
    refuse_every: int = 0


class Reply(NamedTuple):
    status: int
    body: str
    retry_after: int | None = None


class Exchange:
    """Times are nanoseconds since 1970, on a clock that never steps."""

    def __init__(self, dialect: Dialect, script: Script, faults: Faults) -> None:
        self.dialect = dialect
        self.faults = faults
        self.products = script.products
        self.peers: list[Peer] = []
        self.counts: Counter[str] = Counter()
        self.ended = False
        self._script_steps = iter(script)
        self._next: ScriptStep | None = None
        self._waits = script.waits
        self._began_ns: int | None = None
        self._wait_until_ns = FAR_FUTURE
        self._unfetched = {symbol for symbol, product in self.products.items() if product.recorded_snapshot}
        self._beat_ns = 0
        self._spent: deque[tuple[int, int]] = deque()
        self._refusing_until_ns = self._banned_until_ns = self._ignored_429s = 0

    def connect(self, path: str, query: Query, now_ns: int) -> Peer | None:
        if not self.dialect.channels(path):
            return None
        peer = Peer(path, now_ns)
        self.peers.append(peer)
        self.counts["connections"] += 1
        self._grant(peer, *self.dialect.welcome(peer, query))
        return peer

    def close(self, peer: Peer, reason: str) -> None:
        if not peer.closed:
            peer.closed = reason
            self.peers.remove(peer)

    def hear(self, peer: Peer, text: str, now_ns: int) -> None:
        if rate := self.dialect.messages:
            peer.heard.append(now_ns)
            if len(peer.heard) > rate.limit and now_ns - peer.heard.popleft() < rate.window_ns:
                self.counts["closed_for_flooding"] += 1
                self.close(peer, "too many messages")
        try:
            self._grant(peer, *self.dialect.hear(peer, msgspec.json.decode(text), self.products, now_ns))
        except _BAD_REQUEST as error:
            self.close(peer, f"a request makes no sense: {error!r}")

    def is_stalled(self, peer: Peer, now_ns: int) -> bool:
        every_ns, for_ns = round(self.faults.stall_every_seconds * SECOND), round(self.faults.stall_seconds * SECOND)
        return every_ns > 0 and (now_ns - peer.opened_ns) % (every_ns + for_ns) >= every_ns

    def take(self, peer: Peer, now_ns: int) -> str | None:
        """The peer's next frame, unless it is stalled."""
        if not peer.outbox or self.is_stalled(peer, now_ns):
            return None
        peer.outbox_bytes -= len(peer.outbox[0])
        return peer.outbox.popleft()

    def get(self, path: str, query: Query, now_ns: int) -> Reply:
        try:
            if refusal := self._charge(self.dialect.weigh(path, query), now_ns):
                self.counts[str(refusal.status)] += 1
                return refusal
            body = self.dialect.answer(path, query, self.products)
        except NotRecorded as error:
            return Reply(503, dumps({"msg": str(error)}))
        except _BAD_REQUEST as error:
            return Reply(400, dumps({"msg": f"a parameter is missing, unknown or bad: {error}"}))
        self._unfetched.discard(query.get("symbol", ""))
        return Reply(404, dumps({"msg": "no such path"})) if body is None else Reply(200, body)

    def step(self, now_ns: int) -> int:
        """Returns when to call again."""
        lifetime_ns = self.faults.disconnect_every_seconds * SECOND
        for peer in [peer for peer in self.peers if 0 < lifetime_ns <= now_ns - peer.opened_ns]:
            self.close(peer, "--disconnect-every")
        if now_ns >= self._beat_ns:
            self._beat_ns = now_ns + SECOND
            for peer in [peer for peer in self.peers if peer.heartbeats]:
                self._send(peer, self.dialect.heartbeat(now_ns))
        return min(self._play(now_ns), now_ns + 20 * MS)

    def publish(self, messages: Sequence[Snapshot | Update | Print], frame: str | None = None) -> None:
        """Sends one event to its subscribers, as `frame` if that is given, or else encoded by the dialect."""
        messages = [message for message in messages if message.symbol in self.products]
        for message in messages:
            self.products[message.symbol].apply(message)
        topics = [("trades" if isinstance(message, Print) else "book", message.symbol) for message in messages]
        for peer in list(self.peers):
            wanted = [message for message, topic in zip(messages, topics) if topic in peer.topics]
            for text in [frame] if frame and wanted else self._encode(peer, wanted):
                self._send_data(peer, text)

    def _play(self, now_ns: int) -> int:
        if self._began_ns is None:
            topics = {topic for peer in self.peers for topic in peer.topics}
            if self._waits and len(topics) < len(CHANNELS) * len(self.products) and self._may_wait(topics, now_ns):
                return FAR_FUTURE
            self._began_ns, self._wait_until_ns = now_ns, FAR_FUTURE
        for _ in range(_EVENTS_PER_STEP):
            script_step = self._next = self._next or next(self._script_steps, None)
            if script_step is None:
                if not self.ended:
                    log.info("the capture has ended; its last books stay")
                self.ended = True
                return FAR_FUTURE
            if script_step.at_ns is not None and self._began_ns + script_step.at_ns > now_ns:
                return self._began_ns + script_step.at_ns
            if script_step.at_ns is None and self._are_clients_behind(now_ns):
                return now_ns + MS
            self._next = None
            if not script_step.fetched:
                self.publish(script_step.messages, script_step.frame)
            elif (product := self.products.get(script_step.messages[0].symbol)) and not product.is_known():
                product.apply(script_step.messages[0])
        return now_ns

    def _may_wait(self, start_timer: object, now_ns: int) -> bool:
        if start_timer:
            self._wait_until_ns = min(self._wait_until_ns, now_ns + _CLIENT_WAIT_NS)
        return now_ns < self._wait_until_ns

    def _are_clients_behind(self, now_ns: int) -> bool:
        if self._unfetched and self._may_wait(self._unfetched, now_ns):
            return True
        return any(peer.outbox_bytes > _BUSY_BYTES for peer in self.peers)

    def _grant(self, peer: Peer, answers: list[str], requests: list[TopicRequest]) -> None:
        for answer in answers:
            self._send(peer, answer)
        for request in requests:
            product, key = self.products.get(request.symbol), (request.channel, request.symbol)
            if not request.wanted:
                peer.topics.pop(key, None)
            elif product and key not in peer.topics and request.channel in self.dialect.channels(peer.path):
                peer.topics[key] = request.topic
                if request.depth:
                    peer.depths[request.symbol] = request.depth
                    peer.views[request.symbol] = product.top(request.depth)
                if self._began_ns is not None or not self._waits:  # otherwise the capture will send its own snapshot
                    self._catch_up(peer, request.channel, product)

    def _catch_up(self, peer: Peer, channel: Channel, product: Product) -> None:
        if channel == "book":
            product.recorded_snapshot = None
            if snapshot := self.dialect.snapshot(peer, product):
                self._send(peer, snapshot)
        elif self.dialect.resent_trades and product.trades:
            for frame in self.dialect.trades(peer, list(product.trades)[-self.dialect.resent_trades :], resent=True):
                self._send(peer, frame)

    def _encode(self, peer: Peer, messages: Sequence[Snapshot | Update | Print]) -> list[str]:
        trades = [message for message in messages if isinstance(message, Print)]
        frames: list[str | None] = [*self.dialect.trades(peer, trades, resent=False)] if trades else []
        for message in messages:
            product = self.products[message.symbol]
            if isinstance(message, Update):
                frames.append(self.dialect.update(peer, product, self._in_view(peer, product, message)))
            elif isinstance(message, Snapshot):
                peer.views[product.symbol] = product.top(peer.depths.get(product.symbol))
                frames.append(self.dialect.snapshot(peer, product))
        return [frame for frame in frames if frame]

    def _in_view(self, peer: Peer, product: Product, update: Update) -> Update:
        """Rewrites the update for a peer that has subscribed to a limited depth."""
        if product.symbol not in peer.depths:
            return update
        before, after = peer.views[product.symbol], product.top(peer.depths[product.symbol])
        peer.views[product.symbol], sides = after, []
        for old, new, changes in zip(map(dict, before), map(dict, after), map(dict, (update.bids, update.asks))):
            gone = [price for price in old if price not in new]
            zero = f"{0:.{product.size_decimals}f}"
            deletes = [(price, zero) for price in gone if self.dialect.deletes_beyond_depth or price in changes]
            sides.append(deletes + [(price, size) for price, size in new.items() if old.get(price) != size])
        return replace(update, bids=sides[0], asks=sides[1])

    def _send_data(self, peer: Peer, frame: str) -> None:
        peer.data_frames += 1
        faults, copies = self.faults, 1
        if faults.gap_every and not peer.data_frames % faults.gap_every:
            copies = 0
            for product in self.products.values():
                product.recorded_snapshot = None
        elif faults.repeat_every and not peer.data_frames % faults.repeat_every:
            copies = 2
        self._send(peer, frame, copies)

    def _send(self, peer: Peer, frame: str, copies: int = 1) -> None:
        if numbered := self.dialect.number(frame, peer.frames):
            frame, peer.frames = numbered, peer.frames + 1
        peer.outbox += [frame] * copies
        peer.outbox_bytes += len(frame) * copies
        if peer.outbox_bytes > _OUTBOX_BYTES_MAX:
            self.close(peer, "too slow")

    def _charge(self, weight: int, now_ns: int) -> Reply | None:
        """Limits requests as Binance does: 429 when over the budget, and a ban for a client that ignores it."""
        rate, spent = self.dialect.weight, self._spent
        self.counts["requests"] += 1
        while spent and spent[0][0] <= now_ns - rate.window_ns:
            spent.popleft()
        if now_ns < self._refusing_until_ns:
            self._ignored_429s += 1
            if self._ignored_429s == _IGNORED_429S_MAX:
                log.warning("banned a client that ignored Retry-After")
                self._refusing_until_ns = self._banned_until_ns = now_ns + _BAN_SECONDS * SECOND
        elif sum(each for _, each in spent) + weight > rate.limit:
            self._refusing_until_ns, self._ignored_429s = spent[0][0] + rate.window_ns, 0
        elif self.faults.refuse_every and not self.counts["requests"] % self.faults.refuse_every:
            self._refusing_until_ns, self._ignored_429s = now_ns + SECOND, 0
        else:
            spent.append((now_ns, weight))
            return None
        seconds = -((now_ns - self._refusing_until_ns) // SECOND)
        return Reply(418 if now_ns < self._banned_until_ns else 429, dumps({"msg": "too many requests"}), seconds)
