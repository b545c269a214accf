"""A `Publisher` in a process of its own, and what scenarios have it do."""

import gc
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from itertools import count
from multiprocessing.connection import Connection
from typing import Any, Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.metering.turns import TurnMeter
from bookcast_handler.publisher import Publisher

FEED: Final = "x"
TRADING: Final = "TRADING"

_TRADE_NS: Final = 20 * MS
_UPDATES_PER_PAUSE: Final = 20
_TRADES_PER_SECOND: Final = 20_000  # The limit under test is on how many are kept, so they come at a rate that is safe.

Job = Callable[..., object]  # its first argument is the publisher


def symbol(index: int) -> str:
    return f"R{index}-270115-C"


def name(index: int) -> str:
    return f"{FEED}:{symbol(index)}"


def avoid_full_collections() -> None:
    """Does as the docs advise for so many books. A full collection is the program's pause, not Bookcast's."""
    gc.set_threshold(*gc.get_threshold()[:2], 100_000)


def start_trading(feed: str) -> Publisher:
    """The trades' ids count up with the wall clock, so a primary and its standby have the same tape."""
    publisher = Publisher(feed, "127.0.0.1:0")
    publisher.define(TRADING)
    publisher.snapshot(TRADING, [(99, 1)], [(101, 1)])

    def trade() -> None:
        for number in count(time.time_ns() // _TRADE_NS):
            time.sleep(max(0, number * _TRADE_NS - time.time_ns()) / SECOND)
            try:
                publisher.trade(TRADING, number, 100, 1, ts_event=number * _TRADE_NS)
            except RuntimeError:  # a scenario has closed it
                return

    threading.Thread(target=trade, daemon=True).start()
    return publisher


def serve(parent: Connection) -> None:
    """Runs each job that it is sent. It answers with the job's refusal or None, and the lock's worst hold so far."""
    logging.basicConfig(filename=os.devnull)
    avoid_full_collections()
    publisher = start_trading(FEED)
    holds = _time_lock(publisher)
    parent.send(publisher.address)
    while True:
        job, arguments = parent.recv()
        refusal = None
        try:
            job(publisher, *arguments)
        except ValueError as error:
            refusal = str(error)
        parent.send((refusal, holds.facts()))


def _time_lock(publisher: Publisher) -> TurnMeter:
    """A publisher's turn is a hold of its lock, by its own thread or by a caller's."""
    holds = TurnMeter()

    class Timed(threading.Condition):
        def __enter__(self) -> bool:
            taken = super().__enter__()
            holds.start()
            return taken

        def __exit__(self, *details: Any) -> None:
            holds.stop()
            super().__exit__(*details)

        def wait(self, timeout: float | None = None) -> bool:
            holds.stop()
            notified = super().wait(timeout)
            holds.start()
            return notified

    [lock] = [each for each in vars(publisher).values() if isinstance(each, threading.Condition)]
    with lock:
        lock.__class__ = Timed
    return holds


def list_books(publisher: Publisher, indexes: range, depth: int = 10) -> None:
    bids, asks = ([(1_000_000 + side * step, 123_456) for step in range(1, depth + 1)] for side in (-1, 1))
    for index in indexes:
        publisher.define(symbol(index))
        publisher.snapshot(symbol(index), bids, asks)


def _paced(numbers: range, per_second: float) -> Iterator[int]:
    started = time.monotonic()
    for index, number in enumerate(numbers):
        if index % _UPDATES_PER_PAUSE == 0:
            time.sleep(max(0, started + index / per_second - time.monotonic()))
        yield number


def update_books(publisher: Publisher, books: int, updates: int, levels: int = 1, per_second: float = 2000) -> None:
    """Changes the best bids of each book in turn."""
    for number in _paced(range(updates), per_second):
        publisher.update(symbol(number % books), [(999_999 - step, 10**12 + number) for step in range(levels)])


def print_trades(publisher: Publisher, numbers: range, first_ns: int) -> None:
    """Publishes trades on the first instrument, stamped a microsecond apart."""
    for number in _paced(numbers, _TRADES_PER_SECOND):
        publisher.trade(symbol(0), number, 1_000_000, 1, "buy", ts_event=first_ns + 1000 * number)
