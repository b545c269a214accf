"""The network that a scenario drives, and the record of how it bore up."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Final, NamedTuple, TypeVar, cast

import psutil

from bookcast_core.freshness import MS, SECOND
from bookcast_core.metering.turns import TurnMeter
from bookcast_core.protocol.requests import Inspect
from bookcast_core.protocol.trunk import ReportRecord
from bookcast_core.protocol.wire import VERSION
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.limits import bystander, source
from bookcast_ops.bench.limits.bystander import CALM, LOADED, Harm
from bookcast_ops.bench.limits.clients import Driver, Reader, Session, WebSession
from bookcast_ops.bench.sinks import Sinks
from bookcast_ops.monitor import probe, tree
from bookcast_ops.runtime.processes import NodeProcess, child
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.limits import Limits

S = TypeVar("S", bound=Session)

_TIMEOUT_NS: Final = 90 * SECOND
_REPORT_EVERY_NS: Final = 50 * MS


class Node(NamedTuple):
    role: str
    process: NodeProcess
    address: Address  # for clients
    control: Address


class _Source(NamedTuple):
    address: str
    pipe: Connection
    pid: int


class Rig:
    """Two feeds, a relay or a gateway that serves both, and a bystander on it. `scale` below 1 is for tests."""

    def __init__(self, stack: ExitStack, scale: float) -> None:
        self.is_full = scale == 1
        self.cpu_ms: dict[str, float] = {}  # each role's worst turn
        self.elapsed_ms = self.refusal_ms = self.peak_mb = 0.0
        self.harms: list[Harm] = []
        self.sinks = stack.enter_context(closing(Sinks()))
        self.nodes: list[Node] = []
        self._stack = stack
        self._scale = scale
        self._sources: list[_Source] = []
        self._sdk_turns = TurnMeter()
        self._frozen: Node | None = None

    def scaled(self, count: int, least: int = 2) -> int:
        return max(round(count * self._scale), least)

    def start(self, role: str, limit: str = "sessions", *options: object, standby: bool = False) -> int:
        """Returns the node's value for the limit that is to be driven, which at full scale is its default."""
        field = (GatewayLimits if role == "gateway" else Limits).__dataclass_fields__[limit]
        most = self.scaled(cast(int, field.default), max(field.metadata["least"], 10))
        self._bystander, bystander_pid = self._stack.enter_context(child(bystander.watch, role))
        children = [self._stack.enter_context(child(source.serve)) for _ in range(1 + standby)]
        self._sources = [_Source(pipe.recv(), pipe, pid) for pipe, pid in children]
        upstreams = [each.address for each in self._sources] + [self._bystander.recv()]
        self.node = self.add_node(role, upstreams, f"--max-{limit.replace('_', '-')}", most, *options)
        self._stack.callback(psutil.Process(bystander_pid).kill)  # it must die first, or it would see its node go away
        self._bystander.send(str(self.node.address))
        self._ask_bystander({CALM, LOADED})
        return most

    def add_node(self, role: str, upstreams: Iterable[object], *options: object) -> Node:
        words = [word for upstream in upstreams for word in ("--upstream", upstream)]
        process = self._stack.enter_context(NodeProcess(role, *words, *options))
        control = address = Address.parse(process.address)
        if role == "gateway":
            listening = next(line for line in list(process.log) if "control port" in line)
            control = address._replace(port=int(listening.rpartition(" ")[2].strip(")")))
        self.nodes.append(Node(role, process, address, control))
        return self.nodes[-1]

    def session(self, kind: type[S], *, hello: bool = True, acknowledging: bool = True) -> S:
        session = kind(self.node.address)
        session.acknowledging = acknowledging
        self.sinks.connect(session)
        if hello:
            session.hello()
        return session

    def binary_session(self) -> Session:
        return self.session(WebSession if self.node.role == "gateway" else Session)

    def reader(self, *patterns: str, node: Node | None = None) -> Reader:
        reader = Reader((node or self.node).address, self._sdk_turns)
        self.sinks.connect(reader)
        if patterns:
            reader.client.subscribe(*patterns)
        return reader

    def drop(self, *drivers: Driver) -> None:
        for driver in drivers:
            self.sinks.stop_reading(driver)
            driver.close()

    def wait(self, done: Callable[[], object]) -> None:
        """Waits until `done`, while every client goes on reading."""
        self.sinks.run(now_ns() + _TIMEOUT_NS, lambda: bool(done()))
        if not done():
            raise Failure(f"it did not finish within {_TIMEOUT_NS // SECOND} s")

    def wait_for(self, kind: str, count: int, *drivers: Driver) -> None:
        """Waits until each driver has seen `count` of this kind, or for the kind `live`, has that many live books."""
        waiting = list(drivers)

        def done() -> bool:
            while waiting and (len(waiting[-1].live) if kind == "live" else waiting[-1].seen[kind]) >= count:
                waiting.pop()
            if waiting and waiting[-1].ended:
                raise Failure(f"a session within the limit was closed: {waiting[-1].ended}")
            return not waiting

        self.wait(done)

    def wait_for_report(self, done: Callable[[dict[str, Any]], object], node: Node | None = None) -> None:
        until_ns = now_ns() + _TIMEOUT_NS
        while not done(self.inspect(node or self.node)):
            if now_ns() > until_ns:
                raise Failure(f"the node's report did not show it within {_TIMEOUT_NS // SECOND} s")
            self.sinks.run(now_ns() + _REPORT_EVERY_NS)

    def wait_for_books(self, count: int, node: Node | None = None) -> None:
        """Waits until the node has `count` live books besides the trading one."""
        self.wait_for_report(lambda report: _feed(report)["instruments"] - _feed(report)["stale"] > count, node)

    def publish(self, job: source.Job, *arguments: object) -> None:
        if refusal := self.try_to_publish(job, *arguments):
            raise Failure(f"the publisher refused what is within the limit: {refusal}")

    def try_to_publish(self, job: source.Job, *arguments: object) -> str | None:
        """Runs the job on the primary and on any standby. Returns the refusal, if there was one."""
        for each in self._sources:
            each.pipe.send((job, arguments))
        self.wait(lambda: all(each.pipe.poll() for each in self._sources))
        refusal: str | None = None
        for each in self._sources:
            refusal, holds = each.pipe.recv()
            self._note("handler", holds, each.pid)
        return refusal

    def list_books(self, count: int, first: int = 0, depth: int = 10) -> None:
        self.publish(source.list_books, range(first, first + count), depth)
        self.wait_for_books(first + count)

    def fail_over(self, *drivers: Driver) -> None:
        """Kills the handler in use, and waits until the drivers have all their books from the other."""
        self.wait_for_report(lambda report: _feed(report)["standby_ready"])
        feed = _feed(self.inspect(self.node))
        [primary] = [each for each in self._sources if each.address == feed["upstream"]]
        self._sources.remove(primary)
        books = len(drivers[0].live)
        for driver in drivers:
            driver.live.clear()
        psutil.Process(primary.pid).kill()
        self.wait_for_report(lambda report: _feed(report)["epoch"] not in (feed["epoch"], None))
        self.wait_for("live", books, *drivers)

    @contextmanager
    def frozen(self, node: Node) -> Iterator[None]:
        self._frozen = node
        node.process.process.send_signal(signal.SIGSTOP)
        yield
        node.process.process.send_signal(signal.SIGCONT)
        self._frozen = None

    def refuses(self, cause: str, refusal: Callable[[], str | None]) -> None:
        """Waits for the refusal, which must name the cause."""
        started_ns, words = now_ns(), list[str]()

        def refused() -> bool:
            if not words and (given := refusal()):
                words.append(given)
            return bool(words)

        self.wait(refused)
        self.refusal_ms = max(self.refusal_ms, (now_ns() - started_ns) / MS)
        if cause not in words[0]:
            raise Failure(f"the refusal does not say {cause!r}: {words[0]}")

    def closes(self, driver: Driver, cause: str) -> None:
        self.refuses(cause, lambda: driver.ended)

    def publisher_refuses(self, cause: str, job: source.Job, *arguments: object) -> None:
        self.refuses(cause, lambda: self.try_to_publish(job, *arguments) or "nothing was refused")

    @contextmanager
    def step(self, title: str, *, outage: bool = False, final: bool = False) -> Iterator[None]:
        """Runs one step of a scenario, and then collects the bystander's harms and every node's report.

        In an `outage` the loaded feed may rightly be stale, but must lose no trade. In a `final` step the feed ends.
        """
        started_ns = now_ns()
        excused = ("stale", "lost trades") if final else ("stale",) if outage else ()
        try:
            yield
            harms = self._ask_bystander({CALM} if final else {CALM, LOADED})
            harms = [harm for harm in harms if not (harm.instrument == LOADED and harm.kind in excused)]
            self.harms += [harm._replace(detail=f"{title}: {harm.detail}") for harm in harms]
            self.try_to_publish(id)
            for node in self.nodes * 2:  # asked twice, since only the second report includes the cost of the first
                if node is not self._frozen:
                    self._note(node.role, self.inspect(node), node.process.process.pid)
        except (Failure, OSError) as failure:
            raise Failure(f"{title}: {failure}") from None
        if (turns := self._sdk_turns.facts())["worst_turn_ms"]:
            self._note("sdk", turns)
        worst = ", ".join(f"{role} {cpu_ms:g}" for role, cpu_ms in self.cpu_ms.items())
        print(f"  {title}: {(now_ns() - started_ns) / SECOND:.1f} s. Worst turns so far: {worst}", file=sys.stderr)

    def inspect(self, node: Node) -> dict[str, Any]:
        return probe.ask(node.control, Inspect(VERSION, tree.SESSIONS_SHOWN), ReportRecord, _TIMEOUT_NS).report

    def _ask_bystander(self, instruments: set[str]) -> list[Harm]:
        self._bystander.send(instruments)
        self.wait(self._bystander.poll)
        harms: list[Harm] = self._bystander.recv()
        return harms

    def _note(self, role: str, turns: dict[str, Any], pid: int | None = None) -> None:
        self.cpu_ms[role] = max(self.cpu_ms.get(role, 0), turns["worst_turn_cpu_ms"])
        self.elapsed_ms = max(self.elapsed_ms, turns["worst_turn_ms"])
        if pid:
            peak_kb = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            self.peak_mb = max(self.peak_mb, int(peak_kb) / 1000)


def _feed(report: dict[str, Any]) -> dict[str, Any]:
    absent = {"instruments": 0, "stale": 0, "epoch": None, "standby_ready": False}
    return next((feed for feed in report["feeds"] if feed["name"] == source.FEED), absent)
