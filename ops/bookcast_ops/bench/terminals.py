"""A real SDK client in a bad spot, in a process of its own: asleep, behind a slow link, or far away."""

import asyncio
import threading
import time
from multiprocessing.connection import Connection
from typing import Final

from bookcast import Book, Client, Notice
from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns

KINDS: Final = ("sleeping", "slow-link", "far-link")

_FAR_ONE_WAY_SECONDS: Final = 0.1
_CHUNK_BYTES: Final = 1500


class _Link:
    """A loopback proxy with a delay and, towards the client, a rate."""

    def __init__(self, relay: Address, delay: float) -> None:
        self.carried = 0
        self.bytes_per_second = 0.0
        self._relay = relay
        self._delay = delay
        loop = asyncio.new_event_loop()
        self._server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, client_reader: asyncio.StreamReader, client_writer: asyncio.StreamWriter) -> None:
        reader, writer = await asyncio.open_connection(*self._relay)
        await asyncio.gather(self._carry(client_reader, writer, False), self._carry(reader, client_writer, True))

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, downward: bool) -> None:
        loop, free = asyncio.get_running_loop(), 0.0
        while data := await reader.read(_CHUNK_BYTES):
            self.carried += len(data) * downward
            rate = self.bytes_per_second * downward
            free = max(free + 1e-6, loop.time()) + (len(data) / rate if rate else 0)
            loop.call_at(free + self._delay, writer.write, data)


def watch(kind: str, relay: str, names: list[str], parent: Connection) -> None:
    """Says when it is live, takes the times at which measuring begins and ends, and sends back its figures."""
    link = _Link(Address.parse(relay), _FAR_ONE_WAY_SECONDS if kind == "far-link" else 0)
    with Client(relay if kind == "sleeping" else link.address, name=f"bookcast bench, {kind}") as client:
        client.subscribe(*names)
        books: dict[str, Book] = {}
        reconnects = 0

        def read() -> float:
            """Polls the client once, and returns the age of its oldest book."""
            nonlocal reconnects
            for event in client.poll(0.01):
                if isinstance(event, Book):
                    books[event.instrument] = event
                reconnects += isinstance(event, Notice) and event.reason is not None
            return max(book.age for book in books.values()) if len(books) == len(names) else float("inf")

        while read() > 1:
            pass
        parent.send(None)
        while not parent.poll():
            read()
        start_ns, warm_ns, end_ns = parent.recv()
        carried = link.carried
        while now_ns() < warm_ns:
            read()
        if kind == "sleeping":
            time.sleep(max(0, (end_ns - now_ns()) / SECOND - 0.5))
            woke_ns, oldest_live = now_ns(), 0.0
            while read() > 0.2 and now_ns() < end_ns + 5 * SECOND:
                oldest_live = max([oldest_live, *(book.age for book in books.values() if book.state == "live")])
            figures = {"current_after_ms": round((now_ns() - woke_ns) / 1e6, 1), "oldest_live_s": round(oldest_live, 3)}
        else:
            if kind == "slow-link":
                link.bytes_per_second = (link.carried - carried) * SECOND / (warm_ns - start_ns) / 4
            oldest = 0.0
            while now_ns() < end_ns:
                oldest = max(oldest, read())
            figures = {"oldest_book_s": round(oldest, 3)}
        parent.send({f"terminal_{name}": value for name, value in (figures | {"reconnects": reconnects}).items()})
