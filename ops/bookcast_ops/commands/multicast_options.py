"""The multicast options of the `handler` and `venue` commands, and what is built from them."""

import asyncio
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Final

import click
from rich import progress
from rich.console import Console
from rich.markup import escape

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import is_glob
from bookcast_core.transport.address import Address
from bookcast_handler.files.packet_replay import PacketReplay
from bookcast_handler.files.packets import PacketFile
from bookcast_handler.multicast.directory import check_symbols
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.services import RecoveryTimeouts
from bookcast_handler.multicast.sockets import RECEIVE_BUFFER_DEFAULT, LineAddress, SocketReceiver
from bookcast_handler.multicast.source import Multicast
from bookcast_ops.commands.options import ADDRESS, SECONDS, Decorator, Finite, stacked
from bookcast_ops.runtime.runner import StopFlag, wall_ns
from bookcast_ops.standin.multicast.dialects import MULTICAST_DIALECTS
from bookcast_ops.standin.multicast.exchange import Exchange, LineFaults
from bookcast_ops.standin.multicast.orders import OrderFlow
from bookcast_ops.standin.multicast.server import Server

_STAND_IN_LINES: Final = ("239.255.72.1:7201@127.0.0.1", "239.255.72.2:7202@127.0.0.1")
_STAND_IN_SYMBOLS: Final = ("AAPL", "MSFT", "SPY", "ZVZZT")
_SYMBOLS_MAX: Final = 60_000  # ITCH numbers them in 16 bits
_DEFAULTS: Final = RecoveryTimeouts()

log = logging.getLogger("bookcast")


def _lines(ctx: click.Context, param: click.Parameter, value: tuple[str, ...]) -> list[LineAddress]:
    try:
        lines = [LineAddress.parse(text) for each in value for text in each.replace(",", " ").split()]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if len(lines) > 2 or (len(set(lines)) < len(lines) and lines[0].address.port):
        raise click.BadParameter("give line A, or line A and a different line B")
    return lines


def _option(*names: str, help: str, **settings: Any) -> Decorator:
    return click.option(*names, help=f"Multicast: {help}", **settings)


_wait_option = partial(_option, type=Finite(0, 10), metavar="SECONDS")
_share_option = partial(_option, type=Finite(0, 1), default=0, metavar="SHARE")
_LINE_HELP: Final = "line A; give it again for line B."
_line_option = _option("--line", "lines", multiple=True, callback=_lines, metavar="GROUP:PORT[@IF]", help=_LINE_HELP)
multicast_handler_options = stacked(
    _line_option,
    _option("--retransmit", type=ADDRESS, help="the gap fill or re-request server (UDP)."),
    _option("--snapshot", type=ADDRESS, help="the DEEP SNAP or GLIMPSE server (TCP)."),
    _wait_option("--reorder-wait", default=_DEFAULTS.reorder_ns / SECOND, help="for a hole to fill by itself."),
    _wait_option("--retransmit-wait", default=_DEFAULTS.retransmit_ns / SECOND, help="then for the venue."),
    _option(
        "--reorder-messages",
        type=click.IntRange(1, 10_000_000),
        default=_DEFAULTS.reorder_messages,
        help="how many may wait behind holes.",
    ),
    _option(
        "--receive-buffer",
        type=click.IntRange(4096, (1 << 30) - 1),
        default=RECEIVE_BUFFER_DEFAULT,
        metavar="BYTES",
        help="each socket's SO_RCVBUF.",
    ),
    _option("--date", type=click.DateTime(["%Y-%m-%d"]), help="an ITCH file's day.  [default: from its name]"),
)
multicast_venue_options = stacked(
    _line_option,
    _share_option("--loss", help="of each line's packets are lost."),
    _share_option("--reorder", help="are held back, for up to 2 ms."),
    _share_option("--repeat", help="are sent twice."),
    _option("--start-after", type=SECONDS, default=0, metavar="SECONDS", help="only heartbeats until then."),
    _option("--restart-every", type=SECONDS, default=0, metavar="SECONDS", help="begin a new session."),
)


def refuse_given(names: Sequence[str], why: str) -> None:
    """Raises a usage error if any of these options was on the command line, where it would have no effect."""
    context = click.get_current_context()
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {why}")


def _open_with_progress(path: Path) -> AbstractContextManager[BinaryIO]:
    console = Console(stderr=True)
    return progress.open(path, "rb", description=escape(path.name), console=console, disable=not console.is_terminal)


def multicast_source(
    venue: str | None,
    symbols: Sequence[str],
    replay: Path | None,
    speed: float | None,
    start_after_ns: int,
    wake_descriptors: list[int],
    *,
    lines: list[LineAddress],
    retransmit: Address | None,
    snapshot: Address | None,
    reorder_wait: float,
    retransmit_wait: float,
    reorder_messages: int,
    receive_buffer: int,
    date: datetime | None,
) -> Multicast | PacketReplay:
    """Adds the descriptors that should end the handler's wait to `wake_descriptors`."""
    context = click.get_current_context()
    timeouts = RecoveryTimeouts(round(reorder_wait * SECOND), round(retransmit_wait * SECOND), reorder_messages)
    refuse_given(
        ("endpoint", "stream_url", "rest_url"), "is for WebSocket venues: give --line, --retransmit, --snapshot"
    )
    if replay:
        refuse_given(("retransmit", "snapshot"), "is for a live feed: a replay asks for nothing")
        file = PacketFile(replay, date and date.date(), _open_with_progress)
        source = PacketReplay(file, symbols, timeouts, speed, start_after_ns, [line.address for line in lines])
        return context.with_resource(closing(source))
    if not (venue and lines):
        raise click.UsageError(f"give {venue}'s lines, as in `--line GROUP:PORT@INTERFACE` twice, or --replay FILE")
    protocol = FEEDS[venue]
    check_symbols(symbols)
    receiver = SocketReceiver(lines, retransmit, snapshot, protocol.login(os.environ), receive_buffer)
    context.call_on_close(receiver.close)
    wake_descriptors += [each.fileno() for each in receiver.sockets]
    log.info("receiving %s on %s", venue, " and ".join(receiver.names))
    if not snapshot:
        log.warning("with no --snapshot, books stay stale after a gap that retransmission does not fill")
    return Multicast(protocol, symbols, receiver, timeouts)


def serve_multicast(
    venue: str,
    symbols: Sequence[str],
    listen: Address,
    seed: int,
    rate: float,
    *,
    lines: list[LineAddress],
    start_after: float,
    restart_every: float,
    **faults: Any,
) -> None:
    names = list(dict.fromkeys(symbol.upper() for symbol in symbols or _STAND_IN_SYMBOLS))
    check_symbols(names)
    if len(names) > _SYMBOLS_MAX or any(map(is_glob, names)):
        raise ValueError(f"give the symbols to list, up to {_SYMBOLS_MAX:,} of them, and no patterns")
    lines = lines or [LineAddress.parse(text) for text in _STAND_IN_LINES]
    exchange = Exchange(MULTICAST_DIALECTS[venue], OrderFlow(names, seed), rate, LineFaults(**faults), wall_ns())
    exchange.opens_ns += round(start_after * SECOND)
    stop, server = StopFlag(), Server(exchange, lines, listen, FEEDS[venue].login(os.environ))
    log.info("venue listening on %s and sending to %s", server.address, " and ".join(map(str, lines)))
    asyncio.run(server.run(stop, round(restart_every * SECOND)))
    log.info("venue stopped: %s", dict(exchange.counts))
