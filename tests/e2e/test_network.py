"""Trees, several feeds, trunk recovery, failover and drain."""

import time

import pytest

from bookcast import Book, Trade, TradeGap
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds, wire
from bookcast_ops.runtime.runner import new_id
from support.applications import ids, subscribed


def trunk(world, name="r"):
    return world.hosts[name].node.feeds


def following(world, name="r"):
    return trunk(world, name).slots["x"].follower.upstream.address.host


def state_kinds(world, one, other):
    """Collects the kinds of state record that cross a route from now on."""
    seen = []

    def note(message):
        seen.extend(record[0] for record in wire.unpack(message) if record[0] < kinds.FIRST_EVENT)
        return [message]

    world.route(one, other).tamper = note
    return seen


@pytest.fixture
def pair(world):
    """A primary `h` and a standby `s`, behind relay `r`."""
    venue = world.venue("ABC")
    world.handler("h", venue)
    world.handler("s", venue)
    world.relay("r", "h", "s")
    world.run(0.3)
    return venue


def test_a_cursor_from_another_epoch_gets_a_snapshot(world, venue):
    application = subscribed(world, "x:A")
    for step in range(49):
        venue.update("A", [("99", str(step + 1))])
    world.run(0.1)
    old = application.books["x:A"]
    world.route("r", "c").cut = True
    world.hosts["h"].kill()
    world.handler("h", venue)
    for step in range(79):
        venue.update("A", [("98", str(step + 1))])
    world.run(3)
    seen = state_kinds(world, "r", "c")
    world.route("r", "c").cut = False
    world.run(2)
    new = application.books["x:A"]
    assert (old.seq, new.seq, seen) == (50, 80, [kinds.SNAPSHOT]) and new.epoch != old.epoch
    assert "epoch_change" in application.notices() and application.is_current(venue, "A")


def test_a_link_that_stops_without_closing_goes_stale_and_the_client_moves_on(world, venue):
    world.relay("q", "h")
    application = world.application("c", "r", "q")
    application.subscribe("x:*")
    world.run(1)
    first = application.engine.connection.address.host
    world.route(first, "c").cut = True
    assert world.run_until(lambda: any(book.state == "stale" for book in application.of(Book)), 3) < 2
    world.run(0.2)
    assert application.is_current(venue) and "silence" in application.notices()
    assert {book.reason for book in application.of(Book)} == {None, f"relay {first}:1 is silent"}


def test_a_trunk_slower_than_the_feed_is_lagging_and_no_loop(world, venue):
    application = subscribed(world)
    world.route("h", "r").bytes_per_second = 5000
    venue.keep_busy(300)
    world.run(10)
    assert {book.reason for book in application.books.values()} == {"relay r:1: upstream h:1 is lagging"}
    assert trunk(world).upstreams[0].connections == application.engine.connection.number == 1
    venue.open = False
    world.run_until(lambda: application.is_current(venue), 90)


@pytest.mark.parametrize(("fault", "cause"), [("freeze", "is silent"), ("kill", "is unreachable")])
def test_a_dead_upstream_is_named_through_every_tier(world, fault, cause):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("top", "h")
    world.relay("middle", "top")
    world.relay("r", "middle")
    application = subscribed(world)
    world.run(10)
    assert [book.state for book in application.of(Book)] == ["live"]
    getattr(world.hosts["h"], fault)()
    assert world.run_until(lambda: application.states() == {"x:A": "stale"}, 3) < 2
    assert application.books["x:A"].reason == f"relay top:1: upstream h:1 {cause}"
    world.hosts["h"].thaw() if fault == "freeze" else world.handler("h", venue)
    world.run_until(lambda: application.is_current(venue), 1)


def test_a_restart_with_the_clocks_set_back_is_accepted(world, venue, monkeypatch):
    application = subscribed(world)
    before = new_id()
    monkeypatch.setattr(time, "time", lambda: 0.0)
    monkeypatch.setattr(time, "time_ns", lambda: 0)
    assert len({before, new_id(), new_id()}) == 3
    origin_ns = world.hosts["h"].origin_ns
    world.hosts["h"].kill()
    monkeypatch.setattr(world.random, "randrange", lambda _: origin_ns - 3600 * SECOND)
    world.handler("h", venue)
    venue.update("A", [("99", "1")])
    world.run_until(lambda: application.is_current(venue), 1)
    world.hosts["h"].freeze()
    assert world.run_until(lambda: application.states()["x:A"] == "stale", 3) < 2


def test_one_feeds_failure_leaves_the_other_alone(world):
    one, two = world.venue("AB"), world.venue("AB", name="y")
    world.handler("h", one)
    world.relay("top", "h", "g")
    world.relay("r", "top")
    application = subscribed(world, "*")
    world.handler("g", two)
    one.keep_busy(100)
    two.keep_busy(100)
    world.run(2)
    assert application.is_live(4)
    world.hosts["h"].freeze()
    world.run(3)
    assert application.states() == {"x:A": "stale", "x:B": "stale", "y:A": "live", "y:B": "live"}
    assert all(book.state == "live" for book in application.of(Book, "y:A"))
    assert sum(link.topic is not None for link in world.hosts["r"].links) == 2


def test_a_loop_of_relays_is_refused_with_the_cause(world):
    world.relay("r", "q")
    world.relay("q", "r")
    application = subscribed(world)
    assert "a loop of relays" in application.engine.receiver.feeds.no_feed


def test_relays_that_stand_in_for_each_other_never_feed_on_themselves(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", "q")
    world.relay("q", "h", "r")
    application = subscribed(world)
    world.hosts["h"].kill()
    world.run(5)
    assert application.states() == {"x:A": "stale"}
    world.handler("h", venue)
    world.run_until(lambda: application.is_current(venue), 1)


def test_two_feeds_claiming_one_instrument_are_refused_with_the_cause(world, caplog):
    venue = world.venue("A")
    world.handler("h", venue)
    world.handler("g", venue, feed="other")
    world.relay("r", "h", "g")
    application = subscribed(world)
    venue.trade("A")
    world.run(0.1)
    assert "feeds x and other both claim x:A; the first keeps it" in caplog.messages and ids(application) == [1]


def test_lost_batches_are_replayed_and_no_session_notices(world, venue):
    application = subscribed(world, every_update=True)
    world.route("h", "r").stream_loss = 0.3
    venue.keep_busy(200)
    world.run(3)
    venue.open = False
    world.run(1)
    assert trunk(world).counters.replayed > 50 and trunk(world).counters.snapshots == 3
    assert application.is_current(venue) and {book.updates for book in application.of(Book)[3:]} == {1}


def test_batches_beyond_the_log_mean_snapshots_and_stale_books_meanwhile(world):
    venue = world.venue("AB")
    world.handler("h", venue, log_bytes=100_000)
    world.relay("r", "h")
    application = subscribed(world)
    venue.keep_busy(400)
    world.route("h", "r").stream_loss = 1
    world.run(1.2)
    world.route("h", "r").stream_loss = 0
    world.run(0.5)
    assert "relay r:1: batches were lost on the trunk" in {book.reason for book in application.of(Book)}
    assert application.is_live(2) and not application.of(TradeGap)


@pytest.mark.parametrize("fault", ["kill", "freeze", "cut_off"])
@pytest.mark.parametrize("lags_ms", [(0, 0), (250, 0), (0, 250)])
def test_the_standby_takes_over_within_a_second_with_every_trade_once(world, fault, lags_ms):
    venue = world.venue("ABC")
    primary = world.handler("h", venue, lag_ns=lags_ms[0] * MS)
    standby = world.handler("s", venue, lag_ns=lags_ms[1] * MS)
    world.relay("r", "h", "s")
    application = subscribed(world)
    venue.keep_busy(300)
    world.run(1)
    primary.source.disconnect() if fault == "cut_off" else getattr(primary, fault)()
    epoch = standby.node.feed.epoch
    assert world.run_until(lambda: {book.epoch for book in application.books.values()} == {epoch}, 2) < 1
    primary.thaw() if fault == "freeze" else None
    world.run(7)
    venue.open = False
    world.run(0.5)
    assert all(ids(application, f"x:{symbol}") == list(range(1, len(venue.trades[symbol]) + 1)) for symbol in "ABC")
    assert not application.of(TradeGap) and (following(world), trunk(world).counters.failovers) == ("s", 1)


@pytest.mark.parametrize("spec", [{}, {"depth": 1}, {"every_update": True}])
def test_a_book_does_not_go_back_when_an_epoch_returns_by_a_lagging_relay(world, pair, spec):
    world.relay("lagging", "h")
    world.relay("other", "s")
    world.relay("edge", "r", "other", "lagging")
    application = world.application("c", "edge")
    application.subscribe("x:A", **spec)
    world.run(1)
    world.route("h", "lagging").delay_ns = 600 * MS
    for name in ("r", "other"):
        pair.update("A", [("99", str(world.now))])
        world.run(0.05)
        world.hosts[name].kill()
        world.run(0.05)
    assert "behind what was already shown" in application.books["x:A"].reason
    world.run_until(lambda: application.is_current(pair, "A"), 1)


def test_a_client_ahead_of_its_new_relay_gets_no_trade_twice_when_that_fails_over(world, pair):
    application = world.application("c", "r", "q")
    application.subscribe("x:A", books=False)
    world.run(1)
    pair.trade("A")
    world.relay("q", "h", "s")
    world.run(0.5)
    world.route("h", "q").cut = True
    pair.trade("A")
    world.run(0.02)
    world.hosts["r"].kill()
    world.run(2)
    pair.trade("A")
    world.run(0.1)
    assert following(world, "q") == "s" and ids(application) == [1, 2, 3]


def test_a_restart_with_no_standby_is_a_trade_gap(world, venue):
    application = subscribed(world, "x:A")
    venue.trade("A")
    world.run(0.1)
    world.hosts["h"].kill()
    venue.trade("A")
    world.run(0.5)
    world.handler("h", venue)
    world.run(0.5)
    venue.trade("A")
    world.run(0.1)
    assert [(gap.after_id, gap.before_id) for gap in application.of(TradeGap)] == [("1", "3")]


def test_a_live_feed_never_fails_over_to_a_replay(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.handler("s", venue, kind="replay")
    world.relay("r", "s", "h")
    world.relay("q", "s")
    application = world.application("c", "r", "q")
    application.subscribe("x:*")
    world.hosts["q"].freeze()
    world.run(2)
    assert following(world) == "h" and application.is_live(1)
    world.hosts["q"].thaw()
    for name in "hr":
        world.hosts[name].kill()
        venue.trade("A")
        world.run(3)
        assert application.states() == {"x:A": "stale"} and not application.of(Trade)


def test_a_standby_maps_its_symbols_and_what_it_lacks_goes_stale(world):
    venue, vendor = world.venue("AB"), world.venue(["XBT"], name="y")
    world.handler("h", venue)
    world.handler("s", vendor, feed="x", names={"xbt": "x:A"})
    world.relay("r", "h", "s")
    application = world.application("c", "r", checked=False)
    application.subscribe("x:*")
    world.run(0.5)
    world.hosts["h"].kill()
    world.run(2)
    assert application.states() == {"x:A": "live", "x:B": "stale"}
    assert "does not have this instrument" in application.books["x:B"].reason


def test_clients_spread_themselves_over_their_relays(world, venue):
    world.relay("q", "h")
    for number in range(100):
        world.application(f"c{number}", "r", "q")
    world.run(0.1)
    assert 35 < len(world.hosts["q"].node.sessions.by_peer) < 65


@pytest.mark.parametrize("other", ["level", "behind", "just started"])
def test_a_client_resumes_on_another_relay_with_no_snapshot(world, venue, other):
    application = world.application("c", "r", "q")
    application.subscribe("x:*")
    world.run(1)
    world.route("h", "q").delay_ns = 300 * MS if other == "behind" else MS
    world.relay("q", "h") if other != "just started" else None
    world.run(2)
    for step in range(200):
        venue.update("A", [(str(80 + step % 10), str(step))])
        venue.trade("B")
        world.run(0.005)
        if step == 100:
            seen = state_kinds(world, "q", "c")
            world.hosts["r"].kill()
        if step == 140 and other == "just started":
            world.relay("q", "h")
    world.run(1)
    assert application.is_current(venue) and ids(application) == list(range(1, 201))
    assert seen and kinds.SNAPSHOT not in seen and {book.state for book in application.of(Book)} == {"live"}


def test_a_client_leaves_a_relay_that_has_lost_a_feed_only_for_one_that_has_it(world, venue):
    world.relay("q", "h")
    application = world.application("c", "r", "q")
    application.subscribe("x:*")
    world.run(1)
    world.route("h", application.engine.connection.address.host).cut = True
    world.run(3)
    assert application.engine.connection.number == 2 and {book.state for book in application.of(Book)} == {"live"}
    world.hosts["h"].kill()
    world.run(5)
    assert application.engine.connection.number == 2


def test_a_drain_is_refused_without_a_ready_standby_unless_forced(world, pair):
    def drain(force):
        link = world.hosts["r"].dial(world.hosts["h"].listener.address)
        link.send(wire.pack([kinds.DRAIN, wire.VERSION, force]))
        world.run(0.01)
        reply = wire.unpack(link.receive(1)[0])[0][1]
        link.close()
        return reply

    world.hosts["s"].source.disconnect()
    world.run(0.5)
    assert drain(False) == "no standby is ready for relay r:1" and world.hosts["h"].alive
    assert drain(True) is None and not world.hosts["h"].alive


def test_a_rolling_restart_shows_no_stale_book_and_loses_no_trade(world, pair):
    upstreams = {"r": ("h", "s"), "q": ("h", "s"), "e": ("r", "q"), "f": ("q", "r")}
    for name in "qef":
        world.relay(name, *upstreams[name])
    world.run(0.5)
    applications = [world.application(f"c{number}", "e", "f") for number in range(8)]
    for application in applications:
        application.subscribe("x:*")
    pair.keep_busy(50, symbol="A")
    pair.trade("B")  # and then it is quiet for longer than any handler lives
    for name in "hsrqefhs":
        world.run(1)
        world.hosts[name].node.stop()
        world.run_until(lambda: not world.hosts[name].alive, 2)  # noqa: B023
        world.relay(name, *upstreams[name]) if name in upstreams else world.handler(name, pair)
    world.run(6)
    pair.open = False
    pair.trade("B")
    world.run(0.5)
    for application in applications:
        assert {book.state for book in application.of(Book)} == {"live"} and not application.of(TradeGap)
        assert len(application.of(Trade)) == len(pair.trades["A"]) + 2


def test_a_draining_relay_admits_no_one_and_lets_its_sessions_go_gradually(world, venue):
    for number in range(100):
        world.application(f"c{number}", "r")
    world.run(0.1)
    relay = world.hosts["r"].node
    relay.stop()
    world.run(0.25)
    assert 20 < len(relay.sessions.by_peer) < 80
    world.run(0.4)
    assert relay.finished and relay.sessions.counters.sessions_opened == 100
