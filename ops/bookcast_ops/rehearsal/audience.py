"""Real SDK sessions in a process of their own. They check their tapes as they go, and answer questions."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Concatenate, Final, NamedTuple, ParamSpec, TypeVar, cast

from bookcast import Book, Client, Trade, TradeGap
from bookcast._books.book import Level
from bookcast_core.book.replica import Replica
from bookcast_core.feed import Feed
from bookcast_core.tape.events import last_trade
from bookcast_ops import Failure
from bookcast_ops.runtime.processes import child
from bookcast_ops.runtime.runner import raise_descriptor_limit

P = ParamSpec("P")
T = TypeVar("T")

_ROUND_SECONDS: Final = 0.04
_TIMEOUT_SECONDS: Final = 30


class SessionPlan(NamedTuple):
    """What one session subscribes to."""

    instruments: list[str]
    depth: int | None = None
    interval: float | None = None


class SeenBook(NamedTuple):
    instrument: str
    depth: int | None
    state: str
    bids: list[Level]
    asks: list[Level]
    last_trade_id: int | None


@dataclass
class _Session:
    plan: SessionPlan
    client: Client
    books: dict[str, Book] = field(default_factory=dict)
    last_ids: dict[str, int] = field(default_factory=dict)

    def all_books(self, condition: Callable[[Book], bool]) -> bool:
        return len(self.books) == len(self.plan.instruments) and all(map(condition, self.books.values()))


class _SessionHost:
    """The child's side. Each public method is a question that the parent can ask."""

    def __init__(self, relays: Sequence[str], plans: Sequence[SessionPlan]) -> None:
        self._counts: Counter[str] = Counter()
        self._sessions = []
        for number, plan in enumerate(plans):
            client = Client(*relays, name=f"rehearsal {number}")
            client.subscribe(*plan.instruments, depth=plan.depth, interval=plan.interval)
            self._sessions.append(_Session(plan, client))

    def live_after(self, since: float) -> float:
        """The seconds from `since` until every book has been proved current at a later time than `since`."""
        failure = f"some sessions were still not live after {_TIMEOUT_SECONDS} s"
        return self._until(since, lambda book: book.state == "live" and time.monotonic() - book.age > since, failure)

    def stale_after(self, since: float) -> tuple[float, str | None]:
        failure = f"some books were still shown as live after {_TIMEOUT_SECONDS} s"
        seconds = self._until(since, lambda book: book.state == "stale", failure)
        return seconds, next(iter(self._sessions[0].books.values())).reason

    def final_books(self) -> list[SeenBook]:
        failure = "some sessions never saw the market close"
        self._until(time.monotonic(), lambda book: book.state == "live" and book.phase == "closed", failure)
        return self.books()

    def counts(self) -> Counter[str]:
        """How many `trades` came, were `lost` or `doubled`, how many `gaps` came, and how many books went `stale`."""
        return self._counts

    def books(self) -> list[SeenBook]:
        return [
            SeenBook(name, session.plan.depth, book.state, book.bids[:], book.asks[:], session.last_ids.get(name))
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

    def _until(self, since: float, condition: Callable[[Book], bool], failure: str) -> float:
        reached: dict[int, float] = {}

        def note(session: _Session) -> None:
            if id(session) not in reached and session.all_books(condition):
                reached[id(session)] = time.monotonic()

        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while len(reached) < len(self._sessions):
            if time.monotonic() > deadline:
                raise Failure(failure)
            self.read_round(note)
        return max(reached.values()) - since


def _run_sessions(relays: Sequence[str], plans: Sequence[SessionPlan], parent: Connection) -> None:
    raise_descriptor_limit()
    host = _SessionHost(relays, plans)
    while True:
        host.read_round()
        if parent.poll():
            question, arguments, options = parent.recv()
            try:
                parent.send(getattr(host, question)(*arguments, **options))
            except Failure as failure:
                parent.send(failure)


class Audience:
    """The parent's side. Each question runs the `_SessionHost` method of the same name in the child."""

    def __init__(self, stack: ExitStack, relays: Sequence[str], plans: Sequence[SessionPlan]) -> None:
        self._pipe, self.pid = stack.enter_context(child(_run_sessions, relays, plans))
        self.live_after = self._remote(_SessionHost.live_after)
        self.stale_after = self._remote(_SessionHost.stale_after)
        self.counts = self._remote(_SessionHost.counts)
        self.books = self._remote(_SessionHost.books)
        self.final_books = self._remote(_SessionHost.final_books)

    def _remote(self, method: Callable[Concatenate[_SessionHost, P], T]) -> Callable[P, T]:
        def ask(*arguments: P.args, **options: P.kwargs) -> T:
            self._pipe.send((method.__name__, arguments, options))
            if isinstance(answer := self._pipe.recv(), Failure):
                raise answer
            return cast(T, answer)

        return ask


def differences(books: Sequence[SeenBook], counts: Counter[str], feed: Feed[Replica]) -> list[str]:
    """How the sessions' books and tapes differ from a handler's, once its market has closed."""
    found = [f"{counts[kind]} trades were {kind}" for kind in ("lost", "doubled") if counts[kind]]
    found += [f"{counts['gaps']} trade gaps were reported"] if counts["gaps"] else []
    instruments = {instrument.name: instrument for instrument in feed.instruments}
    for seen in books:
        instrument = instruments[seen.instrument]
        book, mark = instrument.book, last_trade(instrument.events, instrument.events.head)
        bids, asks = (list(map(book.scale.level, *side))[::-1] for side in book.levels.top(seen.depth))
        if (seen.state, seen.bids, seen.asks) != (book.fields["state"], bids, asks):
            found.append(f"{seen.instrument}: a session's book differs from the handler's")
        if mark and seen.last_trade_id not in (None, int(mark.id)):
            found.append(f"{seen.instrument}: a session's tape ends at {seen.last_trade_id}, not at {mark.id}")
    return found
