"""The recorder, the archive's readers and export."""

import csv
import os
import subprocess
import sys
import tracemalloc
from decimal import Decimal

import duckdb
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bookcast
from bookcast import Bar, Book, Notice, Phase, Trade, TradeGap
from bookcast_core.archive import segments
from bookcast_core.archive.reader import Archive
from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack
from bookcast_handler.files.archive_replay import ArchiveReplay
from bookcast_handler.venue import Print
from bookcast_ops import Failure
from bookcast_ops.runtime.processes import NodeProcess
from support.archives import export, record_market, start_recorder, stop_recorder, transcript
from support.paths import TESTS
from support.realtime import first, wait_for

PINNED = TESTS / "formats" / "archive-1"


def read(path, spec=None, **options):
    with bookcast.replay(path, **options) as replay:
        replay.subscribe("*", **spec or {"bars": [1, 2]})
        return list(replay)


def of(events, kind):
    return [event for event in events if isinstance(event, kind)]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    return folder, record_market(folder, 8)


@pytest.fixture
def copy(recorded, tmp_path):
    for path in recorded[0].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    return sorted(tmp_path.iterdir())


def check_truthful(events, venue):
    """Every live book is one that the venue had, and no trade is doubled, or missing without a gap."""
    last, excused = {}, set()
    for event in events:
        if isinstance(event, Book) and event.state == "live":
            assert any((event.bids, event.asks) == state[1:] for state in venue.history[event.instrument[2:]])
        elif isinstance(event, TradeGap):
            excused.add(event.instrument)
        elif isinstance(event, Trade):
            before = last.get(event.instrument, int(event.id) - 1)
            assert int(event.id) == before + 1 or (int(event.id) > before and event.instrument in excused)
            last[event.instrument] = int(event.id)
            excused.discard(event.instrument)
    starts = [(bar.instrument, bar.interval, bar.start) for bar in of(events, Bar) if bar.final]
    assert len(starts) == len(set(starts))


def trade_count(venue):
    return sum(map(len, venue.trades.values()))


def test_rotated_segments_are_one_stream_in_time_order_and_each_stands_alone(recorded):
    folder, venue = recorded
    events = read(folder)
    check_truthful(events, venue)
    assert len(of(events, Trade)) == trade_count(venue)
    assert not of(events, TradeGap | Notice)
    times = [trade.ts_recv for trade in of(events, Trade)]
    assert times == sorted(times)
    assert [phase.phase for phase in of(events, Phase)] == ["closed", "closed"]
    alone = read(sorted(folder.iterdir())[2])
    check_truthful(alone, venue)
    assert of(alone, Trade) and {book.instrument for book in of(alone, Book) if book.state == "live"} == {"x:A", "x:B"}


def test_a_replay_between_two_times(recorded):
    folder, venue = recorded
    events = read(folder, start="1970-01-01 00:00:04", end=6)
    check_truthful(events, venue)
    assert of(events, Trade) == [each for each in of(read(folder), Trade) if 4 * SECOND <= each.ts_recv < 6 * SECOND]
    with pytest.raises(ValueError, match="nothing from that start on"):
        read(folder, start="2001-01-01")


@pytest.fixture(scope="module")
def dated(tmp_path_factory):
    """Six seconds from 2024-08-08T23:58:18Z, which is 1723161498."""
    folder = tmp_path_factory.mktemp("dated")
    record_market(folder, 6, start_ns=1_723_161_498 * SECOND)
    return folder


@pytest.mark.parametrize(
    "start", ["1723161500", "1723161500.0", "1723161500000", "1723161500000000", "17231615" + "0" * 11]
)
def test_an_export_starts_at_the_same_row_in_any_unit(dated, tmp_path, start):
    assert export("trades", dated, tmp_path / "out.csv", "--from", start).exit_code == 0
    found = [int(row["ts_recv"]) for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    every = [trade.ts_recv for trade in of(read(dated), Trade)]
    assert found == [each for each in every if each >= 1_723_161_500 * SECOND] and 0 < len(found) < len(every)


@pytest.mark.parametrize("start", [1_723_161_500.5, np.int64(1_723_161_500_500), np.uint64(1_723_161_500_500_000_000)])
def test_a_replay_takes_floats_and_numpy_integers(dated, start):
    expected = [each for each in of(read(dated), Trade) if each.ts_recv >= 1_723_161_500_500_000_000]
    assert of(read(dated, start=start), Trade) == expected != []


@pytest.mark.parametrize("bounds", [{"start": "2025-01-01"}, {"end": 1_600_000_000_000}])
def test_a_range_error_gives_the_archives_own_span(dated, bounds):
    with pytest.raises(ValueError, match=r"it runs from 2024-08-08T23:58:18\S* to 2024-08-08T23:58:24"):
        read(dated, **bounds)


def test_a_number_that_fits_no_unit_is_refused_by_its_options_name(dated, tmp_path):
    result = export("trades", dated, tmp_path / "out.csv", "--until", "20240809143000")
    assert result.exit_code == 1 and "--until: " in result.output and "is not a time" in result.output


def test_trades_that_a_new_epoch_sends_again_come_once(tmp_path):
    record_market(tmp_path, 2, 1 << 20)
    [path] = tmp_path.iterdir()
    once = of(read(tmp_path), Trade)
    blocks = [records for records, _ in segments.read_blocks(path)]
    blocks[0][0][1]["epoch"] = "another"
    assert any(record[0] == kinds.TRADE for records in blocks for record in records)
    again = b"".join(segments.block(b"".join(map(pack, records))) for records in blocks)
    (tmp_path / "x-000002.bca").write_bytes(segments.PREAMBLE + again + segments.seal())
    events = read(tmp_path)
    assert of(events, Trade) == once
    assert {gap.instrument for gap in of(events, TradeGap)} == {"x:A", "x:B"}


def test_a_replays_history_joins_its_bars(tmp_path):
    record_market(tmp_path, 8, 1 << 20)
    replay = bookcast.replay(tmp_path, start=5)
    assert [each.name for each in replay.instruments()] == ["x:A", "x:B"]
    history = replay.bars("x:a", 2)
    replay.subscribe("x:A", bars=2)
    assert history and history + transcript(replay)["x:A", 2] == transcript(read(tmp_path))["x:A", 2]


def test_an_interval_thins_the_books_and_keeps_the_last(recorded):
    every, thinned = (of(read(recorded[0], {"interval": each}), Book) for each in (None, 1))
    assert 10 < len(thinned) < 30 < len(every)
    assert (thinned[-1].bids, thinned[-1].seq) == (every[-1].bids, every[-1].seq)


@pytest.mark.parametrize("fault", ["nothing", "failover", "restart"])
def test_a_killed_recorder_goes_on_with_nothing_doubled_and_the_hole_marked(world, tmp_path, fault):
    venue = world.venue("AB")
    world.handler("h", venue)
    world.handler("standby", venue)
    recorder = start_recorder(world, tmp_path, "h")
    world.run(0.3)
    venue.keep_busy(60)
    world.run(2.2)
    with pytest.raises(Failure, match="another recorder"):
        type(recorder)(world.hosts["h"], [], "id", tmp_path, None)
    world.hosts["recorder"].kill()
    os.close(recorder._lock)
    [path] = tmp_path.iterdir()
    os.truncate(path, path.stat().st_size - 5)
    if fault != "nothing":
        world.hosts["h"].kill()
    world.run(1)
    if fault == "restart":
        world.handler("h", venue)
    start_recorder(world, tmp_path, "standby" if fault == "failover" else "h")
    world.run(2)
    venue.open = False
    world.run(0.1)
    stop_recorder(world)
    events = read(tmp_path)
    check_truthful(events, venue)
    assert bool(of(events, TradeGap)) == (fault == "restart") == (len(of(events, Trade)) < trade_count(venue))
    assert "torn" in [notice.kind for notice in of(events, Notice)]
    times = [book.ts_recv for book in of(events, Book) if book.instrument == "x:A" and book.state == "live"]
    assert times == sorted(times)
    for name in ("x:A", "x:B"):
        assert transcript(events)[name, "books"].count("stale") == 1


def test_a_running_recorder_splices_a_failover(world, tmp_path):
    venue = world.venue("AB")
    world.handler("h", venue)
    world.handler("standby", venue, lag_ns=SECOND // 10)
    start_recorder(world, tmp_path, "h", "standby")
    world.run(0.3)
    venue.keep_busy(60)
    world.run(2)
    world.hosts["h"].kill()
    world.run(3)
    venue.open = False
    world.run(0.3)
    stop_recorder(world)
    events = read(tmp_path)
    check_truthful(events, venue)
    assert len(of(events, Trade)) == trade_count(venue) and not of(events, TradeGap)


def test_a_torn_last_segment_loses_only_its_torn_block(tmp_path):
    record_market(tmp_path, 3, 1 << 20)
    [path] = tmp_path.iterdir()
    whole, blocks = of(read(path), Trade), list(segments.read_blocks(path))
    os.truncate(path, path.stat().st_size - len(segments.seal()) - 1)
    events = read(path)
    lost = sum(record[0] == 16 for record in blocks[-1][0])
    assert of(events, Trade) == whole[: len(whole) - lost]
    assert [f"its last {blocks[-1][1] - 1:,} bytes" in notice.message for notice in of(events, Notice)] == [True]


def test_a_feed_that_ends_before_another_does_not_stay_live(world, tmp_path):
    venues = world.venue("A", "x"), world.venue("A", "y")
    for venue in venues:
        world.handler(venue.name, venue)
        venue.keep_busy(20)
    start_recorder(world, tmp_path, "x", "y")
    world.run(1)
    world.hosts["x"].kill()
    world.run(4)
    stop_recorder(world)
    books = {book.instrument: book.state for book in of(read(tmp_path), Book)}
    assert books == {"x:A": "stale", "y:A": "live"}


def test_a_deleted_segment_is_a_hole(recorded, copy):
    copy[2].unlink()
    events = read(copy[0].parent)
    check_truthful(events, recorded[1])
    assert of(events, TradeGap) and "stale" in transcript(events)["x:A", "books"]


@settings(max_examples=25)
@given(st.data())
def test_damage_anywhere_is_told_and_never_gives_a_wrong_book(recorded, tmp_path_factory, data):
    folder, paths = tmp_path_factory.mktemp("damaged"), sorted(recorded[0].iterdir())[:3]
    victim = data.draw(st.sampled_from(paths))
    for path in paths:
        content = bytearray(path.read_bytes())
        if path == victim:
            content[data.draw(st.integers(len(segments.PREAMBLE), len(content) - 1))] ^= data.draw(st.integers(1, 255))
        (folder / path.name).write_bytes(content)
    events = read(folder)
    check_truthful(events, recorded[1])
    assert [notice.kind for notice in of(events, Notice)] == ["torn"]


def test_what_is_not_an_archive_or_is_from_a_later_version_says_so(tmp_path):
    with pytest.raises(ValueError, match="no such path"):
        bookcast.replay(tmp_path / "nothing")
    (tmp_path / "x-000001.bca").write_bytes(segments.MAGIC + b"\0\2")
    with pytest.raises(ValueError, match="format 2; this version reads 1"):
        read(tmp_path)


def test_a_handler_serves_an_archive_as_the_sdk_reads_it(recorded, world):
    source = ArchiveReplay(Archive(recorded[0], start=4), speed=4, start_after_ns=SECOND // 2)
    world.handler_of("h", source)
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("*", every_update=True, bars=[1, 2])
    world.run_until(lambda: len(application.of(Phase)) == 2, 10)
    served = transcript(application.events)
    for key, items in transcript(read(recorded[0], start=4)).items():
        skip = 0 if isinstance(key[1], str) else 1  # only the SDK has the bars from before the start
        assert served.pop(key)[skip - len(items) :] == items[skip:]
    assert not served


def test_reading_ten_times_as_much_takes_no_more_memory(tmp_path):
    peaks, counts = [], []
    for seconds in (3, 30):
        record_market(tmp_path / str(seconds), seconds, 1 << 20)
        tracemalloc.start()
        counts.append(sum(1 for _ in bookcast.replay(tmp_path / str(seconds))))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert counts[1] > 8 * counts[0] and peaks[1] < 2 * peaks[0]


def test_the_first_format_still_opens():
    events = read(PINNED)
    trades, books = of(events, Trade), of(events, Book)
    found = len(trades), sum(trade.price * trade.size for trade in trades), len(books), books[-1].best_bid
    assert found == (57, Decimal("145451.094717"), 497, (Decimal("3199.93"), Decimal("0.0091")))
    assert sum(bar.volume for bar in of(events, Bar) if bar.final and bar.interval == 2) == sum(t.size for t in trades)


@pytest.mark.parametrize("suffix", ["parquet", "CSV"])
def test_duckdb_finds_the_same_totals(recorded, tmp_path, suffix):
    folder, venue = recorded
    paths = {table: tmp_path / f"{table}.{suffix}" for table in ("trades", "bars", "levels", "books")}
    for table, path in paths.items():
        assert export(table, folder, path, "X:a", "--interval", 2, "--depth", 3).exit_code == 0

    def query(table, columns, rest=""):
        reader = "read_parquet" if suffix == "parquet" else "read_csv"
        return duckdb.execute(f"select {columns} from {reader}(?) {rest}", [str(paths[table])]).fetchall()

    trades = venue.trades["A"]
    volume, notional = sum(each[2] for each in trades), sum(each[1] * each[2] for each in trades)
    assert query("trades", "count(*), sum(size), sum(price * size)") == [(len(trades), volume, notional)]
    assert query("bars", "sum(volume), max(high)") == [(volume, max(each[1] for each in trades))]
    book = {}
    for action, side, price, size in query("levels", "action, side, price::text, size::text"):
        book = {} if action == "clear" else book | {(side, Decimal(price)): Decimal(size)}
    bids = sorted(((price, size) for (side, price), size in book.items() if size and side == "bid"), reverse=True)
    assert bids == venue.history["A"][-1][1]
    samples = query("books", "ts, ask_price::text, ask_size::text", "where level = 1")
    assert [ts // SECOND for ts, *_ in samples][-4:] == [2, 4, 6, 8]
    for ts, *best in samples[-4:]:
        assert tuple(map(Decimal, best)) == [state for state in venue.history["A"] if state[0] <= ts][-1][2][0]


def test_export_keeps_numbers_exact_and_text_text(world, tmp_path):
    venue, prices = world.venue("A"), ["-0.000000000000000000001", "12345678901234567890123456789"]
    world.handler("h", venue)
    start_recorder(world, tmp_path / "archive", "h")
    world.run(0.3)
    for trade_id, price in zip(("=1+1", "@x,y"), prices):
        venue._send(Print("A", trade_id, price, "0.123456789012345678901", None, world.now))
    world.run(0.1)
    stop_recorder(world)
    for name in ("out.csv", "out.parquet"):
        assert export("trades", tmp_path / "archive", tmp_path / name).exit_code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [(row["id"], row["price"]) for row in rows] == list(zip(("'=1+1", "'@x,y"), prices))
    found = duckdb.execute("select price, size from read_parquet(?)", [str(tmp_path / "out.parquet")]).fetchall()
    assert found == [(price, Decimal("0.123456789012345678901")) for price in prices]


def test_a_failed_export_names_the_cause_and_leaves_files_alone(recorded, tmp_path):
    output = tmp_path / "mine.csv"
    output.write_text("mine")
    for cause, arguments in {
        "--force replaces it": ["trades", recorded[0], output],
        "did you mean x:A": ["levels", recorded[0], output, "x:AA", "--force"],
        "no multiple of": ["bars", recorded[0], output, "--interval", 1.5, "--force"],
        "is not a time": ["trades", recorded[0], output, "--from", "noon", "--force"],
        "is not an archive": ["trades", output, tmp_path / "new.csv"],
        "cannot write": ["trades", recorded[0], tmp_path / "no" / "new.csv"],
    }.items():
        result = export(*arguments)
        assert result.exit_code == 1 and cause in result.output
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "mine"


def test_the_handler_command_serves_chosen_symbols_of_an_archive(recorded):
    replay = "x", "b", "--replay", recorded[0], "--from", 4, "--speed", "max"
    with (
        NodeProcess("handler", *replay) as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
        bookcast.Client(relay.address) as client,
    ):
        client.subscribe("*")
        book = first(client, lambda event: isinstance(event, Book) and (event.phase, event.state) == ("closed", "live"))
        assert [each.name for each in client.instruments()] == ["x:B"]
        assert (book.bids, book.asks) == recorded[1].history["B"][-1][1:]
        assert client.bars("x:B", 1, last=3) == transcript(read(recorded[0], start=4))["x:B", 1][-3:]


def test_the_command_survives_kill_9(handler, tmp_path):
    def trades():
        return of(read(tmp_path, {"books": False}), Trade) if any(tmp_path.iterdir()) else []

    command = [sys.executable, "-m", "bookcast_ops", "record", tmp_path, "--upstream", handler.address]
    for stop in (subprocess.Popen.kill, subprocess.Popen.terminate):
        before = len(trades())
        with subprocess.Popen(command) as process:
            try:
                wait_for(lambda: len(trades()) > before + 5 and len(list(tmp_path.iterdir())) > bool(before))  # noqa: B023
            finally:
                stop(process)
    assert process.returncode == 0
    ids = [int(trade.id) for trade in trades() if trade.instrument == "sim:BTCUSD"]
    assert ids == list(range(ids[0], ids[-1] + 1))
