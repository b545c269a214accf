"""How a relay shares its turns between reading the trunk, sending to sessions and chores.

Reading and sending each have a cost for each pass, whatever it carries. So a busy relay does best with few, large
passes: it reads all that waits, and then sends to all its sessions. Where the two would make one turn too long, they
take a turn each.
"""

from collections.abc import Callable
from typing import Final

from bookcast_core.freshness import MS
from bookcast_relay.chores import Budget
from bookcast_relay.fanout.delivery import Delivery

_READING_TURNS_MAX: Final = 2  # The relay reads for at most this many turns in a row while sessions wait.
_READING_NS_PER_SEND: Final = 10_000
_TURNS_PER_ROUND: Final = 4
_SENDS_MIN: Final = 34
_SENDING_NS_MIN: Final = 10 * MS
_TURN_NS: Final = 32 * MS  # Sending stops this far into a turn, which leaves room for chores.
_SPARE_NS_MIN: Final = MS
_SPARE_NS_MAX: Final = 8 * MS
_SPARE_NS_WHEN_LATE: Final = 5 * MS  # Chores get only this much of a turn that has already taken `_LATE_NS`.
_LATE_NS: Final = 15 * MS
_FULL_NS: Final = 25 * MS


class Pace:
    def __init__(self, clock: Callable[[], int], sending_ns_max: int) -> None:
        self._clock = clock
        self._sending_ns_max = sending_ns_max
        self._reading_turns = self._reading_ns = self._trunk_ns = 0  # These count from the last pass of sends.
        self._sends_due = self._sending_ns = 0  # These are what is left of the present pass.
        self._chores_put_off = False

    @property
    def is_sending(self) -> bool:
        """Whether a pass of sends is half done. The trunk is not read until it ends."""
        return self._sends_due > 0

    def note_reading(self, reading_ns: int, trunk_ns: int, sessions: int, *, more: bool) -> None:
        """Sends go to a share of the sessions, so that an update waits for one round of them and not two.

        That pays only while reading is cheap, so the share grows with the time that reading took.
        """
        self._reading_turns += 1
        self._reading_ns += reading_ns
        self._trunk_ns += trunk_ns
        if not more or self._reading_turns >= _READING_TURNS_MAX:
            share = -(-sessions // _TURNS_PER_ROUND)
            self._sends_due = max(share, _SENDS_MIN, self._reading_ns // _READING_NS_PER_SEND)
            self._sending_ns = min(max(2 * self._trunk_ns, _SENDING_NS_MIN), 2 * self._sending_ns_max)
            self._reading_turns = self._reading_ns = self._trunk_ns = 0

    def send(self, delivery: Delivery, turn_began_ns: int, *, storm: bool) -> None:
        if self._sends_due and delivery.urgent:
            length_ns = min(self._sending_ns, self._sending_ns_max, turn_began_ns + _TURN_NS - self._clock())
            self._sends_due = delivery.send_urgent(Budget(self._clock, length_ns), self._sends_due, storm=storm)
            self._sending_ns -= max(length_ns, MS)
        if self._sending_ns <= 0 or not delivery.urgent:
            self._sends_due = 0

    def spare_time(self, taken_ns: int, *, storm: bool) -> Budget | None:
        """The budget for chores in a turn that has already taken `taken_ns`. They never miss two turns in a row."""
        # One step can be a whole snapshot, which a turn that has just loaded another has no room for.
        self._chores_put_off = taken_ns > _FULL_NS and not self._chores_put_off
        if self._chores_put_off:
            return None
        spare_ns = max(taken_ns // (1 if storm else 4), _SPARE_NS_MIN)
        return Budget(self._clock, min(spare_ns, _SPARE_NS_WHEN_LATE if taken_ns > _LATE_NS else _SPARE_NS_MAX))
