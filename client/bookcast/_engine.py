"""All of the SDK's logic, with no socket or clock of its own.

Whatever may have to wait is an `Operation`: a generator that yields the time by which it must be resumed.
`Client` and `AsyncClient` differ only in how they wait.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Final, Self, TypeVar

from bookcast._book import Book
from bookcast._connection import Connection
from bookcast._mailbox import Event as Event
from bookcast._mailbox import Mailbox
from bookcast._queries import Operation, Queries
from bookcast._receiver import Receiver
from bookcast._scout import Scout
from bookcast._subscriptions import Intervals, Pattern, Patterns, checked_want, nanoseconds
from bookcast._tracked import Stream, stale_book
from bookcast_core import kinds
from bookcast_core.address import RELAY_DEFAULT, Address
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.log import NEVER
from bookcast_core.ports import Network
from bookcast_core.subscription import check_pattern, fold, matching
from bookcast_core.wire import Record

_AWAY_NS: Final = 100 * MS
_GRACE_NS: Final = 500 * MS
_READ_EVERY_NS: Final = 20 * MS
_BACKLOG_EVENTS: Final = 10_000  # with more than this waiting, iteration stops reading and the relay holds the rest
_MAX_AGE_MIN: Final = 0.01

T = TypeVar("T")


class Subscription:
    """A handle on one call of `subscribe`."""

    def __init__(self, patterns: Sequence[str], cancel: Callable[[], None]) -> None:
        self.patterns = tuple(patterns)
        self._cancel = cancel

    def close(self) -> Any:
        """Other subscriptions to the same instruments carry on."""
        self._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cancel()


class Engine:
    def __init__(
        self, network: Network, addresses: Sequence[str], name: str, max_age: float, rng: random.Random
    ) -> None:
        if not (isinstance(max_age, int | float) and _MAX_AGE_MIN <= max_age <= 86_400):
            raise ValueError(f"max_age must be from {_MAX_AGE_MIN} to 86400 seconds, not {max_age!r}")
        if not all(isinstance(address, str) for address in addresses):
            raise TypeError("give each relay's address as its own argument, such as Client('a:7400', 'b:7400')")
        relays = list(dict.fromkeys(map(Address.parse, addresses or [RELAY_DEFAULT])))
        self.closed = False
        self.wake_ns = 0
        self.changes = 0  # rises whenever a waiting operation may be able to go on
        self._clock = network.now_ns
        # A little early, so that the news is with the application by the time that the bound is reached.
        self.mailbox = Mailbox(nanoseconds(max_age * 0.9, "max_age"))
        self.patterns = Patterns()
        self.connection = Connection(network, relays, name, self.mailbox, self, rng)
        self.receiver = Receiver(self.mailbox, self._clock, self.patterns.asked_for, self._send)
        self.queries = Queries(self._clock, self.connection, self.receiver, self.patterns, self.mailbox)
        self._scout = Scout(network, self.connection, self.receiver)
        self._watched_ns = self._read_ns = self._clock()
        self._grace_ns = 0
        self._absence_ended_ns = NEVER
        self.step()

    def subscribe(
        self,
        patterns: Sequence[str],
        books: bool,
        trades: bool,
        depth: int | None,
        interval: float | None,
        every_update: bool,
        bars: Intervals = None,
    ) -> Callable[[], None]:
        """Returns what cancels it."""
        self.check_open()
        want = checked_want(patterns, books, trades, bars, depth, interval, every_update)
        now_ns = self._clock()
        added = [self.patterns.add(text, want, now_ns) for text in patterns]
        self._reconsider(added)
        self.connection.timed |= bool(want.interval_ns)
        self.connection.send([*self.queries.bookmarks(added, now_ns), *(pattern.record(now_ns) for pattern in added)])
        self._grace_ns = now_ns + _GRACE_NS
        return lambda: self._unsubscribe(added)

    def poll(self, timeout: float | None) -> Operation[list[Event]]:
        until_ns = self._clock() + nanoseconds(timeout, "timeout")
        if timeout != 0 and self._has_just_read():
            yield until_ns
        while True:
            self._read_unless_backlogged()
            yield from self._settle(until_ns)
            now_ns = self._review()
            events = self.mailbox.take_all(now_ns)
            if not events:
                self._raise_refusal()
            if events or now_ns >= until_ns:
                return events
            yield until_ns

    def ready_event(self) -> Event | None:
        """The next event, if one can be had without touching the connection."""
        now_ns = self._clock()
        return self.mailbox.take(now_ns) if self._read_ns + _READ_EVERY_NS > now_ns < self.wake_ns else None

    def next_event(self) -> Operation[Event | None]:
        """None once the client is closed."""
        if self._has_just_read():
            yield FAR_FUTURE
        while not self.closed:
            self._read_unless_backlogged()
            yield from self._settle(FAR_FUTURE)
            if (event := self.mailbox.take(self._review())) is not None:
                return event
            self._raise_refusal()
            yield FAR_FUTURE
        return None

    def book(self, instrument: str) -> Operation[Book]:
        key = fold(check_pattern(instrument))
        self.step()
        yield from self._settle(FAR_FUTURE, subscriptions=True)
        self._raise_refusal()
        self._review()
        tracked = self.receiver.tracked.get(key)
        if tracked and tracked.asked.books:
            return tracked.book()
        asked = self.patterns.asked_for(key)
        if asked is None or not asked.books:
            reason = "client: no subscription asks for this book"
        else:
            cause = self.connection.problem or self.receiver.no_feed
            reason = cause or "client: the relay has not listed this instrument"
        return stale_book(instrument, reason, self._clock, None, None)

    def ask(self, query: Operation[T], timeout: float) -> Operation[T]:
        until_ns = self._clock() + nanoseconds(timeout, "timeout")
        try:
            while True:
                self.step()
                self._raise_refusal()
                try:
                    wake_ns = next(query)
                except StopIteration as done:
                    answer: T = done.value
                    return answer
                if self._clock() >= until_ns:
                    cause = (
                        self.connection.problem or self.receiver.no_feed or f"relay {self.connection.address} is slow"
                    )
                    raise TimeoutError(f"no answer in {timeout:g} s: {cause}")
                yield min(wake_ns, until_ns)
        finally:
            query.close()

    def step(self) -> None:
        """Read what has arrived, and do whatever is due."""
        self.check_open()
        now_ns = self._clock()
        away_ns = now_ns - self._watched_ns
        if away_ns > _AWAY_NS:
            self._grace_ns, self._absence_ended_ns = now_ns + _GRACE_NS, now_ns
        self.wake_ns = min(self.connection.step(away_ns), self.queries.step(), self._scout.step(now_ns))
        self.mailbox.shed_if_full()
        self._read_ns = self._watched_ns = self._review()

    def waited(self) -> None:
        """The time since the last step was spent watching the connection."""
        self._watched_ns = self._clock()

    def has_news(self) -> bool:
        return bool(self.mailbox.entries or self.connection.refusal)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("the client is closed")

    def close(self) -> None:
        self.closed = True
        self.mailbox.entries.clear()
        self._scout.close()
        self.connection.close()

    def restate(self, now_ns: int) -> Iterator[Record]:
        self.receiver.relay = str(self.connection.address)
        for tracked in self.receiver.tracked.values():
            if cursor := tracked.cursor():
                yield [kinds.CURSOR, tracked.name, cursor.to_fields(now_ns)]
        yield from self.queries.bookmarks(self.patterns.by_id.values(), now_ns)
        yield from self.patterns.restate(now_ns)

    def on_data(self, records: list[Record], sent_ns: int, ages: list[Any]) -> None:
        self.changes += 1
        for record in self.receiver.receive(records, sent_ns, ages):
            self.queries.on_record(record)

    def on_lost(self, cause: str, *, silent: bool) -> None:
        self.changes += 1
        for stream in self.receiver.streams.values() if silent else ():
            stream.condemned = True
        self.receiver.end_streams(cause)

    def _send(self, record: Record) -> None:
        self.connection.send([record])

    def _unsubscribe(self, patterns: list[Pattern]) -> None:
        for pattern in patterns:
            self.patterns.remove(pattern)
        self._reconsider(patterns)
        self.connection.send([kinds.UNSUBSCRIBE, pattern.id] for pattern in patterns)
        patterns.clear()

    def _reconsider(self, patterns: list[Pattern]) -> None:
        receiver = self.receiver
        for key in {key for pattern in patterns for key in matching(fold(pattern.text), receiver.tracked)}:
            if asked := self.patterns.asked_for(key):
                receiver.tracked[key].ask(asked)
            else:
                receiver.forget(key)
                self.queries.forget_bookmark(key)

    def _has_just_read(self) -> bool:
        """Then it is as well to wait first: a wait ends at once if more has come."""
        return not (self.closed or self.has_news()) and self._clock() < min(self._read_ns + MS, self.wake_ns)

    def _read_unless_backlogged(self) -> None:
        self.check_open()
        if len(self.mailbox.entries) < _BACKLOG_EVENTS:
            self.step()

    def _settle(self, until_ns: int, *, subscriptions: bool = False) -> Operation[None]:
        """After an absence the socket holds only old news, and the new is one round trip away: wait for it."""
        connection = self.connection
        while self._clock() < (limit_ns := min(until_ns, self._grace_ns)):
            unconfirmed = subscriptions and self.patterns.unconfirmed
            if not unconfirmed and (not connection.behind or len(self.mailbox.entries) >= _BACKLOG_EVENTS):
                return
            yield limit_ns
            if self.closed:
                return
            self.step()

    def _raise_refusal(self) -> None:
        refusal, self.connection.refusal = self.connection.refusal, None
        if refusal:
            raise refusal

    def _review(self) -> int:
        """Mark the books of each stream stale or live by its age. Returns the time."""
        now_ns, receiver = self._clock(), self.receiver
        flipped = set()
        for stream in (*receiver.streams.values(), *receiver.old_streams):
            expiry_ns = stream.proof.proved_ns + self.mailbox.max_age_ns
            if now_ns < expiry_ns and not stream.condemned:
                self.wake_ns = min(self.wake_ns, expiry_ns)
                expired = None
            else:
                expired = self._blame(stream, now_ns)
            if expired != stream.expired:
                stream.expired = expired
                flipped.add(stream)
        if flipped or receiver.streams_moved:
            receiver.streams_moved = False
            in_use = {tracked.stream for tracked in receiver.tracked.values()}
            receiver.old_streams = [stream for stream in receiver.old_streams if stream in in_use]
            for tracked in receiver.tracked.values():
                if tracked.stream in flipped:
                    self.changes += 1
                    self.mailbox.book_is_due(tracked)
        return now_ns

    def _blame(self, stream: Stream, now_ns: int) -> str:
        connection = self.connection
        relay = f"relay {connection.address}"
        if stream.ended:
            return stream.ended
        if stream.fault:
            return stream.fault
        if now_ns < self._absence_ended_ns + _GRACE_NS or now_ns > self._watched_ns + _AWAY_NS:
            return "client: the application has not been reading"
        if now_ns - connection.heard_ns > max(self.mailbox.max_age_ns // 2, 500 * MS):
            return f"{relay} is silent"
        if connection.behind or now_ns - connection.sent_ns > self.mailbox.max_age_ns // 2:
            return f"client: the link from {relay} is lagging"
        return f"{relay}: its feed is lagging"
