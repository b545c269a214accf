"""Seeded order flow, and the books and tape that follow from it."""

import random
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Final, NamedTuple

CENT: Final = 100  # prices have four decimals

_RESTING: Final = 60  # orders a symbol, about
_TAPE_TRADES: Final = 100_000


class Order(NamedTuple):
    symbol: str
    reference: int
    selling: bool
    price: int
    shares: int


class Added(NamedTuple):
    order: Order


class Reduced(NamedTuple):
    order: Order  # as it was
    shares: int
    match: int | None = None  # of the trade, unless the shares were cancelled


class Replaced(NamedTuple):
    old: Order
    order: Order


class HiddenTrade(NamedTuple):
    order: Order
    match: int


class Broken(NamedTuple):
    order: Order
    match: int


class Status(NamedTuple):
    symbol: str
    halted: bool


Event = Added | Reduced | Replaced | HiddenTrade | Broken | Status


class OrderFlow:
    """The symbol of rank k has weight 1/k. About one event in twenty is a trade."""

    def __init__(self, symbols: Sequence[str], seed: int) -> None:
        self.symbols = list(symbols)
        self.orders: dict[str, list[Order]] = {symbol: [] for symbol in symbols}
        self.levels: dict[str, dict[tuple[bool, int], int]] = {symbol: {} for symbol in symbols}
        self.halted: set[str] = set()
        self.tape: deque[tuple[str, int, int, int]] = deque(maxlen=_TAPE_TRADES)  # symbol, match, price, shares
        self._random = random.Random(seed)
        self._weights = list(accumulate(1 / rank for rank in range(1, len(symbols) + 1)))
        self._centres = {symbol: self._random.randrange(1000, 50_000) * CENT for symbol in symbols}
        self._number = 0

    def next(self) -> Event:
        draw = self._random.random()
        (symbol,) = self._random.choices(self.symbols, cum_weights=self._weights)
        orders = self.orders[symbol]
        self._number += 1
        if draw < (0.05 if symbol in self.halted else 0.0005):
            self.halted ^= {symbol}
            return Status(symbol, symbol in self.halted)
        if self._random.random() * 2 * _RESTING > len(orders) + 0.1 * _RESTING or not orders:
            return Added(self._rest(self._new(symbol, self._random.random() < 0.5)))
        order = orders.pop(self._random.randrange(len(orders)))
        self._change(order, -order.shares)
        if draw < 0.2:
            return Replaced(order, self._rest(self._new(symbol, order.selling)))
        if draw < 0.87 or symbol in self.halted:
            return Reduced(order, order.shares)
        if draw > 0.98:
            self._rest(order)
            if draw > 0.999 and self.tape:
                symbol, match, price, shares = self.tape[-1]
                return Broken(Order(symbol, 0, False, price, shares), match)
            self.tape.append((symbol, self._number, order.price, order.shares))
            return HiddenTrade(order, self._number)
        shares = min(order.shares, self._random.randrange(1, 600))
        if shares < order.shares:
            self._rest(order._replace(shares=order.shares - shares))
        if draw < 0.91:
            return Reduced(order, shares)
        self.tape.append((symbol, self._number, order.price, shares))
        return Reduced(order, shares, self._number)

    def clear(self) -> None:
        for symbol in self.symbols:
            self.orders[symbol], self.levels[symbol] = [], {}

    def _new(self, symbol: str, selling: bool) -> Order:
        distance = self._random.randrange(1, 21) * CENT
        price = self._centres[symbol] + (distance if selling else -distance)
        return Order(symbol, self._number, selling, price, self._random.randrange(1, 10) * 100)

    def _rest(self, order: Order) -> Order:
        self.orders[order.symbol].append(order)
        self._change(order, order.shares)
        return order

    def _change(self, order: Order, shares: int) -> None:
        levels, level = self.levels[order.symbol], (order.selling, order.price)
        if total := levels.pop(level, 0) + shares:
            levels[level] = total
