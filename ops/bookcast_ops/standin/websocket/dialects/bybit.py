"""Bybit v5."""

import re
from collections.abc import Sequence
from typing import Any, Final

from bookcast_core.freshness import MS, SECOND
from bookcast_handler.venue import Print, Rate, Update
from bookcast_ops.standin.websocket.dialect import Dialect, Peer, Products, Query, Response, TopicRequest, dumps
from bookcast_ops.standin.websocket.model import Level, Product

_TOPIC: Final = re.compile(r"(?:orderbook\.(1|50|200|1000)|publicTrade)\.(.+)")
_SPOT_TOPICS_MAX: Final = 10


class Bybit(Dialect):
    symbols = ("BTCUSDT", "ETHUSDT", "SOLUSDT")
    weight = Rate(600, 5 * SECOND)

    def __init__(self, category: str) -> None:
        self._category = category
        self._spot = category == "spot"
        self.stream_path = f"/v5/public/{category}"

    def hear(self, peer: Peer, request: Any, products: Products, wall_ns: int) -> Response:
        head = {"success": True, "ret_msg": "", "req_id": request.get("req_id", ""), "op": request["op"]}
        if request["op"] == "ping":
            return [dumps(head | {"ret_msg": "pong"})], []
        wanted, requests = {"subscribe": True, "unsubscribe": False}[request["op"]], []
        if self._spot and len(request["args"]) > _SPOT_TOPICS_MAX:
            return [dumps(head | {"success": False, "ret_msg": f"args size >{_SPOT_TOPICS_MAX}"})], []
        for topic in request["args"]:
            if not (match := _TOPIC.fullmatch(topic)) or match[2] not in products:
                return [dumps(head | {"success": False, "ret_msg": f"error:handler not found,topic:{topic}"})], []
            requests.append(TopicRequest(wanted, "book" if match[1] else "trades", match[2], topic, int(match[1] or 0)))
        return [dumps(head)], requests

    def snapshot(self, peer: Peer, product: Product) -> str | None:
        return _book("snapshot", peer, product, *product.top(peer.depths[product.symbol]))

    def update(self, peer: Peer, product: Product, update: Update) -> str | None:
        return _book("delta", peer, product, update.bids, update.asks)

    def trades(self, peer: Peer, trades: Sequence[Print], *, resent: bool) -> list[str]:
        data = [
            {"T": trade.ts_event // MS, "s": trade.symbol, "S": _side(trade)}
            | {"v": trade.size, "p": trade.price, "i": str(trade.id)}
            for trade in trades
        ]
        topic = peer.topics["trades", trades[0].symbol]
        return [dumps({"topic": topic, "type": "snapshot", "ts": trades[-1].ts_event // MS, "data": data})]

    def answer(self, path: str, query: Query, products: Products) -> str | None:
        if path not in ("/v5/market/instruments-info", "/v5/market/recent-trade"):
            return None
        if query["category"] != self._category:
            return dumps({"retCode": 10001, "retMsg": "Illegal category", "result": {}})
        result: dict[str, object]
        if path.endswith("info"):
            start = int(query.get("cursor", 0))
            end = len(products) if self._spot else start + int(query.get("limit", 500))
            rows = [self._listing(product) for product in list(products.values())[start:end]]
            result = {"list": rows, "nextPageCursor": str(end) if end < len(products) else ""}
        else:
            limit = min(int(query.get("limit", 500)), 60 if self._spot else 1000)
            result = {"list": [_past_trade(trade) for trade in reversed(products[query["symbol"]].trades)][:limit]}
        return dumps({"retCode": 0, "retMsg": "OK", "result": result | {"category": self._category}})

    def _listing(self, product: Product) -> object:
        lot = {"basePrecision" if self._spot else "qtyStep": product.lot}
        filters = {"priceFilter": {"tickSize": product.tick}, "lotSizeFilter": lot}
        return {"symbol": product.symbol, "status": "Trading", **filters}


def _side(trade: Print) -> str:
    return "Buy" if trade.side == "buy" else "Sell"


def _past_trade(trade: Print) -> object:
    numbers = {"price": trade.price, "size": trade.size, "time": str(trade.ts_event // MS)}
    return {"execId": str(trade.id), "symbol": trade.symbol, "side": _side(trade), **numbers}


def _book(kind: str, peer: Peer, product: Product, bids: Sequence[Level], asks: Sequence[Level]) -> str:
    time = product.ts_event // MS
    data = {"s": product.symbol, "b": bids, "a": asks, "u": product.seq, "seq": product.seq}
    return dumps({"topic": peer.topics["book", product.symbol], "type": kind, "ts": time, "data": data, "cts": time})
