"""All of the SDK's logic, with no socket or clock of its own.

Whatever may have to wait is an `Operation`: a generator that yields the time by which it must be resumed.
`Client` and `AsyncClient` differ only in how they wait.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, Final, Self, TypeVar

from bookcast._books.book import Book
from bookcast._books.staleness import AWAY_NS, GRACE_NS, Staleness
from bookcast._books.tracked import stale_book
from bookcast._connection.connection import Connection
from bookcast._connection.dispatcher import Dispatcher
from bookcast._connection.queries import Operation, Queries
from bookcast._connection.relay_probe import RelayProbe
from bookcast._mailbox import Event as Event
from bookcast._mailbox import Mailbox
from bookcast._orders import Order, Orders
from bookcast._receiver import Receiver
from bookcast._subscriptions import Intervals, Patterns, checked_spec, nanoseconds, sendable
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol.subscription import canonical, check_pattern
from bookcast_core.tape.repeats import Repeats
from bookcast_core.transport.address import RELAY_DEFAULT, Address
from bookcast_core.transport.ports import Network

_READ_EVERY_NS: Final = 20 * MS
_TURN_NS: Final = 10 * MS  # One step may take this long, and so may taking a list of events.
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
        self.closed = False  # any thread may set it
        self.wake_ns = 0
        self.unsettled = False  # a step is under way, or an exception ended one
        self._clock = network.now_ns
        # A little early, so that the news is with the application by the time that the bound is reached.
        self.mailbox = Mailbox(nanoseconds(max_age * 0.9, "max_age"))
        self.patterns = Patterns()
        self.dispatcher = Dispatcher(self._clock, self.mailbox, self.patterns)
        self.connection = Connection(network, relays, name, self.mailbox, self.dispatcher, rng)
        self.receiver = Receiver(self.mailbox, self._clock, self.patterns.asked_for, self.connection.send, Repeats())
        self.queries = Queries(self._clock, self.connection, self.receiver, self.patterns, self.mailbox)
        self.dispatcher.receiver, self.dispatcher.queries = self.receiver, self.queries
        self.orders = Orders(self.patterns, self.receiver, self.queries)
        self._relay_probe = RelayProbe(network, self.connection, self.receiver.feeds)
        self._read_ns = self._clock()
        self._staleness = Staleness(self.connection, self.receiver, self.patterns, self.mailbox, self._read_ns)
        self._grace_ns = self._turn_end_ns = 0
        self._cut_short_ns: int | None = None  # when the last poll ended, if it left work undone
        self.step()

    def order(
        self,
        patterns: Sequence[str],
        books: bool,
        trades: bool,
        depth: int | None,
        interval: float | None,
        every_update: bool,
        bars: Intervals = None,
    ) -> Order:
        """Checks the arguments of `subscribe`, and changes nothing."""
        self.check_open()
        spec = checked_spec(patterns, books, trades, bars, depth, interval, every_update)
        return Order(list(map(sendable, patterns)), spec, self._clock(), [])

    def place(self, order: Order) -> None:
        """Any thread may call it, at any time."""
        self.connection.timed |= bool(order.spec.interval_ns)
        self._grace_ns = order.since_ns + GRACE_NS
        self.orders.waiting.append(order)

    def subscribe(self, *arguments: Any) -> Callable[[], None]:
        """Subscribes for a caller with one thread. It takes the arguments of `order`, and returns what cancels it."""

        def cancel() -> None:
            self.orders.cancel(order)
            self.send()

        self.place(order := self.order(*arguments))
        self.send()
        return cancel

    def poll(self, timeout: float | None) -> Operation[list[Event]]:
        self.check_open()
        now_ns = self._clock()
        until_ns = now_ns + nanoseconds(timeout, "timeout")
        # An application that left work undone and then stayed away would fall ever further behind on short turns.
        extra_ns = now_ns - self._cut_short_ns if self._cut_short_ns else 0
        extra_ns = extra_ns if extra_ns > AWAY_NS else 0
        if timeout != 0 and self._has_just_read():
            yield until_ns
        while not self.closed:
            self._read_unless_backlogged()
            while self._is_busy() and self._clock() < now_ns + extra_ns and not self.mailbox.is_half_full():
                yield 0
                self.step()
            yield from self._settle(until_ns)
            self._turn_end_ns = (ended_ns := self._review()) + _TURN_NS + extra_ns
            events = [] if self.orders.waiting or self.closed else self.mailbox.take_all(ended_ns, self._out_of_time)
            self._cut_short_ns = self._clock() if self.mailbox or self._is_busy() else None
            if not events:
                self._end_empty_handed()
            if events or ended_ns >= until_ns:
                return events
            yield 0 if self.mailbox else until_ns
        return []

    def ready_event(self) -> Event | None:
        """The next event, if one can be had without touching the connection."""
        now_ns = self._clock()
        if self._read_ns + _READ_EVERY_NS > now_ns < self._staleness.next_expiry_ns and not (
            self.orders.waiting or self.closed
        ):
            return self.mailbox.take(now_ns, self._out_of_time)
        return None

    def next_event(self) -> Operation[Event | None]:
        """None once the client is closed."""
        if self._has_just_read():
            yield FAR_FUTURE
        while not self.closed:
            self._read_unless_backlogged()
            if self._read_ns < self._grace_ns:
                yield from self._settle(FAR_FUTURE)
            if not (self.orders.waiting or self.closed):
                self._turn_end_ns = self._read_ns + _TURN_NS
                if (event := self.mailbox.take(self._read_ns, self._out_of_time)) is not None:
                    return event
                self._end_empty_handed()
            yield 0 if self.closed or self.mailbox else FAR_FUTURE
        return None

    def book(self, instrument: str) -> Operation[Book]:
        key = canonical(check_pattern(instrument))
        yield from self._step_through_orders()
        yield from self._settle(FAR_FUTURE, subscriptions=True)
        self.check_open()
        self._raise_refusal()
        self._review()
        tracked = self.receiver.tracked.get(key)
        if tracked and tracked.asked.books:
            return tracked.book()
        asked = self.patterns.asked_for(key)
        if asked is None or not asked.books:
            reason = "client: no subscription asks for this book"
        else:
            cause = self.connection.problem or self.receiver.feeds.no_feed
            reason = cause or "client: the relay has not listed this instrument"
        return stale_book(instrument, reason, self._clock, None, None)

    def ask(self, query: Operation[T], timeout: float) -> Operation[T]:
        until_ns = self._clock() + nanoseconds(timeout, "timeout")
        problem = None  # The last one is kept, as a relay that closes the session at this query soon admits another.
        while True:
            yield from self._step_through_orders()
            self._raise_refusal()
            try:
                wake_ns = next(query)
            except StopIteration as done:
                answer: T = done.value
                return answer
            self.send()
            problem = self.connection.problem or self.receiver.feeds.no_feed or problem
            if self._clock() >= until_ns:
                cause = problem or f"relay {self.connection.address} is slow"
                raise TimeoutError(f"no answer in {timeout:g} s: {cause}")
            yield min(wake_ns, until_ns)

    def step(self) -> None:
        """Read what has arrived, and do whatever is due, for one turn at most."""
        now_ns = self._clock()
        if not self._begin_turn(now_ns):
            return
        away_ns = now_ns - self._staleness.watched_ns
        if away_ns > AWAY_NS:
            self._grace_ns, self._staleness.absence_ended_ns = now_ns + GRACE_NS, now_ns
        self.mailbox.stamp(now_ns)
        wake_ns = self.connection.step(away_ns, self._out_of_time)
        self.wake_ns = min(wake_ns, self.queries.step(), self._relay_probe.step(now_ns))
        self.mailbox.shed_if_full()
        self._end_turn()
        self._read_ns = self._staleness.watched_ns = self._review()

    def send(self) -> None:
        """Carry out orders and send requests, without reading."""
        if self._begin_turn(self._clock()):
            self._end_turn()

    def recover(self, close_links: Callable[[], None]) -> None:
        """After a call that ended in an exception. If it was changing anything, start a new session from the cursors.

        This may be interrupted too, and then is run again.
        """
        torn = [tracked for tracked in self.receiver.tracked.values() if tracked.sorting]
        if not (torn or self.unsettled):
            return
        self.unsettled, self.wake_ns, self._read_ns = True, 0, 0
        self.receiver.roll_back()
        for tracked in torn:
            self.mailbox.book_is_due(tracked)
            if tracked.sorting:
                tracked.discard_book()
        self.orders.restart()
        self._relay_probe.close()
        self.connection.restart("was left, as a call was interrupted or the process forked")
        close_links()
        self.unsettled = False

    def waited(self) -> None:
        """The time since the last step was spent watching the connection."""
        self._staleness.watched_ns = self._clock()

    def has_news(self) -> bool:
        return bool(self.mailbox or self.connection.refusal or self.orders.waiting or self.closed)

    def check_open(self) -> None:
        if self.closed:
            raise ValueError("the client is closed")

    def close(self) -> None:
        self.closed = True
        self._relay_probe.close()
        self.connection.close()
        self.mailbox.clear()

    @property
    def changes(self) -> int:
        """It rises whenever a waiting operation may be able to go on."""
        return self.dispatcher.changes_seen + self._staleness.flips

    def _begin_turn(self, now_ns: int) -> bool:
        """False if there is no more to do in it. Nothing is read while a subscription is half changed."""
        if self.closed:
            return False
        self._turn_end_ns, self.unsettled = now_ns + _TURN_NS, True
        while self.orders.waiting:
            self.orders.advance()
            if self.orders.waiting and self._out_of_time():
                self.wake_ns, self.unsettled = 0, False
                return False
        return True

    def _end_turn(self) -> None:
        self.connection.flush(self._out_of_time, changed=bool(self.patterns.unsent))
        if self.connection.busy:
            self.wake_ns = 0
        self.unsettled = False

    def _out_of_time(self) -> bool:
        return self._clock() >= self._turn_end_ns

    def _is_busy(self) -> bool:
        return not self.closed and (self.connection.busy or bool(self.orders.waiting))

    def _step_through_orders(self) -> Operation[None]:
        self.step()
        while self.orders.waiting and not self.closed:
            yield 0
            self.step()
        self.check_open()

    def _has_just_read(self) -> bool:
        """Then it is as well to wait first: a wait ends at once if more has come."""
        return not self.has_news() and self._clock() < min(self._read_ns + MS, self.wake_ns)

    def _read_unless_backlogged(self) -> None:
        if not self.mailbox.is_backlogged():
            self.step()
        elif self._begin_turn(now_ns := self._clock()):
            # The relay still hears how far behind the application is, and so keeps the session.
            self.connection.acknowledge(now_ns, now_ns - self._staleness.watched_ns)
            self._read_ns = self._review()
            self._end_turn()

    def _settle(self, until_ns: int, *, subscriptions: bool = False) -> Operation[None]:
        """After an absence the socket holds only old news, and the new is one round trip away: wait for it."""
        connection = self.connection
        while self._clock() < (limit_ns := min(until_ns, self._grace_ns)) and not self.closed:
            unconfirmed = subscriptions and self.patterns.unconfirmed
            if not unconfirmed and (not (connection.behind or connection.busy) or self.mailbox.is_backlogged()):
                return
            yield limit_ns
            self.step()

    def _end_empty_handed(self) -> None:
        """All that was taken told the application nothing, so a long wait need not keep it."""
        self.mailbox.journal.clear()
        if not self.mailbox:
            self._raise_refusal()

    def _raise_refusal(self) -> None:
        if refusal := self.connection.refusal:
            self.connection.refusal = None
            raise refusal

    def _review(self) -> int:
        """Mark the books of each stream stale or live by its age. Returns the time."""
        now_ns = self._clock()
        self._staleness.review(now_ns)
        if self._staleness.next_expiry_ns < self.wake_ns:
            self.wake_ns = self._staleness.next_expiry_ns
        return now_ns
