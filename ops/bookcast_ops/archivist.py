"""What goes into an archive, and where it goes on from after a stop or a new epoch. It touches no file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from bookcast_core import kinds
from bookcast_core.archive.segments import MARK, SEGMENT
from bookcast_core.book import BookState, Replica
from bookcast_core.events import TradeMark, last_trade
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.log import NEVER, Page
from bookcast_core.splice import UNJOINED, Splice, Splicer
from bookcast_core.subscription import fold
from bookcast_core.wire import Record, pack

_UNJOINED: Final = f"archive: {UNJOINED}"
_GONE: Final = "archive: the recorder was away for longer than its upstream keeps events"


@dataclass(slots=True)
class Bookmark:
    """How far an instrument's tape has been archived."""

    epoch: str | None = None
    event_seq: int = 0
    trade: TradeMark | None = None


def bookmarks_in(blocks: Iterable[list[Record]], found: dict[str, Bookmark]) -> None:
    """Fills `found`, by folded name, as it reads one segment: what it has then is right wherever the segment tears."""
    keys: dict[int, str] = {}
    epoch = None
    for records in blocks:
        for record in records:
            kind = record[0]
            if kind == SEGMENT:
                epoch = record[1]["epoch"]
                for key, old_epoch, event_seq, trade in record[1]["bookmarks"]:
                    found[key] = Bookmark(old_epoch, event_seq, trade and TradeMark.parse(trade))
            elif kind == kinds.DEFINE:
                keys[record[1]] = fold(record[2]["name"])
            elif kind == MARK:
                found[keys[record[1]]] = Bookmark(epoch, record[2], record[3] and TradeMark.parse(record[3]))
            elif kinds.FIRST_EVENT <= kind < kinds.FIRST_UNSEQUENCED:
                bookmark = found[keys[record[1]]]
                bookmark.event_seq = record[2]
                if kind == kinds.TRADE:
                    bookmark.trade = TradeMark.of(record)


@dataclass(slots=True)
class _Written:
    """Of one instrument, in the present segment."""

    definition: object = None
    state_seq: int | None = None
    withheld: str | None = None
    marked: bool = False


class Archivist:
    """One feed. It is a set of cursors into the follower's logs, as a session is into a relay's."""

    def __init__(self, bookmarks: dict[str, Bookmark], started_ns: int) -> None:
        self.feed: Feed[Replica] | None = None
        self.due: dict[Instrument[Replica], None] = {}
        self.holes = 0
        self._bookmarks = bookmarks
        self._started_ns = started_ns
        self._proved_ns = NEVER  # when the last epoch was last known to be whole
        self._written: dict[Instrument[Replica], _Written] = {}
        self._met = set(bookmarks)  # folded names
        self._splicers: dict[Instrument[Replica], Splicer] = {}
        self._closed: object = None

    def open_segment(self, feed: Feed[Replica], now_ns: int) -> bytes:
        """The first block, which holds all that a reader needs to start here."""
        if feed is not self.feed:
            self._proved_ns = self.feed.proved_ns if self.feed else NEVER
            self.feed, self._splicers = feed, {}
        self._written, self._closed = {}, None
        self.due = dict.fromkeys(feed.instruments)
        header = {
            "feed": feed.name,
            "source": feed.source,
            "epoch": feed.epoch,
            "ts_recv": max((each.book.ts_recv for each in feed.instruments), default=0),
            "bookmarks": [[key, each.epoch, each.event_seq, each.trade] for key, each in self._bookmarks.items()],
        }
        return pack([SEGMENT, header]) + self.collect(now_ns)

    def collect(self, now_ns: int) -> bytes:
        """The records of all that has happened since the last call."""
        feed, records = self.feed, list[bytes]()
        assert feed
        due, self.due = self.due, {}
        for instrument in due:
            if instrument.name:
                written = self._written.setdefault(instrument, _Written())
                if written.definition != instrument.definition:
                    written.definition = instrument.definition
                    records.append(instrument.definition_record())
                if not instrument.withheld:
                    records += self._events(feed, instrument, written, now_ns)
                records += self._states(instrument, written)
        if feed.bars_closed != self._closed and not (self.due or any(each.withheld for each in feed.instruments)):
            self._closed = feed.bars_closed
            records.append(pack([kinds.CLOSED, None, *feed.bars_closed]))
        return b"".join(records)

    def _states(self, instrument: Instrument[Replica], written: _Written) -> list[bytes]:
        if instrument.withheld:
            was, written.withheld, written.state_seq = written.withheld, instrument.withheld, None
            return [] if was else [pack([kinds.SYNC, instrument.id, instrument.withheld])]
        records, log = [], instrument.states
        # Its whole life is still at hand. For one met before, that could take the book back in time.
        if fold(instrument.name) not in self._met and log.floor == 0:
            records.append(BookState(instrument.id).snapshot())
            written.state_seq = 0
        self._met.add(fold(instrument.name))
        page = None if written.state_seq is None else log.read(written.state_seq, FAR_FUTURE)
        if isinstance(page, Page):
            records += page.items
        elif written.state_seq != instrument.book.seq:
            self.holes += written.state_seq is not None
            records.append(instrument.book.snapshot())
        written.state_seq, written.withheld = instrument.book.seq, None
        return records

    def _events(
        self, feed: Feed[Replica], instrument: Instrument[Replica], written: _Written, now_ns: int
    ) -> list[bytes]:
        key, log, gap = fold(instrument.name), instrument.events, None
        bookmark = self._bookmarks.get(key)
        if bookmark is None or bookmark.epoch != feed.epoch:
            place = self._find_place(feed, instrument, bookmark, now_ns)
            if place is None:
                self.due[instrument] = None
                return []
            gap = None if place.whole else _UNJOINED
            bookmark = self._bookmarks[key] = Bookmark(feed.epoch, place.cursor, bookmark.trade if bookmark else None)
        if bookmark.event_seq < log.floor:
            bookmark.event_seq, gap = log.floor, gap or _GONE
        records = []
        if gap or not written.marked:
            written.marked = True
            self.holes += gap is not None
            records.append(pack([MARK, instrument.id, bookmark.event_seq, bookmark.trade, gap]))
        if isinstance(page := log.read(bookmark.event_seq, FAR_FUTURE), Page):
            records += page.items
            bookmark.event_seq, bookmark.trade = page.seq, last_trade(log, page.seq) or bookmark.trade
        return records

    def _find_place(
        self, feed: Feed[Replica], instrument: Instrument[Replica], old: Bookmark | None, now_ns: int
    ) -> Splice | None:
        log = instrument.events
        unheard = feed.started_ns + feed.clock_offset_ns > self._proved_ns  # for a while, nobody was listening
        if old is None or old.trade is None:
            since = 0 if instrument.states.floor == 0 else log.cursor_since(self._started_ns - feed.clock_offset_ns)
            return Splice(since, whole=old is None or not unheard)
        if instrument not in self._splicers:
            self._splicers[instrument] = Splicer(feed, log, old.trade, now_ns, restarted=unheard)
        splicer = self._splicers[instrument]
        if not splicer.scan():
            return None
        if found := splicer.place(now_ns):
            return found
        # An epoch with no trade has nothing to repeat yet, and its reader drops any repeat that comes later.
        if last_trade(log, log.head) is None and (splicer.tells_gap(now_ns) or (log.head and not unheard)):
            return Splice(log.floor, whole=not unheard)
        return None
