"""Whose fault an exception is.

A `ValueError` out of a record may be the relay's, or a signal handler's, or a bug of ours. It is the relay's only if
the record fails a check that depends on nothing else. The check runs after the failure, so good records never pay.
"""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from bookcast_core.book.replica import Replica, updates_of
from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import BAD_RECORD, Malformed, Record, optional, required, unpack_one
from bookcast_core.tape import events
from bookcast_core.tape.bars import Built, Closed, Rules
from bookcast_core.tape.events import TradeMark

ABOUT_INSTRUMENT: Final = frozenset((kinds.DIGEST, kinds.SYNC, kinds.TAPE, kinds.EXPIRED, kinds.CLOSED, kinds.RECENT))

T = TypeVar("T")


class BadMessage(ConnectionError):
    """The relay sent something that is not the protocol."""


def blame(error: Exception, check: Callable[[Any], object], value: object) -> BadMessage:
    """What is wrong with a value whose use raised `error`. If nothing is, that error goes on its way."""
    try:
        check(value)
    except BAD_RECORD as flaw:
        return BadMessage(str(flaw))
    raise (error.__cause__ or error) if isinstance(error, Malformed) else error


def parsed(parse: Callable[[Any], T], value: object) -> T:
    """Raises `BadMessage` if the value is at fault."""
    try:
        return parse(value)
    except BAD_RECORD as error:
        raise blame(error, parse, value) from None


def check_record(record: Record) -> None:
    """Raises one of `BAD_RECORD` for any record that the receiver cannot use."""
    match record:
        case [kinds.OPEN, *_]:
            parse_opening(record)
        case [kinds.FEED, *_]:
            parse_feed(record)
        case [int(kind), int(), int(), int(), *_] if kind < kinds.FIRST_EVENT:
            _check_state(record)
        case [int(kind), int(), *_] if kinds.FIRST_EVENT <= kind < kinds.FIRST_UNSEQUENCED:
            events.check(record)
        case [kinds.TAPE, int(), *_]:
            parse_tape(record)
        case [kinds.CLOSED, int(), *rest]:
            Closed.parse(rest)
        case [kinds.RECENT, int(), int(), rules, page, *_]:
            check_bars_page(rules, page)
        case [kinds.DIGEST, int(), _, _, *_] | [kinds.EXPIRED | kinds.FROM, int(), *_]:
            pass
        case [kinds.SYNC, int(), None | str(), *_]:
            pass
        case [int(kind), *_] if kind >= kinds.FIRST_UNSEQUENCED and kind not in (*ABOUT_INSTRUMENT, kinds.FROM):
            pass
        case _:
            raise Malformed("a record has the wrong shape")


def check_bars_page(rules: object, page: object) -> None:
    Rules.from_fields(rules)
    match page:
        case {"items": list(items), "gap": _}:
            for data in items:
                Built.parse(unpack_one(data)[7:])
        case _:
            raise Malformed("a page of bars has the wrong shape")


def parse_opening(record: Record) -> tuple[int, str, SubscriptionSpec]:
    match record:
        case [_, instrument_id, str(name), dict(spec), *_] if type(instrument_id) is int:
            return instrument_id, name, SubscriptionSpec.from_fields(spec)
    raise Malformed("an instrument's opening has the wrong shape")


def parse_feed(record: Record) -> tuple[str | None, str | None, tuple[int, str, str, str] | None]:
    """The fault, why other feeds may be missing, and if there is a feed, its number, name, epoch and source."""
    match record:
        case [_, None, dict(fields), *_]:
            return optional(fields, "fault", str), None, None
        case [_, int(number), dict(fields), *_]:
            name, epoch, source = (required(fields, key, str) for key in ("name", "epoch", "source"))
            return optional(fields, "fault", str), optional(fields, "unreached", str), (number, name, epoch, source)
    raise Malformed("a feed must be a number and a map")


def parse_tape(record: Record) -> tuple[int, TradeMark | None, str | None, str | None]:
    """The event sequence, the last trade up to it, why there is a gap, and the trade after the gap."""
    match record:
        case [_, _, int(seq), mark, None | str() as gap, None | str() as before_id, *_]:
            return seq, None if mark is None else TradeMark.parse(mark), gap, before_id
    raise Malformed("a tape's place has the wrong shape")


def parse_open_bars(packed: bytes) -> list[Built]:
    return [Built.parse(each) for each in unpack_one(packed)]


def _check_state(record: Record) -> None:
    if kinds.SNAPSHOT <= record[0] <= kinds.VIEW:
        Replica(0).join(record)
        return
    for update in (record, *(updates_of(record) if record[0] == kinds.RUN else ())):
        replica = Replica(0)
        replica.resume_at(max(update[2] - update[3], 0))
        replica.apply(update)
