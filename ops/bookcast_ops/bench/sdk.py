"""Updates folded per CPU second by the real SDK, beside nats-py with a plain fold into dicts."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any, Final

import msgspec

from bookcast import AsyncClient, Book, Client, Event, Trade
from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol.records import Run, TradeRecord, decode
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig
from bookcast_core.transport.sockets import now_ns
from bookcast_handler.publish.publication import Publication
from bookcast_ops import Failure
from bookcast_ops.bench.brokers import Nats
from bookcast_ops.bench.driver import LOOPBACK
from bookcast_ops.bench.publisher import play
from bookcast_ops.bench.relay_sinks import RelaySink
from bookcast_ops.bench.sinks import Sinks
from bookcast_ops.bench.workload import STAMP_BASE_NS, TICK_NS, WARM_UP_TICKS, Ticks, Workload
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess, child
from bookcast_ops.runtime.runner import raise_descriptor_limit

_INSTRUMENTS: Final = 500
_NATS: Final = Nats()


@dataclass(frozen=True)
class Regime:
    rate: int  # updates a second in the whole feed
    everything: bool = False  # subscribe to every instrument, not to one session's 20
    options: dict[str, Any] = field(default_factory=dict)  # passed to `subscribe`
    pause: float = 0  # the seconds that the application spends elsewhere between polls
    trades: bool = False  # the feed has trades in place of updates
    others: int = 0  # other sessions on the relay, which slow its sweeps and so make messages fewer and larger


REGIMES: Final = {
    "fan_out": Regime(150_000, others=499),
    "busy": Regime(150_000),
    "busy_50hz": Regime(150_000, pause=0.02),
    "everything": Regime(50_000, everything=True),
    "everything_50hz": Regime(50_000, everything=True, pause=0.02),
    "quiet": Regime(500),
    "every_update": Regime(50_000, options={"every_update": True}),
    "depth_10": Regime(150_000, options={"depth": 10}),
    "trades": Regime(10_000, options={"books": False}, trades=True),
}


class _Trades(Workload):
    def prepare(self) -> Ticks:
        publication = Publication(Feed[BookState]("bench", "sim", "", 0, 0))
        self.open_books(publication)
        publication.outbox.take()
        writers, rng, ticks = list(publication.writers.values()), random.Random(self.seed), []
        weights = [1 / rank for rank in range(1, len(writers) + 1)]
        for tick in range(self.ticks):
            stamp = STAMP_BASE_NS + tick * TICK_NS
            for writer in rng.choices(writers, weights, k=self.rate // 1000):
                price, size = (1_000_000 + rng.randrange(2), -2), (rng.randint(1, 9999), -3)
                writer.trade(str(5_000_000_000 + writer.book.seq), price, size, "buy", stamp, stamp)
            ticks.append(publication.outbox.take())
        return ticks


def measure_fold(regime: str = "busy", seconds: float = 2.0) -> dict[str, float]:
    """Each consumer in turn, in a process of its own, is sent the same updates at the same pace.

    The SDK's application reads each book's best bid and ask, or each trade's price and size. The nats-py one only
    folds. NATS is tried with a message for each update, and with one for each instrument and millisecond. It has
    no other subscribers, as it could not serve them. Unless `conflations` is 0, the relay did some of the folding.
    """
    chosen = REGIMES[regime]
    workload = (_Trades if chosen.trades else Workload)(chosen.rate, seconds, _INSTRUMENTS)
    ranks = list(range(_INSTRUMENTS)) if chosen.everything else workload.watchlists(1)[0]
    prepared = workload.prepare()
    ticks = [_rows(tick, set(ranks)) for tick in prepared]
    stamps = [ts_event for tick in ticks for rows in tick.values() for _, _, ts_event, *_ in rows]
    task = _Task(chosen, ranks, [workload.name(rank) for rank in ranks], max(stamps) - 100 * MS)
    figures = {}
    for name, consume in (("sync", _consume), ("async", _consume_async)):
        with ExitStack() as stack:
            publisher, _ = stack.enter_context(child(play, workload, prepared, ListenConfig(LOOPBACK)))
            relay = stack.enter_context(NodeProcess("relay", "--upstream", publisher.recv()))
            address = Address.parse(relay.address)
            if chosen.others:
                stack.enter_context(child(_crowd, workload, chosen.others, address))[0].recv()
            figures[f"{name}_per_s"] = _rate(consume, relay.address, task, publisher.send)
            figures[f"{name}_conflations"] = probe.status(address)["counters"]["conflations"]
    for name, batched in (("nats", False), ("nats_batched", True)):
        with _NATS.serve() as server:
            start = partial(_publish_nats, server.inlet, [_nats_messages(tick, batched=batched) for tick in ticks])
            figures[f"{name}_per_s"] = _rate(_consume_nats, str(server.address), task, start)
    return figures | {
        "ratio": figures["sync_per_s"] / figures["nats_per_s"],
        "async_ratio": figures["async_per_s"] / figures["nats_per_s"],
        "ratio_to_batched": figures["sync_per_s"] / figures["nats_batched_per_s"],
    }


@dataclass(frozen=True)
class _Task:
    regime: Regime
    ranks: list[int]
    names: list[str]
    end_ns: int  # the `ts_event` at which measuring stops


class _Meter:
    """Counts from the first update after the warm-up until the first past the end, with the process's CPU time."""

    def __init__(self, task: _Task) -> None:
        self.count = 0
        self.next_ns = STAMP_BASE_NS + WARM_UP_TICKS * TICK_NS  # call `mark` at the first update stamped later
        self.per_second: float | None = None
        self._end_ns = task.end_ns
        self._started: float | None = None

    def mark(self) -> None:
        if self._started is None:
            self.count, self._started, self.next_ns = 0, time.process_time(), self._end_ns
        else:
            self.per_second, self.next_ns = self.count / (time.process_time() - self._started), FAR_FUTURE

    def read(self, event: Event) -> None:
        if type(event) is Book:
            self.count += event.updates
            self.last: object = event.best_bid, event.best_ask
        elif type(event) is Trade:
            self.count += 1
            self.last = event.price, event.size
        else:
            return
        if event.ts_event >= self.next_ns:
            self.mark()


def _rate(consume: Callable[..., None], address: str, task: _Task, start: Callable[[int], None]) -> float:
    with child(consume, address, task) as (consumer, _):
        consumer.recv()
        start(now_ns() + 50 * MS)
        if not consumer.poll(60):
            raise Failure("a consumer did not get to the end of its updates")
        return float(consumer.recv())


def _crowd(workload: Workload, count: int, relay: Address, parent: Connection) -> None:
    raise_descriptor_limit()
    sinks, watchlists = Sinks(), workload.watchlists(count + 1)[1:]
    crowd = [RelaySink(ranks, relay, [*map(workload.name, ranks)], SubscriptionSpec()) for ranks in watchlists]
    for sink in crowd:
        sinks.connect(sink)
    sinks.run(now_ns() + 60 * SECOND, lambda: all(sink.is_ready() for sink in crowd))
    parent.send(None)
    sinks.run(FAR_FUTURE, parent.poll)


def _consume(relay: str, task: _Task, parent: Connection) -> None:
    meter, pause = _Meter(task), task.regime.pause
    with Client(relay) as client:
        client.subscribe(*task.names, **task.regime.options)
        client.trades(task.names[-1])  # answered once the subscriptions are in place
        parent.send(None)
        while meter.per_second is None:
            time.sleep(pause)
            for event in client.poll() if pause else client:
                meter.read(event)
                if meter.per_second:
                    break
    parent.send(meter.per_second)


def _consume_async(relay: str, task: _Task, parent: Connection) -> None:
    meter, pause = _Meter(task), task.regime.pause

    async def consume() -> None:
        async with AsyncClient(relay) as client:
            client.subscribe(*task.names, **task.regime.options)
            await client.trades(task.names[-1])
            parent.send(None)
            while pause and meter.per_second is None:
                time.sleep(pause)
                for event in await client.poll():
                    meter.read(event)
            async for event in client:
                meter.read(event)
                if meter.per_second:
                    break

    asyncio.run(consume())
    parent.send(meter.per_second)


def _consume_nats(address: str, task: _Task, parent: Connection) -> None:
    import nats

    meter, decode_rows = _Meter(task), msgspec.msgpack.Decoder().decode
    books: dict[int, dict[int, int]] = defaultdict(dict)

    async def fold(message: Any) -> None:
        rows = decode_rows(message.data)
        for instrument, _, _, _, keys, sizes in rows:
            book = books[instrument]
            for key, size in zip(keys, sizes):
                if size:
                    book[key] = size
                else:
                    book.pop(key, None)
        meter.count += len(rows)
        _, _, ts_event, *_ = rows[-1]
        if ts_event >= meter.next_ns:
            meter.mark()

    async def consume() -> None:
        client = await nats.connect(f"nats://{address}", allow_reconnect=False)
        for subject in ["*"] if task.regime.everything else [f"{rank:x}" for rank in task.ranks]:
            await client.subscribe(subject, cb=fold)
        await client.flush()
        parent.send(None)
        pause = task.regime.pause
        while meter.per_second is None:
            time.sleep(pause)  # blocks the loop, as the application's other work would
            await asyncio.sleep(pause / 10 or 0.1)
        parent.send(meter.per_second)
        await client.close()

    asyncio.run(consume())


_Row = tuple[Any, ...]  # It holds an id, a sequence, two times, keys and sizes.
_row_head: Final = attrgetter("id", "seq", "ts_event", "ts_recv")


def _rows(tick: list[bytes], ranks: set[int]) -> dict[int, list[_Row]]:
    """Returns each instrument's updates, one to a row. A trade has the same shape, as a single level."""
    rows: dict[int, list[_Row]] = defaultdict(list)
    for record in map(decode, tick):
        if isinstance(record, Run) and record.id in ranks:
            rows[record.id] += [(*_row_head(each), each.keys, each.sizes) for each in record.updates()]
        elif isinstance(record, TradeRecord) and record.id in ranks:
            rows[record.id].append((*_row_head(record), record.price[:1], record.size[:1]))
    return rows


def _nats_messages(tick: dict[int, list[_Row]], *, batched: bool) -> bytes:
    parcels = ((rank, some) for rank, rows in tick.items() for some in ([rows] if batched else zip(rows)))
    return b"".join(_NATS.published(rank, pack(some)) for rank, some in parcels)


def _publish_nats(server: Address, ticks: list[bytes], start_ns: int) -> None:
    with _NATS.connect(server, None, None) as link:
        for number, messages in enumerate(ticks):
            time.sleep(max(0, start_ns + number * TICK_NS - now_ns()) / SECOND)
            link.sendall(messages)
