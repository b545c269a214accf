"""Bookcast under test: a real handler, and one relay or a chain of them."""

import io
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import zmq

from bookcast_core.auth.credentials import Credentials
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig
from bookcast_core.transport.sockets import Socket
from bookcast_ops.bench.driver import LOOPBACK, Cores, Server
from bookcast_ops.bench.publisher import play
from bookcast_ops.bench.relay_check import RelayCheck
from bookcast_ops.bench.relay_sinks import CurveSink, RelaySink
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.workload import Workload, record_tape
from bookcast_ops.commands import keys
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess, child


class Relays:
    def __init__(self, stack: ExitStack, cores: Cores, workload: Workload, server: Server, sessions: int) -> None:
        self.pids: list[int] = []
        self._workload = workload
        self._tape = record_tape(workload)
        self._key: Credentials | None = None
        listen_config = self._secure(stack) if server.encrypted else ListenConfig(LOOPBACK)
        self._pipe, _ = stack.enter_context(child(play, workload, self._tape.ticks, listen_config))
        self.address = self._handler = Address.parse(self._pipe.recv())
        security = ["--key", listen_config.key, "--grants", listen_config.grants] if server.encrypted else []
        options = ["--max-sessions", 2 * sessions + 2, *security]
        for _ in range(server.tiers):
            with cores.of_server():
                relay = stack.enter_context(NodeProcess("relay", "--upstream", self.address, *options))
            self.address = Address.parse(relay.address)
            self.pids.append(relay.process.pid)

    def sink(self, ranks: list[int], spec: SubscriptionSpec) -> RelaySink:
        patterns = ["*"] if self._workload.everything else [self._workload.name(rank) for rank in ranks]
        if self._key is None:
            return RelaySink(ranks, self.address, patterns, spec)
        sink = CurveSink(ranks, self.address, patterns, spec)
        sink.context, sink.key = self._context, self._key
        return sink

    def start(self, start_ns: int) -> None:
        self._pipe.send(start_ns)

    def figures(self) -> dict[str, Any]:
        figures = {"publisher_late_p99_ms": probe.status(self._handler)["counters"]["late_p99_ms"]}
        with suppress(probe.Silent):  # an overloaded relay may not answer; the other figures show that
            status = probe.status(self.address)
            figures["relay_log_mb"] = round(status["log_bytes"] / 1e6, 1)
            figures["conflations"] = status["counters"]["conflations"]
        return figures

    def check(self, sinks: dict[RelaySink, int], end_ns: int, tally: Tally) -> None:
        check = RelayCheck(self._tape, tally)
        for sink, due in sinks.items():
            if sink.sampled:
                check.sampled(sink.ranks, sink.kept)
            elif sink.is_done(end_ns):
                check.unsampled(due, sink.kept)

    def _secure(self, stack: ExitStack) -> ListenConfig:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        with redirect_stdout(io.StringIO()):
            for words in (["init"], ["new", "node", "--node"], ["new", "crowd", "--allow", "bench:*", "--admin"]):
                keys.command.main([*words, "--dir", str(folder)], standalone_mode=False)
        self._key = Credentials.load(folder / "crowd.key")
        stack.callback(probe.KEY.reset, probe.KEY.set(self._key))
        self._context: zmq.Context[Socket] = zmq.Context(io_threads=2)
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        stack.callback(self._context.destroy, 0)
        return ListenConfig(LOOPBACK, key=folder / "node.key", grants=folder / "grants.toml")
