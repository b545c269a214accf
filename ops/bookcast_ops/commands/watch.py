import logging
import sys
from pathlib import Path

import click

from bookcast import Client, Refused
from bookcast_core.transport.address import RELAY_DEFAULT, Address
from bookcast_ops.commands.options import ADDRESS, FILE, SECONDS
from bookcast_ops.monitor.watch import JsonLines, Output, Screen
from bookcast_ops.runtime.runner import StopFlag

_POLL_SECONDS = 0.1


@click.command("watch")
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@click.option("--relay", "relays", type=ADDRESS, multiple=True, default=[RELAY_DEFAULT], help="Repeat it for spares.")
@click.option("--depth", type=click.IntRange(1, 1 << 30), default=10, metavar="N", help="Levels a side.")
@click.option("--interval", type=SECONDS, metavar="SECONDS", help="The least time between books.")
@click.option("--key", type=FILE, metavar="FILE", help="From `bookcast keys new`.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object per event.")
def command(
    patterns: tuple[str, ...],
    relays: tuple[Address, ...],
    depth: int,
    interval: float | None,
    key: Path | None,
    as_json: bool,
) -> None:
    """Show live books and trades. A PATTERN is a glob, such as 'sim:*'."""
    # Notices are in the output already. With --json a program reads that, so warnings are logged as well.
    logging.getLogger("bookcast").setLevel(logging.WARNING if as_json else logging.ERROR)
    stop = StopFlag()
    output: Output = JsonLines() if as_json else Screen(depth) if sys.stdout.isatty() else Output()
    try:
        with Client(*map(str, relays), name="bookcast watch", key=key) as client, output:
            client.subscribe(*patterns, depth=depth, interval=interval)
            while not stop.count:
                output.show(client.poll(_POLL_SECONDS))
    except (Refused, ValueError) as error:
        raise click.ClickException(str(error)) from None
