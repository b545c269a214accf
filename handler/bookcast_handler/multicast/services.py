"""What a channel may ask of the venue, and how long it waits. `sockets` provides the services; tests fake them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from bookcast_core.freshness import MS


class SnapshotConnection(Protocol):
    """A TCP connection to a snapshot service. None of its methods blocks."""

    def send(self, data: bytes) -> None: ...

    def receive(self) -> bytes:
        """Returns some of the bytes that have arrived, if any. Raises OSError once the connection has ended."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Services:
    retransmitter: Callable[[bytes], None] | None = None  # sends one request
    snapshots: Callable[[], SnapshotConnection] | None = None  # opens a connection to the snapshot service
    login: bytes = field(default=b"", repr=False)


@dataclass(frozen=True, slots=True)
class RecoveryTimeouts:
    reorder_ns: int = 10 * MS  # how long a hole may wait for a late packet or the other line
    retransmit_ns: int = 500 * MS  # how long it may then wait for retransmission
    reorder_messages: int = 200_000  # how many messages may wait behind holes
