"""Publishes one symbol's trades once each and in order, with a gap wherever some may be missing."""

import logging
from typing import Final

from bookcast_core.book.numbers import Number, parse
from bookcast_core.freshness import MS
from bookcast_handler.counters import VenueCounters
from bookcast_handler.publish.writer import Writer
from bookcast_handler.venue import Print

HELD_MAX: Final = 20_000

_REMEMBERED_IDS: Final = 4096
_INTERRUPTED: Final = "the venue's stream was interrupted"

log = logging.getLogger("bookcast.handler")


class Tape:
    def __init__(self, writer: Writer, counters: VenueCounters) -> None:
        self.fillable = False  # if set, trades after a hole wait for `fill` or `give_up`
        self.last: Print | None = None
        self.held: dict[int | str, tuple[Print, int]] = {}
        self.interrupted = False  # trades since `last` may have been missed
        self.breaks = 0  # counts interruptions, so that history requested before the latest is ignored
        self._writer = writer
        writer.bars.tape_in_doubt = lambda: self.interrupted or bool(self.held)
        self._counters = counters
        self._newest_ts_event = 0
        self._opaque_ids: dict[str, None] = {}
        self._following = False  # False while the venue resends trades from before the first subscription

    def interrupt(self, ts_recv: int) -> None:
        """Notes a break in the stream. Consecutive ids will show any loss; with other ids, loss is assumed."""
        if self.held:
            self.give_up(ts_recv)
        self._following = self.interrupted = True
        self.breaks += 1

    def lose(self, ts_recv: int) -> None:
        """Publishes a gap at once, for a source that may have missed trades and has no history to ask."""
        self.interrupt(ts_recv)
        self.give_up(ts_recv)

    def on_print(self, trade: Print, ts_recv: int) -> None:
        numbers = _numbers(trade)
        if self.fillable and self._follows_hole(trade):
            self.held.setdefault(trade.id, (trade, ts_recv))
            if len(self.held) >= HELD_MAX:
                self.give_up(ts_recv)
        elif not self.held:
            self._take(trade, numbers, ts_recv)
        else:
            if self._restarts(trade):
                self.give_up(ts_recv)
            self._take(trade, numbers, ts_recv)
            if self.last is trade and self.held:
                self._counters.note("reorders", f"{self._writer.instrument.name}: trade {trade.id} came out of order")
            self._release()

    def fill(self, history: list[Print], ts_recv: int) -> bool:
        """Takes the trades after the last one from a page of history. Returns False if that made no progress.

        The page must hold the last trade just as the stream gave it: that proves that it is the same tape.
        """
        last = self.last
        start = next((index for index, trade in enumerate(history) if last and trade.id == last.id), None)
        if last is None or start is None or _facts(history[start]) != _facts(last):
            return False
        page = [(trade, _numbers(trade)) for trade in history[start + 1 :]]
        self.interrupted = False
        for trade, numbers in page:
            if trade.id in self.held or self._follows_hole(trade):
                break
            self._counters.filled_trades += 1
            self._take(trade, numbers, ts_recv)
            self._newest_ts_event = max(self._newest_ts_event, trade.ts_event + MS)  # REST rounds times its own way
        if isinstance(last.id, int):
            self.interrupted = bool(page)  # another page may follow
        else:
            self.interrupted = bool(self.held) and not any(trade.id in self.held for trade, _ in page)
        self._release()
        return self.last is not last or not (self.interrupted or self.held)

    def give_up(self, ts_recv: int) -> None:
        """Publishes a gap for the hole, and then the trades that were waiting behind it."""
        held, self.held = list(self.held.values()), {}
        if not held and self.interrupted:
            self._gap(None, _INTERRUPTED, ts_recv, ts_recv)
            self.interrupted = False
        for trade, received in sorted(held, key=lambda each: each[0].id if isinstance(each[0].id, int) else 0):
            self._take(trade, _numbers(trade), received)

    def _follows_hole(self, trade: Print) -> bool:
        last = self.last
        if last is None or (trade.resent and not self._following):
            return False
        if isinstance(trade.id, str):
            return self.interrupted and trade.id not in self._opaque_ids
        return isinstance(last.id, int) and trade.id > last.id + 1

    def _restarts(self, trade: Print) -> bool:
        """Whether the ids have restarted: a duplicate would not have a lower id and a later time."""
        last = self.last
        if not (last and isinstance(last.id, int) and isinstance(trade.id, int)):
            return False
        return trade.id <= last.id and trade.ts_event > self._newest_ts_event

    def _release(self) -> None:
        while self.held and self.last:
            if isinstance(self.last.id, int):
                waiting = self.held.pop(self.last.id + 1, None)
            else:
                waiting = None if self.interrupted else self.held.pop(next(iter(self.held)))
            if waiting is None:
                return
            self._take(waiting[0], _numbers(waiting[0]), waiting[1])

    def _take(self, trade: Print, numbers: tuple[Number, Number], ts_recv: int) -> None:
        last = self.last
        gap = _INTERRUPTED if self.interrupted else None
        if isinstance(trade.id, str):
            if not self._remember(trade.id):
                self._count_duplicate(trade)
                if not self.held:
                    self.interrupted = False  # the resent history overlaps ours, so nothing fell between
                return
        elif last and isinstance(last.id, int):
            if trade.id <= last.id and not self._restarts(trade):
                self._count_duplicate(trade)
                if trade.resent and trade.id == last.id:  # any that were missed come next
                    self.interrupted = False
                return
            gap = "the venue's trade ids skip" if trade.id > last.id else "the venue's trade ids started again"
            gap = None if trade.id == last.id + 1 else gap
        self._following |= not trade.resent
        if gap and self._following:
            self._gap(str(trade.id), gap, trade.ts_event, ts_recv)
        self.last, self.interrupted = trade, False
        self._newest_ts_event = max(self._newest_ts_event, trade.ts_event)
        if self._following and numbers[1][0]:  # an empty print only uses up an id
            self._counters.trades += 1
            self._writer.trade(str(trade.id), *numbers, trade.side, trade.ts_event, ts_recv)

    def _count_duplicate(self, trade: Print) -> None:
        about = f"{self._writer.instrument.name}: skipped a repeat of trade {trade.id}"
        self._counters.note("duplicate_trades", about, logging.INFO)

    def _gap(self, before_id: str | None, reason: str, ts_event: int, ts_recv: int) -> None:
        after_id = str(self.last.id) if self.last else None
        self._counters.trade_gaps += 1
        log.warning(
            "%s may lack trades between %s and %s: %s", self._writer.instrument.name, after_id, before_id, reason
        )
        self._writer.trade_gap(after_id, before_id, reason, ts_event, ts_recv)

    def _remember(self, trade_id: str) -> bool:
        if trade_id in self._opaque_ids:
            return False
        if len(self._opaque_ids) >= 2 * _REMEMBERED_IDS:
            self._opaque_ids = dict.fromkeys(list(self._opaque_ids)[_REMEMBERED_IDS:])
        self._opaque_ids[trade_id] = None
        return True


def _numbers(trade: Print) -> tuple[Number, Number]:
    price, size = parse(trade.price), parse(trade.size)
    if size[0] < 0:
        raise ValueError("a trade's size is negative")
    return price, size


def _facts(trade: Print) -> object:
    return _numbers(trade), trade.side
