"""One run of a gateway alone on one core, serving timed views to many WebSockets."""

import json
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
from bookcast_core.protocol.wire import pack, unpack
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig
from bookcast_core.transport.sockets import now_ns
from bookcast_ops.bench import websocket
from bookcast_ops.bench.driver import LOOPBACK, Cores
from bookcast_ops.bench.limits.clients import WebSession, subscription
from bookcast_ops.bench.publisher import play
from bookcast_ops.bench.results import Latencies
from bookcast_ops.bench.sinks import Sinks
from bookcast_ops.bench.workload import TICK_NS, WARM_UP_TICKS, Ticks, Workload
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess, child

Form = Literal["msgpack", "json"]

_DEPTH: Final = 10
_INTERVAL_NS: Final = 100 * MS
_SAMPLED: Final = 40
_JOINING: Final = 100
_DELIVERY_TIMEOUT_NS: Final = SECOND


class _Shown(NamedTuple):
    arrived_ns: int
    seq: int
    levels: Callable[[], set[tuple[Decimal, Decimal]]] | None  # None if the book was stale


class _Sink(WebSession):
    """Decodes nothing while the clock runs, since that would cost the load's core more than the gateway's."""

    def __init__(self, address: Address, form: Form, names: list[str], *, scored: bool) -> None:
        super().__init__(address)
        self.names = names
        self.kind = websocket.TEXT if form == "json" else websocket.BINARY
        self.sampled = True  # every sink is read as soon as it has data, so that its acknowledgements are prompt
        self._scored = scored  # its messages are kept, to be timed and checked afterwards

    def watch(self) -> None:
        self.socket.settimeout(None)  # a timeout would add a system call to each read and write
        if self.kind == websocket.TEXT:
            request = {"subscribe": self.names, "depth": _DEPTH, "interval": _INTERVAL_NS / SECOND}
            self.send(json.dumps(request).encode())
        else:
            spec = SubscriptionSpec(depth=_DEPTH, interval_ns=_INTERVAL_NS)
            self.hello(*(subscription(number, name, spec) for number, name in enumerate(self.names)))

    def take(self, data: memoryview) -> None:
        before = self.seq
        super().take(data)
        if self.seq > before and not self.ended:
            is_json = self.kind == websocket.TEXT
            self.send(b'{"ack":%d}' % self.seq if is_json else pack([kinds.ACK, self.seq, now_ns(), 0]))

    def shown(self) -> Iterator[tuple[str, _Shown]]:
        names: dict[int, str] = {}
        for arrived_ns, message in self.kept:
            if self.kind == websocket.TEXT:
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

    def _on_message(self, message: bytes) -> None:
        self.seq += 1  # both forms count their messages from 1
        if self._scored:
            self.kept.append((now_ns(), message))


def _from_text(book: dict[str, Any]) -> Callable[[], set[tuple[Decimal, Decimal]]]:
    return lambda: {(Decimal(price), Decimal(size)) for price, size in book["bids"] + book["asks"]}


def _from_view(view: ViewRecord) -> Callable[[], set[tuple[Decimal, Decimal]]]:
    return lambda: set(map(view.scale.level, view.keys, view.sizes))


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
    it includes the interval. An update that never came is counted as arriving at the end of the run.
    """
    if not 0 <= stalled < sessions:
        raise ValueError("some session must be left reading")
    workload = Workload(rate, seconds, instruments)
    with ExitStack() as stack:
        cores = Cores(stack)
        publisher, publisher_pid = stack.enter_context(child(play, workload, None, ListenConfig(LOOPBACK)))
        with cores.of_server():
            ticks = workload.prepare()  # done here while the server's core is still free
            handler = publisher.recv()
            gateway = stack.enter_context(NodeProcess("gateway", "--upstream", handler))
        books = {each.name: each.book for each in probe.load_feeds(Address.parse(handler))["bench"].instruments}
        crowd = stack.enter_context(closing(Sinks()))
        readers, sampled = _seat(crowd, Address.parse(gateway.address), form, workload, sessions, stalled)
        processes = [psutil.Process(pid) for pid in (gateway.process.pid, publisher_pid, None)]

        def meters() -> list[float]:
            server, *load = (sum(process.cpu_times()[:2]) for process in processes)
            return [server, sum(load), sum(sink.seq for sink in readers), sum(sink.received for sink in readers)]

        start_ns = now_ns() + 200 * MS
        publisher.send(start_ns)
        crowd.run(start_ns + WARM_UP_TICKS * TICK_NS)
        before = meters()
        crowd.run(start_ns + workload.ticks * TICK_NS)
        server_cpu, load_cpu, messages, received = ((now - then) / seconds for then, now in zip(before, meters()))
        crowd.run(end_ns := now_ns() + _DELIVERY_TIMEOUT_NS)
        rss_bytes = processes[0].memory_info().rss
    return _score(sampled, books, ticks, start_ns, end_ns) | {
        "closed_sessions": sum(sink.ended is not None for sink in readers),
        "gateway_cpu": round(server_cpu, 3),
        "load_cpu": round(load_cpu, 3),
        "messages_per_second": round(messages),
        "mb_per_second": round(received / 1e6, 1),
        "gateway_rss_mb": round(rss_bytes / 1e6, 1),
    }


def _seat(
    crowd: Sinks, address: Address, form: Form, workload: Workload, sessions: int, stalled: int
) -> tuple[list[_Sink], list[_Sink]]:
    """Connects the sessions. Returns those that keep reading, and an even sample of them to be scored."""
    stalling = {index * sessions // stalled for index in range(stalled)}
    reading = [index for index in range(sessions) if index not in stalling]
    sampling = {reading[index * (len(reading) - 1) // (_SAMPLED - 1)] for index in range(_SAMPLED)}
    sinks: list[_Sink] = []
    for index, ranks in enumerate(workload.watchlists(sessions)):
        sinks.append(_Sink(address, form, [workload.name(rank) for rank in ranks], scored=index in sampling))
        crowd.connect(sinks[-1])
        sinks[-1].watch()
        if len(sinks) % _JOINING == 0 or len(sinks) == sessions:
            # A session with this many bytes has its books: heartbeats alone would take a minute to bring them.
            crowd.run(now_ns() + 30 * SECOND, lambda: all(each.received > 100 * len(each.names) for each in sinks))
    for index in stalling:
        crowd.stop_reading(sinks[index])
    return [sinks[index] for index in reading], [sinks[index] for index in sorted(sampling)]


def _top_changes(books: dict[str, Replica], ticks: Ticks) -> dict[str, list[tuple[int, int]]]:
    """Plays the tape into `books`. Returns the sequence and tick of each measured update that changed a top."""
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
                if index < len(views) or not right:  # otherwise the change was undone before a view was due
                    arrived_ns = views[index].arrived_ns if index < len(views) else end_ns
                    staleness.add(arrived_ns - start_ns - tick * TICK_NS, 1)
    figures = {name: ms or 0.0 for name, ms in staleness.figures().items()}
    beyond_ms = round(figures["p99_ms"] - _INTERVAL_NS / MS, 2)
    return figures | {"p99_beyond_interval_ms": beyond_ms, "wrong_books": wrong, "stale_books": stale}
