"""Kraken spot, WebSocket v2."""

import zlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Final

from msgspec import Raw

from bookcast_core.freshness import SECOND
from bookcast_handler.venue import Channel, Print, Rate, Update
from bookcast_ops.standin.websocket.dialect import Dialect, Peer, Products, Query, Response, TopicRequest, dumps, iso
from bookcast_ops.standin.websocket.model import Level, Product

_DEPTHS: Final = (10, 25, 100, 500, 1000)


class Kraken(Dialect):
    symbols = ("BTC/USD", "ETH/USD", "SOL/USD")
    stream_path = "/v2"
    weight = Rate(5, 5 * SECOND)
    deletes_beyond_depth = False
    resent_trades = 50

    def welcome(self, peer: Peer, query: Query) -> Response:
        return [dumps({"channel": "status", "type": "update", "data": [{"system": "online", "api_version": "v2"}]})], []

    def hear(self, peer: Peer, request: Any, products: Products, wall_ns: int) -> Response:
        method = request["method"]
        head = {"method": method} | {key: request[key] for key in ("req_id",) if key in request}
        if method == "ping":
            return [dumps(head | {"method": "pong"})], []
        params, wanted = request["params"], {"subscribe": True, "unsubscribe": False}[method]
        name, peer.heartbeats = params["channel"], True
        if name == "instrument":
            listing = {"channel": name, "type": "snapshot", "data": {"pairs": list(map(_pair, products.values()))}}
            return [dumps(head | {"success": True, "result": {"channel": name}}), dumps(listing)], []
        answers, requests = [], []
        channel: Channel = "book" if name == "book" else "trades"
        for symbol in params["symbol"]:
            if name not in ("book", "trade") or params.get("depth", 10) not in _DEPTHS:
                error = "Subscription not supported"
            elif symbol not in products:
                error = f"Currency pair not supported {symbol}"
            elif wanted == ((channel, symbol) in peer.topics):
                error = "Already subscribed" if wanted else "Subscription Not Found"
            else:
                depth = (products[symbol].depth or params.get("depth", 10)) if name == "book" else None
                requests.append(TopicRequest(wanted, channel, symbol, name, depth))
                result = {"channel": name, "symbol": symbol} | ({"depth": depth} if depth else {})
                answers.append(dumps(head | {"success": True, "result": result}))
                continue
            answers.append(dumps(head | {"success": False, "error": error, "symbol": symbol}))
        return answers, requests

    def snapshot(self, peer: Peer, product: Product) -> str | None:
        return _book("snapshot", product, product.top(peer.depths[product.symbol]))

    def update(self, peer: Peer, product: Product, update: Update) -> str | None:
        changed = update.bids or update.asks
        return _book("update", product, [update.bids, update.asks]) if changed else None

    def trades(self, peer: Peer, trades: Sequence[Print], *, resent: bool) -> list[str]:
        data = [
            {"symbol": trade.symbol, "side": trade.side, "price": Raw(trade.price), "qty": Raw(trade.size)}
            | {"ord_type": "limit", "trade_id": trade.id, "timestamp": iso(trade.ts_event)}
            for trade in trades
        ]
        return [dumps({"channel": "trade", "type": "snapshot" if resent else "update", "data": data})]

    def heartbeat(self, wall_ns: int) -> str:
        return dumps({"channel": "heartbeat"})

    def answer(self, path: str, query: Query, products: Products) -> str | None:
        result: dict[str, object]
        if path == "/0/public/AssetPairs":
            result = {
                symbol.replace("/", ""): {"wsname": symbol.replace("BTC/", "XBT/"), "status": "online"}
                | {"tick_size": product.tick, "lot_decimals": product.size_decimals}
                for symbol, product in products.items()
            }
        elif path == "/0/public/Trades":
            since_ns = int(query.get("since", 0)) * SECOND
            trades = [trade for trade in products[query["pair"]].trades if trade.ts_event >= since_ns][:1000]
            last_ns = trades[-1].ts_event if trades else since_ns
            result = {query["pair"]: [*map(_past_trade, trades)], "last": str(last_ns)}
        else:
            return None
        return dumps({"error": [], "result": result})


def _pair(product: Product) -> dict[str, object]:
    precisions = {"price_precision": product.price_decimals, "qty_precision": product.size_decimals}
    steps = {"price_increment": Raw(product.tick), "qty_increment": Raw(product.lot)}
    return {"symbol": product.symbol, **precisions, **steps}


def _past_trade(trade: Print) -> object:
    seconds = Raw(f"{Decimal(trade.ts_event) / SECOND:.6f}")
    return [trade.price, trade.size, seconds, (trade.side or "b")[0], "l", "", trade.id]


def _padded(product: Product, levels: Sequence[Level]) -> list[Level]:
    return [
        (f"{Decimal(price):.{product.price_decimals}f}", f"{Decimal(size):.{product.size_decimals}f}")
        for price, size in levels
    ]


def _book(kind: str, product: Product, sides: Sequence[Sequence[Level]]) -> str:
    best_bids, best_asks = product.top(10)
    digits = [text.replace(".", "").lstrip("0") for level in _padded(product, best_asks + best_bids) for text in level]
    bids, asks = ([{"price": Raw(price), "qty": Raw(size)} for price, size in _padded(product, side)] for side in sides)
    book = {"symbol": product.symbol, "bids": bids, "asks": asks, "checksum": zlib.crc32("".join(digits).encode())}
    return dumps({"channel": "book", "type": kind, "data": [book | {"timestamp": iso(product.ts_event)}]})
