"""The sim market, which the WebSocket stand-in also plays, restated as the orders that an exchange would report.

A session starts with empty books. So a level of the sim market is hidden liquidity until it first changes.
"""

import random
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import accumulate, count
from typing import Final, NamedTuple

from bookcast_handler.sim import SimulatedSymbol
from bookcast_handler.venue import Print, Update

_CENT: Final = 100  # prices have four decimals
_BASE_CENTS: Final = 100_000  # added to each price, since the sim market can wander below zero and ITCH prices cannot
_TAPE_TRADES: Final = 100_000

Level = tuple[bool, int]  # whether it is an ask, and its price


class Order(NamedTuple):
    symbol: str
    reference: int
    selling: bool
    price: int
    shares: int


class Added(NamedTuple):
    order: Order


class Reduced(NamedTuple):
    order: Order  # before the reduction
    shares: int
    match: int | None = None  # the trade's number, or None if the shares were cancelled


class Replaced(NamedTuple):
    old: Order
    order: Order


class Trade(NamedTuple):
    """A trade against a hidden order, or the break of an earlier trade. Neither changes the book."""

    order: Order
    match: int
    broken: bool = False


class Status(NamedTuple):
    symbol: str
    halted: bool


Event = Added | Reduced | Replaced | Trade | Status


class OrderFlow:
    """The symbol of rank k has weight 1/k. A tick of the sim market is a cent here, and a lot is a share."""

    def __init__(self, symbols: Sequence[str], seed: int) -> None:
        self.symbols = list(symbols)
        self.orders: dict[str, dict[Level, list[Order]]] = {symbol: {} for symbol in symbols}  # oldest first
        self.levels: dict[str, dict[Level, int]] = {symbol: {} for symbol in symbols}
        self.halted: set[str] = set()
        self.tape: deque[tuple[str, int, int, int]] = deque(maxlen=_TAPE_TRADES)  # symbol, match, price, shares
        self._simulated = cache(partial(SimulatedSymbol, seed=seed))  # made on first use, as there may be thousands
        self._random = random.Random(seed)
        self._numbers = count(1)
        self._events = self._play()

    def next(self) -> Event:
        """`orders` and `levels` change one event at a time, so a snapshot can be taken between any two."""
        return next(self._events)

    def clear(self) -> None:
        for symbol in self.symbols:
            self.orders[symbol], self.levels[symbol] = {}, {}

    def _play(self) -> Iterator[Event]:
        weights = list(accumulate(1 / rank for rank in range(1, len(self.symbols) + 1)))
        while True:
            (symbol,), draw = self._random.choices(self.symbols, cum_weights=weights), self._random.random()
            if draw < (0.05 if symbol in self.halted else 0.001):
                self.halted ^= {symbol}
                yield Status(symbol, symbol in self.halted)
            elif draw > 0.999 and self.tape:
                symbol, match, price, shares = self.tape[-1]
                yield Trade(Order(symbol, 0, False, price, shares), match, broken=True)
            elif symbol not in self.halted:
                for message in self._simulated(symbol).next_event(0):
                    yield from self._execute(message) if isinstance(message, Print) else self._restate(message)

    def _execute(self, trade: Print) -> Iterator[Event]:
        level, wanted = (trade.side == "buy", _price(trade.price)), _units(trade.size)
        while wanted:
            shown = level in self.levels[trade.symbol]
            order, shares = self._reduce(trade.symbol, level, wanted) if shown else (None, wanted)
            wanted, match = wanted - shares, next(self._numbers)
            self.tape.append((trade.symbol, match, level[1], shares))
            yield Reduced(order, shares, match) if order else Trade(Order(trade.symbol, 0, *level, shares), match)

    def _restate(self, update: Update) -> Iterator[Event]:
        """Brings each level to its new size. An order that leaves one level while another grows is a replacement."""
        symbol, selling = update.symbol, bool(update.asks)
        sizes = {(selling, _price(price)): _units(size) for price, size in update.asks or update.bids}
        growing = [level for level, size in sizes.items() if size > self.levels[symbol].get(level, 0)]
        for level, size in sizes.items():
            while (excess := self.levels[symbol].get(level, 0) - size) > 0:
                order, shares = self._reduce(symbol, level, excess)
                moves = growing and shares == order.shares
                yield Replaced(order, self._add(symbol, growing.pop(), sizes)) if moves else Reduced(order, shares)
        for level in growing:
            yield Added(self._add(symbol, level, sizes))

    def _add(self, symbol: str, level: Level, sizes: dict[Level, int]) -> Order:
        order = Order(symbol, next(self._numbers), *level, sizes[level] - self.levels[symbol].get(level, 0))
        self.orders[symbol].setdefault(level, []).append(order)
        self.levels[symbol][level] = sizes[level]
        return order

    def _reduce(self, symbol: str, level: Level, most: int) -> tuple[Order, int]:
        """Takes up to `most` shares from the level's oldest order. Returns the order as it was, and the shares."""
        queue = self.orders[symbol][level]
        order, shares = queue[0], min(most, queue[0].shares)
        queue[:1] = [order._replace(shares=order.shares - shares)] if shares < order.shares else []
        self.levels[symbol][level] -= shares
        if not queue:
            del self.orders[symbol][level], self.levels[symbol][level]
        return order, shares


def _units(text: str) -> int:
    return int(text.replace(".", ""))


def _price(text: str) -> int:
    return (_BASE_CENTS + _units(text)) * _CENT
