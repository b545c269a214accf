"""Finds where a reader's tape goes on in another epoch, from the last trade that it had.

The place is sure if the new tape has that trade, or the one numbered next. Otherwise the tape goes on, after a gap,
from the first trade that is shown to be later. Until there is one it waits, because a standby may be far behind.
"""

from typing import Final, NamedTuple

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.log import Log
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import TradeMark, TradeRecord, is_kind
from bookcast_core.protocol.wire import pack
from bookcast_core.tape.events import find_trade, next_trade, trade_at

_SAME_TIME_NS: Final = MS  # vendors round a venue's stamps differently
UNEQUAL_NS: Final = SECOND  # how far two vendors' stamps of one trade may differ
SKEW_NS: Final = 5 * SECOND  # how far a venue's clock may be ahead of a handler's
_WAIT_NS: Final = 5 * SECOND  # A trade that is unlikely to come is waited for this long.
DELAY_NS: Final = 45 * SECOND  # how far behind a standby is taken to be, when nothing in its trades shows it
_NUMBERING_SPAN: Final = 1_000_000  # ids that are further apart come from different counters
_FIRST_SCAN: Final = 256
_SCAN_MAX: Final = 16_384
_DECODED_PER_SCAN: Final = 512


class Splice(NamedTuple):
    cursor: int
    whole: bool  # False if trades may be missing at the join
    mark: TradeMark | None = None  # the reader's last trade as the new epoch has it, if it does


class Splicer:
    """One reader's search of one event log. Call `scan` until it returns True, and then `place`."""

    def __init__(self, feed: Feed[BookState], log: Log, mark: TradeMark, now_ns: int, *, restarted: bool) -> None:
        """`restarted` says that the new handler began after the reader last heard from the old one."""
        self._feed = feed
        self._log = log
        self._mark = mark
        self._began_ns = now_ns
        self._restarted = restarted
        # No trade that the reader has had is later than this, even if the last one has a wrong or an old stamp.
        self._latest_ns = mark.ts_event
        if mark.ts_recv is not None:
            self._latest_ns = max(mark.ts_recv, min(mark.ts_event, mark.ts_recv + SKEW_NS))
        number = _number(mark.id)
        self._next_id = None if number is None else str(number + 1)
        self._needles = [pack(value) for value in (mark.id, mark.ts_event, self._next_id) if value is not None]
        self._scanned_after = self._scanned_to = log.head
        self._scan_size = _FIRST_SCAN
        self._exact: TradeRecord | None = None  # A trade with the reader's last id and time.
        self._namesake: TradeRecord | None = None  # A trade with that id, at another time.
        self._successor: TradeRecord | None = None
        self._foreign = False  # the new epoch is known to number its trades in its own way
        self._stamps_agree = False

    def scan(self) -> bool:
        """Searches a bounded stretch of the log, without decoding it. True once there is no more to search."""
        log = self._log
        if self._exact is None and self._scanned_to < log.head:
            start = log.index_after(self._scanned_to)
            self._scanned_to = log.seqs[self._search(range(start, len(log.items)))]
        if self._exact is None and self._scanned_after > log.floor:
            end = log.index_after(self._scanned_after)
            self._scanned_after = log.cursor_at(self._search(range(end - 1, -1, -1)))
        return self._exact is not None or (self._scanned_to >= log.head and self._scanned_after <= log.floor)

    def place(self, now_ns: int) -> Splice | None:
        """None while the tape must wait."""
        log = self._log
        if self._exact:
            return Splice(self._exact.seq, True, self._exact.mark())
        if self._namesake and not self._foreign:
            # A restarted handler may have begun its ids again, and then the trades before this one were new.
            return Splice(self._namesake.seq, not self._restarted, self._namesake.mark())
        if self._successor and not self._foreign:
            return Splice(self._successor.seq - 1, True)
        newest = find_trade(log, range(len(log.items) - 1, -1, -1))
        if newest is None:
            return None
        trade = trade_at(log, newest)
        self._foreign = self._foreign or self._is_numbered_otherwise(trade)
        if now_ns < self._began_ns + self._wait_ns(trade) or not self._is_later(newest):
            return None
        return Splice(log.cursor_at(self._first_later(newest)), False)

    def _search(self, indexes: range) -> int:
        """Looks at the first of `indexes`, more of them each time. Returns the last that it has looked at."""
        indexes, items = indexes[: self._scan_size], self._log.items
        self._scan_size = min(4 * self._scan_size, _SCAN_MAX)
        stretch = b"".join(items[min(indexes[0], indexes[-1]) : max(indexes[0], indexes[-1]) + 1])
        needles = [needle for needle in self._needles if needle in stretch]
        hits = {index for needle in needles for index in indexes if needle in items[index]}
        for count, index in enumerate(sorted(hits, reverse=indexes.step < 0), 1):
            if is_kind(items[index], kinds.TRADE):
                self._compare(trade_at(self._log, index))
            if self._exact or count == _DECODED_PER_SCAN:
                return index
        return indexes[-1]

    def _compare(self, record: TradeRecord) -> None:
        mark, found = self._mark, record.mark()
        same_terms = mark.price is None or (found.price, found.size) == (mark.price, mark.size)
        if found.id == mark.id:
            if abs(found.ts_event - mark.ts_event) <= _SAME_TIME_NS:
                self._exact = record
            elif not same_terms:
                self._foreign = True
            elif self._namesake is None or record.seq > self._namesake.seq:
                self._namesake = record
        elif found.id == self._next_id:
            self._successor = self._successor or record
        elif found.ts_event == mark.ts_event and same_terms:
            self._stamps_agree = True
            # A stamp that is finer than a millisecond does not match by chance, so this is the trade under another id.
            self._foreign |= mark.ts_event % MS != 0

    def _step(self, trade: TradeRecord) -> int | None:
        """How far its id is past the reader's, if both are numbers from one counter."""
        ours, theirs = _number(self._mark.id), _number(trade.trade_id)
        return None if self._foreign or ours is None or theirs is None else theirs - ours

    def _is_numbered_otherwise(self, newest: TradeRecord) -> bool:
        step = self._step(newest)
        if step is None:
            return (_number(self._mark.id) is None) != (_number(newest.trade_id) is None)
        first = next_trade(self._log, 0) if self._restarted else None
        return abs(step) > _NUMBERING_SPAN or (step < 0 and first is not None and first.trade_id in ("0", "1"))

    def _wait_ns(self, newest: TradeRecord) -> int:
        """For how long the reader's own trade may still come, though the stamps say that it has been passed."""
        step = self._step(newest)
        if step is not None:
            return DELAY_NS if step < 0 else 0
        return 0 if self._foreign or self._restarted or newest.ts_event > self._latest_ns + _WAIT_NS else _WAIT_NS

    def _is_later(self, index: int) -> bool:
        trade = trade_at(self._log, index)
        ts_event, ts_recv = trade.ts_event, trade.ts_recv
        arrived_ns = self._log.stamps[index] + self._feed.clock_offset_ns
        if ts_recv < self._latest_ns and arrived_ns > self._began_ns + DELAY_NS:
            return True  # the new handler's clock is far behind the old one's, so no stamp will ever tell
        # One that was made while a restarted handler was listening needs no allowance for unequal stamps.
        prompt = self._restarted and ts_recv - ts_event <= self._log.stamps[index] - self._feed.started_ns
        margin_ns = 0 if prompt or self._stamps_agree else UNEQUAL_NS
        if (self._step(trade) or 0) > 0:
            return ts_event > min(self._mark.ts_event, self._latest_ns) + margin_ns
        if ts_event == ts_recv and not (self._restarted or self._stamps_agree):
            # It was stamped on arrival, so its stamp says nothing of the standby's delay.
            return ts_recv > self._latest_ns + DELAY_NS
        # A stamp far ahead of the handler's clock is taken to be wrong, unless the reader's own was as far ahead.
        ahead_ns = self._mark.ts_event - (self._mark.ts_recv or ts_recv)
        if ahead_ns > SKEW_NS and ts_event > ts_recv + SKEW_NS:
            return self._mark.ts_event + margin_ns < ts_event <= ts_recv + ahead_ns + SKEW_NS
        return self._latest_ns + margin_ns < ts_event <= ts_recv + SKEW_NS

    def _first_later(self, newest: int) -> int:
        """A bisection that ends on a later trade even where stamps are out of order. All that follow it are later."""
        low, high, found = 0, newest, newest
        while low < high:
            middle = (low + high) // 2
            index = find_trade(self._log, range(middle, high))
            if index is None:
                high = middle
            elif self._is_later(index):
                high, found = middle, index
            else:
                low = index + 1
        return found


def _number(trade_id: str) -> int | None:
    return int(trade_id) if trade_id.isdecimal() and len(trade_id) < 40 else None
