"""Kraken spot, WebSocket v2."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Final, Literal

import msgspec

from bookcast_core.book.numbers import DIGITS_MAX, at_exponent
from bookcast_core.book.replica import BookState
from bookcast_core.freshness import SECOND
from bookcast_handler import venue
from bookcast_handler.publish.writer import Side
from bookcast_handler.venue import Channel, Decoded, Listing, Message, Print, Request, Snapshot, Update
from bookcast_handler.websocket.times import epoch_ns, from_count
from bookcast_handler.websocket.venues.batches import BatchReader, in_trade_order

_DEPTHS: Final = (10, 25, 100, 500, 1000)
_DEPTH: Final = 100
_CHECKSUM_DEPTH: Final = 10
_V2_ASSETS: Final = {"XBT": "BTC", "XDG": "DOGE"}  # REST still has the old names
_SIDES: Final[dict[str, Side]] = {"b": "buy", "s": "sell"}
_HARMLESS_ERRORS: Final = ("already subscribed", "subscription not found")


class _Ack(msgspec.Struct):
    channel: str = ""
    symbol: str = ""
    depth: int | None = None


class _Envelope(msgspec.Struct):
    channel: str = ""
    type: str = ""
    data: msgspec.Raw = msgspec.Raw()
    method: str = ""
    success: bool = False
    result: _Ack | None = None
    error: str = ""


# The numbers are JSON numbers. As Decimal they keep every digit, the padding included.
class _Level(msgspec.Struct):
    price: Decimal
    qty: Decimal


class _Book(msgspec.Struct):
    symbol: str
    checksum: int
    bids: list[_Level] = []
    asks: list[_Level] = []
    timestamp: datetime | None = None


class _Trade(msgspec.Struct):
    symbol: str
    side: Side
    price: Decimal
    qty: Decimal
    trade_id: int
    timestamp: datetime


class _Pair(msgspec.Struct):
    symbol: str
    price_precision: int
    qty_precision: int
    price_increment: Decimal | None = None
    qty_increment: Decimal | None = None


class _Instruments(msgspec.Struct):
    pairs: list[_Pair] = []


class _Reply(msgspec.Struct):
    error: list[str] = []
    result: dict[str, msgspec.Raw] = {}


class _AssetPair(msgspec.Struct):
    lot_decimals: int
    wsname: str = ""
    tick_size: str | None = None
    status: str = "online"


class _PastTrade(msgspec.Struct, array_like=True):
    price: str
    volume: str
    time: Decimal
    side: Literal["b", "s"]
    order_type: str
    miscellaneous: str
    id: int


_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_BOOKS: Final = BatchReader(_Book, "symbol", books=True)
_TRADES: Final = BatchReader(_Trade, "symbol", books=False)
_decode_instruments: Final = msgspec.json.Decoder(_Instruments).decode


@dataclass(frozen=True, slots=True)
class Checksum:
    value: int
    price_decimals: int
    size_decimals: int

    def __call__(self, book: BookState) -> bool:
        return checksum(book, self.price_decimals, self.size_decimals) == self.value


def checksum(book: BookState, price_decimals: int, size_decimals: int) -> int:
    """Without its point and leading zeros, a number at the pair's precision is just its mantissa."""
    scale = book.scale
    bids, asks = book.levels.top(_CHECKSUM_DEPTH)
    text = "".join(
        f"{_mantissa(scale.price(key), scale.price_exponent, price_decimals)}"
        f"{_mantissa(size, scale.size_exponent, size_decimals)}"
        for keys, sizes in (asks, bids)
        for key, size in zip(reversed(keys), reversed(sizes))
    )
    return zlib.crc32(text.encode())


def _mantissa(value: int, exponent: int, decimals: int) -> int:
    finest = min(exponent, -decimals)
    return at_exponent((value, exponent), finest) // at_exponent((1, -decimals), finest)


def _decimals(number: Decimal) -> int:
    exponent = number.as_tuple().exponent
    return -exponent if isinstance(exponent, int) else 0


def _print(trade: _Trade, *, resent: bool) -> Print:
    price, size = str(trade.price), str(trade.qty)
    return Print(trade.symbol, trade.trade_id, price, size, trade.side, epoch_ns(trade.timestamp), resent)


def _result(data: str) -> dict[str, msgspec.Raw]:
    reply = msgspec.json.decode(data, type=_Reply)
    if not reply.result:
        raise ValueError(", ".join(reply.error) or "the reply has no result")
    return reply.result


def _pair_listing(pair: _AssetPair) -> Listing:
    symbol = "/".join(_V2_ASSETS.get(asset, asset) for asset in pair.wsname.split("/"))
    return Listing(symbol, pair.tick_size, f"1e{-pair.lot_decimals}", pair.status in ("online", "limit_only"))


class Kraken(venue.Adapter):
    sequencing = venue.Sequencing(
        unit=venue.Unit.NONE,
        increment=venue.Increment.CHECKSUM,
        restart=venue.Restart.EACH_SUBSCRIPTION,
        heartbeat_has_sequence=False,
        retransmission=False,
        alignment=venue.Alignment.IN_STREAM,
    )
    access = venue.Access(
        stream_url="wss://ws.kraken.com",
        rest_url="https://api.kraken.com",
        routes={"/v2": venue.CHANNELS},
        symbols_per_connection=100,
        symbols_per_message=25,
        messages=venue.Rate(10, SECOND),
        connections=venue.Rate(5, 20 * SECOND),
        weight=venue.Rate(5, 5 * SECOND),
        heartbeat_ns=SECOND,
        probe='{"method":"ping"}',
        quiet_probe_ns=SECOND // 2,
        greeting=('{"method":"subscribe","params":{"channel":"instrument"}}',),
    )

    def __init__(self) -> None:
        self._depths: dict[str, int] = {}
        self._stated_decimals: dict[str, tuple[int, int]] = {}
        self._seen_decimals: dict[str, tuple[int, int]] = {}

    def frame(self, data: str) -> Decoded:
        envelope = _decode_envelope(data)
        is_snapshot = envelope.type == "snapshot"
        if envelope.channel == "book":
            return _BOOKS.read(envelope.data, lambda book: self._book(book, is_snapshot))
        try:
            if envelope.channel == "trade":
                return in_trade_order(_TRADES.read(envelope.data, lambda trade: _print(trade, resent=is_snapshot)))
            if envelope.channel == "instrument":
                return [self._listing(pair) for pair in _decode_instruments(envelope.data).pairs]
        except ValueError as error:
            raise venue.Unreadable(error, books=False) from None
        if envelope.channel == "heartbeat" or envelope.method == "pong":
            return [venue.Heartbeat()]
        if envelope.error and not envelope.error.lower().startswith(_HARMLESS_ERRORS):
            return [venue.Refusal(envelope.error)]
        ack = envelope.result
        if envelope.success and ack and ack.channel == "book":
            if envelope.method == "unsubscribe":
                return [venue.Interruption(ack.symbol, "unsubscribed from the venue's book; waiting for a snapshot")]
            if ack.depth and ack.depth > 0:
                self._depths[ack.symbol] = ack.depth
        return []

    def subscription(self, channel: Channel, symbols: Sequence[str], *, wanted: bool) -> str:
        params: dict[str, object] = {"channel": "book", "depth": _DEPTH} if channel == "book" else {"channel": "trade"}
        params |= {"symbol": symbols, "snapshot": True} if wanted else {"symbol": symbols}
        return msgspec.json.encode({"method": "subscribe" if wanted else "unsubscribe", "params": params}).decode()

    def listing_request(self) -> Request:
        return Request("/0/public/AssetPairs", {})

    def listings(self, data: str) -> tuple[list[Listing], Request | None]:
        pairs = [msgspec.json.decode(pair, type=_AssetPair) for pair in _result(data).values()]
        return [_pair_listing(pair) for pair in pairs if pair.wsname], None

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        return Request("/0/public/Trades", {"pair": since.symbol, "since": since.ts_event // SECOND - 1})

    def history(self, symbol: str, data: str) -> list[Print]:
        pages = [page for name, page in _result(data).items() if name != "last"]
        rows = (row for page in pages for row in msgspec.json.decode(page, type=list[_PastTrade]))
        return [
            Print(symbol, row.id, row.price, row.volume, _SIDES[row.side], from_count(row.time, SECOND)) for row in rows
        ]

    def _listing(self, pair: _Pair) -> Listing:
        self._stated_decimals[pair.symbol] = pair.price_precision, pair.qty_precision
        tick, lot = (None if step is None else str(step) for step in (pair.price_increment, pair.qty_increment))
        return Listing(pair.symbol, tick, lot)

    def _book(self, book: _Book, is_snapshot: bool) -> Message:
        decimals = self._stated_decimals.get(book.symbol) or self._padding(book, is_snapshot)
        if not all(0 <= count <= DIGITS_MAX for count in decimals):
            return venue.Interruption(book.symbol, f"the venue sent a number with more than {DIGITS_MAX} decimals")
        bids, asks = ([(str(level.price), str(level.qty)) for level in side] for side in (book.bids, book.asks))
        ts_event = epoch_ns(book.timestamp) if book.timestamp else None
        verify = Checksum(book.checksum, *decimals)
        if not is_snapshot:
            return Update(book.symbol, bids, asks, ts_event, verify=verify)
        longest = max(len(bids), len(asks))
        depth = self._depths.get(book.symbol) or next((depth for depth in _DEPTHS if depth >= longest), longest)
        return Snapshot(book.symbol, bids, asks, ts_event, depth=depth, verify=verify)

    def _padding(self, book: _Book, is_snapshot: bool) -> tuple[int, int]:
        """Infers the pair's price and size decimals from how the venue pads its numbers."""
        price, size = (0, 0) if is_snapshot else self._seen_decimals.get(book.symbol, (0, 0))
        for level in (*book.bids, *book.asks):
            price, size = max(price, _decimals(level.price)), max(size, _decimals(level.qty))
        self._seen_decimals[book.symbol] = price, size
        return price, size
