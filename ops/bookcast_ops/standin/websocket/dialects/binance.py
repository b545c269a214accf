"""Binance spot, USD-M and COIN-M."""

import re
from collections.abc import Sequence
from typing import Any, Final

from bookcast_core.freshness import MS, SECOND
from bookcast_handler.venue import CHANNELS, Channel, Print, Rate, Update
from bookcast_ops.standin.websocket.dialect import Dialect, Peer, Products, Query, Response, TopicRequest, dumps
from bookcast_ops.standin.websocket.model import NotRecorded, Product

_PATH: Final = re.compile(r"(/public|/market)?/(stream|ws)(?:/(.*))?")
_STREAM: Final = re.compile(r"([^@A-Z]+)@(depth|trade|aggTrade)(@\d+ms)?")
_SPOT_DEPTH_WEIGHTS: Final = {100: 5, 500: 25, 1000: 50, 5000: 250}
_FUTURES_DEPTH_WEIGHTS: Final = {50: 2, 100: 5, 500: 10, 1000: 20}


class Binance(Dialect):
    def __init__(self, api: str, symbols: Sequence[str]) -> None:
        self._api = api
        self._spot = api == "/api/v3"
        self.symbols = symbols
        self.weight = Rate(6000 if self._spot else 2400, 60 * SECOND)
        self.messages = Rate(5 if self._spot else 10, SECOND)

    def channels(self, path: str) -> Sequence[Channel]:
        match = _PATH.fullmatch(path)
        if not match or bool(match[1]) != (self._api == "/fapi/v1"):
            return ()
        return ["book"] if match[1] == "/public" else ["trades"] if match[1] else CHANNELS

    def welcome(self, peer: Peer, query: Query) -> Response:
        return [], _topic_requests(f"{peer.path}/{query.get('streams', '')}".split("/"), wanted=True)

    def hear(self, peer: Peer, request: Any, products: Products, wall_ns: int) -> Response:
        method, number = request["method"], request.get("id")
        if method in ("SUBSCRIBE", "UNSUBSCRIBE"):
            changes = _topic_requests(request["params"], wanted=method == "SUBSCRIBE")
            return [dumps({"result": None, "id": number})], changes
        results = {"GET_PROPERTY": _is_combined(peer), "LIST_SUBSCRIPTIONS": list(peer.topics.values())}
        if method in results:
            return [dumps({"result": results[method], "id": number})], []
        return [dumps({"code": 2, "msg": "Invalid request: unknown method", "id": number})], []

    def update(self, peer: Peer, product: Product, update: Update) -> str | None:
        time = (update.ts_event or 0) // MS
        event = {"e": "depthUpdate", "E": time, "s": update.symbol, "U": update.first, "u": update.last}
        futures = {} if self._spot else {"T": time, "pu": update.previous or update.first - 1}
        return _wrap(peer, peer.topics["book", update.symbol], event | futures | {"b": update.bids, "a": update.asks})

    def trades(self, peer: Peer, trades: Sequence[Print], *, resent: bool) -> list[str]:
        frames = []
        for trade in trades:
            stream = peer.topics["trades", trade.symbol]
            kind = "aggTrade" if "@aggTrade" in stream else "trade"
            event = {"e": kind, "E": trade.ts_event // MS, "s": trade.symbol} | _trade(trade, kind)
            frames.append(_wrap(peer, stream, event))
        return frames

    def weigh(self, path: str, query: Query) -> int:
        if path.endswith("/depth"):
            weights = _SPOT_DEPTH_WEIGHTS if self._spot else _FUTURES_DEPTH_WEIGHTS
            return weights[min(depth for depth in weights if depth >= int(query.get("limit", 100)))]
        spot, futures = {"exchangeInfo": (20, 1), "aggTrades": (4, 20)}.get(path.rpartition("/")[2], (25, 20))
        return spot if self._spot else futures

    def answer(self, path: str, query: Query, products: Products) -> str | None:
        endpoint = path.removeprefix(f"{self._api}/")
        if endpoint == "exchangeInfo":
            return dumps({"symbols": [self._listing(product) for product in products.values()]})
        if endpoint == "depth":
            return self._depth(products[query["symbol"]], int(query.get("limit", 100)))
        if endpoint not in ("aggTrades", "historicalTrades" if self._spot else ""):
            return None
        trades, limit = list(products[query["symbol"]].trades), min(int(query.get("limit", 500)), 1000)
        first = int(query.get("fromId", -1))
        page = trades[-limit:] if first < 0 else [trade for trade in trades if int(trade.id) >= first][:limit]
        return dumps([_trade(trade, "aggTrade") if endpoint == "aggTrades" else _past_trade(trade) for trade in page])

    def _depth(self, product: Product, limit: int) -> str:
        if product.recorded_snapshot:
            return product.recorded_snapshot
        if not product.is_known():
            raise NotRecorded("the price has left the range of the capture's snapshot")
        bids, asks = product.top(limit)
        times = {} if self._spot else {"E": product.ts_event // MS, "T": product.ts_event // MS}
        return dumps({"lastUpdateId": product.seq, **times, "bids": bids, "asks": asks})

    def _listing(self, product: Product) -> object:
        filters = [
            {"filterType": "PRICE_FILTER", "tickSize": product.tick},
            {"filterType": "LOT_SIZE", "stepSize": product.lot},
        ]
        status = "contractStatus" if self._api == "/dapi/v1" else "status"
        return {"symbol": product.symbol, status: "TRADING", "filters": filters}


def _topic_requests(streams: Sequence[str], *, wanted: bool) -> list[TopicRequest]:
    matches = filter(None, map(_STREAM.fullmatch, streams))
    return [
        TopicRequest(wanted, "book" if each[2] == "depth" else "trades", each[1].upper(), each[0]) for each in matches
    ]


def _is_combined(peer: Peer) -> bool:
    return peer.path.endswith("/stream")


def _wrap(peer: Peer, stream: str, event: object) -> str:
    return dumps({"stream": stream, "data": event} if _is_combined(peer) else event)


def _trade(trade: Print, kind: str) -> dict[str, object]:
    ids = {"t": trade.id} if kind == "trade" else {"a": trade.id, "f": trade.id, "l": trade.id}
    return {**ids, "p": trade.price, "q": trade.size, "T": trade.ts_event // MS, "m": trade.side == "sell"}


def _past_trade(trade: Print) -> dict[str, object]:
    time, sold = trade.ts_event // MS, trade.side == "sell"
    return {"id": trade.id, "price": trade.price, "qty": trade.size, "time": time, "isBuyerMaker": sold}
