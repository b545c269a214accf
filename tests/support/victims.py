"""Client processes, and the ways in which one can end without a goodbye."""

import json
import multiprocessing
import os
import select
import signal
import socket
import ssl
import struct
import time
from contextlib import contextmanager, suppress

from websockets.exceptions import WebSocketException
from websockets.sync.client import connect

from bookcast import Client
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack, unpack

_PATIENCE_SECONDS = 60

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["bookcast", "pytest", "websockets.sync.client"])


def secure_socket(address, authority):
    context = ssl.create_default_context(cadata=authority)
    return connect(f"wss://{address}/stream", ssl=context, proxy=None, max_size=None, open_timeout=_PATIENCE_SECONDS)


def read_json(address, authority):
    with secure_socket(address, authority) as gateway:
        gateway.send(json.dumps({"subscribe": "*", "depth": "full"}))
        for message in gateway:
            gateway.send(json.dumps({"ack": json.loads(message)["seq"]}))


def read_msgpack(address, authority):
    with secure_socket(address, authority) as gateway:
        gateway.send(pack([kinds.HELLO, 1, 0, {}]) + pack([kinds.SUBSCRIBE, 1, "*", {"every_update": True}, 0]))
        for message in gateway:
            gateway.send(pack([kinds.ACK, unpack(message)[0][1], 0, 0]))


def read_with_the_sdk(address, key):
    with Client(address, key=key) as client:
        client.subscribe("*", every_update=True)
        for _ in client:
            pass


def _run(read, address, secret, pipe):
    pipe.send("about to connect")
    with suppress(OSError, WebSocketException):
        read(address, secret)


@contextmanager
def _victim(read, address, secret):
    """It gets SIGKILL at the end of the block."""
    pipe, child_pipe = _context.Pipe()
    process = _context.Process(target=_run, args=(read, address, secret, child_pipe))
    process.start()
    try:
        assert pipe.poll(_PATIENCE_SECONDS), "a client did not start"
        yield process
    finally:
        process.kill()
        process.join()


def kill(rng, read, address, secret):
    """Short delays are the likeliest, so that many fall inside a handshake."""
    with _victim(read, address, secret):
        time.sleep(10 ** rng.uniform(-3, -0.3))


def freeze_and_kill(rng, read, address, secret):
    """Its socket is left with unread data, so the kernel resets the connection."""
    with _victim(read, address, secret) as process:
        time.sleep(10 ** rng.uniform(-2, -0.3))
        os.kill(process.pid, signal.SIGSTOP)
        time.sleep(rng.uniform(0, 0.3))


def reset(rng, read, address, secret):
    with _cut_short(rng, read, address, secret) as node:
        node.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def half_close(rng, read, address, secret):
    with _cut_short(rng, read, address, secret) as node:
        node.shutdown(socket.SHUT_WR)
        time.sleep(rng.uniform(0, 0.3))


def close(rng, read, address, secret):
    with _cut_short(rng, read, address, secret):
        pass


ENDINGS = kill, freeze_and_kill, reset, half_close, close


@contextmanager
def _cut_short(rng, read, address, secret):
    """Carries a client's bytes, both ways, up to a random count. Then gives the socket that faces the node."""
    host, port = address.split(":")
    left = rng.choice([rng.randrange(1, 2000), rng.randrange(2000, 30_000)])  # a handshake, or a session
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(_PATIENCE_SECONDS)
        with (
            _victim(read, f"127.0.0.1:{server.getsockname()[1]}", secret),
            server.accept()[0] as client,
            socket.create_connection((host, int(port))) as node,
        ):
            while left:
                readable = select.select([client, node], [], [], _PATIENCE_SECONDS)[0]
                assert readable, "the node stopped serving a client"
                source, sink = (client, node) if client in readable else (node, client)
                data = source.recv(left)
                assert data or source is client, "the node dropped a sound client"
                sink.sendall(data)
                left = left - len(data) if data else 0  # on a busy machine the SDK may give up first
            yield node
