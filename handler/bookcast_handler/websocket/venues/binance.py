"""Binance spot, USD-M and COIN-M."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, Final

import msgspec

from bookcast_core.freshness import MS, SECOND
from bookcast_handler import venue
from bookcast_handler.venue import Channel, Decoded, Listing, Message, Print, Request, Snapshot, Update
from bookcast_handler.websocket.times import Milliseconds

_Levels = list[tuple[str, str]]


class _Envelope(msgspec.Struct):
    """A combined stream wraps each payload; a single stream sends it bare."""

    stream: str = ""
    data: msgspec.Raw = msgspec.Raw()


class _Kind(msgspec.Struct):
    e: str = ""
    id: int | str | None = None  # present only in the answer to a request
    msg: str = ""
    error: object = None


class _Depth(msgspec.Struct, tag_field="e", tag="depthUpdate"):
    s: str
    E: Milliseconds
    U: int
    u: int
    b: _Levels
    a: _Levels
    T: Milliseconds | None = None
    pu: int | None = None


class _Trade(msgspec.Struct):
    p: str
    q: str
    T: Milliseconds
    m: bool
    t: int | None = None
    a: int | None = None
    s: str = ""  # not in REST history


class _SingleTrade(_Trade, tag_field="e", tag="trade"):
    pass


class _AggregateTrade(_Trade, tag_field="e", tag="aggTrade"):
    pass


_Event = _Depth | _SingleTrade | _AggregateTrade


class _Wrapped(msgspec.Struct):
    stream: str
    data: _Event


class _Book(msgspec.Struct):
    lastUpdateId: int
    bids: _Levels
    asks: _Levels
    T: Milliseconds | None = None


class _PastTrade(msgspec.Struct):
    id: int
    price: str
    qty: str
    time: Milliseconds
    isBuyerMaker: bool


class _Filter(msgspec.Struct):
    filterType: str
    tickSize: str | None = None
    stepSize: str | None = None


class _Symbol(msgspec.Struct):
    symbol: str
    filters: list[_Filter] = []
    status: str = ""
    contractStatus: str = ""  # COIN-M's name for `status`


class _ExchangeInfo(msgspec.Struct):
    symbols: list[_Symbol]


_decode_envelope: Final = msgspec.json.Decoder(_Envelope).decode
_decode_kind: Final = msgspec.json.Decoder(_Kind | list[msgspec.Raw]).decode
_decode_event: Final = msgspec.json.Decoder(_Event).decode
_decode_wrapped: Final = msgspec.json.Decoder(_Wrapped).decode
_decode_book: Final = msgspec.json.Decoder(_Book).decode

# This excludes @depth5 and the like: on futures they have the same event name, but are snapshots of the top.
_WANTED_STREAM: Final = re.compile(r"([^@]+)@(depth|trade|aggTrade)(@\w+)?")


def _listing(symbol: _Symbol) -> Listing:
    filters = {each.filterType: each for each in symbol.filters}
    price, size = (filters.get(name, _Filter(name)) for name in ("PRICE_FILTER", "LOT_SIZE"))
    return Listing(symbol.symbol, price.tickSize, size.stepSize, (symbol.status or symbol.contractStatus) == "TRADING")


def _print(symbol: str, trade_id: int | None, trade: _Trade) -> Print:
    if trade_id is None or not symbol:
        raise ValueError("a trade has no id or no symbol")
    return Print(symbol, trade_id, trade.p, trade.q, "sell" if trade.m else "buy", trade.T * MS)


class BinanceSpot(venue.Adapter):
    sequencing = venue.Sequencing(
        unit=venue.Unit.SYMBOL,
        increment=venue.Increment.RANGE,
        restart=venue.Restart.NEVER,
        heartbeat_has_sequence=False,
        retransmission=False,
        alignment=venue.Alignment.FETCHED,
    )
    access = venue.Access(
        stream_url="wss://stream.binance.com:9443",
        rest_url="https://api.binance.com",
        routes={"/stream": venue.CHANNELS},
        symbols_per_connection=200,
        symbols_per_message=50,
        messages=venue.Rate(5, SECOND),
        connections=venue.Rate(300, 300 * SECOND),
        weight=venue.Rate(6000, 60 * SECOND),
        # The venue's own pings are 20 s to 3 minutes apart: too long to wait for three.
        heartbeat_ns=2 * SECOND,
        probe='{"method":"GET_PROPERTY","params":["combined"],"id":1}',
        quiet_probe_ns=500 * MS,  # with two subscriptions and a pong, this meets the limit of five a second
        lifetime_ns=24 * 3600 * SECOND,
    )
    _api = "/api/v3"
    _trade_stream = "trade"
    _depth_weights: ClassVar = {5000: 250, 1000: 50, 500: 25, 100: 5}

    def __init__(self) -> None:
        self._trade_channels: dict[str, type[_Trade]] = {}

    def frame(self, data: str) -> Decoded:
        """Nearly every frame is an update or a trade, and is read in one pass."""
        try:
            if not data.startswith('{"stream"'):
                return self._event(_decode_event(data))
            wrapped = _decode_wrapped(data)
            return self._event(wrapped.data) if _WANTED_STREAM.fullmatch(wrapped.stream) else []
        except ValueError:
            return self._other_frame(data)

    def subscription(self, channel: Channel, symbols: Sequence[str], *, wanted: bool) -> str:
        stream = "depth@100ms" if channel == "book" else self._trade_stream
        params = [f"{symbol.lower()}@{stream}" for symbol in symbols]
        method = "SUBSCRIBE" if wanted else "UNSUBSCRIBE"
        return msgspec.json.encode({"method": method, "params": params, "id": 2}).decode()

    def listing_request(self) -> Request:
        return Request(f"{self._api}/exchangeInfo", {"showPermissionSets": "false"}, 20)

    def listings(self, data: str) -> tuple[list[Listing], Request | None]:
        return [_listing(symbol) for symbol in msgspec.json.decode(data, type=_ExchangeInfo).symbols], None

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        return Request(f"{self._api}/historicalTrades", {"symbol": since.symbol, "fromId": since.id, "limit": 1000}, 25)

    def history(self, symbol: str, data: str) -> list[Print]:
        trades = msgspec.json.decode(data, type=list[_PastTrade])
        return [_print(symbol, each.id, _Trade(each.price, each.qty, each.time, each.isBuyerMaker)) for each in trades]

    def snapshot_requests(self, symbol: str) -> list[Request]:
        return [
            Request(f"{self._api}/depth", {"symbol": symbol, "limit": depth}, weight)
            for depth, weight in self._depth_weights.items()
        ]

    def snapshot(self, symbol: str, data: str) -> list[Message]:
        book = _decode_book(data)
        return [Snapshot(symbol, book.bids, book.asks, book.T and book.T * MS, book.lastUpdateId, bounded=True)]

    def _other_frame(self, data: str) -> Decoded:
        """Decodes one layer at a time, so that an error can be attributed to its symbol."""
        envelope = _decode_envelope(data)
        if not envelope.stream:
            return self._payload(data)
        if envelope.stream == "!serverShutdown":
            return [venue.Farewell()]
        if not (stream := _WANTED_STREAM.fullmatch(envelope.stream)):
            return []
        try:
            return self._payload(envelope.data)
        except ValueError as error:
            raise venue.Unreadable(error, stream[1], books=stream[2] == "depth") from None

    def _payload(self, payload: str | msgspec.Raw) -> Decoded:
        head = _decode_kind(payload)
        if not isinstance(head, _Kind):
            return []
        if head.e in ("depthUpdate", "trade", "aggTrade"):
            return self._event(_decode_event(payload))
        if head.e == "serverShutdown":
            return [venue.Farewell()]
        if head.msg or head.error:
            return [venue.Heartbeat(), venue.Refusal(head.msg or str(head.error))]
        return [] if head.id is None else [venue.Heartbeat()]

    def _event(self, event: _Event) -> list[Message]:
        if isinstance(event, _Depth):
            if event.pu is None and self.sequencing.increment is venue.Increment.CHAIN:
                raise ValueError("a futures depth update has no `pu`")
            return [Update(event.s, event.b, event.a, (event.T or event.E) * MS, event.U, event.u, event.pu or 0)]
        # The two channels report the same volume under different ids, so only the first one heard counts.
        channel = type(event)
        if self._trade_channels.setdefault(event.s, channel) is not channel:
            return []
        return [_print(event.s, event.t if channel is _SingleTrade else event.a, event)]


class BinanceFutures(BinanceSpot):
    """USD-M."""

    sequencing = replace(BinanceSpot.sequencing, increment=venue.Increment.CHAIN)
    access = replace(
        BinanceSpot.access,
        stream_url="wss://fstream.binance.com",
        rest_url="https://fapi.binance.com",
        routes={"/public/ws": ("book",), "/market/ws": ("trades",)},
        symbols_per_connection=100,
        messages=venue.Rate(10, SECOND),
        weight=venue.Rate(2400, 60 * SECOND),
    )
    _api = "/fapi/v1"
    _trade_stream = "aggTrade"
    _depth_weights: ClassVar = {1000: 20, 500: 10, 100: 5}

    def listing_request(self) -> Request:
        return Request(f"{self._api}/exchangeInfo", {})

    def history_request(self, since: Print, until_ns: int) -> Request | None:
        return Request(f"{self._api}/aggTrades", {"symbol": since.symbol, "fromId": since.id, "limit": 1000}, 20)

    def history(self, symbol: str, data: str) -> list[Print]:
        return [_print(symbol, trade.a, trade) for trade in msgspec.json.decode(data, type=list[_Trade])]


class BinanceCoinFutures(BinanceFutures):
    access = replace(
        BinanceFutures.access,
        stream_url="wss://dstream.binance.com",
        rest_url="https://dapi.binance.com",
        routes={"/ws": venue.CHANNELS},
    )
    _api = "/dapi/v1"
