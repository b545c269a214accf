"""A live source and the stand-in venue, joined in virtual time. It checks the promises after every step."""

import random
from collections import defaultdict, deque
from decimal import Decimal
from itertools import pairwise
from urllib.parse import parse_qsl, unquote, urlsplit

from bookcast_core.book.numbers import to_decimal
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import unpack_one
from bookcast_handler.publish.publication import Publication
from bookcast_handler.venue import Print, Snapshot, Update
from bookcast_handler.websocket.live.ports import Input, Kind
from bookcast_handler.websocket.live.source import Live
from bookcast_handler.websocket.venues import VENUES
from bookcast_ops.standin.websocket.dialects import DIALECTS
from bookcast_ops.standin.websocket.exchange import Exchange, Faults
from bookcast_ops.standin.websocket.model import Product
from bookcast_ops.standin.websocket.scripts import Simulation

WALL_NS = 1_790_000_000 * SECOND
STEP_NS = 50 * MS
CHECKED_DEPTH = 5


def ladder(best, step, count):
    return [(f"{best + step * index}.0", "1.0") for index in range(count)]


def decimals(sides):
    return [[(Decimal(price), Decimal(size)) for price, size in side] for side in sides]


class Still:
    """A market that moves only when the test moves it."""

    waits = False

    def __init__(self, symbols, levels=30):
        sides = ladder(1000, -1, levels), ladder(1002, 1, levels)
        self.products = {symbol: Product(symbol, Snapshot(symbol, *sides, WALL_NS, 1)) for symbol in symbols}

    def __iter__(self):
        return iter(())


class Rig:
    """It is also the source's transport."""

    pushbacks = 0

    def __init__(self, venue, symbols=None, *, rate=None, wanted=None, seed=0, adapter=None, checked=True, **faults):
        self.symbols = symbols = list(symbols or DIALECTS[venue].symbols)
        script = Simulation(symbols, seed, rate, WALL_NS) if rate else Still(symbols)
        self.exchange = Exchange(DIALECTS[venue], script, Faults(**faults))
        self.now = 0
        self.delay_ns = self.rest_delay_ns = self.clock_error_ns = 0
        self.reachable = True
        self.tamper = lambda frame: [frame]
        self.tamper_reply = lambda path, reply: reply
        self.tamper_query = lambda query: query
        self.peers, self.inputs, self.flying = {}, deque(), []
        self.sent, self.requests, self.dials = [], [], []
        self.checked = checked
        self.states = defaultdict(list)  # each state that a book has been in, without repeats
        self._tops = defaultdict(deque)
        self._seqs = {}
        self._trade_ids = defaultdict(int)
        self.publication = Publication(Feed(venue, "live", "epoch", 0, 1 << 28))
        self.live = Live(venue, adapter or VENUES[venue], wanted or symbols, self, jitter=random.Random(seed))
        self.live.start(self.publication, 0)
        self._remember()
        publish = self.exchange.publish
        self.exchange.publish = lambda *event: (publish(*event), self._remember())

    @property
    def wall(self):
        return WALL_NS + self.now

    def wall_ns(self):
        return self.wall + self.clock_error_ns

    def connect(self, socket_id, url):
        self.dials.append(self.now)
        if self.reachable:
            self.peers[socket_id] = self.exchange.connect(urlsplit(url).path, {}, self.wall)
        self._fly(0, Kind.OPENED if self.reachable else Kind.CLOSED, socket_id, "refused")

    def send(self, socket_id, text):
        self.sent.append(text)
        if socket_id in self.peers and not self.peers[socket_id].closed:
            self.exchange.hear(self.peers[socket_id], text, self.wall)

    def ping(self, socket_id):
        self.sent.append("ping")
        if (peer := self.peers.get(socket_id)) and not (peer.closed or self.exchange.is_stalled(peer, self.wall)):
            self._fly(self.delay_ns, Kind.PING, socket_id, "")

    def disconnect(self, socket_id):
        if socket_id in self.peers:
            self.exchange.close(self.peers.pop(socket_id), "left")

    def get(self, request_id, url):
        path, query = unquote(urlsplit(url).path), dict(parse_qsl(urlsplit(url).query))
        self.requests.append((self.now, path, query))
        status, body, retry = self.tamper_reply(path, self.exchange.get(path, self.tamper_query(query), self.wall))
        self._fly(self.rest_delay_ns, Kind.REPLY, request_id, body, status, str(retry or ""))

    def peek(self):
        return self.inputs[0] if self.inputs else None

    def pop(self):
        return self.inputs.popleft()

    def fill(self):
        return 0.0

    def run(self, seconds, each_step=lambda: None):
        for _ in range(round(seconds * SECOND / STEP_NS)):
            self.now += STEP_NS
            each_step()
            while self.exchange.step(self.wall) <= self.wall:
                pass
            self._carry()
            while self.live.step(self.now) <= self.now:
                pass
            self.publication.outbox.take()
            self._check()
        return self

    def until(self, condition, seconds=60):
        for _ in range(seconds * SECOND // STEP_NS):
            if condition():
                return self
            self.run(STEP_NS / SECOND)
        raise AssertionError(f"it never came true: {self.live.status()}")

    def until_live(self, seconds=60):
        return self.until(lambda: all(self.state(symbol) == "live" for symbol in self.symbols), seconds)

    def drop_connections(self):
        for peer in list(self.exchange.peers):
            self.exchange.close(peer, "dropped")

    def update(self, symbol, bids=(), asks=()):
        seq = self.exchange.products[symbol].seq + 1
        self.exchange.publish([Update(symbol, list(bids), list(asks), self.wall, seq, seq)])

    def trade(self, symbol, price="1001.0", count=1, *, moves_book=True):
        for _ in range(count):
            self._trade_ids[symbol] += 1
            self.exchange.publish([Print(symbol, self._trade_ids[symbol], price, "1.0", "buy", self.wall)])
        if moves_book:
            self.update(symbol, asks=[("1002.0", f"{self._trade_ids[symbol]}.0")])

    def book(self, symbol):
        return self.live.market.symbols[symbol.lower()].writer.book

    def state(self, symbol):
        return self.book(symbol).fields["state"] if symbol.lower() in self.live.market.symbols else None

    def top(self, symbol, depth=CHECKED_DEPTH):
        book = self.book(symbol)
        return [list(map(book.scale.level, keys[::-1], sizes[::-1])) for keys, sizes in book.levels.top(depth)]

    def is_current(self, symbol):
        return self.state(symbol) == "live" and self.top(symbol, 20) == decimals(self.exchange.products[symbol].top(20))

    def events(self, symbol):
        return [unpack_one(item) for item in self.live.market.symbols[symbol.lower()].writer.instrument.events.items]

    def tape(self, symbol):
        """Ids, with "gap" for a gap."""
        events = [event for event in self.events(symbol) if event[0] in (kinds.TRADE, kinds.GAP)]
        return [int(event[7]) if event[0] == kinds.TRADE else "gap" for event in events]

    def check_tape(self, symbol):
        """Each trade is the venue's, once and in order, and none is missing without a gap."""
        truth = {trade.id: trade for trade in self.exchange.products[symbol].trades}
        for event in self.events(symbol):
            if event[0] == kinds.TRADE:
                trade = truth[int(event[7])]
                assert (*map(to_decimal, event[8:10]), event[10]) == (
                    Decimal(trade.price),
                    Decimal(trade.size),
                    trade.side,
                )
        tape = self.tape(symbol)
        ids = [each for each in tape if each != "gap"]
        assert ids == sorted(set(ids))
        assert all("gap" in pair or pair[1] == pair[0] + 1 for pair in pairwise(tape)), tape

    def counter(self, name):
        return self.live.status()[name]

    def alerts(self):
        return "\n".join(self.counter("alerts"))

    def _fly(self, delay_ns, kind, item_id, data, *rest):
        self.flying.append((self.now + delay_ns, kind, item_id, data, rest))

    def _carry(self):
        for socket_id, peer in list(self.peers.items()):
            while not peer.closed and (frame := self.exchange.take(peer, self.wall)):
                for each in self.tamper(frame):
                    self._fly(self.delay_ns, Kind.FRAME, socket_id, each)
            if peer.closed:
                self._fly(self.delay_ns, Kind.CLOSED, socket_id, self.peers.pop(socket_id).closed)
        flying, self.flying, blocked = self.flying, [], set()
        for entry in flying:
            due_ns, kind, item_id, data, rest = entry
            if due_ns > self.now or item_id in blocked:
                blocked.add(item_id)
                self.flying.append(entry)
            else:
                self.inputs.append(Input(kind, item_id, data, self.now, self.wall_ns(), *rest))

    def _remember(self):
        for symbol, product in self.exchange.products.items() if self.checked else ():
            if self._seqs.get(symbol) != product.seq:
                self._seqs[symbol] = product.seq
                self._tops[symbol].append((self.now, decimals(product.top(CHECKED_DEPTH))))

    def _check(self):
        horizon_ns = self.now - 3 * VENUES[self.live.name].access.heartbeat_ns - SECOND // 2
        for symbol in self.symbols:
            state, tops = self.state(symbol), self._tops[symbol]
            if state and self.states[symbol][-1:] != [state]:
                self.states[symbol].append(state)
            while len(tops) > 1 and tops[1][0] < horizon_ns:
                tops.popleft()
            if self.checked and state == "live":
                top = self.top(symbol)
                assert any(top == each for _, each in reversed(tops)), f"{symbol} is live, and wrong or old"
