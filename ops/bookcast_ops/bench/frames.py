"""A capture's depth frames, through the handler and through cryptofeed. Run it where cryptofeed is installed."""

import asyncio
import gc
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_handler.files.capture import Capture, Entry
from bookcast_handler.files.capture_replay import Replay
from bookcast_handler.publish.node import REQUEST_BYTES_MAX, Handler
from bookcast_ops import Failure
from bookcast_ops.runtime.runner import new_id, tune_process

Sides = list[list[tuple[Decimal, Decimal]]]  # bids and asks, best first

_PEERS: Final = {"binance": "Binance", "binance-usdm": "BinanceFutures", "binance-coinm": "BinanceDelivery"}
_CONNECTING: Final = ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto")


class Loaded(Capture):
    """The snapshots, and the frames of one channel, already in memory."""

    def __init__(self, path: Path, channel: str) -> None:
        super().__init__(path)
        entries = (entry for entry in super().__iter__() if isinstance(entry, Entry))
        self.entries = [entry for entry in entries if entry.kind == "snapshot" or f"@{channel}" in str(entry.data)]
        self.frames = [entry for entry in self.entries if entry.kind == "frame"]

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)


def run_handler(capture: Loaded, *, paced: bool) -> tuple[float, Handler]:
    """Returns the CPU seconds spent from frames to a real PUB socket, and the handler.

    Unless `paced`, a turn takes as many frames as it may. A paced run skips the waits but keeps the recording's times,
    so each frame has its own turn and batch, and the cost of every heartbeat and digest is included.
    """
    network, source, time_ns = SocketNetwork(), Replay(capture, speed=1 if paced else None), 0
    if paced:
        network.now_ns = lambda: time_ns
    with closing(SocketListener(network, ListenConfig(Address("127.0.0.1", 0)), REQUEST_BYTES_MAX)) as listener:
        handler = Handler(network, listener, source, new_id())
        started = time.process_time()
        while not source.ended:
            time_ns = handler.turn()
        for instrument in handler.feed.instruments:
            instrument.book.levels.sides()  # so that no sorting is left for after the clock has stopped
        return time.process_time() - started, handler


class _Snapshots:
    """Takes the place of cryptofeed's HTTP client."""

    def __init__(self, capture: Loaded) -> None:
        self._replies = {entry.symbol: entry.data for entry in capture.entries if entry.kind == "snapshot"}

    async def read(self, url: str, **_: object) -> object:
        return self._replies[url.partition("symbol=")[2].partition("&")[0]]


async def _run_cryptofeed(capture: Loaded) -> tuple[float, list[Sides]]:
    exchanges, symbols = import_module("cryptofeed.exchanges"), import_module("cryptofeed.symbols")
    venue, names = getattr(exchanges, _PEERS[capture.header.venue]), capture.header.symbols
    symbols.Symbols.set(venue.id, {name: name for name in names}, {})
    feed = venue(symbols=names, channels=["l2_book"], config={"log": {"disabled": True}})
    feed.http_conn = _Snapshots(capture)
    started = time.process_time()
    for entry in capture.frames:
        await feed.message_handler(entry.data, None, entry.ts_recv / SECOND)
    seconds = time.process_time() - started
    books = [feed._l2_book[name].book for name in names]
    return seconds, [[list(side.to_dict().items()) for side in (book.bids, book.asks)] for book in books]


def _sides(handler: Handler) -> list[Sides]:
    books = [instrument.book for instrument in handler.feed.instruments]
    return [[list(map(book.scale.level, *side))[::-1] for side in book.levels.sides()] for book in books]


def _refuse_connections(event: str, _: object) -> None:
    if event in _CONNECTING:
        raise Failure(f"cryptofeed is to be given recordings only, and it called {event}")


def compare(path: Path) -> dict[str, float]:
    capture = Loaded(path, "depth")
    payloads = (json.loads(str(entry.data))["data"] for entry in capture.frames)
    levels = sum(len(payload["b"]) + len(payload["a"]) for payload in payloads)
    tune_process()  # the same settings apply to the handler and to cryptofeed
    gc.freeze()
    seconds, handler = run_handler(capture, paced=False)
    paced_seconds, paced_handler = run_handler(capture, paced=True)
    sys.addaudithook(_refuse_connections)  # a hook cannot be removed, so the handler's runs come first
    peer_seconds, peer_books = asyncio.run(_run_cryptofeed(capture))
    if not _sides(handler) == _sides(paced_handler) == peer_books:
        raise Failure(f"the handler and cryptofeed end {path} with different books")
    return {
        "levels_per_frame": levels / len(capture.frames),
        "bookcast_levels_per_s": levels / seconds,
        "cryptofeed_levels_per_s": levels / peer_seconds,
        "ratio": peer_seconds / seconds,
        "paced_ratio": peer_seconds / paced_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(compare(Path(sys.argv[1]))))
