"""Takes new TCP connections through their TLS handshakes, and hands them to the web server.

asyncio's own server takes thousands in one pass of the event loop, gives no way to close one in mid-handshake, and
does not say when a handshake fails.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

from aiohttp import web

from bookcast_core.protocol.wire import CloseReason
from bookcast_relay.gateway.connection import GOODBYE_SECONDS
from bookcast_relay.gateway.pending import PendingConnections
from bookcast_relay.session.close import Close

_ACCEPTS_PER_PASS: Final = 16  # This is small because a TLS handshake takes about a millisecond.
_RETRY_SECONDS: Final = 0.1


@dataclass(eq=False, repr=False)
class Acceptor:
    _new_protocol: Callable[[], web.RequestHandler]
    _tls: ssl.SSLContext | None
    _pending: PendingConnections
    _refuse: Callable[[Close], None]  # It counts and logs the end of a connection that never became a session.

    def __post_init__(self) -> None:
        self._openings: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly
        # `PendingConnections` ends a slow handshake, so asyncio's own limit must be the later one.
        timeouts = {"ssl_handshake_timeout": 2 * self._pending.seconds, "ssl_shutdown_timeout": GOODBYE_SECONDS}
        self._tls_options: dict[str, Any] = {"ssl": self._tls, **timeouts} if self._tls else {}

    async def run(self, listening: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listening.setblocking(False)
        while True:
            try:
                for _ in range(_ACCEPTS_PER_PASS):
                    self._take((await loop.sock_accept(listening))[0])
                await asyncio.sleep(0)
            except OSError as error:  # The usual cause is that the process has no descriptor left.
                self._refuse(Close(CloseReason.BUSY, f"a connection could not be accepted: {error.strerror}"))
                await asyncio.sleep(_RETRY_SECONDS)

    def _take(self, client: socket.socket) -> None:
        protocol = self._new_protocol()
        self._pending.renew(protocol, partial(self._drop, client))
        opening = asyncio.create_task(self._open(client, protocol))
        self._openings.add(opening)
        opening.add_done_callback(self._openings.discard)

    async def _open(self, client: socket.socket, protocol: web.RequestHandler) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, client, **self._tls_options)
        except OSError as error:
            if self._pending.forget(protocol):  # Otherwise we dropped it ourselves, and have already counted it.
                if isinstance(error, ssl.SSLError):
                    self._refuse(Close(CloseReason.PROTOCOL_ERROR, f"the TLS handshake failed: {error.reason}"))
                else:
                    self._refuse(Close(CloseReason.DISCONNECTED, "the connection was lost as it opened"))
            error.__traceback__ = None  # This breaks a cycle with asyncio's future, which holds the TLS buffers.

    def _drop(self, client: socket.socket, close: Close) -> None:
        with suppress(OSError):  # The client may have gone already.
            client.shutdown(socket.SHUT_RDWR)
            self._refuse(close)
