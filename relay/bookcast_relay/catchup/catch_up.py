"""Brings one attachment from its cursors to the heads of the logs.

The same steps serve a first snapshot, conflation, a resume and a change of epoch.
"""

from typing import Final

from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.log import Lost, Page
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import PhaseMark, PhaseRecord, Sync, TradeMark, TradeRecord, decode_event, is_kind
from bookcast_core.protocol.replies import Expired, TapeRecord
from bookcast_core.protocol.wire import CloseReason, pack
from bookcast_core.tape.events import PHASES_LOST, is_before_trades, last_trade, next_trade
from bookcast_core.tape.phases import PhaseSplicer
from bookcast_core.tape.resume import Cursor, Resumption
from bookcast_relay.counters import RelayCounters
from bookcast_relay.session.close import Close
from bookcast_relay.session.state import Attachment

_LOOK_AGAIN_NS: Final = SECOND


def first_dirty_ns(attachment: Attachment) -> int:
    """When the instrument first changed after the attachment's cursors."""
    instrument = attachment.channel.instrument
    first_ns = FAR_FUTURE
    for log, cursor in (instrument.states, attachment.state_seq), (instrument.events, attachment.event_seq):
        if cursor is not None and cursor < log.head:
            first_ns = min(first_ns, log.stamps[log.index_after(cursor)] if log.items else log.floor_stamp)
    return first_ns + attachment.channel.feed.clock_offset_ns


def cursor_of(attachment: Attachment, proved_ns: int) -> Cursor | None:
    """The cursor that the client would send if it reconnected now. The attachment must be out of the sweep."""
    instrument, event_seq, resumed = attachment.channel.instrument, attachment.event_seq, attachment.resumed
    if resumed and attachment.splicer and attachment.synced and attachment.splicer.has_missed_nothing():
        resumed = resumed._replace(proved_ns=proved_ns)
    if event_seq is None:
        return resumed
    if attachment.splicer:
        return resumed and resumed._replace(phase=_last_phase(attachment, event_seq))
    ahead = event_seq > instrument.events.head  # The client has trades from another relay that this one lacks.
    mark = attachment.floor_trade if ahead else last_trade(instrument.events, event_seq)
    if mark is None and instrument.events.floor:
        mark = TradeMark("", instrument.book.ts_event)  # This matches no trade, so the client is told of a gap.
    mark = mark or attachment.floor_trade
    epoch, phase = attachment.channel.feed.epoch, _last_phase(attachment, event_seq)
    return Cursor(epoch, None, False, event_seq, attachment.spec.trades, mark, proved_ns, phase)


def _last_phase(attachment: Attachment, event_seq: int) -> PhaseMark:
    instrument, floor = attachment.channel.instrument, attachment.floor_phase
    had = [each for each in instrument.phases if each.seq <= event_seq]
    if floor and (attachment.phase_splicer or event_seq > instrument.events.head or not had):
        return floor
    shown = None if instrument.phases else instrument.book.fields.get("phase")
    return had[-1].mark if had else PhaseMark(shown).bounded()


class CatchUp:
    """Collects the records for one attachment. `done` is False if it needs another page."""

    __slots__ = ("_attachment", "_counters", "_instrument", "done", "records")

    def __init__(self, attachment: Attachment, room: int, now_ns: int, counters: RelayCounters) -> None:
        self.records: list[bytes] = []
        self.done = True
        self._attachment = attachment
        self._instrument = instrument = attachment.channel.instrument
        self._counters = counters
        if not attachment.opened:
            self._open()
        if instrument.withheld:
            attachment.void()
            self.records.append(pack(Sync(instrument.id, instrument.withheld)))
            return
        if attachment.is_ahead():
            return
        if attachment.event_seq is None or attachment.splicer:
            self._find_place(now_ns)
            if not self.done:
                return
        if attachment.spec.bars and attachment.event_seq is not None and not attachment.bars_sent:
            self._recent_bars()
        if attachment.spec.every_update:
            self._every_update(room)
            state_seq_max = None if self.done else attachment.state_seq
            while self._events(room, state_seq_max, now_ns) and state_seq_max is not None:
                pass  # A page of updates must be sent with all the events that fall among them.
        else:
            self._events(room, None, now_ns)
            if self.done and attachment.spec.books:
                self._state()
        if self.done and attachment.spec.bars and attachment.has_every_event():
            self.records.append(attachment.channel.closed_record())
        if self.done and not attachment.synced:
            attachment.synced = True
            self.records.append(pack(Sync(instrument.id, None)))

    def _open(self) -> None:
        attachment, instrument = self._attachment, self._instrument
        attachment.opened, attachment.bars_sent = True, False
        self.records.append(pack([kinds.OPEN, instrument.id, instrument.name, attachment.spec.to_fields()]))
        if cursor := attachment.session.cursors.pop(attachment.channel.key):
            attachment.resumed = cursor._replace(state_seq=None, whole=False)  # The client's book is about to change.
            attachment.floor_phase = cursor.phase
            if cursor.epoch == attachment.channel.feed.epoch:
                attachment.floor_seq = cursor.state_seq or 0
                attachment.state_seq = cursor.state_seq if cursor.whole and not attachment.spec.view_depth else None

    def _recent_bars(self) -> None:
        """Sends recent final bars, as a long bar may predate the tape, and a new epoch may have closed one already."""
        attachment, instrument = self._attachment, self._instrument
        attachment.bars_sent = True
        rules = instrument.rules
        for interval_ns in attachment.spec.bars:
            page = instrument.bars.page(rules, interval_ns, attachment.event_seq or 0, None)
            self.records.append(pack([kinds.RECENT, instrument.id, interval_ns, rules, page]))

    def _find_place(self, now_ns: int) -> None:
        attachment, cursor = self._attachment, self._attachment.resumed
        if cursor is None:
            self._start_tape(self._since_subscribed(), None)
        elif not attachment.spec.trades:
            self._resume_phases(cursor, now_ns)
        elif not cursor.trades:
            event_seq = self._since_subscribed()
            had = self._place_among_phases(cursor, now_ns)
            self._warn_of_phases(event_seq if had is None else had)
            if had is not None:
                self._send_phases(had, event_seq)
            attachment.phase_splicer = None
            self._expect_repeated_phases(cursor, now_ns)
            self._start_tape(event_seq, None)
        elif attachment.splicer:
            self._splice(attachment.splicer, now_ns)
        else:
            attachment.floor_trade = cursor.trade
            if not self._is_past_its_phase(cursor):
                self._expect_repeated_phases(cursor, now_ns)
            self._resume(cursor, now_ns)

    def _since_subscribed(self) -> int:
        attachment = self._attachment
        since_ns = attachment.demands.total.since_ns
        return self._instrument.events.cursor_since(since_ns - attachment.channel.feed.clock_offset_ns)

    def _resume_phases(self, cursor: Cursor, now_ns: int) -> None:
        attachment, instrument, feed = self._attachment, self._instrument, self._attachment.channel.feed
        if (had := self._place_among_phases(cursor, now_ns)) is None:
            if attachment.phase_splicer and attachment.phase_splicer.waits_for_time(instrument.phases):
                self._look_again(now_ns)
            return
        if attachment.phase_splicer and instrument.phases_floor and had < instrument.phases[0].seq:
            had = instrument.phases_floor - 1  # Its last phase is no longer kept, so later ones may be lost too.
        # The client's last phase may be long ago, and the trades since then need not be read.
        event_seq = max(had, instrument.events.cursor_since(cursor.proved_ns - feed.clock_offset_ns - SECOND))
        self._warn_of_phases(had)
        attachment.phase_splicer = None
        self._send_phases(had, max(event_seq, instrument.events.floor))
        self._start_tape(event_seq, None)

    def _place_among_phases(self, cursor: Cursor, now_ns: int) -> int | None:
        """The event up to which the client has had this epoch's phases, or None while that cannot be told."""
        attachment, instrument, feed = self._attachment, self._instrument, self._attachment.channel.feed
        if cursor.epoch == feed.epoch and cursor.event_seq is not None:
            return cursor.event_seq
        if cursor.phase is None:
            return instrument.events.cursor_since(cursor.proved_ns - feed.clock_offset_ns)
        splicer = attachment.phase_splicer or PhaseSplicer(feed, cursor.phase, cursor.proved_ns, now_ns)
        attachment.phase_splicer = splicer
        return splicer.place(instrument.phases, instrument.events.head, now_ns)

    def _warn_of_phases(self, event_seq: int) -> None:
        if (splicer := self._attachment.phase_splicer) and (gap := splicer.warning(self._instrument.phases)):
            self._tell_place(event_seq, gap, None)

    def _send_phases(self, after: int, through: int) -> None:
        """Sends the phases among events that are being skipped, or that the log no longer has."""
        if after < min(through, self._instrument.phases_floor):
            self._tell_place(after, PHASES_LOST, None)
        for each in self._instrument.phases:
            if after < each.seq <= through:
                self._tell_place(each.seq - 1, None, None)
                self.records.append(each.data)

    def _is_past_its_phase(self, cursor: Cursor) -> bool:
        event_seq = cursor.event_seq if cursor.epoch == self._attachment.channel.feed.epoch else None
        return any(each.seq <= (event_seq or 0) and each.mark == cursor.phase for each in self._instrument.phases)

    def _expect_repeated_phases(self, cursor: Cursor, now_ns: int) -> None:
        """A tape resumes after the client's last trade, but the client may have had some later phases already."""
        if cursor.phase and cursor.phase.ts_event is not None and not self._attachment.phase_splicer:
            feed = self._attachment.channel.feed
            self._attachment.phase_splicer = PhaseSplicer(feed, cursor.phase, cursor.proved_ns, now_ns)

    def _resume(self, cursor: Cursor, now_ns: int) -> None:
        attachment, log = self._attachment, self._instrument.events
        feed = attachment.channel.feed
        event_seq = cursor.event_seq if cursor.epoch == feed.epoch else None
        if event_seq is not None and not (cursor.trade and is_before_trades(log, event_seq)):
            self._start_tape(event_seq, None)
        else:
            attachment.splicer = Resumption(feed, log, cursor.trade, cursor.proved_ns, self._since_subscribed(), now_ns)
            if event_seq is not None:
                self._tell_place(event_seq, None, None)
            self._splice(attachment.splicer, now_ns)

    def _splice(self, resumption: Resumption, now_ns: int) -> None:
        attachment, start = self._attachment, resumption.step(now_ns)
        if resumption.scanning:
            self.done = False
        elif start and start.final:
            attachment.bars_sent = False
            self._start_tape(max(start.event_seq, attachment.event_seq or 0), start.gap, start.trade)
        else:
            if start and (start.gap or attachment.event_seq is None):
                self._tell_place(attachment.event_seq or 0, start.gap, None)
            if resumption.waits_for_time():
                self._look_again(now_ns)

    def _look_again(self, now_ns: int) -> None:
        if now_ns >= (self._attachment.splice_due_ns or 0):
            self._attachment.splice_due_ns = now_ns + _LOOK_AGAIN_NS

    def _start_tape(self, event_seq: int, gap: str | None, mark: TradeMark | None = None) -> None:
        attachment, log = self._attachment, self._instrument.events
        if event_seq < log.floor:
            event_seq, gap = log.floor, gap or "the relay no longer has those events"
        if not attachment.splicer:
            mark = last_trade(log, event_seq)
        attachment.resumed = attachment.splicer = attachment.splice_due_ns = None
        self._tell_place(event_seq, gap, mark)

    def _tell_place(self, event_seq: int, gap: str | None, mark: TradeMark | None) -> None:
        attachment, instrument = self._attachment, self._instrument
        following = next_trade(instrument.events, event_seq) if gap and not attachment.splicer else None
        before_id = following.trade_id if following else None
        self.records.append(pack(TapeRecord(instrument.id, event_seq, mark, gap, before_id)))
        attachment.event_seq = event_seq
        self._counters.trade_gaps += gap is not None

    def _events(self, room: int, state_seq_max: int | None, now_ns: int) -> bool:
        """Adds the next page of events. True if it used the whole page."""
        attachment, log = self._attachment, self._instrument.events
        if attachment.event_seq is None or attachment.event_seq >= log.head:
            return False
        if attachment.event_seq < log.floor and not attachment.splicer:
            lapped_seq = attachment.event_seq
            if not attachment.spec.trades:  # This client ignores gaps in trades, so it must not lose phases in one.
                self._send_phases(lapped_seq, log.floor)
            self._start_tape(lapped_seq, None)
        page = log.read(attachment.event_seq, room)
        if not isinstance(page, Page):
            return False
        if attachment.spec.trades and state_seq_max is None and not attachment.is_splicing():
            self.records += page.items
            attachment.event_seq = page.seq
        elif not attachment.spec.trades and state_seq_max is None:
            self.records += [data for data in page.items if is_kind(data, kinds.PHASE)]
            attachment.event_seq = page.seq
        else:
            for data in page.items:
                record = decode_event(data)
                is_trade, is_phase = isinstance(record, TradeRecord), isinstance(record, PhaseRecord)
                if attachment.splicer and is_trade:
                    return False
                if state_seq_max is not None and record.state_seq > state_seq_max:
                    self.done = False
                    return False
                had: bool | None = False
                if (splicer := attachment.phase_splicer) and (is_phase or is_trade):
                    # The client can have had no phase that follows a trade which is new to it.
                    are_new = not attachment.splicer
                    had = is_phase and splicer.has_had(self._instrument, record.seq, now_ns, trades_are_new=are_new)
                    if had is None:
                        self._look_again(now_ns)
                        return False
                    if not had:
                        attachment.phase_splicer = None
                if had:
                    self._warn_of_phases(record.seq)
                    self._tell_place(record.seq, None, None)
                elif attachment.spec.trades or is_phase:
                    self.records.append(data)
                attachment.event_seq = record.seq
        self.done &= attachment.event_seq == log.head
        return True

    def _state(self) -> None:
        attachment, book, log = self._attachment, self._instrument.book, self._instrument.states
        cursor, depth = attachment.state_seq, attachment.spec.view_depth
        if cursor is None:
            self.records.append(book.snapshot(depth))
        elif cursor >= book.seq:
            return
        else:
            if cursor < log.floor and not depth:
                self._counters.expired_cursors += 1
                if not attachment.synced:  # Only a resuming client is told. For a slow one, this is conflation.
                    self.records.append(pack(Expired(self._instrument.id)))
            self.records.append(book.snapshot(depth) if depth else attachment.channel.deltas.after(cursor))
            if book.seq - cursor > 1:
                self._counters.conflations += 1
                self._counters.conflated_updates += book.seq - cursor
                attachment.session.conflated_updates += book.seq - cursor
        attachment.state_seq = book.seq

    def _every_update(self, room: int) -> None:
        attachment, instrument = self._attachment, self._instrument
        page = None if attachment.state_seq is None else instrument.states.read(attachment.state_seq, room)
        if isinstance(page, Page):
            self.records += page.items
            attachment.state_seq = page.seq
            self.done = page.seq == instrument.states.head
        elif isinstance(page, Lost) and attachment.synced:
            gone = f"{page.missed} updates of {instrument.name} are gone"
            raise Close(CloseReason.TOO_SLOW, f"every_update fell behind the relay's log, and {gone}")
        elif page or attachment.state_seq is None:
            self._state()
