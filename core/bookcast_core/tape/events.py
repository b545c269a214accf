"""Event records, and the trades among those in a log."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from bookcast_core.book.numbers import Number, check_number
from bookcast_core.log import Log
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import SEQ_MAX, Malformed, Record, unpack_one
from bookcast_core.tape.bars import Built

ID_CHARACTERS_MAX: Final = 1000  # of a trade, enforced at its source
PHASES_LOST: Final = "the relay no longer has some phases"  # the one gap that concerns a reader without trades

_SIDES: Final = ("buy", "sell", None)
_PHASE_CHARACTERS_MAX: Final = 200  # that are compared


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
    """A trade by which a reader finds its place in another epoch. The more that is known of it, the surer the place."""

    id: str
    ts_event: int
    ts_recv: int | None = None
    price: Number | None = None
    size: Number | None = None

    @classmethod
    def of(cls, trade: Record) -> "TradeMark":
        return cls(trade[7], trade[5], trade[6], tuple(trade[8]), tuple(trade[9]))

    @classmethod
    def parse(cls, parts: object) -> "TradeMark":
        match parts:
            case [str(trade_id), int(ts_event), int(ts_recv), [int(), int()] as price, [int(), int()] as size, *_]:
                return cls(trade_id, ts_event, ts_recv, (price[0], price[1]), (size[0], size[1]))
            case [str(trade_id), int(ts_event), *_]:
                return cls(trade_id, ts_event)
        raise Malformed("a trade's mark must be an id and a time")


class PhaseMark(NamedTuple):
    """The last phase that a reader had. It has no times if only a book showed it, and no name if there was none."""

    phase: str | None
    ts_event: int | None = None
    ts_recv: int | None = None

    @classmethod
    def of(cls, phase: str | None, ts_event: int | None = None, ts_recv: int | None = None) -> "PhaseMark":
        return cls(phase and phase[:_PHASE_CHARACTERS_MAX], ts_event, ts_recv)

    @classmethod
    def parse(cls, parts: object) -> "PhaseMark":
        match parts:
            case [str(phase), int(ts_event), int(ts_recv), *_]:
                return cls.of(phase, ts_event, ts_recv)
            case [str() | None as phase, *_]:
                return cls.of(phase)
        raise Malformed("a phase's mark must begin with its name, or nil")


class LoggedPhase(NamedTuple):
    seq: int
    stamp: int  # in the log
    phase: str
    ts_event: int
    ts_recv: int
    data: bytes

    @classmethod
    def of(cls, record: Record, data: bytes, stamp: int) -> "LoggedPhase":
        return cls(record[2], stamp, record[7][:_PHASE_CHARACTERS_MAX], record[5], record[6], data)

    def mark(self) -> PhaseMark:
        return PhaseMark(self.phase, self.ts_event, self.ts_recv)


def is_kind(data: bytes, kind: int) -> bool:
    """Without decoding. A short array's kind is its second byte."""
    return data[1] == kind if data[0] < 0xA0 else bool(unpack_one(data)[0] == kind)


def backwards(log: Log, cursor: int) -> Iterator[Record]:
    """The events up to `cursor`, newest first."""
    for index in range(log.index_after(cursor) - 1, -1, -1):
        yield unpack_one(log.items[index])


def find_trade(log: Log, indexes: range) -> int | None:
    """The first of `indexes` that holds a trade. A trade is a short array, so its kind is its second byte."""
    items = log.items
    return next((index for index in indexes if items[index][1] == kinds.TRADE and items[index][0] < 0xA0), None)


def last_trade(log: Log, cursor: int) -> TradeMark | None:
    index = find_trade(log, range(log.index_after(cursor) - 1, -1, -1))
    return None if index is None else TradeMark.of(unpack_one(log.items[index]))


def next_trade(log: Log, cursor: int) -> Record | None:
    index = find_trade(log, range(log.index_after(cursor), len(log.items)))
    return None if index is None else unpack_one(log.items[index])
