"""A peer under test: the tape as its messages, and the check of what arrived."""

import ssl
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bookcast_core.protocol.records import EventRecord, Run, StateRecord, decode
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.brokers import BROKERS, Broker
from bookcast_ops.bench.driver import LOOPBACK, Cores, Server
from bookcast_ops.bench.peer_publisher import publish, trusting
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.sinks import Sink
from bookcast_ops.bench.workload import Workload, record_tape
from bookcast_ops.runtime.processes import child

Message = tuple[bytes, int, int]  # its payload, its tick, and how many updates it has: none in an event


def payloads(tick: list[bytes], batched: bool) -> Iterator[tuple[int, bytes, int]]:
    """Each message's instrument, bytes and count of updates. Peers are spared the digests."""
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
        self.writes: list[list[bytes]] = []  # by tick and connection. An instrument keeps to one, for its order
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
        """No message is as short as the chatter, so one cannot pass for the other."""
        return self.received - self.due_bytes in (0, len(self._broker.chatter))


class Peer:
    def __init__(self, stack: ExitStack, cores: Cores, workload: Workload, server: Server) -> None:
        broker = BROKERS[server.name]
        certificate, authority = _certify(stack) if server.encrypted else (None, None)
        with cores.of_server():
            running = stack.enter_context(broker.serve(certificate))
        self.address, self.pids = running.address, [running.pid]
        self._script = Script(broker, workload, server.batched)
        self._tls = trusting(authority)
        self._pipe, _ = stack.enter_context(child(publish, broker, running.inlet, authority, self._script.writes))
        self._pipe.recv()

    def sink(self, ranks: list[int], spec: SubscriptionSpec) -> PeerSink:
        return PeerSink(ranks, self._script, self.address, self._tls)

    def start(self, start_ns: int) -> None:
        self._pipe.send(start_ns)

    def figures(self) -> dict[str, Any]:
        """A publisher that the server still holds back has no figure."""
        return {"publisher_late_p99_ms": self._pipe.recv() if self._pipe.poll(0.1) else None}

    def check(self, sinks: dict[PeerSink, int], end_ns: int, tally: Tally) -> None:
        for sink, due in sinks.items():
            if sink.sampled:
                self._script.check_sampled(sink.ranks, sink.kept, tally)
            elif sink.is_done(end_ns):
                tally.delivered += due
            if not sink.is_done(end_ns):
                tally.behind_until_ns = end_ns


def _certify(stack: ExitStack) -> tuple[Path, str]:
    """A file with the server's key and certificate, and the authority that signed it."""
    try:
        import trustme
    except ImportError:
        raise Failure("a peer's TLS needs the bench extra: pip install 'bookcast[bench]'") from None
    authority, path = trustme.CA(), Path(stack.enter_context(TemporaryDirectory()), "server.pem")
    authority.issue_cert(LOOPBACK.host).private_key_and_cert_chain_pem.write_to_path(path)
    return path, authority.cert_pem.bytes().decode()
