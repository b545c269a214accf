import asyncio
import gc
import logging
import signal
from contextlib import ExitStack, closing
from pathlib import Path

import click
from yarl import URL

from bookcast_core.auth.credentials import BadFile
from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import GATEWAY_DEFAULT, Address
from bookcast_core.transport.sockets import SocketNetwork, flush_and_close_all
from bookcast_ops.commands.options import ADDRESS, FILE, limit_options, node_options, upstream_option
from bookcast_ops.monitor import tree
from bookcast_ops.monitor.metrics import Exporter
from bookcast_ops.monitor.problems import overview
from bookcast_ops.runtime import runner
from bookcast_ops.runtime.runner import TimedSelector
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.gateway.origins import parse_origin
from bookcast_relay.gateway.server import Gateway, WebConfig

_LOOPBACKS = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}

log = logging.getLogger("bookcast")


@click.command("gateway")
@upstream_option(required=True)
@node_options(GATEWAY_DEFAULT, stream=False)
@click.option("--control", type=ADDRESS, help="Where top, check and drain reach it.  [default: the next port up]")
@click.option("--tls-cert", type=FILE, metavar="FILE", help="A certificate chain, in PEM. Reloaded on SIGHUP.")
@click.option("--tls-key", type=FILE, metavar="FILE", help="Its private key, unless the same file holds it.")
@click.option(
    "--allow-origin",
    "origins",
    type=parse_origin,
    multiple=True,
    metavar="ORIGIN",
    help="Another site whose pages may connect, such as https://desk.example.com.",
)
def command(
    upstreams: tuple[Address, ...],
    node: runner.NodeSettings,
    control: Address | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    origins: tuple[URL, ...],
    **limits: int,
) -> None:
    """Follow feeds and serve them over WebSockets, with a live depth page."""
    stop = runner.StopFlag()
    runner.raise_descriptor_limit()
    runner.tune_process()
    web_config, addresses = WebConfig(control, tls_cert, tls_key, origins), list(dict.fromkeys(upstreams))
    with ExitStack() as stack:
        stack.callback(flush_and_close_all)
        gateway = Gateway(node.listen_config, web_config, addresses, runner.new_id(), GatewayLimits(**limits))
        stack.enter_context(closing(gateway.control))
        selector = TimedSelector(runner.report_vitals(gateway.control))
        exporter = stack.enter_context(closing(Exporter(node.metrics))) if node.metrics else None
        with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as loop:
            loop.run(_serve(gateway, selector, exporter, stop))
    log.info("gateway stopped")


command.params += limit_options(GatewayLimits)


async def _serve(gateway: Gateway, sockets: TimedSelector, exporter: Exporter | None, stop: runner.StopFlag) -> None:
    relay, control = gateway.relay, gateway.control.bound
    itself = control._replace(host=_LOOPBACKS.get(control.host, control.host))
    surveyor = tree.Surveyor(SocketNetwork(gateway.network.credentials), [itself], round(tree.TIMEOUT_SECONDS * SECOND))
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, gateway)
    async with gateway.serving(lambda: overview(surveyor.survey(tree.SESSIONS_SHOWN))):
        log.info("gateway listening on %s (%s, control port %d)", gateway.bound, gateway.url, control.port)
        gc.freeze()
        while not relay.finished and stop.count < 2:  # a second signal cuts the drain short
            if stop.count:
                relay.stop()
            await gateway.turn(sockets.behind_since_ns)
            if exporter:
                exporter.refresh(relay)


def _reload(gateway: Gateway) -> None:
    if gateway.control.authenticator:
        gateway.control.authenticator.reload_soon()
    try:
        gateway.reload_tls()
    except BadFile as error:
        log.error("the certificate was not reloaded, and the old one stands: %s", error)
