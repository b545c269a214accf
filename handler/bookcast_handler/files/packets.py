"""Reads packet captures and Nasdaq's ITCH files as a stream of UDP payloads, gzipped or plain."""

import gzip
import logging
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, suppress
from datetime import date, datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import IO, Any, Final, NamedTuple, cast

import dpkt

from bookcast_core.freshness import MS, SECOND
from bookcast_handler.files.capture import CaptureError
from bookcast_handler.multicast import itch, mold
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.protocol import FeedProtocol, Frames, framed

UNNUMBERED: Final = 0  # the sequence number of messages whose place in the session is not known

_PCAP_MAGICS: Final = {bytes.fromhex(each) for each in ("a1b2c3d4", "d4c3b2a1", "a1b23c4d", "4d3cb2a1")}
_PCAPNG_MAGIC: Final = bytes.fromhex("0a0d0d0a")
_LINK_LAYERS: Final[dict[int, Callable[[bytes], Any]]] = {
    0: dpkt.loopback.Loopback,
    1: dpkt.ethernet.Ethernet,
    101: dpkt.ip.IP,
    113: dpkt.sll.SLL,
    228: dpkt.ip.IP,
    276: dpkt.sll2.SLL2,
}
_RECORD_BYTES_MAX: Final = 16 << 20
_PACKETS_SNIFFED: Final = 10_000
_ITCH_START: Final = re.compile(rb"\x00[\x0c-\x32][A-Za-z]")
_ITCH_DAY_START: Final = re.compile(rb"R|S.{10}[OS]", re.DOTALL)  # these precede the day's first order
_ITCH_BATCH_MAX: Final = 64
_NAMED_DAYS: Final = (
    (r"(?<!\d)20\d\d-\d\d-\d\d", "%Y-%m-%d"),
    (r"(?<!\d)20\d{6}(?!\d)", "%Y%m%d"),
    (r"(?<!\d)\d{4}20\d\d(?!\d)", "%m%d%Y"),
    (r"(?i)(?<=^S)\d{6}(?!\d)", "%m%d%y"),
)
_NO_DAY: Final = date(1970, 1, 1)

Opener = Callable[[Path], AbstractContextManager[IO[bytes]]]

log = logging.getLogger("bookcast.handler")


class Recorded(NamedTuple):
    ts_recv: int
    destination: tuple[bytes, int]
    payload: bytes


def _open_plainly(path: Path) -> IO[bytes]:
    return path.open("rb")


def _unzipped(raw: IO[bytes]) -> IO[bytes]:
    zipped = raw.read(2) == b"\x1f\x8b"
    raw.seek(0)
    return cast(IO[bytes], gzip.open(raw)) if zipped else raw


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as raw:
            return _unzipped(raw).read(4)
    except (OSError, EOFError, zlib.error) as error:
        raise _unreadable(path, error) from None


def _unreadable(path: Path, error: Exception) -> CaptureError:
    if isinstance(error, EOFError):
        return CaptureError(f"{path} is truncated: its compressed data stops short")
    cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return CaptureError(f"cannot read {path}: {cause or 'it is damaged'}")


def is_packet_file(path: Path) -> bool:
    start = _start_of(path) if path.is_file() else b""
    return start in _PCAP_MAGICS or start == _PCAPNG_MAGIC or bool(_ITCH_START.match(start))


class _CheckedReads:
    """A file that checks dpkt's reads, since dpkt trusts a damaged length and accepts a truncated record."""

    def __init__(self, file: IO[bytes]) -> None:
        self.ended = False
        self.cut = False
        self._file = file

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _RECORD_BYTES_MAX:
            raise ValueError(f"a record claims {size:,} bytes")
        data = self._file.read(size)
        self.ended |= len(data) < size
        self.cut |= 0 < len(data) < size
        return data


class PacketFile:
    def __init__(self, path: Path, day: date | None = None, opener: Opener = _open_plainly) -> None:
        """`day` dates an ITCH file, which holds only times of day. `opener` lets the caller show progress."""
        self.path = path
        if not is_packet_file(path):
            cause = "it is not a pcap, pcapng or ITCH 5.0 file" if path.is_file() else "there is no such regular file"
            raise CaptureError(f"cannot play {path}: {cause}")
        self._start = _start_of(path)
        self.has_heartbeats = not _ITCH_START.match(self._start)
        self._day = day
        self._opener = opener
        self.protocol = self._sniff() if self.has_heartbeats else FEEDS["nasdaq"]

    def __iter__(self) -> Generator[Recorded, None, None]:
        """Raises `CaptureError`, after every whole packet, if the file is cut short or damaged."""
        return self._read(self._opener)

    def _sniff(self) -> FeedProtocol:
        cause = "it has no UDP packet"
        with closing(self._read(_open_plainly)) as packets:
            for packet in islice(packets, _PACKETS_SNIFFED):
                for protocol in FEEDS.values():
                    try:
                        protocol.messages(packet.payload, max(0, protocol.header(packet.payload)[2]))
                        return protocol
                    except ValueError as error:
                        if "TOPS" not in cause:
                            cause = str(error) if "TOPS" in str(error) else "its first UDP packets are of neither"
        raise CaptureError(f"{self.path} is not a capture of IEX DEEP or of MoldUDP64: {cause}")

    def _read(self, opener: Opener) -> Generator[Recorded, None, None]:
        try:
            with opener(self.path) as raw, _unzipped(raw) as file:
                yield from self._packets(file) if self.has_heartbeats else self._batches(file)
        except CaptureError:
            raise
        except Exception as error:  # dpkt fails on damage in many ways
            raise _unreadable(self.path, error) from None

    def _packets(self, file: IO[bytes]) -> Iterator[Recorded]:
        checked, whole = _CheckedReads(file), 0
        try:
            reader = (dpkt.pcapng if self._start == _PCAPNG_MAGIC else dpkt.pcap).Reader(checked)
            link_layer = _LINK_LAYERS.get(reader.datalink())
            if link_layer is None:
                raise CaptureError(f"{self.path} has link type {reader.datalink()}: capture Ethernet, or raw IP")
            for seconds, frame in reader:
                if checked.ended:
                    checked.cut = True
                    break
                whole += 1
                if datagram := _datagram(link_layer, frame):
                    # dpkt gives nanosecond pcap as a Decimal, and the rest as floats that hold only microseconds.
                    exact = isinstance(seconds, Decimal)
                    ts_recv = int(seconds * SECOND) if exact else round(seconds * 1_000_000) * 1000
                    if not 0 <= ts_recv < 1 << 62:
                        raise ValueError(f"packet {whole:,} has an impossible time")
                    yield Recorded(ts_recv, *datagram)
        except (dpkt.UnpackError, ValueError):
            if not checked.ended:
                raise
            checked.cut = True
        if checked.cut:
            raise CaptureError(f"{self.path} is truncated: its last packet, number {whole + 1:,}, is cut short")

    def _batches(self, file: IO[bytes]) -> Iterator[Recorded]:
        """Packs an ITCH file's messages into MoldUDP64 packets, each of which spans a millisecond at most."""
        midnight_ns, frames = itch.midnight_ns(self._day or self._named_day()), Frames("big")
        number: int | None = None
        batch: list[bytes] = []
        since_ns = stamp_ns = 0

        def packet() -> Recorded:
            nonlocal number
            first, number = number or UNNUMBERED, number and number + len(batch)
            payload = mold.HEADER.pack(b"ITCH file ", first, len(batch)) + b"".join(batch)
            batch.clear()
            return Recorded(midnight_ns + stamp_ns, (b"", 0), payload)

        while data := file.read(16 << 10):
            for message in filter(None, frames.add(data)):
                if number is None:
                    number = 1 if _ITCH_DAY_START.match(message) else UNNUMBERED
                time_ns = int.from_bytes(message[5:11])
                if batch and (len(batch) == _ITCH_BATCH_MAX or time_ns - since_ns > MS):
                    yield packet()
                since_ns, stamp_ns = since_ns if batch else time_ns, time_ns
                batch.append(framed(message, "big"))
            if batch:
                yield packet()
        if frames.rest:
            raise CaptureError(f"{self.path} is truncated: its last message is cut short")

    def _named_day(self) -> date:
        for pattern, layout in _NAMED_DAYS:
            if found := re.search(pattern, self.path.name):
                with suppress(ValueError):
                    return datetime.strptime(found[0], layout).date()
        log.warning("%s has no date in its name, so its times are on %s: give --date", self.path, _NO_DAY)
        return _NO_DAY


def _datagram(link_layer: Callable[[bytes], Any], frame: bytes) -> tuple[tuple[bytes, int], bytes] | None:
    try:
        layer = link_layer(frame)
    except Exception:  # any traffic at all may be in a capture, and dpkt fails on it in many ways
        return None
    packet = layer if isinstance(layer, dpkt.ip.IP) else layer.data
    if isinstance(packet, dpkt.ip.IP) and isinstance(packet.data, dpkt.udp.UDP):
        return (packet.dst, packet.data.dport), bytes(packet.data.data)
    return None
