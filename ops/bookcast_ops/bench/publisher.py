"""Bookcast's open-loop publisher: a real handler, whose source plays prepared ticks."""

import itertools
import time
from multiprocessing.connection import Connection
from typing import Any

from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_handler.publish.node import REQUEST_BYTES_MAX, Handler
from bookcast_handler.publish.publication import Publication
from bookcast_ops.bench.results import Latencies
from bookcast_ops.bench.workload import TICK_NS, Ticks, Workload
from bookcast_ops.runtime.runner import new_id


class Prepared:
    name = "bench"
    kind = "sim"

    def __init__(self, workload: Workload, ticks: Ticks) -> None:
        self.start_ns = FAR_FUTURE
        self._workload = workload
        self._ticks = ticks
        self._played = 0
        self._lateness = Latencies()

    def start(self, publication: Publication, now_ns: int) -> None:
        self._workload.open_books(publication)
        self._publication = publication

    def step(self, now_ns: int) -> int:
        while self._played < len(self._ticks):
            due_ns = self.start_ns + self._played * TICK_NS
            if due_ns > now_ns:
                return due_ns
            self._publication.outbox.records += self._ticks[self._played]
            self._publication.writers.clear()  # their books are now out of date; the ticks carry the digests
            self._lateness.add(now_ns - due_ns, 1)
            self._played += 1
        return FAR_FUTURE

    def status(self) -> dict[str, Any]:
        return {"late_p99_ms": self._lateness.percentile_ms(0.99)}


def play(workload: Workload, ticks: Ticks | None, listen_config: ListenConfig, parent: Connection) -> None:
    """Sends the parent its address, takes the start time, and plays `ticks`, or prepares its own if they are None."""
    source, network = Prepared(workload, ticks or workload.prepare()), SocketNetwork()
    listener = SocketListener(network, listen_config, REQUEST_BYTES_MAX)
    handler = Handler(network, listener, source, new_id(), log_bytes=64 << 20)
    parent.send(str(listener.address))
    while not parent.poll():
        network.wait(handler.turn())
    source.start_ns = parent.recv()
    for turn in itertools.count():
        # Not `network.wait`: it counts whole milliseconds, and would play each tick half of one late.
        time.sleep(min(max(handler.turn() - network.now_ns(), 0), TICK_NS) / SECOND)
        if turn % 64 == 0 and parent.poll():
            return
