"""Real SDK sessions in a process of their own. They check their tapes as they go, and answer questions."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Final, NamedTuple

from bookcast import Book, Client, Trade, TradeGap
from bookcast._books.book import Level
from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed
from bookcast_core.tape.events import last_trade
from bookcast_ops import Failure
from bookcast_ops.runtime.processes import child
from bookcast_ops.runtime.runner import raise_descriptor_limit

_ROUND_SECONDS: Final = 0.04
_PATIENCE_SECONDS: Final = 30


class SessionPlan(NamedTuple):
    """What one session subscribes to."""

    instruments: list[str]
    depth: int | None = None
    interval: float | None = None


class Picture(NamedTuple):
    instrument: str
    depth: int | None
    state: str
    bids: list[Level]
    asks: list[Level]
    last_trade_id: int | None


@dataclass
class _Session:
    seat: SessionPlan
    client: Client
    books: dict[str, Book] = field(default_factory=dict)
    last_ids: dict[str, int] = field(default_factory=dict)

    def all_books(self, condition: Callable[[Book], bool]) -> bool:
        return len(self.books) == len(self.seat.instruments) and all(map(condition, self.books.values()))


class _SessionHost:
    """The child's side. Each public method is a question that the parent can ask."""

    def __init__(self, relays: Sequence[str], seats: Sequence[SessionPlan]) -> None:
        self._counts: Counter[str] = Counter()
        self._sessions = []
        for number, seat in enumerate(seats):
            client = Client(*relays, name=f"rehearsal {number}")
            client.subscribe(*seat.instruments, depth=seat.depth, interval=seat.interval)
            self._sessions.append(_Session(seat, client))

    def live_after(self, since: float) -> float | None:
        """Seconds from `since` until every book has been proved current later than that."""
        return self._until(since, lambda book: book.state == "live" and time.monotonic() - book.age > since)

    def stale_after(self, since: float) -> tuple[float | None, str | None]:
        seconds = self._until(since, lambda book: book.state == "stale")
        return seconds, next(iter(self._sessions[0].books.values())).reason

    def closed(self) -> bool:
        return self._until(time.monotonic(), lambda book: book.state == "live" and book.phase == "closed") is not None

    def counts(self) -> Counter[str]:
        return self._counts

    def pictures(self) -> list[Picture]:
        return [
            Picture(name, session.seat.depth, book.state, book.bids[:], book.asks[:], session.last_ids.get(name))
            for session in self._sessions
            for name, book in session.books.items()
        ]

    def read_round(self, seen: Callable[[_Session], None] = lambda _: None) -> None:
        due = time.monotonic() + _ROUND_SECONDS
        for session in self._sessions:
            for event in session.client.poll(0):
                if isinstance(event, Book):
                    known = session.books.get(event.instrument)
                    self._counts["stale"] += event.state == "stale" and known is not None and known.state != "stale"
                    session.books[event.instrument] = event
                elif isinstance(event, Trade):
                    step = int(event.id) - session.last_ids.get(event.instrument, int(event.id) - 1)
                    self._counts.update(trades=1, lost=max(step - 1, 0), doubled=step < 1)
                    session.last_ids[event.instrument] = int(event.id)
                elif isinstance(event, TradeGap):
                    self._counts["gaps"] += 1
            seen(session)
        time.sleep(max(0.0, due - time.monotonic()))

    def _until(self, since: float, condition: Callable[[Book], bool]) -> float | None:
        reached: dict[int, float] = {}

        def note(session: _Session) -> None:
            if id(session) not in reached and session.all_books(condition):
                reached[id(session)] = time.monotonic()

        deadline = time.monotonic() + _PATIENCE_SECONDS
        while len(reached) < len(self._sessions):
            if time.monotonic() > deadline:
                return None
            self.read_round(note)
        return max(reached.values()) - since


def _attend(relays: Sequence[str], seats: Sequence[SessionPlan], parent: Connection) -> None:
    raise_descriptor_limit()
    hall = _SessionHost(relays, seats)
    while True:
        hall.read_round()
        if parent.poll():
            question, arguments = parent.recv()
            parent.send(getattr(hall, question)(*arguments))


@contextmanager
def audience_of(relays: Sequence[str], seats: Sequence[SessionPlan]) -> Iterator["Audience"]:
    with child(_attend, relays, seats) as (pipe, pid):
        yield Audience(pipe, pid)


class Audience:
    def __init__(self, pipe: Connection, pid: int) -> None:
        self.pid = pid
        self._pipe = pipe

    def live_after(self, since: float) -> float:
        seconds: float | None = self._ask("live_after", since)
        if seconds is None:
            raise Failure(f"some sessions were still not live after {_PATIENCE_SECONDS} s")
        return seconds

    def stale_after(self, since: float) -> tuple[float, str]:
        seconds, reason = self._ask("stale_after", since)
        if seconds is None:
            raise Failure(f"some books were still shown as live after {_PATIENCE_SECONDS} s")
        return seconds, reason

    def counts(self) -> Counter[str]:
        """Of `trades`, those `lost` and `doubled`, `gaps`, and books that went `stale`."""
        counts: Counter[str] = self._ask("counts")
        return counts

    def pictures(self) -> list[Picture]:
        pictures: list[Picture] = self._ask("pictures")
        return pictures

    def final_pictures(self) -> list[Picture]:
        if not self._ask("closed"):
            raise Failure("some sessions never saw the market close")
        return self.pictures()

    def _ask(self, question: str, *arguments: object) -> Any:
        self._pipe.send((question, arguments))
        return self._pipe.recv()


def differences(pictures: Sequence[Picture], counts: Counter[str], feed: Feed[Replica]) -> list[str]:
    """How the sessions' books and tapes differ from a handler's, once its market has closed."""
    found = [f"{counts[kind]} trades were {kind}" for kind in ("lost", "doubled") if counts[kind]]
    found += [f"{counts['gaps']} trade gaps were reported"] if counts["gaps"] else []
    instruments = {instrument.name: instrument for instrument in feed.instruments}
    for picture in pictures:
        instrument = instruments[picture.instrument]
        book, mark = instrument.book, last_trade(instrument.events, instrument.events.head)
        bids, asks = (list(map(book.scale.level, *side))[::-1] for side in book.levels.top(picture.depth))
        if (picture.state, picture.bids, picture.asks) != (book.fields["state"], bids, asks):
            found.append(f"{picture.instrument}: a session's book differs from the handler's")
        if mark and picture.last_trade_id not in (None, int(mark.id)):
            found.append(f"{picture.instrument}: a session's tape ends at {picture.last_trade_id}, not at {mark.id}")
    return found
