"""What any node tells an operator about itself and its feeds. docs/operations.md describes the report."""

import zlib
from collections.abc import Collection
from typing import Any, Final

from bookcast_core.book import REMOVED, STALE, BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.meters import Latencies, Rates
from bookcast_core.subscription import fold

BEAT_NS: Final = 200 * MS

_EXAMPLES: Final = 5


class Monitor:
    def __init__(self) -> None:
        self.latencies = Latencies()
        self._rates = Rates()
        self._due_ns = 0

    def tick(self, feeds: Collection[Feed[BookState]], totals: dict[str, int], now_ns: int) -> None:
        """Updates and events are counted from the instruments, unless `totals` has them."""
        if now_ns >= self._due_ns:
            self._due_ns = now_ns + SECOND
            if "updates" not in totals:
                instruments = [instrument for feed in feeds for instrument in feed.instruments]
                updates = sum(each.book.seq for each in instruments)
                totals = {"updates": updates, "events": sum(each.events.head for each in instruments)} | totals
            self._rates.sample(totals, now_ns)
            self.latencies.tick(now_ns)

    def report(self, feeds: Collection[Feed[BookState]], now_ns: int) -> dict[str, Any]:
        described = [_describe(feed, now_ns) for feed in feeds]
        pools = [pool for feed in feeds for pool in feed.pools]
        return {
            "lag_ms": max((feed["lag_ms"] for feed in described), default=0.0),
            "feeds": described,
            "rates": self._rates.per_second,
            "latency": self.latencies.report(),
            "log_bytes": sum(pool.used for pool in pools),
            "log_budget": sum(pool.budget for pool in pools),
        }


def _describe(feed: Feed[BookState], now_ns: int) -> dict[str, Any]:
    listed = [each for each in feed.instruments if not (each.status[1] or "").endswith(REMOVED)]
    stale = [each for each in listed if each.withheld or each.status[0] == STALE]
    # Between heartbeats a quiet feed's proof grows old, and that is no lag.
    lag_ns = max(feed.arrival_age_ns, now_ns - feed.proved_ns - BEAT_NS, 0)
    return {
        "name": feed.name,
        "source": feed.source,
        "epoch": feed.epoch,
        "seq": feed.batches.head,
        "lag_ms": round(lag_ns / MS, 1),
        "lag_seqs": 0,
        "fault": feed.fault,
        "instruments": len(listed),
        "symbols_digest": f"{sum(zlib.crc32(fold(each.name).encode()) for each in listed) % 2**32:08x}",
        "stale": len(stale),
        "stale_examples": {each.name: each.withheld or each.status[1] for each in stale[:_EXAMPLES]},
    }
