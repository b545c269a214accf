"""A follower's copy of a feed: applies batches, and notes what changed. Knows no connection."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, cast

import msgspec

from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.feed import INSTRUMENTS_MAX, Feed
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarsClosed, Define, Digest, EventRecord, StateRecord
from bookcast_core.protocol.trunk import decode_for_relaying, decode_plain_run, encode, join_runs, peek
from bookcast_core.protocol.wire import SEQ_MAX, Malformed
from bookcast_core.trunk.copy import MirroredInstrument
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.work import BYTES_PER_COST, PART_BYTES, Steps, parts

BATCH_COST: Final = 10
RECORD_COST: Final = 8
INTERNAL_ERROR: Final = "an internal error, which has been logged"

_STEP_COST: Final = 200  # small records are paid for together, as a step costs a tenth as much as one of them
_RUNS_PER_COST: Final = 2
_RUN_BYTES_PER_COST: Final = 64  # Runs cost less than other records, as they are joined before they are applied.
_OPEN_COST: Final = 3  # This is paid once for each instrument that has runs in a turn.
_NEW_INSTRUMENT_COST: Final = 10
_HELD_BYTES: Final = 32 << 20
_HELD_OVERHEAD: Final = 128
_NO_ID: Final = 1 << 62
_LOADING: Final = "loading its snapshot"

log = logging.getLogger("bookcast.trunk")


class Mirror:
    """Only records that applied cleanly are noted, so nothing unchecked is ever passed on.

    An instrument's runs of one turn are joined into one. The owner calls `forget_changes` after each turn.
    """

    def __init__(self, feed: Feed[Replica], counters: TrunkCounters) -> None:
        self.feed = feed
        self.copies = cast(list[MirroredInstrument], feed.instruments)
        self.changed: defaultdict[int, list[bytes]] = defaultdict(list)  # by id: state records and digests
        self.verified: dict[int, list[bytes]] = {}  # by id, with the digest if it came before any change
        self.happened: dict[MirroredInstrument, list[tuple[int, bytes]]] = {}  # events, with their kinds
        self.shifted: dict[MirroredInstrument, None] = {}  # These were newly defined, withheld or joined.
        self.unjoined: dict[MirroredInstrument, None] = {}  # These are withheld, and still waited for.
        # The records that have come for each instrument while it is being fetched, with their stamps.
        self.held: dict[MirroredInstrument, list[tuple[bytes, int]]] = {}
        self._held_bytes = 0
        self._counters = counters
        self._stamp = NEVER  # The stamp of the newest batch.
        self._open_runs: defaultdict[int, list[bytes]] = defaultdict(list)
        self._open_charged = 0  # How many instruments with open runs have been paid for.
        self._heads = array("q")  # by id: the sequence that a run must follow, or SEQ_MAX while none can

    def forget_changes(self) -> None:
        for noted in (self.changed, self.verified, self.happened, self.shifted):
            noted.clear()

    def expect(self, count: int) -> Steps:
        """Make room for instruments that were defined before we listened."""
        while len(self.copies) < count:
            instrument = self._add()
            instrument.withheld = _LOADING
            self.unjoined[instrument] = None
            yield _NEW_INSTRUMENT_COST

    def take(self, records: list[bytes], stamp: int, size: int) -> Steps:
        """A batch of about `size` bytes. The books have all of it only after `close_runs`.

        Raises `Malformed` only if it cannot be told which instrument a bad record is about.
        """
        open_runs, known, self._stamp = self._open_runs, self.copies, stamp
        for part, part_size in parts(records, size) if size > PART_BYTES else ((records, size),):
            opened, self._open_charged, owed = len(open_runs) - self._open_charged, len(open_runs), 0
            yield (
                BATCH_COST
                + part_size // _RUN_BYTES_PER_COST
                + len(part) // _RUNS_PER_COST
                + _OPEN_COST * max(opened, 0)
            )
            for data in part:
                # A short array, the kind RUN, and an id of one, two or three bytes: enough to sort it by, undecoded.
                try:
                    if not data[1] and data[0] < 0xA0:
                        number = data[2]
                        if number > 0x7F:
                            number = data[3] << 8 | data[4] if number == 0xCD else data[3] if number == 0xCC else _NO_ID
                        if number < len(known):
                            open_runs[number].append(data)
                            continue
                except IndexError:
                    raise Malformed("a record is cut short") from None
                kind, instrument_id = peek(data)
                if kind > kinds.DIGEST:
                    self._take_about_feed(kind, data)
                    continue
                instrument = self._find(kind, instrument_id)
                owed += RECORD_COST + len(data) // BYTES_PER_COST + instrument.cost_to_read(whole=kind == kinds.DIGEST)
                if owed >= _STEP_COST:
                    yield owed
                    owed = 0
                self._take_record(instrument, kind, data)
            if owed:
                yield owed

    def close_runs(self) -> None:
        if self._open_runs:
            open_runs, self._open_charged = self._open_runs.copy(), 0
            self._open_runs.clear()
            self._take_runs(open_runs.items())

    def withhold(self, instrument: MirroredInstrument, reason: str) -> None:
        self._close_run(instrument)
        self._heads[instrument.id] = SEQ_MAX
        if not instrument.withheld:
            instrument.withheld = reason
            self.unjoined[instrument] = self.shifted[instrument] = None

    def hold_for(self, instruments: Iterable[MirroredInstrument]) -> None:
        """Keep their records from now on, and nobody else's. A snapshot asked for now covers all that came before."""
        self.held, self._held_bytes = {instrument: [] for instrument in instruments}, 0

    def release(self, instrument: MirroredInstrument) -> None:
        """Serves an instrument again, now that it has joined the stream."""
        self._heads[instrument.id] = instrument.book.seq
        self.changed.pop(instrument.id, None)
        self.verified.pop(instrument.id, None)
        self.unjoined.pop(instrument, None)
        instrument.withheld = self.shifted[instrument] = None
        self._counters.snapshots += 1

    def blame(self, instrument: MirroredInstrument, error: Exception) -> str:
        """Count and log the exception being handled. Returns the reason to withhold the instrument."""
        name = instrument.name or f"instrument {instrument.id} of {self.feed.name}"
        if isinstance(error, OutOfStep):
            self._counters.out_of_step += 1
            log.warning("%s: %s; fetching a snapshot", name, error)
            return str(error)
        if isinstance(error, Malformed):
            self._counters.note_malformed(f"a record of {name}", error)
            return "a malformed record came from upstream"
        self._counters.note_bug(f"taking in {name}")
        instrument.discard_entry()
        return INTERNAL_ERROR

    def define(self, instrument: MirroredInstrument, record: Define) -> None:
        if instrument.name not in ("", record.fields["name"]):
            raise Malformed("an instrument cannot change its name")
        if record.fields != instrument.definition:
            instrument.define(record.fields)
            self.shifted[instrument] = None

    def _add(self) -> MirroredInstrument:
        self.feed.add(Replica, MirroredInstrument)
        self._heads.append(SEQ_MAX)
        return self.copies[-1]

    def _find(self, kind: int, instrument_id: object) -> MirroredInstrument:
        count = len(self.copies)
        if type(instrument_id) is int and 0 <= instrument_id < count:
            return self.copies[instrument_id]
        if kind != kinds.DEFINE or instrument_id != count or count >= INSTRUMENTS_MAX:
            raise Malformed("a record is about no instrument that is known")
        instrument = self._add()
        instrument.book.resume_at(0)
        self._heads[count] = 0
        instrument.has_history = True
        return instrument

    def _close_run(self, instrument: MirroredInstrument) -> None:
        if records := self._open_runs.pop(instrument.id, None):
            self._take_runs([(instrument.id, records)])

    def _take_runs(self, open_runs: Iterable[tuple[int, list[bytes]]]) -> None:
        copies, heads, changed, stamp, updates = self.copies, self._heads, self.changed, self._stamp, 0
        for instrument_id, records in open_runs:
            try:
                run = join_runs(records) if len(records) > 1 else decode_plain_run(records[0])
                if run and run.count > len(records):
                    run.read_steps()
            except (msgspec.DecodeError, Malformed):
                run = None  # Each record then goes the usual way, which finds the one at fault.
            if run is None or run.seq - run.count != heads[instrument_id] or len(run.keys) != len(run.sizes):
                for data in records:
                    self._take_record(copies[instrument_id], kinds.RUN, data)
                continue
            try:
                if len(records) > 1:
                    records = [encode(run)]
                copies[instrument_id].take_run(run, records[0], stamp)
            except Exception as error:
                self.withhold(copies[instrument_id], self.blame(copies[instrument_id], error))
                continue
            heads[instrument_id] = run.seq
            updates += run.count
            if changed.setdefault(instrument_id, records) is not records:
                changed[instrument_id] += records
        self._counters.updates += updates

    def _take_about_feed(self, kind: int, data: bytes) -> None:
        if kind == kinds.CLOSED:
            try:
                if isinstance(record := decode_for_relaying(data), BarsClosed):
                    self.feed.bars_closed = record.closed
            except Malformed as error:
                self._counters.note_malformed(f"a record of {self.feed.name}", error)

    def _take_record(self, instrument: MirroredInstrument, kind: int, data: bytes) -> None:
        try:
            if not kinds.FIRST_EVENT <= kind < kinds.DIGEST:
                self._close_run(instrument)
            if instrument.withheld and kind != kinds.DEFINE:
                if kind != kinds.DIGEST and instrument in self.held:
                    self._hold(instrument, data)
                return
            record = decode_for_relaying(data)
            if isinstance(record, StateRecord):
                if instrument.take_state(record, data, self._stamp):
                    self._heads[instrument.id] = record.seq
                    self._counters.updates += record.count
                    self.changed[instrument.id].append(data)
            elif isinstance(record, EventRecord):
                if instrument.take_event(record, data, self._stamp, len(self.copies)):
                    self.happened.setdefault(instrument, []).append((kind, data))
                    self._counters.events += 1
            elif isinstance(record, Define):
                self.define(instrument, record)
            elif isinstance(record, Digest) and instrument.book.verify(record):
                alone = self.verified.setdefault(instrument.id, [])
                self.changed.get(instrument.id, alone).append(data)
                instrument.keep_digest(data)
        except Exception as error:
            self.withhold(instrument, self.blame(instrument, error))

    def _hold(self, instrument: MirroredInstrument, data: bytes) -> None:
        self.held[instrument].append((data, self._stamp))
        self._held_bytes += len(data) + _HELD_OVERHEAD
        if self._held_bytes > _HELD_BYTES:  # the reply is then of no use, and newer snapshots are asked for
            self._counters.overflows += 1
            self.hold_for(())
