import signal
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress

import click

from bookcast_handler.sim import SYMBOLS
from bookcast_ops import Failure
from bookcast_ops.commands.options import Finite
from bookcast_ops.rehearsal.audience import Audience, SessionPlan, differences
from bookcast_ops.rehearsal.cluster import HANDLERS, RELAYS, Cluster
from bookcast_ops.runtime.processes import NodeProcess
from bookcast_ops.runtime.runner import exit_on_sigterm

_START_SECONDS = 2
_INSTRUMENTS = [f"sim:{symbol}" for symbol in SYMBOLS]
_PLANS = [
    SessionPlan(_INSTRUMENTS),
    SessionPlan(_INSTRUMENTS, depth=1),
    SessionPlan(_INSTRUMENTS, depth=10, interval=0.1),
]


@click.command("demo")
@click.option("--duration", type=Finite(0.1, 86_400), default=9, metavar="SECONDS", help="How long the market is open.")
@click.option(
    "--stay/--no-stay",
    default=None,
    help="After the check, keep a market running for the page until Ctrl-C.  [default: only in a terminal]",
)
def command(duration: float, stay: bool | None) -> None:
    """Run a whole network on a simulated market, break it twice, and check the result."""
    exit_on_sigterm()
    origin = time.time() + _START_SECONDS
    with ExitStack() as stack:
        cluster = Cluster(stack.enter_context(ExitStack()), ["--origin", origin, "--close-after", duration], [])
        for name, address in cluster.addresses.items():
            click.echo(f"{name:<10} {address}")
        relays = [cluster.addresses[name] for name in RELAYS]
        gateway = stack.enter_context(NodeProcess("gateway", *(f"--upstream={relay}" for relay in relays)))
        sessions = stack.enter_context(ExitStack())
        audiences = [Audience(sessions, relays, _PLANS) for _ in range(2)]
        page = click.style(f"http://{gateway.address}/", bold=True)
        click.echo(f"{'gateway':<10} {gateway.address}\n\nThe live depth page is at {page}")
        _recovery(audiences, time.monotonic())
        click.echo(f"{len(audiences) * len(_PLANS)} sessions are live. To look for yourself, in another terminal:")
        click.echo(f"  bookcast watch 'sim:*' --relay {relays[0]} --relay {relays[1]}\n")

        _show_market(audiences[0], origin + duration / 3)
        victim, survivor = sorted(RELAYS, key=lambda name: -cluster.status(name)["session_count"])
        seconds = _recovery(audiences, cluster.send(victim, signal.SIGKILL))
        click.secho(f"Killed {victim}: every session was live on {survivor} in {seconds:.2f} s", bold=True)

        _show_market(audiences[0], origin + duration * 2 / 3)
        primary = cluster.primary(survivor)
        [standby] = set(HANDLERS) - {primary}
        seconds = _recovery(audiences, cluster.send(primary, signal.SIGKILL))
        click.secho(f"Killed {primary}: every session was live on {standby} in {seconds:.2f} s", bold=True)

        _show_market(audiences[0], origin + duration)
        books = [seen for audience in audiences for seen in audience.final_books()]
        counts = sum((audience.counts() for audience in audiences), Counter[str]())
        if found := differences(books, counts, cluster.feed(standby)):
            raise Failure("; ".join(dict.fromkeys(found)))
        trades = f"{counts['trades']:,} trades came, each once and in order."
        click.secho(f"\nAll {len(books)} books equal the handler's. {trades}", fg="green")

        if sys.stdout.isatty() if stay is None else stay:
            sessions.close()
            with suppress(KeyboardInterrupt):
                cluster.replace_market(["--origin", time.time()])
                click.echo(f"\nA new market is open, and the page stays at {page} until you press Ctrl-C.")
                gateway.process.wait()


def _recovery(audiences: list[Audience], since: float) -> float:
    return max(audience.live_after(since) for audience in audiences)


def _show_market(audience: Audience, until: float) -> None:
    while (left := until - time.time()) > 0:
        time.sleep(min(left, 1))
        tops = [each for each in audience.books() if each.depth == 1 and each.bids and each.asks][:3]
        click.echo("   ".join(f"{each.instrument} {each.bids[0][0]:f} / {each.asks[0][0]:f}" for each in tops))
