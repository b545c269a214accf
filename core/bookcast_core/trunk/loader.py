"""Joins a mirror's withheld instruments to the stream, from the replies to FETCH.

One that cannot be loaded is set aside: it stays withheld and is tried again each second, and nothing waits for it.
"""

from itertools import islice
from typing import Final

from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Define, EventRecord, GapRecord, Record, SnapshotRecord, StateRecord, Sync
from bookcast_core.protocol.trunk import History, States, decode_for_relaying, peek
from bookcast_core.protocol.wire import Malformed, frames, pack
from bookcast_core.trunk.copy import MirroredInstrument
from bookcast_core.trunk.mirror import RECORD_COST, Mirror
from bookcast_core.trunk.work import BYTES_PER_COST, Steps

_FETCH_INSTRUMENTS: Final = 512
_RETRY_NS: Final = SECOND
_REASON_CHARACTERS_MAX: Final = 200
_PARTS: Final = (kinds.DEFINE, kinds.HISTORY, kinds.STATES, kinds.SNAPSHOT, kinds.SYNC)
_EVICTED: Final = "a relay was cut off for longer than its upstream keeps events"
_UNREADABLE: Final = "a malformed event came from upstream"


class Loader:
    def __init__(self, mirror: Mirror) -> None:
        self.progress = False  # the last reply moved something on
        self._mirror = mirror
        self._asked_at_seq = 0
        self._aside: dict[MirroredInstrument, None] = {}  # The one that was tried longest ago comes first.
        self._retry_ns = 0
        self._states: States | None = None  # It comes just before its instrument's snapshot.

    def choose(self, now_ns: int) -> list[list[int | None]]:
        """What to FETCH now, if anything: ids, each with its event cursor."""
        mirror = self._mirror
        if not (mirror.unjoined or self._aside):
            return []
        chosen: list[MirroredInstrument] = []
        if self._aside and now_ns >= self._retry_ns:
            self._retry_ns, chosen = now_ns + _RETRY_NS, list(islice(self._aside, _FETCH_INSTRUMENTS // 2))
        chosen += islice(mirror.unjoined, _FETCH_INSTRUMENTS - len(chosen))
        if chosen:
            mirror.hold_for(chosen)
            self._asked_at_seq = mirror.feed.batches.head
        return [[each.id, each.events.head if each.has_history else None] for each in chosen]

    def load(self, head: int, records: bytes) -> Steps:
        """The reply of an upstream whose last batch was `head`."""
        mirror, self.progress = self._mirror, False
        mirror.close_runs()
        # An upstream that is behind us may lack records that were not held.
        for data in frames(records) if head >= self._asked_at_seq else ():
            yield RECORD_COST + len(data) // BYTES_PER_COST
            kind, instrument_id = peek(data)
            if kind in _PARTS and type(instrument_id) is int and 0 <= instrument_id < len(mirror.copies):
                instrument = mirror.copies[instrument_id]
                try:
                    if instrument in mirror.held:
                        yield from self._take(instrument, decode_for_relaying(data))
                except Exception as error:
                    self._set_aside(instrument, mirror.blame(instrument, error))
        mirror.hold_for(())

    def _take(self, instrument: MirroredInstrument, record: Record) -> Steps:
        match record:
            case Define():
                self._mirror.define(instrument, record)
            case History():
                yield from self._backfill_events(instrument, record)
            case States():
                self._states = record
            case SnapshotRecord() if instrument.name and instrument.has_history:
                yield from self._join(instrument, record)
            case Sync(reason=str(reason)):
                self._set_aside(instrument, reason[:_REASON_CHARACTERS_MAX] or "its upstream cannot serve it")
            case _:
                raise Malformed("a fetched record is out of order")

    def _set_aside(self, instrument: MirroredInstrument, reason: str) -> None:
        mirror = self._mirror
        if reason != instrument.withheld:
            instrument.withheld, mirror.shifted[instrument] = reason, None
        self.progress |= not instrument.set_aside
        mirror.unjoined.pop(instrument, None)
        mirror.held.pop(instrument, None)
        self._aside.pop(instrument, None)
        instrument.set_aside, self._aside[instrument] = True, None

    def _note_progress(self, instrument: MirroredInstrument) -> None:
        self.progress = True
        if instrument.set_aside:
            self._retry_ns = 0

    def _backfill_events(self, instrument: MirroredInstrument, history: History) -> Steps:
        tape, instruments = instrument.events, len(self._mirror.copies)
        head = tape.head
        if not instrument.has_history:
            tape.restart(history.after, history.after_stamp)
            instrument.has_history = True
        elif history.after > head:
            _announce_gap(instrument, history.after, history.after_stamp, _EVICTED)
        for stamp, data in zip(history.stamps, history.events):
            yield RECORD_COST
            try:
                record = decode_for_relaying(data)
                if not isinstance(record, EventRecord) or record.id != instrument.id:
                    raise Malformed("a history holds something else than the instrument's events")
            except Malformed as error:  # Fetching it again would not help, so it becomes a gap.
                self._mirror.blame(instrument, error)
                _announce_gap(instrument, tape.head + 1, stamp, _UNREADABLE)
            else:
                instrument.take_event(record, data, stamp, instruments)
        if tape.head > head:
            self._note_progress(instrument)

    def _join(self, instrument: MirroredInstrument, snapshot: SnapshotRecord) -> Steps:
        mirror, book = self._mirror, instrument.book
        states, self._states = self._states, None
        if snapshot.seq < book.seq:
            raise OutOfStep("instrument_gap", "its upstream's book is older than its own")
        book.restart()
        book.join(snapshot)
        instrument.states.restart(book.seq, mirror.feed.as_of_ns)
        if states and states.id == instrument.id:
            yield from _backfill_states(instrument, states, mirror.feed.as_of_ns)
        for data, stamp in mirror.held.pop(instrument):
            yield RECORD_COST + len(data) // BYTES_PER_COST
            record = decode_for_relaying(data)
            if isinstance(record, StateRecord):
                instrument.take_state(record, data, stamp)
            elif isinstance(record, EventRecord):
                instrument.take_event(record, data, stamp, len(mirror.copies))
        self._note_progress(instrument)
        self._aside.pop(instrument, None)
        instrument.set_aside = False
        mirror.release(instrument)


def _announce_gap(instrument: MirroredInstrument, seq: int, stamp: int, reason: str) -> None:
    count, instrument.bars.gap_seq = seq - instrument.events.head, seq
    instrument.events.append(seq, stamp, pack(GapRecord(instrument.id, seq, count, 0, 0, 0, None, None, reason)))


def _backfill_states(instrument: MirroredInstrument, states: States, as_of_ns: int) -> Steps:
    """Logs recent states, so that a new relay can resume a client by a delta. The book is sound without them."""
    check, entries, after = Replica(instrument.id), [], states.after
    check.resume_at(after)
    check.barrier_seq = after
    try:
        for stamp, chunk in zip(states.stamps, states.chunks):
            before = check.seq
            for data in frames(chunk):
                yield RECORD_COST + len(data) // BYTES_PER_COST
                if isinstance(record := decode_for_relaying(data), StateRecord):
                    check.apply(record)
            if check.seq > before:
                entries.append((check.seq, min(stamp, as_of_ns), chunk))
    except (OutOfStep, Malformed):
        return
    if check.seq == instrument.book.seq:
        instrument.book.barrier_seq = check.barrier_seq
        instrument.states.restart(after, NEVER)
        for entry in entries:
            instrument.states.append(*entry)
