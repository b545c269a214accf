"""Combines the liveness of a source's connections into one for its books and one for its tapes."""

from collections.abc import Sequence
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_handler.publish.publication import JITTER_NS, SignOfLife
from bookcast_handler.websocket.live.connection import Connection
from bookcast_handler.websocket.live.liveness import SILENT

_SILENCE_MARGIN_NS: Final = SECOND  # the longest that one silent connection may add to the age of the others' books


def books_heard(connections: Sequence[Connection], quiet_ns: int) -> SignOfLife | None:
    """A feed has only one age, so use the quietest connection whose books are not already marked stale."""
    heard = [(each, last.heard_ns) for each in connections if (last := each.last_liveness) and "book" in each.channels]
    if sound := [heard_ns for each, heard_ns in heard if each.healthy]:
        return SignOfLife(min(sound), quiet_ns, SILENT)
    if not heard:
        return None
    latest, heard_ns = max(heard, key=lambda pair: pair[1])
    return SignOfLife(heard_ns, quiet_ns, latest.fault or SILENT)


def tapes_heard(connections: Sequence[Connection], ts_recv: int) -> int:
    """Returns the `ts_recv` up to which all open connections are heard. A lost one's tapes are in doubt anyway."""
    livenesses = [each.liveness for each in connections if "trades" in each.channels]
    return min([ts_recv, *(liveness.heard_ts_recv for liveness in livenesses if liveness)])


def mark_silent_connections(connections: Sequence[Connection], quiet_ns: int, now_ns: int) -> None:
    """Marks a connection silent early if another is alive, so that it does not age the other's books too."""
    livenesses = [each.liveness for each in connections if each.liveness and "book" in each.channels]
    if any(now_ns - liveness.heard_ns <= quiet_ns + JITTER_NS for liveness in livenesses):
        for liveness in livenesses:
            if now_ns - liveness.heard_ns >= quiet_ns + _SILENCE_MARGIN_NS:
                liveness.declare_silent(now_ns)
