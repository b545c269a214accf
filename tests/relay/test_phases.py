"""Each phase arrives once, and the last is the true one, across epochs, relays and changes of subscription."""

import random

import pytest

from bookcast import Phase, Trade, TradeGap
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import PhaseMark
from bookcast_core.protocol.requests import CursorFields
from bookcast_core.tape.events import PHASES_LOST
from bookcast_core.tape.resume import Cursor
from simulator.world import World
from support.phases import DAY, STAMPS, check_recurring, publish
from support.raw_client import RawClient


def two_handlers(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", "standby")
    world.run(0.5)
    world.handler("standby", venue)
    world.run(1)
    return venue


def follow(world, **spec):
    """With no SDK, which would hide a repeat."""
    client = RawClient(world, "raw")
    client.subscribe("x:A", **spec)
    world.run(0.2)
    return client


def phases(client):
    return [record[7] for record in client.of(kinds.PHASE)]


@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize("delays_s", [(0, 0), (8, 0), (0, 8), (30, 0), (0, 30)])
@pytest.mark.parametrize("tape", ["none", "empty", "one trade"])
def test_a_failover_loses_and_repeats_no_phase_however_far_apart_the_handlers_are(world, delays_s, stamps, tape):
    venue = two_handlers(world)
    client = follow(world, trades=tape != "none")
    venue.trade("A") if tape == "one trade" else None
    world.at(world.now + (delays_s[0] + 10) * SECOND, world.hosts["h"].kill)
    for phase in DAY:
        publish(world, "h", phase, delays_s[0], STAMPS[stamps if stamps == "on arrival" else "equal"])
        publish(world, "standby", phase, delays_s[1], STAMPS[stamps])
        world.run(3)
    world.run(max(delays_s) + 2)
    assert phases(client) == DAY


@pytest.mark.parametrize("trades", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_phases_that_recur_are_told_apart_by_the_venues_stamps(seed, trades):
    world, rng = World(seed), random.Random(seed)
    two_handlers(world)
    client, truth = follow(world, trades=trades), ["open", "halted"] * 4
    first_s, second_s = rng.uniform(0, 8), rng.uniform(0, 8)
    world.at(world.now + round((first_s + rng.uniform(1, 10)) * SECOND), world.hosts["h"].kill)
    for phase in truth:
        publish(world, "h", phase, first_s)
        publish(world, "standby", phase, second_s)
        world.run(rng.uniform(0.6, 2))
    world.run(15)
    assert phases(client) == truth


@pytest.mark.parametrize("dies", ["h", "r"])
@pytest.mark.parametrize("trades", ["none", "unused", "now and then"])
@pytest.mark.parametrize("seed", range(12))
def test_phases_that_recur_with_no_venues_stamp_are_never_repeated_nor_lost_in_silence(seed, trades, dies):
    world, rng = World(seed), random.Random(seed)
    venue = world.venue("A")
    delays_s = rng.sample([0, rng.uniform(0, 30)], 2)
    world.handler("h", venue, lag_ns=round(delays_s[0] * SECOND))
    world.relay("r", "h", "standby")
    world.run(0.5)
    world.handler("standby", venue, lag_ns=round(delays_s[1] * SECOND))
    world.run(31)
    application = world.application("c", "r", "other", checked=False)
    application.subscribe("x:A", trades=trades != "none")
    world.run(3)
    world.relay("other", "standby")
    trade_chance = 0.3 * (trades == "now and then")
    check_recurring(world, venue, rng, delays_s, dies, trade_chance, lambda: application.of((Phase, TradeGap)))


@pytest.mark.parametrize("stamps", STAMPS)
def test_a_phase_before_a_lagging_standbys_first_trade_is_not_taken_for_new(world, venue, stamps):
    world.handler("h", venue)
    world.relay("r", "h", "standby")
    world.run(0.5)
    world.handler("standby", venue, lag_ns=20 * SECOND)
    world.run(21)
    client = follow(world, trades=True)
    world.at(world.now + 11 * SECOND, world.hosts["h"].kill)
    for phase in DAY:
        publish(world, "h", phase, 0, STAMPS[stamps if stamps == "on arrival" else "equal"])
        publish(world, "standby", phase, 20, STAMPS[stamps])
        world.run(1)
        venue.trade("A")
        world.run(2)
    world.run(22)
    assert phases(client) == DAY


def test_a_standby_that_is_ahead_gives_the_first_phase_of_all(world):
    two_handlers(world)
    client = follow(world, trades=False)
    publish(world, "standby", "halted")
    world.run(5)
    world.hosts["h"].kill()
    world.run(3)
    assert phases(client) == ["halted"]


@pytest.mark.parametrize("stamps", ["equal", "on arrival"])
@pytest.mark.parametrize(
    ("restated", "expected"), [("open", ["open", "closed"]), ("halted", ["open", "halted", "closed"])]
)
def test_a_restarted_handlers_phase_is_told_at_once_and_only_if_it_is_new(world, venue, restated, expected, stamps):
    client = follow(world, trades=False)
    publish(world, "h", "open", stamp=STAMPS[stamps])
    world.run(2)
    world.hosts["h"].kill()
    world.run(0.5)
    world.handler("h", venue)
    for phase in restated, "closed":
        publish(world, "h", phase, stamp=STAMPS[stamps])
        world.run(2)
    assert phases(client) == expected


@pytest.mark.parametrize("trades", [False, True])
def test_a_phase_with_a_wrong_old_stamp_is_told_once_no_standby_could_be_that_far_behind(world, trades):
    two_handlers(world)
    client = follow(world, trades=trades)
    publish(world, "h", "open")
    world.run(1)
    world.hosts["h"].kill()
    publish(world, "standby", "halted", stamp=lambda happened, heard: happened - 3600 * SECOND)
    world.run(40)
    assert phases(client) == ["open"]
    world.run(10)
    assert phases(client) == ["open", "halted"]


def test_a_phase_that_is_in_doubt_holds_up_no_trade(world):
    venue = two_handlers(world)
    client = follow(world)
    publish(world, "h", "halted")
    world.run(1)
    world.hosts["h"].kill()
    publish(world, "standby", "open", stamp=lambda happened, heard: happened - 3600 * SECOND)
    world.run(3)
    venue.trade("A")
    world.run(0.02)
    assert phases(client) == ["halted", "open"] and len(client.of(kinds.TRADE)) == 1
    assert not client.session().attachments["x:a"].is_splicing()


def test_a_new_phase_does_not_end_the_search_for_the_last_trade(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", "standby")
    world.run(0.5)
    world.handler("standby", venue, lag_ns=8 * SECOND)
    client = follow(world)
    publish(world, "h", "pre-market")
    venue.trade("A")
    world.run(1)
    world.hosts["h"].kill()
    world.run(2)
    publish(world, "standby", "open")
    venue.trade("A")
    world.run(10)
    assert phases(client) == ["pre-market", "open"] and [each[7] for each in client.of(kinds.TRADE)] == ["1", "2"]


def test_trades_cost_a_session_that_waits_for_a_phase_nothing(world):
    venue = two_handlers(world)
    client = follow(world, trades=False)
    publish(world, "h", "open")
    world.run(1)
    world.hosts["h"].kill()
    world.run(3)
    before = client.catch_ups()
    for _ in range(100):
        venue.trade("A")
        world.run(0.02)
    assert client.catch_ups() == before and phases(client) == ["open"]


@pytest.mark.parametrize(
    ("mark", "expected"),
    [
        (lambda at: ["open", at, at + 2 * MS], ["halted"]),
        (lambda at: ["open"], ["halted"]),
        (lambda at: ["halted"], ["open", "halted"]),
        (lambda at: [None], ["open", "halted"]),
    ],
)
def test_a_cursor_from_another_epoch_goes_on_from_its_phase(world, venue, mark, expected):
    opened_ns = world.now
    for phase in "open", "halted":
        publish(world, "h", phase)
        world.run(5)
    client = RawClient(world, "raw")
    client.send([kinds.CURSOR, "x:A", {"epoch": "old", "age_ns": 0, "phase": mark(opened_ns)}])
    client.subscribe("x:A", trades=False)
    world.run(0.2)
    assert phases(client) == expected


def test_a_long_phase_is_cut_short_in_a_cursor():
    sent = CursorFields("epoch", 0, phase=PhaseMark("x" * 100_000, 1, 2))
    assert Cursor.restated(sent, 0).phase == PhaseMark("x" * 200, 1, 2)


@pytest.mark.parametrize("traded", [False, True])
def test_a_session_with_trades_is_not_sent_again_the_phases_after_its_last_trade(world, traded):
    venue = two_handlers(world)
    client = follow(world)
    venue.trade("A") if traded else None
    for phase in "halted", "open":
        for handler in "h", "standby":
            publish(world, handler, phase, stamp=STAMPS["on arrival"])
        world.run(1)
    world.hosts["h"].kill()
    world.run(3)
    venue.trade("A")
    world.run(0.1)
    assert phases(client) == ["halted", "open"] and len(client.of(kinds.TRADE)) == 1 + traded


@pytest.mark.parametrize("reconnects", [False, True])
def test_a_phase_outlasts_the_log(world, reconnects):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", log_bytes=40_000)
    application = world.application("c", "r")
    application.subscribe("x:A", trades=False)
    world.run(0.5)
    application.sleep()
    venue.update("A", [("99", "1")])  # unacknowledged, so the relay stops sending
    world.run(1.5)
    world.hosts["r"].drop_connections() if reconnects else None
    publish(world, "h", "halted")
    for _ in range(1000):
        venue.trade("A")
        world.run(0.001)
    application.wake()
    world.run(1)
    assert [each.phase for each in application.of(Phase)] == ["halted"] and not application.of(Trade)
    assert not application.of(TradeGap)


@pytest.mark.parametrize("count", [16, 17, 40])
@pytest.mark.parametrize("meanwhile", ["nothing", "a reconnect", "a failover"])
def test_a_reader_without_trades_has_every_phase_or_is_told_of_a_gap(world, count, meanwhile):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", "standby", log_bytes=40_000)
    world.run(0.5)
    world.handler("standby", venue)
    application = world.application("c", "r")
    application.subscribe("x:A", trades=False)
    world.run(0.5)
    application.sleep()
    venue.update("A", [("99", "1")])
    world.run(1.5)
    published = [f"phase {number}" for number in range(count)]
    for phase in published:
        for handler in "h", "standby":
            publish(world, handler, phase)
        world.run(0.01)
    if meanwhile == "a failover":
        world.hosts["h"].kill()
        world.run(1)
    elif meanwhile == "a reconnect":
        world.hosts["r"].drop_connections()
    for _ in range(1000):
        venue.trade("A")
        world.run(0.001)
    application.wake()
    world.run(1)
    assert [each.phase for each in application.of(Phase)] == published[-16:]
    assert [each.reason for each in application.of(TradeGap)] == [PHASES_LOST] * (count > 16)


def test_dropping_trades_during_a_splice_ends_it_and_repeats_no_phase(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", "standby")
    world.run(0.5)
    world.handler("standby", venue, lag_ns=20 * SECOND)
    client = follow(world, trades=False)
    trades = client.subscribe("x:A")
    world.run(0.2)
    for handler in "h", "standby":
        publish(world, handler, "open", stamp=STAMPS["on arrival"])
    venue.trade("A")
    world.run(1)
    world.hosts["h"].kill()
    world.run(3)
    [attachment] = client.session().attachments.values()
    assert attachment.splicer
    client.send([kinds.UNSUBSCRIBE, trades])
    publish(world, "standby", "halted")
    world.run(0.2)
    assert not (attachment.splicer or attachment.resumed or attachment.splice_due_ns)
    assert phases(client) == ["open", "halted"]


def test_a_slow_session_that_adds_trades_still_gets_the_phase_that_it_was_behind_on(world, venue):
    client = follow(world, trades=False)
    client.acknowledges = False
    venue.update("A", [("99", "1")])
    world.run(1.5)
    publish(world, "h", "halted")
    world.run(1)
    assert client.session().paused and not phases(client)
    client.subscribe("x:A")
    client.acknowledges = True
    client.acknowledge()
    world.run(0.2)
    assert phases(client) == ["halted"]


@pytest.mark.parametrize("stamps", ["later", "on arrival"])
@pytest.mark.parametrize("delays_s", [(8, 0), (0, 8)])
@pytest.mark.parametrize("trades", [False, True])
def test_an_application_that_moves_to_the_standbys_relay_gets_each_phase_once(world, venue, delays_s, stamps, trades):
    world.handler("standby", venue)
    application = world.application("c", "r", "other", checked=False)
    application.subscribe("x:A", trades=trades)
    world.run(3)
    venue.trade("A")
    world.relay("other", "standby")
    world.at(world.now + (delays_s[0] + 10) * SECOND, world.hosts["r"].kill)
    for phase in DAY:
        publish(world, "h", phase, delays_s[0], STAMPS[stamps if stamps == "on arrival" else "equal"])
        publish(world, "standby", phase, delays_s[1], STAMPS[stamps])
        world.run(3)
    world.run(10)
    venue.trade("A")
    world.run(0.1)
    assert [each.phase for each in application.of(Phase)] == DAY and "epoch_change" in application.notices()
    assert len(application.of(Trade)) == 2 * trades and not application.of(TradeGap)


def test_adding_trades_does_not_repeat_a_phase_that_came_while_the_request_waited(world, venue, monkeypatch):
    application = world.application("c", "r", checked=False)
    application.subscribe("x:A", trades=False)
    world.run(0.5)
    sessions = world.hosts["r"].node.sessions
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "work", lambda now_ns: 1_000_000)  # it is busy with other sessions
        application.subscribe("x:A")
        world.run(0.01)
        venue.trade("A")
        world.run(0.01)
        publish(world, "h", "halted")
        world.run(0.01)
    world.run(1)
    assert [each.phase for each in application.of(Phase)] == ["halted"] and len(application.of(Trade)) == 1
