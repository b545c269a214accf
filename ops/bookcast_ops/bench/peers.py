"""A peer under test: the tape as its messages, an open-loop publisher of them, and the check of what arrived."""

import select
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.records import EventRecord, Run, StateRecord, decode
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.brokers import BROKERS, Broker, Redis
from bookcast_ops.bench.driver import LOOPBACK, Cores, Server
from bookcast_ops.bench.results import Latencies, Tally
from bookcast_ops.bench.sinks import Sink
from bookcast_ops.bench.workload import TICK_NS, Workload, record_tape
from bookcast_ops.runtime.processes import child

_UNANSWERED_MAX: Final = 2

Message = tuple[bytes, int, int]  # its payload, its tick, and how many updates it holds (0 for an event)


def payloads(tick: list[bytes], batched: bool) -> Iterator[tuple[int, bytes, int]]:
    """Yields each message's instrument, bytes and count of updates. Digests are not sent through a peer."""
    for record, data in zip(map(decode, tick), tick):
        if isinstance(record, Run) and not batched:
            for each in record.updates():
                yield each.id, pack((each.seq, each.ts_event, each.ts_recv, each.keys, each.sizes)), 1
        elif isinstance(record, StateRecord | EventRecord):
            yield record.id, data, record.count if isinstance(record, StateRecord) else 0


class Script:
    """What the publisher writes in each tick, and what each instrument's subscribers must then read."""

    def __init__(self, broker: Broker, workload: Workload, batched: bool) -> None:
        self.broker = broker
        self.writes: list[list[bytes]] = []  # by tick and connection; an instrument uses one, to stay in order
        self.messages: list[list[Message]] = [[] for _ in range(workload.instruments)]
        connections, sizes = broker.connections(workload.watched_share()), [0] * workload.instruments
        for tick, records in enumerate(record_tape(workload).ticks):
            parts: list[list[bytes]] = [[] for _ in range(connections)]
            for rank, payload, updates in payloads(records, batched):
                parts[rank % connections].append(data := broker.published(rank, payload))
                self.messages[rank].append((payload, tick, updates))
                sizes[rank] += len(data)
            self.writes.append([b"".join(part) for part in parts])
        self.delivered_bytes = [
            size + len(messages) * (len(broker.delivered(rank, b"")) - len(broker.published(rank, b"")))
            for rank, (size, messages) in enumerate(zip(sizes, self.messages))
        ]

    def check_sampled(self, ranks: list[int], kept: list[tuple[int, bytes]], tally: Tally) -> None:
        """Each instrument's messages must be those published, byte for byte and in order."""
        awaited = {rank: iter(self.messages[rank]) for rank in ranks}
        reads = zip(accumulate(len(data) for _, data in kept), (received_ns for received_ns, _ in kept))
        read_to = received_ns = 0
        for rank, payload, end in self.broker.parse(b"".join(data for _, data in kept)):
            while read_to < end:
                read_to, received_ns = next(reads)
            message = next(awaited[rank], None) if rank in awaited else None
            if message is None or message[0] != payload:
                raise Failure(f"the messages of instrument {rank} are not those that were published")
            _, tick, updates = message
            tally.time(tick, received_ns, updates)
            tally.events_delivered += not updates
        tally.events_due += sum(not updates for rank in ranks for _, _, updates in self.messages[rank])


class PeerSink(Sink):
    def __init__(self, ranks: list[int], script: Script, address: Address, tls: ssl.SSLContext | None) -> None:
        super().__init__(ranks)
        self.due_bytes = sum(script.delivered_bytes[rank] for rank in ranks)
        self._broker = script.broker
        self._address = address
        self._tls = tls

    def open(self) -> int:
        self.socket = self._broker.connect(self._address, self._tls, self.ranks)
        self.socket.setblocking(False)
        return self.socket.fileno()

    def take(self, data: memoryview) -> None:
        if self.sampled:
            self.kept.append((now_ns(), bytes(data)))

    def is_ready(self) -> bool:
        return True

    def is_done(self, end_ns: int) -> bool:
        """Allows for the broker's chatter, which is too short to be mistaken for a message."""
        return self.received - self.due_bytes in (0, len(self._broker.chatter))


class _Line:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def write(self, data: bytes, *, last: bool) -> None:
        if data:
            self._connection.sendall(data)


class _PipelinedLine(_Line):
    """Redis reads one TLS record from a connection in each turn of its loop, however small it is.

    So ticks are gathered into one record while earlier ones are unanswered, as a pipelining client does.
    """

    _held = b""
    _unanswered = 0

    def write(self, data: bytes, *, last: bool) -> None:
        self._held += data
        if select.select([self._connection], [], [], 0)[0]:
            self._unanswered -= self._connection.recv(4096).count(b"\n")
        if self._held and (last or self._unanswered < _UNANSWERED_MAX):
            self._connection.sendall(self._held + Redis.ASK_FOR_ANSWER)
            self._held, self._unanswered = b"", self._unanswered + 1


def _trusting(authority: str | None) -> ssl.SSLContext | None:
    return ssl.create_default_context(cadata=authority) if authority else None


def _publish(
    broker: Broker, inlet: Address, authority: str | None, writes: list[list[bytes]], parent: Connection
) -> None:
    """Runs in a child process. It says when it is connected, takes the start time, plays, and reports its lateness."""
    tls, lateness, free_ns = _trusting(authority), Latencies(), 0
    kind = _PipelinedLine if tls and isinstance(broker, Redis) else _Line
    lines = [kind(broker.connect(inlet, tls, None)) for _ in writes[0]]
    parent.send(None)
    start_ns = parent.recv()
    for tick, parts in enumerate(writes):
        due_ns = start_ns + tick * TICK_NS
        if (early_ns := due_ns - now_ns()) > 0:
            time.sleep(early_ns / SECOND)
        lateness.add(now_ns() - max(due_ns, free_ns), 1)  # time in a blocked write is the server's
        for line, part in zip(lines, parts):
            line.write(part, last=tick == len(writes) - 1)
        free_ns = now_ns()
    parent.send(lateness.percentile_ms(0.99))
    parent.recv()  # closing now could reset the connections, with ticks unread


class Peer:
    def __init__(self, stack: ExitStack, cores: Cores, workload: Workload, server: Server) -> None:
        broker = BROKERS[server.name]
        certificate, authority = _certify(stack) if server.encrypted else (None, None)
        with cores.of_server():
            running = stack.enter_context(broker.serve(certificate))
        self.address, self.pids = running.address, [running.pid]
        self._script = Script(broker, workload, server.batched)
        self._tls = _trusting(authority)
        self._pipe, _ = stack.enter_context(child(_publish, broker, running.inlet, authority, self._script.writes))
        self._pipe.recv()

    def sink(self, ranks: list[int], spec: SubscriptionSpec) -> PeerSink:
        return PeerSink(ranks, self._script, self.address, self._tls)

    def start(self, start_ns: int) -> None:
        self._pipe.send(start_ns)

    def figures(self) -> dict[str, Any]:
        """The lateness is None if the server is still blocking the publisher's writes."""
        return {"publisher_late_p99_ms": self._pipe.recv() if self._pipe.poll(0.1) else None}

    def check(self, sinks: dict[PeerSink, int], end_ns: int, tally: Tally) -> None:
        for sink, due in sinks.items():
            if sink.sampled:
                self._script.check_sampled(sink.ranks, sink.kept, tally)
            elif sink.is_done(end_ns):
                tally.delivered += due


def _certify(stack: ExitStack) -> tuple[Path, str]:
    """Returns a file with the server's key and certificate, and the certificate of the authority that signed it."""
    try:
        import trustme
    except ImportError:
        raise Failure("a peer's TLS needs the bench extra: pip install 'bookcast[bench]'") from None
    authority, path = trustme.CA(), Path(stack.enter_context(TemporaryDirectory()), "server.pem")
    authority.issue_cert(LOOPBACK.host).private_key_and_cert_chain_pem.write_to_path(path)
    return path, authority.cert_pem.bytes().decode()
