"""All that the logic knows of the outside. `sockets` provides it in production, and a simulator in tests.

No call here blocks. The clock is one of them because a clock bound is sound only if the time is read after the
message that it answers.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from bookcast_core.auth.grants import Grant
from bookcast_core.transport.address import Address


class Link(Protocol):
    """One connection attempt. It is never retried: whoever dialled makes a new one."""

    failure: str | None
    refused: bool  # the failure was in the handshake, where keys are checked

    def send(self, message: bytes) -> None: ...

    def receive(self, limit: int) -> list[bytes]: ...

    def close(self) -> None: ...


class Listener(Protocol):
    """A node's ROUTER, and its PUB."""

    address: Address  # The address that others should dial.
    stream_ports: tuple[int, int]  # The stream's port as it is bound, and as it is advertised.

    @property
    def grants_version(self) -> int: ...

    def grant(self, peer: bytes) -> Grant | None:
        """None once the peer's key has been revoked."""
        ...

    def facts(self) -> dict[str, Any]:
        """About the process and its host, for operators."""
        ...

    def receive(self, limit: int) -> list[tuple[bytes, bytes]]:
        """Pairs of peer and message."""
        ...

    def send(self, peer: bytes, parts: Sequence[bytes]) -> bool:
        """One message. Each part is whole records, and is the same object for all the peers that share it.

        False if the peer has gone, or has stopped reading for so long that its queue is full.
        """
        ...

    def publish(self, message: bytes) -> None: ...


class Network(Protocol):
    def now_ns(self) -> int:
        """A monotonic clock."""
        ...

    def dial(self, address: Address) -> Link:
        """Connect to a ROUTER."""
        ...

    def follow(self, address: Address, topic: bytes) -> Link:
        """Subscribe to a PUB."""
        ...


class Node(Protocol):
    finished: bool

    def turn(self) -> int:
        """Do a bounded amount of work. Returns when to call again if nothing arrives first."""
        ...

    def report(self, sessions: int) -> dict[str, Any]:
        """The node's state for operators, with the given number of its worst sessions."""
        ...

    def stop(self) -> None:
        """Begin to drain. `finished` says when it is over."""
        ...
