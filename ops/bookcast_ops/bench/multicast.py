"""One handler from packet to trunk: both lines on loopback sockets, through to a subscriber of its stream."""

import time
from contextlib import ExitStack, closing
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.services import RecoveryTimeouts
from bookcast_handler.multicast.sockets import LineAddress, SocketReceiver
from bookcast_handler.multicast.source import Multicast
from bookcast_handler.publish.node import REQUEST_BYTES_MAX, Handler
from bookcast_ops import Failure
from bookcast_ops.bench.driver import LOOPBACK
from bookcast_ops.runtime import runner
from bookcast_ops.runtime.runner import wall_ns
from bookcast_ops.standin.multicast.dialects import MULTICAST_DIALECTS
from bookcast_ops.standin.multicast.exchange import Exchange, LineFaults
from bookcast_ops.standin.multicast.orders import OrderFlow
from bookcast_ops.standin.multicast.server import line_sender

_BURST_MESSAGES: Final = 7000  # about what one turn reads when a handler is at its limit
_BURST_PACKETS_MAX: Final = 1000
_RECEIVE_BUFFER_BYTES: Final = 4 << 20


def run(venue: str, messages: int, symbols: int, per_packet: int, followed: int | None) -> dict[str, float]:
    """The handler's turns are timed in processor seconds of the whole process, so ZeroMQ's thread counts too."""
    runner.tune_process()  # as in a handler's process
    names = [f"S{rank}" for rank in range(symbols)]
    market = OrderFlow(names, seed=1)
    exchange = Exchange(MULTICAST_DIALECTS[venue], market, 1, LineFaults(), wall_ns())
    exchange.record(exchange.dialect.opening(wall_ns()))
    opening, burst = exchange.next - 1, min(_BURST_MESSAGES, _BURST_PACKETS_MAX * per_packet)
    with ExitStack() as cleanup:
        lines = [LineAddress(LOOPBACK)] * 2
        receiver = cleanup.enter_context(closing(SocketReceiver(lines, buffer_bytes=_RECEIVE_BUFFER_BYTES)))
        sender = cleanup.enter_context(line_sender(lines[0]))
        # Pick the symbols evenly across the ranks, so that they get a fair share of the traffic.
        wanted = names[symbols // followed // 2 :: symbols // followed][:followed] if followed else ()
        source, network = Multicast(FEEDS[venue], wanted, receiver, RecoveryTimeouts()), SocketNetwork()
        listener = cleanup.enter_context(closing(SocketListener(network, ListenConfig(LOOPBACK), REQUEST_BYTES_MAX)))
        handler = Handler(network, listener, source, runner.new_id())
        trunk = cleanup.enter_context(closing(network.follow(LOOPBACK._replace(port=listener.stream_ports[0]), b"")))
        while not trunk.receive(1):
            network.wait(handler.turn())
        counters, sent, spent_ns, trunk_bytes = source.channel.counters, 0, 0, 0
        while sent < opening + messages:
            stop = min(sent + burst, opening if sent < opening else opening + messages) + 1
            while exchange.next < stop:
                exchange.record(exchange.dialect.encode(market.next(), wall_ns()))
            for packet in exchange.packets(range(sent + 1, stop), per_packet, wall_ns()):
                for line in receiver.lines:
                    sender.sendto(packet, line.address)
            if receiver.kernel_drops():
                raise Failure(receiver.warnings[0] if receiver.warnings else "the kernel dropped packets")
            started_ns = time.process_time_ns()
            while handler.turn() <= network.now_ns() or counters.updates < stop - 1:
                pass
            trunk_bytes += sum(map(len, trunk.receive(1000)))
            spent_ns += (time.process_time_ns() - started_ns) * (sent >= opening)
            sent = stop - 1
    return {
        "messages_per_s": messages * SECOND // spent_ns,
        "packets_per_line": source.channel.lines.all[0].packets,
        "trades": counters.trades,
        "gaps": counters.gaps,
        "trunk_bytes_per_message": round(trunk_bytes / sent, 1),
    }
