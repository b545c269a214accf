"""The counters of a venue's books and tapes, as the handler's status reports them."""

import logging
from dataclasses import dataclass

log = logging.getLogger("bookcast.handler")


@dataclass(slots=True)
class VenueCounters:
    updates: int = 0  # applied
    duplicates: int = 0  # updates already applied, or covered by the snapshot
    reorders: int = 0  # updates or trades that came after later ones
    gaps: int = 0  # times that a book lost its place in the stream
    joins: int = 0  # snapshots that joined
    recoveries: int = 0  # joins of a book that had been in step and lost it
    failed_joins: int = 0  # snapshots older than the buffer
    overflows: int = 0  # updates that found the join buffer full
    checksum_failures: int = 0
    audits: int = 0  # books compared with a later snapshot
    audit_failures: int = 0
    trims: int = 0  # times that a book's far levels were cut
    unreadable: int = 0  # messages that could not be parsed
    internal_errors: int = 0  # bugs of the handler's own, or of an adapter's
    trades: int = 0
    duplicate_trades: int = 0
    filled_trades: int = 0  # taken from the venue's history
    trade_gaps: int = 0

    def note(self, counter: str, about: str, level: int = logging.WARNING, bug: Exception | None = None) -> None:
        """Count a fault that can repeat quickly, and log it ever more rarely."""
        count = getattr(self, counter) + 1
        setattr(self, counter, count)
        if count.bit_count() == 1:
            log.log(level, "%.300s (%s: %d so far)", about, counter, count, exc_info=bug)

    def note_failure(self, what: str, cause: object) -> str:
        """Counts text or a ValueError as the venue's fault, and other errors as ours. Returns a stale reason."""
        if isinstance(cause, Exception) and not isinstance(cause, ValueError | RecursionError):
            self.note("internal_errors", f"internal error while reading {what}", logging.ERROR, cause)
            return f"it hit an internal error ({type(cause).__name__}), and has logged it"
        self.note("unreadable", f"cannot read {what}: {cause!s:.200}")
        return f"the venue sent a message that cannot be read ({cause!s:.100})"


@dataclass(slots=True)
class ChannelCounters(VenueCounters):
    """For a multicast feed. Here `updates`, `duplicates`, `reorders` and `overflows` count the venue's messages."""

    packets: int = 0
    bad_packets: int = 0  # not of this protocol, or cut short
    stragglers: int = 0  # packets of a session that is over
    too_late: int = 0  # messages that came after their hole was given up
    holes: int = 0  # runs of messages that were missing, however briefly
    reorder_overflows: int = 0  # holes given up because the reorder buffer was full
    reorder_depth_max: int = 0  # the most messages that waited behind holes
    retransmit_requests: int = 0
    retransmitted: int = 0  # messages that the retransmission service supplied
    lost: int = 0  # messages given up
    snapshot_requests: int = 0
    snapshot_failures: int = 0
    restarts: int = 0
    silences: int = 0  # times that no line was heard for three heartbeats
    contradictions: int = 0  # messages that did not fit the orders held
