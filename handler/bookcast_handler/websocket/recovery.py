"""The one recovery state machine. It keeps a symbol's book in step with any venue, by that venue's `Sequencing`.

stale ──snapshot joins, checksum holds──▶ live ⇄ partial
  ▲                                         │
  └──gap, bad checksum, restart, reconnect──┘
"""

import logging
from bisect import bisect_left
from collections import deque
from decimal import Decimal
from typing import Final

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.numbers import Scale
from bookcast_core.book.replica import LEVELS_MAX, LIVE, PARTIAL, STALE
from bookcast_handler.counters import VenueCounters
from bookcast_handler.publish.conversion import Draft
from bookcast_handler.publish.writer import Writer, as_reason
from bookcast_handler.venue import Alignment, Increment, Restart, Sequencing, Snapshot, Unit, Update
from bookcast_handler.websocket.audit import Audit, Edges

BUFFER_LEVELS: Final = 50_000
SIDE_LEVELS_MAX: Final = 10_000  # or twice the snapshot's, if that is more

_TRIM_EVERY_LEVELS: Final = 1000
_REMEMBERED_UPDATES: Final = 64
_PARTIAL_REASON: Final = "handler: the best price is outside the range of the venue's snapshot"

log = logging.getLogger("bookcast.handler")


class Recovery:
    def __init__(self, writer: Writer, sequencing: Sequencing, counters: VenueCounters) -> None:
        self._writer = writer
        self._sequencing = sequencing
        self._counters = counters
        self._numbered = sequencing.unit is Unit.SYMBOL
        self._chained = sequencing.increment is Increment.CHAIN
        fetched = sequencing.alignment is Alignment.FETCHED
        self._joiner: Joiner[tuple[Update, int]] = Joiner(BUFFER_LEVELS if fetched else 0, remember=fetched)
        self._depth: int | None = None
        self._edges: Edges = []  # the worst price that the snapshot gave, per side
        self._newest = 0, 0  # the highest number and the latest time in the stream
        self._streaming = False  # an update has followed the snapshot
        self._recent: deque[object] = deque(maxlen=_REMEMBERED_UPDATES)
        self._covered = [0, 0]  # how many levels lay within each edge when it was set
        self._levels_max = SIDE_LEVELS_MAX
        self._levels_since_trim = 0
        self._witnesses: list[int] = []  # for each side, the key of one level within the snapshot's range
        self._witnessed: tuple[Scale, Edges] | None = None  # the scale and edges for which those keys are valid
        self._hole = range(0)  # the numbers that the last gap skipped
        self._audit: Audit | None = None
        self._doubt: str | None = None
        self._ever_joined = False
        self._snapshots = 0

    @property
    def joined(self) -> bool:
        return self._joiner.seq is not None

    @property
    def version(self) -> object:
        """A value that changes whenever the book's levels do."""
        return self._snapshots, self._joiner.seq

    @property
    def outrun(self) -> bool:
        """Whether a snapshot has shown changes that the stream has not yet brought."""
        return self._audit is not None and self._audit.outrun

    def nears_edge(self) -> bool:
        """Whether half of the snapshot's levels on one side have gone, so that a new snapshot is needed."""
        for side, edge in self._edges:
            keys = self._writer.book.levels.sides()[side][0]
            if 2 * (len(keys) - bisect_left(keys, self._writer.key(side, edge))) < self._covered[side]:
                return True
        return False

    def doubt(self, reason: str | None, ts_recv: int) -> None:
        """Marks the book stale but keeps updating it, so a `reason` of None makes it live with no snapshot."""
        if reason != self._doubt:
            self._doubt = reason
            if self.joined:
                self._commit(self._writer.book.ts_event, ts_recv)
            else:
                self._writer.mark_stale(reason or "waiting for the venue's snapshot", ts_recv)

    def on_snapshot(self, snapshot: Snapshot, ts_recv: int) -> None:
        if self._sequencing.alignment is Alignment.IN_STREAM:
            mark = snapshot.ts_event, snapshot.last, snapshot.verify, hash((*snapshot.bids, *snapshot.asks))
            if self.joined and snapshot.ts_event and mark in self._recent:
                self._count_duplicate()
                return
            self._joiner.restart()
            self._recent.append(mark)
            self._newest, self._hole = (0, 0), range(0)
        before = self._joiner.seq
        later = self._joiner.join(snapshot.last)
        if later is None:
            self._counters.failed_joins += 1
            if self._joiner.seq is None:
                self._go_stale("the venue's snapshot is older than its stream; waiting for another", ts_recv)
            return
        audit = None if before is None else Audit(self._writer.book, before, self._edges)
        self._depth, self._streaming = snapshot.depth, bool(later)
        self._cover(len(snapshot.bids), len(snapshot.asks))
        self._writer.stage_snapshot(snapshot.bids, snapshot.asks)
        self._edges = _edges(snapshot) if snapshot.bounded else []
        if self._verified(snapshot, ts_recv) and all(self._stage(*held) for held in later):
            self._audit = audit
            if not self._passes_audit(ts_recv):
                return
            if self._audit:
                self._audit.outrun = not self._audit.matches(self._writer.book, self._edges)
            self._counters.joins += 1
            if self._writer.book.fields["state"] == STALE and before is None:
                self._counters.recoveries += self._ever_joined
                log.info("%s is in step with the venue", self._writer.instrument.name)
            self._ever_joined = True
            self._commit((later[-1][0] if later else snapshot).ts_event, ts_recv)

    def replace(self, book: Draft, ts_event: int, ts_recv: int) -> None:
        """Takes a publisher's snapshot. It is authoritative, so it is never audited or skipped as a repeat."""
        self._joiner.restart()
        self._joiner.join(0)
        self._cover(*(len(keys) for keys, _ in book.levels.sides()))
        self._edges = []
        self._writer.stage_draft(book)
        self._counters.joins += 1
        self._counters.recoveries += self._ever_joined and self._writer.book.fields["state"] == STALE
        self._ever_joined = True
        self._commit(ts_event, ts_recv)

    def amend(self, book: Draft, ts_event: int, ts_recv: int) -> None:
        """Takes a copy of the book, made at its present `version`, to which one update has been applied."""
        self._snapshots += 1
        self._counters.updates += 1
        self._writer.stage_draft(book)
        self._trim()
        self._commit(ts_event, ts_recv)

    def on_update(self, update: Update, ts_recv: int) -> None:
        joiner = self._joiner
        if not self._numbered:
            if self._sequencing.unit is Unit.NONE and not self._in_time_order(update, ts_recv):
                return
            after = joiner.seq or 0
            last = after + 1
        else:
            after, last = update.previous if self._chained else update.first - 1, update.last
            self._watch_for_restart(update, ts_recv)
            if self._chained and self._streaming and joiner.seq is not None and after < joiner.seq < last:
                self._lose_place(f"the venue's update {last} does not follow {joiner.seq}", ts_recv)
            if last in self._hole:
                self._counters.note("reorders", f"{self._writer.instrument.name}: update {last} came out of order")
        if self._audit and not self._audit.follow(after, last, update):
            self._audit = None
        expected = joiner.seq
        verdict = joiner.offer(after, last, (update, ts_recv), 1 + len(update.bids) + len(update.asks))
        if verdict is Verdict.APPLY:
            self._streaming = True
            if self._stage(update, ts_recv) and (self._audit is None or self._passes_audit(ts_recv)):
                self._commit(update.ts_event, ts_recv)
        elif verdict is Verdict.COVERED:
            self._count_duplicate()
            self._passes_audit(ts_recv)
        elif verdict is Verdict.GAP:
            self._hole = range((expected or 0) + 1, after + 1)
            self._lose_place(f"the venue's updates after {expected} are missing", ts_recv)
        elif verdict is Verdict.OVERFLOW and self._sequencing.alignment is Alignment.FETCHED:
            self._counters.overflows += 1

    def interrupt(self, reason: str, ts_recv: int) -> None:
        """Makes the book wait for a snapshot, because its stream was interrupted."""
        self._leave()
        if self._writer.book.fields["state"] != STALE or self._writer.book.levels:
            self._go_stale(reason, ts_recv)

    def abandon(self, reason: str, ts_recv: int) -> None:
        """Marks the book stale at the source's request. This reason replaces any other until a snapshot."""
        self._leave()
        self._doubt = None
        self._writer.mark_stale(reason, ts_recv)

    def _cover(self, bids: int, asks: int) -> None:
        self._snapshots += 1
        self._covered = [bids, asks]
        self._levels_max = max(SIDE_LEVELS_MAX, 2 * max(bids, asks))

    def _leave(self) -> None:
        if self._sequencing.restart is Restart.EACH_SUBSCRIPTION:
            self._joiner.restart()
        self._joiner.leave()
        self._audit = None

    def _watch_for_restart(self, update: Update, ts_recv: int) -> None:
        """Detects a restart of the numbering: a duplicate would not have a lower number and a later time."""
        highest, latest = self._newest
        ts_event = update.ts_event or 0
        if update.last < highest and ts_event > latest:
            self._joiner.restart()
            self._lose_place(f"the venue's sequence fell from {highest} to {update.last}", ts_recv)
            highest, self._hole = 0, range(0)
        self._newest = update.last if update.last > highest else highest, ts_event if ts_event > latest else latest

    def _in_time_order(self, update: Update, ts_recv: int) -> bool:
        """Checks the order by time, since an old update could pass its own checksum and take the book back."""
        if update.ts_event is None or self._joiner.seq is None:
            return True
        latest = self._newest[1]
        if update.ts_event <= latest and update in self._recent:
            self._count_duplicate()
            return False
        if update.ts_event < latest:
            self._counters.reorders += 1
            self._lose_place("the venue's updates are out of order", ts_recv)
            return False
        self._newest = 0, update.ts_event
        self._recent.append(update)
        return True

    def _stage(self, update: Update, ts_recv: int) -> bool:
        self._counters.updates += 1
        self._writer.stage(update.bids, update.asks)
        self._levels_since_trim += len(update.bids) + len(update.asks)
        may_be_full = self._levels_max > LEVELS_MAX // 3 and self._writer.book.levels.length_bound() > LEVELS_MAX
        if self._levels_since_trim >= _TRIM_EVERY_LEVELS or may_be_full:
            self._trim()
        return self._verified(update, ts_recv)

    def _trim(self) -> None:
        """Forget the farthest levels. What lies beyond the cut is then unknown, as beyond a snapshot's range."""
        self._levels_since_trim = 0
        writer, edges, most = self._writer, dict(self._edges), self._levels_max
        levels = writer.book.levels
        if levels.length_bound() > LEVELS_MAX and len(levels) > LEVELS_MAX:
            shorter = min(len(keys) for keys, _ in levels.sides())
            most = min(most, max(LEVELS_MAX - shorter, LEVELS_MAX // 2))
        if levels.side_length_bound() <= most:
            return
        sides = [(side, keys[-most]) for side, (keys, _) in enumerate(levels.sides()) if len(keys) > most]
        for side, key in sides:
            if side not in edges or writer.key(side, edges[side]) < key:
                edges[side], self._covered[side] = f"{writer.book.scale.level(key, 0)[0]:f}", most
        if sides:
            self._counters.trims += 1
            self._edges = list(edges.items())
            writer.stage_cut(most)

    def _passes_audit(self, ts_recv: int) -> bool:
        audit = self._audit
        if audit is None or audit.seq != self._joiner.seq:
            return True
        self._audit = None
        self._counters.audits += 1
        if audit.matches(self._writer.book, self._edges):
            return True
        self._counters.audit_failures += 1
        self._lose_place("the book does not match the venue's later snapshot", ts_recv)
        return False

    def _verified(self, message: Snapshot | Update, ts_recv: int) -> bool:
        if self._depth:
            self._writer.stage_cut(self._depth)
        if message.verify is None or message.verify(self._writer.book):
            return True
        self._counters.checksum_failures += 1
        self._lose_place("the book does not match the venue's checksum", ts_recv)
        return False

    def _commit(self, ts_event: int | None, ts_recv: int) -> None:
        writer = self._writer
        ts_event = ts_event or ts_recv
        if self._doubt:
            writer.commit(ts_event, ts_recv, STALE, f"handler: {as_reason(self._doubt)}")
        elif not self._edges or self._is_within_edges():
            writer.commit(ts_event, ts_recv, LIVE)
        else:
            writer.commit(ts_event, ts_recv, PARTIAL, _PARTIAL_REASON)

    def _is_within_edges(self) -> bool:
        """Whether each side still has a level within the snapshot's range. If not, the book is partial.

        Sorting for each update is too slow, so one such level a side is rewritten as a pending change, at its own
        size. While that entry is pending and not zero, the level is still present and no sort is needed.
        """
        book = self._writer.book
        if self._witnessed == (book.scale, self._edges) and all(map(book.levels.pending.get, self._witnesses)):
            return True
        sides, witnesses = book.levels.sides(), {}
        for side, edge in self._edges:
            keys, sizes = sides[side]
            farthest = bisect_left(keys, self._writer.key(side, edge))
            if farthest == len(keys):
                return False
            witnesses[keys[farthest]] = sizes[farthest]
        book.levels.pending.update(witnesses)
        self._witnesses, self._witnessed = list(witnesses), (book.scale, self._edges)
        return True

    def _count_duplicate(self) -> None:
        self._counters.note("duplicates", f"{self._writer.instrument.name}: skipped what the book has", logging.INFO)

    def _lose_place(self, reason: str, ts_recv: int) -> None:
        self._counters.gaps += 1
        self._audit = None
        self._joiner.leave()
        self._go_stale(reason, ts_recv)

    def _go_stale(self, reason: str, ts_recv: int) -> None:
        log.warning("%s is stale: %s", self._writer.instrument.name, as_reason(reason))
        self._writer.mark_stale(reason, ts_recv)


def _edges(snapshot: Snapshot) -> Edges:
    sides = enumerate(zip((snapshot.bids, snapshot.asks), (min, max)))
    return [(side, worst((price for price, _ in levels), key=Decimal)) for side, (levels, worst) in sides if levels]
