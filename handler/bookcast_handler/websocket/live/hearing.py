"""What the signs of life on all of a source's connections prove about its books and its tapes."""

from collections.abc import Sequence
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_handler.publish.publication import JITTER_NS, SignOfLife
from bookcast_handler.websocket.live.connection import Connection
from bookcast_handler.websocket.live.liveness import SILENT

_STRAGGLER_NS: Final = SECOND  # the longest that one silent connection may add to the age of the others' books


def books_heard(connections: Sequence[Connection], quiet_ns: int) -> SignOfLife | None:
    """A feed has one age, so it is that of the quietest connection whose books are not already marked stale."""
    heard = [(each, each.last_pulse.heard_ns) for each in connections if each.last_pulse and "book" in each.channels]
    if sound := [heard_ns for each, heard_ns in heard if each.healthy]:
        return SignOfLife(min(sound), quiet_ns, SILENT)
    if not heard:
        return None
    last, heard_ns = max(heard, key=lambda pair: pair[1])
    return SignOfLife(heard_ns, quiet_ns, last.fault or SILENT)


def tapes_heard(connections: Sequence[Connection], ts_recv: int) -> int:
    """The `ts_recv` up to which every open connection has been heard. The tapes of a lost one are in doubt anyway."""
    pulses = [each.pulse for each in connections if "trades" in each.channels]
    return min([ts_recv, *(pulse.heard_ts_recv for pulse in pulses if pulse)])


def set_stragglers_aside(connections: Sequence[Connection], quiet_ns: int, now_ns: int) -> None:
    """A connection that is silent while another is heard has its own books marked stale, which spares the rest."""
    pulses = [each.pulse for each in connections if each.pulse and "book" in each.channels]
    if any(now_ns - pulse.heard_ns <= quiet_ns + JITTER_NS for pulse in pulses):
        for pulse in pulses:
            if now_ns - pulse.heard_ns >= quiet_ns + _STRAGGLER_NS:
                pulse.declare_silent(now_ns)
