"""Requests to the venue's REST interface, within its budget."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Final
from urllib.parse import urlencode

from bookcast_core.freshness import SECOND
from bookcast_handler.venue import Request
from bookcast_handler.websocket.live.context import Context
from bookcast_handler.websocket.live.ports import Input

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
