"""Starts each subscription's bars where a history of them ended, and posts the provisional ones."""

from collections.abc import Callable
from contextlib import suppress
from typing import Final

from bookcast._books.tracked import Tracked
from bookcast._calls.undo import Journal, restore_item
from bookcast._connection.errors import BadMessage, parsed
from bookcast._mailbox import Mailbox
from bookcast._tape.tapes import Tapes
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol.records import open_bars
from bookcast_core.protocol.replies import BarsAnswer, Recent
from bookcast_core.protocol.subscription import canonical
from bookcast_core.tape.series import Bar, Series

_HISTORY_NS: Final = 60 * SECOND


class Bars:
    def __init__(self, mailbox: Mailbox, tapes: Tapes, clock: Callable[[], int], journal: Journal) -> None:
        self.in_use = False
        self._mailbox = mailbox
        self._tapes = tapes
        self._clock = clock
        self._journal = journal
        self._histories: dict[tuple[str, int], tuple[int, int]] = {}  # Where each ended, and when it was read.

    def history(self, answer: BarsAnswer, interval_ns: int, tracked: Tracked | None) -> list[Bar]:
        """The final bars, ending just before the first one that the stream has yet to hand over."""
        series, bars = Series(answer.name, interval_ns, answer.rules), list[Bar]()
        if series.base_ns is None:
            raise ValueError(f"{answer.name} {answer.rules.refusal(interval_ns)}")
        for each in (*series.add_page(answer), *series.close(answer.closed)):
            if isinstance(each, Bar):
                bars.append(each)
            else:
                bars.clear()  # Like trades, they stop at a hole.
        if tracked and (live := tracked.tape.series.get(interval_ns)):
            return [bar for bar in bars if bar.start < live.handed_ns]
        now_ns, histories, key = self._clock(), self._histories, (canonical(answer.name), interval_ns)
        self._mailbox.journal.append((restore_item, histories, key, histories.get(key)))
        histories.pop(key, None)
        histories[key] = series.final_ns, now_ns
        while now_ns - histories[oldest := next(iter(histories))][1] > _HISTORY_NS:
            del histories[oldest]
        return bars

    def start(self, tracked: Tracked, recent: Recent) -> bool:
        """True if the record begins a series. One that soon follows a history carries on from its end."""
        interval_ns, tape = recent.interval_ns, tracked.tape
        if interval_ns not in tracked.asked.bars:
            return False
        key, old, self.in_use = (canonical(tracked.name), interval_ns), tape.series.get(interval_ns), True
        self._journal.append((restore_item, self._histories, key, self._histories.get(key)))
        end_ns, read_ns = self._histories.pop(key, (None, NEVER))
        told = tape.start_bars(recent, end_ns if self._clock() - read_ns <= _HISTORY_NS else None)
        begun = tape.series[interval_ns] is not old
        if begun and tape.series[interval_ns].base_ns is None:
            self._mailbox.notify("no_bars", f"{tracked.name} {recent.rules.refusal(interval_ns)}", tracked.name)
        self._tapes.post(tracked, 0, told)
        return begun

    def post_provisional(self, tracked: Tracked) -> None:
        fields = tracked.replica.fields
        if fields.get("bars") and tracked.tape.epoch == tracked.book_epoch and not tracked.unsound():
            with suppress(BadMessage):  # The final bars do not depend on these.
                bars = tracked.tape.preview_bars(parsed(open_bars, fields))
                self._mailbox.entries += [(tracked, bar, 0, self._mailbox.arrival) for bar in bars]
