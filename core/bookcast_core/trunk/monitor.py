"""What any node tells an operator about itself and its feeds. docs/operations.md describes the report."""

import zlib
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Final

from bookcast_core.book.replica import LIVE, PARTIAL, REMOVED, BookState
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import MS, SECOND, STALE_AFTER_NS
from bookcast_core.log import NEVER
from bookcast_core.metering.meters import Latencies, Rates
from bookcast_core.protocol.subscription import canonical

BEAT_NS: Final = 200 * MS

_EXAMPLES: Final = 5
_COUNTED_AT_ONCE: Final = 5000


@dataclass(slots=True)
class _Tally:
    """Counts taken over a feed's first `seen` instruments."""

    seen: int = 0
    removed: int = 0
    stale: int = 0
    updates: int = 0
    events: int = 0
    names_sum: int = 0
    first_names: list[str] = field(default_factory=list)
    stale_examples: dict[str, str | None] = field(default_factory=dict)

    def add(self, instruments: list[Instrument[BookState]]) -> None:
        self.seen += len(instruments)
        for each in instruments:
            state, reason = each.status
            self.updates += each.known_seq
            self.events += each.events.head
            if reason and reason.endswith(REMOVED):
                self.removed += 1
                continue
            self.names_sum += zlib.crc32(canonical(each.name).encode(errors="replace"))
            if len(self.first_names) < _EXAMPLES:
                self.first_names.append(each.name)
            if each.withheld or state not in (LIVE, PARTIAL):
                self.stale += 1
                if self.stale <= _EXAMPLES:
                    self.stale_examples[each.name] = each.withheld or reason


class _Census:
    """Counts a feed's instruments a slice at a time, round and round. A small feed takes one slice."""

    def __init__(self) -> None:
        self.rounds = 0
        self.latest = self._under_way = _Tally()  # the last whole round, or what there is of the first

    def step(self, feed: Feed[BookState]) -> None:
        tally = self._under_way
        tally.add(feed.instruments[tally.seen : tally.seen + _COUNTED_AT_ONCE])
        if tally.seen >= len(feed.instruments):
            self.rounds, self.latest, self._under_way = self.rounds + 1, tally, _Tally()


class Monitor:
    def __init__(self) -> None:
        self.latencies = Latencies()
        self._rates = Rates()
        self._due_ns = 0
        self._censuses: dict[str, _Census] = {}  # by epoch
        self._sampled_rounds = 0

    def tick(self, feeds: Collection[Feed[BookState]], totals: dict[str, int], now_ns: int) -> None:
        """Updates and events are counted from the instruments, unless `totals` has them."""
        due, counting = now_ns >= self._due_ns, "updates" not in totals
        censuses = self._censuses_of(feeds)
        for feed, census in zip(feeds, censuses):
            if len(feed.instruments) > _COUNTED_AT_ONCE or (due and counting):
                census.step(feed)
        if not due:
            return
        self.latencies.tick(now_ns)
        if counting:
            rounds = sum(census.rounds for census in censuses)
            if rounds == self._sampled_rounds:
                return
            self._sampled_rounds = rounds
            updates = sum(census.latest.updates for census in censuses)
            totals = {"updates": updates, "events": sum(census.latest.events for census in censuses)} | totals
        self._due_ns = now_ns + SECOND
        self._rates.sample(totals, now_ns)

    def report(self, feeds: Collection[Feed[BookState]], now_ns: int) -> dict[str, Any]:
        described = []
        for feed, census in zip(feeds, self._censuses_of(feeds)):
            census.step(feed)
            described.append(_describe(feed, census.latest, now_ns))
        pools = [pool for feed in feeds for pool in feed.pools]
        return {
            "lag_ms": max((feed["lag_ms"] for feed in described), default=0.0),
            "feeds": described,
            "rates": self._rates.per_second,
            "latency": self.latencies.report(),
            "log_bytes": sum(pool.used for pool in pools),
            "log_budget": sum(pool.budget for pool in pools),
        }

    def _censuses_of(self, feeds: Collection[Feed[BookState]]) -> list[_Census]:
        self._censuses = {feed.epoch: self._censuses.get(feed.epoch) or _Census() for feed in feeds}
        return list(self._censuses.values())


def _describe(feed: Feed[BookState], tally: _Tally, now_ns: int) -> dict[str, Any]:
    listed, stale, examples = len(feed.instruments) - tally.removed, tally.stale, tally.stale_examples
    age_ns = now_ns - feed.proved_ns
    if age_ns >= STALE_AFTER_NS and feed.as_of_ns != NEVER:
        reason = feed.fault or f"nothing has proved the feed current for {age_ns / SECOND:.1f} s"
        stale, examples = listed, dict.fromkeys(tally.first_names, reason)
    # Between heartbeats a quiet feed's proof grows old, and that is no lag.
    lag_ns = max(feed.arrival_age_ns, age_ns - BEAT_NS, 0)
    return {
        "name": feed.name,
        "source": feed.source,
        "epoch": feed.epoch,
        "seq": feed.batches.head,
        "lag_ms": round(lag_ns / MS, 1),
        "lag_seqs": 0,
        "fault": feed.fault,
        "ended_at": feed.ended_at,
        "instruments": listed,
        "symbols_digest": f"{tally.names_sum % 2**32:08x}",
        "stale": stale,
        "stale_examples": examples,
    }
