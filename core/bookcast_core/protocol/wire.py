"""Bytes to records and back. A message is one frame of msgpack arrays, end to end."""

import reprlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from enum import StrEnum
from typing import Any, Final, TypeVar

import msgpack

from bookcast_core.protocol import kinds

VERSION: Final = 1
MESSAGE_BYTES_MAX: Final = 256 << 20
SEQ_MAX: Final = 1 << 62
REQUEST_ITEMS_MAX: Final = 4096
PAGE_BYTES: Final = 256 << 10

# Bits of a DATA header's flags.
BEHIND: Final = 1
CATCH_UP: Final = 2
NO_REPLY: Final = 4

_TINY_BYTES: Final = 64
_REQUEST_DEPTH_MAX: Final = _TINY_BYTES  # so that a tiny message needs no check
_REQUEST_VALUES_MAX: Final = 5 * REQUEST_ITEMS_MAX
_ARRAY_32: Final = b"\xdd"
_BIG_INTEGER: Final = 1
_BIG_INTEGER_BYTES_MAX: Final = 128
_BRIEF: Final = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 60

Record = list[Any]
T = TypeVar("T")


class Malformed(ValueError):
    """A peer sent something that is not the protocol."""


# What unpacking a record of the wrong shape or types can raise. Quoting a deeply nested value overflows the stack.
BAD_RECORD: Final = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)


class CloseReason(StrEnum):
    """Why a connection ended or was refused: the same word on the wire, in logs and in the SDK."""

    CLIENT_CLOSED = "client_closed"
    DISCONNECTED = "disconnected"
    SILENT = "silent"
    TOO_SLOW = "too_slow"
    BUSY = "busy"
    LIMIT_EXCEEDED = "limit_exceeded"
    PROTOCOL_ERROR = "protocol_error"
    INTERNAL_ERROR = "internal_error"
    VERSION_MISMATCH = "version_mismatch"
    WRONG_ROLE = "wrong_role"
    UNKNOWN_SESSION = "unknown_session"
    UNAUTHORIZED = "unauthorized"
    GRANT_CHANGED = "grant_changed"
    DRAINING = "draining"


def _pack_big_integer(value: object) -> Any:
    if not isinstance(value, int):
        raise TypeError(f"cannot put a {type(value).__name__} on the wire")
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))


def _unpack_extension(code: int, data: bytes) -> int | None:
    return int.from_bytes(data, "big", signed=True) if code == _BIG_INTEGER else None


def new_packer() -> Callable[[object], bytes]:
    """A reusable encoder, for one thread."""
    packer: Callable[[object], bytes] = msgpack.Packer(default=_pack_big_integer, buf_size=4096).pack
    return packer


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pack = new_packer()


_per_thread: Final = _PerThread()


def pack(value: object) -> bytes:
    return _per_thread.pack(value)


def pack_flat(values: list[int]) -> bytes:
    """End to end, with no array around them."""
    return pack(values)[1 if len(values) < 1 << 4 else 3 if len(values) < 1 << 16 else 5 :]


def as_array(flat: bytes | bytearray, count: int) -> bytes:
    return _ARRAY_32 + count.to_bytes(4) + flat


def unpack_flat(flat: bytes, count: int) -> list[Any]:
    """Raises one of `BAD_RECORD` unless there are just so many values."""
    values: list[Any] = unpack_one(as_array(flat, count))
    return values


def _unpacker(data: bytes, items_max: int, **hooks: object) -> Any:
    size = len(data) or 1
    unpacker = msgpack.Unpacker(
        max_buffer_size=size,
        read_size=size,
        max_array_len=min(items_max, size),
        max_map_len=min(REQUEST_ITEMS_MAX, size),
        max_ext_len=_BIG_INTEGER_BYTES_MAX,
        **{"ext_hook": _unpack_extension} | hooks,
    )
    unpacker.feed(data)
    return unpacker


class _RequestShape:
    """Counts a request's arrays, maps and extensions and the values in them, and stops the decoder at too many."""

    def __init__(self) -> None:
        self.parts = self.values = 0

    def count(self, part: Sized) -> Sized:
        self.parts += 1
        self.values += len(part)
        if self.values + self.parts > _REQUEST_VALUES_MAX:
            raise Malformed(f"a request may have {_REQUEST_VALUES_MAX:,} values")
        return part

    def count_extension(self, code: int, data: bytes) -> int | None:
        self.count(())
        return _unpack_extension(code, data)


def requests(data: bytes) -> Iterator[Record]:
    """The records of a message from a peer that is not trusted, each decoded only when it is asked for.

    Each is an array that starts with an integer, and is too small and shallow to harm `repr`, comparison or encoding.
    Anything else, and an empty message, raises `Malformed` and nothing but that.
    """
    if len(data) <= _TINY_BYTES:  # an acknowledgement, most often, and too short to hide anything
        yield from map(_as_request, unpack(data, REQUEST_ITEMS_MAX) or [None])
        return
    shape, end = _RequestShape(), 0
    hooks = {"list_hook": shape.count, "object_hook": shape.count, "ext_hook": shape.count_extension}
    unpacker = _unpacker(data, REQUEST_ITEMS_MAX, timestamp=2, **hooks)  # a timestamp object is slow to build
    try:
        for value in unpacker:
            if shape.parts > _REQUEST_DEPTH_MAX:
                _check_depth(value)
            shape.parts, shape.values, end = 0, 0, unpacker.tell()
            yield _as_request(value)
    except Malformed:
        raise
    except BAD_RECORD as error:
        raise Malformed(f"not msgpack ({type(error).__name__})") from error
    if end != len(data):
        raise Malformed("the message ends inside a record")


def _check_depth(value: object) -> None:
    level = [value]
    for _ in range(_REQUEST_DEPTH_MAX + 1):
        parts = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)]
        if not parts:
            return
        level = [each for part in parts for each in part]
    raise Malformed(f"a request may be nested {_REQUEST_DEPTH_MAX} deep")


def _as_request(value: object) -> Record:
    if type(value) is not list or not value or type(value[0]) is not int:
        raise Malformed("a request is an array that starts with its kind")
    return value


def split(data: bytes, items_max: int = MESSAGE_BYTES_MAX) -> Iterator[tuple[Any, bytes]]:
    """Each value in `data` with its own bytes, so that it can be passed on without encoding it again."""
    unpacker = _unpacker(data, items_max)
    tell = unpacker.tell
    start = 0
    try:
        for value in unpacker:
            end = tell()
            yield value, data[start:end]
            start = end
    except BAD_RECORD as error:
        raise Malformed(f"not msgpack ({type(error).__name__})") from error
    if start != len(data):
        raise Malformed("the message ends inside a record")


def unpack(data: bytes, items_max: int = MESSAGE_BYTES_MAX) -> list[Any]:
    """Every value in `data`."""
    if 0 < len(data) <= _TINY_BYTES:  # an acknowledgement or a heartbeat: nearly always one record, and harmless
        try:
            return [unpack_one(data)]
        except msgpack.ExtraData:
            pass
        except BAD_RECORD as error:
            raise Malformed(f"not msgpack ({type(error).__name__})") from error
    unpacker, values, end = _unpacker(data, items_max), [], 0
    try:
        for value in unpacker:  # not `split`, whose slices cost half as much again
            values.append(value)
            end = unpacker.tell()
    except BAD_RECORD as error:
        raise Malformed(f"not msgpack ({type(error).__name__})") from error
    if end != len(data):
        raise Malformed("the message ends inside a record")
    return values


def unpack_stream(pieces: Iterable[bytes], value_bytes_max: int) -> Iterator[list[Any]]:
    """The values that each piece completes. Raises one of `BAD_RECORD` at one that is too long or left unfinished."""
    unpacker = msgpack.Unpacker(
        max_buffer_size=0,
        max_array_len=value_bytes_max,
        max_map_len=REQUEST_ITEMS_MAX,
        max_ext_len=_BIG_INTEGER_BYTES_MAX,
        ext_hook=_unpack_extension,
    )
    fed = end = 0
    for piece in pieces:
        unpacker.feed(piece)
        fed, values = fed + len(piece), []
        for value in unpacker:
            values.append(value)
            end = unpacker.tell()
        if fed - end > value_bytes_max:
            raise Malformed("a record is too long")
        if values:
            yield values
    if end != fed:
        raise Malformed("the data ends inside a record")


def unpack_one(data: bytes) -> Any:
    """The only value in `data`."""
    return msgpack.unpackb(data, ext_hook=_unpack_extension)


def describe(value: object) -> str:
    """For an error message. It is short and quick however long or deeply nested the value is."""
    return f"{_BRIEF.repr(value):.60}"


def required(fields: dict[str, Any], name: str, kind: type[T]) -> T:
    value = fields.get(name)
    if not isinstance(value, kind):
        raise Malformed(f"field {name!r} must be of type {kind.__name__}")
    return value


def optional(fields: dict[str, Any], name: str, kind: type[T]) -> T | None:
    return None if fields.get(name) is None else required(fields, name, kind)


def close_record(reason: CloseReason, detail: str, retry_ms: int = 0) -> bytes:
    return pack([kinds.CLOSE, reason.value, detail, retry_ms])


def version_refusal(theirs: int) -> str:
    return f"protocol version mismatch: this node speaks version {VERSION}, and was addressed in version {theirs}"
