"""A source that plays a capture through its venue's adapter."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, Final

from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_handler.files.capture import NOTES_FORMAT, BadLine, Capture, CaptureError, Entry
from bookcast_handler.publish.publication import Publication
from bookcast_handler.venue import Signal, Unreadable
from bookcast_handler.websocket.journal import Journal, JournaledMarket
from bookcast_handler.websocket.market import Market
from bookcast_handler.websocket.stream import Stream
from bookcast_handler.websocket.venues import find_venue

_ENTRIES_PER_TURN: Final = 256
_DISK_WAIT_NS: Final = 5 * MS

log = logging.getLogger("bookcast.handler")


class Replay:
    kind = "replay"

    def __init__(
        self, capture: Capture, symbols: Sequence[str] = (), speed: float | None = 1.0, start_after_ns: int = 0
    ) -> None:
        """A `speed` of None plays the capture as fast as possible."""
        self.name = canonical(capture.header.venue)
        try:
            self._adapter = find_venue(self.name)()
        except ValueError as error:
            raise CaptureError(f"{capture.path} is of an {error}") from None
        recorded = [symbol.strip().upper() for symbol in capture.header.symbols]
        self._symbols = [symbol.strip().upper() for symbol in symbols] or recorded
        for symbol in self._symbols:
            if recorded and symbol not in recorded:
                raise CaptureError(f"unknown symbol {symbol!r} in {capture.path}; {suggest(symbol, recorded)}")
        self.ended = False
        self.header = capture.header
        self.journal: Journal | None = None  # playing pauses while this is full, so that no entry is dropped
        self._noted = capture.header.capture == NOTES_FORMAT
        self._open_ended = not symbols
        self._entries: Iterator[Entry | BadLine] = iter(capture)
        self._speed = speed
        self._start_ns = start_after_ns
        self._next: Entry | None = None
        self._first_ts_recv: int | None = None
        self._ts_recv = 0
        self._connected = False

    def start(self, publication: Publication, now_ns: int) -> None:
        self._start_ns += now_ns
        self._publication = publication
        self.market = Market(self.name, self._adapter.sequencing, publication, open_ended=self._open_ended)
        self._stream = Stream(self.market, self._adapter)
        self._journaled = JournaledMarket(self.market, type(self._adapter))
        for symbol in () if self._noted else self._symbols:
            self.market.add(symbol)
        # Define the instruments now, so that clients who connect before playing starts can find them.
        while self._noted and (entry := self._read()):
            if entry.kind not in ("tick", "listing"):
                self._next = entry
                break
            self._take(entry)

    def step(self, now_ns: int) -> int:
        if self.ended or now_ns < self._start_ns:
            return FAR_FUTURE if self.ended else self._start_ns
        due_ns = self._play_some(now_ns)
        sign = None if self.ended else self._journaled.sign_of_life
        self._publication.sign_of_life = sign and sign.replayed(self._position_ns(now_ns), now_ns)
        return due_ns

    def status(self) -> dict[str, Any]:
        return asdict(self.market.counters) | {"alerts": self.journal.alerts() if self.journal else []}

    def _position_ns(self, now_ns: int) -> int:
        """Returns the present on the capture's clock, which keeps running between entries."""
        if not (self._speed and self._next and self._first_ts_recv):
            return self._ts_recv
        return min(self._next.ts_recv, self._first_ts_recv + int((now_ns - self._start_ns) * self._speed))

    def _play_some(self, now_ns: int) -> int:
        due_ns = now_ns
        for _ in range(_ENTRIES_PER_TURN):
            if self.journal and not self.journal.has_room():
                return now_ns + _DISK_WAIT_NS
            entry = self._next = self._next or self._read()
            if entry is None:
                self._end()
                return FAR_FUTURE if self.ended else now_ns
            if self._first_ts_recv is None:
                self._first_ts_recv = entry.ts_recv
            if self._speed:
                due_ns = self._start_ns + int((entry.ts_recv - self._first_ts_recv) / self._speed)
                if due_ns > now_ns:
                    break
            self._next = None
            self._take(entry)
        return due_ns

    def _read(self) -> Entry | None:
        try:
            for entry in self._entries:
                if isinstance(entry, Entry):
                    return entry
                self.market.unreadable(Unreadable(entry.cause), self._ts_recv)
                if self._noted:
                    self._journaled.lose_notes(self._ts_recv)
                if self.journal:
                    self.journal.write(Entry(self._ts_recv, "frame"))  # a frame with no data replays as unreadable
        except CaptureError as error:
            log.error("%s; the replay ends there", error)
        return None

    def _take(self, entry: Entry) -> None:
        if self.journal:
            self.journal.write(entry)
        if self._noted:
            self._repeat(entry)
        else:
            self._play(entry)

    def _repeat(self, entry: Entry) -> None:
        entry.ts_recv = self._ts_recv = entry.ts_recv or self._ts_recv
        if entry.symbol and not self._open_ended and entry.symbol.upper() not in self._symbols:
            return
        try:
            self._journaled.repeat(entry)
        except (ValueError, LookupError) as error:
            self.market.counters.note("unreadable", f"cannot repeat a {entry.kind:.20} of the capture: {error!r:.200}")
            self._journaled.lose_notes(entry.ts_recv)

    def _play(self, entry: Entry) -> None:
        market, data = self.market, entry.data
        ts_recv = self._ts_recv = entry.ts_recv
        if entry.kind == "open":
            if self._connected:
                market.interrupt("the connection to the venue was lost; waiting for a snapshot", ts_recv)
            self._connected, self._stream = True, Stream(market, self._adapter)
        elif entry.kind not in ("frame", "snapshot"):
            return
        elif not isinstance(data, str):
            market.unreadable(Unreadable(f"a {entry.kind}'s data must be text", entry.symbol or None), ts_recv)
        elif entry.kind == "frame":
            for message in self._stream.read(data, ts_recv):
                if not isinstance(message, Signal):
                    market.handle(message, ts_recv)
        else:
            self._stream.take_snapshot(entry.symbol, data, ts_recv)

    def _end(self) -> None:
        self.market.clock.end(self._ts_recv)
        if self.market.clock.busy:
            return
        self.ended, self._publication.feed.ended_at = True, self._ts_recv
        self._publication.bulk.order("phase", lambda each: each.phase("closed", each.book.ts_event, self._ts_recv))
        counters = self.market.counters
        log.info("the replay has ended after %d updates and %d trades", counters.updates, counters.trades)
