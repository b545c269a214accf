"""One feed's segments as one stream: an update at a time, in order of receipt, with nothing twice and each hole told.

Holes are found from the sequences and times themselves, so a torn or deleted segment shows just as a stopped recorder
does. A malformed record is a hole in its own instrument only.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Final

import msgspec

from bookcast_core.archive import records as archived
from bookcast_core.archive.segments import ArchiveError, Torn, read_blocks
from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.protocol import kinds, records
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import Malformed
from bookcast_core.tape.cursor import Origin, TapeCursor

HOLE: Final = "archive: the recording has a hole here"
NEW_EPOCH: Final = "archive: the feed has a new epoch"
ENDED: Final = "archive: the recording of this feed has ended"
MALFORMED: Final = "archive: a record is malformed"

_LAPSE_NS: Final = 2 * SECOND
_TAPE_TYPES: Final = (records.EventRecord, archived.Mark)
_TAPE_KINDS: Final = frozenset((*range(kinds.FIRST_EVENT, kinds.FIRST_UNSEQUENCED), archived.MARK))
_STATE_KINDS: Final = frozenset((*range(kinds.FIRST_EVENT), kinds.DIGEST, kinds.SYNC, archived.TIME))

# Its time, the canonical name of its instrument or "" for none, and the record. The time is the record's `ts_recv`,
# unless the record could only be known later.
Step = tuple[int, str, records.Record]
_ByPlace = dict["_Place", list[records.Record]]
_Placed = tuple[int, int, records.Record]  # a rank among its instrument's states and events, a time, and the record


class _Place:
    """How far the reader has got with one instrument."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.states: Joiner[None] = Joiner(0)
        self.tape = TapeCursor(key, HOLE)
        self.tape_is_placed = False  # Its place in this epoch's events is known.
        self.definition: archived.Defined | None = None
        self.next_ns = 0  # The time that the recorder gave its next state record, if it gave one.
        self.floor_ns = 0  # When the book last became known. No later update is shown earlier.


class FeedReader:
    def __init__(self, segments: Sequence[Path], start_ns: int | None = None) -> None:
        """Segments that are over by `start_ns` are passed by."""
        first = 0
        for index, path in enumerate(segments if start_ns else ()):
            opened_ns = _opening_time(path)
            if opened_ns is not None and start_ns is not None:
                if opened_ns >= start_ns:
                    break
                first = index
        self._segments = segments[first:]
        self.size = sum(path.stat().st_size for path in self._segments if path.is_file())
        self.on_read: Callable[[int], object] = int
        self.whole_ns = FAR_FUTURE  # a trade from before this time is not still to come, as far as the file tells
        self._feed, self._origin = "", Origin("", "")
        self._places: dict[str, _Place] = {}
        self._by_id: dict[int, _Place] = {}
        self._time_ns = 0
        self._damage: str | None = None  # The first problem that was found in this segment.

    def __iter__(self) -> Iterator[Step]:
        for path in self._segments:
            self._by_id, self._damage, told = {}, None, False
            try:
                for index, (block, size) in enumerate(read_blocks(path)):
                    self.on_read(size)
                    for step in self._block(block, opening=index == 0):
                        self._time_ns = max(self._time_ns, step[0])
                        yield step
                    if self._damage and not told:
                        told = True
                        yield self._time_ns, "", archived.Damage(f"{path} holds a malformed record: {self._damage}")
            except Torn as torn:
                yield self._time_ns, "", archived.Damage(str(torn))
            except Malformed as error:
                yield (
                    self._time_ns,
                    "",
                    archived.Damage(f"{path} has a malformed header, and cannot be read: {error!s:.200}"),
                )

    def lapse(self) -> Iterator[Step]:
        """Marks its books stale once its recording has ended, while other feeds go on."""
        for key in self._places:
            yield self._time_ns + _LAPSE_NS, key, records.Sync(0, ENDED)

    def _block(self, values: list[object], *, opening: bool) -> Iterator[Step]:
        states, tapes = _ByPlace(), _ByPlace()
        closed = passed = None
        block = archived.read_archived(values)
        if opening:
            yield from self._begin(archived.header_of(values[0]), block)
        for record in block:
            if isinstance(record, records.StateRecord):
                self._file_under(record.id, record, states)
            elif isinstance(record, _TAPE_TYPES):
                self._file_under(record.id, record, tapes)
            elif isinstance(record, records.Define):
                yield from self._define(record)
            elif isinstance(record, records.BarsClosed):
                closed = archived.FeedClosed(self._feed, record.closed)
            elif isinstance(record, archived.TimeRecord) and record.id is None:
                passed = record
            elif isinstance(record, records.Digest | records.Sync | archived.TimeRecord):
                self._file_under(record.id, record, states)
            elif isinstance(record, records.Unreadable):
                self._note(record.problem)
                if record.kind in _TAPE_KINDS or record.kind in _STATE_KINDS:
                    self._file_under(record.id, record, tapes if record.kind in _TAPE_KINDS else states)
        each = [self._instrument(place, states.get(place, []), tapes.get(place, [])) for place in states | tapes]
        yield from heapq.merge(*each, key=itemgetter(0))
        if closed:
            yield self._time_ns, "", closed
        if passed:
            self.whole_ns = passed.whole_ns
            yield passed.time_ns, "", archived.Passed()

    def _file_under(self, instrument_id: int | None, record: records.Record, by_place: _ByPlace) -> None:
        if instrument_id in self._by_id:
            by_place.setdefault(self._by_id[instrument_id], []).append(record)
        else:
            self._note("it is about no instrument that is known")

    def _note(self, problem: object) -> None:
        self._damage = self._damage or str(problem)

    def _begin(self, header: archived.SegmentHeader, block: list[records.Record]) -> Iterator[Step]:
        began_ns, origin = header.began, Origin(header.source, header.epoch)
        unbroken = began_ns is not None and header.continues and began_ns <= self._time_ns + _LAPSE_NS
        self.whole_ns = FAR_FUTURE if began_ns is None else min(self.whole_ns, self._time_ns)
        if (header.feed, origin) != (self._feed, self._origin):
            self._feed, self._origin = header.feed, origin
            carried = _with_snapshots(block) if unbroken else set()
            for place in self._places.values():
                moving, place.tape_is_placed = place.key in carried and place.states.seq is not None, False
                place.states.restart()
                yield self._time_ns, place.key, archived.Moving() if moving else records.Sync(0, NEW_EPOCH)
        elif began_ns is not None and not unbroken:
            for place in self._places.values():
                if place.states.seq is not None:
                    place.states.restart()
                    yield self._time_ns, place.key, records.Sync(0, HOLE)

    def _define(self, record: records.Define) -> Iterator[Step]:
        try:
            key = archived.key_of(record)
        except Malformed as error:
            self._note(error)
            return
        place = self._places[key] = self._by_id[record.id] = self._places.get(key) or _Place(key)
        definition = archived.Defined(record.fields, self._feed, *self._origin)
        if definition != place.definition:
            place.definition = definition
            yield self._time_ns, key, definition

    def _instrument(self, place: _Place, states: list[records.Record], tape: list[records.Record]) -> Iterator[Step]:
        """Each event goes after the state that it followed."""
        merged = heapq.merge(self._states(place, states), self._events(place, tape), key=itemgetter(0))
        return ((ts_recv, place.key, record) for _, ts_recv, record in merged)

    def _states(self, place: _Place, block: list[records.Record]) -> Iterator[_Placed]:
        ts_recv, joiner = self._time_ns, place.states
        for record in map(self._checked, block):
            seq, given_ns, place.next_ns = joiner.seq, place.next_ns, 0
            if isinstance(record, list):
                for update in record:
                    seq, verdict = joiner.seq, joiner.offer(update.seq - update.count, update.seq, None)
                    if verdict is Verdict.GAP:
                        yield 2 * (seq or 0), ts_recv, records.Sync(0, HOLE)
                    if joiner.seq is None and isinstance(update, records.SnapshotRecord):
                        joiner.resume_at(update.seq)
                    elif verdict is not Verdict.APPLY:
                        continue
                    place.floor_ns = given_ns or place.floor_ns
                    if isinstance(update, records.LevelsRecord):
                        ts_recv = max(update.ts_recv, place.floor_ns)
                    yield 2 * update.seq, ts_recv, update
            elif isinstance(record, archived.TimeRecord):
                place.next_ns = record.time_ns
            elif isinstance(record, records.Digest):
                if record.seq == seq:
                    yield 2 * record.seq, ts_recv, record
            else:
                joiner.restart()
                reason, ts_recv = record.reason if isinstance(record, records.Sync) else None, given_ns or ts_recv
                yield 2 * (seq or 0), ts_recv, records.Sync(0, f"archive: {reason}" if reason else MALFORMED)

    def _checked(self, record: records.Record) -> records.Record | list[records.Run] | list[records.StateRecord]:
        """A state record becomes its updates. The parts that its type leaves unread are checked here."""
        try:
            if isinstance(record, records.FieldsRecord):
                records.open_bars(record.fields)
            if not isinstance(record, records.Run):
                return [record] if isinstance(record, records.StateRecord) else record
            updates = record.updates()
            if any(abs(each.ts_event) >= FAR_FUTURE or abs(each.ts_recv) >= FAR_FUTURE for each in updates):
                raise Malformed("a time is out of range")
        except Malformed as error:
            self._note(error)
            return records.Unreadable(str(error))
        return updates

    def _events(self, place: _Place, block: list[records.Record]) -> Iterator[_Placed]:
        tape, origin = place.tape, self._origin
        for record in block:
            if isinstance(record, records.EventRecord):
                if not place.tape_is_placed:
                    tape.move_to(origin.epoch, record.seq - record.count)
                place.tape_is_placed = True
                for told in tape.take(record, origin, None):
                    if (
                        isinstance(told, records.GapRecord) and not told.ts_recv
                    ):  # It was found, and so has no time yet.
                        yield self._now(told)
                    elif isinstance(told, records.EventRecord):
                        yield 2 * record.state_seq + 1, record.ts_recv, told
            elif not isinstance(record, archived.Mark):
                yield self._now(tape.gap(MALFORMED))
            elif not place.tape_is_placed or record.event_seq >= tape.seq:
                last_id = record.trade.id if record.trade else None
                follows = not place.tape_is_placed or record.event_seq - record.repeats == tape.seq
                joins = follows and (not tape.trade or tape.trade.id == last_id)
                if record.gap or not joins:
                    yield self._now(tape.gap(record.gap or HOLE))
                tape.move_to(origin.epoch, record.event_seq)
                place.tape_is_placed = True

    def _now(self, gap: records.GapRecord) -> _Placed:
        return 0, self._time_ns, msgspec.structs.replace(gap, ts_recv=self._time_ns)


def _with_snapshots(block: list[records.Record]) -> set[str]:
    """The canonical names of the instruments that a segment's first block has a book for."""
    names = {record.id: record.fields["name"] for record in block if isinstance(record, records.Define)}
    return {
        canonical(names[each.id]) for each in block if isinstance(each, records.SnapshotRecord) and each.id in names
    }


def _opening_time(path: Path) -> int | None:
    with suppress(Torn, Malformed, ArchiveError):
        for values, _ in read_blocks(path):
            header = archived.header_of(values[0])
            return header.ts_recv if header.began is None else header.began
    return None
