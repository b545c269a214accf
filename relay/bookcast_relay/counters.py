"""What a relay counts."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class RelayCounters:
    sessions_opened: int = 0
    messages_sent: int = 0
    bytes_sent: int = 0
    pauses: int = 0  # Counts each time that a session filled its window.
    conflations: int = 0  # Counts net deltas and snapshots that were sent in place of missed updates.
    conflated_updates: int = 0  # Counts the updates that conflation replaced.
    expired_cursors: int = 0  # Counts books that were too far behind to be caught up from the log.
    trade_gaps: int = 0  # Counts the gaps that this relay has reported to its sessions.
    resyncs: int = 0  # Counts the snapshots that clients have asked for.
    malformed: int = 0  # Counts the requests that were refused as malformed.
    internal_errors: int = 0  # Counts the relay's own bugs, each of which was confined to one session or instrument.
    closes: dict[str, int] = field(default_factory=dict)  # Counts closed and refused sessions, by reason.
