"""The gateway's ROUTER, by which `top`, `check` and `drain` reach it as they do any node."""

from dataclasses import replace
from typing import Final

from bookcast_core.protocol import kinds
from bookcast_core.protocol.trunk import peek
from bookcast_core.protocol.wire import CloseReason, Malformed, close_record
from bookcast_core.transport.listening import ListenConfig, ListenError, SocketListener
from bookcast_core.transport.sockets import SocketNetwork

_REQUEST_BYTES_MAX: Final = 64 << 10
_REFUSAL: Final = close_record(CloseReason.WRONG_ROLE, "that is a gateway, which serves only WebSockets: use a relay")
_TOO_LARGE: Final = close_record(CloseReason.LIMIT_EXCEEDED, f"a request may have {_REQUEST_BYTES_MAX:,} bytes")


class Control(SocketListener):
    """Accepts only operators' requests. It serves no session or follower, so it closes its stream socket."""

    def __init__(self, network: SocketNetwork, listen_config: ListenConfig) -> None:
        try:
            super().__init__(network, replace(listen_config, stream_port=0), _REQUEST_BYTES_MAX)
        except ListenError as error:
            which = f"{listen_config.listen} (the control port, by default the next one up)"
            raise ListenError(str(error).replace(str(listen_config.listen), which, 1)) from None
        self._stream.close(0)

    def receive(self, limit: int) -> list[tuple[bytes, bytes]]:
        admitted = []
        for peer, message in super().receive(limit):
            if len(message) > _REQUEST_BYTES_MAX:
                self.send(peer, [_TOO_LARGE])
            elif _is_an_operators(message):
                admitted.append((peer, message))
            else:
                self.send(peer, [_REFUSAL])
        return admitted

    def _cut_followers(self) -> None:
        pass


def _is_an_operators(message: bytes) -> bool:
    try:
        return peek(message)[0] in (kinds.INSPECT, kinds.DRAIN)
    except Malformed:
        return False
