"""Turns each instrument's event records into trades, gaps, breaks, phases and bars, each once and in order."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import itemgetter
from typing import Final

from bookcast._books.tracked import LastPhase, Stream, Tracked
from bookcast._calls.undo import NO_JOURNAL, restore_item
from bookcast._checks import BadMessage, check_record, parse_open_bars, parse_tape, parsed
from bookcast._events import Bar, Phase, Trade, TradeBreak, TradeGap
from bookcast._mailbox import Entry, Event, Mailbox
from bookcast._tape.series import Series
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import Record
from bookcast_core.tape import events
from bookcast_core.tape.bars import Built, Closed, Rules
from bookcast_core.tape.events import PhaseMark, TradeMark
from bookcast_core.tape.repeats import REPEATED, Repeats

_BAR_MARK_NS: Final = 60 * SECOND
_LEVEL_BYTES: Final = 16
_UNSUBSCRIBED: Final = "for a while, no subscription asked for trades"


def _may_stamp_differently(last: TradeMark, mark: TradeMark | None, *, new_epoch: bool) -> bool:
    """Whether two handlers may, given the last trade received and the one after which the tape carries on."""
    if mark and mark.id == last.id:
        return mark.ts_event != last.ts_event
    return new_epoch and last.ts_event == last.ts_recv  # the venue gave no time, so each handler takes its own


class Tapes:
    def __init__(self, mailbox: Mailbox, clock: Callable[[], int], repeats: Repeats | None) -> None:
        self.has_bars = False
        self.journal = NO_JOURNAL  # of the records being received
        self._mailbox = mailbox
        self._clock = clock
        self._repeats = repeats
        self._bar_marks: dict[tuple[str, int], tuple[int, int]] = {}  # where a history ended, and when it was read
        # An every_update instrument's books and events wait here to be interleaved, each with its state sequence.
        self._updates: defaultdict[Tracked, list[tuple[int, Entry]]] = defaultdict(list)
        self._events: defaultdict[Tracked, list[tuple[int, Entry]]] = defaultdict(list)

    def mark_bars(self, key: str, interval_ns: int, end_ns: int) -> None:
        """A subscription that soon follows a history carries on from its end."""
        now_ns, marks, series = self._clock(), self._bar_marks, (key, interval_ns)
        self._mailbox.journal.append((restore_item, marks, series, marks.get(series)))
        marks.pop(series, None)
        marks[series] = end_ns, now_ns
        while now_ns - marks[oldest := next(iter(marks))][1] > _BAR_MARK_NS:
            del marks[oldest]

    def on_event(self, tracked: Tracked, record: Record, stream: Stream) -> None:
        events.check(record)
        kind, _, seq, count, state_seq, ts_event, ts_recv = record[:7]
        if seq <= tracked.event_seq:
            return
        name = tracked.name
        if seq - count > tracked.event_seq and tracked.spec.trades:
            self.post_gap(tracked, state_seq, record[7] if kind == kinds.TRADE else None, "the relay skipped events")
        tracked.event_seq = seq
        if repeats := self._repeats:
            self.journal.append((Repeats.forget, repeats, name, stream.source, stream.epoch, record))
        if repeats and repeats.is_repeat(name, stream.source, stream.epoch, record):
            if kind == kinds.TRADE:
                for series in tracked.series.values():
                    series.restamp(ts_event)
                if not tracked.in_gap:
                    self.post_gap(tracked, state_seq, None, REPEATED)
        elif kind == kinds.TRADE:
            tracked.trade, tracked.in_gap = (record[7], ts_event, ts_recv, record[8], record[9]), False
            trade = Trade.from_record(name, record)
            self._post(tracked, state_seq, trade, len(record[7]), seq)
            if tracked.series and not trade.late:
                for series in tracked.series.values():
                    series.expect(ts_event)
        elif kind == kinds.GAP:
            self.post_gap(tracked, state_seq, record[8], record[9], record[7])
        elif kind == kinds.BAR:
            for series in tracked.series.values():
                self._post_bars(tracked, state_seq, series.add(Built(*record[7:17])))
        elif kind == kinds.BREAK:
            self._post(tracked, state_seq, TradeBreak(name, record[7], ts_event, ts_recv), len(record[7]))
        elif kind == kinds.PHASE:
            # Adding trades starts a tape from when they were asked for, which may be before a phase that has come.
            if (last := tracked.phase) and last.epoch == stream.epoch and seq <= last.seq:
                return
            tracked.phase = LastPhase(stream.epoch, seq, PhaseMark.of(record[7], ts_event, ts_recv))
            if tracked.spec.books and not tracked.spec.every_update:
                self._post(tracked, state_seq, None)  # the book as the phase began comes first
            self._post(tracked, state_seq, Phase(name, record[7], ts_event, ts_recv), len(record[7]))

    def place(self, tracked: Tracked, record: Record, epoch: str) -> None:
        """Take a TAPE record."""
        seq, mark, gap, before_id = parse_tape(record)
        last, new_epoch = tracked.trade, epoch != tracked.event_epoch
        moves_on = tracked.tape_has_trades and not new_epoch and seq > tracked.event_seq
        # A relay that is told to drop trades and to add them again starts afresh, and sees no gap in that.
        if gap or (moves_on and last and mark and mark.id != last[0]):
            self.post_gap(tracked, 0, before_id, gap or _UNSUBSCRIBED)
        if last and _may_stamp_differently(TradeMark(*last), mark, new_epoch=new_epoch):
            for series in tracked.series.values():
                series.restamp(mark.ts_event if mark else NEVER)
        if new_epoch:
            tracked.tape_left_seq = 0
        elif seq < tracked.tape_left_seq:
            seq, mark = tracked.tape_left_seq, None  # the application has had the trades up to there
        if new_epoch or moves_on or not tracked.tape_has_trades:
            tracked.event_epoch, tracked.event_seq, tracked.trade = epoch, seq, mark or last
        tracked.tape_has_trades = tracked.spec.trades

    def stop_trades(self, tracked: Tracked) -> None:
        """The relay sends no more of them. Only an application that has asked for trades again is shown the gap."""
        if tracked.tape_has_trades:
            self.post_gap(tracked, 0, None, _UNSUBSCRIBED)
            tracked.tape_has_trades, tracked.tape_left_seq, tracked.in_gap = False, tracked.event_seq, False

    def close_bars(self, tracked: Tracked, record: Record) -> None:
        for series in tracked.series.values():
            self._post_bars(tracked, tracked.replica.seq, series.close(Closed.parse(record[2:])))

    def start_bars(self, tracked: Tracked, record: Record) -> bool:
        """Take a RECENT record. True if it begins a series."""
        check_record(record)
        interval_ns, rules, page = record[2], Rules.from_fields(record[3]), record[4]
        old = tracked.series.get(interval_ns)
        if interval_ns not in tracked.asked.bars:
            return False
        if old and (old.base_ns, old.rules.origin_ns) == (rules.base(interval_ns), rules.origin_ns):
            self._post_bars(tracked, 0, old.add_page(page))
            return False
        series = tracked.series[interval_ns] = Series(tracked.name, interval_ns, rules)
        self.has_bars = True
        key = canonical(tracked.name), interval_ns
        self.journal.append((restore_item, self._bar_marks, key, self._bar_marks.get(key)))
        mark = self._bar_marks.pop(key, None)
        if series.base_ns is None:
            self._mailbox.notify("no_bars", f"{tracked.name} {rules.refusal(interval_ns)}", tracked.name)
        if old:
            series.final_ns, series.handed_ns = old.final_ns, old.handed_ns
        elif mark and self._clock() - mark[1] <= _BAR_MARK_NS:
            series.final_ns = series.handed_ns = mark[0]
        else:
            series.add_page(page)  # those that it completes are from before the subscription
            series.handed_ns = series.final_ns
            return True
        self._post_bars(tracked, 0, series.add_page(page))
        return True

    def post_gap(
        self, tracked: Tracked, state_seq: int, before_id: str | None, reason: str, after_id: str | None = None
    ) -> None:
        for series in tracked.series.values():
            series.gap()
        tracked.in_gap = True
        after_id = after_id or (tracked.trade[0] if tracked.trade else None)
        size = len(reason) + len(after_id or "") + len(before_id or "")
        self._post(tracked, state_seq, TradeGap(tracked.name, after_id, before_id, reason), size)

    def post_update(self, tracked: Tracked) -> None:
        book = tracked.picture()
        bids, asks = book._picture.top
        self._mailbox.posted_bytes += _LEVEL_BYTES * (len(bids[0]) + len(asks[0]))
        tracked.updates_posted += 1
        self._updates[tracked].append((book.seq, (tracked, book, tracked.updates_posted, self._mailbox.arrival)))

    def post_provisional_bars(self, tracked: Tracked) -> None:
        packed = tracked.replica.fields.get("bars")
        if packed and tracked.event_epoch == tracked.book_epoch and not tracked.unsound():
            with suppress(BadMessage):  # the final bars do not depend on these
                open_bars = parsed(parse_open_bars, packed)
                bars = [series.preview(open_bars) for series in tracked.series.values()]
                self._mailbox.entries += [(tracked, bar, 0, self._mailbox.arrival) for bar in bars if bar]

    def flush(self) -> None:
        """The relay may send an instrument's events before or after its updates: books go where they belong."""
        if not (self._updates or self._events):
            return
        entries = self._mailbox.entries
        for tracked in self._updates | self._events:
            books, others = self._updates.pop(tracked, ()), self._events.pop(tracked, None)
            for _, entry in heapq.merge(books, others, key=itemgetter(0)) if others else books:
                entries.append(entry)

    def discard_unflushed(self) -> None:
        self._updates.clear()
        self._events.clear()

    def _post_bars(self, tracked: Tracked, state_seq: int, bars: Iterable[Bar | TradeGap]) -> None:
        for event in bars:
            self._post(tracked, state_seq, event)

    def _post(self, tracked: Tracked, state_seq: int, event: Event | None, size: int = 0, trade_seq: int = 0) -> None:
        mailbox = self._mailbox
        mailbox.posted_bytes += size
        if tracked.spec.every_update:
            self._events[tracked].append((state_seq, (tracked, event, trade_seq, mailbox.arrival)))
        else:
            mailbox.entries.append((tracked, event, trade_seq, mailbox.arrival))
