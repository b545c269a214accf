"""Slow, sleeping and reconnecting sessions."""

from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bookcast import Book, CloseReason, Notice, Trade, TradeGap
from bookcast_core.freshness import MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from simulator.network import Host
from simulator.world import World
from support.applications import ids, relay_counters, subscribed
from support.raw_client import RawClient


@pytest.mark.parametrize("spec", [{}, {"depth": 1}, {"every_update": True}])
def test_no_client_sees_half_an_event(world, spec):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", window_bytes=1)
    application = subscribed(world, **spec)
    for step in range(20):
        venue.update(
            "A",
            [(str(102 + 2 * step), "1")],
            [(str(101 + 2 * step), "0"), (str(102 + 2 * step), "0"), (str(103 + 2 * step), "1")],
        )
        world.run(0.001)
    world.run(0.5)
    assert application.is_current(venue)
    assert all(book.spread > 0 for book in application.of(Book) if book.state == "live")


def test_each_view_is_right_as_levels_leave_the_top_and_return(world, venue):
    applications = [subscribed(world, name=f"c{depth}", depth=depth) for depth in (1, 5, 51, None)]
    venue.keep_busy(200, levels=80)
    world.run(5)
    venue.open = False
    world.run(0.1)
    assert all(each.is_current(venue) and each.notices() == ["connected"] for each in applications)
    assert [len(each.books["x:A"].bids) for each in applications[:2]] == [1, 5]


def test_an_application_that_sleeps_converges_and_loses_no_trade(world, venue):
    application = subscribed(world)
    application.sleep()
    for count in range(10_000):
        venue.update("A", [(str(50 + count % 40), str(count % 7))])
        if count % 10 == 0:
            venue.trade("A")
            world.run(0.03)
    application.wake()
    assert world.run_until(lambda: application.is_current(venue), 1) < 0.2
    assert ids(application) == list(range(1, 1001)) and application.notices() == ["connected"]
    assert len(application.of(Book)) < 20 and relay_counters(world).conflated_updates > 9000


def test_each_trade_arrives_once_though_the_connection_drops_during_the_replay(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", window_bytes=2000)
    application = subscribed(world)
    application.sleep()
    venue.update("A", [("99", "1")])  # unacknowledged, so the relay stops sending
    world.run(1)
    for _ in range(2000):
        venue.trade("A")
    world.run(1)
    application.wake()
    for reached in (300, 900):
        world.run_until(lambda: len(ids(application)) > reached, 5)  # noqa: B023
        assert len(ids(application)) < 2000
        world.hosts["r"].drop_connections()
    world.run(3)
    assert ids(application) == list(range(1, 2001)) and not application.of(TradeGap)


def test_a_busy_instrument_does_not_starve_a_quiet_one(world, venue):
    application = subscribed(world)
    world.route("r", "c").bytes_per_second = 4000
    world.at(world.now + 2000 * MS, lambda: venue.update("C", [("99", "42")]))
    for step in range(3000):
        venue.update("A", [(str(60 + step % 30), str(step))])
        world.run(0.001)
    assert relay_counters(world).conflations and application.books["x:C"].best_bid == (99, 42)


def test_all_of_2500_instruments_resume_without_a_snapshot(world):
    venue = world.venue([f"S{number}" for number in range(2500)])
    world.handler("h", venue)
    world.relay("r", "h")
    application = subscribed(world, *(f"x:{symbol}" for symbol in venue.symbols))
    replicas = [tracked.replica.levels for tracked in application.engine.receiver.tracked.values()]
    world.route("r", "c").cut = True
    for symbol in venue.symbols:
        venue.update(symbol, [("97", "1")])
        venue.trade(symbol)
    world.run(2)
    world.route("r", "c").cut = False
    world.run(1.5)
    assert application.is_current(venue) and len(ids(application)) == 2500
    assert replicas == [tracked.replica.levels for tracked in application.engine.receiver.tracked.values()]


def test_instruments_are_caught_up_in_the_order_that_they_first_changed(world, venue):
    application = subscribed(world)
    application.sleep()
    world.run(2)
    for symbol in "CABAC":
        venue.update(symbol, [("99", str(world.now))])
        world.run(0.01)
    application.wake()
    world.run(0.1)
    live = [book for book in application.of(Book) if book.state == "live"][3:]
    assert [book.instrument for book in live] == ["x:C", "x:A", "x:B"]


def test_a_book_says_how_many_updates_it_stands_for(world, venue):
    application = subscribed(world)
    for size in range(1, 8):
        venue.update("A", [("99", str(size))])
    world.run(0.1)
    assert application.books["x:A"].updates == 7


LEVELS = st.lists(
    st.tuples(st.sampled_from(["90", "91", "92", "93.5", "94.25"]), st.sampled_from(["0", "1", "2.5"])), max_size=3
)


@settings(max_examples=60)
@given(st.lists(st.tuples(LEVELS, st.sampled_from([0, 0.001, 0.06, 0.25]), st.integers(0, 7)), max_size=40))
def test_any_conflation_of_any_stream_folds_to_the_same_book(steps):
    world = World()
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", window_bytes=1)
    world.run(0.3)
    applications = [
        subscribed(world, name=f"c{index}", interval=interval) for index, interval in enumerate((None, None, 0.13))
    ]
    for bids, pause, asleep in steps:
        for index, application in enumerate(applications):
            application.sleep() if asleep >> index & 1 else application.wake()
        venue.update("A", bids)
        world.run(pause)
    for application in applications:
        application.wake()
    world.run(0.3)
    assert all(each.is_current(venue) and each.notices() == ["connected"] for each in applications)


def test_a_stalled_session_changes_nothing_that_another_receives():
    def transcript(with_stalled):
        world = World()
        venue = world.venue("AB")
        world.handler("h", venue)
        world.relay("r", "h")
        healthy, other = subscribed(world), subscribed(world, name="other")
        other.sleep() if with_stalled else None
        for step in range(300):
            venue.update("AB"[step % 2], [("99", str(step + 1))])
            world.run(0.01)
        return [(book.instrument, book.seq) for book in healthy.of(Book)]

    assert transcript(True) == transcript(False) and len(transcript(True)) == 302


def test_behind_a_link_a_quarter_as_fast_books_stay_under_a_second_old(world):
    venue = world.venue([f"S{number}" for number in range(20)])
    world.handler("h", venue)
    world.relay("r", "h")
    world.run(0.3)
    application = world.application("c", "r", checked=False)
    application.subscribe("x:*", trades=False)
    venue.keep_busy(2000, levels=40)
    world.run(1)
    before = relay_counters(world).bytes_sent
    world.run(1)
    world.route("r", "c").bytes_per_second = (relay_counters(world).bytes_sent - before) // 4
    ages = []
    for _ in range(300):
        world.run(0.02)
        ages.append(application.books["x:S0"].age)
    assert max(ages) < 1 and application.notices() == ["connected"] and relay_counters(world).conflations


def test_a_fast_link_with_a_long_round_trip_is_not_taken_for_a_slow_one(world, venue):
    world.route("r", "c").delay_ns = 100 * MS
    venue.keep_busy(1000)
    application = subscribed(world)
    world.run(4)
    assert relay_counters(world).pauses == 0 and application.is_live(3)


def test_every_update_yields_each_update_with_the_trades_in_their_places(world, venue):
    application = subscribed(world, "x:A", every_update=True)
    application.events.clear()
    application.sleep()
    for step in range(1, 31):
        venue.update("A", [("99", str(step))])
        venue.update("A", [("98", str(step))])
        venue.trade("A")
        world.run(0.03)
    application.wake()
    world.run(0.1)
    shapes = [
        event.id if isinstance(event, Trade) else (event.bids[0][1], event.bids[1][1]) for event in application.events
    ]
    assert shapes == [
        each for step in range(1, 31) for each in ((step, step - 1 or 6), (step, step), str(step), (step, step))
    ]


def test_every_update_is_closed_with_a_reason_when_the_log_laps_it(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", log_bytes=40_000)
    application = subscribed(world, every_update=True)
    application.sleep()
    for step in range(1000):
        venue.update("A", [("99", str(step + 1))])
        world.run(0.002)
    application.wake()
    world.run(0.5)
    assert [notice.reason for notice in application.of(Notice) if notice.reason] == [CloseReason.TOO_SLOW]
    assert "cursor_expired" in application.notices() and application.is_current(venue)
    assert [(each.name, each.reason) for each in world.hosts["r"].node.sessions.recent_closes] == [("c", "too_slow")]


@pytest.mark.parametrize("reconnects", [False, True])
def test_events_that_have_aged_out_are_a_gap_with_the_ids_on_either_side(world, reconnects):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", log_bytes=40_000)
    application = subscribed(world)
    venue.trade("A")
    world.run(0.1)
    application.sleep()
    venue.update("A", [("99", "1")])  # unacknowledged, so the relay stops sending
    world.run(1.5)
    world.hosts["r"].drop_connections() if reconnects else None
    for _ in range(1000):
        venue.trade("A")
        world.run(0.001)
    world.run(0.5)
    application.wake()
    world.run(0.5)
    [gap] = application.of(TradeGap)
    assert ids(application) == [1, *range(int(gap.before_id), 1002)] and gap.after_id == "1"
    assert ("cursor_expired" in application.notices()) == reconnects and application.is_current(venue)
    assert world.hosts["r"].node.feeds.slots["x"].serving.feed.log_bytes() <= 40_000


def test_a_silent_session_is_kept_for_two_minutes_and_then_told_why(world, venue):
    application = subscribed(world)
    application.sleep()
    world.run(118)
    assert relay_counters(world).closes == {}
    world.run(3)
    application.wake()
    world.run(0.5)
    assert [notice.reason for notice in application.of(Notice) if notice.reason] == [CloseReason.SILENT]
    assert application.is_current(venue)


def test_a_quiet_session_replies_seldom_and_is_never_taken_for_slow(world, venue):
    application, heard = subscribed(world), set()
    sessions = world.hosts["r"].node.sessions
    for _ in range(300):
        world.run(0.1)
        heard |= {session.heard_ns for session in sessions.by_peer.values()}
    assert 4 <= len(heard) <= 5 and not sessions.counters.pauses
    venue.update("A", [("99", "1")])
    world.run(0.01)
    assert application.is_current(venue) and application.notices() == ["connected"]


@pytest.mark.parametrize("seconds", [1, 2, 5])
def test_a_quiet_session_is_asked_to_reply_before_it_would_count_as_silent(world, seconds):
    world.handler("h", world.venue("A"))
    world.relay("r", "h", silence_seconds=seconds)
    subscribed(world)
    world.run(20)
    assert relay_counters(world).closes == {}


def test_a_turn_reads_an_acknowledgement_from_each_of_many_sessions(world, venue):
    crowd, host, links = Host(world, "crowd"), world.hosts["r"], []
    for _ in range(1500):
        links.append(crowd.dial(Address("r", 1)))
        links[-1].send(pack([kinds.HELLO, 1, 0, {}]))
        world.run(0.0001)
    world.run(0.01)
    assert len(host.node.sessions.by_peer) == len(links)
    host.listener.inbox.extend((link.peer, pack([kinds.ACK, 1, 0, 0])) for link in links)
    host.node.turn()
    assert not host.listener.inbox


@pytest.mark.parametrize("sockets_are_unread", [False, True])
def test_a_reply_that_waits_in_the_nodes_own_sockets_is_not_held_against_the_session(world, venue, sockets_are_unread):
    client = RawClient(world)
    client.subscribe("x:A")
    venue.keep_busy(200)
    world.run(1)
    if sockets_are_unread:
        client.relay.turn = partial(client.relay.turn, world.hosts["r"].now_ns())
    client.acknowledges = False
    world.run(0.4)
    assert client.session().paused != sockets_are_unread


def test_the_session_that_resumed_last_does_not_wait_for_a_crowd_that_resumed_before_it(world, venue, monkeypatch):
    clients = [RawClient(world, f"c{number}") for number in range(30)]
    for client in clients:
        client.subscribe("x:A")
    venue.keep_busy(200)
    world.run(1)
    for client in clients:
        client.acknowledges = False
    world.run(0.4)
    sessions, served = clients[0].relay.sessions, []
    with monkeypatch.context() as too_busy:
        too_busy.setattr(type(sessions.delivery), "has_spare_work", False)
        for client in clients:
            client.acknowledges = True
            client.acknowledge()
            world.run(0.01)
    work = sessions.service.work
    monkeypatch.setattr(
        sessions.service, "work", lambda session, now_ns: served.append(session) or work(session, now_ns)
    )
    world.run(0.3)
    assert clients[-1].session() in served[:2] and {client.session() for client in clients} == set(served)
