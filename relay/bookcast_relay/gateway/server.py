"""The gateway: a relay's turns and a web server, on one event loop."""

import asyncio
import gc
import ipaddress
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from aiohttp import web
from aiohttp.http import HttpProcessingError
from yarl import URL

from bookcast_core.address import Address
from bookcast_core.credentials import BadFile, read_text
from bookcast_core.freshness import MS, SECOND
from bookcast_core.listening import Door, ListenError, resolve
from bookcast_core.sockets import Socket, SocketNetwork, now_ns
from bookcast_core.wire import CloseReason
from bookcast_relay.gateway.control import Control
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.gateway.listener import WebListener
from bookcast_relay.gateway.origins import Origins
from bookcast_relay.gateway.site import Site, Survey
from bookcast_relay.gateway.strangers import Strangers
from bookcast_relay.node import Relay
from bookcast_relay.session import Close

_TICK_NS: Final = 100 * MS
_SPELL_NS: Final = 30 * MS  # well inside what a window allows for the delay of an acknowledgement
_CLOSES_PER_COLLECTION: Final = 10_000
_BACKLOG: Final = 4096
_GONE: Final = (CloseReason.CLIENT_CLOSED, CloseReason.DISCONNECTED)


@dataclass(frozen=True)
class Front:
    """What a gateway has beyond a node's `Door`."""

    control: Address | None = None  # None for the next port up
    tls_cert: Path | None = None
    tls_key: Path | None = None
    origins: Sequence[URL] = ()


class Gateway:
    def __init__(
        self, door: Door, front: Front, upstreams: Sequence[Address], node_id: str, limits: GatewayLimits
    ) -> None:
        self.bound = door.listen
        self._door = door
        self._front = front
        self._limits = limits
        self._host = resolve(door.listen).host
        self._tls = _load_tls(front)
        if not (door.insecure or ipaddress.ip_address(self._host).is_loopback or (door.key and self._tls)):
            raise ListenError(
                f"will not listen on {door.listen} without both tokens and TLS, as anyone who reaches it could read it:"
                " give --key and --grants (see `bookcast keys`) with --tls-cert and --tls-key, or --insecure"
            )
        if front.control is None and door.listen.port == 65535:
            raise ListenError("there is no port above 65535 to be the control port: give --control")
        self.network = SocketNetwork()
        next_up = door.listen._replace(port=door.listen.port and door.listen.port + 1)
        self.control = Control(self.network, replace(door, listen=front.control or next_up))
        self._listener = WebListener(self.control, limits)
        self._strangers = Strangers(limits)
        self.relay = Relay(self.network, self._listener, upstreams, node_id, limits)
        self._watched: dict[Socket, int] = {}
        self._tick_ns = self._closes = 0

    @property
    def url(self) -> str:
        everywhere = ipaddress.ip_address(self._host).is_unspecified
        address = self.bound._replace(host=socket.gethostname()) if everywhere else self.bound
        return f"{'https' if self._tls else 'http'}://{address}/"

    @asynccontextmanager
    async def serving(self, survey: Survey) -> AsyncIterator[None]:
        door, limits = self._door, self._limits
        names = [door.listen.host, self.control.address.host]
        origins = Origins(self._front.origins, names, secured=self.control.gate is not None)
        site = Site(self._listener, self._strangers, origins, survey, limits)
        self._listener.more_facts = lambda: {
            "role": "gateway",
            "url": self.url,
            "origins_refused": site.origins_refused,
        }
        runner = web.AppRunner(site.application, access_log=None, logger=_Discreet("http"), shutdown_timeout=0.1)
        await runner.setup()

        def accept() -> web.RequestHandler:
            assert runner.server
            protocol = runner.server()
            self._strangers.renew(protocol)
            return protocol

        try:
            server = await asyncio.get_running_loop().create_server(
                accept,
                self._host,
                door.listen.port,
                backlog=_BACKLOG,
                ssl=self._tls,
                ssl_handshake_timeout=limits.hello_seconds if self._tls else None,
            )
        except OSError as error:
            raise ListenError(f"cannot listen on {door.listen}: {os.strerror(error.errno or 0).lower()}") from None
        self.bound = door.listen._replace(port=server.sockets[0].getsockname()[1])
        with closing(server):
            yield
        self._watch([])
        for connection in self._listener.connections.values():
            connection.end(Close(CloseReason.DRAINING, "the gateway is stopping"))
        await self._write()
        await site.finish()
        await runner.cleanup()

    def reload_tls(self) -> None:
        """For connections from now on. Raises `BadFile`, and keeps the old certificate, if the new one is bad."""
        if self._tls and self._front.tls_cert and _load_tls(self._front):
            self._tls.load_cert_chain(self._front.tls_cert, self._front.tls_key)

    async def turn(self) -> None:
        """The relay's turns and their writes, and then the wait for more to do.

        While it has work left it keeps the event loop for a spell, so that a round of views is out before the
        acknowledgements of its first part are read.
        """
        traffic, loop = self._listener.traffic, asyncio.get_running_loop()
        traffic.arrived.clear()
        if now_ns() >= self._tick_ns:
            self._tick(now_ns())
        until_ns = now_ns() + _SPELL_NS
        while True:
            wake_ns = self.relay.turn()
            await self._write()
            if self.relay.finished or not wake_ns <= now_ns() < until_ns:
                break
        self._watch([*self.network.watched])
        if traffic.requests or traffic.endings or wake_ns <= now_ns() or self.network.descriptors() is None:
            await asyncio.sleep(0)
        else:
            timer = loop.call_later((wake_ns - now_ns()) / SECOND, traffic.arrived.set)
            await traffic.arrived.wait()
            timer.cancel()

    def _tick(self, tick_ns: int) -> None:
        self._tick_ns = tick_ns + _TICK_NS
        self._strangers.expire()
        # asyncio and aiohttp leave cycles, and a node never collects unasked.
        if self._closes >= _CLOSES_PER_COLLECTION:
            self._closes = 0
            gc.collect()
        for connection in self._listener.connections.values():
            if connection.form and not connection.ended:
                connection.form.tick(tick_ns)

    async def _write(self) -> None:
        """It never gives way to the event loop."""
        sessions, traffic = self.relay.sessions, self._listener.traffic
        while traffic.endings:
            connection, close = traffic.endings.popitem()
            if connection.peer in sessions.by_peer or not (connection.told or close.reason in _GONE):
                sessions.close(connection.peer, close, now_ns())
            del self._listener.connections[connection.peer]
            connection.form, self._closes = None, self._closes + 1  # so that its session is freed at once
            connection.released.set()
        frames, traffic.frames = traffic.frames, []
        for connection, frame in frames:
            await connection.write(frame)

    def _watch(self, sockets: list[Socket]) -> None:
        """Before the event loop runs again, and can give a closed socket's descriptor to a client."""
        if sockets != [*self._watched]:
            loop = asyncio.get_running_loop()
            for descriptor in self._watched.values():
                loop.remove_reader(descriptor)
            self._watched = {each: each.fileno() for each in sockets}
            for descriptor in self._watched.values():
                loop.add_reader(descriptor, self._listener.traffic.arrived.set)


class _Discreet(logging.Logger):
    """What aiohttp would log of a client's bad request quotes it, and it may hold a token."""

    def handle(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if record.levelno >= logging.ERROR and not isinstance(error, HttpProcessingError | ConnectionError):
            logging.getLogger("bookcast.gateway").error("a request failed", exc_info=error)


def _load_tls(front: Front) -> ssl.SSLContext | None:
    if front.tls_cert is None:
        if front.tls_key:
            raise BadFile("--tls-key needs --tls-cert")
        return None
    files = [path for path in (front.tls_cert, front.tls_key) if path]
    for path in files:
        read_text(path)  # OpenSSL does not say which file it cannot read
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(front.tls_cert, front.tls_key, password="")
    except OSError:
        names = " and ".join(map(str, files))
        raise BadFile(f"{names} must hold a certificate and its own private key, in PEM, with no password") from None
    return context
