"""A reader's last defence against a repeat: it remembers recent events, and drops any that another epoch sends again.

A relay knows only the reader's last trade. So it cannot tell when a restarted handler sends old trades under new
stamps, or which breaks and phases the reader had after that trade.
"""

from typing import Final

from bookcast_core.protocol.records import BreakRecord, EventRecord, PhaseRecord, TradeRecord

REPEATED: Final = "the feed's new epoch sent trades that match earlier ones, and they were dropped"
REMEMBERED_DEFAULT: Final = 32_768


class Repeats:
    """All of a reader's instruments share one. It remembers at least the last `capacity` events."""

    __slots__ = ("_capacity", "_epochs", "_phases")

    def __init__(self, capacity: int = REMEMBERED_DEFAULT) -> None:
        self._capacity = capacity
        self._epochs: tuple[dict[int, str], dict[int, str]] = {}, {}  # Two generations of epochs, by an event's hash.
        self._phases: dict[str, tuple[str, str]] = {}  # each instrument's last phase, with the epoch that told it

    def is_repeat(self, name: str, source: str, epoch: str, record: EventRecord) -> bool:
        """Asking twice about one event gives the same answer.

        A dropped trade may have been a new one that only looks the same, so tell the application of each run of
        them with a gap whose reason is `REPEATED`.
        """
        identity = _identity(name, source, record)
        if identity is None:
            return False
        phase = record.phase if type(record) is PhaseRecord else None
        if phase is not None and record.ts_event == record.ts_recv:  # Each handler has given it a stamp of its own.
            last_phase, told_by = self._phases.get(name, (None, epoch))
            if phase == last_phase and told_by != epoch:
                return True
        newer, older = self._epochs
        if len(newer) >= self._capacity:
            newer, older = self._epochs = {}, newer
        repeat = newer.setdefault(identity, older.get(identity, epoch)) != epoch
        if phase is not None and not repeat:
            self._phases[name] = phase, epoch
        return repeat

    def forget(self, name: str, source: str, epoch: str, record: EventRecord) -> None:
        """Undoes `is_repeat`, for an event that was not delivered after all."""
        identity = _identity(name, source, record)
        for epochs in self._epochs:
            if identity is not None and epochs.get(identity) == epoch:
                del epochs[identity]
        if isinstance(record, PhaseRecord) and self._phases.get(name) == (record.phase, epoch):
            del self._phases[name]


def _identity(name: str, source: str, record: EventRecord) -> int | None:
    if isinstance(record, TradeRecord):
        # A simulation makes the same trades anew each time that it starts.
        return None if source == "sim" else hash((name, record.trade_id, record.price, record.size))
    if isinstance(record, BreakRecord):
        return hash((name, record.trade_id))
    return hash((name, record.phase, record.ts_event)) if isinstance(record, PhaseRecord) else None
