"""The Bookcast SDK: correct L2 books and a complete trade tape, from any relay."""

from importlib import import_module
from typing import TYPE_CHECKING

from bookcast._books.book import Book, Fill, Levels
from bookcast._client import Client
from bookcast._engine import Event, Subscription
from bookcast._events import Bar, Instrument, Notice, Phase, Refused, Trade, TradeBreak, TradeGap
from bookcast_core import __version__
from bookcast_core.protocol.wire import CloseReason

if TYPE_CHECKING:
    from bookcast._aio import AsyncClient, AsyncSubscription
    from bookcast._replay import Replay, replay
else:

    def __getattr__(name: str) -> object:
        """asyncio and the archive's reader are slow to import, so only those who use them load them."""
        if name in ("AsyncClient", "AsyncSubscription", "Replay", "replay"):
            return getattr(import_module("bookcast._aio" if name.startswith("Async") else "bookcast._replay"), name)
        raise AttributeError(f"module 'bookcast' has no attribute {name!r}")


__all__ = [
    "AsyncClient",
    "AsyncSubscription",
    "Bar",
    "Book",
    "Client",
    "CloseReason",
    "Event",
    "Fill",
    "Instrument",
    "Levels",
    "Notice",
    "Phase",
    "Refused",
    "Replay",
    "Subscription",
    "Trade",
    "TradeBreak",
    "TradeGap",
    "__version__",
    "replay",
]
