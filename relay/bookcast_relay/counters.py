"""What a relay counts."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class RelayCounters:
    sessions_opened: int = 0
    messages_sent: int = 0
    bytes_sent: int = 0
    pauses: int = 0  # times that a session ran out of window
    conflations: int = 0  # net deltas and snapshots sent in place of missed updates
    conflated_updates: int = 0  # the updates that those stood for
    expired_cursors: int = 0  # state cursors that the log had lapped
    trade_gaps: int = 0  # told to sessions by this relay
    resyncs: int = 0  # asked for by clients
    malformed: int = 0  # requests that were refused
    internal_errors: int = 0  # the relay's own bugs, each confined to one session or instrument
    closes: dict[str, int] = field(default_factory=dict)  # and refusals, by reason
