"""An archive's instruments as it is played: their books kept and checked, and their events numbered afresh."""

from typing import Any, Final

from bookcast_core.archive.checks import DAMAGE
from bookcast_core.archive.ordering import MALFORMED, MOVING, NEW_EPOCH
from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import Record, pack, unpack_one
from bookcast_core.tape.bars import BarHistory, Rules
from bookcast_core.tape.repeats import REPEATED, Repeats

_NO_BOOK: Final = "archive: waiting for a snapshot"


class Track:
    """An instrument, as of the item last played."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.name = self.feed = self.source = self.epoch = ""
        self.definition: dict[str, Any] = {}
        self.rules = Rules(())
        self.book = Replica(0)
        self.withheld: str | None = _NO_BOOK  # why `book` must not be shown
        self.moving = False  # it is withheld only until the new epoch's snapshot, which follows at once
        self.event_seq = 0  # with no holes
        self.bars = BarHistory()
        self._bar_ends: dict[int, int] = {}  # of the last final one, by interval
        self._gap_told = False  # since its last trade

    def opening(self) -> list[Record]:
        """For a reader who comes in now."""
        return [[kinds.DEFINE, 0, self.definition], self.book_record()]

    def book_record(self) -> Record:
        """Its snapshot, or the reason that there is none."""
        return [kinds.SYNC, 0, self.withheld] if self.withheld else list(unpack_one(self.book.snapshot()))

    def apply(self, record: Record, repeats: Repeats, instruments: int) -> Record | None:
        """What readers are to be told, if anything."""
        kind = record[0]
        try:
            if kind == MOVING:
                self.moving, self.withheld = not self.withheld, self.withheld or NEW_EPOCH
                return None
            if kind == kinds.SNAPSHOT:
                book = Replica(0)
                book.join(record)
                self.book, self.withheld, self.moving = book, None, False
            elif kind < kinds.FIRST_EVENT:
                if self.withheld or not self.book.apply(record) or kind > kinds.DELTA:
                    return None
            elif kind < kinds.FIRST_UNSEQUENCED:
                return self._event(record, repeats, instruments)
            elif kind == kinds.DEFINE:
                self.definition, self.name = record[2], record[2]["name"]
                self.rules = Rules.from_fields(record[2].get("bars"))
                self.feed, self.source, self.epoch = record[3].values()
            elif kind == kinds.SYNC:
                return self._withhold(record[2])
            else:
                if not self.withheld:
                    self.book.verify(record)
                return None
        except OutOfStep as error:
            return self._withhold(f"archive: {error}")
        except DAMAGE:
            self.book = Replica(0)  # the record may be half applied
            return self._withhold(MALFORMED)
        return record

    def _withhold(self, reason: str) -> Record | None:
        is_news = reason != self.withheld or self.moving
        self.withheld, self.moving = reason, False
        return [kinds.SYNC, 0, reason] if is_news else None

    def _event(self, record: Record, repeats: Repeats, instruments: int) -> Record | None:
        kind = record[0]
        if kind == kinds.BAR:
            end_ns = record[7] + record[8]
            if end_ns <= self._bar_ends.get(record[7], 0):
                return None  # a standby closed it too
            self._bar_ends[record[7]] = end_ns
        elif repeats.is_repeat(self.key, self.source, self.epoch, record):
            if kind != kinds.TRADE or self._gap_told:
                return None
            kind = kinds.GAP
            record = [kind, *record[1:7], None, None, REPEATED]
        self.event_seq += 1
        record[2:4] = self.event_seq, 1
        if kind == kinds.BAR:
            self.bars.add(record, pack(record), instruments)
        elif kind == kinds.GAP:
            self.bars.gap_seq, self._gap_told = self.event_seq, True
        elif kind == kinds.TRADE:
            self._gap_told = False
        return record
