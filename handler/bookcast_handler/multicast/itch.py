"""Nasdaq TotalView-ITCH 5.0: orders, folded into price levels. Each message is a whole event."""

import struct
from datetime import date, datetime, time
from typing import Final
from zoneinfo import ZoneInfo

from bookcast_core.book.replica import LIVE
from bookcast_core.freshness import SECOND
from bookcast_handler.multicast.builder import AUCTIONS, BookBuilder, Stock
from bookcast_handler.websocket.times import epoch_ns

# Every message starts with its type, a locate code, and eight bytes: a tracking number, then the time of day.
START: Final = struct.Struct(">cHQ")
ADD: Final = struct.Struct(">cHQQcI8sI")  # then reference, side, shares, symbol, price
DELETE: Final = struct.Struct(">cHQQ")  # reference
CANCEL: Final = struct.Struct(">cHQQI")  # reference, shares
REPLACE: Final = struct.Struct(">cHQQQII")  # old reference, new reference, shares, price
EXECUTED: Final = struct.Struct(">cHQQIQ")  # reference, shares, match
EXECUTED_AT: Final = struct.Struct(">cHQQIQcI")  # reference, shares, match, printable, price
HIDDEN_TRADE: Final = struct.Struct(">cHQQcI8sIQ")  # reference, side, shares, symbol, price, match
CROSS: Final = struct.Struct(">cHQQ8sIQc")  # shares, symbol, price, match, kind
BREAK: Final = DELETE  # match
TIME_OF_DAY: Final = (1 << 48) - 1

_SYMBOL_OFFSETS: Final = {b"R": 11, b"H": 11, b"h": 11, b"A": 24, b"F": 24, b"P": 24, b"Q": 19, b"I": 28}
_ABOUT_ORDERS: Final = frozenset((b"A", b"F", b"D", b"U", b"X", b"E", b"C"))
_KNOWN: Final = frozenset((*_SYMBOL_OFFSETS, *_ABOUT_ORDERS, b"B", b"S"))
_EASTERN: Final = ZoneInfo("America/New_York")
_HALF_A_DAY_NS: Final = 12 * 3600 * SECOND


def midnight_ns(day: date) -> int:
    return epoch_ns(datetime.combine(day, time(), _EASTERN))


def trading_day(ts: int) -> date:
    return datetime.fromtimestamp(ts // SECOND, _EASTERN).date()


class ItchBuilder(BookBuilder):
    _midnight_ns: int | None = None

    def apply(self, messages: list[bytes], ts_recv: int) -> None:
        stocks, read_start = self._stocks, START.unpack_from
        for message in messages:
            try:
                kind, locate, stamp = read_start(message)
                stock = stocks.get(locate)
                if stock is None and locate in stocks:
                    continue
                if self._midnight_ns is None:
                    self._midnight_ns = midnight_ns(trading_day(ts_recv - (stamp & TIME_OF_DAY) + _HALF_A_DAY_NS))
                ts_event = self._midnight_ns + (stamp & TIME_OF_DAY)
                if stock is None:
                    if kind == b"S":
                        self._system_event(message[11], ts_event, ts_recv)
                    if not (stock := self._locate(kind, locate, message, ts_recv)):
                        continue
                if kind in _ABOUT_ORDERS:
                    self._order(stock, kind, message, ts_event, ts_recv)
                else:
                    self._other(stock, kind, message, ts_event, ts_recv)
            except (struct.error, IndexError, ValueError):
                if message[:1] in _KNOWN:
                    self._unreadable(message, int.from_bytes(message[1:3]) if len(message) > 2 else None, ts_recv)

    def _locate(self, kind: bytes, locate: int, message: bytes, ts_recv: int) -> Stock | None:
        offset = _SYMBOL_OFFSETS.get(kind)
        if offset is None:
            if self.whole and kind in _ABOUT_ORDERS:
                raise ValueError("an order of a symbol that the venue has not named")
            return None
        (symbol,) = struct.unpack_from("8s", message, offset)
        if not locate:
            raise ValueError("locate code 0 is for the whole market")
        return self._add(locate, symbol, ts_recv)

    def _order(self, stock: Stock, kind: bytes, message: bytes, ts_event: int, ts_recv: int) -> None:
        orders, sizes = stock.orders, stock.sizes
        new_reference = match = removal = None
        if kind == b"A" or kind == b"F":
            _, _, _, new_reference, side, new_shares, _, price = ADD.unpack_from(message)
            if side != b"B" and side != b"S":
                raise ValueError("an order with no side")
            if not new_shares:
                return
            selling = side == b"S"
        else:
            shares = price = None
            if kind == b"D":
                reference = DELETE.unpack_from(message)[3]
            elif kind == b"U":
                _, _, _, reference, new_reference, new_shares, price = REPLACE.unpack_from(message)
            elif kind == b"X":
                _, _, _, reference, shares = CANCEL.unpack_from(message)
            elif kind == b"E":
                _, _, _, reference, shares, match = EXECUTED.unpack_from(message)
            else:
                _, _, _, reference, shares, match, printable, price = EXECUTED_AT.unpack_from(message)
                match = match if printable == b"Y" else None  # otherwise an auction's one trade includes it
            order = orders.pop(reference, None)
            if order is None:
                self._unknown_order(stock, match, price, shares or 0, ts_event, ts_recv)
                return
            key, resting = order
            selling = key & 1 == 1
            left = 0 if shares is None else resting - shares
            if left > 0:
                orders[reference] = key, left
            elif left:
                self._spoil(stock, "the venue took more shares from an order than it had", ts_recv)
                left = 0
            if total := sizes.pop(key) - resting + left:
                sizes[key] = total
            if kind == b"U":
                removal = key, total
        if new_reference is not None and new_shares:
            if new_reference in orders:
                self._spoil(stock, "the venue added an order twice", ts_recv)
            key = 1 - 2 * price if selling else 2 * price
            orders[new_reference] = key, new_shares
            total = sizes[key] = sizes.get(key, 0) + new_shares
        stock.ts_event = ts_event
        if not stock.live:
            self._show(stock, ts_recv)
        elif removal:
            stock.writer.stage_keys([removal[0], key], [removal[1], total])
            stock.writer.commit(ts_event, ts_recv, LIVE)
        else:
            stock.writer.commit_level(key, total, ts_event, ts_recv)
        if match is not None and self.publishes_tape:
            price = abs(key >> 1) if price is None else price
            stock.listed.trade(match, price, shares or 0, "buy" if selling else "sell", ts_event, ts_recv)

    def _unknown_order(
        self, stock: Stock, match: int | None, price: int | None, shares: int, ts_event: int, ts_recv: int
    ) -> None:
        self._spoil(stock, "the venue changed an order that it had not added", ts_recv)
        if match is not None and self.publishes_tape:
            if price is None:
                stock.listed.trade_gap(f"trade {match} was against an order whose price was never received", ts_recv)
            else:
                stock.listed.trade(match, price, shares, None, ts_event, ts_recv)

    def _other(self, stock: Stock, kind: bytes, message: bytes, ts_event: int, ts_recv: int) -> None:
        match kind:
            case b"P" if self.publishes_tape:
                shares, _, price, number = HIDDEN_TRADE.unpack_from(message)[5:]
                stock.listed.trade(number, price, shares, None, ts_event, ts_recv)
            case b"Q":
                shares, _, price, number, _ = CROSS.unpack_from(message)[3:]
                if self.publishes_tape:
                    stock.listed.trade(number, price, shares, None, ts_event, ts_recv)
                stock.auction = None
                self._phase(stock, ts_event, ts_recv)
            case b"B" if self.publishes_tape:
                stock.writer.trade_break(str(BREAK.unpack_from(message)[3]), ts_event, ts_recv)
            case b"H":
                self._trading_status(stock, message[19], ts_event, ts_recv)
            case b"h" if message[19] == ord("Q"):  # an operational halt of this market, not of BX or PSX
                stock.suspended = message[20] == ord("H")
                self._phase(stock, ts_event, ts_recv)
            case b"I":
                stock.auction = AUCTIONS.get(message[48])
                self._phase(stock, ts_event, ts_recv)
