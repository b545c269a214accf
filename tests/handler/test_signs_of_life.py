"""A book's age counts from its venue's last sign of life, live and in a replay, and bars wait for one."""

from contextlib import closing
from dataclasses import replace

import pytest

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import BarRecord
from bookcast_core.protocol.wire import convert
from bookcast_handler.files.capture import Capture
from bookcast_handler.files.capture_replay import Replay
from bookcast_handler.files.packet_replay import PacketReplay
from bookcast_handler.files.packets import PacketFile
from bookcast_handler.multicast.services import RecoveryTimeouts
from bookcast_handler.websocket.live.ports import Input, Kind
from bookcast_handler.websocket.venues import VENUES
from bookcast_handler.websocket.venues.binance import BinanceSpot
from simulator.world import World
from support import multicast_rig
from support.journals import RigSource, new_journal, watch
from support.packet_files import write
from support.venue_rig import Rig

PROBED = ["binance", "binance-usdm", "kraken", "coinbase", "bybit-linear"]


def unheard_seconds(rig):
    return (rig.now - rig.publication.sign_of_life.heard_ns) / SECOND


def final_bars(rig, symbol):
    bars = [convert(event, BarRecord) for event in rig.events(symbol) if event[0] == kinds.BAR]
    return [bar for bar in bars if bar.interval_ns == SECOND]


def seconds_until(world, application, state):
    return world.run_until(lambda: set(application.states().values()) == {state}, 30)


@pytest.mark.parametrize("venue", PROBED)
def test_a_frozen_venues_books_are_stale_within_two_and_a_half_seconds_and_so_in_its_replay(world, tmp_path, venue):
    with closing(new_journal(tmp_path, venue)) as journal:
        source = RigSource(venue, journal)
        application = watch(world, source)
        began = world.now
        world.run(4)
        assert application.is_live(3)
        source.rig.delay_ns = 4 * SECOND
        assert 1.8 <= seconds_until(world, application, "stale") <= 2.5
        stale_at, source.rig.delay_ns = world.now - began, 0
        assert {book.reason for book in application.books.values()} == {"handler: the venue has gone silent"}
        seconds_until(world, application, "live")
        live_at = world.now - began
        world.run(1)
    again = World()
    application, began = watch(again, Replay(Capture(journal.path), start_after_ns=SECOND // 2)), again.now
    again.run(4)
    assert application.is_live(3)
    for state, moment in (("stale", stale_at), ("live", live_at)):
        seconds_until(again, application, state)
        assert again.now - began == pytest.approx(moment, abs=250 * MS)


@pytest.mark.parametrize("venue", VENUES)
@pytest.mark.parametrize("round_trip_ms", [0, 200])
def test_a_quiet_venue_is_never_overdue_and_is_not_flooded(venue, round_trip_ms):
    rig, unheard = Rig(venue).until_live(), []
    rig.delay_ns = round_trip_ms * MS
    sent = len(rig.run(3).sent)
    rig.run(10, lambda: unheard.append(unheard_seconds(rig)))
    assert max(unheard) <= 0.5
    assert len(rig.sent) - sent <= 20 * len(rig.peers) and not rig.exchange.counts["closed_for_flooding"]


def test_a_busy_venue_is_probed_only_at_its_heartbeat_interval():
    rig = Rig("binance", rate=300, checked=False).until_live().run(1)
    sent = len(rig.sent)
    assert len(rig.run(6).sent) - sent == 3


def test_probes_do_not_pile_up_at_a_stalled_venue():
    rig = Rig("binance").until_live().run(3)
    sent, rig.delay_ns = len(rig.sent), 12 * SECOND
    assert len(rig.run(11).sent) - sent <= 3
    rig.delay_ns = 0
    assert rig.until_live().run(3).counter("reconnects") == 0 and unheard_seconds(rig) <= 0.5


@pytest.mark.parametrize(("symbols", "quiet_ms"), [(40, 500), (41, 1000)])
def test_pings_are_sent_only_while_they_fit_the_addresss_message_rate(symbols, quiet_ms):
    rig = Rig("coinbase", [f"S{number}" for number in range(symbols)], checked=False).until_live().run(2)
    assert rig.publication.sign_of_life.heartbeat_ns == quiet_ms * MS
    assert ("ping" in rig.sent) == (quiet_ms == 500)


def test_one_silent_connection_makes_only_its_own_books_stale():
    class OneEach(BinanceSpot):
        access = replace(BinanceSpot.access, symbols_per_connection=1)

    rig, unheard = Rig("binance", ["A", "B"], adapter=OneEach).until_live().run(3), []
    [deaf] = [peer for peer in rig.exchange.peers if ("book", "A") in peer.topics]
    take = rig.exchange.take
    rig.exchange.take = lambda peer, now_ns: None if peer is deaf else take(peer, now_ns)
    assert rig.run(1.6, lambda: unheard.append(unheard_seconds(rig))).state("A") == "stale"
    rig.run(5, lambda: unheard.append(unheard_seconds(rig)))
    assert max(unheard) <= 1.6 and unheard[-1] <= 0.5 and rig.states["B"] == ["stale", "live"]
    rig.exchange.take = take
    assert rig.until_live().counter("reconnects") == 0


def test_the_age_goes_on_from_the_last_frame_while_no_connection_can_be_made():
    rig = Rig("kraken").until_live()
    rig.reachable = False
    rig.drop_connections()
    assert 10 <= unheard_seconds(rig.run(10)) <= 10.5
    assert "cannot be made" in rig.publication.sign_of_life.fault


def test_a_websocket_ping_is_a_sign_of_life():
    rig = Rig("coinbase", checked=False).until_live()
    rig.tamper, rig.ping = lambda frame: [], lambda socket_id: None
    rig.run(0.1)
    assert unheard_seconds(rig.run(1.5)) >= 1.5
    rig.inputs.append(Input(Kind.PING, *rig.peers, "", rig.now, rig.wall))
    assert unheard_seconds(rig.run(0.05)) == 0.05


@pytest.mark.parametrize("venue", ["binance", "binance-usdm", "bybit-linear"])
@pytest.mark.parametrize("frozen_seconds", [2.6, 8])
@pytest.mark.parametrize("venue_hangs_up", [False, True])
def test_a_handler_frozen_across_a_bars_end_marks_no_short_bar_complete(venue, frozen_seconds, venue_hangs_up):
    rig = Rig(venue, ["A"], checked=False).until_live()
    rig.tamper_reply = lambda path, reply: (500, "", None) if "rade" in path else reply
    rig.run(3.5 - rig.now % SECOND / SECOND, lambda: rig.trade("A"))
    step, carry = rig.live.step, rig._carry
    rig.live.step, rig._carry = lambda now_ns: now_ns + 1, lambda: None
    rig.run(frozen_seconds, lambda: rig.trade("A"))
    if venue_hangs_up:
        rig.drop_connections()
    step(rig.now)  # its timer runs before its reader does
    rig.live.step, rig._carry = step, carry
    rig.run(25, lambda: rig.trade("A"))
    truth, short = rig.exchange.products["A"].trades, []
    for bar in final_bars(rig, "A"):
        if bar.volume[0] != sum(bar.start <= trade.ts_event < bar.end for trade in truth):
            short.append(bar.incomplete)
    assert all(short) and bool(short) == venue_hangs_up
    assert not final_bars(rig, "A")[-1].incomplete


def test_a_quiet_venues_bar_closes_complete_after_the_grace():
    rig = Rig("binance", ["A"]).until_live().run(2)
    rig.trade("A")
    rig.until(lambda: final_bars(rig, "A"))
    [bar] = final_bars(rig, "A")
    assert not bar.incomplete and 2 * SECOND <= rig.wall - bar.end <= 2100 * MS


@pytest.mark.parametrize("venue", ["iex", "nasdaq"])
def test_a_multicast_feed_ages_from_its_last_packet_and_so_does_its_capture(tmp_path, venue):
    rig, seen = multicast_rig.Rig(venue), []
    read = rig.read
    rig.read = lambda: (arrivals := read(), seen.extend(arrivals.datagrams))[0]
    rig.run(0.2)
    rig.go_quiet()
    rig.black_out(2.5)
    rig.turn()
    heard_ns = rig.trunk.publication.sign_of_life.heard_ns
    assert heard_ns == seen[-1][0] and rig.trunk.publication.sign_of_life.heartbeat_ns == SECOND
    rig.run(1.1)
    assert rig.now - rig.trunk.publication.sign_of_life.heard_ns <= SECOND
    with closing(PacketReplay(PacketFile(write(tmp_path / "a.pcap", seen), None), (), RecoveryTimeouts())) as replay:
        trunk, now_ns = multicast_rig.Trunk(replay), 2500 * MS
        while replay.step(now_ns) <= now_ns:
            pass
        assert trunk.publication.sign_of_life.heard_ns == pytest.approx(heard_ns - seen[0][0], abs=2 * MS)


def test_iexs_own_heartbeats_are_never_taken_for_silence(world, captures):
    """IEX promises one each second, but sends it up to 1.25 s after the last packet."""
    recording = PacketFile(captures / "iex/deep-2017.pcap.gz", None)
    with closing(PacketReplay(recording, ("AAPL",), RecoveryTimeouts())) as replay:
        application = watch(world, replay)
        world.run(60)
    assert application.is_live(1)
    assert not [event for event in application.events if getattr(event, "kind", "") == "feed_fault"]
