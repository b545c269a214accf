"""What the SDK itself adds to the promises: true lag and age, no repeat, honest bars, and faults that stay put."""

import pytest

from bookcast import Bar, Book, Client, Notice, Refused, Trade, TradeGap
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack, unpack
from bookcast_core.tape.repeats import REPEATED
from bookcast_handler.venue import Print
from simulator.world import World
from support.virtual_clients import virtual_client


def rewrite(world, client, change):
    """Pass every record that the relay sends to a client through `change`."""
    world.route(client, "r").tamper = lambda message: [b"".join(pack(change(each)) for each in unpack(message))]


def lag_seconds(world):
    relay = world.hosts["r"]
    [session] = relay.node.sessions.by_peer.values()
    return (relay.now_ns() - (session.unread_since_ns or relay.now_ns())) / SECOND


def test_a_bot_that_sleeps_on_each_trade_reports_its_true_lag_and_then_its_recovery(world, venue):
    client, _ = virtual_client(Client, world, "r")
    client.subscribe("x:A", books=False)
    for tenth in range(1, 151):
        world.at(world.now + tenth * 100 * MS, lambda: venue.trade("A"))
    for trade in (event for event in client if isinstance(event, Trade)):
        world.run(0.5)
        if trade.id == "30":
            break
    assert lag_seconds(world) == pytest.approx((world.now - venue.trades["A"][30][3]) / SECOND, abs=1)
    assert lag_seconds(world) > 11
    for _ in range(3):
        client.poll(0.3)
    assert lag_seconds(world) == 0


def test_a_terminal_that_looks_only_at_the_newest_book_does_not_lag(world, venue):
    client, _ = virtual_client(Client, world, "r")
    client.subscribe("x:A", trades=False)
    venue.keep_busy(50)
    for _ in range(20):
        assert client.book("x:A").state == "live"
        world.run(0.2)
    assert lag_seconds(world) == 0


def test_age_counts_the_venues_silence_and_a_quiet_book_stays_live(world, venue):
    rewrite(world, "app", lambda record: [*record[:5], [3 * SECOND]] if record[0] == kinds.DATA else record)
    app = world.application("app", "r")
    app.subscribe("x:A")
    world.run(5)
    old = app.books["x:A"]
    assert {book.state for book in app.of(Book)} == {"live"} and 3 < old.age < 4
    world.route("app", "r").tamper = None
    venue.update("A", [("99", "1")])
    world.run(1)
    assert app.books["x:A"].age < 1 and 4 < old.age < 5


def test_a_pattern_that_is_also_a_name_goes_on_matching_the_others(world, venue):
    app = world.application("app", "r", checked=False)
    app.subscribe("x:A*")
    for symbol in ("A1", "A*", "A2"):
        venue.update(symbol, [("99", "1")])
        world.run(0.3)
    app.subscribe("x:B")()
    world.hosts["r"].drop_connections()
    for symbol in ("A", "A1", "A*", "A2"):
        venue.trade(symbol)
    world.run(1)
    assert sorted(trade.instrument for trade in app.of(Trade)) == ["x:A", "x:A*", "x:A1", "x:A2"]


@pytest.mark.parametrize("characters", [300, 5_000, 200_000])
def test_a_long_id_or_name_does_not_keep_a_client_from_coming_back(world, venue, characters):
    rewrite(world, "app", lambda each: [*each[:7], "7" * characters, *each[8:]] if each[0] == kinds.TRADE else each)
    client, _ = virtual_client(Client, world, "r", name="app")
    named, _ = virtual_client(Client, world, "r", name="\ud800" + "n" * characters)
    client.subscribe("x:A")
    events = client.poll(0.3) + client.poll(0.3)
    for _ in range(3):
        venue.trade("A")
        for _ in range(5):
            events += client.poll(0.3)
        world.hosts["r"].drop_connections()
    assert [len(each.id) for each in events if isinstance(each, Trade)] == [characters] * 3
    assert TradeGap not in map(type, events) and len(named.instruments()) == 3


@pytest.mark.parametrize("spoiled", ["books", "trades"])
def test_records_that_are_always_bad_cost_only_their_instrument(world, venue, spoiled):
    def spoil(record):
        ids.update({record[2]: record[1]} if record[0] == kinds.OPEN else {})
        wanted = record[0] == kinds.TRADE if spoiled == "trades" else record[0] < kinds.FIRST_EVENT
        return [*record[:4], "bad"] if wanted and record[1] == ids["x:A"] else record

    ids = {}
    rewrite(world, "app", spoil)
    app = world.application("app", "r")
    app.subscribe("x:*")
    venue.keep_busy(40)
    world.run(5)
    venue.open = False
    world.run(1)
    assert app.is_current(venue, "BC") and app.notices().count("connected") <= 5
    assert len(app.of(Trade, "x:B")) == len(venue.trades["B"]) and not app.of(TradeGap, "x:B")
    told = app.books["x:A"] if spoiled == "books" else app.of(TradeGap, "x:A")[-1]
    assert "relay r:1 sent a malformed record" in told.reason


def test_bad_records_on_many_instruments_do_not_cost_a_session_each(world):
    venue = world.venue([f"S{number}" for number in range(50)])
    world.handler("h", venue)
    world.relay("r", "h")
    rewrite(world, "app", lambda each: each[:4] if each[0] == kinds.TRADE else each)
    app = world.application("app", "r")
    app.subscribe("x:*")
    world.run(1)
    for symbol in venue.symbols:
        venue.trade(symbol)
    world.run(3)
    assert app.is_live(50) and len(app.of(TradeGap)) == 50 and app.notices().count("connected") == 5


def test_the_sdk_drops_a_repeat_that_its_relay_did_not_notice(world, venue):
    app = world.application("app", "r", checked=False)
    app.subscribe("x:A")
    world.handler("standby", venue)
    world.run(0.3)
    venue.trade("A")
    venue.trade("A")
    world.run(0.5)
    world.hosts["r"].kill()
    world.relay("r", "standby")
    rewrite(
        world, "app", lambda each: [*each[:7], "1", *each[8:]] if each[0] == kinds.TRADE and each[7] < "5" else each
    )
    world.run(2)
    for _ in range(3):
        venue.trade("A")
    world.run(0.5)
    assert [trade.id for trade in app.of(Trade)] == ["1", "2", "5"]
    assert [gap.reason for gap in app.of(TradeGap)] == [REPEATED]


@pytest.mark.parametrize("shift_ms", [0, -400, -110, 110, 400])
@pytest.mark.parametrize("death_ms", [3150, 3550, 3950])
def test_no_short_bar_is_complete_when_a_standby_stamps_trades_differently(shift_ms, death_ms):
    world = World()
    venue = world.venue("A")
    main, standby = world.handler("h", venue), world.handler("standby", venue)
    handle = standby.source._handle

    def restamped(message, *times):
        if isinstance(message, Print):
            message.ts_event += shift_ms * MS
        handle(message, *times)

    standby.source._handle = restamped
    world.relay("r", "h", "standby")
    world.run(0.5)
    app = world.application("app", "r", checked=False)
    app.subscribe("x:A", bars=[1, 3])
    for at_ms in range(1076, 12_000, 100):
        world.at(at_ms * MS, lambda: venue.trade("A"))
    world.at(death_ms * MS, main.kill)
    world.run(15)
    assert "epoch_change" in app.notices() and len(app.of(Trade)) == len(venue.trades["A"])
    bars = [bar for bar in app.of(Bar) if bar.final]
    for bar in bars:
        trades = [each for each in app.events[: app.events.index(bar)] if isinstance(each, Trade)]
        volume = sum(bar.start <= trade.ts_event < bar.start + bar.interval * SECOND for trade in trades)
        assert bar.incomplete or bar.volume == volume, bar
    doubted = [bar for bar in bars if bar.incomplete and bar.start >= 3 * SECOND]
    assert bool(doubted) == bool(shift_ms) and all(bar.start < 7 * SECOND for bar in doubted)


def test_a_request_over_the_relays_limit_is_explained(world, venue):
    world.relay("small", "h", subscriptions=10)
    world.run(0.3)
    client, _ = virtual_client(Client, world, "small")
    client.subscribe(*(f"x:{number}*" for number in range(11)))
    with pytest.raises(Refused, match="10") as refusal:
        for _ in client:
            pass
    assert refusal.value.reason == "limit_exceeded"


def test_the_longest_patterns_go_in_messages_that_the_strictest_relay_takes(world, venue):
    world.relay("strict", "h", request_bytes=64 << 10)
    world.run(0.3)
    app = world.application("app", "strict")
    app.subscribe(*(f"x:{number:04}{'𝄞' * 190}*" for number in range(400)), "x:A")
    world.run(2)
    assert app.is_current(venue, "A") and set(app.notices()) == {"connected", "unmatched"}


def test_work_comes_in_short_turns_however_much_waits(world):
    venue = world.venue([f"S{number}" for number in range(1000)])
    world.handler("h", venue)
    world.relay("r", "h")
    world.run(1)
    client, network = virtual_client(Client, world, "r")
    network.tick_ns = 20_000  # so that work takes time
    books, longest_ns = {}, 0

    def timed(call, *arguments):
        nonlocal longest_ns
        began_ns, result = world.now, call(*arguments)
        longest_ns = max(longest_ns, world.now - began_ns)
        return result

    handle = timed(client.subscribe, *(f"x:*S{number}" for number in range(1000)), *["x:*"] * 2000)
    assert client._engine.orders.waiting
    for _ in range(300):
        books |= {each.instrument: each.state for each in timed(client.poll, 0) if isinstance(each, Book)}
        world.run(0.005)
    timed(handle.close)
    assert list(books.values()) == ["live"] * 1000 and longest_ns < 25 * MS


def test_events_of_a_closed_subscription_are_passed_over_in_short_turns(world, venue):
    client, network = virtual_client(Client, world, "r")
    client.subscribe("x:B")
    with client.subscribe("x:A"):
        client.book("x:A")
        for symbol in "A" * 2000 + "B":
            venue.trade(symbol)
        for _ in range(5):
            world.run(0.05)
            client.book("x:A")
    network.tick_ns = 20_000
    assert Trade not in map(type, client.poll(0)) and 1000 < len(client._engine.mailbox.entries) < 2000
    began_ns = world.now
    assert next(each for each in client if isinstance(each, Trade)).instrument == "x:B"
    assert world.now - began_ns < 60 * MS


def test_unread_events_are_bounded_in_bytes_and_their_loss_is_told(world, venue, monkeypatch):
    monkeypatch.setattr("bookcast._mailbox.BYTES_MAX", 100_000)
    rewrite(world, "app", lambda each: [*each[:7], each[7].zfill(1000), *each[8:]] if each[0] == kinds.TRADE else each)
    client, _ = virtual_client(Client, world, "r", name="app")
    client.subscribe("x:A")
    for _ in range(30):
        for _ in range(10):
            venue.trade("A")
        world.run(0.05)
        client.book("x:A")
    events = client.poll(0)
    numbers = [int(each.id) for each in events if isinstance(each, Trade)]
    assert 80 <= len(numbers) <= 100 and numbers == list(range(numbers[0], 301))
    assert isinstance(events[0], Notice) and events[0].kind == "overflow"
    assert [type(each) for each in events if isinstance(each, Trade | TradeGap)][:2] == [TradeGap, Trade]
