"""The interface of a multicast protocol. A protocol only parses; `channel` keeps the stream's state."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal

from bookcast_handler.multicast.builder import BookBuilder
from bookcast_handler.venue import Sequencing

Session = int | bytes
Header = tuple[Session, int, int, int]  # session, first number, count or `END_OF_SESSION`, send time or 0
ByteOrder = Literal["big", "little"]

END_OF_SESSION = -1


class SnapshotReader(ABC):
    """Parses a snapshot service's answer. Both services frame a packet as a length, a type and a body."""

    order: ClassVar[ByteOrder]
    heartbeat: ClassVar[bytes] = b""  # the client sends this every second

    def __init__(self, request: bytes) -> None:
        self.request = request
        self.number: int | None = None  # the snapshot's sequence number, known once all of it has come
        self._frames = Frames(self.order)

    def read(self, data: bytes) -> list[bytes]:
        """Returns the feed messages that `data` completes. Raises ValueError for a refusal or bad data."""
        try:
            frames = (frame for frame in self._frames.add(data) if self.number is None)
            return [message for frame in frames if (message := self._frame(frame[:1], frame[1:]))]
        except struct.error:
            raise ValueError("it sent a packet that is too short") from None

    @abstractmethod
    def _frame(self, kind: bytes, body: bytes) -> bytes | None: ...


class FeedProtocol(ABC):
    venue: ClassVar[str]
    sequencing: ClassVar[Sequencing]
    builder: ClassVar[type[BookBuilder]]
    secrets: ClassVar[Mapping[str, int]]  # the snapshot login's environment variables, and their widths
    request_reach: ClassVar[int]  # messages that one retransmission request is sure to bring

    @abstractmethod
    def header(self, packet: bytes) -> Header:
        """Raises ValueError, as `messages` does, if the packet is not a whole one of this protocol."""

    @abstractmethod
    def messages(self, packet: bytes, count: int) -> list[bytes]: ...

    @abstractmethod
    def retransmit_request(self, session: Session, first: int, stop: int) -> bytes: ...

    @abstractmethod
    def snapshot_reader(self, session: Session, at_least: int, login: bytes) -> SnapshotReader: ...

    def made_ns(self, packet: bytes) -> int:
        """Returns when the packet's first message was created, or 0 if the protocol does not say."""
        return 0

    def login(self, environment: Mapping[str, str]) -> bytes:
        fields = []
        for name, width in self.secrets.items():
            value = environment.get(name, "").strip()
            if len(value) > width or not (value.isascii() and value.isprintable()):
                raise ValueError(f"{name} must be at most {width} ASCII characters")
            fields.append(value.encode().ljust(width))
        return b"".join(fields)


def split(packet: bytes, offset: int, count: int, order: ByteOrder) -> list[bytes]:
    """Returns the `count` length-prefixed messages from `offset`. Raises ValueError unless they fill the packet."""
    low, high = (0, 1) if order == "little" else (1, 0)
    messages = []
    try:
        for _ in range(count):
            start = offset + 2
            offset = start + packet[offset + low] + packet[offset + high] * 256
            messages.append(packet[start:offset])
    except IndexError:
        offset = -1
    if offset != len(packet):
        raise ValueError(f"its {len(packet)} bytes are not the {count} messages that it announces")
    return messages


def framed(message: bytes, order: ByteOrder) -> bytes:
    return len(message).to_bytes(2, order) + message


class Frames:
    """Splits a stream of bytes into length-prefixed frames."""

    def __init__(self, order: ByteOrder) -> None:
        self.rest = b""
        self._length = struct.Struct("<H" if order == "little" else ">H").unpack_from

    def add(self, data: bytes) -> list[bytes]:
        data, start, frames = self.rest + data, 2, []
        while start <= len(data) and (stop := start + self._length(data, start - 2)[0]) <= len(data):
            frames.append(data[start:stop])
            start = stop + 2
        self.rest = data[start - 2 :]
        return frames
