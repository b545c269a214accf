"""Checks and times what Bookcast's sessions kept."""

from collections import Counter
from typing import Final

from bookcast_core.book.replica import OutOfStep, Replica, updates_of
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import Record, unpack
from bookcast_ops import Failure
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.workload import STAMP_BASE_NS, TICK_NS, Tape

Kept = list[tuple[int, bytes]]

_OPENING_SEQ: Final = 1  # each book's first snapshot


class RelayCheck:
    def __init__(self, tape: Tape, tally: Tally) -> None:
        self._tape = tape
        self._tally = tally
        self._ticks: dict[tuple[int, int, int], Counter[int]] = {}  # of a run's updates: sessions share their runs

    def sampled(self, ranks: list[int], kept: Kept) -> None:
        """Folds every message, checks sequences, digests and sums against the tape, and times every update."""
        tape, tally = self._tape, self._tally
        books = {rank: Replica(rank) for rank in ranks}
        sums, events = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0)
        for received_ns, message in kept:
            for record in unpack(message)[1:]:
                kind = record[0]
                if kind <= kinds.SNAPSHOT or kind == kinds.DIGEST:
                    book = books[record[1]]
                    before = book.seq
                    _fold(book, record)
                    if kind == kinds.RUN and book.id in sums:
                        sums[book.id] += sum(record[6]) + sum(record[7])
                    if kind != kinds.DIGEST and book.seq > _OPENING_SEQ:
                        if book.seq - before == (record[3] if kind == kinds.RUN else 1):
                            self._time(record, received_ns)
                        else:
                            tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                        if kind != kinds.RUN and record[6]:  # conflated, so its sum is not the tape's
                            sums.pop(book.id, None)
                elif kinds.FIRST_EVENT <= kind < kinds.FIRST_UNSEQUENCED:
                    if record[2] <= events[record[1]]:
                        raise Failure(f"event {record[2]} of instrument {record[1]} came twice or out of order")
                    events[record[1]] = record[2]
                    tally.events_delivered += kind != kinds.GAP
        tally.events_due += sum(tape.events[rank] for rank in ranks)
        for rank, total in sums.items():
            if books[rank].seq == tape.spans[rank][1] and total != tape.sums[rank]:
                raise Failure(f"the updates of instrument {rank} are not those that were published")

    def unsampled(self, due: int, kept: Kept) -> None:
        """For a session that got every message and reached the end. Only a catch-up can have conflated anything.

        A delta may start early, so this errs low.
        """
        tally = self._tally
        for received_ns, message in kept:
            if received_ns >= tally.start_ns:
                tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                for record in unpack(message)[1:]:
                    if kinds.DELTA <= record[0] <= kinds.SNAPSHOT:
                        measured = max(0, record[2] - self._tape.spans[record[1]][0])
                        due -= min(measured, record[3]) if record[0] == kinds.DELTA else measured
        tally.delivered += max(0, due)

    def _time(self, record: Record, received_ns: int) -> None:
        if record[2] <= self._tape.spans[record[1]][0]:
            return
        if record[3] == 1 or record[0] != kinds.RUN:  # a delta may start early, and yet bring only one update
            self._tally.time((record[4] - STAMP_BASE_NS) // TICK_NS, received_ns, 1)
            return
        run = record[1], record[2], record[3]
        if run not in self._ticks:
            self._ticks[run] = Counter([(update[4] - STAMP_BASE_NS) // TICK_NS for update in updates_of(record)])
        for tick, count in self._ticks[run].items():
            self._tally.time(tick, received_ns, count)


def _fold(book: Replica, record: Record) -> None:
    try:
        if record[0] == kinds.DIGEST:
            book.verify(record)
        elif record[0] == kinds.SNAPSHOT:
            book.join(record)
        else:
            book.apply(record)
    except OutOfStep as error:
        raise Failure(f"a session's book of instrument {book.id} went wrong: {error}") from None
