"""The one check of each record from upstream. What passes here is accepted by every later hop.

Everything here raises `Malformed` and nothing else, so any other error in a follower is its own.
"""

from collections.abc import Iterator
from itertools import chain
from operator import countOf
from typing import Annotated, Any, Final

import msgpack
import msgspec

from bookcast_core.book.numbers import DIGITS_MAX, Scale, check_exponent, check_number
from bookcast_core.book.replica import check_fields
from bookcast_core.feed import NAME_CHARACTERS_MAX
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import (
    BAD_RECORD,
    Malformed,
    Record,
    as_array,
    optional,
    pack,
    requests,
    required,
    split,
    unpack,
    unpack_flat,
    unpack_one,
)
from bookcast_core.tape import events
from bookcast_core.tape.bars import Built, Rules

FIELDS_MAX: Final = 256  # of a book

_SHORT_BYTES: Final = 128  # too few to hold an integer or a map that a client would refuse
_HEADER_BYTES: Final = 11
_UNSIGNED_ENDS: Final = {0xCC: 4, 0xCD: 5, 0xCE: 7}  # where an id of one, two or four bytes ends, by its marker
_KNOWN_FIELDS: Final = frozenset(("state", "reason", "phase", "last", "volume", "bars"))
_KNOWN_LENGTHS: Final = {kinds.RUN: 9, kinds.DELTA: 9, kinds.SNAPSHOT: 10, kinds.HISTORY: 6, kinds.STATES: 5}

_Number = tuple[int, Annotated[int, msgspec.Meta(ge=-DIGITS_MAX, le=DIGITS_MAX)]]
_Interval = Annotated[int, msgspec.Meta(gt=0)]
_decode_usual_steps: Final = msgspec.msgpack.Decoder(list[int]).decode
_decode_usual_bars: Final = msgspec.msgpack.Decoder(
    list[tuple[_Interval, int, _Number, _Number, _Number, _Number, _Number, bool, int, int | None]]
).decode


def frames(data: bytes) -> Iterator[bytes]:
    """Each record of a message, still encoded, so that one which cannot be decoded spoils no other."""
    unpacker, start = msgpack.Unpacker(max_buffer_size=len(data) or 1), 0
    unpacker.feed(data)
    while start < len(data):
        try:
            unpacker.skip()
        except (msgpack.OutOfData, *BAD_RECORD) as error:
            raise Malformed(f"not msgpack ({type(error).__name__})") from error
        yield data[start : (start := unpacker.tell())]


def header(data: bytes) -> tuple[int, object]:
    """A record's kind and what follows it, most often an instrument's id, whatever the rest may be."""
    if len(data) > 2 and 0x90 < data[0] < 0xA0 and data[1] < 0x80:
        if (first := data[2]) < 0x80:
            return data[1], first
        if (end := _UNSIGNED_ENDS.get(first)) and end <= len(data):
            return data[1], int.from_bytes(data[3:end])
        return data[1], next(split(data[2:_HEADER_BYTES]), (None,))[0]
    match unpack(data):
        case [[int(kind), *rest]] if kind >= 0:
            return kind, rest[0] if rest else None
    raise Malformed("a record is an array that starts with its kind")


def decode(data: bytes) -> Record:
    try:
        [record] = (unpack_one(data),) if len(data) <= _SHORT_BYTES else unpack(data)
        kind = record[0]
        if type(record) is not list or type(kind) is not int:
            raise Malformed("a record is an array that starts with its kind")
        if len(data) > _SHORT_BYTES and (unknown := record[_KNOWN_LENGTHS.get(kind, 0) :]):
            _check_size_and_depth(unknown)
        if kind < kinds.FIRST_EVENT:
            _check_state(record)
        elif kind < kinds.FIRST_UNSEQUENCED:
            events.check(record)
        elif kind == kinds.DEFINE:
            _check_definition(record[2])
        elif kind == kinds.DIGEST and type(record[2] + record[3]) is not int:
            raise Malformed("a digest and its sequence must be integers")
    except (*BAD_RECORD, RecursionError) as error:
        raise Malformed(str(error)) from error
    return record


def check_steps(steps: bytes, count: int, keys: int) -> None:
    """Raises one of `BAD_RECORD` unless a reader can split the run into its updates."""
    try:
        values = _decode_usual_steps(as_array(steps, 3 * count))
    except msgspec.ValidationError:  # beyond 64 bits, or no integers at all
        values = [value | 0 for value in unpack_flat(steps, 3 * count)]
    lengths = values[::3]
    if sum(lengths) != keys or min(lengths) < 0:
        raise Malformed("a run's steps do not match its keys")


def _check_size_and_depth(value: object) -> None:
    """What we do not understand is passed on, and may be encoded again. It gets the limits of a request."""
    next(requests(pack([0, value])))


def _check_state(record: Record) -> None:
    kind = record[0]
    if not (type(record[2]) is type(record[3]) is int) or kind == kinds.VIEW:
        raise Malformed("a state record needs an integer sequence and count, and is never a view on the trunk")
    if kind > kinds.VIEW:
        return
    keys, sizes = record[6:8]
    if not (type(keys) is type(sizes) is list and type(record[4]) is type(record[5]) is int):
        raise Malformed("a state record needs integer times and two columns")
    if (keys or sizes) and countOf(map(type, chain(keys, sizes)), int) != len(keys) + len(sizes):
        raise Malformed("a state record's columns must be integers")
    if kind == kinds.RUN:
        if record[3] > 1:
            check_steps(record[8], record[3], len(keys))
        return
    fields = check_fields(record[8])
    if not _KNOWN_FIELDS.issuperset(fields):
        _check_size_and_depth(fields)
    if "bars" in fields:
        _check_bars(fields["bars"])
    if kind == kinds.SNAPSHOT:
        if len(record[9]) > len(Scale._fields):
            _check_size_and_depth(record[9])
        check_exponent(record[9][0])
        check_exponent(record[9][1])
        if type(record[9][2]) is not int:
            raise Malformed("a snapshot needs an integer origin")


def _check_bars(packed: bytes) -> None:
    try:
        _decode_usual_bars(packed)  # once for each trade, so it has to be quick
    except msgspec.DecodeError:
        for bar in unpack_one(packed):
            Built.parse(bar)


def _check_definition(definition: Any) -> None:
    if not isinstance(definition, dict) or not 0 < len(required(definition, "name", str)) <= NAME_CHARACTERS_MAX:
        raise Malformed("a definition needs a name")
    for size in ("tick", "lot"):
        if optional(definition, size, list) is not None:
            check_number(definition[size])
    Rules.from_fields(definition.get("bars"))
