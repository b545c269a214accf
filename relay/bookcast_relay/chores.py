"""Work that may be too long for one turn, and the budget that a turn gives it.

A chore is a generator. It yields wherever it may be put off, with the cost of what it has just done: an estimate in
microseconds. Other work runs between its steps, so it must leave everything sound at each yield.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from bookcast_core.freshness import MS

STEP_COST: Final = 500

_NS_PER_COST: Final = MS // 1000
_COST_MARGIN: Final = 2  # This is generous, so that a running clock ends a budget before the estimates do.

Chore = Iterator[int]


class Budget:
    """A stretch of a turn. It ends by the clock or by estimated cost, so it is bounded even on a clock that stands."""

    __slots__ = ("_clock", "_cost_left", "_until_ns", "now_ns")

    def __init__(self, clock: Callable[[], int], length_ns: int) -> None:
        self._clock = clock
        self.now_ns = clock()
        self._until_ns = self.now_ns + length_ns
        self._cost_left = _COST_MARGIN * length_ns // _NS_PER_COST

    def spend(self, cost: int) -> bool:
        """Returns False once the budget has run out."""
        self._cost_left -= cost
        self.now_ns = self._clock()
        return self._cost_left > 0 and self.now_ns <= self._until_ns


def advance(chore: Chore) -> tuple[int, bool]:
    """Run one step. Returns its cost, and whether the chore has more to do."""
    spent = 0
    for cost in chore:
        spent += cost
        if spent >= STEP_COST:
            return spent, True
    return spent + 1, False


class Chores:
    """Chores that take a step each by turns, so that a long one holds up no other."""

    def __init__(self) -> None:
        self._waiting: deque[Chore] = deque()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def start(self, chore: Chore) -> int:
        """Runs the chore's first step, which is all that most need, and queues the rest. Returns that step's cost."""
        cost, more = advance(chore)
        if more:
            self._waiting.append(chore)
        return cost

    def step(self) -> int:
        return self.start(self._waiting.popleft())


class Series:
    """Chores that run one after another, in the order given."""

    def __init__(self, chores: Chores) -> None:
        self._chores = chores
        self._waiting: deque[Chore] = deque()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, chore: Chore) -> None:
        self._waiting.append(chore)
        if len(self._waiting) == 1:
            self._chores.start(self._run())

    def _run(self) -> Chore:
        while self._waiting:
            yield from self._waiting[0]
            self._waiting.popleft()
