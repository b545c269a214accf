"""The ports, on ZeroMQ. `listening` has the serving end."""

import os
import secrets
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any, Final

import zmq

from bookcast_core.auth.credentials import Credentials
from bookcast_core.freshness import MS
from bookcast_core.protocol.wire import MESSAGE_BYTES_MAX
from bookcast_core.transport.address import Address

DONTWAIT: Final = int(zmq.DONTWAIT)
_POLLIN: Final = int(zmq.POLLIN)
GOODBYE_LINGER_MS: Final = 100
_READ_BYTES: Final = 16 << 20  # One call of `receive` stops after the message that passes this.
_LOSSES: Final[dict[int, str]] = {zmq.EVENT_CLOSED: "is unreachable", zmq.EVENT_DISCONNECTED: "closed the connection"}
_HANDSHAKE_FAILURES: Final = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)

# A laptop that wakes must find its books old, so the clock has to count time spent suspended.
now_ns: Callable[[], int]
if sys.platform == "linux":
    now_ns = partial(time.clock_gettime_ns, time.CLOCK_BOOTTIME)
elif sys.platform == "darwin":
    now_ns = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
else:
    now_ns = time.monotonic_ns

Socket = zmq.Socket[bytes]


@cache
def process_context(pid: int) -> zmq.Context[Socket]:
    """One per process: a context does not survive a fork."""
    context: zmq.Context[Socket] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def open_socket(kind: int, address: Address | None = None, owned: list[Socket] | None = None) -> Socket:
    """The socket is put in `owned` at once, so that an exception cannot leave it with nobody to close it."""
    owned = [] if owned is None else owned
    owned.append(process_context(os.getpid()).socket(kind))
    opened = owned[-1]
    opened.linger = 0
    opened.ipv6 = address is not None and ":" in address.host
    return opened


def is_readable(source: Socket) -> bool:
    return bool(zmq.zmq_poll([(source, _POLLIN)], 0))  # pyzmq makes asking for EVENTS slower than this


class SocketLink:
    def __init__(self, network: "SocketNetwork", address: Address, topic: bytes | None) -> None:
        self.failure: str | None = None
        self.refused = False
        self._network = network
        self._open: list[Socket] = []
        network.links[self] = None
        self._socket = open_socket(zmq.DEALER if topic is None else zmq.SUB, address, self._open)
        self._socket.reconnect_ivl = 1 << 30  # This means never. With -1, a disconnect would discard unread messages.
        self._socket.maxmsgsize = MESSAGE_BYTES_MAX
        if topic is not None:
            self._socket.subscribe(topic)
        if credentials := network.credentials:
            self._socket.curve_serverkey = credentials.network_public_key.encode()
            self._socket.curve_publickey = credentials.public_key.encode()
            self._socket.curve_secretkey = credentials.secret_key.encode()
        endpoint = f"inproc://monitor-{secrets.token_hex(8)}"
        self._socket.monitor(endpoint, zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILURES)
        self._monitor = open_socket(zmq.PAIR, None, self._open)
        self._monitor.connect(endpoint)
        self._socket.connect(f"tcp://{address}")
        network.watched[self._socket] = network.watched[self._monitor] = None

    def send(self, message: bytes) -> None:
        try:
            if len(self._open) == 2:
                self._socket.send(message, DONTWAIT)
        except zmq.Again:
            self.failure = self.failure or "has stopped reading"

    def receive(self, limit: int) -> list[bytes]:
        messages: list[bytes] = []
        source, room = self._socket, _READ_BYTES
        while len(messages) < limit and room > 0 and is_readable(source):
            messages.append(message := source.recv(DONTWAIT))
            room -= len(message)
        # The socket is asked again, as a peer's last words may have come since.
        if not messages and is_readable(self._monitor) and not is_readable(source):
            event = int.from_bytes(self._monitor.recv_multipart()[0][:2], sys.byteorder)
            if not self.refused:
                self.failure, self.refused = _LOSSES.get(event) or self._refusal(event), event not in _LOSSES
        return messages

    def _refusal(self, event: int) -> str:
        """A failed handshake carries no words, and often not even a kind."""
        if self._network.credentials is None:
            return "broke off the handshake: it needs a key, or is not a Bookcast node's address"
        if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            return "refused the key: it is not in the grants, or has been revoked"
        return "broke off the handshake: the key is for another network, or the node takes no keys"

    def close(self, *, inherited: bool = False) -> None:
        """If an exception cuts it short, calling it again finishes the job.

        An `inherited` link is the parent process's. pyzmq knows not to close those, and nothing else may touch them.
        """
        if len(self._open) == 2 and not (inherited or self._open[1].closed):
            self._socket.monitor(None, 0)
        while self._open:
            self._network.watched.pop(self._open[-1], None)
            self._open[-1].close(0 if self.failure or len(self._open) == 2 else GOODBYE_LINGER_MS)
            self._open.pop()
        self._network.links.pop(self, None)


class SocketNetwork:
    """One thread's sockets, and the wait for any of them."""

    def __init__(self, credentials: Credentials | None = None) -> None:
        self.credentials = credentials
        self.watched: dict[Socket, None] = {}
        self.links: dict[SocketLink, None] = {}
        self.wake_descriptors: list[int] = []  # descriptors by which another thread ends a wait
        self.now_ns = now_ns

    def dial(self, address: Address) -> SocketLink:
        return SocketLink(self, address, None)

    def follow(self, address: Address, topic: bytes) -> SocketLink:
        return SocketLink(self, address, topic)

    def close_links(self, *, inherited: bool = False) -> None:
        for link in list(self.links):
            link.close(inherited=inherited)

    def wait(self, until_ns: int) -> list[Any]:
        """Returns the sockets and descriptors that have input."""
        timeout_ms = min(-((now_ns() - until_ns) // MS), 60_000)
        if timeout_ms <= 0:
            return []
        sources: list[Any] = [*self.watched, *self.wake_descriptors]
        if not sources:
            time.sleep(timeout_ms / 1000)
            return []
        return [source for source, _ in zmq.zmq_poll([(source, _POLLIN) for source in sources], timeout_ms)]

    def descriptors(self) -> list[int] | None:
        """What another event loop should wait on, or None if there is input already.

        ZeroMQ's descriptors signal an edge, so ask again after every use of a socket.
        """
        if any(is_readable(watched) for watched in self.watched):
            return None
        return [watched.fileno() for watched in self.watched]


def flush_and_close_all() -> None:
    """Lets the last messages leave before the process exits."""
    with suppress(zmq.ZMQError):
        process_context(os.getpid()).destroy(GOODBYE_LINGER_MS)
    process_context.cache_clear()
