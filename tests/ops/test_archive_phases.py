"""An archive has each phase and trade once across a failover, as a live client does."""

import random

import pytest

import bookcast
from bookcast import Phase, Trade, TradeGap
from bookcast_core.freshness import SECOND
from simulator.world import World
from support.archives import start_recorder, stop_recorder
from support.phases import DAY, STAMPS, check_recurring, publish


def record_two_handlers(world, folder, delays_s):
    venue = world.venue("A")
    world.handler("h", venue, lag_ns=round(delays_s[0] * SECOND))
    start_recorder(world, folder, "h", "standby")
    world.run(0.5)
    world.handler("standby", venue, lag_ns=round(delays_s[1] * SECOND))
    world.run(max(delays_s) + 1)
    return venue


def played(world, folder):
    stop_recorder(world)
    *events, ending = [each for each in bookcast.replay(folder) if isinstance(each, Phase | Trade | TradeGap)]
    assert ending.phase == "closed"
    return events


@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize("delays_s", [(0, 0), (8, 0), (0, 8), (0, 30)])
@pytest.mark.parametrize("trades_after", [(), (0,), (0, 1, 2), (5,)])
def test_a_failover_loses_and_repeats_nothing(world, tmp_path, delays_s, stamps, trades_after):
    venue, truth = record_two_handlers(world, tmp_path, delays_s), []
    world.at(world.now + (delays_s[0] + 11) * SECOND, world.hosts["h"].kill)
    for number, phase in enumerate(DAY[:-1]):
        publish(world, "h", phase, delays_s[0], STAMPS[stamps if stamps == "on arrival" else "equal"])
        publish(world, "standby", phase, delays_s[1], STAMPS[stamps])
        truth.append(phase)
        world.run(1)
        if number in trades_after:
            venue.trade("A")
            truth.append(Trade)
        world.run(2)
    world.run(max(delays_s) + 2)
    assert [getattr(each, "phase", type(each)) for each in played(world, tmp_path)] == truth


@pytest.mark.parametrize("stop_s", [9, 14, 17, 23])
def test_a_recorder_that_restarts_during_a_failover_repeats_no_phase(world, tmp_path, stop_s):
    record_two_handlers(world, tmp_path, (0, 12))
    world.at(world.now + 11 * SECOND, world.hosts["h"].kill)
    for second in range(40):
        if second % 3 == 0 and second // 3 < len(DAY) - 1:
            for handler, delay_s in ("h", 0), ("standby", 12):
                publish(world, handler, DAY[second // 3], delay_s, STAMPS["on arrival"])
        if second == stop_s:
            stop_recorder(world)
            start_recorder(world, tmp_path, "h", "standby")
        world.run(1)
    assert [each.phase for each in played(world, tmp_path) if isinstance(each, Phase)] == DAY[:-1]


@pytest.mark.parametrize("trade_chance", [0, 0.3])
@pytest.mark.parametrize("seed", range(12))
def test_phases_that_recur_with_no_venues_stamp_are_never_repeated_nor_lost_in_silence(tmp_path, seed, trade_chance):
    world, rng = World(seed), random.Random(seed)
    delays_s = rng.sample([0, rng.uniform(0, 30)], 2)
    venue = record_two_handlers(world, tmp_path, delays_s)
    check_recurring(world, venue, rng, delays_s, "h", trade_chance, lambda: played(world, tmp_path))


@pytest.mark.parametrize("recorder_restarts", [False, True])
def test_a_trade_that_a_quiet_standby_missed_is_a_gap(world, tmp_path, recorder_restarts):
    venue = record_two_handlers(world, tmp_path, (0, 0))
    standby = world.hosts["standby"]
    standby.source.connected = False
    venue.trade("A")
    world.run(1)
    world.hosts["h"].kill()
    venue.trade("A")
    publish(world, "standby", "open")
    world.run(5)
    if recorder_restarts:
        stop_recorder(world)
        start_recorder(world, tmp_path, "standby")
        world.run(2)
    standby.source.reconnect()
    venue.trade("A")
    world.run(10)
    assert [type(each) for each in played(world, tmp_path)] == [Trade, Phase, TradeGap, Trade]
