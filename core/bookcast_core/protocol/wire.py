"""Bytes to values and back. A message is one frame of msgpack arrays, end to end.

msgspec encodes values and gives them their types. The msgpack package does the two things that msgspec cannot: it reads
values that lie end to end, and it handles integers beyond 64 bits. Whatever cannot be decoded raises `Malformed`.
"""

import reprlib
import traceback
from collections.abc import Iterable, Iterator, Sized
from enum import StrEnum
from typing import Any, Final, TypeVar

import msgpack
import msgspec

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
_DEPTH_MAX: Final = _TINY_BYTES  # A tiny message cannot be nested deeper than this, so it needs no check.
_REQUEST_VALUES_MAX: Final = 5 * REQUEST_ITEMS_MAX
_ARRAY_32: Final = b"\xdd"
_BIG_INTEGER: Final = 1
_BIG_INTEGER_BYTES_MAX: Final = 128
_UNDECODABLE: Final = (ValueError, OverflowError, msgpack.OutOfData)
_BRIEF: Final = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring = 2, 60

_encode: Final = msgspec.msgpack.Encoder().encode

RawRecord = list[Any]  # A record before it is given its type, or one that is about to be encoded.
T = TypeVar("T")


class Malformed(ValueError):
    """A peer sent something that is not the protocol."""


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


def pack(value: object) -> bytes:
    try:
        return _encode(value)
    except (OverflowError, TypeError) as error:  # It holds an integer beyond 64 bits, or a subclass of a plain type.
        _raise_if_foreign(error)
        packed: bytes = msgpack.packb(value, default=_pack_unusual)
        return packed


def _pack_unusual(value: object) -> Any:
    if isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value, builtin_types=(bytes,))
    if not isinstance(value, int):
        raise TypeError(f"cannot put a {type(value).__name__} on the wire")
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))


def _unpack_extension(code: int, data: bytes) -> int | None:
    return int.from_bytes(data, "big", signed=True) if code == _BIG_INTEGER else None


def convert(value: object, kind: type[T], *, binaries: bool = False) -> T:
    """Gives a decoded value its type, or raises `Malformed`.

    Unless `binaries` is set, which is slower, base64 text passes for a binary. Set it for data that is passed on as is.
    """
    try:
        return msgspec.convert(value, kind, builtin_types=(bytes,)) if binaries else msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        flaw = error
    if flaw.__cause__ and not isinstance(flaw.__cause__, Malformed):
        raise flaw.__cause__  # msgspec wraps what any `__post_init__` raises, even an error of a signal handler.
    raise Malformed(f"{flaw!s:.200}")


def pack_flat(values: list[int]) -> bytes:
    """Encodes the values end to end, with no array around them."""
    return pack(values)[1 if len(values) < 1 << 4 else 3 if len(values) < 1 << 16 else 5 :]


def as_array(flat: bytes | bytearray, count: int) -> bytes:
    return _ARRAY_32 + count.to_bytes(4) + flat


def unpack_one(data: bytes) -> Any:
    """The only value in `data`."""
    try:
        return msgpack.unpackb(data, ext_hook=_unpack_extension)
    except _UNDECODABLE as error:
        raise _undecodable(error) from error


def unpack(data: bytes) -> list[Any]:
    """Every value in `data`."""
    try:
        if 0 < len(data) <= _TINY_BYTES:  # An acknowledgement or a heartbeat is nearly always one record.
            try:
                return [msgpack.unpackb(data, ext_hook=_unpack_extension)]
            except msgpack.ExtraData:
                pass
        unpacker, values, end = _unpacker(data, MESSAGE_BYTES_MAX), [], 0
        for value in unpacker:
            values.append(value)
            end = unpacker.tell()
    except _UNDECODABLE as error:
        raise _undecodable(error) from error
    if end != len(data):
        raise Malformed("the message ends inside a record")
    return values


def frames(data: bytes) -> Iterator[bytes]:
    """Each value in `data`, still encoded, so that one which cannot be decoded spoils no other."""
    unpacker, start = _unpacker(data, MESSAGE_BYTES_MAX), 0
    while start < len(data):
        try:
            unpacker.skip()
        except _UNDECODABLE as error:
            raise _undecodable(error) from error
        yield data[start : (start := unpacker.tell())]


def unpack_stream(pieces: Iterable[bytes], value_bytes_max: int) -> Iterator[list[Any]]:
    """The values that each piece completes. One that is too long, or left unfinished, is malformed."""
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
        try:
            for value in unpacker:
                values.append(value)
                end = unpacker.tell()
        except _UNDECODABLE as error:
            raise _undecodable(error) from error
        if fed - end > value_bytes_max:
            raise Malformed("a record is too long")
        if values:
            yield values
    if end != fed:
        raise Malformed("the data ends inside a record")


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


def _raise_if_foreign(error: Exception) -> None:
    """A signal handler can raise anything in the middle of encoding or decoding, and the data is not to blame."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if not frame.f_globals.get("__name__", "").startswith((__name__, "msgpack")):
        raise error


def _undecodable(error: Exception) -> Malformed:
    _raise_if_foreign(error)
    return Malformed(str(error) if isinstance(error, Malformed) else f"not msgpack ({type(error).__name__})")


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


def requests(data: bytes) -> Iterator[RawRecord]:
    """The records of a message from a peer that is not trusted, each decoded only when it is asked for.

    Each is an array that starts with an integer, and is too small and shallow to harm `repr`, comparison or encoding.
    Anything else is malformed, and so is an empty message.
    """
    if len(data) <= _TINY_BYTES:  # This is most often an acknowledgement, and is too short to hide anything.
        yield from map(as_record, unpack(data) or [None])
        return
    shape, end = _RequestShape(), 0
    hooks = {"list_hook": shape.count, "object_hook": shape.count, "ext_hook": shape.count_extension}
    unpacker = _unpacker(data, REQUEST_ITEMS_MAX, timestamp=2, **hooks)  # A timestamp object would be slow to build.
    try:
        for value in unpacker:
            if shape.parts > _DEPTH_MAX:
                check_depth(value)
            shape.parts, shape.values, end = 0, 0, unpacker.tell()
            yield as_record(value)
    except _UNDECODABLE as error:
        raise _undecodable(error) from error
    if end != len(data):
        raise Malformed("the message ends inside a record")


def check_depth(value: object) -> None:
    """A value that is nested too deeply overflows the stack when it is compared, quoted or encoded again."""
    level = [value]
    for _ in range(_DEPTH_MAX + 1):
        parts = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict)]
        if not parts:
            return
        level = [each for part in parts for each in part]
    raise Malformed(f"a record may be nested {_DEPTH_MAX} deep")


def as_record(value: object) -> RawRecord:
    if type(value) is not list or not value or type(value[0]) is not int or value[0] < 0:
        raise Malformed("a record is an array that starts with its kind")
    return value


def describe(value: object) -> str:
    """Quotes a value for an error message, briefly and quickly however long or deeply nested it is."""
    return f"{_BRIEF.repr(value):.60}"


def close_record(reason: CloseReason, detail: str, retry_ms: int = 0) -> bytes:
    return pack([kinds.CLOSE, reason.value, detail, retry_ms])
