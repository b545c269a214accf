"""Capture files and symbol maps, as people really save them."""

import gzip
import json
import random

import pytest

from bookcast import Trade
from bookcast_handler.files.capture import Capture, CaptureError
from bookcast_handler.files.capture_replay import Replay
from bookcast_handler.publish.symbol_map import read_symbol_map
from support.frames import depth, kraken, snapshot, trade
from support.recordings import play, write_capture

LINES = [{"capture": 1, "venue": "binance", "symbols": ["X"]}, snapshot(1), depth(2, 2, [("5", "1")]), trade(1)]
TEXT = "".join(json.dumps(line) + "\n" for line in LINES)


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode()),
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        ("\n" + TEXT.replace("\n", "\n \n")).encode(),
        TEXT.rstrip().encode(),
        TEXT.replace('"binance", "symbols": ["X"]', '"Binance", "symbols": ["x"], "new": 1').encode(),
        (TEXT + '{"ts_recv": 2, "kind": "a later kind", "data": {}}\n').encode(),
    ],
)
def test_every_way_of_saving_a_capture_gives_the_same_result(tmp_path, content):
    (tmp_path / "capture").write_bytes(content)
    application, _ = play(tmp_path / "capture")
    assert application.books["binance:X"].bids == [(5, 1), (1, 1)] and len(application.of(Trade)) == 1


@pytest.mark.parametrize("content", [TEXT.encode()[:-20], gzip.compress(TEXT.encode(), 0)[:-28]])
def test_a_truncated_capture_plays_up_to_the_cut_and_says_so_once(tmp_path, caplog, content):
    (tmp_path / "capture").write_bytes(content)
    application, _ = play(tmp_path / "capture")
    assert application.books["binance:X"].bids == [(5, 1), (1, 1)]
    [error] = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "is truncated" in error


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b"price,size\n1,2\n", "is not a capture"),
        (TEXT.encode("utf-16"), "must be UTF-8"),
        (b'{"capture":3,"venue":"binance"}\n', "capture format 3"),
        (b'{"capture":1,"venue":"binanse"}\n', "did you mean binance"),
    ],
)
def test_a_file_that_cannot_be_played_names_the_cause(tmp_path, content, cause):
    (tmp_path / "capture").write_bytes(content)
    with pytest.raises(CaptureError, match=cause):
        Replay(Capture(tmp_path / "capture"))


@pytest.mark.parametrize("venue", ["binance", "binance-usdm", "kraken"])
def test_fuzzed_frames_never_stop_the_handler(tmp_path, venue):
    rng = random.Random(1)
    seeds = [snapshot(1), depth(2, 2, [("5", "1")], pu=1), trade(1)]
    seeds += [kraken(kind, [(1, 1)], [(1, 1)], second=1) for kind in ("snapshot", "update")]
    junk = ['""', "null", "-1", "1e999", '"NaN"', "[]", "{}", "9" * 30, '"-5"', "[" * 2000, "1e-70", "true"]
    lines = []
    for _ in range(3000):
        line = dict(rng.choice(seeds))
        words = line["data"].split(" ")
        at = rng.randrange(len(words))
        if rng.random() < 0.6:
            words[at] = rng.choice(junk) + words[at][len(words[at].rstrip(",]}")) :]
        lines.append(line | {"data": " ".join(words)})
    header = {"capture": 1, "venue": venue, "symbols": ["X"]}
    _, source = play(write_capture(tmp_path / "capture", [header, *lines]))
    assert source.market.counters.unreadable > 100


@pytest.mark.parametrize(
    "text",
    [
        "XBT/USD, binance:BTCUSDT\n",
        '\ufeff# the spare vendor\r\n\r\n"xbt/usd";"binance:BTCUSDT";\r\n',
        "  XBT/USD\tbinance:BTCUSDT",
        "XBT/USD = binance:BTCUSDT\nXBT/USD binance:BTCUSDT\n",
    ],
)
def test_every_way_of_saving_a_symbol_map_gives_the_same_result(tmp_path, text):
    (tmp_path / "map").write_bytes(text.encode())
    assert read_symbol_map(tmp_path / "map") == {"xbt/usd": "binance:BTCUSDT"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A,x:A\nB,BTC", "line 2: expected"),
        ("A,x:A\na,x:B", "a is mapped twice"),
        ("A,x:A\nB,X:a", "X:a is mapped twice"),
    ],
)
def test_a_bad_symbol_map_names_the_line(tmp_path, text, cause):
    (tmp_path / "map").write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_symbol_map(tmp_path / "map")
