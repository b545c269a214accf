"""A recorder on the virtual network, and what a stream of events comes to."""

from collections import defaultdict

from click.testing import CliRunner

from bookcast import Bar, Book, Trade, TradeGap
from bookcast_core.transport.address import Address
from bookcast_ops.cli import main
from bookcast_ops.record.recorder import Recorder, Rotation
from simulator.world import World


class DatedWorld(World):
    """Its stamps start at a time of day, and its hosts' monotonic clocks do not."""

    def __init__(self, start_ns):
        super().__init__()
        self.now = self.start_ns = start_ns

    def _host(self, name):
        host = super()._host(name)
        host.origin_ns -= self.start_ns
        return host


def start_recorder(world, folder, *upstreams, segment_bytes=1 << 20):
    host = world._host("recorder")
    addresses = [Address(upstream, 1) for upstream in upstreams]
    return host.run(Recorder(host, addresses, world.new_id(), folder, Rotation(segment_bytes))).node


def stop_recorder(world):
    host = world.hosts["recorder"]
    host.node.close()
    host.kill()


def record_market(folder, seconds, segment_bytes=1024, rate=60, start_ns=0):
    world = DatedWorld(start_ns)
    venue = world.venue("AB")
    world.handler("h", venue)
    start_recorder(world, folder, "h", segment_bytes=segment_bytes)
    world.run(0.3)
    venue.keep_busy(rate)
    world.run(seconds)
    venue.open = False
    world.run(0.1)
    stop_recorder(world)
    return venue


def export(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def transcript(events):
    """Per instrument: each change of the book, then each trade and gap, then each interval's final bars."""
    found = defaultdict(list)
    for event in events:
        if isinstance(event, Book):
            books = found[event.instrument, "books"]
            shown = (event.ts_event, event.ts_recv, list(event.bids), list(event.asks), event.last_price)
            shown = "stale" if event.state == "stale" else (event.state, *shown)
            if event.phase != "closed" and books[-1:] != [shown] and (books or shown != "stale"):
                books.append(shown)
        elif isinstance(event, Trade | TradeGap):
            found[event.instrument, "trades"].append(event)
        elif isinstance(event, Bar) and event.final:
            found[event.instrument, event.interval].append(event)
    return dict(found)
