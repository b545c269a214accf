"""Event records, and finding one's place in another epoch's tape."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from bookcast_core import kinds
from bookcast_core.bars import Built
from bookcast_core.freshness import MS, SECOND
from bookcast_core.log import Log
from bookcast_core.numbers import check_number
from bookcast_core.wire import SEQ_MAX, Malformed, Record, unpack_one

_SIDES: Final = ("buy", "sell", None)
_SAME_TIME_NS: Final = MS  # vendors round a venue's stamps differently
_DISORDER_NS: Final = SECOND  # and a venue's stamps are not quite in order


def check(record: Record) -> None:
    """Raise one of `BAD_RECORD` unless an event record can be used without further care."""
    kind, instrument_id, seq, count, state_seq, ts_event, ts_recv, *rest = record
    # One sum proves that all are integers, at a tenth of the cost of a pattern.
    if type(kind + instrument_id + seq + count + state_seq + ts_event + ts_recv) is int and 0 < count <= seq < SEQ_MAX:
        if kind == kinds.TRADE and type(rest[0]) is str and rest[3] in _SIDES:
            check_number(rest[1])
            check_number(rest[2])
            return
        match kind, rest:
            case kinds.GAP, [str() | None, str() | None, str(), *_]:
                return
            case kinds.PHASE | kinds.BREAK, [str(), *_]:
                return
            case kinds.BAR, _:
                Built.parse(rest)
                return
            case _ if kind > kinds.BAR:
                return
    raise Malformed("an event record has the wrong shape")


class TradeMark(NamedTuple):
    """A place in a tape that means the same in every epoch."""

    id: str
    ts_event: int


def backwards(log: Log, cursor: int) -> Iterator[Record]:
    """The events up to `cursor`, newest first."""
    for index in range(log.index_after(cursor) - 1, -1, -1):
        yield unpack_one(log.items[index])


def last_trade(log: Log, cursor: int) -> TradeMark | None:
    trades = (record for record in backwards(log, cursor) if record[0] == kinds.TRADE)
    return next((TradeMark(record[7], record[5]) for record in trades), None)


def next_trade_id(log: Log, cursor: int) -> str | None:
    for index in range(log.index_after(cursor), len(log.items)):
        record = unpack_one(log.items[index])
        if record[0] == kinds.TRADE:
            return str(record[7])
    return None


class Splice(NamedTuple):
    cursor: int
    whole: bool  # False if trades may be missing at the join


def splice(log: Log, mark: TradeMark) -> Splice | None:
    """Where the tape goes on after `mark`, or None while this log has not reached it."""
    following: Record | None = None
    for record in backwards(log, log.head):
        if record[0] != kinds.TRADE:
            continue
        if record[7] == mark.id and abs(record[5] - mark.ts_event) <= _SAME_TIME_NS:
            return Splice(record[2], whole=True)
        if record[5] < mark.ts_event - _DISORDER_NS:
            break
        if record[5] > mark.ts_event or (record[5] == mark.ts_event and _is_next(mark.id, record[7])):
            following = record
    if following is None:
        return None
    return Splice(following[2] - 1, whole=_is_next(mark.id, following[7]))


def _is_next(earlier: str, later: str) -> bool:
    return earlier.isdecimal() and len(earlier) < 40 and str(int(earlier) + 1) == later
