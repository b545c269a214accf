"""The interface of a server under test, and the division of cores between it and the load."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Final, Protocol, TypeVar

from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.transport.address import Address
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.sinks import Sink
from bookcast_ops.runtime.runner import raise_descriptor_limit

LOOPBACK: Final = Address("127.0.0.1", 0)

S = TypeVar("S", bound=Sink)


@dataclass(frozen=True)
class Server:
    name: str = "bookcast"
    batched: bool = False  # a peer gets one message per instrument per tick, not one per update
    encrypted: bool = False
    tiers: int = 1  # relays in a chain, all on the one core

    def __str__(self) -> str:
        name = {"bookcast": "Bookcast", "redis": "Redis", "nats": "NATS", "xpub": "XPUB"}[self.name]
        cipher = "CURVE" if self.name == "bookcast" else "TLS"
        notes = ["batched"] * self.batched + [cipher] * self.encrypted + [f"{self.tiers} tiers"] * (self.tiers > 1)
        return ", ".join([name, *notes])


class Driver(Protocol[S]):
    """A running server with its publisher."""

    address: Address
    pids: list[int]  # the server's processes; the last one serves the sessions

    def sink(self, ranks: list[int], spec: SubscriptionSpec) -> S: ...

    def start(self, start_ns: int) -> None: ...

    def figures(self) -> dict[str, Any]:
        """Returns the figures that only this driver knows, which must include `publisher_late_p99_ms`."""

    def check(self, sinks: dict[S, int], end_ns: int, tally: Tally) -> None:
        """`sinks` maps each sink to the updates that it was due. Raises `Failure` if any got wrong data."""


class Cores:
    """Reserves the first core for the server. A thread or child inherits the cores that are set when it starts."""

    def __init__(self, stack: ExitStack) -> None:
        """Sets this process up to generate load, until `stack` is closed."""
        raise_descriptor_limit()
        gc.disable()  # a collection over the tape would stall the sinks
        stack.callback(gc.enable)
        self._all = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self.for_load = max(1, len(self._all) - 1)
        _pin(self._all[1:])
        stack.callback(_pin, self._all)

    @contextmanager
    def of_server(self) -> Iterator[None]:
        _pin(self._all[:1])
        try:
            yield
        finally:
            _pin(self._all[1:])


def _pin(cores: list[int]) -> None:
    if cores and sys.platform == "linux":
        os.sched_setaffinity(0, cores)
