"""What both ends of the trunk count."""

import logging
from dataclasses import dataclass
from typing import Final

_BUGS_ALL_LOGGED: Final = 8

log = logging.getLogger("bookcast.trunk")


@dataclass(slots=True)
class TrunkCounters:
    batches: int = 0  # batches applied
    updates: int = 0  # state changes applied
    events: int = 0
    holes: int = 0  # times that batches went missing
    replayed: int = 0  # batches recovered by replay
    snapshots: int = 0  # instruments joined from a snapshot
    out_of_step: int = 0  # instrument gaps and digest mismatches
    overflows: int = 0  # join buffers that filled
    malformed_upstream: int = 0  # messages and records from upstream that were refused
    failovers: int = 0
    following_errors: int = 0  # bugs of this node's own, while it took in an upstream, a feed or an instrument

    def note_malformed(self, what: str, error: Exception) -> None:
        self.malformed_upstream += 1
        if self.malformed_upstream.bit_count() == 1:  # This is logged ever more rarely.
            log.warning("%s is malformed: %.200s (%d so far)", what, error, self.malformed_upstream)

    def note_bug(self, doing: str) -> None:
        self.following_errors += 1
        _log_bug(doing, self.following_errors)


@dataclass(slots=True)
class ServerCounters:
    pages_served: int = 0  # replies to FETCH and REPLAY
    pages_put_off: int = 0  # replies left empty, because the turn had done enough
    serving_errors: int = 0  # bugs of this node's own, while it served a request or an instrument

    def note_bug(self, doing: str) -> None:
        self.serving_errors += 1
        _log_bug(doing, self.serving_errors)


def _log_bug(doing: str, count: int) -> None:
    """Logs the traceback of the exception being handled. A bug that repeats is logged ever more rarely."""
    if count <= _BUGS_ALL_LOGGED or count.bit_count() == 1:
        log.exception("internal error while %s (%d so far)", doing, count)
