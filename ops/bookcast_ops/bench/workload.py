"""The fan-out workload and its variations, encoded ahead of time by the handler's own writers."""

import random
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Final, NamedTuple

from bookcast_core.book.replica import LIVE, BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Run, decode
from bookcast_core.protocol.wire import pack, pack_flat
from bookcast_core.trunk.monitor import BEAT_NS
from bookcast_handler.publish.publication import Publication
from bookcast_handler.publish.writer import Writer

TICK_NS: Final = MS
WARM_UP_TICKS: Final = 1000
BURST_TICKS: Final = range(WARM_UP_TICKS + 1000, WARM_UP_TICKS + 2000)
STAMP_BASE_NS: Final = 1_800_000_000_000_000_000  # so that stamps are as long on the wire as real ones
WATCHED: Final = 20
WEIGHTS: Final = ("zipf", "equal", "hot")

_HOT_SHARE: Final = 0.9
_TRADE_SHARE: Final = 0.02
_FEED_LATENCY_NS: Final = 1_700_000
_CYCLE_TICKS_MIN: Final = 150
_CYCLE_LEVELS_MIN: Final = 200_000

Ticks = list[list[bytes]]  # each tick's records


class UpdateShape(NamedTuple):
    depth: int  # levels on each side of a book
    counts: list[int]  # how many levels an update may change; one count is drawn at random

    @property
    def mean(self) -> float:
        return sum(self.counts) / len(self.counts)


LEVELS: Final = {
    "small": UpdateShape(50, [1, 2, 3]),
    "binance": UpdateShape(500, [round(30 * 20 ** (step / 99)) for step in range(100)]),  # 30 to 600, on a log scale
}


class Tape(NamedTuple):
    """The ticks to play and, for each instrument, what a session must receive."""

    ticks: Ticks
    spans: list[tuple[int, int]]  # the state sequences at the end of the warm-up and of the run
    sums: list[int]  # the sum of every key and size in its runs
    events: list[int]  # the last event's sequence


@dataclass(frozen=True)
class Workload:
    rate: int
    seconds: float
    instruments: int
    seed: int = 1
    weights: str = "zipf"
    levels: str = "small"
    everything: bool = False  # each session watches every instrument
    burst_rate: int = 0  # the rate during BURST_TICKS. With it, there are trades among the updates

    @property
    def ticks(self) -> int:
        return WARM_UP_TICKS + round(self.seconds * 1000)

    @property
    def updates(self) -> int:
        return sum(map(self.count, range(self.ticks)))

    def count(self, tick: int) -> int:
        rate = self.burst_rate if self.burst_rate and tick in BURST_TICKS else self.rate
        return rate * (tick + 1) // 1000 - rate * tick // 1000

    def name(self, rank: int) -> str:
        return f"bench:I{rank}"

    def watchlists(self, sessions: int) -> list[list[int]]:
        if self.everything:
            return [list(range(self.instruments))] * sessions
        rng, weights = random.Random(self.seed), self.cumulative_weights()
        watchlists = []
        for _ in range(sessions):
            ranks: dict[int, None] = {}
            while len(ranks) < min(WATCHED, self.instruments):
                ranks[rng.choices(range(self.instruments), cum_weights=weights)[0]] = None
            watchlists.append(list(ranks))
        return watchlists

    def watched_share(self) -> float:
        """Returns the share of the feed that a typical session gets."""
        edges, watchlists = [0, *self.cumulative_weights()], self.watchlists(50)
        return sum(edges[rank + 1] - edges[rank] for ranks in watchlists for rank in ranks) / edges[-1] / 50

    def cumulative_weights(self) -> list[float]:
        weights = [1.0 if self.weights == "equal" else 1 / rank for rank in range(1, self.instruments + 1)]
        if self.weights == "hot":
            weights[0] = max(1, sum(weights[1:]) * _HOT_SHARE / (1 - _HOT_SHARE))
        return list(accumulate(weights))

    def open_books(self, publication: Publication) -> None:
        rng, keys = random.Random(self.seed), list(range(0, -2 * LEVELS[self.levels].depth, -1))
        for rank in range(self.instruments):
            writer = publication.define(self.name(rank), "0.01", "0.001")
            writer.stage_snapshot([("10000.00", "0.001")], [])  # puts key 0 at this price
            writer.stage_keys(keys, rng.choices(_sizes(), k=len(keys)))
            writer.commit(STAMP_BASE_NS, STAMP_BASE_NS, LIVE)

    def prepare(self) -> Ticks:
        return record_tape(self).ticks


@lru_cache(8)  # the suite alternates among up to eight servers, each at its own rate
def record_tape(workload: Workload) -> Tape:
    """Drawing every update would take longer than the run, so a busy tape repeats itself under new numbers.

    Its cycle is longer than any message that arrives in time, so no compressor gains by it.
    """
    market, cycle = _Market(workload), workload.ticks
    if workload.rate and not workload.burst_rate:
        levels_per_tick = workload.rate * LEVELS[workload.levels].mean / 1000
        cycle = max(_CYCLE_TICKS_MIN, round(_CYCLE_LEVELS_MIN / levels_per_tick))
    ticks, warm = [], []
    drawn: list[list[tuple[Run, int]]] = []  # the first cycle, as runs with their sums
    for tick in range(workload.ticks):
        if tick == WARM_UP_TICKS:
            warm = [writer.book.seq for writer in market.writers]
        if tick < cycle:
            market.draw(tick)
        else:
            market.repeat(drawn[tick % cycle], tick // cycle * cycle * TICK_NS)
        market.publication.write_digests(tick * TICK_NS, beating=tick * TICK_NS % BEAT_NS == 0)
        ticks.append(market.publication.outbox.take())
        if tick < min(cycle, workload.ticks - cycle):
            runs = (record for record in map(decode, ticks[-1]) if isinstance(record, Run))
            drawn.append([(run, sum(run.keys) + sum(run.sizes)) for run in runs])
    spans = [(after, writer.book.seq) for after, writer in zip(warm, market.writers)]
    return Tape(ticks, spans, market.sums, [writer.instrument.events.head for writer in market.writers])


class _Market:
    def __init__(self, workload: Workload) -> None:
        self.publication = Publication(Feed[BookState]("bench", "sim", "", 0, 1 << 50))
        workload.open_books(self.publication)
        self.publication.outbox.take()
        self.writers = list(self.publication.writers.values())
        self.sums = [0] * workload.instruments
        self._workload = workload
        self._repeated_ns: dict[int, int] = {}  # by rank: how much later its last run was played than drawn
        self._rng = random.Random(workload.seed)
        self._weights = workload.cumulative_weights()
        self._levels = LEVELS[workload.levels]
        self._keys = list(range(0, -2 * self._levels.depth, -1))
        self._sizes = _sizes() + [0] * (len(_sizes()) // 3)  # a quarter are deletes

    def draw(self, tick: int) -> None:
        rng, count, start_ns = self._rng, self._workload.count(tick), STAMP_BASE_NS + tick * TICK_NS
        lengths = rng.choices(self._levels.counts, k=count)
        all_keys, all_sizes = self._draw_keys(lengths), rng.choices(self._sizes, k=sum(lengths))
        writers = rng.choices(self.writers, cum_weights=self._weights, k=count)
        # The two stamps are drawn separately, so that neither predicts the other, and sorted so that none goes back.
        stamps = (
            sorted(rng.choices(range(ns, ns + TICK_NS), k=count)) for ns in (start_ns, start_ns + _FEED_LATENCY_NS)
        )
        trading, start = self._workload.burst_rate, 0
        for writer, end, ts_event, ts_recv in zip(writers, accumulate(lengths), *stamps):
            keys, sizes, start = all_keys[start:end], all_sizes[start:end], end
            if trading and rng.random() < _TRADE_SHARE:
                self._trade(writer, ts_event, ts_recv)
            else:
                writer.stage_keys(keys, sizes)
                writer.commit(ts_event, ts_recv, LIVE)
                self.sums[writer.book.id] += sum(keys) + sum(sizes)

    def repeat(self, runs: list[tuple[Run, int]], later_ns: int) -> None:
        outbox = self.publication.outbox
        for run, total in runs:
            book, ts_event, ts_recv = self.writers[run.id].book, run.ts_event + later_ns, run.ts_recv + later_ns
            tail = [run.steps] if run.count > 1 else []
            if tail and self._repeated_ns.get(run.id) != later_ns:  # Its first step counts from the last cycle.
                steps = run.read_steps()
                steps[1] += ts_event - sum(steps[1::3]) - book.ts_event
                steps[2] += ts_recv - sum(steps[2::3]) - book.ts_recv
                tail = [pack_flat(steps)]
            self._repeated_ns[run.id] = later_ns
            book.seq, book.ts_event, book.ts_recv = book.seq + run.count, ts_event, ts_recv
            book.levels.pending.update(zip(run.keys, run.sizes))
            self.sums[run.id] += total
            head = kinds.RUN, run.id, book.seq, run.count, ts_event, ts_recv
            outbox.records.append(pack([*head, run.keys, run.sizes, *tail]))

    def _draw_keys(self, lengths: list[int]) -> list[int]:
        if self._workload.levels == "small":
            return self._rng.choices(self._keys, k=sum(lengths))
        # Keys are in a venue's order: bids and then asks, each from the best price outwards.
        updates = (sorted(self._rng.sample(self._keys, length), reverse=True) for length in lengths)
        return [key for keys in updates for side in (0, 1) for key in keys if key & 1 == side]

    def _trade(self, writer: Writer, ts_event: int, ts_recv: int) -> None:
        rng, trade_id = self._rng, str(4_000_000_000 + writer.instrument.events.head)
        price, size = (1_000_000 + rng.randint(-3, 4), -2), (rng.choice(_sizes()), -3)
        writer.trade(trade_id, price, size, "buy" if price[0] > 1_000_000 else "sell", ts_event, ts_recv)


@cache
def _sizes() -> list[int]:
    rng = random.Random(0)
    return [1 + int(rng.lognormvariate(8, 1.5)) for _ in range(30_000)]
