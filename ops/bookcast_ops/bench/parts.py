"""The two kinds of part in the suite: capacities, and medians of repeated runs."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Final, NamedTuple

from bookcast_core.freshness import MS
from bookcast_ops import Failure
from bookcast_ops.bench.driver import Server
from bookcast_ops.bench.handler import Unavailable
from bookcast_ops.bench.run import Crowd, run
from bookcast_ops.bench.search import Figures, Search, interleave, medians
from bookcast_ops.bench.workload import Workload

Rows = dict[str, Figures]  # by case
Outcome = dict[str, Any]  # `rows`, and under `runs` the raw figures of each case

_DELIVERY_TIMEOUT_NS: Final = 1200 * MS  # a quiet session needs two heartbeats to show that it has reached the end
_ROUGH_SECONDS: Final = 1
_CAPACITY_COLUMNS: Final = ("capacity", "limit", "p50_ms", "p99_ms", "relay_cpu", "load_cpu", "mb_per_second", "runs")


def fan_out(server: Server, workload: Workload, crowd: Crowd) -> Figures:
    figures = run(workload, crowd, server=server, delivery_timeout_ns=_DELIVERY_TIMEOUT_NS)
    delivered = f"{figures['delivered_ratio']:.1%} delivered"
    print(f"  {server}, {workload.rate:,}/s: p99 {figures['p99_ms']} ms, {delivered}", file=sys.stderr)
    return {"server": str(server), "rate": workload.rate} | figures


class Contender(NamedTuple):
    server: Server
    hint: int  # roughly its capacity
    rough: bool = False


@dataclass(frozen=True)
class Capacities:
    title: str
    workload: Workload  # at any rate
    sessions: int
    contenders: list[Contender]
    columns: tuple[str, ...] = _CAPACITY_COLUMNS

    def measure(self, earlier: Rows) -> Outcome:
        """Each search starts from the `earlier` result if there is one, since that was found on this machine."""
        searches = {}
        for server, hint, rough in self.contenders:
            probe = partial(self._probe, server, _ROUGH_SECONDS if rough else self.workload.seconds)
            searches[str(server)] = Search(probe, earlier.get(str(server), {}).get("capacity") or hint, rough=rough)
        failures = interleave({case: search.turns() for case, search in searches.items()})
        rows = {
            case: _unmeasured(failures[case]) if case in failures else each.result() for case, each in searches.items()
        }
        return {"rows": rows, "runs": {case: search.runs for case, search in searches.items()}}

    def _probe(self, server: Server, seconds: float, rate: int) -> Figures:
        return fan_out(server, replace(self.workload, rate=rate, seconds=seconds), Crowd(self.sessions))


@dataclass(frozen=True)
class Repeats:
    title: str
    cases: dict[str, Callable[[], Figures]]  # each makes one run
    columns: tuple[str, ...] = ()  # the columns to print; if empty, all are printed
    times: int = 3

    def measure(self, earlier: Rows) -> Outcome:
        runs: dict[str, list[Figures]] = {case: [] for case in self.cases}

        def turns(case: str) -> Iterator[None]:
            for _ in range(self.times):
                runs[case].append(self.cases[case]())
                yield

        failures = interleave({case: turns(case) for case in self.cases})
        rows = {case: _unmeasured(failures[case]) if case in failures else medians(runs[case]) for case in runs}
        return {"rows": rows, "runs": runs}


def _unmeasured(failure: Failure) -> Figures:
    return {"error": str(failure), "skipped": isinstance(failure, Unavailable)}
