import time

import click

from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.commands.options import ADDRESS, key_option
from bookcast_ops.monitor import probe

_WAIT_SECONDS = 30


@click.command("drain")
@click.argument("address", type=ADDRESS, metavar="ADDR")
@click.option("--force", is_flag=True, help="Drain even if a relay that follows this node has no standby.")
@key_option
def command(address: Address, force: bool) -> None:
    """Move a node's sessions and followers elsewhere, and have it exit."""
    before = probe.status(address)
    if refusal := probe.drain(address, force=force):
        raise Failure(f"{address} was not drained: {refusal}; --force drains it anyway")
    click.echo(f"{before['role']} {address} is draining")
    deadline = time.monotonic() + _WAIT_SECONDS
    while _still_running(address, before["node"]):
        if time.monotonic() > deadline:
            raise Failure(f"{address} is still running after {_WAIT_SECONDS} s")
        time.sleep(0.1)
    click.echo(f"{before['role']} {address} has exited")


def _still_running(address: Address, node: str) -> bool:
    """Compares node ids, since a supervisor may already have started another node at this address."""
    try:
        return bool(probe.status(address)["node"] == node)
    except probe.Silent:
        return True
    except Failure:
        return False
