import random
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import click
import psutil

from bookcast_ops import Failure
from bookcast_ops.commands.options import Finite
from bookcast_ops.rehearsal.audience import Audience, SessionPlan, differences
from bookcast_ops.rehearsal.cluster import HANDLERS, RELAYS, Cluster
from bookcast_ops.runtime.runner import exit_on_sigterm

_SYMBOLS = [f"S{number}" for number in range(100)]
_WATCHED = 4
_ROUND_SECONDS = 45  # ample for one round of every fault
_LOG_BYTES = 32 << 20  # small enough for a soak to fill


class _Drill(NamedTuple):
    cluster: Cluster
    audience: Audience

    def faults(self) -> dict[str, Callable[[], str]]:
        return {
            "kill -9 the relay with every session": self._kill_relay,
            "kill -9 the primary handler": lambda: self._lose_primary(signal.SIGKILL),
            "SIGSTOP the primary handler": lambda: self._lose_primary(signal.SIGSTOP),
            "SIGSTOP every relay": lambda: self._freeze(RELAYS),
            "SIGSTOP every handler": lambda: self._freeze(HANDLERS),
            "drain and restart every node": self._roll,
        }

    def soak_round(self, rng: random.Random) -> None:
        """One round of a soak. The first handler and relay are never restarted, so that any leak in them shows."""
        for name in rng.sample([*HANDLERS, *RELAYS], 4):
            restart = name in (HANDLERS[1], RELAYS[1]) and rng.random() < 0.5
            self.cluster.send(name, signal.SIGKILL if restart else signal.SIGSTOP)
            time.sleep(rng.uniform(0.2, 3))
            self.cluster.start(name) if restart else self.cluster.send(name, signal.SIGCONT)
            self.audience.live_after(time.monotonic())
            time.sleep(2)

    def _kill_relay(self) -> str:
        self.cluster.drain(RELAYS[1])
        self.cluster.start(RELAYS[1])
        self.audience.live_after(time.monotonic())
        seconds = self.audience.live_after(self.cluster.send(RELAYS[0], signal.SIGKILL))
        self.cluster.start(RELAYS[0])
        return f"live elsewhere in {seconds:.2f} s"

    def _lose_primary(self, number: signal.Signals) -> str:
        primary = self.cluster.primary(max(RELAYS, key=lambda name: self.cluster.status(name)["session_count"]))
        seconds = self.audience.live_after(self.cluster.send(primary, number))
        self.cluster.start(primary) if number is signal.SIGKILL else self.cluster.send(primary, signal.SIGCONT)
        return f"live on the standby in {seconds:.2f} s"

    def _freeze(self, names: tuple[str, ...]) -> str:
        for name in names:
            self.cluster.send(name, signal.SIGSTOP)
        stale, reason = self.audience.stale_after(time.monotonic())
        for name in names:
            self.cluster.send(name, signal.SIGCONT)
        return f"stale in {stale:.2f} s ({reason}), live again in {self.audience.live_after(time.monotonic()):.2f} s"

    def _roll(self) -> str:
        before = self.audience.counts()["stale"]
        for name in (*HANDLERS, *RELAYS):
            self.cluster.drain(name)
            self.cluster.start(name)
            self.audience.live_after(time.monotonic())
        return f"{self.audience.counts()['stale'] - before} books went stale"


@click.command("drill")
@click.option("--sessions", type=click.IntRange(1, 5000), default=500, help="Real SDK clients.")
@click.option("--rate", type=Finite(1, 100_000), default=300, help="Updates a second, between bursts.")
@click.option(
    "--soak", type=Finite(0, 1440), default=0, metavar="MINUTES", help="Then repeat the faults for this long."
)
def command(sessions: int, rate: float, soak: float) -> None:
    """Break a real network on loopback in every way, and print each recovery time."""
    exit_on_sigterm()
    origin, open_seconds = time.time(), _ROUND_SECONDS + soak * 60
    rng = random.Random(1)
    plans = [SessionPlan([f"sim:{symbol}" for symbol in rng.sample(_SYMBOLS, _WATCHED)]) for _ in range(sessions)]
    logs: list[object] = ["--max-log-bytes", _LOG_BYTES]
    market = [*_SYMBOLS, "--rate", rate, "--origin", origin, "--close-after", open_seconds, *logs]
    with ExitStack() as nodes, ExitStack() as clients:
        cluster = Cluster(nodes, market, logs)
        audience = Audience(clients, [cluster.addresses[name] for name in RELAYS], plans)
        audience.live_after(time.monotonic())
        drill = _Drill(cluster, audience)
        for fault, cause in drill.faults().items():
            time.sleep(1)
            click.echo(f"{fault:<40}{cause()}")
        while time.time() < origin + open_seconds - _ROUND_SECONDS / 2:
            drill.soak_round(rng)
            pids = {name: cluster.nodes[name].process.pid for name in (*HANDLERS, *RELAYS)} | {"sessions": audience.pid}
            memory = [f"{name} {psutil.Process(pid).memory_info().rss / 1e6:.0f}" for name, pid in pids.items()]
            click.echo(f"{(time.time() - origin) / 60:5.1f} min, MB: {', '.join(memory)}")
        time.sleep(max(0.0, origin + open_seconds - time.time()))
        books, counts = audience.final_books(), audience.counts()
        if found := differences(books, counts, cluster.feed(HANDLERS[0])):
            raise Failure("; ".join(dict.fromkeys(found)))
    click.echo(
        f"All {len(books):,} books equal the handler's. Of {counts['trades']:,} trades, none was lost or doubled."
    )
