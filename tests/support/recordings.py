"""Reading, writing and playing captures, for tests."""

import gzip
import json
import zlib
from decimal import Decimal

from bookcast import Phase
from bookcast_handler.files.capture import Capture
from bookcast_handler.files.capture_replay import Replay
from simulator.world import World

SMALL = ["binance/four-pairs", "binance-usdm/four-pairs", "kraken/ethusd", "kraken/btcusd-resubscribes"]
ALL = [*SMALL, "binance/btcusdt", "binance-usdm/btcusdt", "binance-coinm/btcusd-perp"]


def read_lines(captures, name):
    with gzip.open(captures / f"{name}.jsonl.gz", "rt") as file:
        return [json.loads(line) for line in file]


def write_capture(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def expected(captures, name):
    """In the form that `summary` gives."""
    return {
        instrument: {
            "state": result["state"],
            "bids": [tuple(map(Decimal, level)) for level in result["bids"]],
            "asks": [tuple(map(Decimal, level)) for level in result["asks"]],
            "trades": {key: Decimal(value) for key, value in result["trades"].items()},
        }
        for instrument, result in json.loads((captures / f"{name}.expected.json").read_text()).items()
    }


def summary(book, trades):
    totals = {
        "count": len(trades),
        "ids_crc32": zlib.crc32(",".join(trade.id for trade in trades).encode()),
        "volume": sum(trade.size for trade in trades),
        "taker_buy_volume": sum(trade.size for trade in trades if trade.side == "buy"),
        "notional": sum(trade.price * trade.size for trade in trades),
    }
    return {"state": book.state, "bids": book.bids[:20], "asks": book.asks[:20], "trades": totals}


def play(path, **spec):
    """Through a handler, a relay and the SDK on the virtual network. Returns the application, and the source."""
    world = World()
    source = Replay(Capture(path), speed=None, start_after_ns=500_000_000)
    world.handler_of("h", source)
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("*", **{"every_update": True} | spec)
    world.run_until(lambda: source.ended and len(application.of(Phase)) == len(source.market.symbols), 10)
    return application, source
