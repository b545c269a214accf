"""The protocols that the stand-in speaks, by venue."""

from typing import Final

from bookcast_ops.standin.websocket.dialect import Dialect
from bookcast_ops.standin.websocket.dialects.binance import Binance
from bookcast_ops.standin.websocket.dialects.bybit import Bybit
from bookcast_ops.standin.websocket.dialects.coinbase import Coinbase
from bookcast_ops.standin.websocket.dialects.kraken import Kraken

DIALECTS: Final[dict[str, Dialect]] = {
    "binance": Binance("/api/v3", ["BTCUSDT", "ETHUSDT", "SOLUSDT"]),
    "binance-coinm": Binance("/dapi/v1", ["BTCUSD_PERP", "ETHUSD_PERP", "SOLUSD_PERP"]),
    "binance-usdm": Binance("/fapi/v1", ["BTCUSDT", "ETHUSDT", "SOLUSDT"]),
    "bybit-linear": Bybit("linear"),
    "bybit-spot": Bybit("spot"),
    "coinbase": Coinbase(),
    "kraken": Kraken(),
}
