"""The handler's short cuts give what the long way round would."""

import json

from hypothesis import given
from hypothesis import strategies as st

from bookcast_core.book.numbers import ASK, BID
from bookcast_core.feed import Feed
from bookcast_core.freshness import FAR_FUTURE, SECOND
from bookcast_handler.publish.node import Handler
from bookcast_handler.publish.publication import Publication
from bookcast_handler.venue import Snapshot, Update
from bookcast_handler.websocket.market import Market
from bookcast_handler.websocket.venues.binance import BinanceSpot
from simulator.network import Host, Listener

PRICES = st.sampled_from(["7", "8", "8.5", "9", "10", "10.25", "11", "12", "13"])
LEVELS = st.lists(st.tuples(PRICES, st.sampled_from(["0", "0", "1", "0.5"])), max_size=3)


@given(st.lists(st.tuples(LEVELS, LEVELS, st.sampled_from(["nothing", "sort", "digest"])), max_size=30))
def test_a_book_is_partial_just_when_a_side_has_nothing_within_its_snapshot(steps):
    market = Market("x", BinanceSpot.sequencing, Publication(Feed("x", "live", "e", 0, 1 << 20)), open_ended=True)
    snapshot = Snapshot("A", [("10", "1"), ("9", "1")], [("11", "1"), ("12", "1")], last=0, bounded=True)
    market.handle(snapshot, 1)
    book, truth = market.symbols["a"].writer.book, [dict(snapshot.bids), dict(snapshot.asks)]
    for number, (bids, asks, meanwhile) in enumerate(steps, 1):
        market.handle(Update("A", bids, asks, 1, number, number), 1)
        truth = [truth[BID] | dict(bids), truth[ASK] | dict(asks)]
        held = [{float(price): float(size) for price, size in side.items() if size != "0"} for side in truth]
        within = max(held[BID], default=0) >= 9 and min(held[ASK], default=99) <= 12
        assert book.fields["state"] == ("live" if within else "partial")
        if meanwhile == "digest":
            book.levels.digest()
        elif meanwhile == "sort":
            assert [dict(map(book.scale.level, *side)) for side in book.levels.sides()] == held


def test_a_binance_frame_reads_the_same_however_it_is_laid_out():
    data = {"e": "depthUpdate", "E": 1, "s": "A", "U": 2, "u": 3, "b": [["1.0", "2"]], "a": []}
    frames = [data, {"stream": "a@depth", "data": data}, {"data": dict(reversed(data.items())), "stream": "a@depth"}]
    for frame in frames:
        assert BinanceSpot().frame(json.dumps(frame)) == [Update("A", [("1.0", "2")], [], 1_000_000, 2, 3)]
    assert BinanceSpot().frame(json.dumps({"stream": "a@depth5", "data": data})) == []


def test_a_source_that_waits_for_missing_input_holds_the_proof_back_while_the_handler_sleeps(world):
    class Waiting:
        name, kind = "x", "live"

        def start(self, publication, now_ns):
            publication.waiting_since_ns = now_ns

        def step(self, now_ns):
            return FAR_FUTURE

    host = Host(world, "h")
    handler, started_ns = Handler(host, Listener(host), Waiting(), "e"), host.now_ns()
    world.run(1)
    assert handler.turn() > host.now_ns() > started_ns + SECOND // 2
    assert handler.feed.as_of_ns == started_ns
