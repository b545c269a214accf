"""The time from a venue's socket to the application, through a real handler, relay and `Client`."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection

from bookcast import Book, Client, Trade
from bookcast_core.transport.address import Address
from bookcast_handler.venue import Print, Snapshot, Update
from bookcast_ops import Failure
from bookcast_ops.bench.results import Latencies
from bookcast_ops.runtime.processes import NodeProcess, child
from bookcast_ops.standin.websocket.dialects import DIALECTS
from bookcast_ops.standin.websocket.exchange import Exchange, Faults
from bookcast_ops.standin.websocket.scripts import Simulation
from bookcast_ops.standin.websocket.server import Server

_VENUE = "coinbase"  # its stamps have microseconds
_START_SECONDS = 30


class _Stamping(Exchange):
    """Stamps each event as it goes to the socket, so that the stand-in's own timer is no part of the latency."""

    def publish(self, messages: Sequence[Snapshot | Update | Print], frame: str | None = None) -> None:
        for message in messages:
            message.ts_event = time.time_ns()
        super().publish(messages, frame)


def _serve(rate: float, parent: Connection) -> None:
    async def serve() -> None:
        dialect = DIALECTS[_VENUE]
        server = Server(_Stamping(dialect, Simulation(dialect.symbols, 1, rate, time.time_ns()), Faults()))
        parent.send(str(await server.start(Address("127.0.0.1", 0))))
        while True:
            await server.step()

    asyncio.run(serve())


def measure_latency(rate: float = 500, seconds: float = 4.0) -> dict[str, float]:
    """Measures the latency of every update and trade. `rate` is the venue's events a second."""
    symbols, latencies = DIALECTS[_VENUE].symbols, Latencies()
    with ExitStack() as stack:
        venue, _ = stack.enter_context(child(_serve, rate))
        handler = stack.enter_context(NodeProcess("handler", _VENUE, *symbols, "--endpoint", f"http://{venue.recv()}"))
        relay = stack.enter_context(NodeProcess("relay", "--upstream", handler.address))
        client = stack.enter_context(Client(relay.address))
        client.subscribe("*", every_update=True)
        give_up = time.monotonic() + _START_SECONDS
        while any(client.book(f"{_VENUE}:{symbol}").state != "live" for symbol in symbols):
            if time.monotonic() > give_up:
                raise Failure("the stand-in venue's books did not become live")
            client.poll(0.1)
        start_ns = time.time_ns() + 500_000_000
        while time.time_ns() < start_ns + seconds * 1e9:
            for event in client.poll(0.1):
                if isinstance(event, Book | Trade) and event.ts_event >= start_ns:
                    latencies.add(time.time_ns() - event.ts_event, 1)
    p50, p99, worst = map(latencies.percentile_ms, (0.5, 0.99, 1))
    if p50 is None or p99 is None or worst is None:
        raise Failure("no update came from the stand-in venue")
    return {"p50_ms": p50, "p99_ms": p99, "max_ms": worst}
