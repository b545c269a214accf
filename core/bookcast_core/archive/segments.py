"""Segment files: their names, and the compressed, checksummed blocks that they hold."""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final
from urllib.parse import quote

from bookcast_core.archive.records import SEAL
from bookcast_core.protocol.wire import Malformed, pack, unpack_stream

VERSION: Final = 1
MAGIC: Final = b"BOOKCAST"
PREAMBLE: Final = MAGIC + VERSION.to_bytes(2, "big")

# A small file must not be able to take much time or memory. Market data compresses about four times.
_PIECE_BYTES: Final = 2 << 20
_BLOCK_INFLATION_MAX: Final = 256
_RECORD_INFLATION_MAX: Final = 32

_FRAME: Final = struct.Struct(">II")  # the length of the compressed data, and its CRC-32
_NAME: Final = re.compile(r"(.+)-(\d{6,18})\.bca", re.IGNORECASE)


class ArchiveError(ValueError):
    """The path is not an archive that this version can read."""


class Torn(Exception):
    """The rest of a segment is missing or damaged. All before it was whole."""


def stem(feed: str) -> str:
    return quote(feed, safe="")[:200].lower()


def segment_name(feed: str, number: int) -> str:
    return f"{stem(feed)}-{number:06d}.bca"


def find(folder: Path) -> dict[str, dict[int, Path]]:
    """Each feed's segments, by stem, and then in order of number."""
    named = (
        (match[1].lower(), int(match[2]), path) for path in folder.iterdir() if (match := _NAME.fullmatch(path.name))
    )
    found: dict[str, dict[int, Path]] = {}
    for name, number, path in sorted(named):
        found.setdefault(name, {})[number] = path
    return found


def is_archive(path: Path) -> bool:
    try:
        if path.is_dir():
            return bool(find(path))
        if not path.is_file():  # Looking into a pipe would use up its first bytes.
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def block(records: bytes) -> bytes:
    data = zlib.compress(records, 3)
    return _FRAME.pack(len(data), zlib.crc32(data)) + data


def seal() -> bytes:
    return block(pack([SEAL]))


def read_blocks(path: Path) -> Iterator[tuple[list[Any], int]]:
    """Each block's records, not yet checked, and its size in the file. A very large block comes in several pieces.

    Raises `Torn` after the last whole one, if that is no seal.
    """
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would block for ever.
            raise Torn(f"{path} is torn at byte 0: it is not a file")
        with path.open("rb") as file:
            preamble = file.read(len(PREAMBLE))
            if preamble != PREAMBLE:
                if len(preamble) == len(PREAMBLE) and preamble.startswith(MAGIC):
                    version = int.from_bytes(preamble[len(MAGIC) :], "big")
                    raise ArchiveError(f"{path} is in archive format {version}; this version reads {VERSION}")
                raise Torn(f"{path} is torn at byte 0: it does not begin as a segment does")
            while True:
                offset, size = file.tell(), os.fstat(file.fileno()).st_size
                frame = file.read(_FRAME.size)
                if not frame:
                    raise Torn(f"{path} stops at byte {offset:,} with no seal: its recorder is running or was killed")
                length, checksum = _FRAME.unpack(frame.ljust(_FRAME.size, b"\xff"))
                data = file.read(min(length, size))
                torn = f"{path} is torn at byte {offset:,}: its last {size - offset:,} bytes cannot be read"
                if len(data) != length or zlib.crc32(data) != checksum:
                    raise Torn(torn)
                try:
                    for index, records in enumerate(_records(data)):
                        if records[0] == [SEAL]:
                            return
                        yield records, 0 if index else _FRAME.size + length
                except (zlib.error, Malformed):
                    raise Torn(torn) from None
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}") from None


def _records(data: bytes) -> Iterator[list[Any]]:
    return unpack_stream(_inflate(data), _PIECE_BYTES + _RECORD_INFLATION_MAX * len(data))


def _inflate(data: bytes) -> Iterator[bytes]:
    inflater, room = zlib.decompressobj(), _PIECE_BYTES + _BLOCK_INFLATION_MAX * len(data)
    while not inflater.eof:
        piece = inflater.decompress(data, _PIECE_BYTES)
        data, room = inflater.unconsumed_tail, room - len(piece)
        if room < 0 or not (piece or inflater.eof):
            raise Malformed("a block is cut short, or inflates too far")
        yield piece
