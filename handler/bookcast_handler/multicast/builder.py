"""Builds a venue's books from its messages, and decides when each is published.

A builder keeps the levels of each unpublished book. So a new one can load a snapshot while the old one still
publishes trades, and books can go stale and become live again with no request to the venue.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final

from bookcast_handler.multicast.directory import Listed, StockDirectory
from bookcast_handler.publish.writer import Writer

# The two venues share their system event codes, except for the start of regular hours (Q and R).
_HOURS: Final = {
    ord("O"): "off-hours",
    ord("S"): "pre-market",
    ord("Q"): "open",
    ord("R"): "open",
    ord("M"): "post-market",
    ord("E"): "off-hours",
    ord("C"): "off-hours",
}
_STATUSES: Final = {ord("T"): None, ord("P"): "paused", ord("O"): "auction", ord("Q"): "auction"}
AUCTIONS: Final = {ord("O"): "opening-auction", ord("C"): "closing-auction"}


@dataclass(slots=True, eq=False)
class Stock:
    listed: Listed
    writer: Writer
    sizes: dict[int, int] = field(default_factory=dict)  # by level key, as of the last complete event
    event: dict[int, int] = field(default_factory=dict)  # the changes of an event that is not over
    in_event: bool = False
    orders: dict[int, tuple[int, int]] = field(default_factory=dict)  # level key and shares, by order reference
    ts_event: int = 0
    sound: bool = True  # no message has contradicted its levels
    live: bool = False  # its book is published, so each change goes straight to the writer
    status: str | None = None
    suspended: bool = False  # an operational halt, which applies to this venue alone
    auction: str | None = None


class BookBuilder(ABC):
    def __init__(self, directory: StockDirectory, *, publishes_tape: bool, whole: bool) -> None:
        self.publishes_tape = publishes_tape  # whether this builder publishes trades, breaks and phases
        self.whole = whole  # whether it has had every message, or a snapshot in their place
        self.spoiled = False  # whether some book is known to be wrong, and needs a snapshot
        self.showing = False
        self._directory = directory
        self._stocks: dict[Hashable, Stock | None] = {}  # None marks a symbol that is not published
        self._unshown: dict[Stock, None] = {}
        self._hours: str | None = None

    @abstractmethod
    def apply(self, messages: list[bytes], ts_recv: int) -> None: ...

    def load(self, messages: list[bytes], ts_recv: int) -> None:
        """Applies some of a snapshot's messages."""
        self.apply(messages, ts_recv)

    def take_over(self, old: "BookBuilder") -> None:
        """Starts to publish in place of `old`, which must have reached the same message."""
        self.publishes_tape = True
        for key, stock in old._stocks.items():
            if stock and stock.in_event and (successor := self._stocks.get(key)):
                successor.in_event = True  # the snapshot may have been cut inside that event

    def show(self) -> None:
        self.showing = True
        self._unshown = dict.fromkeys(filter(None, self._stocks.values()))

    def show_some(self, levels: int, ts_recv: int) -> bool:
        """Publishes waiting books, up to about `levels` levels in all. Returns True if more are waiting."""
        while self._unshown and levels > 0:
            stock, _ = self._unshown.popitem()
            levels -= 16 + len(stock.sizes)
            self._show(stock, ts_recv)
        return bool(self._unshown)

    def hide(self, reason: str, ts_recv: int) -> None:
        self.showing = False
        self._unshown.clear()
        for stock in filter(None, self._stocks.values()):
            stock.live = False
        self._directory.hide(reason, ts_recv)

    def lose_place(self, reason: str, ts_recv: int) -> None:
        self.whole = False
        self.hide(reason, ts_recv)
        for stock in filter(None, self._stocks.values()):
            stock.in_event = False  # the message that ends the event may be one of those lost

    def _add(self, key: Hashable, symbol: bytes, ts_recv: int) -> Stock | None:
        listed = self._directory.find(symbol, ts_recv)
        stock = self._stocks[key] = Stock(listed, listed.writer) if listed else None
        if stock and self.showing:
            self._unshown[stock] = None
        return stock

    def _show(self, stock: Stock, ts_recv: int) -> None:
        if not self.showing or stock.live:
            return
        self._phase(stock, stock.ts_event or ts_recv, ts_recv)
        if stock.sound and not stock.in_event:
            stock.live = True
            stock.listed.show(stock.sizes, stock.ts_event or ts_recv, ts_recv)

    def _spoil(self, stock: Stock, reason: str, ts_recv: int) -> None:
        if stock.sound and self.whole:
            self._directory.counters.note("contradictions", f"{stock.writer.instrument.name} is stale: {reason}")
            self.spoiled = True
            stock.sound = stock.live = False
            if self.publishes_tape:
                stock.listed.hide(reason, ts_recv)

    def _unreadable(self, message: bytes, key: Hashable, ts_recv: int) -> None:
        """`key` identifies the message's symbol. If it is unknown, any book may be affected."""
        reason = f"the venue sent a {message[:1].decode('latin-1')!r} message that cannot be read"
        self._directory.counters.note("unreadable", f"{reason} ({len(message)} bytes)")
        if key not in self._stocks:
            self.spoiled, self.whole = True, False
            if self.publishes_tape:
                self.hide(reason, ts_recv)
                self._directory.trade_gap(reason, ts_recv)
        elif stock := self._stocks[key]:
            self._spoil(stock, reason, ts_recv)
            if self.publishes_tape:
                stock.listed.trade_gap(reason, ts_recv)

    def _system_event(self, code: int, ts_event: int, ts_recv: int) -> None:
        self._hours = _HOURS.get(code, self._hours)
        for stock in filter(None, self._stocks.values()):
            if self._hours != "open":
                stock.auction = None
            self._phase(stock, ts_event, ts_recv)

    def _trading_status(self, stock: Stock, code: int, ts_event: int, ts_recv: int) -> None:
        stock.status = _STATUSES.get(code, "halted")
        self._phase(stock, ts_event, ts_recv, "open")

    def _phase(self, stock: Stock, ts_event: int, ts_recv: int, otherwise: str | None = None) -> None:
        if self.publishes_tape:
            own = "halted" if stock.suspended else stock.status or stock.auction
            shown = stock.writer.book.fields.get("phase")
            stock.listed.phase(own or self._hours or otherwise or (shown and "open"), ts_event, ts_recv)
