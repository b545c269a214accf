"""Work on every instrument of a feed, done a share at a time so that no turn is long."""

from collections.abc import Callable
from typing import Final, NamedTuple

from bookcast_core.freshness import FAR_FUTURE
from bookcast_handler.publish.writer import Writer

_SHARE: Final = 256


class _Order(NamedTuple):
    number: int
    action: Callable[[Writer], None]


class BulkActions:
    """Call `settle` before changing a writer, so that it gets its pending actions first, in their order."""

    def __init__(self) -> None:
        self.doubt_since_ns = FAR_FUTURE  # since when some book has been waiting to be marked stale
        self._writers: list[Writer] = []
        self._settled: dict[Writer, int] = {}  # the number of the last order that each has had
        self._orders: dict[str, _Order] = {}  # oldest first
        self._number = 0
        self._cursor = 0
        self._left = 0

    def is_pending(self) -> bool:
        return self._left > 0

    def add(self, writer: Writer) -> None:
        self._writers.append(writer)
        self._settled[writer] = self._number
        self._left += self._left > 0  # the cursor will pass it on its way round

    def order(self, kind: str, action: Callable[[Writer], None], doubt_since_ns: int = FAR_FUTURE) -> None:
        """Queues `action` for all writers, in place of any pending one of its kind, and starts on it at once."""
        began = not self._left
        self._number += 1
        self._orders.pop(kind, None)
        self._orders[kind] = _Order(self._number, action)
        self._left = len(self._writers)
        if began:
            self._cursor = 0
        self.doubt_since_ns = min(self.doubt_since_ns, doubt_since_ns)
        if began or self._left <= _SHARE:
            self.work()

    def settle(self, writer: Writer) -> None:
        if self._left and (had := self._settled[writer]) != self._number:
            self._settled[writer] = self._number
            for order in self._orders.values():
                if order.number > had:
                    order.action(writer)

    def work(self) -> None:
        for _ in range(min(self._left, _SHARE)):
            self._cursor %= len(self._writers)
            self.settle(self._writers[self._cursor])
            self._cursor += 1
            self._left -= 1
        if not self._left:
            self._orders.clear()
            self.doubt_since_ns = FAR_FUTURE
