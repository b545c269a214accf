"""The stand-in exchange and a real handler, joined in virtual time, with the trunk folded as a relay would."""

from collections import defaultdict
from heapq import heappop, heappush
from itertools import count

from bookcast_core.book.replica import BookState, Replica
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import decode, updates_of
from bookcast_core.protocol.wire import pack, unpack_one
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.services import RecoveryTimeouts, Services
from bookcast_handler.multicast.source import Arrivals, Multicast
from bookcast_handler.publish.publication import Publication
from bookcast_ops.standin.multicast.dialects import MULTICAST_DIALECTS
from bookcast_ops.standin.multicast.exchange import Exchange, LineFaults
from bookcast_ops.standin.multicast.orders import OrderFlow

NOON = 1_700_067_600 * SECOND  # in New York
SYMBOLS = ("AAA", "BB", "C.X")
ANSWERS = 2  # the index of the retransmission service's socket


class Trunk:
    """All that a source has published."""

    def __init__(self, source, now_ns=0):
        self.publication = Publication(Feed[BookState](source.name, source.kind, "e", 0, 1 << 26))
        self.books, self.symbols = {}, {}
        self.pictures = defaultdict(list)  # every live book, in turn
        self.events = defaultdict(list)
        source.start(self.publication, now_ns)

    def take(self):
        for record in map(unpack_one, self.publication.outbox.take()):
            if record[0] == kinds.CLOSED:
                continue
            if record[0] == kinds.DEFINE:
                symbol = self.symbols[record[1]] = record[2]["name"].partition(":")[2]
                self.books[symbol] = Replica(record[1])
                self.books[symbol].resume_at(0)
                continue
            symbol = self.symbols[record[1]]
            if record[0] >= kinds.FIRST_EVENT:
                self.events[symbol].append(record)
                continue
            for update in updates_of(decode(pack(record))):
                assert self.books[symbol].apply(update)
                if (levels := self.levels(symbol)) is not None and [levels] != self.pictures[symbol][-1:]:
                    self.pictures[symbol].append(levels)

    def levels(self, symbol):
        book = self.books[symbol]
        if book.fields["state"] != "live":
            return None
        assert (book.scale.price_exponent, book.scale.size_exponent) == (-4, 0)
        return {(bool(key & 1), book.scale.price(key)): size for key, size in zip(*book.levels.columns())}

    def states(self):
        return {book.fields["state"] for book in self.books.values()}

    def of(self, kind, symbol):
        return [record[7:] for record in self.events[symbol] if record[0] == kind]

    def trades(self, symbol):
        return [(symbol, int(number), price[0], size[0]) for number, price, size, *_ in self.of(kinds.TRADE, symbol)]

    def phases(self, symbol):
        return [record[0] for record in self.of(kinds.PHASE, symbol)]


class Witnessed(OrderFlow):
    """Remembers every book that it has had."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pictures = {symbol: [{}] for symbol in self.symbols}

    def next(self):
        event = super().next()
        self._witness()
        return event

    def clear(self):
        super().clear()
        self._witness()

    def _witness(self):
        for symbol, pictures in self.pictures.items():
            if pictures[-1] != self.levels[symbol]:
                pictures.append(dict(self.levels[symbol]))


class Conversation:
    def __init__(self, rig):
        self.rig, self.answer, self.due_ns = rig, None, 0

    def send(self, data):
        if self.answer is None:
            self.answer = self.rig.tamper(self.rig.exchange.snapshot(data[2:], self.rig.password, self.rig.now))
            self.due_ns = self.rig.now + self.rig.snapshot_ns

    def receive(self):
        if self.rig.now < self.due_ns:
            return b""
        data, self.answer = self.answer[:1777], self.answer[1777:]
        return data

    def close(self):
        pass


class Rig:
    """Also the handler's receiver, and both of its services."""

    def __init__(self, venue, *, faults=None, retransmit=True, snapshots=True, seed=1, symbols=(), **timeouts):
        self.now = NOON
        self.protocol = FEEDS[venue]
        self.market = Witnessed(SYMBOLS, seed)
        self.exchange = Exchange(MULTICAST_DIALECTS[venue], self.market, 2000, faults or LineFaults(), self.now)
        self.names, self.warnings = ["a", "b"], []
        connect = (lambda: self.connect()) if snapshots else None  # looked up late, since a test may replace it
        self.services = Services(self.send if retransmit else None, connect, self.protocol.login({}))
        self.lag_ns = [0, 0]  # None for a line that is down
        self.answering, self.snapshot_ns, self.password, self.tamper = True, 5 * MS, b"", bytes
        self._flying, self._order = [], count()
        self.source = Multicast(self.protocol, symbols, self, RecoveryTimeouts(**timeouts))
        self.trunk = Trunk(self.source, self.now)
        self.counters = self.source.channel.counters
        self.due_ns = self.drops = 0

    def read(self):
        datagrams = []
        while self._flying and self._flying[0][0] <= self.now:
            arrived_ns, _, index, packet = heappop(self._flying)
            datagrams.append((arrived_ns, index, packet))
        return Arrivals(datagrams, self.now, None)

    def kernel_drops(self):
        return self.drops

    def send(self, request):
        for packet in self.exchange.retransmit(request, self.now) if self.answering else ():
            self.fly(ANSWERS, packet, MS)

    def connect(self):
        return Conversation(self)

    def fly(self, index, packet, delay_ns=0):
        heappush(self._flying, (self.now + delay_ns, next(self._order), index, packet))

    def turn(self):
        self.due_ns = self.source.step(self.now)
        self.trunk.take()

    def run(self, seconds):
        """The handler gets a turn only when a packet has come, or when it asked for one."""
        for _ in range(round(seconds * 1000)):
            self.now += MS
            for line, packet in self.exchange.step(self.now):
                if self.lag_ns[line] is not None:
                    self.fly(line, packet, self.lag_ns[line])
            if self.due_ns <= self.now or (self._flying and self._flying[0][0] <= self.now):
                self.turn()

    def black_out(self, seconds):
        before, self.lag_ns = self.lag_ns, [None, None]
        self.run(seconds)
        self.lag_ns = before

    def go_quiet(self):
        self.exchange.events_max = self.exchange.counts["events"]

    def settle(self, seconds=2.5):
        self.go_quiet()
        self.exchange.faults = LineFaults()
        self.run(seconds)

    def deliver(self, first, *messages, line=0, ts=None):
        """A packet made by hand, at once."""
        self.fly(line, self.exchange.dialect.packet(first, 0, list(messages), ts or self.now))
        self.turn()

    def wait(self, duration_ns):
        self.now += duration_ns
        self.turn()

    def tape(self, symbol):
        return [trade for trade in self.market.tape if trade[0] == symbol]

    def check(self):
        """Every live book was the venue's, in order, and is now. Every trade came once, or a gap stands for it."""
        for symbol in self.trunk.books:
            truth = iter(self.market.pictures[symbol])
            assert all(picture in truth for picture in self.trunk.pictures[symbol])
            assert self.trunk.levels(symbol) == self.market.levels[symbol]
            tape, excused = [trade[1] for trade in self.tape(symbol)], False
            for record in self.trunk.events[symbol]:
                excused |= record[0] == kinds.GAP
                if record[0] == kinds.TRADE:
                    skipped = tape.index(int(record[7]))
                    assert excused or not skipped
                    tape, excused = tape[skipped + 1 :], False
            assert excused or not tape
            assert set(self.trunk.trades(symbol)) <= set(self.tape(symbol))
        assert self.trunk.books

    def check_nothing_lost(self):
        self.check()
        for symbol in self.trunk.books:
            assert self.trunk.trades(symbol) == self.tape(symbol) != []
            assert not self.trunk.of(kinds.GAP, symbol)
        assert self.counters.gaps == 0
