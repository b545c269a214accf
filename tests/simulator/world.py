"""Handlers, relays and applications on the virtual network. Every application checks the promises as it reads."""

import random
from bisect import bisect_left
from collections import defaultdict
from itertools import combinations
from operator import itemgetter

from bookcast import Bar, Book, Notice, Trade, TradeGap
from bookcast._engine import Engine
from bookcast_core.freshness import MS, SECOND
from bookcast_core.transport.address import Address
from bookcast_handler.publish.node import Handler
from bookcast_relay.limits import Limits
from bookcast_relay.node import Relay
from simulator.network import Clockwork, Host, Listener
from simulator.vendors import STAMPS, number_of
from simulator.venue import Source, Venue

_UNNOTICED_NS = 1500 * MS  # a source that stamps on arrival can be held up for this long before anyone can tell


class BrokenPromise(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise BrokenPromise(message)


class Application:
    """Reads whenever its host is awake."""

    finished = False

    def __init__(self, world, host, relays, max_age, checked):
        self.world, self.host, self.checked = world, host, checked
        addresses = [f"{relay}:1" for relay in relays]
        self.engine = Engine(host, addresses, host.name, max_age, random.Random(world.random.random()))
        self.max_age_ns = round(max_age * SECOND)
        self.events = []
        self.books = {}
        self.depths = {None}
        self.interval_ns = 0
        self.subscribed_ns = None
        self.last_trade = {}
        self.had = defaultdict(set)
        self.in_gap = set()
        self.slept = False
        self._highest = defaultdict(int)

    def subscribe(self, *patterns, books=True, trades=True, depth=None, interval=None, every_update=False, bars=None):
        self.depths = {depth} if self.subscribed_ns is None else self.depths | {depth}
        self.subscribed_ns = self.world.now if self.subscribed_ns is None else self.subscribed_ns
        self.interval_ns = max(self.interval_ns, round((interval or 0) * SECOND))
        self.host.wake()
        return self.engine.subscribe(patterns, books, trades, depth, interval, every_update, bars)

    def sleep(self):
        self.slept = True
        self.host.freeze()

    def wake(self):
        self.host.thaw()

    def call(self, operation):
        """Run a blocking call of the SDK's, with nothing else reading meanwhile."""
        was_frozen, self.host.frozen = self.host.frozen, True
        try:
            while True:
                next(operation)
                self.world.run(0.001)
                self.engine.waited()
        except StopIteration as done:
            return done.value
        finally:
            self.host.frozen = was_frozen
            self.host.wake()

    def turn(self):
        if not self.slept:
            self.engine.waited()
        self.slept = False
        for event in self.call_now(self.engine.poll(0)):
            self.take(event)
        self.check_beliefs()
        return min(self.engine.wake_ns, self.host.now_ns() + 100 * MS)

    def call_now(self, operation):
        try:
            next(operation)
        except StopIteration as done:
            return done.value
        raise AssertionError("the call blocked")

    def of(self, kind, instrument=None):
        return [each for each in self.events if isinstance(each, kind) and instrument in (None, each.instrument)]

    def notices(self):
        return [notice.kind for notice in self.of(Notice)]

    def states(self):
        return {name: book.state for name, book in self.books.items()}

    def is_current(self, venue, symbols=None):
        return all(
            (book := self.books.get(f"{venue.name}:{symbol}"))
            and book.state == "live"
            and self._shows(book, venue.history[symbol][-1])
            for symbol in symbols or venue.symbols
        )

    def is_live(self, count):
        return list(self.states().values()) == ["live"] * count

    def take(self, event):
        self.events.append(event)
        if isinstance(event, Book):
            self.books[event.instrument] = event
        if not self.checked:
            return
        if isinstance(event, Book):
            self._check_book(event)
        elif isinstance(event, Trade):
            self._check_trade(event)
        elif isinstance(event, TradeGap):
            self.in_gap.add(event.instrument)

    def check_beliefs(self):
        """Promise 2: whatever the application still takes for live was the venue's book a moment ago."""
        horizon_ns = self.world.now - self.max_age_ns - self.interval_ns
        for name, book in self.books.items() if self.checked else ():
            if book.state != "stale" and self.engine.patterns.asked_for(name.lower()):
                history = self._history(name)
                source = self.world.sources.get(book.epoch)
                unseen_ns = source.lag_ns + (source.heartbeat_ns or 0) + 300 * MS if source else 0
                start = max(0, bisect_left(history, horizon_ns - unseen_ns, key=itemgetter(0)) - 1)
                if self.world.truth[book.epoch][name][book.seq] < start:
                    require(any(self._shows(book, state) for state in history[start:]), f"an old book is live: {book}")

    def check_bars(self):
        """A final bar comes once and in order. Unless it is marked, it has every trade that some handler puts in it."""
        ends = {}
        for bar in (bar for bar in self.of(Bar) if bar.final):
            venue, symbol = self._venue(bar.instrument)
            require(bar.start >= ends.get((bar.instrument, bar.interval), 0), f"a bar is repeated: {bar}")
            end = ends[bar.instrument, bar.interval] = bar.start + round(bar.interval * SECOND)
            if not bar.incomplete:
                candidates = (_trades_between(source, symbol, bar.start, end) for source in venue.sources)
                require(any(_is_made_of(bar, *each) for each in candidates), f"a short or wrong bar is complete: {bar}")

    def _check_book(self, book):
        if book.state == "stale":
            require(book.reason and not book.bids and not book.asks, f"a stale book has levels or no reason: {book}")
            return
        venue_seq = self.world.truth[book.epoch][book.instrument].get(book.seq)
        require(venue_seq is not None, f"the handler never had this sequence: {book}")
        require(self._shows(book, self._history(book.instrument)[venue_seq]), f"a live book is wrong: {book}")
        require(book.seq >= self._highest[book.epoch, book.instrument], f"a book went backwards: {book}")
        self._highest[book.epoch, book.instrument] = book.seq

    def _check_trade(self, trade):
        venue, symbol = self._venue(trade.instrument)
        number, last = number_of(trade.id), self.last_trade.get(trade.instrument)
        require((trade.price, trade.size) == venue.trades[symbol][number - 1][1:3], f"a wrong trade: {trade}")
        require(number not in self.had[trade.instrument], f"a trade is repeated: {trade}")
        require(last is None or number > last, f"a trade is out of order: {trade} after {last}")
        announced = trade.instrument in self.in_gap
        require(last is None or number == last + 1 or announced, f"trades are lost silently: {trade} after {last}")
        self.in_gap.discard(trade.instrument)
        self.had[trade.instrument].add(number)
        self.last_trade[trade.instrument] = number

    def _shows(self, book, state):
        bids, asks = list(book.bids), list(book.asks)
        return any((bids, asks) == (state[1][:depth], state[2][:depth]) for depth in self.depths)

    def _venue(self, name):
        venue, _, symbol = name.partition(":")
        return self.world.venues[venue], symbol

    def _history(self, name):
        venue, symbol = self._venue(name)
        return venue.history[symbol]


def _trades_between(source, symbol, start, end):
    """By this handler's stamps: those that a whole bar must have, and all that it may have."""
    venue, needed, allowed = source.venue, [], []
    for number, trade in enumerate(venue.trades[symbol], 1):
        if source.stamps == "on arrival":
            stamp, due = source.stamped.get((symbol, number), (None, None))
            belongs = stamp is not None and start <= stamp < end
            if stamp is not None and start <= due < end <= stamp - _UNNOTICED_NS:
                needed.append(trade)
        else:
            belongs = start <= STAMPS[source.stamps](trade[3], None) < end
        if belongs:
            allowed.append(trade)
            if source.stamps == "on arrival" or (symbol, number) not in venue.misstamped:
                needed.append(trade)
    return needed, allowed


def _is_made_of(bar, needed, allowed):
    def figures(trades):
        prices, sizes = zip(*(trade[1:3] for trade in trades))
        return prices[0], max(prices), min(prices), prices[-1], sum(sizes)

    if not set(needed) <= set(allowed):
        return False
    optional = [trade for trade in allowed if trade not in needed]
    choices = (left_out for count in range(len(optional) + 1) for left_out in combinations(optional, count))
    made = ([trade for trade in allowed if trade not in left_out] for left_out in choices)
    return any(trades and figures(trades) == (bar.open, bar.high, bar.low, bar.close, bar.volume) for trades in made)


class World(Clockwork):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.venues = {}
        self.hosts = {}
        self.truth = {}
        self.sources = {}  # by epoch

    def new_id(self):
        return f"{self.random.getrandbits(64):016x}"

    def venue(self, symbols="ABC", name="x"):
        venue = self.venues[name] = Venue(self, name, symbols)
        for symbol in symbols:
            venue.update(symbol, [("99", "5"), ("98", "6")], [("101", "7"), ("102", "8")])
        return venue

    def handler(self, name, venue, log_bytes=1 << 24, names=None, **options):
        host, epoch = self._host(name), self.new_id()
        host.source = Source(venue, host, epoch, **options)
        return host.run(Handler(host, Listener(host), host.source, epoch, names=names, log_bytes=log_bytes))

    def handler_of(self, name, source, **options):
        host = self._host(name)
        return host.run(Handler(host, Listener(host), source, self.new_id(), **options))

    def relay(self, name, *upstreams, **limits):
        host = self._host(name)
        addresses = [Address(upstream, 1) for upstream in upstreams]
        return host.run(Relay(host, Listener(host), addresses, self.new_id(), Limits(**limits)))

    def application(self, name, *relays, max_age=2.0, checked=True):
        host = self._host(name)
        return host.run(Application(self, host, relays, max_age, checked)).node

    def _host(self, name):
        self.hosts[name] = Host(self, name)
        return self.hosts[name]
