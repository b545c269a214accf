"""The stand-in's book and trades for a symbol. It shares no code with the handler's books, which it tests."""

import heapq
from collections import deque
from decimal import Decimal
from typing import Final

from bookcast_handler.venue import Print, Snapshot, Update

Level = tuple[str, str]

_TRADES_KEPT: Final = 5000


class NotRecorded(Exception):
    """The capture does not hold the answer."""


class Product:
    def __init__(self, symbol: str, first: Snapshot) -> None:
        self.symbol = symbol
        self.trades: deque[Print] = deque(maxlen=_TRADES_KEPT)
        self.recorded_snapshot: str | None = None  # a capture's own snapshot, served while it can still join
        self.depth = first.depth
        levels = [*first.bids, *first.asks]
        self.price_decimals = max((_decimals(price) for price, _ in levels), default=0)
        self.size_decimals = max((_decimals(size) for _, size in levels), default=0)
        self.tick, self.lot = (f"{Decimal(1).scaleb(-each):f}" for each in (self.price_decimals, self.size_decimals))
        self.apply(first)

    def apply(self, message: Snapshot | Update | Print) -> None:
        if isinstance(message, Print):
            self.trades.append(message)
            return
        if isinstance(message, Snapshot):
            self._sides: tuple[dict[Decimal, Level], ...] = {}, {}  # by rank, the best lowest
        elif 0 < message.last <= self.seq:
            return
        self.seq: int = message.last
        self.ts_event = message.ts_event or 0
        for sign, side, changes in zip((-1, 1), self._sides, (message.bids, message.asks)):
            for price, size in changes:
                if Decimal(size):
                    side[sign * Decimal(price)] = price, size
                else:
                    side.pop(sign * Decimal(price), None)
            for rank in sorted(side)[self.depth :] if self.depth else ():
                del side[rank]
        if isinstance(message, Snapshot):
            self._edges = [max(side) if message.bounded and side else Decimal("Infinity") for side in self._sides]

    def top(self, depth: int | None) -> list[list[Level]]:
        """Returns bids and asks, best first, down to the last level that is known to be complete."""
        return [
            [side[rank] for rank in heapq.nsmallest(depth or len(side), side) if rank <= edge]
            for side, edge in zip(self._sides, self._edges)
        ]

    def is_known(self) -> bool:
        """False once the price has left the range of a capture's snapshot."""
        return all(known or not side for known, side in zip(self.top(1), self._sides))


def _decimals(text: str) -> int:
    return len(f"{Decimal(text):f}".partition(".")[2])
