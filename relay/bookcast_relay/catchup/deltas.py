"""Net deltas from an instrument's state log, shared by every session that is behind on it.

The log is merged once per time slot, and a cursor is rounded down to a slot: sizes are totals, so a delta that
starts early still gives the right book.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Final

from bookcast_core.book.replica import Replica
from bookcast_core.feed import Instrument
from bookcast_core.freshness import MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Delta, Run, decode_all
from bookcast_core.protocol.wire import pack

_SLOT_NS: Final = 100 * MS
_SLOTS_MAX: Final = 32
_MERGE_BYTES_MIN: Final = 64 << 10
_MERGE_BYTES_PER_LEVEL: Final = 16
_SMALL_DELTA_LEVELS: Final = 64
_LAST: Final = attrgetter("last")


@dataclass(slots=True)
class _Slot:
    number: int
    after: int
    last: int
    levels: dict[int, int] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    net: "_Slot | None" = None  # This caches the merge of this slot with the later ones.


@dataclass(eq=False, repr=False, slots=True)
class NetDeltas:
    _instrument: Instrument[Replica]
    _slots: list[_Slot] = field(default_factory=list)
    _encoded: dict[int, bytes] = field(default_factory=dict)  # by the sequence that the delta starts after
    _encoded_seq: int = -1
    _used: bool = False

    def release_if_unused(self) -> None:
        """Frees what was merged, unless it was asked for since the last call."""
        if not self._used:
            self._slots.clear()
            self._encoded.clear()
        self._used = False

    def after(self, cursor: int) -> bytes:
        """One record that takes a book at `cursor` to the head: a snapshot if that is smaller, or the only way."""
        book = self._instrument.book
        if cursor < max(book.barrier_seq, self._instrument.states.floor) or not self._cover(cursor):
            return book.snapshot()
        if self._encoded_seq != book.seq:
            self._encoded_seq, self._encoded = book.seq, {}
        self._used = True
        slots = self._slots[bisect_right(self._slots, cursor, key=_LAST) :]
        after = slots[0].after
        if after not in self._encoded:
            net = slots[0].net = slots[0].net or _Slot(0, after, after)
            for slot in slots[bisect_right(slots, net.last, key=_LAST) :]:
                net.levels |= slot.levels
                net.fields |= slot.fields
            net.last = book.seq
            levels, fields = net.levels, net.fields
            if len(levels) > _SMALL_DELTA_LEVELS and len(levels) > len(book.levels):
                self._encoded[after] = book.snapshot()
            else:
                head = [kinds.DELTA, book.id, book.seq, book.seq - after, book.ts_event, book.ts_recv]
                self._encoded[after] = pack([*head, list(levels), list(levels.values()), fields])
        return self._encoded[after]

    def _cover(self, cursor: int) -> bool:
        """Merges slots from `cursor` to the head. False if that would cost more than a snapshot."""
        log, book, slots = self._instrument.states, self._instrument.book, self._slots
        del slots[:-_SLOTS_MAX]
        if slots and not (max(log.floor, book.barrier_seq) <= slots[-1].last and book.barrier_seq <= slots[0].after):
            slots.clear()
        if slots and cursor > slots[-1].last and log.index_after(cursor) - log.index_after(slots[-1].last) > 256:
            slots.clear()
        start, earlier = log.index_after(cursor), range(0)
        if not slots or cursor < slots[0].after:
            start = bisect_left(log.stamps, log.stamps[start] // _SLOT_NS * _SLOT_NS, hi=start)
            start = max(start, log.index_after(book.barrier_seq))
            earlier = range(start, log.index_after(slots[0].after) if slots else start)
        later = range(log.index_after(slots[-1].last) if slots else start, len(log.items))
        if not self._affordable(earlier, later):
            return False
        if earlier:
            slots[:0] = self._merge(earlier, [])
        self._merge(later, slots)
        return True

    def _affordable(self, *spans: range) -> bool:
        log = self._instrument.states
        cost = sum(map(len, spans)) * log.size // len(log.items)
        return cost <= _MERGE_BYTES_MIN or cost <= _MERGE_BYTES_PER_LEVEL * len(self._instrument.book.levels)

    def _merge(self, indexes: range, slots: list[_Slot]) -> list[_Slot]:
        log, barrier_seq = self._instrument.states, self._instrument.book.barrier_seq
        for index in indexes:
            number = log.stamps[index] // _SLOT_NS
            if not slots or slots[-1].number != number:
                after = max(log.cursor_at(index), barrier_seq)
                slots.append(_Slot(number, after, after))
            slot = slots[-1]
            for record in decode_all(log.items[index]):
                if isinstance(record, Run | Delta) and record.seq > barrier_seq:
                    slot.levels.update(zip(record.keys, record.sizes))
                    if isinstance(record, Delta):
                        slot.fields |= record.fields
            slot.last = log.seqs[index]
        return slots
