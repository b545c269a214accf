"""The asyncio client."""

from collections.abc import Generator
from functools import cached_property
from typing import Any, Final, Self, TypeVar

from bookcast._base import BaseClient
from bookcast._book import Book
from bookcast._engine import Event, Subscription
from bookcast._events import Bar, Instrument, Trade
from bookcast._queries import Operation
from bookcast._waits import Waits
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


class AsyncClient(BaseClient[AsyncSubscription]):
    """`Client`, awaited. Several tasks of one event loop may use it at once, and any call can be cancelled."""

    _handle = AsyncSubscription

    @cached_property
    def _waits(self) -> Waits:
        return Waits(self._network)

    async def poll(self, timeout: float | None = None) -> list[Event]:
        return await self._run(self._engine.poll(timeout))

    async def book(self, instrument: str) -> Book:
        return await self._run(self._engine.book(instrument))

    async def instruments(self, pattern: str = "*", *, timeout: float = 10.0) -> list[Instrument]:
        return await self._run(self._engine.ask(self._engine.queries.instruments(pattern), timeout))

    async def trades(self, instrument: str, last: int = 100, *, timeout: float = 10.0) -> list[Trade]:
        return await self._run(self._engine.ask(self._engine.queries.trades(instrument, last), timeout))

    async def bars(self, instrument: str, interval: float, last: int = 100, *, timeout: float = 10.0) -> list[Bar]:
        return await self._run(self._engine.ask(self._engine.queries.bars(instrument, interval, last), timeout))

    async def close(self) -> None:
        self._waits.close()
        self._close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event = self._engine.ready_event() or await self._run(self._engine.next_event())
        if event is None:
            raise StopAsyncIteration
        return event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, operation: Operation[T]) -> T:
        engine, waits = self._engine, self._waits
        try:
            if self._network.now_ns() - waits.resumed_ns > _TURN_NS:
                await waits.give_way()  # a busy feed must not starve the loop's other tasks
            while True:
                changes = engine.changes
                try:
                    until_ns = next(operation)
                finally:
                    waits.drop_closed()
                    if engine.changes != changes:
                        waits.wake_all()
                await waits.until(min(until_ns, engine.wake_ns))
                engine.waited()
        except StopIteration as done:
            result: T = done.value
            return result
        finally:
            operation.close()
            self._rearm()

    def _rearm(self) -> None:
        """Using a socket can swallow its edge, so tasks that are still waiting must look again."""
        super()._rearm()
        self._waits.wake_all()
