"""The model: a venue that remembers every book it has had. It shares no code with the product's books."""

from bisect import bisect_right
from dataclasses import replace
from decimal import Decimal
from operator import itemgetter

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_handler import sim
from bookcast_handler.publish.publication import SignOfLife
from bookcast_handler.venue import Print, Snapshot, Update
from bookcast_handler.websocket.market import Market
from simulator.vendors import IDS, STAMPS


class Venue:
    def __init__(self, world, name, symbols):
        self.world, self.name, self.symbols = world, name, list(symbols)
        self.sides = {symbol: ({}, {}) for symbol in symbols}
        self.history = {symbol: [(0, [], [])] for symbol in symbols}  # time, bids and asks, by the venue's sequence
        self.trades = {symbol: [] for symbol in symbols}
        self.messages = []
        self.sources = []
        self.open = True
        self.wall_ns = 0  # what its clock and its handlers' read when the world began
        self.wrong_stamps = ()  # errors that a few of its trades' stamps are given
        self.misstamped = set()  # by symbol and number

    @property
    def now(self):
        return self.wall_ns + self.world.now

    def update(self, symbol, bids=(), asks=()):
        """Levels are pairs of text."""
        if symbol not in self.sides:
            self.symbols.append(symbol)
            self.sides[symbol], self.history[symbol], self.trades[symbol] = ({}, {}), [(0, [], [])], []
            self._send(Snapshot(symbol, [], [], self.now, 0))
        for side, levels in zip(self.sides[symbol], (bids, asks)):
            for price, size in levels:
                side[Decimal(price)] = Decimal(size)
                if not side[Decimal(price)]:
                    del side[Decimal(price)]
        held_bids, held_asks = self.sides[symbol]
        history = self.history[symbol]
        history.append((self.world.now, sorted(held_bids.items(), reverse=True), sorted(held_asks.items())))
        seq = len(history) - 1
        self._send(Update(symbol, list(bids), list(asks), self.now, seq, seq))

    def trade(self, symbol, price="100", size="1"):
        trades, ts_event, rng = self.trades[symbol], self.now, self.world.random
        if self.wrong_stamps and rng.random() < 0.15:
            ts_event += rng.choice(self.wrong_stamps)
            self.misstamped.add((symbol, len(trades) + 1))
        trades.append((str(len(trades) + 1), Decimal(price), Decimal(size), ts_event))
        self._send(Print(symbol, len(trades), price, size, "buy", ts_event))

    def random_event(self, symbol=None, levels=12):
        rng = self.world.random
        symbol = symbol or self.symbols[min(int(rng.expovariate(0.8)), len(self.symbols) - 1)]
        if rng.random() < 0.25:
            self.trade(symbol, str(rng.randrange(99, 102)), str(rng.randrange(1, 50)))
            return
        sides = [], []
        for _ in range(rng.randint(1, 3)):
            side = rng.randrange(2)
            fraction = f".{rng.randrange(1000):03d}" if rng.random() < 0.002 else ""  # forces a rescale
            price = 101 + rng.randrange(levels) if side else 99 - rng.randrange(levels)
            sides[side].append((f"{price}{fraction}", "0" if rng.random() < 0.3 else str(rng.randrange(1, 10_000))))
        self.update(symbol, *sides)

    def keep_busy(self, rate, **options):
        def tick():
            if self.open:
                self.random_event(**options)
                self.world.at(self.world.now + int(self.world.random.expovariate(rate) * SECOND), tick)

        tick()

    def snapshot(self, symbol, ago_ns=0):
        history = self.history[symbol]
        seq = bisect_right(history, self.world.now - ago_ns, key=itemgetter(0)) - 1
        bids, asks = ([(str(price), str(size)) for price, size in side] for side in history[max(seq, 0)][1:])
        return Snapshot(symbol, bids, asks, max(self.now - ago_ns, 0), max(seq, 0))

    def _send(self, message):
        self.messages.append((self.world.now, message))
        for source in self.sources:
            source.host.wake(self.world.now + source.lag_ns)


class Source:
    """A handler's connection to the model venue, which may run behind it, stall or be cut."""

    def __init__(
        self,
        venue,
        host,
        epoch,
        symbols=None,
        kind="live",
        lag_ns=0,
        feed=None,
        ids="counted",
        stamps="the venue's",
        heartbeat_ns=None,
    ):
        """Without `heartbeat_ns` it reports no signs of life, as a source that cannot fall silent does not."""
        self.venue, self.host, self.kind, self.lag_ns = venue, host, kind, lag_ns
        self.name = feed or venue.name
        self.symbols = symbols
        self.ids, self.stamps = ids, stamps
        self.heartbeat_ns = heartbeat_ns
        self.connected = True
        self.stalled = False
        self._heard_ns = self._stepped_ns = venue.world.now
        self._beat_ns = 0  # when the next heartbeat arrives
        self.stamped = {}  # by symbol and number: the stamp that each trade was given here, and when it was due
        self._position = len(venue.messages)
        self._seen = venue.world.truth.setdefault(epoch, {})  # the venue's sequence for each of the handler's
        venue.world.sources[epoch] = self
        venue.sources.append(self)

    def start(self, publication, now_ns):
        self.publication = publication
        self.market = Market(self.venue.name, sim.SEQUENCING, publication, open_ended=self.symbols is None)
        for symbol in self.symbols or self.venue.symbols:
            self.market.add(symbol)
        self.reconnect()

    def disconnect(self):
        self.connected = False
        self.market.interrupt("the connection to the venue was lost", self.venue.now)
        self.host.wake()

    def reconnect(self):
        venue, lag_ns = self.venue, min(self.lag_ns, self.venue.world.now)
        self.connected = True
        self._position = bisect_right(venue.messages, venue.world.now - lag_ns, key=itemgetter(0))
        for symbol in self.symbols or venue.symbols:
            self._handle(venue.snapshot(symbol, lag_ns), venue.world.now)
        self.host.wake()

    def stall(self):
        """Nothing comes, and nothing says so. What the venue sends meanwhile comes late."""
        self.stalled = True

    def resume(self):
        self.stalled = False
        self.host.wake()

    def step(self, now_ns):
        world, clock = self.venue.world, self.market.clock
        thawed, self._stepped_ns = world.now - self._stepped_ns > 400 * MS, world.now
        if not self.connected or self.stalled:
            due_ns = FAR_FUTURE
        elif thawed and self.heartbeat_ns and world.random.random() < 0.7:
            due_ns = now_ns + 20 * MS  # the timers run before the thread that reads the socket has woken
        else:
            due_ns = self._read() + self.host.origin_ns
        if self.heartbeat_ns:
            heard_ns = self._heard_ns + self.host.origin_ns
            self.publication.sign_of_life = SignOfLife(heard_ns, self.heartbeat_ns, f"{self.name} has gone silent")
            clock.hear(self.venue.now, self.venue.wall_ns + self._heard_ns, self.heartbeat_ns)
        else:
            clock.advance(self.venue.now)
        return now_ns if clock.busy else due_ns

    def status(self):
        return {}

    def _read(self):
        """Returns when more will have arrived."""
        messages, now, due_ns = self.venue.messages, self.venue.world.now, FAR_FUTURE
        while self._position < len(messages):
            sent_ns, message = messages[self._position]
            if sent_ns + self.lag_ns > now:
                due_ns = sent_ns + self.lag_ns
                break
            self._position += 1
            self._handle(message, sent_ns + self.lag_ns)
        if not self.heartbeat_ns:
            return due_ns
        if now >= self._beat_ns:
            self._heard_ns, self._beat_ns = now, now + self.heartbeat_ns
        return min(due_ns, self._beat_ns)

    def _handle(self, message, due_ns):
        ts_recv, self._heard_ns = self.venue.now, self.venue.world.now
        message = replace(message, ts_event=STAMPS[self.stamps](message.ts_event, ts_recv))
        if isinstance(message, Print):
            self.stamped[message.symbol, message.id] = message.ts_event, self.venue.wall_ns + due_ns
            message.id = IDS[self.ids](message.id)
        self.market.handle(message, ts_recv)
        if symbol := self.market.symbols.get(message.symbol.lower()):
            seen = self._seen.setdefault(symbol.writer.instrument.name, {})
            venue_seq = seen.get("newest") if isinstance(message, Print) else message.last
            seen[symbol.writer.book.seq] = seen["newest"] = venue_seq
