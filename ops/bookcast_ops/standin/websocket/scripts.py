"""The timed events that the stand-in plays, from either the sim market or a capture."""

import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bookcast_core.book.numbers import parse
from bookcast_core.freshness import SECOND
from bookcast_handler.files.capture import Capture, CaptureError, Entry
from bookcast_handler.sim import SimulatedSymbol
from bookcast_handler.venue import Print, Snapshot, Update
from bookcast_handler.websocket.venues import find_venue
from bookcast_ops.standin.websocket.model import Product

log = logging.getLogger("bookcast.venue")


class ScriptStep(NamedTuple):
    at_ns: int | None  # since the script began; None for as soon as it can be sent
    messages: Sequence[Snapshot | Update | Print]
    frame: str | None = None  # the recorded frame that held the messages, if any
    fetched: bool = False  # a snapshot that was not in the stream


class Simulation:
    waits = False

    def __init__(self, symbols: Sequence[str], seed: int, rate: float, wall_ns: int) -> None:
        self._symbols = [SimulatedSymbol(name, seed) for name in dict.fromkeys(map(str.upper, symbols))]
        self._random = random.Random(seed)
        self._rate = rate
        self._wall_ns = wall_ns
        self.products = {each.symbol: Product(each.symbol, each.snapshot(wall_ns)) for each in self._symbols}

    def __iter__(self) -> Iterator[ScriptStep]:
        at_ns = 0
        while True:
            at_ns += round(self._random.expovariate(self._rate) * SECOND)
            yield ScriptStep(at_ns, self._random.choice(self._symbols).next_event(self._wall_ns + at_ns))


class Recording:
    """The capture's book and trade frames, word for word. Its other channels are left out."""

    waits = True  # it begins only once someone has subscribed

    def __init__(self, path: Path, speed: float | None) -> None:
        self._path = path
        self._speed = speed
        self.products: dict[str, Product] = {}
        listed = {symbol.strip().upper() for symbol in Capture(path).header.symbols}
        for script_step in self:
            for message in script_step.messages:
                if isinstance(message, Snapshot) and message.symbol not in self.products:
                    product = self.products[message.symbol] = Product(message.symbol, message)
                    product.recorded_snapshot = script_step.frame if script_step.fetched else None
            if listed and listed <= self.products.keys():
                break
        if not self.products:
            raise CaptureError(f"{path} holds no snapshot, so there is no book to serve")

    def __iter__(self) -> Iterator[ScriptStep]:
        capture = Capture(self._path)
        adapter, first_ns = find_venue(capture.header.venue)(), None
        try:
            for entry in capture:
                if isinstance(entry, Entry) and isinstance(entry.data, str) and entry.kind in ("frame", "snapshot"):
                    first_ns = entry.ts_recv if first_ns is None else first_ns
                    at_ns = round((entry.ts_recv - first_ns) / self._speed) if self._speed else None
                    fetched, messages = entry.kind == "snapshot", []
                    with suppress(ValueError, RecursionError):  # an unreadable frame becomes a gap
                        decoded = adapter.snapshot(entry.symbol, entry.data) if fetched else adapter.frame(entry.data)
                        messages = [_checked(each) for each in decoded if isinstance(each, Snapshot | Update | Print)]
                    if messages:
                        yield ScriptStep(at_ns, messages, entry.data, fetched)
        except CaptureError as error:
            log.error("%s; the capture ends there", error)


Script = Simulation | Recording


def _checked(message: Snapshot | Update | Print) -> Snapshot | Update | Print:
    levels = [(message.price, message.size)] if isinstance(message, Print) else [*message.bids, *message.asks]
    for price, size in levels:
        parse(price), parse(size)
    return message
