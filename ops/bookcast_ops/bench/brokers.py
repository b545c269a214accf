"""How to start and configure each peer broker, and its wire protocol. An instrument's topic is its rank."""

import os
import re
import shutil
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Final, NamedTuple

import zmq

from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.bench import zmtp
from bookcast_ops.bench.driver import LOOPBACK
from bookcast_ops.bench.sinks import dial
from bookcast_ops.runtime.processes import child
from bookcast_ops.runtime.runner import tune_process

_START_SECONDS: Final = 30
_CLIENTS_MAX: Final = 25_000

Exchange = list[tuple[bytes, bytes]]  # what to send, and the bytes to await before going on


def _array(*words: bytes) -> bytes:
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


class Running(NamedTuple):
    address: Address  # for subscribers
    inlet: Address  # for publishers
    pid: int


class Broker:
    """`with Nats().serve() as running` gives a server on a free loopback port."""

    chatter = b""  # bytes that the server may insert once into a subscriber's stream
    _IN_CLEAR = 0  # how many steps of an opening come before TLS
    _HEAD: re.Pattern[bytes]  # matches a delivery's header, and captures its topic and payload length

    def serve(self, certificate: Path | None = None) -> AbstractContextManager[Running]:
        """`certificate` turns TLS on. It is a PEM file that holds the key too."""
        raise NotImplementedError

    def connect(self, address: Address, tls: ssl.SSLContext | None, ranks: list[int] | None) -> socket.socket:
        """Connects a subscriber to `ranks`, or a publisher if `ranks` is None."""
        try:
            connection = dial(address)
            port = connection.getsockname()[1]
            opening = self.publisher_opening() if ranks is None else self.subscriber_opening(ranks, port)
            _exchange(connection, opening[: self._IN_CLEAR])
            if tls:
                connection = tls.wrap_socket(connection, server_hostname=address.host)
            _exchange(connection, opening[self._IN_CLEAR :])
        except OSError as error:
            raise Failure(f"cannot connect to the server at {address}: {error}") from None
        return connection

    def connections(self, share: float) -> int:
        """Returns how many connections the publisher should use when each session gets `share` of the feed."""
        return 1

    def publisher_opening(self) -> Exchange:
        raise NotImplementedError

    def subscriber_opening(self, ranks: list[int], port: int) -> Exchange:
        """Once this exchange is over, the subscriptions are in force. `port` is the subscriber's own."""
        raise NotImplementedError

    def published(self, rank: int, payload: bytes) -> bytes:
        raise NotImplementedError

    def delivered(self, rank: int, payload: bytes) -> bytes:
        raise NotImplementedError

    def parse(self, stream: bytes) -> Iterator[tuple[int, bytes, int]]:
        """Yields each complete delivery's rank, payload and end offset."""
        end = 0
        while head := self._HEAD.match(stream, end):
            end = head.end() + int(head[2]) + 2
            if end > len(stream):
                return
            yield int(head[1], 16), stream[head.end() : end - 2], end


class Redis(Broker):
    ASK_FOR_ANSWER = _array(b"CLIENT", b"REPLY", b"ON") + _array(b"CLIENT", b"REPLY", b"OFF")  # Redis answers +OK
    _HEAD = re.compile(rb"\*3\r\n\$7\r\nmessage\r\n\$\d+\r\n([0-9a-f]+)\r\n\$(\d+)\r\n")

    def serve(self, certificate: Path | None = None) -> AbstractContextManager[Running]:
        address = _free_address()
        settings = f"""
            bind {address.host}
            port {0 if certificate else address.port}
            save ""
            appendonly no
            maxclients {_CLIENTS_MAX}
            tcp-backlog 4096
            client-output-buffer-limit pubsub 0 0 0
            slowlog-log-slower-than -1
            dynamic-hz no
            loglevel warning
        """
        if certificate:
            settings += f"""
                tls-port {address.port}
                tls-cert-file "{certificate}"
                tls-key-file "{certificate}"
                tls-auth-clients no
                tls-ciphersuites TLS_AES_128_GCM_SHA256
                tls-prefer-server-ciphers yes
            """
        return _daemon(["redis-server"], settings, address, {})

    def connections(self, share: float) -> int:
        """Redis reads 16 kB a connection and then writes to all subscribers. It is fastest at about 24 kB a write."""
        return min(round(1.5 / share), 16)

    def publisher_opening(self) -> Exchange:
        return [(_array(b"PING") + _array(b"CLIENT", b"REPLY", b"OFF"), b"PONG\r\n")]

    def subscriber_opening(self, ranks: list[int], port: int) -> Exchange:
        subscribe = _array(b"SUBSCRIBE", *(b"%x" % rank for rank in ranks))
        return [(subscribe + _array(b"PING"), b"pong\r\n$0\r\n\r\n")]

    def published(self, rank: int, payload: bytes) -> bytes:
        topic = b"%x" % rank
        return b"*3\r\n$7\r\nPUBLISH\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n" % (len(topic), topic, len(payload), payload)

    def delivered(self, rank: int, payload: bytes) -> bytes:
        return self.published(rank, payload).replace(b"PUBLISH", b"message", 1)


class Nats(Broker):
    chatter = b"PING\r\n"  # NATS pings about 2 s after a client connects, whatever its ping interval
    _HEAD = re.compile(rb"(?:PING\r\n)?MSG ([0-9a-f]+) \1 (\d+)\r\n")
    _IN_CLEAR = 1
    _CONNECT = b'CONNECT {"verbose":false,"pedantic":false}\r\n'

    def serve(self, certificate: Path | None = None) -> AbstractContextManager[Running]:
        address = _free_address()
        settings = f"""
            listen: "{address}"
            max_connections: {_CLIENTS_MAX}
            max_payload: 8MB
            max_pending: 1GB
            write_deadline: "60s"
            ping_interval: "24h"
        """
        if certificate:
            settings += f'tls {{ cert_file: "{certificate}", key_file: "{certificate}", timeout: 30 }}\n'
        return _daemon(["nats-server", "-c"], settings, address, {"GOMAXPROCS": "1", "GOGC": "400"})

    def publisher_opening(self) -> Exchange:
        return self.subscriber_opening([], 0)

    def subscriber_opening(self, ranks: list[int], port: int) -> Exchange:
        subscribe = b"".join(b"SUB %x %x\r\n" % (rank, rank) for rank in ranks)
        return [(b"", b"\r\n"), (self._CONNECT + subscribe + b"PING\r\n", b"PONG\r\n")]

    def published(self, rank: int, payload: bytes) -> bytes:
        return b"PUB %x %d\r\n%b\r\n" % (rank, len(payload), payload)

    def delivered(self, rank: int, payload: bytes) -> bytes:
        return b"MSG %x %x %d\r\n%b\r\n" % (rank, rank, len(payload), payload)


class Xpub(Broker):
    """`zmq_proxy` from an XSUB to an XPUB. Topic and payload share one frame, which costs it least."""

    _TOPIC_BYTES = 3
    _ECHO = b"\xff"  # no instrument's topic starts with this byte

    @contextmanager
    def serve(self, certificate: Path | None = None) -> Iterator[Running]:
        with child(self._proxy) as (pipe, pid):
            address, inlet = (LOOPBACK._replace(port=port) for port in pipe.recv())
            yield Running(address, inlet, pid)

    def publisher_opening(self) -> Exchange:
        return [(zmtp.opening(b"PUB"), b"XSUB")]

    def subscriber_opening(self, ranks: list[int], port: int) -> Exchange:
        echo = self._ECHO + b"echo%05d" % port
        topics = [*(rank.to_bytes(self._TOPIC_BYTES) for rank in ranks), echo]
        return [(zmtp.opening(b"SUB"), b"XPUB"), (b"".join(zmtp.frame(b"\x01" + topic) for topic in topics), echo)]

    def published(self, rank: int, payload: bytes) -> bytes:
        return zmtp.frame(rank.to_bytes(self._TOPIC_BYTES) + payload)

    delivered = published

    def parse(self, stream: bytes) -> Iterator[tuple[int, bytes, int]]:
        end = 0
        for body in zmtp.Frames(skip=0).feed(memoryview(stream)):
            end += len(body) + (2 if len(body) < 256 else 9)
            yield int.from_bytes(body[: self._TOPIC_BYTES]), bytes(body[self._TOPIC_BYTES :]), end

    def _proxy(self, parent: Connection) -> None:
        tune_process()  # tune it like a relay, since its two threads also share one core
        context = zmq.Context()
        outlet, inlet = context.socket(zmq.XPUB), context.socket(zmq.XSUB)
        for each in (outlet, inlet):
            each.sndhwm, each.rcvhwm, each.backlog = 0, 0, 4096  # so that it never drops
        inlet.rcvhwm = 1000  # this limit only slows the publisher, and drops nothing
        parent.send([each.bind_to_random_port(f"tcp://{LOOPBACK.host}") for each in (outlet, inlet)])
        while inlet not in zmq.select([outlet, inlet], [], [])[0]:  # until the feed starts, confirm subscriptions
            if (subscription := outlet.recv()).startswith(b"\x01" + self._ECHO):
                outlet.send(subscription[1:])
        zmq.proxy(inlet, outlet)


BROKERS: Final = {"redis": Redis(), "nats": Nats(), "xpub": Xpub()}


def find_program(name: str) -> str:
    if path := shutil.which(name) or shutil.which(name, path="/usr/sbin"):
        return path
    raise Failure(f"{name} is not installed: on Debian or Ubuntu, run `sudo apt-get install {name}`")


def _exchange(connection: socket.socket, exchange: Exchange) -> None:
    for request, awaited in exchange:
        connection.sendall(request)
        reply = b""
        while awaited not in reply:
            data = connection.recv(1 << 16)
            if not data:
                raise ConnectionError(f"it hung up after {reply[-100:]!r}")
            reply += data


def _free_address() -> Address:
    with socket.create_server(LOOPBACK) as holder:
        return Address(*holder.getsockname())


@contextmanager
def _daemon(command: list[str], settings: str, address: Address, environment: dict[str, str]) -> Iterator[Running]:
    program = find_program(command[0])
    with TemporaryDirectory() as folder, TemporaryFile("w+") as log:
        path = Path(folder, "settings.conf")
        path.write_text(settings)
        words, environment = [program, *command[1:], str(path)], os.environ | environment
        with subprocess.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log) as process:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not _is_listening(address):
                    if process.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise Failure(f"{command[0]} did not start: {' '.join(log.read().split())[-300:]}")
                    time.sleep(0.01)
                yield Running(address, address, process.pid)
            finally:
                process.kill()


def _is_listening(address: Address) -> bool:
    with suppress(ConnectionError), socket.create_connection(address):
        return True
    return False
