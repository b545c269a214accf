import dataclasses
import json
from typing import Any

import click

from bookcast_ops.bench.brokers import BROKERS
from bookcast_ops.bench.driver import Server
from bookcast_ops.bench.run import Crowd, run
from bookcast_ops.bench.terminals import KINDS
from bookcast_ops.bench.workload import BURST_TICKS, LEVELS, WEIGHTS, Workload
from bookcast_ops.commands.options import Finite
from bookcast_ops.runtime.runner import exit_on_sigterm

_LEVELS_MAX = 100_000_000
_PEER_LEVELS_MAX = 20_000_000
_COUNT = click.IntRange(0, 20_000)
_RATE = click.IntRange(0, 5_000_000)


@click.command("bench")
@click.option("--sessions", type=click.IntRange(1, 20_000), default=500, help="Measured sessions, on the full stream.")
@click.option("--rate", type=_RATE, default=150_000, help="Updates a second in the feed.")
@click.option("--duration", type=Finite(0.1, 3600), default=5, metavar="SECONDS", help="After a second of warm-up.")
@click.option("--instruments", type=click.IntRange(1, 100_000), default=500)
@click.option("--weights", type=click.Choice(WEIGHTS), default="zipf", help="1/rank, equal, or 90% on one instrument.")
@click.option("--levels", type=click.Choice(list(LEVELS)), default="small", help="1 to 3 in an update, or 30 to 600.")
@click.option("--everything", is_flag=True, help="Each session watches every instrument, not 20.")
@click.option("--burst", "burst_rate", type=_RATE, default=0, metavar="RATE", help="For one second. It adds trades.")
@click.option("--server", "name", type=click.Choice(["bookcast", *BROKERS]), default="bookcast")
@click.option("--batched", is_flag=True, help="Give a peer one message per instrument per millisecond.")
@click.option("--encrypted", is_flag=True, help="CURVE for Bookcast, and TLS for Redis and NATS.")
@click.option("--tiers", type=click.IntRange(1, 8), default=1, help="Relays in a chain, all on the one core.")
@click.option("--stopped", type=_COUNT, default=0, help="Extra sessions that stop reading.")
@click.option("--slow", type=_COUNT, default=0, help="Extra sessions that read twice a second.")
@click.option("--viewers", type=_COUNT, default=0, help="Extra sessions at depth=10, interval=1.")
@click.option("--storm", type=_COUNT, default=0, help="Extra sessions that all reconnect in one second.")
@click.option("--terminal", type=click.Choice(KINDS), help="Add one real SDK client in this plight.")
@click.option("--top", is_flag=True, help="Poll the nodes each second, as `bookcast top` does.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(duration: float, terminal: str | None, top: bool, as_json: bool, **given: Any) -> None:
    """Measure one relay, or a peer, on the fan-out workload, on loopback."""
    workload = Workload(seconds=duration, **_fields(Workload, given))
    crowd, server = Crowd(**_fields(Crowd, given)), Server(**_fields(Server, given))
    _check(workload, crowd, server, extra_clients=top or terminal is not None)
    click.echo(f"Preparing {workload.updates:,} updates, then running for {duration + 1:g} s", err=True)
    exit_on_sigterm()
    figures = run(workload, crowd, terminal, top=top, server=server)
    results = {"server": str(server), "sessions": crowd.sessions, "rate": workload.rate, "duration_s": duration}
    results |= figures
    click.echo(json.dumps(results) if as_json else "\n".join(f"{name:<28}{value}" for name, value in results.items()))


def _fields(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in dataclasses.fields(kind) if field.name in given}


def _check(workload: Workload, crowd: Crowd, server: Server, *, extra_clients: bool) -> None:
    peer = server.name != "bookcast"
    most = int((_PEER_LEVELS_MAX if peer else _LEVELS_MAX) / LEVELS[workload.levels].mean)
    refusals = {
        f"a run is prepared in memory, so --rate times --duration may be {most:,} at most": (
            workload.rate * workload.seconds + workload.burst_rate > most
        ),
        "--burst fills the second second, so it needs a --duration of 3 or more": (
            workload.burst_rate and workload.ticks < BURST_TICKS.stop + len(BURST_TICKS)
        ),
        "--batched is for a peer: Bookcast batches by itself": server.batched and not peer,
        "--encrypted is for bookcast, redis and nats": server.encrypted and server.name == "xpub",
        "--terminal and --top run with no keys, so not with --encrypted": server.encrypted and extra_clients,
        "--tiers, --stopped, --slow, --viewers, --storm, --terminal and --top are for Bookcast alone": (
            peer and (server.tiers > 1 or crowd.total > crowd.sessions or extra_clients)
        ),
    }
    for refusal, applies in refusals.items():
        if applies:
            raise click.UsageError(refusal)
