"""Numbers, levels, the joiner, logs and clock bounds."""

import random
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import bookcast
from bookcast_core.book import numbers
from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.levels import Levels
from bookcast_core.freshness import SECOND, ClockBound
from bookcast_core.log import Log, LogPool, Lost, Page
from bookcast_core.protocol import wire
from bookcast_core.protocol.subscription import SubscriptionSpec, merge, suggest
from bookcast_core.transport.address import Address


@given(st.integers(-(10**50), 10**50), st.integers(-50, 8), st.sampled_from("fE"), st.integers(0, 5))
def test_any_spelling_of_a_number_parses_exactly(mantissa, exponent, style, padding):
    value = Decimal(f"{mantissa}e{exponent}")
    padded = Decimal(f"{mantissa}{'0' * padding}e{exponent - padding}")
    assert numbers.parse(format(padded, style)) == numbers.parse(format(value, "f"))
    assert numbers.to_decimal(numbers.parse(format(padded, style))) == value


@given(st.text("0123456789.-+eE_ \u0663naif", max_size=12))
@example("1e999")
@example("\u0663")
@example("1_0")
def test_text_is_a_number_or_a_value_error(text):
    try:
        number = numbers.parse(text)
    except ValueError:
        return
    assert text.isascii() and "_" not in text and numbers.to_decimal(number) == Decimal(text)


@given(st.integers(-(10**130), 10**130))
def test_integers_of_any_size_cross_the_wire(value):
    assert wire.unpack(wire.pack([value])) == [[value]]


@given(st.binary(max_size=64))
def test_any_bytes_are_records_or_malformed(data):
    try:
        parts = list(wire.frames(data))
    except wire.Malformed:
        return
    assert b"".join(parts) == data


@given(st.lists(st.dictionaries(st.integers(-60, 60), st.integers(0, 3), max_size=40), max_size=12))
def test_levels_equal_a_plain_fold(batches):
    levels, model = Levels(), {}
    for batch in batches:
        levels.pending.update(batch)
        model.update(batch)
        for side, (keys, sizes) in enumerate(levels.sides()):
            assert list(zip(keys, sizes)) == sorted(
                (key, size) for key, size in model.items() if size and key % 2 == side
            )
    assert levels.digest() == sum(((key + 506952113) * size) ** 2 for key, size in model.items()) % 4294967291


@pytest.mark.parametrize("depth", [None, 5, 200])
def test_pictures_of_a_deep_book_never_change(depth):
    rng, levels, pictures = random.Random(1), Levels(), []
    levels.pending = dict.fromkeys(range(1000), 1)
    for _ in range(600):
        levels.pending.update({rng.randrange(1200): rng.randrange(3) for _ in range(3)})
        levels.digest() if rng.random() < 0.3 else pictures.append((levels.picture(depth), levels.top(depth)))
    for picture, sides in pictures:
        bids = bookcast.Levels(picture, 0, numbers.Scale())
        expected = list(map(numbers.Scale().level, *sides[0]))[::-1]
        assert bids[0] == expected[0] and bids == expected and bids[-1] == expected[-1] and picture.whole() == sides


@pytest.mark.parametrize(
    "other", [{0: 5, 2: 7, 4: 6}, {0: 6, 2: 4, 4: 8}, {0: 5, 2: 6}, {1: 5, 2: 6, 4: 7}, {0: 5, 2: 6, 4: 7 + 2**32}]
)
def test_the_digest_sees_swapped_moved_and_missing_levels(other):
    one, two = Levels(), Levels()
    one.pending, two.pending = {0: 5, 2: 6, 4: 7}, other
    assert one.digest() != two.digest()


def test_the_joiner_through_its_states():
    joiner = Joiner(capacity=3)
    assert [joiner.offer(seq - 1, seq, seq) for seq in (11, 13, 12)] == [Verdict.HELD] * 3
    assert joiner.join(9) is None
    assert joiner.join(11) == [12, 13]
    assert [joiner.offer(seq - 1, seq, seq) for seq in (13, 14, 16)] == [Verdict.COVERED, Verdict.APPLY, Verdict.GAP]
    assert [joiner.offer(seq - 1, seq, seq) for seq in (17, 18, 19)] == [Verdict.HELD, Verdict.HELD, Verdict.OVERFLOW]
    assert joiner.join(15) is None
    assert joiner.join(16) == [17, 18, 19]


def test_the_joiner_never_goes_back_to_an_older_snapshot():
    joiner = Joiner(capacity=0, seq=20)
    joiner.leave()
    assert joiner.join(19) is None
    joiner.restart()
    assert joiner.join(3) == []


def test_a_log_reader_gets_items_nothing_yet_or_how_many_it_lost():
    pool = LogPool(2000)
    log = Log(pool)
    for seq in range(1, 101):
        log.append(seq, seq, b"%d" % seq)
    assert log.read(100, 1000) is None
    assert log.read(97, 1000) == Page([b"98", b"99", b"100"], 100)
    assert log.read(97, 1) == Page([b"98"], 98)
    assert log.read(0, 1000) == Lost(log.floor) and log.floor == 100 - len(log.items) > 0


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3000)), max_size=200))
def test_logs_stay_within_their_shared_budget(appends):
    pool = LogPool(10_000)
    logs = [Log(pool) for _ in range(4)]
    for stamp, (index, size) in enumerate(appends):
        logs[index].append(logs[index].head + 1, stamp, bytes(size))
        assert pool.used == sum(log.size for log in logs) <= 10_000
    assert all(list(log.seqs) == list(range(log.floor + 1, log.head + 1)) for log in logs)


def test_a_busy_log_cannot_erase_a_quiet_one():
    pool = LogPool(100_000)
    quiet, busy = Log(pool), Log(pool)
    quiet.append(1, 0, b"kept")
    for seq in range(1, 20_000):
        busy.append(seq, seq, bytes(50))
    assert quiet.items == [b"kept"] and pool.used > 80_000


@given(st.integers(-(10**15), 10**15), st.integers(-190, 190), st.lists(st.integers(0, 5 * SECOND), min_size=1))
def test_a_clock_bound_never_makes_data_look_newer(offset, drift_ppm, delays):
    def server(ours):
        return ours - offset + ours * drift_ppm // 1_000_000

    now, bound = 0, ClockBound(0, server(0))
    for delay in delays:
        bound.observe(now, server(now + delay))
        now += delay
        assert server(now) + bound.offset_ns <= now + len(delays) + delay // 5000
        now += SECOND


@pytest.mark.parametrize(
    ("text", "address"),
    [(" Relay-A:7400\r\n", ("relay-a", 7400)), ("tcp://10.0.0.1:1", ("10.0.0.1", 1)), ("[::1]:7400", ("::1", 7400))],
)
def test_addresses_as_people_type_them(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize("text", ["", "7400", "relay", "relay:", "relay:99999", "a b:1", "a;b:1", "::1:7400"])
def test_a_bad_address_says_what_is_expected(text):
    with pytest.raises(ValueError, match="host:port"):
        Address.parse(text)


def test_overlapping_wants_merge_to_the_deepest_and_fastest():
    top, ladder = SubscriptionSpec(trades=False, depth=1), SubscriptionSpec(trades=False, depth=20, interval_ns=SECOND)
    assert merge([top, ladder, SubscriptionSpec(books=False)]) == SubscriptionSpec(depth=20)
    assert merge([ladder, SubscriptionSpec(interval_ns=2 * SECOND)]) == SubscriptionSpec(interval_ns=SECOND)


def test_suggestions_find_a_symbol_with_or_without_its_venue():
    names = ["binance:BTCUSDT", "kraken:ETH/USD"]
    assert suggest("btcusdt", names) == suggest("binance:BTCUSTD", names) == "did you mean binance:BTCUSDT?"
