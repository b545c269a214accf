"""IEX DEEP 1.0: price levels, published when the venue says that an event is over."""

import struct
from typing import Final

from bookcast_core.book.replica import LIVE
from bookcast_core.freshness import FAR_FUTURE
from bookcast_handler.multicast.builder import AUCTIONS, BookBuilder, Stock

START: Final = struct.Struct("<BBq8s")  # type, flags, time, symbol
LEVEL: Final = struct.Struct("<BBq8sIq")  # then size and price
TRADE: Final = struct.Struct("<BBq8sIqq")  # then the trade's id
SYSTEM: Final = struct.Struct("<BBq")
EVENT_ENDS: Final = 1

BUY: Final = ord("8")
SELL: Final = ord("5")

_TRADE_TYPE: Final = ord("T")
_ABOUT_A_SYMBOL: Final = frozenset(b"TBHOAEDPIX")


class DeepBuilder(BookBuilder):
    def apply(self, messages: list[bytes], ts_recv: int) -> None:
        stocks, read_level = self._stocks, LEVEL.unpack_from
        for message in messages:
            try:
                kind = message[0]
                if kind != BUY and kind != SELL:
                    self._other(kind, message, ts_recv)
                    continue
                _, flags, ts_event, symbol, size, price = read_level(message)
                if not 0 <= ts_event < FAR_FUTURE:
                    raise struct.error
            except (struct.error, IndexError):
                if message:  # an empty message is legal, and only uses up a sequence number
                    self._unreadable(message, message[10:18], ts_recv)
                continue
            stock = stocks.get(symbol)
            if stock is None and (symbol in stocks or not (stock := self._add(symbol, symbol, ts_recv))):
                continue
            key = 2 * price if kind == BUY else 1 - 2 * price
            if not flags & EVENT_ENDS:
                stock.event[key] = size
                stock.in_event = True
            elif stock.live and not stock.in_event:
                stock.writer.commit_level(key, size, ts_event, ts_recv)
            else:
                stock.event[key] = size
                self._end_event(stock, ts_event, ts_recv)

    def load(self, messages: list[bytes], ts_recv: int) -> None:
        """A snapshot's messages are unordered, so its end-of-event flags and auction notices are ignored."""
        self.apply([message for message in messages if message[:1] != b"A"], ts_recv)
        for message in messages:
            if (stock := self._stocks.get(message[10:18])) and stock.in_event:
                self._end_event(stock, stock.ts_event, ts_recv)

    def _end_event(self, stock: Stock, ts_event: int, ts_recv: int) -> None:
        event, stock.event, stock.in_event = stock.event, {}, False
        if stock.live:
            stock.writer.stage_keys([*event], [*event.values()])
            stock.writer.commit(ts_event, ts_recv, LIVE)
            return
        for key, size in event.items():
            if size:
                stock.sizes[key] = size
            else:
                stock.sizes.pop(key, None)
        stock.ts_event = ts_event
        self._show(stock, ts_recv)

    def hide(self, reason: str, ts_recv: int) -> None:
        """Copies the levels back first, since only the writer keeps them while a book is live."""
        for stock in self._stocks.values():
            if stock and stock.live:
                stock.sizes, stock.ts_event = dict(zip(*stock.writer.book.levels.columns())), stock.writer.book.ts_event
        super().hide(reason, ts_recv)

    def _other(self, kind: int, message: bytes, ts_recv: int) -> None:
        is_known = kind in _ABOUT_A_SYMBOL or kind == ord("S")
        if is_known and not 0 <= SYSTEM.unpack_from(message)[2] < FAR_FUTURE:
            raise struct.error  # Every later hop would refuse such a time, so the message counts as unreadable.
        if kind not in _ABOUT_A_SYMBOL:
            if kind == ord("S"):
                _, code, ts_event = SYSTEM.unpack_from(message)
                self._system_event(code, ts_event, ts_recv)
            return
        if kind == _TRADE_TYPE:
            _, flags, ts_event, symbol, size, price, number = TRADE.unpack_from(message)
        else:
            _, flags, ts_event, symbol = START.unpack_from(message)
        stock = self._stocks[symbol] if symbol in self._stocks else self._add(symbol, symbol, ts_recv)
        if stock is None:
            return
        if kind == _TRADE_TYPE:
            if self.publishes_tape:
                stock.listed.trade(number, price, size, None, ts_event, ts_recv)
            return
        match message[:1]:
            case b"B" if self.publishes_tape:
                stock.writer.trade_break(str(TRADE.unpack_from(message)[6]), ts_event, ts_recv)
            case b"H":
                self._trading_status(stock, flags, ts_event, ts_recv)
            case b"O":
                stock.suspended = flags != ord("N")
                self._phase(stock, ts_event, ts_recv)
            case b"A" | b"E" as notice:  # an auction is coming, or is over
                stock.auction = AUCTIONS.get(flags) if notice == b"A" else None
                self._phase(stock, ts_event, ts_recv)
