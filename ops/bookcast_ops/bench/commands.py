"""How soon the commands start, and how much `bookcast watch` can print."""

import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Final

from bookcast import Client
from bookcast_ops import Failure
from bookcast_ops.bench.handler import cpu_seconds
from bookcast_ops.runtime.processes import NodeProcess

WATCHED: Final = {  # how many symbols the sim market has, and its rate
    "small": (2, 200),
    "large": (500, 10_000),
}

_START_SECONDS: Final = 30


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
    give_up = time.monotonic() + _START_SECONDS
    with Client(relay) as client:
        client.subscribe("sim:BTCUSD")
        while (book := client.book("sim:BTCUSD")).state != "live":
            if time.monotonic() > give_up:
                raise Failure(f"no live book came: {book.reason}")
            client.poll(0.1)


def _python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL, check=True)


def _milliseconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000
