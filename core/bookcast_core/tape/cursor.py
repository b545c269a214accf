"""One reader's place in one instrument's events. The SDK, the gateway's JSON form and the archive's reader all use it.

It lets each event through once and in order, says where some are missing, and makes bars from what it lets through.
"""

from typing import Final, NamedTuple

import msgspec
from msgspec import Struct

from bookcast_core.log import NEVER
from bookcast_core.protocol import records
from bookcast_core.protocol.replies import Recent, TapeRecord
from bookcast_core.tape.bars import Closed
from bookcast_core.tape.repeats import REPEATED, Repeats
from bookcast_core.tape.series import Bar, Series

_UNSUBSCRIBED: Final = "for a while, no subscription asked for trades"

Told = records.EventRecord | Bar


class Origin(NamedTuple):
    """Where an event comes from."""

    source: str  # It is live, replay or sim.
    epoch: str


class LastPhase(NamedTuple):
    epoch: str
    seq: int
    mark: records.PhaseMark


class TapeCursor(Struct, eq=False):
    """Each method returns what the reader is to be told. `series` is only ever replaced, so a copy can undo a call."""

    name: str
    skipped: str = "the relay skipped events"  # The reason to give for a hole in the sequence.
    wants_trades: bool = True  # Without trades only phases come, so holes in the sequence are normal.
    has_trades: bool = False  # The reader has been told where its trades start.
    epoch: str | None = None
    seq: int = 0
    trade: records.TradeMark | None = None
    phase: LastPhase | None = None
    series: dict[int, Series] = {}  # By interval.
    _left_seq: int = 0  # The last event before the relay stopped sending this epoch's trades.
    _in_gap: bool = False  # The reader has been told of a gap since its last trade.

    def take(self, event: records.EventRecord, origin: Origin, repeats: Repeats | None) -> list[Told]:
        if event.seq <= self.seq:
            return []
        has_hole, self.seq = event.seq - event.count > self.seq and self.wants_trades, event.seq
        if has_hole:
            gap = self.gap(self.skipped, event.trade_id if isinstance(event, records.TradeRecord) else None)
            return [gap, *self.admit(event, origin, repeats)]
        return self.admit(event, origin, repeats)

    def admit(self, event: records.EventRecord, origin: Origin, repeats: Repeats | None) -> list[Told]:
        """Takes an event that is known to come next. It is dropped if another epoch has already told of it."""
        is_repeat = repeats is not None and repeats.is_repeat(self.name, origin.source, origin.epoch, event)
        if isinstance(event, records.TradeRecord):
            if is_repeat:
                self._restamp(event.ts_event)
                return [] if self._in_gap else [self.gap(REPEATED)]
            self.trade, self._in_gap = event.mark(), False
            for series in self.series.values() if self.series and not event.late else ():
                series.expect(event.ts_event)
        elif is_repeat:
            return []
        elif isinstance(event, records.BarRecord):
            return [event, *(told for series in self.series.values() for told in series.add(event))]
        elif isinstance(event, records.GapRecord):
            after_id = self.gap(event.reason).after_id
            return [msgspec.structs.replace(event, after_id=event.after_id or after_id)]
        elif isinstance(event, records.PhaseRecord):
            # Adding trades starts a tape from when they were asked for, which may be before a phase that has come.
            if self.phase and self.phase.epoch == origin.epoch and event.seq <= self.phase.seq:
                return []
            self.phase = LastPhase(origin.epoch, event.seq, event.mark())
        return [event]

    def gap(self, reason: str, before_id: str | None = None) -> records.GapRecord:
        """Notes that events are missing after the last trade."""
        for series in self.series.values():
            series.gap()
        self._in_gap = True
        return records.GapRecord.found(self.trade.id if self.trade else None, before_id, reason)

    def move_to(self, epoch: str, seq: int, trade: records.TradeMark | None = None) -> None:
        """Events go on after `seq`, and `trade` is the last up to there, if it is known."""
        self.epoch, self.seq, self.trade, self.has_trades = epoch, seq, trade or self.trade, self.wants_trades

    def pass_over(self, seq: int | None) -> None:
        """Moves past the next event, which could not be read."""
        self.seq += seq == self.seq + 1

    def place(self, record: TapeRecord, epoch: str) -> list[Told]:
        """Takes a relay's word on where the events go on."""
        seq, mark, last, new_epoch = record.event_seq, record.trade, self.trade, epoch != self.epoch
        moves_on = self.has_trades and not new_epoch and seq > self.seq
        told: list[Told] = []
        # A relay that is told to drop trades and to add them again starts afresh, and sees no gap in that.
        if record.gap or (moves_on and last and mark and mark.id != last.id):
            told.append(self.gap(record.gap or _UNSUBSCRIBED, record.before_id))
        if last and _may_stamp_differently(last, mark, new_epoch=new_epoch):
            self._restamp(mark.ts_event if mark else NEVER)
        if new_epoch:
            self._left_seq = 0
        elif seq < self._left_seq:
            seq, mark = self._left_seq, None  # The reader has had the trades up to there.
        if new_epoch or moves_on or not self.has_trades:
            self.move_to(epoch, seq, mark)
        self.has_trades = self.wants_trades
        return told

    def follow(self, *, trades: bool) -> list[Told]:
        """Takes a relay's word on whether it sends trades. The gap concerns only a reader who asks for them again."""
        self.wants_trades = trades
        if trades or not self.has_trades:
            return []
        gap = self.gap(_UNSUBSCRIBED)
        self.has_trades, self._left_seq, self._in_gap = False, self.seq, False
        return [gap]

    def start_bars(self, recent: Recent, had_until_ns: int | None) -> list[Bar | records.GapRecord]:
        """If the reader has had final bars by another way, they go on from `had_until_ns`, and otherwise from now."""
        interval_ns, rules, old = recent.interval_ns, recent.rules, self.series.get(recent.interval_ns)
        if old and (old.base_ns, old.rules.origin_ns) == (rules.base(interval_ns), rules.origin_ns):
            return old.add_page(recent.page)
        series = Series(self.name, interval_ns, rules)
        self.series = self.series | {interval_ns: series}
        if old:
            series.final_ns, series.handed_ns = old.final_ns, old.handed_ns
        elif had_until_ns is not None:
            series.final_ns = series.handed_ns = had_until_ns
        else:
            series.add_page(recent.page)  # The bars that this completes are from before the subscription.
            series.handed_ns = series.final_ns
            return []
        return series.add_page(recent.page)

    def keep_bars(self, intervals_ns: tuple[int, ...]) -> None:
        self.series = {interval_ns: each for interval_ns, each in self.series.items() if interval_ns in intervals_ns}

    def close_bars(self, closed: Closed) -> list[Bar | records.GapRecord]:
        return [told for series in self.series.values() for told in series.close(closed)]

    def preview_bars(self, bars: list[records.BarRecord]) -> list[Bar]:
        """The provisional bars that have changed, given the open ones in the book's fields."""
        return [bar for series in self.series.values() if (bar := series.preview(bars))]

    def _restamp(self, ts_event: int) -> None:
        for series in self.series.values():
            series.restamp(ts_event)


def _may_stamp_differently(last: records.TradeMark, mark: records.TradeMark | None, *, new_epoch: bool) -> bool:
    """Whether two handlers may, given the last trade received and the one after which the tape carries on."""
    if mark and mark.id == last.id:
        return mark.ts_event != last.ts_event
    return new_epoch and last.ts_event == last.ts_recv  # The venue gave no time, so each handler takes its own.
