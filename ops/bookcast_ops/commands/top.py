import json
import sys
import time
from contextlib import nullcontext

import click
from rich.console import Console
from rich.live import Live

from bookcast_ops import Failure
from bookcast_ops.commands.options import Survey, tree_options
from bookcast_ops.monitor.problems import overview
from bookcast_ops.monitor.top import render
from bookcast_ops.monitor.tree import SESSIONS_SHOWN
from bookcast_ops.runtime.runner import StopFlag

_REFRESH_SECONDS = 1


@click.command("top")
@click.option("--once", is_flag=True, help="Print it once, and exit.")
@click.option("--json", "as_json", is_flag=True, help='Print {"nodes": [...], "problems": [...]}, a line each time.')
@click.option(
    "--sessions",
    type=click.IntRange(0, 1 << 20),
    default=SESSIONS_SHOWN,
    help="How many of each relay's worst to fetch.",
)
@tree_options
def command(survey: Survey, once: bool, as_json: bool, sessions: int) -> None:
    """Show the whole network from any of its nodes, worst first."""
    stop, console = StopFlag(), Console(width=None if sys.stdout.isatty() else 160)
    reports = survey(sessions)
    full_screen = console.is_terminal and not (once or as_json)
    if not full_screen and all(each["down"] for each in reports):
        if as_json:
            click.echo(json.dumps(overview(reports)))
        raise Failure("; ".join(f"{each['address']} {each['down']}" for each in reports))
    with Live(console=console, screen=True, auto_refresh=False) if full_screen else nullcontext() as live:
        due = time.monotonic()
        while not stop.count:
            if as_json:
                click.echo(json.dumps(overview(reports)))
            elif live:
                rows = max(2, (console.height - len(reports) - 13) // 4)
                live.update(render(reports, rows, console.width), refresh=True)
            else:
                console.print(render(reports, 10, console.width))
            if once:
                return
            due = max(due + _REFRESH_SECONDS, time.monotonic())
            time.sleep(max(0.0, due - time.monotonic()))
            reports = survey(sessions)
