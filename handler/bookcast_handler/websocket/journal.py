"""Records each change that a live source makes to its market, so that a replay can repeat it.

Frames alone would not give the same books: silence, timeouts and the answers to requests decide things too.
"""

from collections.abc import Collection, Sequence
from typing import Any, Final, Protocol

from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol.subscription import canonical
from bookcast_handler.files.capture import Entry
from bookcast_handler.publish.checks import check_message
from bookcast_handler.publish.publication import JITTER_NS, SignOfLife
from bookcast_handler.venue import CHANNELS, Adapter, Channel, Decoded, Listing, Signal
from bookcast_handler.websocket.market import Market, Symbol
from bookcast_handler.websocket.stream import Stream

HOLE: Final = "the recording has a hole here"


class Journal(Protocol):
    dropped: int

    def has_room(self) -> bool: ...

    def write(self, entry: Entry) -> None:
        """Never blocks."""

    def alerts(self) -> list[str]: ...


class JournalWriter:
    """Writes entries to a journal. If it is full they are dropped, and a hole is marked once it has room."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self._standing: dict[tuple[str, object], Entry] = {}  # these are written again after a hole
        self._hole_ns: int | None = None

    def add(self, entry: Entry) -> None:
        journal = self.journal
        if journal.has_room():
            self.mark_hole()
            journal.write(entry)
        else:
            journal.dropped += 1
            self._hole_ns = self._hole_ns or entry.ts_recv
        if entry.kind in ("listing", "socket", "doubt"):
            self._standing[entry.kind, canonical(entry.symbol) or entry.socket] = entry
        elif entry.kind == "closed":
            self._standing.pop(("socket", entry.socket), None)

    def mark_hole(self) -> None:
        if self._hole_ns is not None:
            for entry in (Entry(0, "hole"), *self._standing.values()):
                self.journal.write(Entry(self._hole_ns, entry.kind, entry.data, entry.symbol, entry.socket))
            self._hole_ns = None


class JournaledMarket:
    def __init__(self, market: Market, venue: type[Adapter], notes: JournalWriter | None = None) -> None:
        self.sign_of_life: SignOfLife | None = None  # from the last tick, on the clock of `ts_recv`
        self._market = market
        self._venue = venue
        self._notes = notes
        self._adapter = venue()
        self._replies = Stream(market, self._adapter)
        self._sockets: dict[int, tuple[Stream, dict[str, None], list[tuple[Decoded, int]]]] = {}
        self._holed = False

    def tick(self, ts_recv: int, tapes_heard_ns: int, quiet_ns: int, silence: tuple[int, str] | None) -> None:
        """Input is processed up to `ts_recv`. `silence` is how long the books have gone unheard, and why."""
        self._note(ts_recv, "tick", [tapes_heard_ns, quiet_ns, *(silence or ())])
        self.sign_of_life = SignOfLife(ts_recv - silence[0], quiet_ns, silence[1]) if silence else None
        self._market.clock.hear(ts_recv, tapes_heard_ns, quiet_ns + JITTER_NS)

    def listing(self, listing: Listing, ts_recv: int) -> Symbol:
        """Raises ValueError if it cannot be published."""
        symbol = self._market.add(listing.symbol)
        self._note(ts_recv, "listing", [listing.tick, listing.lot, listing.trading], listing.symbol)
        self._market.handle(listing, ts_recv)
        # After a hole the notes no longer say when to stop waiting for the venue's history.
        symbol.tape.fillable = self._venue.history_request is not Adapter.history_request and not self._holed
        return symbol

    def socket(self, number: int, symbols: Collection[str], books: bool, ts_recv: int) -> None:
        """Declares a new socket, or changes the canonical symbols of an existing one."""
        self._note(ts_recv, "socket", [list(symbols), books], socket=number)
        if number not in self._sockets:
            among: dict[str, None] = {}
            self._sockets[number] = Stream(self._market, self._venue(), among, books=books), among, []
        self._sockets[number][1].clear()
        self._sockets[number][1].update(dict.fromkeys(symbols))

    def closed(self, number: int, ts_recv: int) -> None:
        self._note(ts_recv, "closed", socket=number)
        del self._sockets[number]

    def read(self, number: int, data: str, ts_recv: int) -> Decoded:
        """Decodes a frame without recording it. The caller must then pass it to `take` or `hold`."""
        return self._sockets[number][0].read(data, ts_recv)

    def take(self, number: int, data: str, messages: Decoded, ts_recv: int) -> None:
        self._note(ts_recv, "frame", data, socket=number)
        self._apply(number, messages, ts_recv)

    def hold(self, number: int, data: str, messages: Decoded, ts_recv: int) -> None:
        self._note(ts_recv, "held", data, socket=number)
        self._sockets[number][2].append((messages, ts_recv))

    def release(self, number: int, ts_recv: int) -> None:
        self._note(ts_recv, "release", socket=number)
        held = self._sockets[number][2]
        for messages, received in held:
            self._apply(number, messages, received)
        held.clear()

    def snapshot(self, symbol: str, data: str, ts_recv: int) -> None:
        self._note(ts_recv, "snapshot", data, symbol)
        self._replies.take_snapshot(symbol, data, ts_recv)

    def history(self, symbol: str, data: str, ts_recv: int) -> bool:
        """Fills the tape from a page of trade history. Returns False if that made no progress."""
        self._note(ts_recv, "history", data, symbol)
        try:
            trades = self._adapter.history(symbol, data)
            for trade in trades:
                check_message(trade)
            return self._symbol(symbol).tape.fill(trades, ts_recv)
        except Exception as error:
            self._market.counters.note_failure(f"the history of {symbol}", error)
            return False

    def give_up(self, symbol: str, ts_recv: int) -> None:
        self._note(ts_recv, "give_up", None, symbol)
        self._symbol(symbol).tape.give_up(ts_recv)

    def doubt(self, symbol: str, reason: str | None, ts_recv: int) -> None:
        self._note(ts_recv, "doubt", reason, symbol)
        self._symbol(symbol).recovery.doubt(reason, ts_recv)

    def interrupt(
        self, reason: str, ts_recv: int, among: Collection[str], channels: Sequence[Channel] = CHANNELS
    ) -> None:
        if among:
            self._note(ts_recv, "interrupt", [reason, list(among), channels])
            self._market.interrupt(reason, ts_recv, among, channels)

    def lose_notes(self, ts_recv: int) -> None:
        self._holed = True
        self._market.interrupt(HOLE, ts_recv)
        for symbol in self._market.symbols.values():
            symbol.tape.fillable = False
            symbol.tape.give_up(ts_recv)

    def repeat(self, entry: Entry) -> None:
        """Repeats the change that an entry records. Raises ValueError or LookupError if it is malformed."""
        ts_recv, symbol, number = entry.ts_recv, entry.symbol, entry.socket
        match entry.kind, entry.data:
            case "frame" | "held", str(data):
                use = self.take if entry.kind == "frame" else self.hold
                use(number, data, self.read(number, data, ts_recv), ts_recv)
            case "tick", [int(heard_ns), int(quiet_ns), int(silent_ns), str(fault), *_]:
                self.tick(ts_recv, _time(heard_ns), _time(quiet_ns), (_time(max(0, silent_ns)), fault))
            case "tick", [int(heard_ns), int(quiet_ns)]:
                self.tick(ts_recv, _time(heard_ns), _time(quiet_ns), None)
            case "tick", _:  # with no signs of life, bars go by the clock alone
                self._market.clock.advance(ts_recv)
            case "listing", [str() | None as tick, str() | None as lot, bool() | None as trading, *_]:
                self.listing(Listing(symbol, tick, lot, trading), ts_recv)
            case "socket", [list(symbols), bool(books), *_] if _all_text(symbols):
                self.socket(number, symbols, books, ts_recv)
            case "closed", _:
                self.closed(number, ts_recv)
            case "release", _:
                self.release(number, ts_recv)
            case "snapshot", str(data):
                self.snapshot(symbol, data, ts_recv)
            case "history", str(data):
                self.history(symbol, data, ts_recv)
            case "give_up", _:
                self.give_up(symbol, ts_recv)
            case "doubt", str() | None as reason:
                self.doubt(symbol, reason, ts_recv)
            case "interrupt", [str(reason), list(among), list(channels), *_] if _all_text(among):
                self.interrupt(reason, ts_recv, among, channels)
            case "hole", _:
                self._sockets.clear()
                self.lose_notes(ts_recv)
            case "frame" | "held" | "listing" | "socket" | "snapshot" | "history" | "doubt" | "interrupt", _:
                raise ValueError(f"a {entry.kind} has the wrong data")

    def _apply(self, number: int, messages: Decoded, ts_recv: int) -> None:
        among = self._sockets[number][1]
        for message in messages:
            if not isinstance(message, Signal) and canonical(message.symbol) in among:
                self._market.handle(message, ts_recv)

    def _symbol(self, name: str) -> Symbol:
        return self._market.symbols[canonical(name)]

    def _note(self, ts_recv: int, kind: str, data: object = None, symbol: str = "", socket: int = 0) -> None:
        if self._notes:
            self._notes.add(Entry(ts_recv, kind, data, symbol, socket))


def _time(value: int) -> int:
    if not 0 <= value < FAR_FUTURE:
        raise ValueError("a time is out of range")
    return value


def _all_text(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)
