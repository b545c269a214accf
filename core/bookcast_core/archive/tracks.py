"""An archive's instruments as it is played: their books kept and checked, and their events numbered afresh."""

from typing import Any, Final

from bookcast_core.archive.ordering import NEW_EPOCH
from bookcast_core.archive.records import Defined, Moving
from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.protocol import records
from bookcast_core.protocol.wire import convert, pack, unpack_one
from bookcast_core.tape.bars import Rules
from bookcast_core.tape.cursor import Origin, TapeCursor
from bookcast_core.tape.history import BarHistory
from bookcast_core.tape.repeats import Repeats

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
        self.event_seq = 0  # Events are numbered afresh, so this sequence has no holes.
        self.bars = BarHistory()
        self._bar_ends: dict[int, int] = {}  # When the last final bar of each interval ended.
        self._tape = TapeCursor(key)

    def opening(self) -> list[records.Record]:
        """What a reader who comes in now is told first."""
        return [Defined(self.definition, self.feed, self.source, self.epoch), self.book_record()]

    def book_record(self) -> records.Sync | records.SnapshotRecord:
        """Its snapshot, or the reason that there is none."""
        return (
            records.Sync(0, self.withheld)
            if self.withheld
            else convert(unpack_one(self.book.snapshot()), records.SnapshotRecord)
        )

    def apply(self, record: records.Record, repeats: Repeats, instruments: int) -> records.Record | None:
        """Returns what readers are to be told, if anything."""
        try:
            if isinstance(record, records.SnapshotRecord):
                self.book, self.withheld, self.moving = Replica(0), None, False
                self.book.join(record)
                return record
            if isinstance(record, records.StateRecord):
                applied = not self.withheld and self.book.apply(record)
                return record if applied and isinstance(record, records.LevelsRecord) else None
            if isinstance(record, records.Digest) and not self.withheld:
                self.book.verify(record)
        except OutOfStep as error:
            return self._withhold(f"archive: {error}")
        if isinstance(record, records.EventRecord):
            return self._event(record, repeats, instruments)
        if isinstance(record, Defined):
            definition, self.definition = convert(record.fields, records.Definition), record.fields
            self.name, self.rules = definition.name, definition.rules
            self.feed, self.source, self.epoch = record.feed, record.source, record.epoch
            return record
        if isinstance(record, Moving):
            self.moving, self.withheld = not self.withheld, self.withheld or NEW_EPOCH
        return self._withhold(record.reason) if isinstance(record, records.Sync) else None

    def _withhold(self, reason: str | None) -> records.Sync | None:
        is_news = reason != self.withheld or self.moving
        self.withheld, self.moving = reason, False
        return records.Sync(0, reason) if is_news else None

    def _event(self, event: records.EventRecord, repeats: Repeats, instruments: int) -> records.EventRecord | None:
        if isinstance(event, records.BarRecord):
            if event.end <= self._bar_ends.get(event.interval_ns, 0):
                return None  # A standby has closed it too.
            self._bar_ends[event.interval_ns] = event.end
        told = next(iter(self._tape.admit(event, Origin(self.source, self.epoch), repeats)), None)
        if not isinstance(told, records.EVENT_TYPES):
            return None
        self.event_seq += 1
        told.seq, told.count = self.event_seq, 1
        told.state_seq, told.ts_event, told.ts_recv = event.state_seq, event.ts_event, event.ts_recv
        if isinstance(told, records.BarRecord):
            self.bars.add(told, pack(told), instruments)
        elif isinstance(told, records.GapRecord):
            self.bars.gap_seq = self.event_seq
        return told
