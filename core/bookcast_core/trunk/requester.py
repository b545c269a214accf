"""A follower's one request in flight, and the size of page that its link can carry."""

from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.wire import PAGE_BYTES
from bookcast_core.trunk.upstream import Upstream

_RETRY_NS: Final = 50 * MS
_PAGE_BYTES_MIN: Final = 2048


class PageRequester:
    def __init__(self) -> None:
        self.due_ns = 0
        self._request_id = 0
        self._connection = 0
        self._asked_ns: int | None = None  # When the request in flight was sent, if there is one.
        self._page_bytes = PAGE_BYTES

    def forget(self) -> None:
        self.due_ns, self._asked_ns = 0, None

    def is_ready(self, upstream: Upstream, now_ns: int) -> bool:
        if self._asked_ns is not None:
            # Replies come in order, so the answer to a later poll proves that none is on its way.
            if upstream.connections == self._connection and upstream.answered_ns <= self._asked_ns:
                return False
            self._asked_ns, self._page_bytes = None, max(self._page_bytes // 8, _PAGE_BYTES_MIN)
        return now_ns >= self.due_ns

    def ask(self, upstream: Upstream, kind: int, epoch: str, details: list[object], now_ns: int) -> None:
        self._request_id += 1
        self._asked_ns, self._connection = now_ns, upstream.connections
        upstream.send([kind, epoch, self._request_id, *details, self._page_bytes])

    def accept(self, request_id: int, now_ns: int) -> bool:
        """True if this is the reply that is awaited. The next request waits a little, unless `due_ns` is set."""
        if self._asked_ns is None or request_id != self._request_id:
            return False
        # A page that takes long to cross the link holds up the polls that show the upstream to be alive.
        page_bytes = self._page_bytes * 2 if now_ns - self._asked_ns < SECOND else self._page_bytes // 2
        self._asked_ns, self._page_bytes = None, min(max(page_bytes, _PAGE_BYTES_MIN), PAGE_BYTES)
        self.due_ns = now_ns + _RETRY_NS
        return True
