"""Latencies and counts, gathered once the clock has stopped."""

from collections import Counter, defaultdict
from typing import Any, Final

from bookcast_core.freshness import SECOND
from bookcast_ops.bench.workload import BURST_TICKS, TICK_NS, WARM_UP_TICKS, Workload

_BUCKET_NS: Final = 10_000
_SLOT_TICKS: Final = 100


class Latencies:
    def __init__(self, *parts: "Latencies") -> None:
        self._buckets: Counter[int] = Counter()
        for part in parts:
            self._buckets.update(part._buckets)

    def add(self, latency_ns: int, count: int) -> None:
        self._buckets[-(-latency_ns // _BUCKET_NS)] += count

    def percentile_ms(self, share: float) -> float | None:
        wanted = share * self._buckets.total()
        for bucket in sorted(self._buckets):
            wanted -= self._buckets[bucket]
            if wanted <= 0:
                return bucket * _BUCKET_NS / 1e6
        return None

    def figures(self) -> dict[str, Any]:
        """Each figure is None if nothing was timed."""
        return {"p50_ms": self.percentile_ms(0.5), "p99_ms": self.percentile_ms(0.99), "max_ms": self.percentile_ms(1)}


class Tally:
    """Counts what the measured sessions received after the warm-up. It scores every server's run."""

    def __init__(self, workload: Workload, start_ns: int) -> None:
        self.start_ns = start_ns
        self.due = 0
        self.delivered = 0  # updates that arrived without being conflated
        self.events_due = 0  # to the sampled sessions
        self.events_delivered = 0
        self.behind_until_ns = 0  # the last time that any session was being caught up
        self._workload = workload
        self._slots: defaultdict[int, Latencies] = defaultdict(Latencies)  # by when the updates were due

    def time(self, tick: int, received_ns: int, count: int) -> None:
        """Records that a sampled session received `count` updates of `tick`."""
        if tick >= WARM_UP_TICKS:
            self._slots[tick // _SLOT_TICKS].add(received_ns - self.start_ns - tick * TICK_NS, count)
            self.delivered += count

    def figures(self) -> dict[str, Any]:
        figures = Latencies(*self._slots.values()).figures() | {
            "delivered_ratio": self.delivered / self.due if self.due else 1.0,
            "deliveries_per_second": round(self.delivered / self._workload.seconds),
        }
        if self._workload.burst_rate:
            lost = self.events_due - self.events_delivered
            figures |= {"events_due": self.events_due, "events_lost": lost, "recovery_s": self._recovery_seconds()}
        return figures

    def _recovery_seconds(self) -> float | None:
        """Returns the time from the burst's end until no session is behind and p99 is at most twice normal."""
        first, after = BURST_TICKS.start // _SLOT_TICKS, BURST_TICKS.stop // _SLOT_TICKS
        normal_ms = Latencies(*(each for slot, each in self._slots.items() if slot < first)).percentile_ms(0.99) or 0
        for slot in sorted(self._slots):
            slot_ns = slot * _SLOT_TICKS * TICK_NS
            calm = slot >= after and self.start_ns + slot_ns >= self.behind_until_ns
            if calm and (self._slots[slot].percentile_ms(0.99) or 0) <= 2 * normal_ms:
                return (slot_ns - BURST_TICKS.stop * TICK_NS) / SECOND
        return None
