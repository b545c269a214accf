"""Folds a relay's messages into instruments, and puts what the application should see in the mailbox."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, Final

from bookcast._book import Book, Proof
from bookcast._events import Bar, Phase, Trade, TradeBreak, TradeGap
from bookcast._mailbox import Entry, Event, Mailbox
from bookcast._series import Series
from bookcast._tracked import Stream, Tracked
from bookcast_core import events, kinds
from bookcast_core.bars import Built, Closed, Rules
from bookcast_core.book import OutOfStep, updates_of
from bookcast_core.freshness import SECOND, check_time
from bookcast_core.subscription import Want, fold
from bookcast_core.wire import Malformed, Record, optional, required, unpack_one

_ABOUT_INSTRUMENT: Final = frozenset((kinds.DIGEST, kinds.SYNC, kinds.TAPE, kinds.EXPIRED, kinds.CLOSED, kinds.RECENT))
_BAR_MARK_NS: Final = 60 * SECOND


class Receiver:
    def __init__(
        self,
        mailbox: Mailbox,
        clock: Callable[[], int],
        asked_for: Callable[[str], Want | None],
        send: Callable[[Record], None],
    ) -> None:
        self.tracked: dict[str, Tracked] = {}  # by folded name
        self.streams: dict[int, Stream] = {}  # of this connection, by the relay's number for the feed
        self.old_streams: list[Stream] = []  # ended, but still vouching for books that have not moved on
        self.streams_moved = False  # so some old ones may be out of use
        self.feeds: dict[str, tuple[str, str]] = {}  # epoch and source of every feed met, by name
        self.no_feed: str | None = None
        self.relay = ""
        self._has_bars = False
        self._bar_marks: dict[tuple[str, int], tuple[int, int]] = {}  # where a history ended, and when it was read
        self._mailbox = mailbox
        self._clock = clock
        self._asked_for = asked_for
        self._send = send
        self._changed: dict[Tracked, None] = {}
        self._updates: defaultdict[Tracked, list[Book]] = defaultdict(list)  # this message's, for every_update
        self._events: defaultdict[Tracked, list[tuple[int, Entry]]] = defaultdict(list)  # with their state sequences

    def end_streams(self, cause: str) -> None:
        for stream in self.streams.values():
            self._end(stream, cause)
        self.streams, self.no_feed = {}, None

    def forget(self, key: str) -> None:
        tracked = self.tracked.pop(key)
        tracked.touch()
        tracked.ask(Want(books=False, trades=False))
        tracked.stream = None
        for stream in self.streams.values():
            if stream.by_id.get(tracked.wire_id) is tracked:
                del stream.by_id[tracked.wire_id]

    def mark_bars(self, key: str, interval_ns: int, end_ns: int) -> None:
        """A subscription that soon follows a history carries on from its end."""
        now_ns, marks = self._clock(), self._bar_marks
        marks.pop((key, interval_ns), None)
        marks[key, interval_ns] = end_ns, now_ns
        while now_ns - marks[oldest := next(iter(marks))][1] > _BAR_MARK_NS:
            del marks[oldest]

    def receive(self, records: list[Record], sent_ns: int, ages: list[Any]) -> list[Record]:
        """Returns the records that are about no instrument or feed."""
        others = []
        stream = self.streams.get(0)
        try:
            for record in records:
                kind = record[0]
                if kind < kinds.FIRST_UNSEQUENCED or kind in _ABOUT_INSTRUMENT:
                    if stream and (tracked := stream.by_id.get(record[1])):
                        try:
                            if kind > kinds.DELTA or tracked.want.every_update:
                                self._on_instrument(tracked, record, stream)
                            # Nearly every record comes this way, so it takes the fewest calls.
                            elif tracked.book_epoch == stream.epoch and tracked.replica.apply(record):
                                tracked.touch()
                                self._changed[tracked] = None
                        except OutOfStep as error:
                            self._resync(tracked, error)
                        except BaseException:
                            tracked.replica.joiner.leave()  # it may be half applied
                            self._on_change(tracked)
                            raise
                elif kind == kinds.FROM:
                    stream = self.streams[record[1]]
                elif kind == kinds.OPEN and stream:
                    self._open(stream, *record[1:4])
                elif kind == kinds.FEED:
                    self._on_feed(*record[1:3])
                    stream = self.streams.get(0)
                else:
                    others.append(record)
        finally:
            self._post_books()
        # Only now, so that the proof of this message never covers a picture that it replaced.
        for number, age_ns in enumerate(ages):
            if age_ns is not None and (stream := self.streams.get(number)):
                proved_ns = sent_ns - age_ns if check_time(age_ns) > 0 else sent_ns
                if proved_ns > stream.proof.proved_ns:
                    stream.proof.proved_ns = proved_ns
        return others

    def _on_instrument(self, tracked: Tracked, record: Record, stream: Stream) -> None:
        kind = record[0]
        if kind < kinds.FIRST_EVENT:
            self._on_state(tracked, record, stream.epoch)
        elif kind < kinds.FIRST_UNSEQUENCED:
            self._on_event(tracked, record)
        elif kind == kinds.DIGEST:
            if tracked.book_epoch == stream.epoch:
                tracked.replica.verify(record)
        elif kind == kinds.SYNC:
            self._sync(tracked, record[2], stream)
        elif kind == kinds.TAPE:
            self._place_tape(tracked, record, stream.epoch)
        elif kind == kinds.CLOSED:
            for series in tracked.series.values():
                self._post_bars(tracked, tracked.replica.seq, series.close(Closed.parse(record[2:])))
        elif kind == kinds.RECENT:
            self._start_bars(tracked, record[2], Rules.from_fields(record[3]), record[4])
        else:
            message = f"{tracked.name}: the relay no longer has the updates that we missed, and sent a snapshot"
            self._mailbox.notify("cursor_expired", message, tracked.name)

    def _resync(self, tracked: Tracked, error: OutOfStep) -> None:
        self._post_books()
        self._mailbox.drop_updates(tracked)
        self._mailbox.notify(error.kind, f"{tracked.name}: {error}; rebuilding the book", tracked.name)
        tracked.withheld = f"client: {error}"
        self._on_change(tracked)
        self._send([kinds.RESYNC, tracked.name])

    def _on_state(self, tracked: Tracked, record: Record, epoch: str) -> None:
        if kinds.SNAPSHOT <= record[0] <= kinds.VIEW:
            if tracked.rebuild(record, epoch):
                self._on_change(tracked)
        elif tracked.book_epoch == epoch:
            for update in updates_of(record) if record[0] == kinds.RUN else (record,):
                if tracked.replica.apply(update):
                    self._on_change(tracked)

    def _on_change(self, tracked: Tracked) -> None:
        tracked.touch()
        self._changed[tracked] = None
        if tracked.want.every_update and not tracked.unsound():
            tracked.updates_waiting += 1
            self._updates[tracked].append(tracked.picture())

    def _on_event(self, tracked: Tracked, record: Record) -> None:
        events.check(record)
        kind, _, seq, count, state_seq, ts_event, ts_recv = record[:7]
        name, after_id = tracked.name, tracked.trade[0] if tracked.trade else None
        if seq <= tracked.event_seq:
            return
        if seq - count > tracked.event_seq and tracked.want.trades:
            gap = TradeGap(name, after_id, record[7] if kind == kinds.TRADE else None, "the relay skipped events")
            self._post_gap(tracked, state_seq, gap)
        tracked.event_seq = seq
        if kind == kinds.TRADE:
            tracked.trade = record[7], ts_event
            trade = Trade.from_record(name, record)
            self._post(tracked, state_seq, trade, seq)
            if tracked.series and not trade.late:
                for series in tracked.series.values():
                    series.expect(ts_event)
        elif kind == kinds.GAP:
            self._post_gap(tracked, state_seq, TradeGap(name, record[7] or after_id, *record[8:10]))
        elif kind == kinds.BAR:
            for series in tracked.series.values():
                self._post_bars(tracked, state_seq, series.add(Built(*record[7:17])))
        elif kind == kinds.BREAK:
            self._post(tracked, state_seq, TradeBreak(name, record[7], ts_event, ts_recv))
        elif kind == kinds.PHASE:
            if tracked.want.books and not tracked.want.every_update:
                self._mailbox.entries.append((tracked, None, 0))  # the book as the phase began comes first
            self._post(tracked, state_seq, Phase(name, record[7], ts_event, ts_recv))

    def _start_bars(self, tracked: Tracked, interval_ns: int, rules: Rules, page: dict[str, Any]) -> None:
        old = tracked.series.get(interval_ns)
        if interval_ns not in tracked.asked.bars:
            return
        if old and (old.base_ns, old.rules.origin_ns) == (rules.base(interval_ns), rules.origin_ns):
            self._post_bars(tracked, 0, old.add_page(page))
            return
        series = tracked.series[interval_ns] = Series(tracked.name, interval_ns, rules)
        self._changed[tracked], self._has_bars = None, True
        mark = self._bar_marks.pop((fold(tracked.name), interval_ns), None)
        if series.base_ns is None:
            self._mailbox.notify("no_bars", f"{tracked.name} {rules.refusal(interval_ns)}", tracked.name)
        if old:
            series.final_ns, series.handed_ns = old.final_ns, old.handed_ns
        elif mark and self._clock() - mark[1] <= _BAR_MARK_NS:
            series.final_ns = series.handed_ns = mark[0]
        else:
            series.add_page(page)  # those that it completes are from before the subscription
            series.handed_ns = series.final_ns
            return
        self._post_bars(tracked, 0, series.add_page(page))

    def _post_bars(self, tracked: Tracked, state_seq: int, bars: Iterable[Bar | TradeGap]) -> None:
        for event in bars:
            self._post(tracked, state_seq, event)

    def _post_gap(self, tracked: Tracked, state_seq: int, gap: TradeGap) -> None:
        for series in tracked.series.values():
            series.gap()
        self._post(tracked, state_seq, gap)

    def _post_provisional_bars(self, tracked: Tracked) -> None:
        packed = tracked.replica.fields.get("bars")
        if packed and tracked.event_epoch == tracked.book_epoch and not tracked.unsound():
            open_bars = [Built.parse(each) for each in unpack_one(packed)]
            bars = (series.preview(open_bars) for series in tracked.series.values())
            self._mailbox.entries += [(tracked, bar, 0) for bar in bars if bar]

    def _post(self, tracked: Tracked, state_seq: int, event: Event, trade_seq: int = 0) -> None:
        if tracked.want.every_update:
            self._events[tracked].append((state_seq, (tracked, event, trade_seq)))
        else:
            self._mailbox.entries.append((tracked, event, trade_seq))

    def _post_books(self) -> None:
        changed, self._changed = self._changed, {}
        if self._updates or self._events:
            self._post_in_order()
        for tracked in changed:
            self._mailbox.book_is_due(tracked)
        # Apart, so that a malformed bar cannot keep a book from being due.
        for tracked in changed if self._has_bars else ():
            if tracked.series:
                self._post_provisional_bars(tracked)

    def _post_in_order(self) -> None:
        """The relay may send an instrument's events before or after its updates: books go where they belong."""
        entries = self._mailbox.entries
        for tracked in self._updates | self._events:
            books = self._updates.pop(tracked, ())
            if others := self._events.pop(tracked, None):
                placed: list[tuple[int, Entry]] = [(book.seq, (tracked, book, 0)) for book in books]
                entries += [entry for _, entry in heapq.merge(placed, others, key=itemgetter(0))]
            else:
                for book in books:
                    entries.append((tracked, book, 0))

    def _open(self, stream: Stream, instrument_id: int, name: str, want: dict[str, Any]) -> None:
        if not (type(instrument_id) is int and isinstance(name, str) and isinstance(want, dict)):
            raise Malformed("an instrument's opening has the wrong shape")
        key = fold(name)
        if stream.barred or (asked := self._asked_for(key)) is None:
            return
        tracked = self.tracked[key] = self.tracked.get(key) or Tracked(name, asked, self._clock)
        tracked.want, tracked.wire_id = Want.from_fields(want), instrument_id
        stream.by_id[instrument_id] = tracked
        if not tracked.want.books:
            tracked.replica.joiner.leave()
        if tracked.stream is stream:  # until it is in step again, this stream's proof does not cover it
            tracked.touch()
            tracked.stream = self._still(stream)

    def _sync(self, tracked: Tracked, withheld: object, stream: Stream) -> None:
        tracked.stream, self.streams_moved = stream, True
        tracked.withheld = (
            None if withheld is None else f"relay {self.relay}: {withheld}" if self.relay else str(withheld)
        )
        if withheld is not None:
            tracked.replica.joiner.leave()
        self._on_change(tracked)

    def _place_tape(self, tracked: Tracked, record: Record, epoch: str) -> None:
        match record:
            case [
                _,
                _,
                int(seq),
                None | [str(), int(), *_] as mark,
                None | str() as gap,
                None | str() as before_id,
                *_,
            ]:
                pass
            case _:
                raise Malformed("a tape's place has the wrong shape")
        if gap:
            after_id = tracked.trade[0] if tracked.trade else None
            self._post_gap(tracked, 0, TradeGap(tracked.name, after_id, before_id, gap))
        if epoch != tracked.event_epoch or seq > tracked.event_seq or not tracked.tape_has_trades:
            tracked.event_epoch, tracked.event_seq = epoch, seq
            tracked.trade = (mark[0], mark[1]) if mark else tracked.trade
        tracked.tape_has_trades = tracked.want.trades

    def _on_feed(self, number: int | None, fields: dict[str, Any]) -> None:
        if not isinstance(fields, dict):
            raise Malformed("a feed must be a map")
        fault = optional(fields, "fault", str)
        if number is None:
            self.no_feed = fault
            self._mailbox.notify("no_feed", fault or "the relay has no feed")
            return
        self.no_feed = None
        name, epoch = required(fields, "name", str), required(fields, "epoch", str)
        stream = self.streams.get(number)
        if stream is None or stream.epoch != epoch:
            if stream:
                self._end(stream, f"relay {self.relay}: the feed's new epoch does not have this instrument, or not yet")
            stream = self.streams[number] = Stream(name, epoch, Proof(self._clock))
        source = required(fields, "source", str)
        known_epoch, known_source = self.feeds.setdefault(name, (epoch, source))
        if known_source == "live" != source:
            stream.barred, fault = True, f"relay {self.relay}: its {name} is a {source}, and cannot stand in for live"
        elif known_epoch != epoch:
            self.feeds[name] = epoch, source
            self._mailbox.notify("epoch_change", f"feed {name} has a new epoch, {epoch}; rebuilding its books")
        if fault != stream.fault:
            stream.fault = fault
            self._mailbox.notify("feed_fault" if fault else "feed_recovered", fault or f"feed {name} is current again")

    def _end(self, stream: Stream, cause: str) -> None:
        stream.ended, stream.by_id = cause, {}
        self.old_streams.append(stream)
        self.streams_moved = True

    def _still(self, stream: Stream) -> Stream:
        still = Stream(stream.name, stream.epoch, Proof(self._clock, stream.proof.proved_ns), expired=stream.expired)
        self._end(still, f"relay {self.relay}: catching up after a change of subscription")
        return still
