"""Nodes all but never run a full collection, so what they are done with must go without one."""

import gc
from collections import Counter

from support.applications import subscribed


def census():
    kept = ("Log", "Replica", "Channel", "View", "Session", "Attachment", "Follower", "Stream", "Tracked")
    return Counter(name for each in gc.get_objects() if (name := type(each).__name__) in kept)


def test_failovers_and_reconnects_leave_nothing_behind(world):
    venue = world.venue("ABC")
    handlers = [world.handler(name, venue) for name in "hs"]
    world.relay("r", "h", "s")
    subscribed(world)
    subscribed(world, name="d", depth=2, interval=0.1)
    venue.keep_busy(20)
    gc.collect()
    gc.disable()
    try:
        counts = []
        for turn in range(6):
            handlers[turn % 2].freeze()
            world.run(1)
            handlers[turn % 2].thaw()
            world.hosts["r"].drop_connections()
            world.run(2)
            counts.append(census())
    finally:
        gc.enable()
    assert world.hosts["r"].node.feeds.counters.failovers == 6 and counts[-1] == counts[1]
