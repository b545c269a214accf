"""What DEEP and ITCH messages mean, and what damaged ones do."""

import random
import struct
from contextlib import suppress

import pytest

from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_handler.multicast.feeds import FEEDS
from bookcast_handler.multicast.protocol import framed
from support.multicast_rig import NOON, SYMBOLS, Rig

BID, ASK = False, True
X, Y = b"X       ", b"Y       "


def deep(kind, flags, *numbers, symbol=X):
    return struct.pack(f"<cBq8s{'Iqq'[: len(numbers)]}", kind, flags, NOON, symbol, *numbers)


def itch(kind, layout, *fields, locate=1):
    return struct.pack(f">cHQ{layout}", kind, locate, 12 * 3600 * SECOND, *fields)


def add(reference, side, shares, price, symbol=X, locate=1):
    return itch(b"A", "QcI8sI", reference, side, shares, symbol, price, locate=locate)


def play(venue, *messages):
    rig = Rig(venue, retransmit=False, snapshots=False)
    for number, message in enumerate(messages, 1):
        rig.deliver(number, message)
    return rig.trunk


def test_a_deep_book_changes_only_when_the_event_ends_though_a_trade_comes_within_it():
    start = deep(b"8", 1, 100, 10_000), deep(b"8", 0, 0, 10_000), deep(b"T", 0, 100, 10_000, 7)
    assert play("iex", *start).pictures["X"] == [{(BID, 10_000): 100}]
    trunk = play("iex", *start, deep(b"5", 1, 50, 10_000) + b"a later field")
    assert trunk.pictures["X"] == [{(BID, 10_000): 100}, {(ASK, 10_000): 50}]
    assert trunk.trades("X") == [("X", 7, 10_000, 100)]


def test_a_snapshot_cut_inside_an_event_is_not_shown_until_the_event_ends():
    rig = Rig("iex", retransmit=False)
    symbol = b"AAA     "
    rig.market.levels["AAA"] = {(BID, 5): 1}
    rig.exchange.next = 2001
    rig.deliver(2000, deep(b"8", 0, 1, 5, symbol=symbol))
    for _ in range(3):
        rig.wait(10_000_000)
    assert (rig.trunk.levels("BB"), rig.trunk.levels("AAA")) == ({}, None)
    rig.deliver(2001, deep(b"5", 1, 2, 6, symbol=symbol))
    assert rig.trunk.pictures["AAA"] == [{(BID, 5): 1, (ASK, 6): 2}]


def test_an_event_whose_end_was_lost_does_not_keep_its_book_stale():
    rig = Rig("iex", retransmit=False)
    rig.exchange.next = 3
    rig.deliver(1, deep(b"8", 0, 1, 5, symbol=b"AAA     "))
    rig.deliver(3)
    for _ in range(4):
        rig.wait(10_000_000)
    assert rig.trunk.levels("AAA") == {}


def test_a_snapshot_that_contradicts_itself_does_not_touch_the_books_that_are_live():
    rig, wrong = Rig("nasdaq"), itch(b"D", "Q", 1 << 50)
    rig.run(0.2)
    rig.tamper = lambda answer: answer[:-24] + framed(b"S" + itch(b"D", "Q", 1 << 50, locate=2), "big") + answer[-24:]
    rig.lag_ns = [50_000_000] * 2  # so the old books run on after the snapshot is read
    rig.exchange.record([wrong])
    rig.fly(0, rig.exchange.dialect.packet(rig.exchange.next - 1, 0, [wrong], 0))
    rig.run(0.3)
    rig.tamper = bytes
    rig.settle(1)
    rig.check()


def test_deep_halts_auctions_and_breaks_are_events():
    codes = b"HT", b"AO", b"EO", b"HH", b"HO", b"HT", b"OO", b"HT", b"ON", b"HP"
    trunk = play("iex", *(deep(code[:1], code[1]) for code in codes), deep(b"B", 0, 1, 1, 77))
    assert " ".join(trunk.phases("X")) == "open opening-auction open halted auction open halted open paused"
    assert trunk.of(kinds.BREAK, "X") == [["77"]]


def test_itch_orders_fold_into_levels_and_trades():
    trunk = play(
        "nasdaq",
        add(1, b"B", 100, 50),
        b"F" + add(2, b"B", 200, 50)[1:] + b"MPID",
        itch(b"X", "QI", 2, 50),
        itch(b"E", "QIQ", 1, 100, 11),
        itch(b"U", "QQII", 2, 3, 70, 49),
        add(4, b"S", 30, 60),
        itch(b"C", "QIQcI", 4, 10, 12, b"Y", 59),
        itch(b"C", "QIQcI", 4, 10, 13, b"N", 58),
        itch(b"P", "QcI8sIQ", 0, b"B", 5, X, 55, 14),
        itch(b"Q", "Q8sIQc", 0, X, 0, 15, b"O"),
        itch(b"Q", "Q8sIQc", 900, X, 58, 16, b"C"),
        itch(b"D", "Q", 3),
        itch(b"B", "Q", 11),
        b"",
    )
    bids = [{(BID, 50): size} for size in (100, 300, 250, 150)] + [{(BID, 49): 70}]
    both = [{(BID, 49): 70, (ASK, 60): size} for size in (30, 20, 10)]
    assert trunk.pictures["X"] == [*bids, *both, {(ASK, 60): 10}]
    assert [trade[1:] for trade in trunk.trades("X")] == [(11, 50, 100), (12, 59, 10), (14, 55, 5), (16, 58, 900)]
    assert [trade[3] for trade in trunk.of(kinds.TRADE, "X")] == ["sell", "buy", None, None]
    assert trunk.of(kinds.BREAK, "X") == [["11"]]
    assert trunk.books["X"].ts_event == NOON


def test_an_execution_of_an_ask_is_at_its_price():
    assert play("nasdaq", add(1, b"S", 9, 60), itch(b"E", "QIQ", 1, 9, 5)).trades("X") == [("X", 5, 60, 9)]


def test_itch_halts_and_auctions_are_phases():
    trunk = play(
        "nasdaq",
        itch(b"S", "c", b"S", locate=0),
        *(itch(b"H", "8sc5x", X, state) for state in (b"T", b"H", b"Q", b"T")),
        itch(b"I", "17x8s12xcx", X, b"O"),
        itch(b"S", "c", b"Q", locate=0),
        itch(b"Q", "Q8sIQc", 1, X, 1, 1, b"O"),
        *(itch(b"h", "8scc", X, market, b"H") for market in (b"B", b"Q")),
    )
    assert " ".join(trunk.phases("X")) == "pre-market halted auction pre-market opening-auction open halted"


@pytest.mark.parametrize(
    "wrong",
    [itch(b"D", "Q", 9), itch(b"X", "QI", 1, 101), add(1, b"B", 1, 1), add(3, b"?", 1, 1), add(3, b"B", 1, 1)[:-1]],
)
def test_a_message_that_does_not_fit_makes_only_its_own_book_stale(wrong):
    trunk = play("nasdaq", add(1, b"B", 100, 50), add(2, b"B", 1, 1, Y, 2), wrong, add(8, b"B", 1, 1))
    assert (trunk.levels("X"), trunk.levels("Y")) == (None, {(BID, 1): 1})


def test_a_trade_that_cannot_be_read_is_a_gap():
    assert play("nasdaq", add(1, b"B", 1, 1), itch(b"E", "QIQ", 9, 1, 5)).of(kinds.GAP, "X")
    assert play("iex", deep(b"H", 84), deep(b"T", 0, 1, 1, 1)[:-1]).of(kinds.GAP, "X")


@pytest.mark.parametrize(("venue", "wrong"), [("nasdaq", itch(b"D", "Q", 1 << 50)), ("iex", b"8 short")])
def test_a_snapshot_mends_what_a_bad_message_spoiled(venue, wrong):
    rig = Rig(venue)
    rig.run(0.2)
    rig.exchange.record([wrong])
    rig.deliver(rig.exchange.next - 1, wrong)
    assert rig.trunk.levels("AAA") is None
    rig.run(0.2)
    rig.check()
    assert rig.counters.joins == 1


@pytest.mark.parametrize("venue", FEEDS)
def test_the_other_line_makes_up_for_a_cut_packet(venue):
    rig = Rig(venue, retransmit=False)
    step = rig.exchange.step
    rig.exchange.step = lambda now: [(line, packet[: len(packet) - 1 + line]) for line, packet in step(now)]
    rig.run(0.3)
    rig.check_nothing_lost()
    assert rig.counters.bad_packets > 0


def test_deep_snap_data_may_have_one_length_or_two():
    rig, message = Rig("iex"), deep(b"8", 1, 1, 1)
    reader = rig.protocol.snapshot_reader(1, 0, b"")
    frames = [b"d" + rig.exchange.dialect.packet(1, 0, [each], 0) for each in (message, framed(message, "little"))]
    answer = b"".join(framed(frame, "little") for frame in (b"s" + bytes(8), *frames, b"x" + bytes(8)))
    assert (reader.read(answer), reader.number) == ([message] * 2, 0)


def test_a_secret_that_is_too_long_is_refused_unseen():
    with pytest.raises(ValueError, match=r"^BOOKCAST_NASDAQ_USER must be at most 6 ASCII characters$"):
        FEEDS["nasdaq"].login({"BOOKCAST_NASDAQ_USER": "hunter22"})


def damaged(data, draw):
    data = bytearray(data)
    for _ in range(draw.randrange(1, 4)):
        data[draw.randrange(len(data))] = draw.choice([0, 255, draw.randrange(256)])
    return bytes(data[: draw.choice([len(data)] * 3 + [draw.randrange(len(data))])])


@pytest.mark.parametrize("venue", FEEDS)
@pytest.mark.parametrize("seed", range(4))
def test_damaged_packets_and_snapshots_never_stop_the_handler(venue, seed):
    rig, draw = Rig(venue, seed=seed, retransmit_ns=20_000_000), random.Random(seed)
    step, encode = rig.exchange.step, rig.exchange.dialect.encode
    if seed % 2:
        rig.exchange.step = lambda now: [(line, damaged(packet, draw)) for line, packet in step(now)]
    rig.exchange.dialect.encode = lambda *event: [damaged(each, draw) for each in encode(*event)]
    rig.tamper = lambda answer: damaged(answer, draw)
    rig.run(0.6)
    assert rig.counters.unreadable + rig.counters.bad_packets > 0
    rig.exchange.step, rig.exchange.dialect.encode, rig.tamper = step, encode, bytes
    rig.exchange.dialect.session += 1 << 20
    rig.exchange.restart()
    rig.run(0.1)
    assert {symbol: rig.trunk.levels(symbol) for symbol in SYMBOLS} == rig.market.levels


@pytest.mark.parametrize("venue", FEEDS)
def test_a_snapshot_reader_fails_only_with_value_error(venue):
    rig, draw, whole = Rig(venue), random.Random(1), 0
    request = rig.protocol.snapshot_reader(1, 0, rig.services.login).request
    answer = rig.exchange.snapshot(request[2:], b"", NOON)
    for _ in range(2000):
        reader = rig.protocol.snapshot_reader(1, 0, b"")
        with suppress(ValueError):
            reader.read(damaged(answer, draw))
        whole += reader.number is not None
    assert 0 < whole < 2000
