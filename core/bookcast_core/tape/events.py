"""Finds the trades and phases in an instrument's log of events."""

from typing import Final, NamedTuple

from bookcast_core.log import Log
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import PhaseMark, PhaseRecord, TradeMark, TradeRecord
from bookcast_core.protocol.wire import convert, unpack_one

PHASES_LOST: Final = "some phases may be missing"  # This is the one gap that concerns a reader without trades.


class LoggedPhase(NamedTuple):
    seq: int
    stamp: int  # The time that the log gave it.
    mark: PhaseMark
    record: PhaseRecord
    data: bytes


def trade_at(log: Log, index: int) -> TradeRecord:
    return convert(unpack_one(log.items[index]), TradeRecord)


def find_trade(log: Log, indexes: range) -> int | None:
    """The first of `indexes` that holds a trade. A trade is a short array, so its kind is its second byte."""
    items = log.items
    return next((index for index in indexes if items[index][1] == kinds.TRADE and items[index][0] < 0xA0), None)


def last_trade(log: Log, cursor: int) -> TradeMark | None:
    index = find_trade(log, range(log.index_after(cursor) - 1, -1, -1))
    return None if index is None else trade_at(log, index).mark()


def next_trade(log: Log, cursor: int) -> TradeRecord | None:
    index = find_trade(log, range(log.index_after(cursor), len(log.items)))
    return None if index is None else trade_at(log, index)


def is_before_trades(log: Log, cursor: int) -> bool:
    """A place before an epoch's first trade says nothing of which trades a reader has had from another epoch."""
    return not log.floor and cursor <= log.head and last_trade(log, cursor) is None
