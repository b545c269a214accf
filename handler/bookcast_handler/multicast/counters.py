"""The counters of a multicast feed, as the handler's status reports them."""

from dataclasses import dataclass

from bookcast_handler.websocket.counters import VenueCounters


@dataclass(slots=True)
class ChannelCounters(VenueCounters):
    """Here `updates`, `duplicates`, `reorders` and `overflows` count the venue's messages."""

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
