"""What the application has asked for. It is restated to every relay, so no relay need remember it."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count

from bookcast._calls.undo import Derived
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical, check_bars, check_pattern, merge
from bookcast_core.protocol.wire import RawRecord
from bookcast_core.tape.bars import check_intervals

Intervals = float | Iterable[float] | None


def nanoseconds(seconds: float | None, name: str) -> int:
    """Converts seconds, of which None means for ever."""
    if seconds is None or seconds == math.inf:
        return FAR_FUTURE
    if not 0 <= seconds < 1e8:
        raise ValueError(f"{name} must be a number of seconds, zero or more, not {seconds!r}")
    return round(seconds * SECOND)


def sendable(pattern: str) -> str:
    """A pattern or a name from the application. One that could not be encoded would fail at every reconnect."""
    if check_pattern(pattern).encode(errors="replace").decode() != pattern:
        raise ValueError(f"{pattern!a:.60} is not valid Unicode")
    return pattern.lstrip("\ufeff").strip()


def bar_intervals(bars: Intervals) -> tuple[int, ...]:
    given = [] if bars is None else list(bars) if isinstance(bars, Iterable) else [bars]
    if any(isinstance(each, bool) or not isinstance(each, int | float) for each in given):
        raise TypeError(f"a bar's interval is a number of seconds, such as 60, not {bars!r}")
    return check_intervals(nanoseconds(each, "a bar's interval") for each in given)


def checked_spec(
    patterns: Sequence[str],
    books: bool,
    trades: bool,
    bars: Intervals,
    depth: int | None,
    interval: float | None,
    every_update: bool,
) -> SubscriptionSpec:
    """What the arguments of `subscribe` ask for."""
    if not patterns:
        raise ValueError("subscribe needs at least one pattern, such as 'binance:BTC*'")
    for pattern in patterns:
        sendable(pattern)
    interval_ns = nanoseconds(interval, "interval") if interval else 0
    spec = SubscriptionSpec(bool(books), bool(trades), depth, interval_ns, bool(every_update), bar_intervals(bars))
    return check_bars(spec).checked()


@dataclass(eq=False, slots=True)
class Pattern:
    id: int
    text: str
    spec: SubscriptionSpec
    since_ns: int
    filed: tuple[str, SubscriptionSpec]  # the canonical text, and as much of the spec as `asked_for` must tell
    warned: bool = False

    def record(self, now_ns: int) -> RawRecord:
        return [kinds.SUBSCRIBE, self.id, self.text, self.spec.to_fields(), now_ns - self.since_ns]


class _Index:
    """Patterns that are filed alike count as one, so overlapping subscriptions cost no more than a single one."""

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.counts = Counter(pattern.filed for pattern in patterns)
        self.specs = PatternIndex(self.counts)


class Patterns:
    """`put` and `remove` may be repeated, so one that was interrupted is simply done again."""

    def __init__(self) -> None:
        self.by_id: dict[int, Pattern] = {}
        self.unconfirmed: set[int] = set()
        self.unconflated: set[int] = set()  # The patterns whose events all have to be read.
        self.unsent: dict[int, Pattern | None] = {}  # changes that the relay has yet to hear: None is a removal
        self.ids = count(1)
        self._index = Derived(lambda: _Index(self.by_id.values()))

    def add(self, text: str, spec: SubscriptionSpec, now_ns: int) -> Pattern:
        pattern = Pattern(next(self.ids), text, spec, now_ns, (canonical(text), spec))
        self.put(pattern)
        return pattern

    def put(self, pattern: Pattern) -> bool:
        """True if it may change what is asked for."""
        if pattern.id in self.by_id:
            return True
        self.unconfirmed.add(pattern.id)
        if pattern.spec.trades or pattern.spec.bars or pattern.spec.every_update:
            self.unconflated.add(pattern.id)
        index = self._index.borrow()
        self.by_id[pattern.id] = self.unsent[pattern.id] = pattern
        index.counts[pattern.filed] += 1
        index.specs.add(*pattern.filed)
        self._index.give_back(index)
        return index.counts[pattern.filed] == 1

    def remove(self, pattern: Pattern) -> bool:
        """True if it may change what is asked for."""
        self.unconfirmed.discard(pattern.id)
        self.unconflated.discard(pattern.id)
        if pattern.id not in self.by_id:
            return True
        index = self._index.borrow()
        del self.by_id[pattern.id]
        if not self.unsent.pop(pattern.id, None):
            self.unsent[pattern.id] = None
        index.counts[pattern.filed] -= 1
        if last := not index.counts[pattern.filed]:
            del index.counts[pattern.filed]
            index.specs.discard(*pattern.filed)
        self._index.give_back(index)
        return last

    def restate(self, *, several_messages: bool) -> None:
        """A relay that serves some before it has read the rest must not spend a cursor on one that asks for less."""
        patterns = list(self.by_id.values())
        if several_messages:
            patterns.sort(key=lambda each: (not (each.spec.trades or each.spec.bars), not each.spec.every_update))
        self.unconfirmed = set(self.by_id)
        self.unsent = {pattern.id: pattern for pattern in patterns}

    def asked_for(self, key: str) -> SubscriptionSpec | None:
        """What all the patterns that select a canonical name add up to."""
        specs = self._index.get().specs.selecting(key)
        return merge(specs) if specs else None
