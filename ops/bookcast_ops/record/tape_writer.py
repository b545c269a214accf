"""Takes one instrument's events from one epoch for an archive, without those that an earlier epoch gave."""

from typing import Final

from bookcast_core.archive.records import Bookmark, Mark
from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol.records import PhaseRecord, TradeRecord, decode_event
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import pack
from bookcast_core.tape.events import is_before_trades, last_trade, next_trade
from bookcast_core.tape.phases import PhaseSplicer
from bookcast_core.tape.resume import Resumption

_GONE: Final = "the recorder was away for longer than its upstream keeps events"


class TapeWriter:
    """It keeps the instrument's entry in `bookmarks` at the last event that it has given."""

    def __init__(
        self,
        feed: Feed[Replica],
        instrument: Instrument[Replica],
        bookmarks: dict[str, Bookmark],
        started_ns: int,
        proved_ns: int,
        now_ns: int,
    ) -> None:
        """The recorder began at `started_ns`, and had every event of the epoch before up to `proved_ns`."""
        self.holes = 0
        self._epoch = feed.epoch
        self._instrument = instrument
        self._records: list[bytes] = []
        log, key = instrument.events, canonical(instrument.name)
        since = 0 if instrument.states.floor == 0 else log.cursor_since(started_ns - feed.clock_offset_ns)
        self._bookmark = old = bookmarks.setdefault(key, Bookmark(key, feed.epoch, since, None))
        same_epoch = old.epoch == feed.epoch
        is_placed = same_epoch and not (old.trade and is_before_trades(log, old.event_seq))
        self._resumption = None if is_placed else Resumption(feed, log, old.trade, proved_ns, since, now_ns)
        is_past_phase = same_epoch and any(each.mark == old.phase for each in instrument.phases)
        self._phases = PhaseSplicer(feed, old.phase, proved_ns, now_ns) if old.phase and not is_past_phase else None

    def collect(self, now_ns: int, *, must_mark: bool) -> list[bytes]:
        """Returns the events since the last call. With `must_mark`, they begin with their place, as a segment's do."""
        bookmark, log = self._bookmark, self._instrument.events
        self._records = []
        if bookmark.epoch == self._epoch and must_mark:
            self._mark(bookmark.event_seq, None)
        if self._resumption and (bookmark.epoch != self._epoch or next_trade(log, bookmark.event_seq)):
            self._find_place(self._resumption, now_ns)
        if bookmark.epoch == self._epoch:
            if bookmark.event_seq < log.floor:
                self._mark(log.floor, _GONE)
            self._take_events(now_ns)
        return self._records

    def is_waiting(self) -> bool:
        """Whether events are held back until it can be told if they are new."""
        return self._bookmark.epoch != self._epoch or self._bookmark.event_seq < self._instrument.events.head

    def _find_place(self, resumption: Resumption, now_ns: int) -> None:
        bookmark, start = self._bookmark, resumption.step(now_ns)
        if start is None:
            return
        if start.final:
            self._resumption = None
        if bookmark.epoch != self._epoch:
            bookmark.epoch = self._epoch
            self._mark(start.event_seq, start.gap)
        elif start.gap or start.event_seq > bookmark.event_seq:
            self._pass_over(max(start.event_seq, bookmark.event_seq), start.gap)

    def _take_events(self, now_ns: int) -> None:
        bookmark, instrument, log = self._bookmark, self._instrument, self._instrument.events
        index = log.index_after(bookmark.event_seq)
        while index < len(log.items) and (self._resumption or self._phases):
            if not self._take_if_new(log.items[index], now_ns):
                return
            index += 1
        if index < len(log.items):
            self._records += log.items[index:]
            bookmark.event_seq, bookmark.trade = log.head, last_trade(log, log.head) or bookmark.trade
            bookmark.phase = instrument.phases[-1].mark if instrument.phases else bookmark.phase

    def _take_if_new(self, data: bytes, now_ns: int) -> bool:
        """Takes the next event or passes over it. Returns False if it must wait."""
        event, instrument = decode_event(data), self._instrument
        if isinstance(event, TradeRecord):
            if self._resumption:
                return False
            self._bookmark.trade, self._phases = event.mark(), None  # No phase after a new trade can be old.
        elif isinstance(event, PhaseRecord):
            if splicer := self._phases:
                had = splicer.has_had(instrument, event.seq, now_ns, trades_are_new=not self._resumption)
                if had:
                    self._pass_over(event.seq, splicer.warning(instrument.phases))
                if had is not False:
                    return had is not None
            self._bookmark.phase, self._phases = event.mark(), None
        self._records.append(data)
        self._bookmark.event_seq = event.seq
        return True

    def _pass_over(self, event_seq: int, gap: str | None) -> None:
        self._mark(event_seq, gap, event_seq - self._bookmark.event_seq)

    def _mark(self, event_seq: int, gap: str | None, repeats: int = 0) -> None:
        self._bookmark.event_seq = event_seq
        self.holes += gap is not None
        mark = Mark(self._instrument.id, event_seq, self._bookmark.trade, gap and f"archive: {gap}", repeats)
        self._records.append(pack(mark))
