"""The live source against the stand-in venue, in virtual time."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_handler.websocket.live.liveness import RateHistory
from bookcast_handler.websocket.venues import VENUES
from bookcast_handler.websocket.venues.binance import BinanceSpot
from bookcast_ops.standin.websocket.exchange import Faults, Reply
from support.venue_rig import Rig

every_venue = pytest.mark.parametrize("venue", VENUES)
FAMILIES = ["binance", "kraken", "coinbase", "bybit-linear"]


def is_data(frame):
    return any(mark in frame for mark in ("depthUpdate", '"checksum"', "l2_data", "orderbook", '"p"', '"price"'))


@every_venue
def test_a_healthy_venue_gives_its_books_trades_and_sizes(venue):
    rig = Rig(venue, rate=40).until_live().run(35)
    for symbol in rig.symbols:
        assert rig.is_current(symbol)
        assert rig.states[symbol][-1:] == ["live"] and rig.states[symbol].count("live") == 1
        assert rig.tape(symbol)[-1] == rig.exchange.products[symbol].trades[-1].id
        rig.check_tape(symbol)
        definition = rig.live.market.symbols[symbol.lower()].writer.instrument.definition
        assert (definition["tick"], definition["lot"]) == ((1, -2), (1, -2))
    status = rig.live.status()
    faults = "gaps trade_gaps unreadable reconnects late checksum_failures audit_failures refusals rest_failures alerts"
    assert not any(status[name] for name in faults.split()), status
    assert status["audits"] >= (3 if venue.startswith("binance") else 0)
    assert {stage.split()[-1] for stage in rig.live.market._publication.latencies} >= {"book", "trades"}


@every_venue
@pytest.mark.parametrize("seed", [0, 4, 7])
def test_through_any_faults_nothing_wrong_is_live_and_all_recovers(venue, seed):
    rng = random.Random(f"{venue}{seed}")
    rig = Rig(venue, rate=30, seed=seed).until_live()
    rig.rest_delay_ns = rng.choice([0, SECOND // 3])
    # Kraken's checksum covers only ten levels, and Bybit's trade ids cannot show a loss, so those are not dropped.
    lossy = venue != "kraken"
    rig.tamper = lambda frame: [] if lossy and "publicTrade" not in frame and rng.random() < 0.01 else [frame]
    rig.exchange.faults = Faults(0, rng.randint(5, 50), rng.uniform(5, 9), rng.uniform(0.5, 8), rng.uniform(6, 20), 7)
    rig.run(40)
    rig.exchange.faults, rig.tamper = Faults(), lambda frame: [frame]
    rig.until(lambda: all(map(rig.is_current, rig.symbols)))
    rig.run(12).until(lambda: all(map(rig.is_current, rig.symbols)))
    for symbol in rig.symbols:
        rig.check_tape(symbol)
        assert rig.tape(symbol)[-1] == rig.exchange.products[symbol].trades[-1].id
    assert rig.counter("reconnects") and rig.counter("duplicates") and rig.counter("recoveries")
    assert not rig.exchange.counts["418"] and not rig.exchange.counts["closed_for_flooding"]


@every_venue
def test_200_symbols_dropped_at_once_recover_within_the_budget(venue):
    rig = Rig(venue, [f"S{number}" for number in range(200)], checked=False).until_live().run(8)
    for symbol in rig.symbols:
        rig.trade(symbol)
    rig.run(0.5).drop_connections()
    for symbol in rig.symbols:
        rig.trade(symbol)
    assert {rig.run(0.1).state(symbol) for symbol in rig.symbols[:1]} == {"stale"}
    dropped = rig.now
    rig.until_live(70)
    print(venue, "recovered in", (rig.now - dropped) / SECOND)
    assert all(map(rig.is_current, rig.symbols))
    assert not any(rig.run(5).exchange.counts[name] for name in ("429", "418", "closed_for_flooding"))
    assert max(len(peer.topics) for peer in rig.exchange.peers) <= 2 * VENUES[venue].access.symbols_per_connection


@pytest.mark.parametrize(("status", "retry_after", "seconds"), [(429, 17, 17), (418, 90, 90), (429, None, 60)])
def test_no_request_is_made_while_the_venue_says_to_wait(status, retry_after, seconds):
    rig = Rig("binance", ["A"])
    refusals = [Reply(status, "", retry_after)]
    rig.tamper_reply = lambda path, reply: refusals.pop() if refusals and "depth" in path else reply
    assert "pause" in rig.run(5).alerts()
    rig.until_live(100)
    first, second = (when for when, path, _ in rig.requests if "depth" in path)
    assert seconds <= (second - first) / SECOND <= seconds + 1


@every_venue
def test_a_misspelt_symbol_names_close_matches_and_the_rest_run(venue, caplog):
    rig = Rig(venue)
    right = rig.symbols.pop()
    rig.live.set_symbols([" , ".join(rig.symbols).lower(), right[:-1] + "X"])
    assert f"did you mean {right}" in rig.until_live().alerts()
    assert f"did you mean {right}" in caplog.text
    assert len(rig.live.market.symbols) == 2


@every_venue
def test_symbols_come_and_go_without_touching_the_others(venue):
    rig = Rig(venue, rate=30, checked=True)
    kept, removed, added = rig.symbols
    rig.live.set_symbols([kept, removed])
    rig.run(6).live.set_symbols([kept, added])
    rig.run(6)
    assert rig.is_current(added) and rig.is_current(kept)
    assert rig.book(removed).fields["reason"] == "handler: the symbol was removed"
    assert not any(symbol == removed for peer in rig.exchange.peers for _, symbol in peer.topics)
    rig.live.set_symbols(rig.symbols)
    assert rig.run(8).is_current(removed)
    rig.check_tape(removed)
    assert rig.states[kept].count("live") == 1 and "gap" not in rig.tape(kept)
    assert rig.counter("reconnects") == 0


def test_a_new_listing_a_halt_and_a_delisting_are_followed():
    rig = Rig("binance", ["A", "B", "NEW"], wanted=["A", "B"], checked=False)
    listed_later = rig.exchange.products.pop("NEW")
    rig.run(5).exchange.products["NEW"] = listed_later
    del rig.exchange.products["B"]
    rig.tamper_reply = lambda path, reply: reply._replace(body=reply.body.replace("TRADING", "BREAK", 1))
    rig.live.set_symbols(["A", "B", "NEW"])
    assert rig.run(6).is_current("NEW")
    assert rig.book("B").fields["reason"] == "handler: the venue does not list it"
    assert [event[7] for event in rig.events("A") if event[0] == kinds.PHASE] == ["halted"]


def test_a_listing_in_pages_is_read_whole():
    rig = Rig("bybit-linear", [f"S{number}" for number in range(1001)], wanted=["S0", "S1000"], checked=False)
    assert rig.run(2).is_current("S1000")


def test_without_the_venues_list_the_symbols_still_run():
    rig = Rig("kraken")
    rig.tamper_reply = lambda path, reply: Reply(200, '{"error":["EService:Unavailable"]}')
    assert "list of symbols" in rig.until_live().alerts()


@pytest.mark.parametrize("venue", FAMILIES)
def test_silence_is_stale_at_three_heartbeats_and_a_short_one_needs_no_snapshot(venue):
    rig = Rig(venue).until_live().run(4)
    symbol, interval = rig.symbols[0], VENUES[venue].access.heartbeat_ns / SECOND
    joins, rig.delay_ns = rig.counter("joins"), round(4 * interval * SECOND)
    assert rig.run(2 * interval - 0.2).state(symbol) == "live"
    assert rig.run(interval + 0.3).book(symbol).fields["reason"] == "handler: the venue has gone silent"
    assert "silent" in rig.alerts()
    rig.delay_ns = 0
    rig.until_live()
    assert (rig.counter("joins"), rig.counter("reconnects")) == (joins, 0)


@pytest.mark.parametrize("venue", ["binance", "kraken", "bybit-spot"])
def test_data_without_heartbeats_is_stale_and_the_watchdog_reconnects(venue):
    rig = Rig(venue, rate=20).until_live()
    rig.tamper = lambda frame: [frame] if is_data(frame) else []
    assert "heartbeats have stopped" in rig.run(7).book(rig.symbols[0]).fields["reason"]
    rig.until(lambda: rig.counter("reconnects"), 20)


@pytest.mark.parametrize("clock_error_seconds", [0, -3600, 3600])
def test_a_stream_that_falls_behind_alerts_and_then_is_stale(clock_error_seconds):
    rig = Rig("kraken", rate=30)
    rig.clock_error_ns = clock_error_seconds * SECOND

    def slip():
        rig.delay_ns += SECOND // 50

    assert rig.until_live().run(3).alerts() == ""
    assert "late" in rig.run(6, slip).alerts() and rig.state("BTC/USD") == "live"
    assert "arriving late" in rig.run(7, slip).book("BTC/USD").fields["reason"]
    assert rig.counter("late")


@pytest.mark.parametrize("step_seconds", [-3600, 3600])
def test_a_step_of_the_wall_clock_changes_nothing(step_seconds):
    rig = Rig("binance", rate=20).until_live().run(2)
    rig.clock_error_ns = step_seconds * SECOND
    assert rig.run(10).states["BTCUSDT"].count("live") == 1 and rig.is_current("BTCUSDT")


def test_a_busy_stream_that_stops_behind_its_heartbeats_is_reconnected():
    rig = Rig("bybit-spot", rate=15, checked=False).until_live().run(75)
    rig.exchange.peers[0].topics.clear()
    rig.until(lambda: rig.counter("reconnects"), 21).run(2)
    assert all(map(rig.is_current, rig.symbols))


def test_the_rate_is_judged_against_the_same_time_of_day():
    history = RateHistory()

    def window(hour, count):
        history.count = count
        history.close_window(hour * 3600 * SECOND)
        return history.alert

    for hour, count in ((3, 60), (15, 6000)):
        assert not any(window(hour, count) for _ in range(180))
    assert window(24 + 3, 60) is None
    assert window(24 + 15, 60) == "60 messages in 10 s, where 6000 are usual at this time"


def test_reconnects_back_off_with_jitter_and_the_books_say_why():
    rigs = [Rig("kraken", seed=seed) for seed in (1, 2)]
    for rig in rigs:
        rig.reachable = False
        waits = [(later - earlier) / SECOND for earlier, later in pairwise(rig.run(200).dials)]
        assert waits[0] < 1 and all(15 <= wait <= 30.2 for wait in waits[7:]) and len(waits) > 8
        assert "cannot be made (refused)" in rig.book("BTC/USD").fields["reason"]
        rig.reachable = True
        rig.until_live(35)
    assert rigs[0].dials != rigs[1].dials


@pytest.mark.parametrize("cause", ["age", "warning"])
def test_a_new_connection_takes_over_before_a_scheduled_disconnect(cause):
    class ShortLived(BinanceSpot):
        access = replace(BinanceSpot.access, lifetime_ns=24 * SECOND if cause == "age" else None)

    rig = Rig("binance", rate=40, adapter=ShortLived).until_live().run(2)
    old = rig.exchange.peers[0]
    if cause == "warning":
        old.outbox.append('{"stream":"!serverShutdown","data":{"e":"serverShutdown","E":1}}')
    rig.until(lambda: old.closed).run(3)
    assert (rig.counter("handovers"), rig.counter("reconnects"), rig.counter("gaps")) == (1, 0, 0)
    for symbol in rig.symbols:
        assert rig.is_current(symbol) and rig.states[symbol].count("live") == 1
        assert "gap" not in rig.tape(symbol)
        rig.check_tape(symbol)


def test_a_snapshot_that_outlives_its_connection_is_not_used():
    rig = Rig("binance", ["A"])
    rig.rest_delay_ns = 2 * SECOND
    rig.until(lambda: len(rig.requests) == 2).drop_connections()
    rig.update("A", [("1000.0", "9.0")])
    assert rig.until_live().is_current("A")


@pytest.mark.parametrize("stream_is_behind", [False, True])
def test_a_later_snapshot_exposes_a_book_that_is_wrong_in_sequence(stream_is_behind):
    rig = Rig("binance", ["A"], checked=False).until_live()
    rig.delay_ns = SECOND // 2 * stream_is_behind
    rig.tamper = lambda frame: [frame.replace('"7.0"', '"8.0"')]
    rig.update("A", [("990.0", "7.0")])
    rig.run(33, lambda: rig.update("A", [("1000.0", f"{rig.now}.5")]))
    assert (rig.counter("audits"), rig.counter("audit_failures")) == (1, 1)
    assert rig.run(1).is_current("A")


def test_a_later_snapshot_exposes_a_stream_that_died_with_its_trades():
    rig = Rig("binance", ["A"], checked=False).until_live()
    rig.exchange.peers[0].topics.pop(("book", "A"))
    rig.update("A", [("990.0", "7.0")])
    rig.run(40).update("A", [("990.0", "8.0")])
    assert rig.run(0.2).is_current("A") and rig.counter("stalled_books") == 1


def test_a_crossed_book_is_rebuilt():
    rig = Rig("coinbase", checked=False).until_live()
    rig.tamper = lambda frame: [frame.replace('"999.0"', '"1999.0"')]
    rig.update("BTC-USD", [("999.0", "7.0")])
    rig.run(0.1).tamper = lambda frame: [frame]
    assert rig.run(3).is_current("BTC-USD")


def test_a_failed_checksum_resubscribes_one_symbol_once_at_a_time():
    rig = Rig("kraken").until_live()
    rig.tamper = lambda frame: [] if '"snapshot"' in frame else [frame.replace('"qty":7.0', '"qty":8.0')]
    rig.update("BTC/USD", [("999.0", "7.0")])
    assert rig.run(9).counter("resubscriptions") == 1
    rig.tamper = lambda frame: [frame]
    assert rig.run(4).is_current("BTC/USD")
    assert (rig.counter("checksum_failures"), rig.counter("resubscriptions")) == (1, 2)
    assert rig.states["ETH/USD"] == ["stale", "live"]


def test_a_refused_trade_subscription_is_an_alert_and_is_made_again():
    rig = Rig("kraken", ["BTC/USD"])
    send = rig.send
    rig.send = lambda socket_id, text: send(socket_id, text.replace('"trade"', '"nonsense"'))
    assert "refused" in rig.until_live().alerts()
    rig.send = send
    rig.run(6).trade("BTC/USD")
    assert rig.run(1).tape("BTC/USD") == ["gap", 1]


@pytest.mark.parametrize("venue", ["coinbase", "bybit-spot"])
def test_a_listed_symbol_that_fails_whole_requests_does_not_take_the_others_with_it(venue):
    rig = Rig(venue)
    bad, *good = rig.symbols
    send = rig.send
    rig.send = lambda socket_id, text: send(socket_id, text.replace(bad, "GONE"))
    rig.run(20)
    for symbol in good:
        rig.trade(symbol)
    rig.run(200)
    assert rig.states[bad] == ["stale"] and "refused" in rig.alerts()
    for symbol in good:
        assert rig.states[symbol] == ["stale", "live"] and rig.tape(symbol)[-1] == 1


def test_swapped_messages_are_counted_as_reorders_and_lose_nothing():
    rig = Rig("binance", ["A"]).until_live()
    rig.trade("A")
    rig.run(0.2).trade("A", count=2)
    rig.update("A", [("999.0", "7.0")])
    rig.exchange.peers[0].outbox.reverse()
    assert rig.run(2).tape("A") == [1, 2, 3] and rig.is_current("A")
    assert rig.counter("reorders") == 2


def test_losing_usdm_trades_leaves_its_books_alone():
    rig = Rig("binance-usdm").until_live().run(1)
    rig.exchange.close(next(peer for peer in rig.exchange.peers if "market" in peer.path), "dropped")
    assert rig.run(5).states["BTCUSDT"] == ["stale", "live"] and rig.counter("reconnects") == 1


def test_a_backlog_holds_the_feeds_clock_back_and_is_not_taken_for_silence():
    rig = Rig("kraken", rate=2000, checked=False).until_live()
    step, rig.live.step = rig.live.step, lambda now_ns: now_ns + 1
    rig.fill = lambda: 0.6
    began_ns = rig.now
    rig.run(4)
    assert began_ns < step(rig.now) < began_ns + SECOND
    assert rig.state("BTC/USD") == "live" and "over half full" in rig.alerts()


def mutations(text, rng):
    """Another value in some place of a JSON text, or the text cut short."""
    odd = [None, True, -1, 1e308, 2**70, "", "x", "NaN", "1e999", "-1", "9999-12-31T00:00:00Z", [], {}, [[]], "\ud800"]

    def mutate(value):
        if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
            return rng.choice(odd)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = mutate(value[key])
        return value

    return text[: rng.randrange(len(text))] if rng.random() < 0.1 else json.dumps(mutate(json.loads(text)))


@every_venue
def test_no_frame_or_reply_can_stop_the_handler(venue):
    rng = random.Random(venue)
    for seed in range(4):
        rig = Rig(venue, rate=100, seed=seed, checked=False, disconnect_every_seconds=4)
        rig.tamper = lambda frame: [mutations(frame, rng) if rng.random() < 0.15 else frame]
        rig.tamper_reply = lambda path, reply: (
            reply._replace(body=mutations(reply.body, rng)) if rng.random() < 0.5 else reply
        )
        assert rig.run(12).counter("unreadable")
