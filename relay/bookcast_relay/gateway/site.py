"""What a gateway serves over HTTP: the stream, the page, the tree and a token's rights."""

import asyncio
import json
import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Final

from aiohttp import WebSocketError, WSCloseCode, WSMsgType, hdrs, web
from aiohttp.typedefs import Handler

from bookcast_core.auth.grants import Grant
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.wire import CloseReason
from bookcast_core.transport.sockets import now_ns
from bookcast_relay.gateway.connection import GOODBYE_SECONDS, Connection
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.gateway.listener import WebListener
from bookcast_relay.gateway.origins import Origins
from bookcast_relay.gateway.pending import PendingConnections
from bookcast_relay.session.close import Close, over_limit

STATIC: Final = Path(__file__).with_name("static")

_SURVEY_NS: Final = SECOND
_READ_AHEAD_BYTES: Final = 16 << 10
_FRAME_COST_BYTES: Final = 512  # A frame counts for at least this much, since even a small one takes work.
_TYPES: Final = {
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".svg": "image/svg+xml",
}
_HEADERS: Final = {
    "Content-Security-Policy": (
        "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; object-src 'none';"
        " base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Server": "bookcast",
}

Survey = Callable[[], dict[str, Any]]

log = logging.getLogger("bookcast.gateway")


class _Socket(web.WebSocketResponse):
    async def close(self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True) -> bool:
        """aiohttp would hang up on too large a message before the client has been told the limit."""
        return code != WSCloseCode.MESSAGE_TOO_BIG and await super().close(code=code, message=message, drain=drain)


@dataclass(eq=False, repr=False)
class Site:
    _listener: WebListener
    _pending: PendingConnections
    _origins: Origins
    _survey: Survey  # It may block, so it is called on another thread.
    _limits: GatewayLimits
    origins_refused: int = 0

    def __post_init__(self) -> None:
        self._files = {path.relative_to(STATIC).as_posix(): path for path in STATIC.rglob("*") if path.is_file()}
        self._tree: asyncio.Future[str] | None = None
        self._tree_ns = 0
        self._streams: set[asyncio.Task[None]] = set()
        self.application = web.Application(middlewares=[self._guard])
        self.application.on_response_prepare.append(_add_headers)
        self.application.router.add_get("/", self._file)
        self.application.router.add_get("/static/{name:.+}", self._file)
        self.application.router.add_get("/stream", self._stream)
        self.application.router.add_get("/access", self._show_access)
        self.application.router.add_get("/tree", self._show_tree)

    async def finish(self) -> None:
        """Wait for the goodbyes to be said."""
        if self._streams:
            await asyncio.wait(self._streams, timeout=GOODBYE_SECONDS)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        self._pending.renew(request.protocol, partial(_abort, request.protocol))
        origin = request.headers.get(hdrs.ORIGIN)
        if refusal := self._origins.refusal(request.scheme, request.headers.get(hdrs.HOST, "localhost"), origin):
            self.origins_refused += 1
            if self.origins_refused.bit_count() == 1:  # Logging only at powers of two keeps a flood out of the log.
                log.warning("refused a request: %s (%d so far)", refusal, self.origins_refused)
            return _error(403, refusal)
        try:
            response = await handler(request)
        except Close as refused:
            response = _error(401, str(refused), {hdrs.WWW_AUTHENTICATE: "Bearer"})
        if origin and not response.prepared:  # This lets a page on another allowed site import the client.
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
        return response

    async def _file(self, request: web.Request) -> web.StreamResponse:
        path = self._files.get(request.match_info.get("name", "index.html"))
        if path is None:
            return _error(404, "there is no such file")
        kind = _TYPES.get(path.suffix, "text/plain; charset=utf-8")
        return web.FileResponse(path, headers={hdrs.CONTENT_TYPE: kind, hdrs.CACHE_CONTROL: "no-cache"})

    def _grant(self, request: web.Request) -> Grant:
        scheme, _, token = request.headers.get(hdrs.AUTHORIZATION, "").partition(" ")
        return self._listener.admit(token if scheme.lower() == "bearer" else None)

    async def _show_access(self, request: web.Request) -> web.StreamResponse:
        grant = self._grant(request)
        return web.json_response({"name": grant.name, "instruments": grant.instruments, "admin": grant.admin})

    async def _show_tree(self, request: web.Request) -> web.StreamResponse:
        grant = self._grant(request)
        if not grant.admin:
            return _error(403, f"{grant.name} lacks the admin right: `bookcast keys grant {grant.name} --admin`")
        if self._tree is None or (self._tree.done() and now_ns() - self._tree_ns > _SURVEY_NS):
            self._tree = asyncio.create_task(asyncio.to_thread(lambda: json.dumps(self._survey())))
            self._tree_ns = now_ns()
        return web.json_response(text=await asyncio.shield(self._tree))

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        socket = _Socket(
            timeout=GOODBYE_SECONDS,
            autoping=False,  # We answer pings ourselves, so that they count towards the request rate.
            compress=False,  # Compression would run once for each session.
            max_msg_size=self._limits.request_bytes + 1,
            writer_limit=sys.maxsize,  # A write must never wait.
        )
        transport = request.transport
        if transport is None or not socket.can_prepare(request):
            return _error(400, "/stream is a WebSocket")
        await socket.prepare(request)
        connection = self._listener.connect(socket, transport)
        self._pending.renew(request.protocol, connection.end)
        self._streams.add(request.task)
        request.task.add_done_callback(self._streams.discard)
        reader = asyncio.create_task(self._read(connection, request.protocol))
        await connection.released.wait()
        reader.cancel()
        with suppress(asyncio.CancelledError):
            await reader
        await connection.hang_up()
        self._pending.forget(request.protocol)
        return socket

    async def _read(self, connection: Connection, protocol: web.RequestHandler) -> None:
        try:
            await self._read_frames(connection, protocol)
        except Exception as error:
            connection.fail(error)
        connection.lose()

    async def _read_frames(self, connection: Connection, protocol: web.RequestHandler) -> None:
        socket, on_frame, read_bytes = connection.socket, self._listener.on_frame, 0
        while True:
            opcode, data, _ = await socket.receive()
            if opcode is WSMsgType.CLOSE:
                connection.end(Close(CloseReason.CLIENT_CLOSED, "the client said goodbye"))
            elif isinstance(data, WebSocketError):
                connection.end(self._refusal(data))
            if not isinstance(data, bytes | bytearray | str):
                return
            if not connection.ended:
                greeting, frame = connection.form is None, data.encode() if isinstance(data, str) else bytes(data)
                on_frame(connection, opcode, frame)
                if greeting and connection.form:
                    self._pending.forget(protocol)
                if opcode is WSMsgType.PING:
                    await socket.pong(frame)
                read_bytes += max(len(frame), _FRAME_COST_BYTES)
                if read_bytes > _READ_AHEAD_BYTES:  # The rest waits in the socket, which holds the client back.
                    read_bytes = 0
                    await asyncio.sleep(0)
                    while connection.has_backlog:
                        await asyncio.sleep(0)

    def _refusal(self, error: WebSocketError) -> Close:
        if error.code != WSCloseCode.MESSAGE_TOO_BIG:
            return Close(CloseReason.PROTOCOL_ERROR, f"a WebSocket frame is malformed: {error}")
        most = self._limits.request_bytes
        return over_limit(f"a message may have {most:,} bytes (the gateway's --max-request-bytes)")


def _abort(protocol: web.RequestHandler, _: Close) -> None:
    """Drops an idle HTTP connection. Browsers keep theirs open, so this is routine and is not counted."""
    if protocol.transport:
        protocol.transport.abort()


def _error(status: int, text: str, headers: dict[Any, str] | None = None) -> web.Response:
    return web.json_response({"error": text}, status=status, headers=headers)


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault(hdrs.CACHE_CONTROL, "no-store")
    response.headers[hdrs.VARY] = hdrs.ORIGIN
