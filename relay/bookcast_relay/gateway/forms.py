"""How a connection's frames become the relay's requests, and the relay's messages its frames."""

from collections.abc import Sequence
from typing import Final, Protocol

from bookcast_core.protocol import kinds
from bookcast_core.protocol.requests import Hello, OtherVersion, read_requests
from bookcast_core.protocol.wire import CloseReason, Malformed
from bookcast_relay.session.close import Close

_TRUNK_KINDS: Final = {bytes([kind]) for kind in range(kinds.POLL, kinds.REPORT + 1)}
_RESTATING_KINDS: Final = {bytes([kinds.CURSOR]), bytes([kinds.SUBSCRIBE])}


class FormEndpoints(Protocol):
    """The two ends that a form stands between."""

    def to_relay(self, message: bytes) -> None: ...

    def to_client(self, frame: bytes) -> None: ...


class Form(Protocol):
    """A method raises `Close` or `Malformed` to end the connection. Any other exception is a bug."""

    @property
    def busy(self) -> bool:
        """Whether `work` has something to do."""

    def work(self, now_ns: int) -> None:
        """Takes one short step of that work."""

    def restates(self, frame: bytes) -> bool:
        """Whether a frame looks like subscriptions, or the client's places in instruments."""

    def greet(self, frame: bytes, now_ns: int) -> str | None:
        """Returns the token in the first frame, which then goes to `on_frame` like any other."""

    def on_frame(self, frame: bytes, now_ns: int) -> None: ...

    def on_message(self, parts: Sequence[bytes], now_ns: int) -> None: ...

    def on_close(self, record: bytes) -> None: ...


class BinaryForm:
    """Passes the session protocol through unchanged."""

    busy = False

    def __init__(self, ends: FormEndpoints) -> None:
        self._ends = ends

    def work(self, now_ns: int) -> None:
        pass

    def restates(self, frame: bytes) -> bool:
        return frame[1:2] in _RESTATING_KINDS

    def greet(self, frame: bytes, now_ns: int) -> str | None:
        match next(read_requests(frame)) if frame else None:
            case Hello(greeting=greeting):
                return greeting.token
            case OtherVersion() as hello:
                raise Close(CloseReason.VERSION_MISMATCH, hello.refusal())
        raise Malformed("a session must begin with a hello")

    def on_frame(self, frame: bytes, now_ns: int) -> None:
        # This check only gives a clearer error. A WebSocket's grant never allows a trunk request, however encoded.
        if frame[1:2] in _TRUNK_KINDS:
            raise Close(CloseReason.UNAUTHORIZED, "a WebSocket carries sessions only, and no request of the trunk")
        self._ends.to_relay(frame)

    def on_message(self, parts: Sequence[bytes], now_ns: int) -> None:
        self._ends.to_client(b"".join(parts))

    def on_close(self, record: bytes) -> None:
        self._ends.to_client(record)
