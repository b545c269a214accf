import asyncio
import time
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import click

from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.transport.address import Address
from bookcast_handler.files.capture import Capture, CaptureError
from bookcast_handler.websocket.live.source import split_symbols
from bookcast_ops import Failure
from bookcast_ops.commands.multicast_options import multicast_venue_options, refuse_given, serve_multicast
from bookcast_ops.commands.options import ADDRESS, FILE, SECONDS, Finite, speed_option
from bookcast_ops.standin.multicast.dialects import MULTICAST_DIALECTS
from bookcast_ops.standin.websocket.dialects import DIALECTS
from bookcast_ops.standin.websocket.exchange import Exchange, Faults
from bookcast_ops.standin.websocket.scripts import Recording, Script, Simulation
from bookcast_ops.standin.websocket.server import serve

_COUNT = click.IntRange(0)
_seconds_option = partial(click.option, type=SECONDS, metavar="SECONDS")


@click.command("venue")
@click.argument("venue", required=False)
@click.argument("symbols", nargs=-1, metavar="[SYMBOL]...")
@click.option("--listen", type=ADDRESS, default="127.0.0.1:7200", help="Where to serve. Port 0 picks a free one.")
@click.option("--replay", type=FILE, metavar="FILE", help="Play a capture, once subscribed to.")
@speed_option
@click.option("--seed", type=int, default=1, help="Sim: which market.")
@click.option("--rate", type=Finite(0.001, 1e5), default=100, help="Sim: updates a second.")
@click.option("--gap-every", type=_COUNT, default=0, metavar="N", help="Lose every Nth data frame.")
@click.option("--repeat-every", type=_COUNT, default=0, metavar="N", help="Send every Nth data frame twice.")
@_seconds_option("--stall-every", "stall_every_seconds", default=0, help="Hold all frames back this often.")
@_seconds_option("--stall-for", "stall_seconds", default=10, help="How long a stall lasts.")
@_seconds_option("--disconnect-every", "disconnect_every_seconds", default=0, help="Close connections of this age.")
@click.option("--429-every", "refuse_every", type=_COUNT, default=0, metavar="N", help="Refuse every Nth REST request.")
@multicast_venue_options
def command(
    venue: str | None,
    symbols: tuple[str, ...],
    listen: Address,
    replay: Path | None,
    speed: float | None,
    seed: int,
    rate: float,
    **given: Any,
) -> None:
    """Stand in for a venue: serve its WebSocket and REST protocol from the sim market or a capture.

    Point a handler at it with `--endpoint http://ADDR`. A fault's 0 means never.

    iex and nasdaq send a made-up market to two lines, and serve retransmission and snapshots at ADDR. The lines are
    239.255.72.1:7201 and 239.255.72.2:7202 on loopback unless --line says otherwise.
    """
    faults = {field.name: given.pop(field.name) for field in fields(Faults)}  # what remains is for multicast
    if not venue and not replay:
        raise click.UsageError("give a VENUE, such as `binance`, or --replay FILE")
    if venue and canonical(venue) in MULTICAST_DIALECTS:
        refuse_given(("replay", "speed", *faults), "is for WebSocket venues: see --loss, --reorder, --repeat")
        try:
            serve_multicast(canonical(venue), split_symbols(symbols), listen, seed, rate, **given)
        except ValueError as error:
            raise Failure(str(error)) from None
        return
    refuse_given([*given], "is for the multicast venues, iex and nasdaq")
    if replay and symbols:
        raise click.UsageError("a capture names its own symbols")
    try:
        capture = Capture(replay) if replay else None
        name = canonical(capture.header.venue if capture else venue or "")
        if venue and canonical(venue) != name:
            raise Failure(f"{replay} is a capture of {name}, not of {venue}")
        if name not in DIALECTS:
            raise Failure(f"unknown venue {name!r}; {suggest(name, [*DIALECTS, *MULTICAST_DIALECTS])}")
        dialect = DIALECTS[name]
        script: Script = (
            Recording(capture.path, speed)
            if capture
            else Simulation(split_symbols(symbols) or dialect.symbols, seed, rate, time.time_ns())
        )
    except CaptureError as error:
        raise Failure(str(error)) from None
    asyncio.run(serve(Exchange(dialect, script, Faults(**faults)), listen))
