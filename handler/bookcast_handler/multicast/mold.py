"""MoldUDP64, its re-requests, and GLIMPSE over SoupBinTCP."""

from collections.abc import Mapping
from struct import Struct
from typing import ClassVar, Final

from bookcast_handler.multicast import protocol
from bookcast_handler.multicast.itch import ItchBuilder
from bookcast_handler.multicast.protocol import FeedProtocol, Header, Session, SnapshotReader, framed, split
from bookcast_handler.venue import Alignment, Increment, Restart, Sequencing, Unit

HEADER: Final = Struct(">10sQH")  # session, first number and count; packets and requests both use it
END_COUNT: Final = 0xFFFF

_PAYLOAD: Final = HEADER.size
_REQUEST_MESSAGES_MAX: Final = 1000
_CURRENT_SESSION_FROM_THE_START: Final = b"1".rjust(30)


class MoldUdp64(FeedProtocol):
    venue = "nasdaq"
    sequencing = Sequencing(
        Unit.SESSION,
        Increment.COUNT,
        Restart.NEW_SESSION,
        heartbeat_has_sequence=True,
        retransmission=True,
        alignment=Alignment.FETCHED_NEXT,
    )
    builder = ItchBuilder
    secrets: ClassVar[Mapping[str, int]] = {"BOOKCAST_NASDAQ_USER": 6, "BOOKCAST_NASDAQ_PASSWORD": 10}
    request_reach = 1  # a request is answered with one packet, which may hold just one message

    def header(self, packet: bytes) -> Header:
        if len(packet) < _PAYLOAD:
            raise ValueError("it is shorter than a MoldUDP64 header")
        session, first, count = HEADER.unpack_from(packet)
        if (0 < count < END_COUNT) != (len(packet) > _PAYLOAD) or not session.isascii():
            raise ValueError("it is not a MoldUDP64 packet")
        return session, first, protocol.END_OF_SESSION if count == END_COUNT else count, 0

    def messages(self, packet: bytes, count: int) -> list[bytes]:
        return split(packet, _PAYLOAD, count, "big")

    def retransmit_request(self, session: Session, first: int, stop: int) -> bytes:
        return HEADER.pack(session, first, min(stop - first, _REQUEST_MESSAGES_MAX))

    def snapshot_reader(self, session: Session, at_least: int, login: bytes) -> SnapshotReader:
        return _Glimpse(framed(b"L" + login + _CURRENT_SESSION_FROM_THE_START, "big"))


class _Glimpse(SnapshotReader):
    order = "big"
    heartbeat = framed(b"R", "big")
    _accepted = False

    def _frame(self, kind: bytes, body: bytes) -> bytes | None:
        if kind == b"J":
            if body[:1] == b"S":
                raise ValueError("it has no session open")
            raise ValueError("it refused the login; check BOOKCAST_NASDAQ_USER and BOOKCAST_NASDAQ_PASSWORD")
        if kind == b"A":
            if body[10:].strip().lstrip(b"0") != b"1":
                raise ValueError("its snapshot would not start from the beginning")
            self._accepted = True
        elif kind == b"Z":
            raise ValueError("it ended the session before the snapshot was whole")
        elif kind == b"S" and self._accepted:
            if body[:1] != b"G":
                return body
            if len(body) < 21 or not body[1:21].strip().isdigit():
                raise ValueError("its snapshot ends with no sequence number")
            self.number = int(body[1:21])
        elif kind not in (b"H", b"+"):
            raise ValueError("its answer is not SoupBinTCP")
        return None
