"""While a handler's source is silent, relays pass on its word, and move only to a standby that does better."""

from bookcast_core.freshness import MS
from support.trunk_rig import SILENT, Origin, feed_at, feeds_of


def faults_seen(world, relay, seconds):
    seen = set()
    for _ in range(round(seconds * 100)):
        world.run(0.01)
        seen.add(feed_at(world, relay).fault)
    return seen


def test_the_last_sign_of_life_reaches_every_relay_and_one_that_starts_later(world):
    origin = Origin(world, "h")
    world.relay("r", "h")
    world.relay("e", "r")
    world.run(1)
    assert feed_at(world, "e").heard_ns is None
    origin.fall_silent()
    world.run(0.3)
    assert feed_at(world, "e").heard_ns == origin.last_heard_ns
    world.route("late", "r").stream_loss = 1
    world.relay("late", "r")
    world.run(0.1)
    assert feed_at(world, "late").heard_ns == origin.last_heard_ns
    origin.hear()
    world.run(0.3)
    assert feed_at(world, "e").heard_ns is None


def test_a_replayed_batch_carries_the_last_sign_of_life(world):
    origin = Origin(world, "h")
    world.relay("r", "h")
    world.run(1)
    origin.fall_silent()
    world.route("h", "r").stream_loss = 1
    world.run(0.1)
    origin.update()
    world.run(0.01)
    world.hosts["h"].drop_connections()
    world.run_until(lambda: feeds_of(world, "r").counters.replayed, 1)
    assert feed_at(world, "r").heard_ns == origin.last_heard_ns


def test_only_the_venue_is_blamed_from_start_to_end_and_nobody_reconnects(world):
    origin = Origin(world, "h")
    world.relay("r", "h")
    world.relay("e", "r")
    world.run(6)
    links = [set(world.hosts[name].links) for name in "re"]
    origin.fall_silent()
    seen = faults_seen(world, "e", 20.03)
    origin.hear()
    assert seen | faults_seen(world, "e", 2) == {None, SILENT} and feed_at(world, "e").fault is None
    assert [set(world.hosts[name].links) for name in "re"] == links


def test_a_standby_that_hears_its_venue_takes_over_before_books_are_stale(world):
    primary, standby = Origin(world, "h"), Origin(world, "s")
    world.relay("r", "h", "s")
    world.run(1)
    primary.fall_silent()
    assert world.run_until(lambda: feed_at(world, "r").epoch == standby.feed.epoch, 3) < 1.6
    primary.hear()
    world.run(10)
    assert feeds_of(world, "r").counters.failovers == 1


def test_late_heartbeats_and_a_shared_outage_move_no_relay(world):
    origins = [Origin(world, name, heartbeat_ns=500 * MS) for name in "hs"]
    world.relay("both", "h", "s")
    world.relay("r", "h")
    world.relay("q", "s")
    world.relay("edge", "r", "q")
    world.run(6)
    for turn in range(40):  # each hears every 0.9 s, and so is overdue nearly half the time
        origins[turn % 2].fall_silent()
        world.run(0.45)
    world.run(10)
    origins[1].hear()
    world.run(0.25)
    origins[0].hear()
    world.run(3)
    assert [feeds_of(world, name).counters.failovers for name in ("both", "edge")] == [0, 0]
