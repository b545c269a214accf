"""What a record from a file must be before anything uses it. Each check raises one of `DAMAGE`."""

from typing import Any, Final

from bookcast_core.book.numbers import to_decimal
from bookcast_core.feed import NAME_CHARACTERS_MAX
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import BAD_RECORD, SEQ_MAX, Malformed, Record, required, unpack_one
from bookcast_core.tape import events
from bookcast_core.tape.bars import INTERVALS_MAX, Built, Rules

DAMAGE: Final = (*BAD_RECORD, RecursionError)

_DEPTH_MAX: Final = 16
_OPEN_BARS_MAX: Final = 1024 * INTERVALS_MAX


def check_stamp(value: object) -> int:
    if type(value) is not int or not -FAR_FUTURE < value < FAR_FUTURE:
        raise Malformed("a time is out of range")
    return value


def check_seq(value: object) -> int:
    if type(value) is not int or not 0 <= value < SEQ_MAX:
        raise Malformed("a sequence is out of range")
    return value


def check_definition(definition: dict[str, Any]) -> str:
    """Returns its canonical name."""
    _check_map(definition)
    name = required(definition, "name", str)
    if not (canonical(name) and len(name) <= NAME_CHARACTERS_MAX and name.isprintable()):
        raise Malformed("an instrument's name is empty, too long or not printable")
    for size in ("tick", "lot"):
        if definition.get(size) is not None:
            to_decimal(definition[size])
    Rules.from_fields(definition.get("bars"))
    return canonical(name)


def check_update(record: Record) -> None:
    """A state record of one update. `Replica` checks its levels and scale as it takes them."""
    check_seq(record[2])
    check_seq(record[3])
    if record[0] > kinds.SNAPSHOT:
        return
    check_stamp(record[4])
    check_stamp(record[5])
    if not (type(record[6]) is type(record[7]) is list):
        raise Malformed("a state record's columns must be arrays")
    if record[0] != kinds.RUN:
        _check_map(record[8])
        open_bars(record[8])


def check_event(record: Record) -> None:
    events.check(record)
    check_stamp(record[5])
    check_stamp(record[6])
    if record[0] == kinds.BAR:
        _bar(record[7:])
    if any(type(each) in (list, dict) for each in record[17 if record[0] == kinds.BAR else 11 :]):
        _check_depth(record)


def open_bars(fields: dict[str, Any]) -> list[Built]:
    packed = fields.get("bars")
    parts = unpack_one(packed) if packed else []
    if len(parts) > _OPEN_BARS_MAX:
        raise Malformed("a book has too many open bars")
    return list(map(_bar, parts))


def _bar(parts: list[Any]) -> Built:
    bar = Built.parse(parts)
    check_stamp(bar.start)
    check_stamp(bar.end)
    return bar


def _check_map(fields: object) -> None:
    if not isinstance(fields, dict):
        raise Malformed("fields must be a map")
    _check_depth(fields)


def _check_depth(value: object) -> None:
    """Deeper values could not be compared or encoded again."""
    level = [value]
    for _ in range(_DEPTH_MAX):
        parts = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, list | dict))
        if not (level := [each for part in parts for each in part]):
            return
    raise Malformed(f"a value is nested more than {_DEPTH_MAX} deep")
