"""The gateway: a relay's turns and a web server, on one event loop."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final

from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from bookcast_core.auth.credentials import BadFile, read_text
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.wire import CloseReason
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig, ListenError, resolve
from bookcast_core.transport.sockets import Socket, SocketNetwork, now_ns
from bookcast_relay.gateway.acceptor import Acceptor
from bookcast_relay.gateway.connection import OUR_BUG, Connection
from bookcast_relay.gateway.control import Control
from bookcast_relay.gateway.json.form import JsonForm
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.gateway.listener import WebListener
from bookcast_relay.gateway.origins import Origins
from bookcast_relay.gateway.pending import PendingConnections
from bookcast_relay.gateway.site import Site, Survey
from bookcast_relay.node import Relay
from bookcast_relay.session.close import Close

_TICK_NS: Final = 100 * MS
_SENDING_NS: Final = 4 * MS  # Writing the messages and reading their acknowledgements takes four times as long again.
_SPELL_NS: Final = 15 * MS  # This is well within the delay that a window allows an acknowledgement.
_CHORES_NS: Final = 5 * MS  # After each turn of the relay, closing connections and translating each get this long.
_CLOSES_PER_COLLECTION: Final = 50_000
_BACKLOG: Final = 4096
_GONE: Final = (CloseReason.CLIENT_CLOSED, CloseReason.DISCONNECTED)

log = logging.getLogger("bookcast.gateway")


@dataclass(frozen=True)
class WebConfig:
    """What a gateway has beyond a node's `ListenConfig`."""

    control: Address | None = None  # None means the port above the WebSocket's.
    tls_cert: Path | None = None
    tls_key: Path | None = None
    origins: Sequence[URL] = ()


class Gateway:
    def __init__(
        self,
        config: ListenConfig,
        web_config: WebConfig,
        upstreams: Sequence[Address],
        node_id: str,
        limits: GatewayLimits,
    ) -> None:
        self._config = config
        self._web = web_config
        self._limits = limits
        self._host = resolve(config.listen).host
        self._tls = _load_tls(web_config)
        if not (config.insecure or ipaddress.ip_address(self._host).is_loopback or (config.key and self._tls)):
            raise ListenError(
                f"will not listen on {config.listen} without both tokens and TLS, as anyone who reaches it could read"
                " it: give --key and --grants (see `bookcast keys`) with --tls-cert and --tls-key, or --insecure"
            )
        if web_config.control is None and config.listen.port == 65535:
            raise ListenError("there is no port above 65535 to be the control port: give --control")
        self.network = SocketNetwork()
        next_up = config.listen._replace(port=config.listen.port and config.listen.port + 1)
        with ExitStack() as unless_started:
            self._socket = unless_started.enter_context(self._listen())
            self.control = Control(self.network, replace(config, listen=web_config.control or next_up))
            unless_started.pop_all()
        self.bound = config.listen._replace(port=self._socket.getsockname()[1])
        self._listener = WebListener(self.control, limits)
        self._pending = PendingConnections(limits, now_ns)
        self.relay = Relay(self.network, self._listener, upstreams, node_id, limits, _SENDING_NS, self._public())
        self._watched: dict[Socket, int] = {}
        self._tick_ns = self._closes = 0

    @property
    def url(self) -> str:
        everywhere = ipaddress.ip_address(self._host).is_unspecified
        address = self.bound._replace(host=socket.gethostname()) if everywhere else self.bound
        return f"{'https' if self._tls else 'http'}://{address}/"

    @asynccontextmanager
    async def serving(self, survey: Survey) -> AsyncIterator[None]:
        config, limits = self._config, self._limits
        names = [config.listen.host, self.control.address.host]
        origins = Origins(self._web.origins, names, secured=self.control.authenticator is not None)
        site = Site(self._listener, self._pending, origins, survey, limits)
        self._listener.more_facts = lambda: {"url": self.url, "origins_refused": site.origins_refused}
        asyncio.get_running_loop().set_exception_handler(self._on_stray_error)
        runner = web.AppRunner(site.application, access_log=None, logger=_Discreet(self._refuse), shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server
        with self._socket as listening:
            acceptor = Acceptor(runner.server, self._tls, self._pending, self._refuse)
            accepting = asyncio.create_task(acceptor.run(listening))
            try:
                yield
            finally:
                accepting.cancel()
                with suppress(asyncio.CancelledError):
                    await accepting
        self._watch([])
        traffic = self._listener.traffic
        for connection in self._listener.connections.values():
            connection.end(Close(CloseReason.DRAINING, "the gateway is stopping"))
        while traffic.endings or traffic.busy:
            await self._write()
        await site.finish()
        await runner.cleanup()

    def reload_tls(self) -> None:
        """Loads the certificate for new connections. If it is bad, this raises `BadFile` and keeps the old one."""
        if self._tls and self._web.tls_cert and _load_tls(self._web):
            self._tls.load_cert_chain(self._web.tls_cert, self._web.tls_key)

    async def turn(self, unread_since_ns: int | None = None) -> None:
        """The relay's turns and their writes, and then the wait for more to do.

        While it has work left it keeps the event loop for a spell, so that a round of views is out before the
        acknowledgements of its first part are read. Those that wait in unread sockets are not held against sessions.
        """
        traffic, loop = self._listener.traffic, asyncio.get_running_loop()
        traffic.arrived.clear()
        if now_ns() >= self._tick_ns:
            self._tick(now_ns())
        ended_ns = now_ns()
        until_ns = ended_ns + _SPELL_NS
        while True:
            wake_ns = self.relay.turn(unread_since_ns)
            await self._write()
            began_ns, ended_ns = ended_ns, now_ns()
            if self.relay.finished or wake_ns > ended_ns or ended_ns + (ended_ns - began_ns) > until_ns:
                break
        self._watch([*self.network.watched])
        waiting = traffic.requests or traffic.endings or traffic.busy
        if waiting or wake_ns <= now_ns() or self.network.descriptors() is None:
            await asyncio.sleep(0)
        else:
            timer = loop.call_later((wake_ns - now_ns()) / SECOND, traffic.arrived.set)
            await traffic.arrived.wait()
            timer.cancel()

    def _public(self) -> Address:
        """The address for clients. A wildcard or loopback host is replaced with the host that is advertised."""
        host = ipaddress.ip_address(self._host)
        vague = host.is_unspecified or host.is_loopback
        return self.bound._replace(host=self.control.address.host) if vague else self.bound

    def _listen(self) -> socket.socket:
        listen, family = self._config.listen, socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            return socket.create_server((self._host, listen.port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise ListenError(f"cannot listen on {listen}: {os.strerror(error.errno or 0).lower()}") from None

    def _refuse(self, close: Close) -> None:
        """Counts and logs the end of a connection that is no WebSocket."""
        self.relay.sessions.close(b"", close, now_ns())

    def _on_stray_error(self, _: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """Logs an error of a task or a transport. The rest of its context is left out, as it may quote a token."""
        log.error("%s", context["message"], exc_info=context.get("exception"))
        self._refuse(Close(CloseReason.INTERNAL_ERROR, OUR_BUG))

    def _tick(self, tick_ns: int) -> None:
        self._tick_ns = tick_ns + _TICK_NS
        self._pending.expire()
        # asyncio leaves each closed transport in a small cycle, and a node never makes a full pass unasked.
        if self._closes >= _CLOSES_PER_COLLECTION:
            self._closes = 0
            gc.collect()
        for connection in self._listener.connections.values():
            if isinstance(connection.form, JsonForm) and not connection.ended:  # The binary form has no timers.
                connection.run(connection.form.tick, tick_ns)

    async def _write(self) -> None:
        """Closes ended connections, runs the forms' work and writes their frames. It never yields to the event loop."""
        sessions, traffic = self.relay.sessions, self._listener.traffic
        until_ns = now_ns() + _CHORES_NS
        while traffic.endings and now_ns() < until_ns:
            connection = next(iter(traffic.endings))
            close = traffic.endings.pop(connection)
            if connection.peer in sessions.by_peer or not (connection.told or close.reason in _GONE):
                sessions.close(connection.peer, close, now_ns())
            del self._listener.connections[connection.peer]
            self._release_if_done(connection)
        until_ns = now_ns() + _CHORES_NS
        while traffic.busy and now_ns() < until_ns:
            connection = next(iter(traffic.busy))
            del traffic.busy[connection]
            if connection.form:
                connection.run(connection.form.work, now_ns())
            self._release_if_done(connection)
        frames, traffic.frames = traffic.frames, []
        for connection, frame in frames:
            await connection.write(frame)

    def _release_if_done(self, connection: Connection) -> None:
        if connection.peer not in self._listener.connections and connection not in self._listener.traffic.busy:
            connection.form, self._closes = None, self._closes + 1  # Dropping the form frees its session at once.
            connection.released.set()

    def _watch(self, sockets: list[Socket]) -> None:
        """Call this before the event loop runs again, as that may give a closed socket's descriptor to a client."""
        if sockets != [*self._watched]:
            loop = asyncio.get_running_loop()
            for descriptor in self._watched.values():
                loop.remove_reader(descriptor)
            self._watched = {each: each.fileno() for each in sockets}
            for descriptor in self._watched.values():
                loop.add_reader(descriptor, self._listener.traffic.arrived.set)


class _Discreet(logging.Logger):
    """Replaces aiohttp's logger, which would quote a client's bad request, and with it perhaps a token."""

    def __init__(self, refuse: Callable[[Close], None]) -> None:
        super().__init__("http")
        self._refuse = refuse

    def handle(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            self._refuse(Close(CloseReason.PROTOCOL_ERROR, f"a request is not HTTP ({type(error).__name__})"))
        elif record.levelno >= logging.ERROR and not isinstance(error, ConnectionError | ssl.SSLError):
            log.error("a request failed", exc_info=error)
            self._refuse(Close(CloseReason.INTERNAL_ERROR, OUR_BUG))


def _load_tls(web_config: WebConfig) -> ssl.SSLContext | None:
    if web_config.tls_cert is None:
        if web_config.tls_key:
            raise BadFile("--tls-key needs --tls-cert")
        return None
    files = [path for path in (web_config.tls_cert, web_config.tls_key) if path]
    for path in files:
        read_text(path)  # OpenSSL would not say which file it cannot read.
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.num_tickets = 0  # A client that reads in one thread can lose the request that it writes as a ticket comes.
    try:
        context.load_cert_chain(web_config.tls_cert, web_config.tls_key, password="")
    except OSError:
        names = " and ".join(map(str, files))
        raise BadFile(f"{names} must hold a certificate and its own private key, in PEM, with no password") from None
    return context
