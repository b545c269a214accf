"""Bybit v5, spot and linear."""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Final, Generic, Literal, TypeVar
from urllib.parse import unquote

import msgspec

from bookcast_core.freshness import MS, SECOND
from bookcast_handler import venue
from bookcast_handler.publish.writer import Side
from bookcast_handler.venue import Channel, Decoded, Listing, Message, Print, Request, Snapshot, Update
from bookcast_handler.websocket.times import Milliseconds, from_count

T = TypeVar("T")

_DEPTH: Final = 200
_SIDES: Final[dict[str, Side]] = {"Buy": "buy", "Sell": "sell"}


class _Envelope(msgspec.Struct):
    topic: str = ""
    type: str = ""
    ts: Milliseconds = 0
    cts: Milliseconds = 0
    data: msgspec.Raw = msgspec.Raw()
    op: str = ""
    success: bool = True
    ret_msg: str = ""


class _Book(msgspec.Struct):
    s: str
    b: list[tuple[str, str]]
    a: list[tuple[str, str]]
    u: int


class _Trade(msgspec.Struct):
    T: Milliseconds
    s: str
    S: Literal["Buy", "Sell"]
    v: str
    p: str
    i: str


class _PastTrade(msgspec.Struct):
    execId: str
    price: str
    size: str
    side: Literal["Buy", "Sell"]
    time: Decimal


class _Instrument(msgspec.Struct):
    symbol: str
    status: str
    priceFilter: dict[str, object]
    lotSizeFilter: dict[str, object]


class _Page(msgspec.Struct, Generic[T]):
    rows: list[T] = msgspec.field(name="list", default_factory=list)
    nextPageCursor: str = ""


class _Reply(msgspec.Struct, Generic[T]):
    retCode: int
    retMsg: str
    result: _Page[T]

    def page(self) -> _Page[T]:
        if self.retCode:
            raise ValueError(f"{self.retMsg} (code {self.retCode})")
        return self.result


_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_decode_book: Final = msgspec.json.Decoder(_Book).decode
_decode_trades: Final = msgspec.json.Decoder(list[_Trade]).decode


def _listing(instrument: _Instrument) -> Listing:
    sizes = instrument.lotSizeFilter
    steps = instrument.priceFilter.get("tickSize"), sizes.get("qtyStep") or sizes.get("basePrecision")
    tick, lot = (step if isinstance(step, str) else None for step in steps)
    return Listing(instrument.symbol, tick, lot, instrument.status == "Trading")


class BybitSpot(venue.Adapter):
    sequencing = venue.Sequencing(
        unit=venue.Unit.SYMBOL,
        increment=venue.Increment.RANGE,
        restart=venue.Restart.EACH_SUBSCRIPTION,
        heartbeat_has_sequence=False,
        retransmission=False,
        alignment=venue.Alignment.IN_STREAM,
    )
    access = venue.Access(
        stream_url="wss://stream.bybit.com",
        rest_url="https://api.bybit.com",
        routes={"/v5/public/spot": venue.CHANNELS},
        symbols_per_connection=100,
        symbols_per_message=10,
        messages=venue.Rate(20, SECOND),
        connections=venue.Rate(500, 300 * SECOND),
        weight=venue.Rate(600, 5 * SECOND),
        heartbeat_ns=2 * SECOND,
        probe='{"op":"ping"}',
        quiet_probe_ns=500 * MS,
    )
    _category = "spot"
    _history_limit = 60

    def __init__(self) -> None:
        self._depths: dict[str, str] = {}

    def frame(self, data: str) -> Decoded:
        envelope = _decode_envelope(data)
        channel, *details = envelope.topic.split(".")
        try:
            if channel == "orderbook" and len(details) == 2:
                return self._book(envelope, *details)
            if channel == "publicTrade":
                trades = _decode_trades(envelope.data)
                return [Print(each.s, each.i, each.p, each.v, _SIDES[each.S], each.T * MS) for each in trades]
        except ValueError as error:
            raise venue.Unreadable(error, details[-1] if details else None, books=channel == "orderbook") from None
        if envelope.op in ("ping", "pong"):
            return [venue.Heartbeat()]
        if envelope.success or envelope.op == "unsubscribe" or "already subscribed" in envelope.ret_msg:
            return []
        return [venue.Refusal(envelope.ret_msg)]

    def subscription(self, channel: Channel, symbols: Sequence[str], *, wanted: bool) -> str:
        topics = [
            f"orderbook.{_DEPTH}.{symbol}" if channel == "book" else f"publicTrade.{symbol}" for symbol in symbols
        ]
        return msgspec.json.encode({"op": "subscribe" if wanted else "unsubscribe", "args": topics}).decode()

    def listing_request(self) -> Request:
        return Request("/v5/market/instruments-info", {"category": self._category, "limit": 1000})

    def listings(self, data: str) -> tuple[list[Listing], Request | None]:
        page, first = msgspec.json.decode(data, type=_Reply[_Instrument]).page(), self.listing_request()
        following = first._replace(query={**first.query, "cursor": unquote(page.nextPageCursor)})
        return [_listing(row) for row in page.rows], following if page.nextPageCursor else None

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        query: dict[str, str | int] = {"category": self._category, "symbol": since.symbol, "limit": self._history_limit}
        return Request("/v5/market/recent-trade", query)

    def history(self, symbol: str, data: str) -> list[Print]:
        rows = reversed(msgspec.json.decode(data, type=_Reply[_PastTrade]).page().rows)
        return [
            Print(symbol, row.execId, row.price, row.size, _SIDES[row.side], from_count(row.time, MS)) for row in rows
        ]

    def _book(self, envelope: _Envelope, depth: str, symbol: str) -> list[Message]:
        # Each depth has a sequence of its own, so only the first one heard counts.
        if not depth.isdecimal() or self._depths.setdefault(symbol, depth) != depth:
            return []
        book, ts_event = _decode_book(envelope.data), (envelope.cts or envelope.ts) * MS
        if envelope.type == "snapshot":
            return [Snapshot(book.s, book.b, book.a, ts_event, book.u)]
        if envelope.type != "delta":
            raise ValueError(f"a book message is of type {envelope.type!r}")
        return [Update(book.s, book.b, book.a, ts_event, book.u, book.u)]


class BybitLinear(BybitSpot):
    access = replace(BybitSpot.access, routes={"/v5/public/linear": venue.CHANNELS})
    _category = "linear"
    _history_limit = 1000
