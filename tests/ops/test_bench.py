import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Run, decode
from bookcast_core.protocol.wire import pack, unpack_one
from bookcast_handler.publish.publication import Publication
from bookcast_ops import Failure
from bookcast_ops.bench import workload as workloads
from bookcast_ops.bench import zmtp
from bookcast_ops.bench.brokers import BROKERS, find_program
from bookcast_ops.bench.peers import PeerSink, Script
from bookcast_ops.bench.relays import RelayCheck
from bookcast_ops.bench.results import Tally
from bookcast_ops.bench.workload import BURST_TICKS, STAMP_BASE_NS, TICK_NS, WARM_UP_TICKS, Workload, record_tape
from bookcast_ops.commands.bench import command

TINY = Workload(1000, 0.1, 3)
RANKS = [0, 1, 2]


@pytest.mark.parametrize(
    "options",
    [
        "--everything --tiers 2",
        "--encrypted",
        "--server redis",
        "--server redis --batched --encrypted",
        "--server nats --batched",
        "--server nats --encrypted",
        "--server xpub --batched --levels binance",
    ],
)
def test_each_server_delivers_and_is_checked(options, monkeypatch):
    words = options.split()
    for program in {"redis", "nats"}.intersection(words):
        try:
            find_program(f"{program}-server")
        except Failure as error:
            pytest.skip(str(error))
    monkeypatch.setattr("bookcast_ops.commands.bench.exit_on_sigterm", lambda: None)
    small = ["--sessions", "5", "--rate", "500", "--duration", "0.1", "--instruments", "30", "--json"]
    figures = json.loads(CliRunner().invoke(command, small + words, catch_exceptions=False).stdout)
    assert 0 < figures["p50_ms"] <= figures["p99_ms"] and figures["closed_sessions"] == 0
    assert figures["delivered_ratio"] == 1 or figures["conflations"]  # a relay on a starved machine may conflate


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--batched", "for a peer"),
        ("--server xpub --encrypted", "--encrypted is for"),
        ("--server nats --tiers 2", "Bookcast alone"),
        ("--server redis --slow 2", "Bookcast alone"),
        ("--burst 1000 --duration 2", "3 or more"),
        ("--levels binance --rate 1000000", "in memory"),
    ],
)
def test_options_that_cannot_be_run_are_refused(options, cause):
    result = CliRunner().invoke(command, options.split())
    assert result.exit_code == 2 and cause in result.stderr


def test_a_missing_server_is_named_with_its_package():
    with pytest.raises(Failure, match="apt-get install absent-server"):
        find_program("absent-server")


def updates_in(tick):
    return [update for record in map(decode, tick) if isinstance(record, Run) for update in record.updates()]


@pytest.mark.parametrize("weights", ["zipf", "equal", "hot"])
def test_a_tape_that_repeats_itself_stays_in_order_and_true_to_its_digests(weights, monkeypatch):
    monkeypatch.setattr(workloads, "_CYCLE_LEVELS_MIN", 1)
    workload = Workload(5000, 1.2, 3, seed=2, weights=weights)
    tape = record_tape(workload)
    updates = [(tick, update) for tick, records in enumerate(tape.ticks) for update in updates_in(records)]
    assert len(updates) == workload.updates == 11_000
    assert all(
        (update.ts_event - STAMP_BASE_NS) // TICK_NS == tick and update.ts_recv > update.ts_event
        for tick, update in updates
    )
    for (_, earlier), (_, later) in pairwise(sorted(updates, key=lambda each: each[1].ts_event)):
        assert earlier.ts_recv <= later.ts_recv
    share = Counter(update.id for _, update in updates)[0] / len(updates)
    assert share == pytest.approx({"zipf": 6 / 11, "equal": 1 / 3, "hot": 0.9}[weights], abs=0.06)
    assert check_relay(workload, as_messages(workload)).delivered == 6000


def test_binance_sized_updates():
    lengths = [
        len(each.keys)
        for tick in record_tape(Workload(200, 0.1, 2, levels="binance")).ticks
        for each in updates_in(tick)
    ]
    assert 30 <= min(lengths) < 40 and 500 < max(lengths) <= 600


def as_messages(workload):
    """Each tick's records, behind the opening snapshots."""
    publication = Publication(Feed[BookState]("bench", "sim", "", 0, 1 << 30))
    workload.open_books(publication)
    return [[*map(unpack_one, each)] for each in (publication.outbox.take(), *record_tape(workload).ticks)]


def check_relay(workload, messages):
    """Each message arrives 3 ms after its tick."""
    tally, header = Tally(workload, 0), [kinds.DATA, 1, 0, 0, []]
    kept = [((2 + index) * MS, b"".join(map(pack, [header, *records]))) for index, records in enumerate(messages)]
    RelayCheck(record_tape(workload), tally).sampled(RANKS, kept)
    return tally


def test_a_relays_updates_are_timed_from_their_own_ticks():
    messages = as_messages(TINY)
    messages[1050:1052] = [[], messages[1050] + messages[1051]]
    figures = check_relay(TINY, messages).figures()
    assert (figures["p50_ms"], figures["max_ms"], figures["deliveries_per_second"]) == (3, 4, 1000)


def test_the_check_of_a_relay_catches_a_dropped_or_altered_update():
    dropped, altered = as_messages(TINY), as_messages(TINY)
    del dropped[1050][0]
    altered[1050][0][7][0] += 1  # after the last digest
    for messages in (dropped, altered):
        with pytest.raises(Failure, match="instrument"):
            check_relay(TINY, messages)
    assert check_relay(TINY, as_messages(TINY)[:-1]).delivered == 99


def test_a_lost_trade_is_counted():
    workload = Workload(200, 3, 3, burst_rate=2000)
    messages = as_messages(workload)
    assert check_relay(workload, messages).figures()["events_lost"] == 0
    records = next(records for records in messages if any(record[0] == kinds.TRADE for record in records))
    records.remove(next(record for record in records if record[0] == kinds.TRADE))
    assert check_relay(workload, messages).figures()["events_lost"] == 1


@pytest.mark.parametrize(
    ("slow_ticks", "behind_ticks", "seconds"), [(0, 0, 0), (250, 0, 0.3), (0, 450, 0.5), (1000, 0, None)]
)
def test_recovery_from_a_burst(slow_ticks, behind_ticks, seconds):
    workload = Workload(1000, 3, 1, burst_rate=2000)
    tally = Tally(workload, 0)
    tally.behind_until_ns = (BURST_TICKS.stop + behind_ticks) * TICK_NS
    for tick in range(workload.ticks):
        slow = BURST_TICKS.start <= tick < BURST_TICKS.stop + slow_ticks
        tally.time(tick, tick * TICK_NS + (50 if slow else 5) * MS, 1)
    assert tally.figures()["recovery_s"] == seconds


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", BROKERS)
def test_the_check_of_a_peer_catches_a_dropped_or_altered_update(name, batched):
    broker, workload = BROKERS[name], replace(TINY, rate=3000)
    script = Script(broker, workload, batched)
    sent = sorted((tick, rank, index) for rank in RANKS for index, (_, tick, _) in enumerate(script.messages[rank]))
    kept = [((tick + 3) * MS, broker.delivered(rank, script.messages[rank][index][0])) for tick, rank, index in sent]
    kept.insert(9, (0, broker.chatter))

    def check(kept):
        tally, sink = Tally(workload, 0), PeerSink(RANKS, script, None, None)
        script.check_sampled(RANKS, kept, tally)
        sink.received = sum(len(data) for _, data in kept)
        return tally.delivered, tally.figures()["max_ms"], sink.is_done(0)

    halves = [read for ns, data in kept for read in ((0, data[:7]), (ns, data[7:]))]
    assert check(kept) == check(halves) == (3 * (workload.ticks - WARM_UP_TICKS), 3, True)
    delivered, _, done = check(halves[:-1])
    assert delivered < 300 and not done
    altered = bytearray(kept[50][1])
    altered[-3] ^= 1
    for damaged in (kept[:50] + kept[51:], [*kept[:50], (0, altered), *kept[51:]], kept + kept[-1:]):
        with pytest.raises(Failure, match="not those that were published"):
            check(damaged)


PAYLOADS = st.lists(st.binary(max_size=20) | st.sampled_from([b"\r\nPING\r\n", b"x" * 252, b"y" * 255, b"z" * 256]))


@given(PAYLOADS, st.lists(st.integers(0, 1500)))
def test_frames_are_the_same_however_the_stream_is_cut(bodies, cuts):
    stream, frames, buffer = zmtp.opening(b"PUB") + b"".join(map(zmtp.frame, bodies)), zmtp.Frames(), bytearray(1 << 17)
    got = []
    for start, end in pairwise([0, *sorted(cuts), None]):
        piece = stream[start:end]
        buffer[: len(piece)] = piece  # reused, as the sinks' is
        got += map(bytes, frames.feed(memoryview(buffer)[: len(piece)]))
    assert got[0].startswith(b"\x05READY") and got[1:] == bodies


@given(st.sampled_from(sorted(BROKERS)), PAYLOADS, st.integers(0, 1500))
def test_a_stream_cut_short_gives_its_whole_deliveries(name, payloads, cut):
    broker, stream, expected = BROKERS[name], b"", []
    for index, payload in enumerate(payloads):
        stream += broker.delivered(index * 77, payload)
        expected += [(index * 77, payload, len(stream))] * (len(stream) <= cut)
    assert list(broker.parse(stream[:cut])) == expected


@given(st.sampled_from(sorted(BROKERS)), st.binary(max_size=100))
def test_noise_in_a_stream_leaves_earlier_deliveries_whole(name, noise):
    first = BROKERS[name].delivered(5, b"abc")
    deliveries = list(BROKERS[name].parse(first + noise))
    assert deliveries[0] == (5, b"abc", len(first)) and deliveries[-1][2] <= len(first + noise)
