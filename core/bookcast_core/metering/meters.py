"""Latency as percentiles per minute, and rates per second."""

from typing import Final

from bookcast_core.freshness import MS, SECOND

_MINUTE_NS: Final = 60 * SECOND
_SIGNIFICANT_BITS: Final = 6  # a percentile is rounded up by 3% at most
_FINEST_BITS: Final = 10  # about a microsecond
_PERCENTILES: Final = {"p50_ms": 500, "p99_ms": 990, "p999_ms": 999}


class Histogram:
    __slots__ = ("_buckets", "max_ns")

    def __init__(self) -> None:
        self._buckets: dict[int, int] = {}
        self.max_ns = -(1 << 62)

    def __bool__(self) -> bool:
        return bool(self._buckets)

    def add(self, value_ns: int) -> None:
        shift = value_ns.bit_length() - _SIGNIFICANT_BITS
        if shift < _FINEST_BITS:
            shift = _FINEST_BITS
        bucket = (value_ns >> shift) + 1 << shift
        self._buckets[bucket] = self._buckets.get(bucket, 0) + 1
        if value_ns > self.max_ns:
            self.max_ns = value_ns

    def percentile_ns(self, per_mille: int) -> int:
        wanted = sum(self._buckets.values()) * per_mille
        for bucket in sorted(self._buckets):
            wanted -= self._buckets[bucket] * 1000
            if wanted <= 0:
                return min(bucket, self.max_ns)
        return self.max_ns

    def summary(self) -> dict[str, float]:
        figures = {name: round(self.percentile_ns(per_mille) / MS, 3) for name, per_mille in _PERCENTILES.items()}
        return figures | {"max_ms": round(self.max_ns / MS, 3), "count": sum(self._buckets.values())}

    def figures_ns(self, name: str) -> dict[str, int]:
        """The main figures, as counters for a report. They are 0 while the histogram is empty."""
        figures = {"p50": self.percentile_ns(500), "p99": self.percentile_ns(990), "max": self.max_ns}
        return {f"{name}_{label}_ns": max(value_ns, 0) for label, value_ns in figures.items()}


class Latencies(dict[str, Histogram]):
    """This minute's histograms, by stage."""

    def __init__(self) -> None:
        self._last_minute: dict[str, dict[str, float]] | None = None
        self._turn_ns: int | None = None

    def __missing__(self, stage: str) -> Histogram:
        self[stage] = Histogram()
        return self[stage]

    def tick(self, now_ns: int) -> None:
        if self._turn_ns is not None and now_ns >= self._turn_ns:
            self._last_minute, self._turn_ns = self._summaries(), None
            self.clear()
        self._turn_ns = self._turn_ns or now_ns + _MINUTE_NS

    def report(self) -> dict[str, dict[str, float]]:
        """The last whole minute, or what there is of the first."""
        return self._summaries() if self._last_minute is None else self._last_minute

    def _summaries(self) -> dict[str, dict[str, float]]:
        return {stage: histogram.summary() for stage, histogram in sorted(self.items()) if histogram}


class Rates:
    def __init__(self) -> None:
        self.per_second: dict[str, int] = {}
        self._totals: dict[str, int] = {}
        self._sampled_ns = 0

    def sample(self, totals: dict[str, int], now_ns: int) -> None:
        elapsed_ns = max(now_ns - self._sampled_ns, 1)
        steps = {name: max(0, total - self._totals.get(name, total)) for name, total in totals.items()}
        self.per_second = {name: round(step * SECOND / elapsed_ns) for name, step in steps.items()}
        self._totals, self._sampled_ns = totals, now_ns
