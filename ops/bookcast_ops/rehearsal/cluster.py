"""Two sim handlers on one market, and two relays that follow either."""

import signal
import time
from contextlib import ExitStack
from typing import Any

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed
from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess

HANDLERS = ("handler-a", "handler-b")
RELAYS = ("relay-a", "relay-b")


class Cluster:
    def __init__(self, stack: ExitStack, market: list[object], relay_options: list[object]) -> None:
        """Starts the nodes, which run until `stack` is closed."""
        self.nodes: dict[str, NodeProcess] = {}
        self.addresses: dict[str, str] = {}
        self._market = market
        self._relay_options = relay_options
        self._stack = stack
        self.start(*HANDLERS)
        self.start(*RELAYS)

    def start(self, *names: str) -> None:
        """Starts nodes and waits until they are healthy. One that has run before comes back on its old address."""
        for name in names:
            listen = ["--listen", self.addresses[name], "--stream-port", 0] if name in self.addresses else []
            if name in HANDLERS:
                arguments = ["handler", "sim", *self._market]
            else:
                upstreams = [f"--upstream={self.addresses[each]}" for each in HANDLERS]
                arguments = ["relay", *self._relay_options, *upstreams]
            self.nodes[name] = self._stack.enter_context(NodeProcess(*arguments, *listen))
        for name in names:
            self.addresses[name] = self.nodes[name].address
        for name in names:
            self._await_health(name)

    def replace_market(self, market: list[object]) -> None:
        """Restarts both handlers on a new market, and starts any relay that is not running."""
        self._market = market
        for name in filter(self.is_running, HANDLERS):
            self.send(name, signal.SIGKILL)
        self.start(*HANDLERS)
        self.start(*(name for name in RELAYS if not self.is_running(name)))

    def send(self, name: str, number: signal.Signals) -> float:
        """Sends a signal to a node, and returns the time at which it was sent."""
        self.nodes[name].process.send_signal(number)
        sent = time.monotonic()
        if number is signal.SIGKILL:
            self.nodes[name].wait()
        return sent

    def drain(self, name: str) -> None:
        deadline = time.monotonic() + 10
        while refusal := probe.drain(self._address(name), force=False):
            if time.monotonic() > deadline:
                raise Failure(f"{name} was not drained: {refusal}")
            time.sleep(0.1)
        self.nodes[name].wait()

    def status(self, name: str) -> dict[str, Any]:
        return probe.status(self._address(name))

    def primary(self, relay: str = RELAYS[0]) -> str:
        """Returns the name of the handler that a relay is following."""
        epoch = self.status(relay)["feeds"][0]["epoch"]
        return next(name for name in HANDLERS if self.is_running(name) and self.status(name)["node"] == epoch)

    def is_running(self, name: str) -> bool:
        return self.nodes[name].process.poll() is None

    def feed(self, name: str) -> Feed[Replica]:
        return probe.load_feeds(self._address(name))["sim"]

    def _address(self, name: str) -> Address:
        return Address.parse(self.addresses[name])

    def _await_health(self, name: str) -> None:
        deadline = time.monotonic() + 120
        while not any(not feed["stale"] and not feed["fault"] for feed in self.status(name)["feeds"]):
            if time.monotonic() > deadline:
                raise Failure(f"{name} has no sound feed")
            time.sleep(0.05)
