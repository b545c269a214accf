"""One client's WebSocket."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Final, TypeVarTuple

from aiohttp import WSCloseCode, WSMsgType, web

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.wire import CloseReason, Malformed
from bookcast_relay.gateway.forms import Form
from bookcast_relay.gateway.limits import GatewayLimits
from bookcast_relay.session.close import Close, over_limit

GOODBYE_SECONDS: Final = 2
OUR_BUG: Final = "the gateway hit a bug of its own, and has logged it"

_BURST_SECONDS: Final = 10
_BYTES_PER_REQUEST: Final = 4096
_RESTATED_BYTES_EACH: Final = 2048  # This is more than the longest name and trade id take.
_CLOSE_TEXT_BYTES_MAX: Final = 123
_CODES: Final[dict[str, WSCloseCode]] = {
    CloseReason.CLIENT_CLOSED: WSCloseCode.OK,
    CloseReason.DRAINING: WSCloseCode.GOING_AWAY,
    CloseReason.BUSY: WSCloseCode.TRY_AGAIN_LATER,
    CloseReason.INTERNAL_ERROR: WSCloseCode.INTERNAL_ERROR,
}

Arguments = TypeVarTuple("Arguments")

log = logging.getLogger("bookcast.gateway")


@dataclass(slots=True)
class Traffic:
    """What waits between the sockets and the relay's turns."""

    requests: deque[tuple["Connection", bytes]] = field(default_factory=deque)
    frames: list[tuple["Connection", bytes]] = field(default_factory=list)
    endings: dict["Connection", Close] = field(default_factory=dict)  # The relay has yet to hear of these.
    busy: dict["Connection", None] = field(default_factory=dict)  # These have forms with work left to do.
    arrived: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False, repr=False)
class Connection:
    peer: bytes
    socket: web.WebSocketResponse
    _transport: asyncio.Transport
    _traffic: Traffic
    _limits: GatewayLimits
    form: Form | None = None  # The first frame chooses it.
    opcode: WSMsgType = WSMsgType.BINARY
    token_hash: str = ""
    ended: bool = False  # Anything more that the client says is ignored.
    told: tuple[str, str] | None = None  # The client was given this reason and detail for the close.
    unserved: int = 0  # The relay has yet to take this many of its requests.
    released: asyncio.Event = field(default_factory=asyncio.Event)  # It is set once no frame is left to make.
    _allowance: float = 0.0
    _allowed_ns: int = -_BURST_SECONDS * SECOND
    _largest_frame: int = 0

    def __post_init__(self) -> None:
        self._restating_bytes = (self._limits.instruments + self._limits.subscriptions) * _RESTATED_BYTES_EACH

    def to_relay(self, message: bytes) -> None:
        self.unserved += 1
        self._traffic.requests.append((self, message))

    def to_client(self, frame: bytes) -> None:
        self._allowance += 1  # The client's acknowledgement of this frame is free.
        self._traffic.frames.append((self, frame))

    @property
    def has_backlog(self) -> bool:
        return not self.ended and (self.unserved > 0 or self in self._traffic.busy)

    def run(self, call: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        """All work for a connection goes through here, so that whatever it raises ends only that connection."""
        try:
            call(*arguments)
        except Exception as error:
            self.fail(error)
        if self.form and self.form.busy:
            self._traffic.busy[self] = None

    def fail(self, error: BaseException) -> None:
        if isinstance(error, Close):
            self.end(error)
        elif isinstance(error, Malformed):
            self.end(Close(CloseReason.PROTOCOL_ERROR, f"malformed request: {error}"))
        elif isinstance(error, OSError):
            self.lose()
        else:
            log.error("a bug of the gateway's has ended a connection", exc_info=error)
            self.end(Close(CloseReason.INTERNAL_ERROR, OUR_BUG))

    def lose(self) -> None:
        self.end(Close(CloseReason.DISCONNECTED, "the connection was lost"))

    def count_request(self, frame: bytes, now_ns: int) -> None:
        """Enforces the request rate. Large frames of subscriptions and cursors are free, up to `_restating_bytes`."""
        size = len(frame)
        if _BYTES_PER_REQUEST <= size <= self._restating_bytes and self.form and self.form.restates(frame):
            self._restating_bytes -= size
            return
        rate = self._limits.request_rate
        earned = self._allowance + (now_ns - self._allowed_ns) * rate / SECOND
        self._allowance, self._allowed_ns = min(earned, rate * _BURST_SECONDS) - 1 - size // _BYTES_PER_REQUEST, now_ns
        if self._allowance < 0:
            raise over_limit(f"a client may send {rate:,} messages a second (the gateway's --max-request-rate)")

    def end(self, close: Close) -> None:
        """Asks the relay to close the session, so that the reason is counted, logged and sent like any other."""
        if not self.ended:
            self.ended = True
            self._traffic.endings[self] = close
            self._traffic.arrived.set()

    async def write(self, frame: bytes) -> None:
        """Writes without waiting. What a full socket cannot take goes into a buffer, which has a limit."""
        try:
            if self._transport.is_closing():  # A closing TLS transport cannot even be asked for its buffer's size.
                self.lose()
                return
            most = self._limits.unread_bytes
            if self._transport.get_write_buffer_size() > most + self._largest_frame:
                detail = f"{most:,} bytes wait (the gateway's --max-unread-bytes)"
                self.end(Close(CloseReason.TOO_SLOW, f"the client acknowledges without reading: {detail}"))
            self._largest_frame = max(self._largest_frame, len(frame))  # One message may be larger than the limit.
            await self.socket.send_frame(frame, self.opcode)
        except Exception as error:
            self.fail(error)

    async def hang_up(self) -> None:
        """Closes the WebSocket and waits for the client's reply, because a TCP reset could overtake the reason."""
        reason, detail = self.told or (CloseReason.CLIENT_CLOSED, "")
        text = f"{reason}: {detail}".encode()[:_CLOSE_TEXT_BYTES_MAX].decode(errors="ignore").encode()
        with suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_SECONDS):
                await self.socket.close(code=_CODES.get(reason, WSCloseCode.POLICY_VIOLATION), message=text)
        self._transport.abort()
        if error := self.socket.exception():  # Its traceback holds the socket, in a cycle that is seldom collected.
            error.__traceback__ = error.__context__ = None
