"""The relay's own bugs, once they have been contained."""

import logging
import traceback
from collections import Counter

from bookcast_relay.counters import RelayCounters

log = logging.getLogger("bookcast.relay")


class Faults:
    def __init__(self, counters: RelayCounters) -> None:
        self._counters = counters
        self._by_place: Counter[tuple[str, int | None]] = Counter()

    def note(self, error: Exception, activity: str) -> str:
        """Counts and logs it, and returns the reason to give. A bug that recurs is logged ever more rarely."""
        self._counters.internal_errors += 1
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        self._by_place[frame.f_code.co_filename, line] += 1
        if (count := self._by_place[frame.f_code.co_filename, line]).bit_count() == 1:
            log.error("internal error while %s (%d from this place so far)", activity, count, exc_info=error)
        return f"an internal error ({type(error).__name__}), which has been logged"
