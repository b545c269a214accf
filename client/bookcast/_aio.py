"""The asyncio client."""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any, Final, Self, TypeVar

from bookcast._base import BaseClient
from bookcast._books.book import Book
from bookcast._calls.waits import Waits
from bookcast._connection.queries import Operation
from bookcast._engine import Event, Subscription
from bookcast._events import Bar, Instrument, Trade
from bookcast_core.freshness import MS

_TURN_NS: Final = MS

T = TypeVar("T")


class AsyncSubscription(Subscription):
    """Subscribing and closing never wait, so `await` before either is allowed and not needed."""

    def close(self) -> Self:
        super().close()
        return self

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self


class _Done(Coroutine[Any, Any, None]):
    """The result of work that is already done. It may be awaited, but unlike a true coroutine it need not be."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()

    def send(self, value: object) -> None:
        raise StopIteration

    def throw(self, error: Any, *details: Any) -> None:
        self.__await__().throw(error, *details)

    def close(self) -> None:
        pass


class AsyncClient(BaseClient[AsyncSubscription]):
    """`Client`, awaited. Several tasks of one event loop may use it at once, and any call can be cancelled."""

    _handle = AsyncSubscription
    _waits: Waits

    async def poll(self, timeout: float | None = None) -> list[Event]:
        self._enter(1, True)
        events = await self._run(self._engine.poll(timeout))
        return self._calls.end and events

    async def book(self, instrument: str) -> Book:
        self._enter(1, True)
        book = await self._run(self._engine.book(instrument))
        return self._calls.end and book

    async def instruments(self, pattern: str = "*", *, timeout: float = 10.0) -> list[Instrument]:
        found = await self._ask(self._engine.queries.instruments(pattern), timeout)
        return self._calls.end and found

    async def trades(self, instrument: str, last: int = 100, *, timeout: float = 10.0) -> list[Trade]:
        trades = await self._ask(self._engine.queries.trades(instrument, last), timeout)
        return self._calls.end and trades

    async def bars(self, instrument: str, interval: float, last: int = 100, *, timeout: float = 10.0) -> list[Bar]:
        bars = await self._ask(self._engine.queries.bars(instrument, interval, last), timeout)
        return self._calls.end and bars

    def close(self) -> Coroutine[Any, Any, None]:
        """It acts at once, so a thread or a signal handler may call it without `await`."""
        self._close()
        return _Done()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        self._enter(1, True)
        event = self._engine.ready_event() or await self._run(self._engine.next_event())
        if event is None:
            raise self._calls.end and StopAsyncIteration
        return self._calls.end and event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._close()

    def _ask(self, query: Operation[T], timeout: float) -> Coroutine[Any, Any, T]:
        self._enter(2, True)
        return self._run(self._engine.ask(query, timeout))

    async def _run(self, operation: Operation[T]) -> T:
        """The call's mark is taken away for each wait, so that other tasks can make theirs."""
        engine = self._engine
        if self._network.now_ns() - self._waits.resumed_ns > _TURN_NS:  # a busy feed must not starve other tasks
            await (self._calls.end and asyncio.sleep(0))
            self._resume()
        while True:
            changes = engine.changes
            try:
                until_ns = next(operation)
                if engine.changes != changes:
                    self._waits.wake_all()
                waiter = self._waits.until(min(until_ns, engine.wake_ns))
                if engine.closed or engine.orders.waiting:
                    self._waits.wake_all()
            except StopIteration as done:
                result: T = done.value
                break
            except BaseException:
                self._abandon()
                raise
            await (self._calls.end and (waiter or asyncio.sleep(0)))
            self._resume()
            engine.waited()
        self._finish()
        return result

    def _resume(self) -> None:
        self._enter(3, True)
        self._waits.resumed_ns = self._network.now_ns()

    def _finish(self) -> None:
        """Using a socket can swallow its edge, so tasks that are still waiting must look again."""
        super()._finish()
        self._waits.look_again()

    def _abandon(self) -> None:
        super()._abandon()
        self._waits.look_again()

    def _prepare_waits(self) -> None:
        self._waits = Waits(self._network)

    def _end_waits(self) -> None:
        self._waits.close()

    def _interrupt_wait(self) -> None:
        self._waits.wake_from_anywhere()
