"""However much there is to do on the trunk, one turn does little of it. Work is counted, not timed."""

from collections import Counter

import pytest

from bookcast_core.book.replica import LIVE
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import PAGE_BYTES, pack, unpack
from bookcast_core.transport.address import Address
from bookcast_core.trunk import mirror
from bookcast_core.trunk.copy import MirroredInstrument
from bookcast_core.trunk.monitor import Monitor
from bookcast_handler.publish.publication import Publication
from simulator.network import Host
from support.trunk_rig import SILENT, Origin, feed_at, feeds_of

MANY = 6000


def worst_turns(world, relay, **totals):
    """The most that each total has changed in one turn of the relay's feeds."""
    feeds, worst = feeds_of(world, relay), Counter()
    turn = feeds.turn

    def measured():
        before = {name: total() for name, total in totals.items()}
        wake_ns = turn()
        for name, total in totals.items():
            worst[name] = max(worst[name], abs(total() - before[name]))
        return wake_ns

    feeds.turn = measured
    return worst


def is_copy(world, relay, origin):
    slot = feeds_of(world, relay).slots.get("x")
    feed = slot and slot.serving and slot.serving.feed
    if not feed or (feed.epoch, feed.batches.head) != (origin.feed.epoch, origin.feed.batches.head):
        return False
    pairs = list(zip(feed.instruments, origin.feed.instruments, strict=True))
    return not any(ours.withheld for ours, _ in pairs) and all(
        (ours.book.snapshot(), ours.events.items) == (theirs.book.snapshot(), theirs.events.items)
        for ours, theirs in pairs
    )


def test_many_instruments_are_loaded_withheld_and_freed_a_few_at_a_time(world):
    origin = Origin(world, "h", map(str, range(MANY)))
    standby = Origin(world, "s")
    world.run(0.1)
    world.relay("r", "h", "s")
    feeds, first = feeds_of(world, "r"), []

    def follower():
        first.extend(slot.follower for slot in feeds.slots.values() if not first)
        return first and first[0]

    worst = worst_turns(
        world,
        "r",
        instruments=lambda: len(follower().feed.instruments) if follower() else 0,
        withheld=lambda: len(follower().mirror.unjoined) if follower() else 0,
    )
    world.run_until(lambda: is_copy(world, "r", origin), 5)
    origin.inject(b"\xc1\xc1\xc1")
    world.run_until(lambda: feeds.counters.snapshots == 2 * MANY, 5)
    origin.host.kill()
    world.run_until(lambda: is_copy(world, "r", standby) and not follower().feed.instruments, 5)
    assert 0 < worst["instruments"] <= MANY / 3 >= worst["withheld"] > 0


def flood(origin, batches, updates):
    for batch in range(batches):
        for number in range(updates):
            origin.writers[0].stage_keys(list(range(40)), [batch + number + 1] * 40)
            origin.writers[0].commit(1, 1, LIVE)
            origin.writers[0].close_run()
        origin.turn()


@pytest.mark.parametrize(("batches", "updates"), [(256, 100), (1, 25_600)])
@pytest.mark.parametrize("held", [False, True])
def test_megabytes_of_batches_take_many_turns_whether_they_waited_or_were_held(world, batches, updates, held):
    origin = Origin(world, "h")
    world.relay("r", "h")
    world.run(0.5)
    feed, counters = feed_at(world, "r"), feeds_of(world, "r").counters
    if held:
        world.route("h", "r").stream_loss = 1
        flood(origin, 1, 1)
        world.route("h", "r").stream_loss = 0

    def updates_taken():
        assert feed.instruments[0].book.seq >= 1 + (feed.batches.head - 1 - held) * updates  # no proof runs ahead
        return counters.updates

    worst = worst_turns(world, "r", updates=updates_taken)
    flood(origin, batches, updates)
    world.run_until(lambda: is_copy(world, "r", origin), 1)
    assert 0 < worst["updates"] < batches * updates // 3 and counters.snapshots == 2


def test_the_digests_of_deep_books_take_a_turn_each(world):
    origin = Origin(world, "h", "ABC")
    for writer in origin.writers:
        writer.stage_keys(list(range(70_000)), [1] * 70_000)
        writer.commit(1, 1, LIVE)
    world.relay("r", "h")
    world.run(0.5)
    verified = feeds_of(world, "r").slots["x"].follower.mirror.verified
    worst = worst_turns(world, "r", digests=verified.__len__)
    for writer in origin.writers:
        writer.digest()
    world.run(0.5)
    assert worst["digests"] == 1 and is_copy(world, "r", origin)


@pytest.mark.parametrize("budget", [None, 100_000])
def test_what_comes_while_a_snapshot_is_late_is_held_within_a_budget_and_applied_by_turns(world, monkeypatch, budget):
    def delay_the_first_page(message):
        if unpack(message)[0][0] == kinds.FETCHED and not late:
            late.append(message)
            flood(origin, 100, 100)
            origin.writers[0].trade("1", (1, 0), (1, 0), None, 1, 1)
            world.at(world.now + 20_000_000, lambda: link.down.put(message))
            return []
        return [message]

    origin, late = Origin(world, "h"), []
    monkeypatch.setattr(mirror, "_HELD_BYTES", budget or mirror._HELD_BYTES)
    world.run(0.1)
    world.route("h", "r").tamper = delay_the_first_page
    relay = world.relay("r", "h")
    applied, take_state = [], MirroredInstrument.take_state
    monkeypatch.setattr(MirroredInstrument, "take_state", lambda *args: applied.append(None) or take_state(*args))
    worst = worst_turns(world, "r", records=applied.__len__)
    world.run(0.001)
    [link] = relay.links
    world.run_until(lambda: is_copy(world, "r", origin), 1)
    counters = feeds_of(world, "r").counters
    assert (counters.overflows, len(applied) >= 10_000) == ((1, False) if budget else (0, True))
    assert worst["records"] < 2000


def test_a_peer_that_asks_for_many_pages_at_once_gets_one_a_turn_and_another_is_still_served(world):
    origin = Origin(world, "h")
    flood(origin, 100, 100)
    greedy, other = (Host(world, name).dial(Address("h", 1)) for name in ("greedy", "other"))
    for link in [greedy] * 50 + [other]:
        link.send(pack([kinds.REPLAY, origin.feed.epoch, 1, 0, 1 << 40]))
    world.run(0.1)
    assert sum(map(len, greedy.receive(100))) < 1.2 * PAGE_BYTES and len(other.receive(1)[0]) > PAGE_BYTES / 2
    assert (origin.trunk.counters.pages_served, origin.trunk.counters.pages_put_off) == (2, 49)


def test_a_report_reads_a_slice_of_a_large_feed_and_is_soon_exact(monkeypatch):
    feed, monitor, read, status = Feed("x", "sim", "e", 0, 1 << 28), Monitor(), [], Instrument.status.fget
    publication = Publication(feed)
    for number in range(12_000):
        writer = publication.define(f"x:{number}")
        writer.commit(1, 1, LIVE) if number % 4 else None
    monkeypatch.setattr(Instrument, "status", property(lambda self: read.append(None) or status(self)))
    for call in [lambda: monitor.tick([feed], {}, 0), lambda: monitor.report([feed], 0)] * 2:
        read.clear()
        report = call()
        assert len(read) <= 5000
    assert (report["feeds"][0]["stale"], report["feeds"][0]["instruments"]) == (3000, 12_000)


@pytest.mark.parametrize(
    ("frozen", "reason"),
    [("r", "relay e:1: upstream r:1 is silent"), ("h", "relay r:1: upstream h:1 is silent"), ("venue", SILENT)],
)
def test_every_book_below_an_outage_is_counted_as_stale_with_the_hop_at_fault(world, frozen, reason):
    def counts():
        below = [world.hosts[name].node.report(0)["feeds"][0] for name in ("e", "leaf")]
        return [(feed["stale"], feed["instruments"], feed["stale_examples"]) for feed in below]

    origin = Origin(world, "h")
    for name, upstream in (("r", "h"), ("e", "r"), ("leaf", "e")):
        world.relay(name, upstream)
    world.run(2)
    origin.fall_silent() if frozen == "venue" else world.hosts[frozen].freeze()
    world.run(1.5)
    assert counts() == [(0, 2, {})] * 2
    world.run(1.1)
    assert counts() == [(2, 2, {"x:A": reason, "x:B": reason})] * 2
    origin.hear() if frozen == "venue" else world.hosts[frozen].thaw()
    world.run(1)
    assert counts() == [(0, 2, {})] * 2
