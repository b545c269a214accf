"""A client's place in one instrument, as it restates it to any relay."""

from typing import Any, NamedTuple

from bookcast_core.feed import NAME_CHARACTERS_MAX
from bookcast_core.freshness import check_time
from bookcast_core.protocol.wire import Malformed, optional, required
from bookcast_core.tape.events import ID_CHARACTERS_MAX, PhaseMark, TradeMark


class Cursor(NamedTuple):
    """How far a client has got with one instrument. It is all that any relay needs to carry on."""

    epoch: str
    state_seq: int | None  # it must never be sent an older book than this
    whole: bool  # it holds the full book at that sequence, to build on
    event_seq: int | None  # None until its place in this epoch's events is known
    trades: bool  # False if it was following only phases
    trade: TradeMark | None
    proved_ns: int  # when its tape was last known to be whole
    phase: PhaseMark | None = None  # None if it does not say

    def to_fields(self, now_ns: int) -> dict[str, Any]:
        fields = self._asdict()
        fields["age_ns"] = min(now_ns - fields.pop("proved_ns"), 1 << 59)
        if self.phase is None:
            del fields["phase"]
        return fields

    @classmethod
    def from_fields(cls, fields: dict[str, Any], now_ns: int) -> "Cursor":
        trade = None if fields.get("trade") is None else TradeMark.parse(fields["trade"])
        if trade and len(trade.id) > ID_CHARACTERS_MAX:
            trade = trade._replace(id="")  # it is not kept, and the place is found by the time instead
        state_seq, event_seq = optional(fields, "state_seq", int), optional(fields, "event_seq", int)
        epoch = required(fields, "epoch", str)
        if len(epoch) > NAME_CHARACTERS_MAX or not all(0 <= (seq or 0) < 1 << 62 for seq in (state_seq, event_seq)):
            raise Malformed("a cursor is out of range")
        proved_ns = now_ns - check_time(fields.get("age_ns"))
        whole, trades = bool(fields.get("whole")), bool(fields.get("trades"))
        phase = None if fields.get("phase") is None else PhaseMark.parse(fields["phase"])
        return cls(epoch, state_seq, whole, event_seq, trades, trade, proved_ns, phase)
