"""A seeded market. Two handlers with the same seed and origin see the same venue, as a primary and a standby would."""

import heapq
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, Final

from bookcast_core.book.numbers import ASK, BID, to_decimal
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_handler.publish.publication import Publication
from bookcast_handler.venue import Alignment, Increment, Print, Restart, Sequencing, Snapshot, Unit, Update
from bookcast_handler.websocket.market import Market

SYMBOLS: Final = ("BTCUSD", "ETHUSD", "SOLUSD", "XRPUSD", "DOGEUSD", "ADAUSD", "LINKUSD", "LTCUSD")
RATE_DEFAULT: Final = 1000.0
SEQUENCING: Final = Sequencing(
    unit=Unit.SYMBOL,
    increment=Increment.RANGE,
    restart=Restart.NEVER,
    heartbeat_has_sequence=False,
    retransmission=False,
    alignment=Alignment.IN_STREAM,
)

# Starting price in ticks, price exponent and size exponent.
_PROFILES: Final = {
    "BTCUSD": (650_000, -1, -5),
    "ETHUSD": (320_000, -2, -4),
    "SOLUSD": (15_000, -2, -3),
    "XRPUSD": (6_000, -4, -1),
    "DOGEUSD": (12_000, -5, 0),
    "ADAUSD": (4_500, -4, -1),
}
_LEVELS: Final = 50
_EVENTS_PER_TURN: Final = 512
_BURST_FACTOR: Final = 8
_CATCH_UP_UPDATES_MAX: Final = 10_000_000


class SimulatedSymbol:
    """Orders arrive near the touch, are cancelled, and are hit by takers who sometimes walk the book."""

    def __init__(self, symbol: str, seed: int) -> None:
        self.symbol = symbol
        self.random = random.Random(f"{seed}:{symbol}")
        price, self.price_exponent, self.size_exponent = _PROFILES.get(
            symbol, (self.random.randrange(2000, 50_000), -2, -2)
        )
        # Levels are keyed by rank, which is a bid's price or an ask's negated price, so the best is the largest.
        self.sides = tuple(
            {best - level: self._lot() for level in range(2 * _LEVELS) if not level or self.random.random() < 0.6}
            for best in (price, -price - 1)
        )
        self.seq = 0
        self._trade_id = 0

    def snapshot(self, ts_event: int) -> Snapshot:
        bids, asks = (self._texts(side, dict(sorted(self.sides[side].items(), reverse=True))) for side in (BID, ASK))
        return Snapshot(self.symbol, bids, asks, ts_event, self.seq)

    def next_event(self, ts_event: int) -> list[Print | Update]:
        side, roll = self.random.randrange(2), self.random.random()
        levels = self.sides[side]
        changes: dict[int, int] = {}
        trades: list[Print] = []
        if roll < 0.06:
            trades += self._take(side, changes, ts_event)
        elif roll < 0.36:
            ranked = sorted(levels, reverse=True)
            changes[ranked[min(int(self.random.expovariate(0.1)), len(ranked) - 1)]] = 0
        else:
            inside = -max(self.sides[1 - side]) - 1
            for _ in range(self.random.randint(1, 3)):
                changes[inside - int(self.random.expovariate(0.07))] = self._lot()
        self._apply(side, changes)
        self.seq += 1
        texts = self._texts(side, changes)
        bids, asks = ([], texts) if side else (texts, [])
        return [*trades, Update(self.symbol, bids, asks, ts_event, self.seq, self.seq)]

    def _take(self, side: int, changes: dict[int, int], ts_event: int) -> Iterator[Print]:
        wanted = self._lot() * self.random.choice((1, 1, 1, 4))
        for rank in sorted(self.sides[side], reverse=True)[:10]:
            size = min(wanted, self.sides[side][rank])
            wanted -= size
            changes[rank] = self.sides[side][rank] - size
            self._trade_id += 1
            [(price, text)] = self._texts(side, {rank: size})
            yield Print(self.symbol, self._trade_id, price, text, "buy" if side else "sell", ts_event)
            if not wanted:
                return

    def _apply(self, side: int, changes: dict[int, int]) -> None:
        levels = self.sides[side]
        for rank, size in changes.items():
            if size:
                levels[rank] = size
            else:
                del levels[rank]
        while len(levels) < _LEVELS:
            rank = min(levels) - self.random.randint(1, 3)
            levels[rank] = changes[rank] = self._lot()
        while len(levels) > 2 * _LEVELS:
            changes[min(levels)] = 0
            del levels[min(levels)]

    def _lot(self) -> int:
        return 1 + int(self.random.lognormvariate(8, 1.3))

    def _texts(self, side: int, levels: dict[int, int]) -> list[tuple[str, str]]:
        sign = -1 if side else 1
        return [
            (f"{to_decimal((sign * rank, self.price_exponent)):f}", f"{to_decimal((size, self.size_exponent)):f}")
            for rank, size in levels.items()
        ]


class Sim:
    name = "sim"
    kind = "sim"

    def __init__(
        self,
        symbols: Sequence[str],
        seed: int,
        rate: float,
        wall_clock: Callable[[], int],
        origin_ns: int | None = None,
        length_ns: int | None = None,
    ) -> None:
        """The market is open from `origin_ns`, or now, for `length_ns`. `rate` is updates a second between bursts."""
        wall_ns = wall_clock()
        if origin_ns is not None and abs(wall_ns - origin_ns) * rate > _CATCH_UP_UPDATES_MAX * SECOND:
            raise ValueError(f"the origin is more than {_CATCH_UP_UPDATES_MAX:,} updates from now: choose a nearer one")
        names = dict.fromkeys(symbol.strip().upper() for symbol in symbols or SYMBOLS)
        self.symbols = [SimulatedSymbol(name, seed) for name in names]
        harmonic = sum(1 / rank for rank in range(1, len(names) + 1))
        self._rates = [rate / harmonic / rank for rank in range(1, len(names) + 1)]
        self._seed = seed
        self._wall_clock = wall_clock
        self._origin_ns = wall_ns if origin_ns is None else origin_ns
        self._schedule = sorted((self._after(index, self._origin_ns), index) for index in range(len(names)))
        self._close_ns = FAR_FUTURE if length_ns is None else self._origin_ns + length_ns
        self._opened = self._closed = False

    def start(self, publication: Publication, now_ns: int) -> None:
        self._publication = publication
        self._wall_ns = self._wall_clock()
        self._wall_offset_ns = self._wall_ns - now_ns
        self.market = Market(self.name, SEQUENCING, publication, open_ended=False)
        for each in self.symbols:
            self.market.add(each.symbol, f"1e{each.price_exponent}", f"1e{each.size_exponent}")

    def step(self, now_ns: int) -> int:
        wall_ns = now_ns + self._wall_offset_ns
        for _ in range(_EVENTS_PER_TURN):
            due_ns, index = self._schedule[0]
            # Events from before this handler started only move the books. Publishing starts with a snapshot.
            if not self._opened and due_ns >= min(self._wall_ns, self._close_ns):
                self._opened = True
                for each in self.symbols:
                    self.market.handle(each.snapshot(self._wall_ns), wall_ns)
            if due_ns >= self._close_ns:
                return self._close(wall_ns)
            if due_ns > wall_ns:
                self.market.clock.advance(wall_ns)
                break
            for message in self.symbols[index].next_event(due_ns):
                if self._opened:
                    self.market.handle(message, wall_ns)
            heapq.heapreplace(self._schedule, (self._after(index, due_ns), index))
        return self._schedule[0][0] - self._wall_offset_ns

    def status(self) -> dict[str, Any]:
        return asdict(self.market.counters)

    def _close(self, wall_ns: int) -> int:
        if wall_ns < self._close_ns:
            return self._close_ns - self._wall_offset_ns
        if not self._closed:
            self.market.clock.end(self._close_ns, lagging=False)
            if self.market.clock.busy:
                return wall_ns - self._wall_offset_ns
            self._closed, self._publication.feed.ended_at = True, self._close_ns
            self._publication.bulk.order("phase", lambda writer: writer.phase("closed", self._close_ns, wall_ns))
        return FAR_FUTURE

    def _after(self, index: int, ts_event: int) -> int:
        """Bursts hit the whole market at once: 200 ms in about every five seconds."""
        slot = (ts_event - self._origin_ns) // (200 * MS)
        bursting = zlib.crc32(b"%d:%d" % (self._seed, slot)) % 25 == 0
        rate = self._rates[index] * (_BURST_FACTOR if bursting else 1)
        return ts_event + 1 + int(self.symbols[index].random.expovariate(rate) * SECOND)
