"""A bad request, or a bug of the relay's own, ends only the session or the instrument where it happened."""

import pytest

from bookcast import CloseReason, Notice, TradeGap
from bookcast_core.protocol import kinds
from bookcast_core.protocol.requests import Subscribe
from bookcast_core.protocol.wire import pack
from bookcast_relay.fanout.channel import Channel, View
from bookcast_relay.fanout.directory import Directory
from bookcast_relay.session import registry, service
from bookcast_relay.session.state import Attachment
from support.applications import ids, relay_counters, subscribed
from support.raw_client import RawClient

BUGS = [KeyError, ValueError, RecursionError, MemoryError]


@pytest.fixture
def bystander(world, venue):
    """It follows B and C through a busy market, and must have noticed nothing by the end of the test."""
    application = subscribed(world, "x:B", "x:C", name="bystander")
    venue.keep_busy(100)
    yield application
    venue.open = False
    world.run(0.5)
    assert application.is_current(venue, "BC") and application.notices() == ["connected"]
    assert not application.of(TradeGap) and all(book.state == "live" for book in application.books.values())


def break_once(monkeypatch, owner, name, when, bug=KeyError):
    original, raised = getattr(owner, name), []

    def broken(*arguments):
        if not raised and when(*arguments):
            raised.append(bug)
            raise bug("injected")
        return original(*arguments)

    monkeypatch.setattr(owner, name, broken)


def assert_logged_once(world, caplog):
    [record] = [record for record in caplog.records if record.exc_info]
    assert "injected" in str(record.exc_info[1]) and record.levelname == "ERROR"
    assert (relay_counters(world).internal_errors, relay_counters(world).malformed) == (1, 0)


def nested(depth, wrap=b"\x91"):
    return wrap * depth + b"\x01"


@pytest.mark.parametrize("wrap", [b"\x91", b"\x81\xa1a"], ids=["arrays", "maps"])
@pytest.mark.parametrize("depth", [30, 1000, 100_000])
@pytest.mark.parametrize(
    "request_with",
    [
        lambda value: [kinds.SUBSCRIBE, 1, value, {}, 0],
        lambda value: [kinds.SUBSCRIBE, 1, "x:A", {"bars": [value]}, 0],
        lambda value: [kinds.CURSOR, "x:A", {"epoch": "e", "age_ns": 0, "trade": value}],
        lambda value: [kinds.CURSOR, "x:A", {"epoch": "e", "age_ns": 0, "phase": value}],
        lambda value: [kinds.LIST, 1, value, ""],
        lambda value: [kinds.RESYNC, value],
        lambda value: [kinds.ACK, 1, value, 0],
    ],
    ids=["pattern", "spec", "trade", "phase", "list", "resync", "ack"],
)
def test_a_nested_request_is_the_clients_error(world, bystander, request_with, depth, wrap):
    client = RawClient(world)
    client.link.send(pack(request_with("here")).replace(pack("here"), nested(depth, wrap)))
    world.run(0.1)
    assert client.goodbye()[0] == CloseReason.PROTOCOL_ERROR
    assert (relay_counters(world).malformed, relay_counters(world).internal_errors) == (1, 0)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_one_catch_up_ends_that_session_which_then_resumes(world, venue, bystander, monkeypatch, caplog, bug):
    victim = subscribed(world, "x:A")
    break_once(monkeypatch, service, "CatchUp", lambda attachment, *_: attachment.session.name == "c", bug)
    victim.sleep()
    world.run(2)
    victim.wake()
    world.run(3)
    assert [each.reason for each in victim.of(Notice) if each.reason] == [CloseReason.INTERNAL_ERROR]
    assert relay_counters(world).closes == {CloseReason.INTERNAL_ERROR: 1}
    assert victim.is_live(1) and len(ids(victim)) > 20 and not victim.of(TradeGap)
    assert_logged_once(world, caplog)


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [
        (registry, "bounded_hello", lambda record: True),
        (registry, "bounded", lambda request, now_ns: isinstance(request, Subscribe)),
        (Directory, "subscribe", lambda *_: True),
        (Directory, "_attach", lambda *_: True),
        (Attachment, "join_sweep", lambda attachment: attachment.session.name == "raw"),
    ],
    ids=["hello", "reading", "subscribing", "matching", "joining"],
)
@pytest.mark.parametrize("patterns", [1, 100])
def test_a_bug_in_one_request_ends_that_session(world, bystander, monkeypatch, caplog, owner, name, when, patterns):
    break_once(monkeypatch, owner, name, when, ValueError)
    client = RawClient(world)
    client.subscribe(*["x:*"] * patterns)
    world.run(0.1)
    assert client.goodbye() == (
        CloseReason.INTERNAL_ERROR,
        "an internal error (ValueError), which has been logged",
    )
    assert [len(each.attachments) for each in client.relay.sessions.directory.channels.values()] == [0, 1, 1]
    assert_logged_once(world, caplog)


@pytest.mark.parametrize(
    ("owner", "name"), [(registry, "close_record"), (Directory, "_close_interest"), (Channel, "drop")]
)
def test_a_bug_in_one_close_still_frees_the_rest_of_that_session(world, bystander, monkeypatch, caplog, owner, name):
    client = RawClient(world)
    client.subscribe("x:*", "x:B")
    world.run(0.1)
    session = client.session()
    break_once(monkeypatch, owner, name, lambda *_: True)
    client.send([kinds.CLOSE])
    world.run(0.1)
    received = len(client.records)
    world.run(1)
    assert relay_counters(world).closes == {CloseReason.CLIENT_CLOSED: 1} and len(client.records) == received
    assert [len(each.attachments) for each in client.relay.sessions.directory.channels.values()] == [0, 1, 1]
    assert not (session.attachments or session.interests) and len(session.outbox) == 1
    assert_logged_once(world, caplog)


@pytest.mark.parametrize(
    ("owner", "name", "spec"),
    [
        (Channel, "sweep_state", {}),
        (Channel, "sweep_state", {"every_update": True}),
        (Channel, "sweep_events", {}),
        (Channel, "note_digest", {}),
        (View, "publish", {"depth": 2}),
        (View, "publish", {"interval": 0.1}),
    ],
)
def test_a_bug_in_one_sweep_costs_that_book_a_snapshot(world, venue, bystander, monkeypatch, caplog, owner, name, spec):
    victim = subscribed(world, "x:A", "x:B", **spec)
    break_once(monkeypatch, owner, name, lambda self, *_: getattr(self, "channel", self).key == "x:a")
    world.run(4)
    venue.open = False
    world.run(0.5)
    stale = [book for book in victim.events if getattr(book, "state", None) == "stale"]
    assert {book.instrument for book in stale} == {"x:A"} and "internal error" in stale[0].reason
    assert victim.is_current(venue, "AB") and not victim.of(TradeGap) and not relay_counters(world).closes
    assert ids(victim, "x:A")[-1] == len(venue.trades["A"])
    assert_logged_once(world, caplog)


def test_an_instrument_whose_every_sweep_fails_is_never_shown_wrong(world, venue, bystander, monkeypatch, caplog):
    victim, original = subscribed(world, "x:A"), Channel.sweep_state
    monkeypatch.setattr(Channel, "sweep_state", lambda self, *rest: 1 / (self.key != "x:a") and original(self, *rest))
    world.run(5)  # the application checks each book as it reads
    errors = relay_counters(world).internal_errors
    assert errors > 16 and sum(bool(record.exc_info) for record in caplog.records) == errors.bit_length()
    assert not victim.of(TradeGap) and not relay_counters(world).closes


def test_a_bug_in_listing_for_one_session_leaves_the_instrument_to_the_others(world, venue, monkeypatch, caplog):
    client, application = RawClient(world), subscribed(world)
    client.subscribe("x:*")
    world.run(0.1)
    break_once(monkeypatch, Directory, "_attach", lambda self, session, *_: session.name == "raw")
    venue.update("NEW", [("1", "1")])
    world.run(0.5)
    assert client.goodbye()[0] == CloseReason.INTERNAL_ERROR and application.is_current(venue)
    assert_logged_once(world, caplog)
