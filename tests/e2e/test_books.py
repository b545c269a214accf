"""Books and joins, from a venue's frames to the SDK."""

from decimal import Decimal as D

import pytest

from bookcast import Book, Trade, TradeGap
from support.frames import depth, frame, kraken, snapshot, trade
from support.recordings import play, write_capture


@pytest.fixture
def run(tmp_path):
    def run(*lines, venue="binance", symbols=("X",)):
        header = {"capture": 1, "venue": venue, "symbols": symbols}
        application, _ = play(write_capture(tmp_path / "capture.jsonl", [header, *lines]))
        application.book = application.books[f"{venue}:X"]
        return application

    return run


def test_a_zero_size_in_a_snapshot_is_no_level(run):
    book = run(snapshot(1, [("101", "0.000"), ("100", "2")], [("100.5", "1")])).book
    assert (book.state, book.bids, book.asks) == ("live", [(100, 2)], [(D("100.5"), 1)])


def test_one_price_is_one_level_in_numeric_order(run):
    prices = ["8442.65", "7.08", "10.0", "0.55000", "0.55005"]
    adds = depth(2, 2, [(price, "1") for price in prices])
    book = run(snapshot(1, [("0.1", "1")]), adds, depth(3, 3, [("8442.65000000", "0")])).book
    assert [price for price, _ in book.bids] == [10, D("7.08"), D("0.55005"), D("0.55"), D("0.1")]


def test_finer_and_larger_numbers_arrive_exactly(run):
    price, size = "100.0000000000001", "26000000000000.12345678"
    application = run(
        snapshot(1, [("99.99", "1.5"), ("-0.01", "1"), ("0", "2")], [("9999999997", "1")]),
        depth(2, 2, [(price, size)]),
        trade(1, price, size),
        depth(3, 3, [("99.99", "2.5")]),
    )
    assert application.book.bids == [(D(price), D(size)), (D("99.99"), D("2.5")), (0, 2), (D("-0.01"), 1)]
    assert application.book.mid == D("5000000048.50000000000005")
    assert [(each.price, each.size) for each in application.of(Trade)] == [(D(price), D(size))]
    assert (application.book.last_price, application.book.volume) == (D(price), D(size))


def test_a_level_pushed_past_the_venues_depth_does_not_come_back(run):
    application = run(
        frame(method="subscribe", success=True, result={"channel": "book", "depth": 3, "symbol": "X"}),
        kraken("snapshot", [(1, 1), (2, 1), (3, 1)], [(1, 1), (2, 1), (3, 1)]),
        kraken("update", [(1.5, 1)], [(1, 1), (1.5, 1), (2, 1)]),
        kraken("update", [(2, 0), (4, 1)], [(1, 1), (1.5, 1), (4, 1)]),
        kraken("update", [(1.5, 0), (5, 1)], [(1, 1), (4, 1), (5, 1)]),
        venue="kraken",
    )
    assert (application.book.state, application.book.asks) == ("live", [(1, 1), (4, 1), (5, 1)])


BUFFERED = [depth(seq, seq, [(str(seq), "1")]) for seq in (11, 12, 13)]


def test_updates_that_arrive_during_the_fetch_join_the_snapshot(run):
    live = [book for book in run(*BUFFERED, snapshot(10)).of(Book) if book.state == "live"]
    assert live[0].bids == [(13, 1), (12, 1), (11, 1), (1, 1)]


def test_a_snapshot_older_than_the_buffer_restarts_recovery(run):
    application = run(*BUFFERED, snapshot(8), depth(14, 14))
    assert {book.state for book in application.of(Book)} == {"stale"}
    assert "older than its stream" in application.book.reason
    assert run(*BUFFERED, snapshot(8), depth(14, 14), snapshot(12)).book.bids == [(13, 1), (1, 1)]


@pytest.mark.parametrize(
    ("venue", "update", "state"),
    [
        ("binance", depth(98, 103), "live"),
        ("binance", depth(101, 103), "live"),
        ("binance", depth(102, 103), "stale"),
        ("binance-usdm", depth(98, 103, pu=95), "live"),
        ("binance-usdm", depth(105, 107, pu=100), "live"),
        ("binance-usdm", depth(105, 107, pu=101), "stale"),
    ],
)
@pytest.mark.parametrize("buffered", [False, True])
def test_an_update_may_straddle_the_snapshot_or_follow_it(run, venue, update, state, buffered):
    lines = [update, snapshot(100)] if buffered else [snapshot(100), update]
    assert run(*lines, venue=venue).book.state == state


def test_only_the_symbol_that_fails_its_checksum_goes_stale(run):
    ten = [(price, 1) for price in range(1, 11)]
    application = run(
        kraken("snapshot", ten[:2], ten[:2], "TWO"),
        kraken("snapshot", ten, ten, "X"),
        kraken("snapshot", ten, ten, "FINE"),
        kraken("update", [(1, 2)], [(1, 3), *ten[1:]], "X"),
        kraken("update", [(1, 2)], [(1, 2), *ten[1:]], "FINE"),
        venue="kraken",
        symbols=["TWO", "X", "FINE"],
    )
    assert application.states() == {"kraken:TWO": "live", "kraken:X": "stale", "kraken:FINE": "live"}
    assert "checksum" in application.book.reason and application.book.last_live.asks[0] == (1, 1)


@pytest.mark.parametrize("spec", [{}, {"depth": 2}, {"interval": 0.5}, {"every_update": True}])
def test_a_level_corrupted_in_the_client_is_caught_and_rebuilt(world, venue, spec):
    application = world.application("c", "r")
    application.subscribe("x:*", **spec)
    world.run(0.5)
    application.engine.receiver.tracked["x:a"].replica.levels.pending[0] = 12345
    world.run_until(lambda: "digest_mismatch" in application.notices(), 3)
    venue.update("A", [("98", "1")])
    world.run(0.6)
    assert application.is_current(venue) and application.notices() == ["connected", "digest_mismatch"]


def test_a_level_corrupted_in_the_relay_is_caught_and_rebuilt(world, venue):
    feeds = world.hosts["r"].node.feeds
    feeds.slots["x"].serving.feed.instruments[0].book.levels.pending[0] = 12345
    world.run(2.2)
    application = world.application("c", "r")
    application.subscribe("x:*")
    world.run(0.1)
    assert application.is_current(venue) and feeds.counters.out_of_step == 1


@pytest.mark.parametrize("hop", [("h", "r"), ("r", "c")])
def test_the_next_heartbeat_reveals_a_lost_last_update(world, venue, hop):
    application = world.application("c", "r")
    application.subscribe("x:*")
    world.run(0.5)
    world.route(*hop).tamper = lambda message: []
    venue.update("A", [("99", "1")])
    world.run(0.01)
    world.route(*hop).tamper = None
    assert not application.is_current(venue)
    world.run_until(lambda: application.is_current(venue), 1)


def test_a_kraken_update_that_comes_again_does_not_take_the_book_back(run):
    start = kraken("snapshot", [(1, 1)], [(1, 1)], second=1)
    two, three = (kraken("update", [(1, size)], [(1, size)], second=size) for size in (2, 3))
    assert run(start, two, three, two, start, venue="kraken").book.asks == [(1, 3)]
    assert run(start, three, two, venue="kraken").book.state == "stale"


def test_a_book_is_partial_while_its_best_price_is_beyond_the_snapshot(run):
    lines = [snapshot(1, [("10", "1"), ("9", "1")]), depth(2, 2, [("10", "0"), ("9", "0"), ("8", "1")])]
    book = run(*lines).book
    assert (book.state, book.bids) == ("partial", [(8, 1)])
    assert run(*lines, depth(3, 3, [("9", "4")])).book.state == "live"


def test_repeated_trades_are_dropped_and_a_hole_is_a_gap(run):
    application = run(snapshot(1), *map(trade, (1, 2, 2, 1, 5, 4, 6)), trade(1, time=2))
    tape = [
        (each.after_id, each.before_id) if isinstance(each, TradeGap) else each.id
        for each in application.of(Trade | TradeGap)
    ]
    assert tape == ["1", "2", ("2", "5"), "5", "6", ("6", "1"), "1"]


def test_a_reconnect_is_stale_until_the_next_snapshot(run):
    opened = {"ts_recv": 1, "kind": "open"}
    lines = [opened, snapshot(1), depth(2, 2), opened, depth(3, 3)]
    assert run(*lines).book.state == "stale"
    assert run(*lines, snapshot(2)).book.state == "live"
