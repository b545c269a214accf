"""What the stream holds besides books."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from bookcast_core.book.numbers import to_decimal
from bookcast_core.protocol.records import TradeRecord
from bookcast_core.protocol.replies import ListedInstrument
from bookcast_core.protocol.wire import CloseReason
from bookcast_core.tape.series import Bar as Bar


@dataclass(slots=True)
class Trade:
    instrument: str
    id: str
    ts_event: int
    ts_recv: int
    price: Decimal
    size: Decimal
    side: Literal["buy", "sell"] | None  # the taker's
    late: bool = False

    @classmethod
    def from_record(cls, instrument: str, record: TradeRecord) -> "Trade":
        price, size, late = to_decimal(record.price), to_decimal(record.size), record.late is True
        return cls(instrument, record.trade_id, record.ts_event, record.ts_recv, price, size, record.side, late)


@dataclass(frozen=True, slots=True)
class TradeGap:
    """Events may be missing between these two trades. An id is None where it is not known."""

    instrument: str
    after_id: str | None
    before_id: str | None
    reason: str


@dataclass(frozen=True, slots=True)
class TradeBreak:
    """The venue cancelled an earlier trade."""

    instrument: str
    id: str
    ts_event: int
    ts_recv: int


@dataclass(frozen=True, slots=True)
class Phase:
    instrument: str
    phase: str
    ts_event: int
    ts_recv: int


@dataclass(frozen=True, slots=True)
class Notice:
    """News of the connection or a subscription. docs/sdk.md lists the kinds."""

    kind: str
    message: str
    instrument: str | None = None
    reason: CloseReason | None = None


@dataclass(frozen=True, slots=True)
class Instrument:
    name: str
    feed: str
    source: str  # live, replay or sim
    tick_size: Decimal | None
    lot_size: Decimal | None

    @classmethod
    def from_listing(cls, listed: ListedInstrument) -> "Instrument":
        tick, lot = (to_decimal(size) if size else None for size in (listed.tick, listed.lot))
        return cls(listed.name, listed.feed, listed.source, tick, lot)


class Refused(ConnectionError):
    """Every relay has turned this client away, for a reason that trying again will not cure."""

    def __init__(self, message: str, reason: CloseReason) -> None:
        super().__init__(message)
        self.reason = reason
