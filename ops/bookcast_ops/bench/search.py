"""Finds capacities in few runs. Servers take turns, so that a noisy minute affects them all alike."""

import math
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, Final

from bookcast_ops import Failure

P99_MS_MAX: Final = 100
RATE_MAX: Final = 5_000_000

_STEP: Final = 1.05
_ROUGH_STEPS: Final = 4

Figures = dict[str, Any]


def keeps_up(figures: Figures) -> bool:
    return bool(figures["delivered_ratio"] == 1 and (figures["p99_ms"] or 0) <= P99_MS_MAX)


def medians(runs: list[Figures]) -> Figures:
    """A figure that a run could not give, such as a recovery that never came, counts as the worst.

    A loss is never averaged away.
    """
    result: Figures = {}
    for name, first in runs[0].items():
        values = [math.inf if run.get(name) is None else run[name] for run in runs]
        if isinstance(first, bool | str):
            result[name] = sorted(values)[len(values) // 2]
        elif name == "events_lost":
            result[name] = max(values)
        else:
            result[name] = None if median(values) == math.inf else median(values)
    return result


class Search:
    """Gallops from a hint over rates 5% apart, then bisects.

    The answer and the rate above it are each decided by the best of three runs. A rough search stops within about
    20%, and repeats nothing.
    """

    def __init__(self, probe: Callable[[int], Figures], hint: int, *, rough: bool = False) -> None:
        self.runs: list[Figures] = []
        self._probe = probe
        self._hint = min(_step_of(hint), _step_of(RATE_MAX))
        self._rough = rough
        self._by_step: dict[int, list[Figures]] = {}

    def turns(self) -> Iterator[None]:
        while (step := self._next_step()) is not None:
            self.runs.append({"rate": _rate(step)} | self._probe(_rate(step)))
            self._by_step.setdefault(step, []).append(self.runs[-1])
            yield

    def result(self) -> Figures:
        """Returns the median figures at capacity, and whether the server or the load generator was the limit."""
        low, high = self._bracket()
        if low is None:
            return {"capacity": 0, "limit": "server"}
        limit = "not reached"
        if high is not None:
            limit = "load generator" if medians(self._by_step[high])["load_limited"] else "server"
        runs = self._by_step[low]
        return {"capacity": _rate(low), "limit": limit} | medians(runs) | {"runs": len(runs)}

    def _votes(self, step: int) -> int:
        return sum(1 if keeps_up(run) else -1 for run in self._by_step[step])

    def _bracket(self) -> tuple[int | None, int | None]:
        low = max((step for step in self._by_step if self._votes(step) > 0), default=None)
        return low, min((step for step in self._by_step if low is None or step > low), default=None)

    def _next_step(self) -> int | None:
        for step in self._by_step:
            if not self._votes(step):
                return step
        (low, high), gap = self._bracket(), _ROUGH_STEPS if self._rough else 1
        floor, ceiling = _step_of(100), _step_of(RATE_MAX)
        if low is None:
            if high is None:
                return self._hint
            return max(high - max(gap, 2 * (self._hint - high)), floor) if high > floor else None
        if high is None and low < ceiling:
            return min(low + max(gap, 2 * (low - self._hint)), ceiling)
        if high is not None and high - low > gap:
            return (low + high) // 2
        unsure = (step for step in (low, high) if step is not None and len(self._by_step[step]) == 1)
        return None if self._rough else next(unsure, None)


def interleave(jobs: dict[str, Iterator[None]]) -> dict[str, Failure]:
    """Gives each job a turn until all have ended. Returns why any failed."""
    failures, jobs = {}, dict(jobs)
    while jobs:
        for name, job in list(jobs.items()):
            try:
                next(job)
            except StopIteration:
                del jobs[name]
            except Failure as error:
                failures[name] = error
                del jobs[name]
    return failures


def _step_of(rate: int) -> int:
    return round(math.log(max(rate, 100), _STEP))


def _rate(step: int) -> int:
    return round(float(f"{_STEP**step:.3g}"))
