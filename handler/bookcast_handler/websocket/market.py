"""Routes each message to its symbol's book or tape, so that a bad message affects only that symbol."""

from collections.abc import Collection
from typing import NamedTuple

from bookcast_core.protocol.subscription import canonical
from bookcast_handler import venue
from bookcast_handler.counters import VenueCounters
from bookcast_handler.publish.publication import Publication
from bookcast_handler.publish.writer import Writer
from bookcast_handler.venue import CHANNELS, Channel, Listing, Message, Print, Snapshot, Unreadable, Update
from bookcast_handler.websocket.recovery import Recovery
from bookcast_handler.websocket.tape import Tape


class Symbol(NamedTuple):
    writer: Writer
    recovery: Recovery
    tape: Tape


class Market:
    def __init__(self, name: str, sequencing: venue.Sequencing, publication: Publication, *, open_ended: bool) -> None:
        """With `open_ended`, a symbol is listed when data for it first comes; otherwise such data is skipped."""
        self.counters = VenueCounters()
        self.symbols: dict[str, Symbol] = {}  # by canonical symbol
        self.clock = publication.clock
        self._name = name
        self._sequencing = sequencing
        self._publication = publication
        self._open_ended = open_ended

    def add(self, symbol: str, tick: str | None = None, lot: str | None = None) -> Symbol:
        writer = self._publication.define(f"{self._name}:{symbol}", tick, lot)
        if canonical(symbol) not in self.symbols:
            recovery = Recovery(writer, self._sequencing, self.counters)
            self.symbols[canonical(symbol)] = Symbol(writer, recovery, Tape(writer, self.counters))
        return self.symbols[canonical(symbol)]

    def handle(self, message: Message, ts_recv: int) -> None:
        clock = self.clock
        symbol = self.symbols.get(canonical(message.symbol))
        try:
            if symbol is None:
                if not self._open_ended or isinstance(message, Listing | venue.Interruption):
                    return
                symbol = self.add(message.symbol)
            if isinstance(message, Update):
                if message.ts_event:
                    self._publication.time_feed("book", ts_recv - message.ts_event)
                    clock.time.observe(message.ts_event, ts_recv)
                    if ts_recv >= clock.due_ns:
                        clock.advance(ts_recv)
                symbol.recovery.on_update(message, ts_recv)
            elif isinstance(message, Print):
                if not message.resent:
                    self._publication.time_feed("trades", ts_recv - message.ts_event)
                symbol.tape.on_print(message, ts_recv)
            elif isinstance(message, Snapshot):
                clock.time.observe_snapshot(message.ts_event or 0, ts_recv)
                symbol.recovery.on_snapshot(message, ts_recv)
            elif isinstance(message, Listing):
                self.add(message.symbol, message.tick, message.lot)
                phase = "open" if message.trading else "halted"
                if message.trading is not None and phase != symbol.writer.book.fields.get("phase", "open"):
                    symbol.writer.phase(phase, ts_recv, ts_recv)
            elif isinstance(message, venue.Garbled):
                self.unreadable(Unreadable(message.reason, message.symbol, books=message.books), ts_recv)
            else:
                symbol.recovery.interrupt(message.reason, ts_recv)
        except Exception as error:
            self.unreadable(Unreadable(error, message.symbol, books=not isinstance(message, Print)), ts_recv)

    def unreadable(self, error: Unreadable, ts_recv: int, among: Collection[str] | None = None) -> None:
        """Resyncs whatever the message could have changed. `among` is its connection's canonical symbols."""
        about = f" for {error.symbol}" if error.symbol else ""
        reason = self.counters.note_failure(f"a message{about}", error.cause)
        if error.symbol is not None:
            among = [canonical(error.symbol)] if among is None or canonical(error.symbol) in among else []
        self.interrupt(reason, ts_recv, among, CHANNELS if error.books else ("trades",))

    def interrupt(
        self, reason: str, ts_recv: int, among: Collection[str] | None = None, channels: Collection[Channel] = CHANNELS
    ) -> None:
        for name in self.symbols if among is None else among:
            if symbol := self.symbols.get(name):
                if "book" in channels:
                    symbol.recovery.interrupt(reason, ts_recv)
                if "trades" in channels:
                    symbol.tape.interrupt(ts_recv)
