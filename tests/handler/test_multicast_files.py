"""Replay of packet captures and ITCH files."""

import gzip
import random
import struct
from collections import Counter
from datetime import date

import dpkt
import pytest

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.transport.address import Address
from bookcast_handler.files.capture import CaptureError
from bookcast_handler.files.packet_replay import PacketReplay
from bookcast_handler.files.packets import PacketFile
from bookcast_handler.multicast.protocol import framed
from bookcast_handler.multicast.services import RecoveryTimeouts
from bookcast_ops.standin.multicast.exchange import LineFaults
from support.multicast_rig import NOON, SYMBOLS, Rig, Trunk
from support.packet_files import write
from support.realtime import bookcast


def replay(path, day=None, **options):
    source = PacketReplay(PacketFile(path, day), (), RecoveryTimeouts(), None, **options)
    trunk = Trunk(source)
    while not source.ended:
        source.step(0)
        trunk.take()
    return trunk, source.status()


def record(venue, **options):
    """A live run, and all that its sockets received."""
    rig, seen = Rig(venue, **options), []
    read = rig.read
    rig.read = lambda: (arrivals := read(), seen.extend(arrivals.datagrams))[0]
    rig.run(0.3)
    rig.settle(1.2)
    return rig, seen


def itch_file(path, skip=0):
    rig, seen = record("nasdaq")
    packets = [packet for _, line, packet in seen if line == 0]
    messages = [each for packet in packets for each in rig.protocol.messages(packet, rig.protocol.header(packet)[2])]
    data = b"".join(framed(message, "big") for message in [*messages[skip:], b""])
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return rig


@pytest.mark.parametrize("venue", ["iex", "nasdaq"])
@pytest.mark.parametrize(
    ("name", "writer"), [("a.pcap", dpkt.pcap.Writer), ("A.PCAPNG", dpkt.pcapng.Writer), ("a.gz", dpkt.pcapng.Writer)]
)
def test_replay_equals_live(tmp_path, venue, name, writer):
    rig, seen = record(venue, faults=LineFaults(0.2, 0.2, 0.1))
    trunk, status = replay(write(tmp_path / name, seen, writer))
    for symbol in SYMBOLS:
        assert trunk.pictures[symbol][-50:] == rig.trunk.pictures[symbol][-50:]
        assert trunk.trades(symbol) == rig.tape(symbol)
        assert trunk.phases(symbol) == [*rig.trunk.phases(symbol), "closed"]
    assert (status["gaps"], status["bad_packets"], status["alerts"]) == (0, 0, [])
    assert status["retransmitted"] == rig.counters.retransmitted > 0


def test_a_capture_with_a_hole_leaves_books_stale_and_the_tape_marked(tmp_path):
    _, seen = record("iex")
    holed = [each for each in seen if not 100 * MS < each[0] - NOON < 110 * MS or each[1] == 1]
    path = write(tmp_path / "a.pcap", holed)
    assert replay(path)[0].states() == {"live"}
    trunk, status = replay(path, lines=[Address("239.255.0.1", 9000)])
    assert (trunk.states(), status["gaps"], len(trunk.of(kinds.GAP, "AAA"))) == ({"stale"}, 1, 1)


def test_a_replay_keeps_to_its_speed(tmp_path):
    _, seen = record("iex")
    source = PacketReplay(PacketFile(write(tmp_path / "a.pcap", seen)), (), RecoveryTimeouts(), 2, SECOND)
    Trunk(source)
    now = 0
    while not source.ended:
        last, now = now, max(now, source.step(now))
    assert last == SECOND + (seen[-1][0] - NOON) // 2


@pytest.mark.parametrize(
    ("name", "day"),
    [
        ("11152023.NASDAQ_ITCH50.gz", None),
        ("s111523-v50.txt", None),
        ("20231115.itch", None),
        ("day", date(2023, 11, 15)),
    ],
)
def test_an_itch_file_plays_on_its_own_day(tmp_path, name, day):
    rig = itch_file(tmp_path / name)
    trunk, status = replay(tmp_path / name, day)
    assert trunk.pictures["AAA"][-99:] == rig.market.pictures["AAA"][-99:]
    assert trunk.trades("AAA") == rig.tape("AAA")
    assert trunk.books["AAA"].ts_event == rig.trunk.books["AAA"].ts_event > NOON
    assert status["alerts"] == []


def test_an_itch_file_that_starts_within_the_day_has_no_live_book(tmp_path):
    itch_file(tmp_path / "part", skip=100)
    trunk, status = replay(tmp_path / "part")
    assert trunk.trades("AAA")
    assert not any(trunk.pictures.values())
    assert "books stay stale" in status["alerts"][0]


@pytest.mark.parametrize("name", ["a.pcap", "a.pcapng", "a.pcap.gz", "a.itch"])
def test_a_damaged_file_gives_what_came_before_and_names_the_fault(tmp_path, name):
    path, draw = tmp_path / name, random.Random(1)
    writer = dpkt.pcapng.Writer if "pcapng" in name else dpkt.pcap.Writer
    itch_file(path) if "itch" in name else write(path, record("iex")[1][:60], writer)
    whole = path.read_bytes()
    path.write_bytes(whole[:-7])
    _, status = replay(path)
    assert status["updates"] > 20
    assert "is truncated" in status["alerts"][0]
    for _ in range(25):
        data = bytearray(whole[:3000])
        for _ in range(4):
            data[draw.randrange(len(data))] = draw.randrange(256)
        path.write_bytes(data)
        try:
            replay(path)
        except CaptureError as error:
            assert name in str(error)


def test_the_wrong_file_or_option_is_named(tmp_path):
    tops = struct.pack("<BBH36x", 1, 0, 0x8003)
    (tmp_path / "notes").write_text("notes")
    with pytest.raises(CaptureError, match="TOPS, not DEEP"):
        PacketFile(write(tmp_path / "tops.pcap", [(NOON, 0, tops)]))
    with pytest.raises(CaptureError, match="not a pcap, pcapng or ITCH"):
        PacketFile(tmp_path / "notes")
    path = write(tmp_path / "a.pcap", record("iex")[1][:5])
    assert "is a capture of iex, not of nasdaq" in bookcast("handler", "NASDAQ", "--replay", path).stderr
    assert "--line is for the multicast venues" in bookcast("handler", "sim", "--line", "127.0.0.1:0").stderr


def test_every_real_packet_decodes(captures):
    totals = Counter()
    for path in [*captures.glob("nasdaq/*.pcap"), *captures.glob("iex/*.pcap")]:
        file = PacketFile(path)
        trunk, status = replay(path)
        assert file.protocol.venue == path.parent.name
        assert status["updates"] == sum(file.protocol.header(packet.payload)[2] for packet in file), path
        assert (status["bad_packets"], status["unreadable"]) == (0, 0), path
        assert "live" not in trunk.states()  # none starts with its session
        totals[file.protocol.venue] += status["updates"]
        for symbol in trunk.books:
            for event in trunk.events[symbol]:
                if event[0] in (kinds.TRADE, kinds.PHASE) and event[7] != "closed":
                    assert 0 <= event[6] - event[5] < 5 * MS, path  # the venue's time, against the capture's
        if path.stem in ("NonCrossTrade", "StockTradingAction"):
            assert status["trades"] == status["updates"] or "paused" in trunk.phases("ZVZZT")
    assert totals["nasdaq"] > 100
    assert totals["iex"] == 2
