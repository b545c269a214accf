"""Coinbase Advanced Trade."""

import re
from collections.abc import Sequence
from typing import Any, Final

from bookcast_core.freshness import SECOND
from bookcast_handler.venue import Channel, Print, Rate, Update
from bookcast_ops.standin.websocket.dialect import Dialect, Peer, Products, Query, Response, TopicRequest, dumps, iso
from bookcast_ops.standin.websocket.model import Level, Product

_CHANNELS: Final[dict[str, Channel]] = {"level2": "book", "market_trades": "trades"}
_SEQUENCE: Final = re.compile(r'"sequence_num":\s*\d+')
_PATH: Final = re.compile(r"/api/v3/brokerage/market/products(?:/([^/]+)/ticker)?")


class Coinbase(Dialect):
    symbols = ("BTC-USD", "ETH-USD", "SOL-USD")
    weight = Rate(10, SECOND)
    messages = Rate(8, SECOND)
    resent_trades = 100

    def hear(self, peer: Peer, request: Any, products: Products, wall_ns: int) -> Response:
        wanted, name = {"subscribe": True, "unsubscribe": False}[request["type"]], request["channel"]
        symbols = [] if name == "heartbeats" else request["product_ids"]
        if name == "heartbeats":
            peer.heartbeats = wanted
        elif name not in _CHANNELS or not all(symbol in products for symbol in symbols):
            return [dumps({"type": "error", "message": "failure to subscribe"})], []
        answer = _frame("subscriptions", wall_ns, {"subscriptions": {name: symbols if wanted else []}})
        return [answer], [TopicRequest(wanted, _CHANNELS[name], symbol) for symbol in symbols]

    def snapshot(self, peer: Peer, product: Product) -> str | None:
        return _book("snapshot", product, product.top(None))

    def update(self, peer: Peer, product: Product, update: Update) -> str | None:
        return _book("update", product, [update.bids, update.asks])

    def trades(self, peer: Peer, trades: Sequence[Print], *, resent: bool) -> list[str]:
        event = {"type": "snapshot" if resent else "update", "trades": _newest_first(trades)}
        return [_frame("market_trades", trades[-1].ts_event, event)]

    def heartbeat(self, wall_ns: int) -> str:
        return _frame("heartbeats", wall_ns, {"current_time": iso(wall_ns), "heartbeat_counter": wall_ns // SECOND})

    def number(self, frame: str, count: int) -> str | None:
        numbered, found = _SEQUENCE.subn(f'"sequence_num":{count}', frame, count=1)
        return numbered if found else None

    def answer(self, path: str, query: Query, products: Products) -> str | None:
        if not (match := _PATH.fullmatch(path)):
            return None
        if not match[1]:
            listings = [
                {"product_id": symbol, "price_increment": product.tick, "base_increment": product.lot}
                for symbol, product in products.items()
            ]
            return dumps({"products": listings, "num_products": len(listings)})
        seconds = range(int(query.get("start", 0)), int(query.get("end", 1 << 40)))
        trades = [trade for trade in products[match[1]].trades if trade.ts_event // SECOND in seconds]
        return dumps({"trades": _newest_first(trades[-int(query["limit"]) :])})


def _frame(channel: str, ts_event: int, event: object) -> str:
    return dumps({"channel": channel, "timestamp": iso(ts_event), "sequence_num": 0, "events": [event]})


def _book(kind: str, product: Product, sides: Sequence[Sequence[Level]]) -> str:
    time = iso(product.ts_event)
    updates = [
        {"side": side, "event_time": time, "price_level": price, "new_quantity": size}
        for side, levels in zip(("bid", "offer"), sides)
        for price, size in levels
    ]
    return _frame("l2_data", product.ts_event, {"type": kind, "product_id": product.symbol, "updates": updates})


def _newest_first(trades: Sequence[Print]) -> list[dict[str, str]]:
    """Coinbase reports the maker's side, so each trade's side is reversed."""
    return [
        {"product_id": trade.symbol, "trade_id": str(trade.id), "price": trade.price, "size": trade.size}
        | {"time": iso(trade.ts_event), "side": "SELL" if trade.side == "buy" else "BUY"}
        for trade in reversed(trades)
    ]
