"""Real processes and real UDP, on loopback."""

import asyncio
import json
import re
import socket
import subprocess
import sys
import threading
from collections import defaultdict
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from types import SimpleNamespace

import pytest

from bookcast import Book, Client, Phase, Trade, TradeGap
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.transport.address import Address
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.sockets import LineAddress, SocketReceiver
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess
from bookcast_ops.runtime.runner import wall_ns
from bookcast_ops.standin.multicast.dialects import MULTICAST_DIALECTS
from bookcast_ops.standin.multicast.exchange import Exchange, LineFaults
from bookcast_ops.standin.multicast.orders import OrderFlow
from bookcast_ops.standin.multicast.server import Server, line_sender
from support.multicast_rig import SYMBOLS
from support.realtime import bookcast, first, free_address, wait_for

EVENTS = 6000
UNICAST = LineAddress.parse("127.0.0.1:0")


@pytest.fixture
def lines():
    """Two groups on loopback, on ports that stay reserved."""
    wanted = [
        LineAddress.parse(f"239.255.99.{number}:0@{interface}") for number, interface in ((1, "lo"), (2, "127.0.0.1"))
    ]
    with ExitStack() as cleanup:
        holders = [cleanup.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM)) for _ in wanted]
        for holder, line in zip(holders, wanted):
            holder.bind(line.address)
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        yield [line._replace(address=Address(*holder.getsockname())) for holder, line in zip(holders, wanted)]


def counters(handler):
    return probe.status(Address.parse(handler.address))["counters"]


@contextmanager
def serving(exchange, lines):
    server, stop = Server(exchange, lines, Address("127.0.0.1", 0)), SimpleNamespace(count=0)
    thread = threading.Thread(target=asyncio.run, args=[server.run(stop)])
    thread.start()
    try:
        yield server.address
    finally:
        stop.count = 1
        thread.join()


def lose_a_trade(exchange):
    """On both lines, which chance alone might never do."""
    step, tape = exchange.step, exchange.market.tape

    def lossy_step(now_ns):
        before, faults = len(tape), exchange.faults
        if before and not exchange.counts["blacked_out"]:
            exchange.faults = LineFaults(loss=1)
        packets = step(now_ns)
        if before and not exchange.counts["blacked_out"]:
            exchange.faults, exchange.counts["blacked_out"] = faults, len(tape) - before
        return packets

    exchange.step = lossy_step


def levels(book):
    sides = (False, book.bids), (True, book.asks)
    return {(selling, int(price * 10_000)): size for selling, side in sides for price, size in side}


@pytest.mark.parametrize("retransmit", [True, False])
@pytest.mark.parametrize("name", FEEDS)
def test_five_per_cent_loss_on_each_line_with_reordering(name, retransmit, lines):
    lossless = OrderFlow(SYMBOLS, 1)
    for _ in range(EVENTS):
        lossless.next()
    exchange = Exchange(MULTICAST_DIALECTS[name], OrderFlow(SYMBOLS, 1), 4000, LineFaults(), wall_ns())
    exchange.opens_ns, exchange.events_max = FAR_FUTURE, EVENTS
    lose_a_trade(exchange)
    books, tapes, gaps = {}, defaultdict(list), set()
    with ExitStack() as stack:
        venue = stack.enter_context(serving(exchange, lines))
        recovery = ["--snapshot", venue, *["--retransmit", venue, "--retransmit-wait", 10] * retransmit]
        handler = stack.enter_context(
            NodeProcess("handler", name, *SYMBOLS, *(f"--line={each}" for each in lines), *recovery)
        )
        relay = stack.enter_context(NodeProcess("relay", "--upstream", handler.address))
        client = stack.enter_context(Client(relay.address))
        client.subscribe("*")
        first(client, lambda event: isinstance(event, Book))
        wait_for(lambda: counters(handler)["packets"])
        exchange.faults, exchange.opens_ns = LineFaults(0.05, 0.1, 0.02), wall_ns() + SECOND // 10

        def caught_up(event):
            symbol = (event.instrument or "").partition(":")[2]
            if isinstance(event, Book):
                books[symbol] = levels(event) if event.state == "live" else None
            elif isinstance(event, Trade):
                tapes[symbol].append((symbol, int(event.id), int(event.price * 10_000), event.size))
            elif isinstance(event, TradeGap):
                gaps.add(symbol)
            whole = sum(map(len, tapes.values())) == len(lossless.tape)
            return books == lossless.levels and (whole if retransmit else gaps == set(SYMBOLS))

        first(client, caught_up)
        status = counters(handler)
    expected = {symbol: [trade for trade in lossless.tape if trade[0] == symbol] for symbol in SYMBOLS}
    assert min(status["reorders"], status["duplicates"], status["line_a_wins"], status["line_b_wins"]) > 0
    if retransmit:
        assert (tapes, gaps, status["snapshot_requests"]) == (expected, set(), 0)
        assert status["retransmitted"] > 0
    else:
        assert all(tapes[symbol] == [each for each in expected[symbol] if each in tapes[symbol]] for symbol in SYMBOLS)
        assert tapes != expected
        assert status["recoveries"] > 0


def test_the_venue_command_and_a_late_handler_share_a_secret_that_is_never_logged(lines, monkeypatch):
    monkeypatch.setenv("BOOKCAST_NASDAQ_PASSWORD", "sesame")
    options = [f"--line={line}" for line in lines]
    with (
        NodeProcess("venue", "Nasdaq", "aapl", "--rate", 3000, "--loss", 0.05, *options) as venue,
        NodeProcess("handler", "nasdaq", *options, "--snapshot", venue.address) as handler,
    ):
        wait_for(lambda: counters(handler)["joins"])
    assert "sesame" not in " ".join([*venue.log, *handler.log])


def test_iexs_sample_reaches_a_client_whole(captures):
    upstream, trades, shares, closed = free_address(), 0, Decimal(0), 0
    replay = "--replay", captures / "iex/deep-2017.pcap.gz", "--speed", "max", "--start-after", 1
    with NodeProcess("relay", "--upstream", upstream) as relay, Client(relay.address) as client:
        client.subscribe("*", books=False)
        with NodeProcess("handler", "iex", *replay, "--listen", upstream, "--stream-port", 0) as handler:
            for event in client:
                assert not isinstance(event, TradeGap)
                if isinstance(event, Trade):
                    trades, shares = trades + 1, shares + event.size
                closed += isinstance(event, Phase) and event.phase == "closed"
                if closed == 7802:
                    break
            report = probe.status(Address.parse(handler.address))
    status = report["counters"]
    assert (trades, shares, status["restarts"], status["gaps"]) == (83_343, 19_782_510, 11, 0)
    assert "its last packet, number 121,315, is cut short" in " ".join(report["alerts"])


def test_what_the_kernel_drops_is_counted():
    with closing(SocketReceiver([UNICAST], buffer_bytes=4096)) as receiver, line_sender(UNICAST) as sender:
        for _ in range(100):
            sender.sendto(bytes(1000), receiver.lines[0].address)
        received = []
        wait_for(lambda: received.extend(receiver.read().datagrams) or len(received) + receiver.kernel_drops() == 100)
        assert 0 < len(received) < 100


def test_a_backlog_is_read_in_order_of_arrival_and_says_how_old_it_is():
    with closing(SocketReceiver([UNICAST] * 2)) as receiver, line_sender(UNICAST) as sender:
        sent, received = [b"%3d" % number * 5000 for number in range(100)], []
        for number, packet in enumerate(sent):
            sender.sendto(packet, receiver.lines[number % 10 == 9].address)
        arrivals = receiver.read()
        assert arrivals.unread_since == arrivals.datagrams[-1][0]
        received += arrivals.datagrams
        wait_for(lambda: received.extend(receiver.read().datagrams) or len(received) == 100)
    assert [each[0] for each in received] == sorted(each[0] for each in received)
    assert sorted(each[2] for each in received) == sent


def test_each_line_hears_only_its_own_interface():
    script = """
from bookcast_handler.multicast.sockets import *
from bookcast_ops.standin.multicast.server import line_sender
lines = [LineAddress.parse(f"239.255.99.1:9000@{name}") for name in ("a", "b")]
receiver, heard = SocketReceiver(lines), []
for line in lines:
    sender = line_sender(line)
    sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_TTL, 0)  # looped back, and not passed to the peer
    sender.sendto(line.interface.encode(), line.address)
while len(heard) < 2:
    heard += [each[1:] for each in receiver.read().datagrams]
print(sorted(heard))
"""
    links = "ip link add name a type veth peer name b; ip link set dev a up; ip link set dev b up"
    addresses = "ip addr add 10.9.1.1/24 dev a; ip addr add 10.9.2.1/24 dev b"
    command = ["unshare", "-rn", "sh", "-ec", f'{links}; {addresses}; exec "$0" -c "$1"', sys.executable, script]
    if sys.platform != "linux" or subprocess.run([*command[:2], "true"]).returncode:
        pytest.skip("needs a network namespace")
    assert subprocess.run(command, capture_output=True, text=True, timeout=60).stdout == "[(0, b'a'), (1, b'b')]\n"


def test_a_small_receive_buffer_names_the_sysctl():
    script = (
        "from bookcast_handler.multicast.sockets import *; import os; os.getuid() or os.setuid(65534);"
        "print(SocketReceiver([LineAddress.parse('127.0.0.1:0')], buffer_bytes=1_000_000_000).warnings)"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "sysctl -w net.core.rmem_max=1000000000" in printed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("239.255.99.1", "is not a line"),
        ("239.255.99.1:0@nope", "no interface 'nope'"),
        ("127.0.0.1:0@lo", "not a multicast"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        SocketReceiver([LineAddress.parse(line)])


def test_the_benchmark_reports():
    figures = json.loads(bookcast("bench-multicast", "IEX", "--messages", 5000, "--follow", 50, "--json").stdout)
    assert figures["gaps"] == 0 < min(figures["messages_per_s"], figures["trades"], figures["trunk_bytes_per_message"])
