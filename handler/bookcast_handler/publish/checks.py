"""The limits that every later hop applies to a source's values. They are checked here, once, before any is used."""

from typing import Final

from bookcast_core.book.replica import LEVELS_MAX
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol.records import TRADE_ID_CHARACTERS_MAX
from bookcast_core.protocol.wire import describe
from bookcast_handler.venue import Message, Print, Snapshot, Update

_ID_NUMBER_MAX: Final = 10**TRADE_ID_CHARACTERS_MAX // 10
_BOOK_MESSAGES: Final = (Update, Snapshot)
_SIDES: Final = ("buy", "sell", None)


def check_message(message: Message) -> None:
    """Raises ValueError. Prices and sizes are left to the writer, which checks them as it converts them."""
    if not isinstance(message.symbol, str):
        raise TypeError(f"an adapter gave the symbol {describe(message.symbol)}, which is not text")
    if isinstance(message, _BOOK_MESSAGES):
        if message.ts_event is not None:
            _check_time(message.ts_event)
        check_depth(len(message.bids) + len(message.asks))
    elif isinstance(message, Print):
        _check_time(message.ts_event)
        check_trade(message.id, message.side)
        if not (isinstance(message.price, str) and isinstance(message.size, str)):
            raise ValueError("a trade's price and size must be text")


def check_depth(levels: int) -> None:
    if levels > LEVELS_MAX:
        raise ValueError(f"a book or an update may have at most {LEVELS_MAX:,} levels")


def check_trade(trade_id: object, side: object) -> None:
    if isinstance(trade_id, str):
        usable = 0 < len(trade_id) <= TRADE_ID_CHARACTERS_MAX and trade_id.isprintable()
    else:
        usable = isinstance(trade_id, int) and abs(trade_id) < _ID_NUMBER_MAX
    if not usable:
        shown = "one so large" if isinstance(trade_id, int) else describe(trade_id)
        raise ValueError(
            f"a trade's id is an integer or 1 to {TRADE_ID_CHARACTERS_MAX:,} printable characters, not {shown}"
        )
    if side not in _SIDES:
        raise ValueError(f"a side is 'buy', 'sell' or None, not {describe(side)}")


def _check_time(ts_event: object) -> None:
    if type(ts_event) is not int or not 0 <= ts_event < FAR_FUTURE:
        raise ValueError(f"a time is whole nanoseconds from 1970 to 2115, not {describe(ts_event)}")
