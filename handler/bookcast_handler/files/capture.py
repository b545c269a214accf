"""Reads a capture: JSON Lines, gzipped or plain, of what a venue sent."""

import codecs
import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Final, NamedTuple

import msgspec

FRAMES_FORMAT: Final = 1
NOTES_FORMAT: Final = 2  # this format also records the live handler's decisions, such as timeouts
LINE_BYTES_MAX: Final = 64 << 20

_GZIP_MAGIC: Final = b"\x1f\x8b"


class CaptureError(Exception):
    """A capture cannot be read, either at all or beyond some point."""


class Header(msgspec.Struct, omit_defaults=True):
    capture: int
    venue: str
    symbols: list[str] = []
    bars: dict[str, object] | None = None


class Entry(msgspec.Struct, omit_defaults=True):
    ts_recv: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    kind: str
    data: object = None
    symbol: str = ""
    socket: int = 0


class BadLine(NamedTuple):
    cause: str


_decode_entry: Final = msgspec.json.Decoder(Entry).decode


class Capture:
    def __init__(self, path: Path) -> None:
        if path.is_dir() and len(found := sorted(path.glob("*.jsonl*"))) == 1:
            [path] = found
        elif path.is_dir() and found:
            raise CaptureError(f"{path} holds {len(found)} captures: name one, such as {found[-1]}")
        self.path = path
        self._lines = self._read_lines()
        _, first = next(self._lines, (0, b""))
        try:
            self.header = msgspec.json.decode(first, type=Header)
        except (ValueError, RecursionError):
            cause = 'it must be UTF-8 and start with a line like {"capture":1,"venue":...}' if first else "it is empty"
            raise CaptureError(f"{path} is not a capture: {cause}") from None
        if self.header.capture not in (FRAMES_FORMAT, NOTES_FORMAT):
            raise CaptureError(f"{path} is in capture format {self.header.capture}; this version reads 1 and 2")

    def __iter__(self) -> Iterator[Entry | BadLine]:
        """Raises `CaptureError`, after every whole entry, if the file is cut short."""
        for number, line in self._lines:
            try:
                yield _decode_entry(line)
            except (ValueError, RecursionError) as error:
                if not line.endswith(b"\n"):
                    raise CaptureError(f"{self.path} is truncated: it ends inside line {number}") from None
                if self._is_header(line):  # captures may be joined end to end
                    if self.header.capture == NOTES_FORMAT:
                        yield Entry(0, "hole")
                else:
                    yield BadLine(f"{self.path}, line {number}: {error}")

    def _is_header(self, line: bytes) -> bool:
        try:
            return msgspec.json.decode(line, type=Header).venue == self.header.venue
        except (ValueError, RecursionError):
            return False

    def _read_lines(self) -> Iterator[tuple[int, bytes]]:
        number = 0
        try:
            with self.path.open("rb") as raw, gzip.open(raw) if raw.peek(2)[:2] == _GZIP_MAGIC else raw as file:
                while line := file.readline(LINE_BYTES_MAX):
                    number += 1
                    if len(line) == LINE_BYTES_MAX:
                        raise CaptureError(f"{self.path}, line {number}: longer than {LINE_BYTES_MAX >> 20} MiB")
                    line = line.removeprefix(codecs.BOM_UTF8)
                    if line.strip():
                        yield number, line
        except EOFError:
            raise CaptureError(f"{self.path} is truncated: its compressed data stops after line {number}") from None
        except (OSError, zlib.error) as error:
            cause = error.strerror if isinstance(error, OSError) and error.strerror else f"{error}, after line {number}"
            raise CaptureError(f"cannot read {self.path}: {cause}") from None
