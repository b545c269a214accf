"""A handler's feed: its instruments' writers, and the batch that they fill."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import msgspec

from bookcast_core.book.numbers import parse
from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.metering.meters import Latencies
from bookcast_core.protocol.records import NAME_CHARACTERS_MAX
from bookcast_core.protocol.subscription import canonical
from bookcast_core.tape.bars import Rules
from bookcast_core.trunk.monitor import BEAT_NS
from bookcast_handler.publish.bars import BarClock
from bookcast_handler.publish.sweep import Sweep
from bookcast_handler.publish.writer import Outbox, Writer

JITTER_NS: Final = 200 * MS  # a sign of life that is only this late is no fault

_DIGEST_ROUND_NS: Final = 2 * SECOND
_DIGEST_STEP_NS_MIN: Final = MS // 10  # so a round of over 20,000 instruments takes longer
_DIGEST_SHARES: Final = 8  # the most that go at once, after a pause, is one of these
_DIGEST_LEVELS_PER_TURN: Final = 32_768
_DIGEST_COST_LEVELS: Final = 32  # what a digest costs beyond its levels


class SignOfLife(NamedTuple):
    """The last time that a live source was heard. Its books are proved current for one heartbeat interval after it."""

    heard_ns: int  # on the monotonic clock
    heartbeat_ns: int  # the longest that it may be quiet while it is healthy
    fault: str  # what to say while it is overdue

    def replayed(self, position_ns: int, now_ns: int) -> "SignOfLife":
        """One from a recording that has been played up to `position_ns`, made as old on the present clock."""
        return self._replace(heard_ns=now_ns - max(0, position_ns - self.heard_ns))


class Publication:
    def __init__(
        self, feed: Feed[BookState], names: Mapping[str, str] | None = None, bars: Rules | None = None
    ) -> None:
        """`names` gives the name to publish in place of a canonical symbol, or of a canonical `venue:symbol`."""
        self._names = names or {}
        self._claims: dict[str, str] = {}
        self.feed = feed
        self.outbox = Outbox()
        self.sweep: Sweep[Writer] = Sweep()
        self.clock = BarClock(bars or Rules(), self.outbox.records.append, self.sweep.is_pending)
        self.sign_of_life: SignOfLife | None = None  # set by a source that can fall silent
        self.writers: dict[str, Writer] = {}  # by canonical name
        self.latencies = Latencies()
        self.negative_latency: tuple[int, int] | None = None  # the newest, and when it was seen
        self.waiting_since_ns = FAR_FUTURE  # set by a source that knows of input which it cannot get yet
        self._stages = {channel: f"feed {feed.name} {channel}" for channel in ("book", "trades")}
        self._undigested: list[str] = []  # this round's, the next last
        self._digest_ns = self._digest_step_ns = 0
        self._digests_at_once = 1
        self._digests_owed = 0

    def define(self, name: str, tick: str | None = None, lot: str | None = None, bars: Rules | None = None) -> Writer:
        """The instrument's writer. Its definition is published when it is new or has changed.

        `bars` is for a source that brings its own, already built.
        """
        original = canonical(name)
        name = self._names.get(original) or self._names.get(original.partition(":")[2]) or name
        if not (0 < len(name) <= NAME_CHARACTERS_MAX and name.isprintable()):
            raise ValueError(f"{name!r:.60} is not a name of 1 to {NAME_CHARACTERS_MAX} printable characters")
        if self._claims.get(canonical(name), original) != original:
            raise ValueError(f"both {self._claims[canonical(name)]} and {original} would be published as {name}")
        sizes: dict[str, Any] = {key: parse(text) for key, text in (("tick", tick), ("lot", lot)) if text is not None}
        writer = self.writers.get(canonical(name))
        instrument = writer.instrument if writer else self.feed.add(BookState)
        definition = {"name": name} | instrument.definition | sizes
        if (rules := bars or self.clock.rules).intervals_ns:
            definition["bars"] = msgspec.structs.asdict(rules)
        if definition != instrument.definition:
            instrument.define(definition)
            self.outbox.records.append(instrument.definition_record())
        if writer is None:
            writer = self.writers[canonical(name)] = Writer(instrument, self.outbox, self.clock)
            self._claims[canonical(name)] = original
            self.sweep.add(writer)
        return writer

    def close_market(self, ts_recv: int) -> None:
        self.sweep.order("phase", lambda writer: writer.phase("closed", writer.book.ts_event, ts_recv))

    def time_feed(self, channel: str, latency_ns: int) -> None:
        """`ts_recv - ts_event`: the one figure that rests on two clocks agreeing."""
        self.latencies[self._stages[channel]].add(latency_ns)
        if latency_ns < 0:
            self.negative_latency = latency_ns, self.outbox.stamp

    def write_digests(self, now_ns: int, *, beating: bool) -> None:
        """Each instrument's comes round every 2 s. They are spread evenly, as each makes every relay read a book.

        They wait for a batch or a heartbeat that is going anyway.
        """
        if not self._digests_owed and (beating or self.outbox.records or self.outbox.open_runs):
            self._digests_owed = self._digests_at_once
        room = _DIGEST_LEVELS_PER_TURN
        while self._digests_owed and room > 0:
            if now_ns < self._digest_ns:
                self._digests_owed = 0
                return
            if not self._undigested:
                self._start_digest_round(now_ns)
            elif writer := self.writers.get(self._undigested.pop()):
                writer.digest()
                self._digests_owed -= 1
                room -= _DIGEST_COST_LEVELS + writer.book.levels.length_bound()
            self._digest_ns += self._digest_step_ns

    def has_work(self) -> bool:
        """Some was left for the next turn, to keep this one short."""
        return self._digests_owed > 0 or self.sweep.is_pending()

    def _start_digest_round(self, now_ns: int) -> None:
        self.clock.announce(self.clock.closed)  # for followers who came since
        self._undigested = [*reversed(self.writers)]
        self._digest_step_ns = max(_DIGEST_ROUND_NS // (len(self.writers) + 1), _DIGEST_STEP_NS_MIN)
        self._digests_at_once = _DIGEST_ROUND_NS // self._digest_step_ns // _DIGEST_SHARES + 2
        self._digest_ns = max(self._digest_ns, now_ns - BEAT_NS)
