"""A bare serving end of the trunk in virtual time, which says exactly what a test tells it to."""

from bookcast_core.book.replica import LIVE
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS
from bookcast_core.protocol.requests import read_requests
from bookcast_core.trunk.server import TrunkServer
from bookcast_handler.publish.publication import Publication
from simulator.network import Host, Listener

SILENT = "handler: the venue is silent"


class Origin:
    """Its source is heard at every turn until `last_heard_ns` is set, and is overdue `heartbeat_ns` after that."""

    finished = False

    def __init__(self, world, name, symbols="AB", feed="x", heartbeat_ns=500 * MS, log_bytes=1 << 28):
        self.host = world.hosts[name] = Host(world, name)
        self.feed = Feed(feed, "live", world.new_id(), self.host.now_ns(), log_bytes)
        self.feed.path = [self.feed.epoch]
        self.publication = Publication(self.feed)
        self.trunk = TrunkServer(Listener(self.host), lambda: {"role": "handler", "node": name}, self.report)
        self.trunk.feeds[self.feed.epoch] = self.feed
        self.heartbeat_ns, self.last_heard_ns, self._beat_ns = heartbeat_ns, None, 0
        self.writers = [self.publication.define(f"{feed}:{symbol}") for symbol in symbols]
        for writer in self.writers:
            writer.stage_snapshot([("99", "1")], [("101", "1")])
            writer.commit(1, 1, LIVE)
        self.host.run(self)

    def fall_silent(self):
        self.last_heard_ns = self.host.now_ns()

    def hear(self):
        self.last_heard_ns = None

    def update(self, number=0, bids=(("99", "2"),)):
        self.writers[number].stage(bids, [])
        self.writers[number].commit(1, 1, LIVE)
        self.host.wake()

    def inject(self, *records):
        self.publication.outbox.records += records
        self.host.wake()

    def report(self, sessions):
        return self.trunk.report(self.host.now_ns())

    def turn(self):
        feed, now_ns = self.feed, self.host.now_ns()
        self.publication.outbox.stamp = now_ns
        feed.heard_ns = self.last_heard_ns
        feed.as_of_ns = min(now_ns, (self.last_heard_ns or now_ns) + self.heartbeat_ns)
        feed.fault = SILENT if feed.as_of_ns < now_ns else None
        if records := self.publication.outbox.take():
            self.trunk.publish(feed, records, feed.as_of_ns, now_ns)
        elif now_ns >= self._beat_ns:
            self._beat_ns = now_ns + 200 * MS
            self.trunk.beat(feed)
        for peer, message in self.host.listener.receive(64):
            self.trunk.serve(peer, next(read_requests(message)), now_ns)
        return self._beat_ns


def feeds_of(world, relay):
    return world.hosts[relay].node.feeds


def feed_at(world, relay, name="x"):
    return feeds_of(world, relay).slots[name].serving.feed
