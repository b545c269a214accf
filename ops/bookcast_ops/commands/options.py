"""Option types that several commands share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bookcast_core.auth.credentials import Credentials
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_ops.monitor import probe, tree
from bookcast_ops.runtime import settings
from bookcast_ops.runtime.runner import NodeSettings
from bookcast_relay.limits import Limits


class AddressType(click.ParamType[Address]):
    name = "ADDR"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Address:
        try:
            return Address.parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Finite(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value!r} is not a number", param, ctx)
        return number


ADDRESS = AddressType()
SECONDS = Finite(0, 1e7)
Decorator = Callable[[Callable[..., None]], Callable[..., None]]
Survey = Callable[[int], list[tree.Report]]


def _use_key(ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    probe.KEY.set(Credentials.load(path) if path else None)


def _speed(ctx: click.Context, param: click.Parameter, value: str) -> float | None:
    return None if canonical(value) == "max" else Finite(1e-6).convert(canonical(value).removesuffix("x"), param, ctx)


FILE = click.Path(path_type=Path)
speed_option = click.option("--speed", default="1", callback=_speed, metavar="FACTOR|max", help="Replay: how fast.")
upstream_option = functools.partial(
    click.option,
    "--upstream",
    "upstreams",
    type=ADDRESS,
    multiple=True,
    help="A handler or a relay. Repeat it for more feeds, or for standbys in order of preference.",
)
key_option = click.option(
    "--key", type=FILE, metavar="FILE", callback=_use_key, expose_value=False, help="From `bookcast keys new`."
)


def stacked(*options: Decorator) -> Decorator:
    """One decorator that adds all these options, in the order that --help lists them."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def node_options(default: str, *, stream: bool = True) -> Decorator:
    """Gives the command `node`, a `NodeSettings`."""
    stream_port = click.option(
        "--stream-port", type=click.IntRange(0, 65535), metavar="PORT", help="The PUB port.  [default: the next one up]"
    )
    options = [
        click.option("--listen", type=ADDRESS, default=default, help="Where to serve. Port 0 picks a free one."),
        *[stream_port] * stream,
        click.option("--advertise", type=ADDRESS, help="Where others reach this node.  [default: where it listens]"),
        click.option("--key", type=FILE, metavar="FILE", help="From `bookcast keys new NAME --node`."),
        click.option("--grants", type=FILE, metavar="FILE", help="What each key may do. Reloaded when it changes."),
        click.option("--insecure", is_flag=True, help="Listen beyond loopback with no keys."),
        click.option("--metrics", type=ADDRESS, help="Serve /metrics, /healthz and /readyz here, over HTTP."),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_node(metrics: Address | None, **given: Any) -> None:
            listen_config = ListenConfig(
                **{field.name: given.pop(field.name, None) for field in dataclasses.fields(ListenConfig)}
            )
            command(node=NodeSettings(listen_config, metrics), **given)

        return stacked(*options)(with_node)

    return decorate


def limit_options(limits: type[Limits]) -> list[click.Option]:
    """A `--max-` option for each field."""
    return [
        click.Option(
            [f"--max-{limit.name.replace('_', '-')}", limit.name],
            type=click.IntRange(limit.metadata["least"], 1 << 60),
            default=limit.default,
            metavar="N",
            help=limit.metadata["meaning"],
        )
        for limit in dataclasses.fields(limits)
    ]


def tree_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command `survey`, which takes how many sessions to describe per node, and finds the nodes."""

    @functools.wraps(command)
    def with_survey(addresses: tuple[Address, ...], timeout: float, **given: Any) -> None:
        starts = [*addresses, *settings.expected_nodes(click.get_current_context())]
        command(survey=tree.Surveyor(SocketNetwork(probe.KEY.get()), starts, round(timeout * SECOND)).survey, **given)

    timeout = click.option(
        "--timeout", type=Finite(0.01, 600), default=tree.TIMEOUT_SECONDS, metavar="SECONDS", help="For each node."
    )
    return click.argument("addresses", type=ADDRESS, nargs=-1, metavar="[ADDR]...")(timeout(key_option(with_survey)))
