"""Arbitration, reordering and recovery, for both protocols, in virtual time."""

import random
import struct
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bookcast_core.freshness import MS, SECOND
from bookcast_core.metering.meters import Histogram
from bookcast_core.protocol import kinds
from bookcast_handler.counters import ChannelCounters
from bookcast_handler.multicast.reorder import ReorderBuffer, Run
from bookcast_ops.standin.multicast.exchange import LineFaults
from support.multicast_rig import NOON, SYMBOLS, Rig

STORM = LineFaults(loss=0.2, reorder=0.3, repeat=0.1)
FILLER = b"?"  # of a type that neither protocol has


@pytest.fixture(params=["iex", "nasdaq"])
def name(request):
    return request.param


@pytest.mark.parametrize("seed", range(3))
def test_loss_reordering_and_repeats_change_nothing(name, seed):
    rig = Rig(name, faults=STORM, seed=seed)
    rig.run(1)
    rig.settle()
    rig.check_nothing_lost()
    assert all(rig.trunk.pictures[symbol][-500:] == rig.market.pictures[symbol][-500:] for symbol in SYMBOLS[:1])
    counters = rig.counters
    assert min(counters.retransmitted, counters.reorders, counters.duplicates) > 0 == counters.snapshot_requests


@pytest.mark.parametrize("seed", range(3))
def test_without_retransmission_books_recover_by_snapshot_and_the_tape_says_so(name, seed):
    rig = Rig(name, faults=LineFaults(0.1, 0.3, 0.1), retransmit=False, seed=seed)
    rig.run(1.5)
    rig.settle(3.5)
    rig.check()
    assert rig.counters.recoveries > 1
    assert all(rig.trunk.of(kinds.GAP, symbol) for symbol in SYMBOLS)
    assert rig.counters.trades > 0.85 * len(rig.market.tape)  # trades flow while the books are stale


@pytest.mark.parametrize("seed", range(6))
def test_no_mix_of_faults_shows_a_wrong_book_or_hides_a_lost_trade(name, seed):
    rig, draw = Rig(name, seed=seed, reorder_messages=300, retransmit_ns=100 * MS), random.Random(seed)
    rig.run(0.05)
    for _ in range(12):
        rig.exchange.faults = LineFaults(*(draw.choice([0, 0.05, 0.4]) for _ in range(3)), draw.choice([2, 40]) * MS)
        rig.lag_ns = [draw.choice([0, 0, 30 * MS, None]) for _ in range(2)]
        rig.answering, rig.snapshot_ns = draw.random() < 0.6, draw.choice([0, 50 * MS])
        rig.run(draw.uniform(0.01, 0.15))
    rig.lag_ns = [0, 0]
    rig.settle(4)
    rig.check()


def test_one_line_is_enough_and_the_dead_one_is_an_alert(name):
    rig = Rig(name)
    rig.lag_ns = [None, 0]
    rig.run(0.3)
    rig.settle(3.5)
    rig.check_nothing_lost()
    assert rig.source.status()["alerts"] == ["line A (a) is silent"]


def test_a_line_of_another_feed_is_an_alert(name):
    rig = Rig(name)
    rig.lag_ns = [0, None]
    for _ in range(4):
        rig.exchange.dialect.session += 1
        rig.deliver(5000, line=1)
        rig.exchange.dialect.session -= 1
        rig.settle(1)
    assert rig.source.status()["alerts"] == ["line B (b) carries another session: are both lines of one feed?"]
    rig.check()


def test_a_snapshot_service_that_only_beats_is_given_up():
    rig = Rig("nasdaq")
    rig.connect = lambda: SimpleNamespace(send=len, receive=lambda: b"\0\1H", close=tuple)
    rig.black_out(0.6)
    rig.settle(17)
    assert rig.counters.snapshot_failures == 1


def test_the_skew_between_the_lines_is_measured(name):
    rig = Rig(name)
    rig.lag_ns = [3 * MS, 0]
    rig.run(0.2)
    status = rig.source.status()
    assert status["line_skew_p50_ns"] == status["line_skew_max_ns"] == 3 * MS
    assert (status["line_a_wins"], status["line_b_wins"]) == (0, status["updates"])


def test_reordered_duplicate_gap_and_too_late_are_told_apart(name):
    rig = Rig(name, retransmit=False, snapshots=False)
    rig.deliver(1, FILLER)
    rig.deliver(3, FILLER)
    rig.wait(10 * MS - 1)
    rig.deliver(1, FILLER, FILLER, line=1)
    rig.deliver(6, FILLER)
    assert rig.due_ns == rig.now + 10 * MS
    rig.wait(10 * MS - 1)
    assert rig.counters.gaps == 0
    rig.wait(1)  # with no traffic
    assert rig.counters.gaps == 1
    rig.wait(15 * MS)
    rig.deliver(3, FILLER, FILLER, FILLER, line=1)
    status = rig.source.status()
    assert [status[key] for key in ("reorders", "duplicates", "lost", "too_late", "updates")] == [1, 2, 2, 2, 4]
    assert status["reorder_delay_max_ns"] == 25 * MS


def test_overflow_is_a_gap_at_once(name):
    rig = Rig(name, reorder_messages=3)
    rig.deliver(1, FILLER)
    rig.deliver(3, FILLER, FILLER, FILLER)
    assert rig.counters.gaps == 0
    rig.deliver(6, FILLER)
    assert (rig.counters.gaps, rig.counters.reorder_overflows, rig.counters.updates) == (1, 1, 5)


def test_books_age_behind_a_hole_and_go_stale_when_retransmission_is_given_up(name):
    rig = Rig(name)
    rig.run(0.1)
    rig.answering, rig.snapshot_ns = False, SECOND
    rig.black_out(0.01)
    revealed_ns = rig.now + MS
    rig.run(0.505)
    assert (rig.trunk.states(), rig.trunk.publication.waiting_since_ns) == ({"live"}, revealed_ns)
    assert rig.due_ns > rig.now  # it sleeps meanwhile
    rig.run(0.01)
    assert rig.trunk.states() == {"stale"}
    rig.settle()
    rig.check()
    assert 1 < rig.counters.retransmit_requests <= 11


def test_after_a_stall_that_overran_the_sockets_books_are_not_taken_for_current(name):
    rig = Rig(name)
    rig.run(0.1)
    stalled_ns, rig.turn = rig.now, lambda: None
    rig.run(0.01)
    rig.black_out(2)
    rig.go_quiet()
    rig.drops = 4000
    del rig.turn
    while rig.counters.gaps == 0 and rig.source.channel.books.last < rig.exchange.next - 1:
        assert min(rig.due_ns, rig.trunk.publication.waiting_since_ns) < stalled_ns + SECOND
        rig.run(0.001)
    rig.run(0.1)
    rig.check()
    assert min(rig.due_ns, rig.trunk.publication.waiting_since_ns) > rig.now


@pytest.mark.parametrize("retransmit", [True, False])
def test_a_heartbeat_reveals_a_lost_tail(name, retransmit):
    rig = Rig(name, retransmit=retransmit)
    rig.run(0.1)
    rig.black_out(0.2)
    rig.settle(1.2)
    rig.check_nothing_lost() if retransmit else rig.check()
    assert rig.counters.gaps == (not retransmit)


def test_a_quiet_venue_stays_live_and_a_silent_one_does_not(name):
    rig = Rig(name)
    rig.run(0.2)
    rig.settle(5)
    assert rig.counters.silences == 0
    rig.black_out(2.999)
    assert rig.trunk.states() == {"live"}
    rig.black_out(0.002)
    assert rig.trunk.states() == {"stale"}
    rig.deliver(rig.exchange.next - 1, FILLER, ts=NOON)
    assert rig.trunk.states() == {"stale"}  # a repeat proves nothing
    rig.run(1)
    rig.check_nothing_lost()
    assert rig.counters.snapshot_requests == 0


def test_a_new_session_is_not_a_gap_though_one_line_lags(name):
    rig = Rig(name)
    rig.lag_ns = [0, 20 * MS]
    rig.run(0.2)
    rig.exchange.restart()
    rig.run(0.2)
    rig.settle(0.1)
    rig.check_nothing_lost()
    assert rig.counters.restarts == 1
    assert rig.counters.stragglers > 0


@pytest.mark.parametrize("start_lost", [False, True])
def test_iex_may_restart_under_the_same_session_id(start_lost):
    rig = Rig("iex", faults=LineFaults(repeat=0.3))
    rig.lag_ns = [0, 20 * MS]
    rig.run(0.2)
    rig.exchange.restart()
    rig.exchange.dialect.session -= 1
    rig.black_out(0.01 * start_lost)
    rig.run(0.4)
    rig.settle(0.1)
    rig.check_nothing_lost()
    assert rig.counters.restarts == 1


def test_a_repeat_with_a_new_send_time_is_no_restart():
    rig = Rig("iex")
    rig.run(0.2)
    rig.fly(0, next(rig.exchange.packets(range(1, 5), 5, rig.now + MS)))
    rig.settle(0.1)
    rig.check_nothing_lost()
    assert rig.counters.restarts == 0


@pytest.mark.parametrize("stray", ["number", "session"])
def test_a_stray_packet_does_not_take_the_feed_away_for_good(name, stray):
    rig = Rig(name)
    rig.run(0.1)
    rig.exchange.dialect.session += stray == "session"
    rig.deliver(1 << 40, FILLER)
    rig.exchange.dialect.session -= stray == "session"
    rig.run(0.1)
    rig.settle(9)
    assert {symbol: rig.trunk.levels(symbol) for symbol in SYMBOLS} == rig.market.levels
    trades = rig.trunk.trades("AAA")
    assert len(set(trades)) == len(trades)


@pytest.mark.parametrize("snapshots", [True, False])
def test_a_late_start_joins_by_snapshot_or_else_by_history(name, snapshots):
    rig = Rig(name, snapshots=snapshots)
    rig.black_out(0.8)
    rig.run(0.2)
    rig.settle(0.1)
    assert {symbol: rig.trunk.levels(symbol) for symbol in SYMBOLS} == rig.market.levels
    assert rig.trunk.pictures["AAA"][0] in rig.market.pictures["AAA"][-400:]  # history is never shown as live
    assert (rig.counters.gaps, rig.counters.joins, rig.counters.retransmitted > 0) == (0, snapshots, not snapshots)


def test_a_lost_start_of_the_session_is_a_gap_in_the_tape(name):
    rig = Rig(name, retransmit=False)
    rig.black_out(0.3)
    rig.run(0.1)
    rig.check()
    assert rig.counters.gaps == 1


def test_a_snapshot_ahead_of_the_lines_waits_for_them(name):
    rig = Rig(name, retransmit=False)
    rig.lag_ns = [100 * MS] * 2
    rig.run(0.2)
    rig.black_out(0.002)
    rig.run(0.5)
    rig.settle(0.2)
    rig.check()
    assert rig.counters.snapshot_requests == 1


def test_with_no_service_books_stay_stale_and_an_alert_says_why(name):
    rig = Rig(name, retransmit=False, snapshots=False)
    rig.run(0.1)
    rig.black_out(0.01)
    rig.settle()
    assert rig.trunk.states() == {"stale"}
    assert rig.source.status()["alerts"] == ["books are stale: there is no snapshot service to mend them"]


def test_a_refused_login_is_named_and_retried_ever_more_rarely(name):
    rig = Rig(name)
    rig.password = b"secret"
    rig.black_out(0.6)
    rig.settle(30)
    assert rig.counters.snapshot_requests == 9
    assert "check BOOKCAST_" in rig.source.status()["alerts"][0]


def test_half_a_snapshot_is_never_shown(name):
    rig = Rig(name, retransmit=False)
    rig.run(0.2)
    rig.tamper = lambda answer: answer[:-3]
    rig.black_out(0.01)
    rig.settle(10)
    assert rig.trunk.states() == {"stale"}
    rig.tamper = bytes
    rig.run(7)
    rig.check()


def test_symbols_are_chosen_by_name_or_pattern_in_any_case(name):
    rig = Rig(name, symbols=["aaa", "c*", "NOPE"])
    rig.run(0.5)
    levels = {symbol: rig.trunk.levels(symbol) for symbol in rig.trunk.books}
    assert levels == {"AAA": rig.market.levels["AAA"], "C.X": rig.market.levels["C.X"], "NOPE": None}
    assert rig.source.status()["alerts"] == ["the venue has not listed NOPE"]


def test_the_end_of_a_mold_session_closes_every_instrument():
    rig = Rig("nasdaq")
    rig.run(0.1)
    rig.fly(0, b"0000000001" + struct.pack(">QH", rig.exchange.next, 0xFFFF))
    rig.turn()
    assert [rig.trunk.phases(symbol)[-1] for symbol in SYMBOLS] == ["closed"] * 3


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 6), st.booleans()), max_size=40))
def test_the_reorder_buffer_accounts_for_every_copy_of_every_number(packets):
    counters, delivered, lost = ChannelCounters(), [], []
    buffer = ReorderBuffer(1, counters, Histogram())
    for first, length, impatient in packets:
        buffer.offer(first, Run(list(range(first, first + length)), 0, 0))
        while (run := buffer.take()) or (impatient and buffer.is_blocked()):
            if run:
                delivered += run.messages
            else:
                hole = buffer.give_up()
                lost += range(hole.first, hole.stop)
    assert delivered == sorted(delivered)
    assert sorted(delivered + lost) == list(range(1, buffer.next))
    assert buffer.size + sum(hole.stop - hole.first for hole in buffer.holes) == buffer.end - buffer.next
    copies = sum(length for _, length, _ in packets)
    assert len(delivered) + buffer.size + counters.duplicates + counters.too_late == copies
