"""The venues, by name. Other packages add theirs as entry points in the group `bookcast.venues`."""

from importlib.metadata import entry_points
from typing import Final

from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_handler.venue import Adapter
from bookcast_handler.websocket.venues.binance import BinanceCoinFutures, BinanceFutures, BinanceSpot
from bookcast_handler.websocket.venues.bybit import BybitLinear, BybitSpot
from bookcast_handler.websocket.venues.coinbase import Coinbase
from bookcast_handler.websocket.venues.kraken import Kraken

VENUES: Final[dict[str, type[Adapter]]] = {
    "binance": BinanceSpot,
    "binance-coinm": BinanceCoinFutures,
    "binance-usdm": BinanceFutures,
    "bybit-linear": BybitLinear,
    "bybit-spot": BybitSpot,
    "coinbase": Coinbase,
    "kraken": Kraken,
}


def find_venue(name: str, *other_names: str) -> type[Adapter]:
    """Raises ValueError, with close matches among the venues and `other_names`. Loads no plug-in but the one named."""
    name = canonical(name)
    if name in VENUES:
        return VENUES[name]
    plugins = {canonical(each.name): each for each in entry_points(group="bookcast.venues")}
    if name not in plugins:
        raise ValueError(f"unknown venue {name!r}; {suggest(name, [*other_names, *VENUES, *plugins])}")
    try:
        adapter: type[Adapter] = plugins[name].load()
        if not isinstance(adapter(), Adapter):
            raise TypeError("it is not a subclass of bookcast_handler.venue.Adapter")
    except Exception as error:  # another package's code
        raise ValueError(f"unusable venue {name!r}: {plugins[name].value} failed to load: {error}") from error
    return adapter
