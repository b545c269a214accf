"""Work on every instrument of a feed, done a share at a time so that no turn is long."""

from collections.abc import Callable
from typing import Final, Generic, NamedTuple, TypeVar

from bookcast_core.freshness import FAR_FUTURE

T = TypeVar("T")

_SHARE: Final = 256


class _Order(NamedTuple, Generic[T]):
    number: int
    action: Callable[[T], None]


class Sweep(Generic[T]):
    """Call `settle` before changing a member, so that it gets its pending actions first, in their order."""

    def __init__(self) -> None:
        self.doubt_since_ns = FAR_FUTURE  # since when some book has been waiting to be marked stale
        self._members: list[T] = []
        self._settled: dict[T, int] = {}  # the number of the last order that each has had
        self._orders: dict[str, _Order[T]] = {}  # oldest first
        self._number = 0
        self._cursor = 0
        self._left = 0

    def is_pending(self) -> bool:
        return self._left > 0

    def add(self, member: T) -> None:
        self._members.append(member)
        self._settled[member] = self._number
        self._left += self._left > 0  # the cursor will pass it on its way round

    def order(self, kind: str, action: Callable[[T], None], doubt_since_ns: int = FAR_FUTURE) -> None:
        """Queues `action` for all members, in place of any pending one of its kind, and starts on it at once."""
        began = not self._left
        self._number += 1
        self._orders.pop(kind, None)
        self._orders[kind] = _Order(self._number, action)
        self._left = len(self._members)
        if began:
            self._cursor = 0
        self.doubt_since_ns = min(self.doubt_since_ns, doubt_since_ns)
        if began or self._left <= _SHARE:
            self.work()

    def settle(self, member: T) -> None:
        if self._left and (had := self._settled[member]) != self._number:
            self._settled[member] = self._number
            for order in self._orders.values():
                if order.number > had:
                    order.action(member)

    def work(self) -> None:
        for _ in range(min(self._left, _SHARE)):
            self._cursor %= len(self._members)
            self.settle(self._members[self._cursor])
            self._cursor += 1
            self._left -= 1
        if not self._left:
            self._orders.clear()
            self.doubt_since_ns = FAR_FUTURE
