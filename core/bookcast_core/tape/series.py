"""Bars of one interval, put together from those of a built interval. Each final one comes out once, in order."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Final

import msgspec

from bookcast_core.book.numbers import EXACT, to_decimal
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol.records import BarRecord, GapRecord
from bookcast_core.protocol.replies import BarsPage
from bookcast_core.tape.bars import Closed, Rules

_MISSING: Final = "final bars are missing"


@dataclass(frozen=True, slots=True)
class Bar:
    """The trades whose `ts_event` is in the `interval` seconds from `start`."""

    instrument: str
    interval: float
    start: int
    open: Decimal
    high: Decimal
    low: Decimal
    close: Decimal
    volume: Decimal
    final: bool  # until then it is provisional, and a later Bar with the same start replaces it
    incomplete: bool  # some of its trades may be missing


class Series:
    def __init__(self, instrument: str, interval_ns: int, rules: Rules) -> None:
        self.interval_ns = interval_ns
        self.rules = rules
        self.base_ns = rules.base(interval_ns)
        self.final_ns = NEVER  # the end of the last final bar; nothing before it comes out again
        self.handed_ns = NEVER  # The end of the last final bar that the application has taken.
        self.provisional: Bar | None = None  # Only the newest is shown, and any older one is skipped.
        self._instrument = instrument
        self._known_ns = NEVER  # the end of the last built bar
        self._pending: Bar | None = None
        self._seam_ns: int | None = None  # built bars are in doubt, up to the first whole one that ends after this
        self._owed: dict[int, BarRecord | None] = {}  # built bars known to have opened, by end, each as last seen

    def save(self) -> dict[str, Any]:
        return self.__dict__ | {"_owed": self._owed.copy()}

    def restore(self, saved: dict[str, Any]) -> None:
        self.__dict__.update(saved)

    def expect(self, ts_event: int) -> None:
        """A trade has come in time, so its bar must."""
        if self.base_ns:
            self._owed.setdefault(self.rules.start(ts_event, self.base_ns) + self.base_ns, None)

    def add(self, built: BarRecord) -> list[Bar | GapRecord]:
        if built.interval_ns != self.base_ns:
            return []
        return self._settle(built.start) + self._take(built)

    def add_page(self, page: BarsPage) -> list[Bar | GapRecord]:
        """Take what a relay remembers."""
        out = [event for built in page.bars() for event in self.add(built)]
        if page.gap:
            self.gap()
        return out

    def gap(self) -> None:
        if self._pending:
            self._pending = replace(self._pending, incomplete=True)

    def restamp(self, ts_event: int) -> None:
        """A new handler stamps trades differently, so one may be in its bars and the old one's, or in neither.

        `ts_event` is its stamp for the last trade that the old one gave.
        """
        self.gap()
        self._seam_ns = ts_event if self._seam_ns is None else max(ts_event, self._seam_ns)

    def close(self, closed: Closed) -> list[Bar | GapRecord]:
        return [*self._settle(closed.through_ns), *self._finish(closed)]

    def preview(self, open_bars: list[BarRecord]) -> Bar | None:
        """The provisional bar, if it has changed."""
        floor_ns = max(self._known_ns, self.final_ns)
        built = next((each for each in open_bars if each.interval_ns == self.base_ns and each.end > floor_ns), None)
        if built:
            self._owed[built.end] = built
        bar = self._extended(built) if built else self._pending
        if bar is None or bar == self.provisional:
            return None
        self.provisional = bar
        return bar

    def _settle(self, through_ns: int) -> list[Bar | GapRecord]:
        """A handler that dies takes its open bars with it, and its successor may have begun too late to have them."""
        out: list[Bar | GapRecord] = []
        for end_ns in sorted(end_ns for end_ns in self._owed if end_ns <= through_ns):
            if last_seen := self._owed.pop(end_ns):
                out += self._take(msgspec.structs.replace(last_seen, incomplete=True))
            elif end_ns > max(self._known_ns, self.final_ns):
                self.gap()
                out.append(GapRecord.found(None, None, _MISSING))
        return out

    def _take(self, built: BarRecord) -> list[Bar | GapRecord]:
        if built.end <= max(self._known_ns, self.final_ns):
            return []
        if built.whole_since > self._known_ns:
            self.gap()
        out: list[Bar | GapRecord] = [*self._finish(Closed(built.start))]
        if (built.previous_end or NEVER) > max(self._known_ns, self.final_ns) > NEVER:
            out.append(GapRecord.found(None, None, _MISSING))
        self._pending, self._known_ns = self._extended(built), built.end
        if self._seam_ns is not None and built.end > self._seam_ns and not built.incomplete:
            self._seam_ns = None
        return [*out, *self._finish(Closed(built.end))]

    def _finish(self, closed: Closed) -> list[Bar]:
        bar = self._pending
        if bar is None:
            return []
        cut_short = bar.start + self.interval_ns > closed.through_ns
        if cut_short and not closed.ended:
            return []
        self._pending, self.provisional, self.final_ns = None, None, bar.start + self.interval_ns
        return [replace(bar, final=True, incomplete=bar.incomplete or cut_short)]

    def _extended(self, built: BarRecord) -> Bar:
        start, bar = self.rules.start(built.start, self.interval_ns), self._pending
        first, high, low, close, volume = map(
            to_decimal, (built.open, built.high, built.low, built.close, built.volume)
        )
        incomplete = built.incomplete or self._seam_ns is not None or built.whole_since > max(start, self._known_ns)
        if bar and bar.start == start:
            first, high, low, volume = bar.open, max(bar.high, high), min(bar.low, low), EXACT.add(bar.volume, volume)
            incomplete |= bar.incomplete
        return Bar(
            self._instrument, self.interval_ns / SECOND, start, first, high, low, close, volume, False, incomplete
        )
