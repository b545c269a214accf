import time
from typing import Any

import click

from bookcast_core.protocol.requests import ChangeSymbols
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.trunk import SymbolStates
from bookcast_core.protocol.wire import VERSION
from bookcast_core.transport.address import HANDLER_DEFAULT, Address
from bookcast_handler.websocket.live.source import split_symbols
from bookcast_ops import Failure
from bookcast_ops.commands.options import ADDRESS, key_option
from bookcast_ops.monitor import probe

_WAIT_SECONDS = 30


@click.command("symbols")
@click.argument("action", type=click.Choice(["list", "add", "remove"], case_sensitive=False), default="list")
@click.argument("symbols", nargs=-1, metavar="[SYMBOL]...")
@click.option("--handler", type=ADDRESS, default=HANDLER_DEFAULT, help="Which handler.")
@key_option
def command(action: str, symbols: tuple[str, ...], handler: Address) -> None:
    """List, add or remove the symbols of a running handler. The others are not disturbed."""
    words = split_symbols(symbols)
    if bool(words) == (action == "list"):
        raise click.UsageError("`list` takes no symbols" if words else f"give the symbols to {action}")
    if (role := probe.status(handler)["role"]) != "handler":
        raise Failure(f"{handler} is a {role}: give a handler's address")
    added = words if action == "add" else []
    states = _ask(handler, added, words if action == "remove" else [])
    deadline = time.monotonic() + _WAIT_SECONDS
    while "" in states.values() and time.monotonic() < deadline:
        time.sleep(0.1)
        states = _ask(handler, [], [])
    keys = set(map(canonical, added))
    refused = {symbol: why for symbol, why in states.items() if why and canonical(symbol) in keys}
    if refused:
        states = _ask(handler, [], [*refused])
    for symbol, why in sorted(states.items()):
        click.echo(symbol if why is None else f"{symbol}: {why or 'waiting for the venue to list its symbols'}")
    if refused:
        raise Failure("\n".join(refused.values()))


def _ask(handler: Address, added: list[str], removed: list[str]) -> dict[str, Any]:
    reply = probe.ask(handler, ChangeSymbols(VERSION, added, removed), SymbolStates)
    if reply.refusal:
        raise Failure(f"{handler} changed nothing: {reply.refusal}")
    return reply.states
