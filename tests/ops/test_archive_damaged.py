"""A damaged or hostile archive gives a notice or an `ArchiveError`, in every reader, and costs little."""

import os
import random
import struct
import tracemalloc
import zlib

import pytest

import bookcast
from bookcast import Book, Notice, Trade
from bookcast_core.archive import segments
from bookcast_core.archive.reader import Archive
from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack
from bookcast_handler.files.archive_replay import ArchiveReplay
from bookcast_ops import Failure
from bookcast_ops.record.export import tables
from simulator.world import World
from support.archives import record_market, start_recorder, stop_recorder, transcript

JUNK = (
    *(None, True, -1, 0, 1, 2, 3, 16, 97, 99, 10**9, 2**62, 2**63, -(2**63), 10**40, 0.5, float("nan")),
    *(
        "",
        "x",
        "closed",
        "stale",
        "\0",
        b"",
        b"\x91\x90",
        [],
        [[]],
        [1],
        [1, 1],
        [1, 10**6],
        [10**40, -30],
        {},
        {"a": []},
    ),
)


@pytest.fixture(scope="module")
def segment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    record_market(folder, 1.5, 1 << 20, rate=20)
    [path] = folder.iterdir()
    return path


def blocks_of(path):
    return [records for records, _ in segments.read_blocks(path)]


def write(path, blocks):
    data = b"".join(segments.block(b"".join(map(pack, records))) for records in blocks)
    path.write_bytes(segments.PREAMBLE + data + segments.seal())
    return path


def spoil(blocks, rng):
    """Replaces, removes or doubles one value at any depth."""
    holder = rng.choice(blocks)
    while True:
        key = rng.choice(list(holder)) if isinstance(holder, dict) else rng.randrange(len(holder))
        if not (isinstance(holder[key], list | dict) and holder[key] and rng.random() < 0.9):
            break
        holder = holder[key]
    choice = rng.random()
    if choice < 0.1:
        del holder[key]
    elif choice < 0.2 and isinstance(holder, list):
        holder.insert(key, holder[key])
    else:
        holder[key] = rng.choice(JUNK)


def backtest(path):
    with bookcast.replay(path) as replay:
        replay.subscribe("*", bars=1)
        for event in replay:
            repr(event)
            if isinstance(event, Book):
                list(event.bids), list(event.asks), event.last_price, event.volume


def export_all(path):
    for make in (tables.trades, tables.levels, lambda each: tables.books(each, SECOND, 3)):
        for _ in make(tables.Selection(Archive(path), ["*"], str)).rows:
            pass


def serve(path):
    world, source = World(), ArchiveReplay(Archive(path), speed=None)
    world.handler_of("h", source)
    world.run_until(lambda: source.ended, 1)


@pytest.mark.parametrize("reader", [backtest, export_all, serve])
def test_no_wrong_value_under_a_good_checksum_crashes_a_reader(segment, tmp_path, reader):
    for seed in range(int(os.environ.get("BOOKCAST_DAMAGE_SEEDS", "100"))):
        blocks = blocks_of(segment)
        spoil(blocks, random.Random(seed))
        try:
            reader(write(tmp_path / "x-000001.bca", blocks))
        except (segments.ArchiveError, Failure) as error:
            assert str(tmp_path) in str(error) or "no instrument matches" in str(error), seed


def test_a_malformed_record_spoils_only_its_own_instrument(segment, tmp_path):
    blocks = blocks_of(segment)
    victim = next(record for record in blocks[1] if record[0] == kinds.RUN and record[1] == 0)
    victim[6] = "levels"
    events = list(bookcast.replay(write(tmp_path / "x-000001.bca", blocks)))
    assert {event.instrument: event.state for event in events if isinstance(event, Book)} == {
        "x:A": "stale",
        "x:B": "live",
    }
    [notice] = [event for event in events if isinstance(event, Notice)]
    assert "x-000001.bca holds a malformed record" in notice.message
    found, whole = transcript(events), transcript(bookcast.replay(segment))
    assert [key for key in whole if found[key] != whole[key]] == [("x:A", "books")]


@pytest.mark.parametrize(
    "records", [b"\x91" * 10**6, b"\xdd\xff\xff\xff\xff", b"\xc6\x7f\xff\xff\xff" + bytes(60 << 20)], ids=len
)
def test_a_small_file_cannot_take_much_memory(tmp_path, records):
    data, path = zlib.compress(records), tmp_path / "x-000001.bca"
    path.write_bytes(segments.PREAMBLE + struct.pack(">II", len(data), zlib.crc32(data)) + data)
    tracemalloc.start()
    notices = [event.message for event in bookcast.replay(path)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "is torn at byte 10" in notices[0] and peak < 32 << 20


def test_a_pipe_or_a_folder_with_a_segments_name_is_told_and_passed_by(segment, tmp_path):
    os.mkfifo(tmp_path / "x-000001.bca")
    (tmp_path / "x-000002.bca").mkdir()
    (tmp_path / "x-000003.bca").write_bytes(segment.read_bytes())
    events = list(bookcast.replay(tmp_path))
    assert ["not a file" in event.message for event in events if isinstance(event, Notice)] == [True, True]
    assert any(isinstance(event, Trade) for event in events)


def test_a_recorder_goes_on_after_a_malformed_segment(segment, world, tmp_path):
    blocks = blocks_of(segment)
    blocks[0][0][1]["bookmarks"] = 5
    write(tmp_path / "x-000001.bca", blocks)
    world.handler("h", world.venue("AB"))
    start_recorder(world, tmp_path, "h")
    world.run(1)
    stop_recorder(world)
    books = [event for event in bookcast.replay(tmp_path / "x-000002.bca") if isinstance(event, Book)]
    assert books[-1].state == "live"
