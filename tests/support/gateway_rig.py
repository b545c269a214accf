"""The JSON form on the virtual network, and scripts that check the promises as they read it."""

import json
from bisect import bisect_left
from collections import deque
from decimal import Decimal
from operator import itemgetter

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import unpack
from bookcast_core.transport.address import Address
from bookcast_relay.gateway.json.form import JsonForm
from bookcast_relay.gateway.json.translation import Translator
from bookcast_relay.limits import Limits
from bookcast_relay.node import Relay
from simulator.network import Host, Listener


class Gateway(Listener):
    def __init__(self, world, name, *upstreams, **limits):
        host = world.hosts[name] = Host(world, name)
        super().__init__(host)
        self.translator, self.forms = Translator(), {}
        self.step_ns, self._stepping = 0, set()
        self.relay = Relay(host, self, [Address(each, 1) for each in upstreams], world.new_id(), Limits(**limits))
        host.run(self.relay)
        self._tick()

    def send(self, peer, parts):
        if (form := self.forms.get(peer)) is None:
            return super().send(peer, parts)
        if unpack(parts[0])[0][0] == kinds.CLOSE:
            self.forms.pop(peer).on_close(parts[0])
        else:
            form.on_message(parts, self.host.now_ns())
        self.finish(form)
        return True

    def finish(self, form):
        """Take the steps that it has left, each of which takes `step_ns`."""
        while form.busy and not self.step_ns:
            form.work(self.host.now_ns())
        if form.busy and form not in self._stepping:
            self._stepping.add(form)
            self.host.world.at(self.host.world.now + self.step_ns, lambda: self._step(form))

    def _step(self, form):
        self._stepping.remove(form)
        form.work(self.host.now_ns())
        self.finish(form)

    def _tick(self):
        for form in self.forms.values():
            form.tick(self.host.now_ns())
            self.finish(form)
        self.host.world.at(self.host.world.now + 100 * MS, self._tick)


class Script:
    """It knows only what docs/gateway.md says. It spends `pace` seconds on each message, and then acknowledges it."""

    def __init__(self, gateway, pace=0.0, depth=2, first_frame=True, **request):
        self.world, self.pace, self.depth = gateway.host.world, pace, depth
        self.request = {"subscribe": "*", "depth": depth} | request
        self.events, self.resume, self.books, self.ladders = [], {}, {}, {}
        self.epochs, self.last_trade, self.in_gap = {}, {}, set()
        self.ages = {}
        self.busy = self.asleep = False
        self.connect(gateway, first_frame)

    def connect(self, gateway, first_frame=True):
        self.gateway, self.inbox, self.peer = gateway, deque(), b"%d" % next(self.world.counter)
        form = gateway.forms[self.peer] = JsonForm(self, gateway.translator, lambda: self.world.now)
        if first_frame:
            first = self.request | {"resume": self.resume}
            form.greet(json.dumps(first).encode(), gateway.host.now_ns())
            self.ask(first)

    def disconnect(self):
        self.gateway.forms.pop(self.peer, None)
        self.inbox.clear()
        self.peer, self.books = None, {}

    def ask(self, request):
        if form := self.gateway.forms.get(self.peer):
            form.on_frame(json.dumps(request).encode(), self.gateway.host.now_ns())
            self.gateway.finish(form)

    def to_relay(self, message):
        self.gateway.inbox.append((self.peer, message))
        self.gateway.host.wake()

    def to_client(self, frame):
        self.inbox.append(frame)
        self.world.at(self.world.now + MS, self._read)

    def wake(self):
        self.asleep = False

    def of(self, kind, instrument=None):
        return [each for each in self.events if each["type"] == kind and instrument in (None, each.get("instrument"))]

    def states(self):
        return {name: book["state"] for name, book in self.books.items()}

    def is_current(self, venue):
        books = ((self.books.get(f"{venue.name}:{symbol}"), venue.history[symbol][-1]) for symbol in venue.symbols)
        return all(book and book["state"] == "live" and self._shows(book, state) for book, state in books)

    def _read(self):
        if self.busy or not self.inbox:
            return
        message, self.busy, peer = json.loads(self.inbox.popleft()), True, self.peer
        for event in message["events"]:
            self._take(event)
        self.resume |= message["resume"]
        self.ages = message["ages"]

        def finish():
            if self.asleep:
                self.world.at(self.world.now + 10 * MS, finish)
                return
            self.busy = False
            if peer == self.peer:
                self.ask({"ack": message["seq"]})
            self._read()

        self.world.at(self.world.now + MS + round(self.pace * SECOND), finish)

    def _take(self, event):
        self.events.append(event)
        name = event.get("instrument")
        match event["type"]:
            case "feed":
                self.epochs[event["feed"]] = event["epoch"]
            case "gap":
                self.in_gap.add(name)
            case "trade":
                self._check_trade(event)
            case "book":
                assert event["state"] != "stale" or not (event["bids"] or event["asks"])
                self._check_book(event)
            case "levels":
                if event["reset"]:
                    self.ladders[name] = {"bid": {}, "ask": {}}
                for side, price, size in event["changes"]:
                    self.ladders[name][side][price] = size
                    if size == "0":
                        del self.ladders[name][side][price]
                sides = self.ladders.get(name, {"bid": {}, "ask": {}})
                bids, asks = (sorted(each.items(), key=lambda level: Decimal(level[0])) for each in sides.values())
                self._check_book(event | {"bids": bids[::-1], "asks": asks})

    def _check_book(self, book):
        name = book["instrument"]
        self.books[name] = book
        if book["state"] == "stale":
            assert book["reason"]
            return
        venue, symbol = name.split(":")
        history = self.world.venues[venue].history[symbol]
        index = self.world.truth[self.epochs[venue]][name][book["seq"]]
        assert self._shows(book, history[index]), f"a live book is wrong: {book}"
        horizon_ns = self.world.now - round((2 + self.request.get("interval", 0)) * SECOND)
        start = max(0, bisect_left(history, horizon_ns, key=itemgetter(0)) - 1)
        assert index >= start or any(self._shows(book, state) for state in history[start:]), f"it is old: {book}"

    def _check_trade(self, trade):
        name, number = trade["instrument"], int(trade["id"])
        venue, symbol = name.split(":")
        true = self.world.venues[venue].trades[symbol][number - 1]
        assert (trade["id"], Decimal(trade["price"]), Decimal(trade["size"])) == true[:3]
        last = self.last_trade.get(name, number - 1)
        assert number == last + 1 or (number > last and name in self.in_gap), f"{trade} came after {last}"
        self.in_gap.discard(name)
        self.last_trade[name] = number

    def _shows(self, book, state):
        depth = None if book["type"] == "levels" else self.depth
        shown = ([(Decimal(price), Decimal(size)) for price, size in book[side]] for side in ("bids", "asks"))
        return tuple(shown) == (state[1][:depth], state[2][:depth])
