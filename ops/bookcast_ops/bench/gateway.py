"""One run of a gateway alone on one core, serving timed views to many WebSockets."""

import gc
import json
import select
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from decimal import Decimal
from typing import Any, Final, Literal, NamedTuple

import psutil

from bookcast_core.book.replica import Replica
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Run, ViewRecord, decode
from bookcast_core.protocol.replies import REPLIES, Open
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import VERSION, pack, unpack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops.bench import websocket
from bookcast_ops.bench.driver import Cores
from bookcast_ops.bench.publisher import publish
from bookcast_ops.bench.results import Latencies
from bookcast_ops.bench.workload import TICK_NS, WARM_UP_TICKS, Ticks, Workload
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess, child
from bookcast_ops.runtime.runner import raise_descriptor_limit

Form = Literal["msgpack", "json"]

_DEPTH: Final = 10
_INTERVAL_NS: Final = 100 * MS
_SAMPLED: Final = 40
_JOINING: Final = 100
_PATIENCE_NS: Final = SECOND


class _Shown(NamedTuple):
    arrived_ns: int
    seq: int
    levels: Callable[[], set[tuple[Decimal, Decimal]]] | None  # None if it was stale


class _Sink:
    """A bare socket: a WebSocket library would cost the load's core more than the gateway costs its own."""

    def __init__(self, address: Address, form: Form, names: list[str]) -> None:
        self.names = names
        self.kept: list[tuple[int, bytes]] | None = None  # its messages, if it is sampled
        self.messages = self.received = 0
        self.closed = False
        self.socket = websocket.connect(address)
        self._form = form
        self._frames = websocket.Frames()
        self.socket.settimeout(None)
        if form == "json":
            self._send(json.dumps({"subscribe": names, "depth": _DEPTH, "interval": _INTERVAL_NS / SECOND}).encode())
        else:
            spec = SubscriptionSpec(depth=_DEPTH, interval_ns=_INTERVAL_NS).to_fields()
            wishes = ([kinds.SUBSCRIBE, number, name, spec, 0] for number, name in enumerate(names))
            self._send(b"".join(map(pack, [[kinds.HELLO, VERSION, now_ns(), {}], *wishes])))

    def read(self) -> None:
        fresh, before = self.socket.recv(1 << 16), self.messages
        self.received += len(fresh)
        for kind, message in self._frames.feed(fresh):
            self.closed |= kind == websocket.CLOSE
            if self.kept is not None and not self.closed:
                self.kept.append((now_ns(), message))
            self.messages += 1
        self.closed |= not fresh
        if self.messages > before and not self.closed:
            seq = self.messages  # both forms count from 1
            self._send(b'{"ack":%d}' % seq if self._form == "json" else pack([kinds.ACK, seq, now_ns(), 0]))

    def shown(self) -> Iterator[tuple[str, _Shown]]:
        names: dict[int, str] = {}
        for arrived_ns, message in self.kept or ():
            if self._form == "json":
                for event in json.loads(message)["events"]:
                    if event["type"] == "book":
                        levels = _from_text(event) if event["state"] == "live" else None
                        yield event["instrument"], _Shown(arrived_ns, event["seq"], levels)
                continue
            for record in map(REPLIES.read, unpack(message)):
                if isinstance(record, Open):
                    names[record.id] = record.name
                elif isinstance(record, ViewRecord):
                    yield names[record.id], _Shown(arrived_ns, record.seq, _from_view(record))

    def _send(self, payload: bytes) -> None:
        self.socket.sendall(websocket.frame(websocket.TEXT if self._form == "json" else websocket.BINARY, payload))


def _from_text(book: dict[str, Any]) -> Callable[[], set[tuple[Decimal, Decimal]]]:
    return lambda: {(Decimal(price), Decimal(size)) for price, size in book["bids"] + book["asks"]}


def _from_view(view: ViewRecord) -> Callable[[], set[tuple[Decimal, Decimal]]]:
    return lambda: set(map(view.scale.level, view.keys, view.sizes))


class _Crowd:
    def __init__(self) -> None:
        self._poller = select.epoll()
        self._by_descriptor: dict[int, _Sink] = {}

    def add(self, sink: _Sink) -> None:
        self._by_descriptor[sink.socket.fileno()] = sink
        self._poller.register(sink.socket, select.EPOLLIN)

    def stall(self, sink: _Sink) -> None:
        self._poller.unregister(sink.socket)

    def run(self, until_ns: int, done: Callable[[], bool] = lambda: False) -> None:
        while now_ns() < until_ns and not done():
            for descriptor, _ in self._poller.poll(0.01):
                sink = self._by_descriptor[descriptor]
                sink.read()
                if sink.closed:
                    self.stall(sink)

    def close(self) -> None:
        self._poller.close()
        for sink in self._by_descriptor.values():
            sink.socket.close()


def measure(
    sessions: int = 1000,
    stalled: int = 0,
    form: Form = "msgpack",
    rate: int = 20_000,
    seconds: float = 4,
    instruments: int = 500,
) -> dict[str, float]:
    """`stalled` of the sessions stop reading once they have their books, and the rest are measured.

    Staleness runs from when an update to the top of a book was due until a session had a book that includes it, so
    it takes in the interval. An update that never came counts as it stood at the end of the run.
    """
    if not 0 <= stalled < sessions:
        raise ValueError("some session must be left reading")
    raise_descriptor_limit()
    workload = Workload(rate, seconds, instruments)
    with ExitStack() as stack:
        gc.disable()  # a collection would stall the sinks
        stack.callback(gc.enable)
        cores = stack.enter_context(closing(Cores()))
        publisher, publisher_pid = stack.enter_context(child(publish, workload))
        with cores.of_server():
            ticks = workload.prepare()[0]  # while that core is still free
            handler = publisher.recv()[0]
            gateway = stack.enter_context(NodeProcess("gateway", "--upstream", handler))
        books = {each.name: each.book for each in probe.load_feeds(Address.parse(handler))["bench"].instruments}
        crowd = stack.enter_context(closing(_Crowd()))
        readers, sampled = _seat(crowd, Address.parse(gateway.address), form, workload, sessions, stalled)
        processes = [psutil.Process(pid) for pid in (gateway.process.pid, publisher_pid, None)]

        def meters() -> list[float]:
            server, *load = (sum(process.cpu_times()[:2]) for process in processes)
            return [server, sum(load), sum(sink.messages for sink in readers), sum(sink.received for sink in readers)]

        start_ns = now_ns() + 200 * MS
        publisher.send(start_ns)
        crowd.run(start_ns + WARM_UP_TICKS * TICK_NS)
        before = meters()
        crowd.run(start_ns + workload.ticks * TICK_NS)
        server_cpu, load_cpu, messages, received = ((now - then) / seconds for then, now in zip(before, meters()))
        crowd.run(end_ns := now_ns() + _PATIENCE_NS)
        rss_bytes = processes[0].memory_info().rss
    return _score(sampled, books, ticks, start_ns, end_ns) | {
        "closed_sessions": sum(sink.closed for sink in readers),
        "gateway_cpu": round(server_cpu, 3),
        "load_cpu": round(load_cpu, 3),
        "messages_per_second": round(messages),
        "mb_per_second": round(received / 1e6, 1),
        "gateway_rss_mb": round(rss_bytes / 1e6, 1),
    }


def _seat(
    crowd: _Crowd, address: Address, form: Form, workload: Workload, sessions: int, stalled: int
) -> tuple[list[_Sink], list[_Sink]]:
    """Returns those that go on reading, and those of them whose every message is kept. Both are spread evenly."""
    stalling = {index * sessions // stalled for index in range(stalled)}
    reading = [index for index in range(sessions) if index not in stalling]
    sampling = {reading[index * (len(reading) - 1) // (_SAMPLED - 1)] for index in range(_SAMPLED)}
    sinks: list[_Sink] = []
    for index, ranks in enumerate(workload.watchlists(sessions)):
        sinks.append(_Sink(address, form, [workload.name(rank) for rank in ranks]))
        sinks[-1].kept = [] if index in sampling else None
        crowd.add(sinks[-1])
        if len(sinks) % _JOINING == 0 or len(sinks) == sessions:
            # Heartbeats alone would take a minute to bring as many bytes as its books do.
            crowd.run(now_ns() + 30 * SECOND, lambda: all(each.received > 100 * len(each.names) for each in sinks))
    for index in stalling:
        crowd.stall(sinks[index])
    return [sinks[index] for index in reading], [sinks[index] for index in sorted(sampling)]


def _top_changes(books: dict[str, Replica], ticks: Ticks) -> dict[str, list[tuple[int, int]]]:
    """Plays the tape into `books`. Gives the sequence and the tick of each measured update that changed a top."""
    names = {book.id: name for name, book in books.items()}
    tops = {name: book.levels.top(_DEPTH) for name, book in books.items()}
    changes: dict[str, list[tuple[int, int]]] = {name: [] for name in books}
    for tick, data in enumerate(ticks):
        runs = (record for record in map(decode, data) if isinstance(record, Run) and record.id in names)
        for update in (update for run in runs for update in run.updates()):
            name = names[update.id]
            books[name].apply(update)
            old, tops[name] = tops[name], books[name].levels.top(_DEPTH)
            if old != tops[name] and tick >= WARM_UP_TICKS:
                changes[name].append((update.seq, tick))
    return changes


def _score(
    sampled: list[_Sink], books: dict[str, Replica], ticks: Ticks, start_ns: int, end_ns: int
) -> dict[str, float]:
    changes = _top_changes({name: books[name] for sink in sampled for name in sink.names}, ticks)
    staleness, wrong, stale = Latencies(), 0, 0
    for sink in sampled:
        live: dict[str, list[_Shown]] = {name: [] for name in sink.names}
        for name, shown in sink.shown():
            live[name] += [shown] if shown.levels else []
            stale += not shown.levels and shown.arrived_ns > start_ns
        for name, views in live.items():
            true, last = books[name], views[-1].levels if views else None
            right = last and last() == set(map(true.scale.level, *true.levels.columns(_DEPTH)))
            wrong += not right
            seqs = [view.seq for view in views]
            for seq, tick in changes[name]:
                index = bisect_left(seqs, seq)
                if index < len(views) or not right:  # else it was undone, and there was nothing to send
                    arrived_ns = views[index].arrived_ns if index < len(views) else end_ns
                    staleness.add(arrived_ns - start_ns - tick * TICK_NS, 1)
    p50_ms, p99_ms, max_ms = (staleness.percentile_ms(share) or 0.0 for share in (0.5, 0.99, 1))
    return {
        "p50_ms": p50_ms,
        "p99_ms": p99_ms,
        "max_ms": max_ms,
        "p99_beyond_interval_ms": round(p99_ms - _INTERVAL_NS / MS, 2),
        "wrong_books": wrong,
        "stale_books": stale,
    }
