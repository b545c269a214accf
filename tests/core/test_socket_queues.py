"""What a listener holds for a peer that does not read is bounded in bytes, and a request that is too large is seen."""

import time
from contextlib import closing

import pytest
import zmq

from bookcast import Client, Trade
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import VERSION, pack, unpack
from bookcast_core.transport import listening
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.sockets import SocketNetwork, open_socket
from bookcast_ops.runtime.processes import NodeProcess
from support.realtime import first

TOPIC = pack("epoch")
MIB = 1 << 20
LIMIT = 64 << 10


@pytest.fixture
def listen():
    with closing(Opened()) as opened:
        yield opened


class Opened(list):
    def __call__(self):
        self.append(SocketListener(SocketNetwork(), ListenConfig(Address("127.0.0.1", 0)), LIMIT))
        return self[-1]

    def peer(self, kind, port):
        """One that takes almost nothing off its connection until it is read."""
        peer = open_socket(kind)
        peer.rcvhwm, peer.rcvbuf, peer.rcvtimeo, peer.reconnect_ivl = 1, 64 << 10, 20_000, 1 << 30
        peer.connect(f"tcp://127.0.0.1:{port}")
        self.append(peer)
        return peer

    def follower(self, listener):
        follower = self.peer(zmq.SUB, listener.stream_ports[0])
        follower.subscribe(TOPIC)
        until(lambda: listener.publish(TOPIC + pack([kinds.BEAT])) or follower.poll(10))
        return follower

    def close(self):
        for each in self:
            each.close()


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return result


def next_batch(follower):
    while (record := unpack(follower.recv())[1])[0] != kinds.BATCH:
        pass
    return record[1]


def counters(listener):
    listener.receive(10)
    return listener.facts()["counters"]


@pytest.mark.parametrize("size", [30_000, MIB])
def test_a_frozen_follower_is_held_a_bounded_number_of_bytes_and_costs_another_nothing(listen, size):
    listener, count = listen(), 64 * MIB // size
    frozen, healthy = listen.follower(listener), listen.follower(listener)
    for seq in range(count):
        listener.publish(TOPIC + pack([kinds.BATCH, seq, bytes(size)]))
        assert next_batch(healthy) == seq
    assert counters(listener)["follower_stalls"] == 1
    held = 0
    while next_batch(frozen) == held:
        held += 1
        listener.publish(TOPIC + pack([kinds.BATCH, -1]))
    assert 8 * MIB < held * size < 32 * MIB  # the kernel holds some too


def test_a_follower_that_stays_frozen_is_cut_off_and_its_queue_is_freed(listen, monkeypatch):
    class Batch(bytes):
        def __del__(self):
            freed.append(None)

    monkeypatch.setattr(listening, "_STREAM_STALL_MS", 500)
    listener, freed = listen(), []
    listen.follower(listener)
    for seq in range(8):  # each is large enough to be tracked, and so is held as this very object
        listener.publish(Batch(TOPIC + pack([kinds.BATCH, seq, bytes(8 * MIB)])))
    until(lambda: listener.publish(TOPIC + pack([kinds.BEAT])) or len(freed) == 8)


def test_a_peer_that_asks_and_never_reads_is_refused_after_16_mib_and_served_once_it_reads(listen):
    listener, page = listen(), bytes(256 << 10)
    deaf, other = (listen.peer(zmq.DEALER, listener.address.port) for _ in range(2))
    deaf.send(b"deaf")
    [(deaf_id, _)] = until(lambda: listener.receive(1))
    other.send(b"other")
    [(other_id, _)] = until(lambda: listener.receive(1))
    sent = sum(listener.send(deaf_id, [page]) for _ in range(1000))
    assert 16 * MIB <= sent * len(page) < 32 * MIB and counters(listener)["sends_refused"] == 1000 - sent
    assert listener.send(other_id, [page]) and other.recv() == page
    assert all(deaf.recv() == page for _ in range(sent))
    until(lambda: listener.send(deaf_id, [page]))


@pytest.mark.parametrize("size", [LIMIT, LIMIT + 1, 10 * MIB])
def test_a_request_over_the_limit_arrives_cut_short_so_that_it_can_be_refused(listen, size):
    listener = listen()
    listen.peer(zmq.DEALER, listener.address.port).send(bytes(size))
    assert len(until(lambda: listener.receive(1))[0][1]) == min(size, LIMIT + 1)


@pytest.mark.parametrize("in_session", [False, True])
def test_a_relay_tells_a_peer_that_its_request_is_over_the_limit_and_serves_on(listen, handler, in_session):
    def close_of(peer):
        while (record := unpack(peer.recv())[-1])[0] != kinds.CLOSE:
            pass
        return record[1:3]

    options = "--upstream", handler.address, "--max-request-bytes", LIMIT
    with NodeProcess("relay", *options) as relay, Client(relay.address) as bystander:
        bystander.subscribe("sim:BTCUSD")
        first(bystander, lambda event: isinstance(event, Trade))
        peer = listen.peer(zmq.DEALER, Address.parse(relay.address).port)
        if in_session:
            peer.send(pack([kinds.HELLO, VERSION, 0, {}]))
            assert unpack(peer.recv())[0][0] != kinds.CLOSE
        peer.send(pack([kinds.LIST, 0, "x" * LIMIT, ""]))
        reason = "a message may have 65,536 bytes (--max-request-bytes)"
        assert close_of(peer) == ["limit_exceeded", reason]
        assert len(bystander.instruments("sim:*")) == 2


def test_a_request_too_large_even_to_read_is_counted_and_logged_but_an_ordinary_goodbye_is_not(listen, caplog):
    listener = listen()
    polite = listen.peer(zmq.DEALER, listener.address.port)
    polite.send(b"hello")
    polite.close(10_000)
    until(lambda: counters(listener)["disconnects"] == 1)
    assert counters(listener)["disconnects_unheard"] == 0
    listen.peer(zmq.DEALER, listener.address.port).send(bytes(17 * MIB))
    until(lambda: counters(listener)["disconnects_unheard"] == 1)
    assert "over 16,777,216 bytes, which is far beyond --max-request-bytes" in caplog.text
