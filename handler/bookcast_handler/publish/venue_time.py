"""Estimates how far the venue's clock has advanced, from the timestamps on its messages.

A stamp's lag is `ts_recv - ts_event`: the transit delay plus the difference between the two clocks. Too high an
estimate only delays a bar, but too low a one closes it early. So the estimate rises at once, and falls only
on evidence that a few wrong stamps cannot give.
"""

from dataclasses import dataclass
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.log import NEVER

AHEAD_NS: Final = 5 * SECOND  # a stamp that is further ahead than this is not believed
LAG_NS_MAX: Final = 60 * SECOND  # a stamp that lags this much more than the others is wrong, not late

_ALIKE_NS: Final = 500 * MS
_CALM_NS: Final = SECOND
_TRIAL_NS: Final = 5 * SECOND
_TRIAL_STAMPS: Final = 3
_LEAP_TRIAL_NS: Final = 60 * SECOND


@dataclass(slots=True)
class _Stamps:
    """An unbroken run of stamps."""

    since_ns: int
    lag_ns: int  # the largest lag in the run
    count: int = 0

    def have_lasted(self, ts_recv: int, for_ns: int) -> bool:
        return self.count >= _TRIAL_STAMPS and ts_recv - self.since_ns >= for_ns


class VenueTime:
    def __init__(self, grace_ns: int) -> None:
        self.passed_ns = NEVER  # the venue has delivered all that it stamped earlier
        self.lag_ns = 0  # the largest lag that a correct stamp is now believed to have
        self.usual_ns = 0  # the lag when nothing is held up
        self.leaps = 0  # times that the usual lag has changed by seconds
        self.suspect = False  # the estimate follows stamps that once matched our clock and then jumped ahead
        self._grace_ns = grace_ns
        self._least_ns = 0  # negative once our own clock has been shown to be behind
        self._known = False
        self._confirmed = False  # stamps have agreed with our own clock
        self._recent: _Stamps | None = None  # the stamps since the estimate was last lowered
        self._calm: _Stamps | None = None  # the latest run of those that has the usual lag
        self._usual_seen = False
        self._outliers: _Stamps | None = None  # the latest run that agrees with itself but not with the estimate
        self._heard_ns = self._heard_lag_ns = self._advanced_ns = 0
        self._overdue_ns = FAR_FUTURE  # when the source will have been silent for too long
        self._backlog_ns = NEVER  # when the backlog from the last silence should have been read

    def is_ahead(self, lag_ns: int) -> bool:
        return lag_ns < self._least_ns - AHEAD_NS

    def is_usual(self, lag_ns: int) -> bool:
        return -_ALIKE_NS <= lag_ns <= _ALIKE_NS or -_ALIKE_NS <= lag_ns - self.usual_ns <= _ALIKE_NS

    def follows_silence(self, ts_recv: int) -> bool:
        """Whether what arrives now may have been held up."""
        return ts_recv > self._overdue_ns or ts_recv < self._backlog_ns

    def reached(self, ts_recv: int, lag_ns: int, earlier_lag_ns: int) -> int:
        """Returns a lower bound on the venue's time, for an instrument whose last two trades had these lags."""
        if self.is_usual(lag_ns) and self.is_usual(earlier_lag_ns):
            return ts_recv - max(lag_ns, earlier_lag_ns, self._least_ns)
        return ts_recv - max(lag_ns, self.lag_ns)

    def observe_snapshot(self, ts_event: int, ts_recv: int) -> None:
        """A snapshot may carry the time of the book's last change, so it counts only if it matches our clock."""
        self._known |= abs(ts_recv - ts_event) <= _ALIKE_NS

    def observe(self, ts_event: int, ts_recv: int) -> None:
        lag_ns, calm = ts_recv - ts_event, self._calm
        if calm and self._least_ns <= lag_ns <= calm.lag_ns <= _ALIKE_NS and not self._outliers:
            return  # the usual case: the stamp agrees with our clock and changes nothing
        first = not self._known and lag_ns >= 0
        if first or (self.usual_ns > LAG_NS_MAX and abs(lag_ns) <= _ALIKE_NS):
            self._adopt(lag_ns, ts_recv)
        if ts_event < self.passed_ns or self.is_ahead(lag_ns - SECOND):
            self._dispute(lag_ns, ts_recv)
            return
        self._known, self._outliers = True, None
        self._confirmed |= abs(lag_ns) < AHEAD_NS
        self.lag_ns = max(self.lag_ns, lag_ns)
        self._recent = _extended(self._recent, lag_ns, ts_recv)
        self._calm = _extended(calm, lag_ns, ts_recv) if self.is_usual(lag_ns) else None
        self._usual_seen |= self._calm is not None

    def hear(self, heard_ns: int, heartbeat_ns: int) -> None:
        """Raises the lag after a silence, because the messages that follow may have been delayed by all of it."""
        if heard_ns == self._heard_ns:
            return
        if self._heard_ns and (overdue_ns := heard_ns - self._heard_ns - heartbeat_ns) > 0:
            self.lag_ns = max(self.lag_ns, self._heard_lag_ns + overdue_ns)
            if overdue_ns > _ALIKE_NS:
                self._backlog_ns = heard_ns + _CALM_NS
                self._forget()
        self._overdue_ns = heard_ns + heartbeat_ns + _ALIKE_NS
        self._heard_ns, self._heard_lag_ns = heard_ns, self.lag_ns

    def advance(self, ts_recv: int, heard_ns: int) -> int:
        """Input is processed up to `ts_recv`, and the source was last heard at `heard_ns`. Returns `passed_ns`."""
        if self.has_stepped_back(ts_recv):
            self.passed_ns, self._backlog_ns, self._confirmed = NEVER, NEVER, False
            self._forget()
        self._advanced_ns = ts_recv
        self._review(ts_recv)
        by_clock_ns = ts_recv - self._least_ns - self._grace_ns
        self.passed_ns = max(self.passed_ns, min(by_clock_ns, heard_ns - self.lag_ns - self._grace_ns // 2))
        return self.passed_ns

    def has_stepped_back(self, ts_recv: int) -> bool:
        return ts_recv < self._advanced_ns - AHEAD_NS

    def when(self, time_ns: int) -> int:
        """The earliest `ts_recv` at which the venue's `time_ns` can have passed."""
        return time_ns + max(self._least_ns + self._grace_ns, self.lag_ns + self._grace_ns // 2)

    def _review(self, ts_recv: int) -> None:
        calm, recent = self._calm, self._recent
        if calm and ts_recv - calm.since_ns >= _CALM_NS:
            self._settle(calm.lag_ns)
        elif recent and recent.have_lasted(ts_recv, _TRIAL_NS):
            if not self._usual_seen:
                self._settle(recent.lag_ns)
            else:
                # Wrong stamps among right ones can delay the timer, but only so far.
                self.lag_ns = self._heard_lag_ns = min(recent.lag_ns, self.usual_ns + LAG_NS_MAX)
                self._forget()

    def _dispute(self, lag_ns: int, ts_recv: int) -> None:
        """Ignores a stamp that contradicts the estimate, unless such stamps persist, which resets the estimate."""
        alike = self._outliers and abs(lag_ns - self._outliers.lag_ns) <= AHEAD_NS
        outliers = self._outliers = _extended(self._outliers if alike else None, lag_ns, ts_recv)
        leap = self._confirmed and not 0 <= lag_ns <= LAG_NS_MAX
        back_to_our_clock = self._least_ns < 0 and abs(lag_ns) <= _ALIKE_NS
        if back_to_our_clock or outliers.have_lasted(ts_recv, _LEAP_TRIAL_NS if leap else _TRIAL_NS):
            self._adopt(outliers.lag_ns, ts_recv)

    def _adopt(self, lag_ns: int, ts_recv: int) -> None:
        self._known, self._outliers = True, None
        self.suspect = self._confirmed and lag_ns < -AHEAD_NS
        self._least_ns = lag_ns if lag_ns < -_ALIKE_NS else 0
        self.passed_ns = min(self.passed_ns, ts_recv - lag_ns - self._grace_ns // 2)
        self._settle(lag_ns)

    def _settle(self, lag_ns: int) -> None:
        self.leaps += abs(lag_ns - self.usual_ns) > AHEAD_NS
        self.lag_ns = self._heard_lag_ns = self.usual_ns = max(lag_ns, self._least_ns)
        self._forget()

    def _forget(self) -> None:
        self._recent, self._calm, self._usual_seen = None, None, False


def _extended(stamps: _Stamps | None, lag_ns: int, ts_recv: int) -> _Stamps:
    stamps = stamps or _Stamps(ts_recv, lag_ns)
    stamps.lag_ns = max(stamps.lag_ns, lag_ns)
    stamps.count += 1
    return stamps
