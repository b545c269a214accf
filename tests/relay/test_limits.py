"""At each limit a relay's turn does bounded work and its queues hold bounded bytes. Work is counted, never timed."""

import sys

import pytest

from bookcast import CloseReason, TradeGap
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.globs import Glob
from bookcast_core.protocol.wire import pack
from bookcast_relay.fanout.delivery import Delivery
from support.applications import ids, relay_counters, subscribed, writer
from support.raw_client import RawClient
from support.trunk_rig import Origin

CALLS_PER_TURN_MAX = 30_000
LIMIT = 64 << 10


def count_calls(relay):
    """The calls of Python functions and of built-ins that each of its turns makes from now on."""
    turn, counts = relay.turn, []

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call")

    def counted_turn():
        counts.append(0)
        sys.setprofile(count)
        try:
            return turn()
        finally:
            sys.setprofile(None)

    relay.turn = counted_turn
    return counts


def wide_market(world, count, **limits):
    origin = Origin(world, "h", [f"S{number}" for number in range(count)])
    world.relay("r", "h", **limits)
    world.run_until(lambda: world.hosts["r"].node.sessions.service.ready, 5)
    return origin


def confirmed(world, client, count):
    world.run_until(lambda: len(client.of(kinds.SUBSCRIBED)) == count, 10)


def test_a_name_that_looks_like_a_glob_takes_no_pattern_for_itself(world):
    venue = world.venue(["A1", "A2"])
    world.handler("h", venue)
    world.relay("r", "h")
    application = subscribed(world, "x:A*")
    venue.update("A*", [("1", "1")])
    world.run(0.5)
    world.hosts["r"].drop_connections()
    for symbol in venue.symbols:
        venue.trade(symbol)
    world.run(2)
    assert application.is_current(venue) and ids(application) == [1, 1, 1] and not application.of(TradeGap)


@pytest.mark.parametrize("name", ["A[1]", "A?", "A[", "[!A]"])
def test_a_name_with_wildcards_can_be_asked_for_as_it_is(world, name):
    venue = world.venue(["B2", name])
    world.handler("h", venue)
    world.relay("r", "h")
    assert subscribed(world, f"x:{name}").is_current(venue, [name])


@pytest.mark.parametrize("shape", ["x:S{}*", "*:S{}", "x:?{}", "*[r-t]{}"])
def test_many_globs_are_matched_a_few_at_a_time(world, shape):
    wide_market(world, 600)
    client = RawClient(world)
    calls = count_calls(client.relay)
    client.subscribe(*map(shape.format, range(600)))
    confirmed(world, client, 600)
    world.run(0.1)
    assert len({record[2] for record in client.of(kinds.OPEN)}) == 600 and max(calls) < CALLS_PER_TURN_MAX


@pytest.mark.parametrize("shape", ["x:Q{}*", "*{}Q", "*[{}]?[qz]"])
def test_a_listing_reaches_a_bystander_at_once_whatever_globs_another_has(world, venue, monkeypatch, shape):
    bystander, greedy = subscribed(world), RawClient(world)
    greedy.subscribe(*map(shape.format, range(5000)), "x:N?W")
    confirmed(world, greedy, 5001)
    calls, tried, selects = count_calls(greedy.relay), [], Glob.selects
    monkeypatch.setattr(Glob, "selects", lambda glob, name: tried.append(name) or selects(glob, name))
    venue.update("NEW", [("1", "1")])
    assert world.run_until(lambda: bystander.is_current(venue), 1) <= 0.01
    world.run(0.1)
    assert [record[2] for record in greedy.of(kinds.OPEN)] == ["x:NEW"] and max(calls) < CALLS_PER_TURN_MAX
    assert len(tried) < (5100 if "[" in shape else 100)  # only a glob with no literal text has to be tried


@pytest.mark.parametrize("pattern", ["x:*", "x:S1"])
def test_overlapping_subscriptions_cost_about_the_same_each(world, pattern):
    wide_market(world, 50)
    calls, totals = count_calls(world.hosts["r"].node), []
    for count in 250, 1000:
        client, before = RawClient(world), sum(calls)
        client.send(*([kinds.SUBSCRIBE, number, pattern, {"depth": number}, 0] for number in range(1, count + 1)))
        confirmed(world, client, count)
        client.send(*([kinds.UNSUBSCRIBE, number] for number in range(1, count + 1)))
        world.run_until(lambda: not client.session().attachments, 5)  # noqa: B023
        totals.append(sum(calls) - before)
    assert totals[1] < 6 * totals[0] and max(calls) < CALLS_PER_TURN_MAX


def test_1500_different_intervals_leave_no_lasting_cost(world, venue):
    client = RawClient(world)
    client.subscribe("x:B")
    calls = count_calls(client.relay)

    def cost_of_updates():
        world.run(1)
        before = sum(calls)
        for size in range(1, 200):
            venue.update("B", [("99", str(size))])
            world.run(0.01)
        return sum(calls) - before

    before = cost_of_updates()
    for number in range(1500):
        subscription = client.subscribe("x:A", interval_ns=10 * MS + number * MS)
        world.run(0.003)
        client.send([kinds.UNSUBSCRIBE, subscription])
    assert len({record[3]["interval_ns"] for record in client.of(kinds.OPEN)}) == 1501
    assert cost_of_updates() < 1.1 * before and not client.session().intervals


@pytest.mark.parametrize(
    "cursor",
    [
        {"trades": True, "trade": ["1", 1]},
        {"trades": True, "trade": ["unknown", 0]},
        {"trades": False},
    ],
    ids=["the first trade", "no trade that is known", "phases only"],
)
def test_a_cursor_older_than_a_long_log_is_served_in_short_turns(world, cursor):
    venue, count = world.venue("A"), 40_000
    world.handler("h", venue, log_bytes=1 << 28)
    world.relay("r", "h")
    world.run(2.3)  # so that every trade is clearly later than a cursor's stamp of 0
    for number in range(count):
        venue.trade("A")
        if number % 2000 == 0:
            world.run(0.01)
    writer(world).phase("closed", world.now, world.now)
    world.run(0.5)
    client = RawClient(world)
    calls = count_calls(client.relay)
    client.send([kinds.CURSOR, "x:A", {"epoch": "old", "age_ns": 3600 * SECOND} | cursor])
    client.subscribe("x:A", trades=cursor["trades"])
    world.run_until(lambda: client.of(kinds.PHASE), 10)
    trades = [int(record[7]) for record in client.of(kinds.TRADE)]
    assert trades == (list(range(1 + (cursor["trade"][0] == "1"), count + 1)) if cursor["trades"] else [])
    assert max(calls) < 2 * CALLS_PER_TURN_MAX


@pytest.mark.parametrize(
    "request_for",
    [
        lambda number: [kinds.LIST, number, "x" * 200, "y" * 1000],
        lambda number: [kinds.SUBSCRIBE, number, f"{number:0200}", {}, 0],
        lambda number: [kinds.CURSOR, f"x:{number}", {"epoch": "e", "age_ns": 0, "trade": ["t" * 900, 1]}],
    ],
    ids=["questions", "subscriptions", "cursors"],
)
def test_what_a_session_has_waiting_is_bounded_in_bytes(world, request_for):
    wide_market(world, 1, queued_bytes=LIMIT, window_bytes=1)
    client = RawClient(world)
    client.acknowledges = False
    world.run(0.1)
    session = client.session()
    for number in range(200):
        client.send(request_for(number))
        world.run(0.002)
        assert session.closed or session.inbox_bytes + session.cursors.bytes <= LIMIT
    reason, detail = client.goodbye()
    assert reason == CloseReason.LIMIT_EXCEEDED and "--max-queued-bytes" in detail
    assert not (session.inbox or session.cursors or session.undecoded)


def test_messages_that_wait_to_be_decoded_count_too(world):
    wide_market(world, 1, queued_bytes=LIMIT)
    client = RawClient(world)
    for _ in range(10):
        client.send(*[[200]] * 10_000)
    world.run(0.1)
    assert client.goodbye()[0] == CloseReason.LIMIT_EXCEEDED


def test_bytes_that_have_been_served_no_longer_count(world):
    wide_market(world, 1, queued_bytes=LIMIT)
    client = RawClient(world)
    for number in range(500):
        client.send([kinds.LIST, number, "x" * 200, "y" * 1000])
        world.run(0.002)
    world.run(0.1)
    assert len(client.of(kinds.ANSWER)) == 500 and client.session().inbox_bytes == 0


def test_a_session_that_never_acknowledges_is_sent_one_window_and_holds_nothing(world):
    origin = wide_market(world, 20, window_bytes=LIMIT)
    client = RawClient(world)
    client.subscribe("x:*")
    world.run(0.2)
    client.acknowledges, before = False, relay_counters(world).bytes_sent
    for step in range(100):
        for number in range(20):
            origin.update(number, [(str(price), str(step + 2)) for price in range(1, 99)])
        world.run(0.0002)
    world.run(1)
    assert LIMIT // 2 < relay_counters(world).bytes_sent - before < 2 * LIMIT
    assert client.session().paused and len(client.session().outbox) == 1


def test_data_that_waits_for_a_paused_session_is_bounded_in_bytes(world):
    wide_market(world, 1, queued_bytes=LIMIT, window_bytes=1)
    client = RawClient(world)
    client.acknowledges = False
    world.run(0.1)
    client.relay.sessions.delivery.post(client.session(), pack([kinds.FEED, None, {"fault": "x" * LIMIT}]))
    world.run(1)
    reason, detail = client.goodbye()
    assert reason == CloseReason.TOO_SLOW and "--max-queued-bytes" in detail


@pytest.mark.parametrize("excess", [0, 1])
def test_a_request_over_the_limit_is_told_which_limit(world, excess):
    wide_market(world, 1, request_bytes=LIMIT)
    client = RawClient(world)
    message = pack([200, bytes(LIMIT - 6 + excess)])
    assert len(message) == LIMIT + excess
    client.link.send(message)
    world.run(0.1)
    detail = "a message may have 65,536 bytes (--max-request-bytes)"
    assert [tuple(each[1:3]) for each in client.of(kinds.CLOSE)[:1]] == [(CloseReason.LIMIT_EXCEEDED, detail)] * excess


def test_lag_is_what_the_application_has_not_read(world):
    wide_market(world, 1)
    client = RawClient(world)
    client.subscribe("x:*")
    world.run(0.1)
    client.unread_ns = 12 * SECOND
    client.acknowledge()
    world.run(0.2)
    assert client.relay.report(1)["session_lag_ms"] == pytest.approx(12_200, abs=5)
    client.unread_ns = 0
    world.run(1)  # a quiet session is asked for a reply while it has something unread
    assert client.relay.report(1)["session_lag_ms"] < 5


def test_a_header_says_for_how_long_the_source_had_been_quiet(world):
    origin = wide_market(world, 1)
    client = RawClient(world)
    client.subscribe("x:*")
    world.run(1)
    assert {len(header) for header in client.of(kinds.DATA)} == {5}
    origin.fall_silent()
    world.run(3)
    _, _, _, sent_ns, [age_ns], [quiet_ns] = client.of(kinds.DATA)[-1]
    assert quiet_ns == origin.heartbeat_ns
    silent_ns = origin.last_heard_ns - origin.host.origin_ns + client.host.origin_ns
    assert sent_ns - age_ns - quiet_ns == pytest.approx(silent_ns, abs=5 * MS)
    origin.hear()
    world.run(1)
    assert len(client.of(kinds.DATA)[-1]) == 5


def test_no_header_moves_on_while_a_session_that_missed_an_update_is_yet_to_be_queued(world, monkeypatch):
    origin = wide_market(world, 1)
    client = RawClient(world)
    client.subscribe("x:*")
    world.run(1)
    queue_each, until_ns = Delivery.queue_each, world.now + 2 * SECOND

    def slowly(self, *arguments, **options):
        while options.get("void") and world.now < until_ns:
            yield 1_000_000
        yield from queue_each(self, *arguments, **options)

    monkeypatch.setattr(Delivery, "queue_each", slowly)
    missed_ns, before = client.host.now_ns(), len(client.records)
    client.relay.sessions.delivery.cut(client.relay.sessions.directory.channels["x:s0"], 0)
    origin.update()
    world.run(1.9)
    headers = client.records[before:]
    assert len(headers) >= 2 and all(
        kind == kinds.DATA and at - ages[0] <= missed_ns for kind, _, _, at, ages in headers
    )
    world.run(0.5)
    assert client.of(kinds.SNAPSHOT)[-1][2] == origin.writers[0].book.seq
