"""Where a tape goes on in another epoch, for any ids, stamps and delay."""

import random

import pytest

from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.log import Log
from bookcast_core.protocol import wire
from bookcast_core.protocol.records import BreakRecord, PhaseRecord, TradeMark, TradeRecord
from bookcast_core.tape import splice
from bookcast_core.tape.events import trade_at
from bookcast_core.tape.repeats import Repeats
from bookcast_core.tape.splice import Splicer

WALL = 1_767_225_600 * SECOND + 123_457
SPACING = 100 * MS + 1
LAST = 50  # the reader's last trade, which it had at the failover
FAILOVER = LAST * SPACING + 5 * MS

IDS = {
    "counted": lambda number: str(7000 + number),
    "from one": str,
    "opaque": lambda number: f"{random.Random(number).getrandbits(64):x}z",
}
STAMPS = {
    "equal": lambda happened, heard: happened,
    "rounded": lambda happened, heard: happened // MS * MS,
    "earlier": lambda happened, heard: happened - 700 * MS,
    "later": lambda happened, heard: happened + 700 * MS,
    "on arrival": lambda happened, heard: heard,
}


def trade(seq, trade_id, ts_event, ts_recv, price=1):
    return TradeRecord(0, seq, 1, 0, ts_event, ts_recv, trade_id, (price, 0), (1, 0), None)


def mark_of(ids, known, ts_event=WALL + LAST * SPACING):
    mark = trade(1, ids(LAST), ts_event, WALL + LAST * SPACING + 2 * MS, LAST).mark()
    return mark if known == "all" else TradeMark(mark.id, mark.ts_event)


def go_on(mark, ids, stamp, delay, numbers=range(1, 1200), restarted=False, price=int):
    """Plays the new epoch until the place is found. Gives the next trade's number, whether it is whole, and when."""
    feed = Feed("x", "live", "new", FAILOVER if restarted else -SECOND, 1 << 30)
    log, logged = Log(feed.pools[2]), []
    splicer = None
    for number in numbers:
        heard = number * SPACING + delay + 2 * MS
        if heard > FAILOVER:
            splicer = splicer or Splicer(feed, log, mark, FAILOVER, restarted=restarted)
        ts_event = stamp(WALL + number * SPACING, WALL + heard)
        log.append(
            log.head + 1, heard, wire.pack(trade(log.head + 1, ids(number), ts_event, WALL + heard, price(number)))
        )
        logged.append(number)
        while splicer and not splicer.scan():
            pass
        if splicer and (found := splicer.place(heard)):
            return [*logged, number + 1][found.cursor], found.whole, (heard - FAILOVER) / SECOND
    raise AssertionError("no place was found")


@pytest.mark.parametrize("known", ["all", "id and time"])
@pytest.mark.parametrize("delay_s", [-4, 0, 0.05, 8, 30])
@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize("ids", ["counted", "from one"])
def test_numbered_trades_go_on_from_the_very_next(ids, stamps, delay_s, known):
    found = go_on(mark_of(IDS[ids], known), IDS[ids], STAMPS[stamps], round(delay_s * SECOND))
    assert found[:2] == (LAST + 1, True)


@pytest.mark.parametrize("delay_s", [-4, 0, 0.05, 8, 30])
@pytest.mark.parametrize("stamps", STAMPS)
def test_opaque_ids_go_on_from_the_very_next(stamps, delay_s):
    found = go_on(mark_of(IDS["opaque"], "all"), IDS["opaque"], STAMPS[stamps], round(delay_s * SECOND))
    assert found[:2] == (LAST + 1, True)


@pytest.mark.parametrize("wrong_s", [-3600, -60, 60, 365 * 86_400])
@pytest.mark.parametrize("delay_s", [0, 8])
@pytest.mark.parametrize("ids", IDS)
def test_a_wrong_stamp_on_the_last_trade_changes_nothing(ids, delay_s, wrong_s):
    mark = mark_of(IDS[ids], "all", WALL + wrong_s * SECOND)
    assert go_on(mark, IDS[ids], STAMPS["equal"], delay_s * SECOND)[:2] == (LAST + 1, True)


@pytest.mark.parametrize("ids", IDS)
def test_a_standby_minutes_behind_is_waited_for(ids):
    found = go_on(mark_of(IDS[ids], "all"), IDS[ids], STAMPS["equal"], 100 * SECOND, range(-1000, 100))
    assert found[:2] == (LAST + 1, True)


@pytest.mark.parametrize("delay_s", [0, 8, 30])
@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize("ids", IDS)
def test_a_standby_that_missed_the_last_trade_goes_on_after_it_with_a_gap(ids, stamps, delay_s):
    numbers = [*range(1, 40), *range(60, 1200)]
    number, whole, _ = go_on(mark_of(IDS[ids], "all"), IDS[ids], STAMPS[stamps], delay_s * SECOND, numbers)
    assert not whole and number >= 60
    assert number <= 70 or (ids, stamps) == ("opaque", "on arrival")


@pytest.mark.parametrize("delay_s", [-2, 0, 8, 30])
@pytest.mark.parametrize("stamps", STAMPS)
@pytest.mark.parametrize(
    "theirs", [lambda number: f"v{number}", lambda number: str(10**9 + number), lambda number: str(7005 + number)]
)
def test_another_vendors_ids_give_a_gap_and_no_repeat(theirs, stamps, delay_s):
    number, whole, _ = go_on(mark_of(IDS["counted"], "all"), theirs, STAMPS[stamps], delay_s * SECOND)
    assert not whole and number > LAST
    assert number == LAST + 1 or stamps != "equal"


@pytest.mark.parametrize("stamps", ["equal", "on arrival"])
@pytest.mark.parametrize("theirs", [lambda number: str(number - 59), IDS["opaque"], IDS["counted"]])
def test_a_restarted_handlers_first_trade_comes_at_once_after_a_gap(theirs, stamps):
    ours = IDS["opaque"] if theirs is IDS["opaque"] else IDS["counted"]
    found = go_on(mark_of(ours, "all"), theirs, STAMPS[stamps], 0, range(60, 100), restarted=True)
    assert found == (60, False, pytest.approx(1, abs=0.01))


def test_a_restarted_handler_whose_clock_was_set_back_is_not_waited_for_for_ever():
    mark = trade(1, "50", WALL + 3600 * SECOND, WALL + 3600 * SECOND).mark()
    _, whole, waited_s = go_on(mark, IDS["opaque"], STAMPS["equal"], 0, range(60, 1200), restarted=True)
    assert not whole and 45 < waited_s < 46


def test_a_long_log_is_searched_in_stretches_and_hardly_decoded(monkeypatch):
    feed = Feed("x", "live", "new", 0, 1 << 30)
    log = Log(feed.pools[2])
    for seq in range(1, 100_001):
        log.append(seq, seq, wire.pack(trade(seq, str(10**6 + seq), WALL + seq, WALL + seq)))
    decoded = []
    monkeypatch.setattr(splice, "trade_at", lambda log, index: decoded.append(index) or trade_at(log, index))
    splicer = Splicer(feed, log, TradeMark("999000", WALL - 10 * SECOND), 0, restarted=False)
    scans = 1
    while not splicer.scan():
        scans += 1
    assert splicer.place(0) == (0, False, None)
    assert 6 < scans < 12 and len(decoded) < 40


def event(kind, *details, ts_event=1, ts_recv=2):
    return kind(0, 1, 1, 0, ts_event, ts_recv, *details)


def test_only_another_epochs_copy_of_an_event_is_a_repeat():
    repeats = Repeats()
    events = [trade(1, "7", 1, 1), event(BreakRecord, "7"), event(PhaseRecord, "halted"), event(PhaseRecord, "open")]
    assert not any(repeats.is_repeat("x:A", "live", "old", each) for each in events * 2)
    assert all(repeats.is_repeat("x:A", "live", "new", each) for each in events * 2)
    assert repeats.is_repeat("x:A", "live", "new", trade(1, "7", 9, 9))
    assert repeats.is_repeat("x:A", "live", "new", event(PhaseRecord, "open", ts_event=9, ts_recv=9))
    assert not repeats.is_repeat("x:A", "live", "new", event(PhaseRecord, "halted", ts_event=9, ts_recv=9))
    assert not repeats.is_repeat("x:A", "live", "new", trade(1, "7", 1, 1, price=2))
    assert not repeats.is_repeat("x:B", "live", "new", events[0])
    assert not repeats.is_repeat("x:A", "sim", "new", events[0])


def test_the_memory_of_events_is_bounded():
    repeats = Repeats(100)
    for number in range(1000):
        repeats.is_repeat("x:A", "live", "old", trade(1, str(number), 1, 1))
    assert all(repeats.is_repeat("x:A", "live", "new", trade(1, str(number), 1, 1)) for number in range(900, 1000))
    assert not repeats.is_repeat("x:A", "live", "new", trade(1, "700", 1, 1))


def test_an_event_that_was_never_delivered_can_be_forgotten():
    repeats, events = Repeats(), [trade(1, "7", 1, 1), event(PhaseRecord, "halted", ts_recv=1)]
    for each in events:
        repeats.is_repeat("x:A", "live", "old", each)
        repeats.forget("x:A", "live", "old", each)
    assert not any(repeats.is_repeat("x:A", "live", "new", each) for each in events)
