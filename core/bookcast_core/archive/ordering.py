"""One feed's segments as one stream: an update at a time, in order of receipt, with nothing twice and each hole told.

Holes are found from the sequences and times themselves, so a torn or deleted segment shows just as a stopped recorder
does. A malformed record is a hole in its own instrument only.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any, Final

from bookcast_core.archive.checks import DAMAGE, check_definition, check_event, check_seq, check_stamp, check_update
from bookcast_core.archive.segments import MARK, SEGMENT, TIME, ArchiveError, Torn, read_blocks
from bookcast_core.book.replica import updates_of
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import Malformed, Record, required
from bookcast_core.tape.bars import Closed

# Records that are told to the reader, and are in no file.
TORN: Final = -1  # [TORN, message]
PASSED: Final = -4  # [PASSED]: the recorder was running at this time
MOVING: Final = -5  # [MOVING]: the book goes on in a new epoch, whose snapshot follows at once

HOLE: Final = "archive: the recording has a hole here"
NEW_EPOCH: Final = "archive: the feed has a new epoch"
ENDED: Final = "archive: the recording of this feed has ended"
MALFORMED: Final = "archive: a record is malformed"

_LAPSE_NS: Final = 2 * SECOND
_STATE_LIKE: Final = (kinds.DIGEST, kinds.SYNC, TIME)

# Its time, the canonical name of its instrument or "" for none, and the record. The time is the record's `ts_recv`,
# unless the record could only be known later.
Step = tuple[int, str, Record]
_Placed = tuple[int, int, Record]  # a rank among its instrument's states and events, a time, and the record


class _Place:
    def __init__(self, key: str) -> None:
        self.key = key
        self.state_seq: int | None = None  # None while it waits for a snapshot
        self.event_seq: int | None = None  # None until its place in this epoch is known
        self.trade_id: str | None = None
        self.definition: Record = []
        self.next_ns = 0  # the time that the recorder gave its next state record, if it gave one
        self.floor_ns = 0  # when it last became known: no later update is shown earlier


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
        self._header: dict[str, Any] = {}
        self._places: dict[str, _Place] = {}
        self._by_id: dict[int, _Place] = {}
        self._time_ns = 0
        self._damage: str | None = None  # the first in this segment

    def __iter__(self) -> Iterator[Step]:
        for path in self._segments:
            self._by_id, self._damage, told = {}, None, False
            try:
                for index, (records, size) in enumerate(read_blocks(path)):
                    self.on_read(size)
                    for step in self._block(records, opening=index == 0):
                        self._time_ns = max(self._time_ns, step[0])
                        yield step
                    if self._damage and not told:
                        told = True
                        yield self._time_ns, "", [TORN, f"{path} holds a malformed record: {self._damage}"]
            except Torn as torn:
                yield self._time_ns, "", [TORN, str(torn)]
            except ArchiveError:
                raise
            except DAMAGE as error:
                yield self._time_ns, "", [TORN, f"{path} has a malformed header, and cannot be read: {error!s:.200}"]

    def lapse(self) -> Iterator[Step]:
        """For after its end, where other feeds go on."""
        for key in self._places:
            yield self._time_ns + _LAPSE_NS, key, [kinds.SYNC, 0, ENDED]

    def _block(self, records: list[Record], *, opening: bool) -> Iterator[Step]:
        states: dict[_Place, list[Record]] = {}
        tapes: dict[_Place, list[Record]] = {}
        closed = passed = None
        if opening:
            yield from self._begin(records)
        for record in records:
            try:
                kind = record[0]
                if type(kind) is not int or kind < 0 or type(record) is not list:
                    raise Malformed("a record is an array that starts with its kind")
                if kind == kinds.DEFINE:
                    yield from self._define(*record[1:3])
                elif kind == kinds.CLOSED:
                    closed = [kind, self._header["feed"], *Closed.parse(record[2:])]
                elif kind == TIME and record[1] is None:
                    passed = check_stamp(record[2]), check_stamp(record[3])
                elif kind < kinds.FIRST_EVENT or kind in _STATE_LIKE:
                    states.setdefault(self._by_id[record[1]], []).append(record)
                elif kind < kinds.FIRST_UNSEQUENCED or kind == MARK:
                    tapes.setdefault(self._by_id[record[1]], []).append(record)
            except DAMAGE as error:
                self._note(error)
        each = [self._instrument(place, states.get(place, []), tapes.get(place, [])) for place in states | tapes]
        yield from heapq.merge(*each, key=itemgetter(0))
        if closed:
            yield self._time_ns, "", closed
        if passed:
            self.whole_ns = passed[1]
            yield passed[0], "", [PASSED]

    def _note(self, error: Exception) -> None:
        self._damage = self._damage or (str(error) if isinstance(error, Malformed) else "it has the wrong shape")

    def _begin(self, records: list[Record]) -> Iterator[Step]:
        header = _header(records)
        about = {name: required(header, name, str) for name in ("feed", "source", "epoch")}
        began_ns = check_stamp(header["began"]) if "began" in header else None
        unbroken = began_ns is not None and header.get("continues") and began_ns <= self._time_ns + _LAPSE_NS
        self.whole_ns = FAR_FUTURE if began_ns is None else min(self.whole_ns, self._time_ns)
        if about != self._header:
            self._header = about
            carried = _with_snapshots(records) if unbroken else set()
            for place in self._places.values():
                moving = place.key in carried and place.state_seq is not None
                place.state_seq = place.event_seq = None
                yield self._time_ns, place.key, [MOVING] if moving else [kinds.SYNC, 0, NEW_EPOCH]
        elif began_ns is not None and not unbroken:
            for place in self._places.values():
                if place.state_seq is not None:
                    place.state_seq = None
                    yield self._time_ns, place.key, [kinds.SYNC, 0, HOLE]

    def _define(self, instrument_id: int, definition: dict[str, Any]) -> Iterator[Step]:
        key = check_definition(definition)
        place = self._by_id[check_seq(instrument_id)] = self._places.get(key) or _Place(key)
        self._places[key] = place
        record = [kinds.DEFINE, instrument_id, definition, self._header]
        if record != place.definition:
            place.definition = record
            yield self._time_ns, key, record

    def _instrument(self, place: _Place, states: list[Record], tape: list[Record]) -> Iterator[Step]:
        """Each event goes after the state that it followed."""
        merged = heapq.merge(self._states(place, states), self._events(place, tape), key=itemgetter(0))
        return ((ts_recv, place.key, record) for _, ts_recv, record in merged)

    def _states(self, place: _Place, records: list[Record]) -> Iterator[_Placed]:
        ts_recv = self._time_ns
        for record in records:
            kind, seq, given_ns, place.next_ns = record[0], place.state_seq, place.next_ns, 0
            try:
                if kind == TIME:
                    place.next_ns = check_stamp(record[2])
                elif kind == kinds.SYNC:
                    place.state_seq, ts_recv = None, given_ns or ts_recv
                    yield 2 * (seq or 0), ts_recv, [kind, 0, "archive: " + record[2]]
                elif kind == kinds.DIGEST:
                    if seq is not None and record[2] == seq:
                        yield 2 * seq, ts_recv, record
                else:
                    for update in updates_of(record) if kind == kinds.RUN else (record,):
                        check_update(update)
                        seq = place.state_seq
                        if seq is not None and update[2] <= seq:
                            continue
                        if seq is not None and update[2] - update[3] > seq:
                            place.state_seq = None
                            yield 2 * seq, ts_recv, [kinds.SYNC, 0, HOLE]
                        if place.state_seq is not None or kind == kinds.SNAPSHOT:
                            place.state_seq, place.floor_ns = update[2], given_ns or place.floor_ns
                            ts_recv = max(update[5], place.floor_ns) if kind <= kinds.SNAPSHOT else ts_recv
                            yield 2 * update[2], ts_recv, update
            except DAMAGE as error:
                self._note(error)
                place.state_seq = None
                yield 2 * (seq or 0), ts_recv, [kinds.SYNC, 0, MALFORMED]

    def _events(self, place: _Place, records: list[Record]) -> Iterator[_Placed]:
        for record in records:
            kind, seq, gap = record[0], place.event_seq, None
            try:
                if kind == MARK:
                    _, _, after, trade, gap = record[:5]
                    if seq is not None and after <= seq:
                        continue
                    if seq is not None or place.trade_id not in (None, trade and trade[0]):
                        gap = gap or HOLE
                    if not isinstance(gap, str | None):
                        raise Malformed("a gap's reason must be text")
                    place.event_seq = check_seq(after)
                else:
                    check_event(record)
                    if seq is not None and record[2] <= seq:
                        continue
                    gap = HOLE if seq is not None and record[2] - record[3] > seq else None
                    place.event_seq = record[2]
            except DAMAGE as error:
                self._note(error)
                kind, gap = MARK, MALFORMED
            if gap:
                yield 0, self._time_ns, [kinds.GAP, 0, 1, 1, 0, 0, self._time_ns, place.trade_id, None, gap]
            if kind == kinds.TRADE:
                place.trade_id = record[7]
            if kind != MARK:
                yield 2 * record[4] + 1, record[6], record


def _header(records: list[Record]) -> dict[str, Any]:
    match records[0]:
        case [int(kind), dict(header), *_] if kind == SEGMENT:
            return header
    raise Malformed("a segment must begin with its header")


def _with_snapshots(records: list[Record]) -> set[str]:
    """The canonical names of the instruments that a segment's first block has a book for."""
    keys, found = {}, set()
    for record in records:
        with suppress(*DAMAGE):
            if record[0] == kinds.DEFINE:
                keys[record[1]] = check_definition(record[2])
            elif record[0] == kinds.SNAPSHOT:
                found.add(keys[record[1]])
    return found


def _opening_time(path: Path) -> int | None:
    with suppress(Torn, *DAMAGE):
        for records, _ in read_blocks(path):
            header = _header(records)
            return check_stamp(header.get("began", header["ts_recv"]))
    return None
