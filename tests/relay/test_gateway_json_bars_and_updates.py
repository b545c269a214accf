"""A script that asks for bars or for every update gets what the SDK gets."""

import json
from decimal import Decimal
from itertools import pairwise

import pytest

from bookcast import Bar, Book, Trade
from bookcast_core.protocol.records import TradeRecord
from bookcast_core.protocol.replies import FeedNews, FeedRecord, Open, TapeRecord
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import Malformed, pack
from bookcast_relay.gateway.json import request_parser
from bookcast_relay.gateway.json.session import JsonSession
from bookcast_relay.gateway.json.translation import Translator
from simulator.world import World
from support.gateway_rig import Gateway, Script


def network(seed=0):
    world = World(seed)
    venue = world.venue("AB")
    world.handler("h", venue)
    world.run(0.1)
    world.handler("s", venue)
    gateway = Gateway(world, "g", "h", "s")
    world.run(0.5)
    return world, venue, gateway


def as_bar(event):
    numbers = {name: Decimal(event[name]) for name in ("open", "high", "low", "close", "volume")}
    given = {name: event[name] for name in ("instrument", "interval", "final", "incomplete")}
    return Bar(start=int(event["start"]), **numbers, **given)


def finals(bars):
    return sorted((bar for bar in bars if bar.final), key=lambda bar: (bar.instrument, bar.interval))


@pytest.mark.parametrize("seed", range(8))
def test_final_bars_are_the_sdks_through_reconnects_and_a_failover(seed):
    world, venue, gateway = network(seed)
    script, application = Script(gateway, bars=[1, 3], depth=[2, "full"][seed % 2]), world.application("c", "g")
    application.subscribe("x:*", bars=[1, 3])
    world.run(0.2)
    venue.keep_busy(200)
    for turn in range(8):
        world.run(world.random.uniform(1, 3))
        script.disconnect()
        world.run(world.random.uniform(0, 2))
        script.connect(gateway)
        if turn == 4:
            world.run(0.3)
            world.hosts["h"].kill()
    venue.open = False
    world.run(8)
    bars = list(map(as_bar, script.of("bar")))
    assert finals(bars) == finals(application.of(Bar)) and len(finals(bars)) > 40
    assert len(bars) > len(finals(bars)) and not script.of("gap")


def test_a_script_that_asks_only_for_bars_gets_books_and_trades_once_it_asks_for_those():
    world, venue, gateway = network()
    script = Script(gateway, subscribe="x:A", bars=1, books=False, trades=False, depth=1)
    venue.keep_busy(200)
    world.run(5)
    assert {event["type"] for event in script.events} == {"feed", "subscribed", "bar"}
    script.ask({"subscribe": "x:?", "depth": 1})
    world.run(1)
    assert script.states() == {"x:A": "live", "x:B": "live"} and script.of("trade", "x:A")


def test_an_interval_that_is_not_built_gets_a_notice():
    world, _, gateway = network()
    script = Script(gateway, subscribe="x:A", bars=0.5)
    world.run(0.3)
    assert [each["text"] for each in script.of("notice")] == [
        "x:A has no bars of 0.5 s: that is no multiple of 1 s or 60 s"
    ]


@pytest.mark.parametrize("pace", [0, 0.05, 0.4])
def test_every_update_comes_with_the_trades_in_the_sdks_order(pace):
    world, venue, gateway = network()
    script = Script(gateway, pace, subscribe="x:A", depth="full", every_update=True)
    application = world.application("c", "g")
    application.subscribe("x:A", every_update=True)
    world.run(1.5)
    venue.keep_busy(400)
    world.run(3)
    venue.open = False
    world.run(2)
    ours = [each.get("id") or each["seq"] for each in script.events if each["type"] in ("levels", "trade")]
    theirs = [each.id if isinstance(each, Trade) else each.seq for each in application.of(Book | Trade)]
    assert ours == theirs and len(script.of("levels")) > 400 and script.of("trade")
    assert {each["state"] for each in script.of("levels")} == {"live"}


def test_updates_that_waited_for_a_sleeping_script_all_come_and_none_passes_for_current():
    world, venue, gateway = network()
    script = Script(gateway, subscribe="x:A", depth="full", every_update=True)
    world.run(0.3)
    venue.keep_busy(200)
    script.asleep = True
    world.run(5)
    script.wake()
    venue.open = False
    world.run(1)
    seqs = list(dict.fromkeys(each["seq"] for each in script.of("levels") if each["seq"]))
    assert all(later == earlier + 1 for earlier, later in pairwise(seqs)) and len(seqs) > 300
    assert sum(each["state"] == "stale" for each in script.of("levels")) > 100 and script.states() == {"x:A": "live"}


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"bars": "1m"}, "a number of seconds"),
        ({"bars": [True]}, "a number of seconds"),
        ({"bars": 1e300}, "a number of seconds"),
        ({"bars": 0.25}, "a multiple of 0.1 seconds"),
        ({"bars": list(range(1, 10))}, "at most 8 intervals"),
        ({"every_update": 1}, "true or false"),
        ({"every_update": True, "depth": 5}, 'leave out "depth"'),
        ({"every_update": True, "interval": 1}, "choose one"),
    ],
)
def test_a_mistaken_option_is_named(options, advice):
    with pytest.raises(Malformed, match=advice):
        request_parser.parse(json.dumps({"subscribe": "*"} | options).encode())


def test_no_update_that_waited_passes_for_current_after_an_unsubscribe():
    world, venue, gateway = network()
    script = Script(gateway, subscribe="x:A", depth="full", every_update=True)
    world.run(0.3)
    venue.keep_busy(200)
    script.asleep = True
    world.run(5)
    script.ask({"unsubscribe": "x:A"})
    script.wake()
    world.run(1)
    assert script.states() == {"x:A": "stale"}


def test_trades_stay_in_order_when_every_update_ends_in_the_middle_of_a_message():
    def trade(seq):
        return TradeRecord(0, seq, 1, 0, 1, 1, str(seq), (1, 0), (1, 0), "buy")

    session = JsonSession(Translator(), lambda request: None, lambda: 0)
    list(session.request(request_parser.parse(b'{"subscribe": "x:A"}')))
    list(session.receive([pack(FeedRecord(0, FeedNews("x", "live", "e")))]))
    before = [Open(0, "x:A", SubscriptionSpec(every_update=True)), TapeRecord(0, 0, None, None, None), trade(1)]
    list(session.receive(list(map(pack, [*before, Open(0, "x:A", SubscriptionSpec()), trade(2)]))))
    assert [event["id"] for event in map(json.loads, session.events) if event["type"] == "trade"] == ["1", "2"]


@pytest.mark.parametrize("ending", [{"unsubscribe": "x:A"}, {"subscribe": "x:A", "depth": 2}])
def test_bars_that_were_given_up_start_afresh_on_a_later_connection(ending):
    world, venue, gateway = network()
    script = Script(gateway, subscribe="x:A", bars=1, trades=False)
    venue.keep_busy(200)
    world.run(3)
    script.ask(ending)
    world.run(6)
    script.disconnect()
    script.events.clear()
    script.connect(gateway)
    world.run(0.3)
    assert len(finals(map(as_bar, script.of("bar")))) <= 1 and not script.of("gap")


def test_another_subscription_does_not_repeat_the_book_of_an_instrument_with_bars():
    world, _, gateway = network()
    script = Script(gateway, subscribe="x:A", bars=1)
    world.run(1)
    script.events.clear()
    script.ask({"subscribe": "x:B", "depth": 2})
    world.run(0.1)
    assert [each["instrument"] for each in script.of("book")] == ["x:B"]
