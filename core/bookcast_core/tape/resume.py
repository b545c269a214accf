"""How a reader's tape goes on at another node, or in another epoch. Relays and the recorder share this policy."""

from typing import Any, Final, NamedTuple

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import SECOND
from bookcast_core.log import Log
from bookcast_core.protocol.records import PhaseMark, TradeMark
from bookcast_core.protocol.requests import CursorFields
from bookcast_core.tape.events import last_trade, next_trade
from bookcast_core.tape.splice import Splicer

UNJOINED: Final = "the feed has a new epoch, whose tape does not join the old one"

_WARNING_NS: Final = 5 * SECOND


class Cursor(NamedTuple):
    """How far a client has got with one instrument. It is all that any relay needs to carry on."""

    epoch: str
    state_seq: int | None  # The client must never be sent an older book than this.
    whole: bool  # It holds the full book at that sequence, to build on.
    event_seq: int | None  # It is None until its place in this epoch's events is known.
    trades: bool  # It is False if the client was following only phases.
    trade: TradeMark | None
    proved_ns: int  # When its tape was last known to be whole.
    phase: PhaseMark | None = None  # It is None if the client does not say.

    @classmethod
    def restated(cls, sent: CursorFields, now_ns: int) -> "Cursor":
        trade, phase = sent.trade and sent.trade.bounded(), sent.phase and sent.phase.bounded()
        proved_ns = now_ns - sent.age_ns
        return cls(sent.epoch, sent.state_seq, sent.whole, sent.event_seq, sent.trades, trade, proved_ns, phase)

    def to_fields(self, now_ns: int) -> dict[str, Any]:
        fields = self._asdict()
        fields["age_ns"] = min(now_ns - fields.pop("proved_ns"), 1 << 59)
        if self.phase is None:
            del fields["phase"]
        return fields


class TapeStart(NamedTuple):
    event_seq: int  # Events go on after this one.
    gap: str | None  # Why some may be missing, unless the reader has been told already.
    trade: TradeMark | None = None  # The reader's last trade as this epoch has it, if it does.
    final: bool = True  # Otherwise the search goes on, and the reader may have only the events before the first trade.


class Resumption:
    """One reader's way into an epoch that is new to it. Call `step` until it gives a final start."""

    def __init__(
        self, feed: Feed[BookState], log: Log, trade: TradeMark | None, proved_ns: int, since_seq: int, now_ns: int
    ) -> None:
        """The reader's tape was whole at `proved_ns`. If it has had no trade, it goes on after `since_seq`."""
        self.scanning = False  # The last step left some of the log to be searched.
        self._log = log
        self._since_seq = since_seq
        # If the new handler began after the reader last heard from the old one, nobody was listening for a while.
        self._restarted = feed.started_ns + feed.clock_offset_ns > proved_ns
        self._splicer = Splicer(feed, log, trade, now_ns, restarted=self._restarted) if trade else None
        self._warning_ns = now_ns + _WARNING_NS if self._restarted else None
        self._warned = False

    def step(self, now_ns: int) -> TapeStart | None:
        """None while the reader must wait."""
        log = self._log
        if self._splicer is None:
            return TapeStart(self._since_seq, UNJOINED if self._restarted else None, last_trade(log, self._since_seq))
        self.scanning = not self._splicer.scan()
        if self.scanning:
            return None
        if found := self._splicer.place(now_ns):
            return TapeStart(found.cursor, None if found.whole or self._warned else UNJOINED, found.mark)
        if self._warning_ns is not None and now_ns >= self._warning_ns:
            self._warning_ns, self._warned = None, True  # A loss is so likely by now that the reader should hear.
            return TapeStart(0, UNJOINED, final=False)
        return TapeStart(0, None, final=False) if log.head and self.has_missed_nothing() else None

    def has_missed_nothing(self) -> bool:
        """A standby that has listened throughout, and has heard no trade, has missed none. Its first will tell."""
        return not self._restarted and next_trade(self._log, 0) is None

    def waits_for_time(self) -> bool:
        """Whether the outcome can change with no new event."""
        return self._warning_ns is not None or next_trade(self._log, 0) is not None
