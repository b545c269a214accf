"""The transport, on aiohttp. Its thread only receives, stamps and hands over to a bounded queue."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Final

import aiohttp

from bookcast_core import __version__
from bookcast_core.transport.sockets import now_ns
from bookcast_core.transport.wake_signal import WakeSignal
from bookcast_handler.websocket.live.ports import Input, Kind

QUEUE_BYTES_DEFAULT: Final = 64 << 20
MESSAGE_BYTES_MAX: Final = 64 << 20

_ITEM_BYTES: Final = 256  # what an input costs beyond its text
_TIMEOUT_SECONDS: Final = 20
_FULL_SECONDS: Final = 0.002

_Outbox = asyncio.Queue[str | None]  # None is a ping


class Reader:
    """Call it from the handler's thread. When its queue is full it stops reading, and TCP slows the venue."""

    def __init__(self, queue_bytes: int = QUEUE_BYTES_DEFAULT) -> None:
        self.pushbacks = 0
        self._capacity = queue_bytes
        self._queue: deque[Input] = deque()
        self._put_bytes = self._taken_bytes = 0  # each written by one thread only
        self._wake_signal = WakeSignal()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._outboxes: dict[int, _Outbox] = {}  # bounded by the pace of what is sent, and the watchdog
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="bookcast-reader", daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(self._open_session(), self._loop).result()

    def wall_ns(self) -> int:
        return time.time_ns()

    def fileno(self) -> int:
        """This descriptor is readable if input has come since `peek` last found none."""
        return self._wake_signal.fileno()

    def connect(self, socket_id: int, url: str) -> None:
        self._loop.call_soon_threadsafe(self._start, socket_id, self._read_socket(socket_id, url))

    def send(self, socket_id: int, text: str) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, socket_id, text)

    def ping(self, socket_id: int) -> None:
        self._loop.call_soon_threadsafe(self._enqueue, socket_id, None)

    def disconnect(self, socket_id: int) -> None:
        self._loop.call_soon_threadsafe(self._cancel, socket_id)

    def get(self, request_id: int, url: str) -> None:
        self._loop.call_soon_threadsafe(self._start, request_id, self._fetch(request_id, url))

    def peek(self) -> Input | None:
        if not self._queue:
            self._wake_signal.reset()
        return self._queue[0] if self._queue else None

    def pop(self) -> Input:
        item = self._queue.popleft()
        self._taken_bytes += len(item.data) + _ITEM_BYTES
        return item

    def fill(self) -> float:
        return min(1.0, (self._put_bytes - self._taken_bytes) / self._capacity)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._wake_signal.close()

    async def _open_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
            headers={"User-Agent": f"bookcast/{__version__}"},
        )

    async def _shut_down(self) -> None:
        tasks = list(self._tasks.values())
        for task in tasks:
            task.cancel()
        await self._session.close()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _start(self, task_id: int, work: Coroutine[Any, Any, None]) -> None:
        self._tasks[task_id] = self._loop.create_task(work)
        self._tasks[task_id].add_done_callback(lambda _: self._tasks.pop(task_id))

    def _cancel(self, task_id: int) -> None:
        if task := self._tasks.get(task_id):
            task.cancel()

    def _enqueue(self, socket_id: int, text: str | None) -> None:
        if outbox := self._outboxes.get(socket_id):
            outbox.put_nowait(text)

    async def _read_socket(self, socket_id: int, url: str) -> None:
        outbox = self._outboxes[socket_id] = asyncio.Queue()
        try:
            closing = aiohttp.ClientWSTimeout(ws_close=1)
            async with self._session.ws_connect(
                url, max_msg_size=MESSAGE_BYTES_MAX, timeout=closing, autoping=False
            ) as venue:
                await self._deliver(Kind.OPENED, socket_id, "")
                writer = asyncio.create_task(_write(venue, outbox))
                try:
                    frame = await self._read_frames(socket_id, venue)
                finally:
                    writer.cancel()
                cause = venue.exception() or f"the venue closed it with code {venue.close_code} {frame.extra or ''}"
                await self._deliver(Kind.CLOSED, socket_id, str(cause).strip())
        except aiohttp.WSServerHandshakeError as error:
            retry_after = error.headers.get("Retry-After", "") if error.headers else ""
            await self._deliver(
                Kind.CLOSED, socket_id, f"the venue answered HTTP {error.status}", error.status, retry_after
            )
        except Exception as error:  # whatever it was, the handler must hear that the socket has gone
            await self._deliver(Kind.CLOSED, socket_id, _describe(error))
        finally:
            del self._outboxes[socket_id]

    async def _read_frames(self, socket_id: int, venue: aiohttp.ClientWebSocketResponse) -> aiohttp.WSMessage:
        """Returns the message that ended the socket."""
        while True:
            frame = await venue.receive()
            if frame.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                text = frame.data if isinstance(frame.data, str) else frame.data.decode(errors="replace")
                await self._deliver(Kind.FRAME, socket_id, text)
            elif frame.type in (aiohttp.WSMsgType.PING, aiohttp.WSMsgType.PONG):
                if frame.type is aiohttp.WSMsgType.PING:
                    await venue.pong(frame.data)
                await self._deliver(Kind.PING, socket_id, "")
            else:
                return frame

    async def _fetch(self, request_id: int, url: str) -> None:
        try:
            async with self._session.get(url, allow_redirects=False) as reply:
                body = bytearray()
                async for chunk in reply.content.iter_any():
                    body += chunk
                    if len(body) > MESSAGE_BYTES_MAX:
                        raise ValueError(f"the reply is over {MESSAGE_BYTES_MAX >> 20} MiB")
        except Exception as error:  # whatever it was, the handler must get a reply
            await self._deliver(Kind.REPLY, request_id, _describe(error))
        else:
            retry_after = reply.headers.get("Retry-After", "")
            await self._deliver(Kind.REPLY, request_id, body.decode(errors="replace"), reply.status, retry_after)

    async def _deliver(self, kind: Kind, item_id: int, data: str, status: int = 0, retry_after: str = "") -> None:
        item = Input(kind, item_id, data, now_ns(), time.time_ns(), status, retry_after)
        self.pushbacks += self._put_bytes - self._taken_bytes >= self._capacity
        while self._put_bytes - self._taken_bytes >= self._capacity:
            await asyncio.sleep(_FULL_SECONDS)
        self._put_bytes += len(data) + _ITEM_BYTES
        self._queue.append(item)
        if len(self._queue) <= 1:  # with more queued the handler is awake, as it never waits on a backlog
            self._wake_signal.ring()


async def _write(venue: aiohttp.ClientWebSocketResponse, outbox: _Outbox) -> None:
    with suppress(aiohttp.ClientError, OSError):  # the reading side reports a broken socket
        while True:
            text = await outbox.get()
            await (venue.ping() if text is None else venue.send_str(text))


def _describe(error: Exception) -> str:
    return str(error) or ("it timed out" if isinstance(error, TimeoutError) else type(error).__name__)
