"""What `Client` and `AsyncClient` share: everything that never waits. `_calls` says how each call begins and ends."""

import os
import random
import sys
from pathlib import Path
from threading import get_ident
from typing import Final, Generic, TypeVar

from bookcast._calls.calls import Calls, Mark
from bookcast._calls.undo import undo
from bookcast._calls.wakeup import Wakeup
from bookcast._engine import Engine, Subscription
from bookcast._orders import Order
from bookcast._subscriptions import Intervals
from bookcast_core.auth.credentials import Credentials
from bookcast_core.transport.sockets import SocketNetwork

S = TypeVar("S", bound=Subscription)

_IN_USE: Final = (
    "the client is in the middle of a call, in another thread or under this signal handler: only close(), subscribe()"
    " and a subscription's close() may be used meanwhile"
)

_forks = 0  # How many forks lie between the first process and this one.


def _count_fork() -> None:
    global _forks
    _forks += 1


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_count_fork)


class BaseClient(Generic[S]):
    _handle: type[S]

    def __init__(
        self, *addresses: str, name: str | None = None, key: str | os.PathLike[str] | None = None, max_age: float = 2.0
    ) -> None:
        """Connects to one of the relays at `addresses`, and never blocks.

        `name` is what operators see. `key` is a file from `bookcast keys new`.
        A book not proved current within `max_age` seconds is stale.
        """
        self._network = SocketNetwork(None if key is None else Credentials.load(key))
        self._wakeup: Wakeup | None = None
        self._calls, self._forks = Calls(), _forks
        name = name or f"{Path(sys.argv[0]).name or 'python'}[{os.getpid()}]"
        name = str(name)[:100].encode(errors="replace").decode()
        try:
            self._engine = Engine(self._network, addresses, name, max_age, random.Random())
            self._prepare_waits()
        except BaseException:
            self._network.close_links()
            raise

    def subscribe(
        self,
        *patterns: str,
        books: bool = True,
        trades: bool = True,
        bars: Intervals = None,
        depth: int | None = None,
        interval: float | None = None,
        every_update: bool = False,
    ) -> S:
        """Follow every instrument that matches a glob, now or later. Never blocks, and any thread may call it.

        `bars` is an interval in seconds, or several.
        `depth` is levels a side, and `interval` the least seconds between books. With `every_update`, nothing is
        conflated. Overlapping subscriptions merge to the deepest and fastest, and each event arrives once.
        """
        engine = self._engine
        order = engine.order(patterns, books, trades, depth, interval, every_update, bars)
        handle = self._handle(patterns, lambda: self._unsubscribe(order))
        if not self._try_enter():
            try:
                engine.place(order)
                self._wake()
                return handle
            except BaseException:
                engine.orders.cancel(order)
                raise
        engine.mailbox.journal.append((engine.orders.cancel, order))  # without its handle, it could never be closed
        engine.place(order)
        self._send()
        return self._calls.end and handle

    def fileno(self) -> int:
        """A descriptor that is readable whenever `poll(0)` should be called: for data, and for deadlines."""
        self._enter(1, brief=True)
        self._engine.check_open()
        self._wakeup = self._wakeup or Wakeup()
        self._wakeup.start()
        descriptor = self._wakeup.fileno()
        self._finish()
        return self._calls.end and descriptor

    def _prepare_waits(self) -> None:
        """Make what this process waits with. Any that it inherited belongs to its parent."""
        raise NotImplementedError

    def _end_waits(self) -> None:
        raise NotImplementedError

    def _interrupt_wait(self) -> None:
        """Any thread or signal handler may call it."""
        raise NotImplementedError

    def _enter(self, depth: int, brief: bool) -> None:
        """Begin a call whose outermost frame is `depth` above this one. A `brief` one never blocks."""
        calls = self._calls
        mark: Mark = sys._getframe(depth), get_ident(), brief, []
        alone = (mark,)
        calls += () if calls else alone
        if calls and calls[0] is mark and self._forks == _forks:
            self._engine.mailbox.journal = mark[3]
        elif not self._take_over(mark, patient=False):
            raise RuntimeError(_IN_USE)

    def _try_enter(self, *, patient: bool = False) -> bool:
        """Begin a brief call in the caller's frame, unless another is in progress."""
        return self._take_over((sys._getframe(1), get_ident(), True, []), patient=patient)

    def _take_over(self, mark: Mark, *, patient: bool) -> bool:
        """False if another call is in progress. Otherwise, clear up after any that an exception or a fork ended."""
        engine = self._engine
        journal = self._calls.take_over(mark, patient=patient)
        if journal is None:
            return False
        if self._forks != _forks:
            self._network.close_links(inherited=True)
            if self._wakeup:
                self._wakeup.disown()
            self._wakeup, engine.unsettled = None, True
            self._prepare_waits()
            self._forks = _forks
        if journal is not mark[3] or engine.unsettled:
            # This comes first, as a step is newer than anything in the journal.
            engine.recover(self._network.close_links)
            undo(journal)
        engine.mailbox.journal = journal
        return True

    def _unsubscribe(self, order: Order) -> None:
        self._engine.orders.cancel(order)
        if self._try_enter():
            self._send()
            self._calls.clear()
        else:
            self._wake()

    def _send(self) -> None:
        self._engine.send()
        self._finish()

    def _wake(self) -> None:
        """Have the application's next call, or the one in progress, look at the client soon."""
        if self._forks == _forks:
            self._interrupt_wait()
            if wakeup := self._wakeup:
                wakeup.fire()

    def _finish(self) -> None:
        """The last work of a call that has used the sockets."""
        engine = self._engine
        if engine.closed:
            self._release()
        elif self._wakeup:
            self._wakeup.arm(None if engine.has_news() else self._network.descriptors(), engine.wake_ns)

    def _abandon(self) -> None:
        """An exception is ending a call. The next will clear up, unless the client is closed and there may be none."""
        if self._engine.closed:
            self._release()
        elif self._wakeup:
            self._wakeup.fire()

    def _close(self) -> None:
        """Under a signal handler, the call that it interrupted does the rest."""
        self._engine.closed = True
        self._wake()
        if self._try_enter(patient=True):
            self._release()
            self._calls.clear()

    def _release(self) -> None:
        self._end_waits()
        if self._wakeup:
            self._wakeup.close()
        self._engine.close()
        self._network.close_links()
