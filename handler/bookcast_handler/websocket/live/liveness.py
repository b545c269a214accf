"""Whether a connection is alive: silence, heartbeats, the age of its data, and its rate against its own history."""

import math
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, SECOND

MISSED_HEARTBEATS: Final = 3
SILENT: Final = "the venue has gone silent"
LATE_NS: Final = SECOND
RATE_WINDOW_NS: Final = 10 * SECOND

_DRIFT_DIVISOR: Final = 5_000
_SLOT_NS: Final = 1800 * SECOND
_SLOTS_A_DAY: Final = 48
_WINDOWS_MIN: Final = 6
_WINDOWS_REMEMBERED: Final = 900  # five days' worth of windows in one half-hour slot
_BUSY_MESSAGES: Final = 50  # if a window usually has fewer messages, a lull is not a fault


class LeastDelay:
    """The smallest arrival time minus `ts_event` seen: the clocks' offset plus the best transit time."""

    def __init__(self) -> None:
        self._offset_ns = FAR_FUTURE
        self._seen_ns = 0

    def at(self, now_ns: int) -> int:
        return self._offset_ns + abs(now_ns - self._seen_ns) // _DRIFT_DIVISOR

    def observe(self, offset_ns: int, now_ns: int) -> None:
        self._offset_ns, self._seen_ns = min(self.at(now_ns), offset_ns), now_ns


class Liveness:
    """One socket's signs of life."""

    def __init__(self, interval_ns: int, now_ns: int, ts_recv: int, venue_least_delay: LeastDelay) -> None:
        self.heard_ns = self.beat_ns = now_ns
        self.heard_ts_recv = ts_recv
        self.lag_ns = 0  # how much more the newest event was delayed than the least delayed one
        self.failing_since_ns: int | None = None
        self._interval_ns = interval_ns
        self._least_delay = LeastDelay()
        self._venue_least_delay = venue_least_delay
        self._newest_ts_event = 0
        self._fault: str | None = None
        self._fault_ns = 0

    def hear(self, now_ns: int, ts_recv: int) -> None:
        self.fault(now_ns)  # record any silence before this frame ends it
        self.heard_ns, self.heard_ts_recv = now_ns, ts_recv

    def declare_silent(self, now_ns: int) -> None:
        self._fault, self._fault_ns = SILENT, now_ns

    def observe(self, ts_event: int, ts_recv: int, now_ns: int) -> bool:
        """Measures an event's delay. Returns True if it is late."""
        self._least_delay.observe(now_ns - ts_event, now_ns)
        if abs(ts_recv - ts_event) < LATE_NS:  # the clocks agree, so new sockets can be judged by this delay
            self._venue_least_delay.observe(now_ns - ts_event, now_ns)
        on_time = now_ns - min(self._least_delay.at(now_ns), self._venue_least_delay.at(now_ns))
        self._newest_ts_event = max(self._newest_ts_event, ts_event)
        self.lag_ns = on_time - self._newest_ts_event
        return on_time - ts_event > LATE_NS

    def fault(self, now_ns: int) -> str | None:
        """Returns why its books may not be current. A fault lasts one more interval, in case a backlog follows."""
        limit_ns = MISSED_HEARTBEATS * self._interval_ns
        if now_ns - self.heard_ns >= limit_ns:
            self.declare_silent(now_ns)
        elif now_ns - self.beat_ns >= limit_ns:
            self._fault, self._fault_ns = "the venue's heartbeats have stopped", now_ns
        elif self.lag_ns >= limit_ns:
            self._fault, self._fault_ns = "the venue's data is arriving late", now_ns
        elif self._fault and now_ns - self._fault_ns >= self._interval_ns:
            self._fault = self.failing_since_ns = None
        if self._fault and self.failing_since_ns is None:
            self.failing_since_ns = now_ns
        return self._fault


class RateHistory:
    """Compares the message rate with its geometric mean for that half hour, which bursts barely move."""

    def __init__(self) -> None:
        self.count = 0
        self.alert: str | None = None
        self._slots: dict[int, tuple[int, float]] = {}  # windows seen, and their mean logarithm
        self._stopped = False

    def close_window(self, wall_ns: int) -> bool:
        """Ends the current window. Returns True if a usually busy stream has just stopped altogether."""
        slot, count, self.count = wall_ns // _SLOT_NS % _SLOTS_A_DAY, self.count, 0
        known = (self._slots.get(each % _SLOTS_A_DAY, (0, 0.0)) for each in (slot, slot - 1))
        usual = next((math.expm1(mean) for windows, mean in known if windows >= _WINDOWS_MIN), 0.0)
        low = usual >= _BUSY_MESSAGES and count < usual / 10
        seconds = RATE_WINDOW_NS // SECOND
        self.alert = f"{count} messages in {seconds} s, where {usual:.0f} are usual at this time" if low else None
        windows, mean = self._slots.get(slot, (0, 0.0))
        windows = min(windows + 1, _WINDOWS_REMEMBERED)
        self._slots[slot] = windows, mean + (math.log1p(count) - mean) / windows
        was_stopped, self._stopped = self._stopped, low and (self._stopped or not count)
        return self._stopped and not was_stopped
