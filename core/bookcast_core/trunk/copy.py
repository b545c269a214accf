"""A follower's copy of one instrument, which puts off folding and logging until someone looks.

With thousands of instruments, each book is out of the processor's cache by its next update, and fetching it costs
several times as much as the update. So short runs wait, checked but still encoded, and are folded many at a time.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final

from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.feed import Instrument
from bookcast_core.log import Log
from bookcast_core.protocol.records import BarRecord, EventRecord, GapRecord, PhaseRecord, PlainRun, StateRecord
from bookcast_core.protocol.trunk import decode_plain_runs
from bookcast_core.protocol.wire import Malformed
from bookcast_core.tape.events import LoggedPhase
from bookcast_core.trunk.work import BYTES_PER_COST

_FIELDS_MAX: Final = 256
_LONG_RUN_LEVELS: Final = 40  # Decoding a longer run twice would cost more than fetching its book.
_ENTRY_BYTES: Final = 4096
_PHASES_KEPT: Final = 16
_LEVELS_PER_COST: Final = 6  # A digest visits this many levels for one unit of cost.


@dataclass(eq=False, slots=True)
class MirroredInstrument(Instrument[Replica]):
    """`book` and `states` are up to date whenever they are read."""

    has_history: bool = False  # Its event log has been given a start.
    _entry: bytearray = field(default_factory=bytearray)  # The log's next entry: applied records, then waiting runs.
    _entry_stamp: int = 0  # The stamp of that entry's first record.
    _folded_bytes: int = 0
    _unfolded_runs: int = 0

    @property
    def book(self) -> Replica:
        if self._unfolded_runs:
            _fold(self._book, decode_plain_runs(self._entry[self._folded_bytes :], self._unfolded_runs))
            self._folded_bytes, self._unfolded_runs = len(self._entry), 0
        return self._book

    @property
    def states(self) -> Log:
        self.log_entry()
        return self._states

    def cost_to_read(self, *, whole: bool) -> int:
        """The cost of applying the runs that wait and, if `whole`, of then visiting every level."""
        folding = (len(self._entry) - self._folded_bytes) // BYTES_PER_COST
        return folding + self._book.levels.length_bound() // _LEVELS_PER_COST if whole else folding

    def objects(self) -> int:
        """About how many would be freed with it."""
        return len(self._states.items) + len(self.events.items) + self._book.levels.length_bound()

    def take_state(self, record: StateRecord, data: bytes, stamp: int) -> bool:
        """True if the record moved the book on."""
        if not self.book.apply(record):
            return False
        if len(self._book.fields) > _FIELDS_MAX:
            raise Malformed(f"a book may have {_FIELDS_MAX} fields")
        self.keep(data, stamp)
        return True

    def take_event(self, record: EventRecord, data: bytes, stamp: int, instruments: int) -> bool:
        """True if the event is new. `instruments` is how many the feed has, as they share its memory for bars."""
        head = self.events.head
        if record.seq <= head:
            return False
        if record.seq - record.count > head:
            raise OutOfStep("instrument_gap", f"events after {head} are missing")
        self.events.append(record.seq, stamp, data)
        if type(record) is BarRecord:
            self.bars.add(record, data, instruments)
        elif type(record) is GapRecord:
            self.bars.gap_seq = record.seq
        elif type(record) is PhaseRecord:
            if len(self.phases) == _PHASES_KEPT:
                self.phases_floor = self.phases[0].seq
            self.phases = (*self.phases, LoggedPhase(record.seq, stamp, record.mark(), record, data))[-_PHASES_KEPT:]
        return True

    def take_run(self, run: PlainRun, record: bytes, stamp: int) -> None:
        """The run must be well formed, and must come next."""
        if len(run.keys) >= _LONG_RUN_LEVELS:
            _fold(self.book, (run,))
            self.keep(record, stamp)
            return
        entry = self._entry
        if not entry:
            self._entry_stamp = stamp
        entry += record
        self._unfolded_runs += 1
        if len(entry) >= _ENTRY_BYTES:
            self.log_entry()

    def keep(self, record: bytes, stamp: int) -> None:
        """Adds a record that the book has just taken to the log's next entry."""
        if not self._entry:
            self._entry_stamp = stamp
        self._entry += record
        self._folded_bytes = len(self._entry)
        if self._folded_bytes >= _ENTRY_BYTES:
            self.log_entry()

    def keep_digest(self, record: bytes) -> None:
        """Adds a digest that the book has just passed. It ends the entry, so that no entry waits long."""
        if self._entry:
            self._entry += record
            self.log_entry()

    def discard_entry(self) -> None:
        """Drops the waiting runs after a bug, because applying them would only meet it again."""
        self._entry.clear()
        self._folded_bytes = self._unfolded_runs = 0

    def log_entry(self) -> None:
        if self._entry:
            self._states.append(self.book.seq, self._entry_stamp, bytes(self._entry))
            self._entry.clear()
            self._folded_bytes = 0


def _fold(book: Replica, runs: Iterable[PlainRun]) -> None:
    update = book.levels.pending.update
    for run in runs:
        update(zip(run.keys, run.sizes))
    book.levels.settle()
    book.resume_at(run.seq)
    book.ts_event, book.ts_recv = run.ts_event, run.ts_recv
