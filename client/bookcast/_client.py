"""The blocking client."""

from typing import Self, TypeVar

from bookcast._base import BaseClient
from bookcast._books.book import Book
from bookcast._connection.queries import Operation
from bookcast._engine import Event, Subscription
from bookcast._events import Bar, Instrument, Trade
from bookcast_core.transport.wake_signal import WakeSignal

T = TypeVar("T")


class Client(BaseClient[Subscription]):
    """Books and trades from a relay. It does its work inside your calls, which any one thread at a time may make."""

    _handle = Subscription
    _wake_signal: WakeSignal  # ends a wait

    def poll(self, timeout: float | None = None) -> list[Event]:
        """The waiting events. If there are none, waits for up to `timeout` seconds, or for ever."""
        self._enter(1, False)
        events = self._run(self._engine.poll(timeout))
        return self._calls.end and events

    def book(self, instrument: str) -> Book:
        """The newest book of a subscribed instrument. If there is none, it is stale and says why."""
        self._enter(1, False)
        book = self._run(self._engine.book(instrument))
        return self._calls.end and book

    def instruments(self, pattern: str = "*", *, timeout: float = 10.0) -> list[Instrument]:
        found = self._ask(self._engine.queries.instruments(pattern), timeout)
        return self._calls.end and found

    def trades(self, instrument: str, last: int = 100, *, timeout: float = 10.0) -> list[Trade]:
        """Recent trades, oldest first. The stream carries on from the last of them, with no hole or repeat."""
        trades = self._ask(self._engine.queries.trades(instrument, last), timeout)
        return self._calls.end and trades

    def bars(self, instrument: str, interval: float, last: int = 100, *, timeout: float = 10.0) -> list[Bar]:
        """Recent final bars, oldest first. The stream carries on from the last of them, with no hole or repeat."""
        bars = self._ask(self._engine.queries.bars(instrument, interval, last), timeout)
        return self._calls.end and bars

    def close(self) -> None:
        """Any thread or signal handler may call it, any number of times. It ends an iteration or a `poll`."""
        self._close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        self._enter(1, False)
        event = self._engine.ready_event() or self._run(self._engine.next_event())
        if event is None:
            raise self._calls.end and StopIteration
        return self._calls.end and event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, query: Operation[T], timeout: float) -> T:
        self._enter(2, False)
        return self._run(self._engine.ask(query, timeout))

    def _run(self, operation: Operation[T]) -> T:
        engine = self._engine
        try:
            while True:
                if self._wake_signal.fileno() in self._network.wait(min(next(operation), engine.wake_ns)):
                    self._wake_signal.reset()
                engine.waited()
        except StopIteration as done:
            result: T = done.value
        except BaseException:
            self._abandon()
            raise
        self._finish()
        return result

    def _prepare_waits(self) -> None:
        inherited, self._wake_signal = self.__dict__.get("_wake_signal"), WakeSignal()
        self._network.wake_descriptors = [self._wake_signal.fileno()]
        if inherited:
            inherited.close()

    def _end_waits(self) -> None:
        self._wake_signal.close()

    def _interrupt_wait(self) -> None:
        self._wake_signal.ring()
