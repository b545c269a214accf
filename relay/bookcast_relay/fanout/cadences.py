"""When the views with an interval are published, and how current that leaves the sessions that watch them."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush, heapreplace
from itertools import zip_longest
from typing import Any, Final

from bookcast_core.freshness import MS
from bookcast_relay.chores import Chore, Chores, Series
from bookcast_relay.fanout.proof import Proof, proved
from bookcast_relay.session.state import Outboxes, SessionChannel, SessionView

_JUMP_NS: Final = 300 * MS  # This exceeds a trunk heartbeat, so only the end of a stall moves a proof so far.
_REVIEW_NS: Final = 100 * MS
_REVIEW_NS_PER_CADENCE: Final = 50_000  # This keeps reviews to a small share of the time, however many cadences exist.
_DUE_PER_TURN: Final = 512
_VIEW_COST: Final = 15


@dataclass(slots=True)
class _Cadence:
    interval_ns: int
    due_ns: int
    covered: Proof  # This holds the feeds' proofs as of the last publication, plus the interval.
    views: dict[SessionView, None] = field(default_factory=dict)
    in_round: bool = False


@dataclass(slots=True)
class _Round:
    """One publication of a cadence's changed views. Each session gets them in one message, at the end."""

    cadence: _Cadence
    covers: Proof
    views: list[SessionView]
    to_send: Outboxes = field(default_factory=dict)


class Cadences:
    def __init__(self, chores: Chores, on_fault: Callable[[SessionChannel, Exception], None]) -> None:
        self.rounds: deque[_Round] = deque()  # These are served in turn, so that a large one holds up no other.
        self._by_interval: dict[int, _Cadence] = {}
        self._agenda: list[tuple[int, int]] = []  # This heap of (due time, interval) may hold obsolete entries.
        self._reviews = Series(chores)
        self._on_fault = on_fault
        self._review_ns = 0
        self._proof: Proof = ()
        self._reviewed: Proof = ()

    def add(self, view: SessionView, proof: Proof, now_ns: int) -> None:
        interval_ns = view.interval_ns
        if interval_ns not in self._by_interval:
            self._by_interval[interval_ns] = _Cadence(interval_ns, now_ns + interval_ns, _later(proof, interval_ns))
            heappush(self._agenda, (now_ns + interval_ns, interval_ns))
        self._by_interval[interval_ns].views[view] = None

    def remove(self, view: SessionView) -> None:
        if cadence := self._by_interval.get(view.interval_ns):
            cadence.views.pop(view, None)
            if not cadence.views:
                del self._by_interval[view.interval_ns]
        if len(self._agenda) > 2 * len(self._by_interval):
            self._agenda = [(each.due_ns, each.interval_ns) for each in self._by_interval.values()]
            heapify(self._agenda)

    def schedule(self, proof: Proof, now_ns: int) -> None:
        self._proof, agenda = proof, self._agenda
        if not agenda:
            return
        for _ in range(_DUE_PER_TURN):
            if not agenda or agenda[0][0] > now_ns:
                break
            due_ns, interval_ns = agenda[0]
            cadence = self._by_interval.get(interval_ns)
            if cadence is None or cadence.due_ns != due_ns:
                heappop(agenda)
                continue
            cadence.due_ns = now_ns + interval_ns - (now_ns - due_ns) % interval_ns
            heapreplace(agenda, (cadence.due_ns, interval_ns))
            self._begin_round(cadence)
        if not self._reviews and (now_ns >= self._review_ns or _has_leapt(proof, self._reviewed)):
            self._review_ns = now_ns + max(_REVIEW_NS, len(self._by_interval) * _REVIEW_NS_PER_CADENCE)
            self._reviewed = proof
            self._reviews.add(self._review())

    def next_due_ns(self, latest_ns: int) -> int:
        return min(self._agenda[0][0], latest_ns) if self._agenda else latest_ns

    def publish_one(self, to_send: Outboxes) -> int:
        """Publishes a little of the next round. Returns the cost."""
        current, cost = self.rounds.popleft(), 1
        while current.views and cost < _VIEW_COST:
            view, cost = current.views.pop(), cost + 1
            try:
                if view.members and view.channel.listing.ended_ns is None:
                    cost += _VIEW_COST if view.restate or view.seq != view.channel.instrument.book.seq else 0
                    view.publish(current.to_send)
            except Exception as error:
                self._on_fault(view.channel, error)
        if current.views:
            self.rounds.append(current)
        else:
            current.cadence.covered, current.cadence.in_round = current.covers, False
            to_send |= current.to_send
        return cost

    def covered(self, intervals: Iterable[int]) -> Proof:
        """The newest proof that a header may give, as a client allows each view to lag it by its interval."""
        found = [cadence.covered for cadence in map(self._by_interval.get, intervals) if cadence]
        if len(found) == 1:
            return found[0]
        columns: Iterable[tuple[Any, ...]] = zip_longest(*found)
        return tuple(None if None in times else min(times) for times in columns) if found else self._proof

    def _review(self) -> Chore:
        """Publishes views early when a feed recovers from a stall, which leaves them far older than their interval."""
        for cadence in list(self._by_interval.values()):
            if _has_leapt(self._proof, cadence.covered):
                self._begin_round(cadence)
            yield 2

    def _begin_round(self, cadence: _Cadence) -> None:
        if not cadence.in_round:
            cadence.in_round = True
            self.rounds.append(_Round(cadence, _later(self._proof, cadence.interval_ns), list(cadence.views)))


def _later(proof: Proof, by_ns: int) -> Proof:
    return tuple([None if time_ns is None else time_ns + by_ns for time_ns in proof])


def _has_leapt(proof: Proof, covered: Proof) -> bool:
    pairs = zip(proved(proof), proved(covered) + (None,) * len(proof))
    return any(now is not None and (then is None or now - then > _JUMP_NS) for now, then in pairs)
