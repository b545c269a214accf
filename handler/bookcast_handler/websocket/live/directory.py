"""The venue's list of symbols, with their tick and lot sizes."""

from typing import Final

from bookcast_core.feed import INSTRUMENTS_MAX
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_handler.venue import Listing, Request
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.rest import Rest

_REFRESH_NS: Final = 600 * SECOND
_REFRESH_NS_MIN: Final = 2 * SECOND
_PAGES_MAX: Final = 100


class Directory:
    def __init__(self, context: Context, rest: Rest) -> None:
        self.listings: dict[str, Listing] = {}  # by canonical symbol; empty until the venue has answered
        self.attempts = 0  # how many fetches have finished, whether or not they succeeded
        self._context = context
        self._rest = rest
        self._request: Request | None = context.adapter.listing_request()  # None while one is in flight
        self._pages: list[list[Listing]] = []
        self._due_ns = self._ended_ns = 0
        self._failures = 0

    def refresh_soon(self) -> None:
        """Refreshes the list soon, because a requested symbol may have been listed since the last fetch."""
        self._due_ns = min(self._due_ns, self._ended_ns + _REFRESH_NS_MIN)

    def tick(self) -> None:
        if self._request and self._context.now_ns >= self._due_ns and self._rest.get(self._request, self._on_page):
            self._request = None

    def alerts(self) -> list[str]:
        return ["the venue's list of symbols cannot be had, so symbols go unchecked"] if self._failures else []

    def _on_page(self, data: str | None, ts_recv: int) -> None:
        context = self._context
        listings: list[Listing] = []
        try:
            if data is not None:
                page, self._request = context.adapter.listings(data)
                self._pages.append(page)
                if len(self._pages) > _PAGES_MAX or len(page) > INSTRUMENTS_MAX:
                    raise ValueError("it is too long")
                if self._request:
                    return
                listings = [listing for page in self._pages for listing in page]
        except Exception as error:
            context.market.counters.note_failure("the venue's list of symbols", error)
        self._request, self._pages, self._ended_ns = context.adapter.listing_request(), [], context.now_ns
        self.attempts += 1
        if listings:
            self.listings = {canonical(listing.symbol): listing for listing in listings}
            self._due_ns, self._failures = context.now_ns + _REFRESH_NS, 0
        else:
            self._failures += 1
            self._due_ns = context.retry_at(self._failures + 2)
