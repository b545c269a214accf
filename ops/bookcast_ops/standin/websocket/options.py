"""The option that `handler` and `venue` share."""

import click

from bookcast_core.protocol.subscription import canonical
from bookcast_ops.commands.options import Finite


def _speed(ctx: click.Context, param: click.Parameter, value: str) -> float | None:
    return None if canonical(value) == "max" else Finite(1e-6).convert(canonical(value).removesuffix("x"), param, ctx)


speed_option = click.option("--speed", default="1", callback=_speed, metavar="FACTOR|max", help="Replay: how fast.")
