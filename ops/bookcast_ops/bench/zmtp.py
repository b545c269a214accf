"""As much of ZeroMQ's wire protocol, ZMTP 3.0 with the NULL mechanism, as a plain socket needs to be a peer."""

from typing import Final

GREETING_BYTES: Final = 64

_LONG: Final = 2
_COMMAND: Final = 4


def frame(body: bytes, flags: int = 0) -> bytes:
    if len(body) < 256:
        return bytes((flags, len(body))) + body
    return bytes((flags | _LONG,)) + len(body).to_bytes(8) + body


def opening(socket_type: bytes) -> bytes:
    """The greeting and READY. Send nothing more until the other end's READY has come."""
    greeting = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(GREETING_BYTES, b"\0")
    return greeting + frame(b"\x05READY\x0bSocket-Type" + len(socket_type).to_bytes(4) + socket_type, _COMMAND)


class Frames:
    """Cuts a stream into frames. Only one that straddles two reads is copied."""

    __slots__ = ("_partial", "_skip")

    def __init__(self, skip: int = GREETING_BYTES) -> None:
        self._skip = skip
        self._partial = bytearray()

    def feed(self, data: memoryview) -> list[memoryview]:
        """Returns the frame bodies that `data` completes. They may be views into `data`."""
        if self._skip:
            data, self._skip = data[self._skip :], max(0, self._skip - len(data))
        if self._partial:
            self._partial += data
            data = memoryview(self._partial)
        bodies, start, size = [], 0, len(data)
        while start + 2 <= size:
            if data[start] & _LONG:
                body = start + 9
                end = body + int.from_bytes(data[start + 1 : body])
            else:
                body = start + 2
                end = body + data[start + 1]
            if end > size:
                break
            bodies.append(data[body:end])
            start = end
        if (start < size and not self._partial) or (start and self._partial):
            self._partial = bytearray(data[start:])
        return bodies
