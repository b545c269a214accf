"""Connections that are not sessions: they have sent no request, or fetch files, or have yet to say hello."""

from collections.abc import Callable
from itertools import islice
from typing import Final

from aiohttp import web

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.wire import CloseReason
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.session.close import Close

_EXPIRIES_PER_TICK: Final = 256


class PendingConnections:
    """The oldest makes room for a newcomer, so that idle connections cannot keep clients out."""

    def __init__(self, limits: GatewayLimits, clock: Callable[[], int]) -> None:
        self.seconds = limits.hello_seconds
        self._most = limits.strangers
        self._clock = clock
        self._waiting: dict[web.RequestHandler, tuple[int, Callable[[Close], None]]] = {}  # oldest first

    def renew(self, protocol: web.RequestHandler, end: Callable[[Close], None]) -> None:
        """`end` closes the connection, at the stage that it has now reached."""
        self.forget(protocol)
        self._waiting[protocol] = self._clock(), end
        if len(self._waiting) > self._most:
            detail = f"{self._most:,} connections have yet to say hello (the gateway's --max-strangers)"
            self._end(next(iter(self._waiting)), Close(CloseReason.BUSY, detail, 250))

    def forget(self, protocol: web.RequestHandler) -> bool:
        """Returns True if the connection was still pending."""
        return self._waiting.pop(protocol, None) is not None

    def expire(self) -> None:
        detail = f"no hello came within {self.seconds} s (the gateway's --max-hello-seconds)"
        cutoff_ns = self._clock() - self.seconds * SECOND
        for protocol, (since_ns, _) in list(islice(self._waiting.items(), _EXPIRIES_PER_TICK)):
            if since_ns < cutoff_ns:
                self._end(protocol, Close(CloseReason.SILENT, detail))

    def _end(self, protocol: web.RequestHandler, close: Close) -> None:
        _, end = self._waiting.pop(protocol)
        end(close)
