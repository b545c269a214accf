"""Bookcast under test: a real handler, one relay or a chain of them, and the check of what arrived."""

import io
from collections import Counter
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Final

import zmq

from bookcast_core.auth.credentials import Credentials
from bookcast_core.book.replica import OutOfStep, Replica
from bookcast_core.protocol import records
from bookcast_core.protocol.records import Delta, Digest, LevelsRecord, Run, decode_all
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig
from bookcast_core.transport.sockets import Socket
from bookcast_ops import Failure
from bookcast_ops.bench.driver import LOOPBACK, Cores, Server
from bookcast_ops.bench.publisher import play
from bookcast_ops.bench.relay_sinks import CurveSink, RelaySink
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.workload import STAMP_BASE_NS, TICK_NS, Tape, Workload, record_tape
from bookcast_ops.commands import keys
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess, child

Kept = list[tuple[int, bytes]]

_OPENING_SEQ: Final = 1  # each book's first snapshot


class Relays:
    def __init__(self, stack: ExitStack, cores: Cores, workload: Workload, server: Server, sessions: int) -> None:
        self.pids: list[int] = []
        self._workload = workload
        self._tape = record_tape(workload)
        self._key: Credentials | None = None
        listen_config = self._secure(stack) if server.encrypted else ListenConfig(LOOPBACK)
        self._pipe, _ = stack.enter_context(child(play, workload, self._tape.ticks, listen_config))
        self.address = self._handler = Address.parse(self._pipe.recv())
        security = ["--key", listen_config.key, "--grants", listen_config.grants] if server.encrypted else []
        options = ["--max-sessions", 2 * sessions + 2, *security]
        for _ in range(server.tiers):
            with cores.of_server():
                relay = stack.enter_context(NodeProcess("relay", "--upstream", self.address, *options))
            self.address = Address.parse(relay.address)
            self.pids.append(relay.process.pid)

    def sink(self, ranks: list[int], spec: SubscriptionSpec) -> RelaySink:
        patterns = ["*"] if self._workload.everything else [self._workload.name(rank) for rank in ranks]
        if self._key is None:
            return RelaySink(ranks, self.address, patterns, spec)
        sink = CurveSink(ranks, self.address, patterns, spec)
        sink.context, sink.key = self._context, self._key
        return sink

    def start(self, start_ns: int) -> None:
        self._pipe.send(start_ns)

    def figures(self) -> dict[str, Any]:
        figures = {"publisher_late_p99_ms": probe.status(self._handler)["counters"]["late_p99_ms"]}
        with suppress(probe.Silent):  # an overloaded relay may not answer; the other figures show that
            status = probe.status(self.address)
            figures["relay_log_mb"] = round(status["log_bytes"] / 1e6, 1)
            figures["conflations"] = status["counters"]["conflations"]
        return figures

    def check(self, sinks: dict[RelaySink, int], end_ns: int, tally: Tally) -> None:
        check = RelayCheck(self._tape, tally)
        for sink, due in sinks.items():
            if sink.sampled:
                check.sampled(sink.ranks, sink.kept)
            elif sink.is_done(end_ns):
                check.unsampled(due, sink.kept)

    def _secure(self, stack: ExitStack) -> ListenConfig:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        with redirect_stdout(io.StringIO()):
            for words in (["init"], ["new", "node", "--node"], ["new", "crowd", "--allow", "bench:*", "--admin"]):
                keys.command.main([*words, "--dir", str(folder)], standalone_mode=False)
        self._key = Credentials.load(folder / "crowd.key")
        stack.callback(probe.KEY.reset, probe.KEY.set(self._key))
        self._context: zmq.Context[Socket] = zmq.Context(io_threads=2)
        self._context.set(zmq.MAX_SOCKETS, self._context.get(zmq.SOCKET_LIMIT))
        stack.callback(self._context.destroy, 0)
        return ListenConfig(LOOPBACK, key=folder / "node.key", grants=folder / "grants.toml")


class RelayCheck:
    """Checks and times the messages that the sessions kept."""

    def __init__(self, tape: Tape, tally: Tally) -> None:
        self._tape = tape
        self._tally = tally
        self._ticks: dict[tuple[int, int, int], Counter[int]] = {}  # cached by run, since sessions get the same runs

    def sampled(self, ranks: list[int], kept: Kept) -> None:
        """Folds every message, checks sequences, digests and sums against the tape, and times every update."""
        tape, tally = self._tape, self._tally
        books = {rank: Replica(rank) for rank in ranks}
        sums, events = dict.fromkeys(ranks, 0), dict.fromkeys(ranks, 0)
        for received_ns, message in kept:
            for record in decode_all(message):
                if isinstance(record, Digest):
                    _fold(books[record.id], record)
                elif isinstance(record, LevelsRecord):
                    book, is_run = books[record.id], isinstance(record, Run)
                    before = book.seq
                    _fold(book, record)
                    if is_run and book.id in sums:
                        sums[book.id] += sum(record.keys) + sum(record.sizes)
                    if book.seq > _OPENING_SEQ:
                        if book.seq - before == (record.count if is_run else 1):
                            self._time(record, received_ns)
                        else:
                            tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                        if record.keys and not is_run:  # It was conflated, so its sum is not the tape's.
                            sums.pop(book.id, None)
                elif isinstance(record, records.EventRecord):
                    if record.seq <= events[record.id]:
                        raise Failure(f"event {record.seq} of instrument {record.id} came twice or out of order")
                    events[record.id] = record.seq
                    tally.events_delivered += not isinstance(record, records.GapRecord)
        tally.events_due += sum(tape.events[rank] for rank in ranks)
        for rank, total in sums.items():
            if books[rank].seq == tape.spans[rank][1] and total != tape.sums[rank]:
                raise Failure(f"the updates of instrument {rank} are not those that were published")

    def unsampled(self, due: int, kept: Kept) -> None:
        """Counts the updates of a session that got every message, less any that a catch-up conflated.

        A delta may cover updates that the session already had, so the count can only be too low.
        """
        tally = self._tally
        for received_ns, message in kept:
            if received_ns >= tally.start_ns:
                tally.behind_until_ns = max(tally.behind_until_ns, received_ns)
                for record in decode_all(message):
                    if isinstance(record, records.FieldsRecord):
                        measured = max(0, record.seq - self._tape.spans[record.id][0])
                        due -= min(measured, record.count) if isinstance(record, Delta) else measured
        tally.delivered += max(0, due)

    def _time(self, record: LevelsRecord, received_ns: int) -> None:
        if record.seq <= self._tape.spans[record.id][0]:
            return
        if record.count == 1 or not isinstance(record, Run):  # this delta has one new update, whatever its count
            self._tally.time((record.ts_event - STAMP_BASE_NS) // TICK_NS, received_ns, 1)
            return
        run = record.id, record.seq, record.count
        if run not in self._ticks:
            self._ticks[run] = Counter([(update.ts_event - STAMP_BASE_NS) // TICK_NS for update in record.updates()])
        for tick, count in self._ticks[run].items():
            self._tally.time(tick, received_ns, count)


def _fold(book: Replica, record: LevelsRecord | Digest) -> None:
    try:
        if isinstance(record, Digest):
            book.verify(record)
        elif isinstance(record, records.SnapshotRecord):
            book.join(record)
        else:
            book.apply(record)
    except OutOfStep as error:
        raise Failure(f"a session's book of instrument {book.id} went wrong: {error}") from None
