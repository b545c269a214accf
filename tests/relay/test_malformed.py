"""Whatever a peer sends, a node counts it, refuses it and goes on."""

import pytest

from bookcast import Refused
from bookcast_core.protocol import kinds, wire
from bookcast_core.transport.address import Address
from simulator.network import Host
from simulator.world import World
from support.applications import subscribed
from support.damage import mutate


def requests(epoch):
    cursor = {
        "epoch": epoch,
        "state_seq": 1,
        "whole": True,
        "event_seq": 1,
        "trades": True,
        "trade": ["1", 5],
        "age_ns": 5,
    }
    session = [
        [kinds.HELLO, 1, 0, {"name": "n", "sdk": "s", "heartbeat_ns": 10**8}],
        [kinds.CURSOR, "x:A", cursor],
        [kinds.CURSOR, "x:B", cursor | {"epoch": "old"}],
        [kinds.SUBSCRIBE, 1, "x:*", {"depth": 60, "interval_ns": 10**8, "trades": True}, 5],
        [kinds.SUBSCRIBE, 2, "x:A", {"every_update": True}, 5],
        [kinds.RESYNC, "x:A"],
        [kinds.LIST, 1, "*", ""],
        [kinds.TRADES, 2, "x:A", 5, 1],
        [kinds.UNSUBSCRIBE, 2],
        [kinds.ACK, 1, 5, 0],
    ]
    trunk = [
        [kinds.POLL, 1, 0, {"node": "n", "name": "n", "following": {epoch: True}}],
        [kinds.REPLAY, epoch, 1, 1, 4096],
        [kinds.FETCH, epoch, 1, 5, [[0, None], [1, 1]], 4096],
    ]
    return [b"".join(map(wire.pack, session))] * 5 + [wire.pack(record) for record in trunk]


@pytest.mark.parametrize("target", ["h", "r"])
def test_fuzzed_requests_leave_other_sessions_untouched(world, venue, target):
    application = subscribed(world)
    venue.keep_busy(50)
    peer, node = Host(world, "peer"), world.hosts[target].node
    for _ in range(4000):
        link = peer.dial(Address(target, 1))
        link.send(mutate(world.random.choice(requests(world.hosts["h"].node.feed.epoch)), world.random))
        world.run(0.003)
        link.close()
    venue.open = False
    world.run(0.5)
    assert (node.counters if target == "h" else node.sessions.counters).malformed > 300
    assert application.is_current(venue) and application.notices() == ["connected"]


@pytest.mark.parametrize("hop", [("h", "r"), ("r", "c")])
@pytest.mark.parametrize("seed", range(12))
def test_fuzzed_messages_from_upstream_are_survived(hop, seed):
    world = World(seed)
    venue = world.venue("AB")
    world.route(*hop).tamper = lambda message: [
        mutate(message, world.random) if world.random.random() < 0.15 else message
    ]
    world.handler("h", venue)
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("x:*", **[{}, {"depth": 2}, {"every_update": True}][seed % 3])
    venue.keep_busy(100)
    world.run(8)
    venue.open = False
    world.route(*hop).tamper = None
    # A well-formed lie about a sequence or a clock is believed for the rest of its epoch.
    world.hosts["h"].kill()
    world.handler("h", venue)
    world.run_until(lambda: application.is_current(venue), 15)
    assert [repr(event) for event in application.events]


def test_unknown_kinds_and_fields_are_skipped(world):
    def from_the_future(message):
        records = wire.unpack(message)
        grown = [[*record, b"", "new"] if isinstance(record, list) else record for record in records]
        return [b"".join(map(wire.pack, [*grown, [120, 0, "a new kind"]])), wire.pack([121, "a new message"])]

    venue = world.venue("AB")
    world.route("h", "r").tamper = world.route("r", "c").tamper = from_the_future
    world.handler("h", venue)
    world.relay("r", "h")
    application = subscribed(world)
    venue.keep_busy(100)
    world.run(1)
    venue.open = False
    world.run(0.1)
    assert application.is_current(venue) and set(application.notices()) <= {"connected", "no_feed"}


def test_unknown_sequenced_kinds_take_their_numbers_and_pass_through(world, venue):
    application = subscribed(world)
    publication = world.hosts["h"].node.publication
    writer = publication.writers["x:a"]
    writer.book.seq += 1
    publication.outbox.records.append(wire.pack([9, 0, writer.book.seq, 1, "a new kind of state"]))
    writer._event(25, 1, 1, "a new kind of event")
    world.truth[publication.feed.epoch]["x:A"][writer.book.seq] = 1
    venue.update("A", [("99", "1")])
    venue.trade("A")
    world.run(2.5)
    assert application.is_current(venue) and application.last_trade == {"x:A": 1} and not application.in_gap
    assert application.notices() == ["connected"] and world.hosts["r"].node.feeds.counters.snapshots == 3


def test_another_protocol_version_is_named_to_clients_and_relays(world, venue, monkeypatch, caplog):
    monkeypatch.setattr("bookcast._connection.connection.VERSION", 2)
    monkeypatch.setattr("bookcast_core.trunk.upstream.VERSION", 2)
    cause = "protocol version mismatch: this node speaks version 1, and was addressed in version 2"
    world.run(3)
    assert caplog.messages.count(f"upstream h:1 refused us: {cause}; trying again") == 1
    with pytest.raises(Refused, match=cause):
        subscribed(world)
