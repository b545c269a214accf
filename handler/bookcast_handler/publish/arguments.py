"""What a program passes to a `Publisher`, checked and put in the forms that a venue's adapter would give."""

from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from numbers import Integral
from typing import SupportsIndex

from bookcast_core.book.numbers import parse
from bookcast_core.book.replica import LEVELS_MAX
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol.wire import describe
from bookcast_core.times import format_time, read_time
from bookcast_handler.publish.checks import check_depth, check_trade
from bookcast_handler.publish.conversion import TextLevels

Exact = str | int | Decimal | SupportsIndex
LevelPairs = Iterable[tuple[Exact, Exact]]


def number_text(number: Exact) -> str:
    if isinstance(number, str | int | Decimal | Integral):
        return str(number)
    raise TypeError(
        f"{describe(number)} is a {type(number).__name__}: give a str, an int or a Decimal, which are exact"
    )


def level_texts(bids: LevelPairs, asks: LevelPairs) -> tuple[TextLevels, TextLevels]:
    """Reads each side only up to the depth limit, so that an endless iterator is refused too."""
    bid_texts, ask_texts = (
        [(number_text(price), number_text(size)) for price, size in islice(side, LEVELS_MAX + 1)]
        for side in (bids, asks)
    )
    check_depth(len(bid_texts) + len(ask_texts))
    return bid_texts, ask_texts


def symbol_text(symbol: object) -> str:
    if not isinstance(symbol, str):
        raise TypeError(f"a symbol is a str, not {describe(symbol)}")
    return symbol


def trade_texts(trade_id: object, price: Exact, size: Exact, side: object) -> tuple[str, str, str]:
    """Checks a trade, and returns its id, price and size as text."""
    trade_id = int(trade_id) if isinstance(trade_id, Integral) else trade_id
    check_trade(trade_id, side)
    size_text = number_text(size)
    if parse(size_text)[0] <= 0:
        raise ValueError(f"a trade's size must be above 0, not {size_text}")
    return str(trade_id), number_text(price), size_text


def event_time(ts_event: object) -> int:
    """Returns the time in nanoseconds, or 0 if none was given, which means now."""
    time_ns = 0 if ts_event is None else read_time(ts_event, "ts_event")
    if not 0 <= time_ns < FAR_FUTURE:
        raise ValueError(f"ts_event: {format_time(time_ns)} is in no year from 1970 to 2115")
    return time_ns
