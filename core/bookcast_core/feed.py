"""One epoch of one feed, as any node holds it: the directory, books and logs."""

from collections.abc import Callable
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


class Instrument(Generic[B]):
    __slots__ = (
        "_book",
        "_states",
        "bars",
        "definition",
        "events",
        "id",
        "name",
        "phases",
        "phases_floor",
        "set_aside",
        "withheld",
    )

    def __init__(self, book: B, states: Log, events: Log) -> None:
        self.id = book.id
        self.name = ""  # until its definition arrives
        self.definition: dict[str, Any] = {}
        self.events = events
        self.bars = BarHistory()
        self.phases: tuple[LoggedPhase, ...] = ()  # a follower's last few, which outlast its log
        self.phases_floor = 0  # the event sequence of the newest that is no longer among them
        self.withheld: str | None = None  # why this node cannot vouch for its copy
        self.set_aside = False  # it is withheld, and a snapshot has failed to mend that
        self._book = book
        self._states = states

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
        self.arrival_age_ns = 0  # of the newest message, when it came
        self.clock_offset_ns = 0  # added to the handler's time, gives the earliest it can be here
        self.instruments: list[Instrument[B]] = []
        self.path: list[str] = []  # the nodes it has passed through
        self.fault: str | None = None  # the hop at fault, while it is not current
        self.blames_source = True  # `fault` is the handler's word that its source is overdue, and no hop has failed
        self.bars_closed = Closed()
        self.ended_at: int | None = None  # once a recording or a simulation is over: its own last time, since 1970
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
        instrument = kind(new_book(len(self.instruments)), Log(self.pools[1]), Log(self.pools[2]))
        self.instruments.append(instrument)
        return instrument

    def set_log_bytes(self, log_bytes: int) -> None:
        """A quarter for batches, a quarter for state and half for events."""
        for pool, quarters in zip(self.pools, (1, 1, 2)):
            pool.budget, pool.next_mark = log_bytes * quarters // 4, 0

    def log_bytes(self) -> int:
        return sum(pool.used for pool in self.pools)
