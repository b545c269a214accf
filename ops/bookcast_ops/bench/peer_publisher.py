"""A peer's open-loop publisher, in a process of its own. It plays bytes that are already framed."""

import select
import socket
import ssl
import time
from multiprocessing.connection import Connection
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops.bench.brokers import Broker, Redis
from bookcast_ops.bench.results import Latencies
from bookcast_ops.bench.workload import TICK_NS

_UNANSWERED_MAX: Final = 2


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def write(self, data: bytes, *, last: bool) -> None:
        if data:
            self._connection.sendall(data)


class _PipelinedLine(_Line):
    """Redis reads one TLS record from a connection in each turn of its loop, however small it is.

    So ticks are gathered into one record while earlier ones are unanswered, as a pipelining client does.
    """

    _held = b""
    _unanswered = 0

    def write(self, data: bytes, *, last: bool) -> None:
        self._held += data
        if select.select([self._connection], [], [], 0)[0]:
            self._unanswered -= self._connection.recv(4096).count(b"\n")
        if self._held and (last or self._unanswered < _UNANSWERED_MAX):
            self._connection.sendall(self._held + Redis.ASK_FOR_ANSWER)
            self._held, self._unanswered = b"", self._unanswered + 1


def trusting(authority: str | None) -> ssl.SSLContext | None:
    return ssl.create_default_context(cadata=authority) if authority else None


def publish(
    broker: Broker, inlet: Address, authority: str | None, writes: list[list[bytes]], parent: Connection
) -> None:
    """Says when it is connected, takes the start time, plays every tick, and sends back how late it was."""
    tls, lateness, free_ns = trusting(authority), Latencies(), 0
    kind = _PipelinedLine if tls and isinstance(broker, Redis) else _Line
    lines = [kind(broker.connect(inlet, tls, None)) for _ in writes[0]]
    parent.send(None)
    start_ns = parent.recv()
    for tick, parts in enumerate(writes):
        due_ns = start_ns + tick * TICK_NS
        if (early_ns := due_ns - now_ns()) > 0:
            time.sleep(early_ns / SECOND)
        lateness.add(now_ns() - max(due_ns, free_ns), 1)  # time in a blocked write is the server's
        for line, part in zip(lines, parts):
            line.write(part, last=tick == len(writes) - 1)
        free_ns = now_ns()
    parent.send(lateness.percentile_ms(0.99))
    parent.recv()  # closing now could reset the connections, with ticks unread
