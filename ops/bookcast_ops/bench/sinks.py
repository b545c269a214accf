"""The benchmark's sessions: plain sockets that one loop drains into one buffer, the same for every server."""

import heapq
import itertools
import os
import selectors
import socket
import ssl
from collections.abc import Callable
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns

_BUFFER: Final = memoryview(bytearray(4 << 20))
_CONNECT_SECONDS: Final = 30
_TLS_RECORDS_PER_READ: Final = 256
_ROUND_NS_PER_SINK: Final = 20_000
_ROUND_NS_MIN: Final = 2 * MS
_ROUND_NS_MAX: Final = 25 * MS
_CHECK_NS: Final = 20 * MS
_READS_PER_PAUSE: Final = 16


def dial(address: Address) -> socket.socket:
    connection = socket.create_connection(address, _CONNECT_SECONDS)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


class Sink:
    """One session. A subclass opens it and says what to do with its bytes."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = ranks
        self.sampled = False  # keep everything, to be decoded afterwards
        self.kept: list[tuple[int, bytes]] = []  # each piece of data, with the time that it was read
        self.received = 0  # bytes
        self.ended: str | None = None  # why the server let it go
        self.due_ns = FAR_FUTURE  # when to read it even if nothing has come
        self.socket: socket.socket

    def open(self) -> int:
        """Returns the descriptor to wait on."""
        raise NotImplementedError

    def take(self, data: memoryview) -> None:
        raise NotImplementedError

    def is_ready(self) -> bool:
        """Whether the session is subscribed, and so will get all that is published from now on."""
        raise NotImplementedError

    def is_done(self, end_ns: int) -> bool:
        """Whether the session has received the feed up to `end_ns`."""
        raise NotImplementedError

    def read(self) -> None:
        try:
            for _ in range(_TLS_RECORDS_PER_READ if type(self.socket) is ssl.SSLSocket else 1):
                size = self.socket.recv_into(_BUFFER)
                if not size:
                    raise ConnectionError("the server closed the connection")
                self.received += size
                self.take(_BUFFER[:size])
        except (BlockingIOError, ssl.SSLWantReadError):
            pass
        except OSError as error:
            self.ended = self.ended or str(error)

    def close(self) -> None:
        self.socket.close()


class Sinks:
    """Reads the timed sinks at once, as their own hosts would, and the rest in rounds, which is cheaper."""

    def __init__(self) -> None:
        self._sampled = selectors.DefaultSelector()
        self._rest = selectors.DefaultSelector()
        self._opened: set[Sink] = set()
        self._reading: dict[Sink, int] = {}  # with its descriptor
        self._timers: list[tuple[int, int, Callable[[], None]]] = []
        self._order = itertools.count()  # timers that are due together run in the order that they were set

    def connect(self, sink: Sink) -> None:
        descriptor = self._reading[sink] = sink.open()
        self._opened.add(sink)
        (self._sampled if sink.sampled else self._rest).register(descriptor, selectors.EVENT_READ, sink)

    def stop_reading(self, sink: Sink) -> None:
        if sink in self._reading:
            (self._sampled if sink.sampled else self._rest).unregister(self._reading.pop(sink))

    def reconnect(self, sink: Sink) -> None:
        self.stop_reading(sink)
        sink.close()
        self.connect(sink)

    def at(self, due_ns: int, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (due_ns, next(self._order), action))

    def run(self, until_ns: int, done: Callable[[], bool] = lambda: False) -> None:
        period_ns = min(max(len(self._reading) * _ROUND_NS_PER_SINK, _ROUND_NS_MIN), _ROUND_NS_MAX)
        check_ns = round_ns = 0
        while (time_ns := now_ns()) < until_ns:
            while self._timers and self._timers[0][0] <= time_ns:
                heapq.heappop(self._timers)[2]()
                self._read_sampled(0)
            if time_ns >= check_ns:
                check_ns = time_ns + _CHECK_NS
                if done():
                    return
                self._read_all([sink for sink in self._reading if sink.due_ns <= time_ns])
            if time_ns >= round_ns:
                round_ns = time_ns + period_ns
                self._read_all([key.data for key, _ in self._rest.select(0)])
            self._read_sampled(min(round_ns, self._timers[0][0] if self._timers else until_ns) - now_ns())

    def close(self) -> None:
        self._sampled.close()
        self._rest.close()
        for sink in self._opened:
            sink.close()

    def _read_all(self, sinks: list[Sink]) -> None:
        for count, sink in enumerate(sinks, 1):
            self._read(sink)
            if count % _READS_PER_PAUSE == 0:
                os.sched_yield()  # let the publisher run, as it may share this core
                self._read_sampled(0)

    def _read_sampled(self, wait_ns: int) -> None:
        for key, _ in self._sampled.select(wait_ns / SECOND):
            self._read(key.data)

    def _read(self, sink: Sink) -> None:
        sink.read()
        if sink.ended:
            self.stop_reading(sink)
