"""Connections that are not sessions: they have sent no request, or fetch files, or have yet to say hello."""

from aiohttp import web

from bookcast_core.freshness import SECOND
from bookcast_core.sockets import now_ns
from bookcast_core.wire import CloseReason
from bookcast_relay.gateway.connection import Connection
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.session import Close


class Strangers:
    """The oldest makes room for a newcomer, so that idle connections cannot keep clients out."""

    def __init__(self, limits: GatewayLimits) -> None:
        self._limits = limits
        self._waiting: dict[web.RequestHandler, tuple[int, Connection | None]] = {}  # oldest first

    def renew(self, protocol: web.RequestHandler, connection: Connection | None = None) -> None:
        self.forget(protocol)
        self._waiting[protocol] = now_ns(), connection
        if len(self._waiting) > self._limits.strangers:
            detail = f"{self._limits.strangers:,} connections have yet to say hello (the gateway's --max-strangers)"
            self._close_oldest(Close(CloseReason.BUSY, detail, 250))

    def forget(self, protocol: web.RequestHandler) -> None:
        self._waiting.pop(protocol, None)

    def expire(self) -> None:
        seconds = self._limits.hello_seconds
        while self._waiting and now_ns() - next(iter(self._waiting.values()))[0] > seconds * SECOND:
            detail = f"no hello came within {seconds} s (the gateway's --max-hello-seconds)"
            self._close_oldest(Close(CloseReason.SILENT, detail))

    def _close_oldest(self, close: Close) -> None:
        protocol = next(iter(self._waiting))
        _, connection = self._waiting.pop(protocol)
        if connection:
            connection.end(close)
        elif protocol.transport:
            protocol.transport.abort()
