"""What the targets share: a market with something of everything, a bystander, and ways to record and play a peer."""

import logging
from contextlib import contextmanager

from bookcast_core.freshness import MS
from bookcast_core.transport.address import Address
from fuzz.inputs import Step
from simulator.network import Listener
from simulator.world import World

WANTS = [{"bars": [1, 2]}, {"every_update": True}, {"depth": 2, "interval": 0.1}]
_REPLIES, _STREAM = 0, 1


class Stage(World):
    """Every host's clock has one origin, so that recorded times mean the same when they are played."""

    def _host(self, name):
        host = super()._host(name)
        host.origin_ns = 10**12
        return host


@contextmanager
def no_logged_bugs():
    """A node that contains a bug of its own logs the traceback. Here that is a failure."""
    records, logger = [], logging.getLogger("bookcast")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
    for record in records:
        if record.exc_info:
            raise AssertionError(f"a bug was logged: {record.getMessage()}") from record.exc_info[1]


def trade_for(world, venue, seconds):
    """Updates, trades, a rescale, a listing and a lost connection to the venue, spread over so long."""
    source = venue.sources[-1]
    for action in [
        lambda: venue.trade("A"),
        lambda: [venue.random_event() for _ in range(6)],
        lambda: venue.update("A", [("98.125", "2")], [("102", "0")]),
        lambda: venue.update("C", [("1", "1")]),
        source.disconnect,
        source.reconnect,
        lambda: [venue.trade(symbol) for symbol in "ABA"],
    ]:
        action()
        world.run(seconds / 7)


def ask_questions(world, application, answered=True):
    """Each kind of query, while the application goes on reading. Refusals of bad answers are the SDK's own errors."""
    engine = application.engine
    queries = engine.queries
    operations = [queries.instruments("*"), queries.trades("x:A", 5), queries.bars("x:A", 1, 5)]

    def resume(operation):
        try:
            next(operation)
        except StopIteration:
            return
        except (ConnectionError, TimeoutError, KeyError, ValueError) as error:
            if answered or not _is_documented(error):
                raise
            return
        world.at(world.now + 20 * MS, lambda: resume(operation))

    for operation in operations:
        resume(engine.ask(operation, 0.2))


def _is_documented(error):
    """A refusal or a damaged answer, no answer, an unknown instrument, and bars that its handler does not build."""
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or "unknown instrument" in str(error)
        or "no bars" in str(error)
    )


class Bystander:
    """A client of a relay, which nothing that another peer sends may disturb."""

    def __init__(self, world, venue, relay):
        self._world, self._venue = world, venue
        self._application = world.application("bystander", relay)
        self._application.subscribe(f"{venue.name}:*")
        world.run_until(lambda: self._application.is_current(venue), 10)
        self._application.events.clear()

    def check(self):
        venue, application = self._venue, self._application
        count = len(venue.trades["A"]) + 1
        venue.trade("A")
        venue.update("A", [("99", str(count))])

        def is_served():
            return application.last_trade.get(f"{venue.name}:A") == count and application.is_current(venue)

        self._world.run_until(is_served, 0.3)
        harm = [event for event in application.events if getattr(event, "state", None) == "stale"]
        assert not (harm or application.in_gap), f"the bystander was harmed: {harm or 'it has a gap'}"
        assert set(application.notices()) <= {"feed_fault", "feed_recovered", "epoch_change"}, application.notices()
        application.events.clear()


def record_requests(listener):
    """Gives a dictionary that fills with each peer's messages."""
    by_peer, receive = {}, listener.receive

    def tap(limit):
        received = receive(limit)
        for peer, message in received:
            by_peer.setdefault(peer, []).append(message)
        return received

    listener.receive = tap
    return by_peer


def record_output(listener):
    """Gives a list that fills with all that a node with one peer sends and publishes."""
    steps, world, send, publish = [], listener.host.world, listener.send, listener.publish
    started_ns = world.now

    def note(channel, message):
        waited_ms = sum(step.wait_ms for step in steps)
        steps.append(Step(-((started_ns - world.now) // MS) - waited_ms, channel, message))

    listener.send = lambda peer, parts: note(_REPLIES, b"".join(parts)) or send(peer, parts)
    listener.publish = lambda message: note(_STREAM, message) or publish(message)
    return steps


class Puppet(Listener):
    """Stands in for a node. It ignores what it is asked, and says what it is given."""

    def __init__(self, world, name):
        super().__init__(world._host(name))

    def play(self, steps):
        for wait_ms, channel, message in steps:
            self.host.world.run(wait_ms / 1000)
            for link in self.links.values():
                if (link.topic is not None) == (channel == _STREAM) and message.startswith(link.topic or b""):
                    link.push(message)
        self.host.world.run(0.02)


class Caller:
    """A peer that dials a node, and says what it is given."""

    def __init__(self, world):
        self._host = world._host("caller")

    def play(self, node, steps):
        link = self._host.dial(Address(node, 1))
        for wait_ms, _, message in steps:
            link.send(message)
            self._host.world.run((wait_ms + 2) / 1000)
        link.close()
