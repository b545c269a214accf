"""The stand-in venue on real sockets."""

import asyncio
import logging
from contextlib import suppress
from ssl import SSLContext

from aiohttp import WSCloseCode, WSMsgType, web

from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenError
from bookcast_ops.runtime.runner import StopFlag, wall_ns
from bookcast_ops.standin.websocket.dialect import Peer
from bookcast_ops.standin.websocket.exchange import Exchange

log = logging.getLogger("bookcast.venue")


class Server:
    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._stepped = asyncio.Condition()
        self._runner = web.ServerRunner(web.Server(self._handle, access_log=None), shutdown_timeout=0.1)

    async def start(self, listen: Address, tls: SSLContext | None = None) -> Address:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, listen.host.replace("*", "0.0.0.0"), listen.port, ssl_context=tls).start()
        except OSError as error:
            raise ListenError(f"cannot listen on {listen}: {error.strerror}") from None
        return listen._replace(port=self._runner.addresses[0][1])

    async def step(self) -> None:
        wake_ns = self._exchange.step(wall_ns())
        async with self._stepped:
            self._stepped.notify_all()
        await asyncio.sleep(max(0, wake_ns - wall_ns()) / SECOND)

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange, socket = self._exchange, web.WebSocketResponse(max_msg_size=64 << 10, timeout=1, autoping=False)
        if not socket.can_prepare(request):
            status, body, retry_after = exchange.get(request.path, request.query, wall_ns())
            headers = {"Retry-After": str(retry_after)} if retry_after else {}
            return web.json_response(text=body, status=status, headers=headers)
        peer = exchange.connect(request.path, request.query, wall_ns())
        if peer is None:
            return web.Response(status=404)
        try:
            await socket.prepare(request)
            writer = asyncio.create_task(self._write(socket, peer))
            async for message in socket:
                if message.type is WSMsgType.TEXT:
                    exchange.hear(peer, message.data, wall_ns())
                elif message.type is WSMsgType.PING and not exchange.is_stalled(peer, wall_ns()):
                    with suppress(ConnectionError):
                        await socket.pong(message.data)
        finally:
            exchange.close(peer, "the client left")
        await writer
        return socket

    async def _write(self, socket: web.WebSocketResponse, peer: Peer) -> None:
        with suppress(ConnectionError):
            while not peer.closed:
                while frame := self._exchange.take(peer, wall_ns()):
                    await socket.send_str(frame)
                async with self._stepped:
                    await self._stepped.wait()
            log.info("a connection has ended: %s", peer.closed)
            await socket.close(code=WSCloseCode.GOING_AWAY, message=peer.closed.encode("ascii", "replace")[:120])


async def serve(exchange: Exchange, listen: Address) -> None:
    stop, server = StopFlag(), Server(exchange)
    log.info("venue listening on %s with %s", await server.start(listen), ", ".join(exchange.products)[:500])
    while not stop.count:
        await server.step()
    await server.stop()
    log.info("venue stopped: %s", dict(exchange.counts))
