"""A node's ROUTER and PUB."""

import ctypes
import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

import zmq

from bookcast_core.auth.authenticator import Authenticator
from bookcast_core.auth.credentials import PUBLIC_KEY_CHARACTERS, Credentials
from bookcast_core.auth.grants import EVERYTHING, Grant
from bookcast_core.transport import sockets
from bookcast_core.transport.address import Address
from bookcast_core.transport.disconnects import DisconnectCounter
from bookcast_core.transport.queues import STREAM_SLOTS, UNCOUNTED_BYTES, ReplyQueues, StreamQueues

_MORE: Final = int(zmq.DONTWAIT | zmq.SNDMORE)
_CACHE_BYTES: Final = 512 << 10
_REQUEST_BYTES_PER_TURN: Final = 512 << 10
_REQUESTS_QUEUED: Final = 8  # A peer's further requests wait in its own buffers.
_REQUEST_BYTES_READ: Final = 16 << 20  # A request up to this size is told that it is too large. ZeroMQ cuts off more.
_REPLIES_QUEUED: Final = 4096  # This is more than any session's window lets out.
# A connection that takes no bytes for so long is cut, which frees its queue.
_STREAM_STALL_MS: Final = 10_000
_REPLY_STALL_MS: Final = 150_000
_REQUESTS: Final = "requests"
_STREAM: Final = "stream"


class ListenError(Exception):
    """An address cannot be listened on."""


@dataclass(frozen=True)
class ListenConfig:
    """Where a node listens, and whom it lets in."""

    listen: Address
    stream_port: int | None = None  # None for the next one up
    advertise: Address | None = None
    key: Path | None = None
    grants: Path | None = None
    insecure: bool = False


class SocketListener:
    """With keys, a peer is its routing id and its public key together, so no message can pass for another's."""

    def __init__(self, network: sockets.SocketNetwork, config: ListenConfig, request_bytes_max: int) -> None:
        """It gives `network` the node's credentials, for its own upstreams."""
        self.authenticator: Authenticator | None = None
        self.more_facts: Callable[[], dict[str, Any]] = dict
        self._bound = resolve(config.listen)
        if config.key and config.grants:
            network.credentials = Credentials.load(config.key)
            self.authenticator = Authenticator(network.credentials, config.grants)
            self.authenticator.open(sockets.process_context(os.getpid()), _REQUESTS, _STREAM)
        elif config.key or config.grants:
            raise ListenError("a node needs both a key and grants (--key and --grants), or neither")
        elif not (config.insecure or ipaddress.ip_address(self._bound.host).is_loopback):
            raise ListenError(
                f"will not listen on {config.listen} with no keys, as anyone who reaches it could read and stop it:"
                " give --key and --grants (see `bookcast keys`), or --insecure"
            )
        self._routing_id = slice(-PUBLIC_KEY_CHARACTERS if self.authenticator else None)
        # Routing ids count up from C's rand(), and a peer that picks the next one aborts the process.
        ctypes.CDLL(None).srand(secrets.randbits(31))
        self._request_bytes_max = request_bytes_max
        read_max = max(_REQUEST_BYTES_READ, 2 * request_bytes_max)
        self._router = self._open(zmq.ROUTER, _REQUESTS, read_max, _REPLIES_QUEUED, _REPLY_STALL_MS)
        self._router.router_mandatory = True
        self._router.rcvhwm = _REQUESTS_QUEUED
        self._disconnects = DisconnectCounter(self._router)
        self._reply_queues, self._stream_queues = ReplyQueues(), StreamQueues()
        self._stream = self._open_stream()
        self._send = partial(zmq.backend.Socket.send, self._router)
        self._unwritten_bytes = 0
        try:
            port = _bind(self._router, self._bound, "")
            stream_port = config.listen.port and port + 1 if config.stream_port is None else config.stream_port
            which = " (the stream port, by default the next one up)"
            stream_port = _bind(self._stream, self._bound._replace(port=stream_port), which)
        except ListenError:
            self.close()
            raise
        everywhere = ipaddress.ip_address(self._bound.host).is_unspecified
        self.address = config.advertise or Address(socket.gethostname() if everywhere else config.listen.host, port)
        self.bound = config.listen._replace(port=port)
        self.stream_ports = stream_port, stream_port + self.address.port - port
        network.watched[self._router] = None

    @property
    def grants_version(self) -> int:
        return self.authenticator.version if self.authenticator else 0

    def grant(self, peer: bytes) -> Grant | None:
        if self.authenticator is None:
            return EVERYTHING
        return self.authenticator.grants.get(peer[-PUBLIC_KEY_CHARACTERS:].decode())

    def facts(self) -> dict[str, Any]:
        auth = self.authenticator
        facts: dict[str, Any] = {"grants_digest": auth and auth.digest, "keys_refused": auth.refused if auth else 0}
        facts["grants_problem"] = auth and auth.alert
        facts["counters"] = {
            "follower_cuts": auth.follower_cuts if auth else 0,
            "disconnects": self._disconnects.total,
            "disconnects_unheard": self._disconnects.unheard,
            "follower_stalls": self._stream_queues.stalls,
            "sends_refused": self._reply_queues.refused,
        }
        return facts | {"alerts": [auth.alert] if auth and auth.alert else []} | self.more_facts()

    def receive(self, limit: int) -> list[tuple[bytes, bytes]]:
        """A request over the limit is cut to one byte more than it, for the node to refuse."""
        router, kept = self._router, self._request_bytes_max + 1
        if self.authenticator and self.authenticator.refresh(sockets.now_ns()):
            self._cut_followers()
        received: list[tuple[bytes, bytes]] = []
        frames: list[zmq.Frame] = []
        room = _REQUEST_BYTES_PER_TURN
        while len(received) < limit and room > 0 and sockets.is_readable(router):
            peer, frame = router.recv(sockets.DONTWAIT), router.recv(sockets.DONTWAIT, False)
            message = frame.bytes if len(frame) < kept else frame.buffer[:kept].tobytes()
            room -= len(frame)
            frames.append(frame)
            if self.authenticator:
                peer += str(frame.get("User-Id")).encode()
            while frame.more:
                frame = router.recv(sockets.DONTWAIT, False)
                message = b""  # A message of several frames is malformed, and an empty one is refused as such.
            received.append((peer, message))
        self._disconnects.note(frames)
        return received

    def send(self, peer: bytes, parts: Sequence[bytes]) -> bool:
        message = b"".join(parts)
        frame = message if len(message) <= UNCOUNTED_BYTES else self._reply_queues.admit(peer, message)
        if frame is None:
            return False
        try:
            self._send(peer[self._routing_id], _MORE)
        except zmq.ZMQError:
            return False
        self._send(frame, sockets.DONTWAIT)
        self._unwritten_bytes += len(message)
        if self._unwritten_bytes > _CACHE_BYTES:  # let ZeroMQ's thread write them while they are still in the cache
            self._unwritten_bytes = 0
            os.sched_yield()
        return True

    def publish(self, message: bytes) -> None:
        self._stream_queues.publish(self._stream, message)

    def close(self) -> None:
        self._disconnects.close()
        self._router.close(sockets.GOODBYE_LINGER_MS)
        self._stream.close(sockets.GOODBYE_LINGER_MS)
        if self.authenticator:
            self.authenticator.close()

    def _open(self, kind: int, domain: str, message_bytes_max: int, queued_max: int, stall_ms: int) -> sockets.Socket:
        opened = sockets.open_socket(kind, self._bound)
        opened.zap_domain = domain.encode()  # Without a domain, any bytes at all pass for an old ZeroMQ peer.
        opened.maxmsgsize, opened.sndhwm, opened.backlog = message_bytes_max, queued_max, 8192
        opened.tcp_maxrt = stall_ms
        if self.authenticator:
            opened.curve_secretkey, opened.curve_server = self.authenticator.secret_key, True
        return opened

    def _open_stream(self) -> sockets.Socket:
        return self._open(zmq.PUB, _STREAM, 1024, STREAM_SLOTS, _STREAM_STALL_MS)

    def _cut_followers(self) -> None:
        """No call closes one peer of a PUB. Those still allowed come straight back, and replay what they missed."""
        self._stream.close(0)
        self._stream = self._open_stream()
        for attempts_left in reversed(range(1000)):
            try:
                _bind(self._stream, self._bound._replace(port=self.stream_ports[0]), "")
                return
            except ListenError:  # ZeroMQ's thread has yet to let go of the port
                if not attempts_left:
                    raise
                time.sleep(0.002)


def resolve(address: Address) -> Address:
    """ZeroMQ binds to numbers, not names."""
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        host = socket.getaddrinfo("0.0.0.0" if address.host == "*" else address.host, None, family)[0][4][0]
    except (OSError, UnicodeError) as error:
        raise ListenError(f"cannot listen on {address}: {error}") from None
    return address._replace(host=str(host))


def _bind(listening: sockets.Socket, address: Address, which: str) -> int:
    """Returns the port."""
    try:
        listening.bind(f"tcp://{address}")
    except zmq.ZMQError as error:
        cause = "the port is already in use" if error.errno == zmq.EADDRINUSE else zmq.strerror(error.errno or 0)
        raise ListenError(f"cannot listen on {address}{which}: {cause}") from None
    return int(listening.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
