"""A program's calls to a `Publisher`, as a handler's source. It does no I/O, and its owner holds a lock around it."""

import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, Final

from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_handler import sim
from bookcast_handler.publish.publication import JITTER_NS, Publication, SignOfLife
from bookcast_handler.publish.writer import Writer, as_reason
from bookcast_handler.venue import Unit
from bookcast_handler.websocket.live.liveness import MISSED_HEARTBEATS
from bookcast_handler.websocket.market import Market, Symbol

_SILENT: Final = "the publisher has gone silent"

log = logging.getLogger("bookcast.handler")


class Calls:
    """The calling threads write to `market`. This class detects silence, and spreads bulk work over turns."""

    kind = "live"

    def __init__(self, name: str, heartbeat_ns: int, wall_clock: Callable[[], int]) -> None:
        self.name = name
        self.spellings: list[str] = []  # the symbols as defined; append-only, so it is read without the lock
        self._heartbeat_ns = heartbeat_ns
        self._wall_clock = wall_clock
        self._symbols: dict[Writer, Symbol] = {}
        self._silent = self._closed = False

    def start(self, publication: Publication, now_ns: int) -> None:
        self.market = Market(self.name, replace(sim.SEQUENCING, unit=Unit.CONNECTION), publication, open_ended=False)
        self._publication = publication
        self._bulk = publication.bulk
        self._heard_ns = now_ns
        self._move_bars(now_ns)

    def step(self, now_ns: int) -> int:
        self._watch(now_ns)
        sign = SignOfLife(self._heard_ns, self._heartbeat_ns, _SILENT)
        self._publication.sign_of_life = None if self._closed else sign
        self._move_bars(now_ns)
        if self.market.clock.busy:
            return now_ns
        return FAR_FUTURE if self._silent or self._closed else self._silent_from_ns()

    def status(self) -> dict[str, Any]:
        return asdict(self.market.counters) | {"alerts": [_SILENT] if self._silent else []}

    def begin_call(self, symbol: Symbol | None, now_ns: int) -> None:
        """Records any silence that this call ends, and applies the bulk work still pending for `symbol`."""
        self._watch(now_ns)
        if symbol:
            self._bulk.settle(symbol.writer)

    def hear(self, now_ns: int) -> None:
        """Notes a successful call. It runs after the change, so a book that becomes live again includes it."""
        self._heard_ns = now_ns
        if self._silent:
            self._silent = False
            self._doubt(None, FAR_FUTURE)
            self._doubt_bars()

    def define(self, name: str, tick: str | None, lot: str | None) -> None:
        symbol = self.market.add(name, tick, lot)
        if symbol.writer not in self._symbols:
            self._symbols[symbol.writer] = symbol
            self.spellings.append(name)

    def mark_stale(self, symbol: Symbol | None, reason: str, now_ns: int) -> None:
        ts_recv = self._wall_clock()

        def disown(writer: Writer) -> None:
            self._symbols[writer].recovery.abandon(reason, ts_recv)
            self._symbols[writer].tape.lose(ts_recv)

        log.warning("%s is stale: %s", symbol.writer.instrument.name if symbol else "every book", as_reason(reason))
        if symbol:
            disown(symbol.writer)
        else:
            self._bulk.order("stale", disown, now_ns)

    def close(self, now_ns: int) -> None:
        self._closed, ts_recv = True, self._wall_clock()
        self._doubt_bars()
        self._bulk.order(
            "doubt", lambda each: self._symbols[each].recovery.doubt("the publisher has closed", ts_recv), now_ns
        )

    def _silent_from_ns(self) -> int:
        return self._heard_ns + MISSED_HEARTBEATS * self._heartbeat_ns

    def _watch(self, now_ns: int) -> None:
        if now_ns >= self._silent_from_ns() and not (self._silent or self._closed):
            self._silent = True
            self._doubt_bars()
            self._doubt(_SILENT, now_ns)

    def _doubt_bars(self) -> None:
        """Puts the open bars in doubt, because a silent source may have trades that it has not passed on."""
        ts_recv = self._wall_clock()
        self._bulk.order("bars", lambda writer: writer.bars.doubt(ts_recv))

    def _doubt(self, reason: str | None, since_ns: int) -> None:
        ts_recv = self._wall_clock()

        def doubt(writer: Writer) -> None:
            recovery = self._symbols[writer].recovery
            if recovery.joined:  # otherwise the book is already stale, with a more specific reason
                recovery.doubt(reason, ts_recv)

        self._bulk.order("doubt", doubt, since_ns)

    def _move_bars(self, now_ns: int) -> None:
        """Bars close once a call shows that time has passed, but wait at most a second, and not in a silence."""
        ts_recv, awaited_ns = self._wall_clock(), min(self._heartbeat_ns, SECOND)
        unheard_ns = 0 if self._silent or self._closed else now_ns - self._heard_ns - self._heartbeat_ns + awaited_ns
        self.market.clock.hear(ts_recv, ts_recv - max(0, unheard_ns), SECOND + JITTER_NS)
