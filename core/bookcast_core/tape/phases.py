"""Finds where a reader's phases go on in another epoch, from the last phase that it had.

The place is sure if the new epoch has that phase at about that time. Otherwise they go on from the first that is shown
to be later. Until there is one the reader waits, because a standby may be far behind. A phase that recurs with no stamp
of the venue's gives no sure place, so the reader is told of a gap.
"""

from collections.abc import Sequence

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed, Instrument
from bookcast_core.protocol.records import PhaseMark
from bookcast_core.tape.events import PHASES_LOST, LoggedPhase, next_trade
from bookcast_core.tape.splice import DELAY_NS, SKEW_NS, UNEQUAL_NS


class PhaseSplicer:
    """One reader's search of one instrument's recent phases."""

    def __init__(self, feed: Feed[BookState], mark: PhaseMark, proved_ns: int, now_ns: int) -> None:
        """The reader had every phase of the old epoch up to `proved_ns`."""
        self._feed = feed
        self._mark = mark
        self._had_until_ns = proved_ns - DELAY_NS  # The new epoch may be this far ahead of the old.
        self._wait_until_ns = now_ns + DELAY_NS
        self._warned = False

    def place(self, phases: Sequence[LoggedPhase], head: int, now_ns: int) -> int | None:
        """The event after which the reader goes on, or None while it must wait."""
        mark, alike = self._mark, [] if self._is_unsure(phases) else self._alike(phases)
        same = min(alike, key=lambda each: (each.mark != mark, self._distance_ns(each)), default=None)
        if same and (_have_venue_stamps(mark, same) or not self._is_later(same)):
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
        return bool(phases) and (phases[-1].mark.phase != self._mark.phase or self._is_unsure(phases))

    def warning(self, phases: Sequence[LoggedPhase]) -> str | None:
        """The gap to announce, only once, before phases are passed over."""
        if self._warned or not self._is_unsure(phases):
            return None
        self._warned = True
        return PHASES_LOST

    def has_had(self, instrument: Instrument[BookState], seq: int, now_ns: int, *, trades_are_new: bool) -> bool | None:
        """Whether a reader of trades has had the phase at `seq`. None means that its tape must wait to be told."""
        phases, log = instrument.phases, instrument.events
        if seq < phases[0].seq:
            return False
        if (had := self.place(phases, log.head, now_ns)) is not None:
            return seq <= had
        if not self.waits_for_time(phases):
            return True
        if not (trades_are_new and (trade := next_trade(log, seq))):
            return None
        # A phase in doubt holds up no new trade. The last one before that trade is new, unless it is the reader's own.
        last = next(each for each in reversed(phases) if each.seq < trade.seq)
        return self._is_unsure(phases) and (last.seq != seq or last.mark.phase == self._mark.phase)

    def _is_unsure(self, phases: Sequence[LoggedPhase]) -> bool:
        """Whether another occurrence of the reader's last phase could be taken for it."""
        guessed = sum(not _have_venue_stamps(self._mark, each) for each in self._alike(phases))
        return (self._mark.recurs or guessed > 1) and all(each.mark != self._mark for each in phases)

    def _alike(self, phases: Sequence[LoggedPhase]) -> list[LoggedPhase]:
        """Those that could be the reader's last phase, newest first."""
        return [
            each
            for each in reversed(phases)
            if each.mark.phase == self._mark.phase
            and self._mark.ts_event is not None
            and self._distance_ns(each) <= (UNEQUAL_NS if _have_venue_stamps(self._mark, each) else DELAY_NS)
        ]

    def _distance_ns(self, logged: LoggedPhase) -> int:
        return abs(logged.record.ts_event - (self._mark.ts_event or 0))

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
