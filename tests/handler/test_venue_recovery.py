"""Faults that users of other market-data systems have reported, at the venue's end."""

import json
from dataclasses import replace

import pytest

from bookcast_handler.venue import Update
from bookcast_handler.websocket.recovery import SIDE_LEVELS_MAX
from bookcast_handler.websocket.venues import VENUES
from bookcast_ops.standin.websocket.exchange import Reply
from support.venue_rig import Rig, decimals

every_venue = pytest.mark.parametrize("venue", VENUES)


def started(venue, **options):
    rig = Rig(venue, **options).until_live().run(3)
    return rig, *rig.symbols[:2]


def shallow_snapshots():
    rig = Rig("binance", ["A"], checked=False)
    rig.tamper_query = lambda query: query | {"limit": "20"}
    return rig.until_live()


@pytest.mark.parametrize("side", ["bids", "asks"])
def test_a_snapshot_is_refetched_before_the_price_leaves_its_range(side):
    rig = shallow_snapshots()
    for index in range(20):
        rig.update("A", **{side: [(f"{1000 - index if side == 'bids' else 1002 + index}.0", "0")]})
        rig.run(0.1)
        assert rig.top("A", 1) == decimals(rig.exchange.products["A"].top(1))
    assert rig.states["A"] == ["stale", "live"]


def test_with_no_refetch_the_book_is_partial_until_one_comes():
    rig = shallow_snapshots()
    rig.tamper_reply = lambda path, reply: Reply(500, "oops")
    for index in range(20):
        assert rig.state("A") == "live"
        rig.update("A", [(f"{1000 - index}.0", "0")])
        rig.run(0.1)
    assert rig.state("A") == "partial"
    rig.tamper_reply = lambda path, reply: reply
    rig.until(lambda: rig.is_current("A"))


@pytest.mark.parametrize("venue", ["binance", "coinbase"])
def test_a_long_walk_with_no_far_deletes_keeps_the_book_bounded(venue):
    rig = Rig(venue, ["A"], checked=False).until_live()
    market, longest = rig.live.market, 0
    market.handle(Update("A", [], [(f"{price}", "0") for price in range(1002, 1032)], 1, 2, 2), 1)
    for step in range(1000):
        bids = [(f"{1001 + 100 * step + tick}", "1") for tick in range(100)]
        market.handle(Update("A", bids, [], 1, step + 3, step + 3), 1)
        longest = max(longest, len(rig.book("A").levels))
    assert SIDE_LEVELS_MAX <= longest <= SIDE_LEVELS_MAX + 1100
    assert rig.top("A", 1)[0] == [(101_000, 1)]
    market.handle(Update("A", [(f"{price}", "0") for price in range(80_000, 101_001)], [], 1, 1003, 1003), 1)
    assert rig.state("A") == "partial"  # the levels that were cut are still at the venue


@pytest.mark.parametrize("venue", ["binance", "binance-usdm", "bybit-spot"])
def test_a_sequence_that_falls_is_a_resync(venue):
    rig = Rig(venue, ["A"])
    product = rig.exchange.products["A"]
    product.seq = 26_941_143
    rig.until_live().update("A", [("999.0", "2.0")])
    rig.run(1)
    product.seq = 624_085
    for size in range(3, 60):
        rig.update("A", [("999.0", f"{size}.0")])
        rig.run(0.1)
    assert rig.is_current("A")
    assert rig.counter("gaps") == 1


@pytest.mark.parametrize("venue", ["kraken", "coinbase"])
def test_resent_trades_are_dropped_and_twins_stay(venue):
    rig, symbol, _ = started(venue)
    rig.trade(symbol, count=50)  # alike in price, size and time
    rig.run(0.2).drop_connections()
    rig.run(0.2).until_live().run(2).trade(symbol, count=2)
    assert rig.run(1).tape(symbol) == list(range(1, 53))
    assert rig.counter("duplicate_trades") == 50


@every_venue
@pytest.mark.parametrize("trades_go_on", [True, False])
def test_trades_during_a_disconnect_are_filled_in(venue, trades_go_on):
    rig, symbol, _ = started(venue)
    rig.trade(symbol, count=4)
    rig.run(0.2).drop_connections()
    rig.trade(symbol, count=5)
    rig.run(0.2).until_live()
    if trades_go_on:
        rig.trade(symbol)
    assert rig.run(8).tape(symbol) == list(range(1, 10 + trades_go_on))


@pytest.mark.parametrize("venue", ["binance", "binance-usdm", "kraken", "coinbase", "bybit-linear"])
def test_a_hole_longer_than_what_is_resent_is_filled_from_rest(venue):
    rig, symbol, _ = started(venue)
    rig.trade(symbol)
    rig.run(0.2).drop_connections()
    rig.trade(symbol, count=300)
    assert rig.run(8).tape(symbol) == list(range(1, 302))
    assert rig.counter("filled_trades") >= 200


@every_venue
@pytest.mark.parametrize("history", ["down", "another tape", "paused"])
def test_without_usable_history_the_hole_is_a_gap(venue, history):
    rig, symbol, _ = started(venue)
    rig.trade(symbol, count=4)
    rig.run(0.2).drop_connections()
    rig.trade(symbol, count=205)
    trades = rig.exchange.products[symbol].trades
    if history == "another tape":
        trades[3] = replace(trades[3], side="sell")
    rig.run(0.1)
    if history != "another tape":
        failure = Reply(500, "") if history == "down" else Reply(429, "", 300)
        rig.tamper_reply = lambda path, reply: reply if "depth" in path else failure
    rig.run(3).trade(symbol)
    tape = rig.run(12).tape(symbol)
    assert tape[:5] == [1, 2, 3, 4, "gap"]
    assert tape[-1] == 210


@pytest.mark.parametrize("venue", ["binance", "bybit-spot"])
def test_a_disconnect_before_the_first_trade_is_a_gap(venue):
    rig, symbol, _ = started(venue)
    rig.drop_connections()
    rig.trade(symbol, count=2)
    rig.run(6).trade(symbol)
    assert rig.run(1).tape(symbol) == ["gap", 3]


@every_venue
def test_depth_that_stops_while_trades_go_on_is_resubscribed(venue):
    rig = Rig(venue, checked=False).until_live().run(3)
    stopped, busy, quiet = rig.symbols
    for peer in rig.exchange.peers:
        peer.topics.pop(("book", stopped), None)
    for step in range(20):
        rig.update(stopped, [(f"{1002 + step}.0", "1.0")], [(f"{1002 + step}.0", "0")])
        rig.trade(stopped, f"{1003 + step}.0", moves_book=False)
        rig.trade(busy)
        rig.run(0.5)
    assert rig.states[stopped] == ["stale", "live", "stale", "live"]
    assert rig.is_current(stopped)
    assert rig.states[busy][-2:] == rig.states[quiet][-2:] == ["stale", "live"]
    assert rig.counter("stalled_books") == rig.counter("resubscriptions") == 1


def test_a_hidden_trade_in_a_quiet_book_leaves_it_live():
    rig, symbol, _ = started("kraken")
    rig.trade(symbol, "1001.0", moves_book=False)
    assert rig.run(30).states[symbol] == ["stale", "live"]


@every_venue
@pytest.mark.parametrize("garbage", ["<html>502</html>", "", '{"a":', "[" * 5000])
def test_an_unreadable_frame_resyncs_what_it_may_have_touched(venue, garbage, caplog):
    rig, symbol, _ = started(venue)
    rig.tamper = lambda frame: [garbage if "999.0" in frame else frame]
    rig.update(symbol, [("999.0", "7.0")])
    assert rig.run(0.05).state(symbol) == "stale" or rig.counter("recoveries")
    rig.tamper = lambda frame: [frame]
    rig.until(lambda: all(map(rig.is_current, rig.symbols)))
    assert rig.counter("unreadable") == 1
    assert "cannot read a message" in caplog.text


@pytest.mark.parametrize("venue", ["binance", "bybit-spot"])
def test_a_bad_number_touches_only_its_symbol(venue):
    rig, symbol, other = started(venue)
    rig.tamper = lambda frame: [frame.replace('"7.0"', '"NaN"')]
    rig.update(symbol, [("999.0", "7.0")])
    rig.run(0.05).tamper = lambda frame: [frame]
    rig.until(lambda: rig.is_current(symbol))
    assert (rig.counter("unreadable"), rig.counter("recoveries")) == (1, 1)
    assert rig.states[other] == ["stale", "live"]


@pytest.mark.parametrize(
    "page", [Reply(200, "<html>Sorry</html>"), Reply(200, json.dumps({"code": -1})), Reply(502, "")]
)
def test_an_error_page_in_place_of_a_snapshot_is_retried(page, caplog):
    rig = Rig("binance", ["A"])
    rig.tamper_reply = lambda path, reply: page if "depth" in path else reply
    assert rig.run(20).states["A"] == ["stale"]
    assert 3 <= rig.counter("unreadable") + rig.counter("rest_failures") <= 9
    assert "cannot read" in caplog.text or "HTTP 502" in caplog.text
    rig.tamper_reply = lambda path, reply: reply
    rig.until(lambda: rig.is_current("A"))
