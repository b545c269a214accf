"""What the stream holds besides books."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from bookcast_core.book.numbers import to_decimal
from bookcast_core.protocol.wire import CloseReason, Record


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
    def from_record(cls, instrument: str, record: Record) -> "Trade":
        ts_event, ts_recv, trade_id, price, size, side = record[5:11]
        late = len(record) > 11 and record[11] is True
        return cls(instrument, trade_id, ts_event, ts_recv, to_decimal(price), to_decimal(size), side, late)


@dataclass(frozen=True, slots=True)
class Bar:
    """The trades whose `ts_event` is in the `interval` seconds from `start`."""

    instrument: str
    interval: float
    start: int
    open: Decimal
    high: Decimal
    low: Decimal
    close: Decimal
    volume: Decimal
    final: bool  # until then it is provisional, and a later Bar with the same start replaces it
    incomplete: bool  # some of its trades may be missing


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


class Refused(ConnectionError):
    """Every relay has turned this client away, for a reason that trying again will not cure."""

    def __init__(self, message: str, reason: CloseReason) -> None:
        super().__init__(message)
        self.reason = reason
