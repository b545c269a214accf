"""Tasks of an asyncio loop that wait for a client's sockets.

The readers and the timer stay in place from one wait to the next: setting them up costs more than a message does.
"""

import asyncio

from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_core.sockets import SocketNetwork


class Waits:
    def __init__(self, network: SocketNetwork) -> None:
        self.resumed_ns = 0  # when the loop last had a turn
        self._network = network
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._sockets: list[object] = []  # those whose descriptors have readers
        self._descriptors: list[int] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ns = FAR_FUTURE
        self._echo = False

    async def give_way(self) -> None:
        await asyncio.sleep(0)
        self.resumed_ns = self._network.now_ns()

    async def until(self, until_ns: int) -> None:
        """Or until there may be input. It can end early."""
        descriptors = self._network.descriptors()
        if descriptors is None:
            await self.give_way()
            return
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self.close()
            self._loop = loop
        if not self._descriptors:
            self._sockets, self._descriptors = list(self._network.watched), descriptors
            for descriptor in descriptors:
                loop.add_reader(descriptor, self._on_readable)
        if self._timer is None or until_ns < self._timer_ns:
            self._stop_timer()
            self._timer_ns = until_ns
            self._timer = loop.call_later(min((until_ns - self._network.now_ns()) / SECOND, 60), self._on_timer)
        waiter = loop.create_future()
        self._waiters.append(waiter)
        await waiter
        self.resumed_ns = self._network.now_ns()

    def wake_all(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop(0)).done():
                waiter.set_result(None)

    def drop_closed(self) -> None:
        """Call it before the loop runs again, or another task may be given the number of a closed descriptor."""
        if self._sockets != list(self._network.watched):
            self._stop_reading()

    def close(self) -> None:
        self._stop_reading()
        self._stop_timer()
        self.wake_all()

    def _on_readable(self) -> None:
        """The loop polls again before a woken task reads, so the call after a waking is taken for its echo.

        If it was not one, the descriptor is still readable, and there is another.
        """
        echo, self._echo = self._echo, not self._echo and bool(self._waiters)
        if self._echo:
            self.wake_all()
        elif not echo:
            self._stop_reading()  # the application is busy elsewhere, and the loop would spin

    def _on_timer(self) -> None:
        self._timer = None
        self.wake_all()

    def _stop_reading(self) -> None:
        while self._loop and self._descriptors:
            self._loop.remove_reader(self._descriptors.pop())

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
