"""Real recordings with frames removed, repeated and swapped."""

import json
import random

import pytest

from bookcast import Book, Trade, TradeGap
from support import recordings


def is_data(line):
    return line.get("kind") == "frame" and any(word in line["data"] for word in ("depthUpdate", 'rade"', '"checksum"'))


def damage(lines, rng, chosen):
    lines = list(lines)
    for _ in range(rng.randint(1, 3)):
        places = [index for index, line in enumerate(lines) if is_data(line) and chosen(line)]
        at = rng.randrange(len(places))
        here, there = places[at], places[min(at + rng.choice((1, 1, 2, 20)), len(places) - 1)]
        match rng.choice(("remove", "repeat", "swap")):
            case "remove":
                del lines[here]
            case "repeat":
                lines.insert(there, lines[here])
            case "swap":
                lines[here], lines[there] = lines[there], lines[here]
    return lines


def pictures(application, depth):
    """What each instrument showed as current, and when."""
    return [
        (book.instrument, book.ts_event, book.bids[:depth], book.asks[:depth])
        for book in application.of(Book)
        if book.state != "stale"
    ]


@pytest.mark.parametrize("name", recordings.SMALL)
def test_no_live_book_is_wrong_and_other_symbols_carry_on(captures, tmp_path, name):
    lines, depth = recordings.read_lines(captures, name), 10 if "kraken" in name else 20
    clean, _ = recordings.play(captures / f"{name}.jsonl.gz", depth=depth)
    # A trade restamps a book, so compare only the levels, in the order in which the venue had them.
    truth = {}
    for instrument, _, *levels in pictures(clean, depth):
        truth.setdefault(instrument, []).append(levels)
    victim = max(truth, key=lambda instrument: len(truth[instrument]))
    symbol = json.dumps(victim.partition(":")[2])
    went_stale = 0
    for seed in range(12):
        path = recordings.write_capture(
            tmp_path / "damaged", damage(lines, random.Random(seed), lambda line: symbol in line["data"])
        )
        application, _ = recordings.play(path, depth=depth)
        positions = dict.fromkeys(truth, 0)
        for instrument, _, *levels in pictures(application, depth):
            assert levels in truth[instrument][positions[instrument] :], f"seed {seed}: a wrong or an old book"
            positions[instrument] = truth[instrument].index(levels, positions[instrument])
        for instrument, book in application.books.items():
            trades, clean_trades = application.of(Trade, instrument), clean.of(Trade, instrument)
            if instrument != victim:
                assert recordings.summary(book, trades) == recordings.summary(clean.books[instrument], clean_trades)
            ids = [int(each.id) for each in trades]
            assert ids == sorted(set(ids))
            assert not ids or len(ids) == ids[-1] - ids[0] + 1 or application.of(TradeGap, instrument)
        went_stale += any(
            "checksum" in (book.reason or "") or "missing" in (book.reason or "") for book in application.of(Book)
        )
    assert went_stale


def test_live_equals_replay_whatever_the_batching(captures, monkeypatch):
    def transcript():
        application, _ = recordings.play(captures / "binance-usdm/four-pairs.jsonl.gz", depth=5)
        events = [each for each in application.of(Book | Trade) if each.instrument == "binance-usdm:SUSHIUSDT"]
        return [
            each if isinstance(each, Trade) else (each.seq, each.ts_event, each.ts_recv, each.bids) for each in events
        ]

    large = transcript()
    monkeypatch.setattr("bookcast_handler.files.capture_replay._ENTRIES_PER_TURN", 1)
    assert transcript() == large and len(large) > 300
