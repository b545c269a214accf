"""Requests to the venue's REST interface, within its budget, and the list of symbols that is fetched with them."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final
from urllib.parse import urlencode

from bookcast_core.feed import INSTRUMENTS_MAX
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import canonical
from bookcast_handler.venue import Listing, Request
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.ports import Input

_REFRESH_NS: Final = 600 * SECOND
_REFRESH_NS_MIN: Final = 2 * SECOND
_PAGES_MAX: Final = 100
_IN_FLIGHT_MAX: Final = 4  # so that few are already on their way when the venue says to stop

OnReply = Callable[[str | None, int], None]  # the body, or None after a failure, and ts_recv

log = logging.getLogger("bookcast.handler")


class Rest:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._in_flight = 0
        self._failure: str | None = None
        self._failure_ns = 0

    def get(self, request: Request, on_reply: OnReply, reserve: float = 0.0) -> bool:
        """Returns False if the request must wait. `reserve` is the share of the budget kept for urgent ones."""
        context, budget = self._context, self._context.weight
        needed = min(budget.limit, request.weight + reserve * budget.limit)
        if self._in_flight >= _IN_FLIGHT_MAX or budget.available(context.now_ns) < needed:
            return False
        budget.spend(min(request.weight, budget.limit), context.now_ns)
        self._in_flight += 1
        context.counters.rest_requests += 1
        url = f"{context.access.rest_url}{request.path}?{urlencode(request.query)}".removesuffix("?")
        context.transport.get(context.expect(partial(self._on_reply, request, on_reply)), url)
        return True

    def alerts(self) -> list[str]:
        context = self._context
        if context.now_ns < context.weight.paused_until_ns:
            return ["REST: the venue has asked for a pause"]
        return [f"REST: {self._failure}"] if self._failure and context.now_ns - self._failure_ns < 60 * SECOND else []

    def _on_reply(self, request: Request, on_reply: OnReply, reply: Input) -> None:
        context = self._context
        del context.receivers[reply.id]
        self._in_flight -= 1
        self._failure = None
        if reply.status != 200:
            context.counters.rest_failures += 1
            context.counters.rate_limited += context.weight.heed(reply)
            cause = f"HTTP {reply.status} {reply.data[:200]!r}" if reply.status else reply.data
            self._failure, self._failure_ns = f"{request.path} failed: {cause}", reply.arrived_ns
            log.warning("%s%s", context.access.rest_url, self._failure)
        on_reply(None if self._failure else reply.data, reply.ts_recv)


class Directory:
    """The venue's list of symbols, with their tick and lot sizes."""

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
