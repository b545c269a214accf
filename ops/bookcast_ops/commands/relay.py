from functools import partial

import click

from bookcast_core.transport.address import RELAY_DEFAULT, Address
from bookcast_ops.commands.options import limit_options, node_options, upstream_option
from bookcast_ops.runtime import runner
from bookcast_relay.limits import Limits
from bookcast_relay.node import Relay


@click.command("relay")
@upstream_option(required=True)
@node_options(RELAY_DEFAULT)
def command(upstreams: tuple[Address, ...], node: runner.NodeSettings, **given: int) -> None:
    """Follow feeds and serve them to client sessions and to other relays."""
    limits, addresses = Limits(**given), list(dict.fromkeys(upstreams))
    build = partial(Relay, upstreams=addresses, node_id=runner.new_id(), limits=limits)
    runner.serve("relay", node, limits.request_bytes, build)


command.params += limit_options(Limits)
