"""IEX-TP 1, its gap fill over UDP, and DEEP SNAP."""

from collections.abc import Mapping
from struct import Struct
from typing import ClassVar, Final

from bookcast_handler.multicast.deep import DeepBuilder
from bookcast_handler.multicast.protocol import FeedProtocol, Header, Session, SnapshotReader, framed, split
from bookcast_handler.venue import Alignment, Increment, Restart, Sequencing, Unit

VERSION: Final = 1
DEEP: Final = 0x8004
CHANNEL: Final = 1
# Version, protocol, channel, session, payload bytes, count, stream offset, first number, send time.
HEADER: Final = Struct("<BxHIIHHqqq")
GAP_FILL: Final = Struct("<BBHIIIqq")  # version, type, protocol, channel, session, ranges, first, last
SNAPSHOT_REQUEST: Final = Struct("<c40sIIq")  # type, token, channel, session, lowest number
NUMBER: Final = Struct("<q")

_PAYLOAD: Final = HEADER.size
_FIRST_TIME: Final = slice(_PAYLOAD + 4, _PAYLOAD + 12)


class IexTp(FeedProtocol):
    venue = "iex"
    sequencing = Sequencing(
        Unit.SESSION,
        Increment.COUNT,
        Restart.NEW_SESSION_OR_FALL,
        heartbeat_has_sequence=True,
        retransmission=True,
        alignment=Alignment.FETCHED,
    )
    builder = DeepBuilder
    secrets: ClassVar[Mapping[str, int]] = {"BOOKCAST_IEX_TOKEN": 40}
    request_reach = 1000

    def header(self, packet: bytes) -> Header:
        if len(packet) < _PAYLOAD:
            raise ValueError("it is shorter than an IEX-TP header")
        version, protocol, channel, session, length, count, _, first, sent_ns = HEADER.unpack_from(packet)
        if version != VERSION or protocol != DEEP or channel != CHANNEL:
            raise ValueError("it is IEX TOPS, not DEEP" if protocol == 0x8003 else "it is not IEX-TP 1 with DEEP")
        if length != len(packet) - _PAYLOAD or (length and not count):
            raise ValueError(f"it has {len(packet) - _PAYLOAD} bytes of messages, and announces {count} in {length}")
        return session, first, count, sent_ns

    def messages(self, packet: bytes, count: int) -> list[bytes]:
        return split(packet, _PAYLOAD, count, "little")

    def made_ns(self, packet: bytes) -> int:
        return int.from_bytes(packet[_FIRST_TIME], "little") or self.header(packet)[3]

    def retransmit_request(self, session: Session, first: int, stop: int) -> bytes:
        return GAP_FILL.pack(VERSION, 1, DEEP, CHANNEL, session, 1, first, min(stop, first + self.request_reach) - 1)

    def snapshot_reader(self, session: Session, at_least: int, login: bytes) -> SnapshotReader:
        return _DeepSnap(session, at_least, login)


class _DeepSnap(SnapshotReader):
    order = "little"

    def __init__(self, session: Session, at_least: int, token: bytes) -> None:
        super().__init__(framed(SNAPSHOT_REQUEST.pack(b"r", token, CHANNEL, session, at_least), "little"))
        self._session = session
        self._started = False

    def _frame(self, kind: bytes, body: bytes) -> bytes | None:
        if kind == b"e":
            if body[:1] == b"R":
                raise ValueError("it has no snapshot that new yet")
            code = body[:1].decode("latin-1")
            raise ValueError(f"it refused with code {code!r}; check BOOKCAST_IEX_TOKEN and the day's quota")
        if kind == b"s":
            self._started = True
        elif not self._started:
            raise ValueError("its answer is not DEEP SNAP")
        elif kind == b"x":
            (self.number,) = NUMBER.unpack_from(body)
        elif kind == b"d":
            if HEADER.unpack_from(body)[3] != self._session:
                raise ValueError("its snapshot is of another session")
            (message,) = split(body, _PAYLOAD, 1, "little")
            # IEX's specification has one length before the message in its table, and two in its example.
            return message[2:] if framed(message[2:], "little") == message else message
        return None
