"""The interface between the live source and the network. None of its calls blocks."""

from enum import Enum, auto
from typing import NamedTuple, Protocol


class Kind(Enum):
    OPENED = auto()
    FRAME = auto()
    PING = auto()  # a WebSocket ping or pong, which shows only that the venue is there
    CLOSED = auto()  # also reported for a socket that could not be opened
    REPLY = auto()


class Input(NamedTuple):
    kind: Kind
    id: int  # of the socket or the request
    data: str  # a frame, a reply, or the cause of a failure
    arrived_ns: int  # on the monotonic clock
    ts_recv: int
    status: int = 0  # the HTTP status, or 0 if there was none
    retry_after: str = ""


class Transport(Protocol):
    pushbacks: int  # times that the queue was full, and reading waited

    def wall_ns(self) -> int: ...

    def connect(self, socket_id: int, url: str) -> None: ...

    def send(self, socket_id: int, text: str) -> None: ...

    def ping(self, socket_id: int) -> None: ...

    def disconnect(self, socket_id: int) -> None: ...

    def get(self, request_id: int, url: str) -> None:
        """Starts an HTTP GET. A REPLY always follows, even if the request fails."""

    def peek(self) -> Input | None: ...

    def pop(self) -> Input: ...

    def fill(self) -> float:
        """How full the queue of input is, from 0 to 1."""
