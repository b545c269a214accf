import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click
from yarl import URL

from bookcast_core.archive.segments import is_archive
from bookcast_core.feed import LOG_BYTES_DEFAULT
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_core.transport.address import HANDLER_DEFAULT
from bookcast_core.transport.listening import SocketListener
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_handler import sim
from bookcast_handler.files.capture import CaptureError
from bookcast_handler.files.packets import is_packet_file
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.publish.node import REQUEST_BYTES_MAX, Adjustable, Handler, Source
from bookcast_handler.publish.symbol_map import read_symbol_map
from bookcast_handler.websocket.live.source import Live, split_symbols
from bookcast_handler.websocket.venues import find_venue
from bookcast_ops.commands.multicast_options import multicast_handler_options, multicast_source, refuse_given
from bookcast_ops.commands.options import FILE, SECONDS, Finite, node_options, speed_option
from bookcast_ops.commands.recording_options import Recording, recording_options
from bookcast_ops.runtime import runner, settings
from bookcast_ops.runtime.runner import new_id


def _url(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    try:
        url = URL(value.strip())
        scheme = {"http": "http", "ws": "http", "https": "https", "wss": "https"}[url.scheme]
        if url.host and not (url.query_string or url.user or url.password):
            return str(url.with_scheme(scheme)).rstrip("/")
    except (KeyError, ValueError):
        pass
    raise click.BadParameter(
        f"{value!r} is not a server's URL with no login or query, such as http://127.0.0.1:7200 or wss://example.com"
    )


@click.command("handler")
@click.argument("venue", required=False)
@click.argument("symbols", nargs=-1, metavar="[SYMBOL]...")
@node_options(HANDLER_DEFAULT)
@click.option("--feed", metavar="NAME", help="The feed's name.  [default: the venue's]")
@click.option("--symbol-map", type=FILE, metavar="FILE", help="Publish symbols under other names.")
@click.option("--endpoint", callback=_url, metavar="URL", help="Live: one server for both the stream and REST.")
@click.option("--stream-url", callback=_url, metavar="URL", help="Live: the WebSocket server.  [default: the venue's]")
@click.option("--rest-url", callback=_url, metavar="URL", help="Live: the REST server.  [default: the venue's]")
@multicast_handler_options
@click.option("--replay", type=FILE, metavar="FILE", help="Play a capture, or an archive.")
@speed_option
@recording_options
@click.option("--start-after", type=SECONDS, default=0, metavar="SECONDS", help="Replay: wait before playing.")
@click.option("--seed", type=int, default=1, help="Sim: which market.")
@click.option(
    "--rate", type=Finite(0.001, 1e6), default=sim.RATE_DEFAULT, help="Sim: updates a second, between bursts."
)
@click.option(
    "--origin",
    type=Finite(0),
    metavar="UNIX_TIME",
    help="Sim: when the market opened. Give a standby the same seed and origin.  [default: now]",
)
@click.option(
    "--close-after", type=SECONDS, metavar="SECONDS", help="Sim: close the market this long after its origin."
)
@click.option(
    "--max-log-bytes", type=click.IntRange(64 << 10), default=LOG_BYTES_DEFAULT, help="For all logs together."
)
def command(
    venue: str | None,
    symbols: tuple[str, ...],
    node: runner.NodeSettings,
    feed: str | None,
    symbol_map: Path | None,
    endpoint: str | None,
    stream_url: str | None,
    rest_url: str | None,
    replay: Path | None,
    speed: float | None,
    start_after: float,
    seed: int,
    rate: float,
    origin: float | None,
    close_after: float | None,
    max_log_bytes: int,
    recording: Recording,
    **multicast: Any,
) -> None:
    """Keep a venue's books and publish them to relays.

    VENUE is binance, binance-usdm, binance-coinm, kraken, coinbase, bybit-spot, bybit-linear or a plug-in's.
    iex and nasdaq are multicast feeds: a SYMBOL may be a pattern, and with none, all are published.
    `sim` is a built-in market. With --replay, the capture names its own venue.
    """
    venue, feed = venue and canonical(venue), feed and canonical(feed)
    if not venue and not replay:
        raise click.UsageError("give a VENUE, such as `sim`, or --replay FILE")
    cleanup = click.get_current_context().with_resource(ExitStack())
    wake_descriptors: list[int] = []
    try:
        archived = replay is not None and is_archive(replay)  # its feed may have any name
        adapter = find_venue(venue, "sim", *FEEDS) if venue and venue not in ("sim", *FEEDS) and not archived else None
        names = read_symbol_map(symbol_map) if symbol_map else None
        source: Source
        start_after_ns = round(start_after * SECOND)
        packets = replay and not (archived or replay.is_dir()) and is_packet_file(replay)
        is_multicast = packets or (venue in FEEDS and not archived)
        if is_multicast:
            source = multicast_source(
                venue, split_symbols(symbols), replay, speed, start_after_ns, wake_descriptors, **multicast
            )
        elif replay:
            source = recording.replay(replay, symbols, speed, start_after_ns)
        elif venue and adapter:
            if not symbols:
                raise click.UsageError(f"give the symbols to follow, in {venue}'s own spelling")
            from bookcast_handler.websocket.live.reader import Reader  # aiohttp takes a third of the time to start

            reader = cleanup.enter_context(closing(Reader()))
            wake_descriptors.append(reader.fileno())
            source = Live(
                venue, adapter, symbols, reader, stream_url=stream_url or endpoint, rest_url=rest_url or endpoint
            )
        else:
            origin_ns, length_ns = (None if each is None else round(each * SECOND) for each in (origin, close_after))
            source = sim.Sim(symbols, seed, rate, time.time_ns, origin_ns, length_ns)
        if not is_multicast:
            refuse_given([*multicast], "is for the multicast venues, iex and nasdaq")
        if replay and venue and venue != source.name:
            raise click.ClickException(f"{replay} is a capture of {source.name}, not of {venue}")
        bars = recording.attach(source, cleanup)
    except (CaptureError, ValueError) as error:
        raise click.ClickException(str(error)) from None

    def build(network: SocketNetwork, listener: SocketListener) -> Handler:
        network.wake_descriptors += wake_descriptors
        try:
            return Handler(
                network, listener, source, new_id(), feed_name=feed, names=names, log_bytes=max_log_bytes, bars=bars
            )
        except ValueError as error:
            raise click.ClickException(str(error)) from None

    def reload_symbols() -> None:
        listed = settings.reread(click.get_current_context(), "symbols")
        if listed and isinstance(source, Adjustable):
            source.set_symbols(listed)

    runner.serve("handler", node, REQUEST_BYTES_MAX, build, reload_symbols)
