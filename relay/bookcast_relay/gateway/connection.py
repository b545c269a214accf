"""One client's WebSocket."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final

from aiohttp import WSCloseCode, WSMsgType, web

from bookcast_core.freshness import SECOND
from bookcast_core.wire import CloseReason
from bookcast_relay.gateway.forms import Form
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.session import Close

GOODBYE_SECONDS: Final = 2

_BURST_SECONDS: Final = 10
_BYTES_PER_REQUEST: Final = 4096
_CLOSE_TEXT_BYTES_MAX: Final = 123
_CODES: Final[dict[str, WSCloseCode]] = {
    CloseReason.CLIENT_CLOSED: WSCloseCode.OK,
    CloseReason.DRAINING: WSCloseCode.GOING_AWAY,
    CloseReason.BUSY: WSCloseCode.TRY_AGAIN_LATER,
}


@dataclass(slots=True)
class Traffic:
    """What waits between the sockets and the relay's turns."""

    requests: deque[tuple["Connection", bytes]] = field(default_factory=deque)
    frames: list[tuple["Connection", bytes]] = field(default_factory=list)
    endings: dict["Connection", Close] = field(default_factory=dict)  # of which the relay has yet to hear
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


class Connection:
    def __init__(
        self,
        peer: bytes,
        socket: web.WebSocketResponse,
        transport: asyncio.Transport,
        traffic: Traffic,
        limits: GatewayLimits,
    ) -> None:
        self.peer = peer
        self.socket = socket
        self.form: Form | None = None  # until its first frame
        self.opcode = WSMsgType.BINARY
        self.token_hash = ""
        self.ended = False  # nothing more that it says counts
        self.told: tuple[str, str] | None = None  # the reason that it was given, and its detail
        self.released = asyncio.Event()  # the relay has forgotten it, and its last frame is written
        self._transport = transport
        self._traffic = traffic
        self._limits = limits
        self._allowance = 0.0
        self._allowed_ns = -_BURST_SECONDS * SECOND

    def to_relay(self, message: bytes) -> None:
        self._traffic.requests.append((self, message))

    def to_client(self, frame: bytes) -> None:
        self._allowance += 1  # for its acknowledgement
        self._traffic.frames.append((self, frame))

    def count_request(self, size: int, now_ns: int) -> None:
        rate = self._limits.request_rate
        earned = self._allowance + (now_ns - self._allowed_ns) * rate / SECOND
        self._allowance, self._allowed_ns = min(earned, rate * _BURST_SECONDS) - 1 - size // _BYTES_PER_REQUEST, now_ns
        if self._allowance < 0:
            detail = f"a client may send {rate:,} messages a second (the gateway's --max-request-rate)"
            raise Close(CloseReason.LIMIT_EXCEEDED, detail)

    def end(self, close: Close) -> None:
        """The relay then closes the session, and so counts, logs and says the reason as it does its own."""
        if not self.ended:
            self.ended = True
            self._traffic.endings[self] = close
            self._traffic.arrived.set()

    async def write(self, frame: bytes) -> None:
        """Never waits: a socket that is full fills a bounded buffer."""
        most = self._limits.unread_bytes
        if self._transport.get_write_buffer_size() > most:
            detail = f"the client acknowledges without reading: {most:,} bytes wait (the gateway's --max-unread-bytes)"
            self.end(Close(CloseReason.TOO_SLOW, detail))
        try:
            await self.socket.send_frame(frame, self.opcode)
        except ConnectionError:
            self.end(Close(CloseReason.DISCONNECTED, "the connection was lost"))

    async def hang_up(self) -> None:
        """It waits for the client's own close, as a reset could overtake the reason."""
        reason, detail = self.told or (CloseReason.CLIENT_CLOSED, "")
        text = f"{reason}: {detail}".encode()[:_CLOSE_TEXT_BYTES_MAX].decode(errors="ignore").encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self.socket.close(code=_CODES.get(reason, WSCloseCode.POLICY_VIOLATION), message=text)
        self._transport.abort()
