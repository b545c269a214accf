"""Tasks of an asyncio loop that wait for a client's sockets.

The readers and the timer stay in place from one wait to the next: setting them up costs more than a message does.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.transport.sockets import SocketNetwork

_SPARE_TIMER_SECONDS: Final = 0.1  # in case a signal handler's exception ends the first timer's callback


class Waits:
    def __init__(self, network: SocketNetwork) -> None:
        self.resumed_ns = 0  # when the loop last had a turn
        self._network = network
        self._loop: asyncio.AbstractEventLoop | None = None
        self._waiters: list[asyncio.Future[None]] = []
        self._sockets: list[object] | None = None  # The sockets that are being read, once all have their readers.
        self._descriptors: list[int] = []
        self._timers: list[asyncio.TimerHandle] = []
        self._timer_ns: int | None = None
        self._echo = False

    def until(self, until_ns: int) -> asyncio.Future[None] | None:
        """Done at that time, or when there may be input. It can end early. None if there is no need to wait."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            if self._is_elsewhere() and not all(waiter.done() for waiter in self._waiters):
                raise RuntimeError("the client is in use by an event loop in another thread")
            self.close()
            self._waiters, self._loop = [], loop
        self._drop_closed()
        descriptors = self._network.descriptors()
        if descriptors is None or until_ns <= self.resumed_ns:
            return None
        if self._sockets is None:
            self._stop_reading()
            self._descriptors = descriptors
            for descriptor in descriptors:
                loop.add_reader(descriptor, self._on_readable)
            self._sockets = list(self._network.watched)
        if self._timer_ns is None or not self.resumed_ns < self._timer_ns <= until_ns:
            self._stop_timers()
            seconds = min((until_ns - self._network.now_ns()) / SECOND, 60)
            self._timers = [loop.call_later(seconds + extra, self._on_timer) for extra in (0, _SPARE_TIMER_SECONDS)]
            self._timer_ns = until_ns
        self._waiters.append(waiter := loop.create_future())
        return waiter

    def wake_all(self) -> None:
        """Call it only in the loop's own thread."""
        while self._waiters:
            if not self._waiters[0].done():
                self._waiters[0].set_result(None)
            del self._waiters[0]

    def wake_from_anywhere(self) -> None:
        self._call_in_loop(self.wake_all)

    def look_again(self) -> None:
        if self._loop is asyncio._get_running_loop():
            self._drop_closed()
            self.wake_all()
        elif self._waiters:
            self.wake_from_anywhere()

    def close(self) -> None:
        loop, descriptors = self._loop, self._descriptors
        if loop and self._is_elsewhere():
            self._sockets, self._descriptors, self._timer_ns = None, [], None
            for descriptor in descriptors:
                self._call_in_loop(loop.remove_reader, descriptor)
        else:
            self._stop_reading()
            self._stop_timers()
        self.wake_from_anywhere()

    def _call_in_loop(self, function: Callable[..., object], *arguments: object) -> None:
        if loop := self._loop:
            try:
                loop.call_soon_threadsafe(function, *arguments)
            except RuntimeError:
                if not loop.is_closed():
                    raise

    def _is_elsewhere(self) -> bool:
        """The loop is running in another thread."""
        return self._loop is not None and self._loop.is_running() and self._loop is not asyncio._get_running_loop()

    def _drop_closed(self) -> None:
        """Call it before the loop runs again, or another task may be given the number of a closed descriptor."""
        if self._sockets != list(self._network.watched):
            self._stop_reading()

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
        self._timer_ns = None
        self.wake_all()

    def _stop_reading(self) -> None:
        self._sockets = None
        while self._loop and self._descriptors:
            self._loop.remove_reader(self._descriptors[-1])
            self._descriptors.pop()

    def _stop_timers(self) -> None:
        self._timer_ns = None
        for timer in self._timers:
            timer.cancel()
