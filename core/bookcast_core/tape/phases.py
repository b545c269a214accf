"""Finds where a reader's phases go on in another epoch, from the last phase that it had.

The place is sure if the new epoch has that phase at about that time. Otherwise they go on from the first that is shown
to be later. Until there is one the reader waits, because a standby may be far behind.
"""

from collections.abc import Sequence

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.protocol.records import PhaseMark
from bookcast_core.tape.events import LoggedPhase
from bookcast_core.tape.splice import DELAY_NS, SKEW_NS, UNEQUAL_NS


def _find_phase(mark: PhaseMark, phases: Sequence[LoggedPhase]) -> LoggedPhase | None:
    """The reader's last phase as this epoch has it. Of several that it could be, the nearest in time."""
    if (ts_event := mark.ts_event) is None:
        return None
    alike = [
        each
        for each in reversed(phases)
        if each.mark.phase == mark.phase
        and abs(each.record.ts_event - ts_event) <= (UNEQUAL_NS if _have_venue_stamps(mark, each) else DELAY_NS)
    ]
    return min(alike, key=lambda each: (each.mark != mark, abs(each.record.ts_event - ts_event)), default=None)


class PhaseSplicer:
    """One reader's search of one instrument's recent phases."""

    def __init__(self, feed: Feed[BookState], mark: PhaseMark, proved_ns: int, now_ns: int) -> None:
        """The reader had every phase of the old epoch up to `proved_ns`."""
        self._feed = feed
        self._mark = mark
        self._had_until_ns = proved_ns - DELAY_NS  # The new epoch may be this far ahead of the old.
        self._wait_until_ns = now_ns + DELAY_NS

    def place(self, phases: Sequence[LoggedPhase], head: int, now_ns: int) -> int | None:
        """The event after which the reader goes on, or None while it must wait."""
        mark = self._mark
        if (same := _find_phase(mark, phases)) and (_have_venue_stamps(mark, same) or not self._is_later(same)):
            return same.seq
        in_force = sum(self._arrived_ns(each) <= self._had_until_ns for each in phases[1:])
        news = next((each for each in phases[in_force:] if self._is_later(each)), None)
        if news is None and self.waits_for_time(phases) and now_ns >= self._wait_until_ns:
            news = phases[-1]  # the stamps have misled, and this is the phase that the instrument is in
        if news:
            return news.seq if news.mark.phase == mark.phase else news.seq - 1
        return head if mark.phase is None else None

    def waits_for_time(self, phases: Sequence[LoggedPhase]) -> bool:
        """Whether the outcome can change with no new phase."""
        return bool(phases) and phases[-1].mark.phase != self._mark.phase

    def _arrived_ns(self, logged: LoggedPhase) -> int:
        return logged.stamp + self._feed.clock_offset_ns

    def _is_later(self, logged: LoggedPhase) -> bool:
        mark = self._mark
        ts_event, ts_recv = mark.ts_event, mark.ts_recv
        if ts_event is None or ts_recv is None or self._arrived_ns(logged) > self._wait_until_ns:
            return True
        if _have_venue_stamps(mark, logged):
            return logged.record.ts_event > min(ts_event, ts_recv + SKEW_NS)
        # A stamp made on arrival says nothing of the standby's delay, unless it began to listen only afterwards.
        listening_ns = logged.stamp - self._feed.started_ns
        return logged.record.ts_recv > ts_recv + min(listening_ns, DELAY_NS)


def _have_venue_stamps(mark: PhaseMark, logged: LoggedPhase) -> bool:
    return mark.ts_event != mark.ts_recv and logged.record.ts_event != logged.record.ts_recv
