"""Checks and times what Bookcast's sessions kept."""

from collections import Counter
from typing import Final

from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.protocol import records
from bookcast_core.protocol.records import Delta, Digest, LevelsRecord, Run, decode_all
from bookcast_ops import Failure
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.workload import STAMP_BASE_NS, TICK_NS, Tape

Kept = list[tuple[int, bytes]]

_OPENING_SEQ: Final = 1  # each book's first snapshot


class RelayCheck:
    def __init__(self, tape: Tape, tally: Tally) -> None:
        self._tape = tape
        self._tally = tally
        self._ticks: dict[tuple[int, int, int], Counter[int]] = {}  # cached by run, since sessions get the same runs

    def sampled(self, ranks: list[int], kept: Kept) -> None:
        """Folds every message, checks sequences, digests and sums against the tape, and times every update."""
        tape, tally = self._tape, self._tally
        books = {rank: Replica(rank) for rank in ranks}
        sums, events = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0)
        for received_ns, message in kept:
            for record in decode_all(message):
                if isinstance(record, Digest):
                    _fold(books[record.id], record)
                elif isinstance(record, LevelsRecord):
                    book, is_run = books[record.id], isinstance(record, Run)
                    before = book.seq
                    _fold(book, record)
                    if is_run and book.id in sums:
                        sums[book.id] += sum(record.keys) + sum(record.sizes)
                    if book.seq > _OPENING_SEQ:
                        if book.seq - before == (record.count if is_run else 1):
                            self._time(record, received_ns)
                        else:
                            tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                        if record.keys and not is_run:  # It was conflated, so its sum is not the tape's.
                            sums.pop(book.id, None)
                elif isinstance(record, records.EventRecord):
                    if record.seq <= events[record.id]:
                        raise Failure(f"event {record.seq} of instrument {record.id} came twice or out of order")
                    events[record.id] = record.seq
                    tally.events_delivered += not isinstance(record, records.GapRecord)
        tally.events_due += sum(tape.events[rank] for rank in ranks)
        for rank, total in sums.items():
            if books[rank].seq == tape.spans[rank][1] and total != tape.sums[rank]:
                raise Failure(f"the updates of instrument {rank} are not those that were published")

    def unsampled(self, due: int, kept: Kept) -> None:
        """Counts the updates of a session that got every message, less any that a catch-up conflated.

        A delta may cover updates that the session already had, so the count can only be too low.
        """
        tally = self._tally
        for received_ns, message in kept:
            if received_ns >= tally.start_ns:
                tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                for record in decode_all(message):
                    if isinstance(record, records.FieldsRecord):
                        measured = max(0, record.seq - self._tape.spans[record.id][0])
                        due -= min(measured, record.count) if isinstance(record, Delta) else measured
        tally.delivered += max(0, due)

    def _time(self, record: LevelsRecord, received_ns: int) -> None:
        if record.seq <= self._tape.spans[record.id][0]:
            return
        if record.count == 1 or not isinstance(record, Run):  # this delta has one new update, whatever its count
            self._tally.time((record.ts_event - STAMP_BASE_NS) // TICK_NS, received_ns, 1)
            return
        run = record.id, record.seq, record.count
        if run not in self._ticks:
            self._ticks[run] = Counter([(update.ts_event - STAMP_BASE_NS) // TICK_NS for update in record.updates()])
        for tick, count in self._ticks[run].items():
            self._tally.time(tick, received_ns, count)


def _fold(book: Replica, record: LevelsRecord | Digest) -> None:
    try:
        if isinstance(record, Digest):
            book.verify(record)
        elif isinstance(record, records.SnapshotRecord):
            book.join(record)
        else:
            book.apply(record)
    except OutOfStep as error:
        raise Failure(f"a session's book of instrument {book.id} went wrong: {error}") from None
