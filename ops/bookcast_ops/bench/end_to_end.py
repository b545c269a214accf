"""Measures whole commands: how soon they start, how much `watch` prints, and the time from venue to application."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Final

from bookcast import Book, Client, Trade
from bookcast_core.transport.address import Address
from bookcast_handler.venue import Print, Snapshot, Update
from bookcast_ops import Failure
from bookcast_ops.bench.handler import cpu_seconds
from bookcast_ops.bench.results import Latencies
from bookcast_ops.runtime.processes import NodeProcess, child
from bookcast_ops.standin.websocket.dialects import DIALECTS
from bookcast_ops.standin.websocket.exchange import Exchange, Faults
from bookcast_ops.standin.websocket.scripts import Simulation
from bookcast_ops.standin.websocket.server import Server

WATCHED: Final = {  # how many symbols the sim market has, and its rate
    "small": (2, 200),
    "large": (500, 10_000),
}

_START_SECONDS: Final = 30
_VENUE: Final = "coinbase"  # its stamps have microseconds


def measure_start_up() -> dict[str, float]:
    """Returns milliseconds. `python_ms` is a bare interpreter's start, included in all but `first_book_ms`."""
    figures = {
        "python_ms": _milliseconds(lambda: _python("-c", "pass")),
        "import_ms": _milliseconds(lambda: _python("-c", "import bookcast")),
        "help_ms": _milliseconds(lambda: _python("-m", "bookcast_ops", "--help")),
    }
    with ExitStack() as stack:
        addresses: list[str] = []

        def start(*arguments: str) -> None:
            addresses.append(stack.enter_context(NodeProcess(*arguments)).address)

        figures["handler_ms"] = _milliseconds(lambda: start("handler", "sim"))
        figures["relay_ms"] = _milliseconds(lambda: start("relay", "--upstream", addresses[0]))
        _await_book(addresses[1])  # not timed: this waits for the relay to load its feed
        figures["first_book_ms"] = _milliseconds(lambda: _await_book(addresses[1]))
    return figures


def measure_watch(size: str = "large", seconds: float = 2.0) -> dict[str, float]:
    """Lines per CPU second of `bookcast watch '*'` into a pipe, as text and as JSON."""
    count, rate = WATCHED[size]
    symbols = ["BTCUSD", *(f"S{number}" for number in range(1, count))]
    with (
        NodeProcess("handler", "sim", *symbols, "--rate", rate) as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
    ):
        _await_book(relay.address)
        return {
            "text_lines_per_s": _lines_per_second(seconds, "--relay", relay.address),
            "json_lines_per_s": _lines_per_second(seconds, "--relay", relay.address, "--json"),
        }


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
        _await_live(client, [f"{_VENUE}:{symbol}" for symbol in symbols])
        start_ns = time.time_ns() + 500_000_000
        while time.time_ns() < start_ns + seconds * 1e9:
            for event in client.poll(0.1):
                if isinstance(event, Book | Trade) and event.ts_event >= start_ns:
                    latencies.add(time.time_ns() - event.ts_event, 1)
    if None in (figures := latencies.figures()).values():
        raise Failure("no update came from the stand-in venue")
    return figures


def _lines_per_second(seconds: float, *options: str) -> float:
    command = [sys.executable, "-m", "bookcast_ops", "watch", "*", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as watch:

        def count_lines(duration: float) -> int:
            assert watch.stdout
            lines, until = 0, time.monotonic() + duration
            while data := watch.stdout.read(1 << 20):
                lines += data.count(b"\n")
                if time.monotonic() >= until:
                    return lines
            raise Failure("`bookcast watch` has ended")

        try:
            count_lines(0)
            count_lines(0.5)
            before = cpu_seconds(watch.pid)
            return count_lines(seconds) / (cpu_seconds(watch.pid) - before)
        finally:
            watch.kill()


def _await_book(relay: str) -> None:
    with Client(relay) as client:
        client.subscribe("sim:BTCUSD")
        _await_live(client, ["sim:BTCUSD"])


def _await_live(client: Client, names: list[str]) -> None:
    give_up = time.monotonic() + _START_SECONDS
    while waiting := [book for book in map(client.book, names) if book.state != "live"]:
        if time.monotonic() > give_up:
            raise Failure(f"no live book came: {waiting[0].reason}")
        client.poll(0.1)


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)


def _milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000
