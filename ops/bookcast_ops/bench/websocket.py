"""As much of the WebSocket protocol as a plain socket needs to be a gateway's client."""

import socket
import struct
from typing import Final

from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.bench.sinks import dial

TEXT: Final = 0x81
BINARY: Final = 0x82
CLOSE: Final = 0x88

_UPGRADE: Final = (
    b"GET /stream HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


def connect(gateway: Address) -> socket.socket:
    connection = dial(gateway)
    connection.sendall(_UPGRADE)
    if b" 101 " not in connection.recv(4096):
        raise Failure("the gateway refused a WebSocket")
    return connection


def frame(kind: int, payload: bytes) -> bytes:
    """A client must mask its frames. A mask of zeros leaves the payload as it is."""
    size = len(payload)
    if size < 126:
        return struct.pack("!BB4x", kind, 0x80 | size) + payload
    if size < 1 << 16:
        return struct.pack("!BBH4x", kind, 0xFE, size) + payload
    return struct.pack("!BBQ4x", kind, 0xFF, size) + payload


class Frames:
    """Cuts a stream into frames, each with its kind."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, fresh: bytes | memoryview) -> list[tuple[int, bytes]]:
        data, start, frames = self._rest + fresh, 0, []
        while len(data) >= start + 2:
            width = {126: 2, 127: 8}.get(data[start + 1], 0)
            body = start + 2 + width
            end = body + (int.from_bytes(data[start + 2 : body]) if width else data[start + 1])
            if end > len(data):
                break
            frames.append((data[start], data[body:end]))
            start = end
        self._rest = data[start:]
        return frames
