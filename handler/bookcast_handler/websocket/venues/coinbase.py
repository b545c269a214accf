"""Coinbase Advanced Trade."""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Final, Literal
from urllib.parse import quote

import msgspec

from bookcast_core.freshness import SECOND
from bookcast_handler import venue
from bookcast_handler.publish.writer import Side
from bookcast_handler.venue import Channel, Decoded, Listing, Message, Print, Request, Snapshot, Update
from bookcast_handler.websocket.times import epoch_ns
from bookcast_handler.websocket.venues.batches import BatchReader, in_trade_order

_PRODUCTS: Final = "/api/v3/brokerage/market/products"


class _Envelope(msgspec.Struct):
    channel: str = ""
    timestamp: datetime | None = None
    sequence_num: int | None = None
    events: msgspec.Raw = msgspec.Raw()
    type: str = ""
    message: str = ""


class _Level(msgspec.Struct, gc=False):
    side: Literal["bid", "offer"]
    price_level: str
    new_quantity: str


class _Book(msgspec.Struct):
    type: Literal["snapshot", "update"]
    product_id: str
    updates: list[_Level]


class _Trade(msgspec.Struct):
    product_id: str
    trade_id: str
    price: str
    size: str
    time: datetime
    side: str


class _Trades(msgspec.Struct):
    trades: msgspec.Raw
    type: str = ""


class _Product(msgspec.Struct):
    product_id: str
    price_increment: str = ""
    quote_increment: str = ""
    base_increment: str = ""
    trading_disabled: bool = False
    alias: str | None = None  # the product whose book it shares, and under whose name the stream reports it


class _Products(msgspec.Struct):
    products: list[_Product]


_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_decode_trades: Final = msgspec.json.Decoder(list[_Trades]).decode
_BOOKS: Final = BatchReader(_Book, "product_id", books=True)
_TRADES: Final = BatchReader(_Trade, "product_id", books=False)


def _book(book: _Book, ts_event: int | None) -> Message:
    bids = [(level.price_level, level.new_quantity) for level in book.updates if level.side == "bid"]
    asks = [(level.price_level, level.new_quantity) for level in book.updates if level.side == "offer"]
    return (Snapshot if book.type == "snapshot" else Update)(book.product_id, bids, asks, ts_event)


def _print(trade: _Trade, *, resent: bool) -> Print:
    """The venue reports the maker's side and a `Print` has the taker's, so the side is reversed."""
    side: Side | None = "sell" if trade.side == "BUY" else "buy" if trade.side == "SELL" else None
    return Print(trade.product_id, int(trade.trade_id), trade.price, trade.size, side, epoch_ns(trade.time), resent)


def _prints(batches: list[_Trades]) -> list[Message]:
    """The venue sends the newest trade first, so they are sorted."""
    pages = [_TRADES.read(batch.trades, partial(_print, resent=batch.type == "snapshot")) for batch in batches]
    return in_trade_order([*chain.from_iterable(pages)])


def _listing(product: _Product) -> Listing:
    tick = product.price_increment or product.quote_increment
    return Listing(product.product_id, tick or None, product.base_increment or None, not product.trading_disabled)


class Coinbase(venue.Adapter):
    sequencing = venue.Sequencing(
        unit=venue.Unit.CONNECTION,
        increment=venue.Increment.RANGE,
        restart=venue.Restart.EACH_SUBSCRIPTION,
        heartbeat_has_sequence=True,
        retransmission=False,
        alignment=venue.Alignment.IN_STREAM,
    )
    access = venue.Access(
        stream_url="wss://advanced-trade-ws.coinbase.com",
        rest_url="https://api.coinbase.com",
        routes={"/": venue.CHANNELS},
        symbols_per_connection=20,  # a gap makes them all stale, and a snapshot can be megabytes
        symbols_per_message=10,
        messages=venue.Rate(8, SECOND),
        connections=venue.Rate(2, SECOND),  # the venue allows 8, but each must get its turn to subscribe within 5 s
        weight=venue.Rate(10, SECOND),
        heartbeat_ns=SECOND,
        quiet_probe_ns=SECOND // 2,
        greeting=('{"type":"subscribe","channel":"heartbeats"}',),
    )

    def frame(self, data: str) -> Decoded:
        envelope = _decode_envelope(data)
        if envelope.sequence_num is None:
            if envelope.type == "error":
                return [venue.Refusal(envelope.message)]
            raise ValueError("a message has no `sequence_num`")
        position = venue.Position(envelope.sequence_num)
        if envelope.channel == "l2_data":
            ts_event = epoch_ns(envelope.timestamp) if envelope.timestamp else None
            return [position, *_BOOKS.read(envelope.events, lambda book: _book(book, ts_event))]
        if envelope.channel == "market_trades":
            return [position, *_prints(_decode_trades(envelope.events))]
        return [position, venue.Heartbeat()] if envelope.channel == "heartbeats" else [position]

    def subscription(self, channel: Channel, symbols: Sequence[str], *, wanted: bool) -> str:
        kind, name = "subscribe" if wanted else "unsubscribe", "level2" if channel == "book" else "market_trades"
        return msgspec.json.encode({"type": kind, "product_ids": symbols, "channel": name}).decode()

    def listing_request(self) -> Request:
        return Request(_PRODUCTS, {})

    def listings(self, data: str) -> tuple[list[Listing], Request | None]:
        products = msgspec.json.decode(data, type=_Products).products
        return [_listing(product) for product in products if product.alias in (None, "", product.product_id)], None

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        query = {"limit": 1000, "start": since.ts_event // SECOND, "end": until_ns // SECOND + 1}
        return Request(f"{_PRODUCTS}/{quote(since.symbol, safe='')}/ticker", query)

    def history(self, symbol: str, data: str) -> list[Print]:
        trades = msgspec.json.decode(msgspec.json.decode(data, type=_Trades).trades, type=list[_Trade])
        return sorted((_print(trade, resent=False) for trade in trades), key=lambda trade: trade.id)
