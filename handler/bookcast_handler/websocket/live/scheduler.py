"""Requests the snapshots and trade history that books and tapes need, the most urgent first."""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_handler.venue import Alignment, Increment
from bookcast_handler.websocket.live.connection import Connection
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.followed import Followed, Task
from bookcast_handler.websocket.live.rest import Rest

HOLD_NS: Final = 10 * SECOND  # the longest that trades wait behind a hole
SNAPSHOT_WAIT_NS: Final = 10 * SECOND
FIRST_AUDIT_NS: Final = 30 * SECOND
AUDIT_NS: Final = 600 * SECOND

_STEADY_NS: Final = 30 * SECOND
_FILL_FAILURES_MAX: Final = 3
_JOINED_FAILURES_MAX: Final = 3  # keeps the pause after a good snapshot short


class _Need(IntEnum):
    JOIN = 0
    REFETCH = 1
    FILL = 2  # trades are waiting behind a hole
    CHECK = 3  # no trade has come since a break, so only the history can show whether any was missed
    AUDIT = 4


_RESERVES: Final = {_Need.FILL: 0.1, _Need.CHECK: 0.3, _Need.AUDIT: 0.5}


class RequestScheduler:
    def __init__(self, context: Context, rest: Rest) -> None:
        self._context = context
        self._rest = rest
        self._fetched = context.adapter.sequencing.alignment is Alignment.FETCHED
        self._checksummed = context.adapter.sequencing.increment is Increment.CHECKSUM
        self._needs: list[tuple[_Need, Followed, Task]] = []
        self._unjoined = 0

    def tick(self, connections: Sequence[Connection]) -> None:
        self._needs, self._unjoined = [], 0
        for connection in connections:
            if "book" in connection.channels:
                self._unjoined += sum(not each.recovery.joined for each in connection.symbols.values())
                if connection.healthy:
                    lost = [each for each in connection.symbols.values() if self._review_book(each, connection)]
                    connection.resubscribe_books(lost)
            if "trades" in connection.channels:
                for each in connection.symbols.values():
                    self._review_tape(each, connection)
        self._needs.sort(key=lambda need: (need[0], need[2].failures, need[2].due_ns), reverse=True)

    def request(self) -> None:
        while self._needs:
            need, followed, task = self._needs[-1]
            if task in (followed.book_task, followed.tape_task):
                ask = self._ask_history if need in (_Need.FILL, _Need.CHECK) else self._ask_snapshot
                if not ask(need, followed, task):
                    return
            self._needs.pop()

    def _review_book(self, followed: Followed, connection: Connection) -> bool:
        """True if the book must be subscribed to again."""
        context, recovery, task = self._context, followed.recovery, followed.book_task
        if recovery.joined and (stall := followed.stall(context.read_ns, may_cross=self._checksummed)):
            context.counters.stalled_books += 1
            context.journaled.interrupt(stall, context.wall_ns, [canonical(followed.name)], ["book"])
            task.failures += 1
            return True
        need = _Need.JOIN if not recovery.joined else _Need.REFETCH if recovery.nears_edge() else None
        if need is None and context.now_ns - followed.snapshot_ns >= _STEADY_NS:
            task.failures = 0
        if self._fetched:
            if need is None and context.now_ns >= followed.audit_ns:
                need = _Need.AUDIT
            ready = (followed.streaming or connection.settled) and not task.pending and context.now_ns >= task.due_ns
            if need is not None and ready:
                self._needs.append((need, followed, task))
            return False
        return need is not None and self._is_time_to_resubscribe(followed, connection)

    def _is_time_to_resubscribe(self, followed: Followed, connection: Connection) -> bool:
        """Waits for the previous subscription, since a venue that is asked again too soon may send no snapshot."""
        context, task = self._context, followed.book_task
        if connection.asking:
            return False
        if not task.due_ns:
            task.due_ns = context.retry_at(task.failures) + (0 if task.answered else SNAPSHOT_WAIT_NS)
        if context.read_ns < task.due_ns:
            return False
        task.failures += 1
        context.journaled.interrupt(
            "waiting for the venue's snapshot", context.wall_ns, [canonical(followed.name)], ["book"]
        )
        return True

    def _review_tape(self, followed: Followed, connection: Connection) -> None:
        context, tape, task = self._context, followed.tape, followed.tape_task
        if not tape.held:
            followed.held_since_ns = None
        elif followed.held_since_ns is None:
            followed.held_since_ns = context.now_ns
        elif context.now_ns - followed.held_since_ns >= HOLD_NS:
            context.journaled.give_up(followed.name, context.wall_ns)
        if not (tape.held or tape.interrupted):
            task.failures = 0
        elif connection.healthy and not task.pending and context.now_ns >= task.due_ns:
            if tape.held:
                self._needs.append((_Need.FILL, followed, task))
            elif connection.settled:
                self._needs.append((_Need.CHECK, followed, task))

    def _ask_snapshot(self, need: _Need, followed: Followed, task: Task) -> bool:
        """Requests the deepest snapshot that leaves enough budget for the other waiting books and the tapes."""
        context = self._context
        requests = context.adapter.snapshot_requests(followed.name)
        each = (context.weight.available(context.now_ns) - context.weight.limit // 2) // max(1, self._unjoined)
        request = next((one for one in requests if need is _Need.AUDIT or one.weight <= each), requests[-1])
        task.pending = self._rest.get(request, partial(self._on_snapshot, followed, task), _RESERVES.get(need, 0))
        return task.pending

    def _on_snapshot(self, followed: Followed, task: Task, data: str | None, ts_recv: int) -> None:
        if task is not followed.book_task:
            return  # the stream broke meanwhile, and a snapshot with no stream behind it would look live
        context, counters = self._context, self._context.market.counters
        was_joined, joins = followed.recovery.joined, counters.joins
        if data is not None:
            context.journaled.snapshot(followed.name, data, ts_recv)
        task.pending, task.failures = False, task.failures + 1
        if counters.joins > joins:
            task.failures = min(task.failures, _JOINED_FAILURES_MAX)
            followed.snapshot_ns = context.now_ns
            followed.audit_ns = context.now_ns + (AUDIT_NS if was_joined else FIRST_AUDIT_NS)
        else:
            followed.audit_ns = context.now_ns + FIRST_AUDIT_NS
        task.due_ns = context.retry_at(task.failures - 1)

    def _ask_history(self, need: _Need, followed: Followed, task: Task) -> bool:
        context, tape = self._context, followed.tape
        if not (tape.held or tape.interrupted):
            return True
        until_ns = next((trade.ts_event for trade, _ in tape.held.values()), context.wall_ns)
        request = context.adapter.history_request(tape.last, until_ns) if tape.last else None
        if request is None:
            context.journaled.give_up(followed.name, context.wall_ns)
            return True
        task.pending = self._rest.get(request, partial(self._on_history, followed, task, tape.breaks), _RESERVES[need])
        return task.pending

    def _on_history(self, followed: Followed, task: Task, breaks: int, data: str | None, ts_recv: int) -> None:
        context, tape = self._context, followed.tape
        task.pending = False
        if task is not followed.tape_task or breaks != tape.breaks or not (tape.held or tape.interrupted):
            return
        if data is not None and context.journaled.history(followed.name, data, ts_recv):
            return
        task.failures += 1
        task.due_ns = context.retry_at(task.failures)
        if task.failures >= _FILL_FAILURES_MAX:
            context.journaled.give_up(followed.name, ts_recv)
