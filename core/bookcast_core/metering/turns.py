"""The longest that a node has lately kept everyone waiting."""

import time
from collections.abc import Callable
from typing import Final

from bookcast_core.freshness import MS, SECOND

_MINUTE_NS: Final = 60 * SECOND


class TurnMeter:
    """Keeps the worst turn of this minute and the last. A turn starts and stops on one thread.

    Elapsed time far above CPU time means that the host, and not the node's own work, held it up.
    """

    def __init__(
        self, now_ns: Callable[[], int] = time.monotonic_ns, cpu_ns: Callable[[], int] = time.thread_time_ns
    ) -> None:
        self._now_ns = now_ns
        self._cpu_ns = cpu_ns
        self._worst_ns = self._worst_cpu_ns = 0
        self._last_minute = 0, 0
        self._minute_ends_ns = now_ns() + _MINUTE_NS
        self.start()

    def start(self) -> None:
        self._started_ns, self._started_cpu_ns = self._now_ns(), self._cpu_ns()

    def stop(self) -> None:
        now_ns = self._now_ns()
        if now_ns >= self._minute_ends_ns:
            self._last_minute = self._worst_ns, self._worst_cpu_ns
            self._worst_ns = self._worst_cpu_ns = 0
            self._minute_ends_ns = now_ns + _MINUTE_NS
        elapsed_ns = now_ns - self._started_ns
        if elapsed_ns > self._worst_cpu_ns:  # the CPU clock is a system call, and a shorter turn cannot be the worst
            self._worst_ns = max(self._worst_ns, elapsed_ns)
            self._worst_cpu_ns = max(self._worst_cpu_ns, self._cpu_ns() - self._started_cpu_ns)

    def facts(self) -> dict[str, float]:
        elapsed_ns, cpu_ns = map(max, self._last_minute, (self._worst_ns, self._worst_cpu_ns))
        return {"worst_turn_ms": round(elapsed_ns / MS, 1), "worst_turn_cpu_ms": round(cpu_ns / MS, 1)}
