"""What a channel may ask of the venue, and how long it waits. `sockets` provides the services; tests fake them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from bookcast_core.freshness import MS


class Conversation(Protocol):
    """A TCP connection. No call blocks."""

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """A bounded amount of what has come, or nothing. Raises OSError once the connection has failed or ended."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Services:
    retransmitter: Callable[[bytes], None] | None = None  # sends one request
    snapshots: Callable[[], Conversation] | None = None  # opens a connection to the snapshot service
    login: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class RecoveryTimeouts:
    reorder_ns: int = 10 * MS  # for a hole to fill by itself
    retransmit_ns: int = 500 * MS  # and then for the venue to fill it
    reorder_messages: int = 200_000  # that may wait behind holes
