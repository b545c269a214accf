"""One epoch of one feed, as any node holds it: the directory, books and logs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, Generic, TypeVar

from bookcast_core.book.replica import BookState
from bookcast_core.log import NEVER, Log, LogPool
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Definition
from bookcast_core.protocol.wire import convert, pack
from bookcast_core.tape.bars import Closed, Rules
from bookcast_core.tape.events import LoggedPhase
from bookcast_core.tape.history import BarHistory

INSTRUMENTS_MAX: Final = 100_000
LOG_BYTES_DEFAULT: Final = 256 << 20

B = TypeVar("B", bound=BookState, covariant=True)


@dataclass(eq=False, slots=True)
class Instrument(Generic[B]):
    id: int
    _book: B
    _states: Log
    events: Log
    name: str = ""  # It is empty until the definition arrives.
    definition: dict[str, Any] = field(default_factory=dict)
    bars: BarHistory = field(default_factory=BarHistory)
    phases: tuple[LoggedPhase, ...] = ()  # A follower keeps the last few, to outlast its log.
    phases_floor: int = 0  # The event sequence of the newest phase that is no longer kept.
    withheld: str | None = None  # Why this node cannot vouch for its copy.
    set_aside: bool = False  # It is withheld, and a snapshot has failed to mend that.

    @property
    def book(self) -> B:
        return self._book

    @property
    def states(self) -> Log:
        return self._states

    @property
    def status(self) -> tuple[str, str | None]:
        """The book's state and reason, at no cost."""
        return self._book.fields["state"], self._book.fields.get("reason")

    @property
    def known_seq(self) -> int:
        """The book's sequence, at no cost. A follower's may be a little behind."""
        return self._book.seq

    @property
    def rules(self) -> Rules:
        return convert(self.definition, Definition).rules

    def define(self, definition: dict[str, Any]) -> None:
        self.name = definition["name"]
        self.definition = definition

    def definition_record(self) -> bytes:
        return pack([kinds.DEFINE, self.id, self.definition])


class Feed(Generic[B]):
    """Times are on the handler's monotonic clock."""

    def __init__(self, name: str, source: str, epoch: str, started_ns: int, log_bytes: int) -> None:
        self.name = name
        self.source = source
        self.epoch = epoch
        self.topic = pack(epoch)
        self.started_ns = started_ns
        self.as_of_ns = NEVER  # every book is current up to this time
        self.heard_ns: int | None = None  # the source's last sign of life, where that is earlier than `as_of_ns`
        self.arrival_age_ns = 0  # How old the newest message was when it came.
        self.clock_offset_ns = 0  # Add it to a handler's time to get the earliest that it can be here.
        self.instruments: list[Instrument[B]] = []
        self.path: list[str] = []  # the nodes it has passed through
        self.fault: str | None = None  # the hop at fault, while it is not current
        self.blames_source = True  # `fault` is the handler's word that its source is overdue, and no hop has failed
        self.bars_closed = Closed()
        self.ended_at: int | None = None  # The last time of a recording or simulation that is over, since 1970.
        self.cut_off = False  # the handler runs, but has lost its venue
        self.pools = LogPool(0), LogPool(0), LogPool(0)
        self.set_log_bytes(log_bytes)
        self.batches = Log(self.pools[0])

    def __del__(self) -> None:
        # Nodes all but never run a full collection.
        for pool in self.pools:
            pool.forget()

    @property
    def proved_ns(self) -> int:
        """`as_of_ns` on this node's clock."""
        return self.as_of_ns + self.clock_offset_ns

    def prove(self, as_of_ns: int, heard_ns: int | None) -> None:
        """Take a proof from upstream, unless a newer one is known."""
        if as_of_ns >= self.as_of_ns:
            self.as_of_ns = as_of_ns
            self.heard_ns = heard_ns if heard_ns is not None and heard_ns < as_of_ns else None

    def add(self, new_book: Callable[[int], B], kind: type[Instrument[B]] = Instrument) -> Instrument[B]:
        if len(self.instruments) >= INSTRUMENTS_MAX:
            raise ValueError(f"a feed holds at most {INSTRUMENTS_MAX:,} instruments")
        number = len(self.instruments)
        instrument = kind(number, new_book(number), Log(self.pools[1]), Log(self.pools[2]))
        self.instruments.append(instrument)
        return instrument

    def set_log_bytes(self, log_bytes: int) -> None:
        """A quarter for batches, a quarter for state and half for events."""
        for pool, quarters in zip(self.pools, (1, 1, 2)):
            pool.budget, pool.next_mark = log_bytes * quarters // 4, 0

    def log_bytes(self) -> int:
        return sum(pool.used for pool in self.pools)
