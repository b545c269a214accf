"""Decides what goes into an archive, and where to resume after a stop or a new epoch. It touches no file."""

import logging
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Final

from bookcast_core.archive.records import SEGMENT, TIME, Bookmark, Mark, Segment, TimeRecord, key_of, read_archived
from bookcast_core.book.replica import BookState, Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.log import NEVER, Page
from bookcast_core.protocol.records import BarsClosed, Define, EventRecord, PhaseRecord, Sync, TradeRecord, Unreadable
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import Malformed, convert, pack
from bookcast_ops.record.tape_writer import TapeWriter

_FAULT: Final = "the recorder hit an internal error"
_SECONDS_REMEMBERED: Final = 16
_IN_FLIGHT_NS: Final = 300 * MS  # an update that takes longer than this to come is played when it came

log = logging.getLogger("bookcast.record")


class Timeline:
    """Estimates the present on the clock of one epoch's `ts_recv`, which need not match the recorder's own clock.

    No update arrives before it was stamped, so the least delayed of the recent ones gives the best estimate.
    """

    def __init__(self, feed: Feed[Replica], now_ns: int, guess_ns: int) -> None:
        """`guess_ns` stands for the present until the feed shows better, and is 0 if there is no guess."""
        self._feed = feed
        self._newest_ns = max((each.book.ts_recv for each in feed.instruments), default=0)
        self._offsets: deque[int] = deque(maxlen=_SECONDS_REMEMBERED)  # each second's largest offset
        self._second_ends_ns = 0
        handler_ns = now_ns - feed.clock_offset_ns
        logged = [each.book.ts_recv - each.states.stamps[-1] for each in feed.instruments if each.states.stamps]
        self._first_offset_ns = max(self._newest_ns - handler_ns, min(logged, default=guess_ns - handler_ns))

    def observe(self, ts_recv: int, now_ns: int, *, current: bool) -> None:
        """Takes a new update's stamp. If the feed is not `current`, the stamp cannot evict a better sample."""
        if ts_recv <= self._newest_ns:
            return
        self._newest_ns = ts_recv
        offset_ns = ts_recv - (now_ns - self._feed.clock_offset_ns)
        if current and now_ns >= self._second_ends_ns:
            self._second_ends_ns = now_ns + SECOND
            self._offsets.append(offset_ns)
        elif self._offsets:
            self._offsets[-1] = max(self._offsets[-1], offset_ns)
        else:
            self._first_offset_ns = max(self._first_offset_ns, offset_ns)

    def at(self, local_ns: int) -> int:
        """Converts a time on the recorder's clock to a `ts_recv`."""
        return max(local_ns - self._feed.clock_offset_ns + max(self._offsets, default=self._first_offset_ns), 0)


def bookmarks_in(blocks: Iterable[list[object]], found: dict[str, Bookmark]) -> None:
    """Updates `found`, by canonical name, record by record, so that it is right even if the segment is torn."""
    keys: dict[int, str] = {}
    epoch = None
    for record in chain.from_iterable(map(read_archived, blocks)):
        if isinstance(record, Segment):
            epoch = record.header.epoch
            found |= {each.key: each for each in convert(record.header.bookmarks, list[Bookmark])}
        elif isinstance(record, Define):
            keys[record.id] = key_of(record)
        elif isinstance(record, Mark) and (key := keys.get(record.id)):
            phase = found[key].phase if key in found else None
            found[key] = Bookmark(key, epoch, record.event_seq, record.trade, phase)
        elif isinstance(record, EventRecord) and (bookmark := found.get(keys.get(record.id, ""))):
            bookmark.event_seq = record.seq
            if isinstance(record, TradeRecord):
                bookmark.trade = record.mark()
            elif isinstance(record, PhaseRecord):
                bookmark.phase = record.mark()
        elif isinstance(record, Unreadable):
            raise Malformed(record.problem)


@dataclass(slots=True)
class _Written:
    """What the present segment already holds for one instrument."""

    definition: object = None
    state_seq: int | None = None
    withheld: str | None = None
    marked: bool = False


class Archivist:
    """Archives one feed. It keeps cursors into the follower's logs, as a session does into a relay's."""

    def __init__(self, bookmarks: dict[str, Bookmark], started_ns: int) -> None:
        self.feed: Feed[Replica] | None = None
        self.timeline: Timeline | None = None  # a replay has none, as its stamps do not move with any clock
        self.lapse: str | None = None  # why the feed's books are stale, while they are
        self.due: dict[Instrument[Replica], None] = {}
        self.holes = 0
        self._bookmarks = bookmarks
        self._started_ns = started_ns
        self._proved_ns = NEVER  # when the previous epoch was last known to be current
        self._written: dict[Instrument[Replica], _Written] = {}
        self._met = set(bookmarks)  # the canonical names of instruments that have been archived before
        self._tapes: dict[Instrument[Replica], TapeWriter] = {}
        self._closed: object = None
        self._lapse_ns = 0  # when the lapse began, on the feed's clock

    def set_lapse(self, reason: str | None, since_ns: int) -> None:
        """Archives the books as stale from `since_ns`, or resumes them if `reason` is None. The tape never pauses."""
        self.lapse, self._lapse_ns = reason, self.timeline.at(since_ns) if self.timeline else 0
        self.due |= dict.fromkeys(self.feed.instruments if self.feed else ())

    def open_segment(self, feed: Feed[Replica], now_ns: int) -> bytes:
        """Returns the first block, which holds all that a reader needs to start here."""
        continues = self.feed is not None  # this recorder wrote the segment before
        if feed is not self.feed:
            self._proved_ns = self.feed.proved_ns if self.feed else NEVER
            self.feed, self._tapes = feed, {}
        self._written, self._closed = {}, None
        self.set_lapse(self.lapse, now_ns)
        self.due = dict.fromkeys(feed.instruments)  # this also drops the instruments of an earlier epoch
        header = {
            "feed": feed.name,
            "source": feed.source,
            "epoch": feed.epoch,
            "ts_recv": max((each.book.ts_recv for each in feed.instruments), default=0),
            "bookmarks": list(self._bookmarks.values()),
        }
        began = {"began": self.timeline.at(now_ns), "continues": continues} if self.timeline else {}
        return pack([SEGMENT, header | began]) + self.collect(now_ns)

    def collect(self, now_ns: int, *, last: bool = False) -> bytes:
        """Returns the records of all that has happened since the last call."""
        feed, records = self.feed, list[bytes]()
        assert feed
        due, self.due = self.due, {}
        for instrument in due:
            if instrument.name:
                records += self._instrument(feed, instrument, now_ns)
        if feed.bars_closed != self._closed and not (self.due or any(each.withheld for each in feed.instruments)):
            self._closed = feed.bars_closed
            records.append(pack(BarsClosed.of(None, feed.bars_closed)))
        if timeline := self.timeline:
            proved_ns = min(feed.proved_ns, now_ns)
            passed_ns = now_ns if last else max(proved_ns, now_ns - _IN_FLIGHT_NS)
            records.append(pack(TimeRecord(None, timeline.at(passed_ns), timeline.at(proved_ns))))
        return b"".join(records)

    def _instrument(self, feed: Feed[Replica], instrument: Instrument[Replica], now_ns: int) -> list[bytes]:
        written, records = self._written.setdefault(instrument, _Written()), []
        try:
            if written.definition != instrument.definition:
                records.append(instrument.definition_record())
                written.definition = instrument.definition
            if not instrument.withheld:
                records += self._events(feed, instrument, written, now_ns)
            records += self._states(instrument, written, now_ns)
        except Exception:
            # Readers of the archive detect any lost event by the jump in the sequence.
            if written.withheld != _FAULT:
                log.exception("%s could not be archived", instrument.name)
                records.append(pack(Sync(instrument.id, _FAULT)))
            written.withheld, written.state_seq = _FAULT, None
        return records

    def _states(self, instrument: Instrument[Replica], written: _Written, now_ns: int) -> list[bytes]:
        key = canonical(instrument.name)
        is_new = key not in self._met
        if reason := instrument.withheld or self.lapse:
            was, written.withheld, written.state_seq = written.withheld, reason, None
            if self.lapse:
                self._met.add(key)
            since = [] if instrument.withheld else [pack([TIME, instrument.id, self._lapse_ns])]
            return [] if was else [*since, pack(Sync(instrument.id, reason))]
        records, log = [], instrument.states
        # The log still has this book's whole history. Writing that for a known book could take it back in time.
        if is_new and log.floor == 0:
            records.append(BookState(instrument.id).snapshot())
            written.state_seq = 0
        self._met.add(key)
        page = None if written.state_seq is None else log.read(written.state_seq, FAR_FUTURE)
        if isinstance(page, Page):
            records += page.items
        elif written.state_seq != instrument.book.seq:
            self.holes += written.state_seq is not None
            if self.timeline and not is_new:  # the book's stamp may be earlier than the recorder got it
                records.append(pack([TIME, instrument.id, self.timeline.at(now_ns)]))
            records.append(instrument.book.snapshot())
        written.state_seq, written.withheld = instrument.book.seq, None
        return records

    def _events(
        self, feed: Feed[Replica], instrument: Instrument[Replica], written: _Written, now_ns: int
    ) -> list[bytes]:
        if (tape := self._tapes.get(instrument)) is None:
            tape = TapeWriter(feed, instrument, self._bookmarks, self._started_ns, self._proved_ns, now_ns)
            self._tapes[instrument] = tape
        holes, records = tape.holes, tape.collect(now_ns, must_mark=not written.marked)
        written.marked |= bool(records)
        self.holes += tape.holes - holes
        if tape.is_waiting():
            self.due[instrument] = None
        return records
