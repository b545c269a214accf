"""One bad value from a venue, or one bug in an adapter, ends only the instrument that it was for."""

import json
from dataclasses import replace

import pytest

from bookcast_core.protocol.records import EventRecord
from bookcast_core.protocol.replies import REPLIES
from bookcast_core.protocol.wire import unpack_one
from bookcast_handler.venue import Garbled, Interruption, Print, Update
from bookcast_handler.websocket.venues.binance import BinanceSpot
from bookcast_handler.websocket.venues.coinbase import Coinbase
from bookcast_handler.websocket.venues.kraken import Kraken
from support.venue_rig import Rig


def rig_with(spoil):
    """Its adapter passes each of symbol A's messages through `spoil`, for one trade and one update."""
    spoiling = []

    class Faulty(BinanceSpot):
        def frame(self, data):
            return [
                spoil(each) if spoiling and getattr(each, "symbol", "") == "A" else each for each in super().frame(data)
            ]

    rig = Rig("binance", ["A", "B"], adapter=Faulty, checked=False).until_live()
    rig.tamper_reply = lambda path, reply: (500, "", None) if "rade" in path else reply
    for spoiled in (False, True, False):
        spoiling[:] = [True] * spoiled
        for symbol in rig.symbols:
            rig.trade(symbol)
        rig.run(0.05)
        rig.reason = rig.book("A").fields["reason"] if spoiled else getattr(rig, "reason", None)
    rig.run(12)
    for symbol in rig.symbols:
        assert rig.is_current(symbol) and unpack_one(rig.book(symbol).snapshot())
        for event in rig.events(symbol):
            assert isinstance(REPLIES.read(event), EventRecord)
    return rig


@pytest.mark.parametrize(
    "change",
    [
        {"id": "x" * 1001},
        {"id": "\ud800"},
        {"id": None},
        {"side": "BUY"},
        {"ts_event": 1.5},
        {"ts_event": 1 << 63},
        {"price": 1.5},
        {"size": "-1"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_trade_is_a_gap_on_its_own_tape(change):
    rig = rig_with(lambda message: replace(message, **change) if isinstance(message, Print) else message)
    assert (rig.tape("A"), rig.tape("B")) == ([1, "gap", 3], [1, 2, 3])
    assert rig.states["A"] == rig.states["B"] == ["stale", "live"]
    assert (rig.counter("unreadable"), rig.counter("internal_errors")) == (1, 0)


@pytest.mark.parametrize(
    ("change", "counter", "reason"),
    [
        ({"ts_event": -1}, "unreadable", "a time is whole nanoseconds"),
        ({"bids": [("1", "1")] * 250_001}, "unreadable", "250,000 levels"),
        ({"bids": [("\ud800", "1")]}, "unreadable", "not a decimal number"),
        ({"bids": [(1.5, "1")]}, "internal_errors", "internal error (AttributeError)"),
        ({"verify": lambda book: 1 / 0}, "internal_errors", "internal error (ZeroDivisionError)"),
    ],
)
def test_a_bad_update_or_a_bug_rebuilds_its_own_book(change, counter, reason, caplog):
    rig = rig_with(lambda message: replace(message, **change) if isinstance(message, Update) else message)
    assert reason in rig.reason and rig.states["B"] == ["stale", "live"] and rig.tape("B") == [1, 2, 3]
    assert rig.counter(counter) == rig.counter("unreadable") + rig.counter("internal_errors") == 1
    assert ("Traceback" in caplog.text) == (counter == "internal_errors")


def test_a_reason_that_is_not_utf8_is_escaped():
    rig = rig_with(lambda message: Interruption("A", "caf\udce9") if isinstance(message, Update) else message)
    assert rig.reason == "handler: caf\\udce9"


def test_an_adapter_that_raises_has_its_connections_books_rebuilt(caplog):
    rig = rig_with(lambda message: {}["missing"])
    assert "internal error (KeyError)" in rig.reason and rig.counter("internal_errors") == 2
    assert "Traceback" in caplog.text and rig.counter("reconnects") == 0


WHEN = "2026-01-05T14:30:00Z"
KRAKEN_BOOK = {"checksum": 1, "bids": [{"price": 1, "qty": 1}], "timestamp": WHEN}
KRAKEN_TRADE = {"side": "buy", "price": 1, "qty": 1, "trade_id": 1, "timestamp": WHEN}
COINBASE_TRADE = {"trade_id": "1", "price": "1", "size": "1", "time": WHEN, "side": "BUY"}


@pytest.mark.parametrize(
    ("adapter", "channel", "item", "change"),
    [
        (Kraken, "book", KRAKEN_BOOK, {"bids": [{"price": None}]}),
        (Kraken, "trade", KRAKEN_TRADE, {"timestamp": "9999-01-01T00:00:00Z"}),
        (Coinbase, "l2_data", {"type": "update", "updates": []}, {"updates": [{"side": "middle"}]}),
        (Coinbase, "market_trades", COINBASE_TRADE, {"trade_id": "x"}),
    ],
)
def test_a_bad_item_in_a_frame_spares_the_other_symbols(adapter, channel, item, change):
    field = "symbol" if adapter is Kraken else "product_id"
    items = [item | {field: "GOOD"}, item | {field: "BAD"} | change]
    wrapped = [{"trades": items}] if channel == "market_trades" else items
    frame = {"channel": channel, "type": "update", "sequence_num": 0, "data": items, "events": wrapped}
    *_, good, bad = adapter().frame(json.dumps(frame))
    assert (good.symbol, type(good)) == ("GOOD", Print if "trade" in channel else Update)
    assert (bad.symbol, type(bad), bad.books) == ("BAD", Garbled, "trade" not in channel)
