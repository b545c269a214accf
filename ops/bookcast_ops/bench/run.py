"""One run: a server alone on one core, and the publisher and the sinks on the rest."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Final

import psutil

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import SocketNetwork, now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.driver import Cores, Driver, Server
from bookcast_ops.bench.peers import Peer
from bookcast_ops.bench.relay_sinks import RelaySink
from bookcast_ops.bench.relays import Relays
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.sinks import Sink, Sinks
from bookcast_ops.bench.terminals import watch
from bookcast_ops.bench.workload import TICK_NS, WARM_UP_TICKS, Workload, record_tape
from bookcast_ops.monitor.tree import survey
from bookcast_ops.runtime.processes import child

BOOKCAST: Final = Server()

_SAMPLED_MAX: Final = 10
_SLOW_READ_NS: Final = 500 * MS
_VIEW: Final = SubscriptionSpec(depth=10, interval_ns=SECOND)
_LOAD_CPU_MAX: Final = 0.9
_PUBLISHER_LATE_MS_MAX: Final = 20


@dataclass(frozen=True)
class Crowd:
    """`sessions` take the full stream and are measured. The others are there to disturb them."""

    sessions: int
    stopped: int = 0
    slow: int = 0
    viewers: int = 0
    storm: int = 0

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def run(
    workload: Workload,
    crowd: Crowd,
    terminal: str | None = None,
    *,
    top: bool = False,
    server: Server = BOOKCAST,
    delivery_timeout_ns: int = 5 * SECOND,
) -> dict[str, Any]:
    """What has not arrived `delivery_timeout_ns` after the last tick counts as not delivered."""
    with ExitStack() as stack:
        cores = Cores(stack)
        driver: Driver[Any]
        if server.name == "bookcast":
            driver = Relays(stack, cores, workload, server, crowd.total)
        else:
            driver = Peer(stack, cores, workload, server)
        measurement = _Run(workload, crowd, stack.enter_context(closing(Sinks())), driver, cores.for_load)
        if top:
            stack.enter_context(child(_poll_as_top, driver.address))
        if terminal is None:
            return measurement.measure(driver.start, delivery_timeout_ns)
        names = [workload.name(rank) for rank in workload.watchlists(1)[0]]
        terminal_pipe, _ = stack.enter_context(child(watch, terminal, str(driver.address), names))
        terminal_pipe.recv()

        def start(start_ns: int) -> None:
            driver.start(start_ns)
            terminal_pipe.send((start_ns, start_ns + WARM_UP_TICKS * TICK_NS, start_ns + workload.ticks * TICK_NS))

        return measurement.measure(start, delivery_timeout_ns) | dict(terminal_pipe.recv())


def _poll_as_top(relay: Address, parent: Connection) -> None:
    network = SocketNetwork()
    while not parent.poll(1):
        survey(network, [relay], 50, SECOND)


class _Run:
    def __init__(self, workload: Workload, crowd: Crowd, sinks: Sinks, driver: Driver[Any], load_cores: int) -> None:
        self._workload = workload
        self._sinks = sinks
        self._driver = driver
        self._load_cores = load_cores
        self._servers = [psutil.Process(pid) for pid in driver.pids]
        watchlists = iter(workload.watchlists(crowd.total))
        self._groups = {
            group: [
                driver.sink(next(watchlists), _VIEW if group == "viewers" else SubscriptionSpec()) for _ in range(count)
            ]
            for group, count in vars(crowd).items()
        }
        measured, sampled = self._groups["sessions"], min(max(crowd.sessions // 4, 2), _SAMPLED_MAX)
        if workload.everything:  # every session gets the same data, which is slow to decode
            sampled = 2
        for index in range(sampled):  # evenly over the order in which they are served, both ends included
            measured[index * (len(measured) - 1) // (sampled - 1)].sampled = True

    def measure(self, start_publisher: Callable[[int], None], timeout_ns: int) -> dict[str, Any]:
        workload, sinks, measured = self._workload, self._sinks, self._groups["sessions"]
        everyone = [sink for group in self._groups.values() for sink in group]
        self._connect(everyone[:1])
        bare_bytes = self._servers[-1].memory_info().rss
        self._connect(everyone[1:])
        start_ns = now_ns() + 200 * MS
        start_publisher(start_ns)
        warm_ns, end_ns = start_ns + WARM_UP_TICKS * TICK_NS, start_ns + workload.ticks * TICK_NS
        storm_ns = self._disturb(start_ns, warm_ns)
        sinks.run(warm_ns)
        before = self._meters()
        sinks.run(end_ns)
        server_cpu, load_cpu, carried = ((now - then) / workload.seconds for then, now in zip(before, self._meters()))
        sinks.run(end_ns + timeout_ns, lambda: all(sink.ended or sink.is_done(end_ns) for sink in measured))
        rss_bytes, own = self._servers[-1].memory_info().rss, self._driver.figures()
        late = (own["publisher_late_p99_ms"] or 0) > _PUBLISHER_LATE_MS_MAX
        session_bytes = rss_bytes - bare_bytes - own.get("relay_log_mb", 0) * 1e6
        results = self._delivery(start_ns, end_ns) | {
            "relay_cpu": round(server_cpu, 3),
            "load_cpu": round(load_cpu, 3),
            "load_limited": late or load_cpu > _LOAD_CPU_MAX * self._load_cores,
            "mb_per_second": round(carried / 1e6, 1),
            **own,
            "relay_rss_mb": round(rss_bytes / 1e6, 1),
            "kb_per_session": round(session_bytes / len(everyone) / 1e3, 1),
            "closed_sessions": sum(sink.ended is not None for sink in everyone),
        }
        if storm := self._groups["storm"]:
            last_ns = max(sink.live_ns for sink in storm)
            results["storm_all_live_s"] = round((last_ns - storm_ns) / SECOND, 3) if last_ns < FAR_FUTURE else None
        return results

    def _connect(self, group: list[Sink]) -> None:
        for start in range(0, len(group), 250):
            batch = group[start : start + 250]
            for sink in batch:
                self._sinks.connect(sink)
            self._await_ready(batch)

    def _await_ready(self, batch: list[Sink]) -> None:
        self._sinks.run(now_ns() + 60 * SECOND, lambda: all(sink.ended or sink.is_ready() for sink in batch))
        for sink in batch:
            if sink.ended or not sink.is_ready():
                raise Failure(f"the sessions did not get their books: {sink.ended or 'timed out'}")

    def _disturb(self, start_ns: int, warm_ns: int) -> int:
        """Returns when the storm begins."""
        sinks, groups = self._sinks, self._groups
        for sink in groups["stopped"] + groups["slow"]:
            sinks.stop_reading(sink)
        for index, sink in enumerate(groups["slow"]):
            sink.away_ns = _SLOW_READ_NS
            self._read_slowly(sink, start_ns + index * _SLOW_READ_NS // len(groups["slow"]))
        storm_ns = warm_ns + SECOND
        for index, sink in enumerate(groups["storm"]):
            sinks.at(storm_ns + index * SECOND // len(groups["storm"]), partial(sinks.reconnect, sink))
        return storm_ns

    def _read_slowly(self, sink: RelaySink, due_ns: int) -> None:
        sink.read()
        sink.kept.clear()
        self._sinks.at(due_ns, partial(self._read_slowly, sink, due_ns + _SLOW_READ_NS))

    def _meters(self) -> tuple[float, float, int]:
        """The server's CPU seconds, those of the publisher and sinks together, and the measured sessions' bytes."""
        me = psutil.Process()
        everyone = sum(sum(process.cpu_times()[:2]) for process in (me, *me.children()))
        server = sum(sum(process.cpu_times()[:2]) for process in self._servers)
        return server, everyone - server, sum(sink.received for sink in self._groups["sessions"])

    def _delivery(self, start_ns: int, end_ns: int) -> dict[str, Any]:
        tally = Tally(self._workload, start_ns)
        counts = [last - after for after, last in record_tape(self._workload).spans]
        due = {sink: sum(map(counts.__getitem__, sink.ranks)) for sink in self._groups["sessions"]}
        tally.due = sum(due.values())
        self._driver.check(due, end_ns, tally)
        if not all(sink.is_done(end_ns) for sink in due):
            tally.behind_until_ns = end_ns
        return tally.figures()
