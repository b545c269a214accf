"""What a relay will hold. Each field is also an option of `bookcast relay`."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from bookcast_core.feed import INSTRUMENTS_MAX, LOG_BYTES_DEFAULT


def limit(default: int, meaning: str, least: int = 1) -> Any:
    return field(default=default, metadata={"meaning": meaning, "least": least})


@dataclass(frozen=True, slots=True)
class Limits:
    role: ClassVar[str] = "relay"  # Logs, reports and errors call the node by this word.

    sessions: int = limit(10_000, "Sessions at once.")
    joining: int = limit(2_000, "Sessions waiting for their first books; others are told when to try again.")
    subscriptions: int = limit(20_000, "Patterns per session.")
    instruments: int = limit(INSTRUMENTS_MAX, "Instruments per session.")
    requests: int = limit(50_000, "Requests per session that are waiting to be served.")
    request_bytes: int = limit(1 << 20, "Bytes in one message from a client.", 64 << 10)
    queued_bytes: int = limit(128 << 20, "Bytes per session of requests, cursors and data that are waiting.", 64 << 10)
    window_bytes: int = limit(8 << 20, "Unacknowledged bytes per session.")
    log_bytes: int = limit(LOG_BYTES_DEFAULT, "Bytes in all logs together.", 64 << 10)
    silence_seconds: int = limit(120, "Seconds for which a session may say nothing.")
