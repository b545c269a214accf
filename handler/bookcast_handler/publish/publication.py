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
from bookcast_handler.publish.bulk import BulkActions
from bookcast_handler.publish.writer import Outbox, Writer

JITTER_NS: Final = 300 * MS  # A sign of life that is only this late is no fault. IEX is often 250 ms late.

_DIGEST_ROUND_NS: Final = 2 * SECOND
_DIGEST_STEP_NS_MIN: Final = MS // 10  # with over 20,000 instruments, this makes a round take longer
_DIGEST_SHARES: Final = 8  # after a pause, at most about an eighth of a round is sent at once
_DIGEST_LEVELS_PER_TURN: Final = 32_768
_DIGEST_COST_LEVELS: Final = 32  # what a digest costs beyond its levels


class SignOfLife(NamedTuple):
    """The last time that a live source was heard. Its books are proved current for one heartbeat interval after it."""

    heard_ns: int  # on the monotonic clock
    heartbeat_ns: int  # the longest that a healthy source may be quiet
    fault: str  # the fault to report while the source is overdue

    def replayed(self, position_ns: int, now_ns: int) -> "SignOfLife":
        """Moves a recorded sign to the present clock, keeping the age that it has at `position_ns`."""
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
        self.bulk = BulkActions()
        self.clock = BarClock(bars or Rules(), self.outbox.records.append, self.bulk.is_pending)
        self.sign_of_life: SignOfLife | None = None  # set by a source that can fall silent
        self.writers: dict[str, Writer] = {}  # by canonical name
        self.latencies = Latencies()
        self.negative_latency: tuple[int, int] | None = None  # the latest one, and when it was seen
        self.waiting_since_ns = FAR_FUTURE  # set by a source that knows of input which it cannot get yet
        self._stages = {channel: f"feed {feed.name} {channel}" for channel in ("book", "trades")}
        self._undigested: list[str] = []  # the instruments left in this round, with the next one at the end
        self._digest_ns = self._digest_step_ns = 0
        self._digests_at_once = 1
        self._digests_owed = 0

    def define(self, name: str, tick: str | None = None, lot: str | None = None, bars: Rules | None = None) -> Writer:
        """Returns the instrument's writer, and publishes its definition if that is new or has changed.

        `bars` gives the rules of a source whose bars are already built, such as an archive.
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
            self.bulk.add(writer)
        return writer

    def time_feed(self, channel: str, latency_ns: int) -> None:
        """Records `ts_recv - ts_event`. It is the only latency that depends on two clocks agreeing."""
        self.latencies[self._stages[channel]].add(latency_ns)
        if latency_ns < 0:
            self.negative_latency = latency_ns, self.outbox.stamp

    def write_digests(self, now_ns: int, *, beating: bool) -> None:
        """Writes each instrument's digest every 2 s, spread evenly because each makes every relay read a book.

        Digests wait for a batch or a heartbeat that would be sent anyway.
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
        """Whether digests or bulk actions were left for the next turn, to keep this one short."""
        return self._digests_owed > 0 or self.bulk.is_pending()

    def _start_digest_round(self, now_ns: int) -> None:
        self.clock.announce(self.clock.closed)  # repeated for followers that joined after it was announced
        self._undigested = [*reversed(self.writers)]
        self._digest_step_ns = max(_DIGEST_ROUND_NS // (len(self.writers) + 1), _DIGEST_STEP_NS_MIN)
        self._digests_at_once = _DIGEST_ROUND_NS // self._digest_step_ns // _DIGEST_SHARES + 2
        self._digest_ns = max(self._digest_ns, now_ns - BEAT_NS)
