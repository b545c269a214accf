"""One stable, level-triggered descriptor for a GUI's event loop.

ZeroMQ's own descriptors signal edges, change at each reconnect and know no deadlines. A thread, started only by
`fileno()`, waits on those and the clock. It never touches a ZeroMQ socket or the client's state.
"""

import threading
from typing import Final

import zmq

from bookcast_core.freshness import MS
from bookcast_core.transport.sockets import now_ns
from bookcast_core.transport.wake_signal import WakeSignal

_WAIT_MS_MAX: Final = 250  # a timeout does not count time spent suspended, so look at the clock often


class Wakeup:
    def __init__(self) -> None:
        self._outside, self._inside = WakeSignal(), WakeSignal()  # One wakes the application, and one the thread.
        self._order: tuple[list[int], int] = [], 0
        self._closed = False
        self._thread = threading.Thread(target=self._watch, name="bookcast-fileno", daemon=True)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def fileno(self) -> int:
        return self._outside.fileno()

    def fire(self) -> None:
        self._outside.ring()

    def arm(self, descriptors: list[int] | None, until_ns: int) -> None:
        """Become readable when one of `descriptors` does, or at `until_ns`. With None, at once."""
        if descriptors is None:
            self.fire()
        else:
            self._outside.reset()
            self._order = descriptors, until_ns
            self._inside.ring()

    def close(self) -> None:
        self._closed = True
        self._inside.ring()
        if self._thread.is_alive():
            self._thread.join()
        self.disown()

    def disown(self) -> None:
        """Close the descriptors, and no more: after a fork, the thread is in another process."""
        self._outside.close()
        self._inside.close()

    def _watch(self) -> None:
        inside, fired = self._inside.fileno(), None
        while not self._closed:
            descriptors, until_ns = order = self._order
            if order is fired:  # it goes on firing now and then, in case an exception cut `arm` short
                descriptors, until_ns = [], now_ns() + _WAIT_MS_MAX * MS
            timeout_ms = min(max(0, -((now_ns() - until_ns) // MS)), _WAIT_MS_MAX)
            ready = [
                each for each, _ in zmq.zmq_poll([(each, zmq.POLLIN) for each in (inside, *descriptors)], timeout_ms)
            ]
            if inside in ready:
                self._inside.reset()
            elif order is self._order and (ready or now_ns() >= until_ns):
                fired = order
                self.fire()
