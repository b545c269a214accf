"""A follower's copy of a feed: applies batches and snapshots, and notes what changed. Knows no connection."""

import logging
from array import array
from collections import defaultdict
from collections.abc import Iterable
from typing import Final, cast

from bookcast_core import events, kinds
from bookcast_core.bars import Closed, Rules
from bookcast_core.book import OutOfStep, Replica
from bookcast_core.feed import NAME_CHARACTERS_MAX, Feed
from bookcast_core.freshness import check_time
from bookcast_core.joiner import Joiner, Verdict
from bookcast_core.log import NEVER
from bookcast_core.numbers import to_decimal
from bookcast_core.trunk.copy import Copy
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.runs import decode_run, encode, join_runs
from bookcast_core.wire import BAD_RECORD, SEQ_MAX, Malformed, Record, optional, pack, required, unpack, unpack_one

_JOIN_BUFFER_LEVELS: Final = 200_000
_JOIN_BUFFER_EVENTS: Final = 50_000
_NO_ID: Final = 1 << 62
_LOADING: Final = "loading its snapshot"

_Event = tuple[Record, bytes, int]

log = logging.getLogger("bookcast.trunk")


class Mirror:
    """Only records that applied cleanly are noted, so nothing unchecked is ever passed on.

    An instrument's runs of one turn are joined into one. The owner calls `forget_changes` after each turn.
    """

    def __init__(self, feed: Feed[Replica], counters: TrunkCounters) -> None:
        self.feed = feed
        self.copies = cast(list[Copy], feed.instruments)
        self.changed: defaultdict[int, list[bytes]] = defaultdict(list)  # by id: state records and digests
        self.verified: dict[int, list[bytes]] = {}  # by id, with the digest if it came before any change
        self.happened: dict[Copy, list[tuple[int, bytes]]] = {}  # events, with their kinds
        self.shifted: dict[Copy, None] = {}  # defined, withheld or joined
        self.unjoined: dict[Copy, int | None] = {}  # with the event cursor to fetch from
        self.withheld_at_seq = 0  # a snapshot from before this batch may lack what was dropped
        self._counters = counters
        self._tapes: list[Joiner[_Event]] = []
        self._stamp = NEVER  # of the newest batch
        self._open_runs: defaultdict[int, list[bytes]] = defaultdict(list)
        self._heads = array("q")  # by id: the sequence that a run must follow, or SEQ_MAX while none can

    def forget_changes(self) -> None:
        for noted in (self.changed, self.verified, self.happened, self.shifted):
            noted.clear()

    def expect(self, count: int) -> None:
        """Make room for instruments that were defined before we listened."""
        while len(self.feed.instruments) < count:
            instrument = self._add()
            instrument.withheld = _LOADING
            self.unjoined[instrument] = None

    def apply(self, records: list[bytes], stamp: int) -> None:
        """Take a batch. The books have all of it only after `close_runs`."""
        open_runs, known, self._stamp = self._open_runs, self.copies, stamp
        for data in records:
            # A short array, the kind RUN, and an id of one, two or three bytes: enough to sort it by, undecoded.
            if not data[1] and data[0] < 0xA0:
                instrument_id = data[2]
                if instrument_id > 0x7F:
                    form = instrument_id
                    instrument_id = data[3] << 8 | data[4] if form == 0xCD else data[3] if form == 0xCC else _NO_ID
                if instrument_id < len(known):
                    open_runs[instrument_id].append(data)
                    continue
            self._apply_other(unpack_one(data), data)

    def close_runs(self) -> None:
        open_runs, self._open_runs = self._open_runs, defaultdict(list)
        self._take_runs(open_runs.items())

    def _close_run(self, instrument: Copy) -> None:
        if records := self._open_runs.pop(instrument.id, None):
            self._take_runs([(instrument.id, records)])

    def _take_runs(self, open_runs: Iterable[tuple[int, list[bytes]]]) -> None:
        copies, heads, changed, stamp, updates = self.copies, self._heads, self.changed, self._stamp, 0
        for instrument_id, records in open_runs:
            try:
                run = join_runs(records) if len(records) > 1 else decode_run(records[0])
            except (ValueError, RecursionError):
                run = None
            if run is None or run.seq - run.count != heads[instrument_id] or len(run.keys) != len(run.sizes):
                for data in records:
                    self._apply_to(copies[instrument_id], None, data)
                continue
            if len(records) > 1:
                records = [encode(run)]
            heads[instrument_id] = run.seq
            updates += run.count
            copies[instrument_id].take_run(run, records[0], stamp)
            if changed.setdefault(instrument_id, records) is not records:
                changed[instrument_id] += records
        self._counters.updates += updates

    def _apply_other(self, record: Record, data: bytes) -> None:
        kind, instrument_id = record[0], record[1]
        if kind > kinds.DIGEST:
            if kind == kinds.CLOSED:
                self.feed.bars_closed = Closed.parse(record[2:])
        elif kind < 0 or instrument_id < 0:
            raise Malformed("a kind or an instrument id is negative")
        elif kind == kinds.DEFINE:
            self._define(record)
        else:
            self._apply_to(self.copies[instrument_id], record, data)

    def _apply_to(self, instrument: Copy, record: Record | None, data: bytes) -> None:
        try:
            record = record or unpack_one(data)
            if kinds.FIRST_EVENT <= record[0] < kinds.FIRST_UNSEQUENCED:
                self._offer_event(instrument, record, data, self._stamp)
                return
            self._close_run(instrument)
            if record[0] == kinds.DIGEST:
                if instrument.book.verify(record):
                    alone = self.verified.setdefault(instrument.id, [])
                    self.changed.get(instrument.id, alone).append(data)
                    instrument.keep_digest(data)
            elif instrument.book.apply(record):
                self._heads[instrument.id] = record[2]
                self._counters.updates += record[3]
                self.changed[instrument.id].append(data)
                instrument.keep(data, self._stamp)
        except OutOfStep as error:
            self._counters.out_of_step += 1
            self.withhold(instrument, str(error))
            log.warning("%s: %s; fetching a snapshot", instrument.name, error)
        except BAD_RECORD:
            self._counters.malformed_upstream += 1
            self.withhold(instrument, "a malformed record came from upstream")
            instrument.book.joiner.restart()

    def withhold(self, instrument: Copy, reason: str) -> None:
        self._close_run(instrument)
        instrument.log_entry()
        instrument.book.joiner.leave()
        self._heads[instrument.id] = SEQ_MAX
        self._tapes[instrument.id].leave()
        self.withheld_at_seq = self.feed.batches.head + 1
        if not instrument.withheld:
            instrument.withheld = reason
            self.unjoined[instrument] = instrument.events.head
            self.shifted[instrument] = None

    def load(self, records: Iterable[Record]) -> bool:
        """Take the reply to a FETCH. True if it moved anything on."""
        progress = False
        recent: dict[Copy, Record] = {}
        for record in records:
            if record[0] not in (kinds.DEFINE, kinds.HISTORY, kinds.STATES, kinds.SNAPSHOT):
                continue
            instrument = self.copies[record[1]]
            if instrument not in self.unjoined:
                continue
            if record[0] == kinds.DEFINE:
                self._define(record)
            elif record[0] == kinds.HISTORY:
                progress |= self._backfill(instrument, *record[2:6])
            elif record[0] == kinds.STATES:
                recent[instrument] = record
            elif (later := self._join(instrument, record)) is not None:
                progress = True
                if instrument in recent:
                    self._backfill_states(instrument, recent[instrument], record[2], later)
        return progress

    def _add(self) -> Copy:
        self.feed.add(lambda instrument_id: Replica(instrument_id, _JOIN_BUFFER_LEVELS), Copy)
        self._tapes.append(Joiner(_JOIN_BUFFER_EVENTS))
        self._heads.append(SEQ_MAX)
        return self.copies[-1]

    def _define(self, record: Record) -> None:
        instrument_id, definition = record[1:3]
        if not isinstance(definition, dict) or not 0 < len(required(definition, "name", str)) <= NAME_CHARACTERS_MAX:
            raise Malformed("a definition needs a name")
        for size in ("tick", "lot"):
            if optional(definition, size, list) is not None:
                to_decimal(definition[size])
        Rules.from_fields(definition.get("bars"))
        if instrument_id == len(self.feed.instruments):
            self._add().book.joiner.seq = self._tapes[instrument_id].seq = self._heads[instrument_id] = 0
        instrument = self.copies[instrument_id]
        if instrument.name not in ("", definition["name"]):
            raise Malformed("an instrument cannot change its name")
        if definition != instrument.definition:
            instrument.define(definition)
            self.shifted[instrument] = None

    def _offer_event(self, instrument: Copy, record: Record, data: bytes, stamp: int) -> None:
        events.check(record)
        verdict = self._tapes[instrument.id].offer(record[2] - record[3], record[2], (record, data, stamp))
        if verdict is Verdict.APPLY:
            self._log_event(instrument, record, data, stamp)
        elif verdict is Verdict.GAP:
            raise OutOfStep("instrument_gap", f"events after {instrument.events.head} are missing")
        elif verdict is Verdict.OVERFLOW:
            self._counters.overflows += 1

    def _log_event(self, instrument: Copy, record: Record, data: bytes, stamp: int) -> None:
        self._keep_event(instrument, record, data, stamp)
        self.happened.setdefault(instrument, []).append((record[0], data))
        self._counters.events += 1

    def _keep_event(self, instrument: Copy, record: Record, data: bytes, stamp: int) -> None:
        instrument.events.append(record[2], stamp, data)
        if record[0] == kinds.BAR:
            instrument.bars.add(record, data, len(self.feed.instruments))
        elif record[0] == kinds.GAP:
            instrument.bars.gap_seq = record[2]

    def _backfill(self, instrument: Copy, after: int, after_stamp: int, stamps: list[int], items: list[bytes]) -> bool:
        tape = instrument.events
        head = tape.head
        if not all(type(number) is int and abs(number) <= 1 << 62 for number in (after, after_stamp, *stamps)):
            raise Malformed("a history's sequence and stamps must be integers in range")
        if self.unjoined[instrument] is None:
            tape.restart(after, after_stamp)
        elif after > head:
            reason = "a relay was cut off for longer than its upstream keeps events"
            instrument.bars.gap_seq = after
            tape.append(
                after, after_stamp, pack([kinds.GAP, instrument.id, after, after - head, 0, 0, 0, None, None, reason])
            )
        for stamp, data in zip(stamps, items):
            record = unpack_one(data)
            events.check(record)
            if record[2] - record[3] > tape.head or record[1] != instrument.id:
                raise Malformed("a history has a hole")
            if record[2] > tape.head:
                self._keep_event(instrument, record, data, stamp)
        self.unjoined[instrument] = tape.head
        return tape.head > head

    def _join(self, instrument: Copy, snapshot: Record) -> list[Record] | None:
        """The buffered state records that were applied on top, or None if it did not join."""
        tape = self._tapes[instrument.id]
        later_events = tape.join(instrument.events.head)
        for event in later_events or ():
            self._log_event(instrument, *event)
        self.unjoined[instrument] = instrument.events.head
        later = None
        try:
            if later_events is not None and instrument.name:
                later = instrument.book.join(snapshot)
        except BAD_RECORD:
            instrument.book.joiner.restart()
            raise
        finally:
            if later is None:
                tape.leave()
        if later is not None:
            instrument.states.restart(instrument.book.seq, self.feed.as_of_ns)
            self._heads[instrument.id] = instrument.book.seq
            self.changed.pop(instrument.id, None)
            self.verified.pop(instrument.id, None)
            instrument.withheld = None
            del self.unjoined[instrument]
            self.shifted[instrument] = None
            self._counters.snapshots += 1
        return later

    def _backfill_states(self, instrument: Copy, states: Record, snapshot_seq: int, later: list[Record]) -> None:
        """So that a relay that has just started can still resume a client by a delta."""
        _, _, after, stamps, chunks = states[:5]
        check = Replica(instrument.id)
        check.joiner.seq = check.seq = check.barrier_seq = check_time(after)
        entries = []
        for stamp, chunk in zip([*stamps, self.feed.as_of_ns], [*chunks, b"".join(map(pack, later))]):
            try:
                advanced = [check.apply(record) for record in unpack(chunk) if 0 <= record[0] < kinds.FIRST_EVENT]
            except OutOfStep:
                return
            if any(advanced):
                entries.append((check.seq, min(check_time(stamp), self.feed.as_of_ns), chunk))
        if check.seq == instrument.book.seq and after <= snapshot_seq:
            instrument.book.barrier_seq = check.barrier_seq
            instrument.states.restart(after, NEVER)
            for entry in entries:
                instrument.states.append(*entry)
