"""The Bookcast SDK: correct L2 books and a complete trade tape, from any relay."""

from importlib import import_module
from typing import TYPE_CHECKING

from bookcast._books.book import Book, Fill, Levels
from bookcast._client import Client
from bookcast._engine import Event, Subscription
from bookcast._events import Bar, Instrument, Notice, Phase, Refused, Trade, TradeBreak, TradeGap
from bookcast._replay import Replay, replay
from bookcast_core import __version__
from bookcast_core.protocol.wire import CloseReason

if TYPE_CHECKING:
    from bookcast._aio import AsyncClient, AsyncSubscription
else:

    def __getattr__(name: str) -> object:
        """asyncio takes a third of the time to import, so only those who use it load it."""
        if name in ("AsyncClient", "AsyncSubscription"):
            return getattr(import_module("bookcast._aio"), name)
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
