"""Views, overlaps, the directory, history, limits and the Book helpers."""

import random
from decimal import Decimal as D
from itertools import pairwise

import pytest

from bookcast import Book, CloseReason, Notice, Phase, Refused, Trade, TradeBreak, TradeGap
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.records import TradeRecord
from bookcast_core.protocol.replies import FeedNews, FeedRecord, Open, TapeRecord
from bookcast_core.protocol.subscription import SubscriptionSpec
from support.applications import ids, relay_counters, subscribed, writer


def history(application, instrument, last):
    engine = application.engine
    return [int(each.id) for each in application.call(engine.ask(engine.queries.trades(instrument, last), 5))]


def test_patterns_ignore_case_and_match_later_listings_from_their_first_event(world, venue):
    application = subscribed(world, " X:n* ", "x:a")
    venue.update("NEW", [("1", "1")])
    venue.trade("NEW")
    world.run(0.1)
    assert application.states() == {"x:A": "live", "x:NEW": "live"} and ids(application) == [1]


def test_an_instrument_listed_while_disconnected_starts_from_its_first_event(world, venue):
    application = subscribed(world)
    world.route("r", "c").cut = True
    world.run(2)
    venue.update("NEW", [("1", "1")])
    venue.trade("NEW")
    world.run(1)
    world.route("r", "c").cut = False
    world.run(2)
    assert ids(application, "x:NEW") == [1]


@pytest.mark.parametrize("order", ["crh", "chr", "rch", "rhc", "hcr", "hrc"])
def test_starting_order_does_not_matter(world, order):
    venue = world.venue("A")
    for name in order:
        if name == "c":
            application = subscribed(world)
        else:
            world.relay("r", "h") if name == "r" else world.handler("h", venue)
        world.run(1)
        venue.trade("A")
        world.run(0.1)
    world.run(1)
    first = 1 + max(order.index("c"), order.index("h"))
    assert application.is_current(venue) and ids(application) == list(range(first, 4))


def test_an_unmatched_pattern_is_a_notice_and_a_warning_with_close_matches(world, caplog):
    world.handler("h", world.venue(["BTCUSD", "ETHUSD"]))
    world.relay("r", "h")
    application = subscribed(world, "x:BTCUSX")
    message = "no instrument matches 'x:BTCUSX'; did you mean x:BTCUSD?"
    assert Notice("unmatched", message) in application.events and message in caplog.messages


def test_a_watchlist_and_a_ladder_overlap_and_close_apart(world, venue):
    application = subscribed(world, depth=1)
    close_ladder = application.subscribe("x:A", depth=5)
    venue.trade("A")
    world.run(0.1)
    assert [len(application.books[name].bids) for name in ("x:A", "x:B")] == [2, 1]
    close_ladder()
    venue.trade("A")
    world.run(0.1)
    assert len(application.books["x:A"].bids) == 1 and ids(application) == [1, 2]
    assert {book.state for book in application.of(Book)} == {"live"}


def test_nothing_arrives_after_the_last_subscription_closes(world, venue):
    application = world.application("c", "r")
    close = application.subscribe("x:*")
    venue.keep_busy(100)
    world.run(1)
    close()
    close()
    application.events.clear()
    world.run(3)
    [session] = world.hosts["r"].node.sessions.by_peer.values()
    assert application.events == [] and not session.attachments


def test_books_only_and_trades_only_both_get_phases(world, venue):
    books, trades = subscribed(world, "x:A", trades=False), subscribed(world, "x:A", name="d", books=False)
    books.checked = False
    venue.trade("A")
    world.run(0.1)
    writer(world).trade_break("1", 1, 1)
    writer(world).phase("halted", 1, 1)
    world.run(0.1)
    assert {type(event) for event in books.events} == {Notice, Book, Phase} and books.books["x:A"].phase == "halted"
    assert [type(event) for event in trades.events] == [Notice, Trade, TradeBreak, Phase]


@pytest.mark.parametrize("depth", [None, 2])
def test_an_interval_paces_books_but_not_trades_or_staleness(world, venue, depth):
    application = subscribed(world, "x:A", interval=1, depth=depth)
    for step in range(500):
        venue.update("A", [("99", str(step + 1))])
        world.run(0.01)
    assert len(application.of(Book)) == 6
    venue.trade("A")
    world.hosts["h"].source.disconnect()
    application.checked = False
    world.run(0.01)
    assert application.states() == {"x:A": "stale"}


@pytest.mark.parametrize("depth", [None, 2])
def test_a_timed_view_from_before_a_stall_is_not_live_after_it(world, venue, depth):
    application = subscribed(world, "x:A", interval=1, depth=depth)
    world.hosts["h"].freeze()
    venue.update("A", [("99", "1")])
    world.run(5.7)
    world.hosts["h"].thaw()
    world.run(0.05)
    assert [book.best_bid for book in application.of(Book)] == [(99, 5), None, (99, 1)]


def test_a_change_below_a_view_sends_nothing(world, venue):
    application = subscribed(world, "x:A", depth=1)
    venue.update("A", [("98", "1")])
    world.run(5)
    assert len(application.of(Book)) == 1 and application.books["x:A"].age < 1


def test_a_terminal_opened_at_noon_has_the_last_price_volume_and_phase(world, venue):
    venue.trade("A", "100.5", "2")
    venue.trade("A", "100.25", "0.5")
    world.run(0.1)
    writer(world).phase("open", 1, 1)
    world.run(0.1)
    application = world.application("c", "r", checked=False)
    application.subscribe("x:A", depth=1)
    world.run(0.1)
    book = application.books["x:A"]
    assert (book.last_price, book.volume, book.phase, ids(application)) == (D("100.25"), D("2.5"), "open", [])


@pytest.mark.parametrize("subscribe_first", [False, True])
@pytest.mark.parametrize("last", [5, 2500])
def test_history_joins_the_live_tape_with_no_hole_or_repeat(world, venue, subscribe_first, last):
    for _ in range(3000):
        venue.trade("A")
    venue.keep_busy(2000, symbol="A")
    application = world.application("c", "r")
    world.run(0.1)
    application.subscribe("x:A") if subscribe_first else None
    past = history(application, "X:a", last)
    world.run(0.2)
    application.subscribe("x:A") if not subscribe_first else None
    world.run(0.2)
    assert len(past) == last and ids(application)
    assert past + ids(application) == list(range(past[0], ids(application)[-1] + 1))


def test_history_stops_at_a_gap_and_names_an_unknown_instrument(world, venue):
    venue.trade("A")
    world.run(0.1)
    writer(world).trade_gap("1", "2", "lost", 1, 1)
    venue.trade("A")
    world.run(0.1)
    application = world.application("c", "r")
    assert history(application, "x:A", 10) == [2]
    with pytest.raises(KeyError, match="did you mean x:A"):
        history(application, "x:AA", 10)


def test_the_directory_is_paged_and_tells_the_source(world):
    world.handler("h", world.venue([f"S{number}" for number in range(2100)]), kind="replay")
    world.hosts["h"].node.publication.define("x:S7", "0.50", "1e-3")
    world.relay("r", "h")
    application = world.application("c", "r")
    found = application.call(application.engine.ask(application.engine.queries.instruments("*"), 5))
    assert len({each.name for each in found}) == len(found) == 2100
    assert [(each.source, each.tick_size, each.lot_size) for each in found if each.name == "x:S7"] == [
        ("replay", D("0.5"), D("0.001"))
    ]


def test_a_question_to_no_relay_times_out_with_the_cause(world):
    application = world.application("c", "nowhere")
    with pytest.raises(TimeoutError, match="nowhere:1 is unreachable"):
        application.call(application.engine.ask(application.engine.queries.instruments("*"), 1))


def test_a_bot_sets_its_own_bound_on_age(world, venue):
    application = world.application("c", "r", max_age=0.5)
    application.subscribe("x:A")
    world.run(5)
    assert [book.state for book in application.of(Book)] == ["live"]
    world.hosts["h"].freeze()
    assert world.run_until(lambda: application.states() == {"x:A": "stale"}, 1) <= 0.5


def test_a_kept_book_keeps_its_levels_and_grows_old_once_replaced(world, venue):
    application = subscribed(world, "x:A")
    kept = application.books["x:A"]
    world.hosts["r"].drop_connections()
    world.run(5)
    assert kept.age < 1
    venue.update("A", [("99", "0")])
    world.run(5)
    assert kept.bids == [(99, 5), (98, 6)] and kept.age > 5 > application.books["x:A"].age


def test_an_application_that_only_looks_now_and_then_gets_a_current_book(world, venue):
    application = subscribed(world)
    application.sleep()
    venue.keep_busy(100)
    for _ in range(3):
        world.run(5)
        book = application.call(application.engine.book("x:A"))
        assert book.state == "live" and book.age < 0.25
    assert "no subscription" in application.call(application.engine.book("y:Z")).reason


def test_a_stream_that_is_never_read_is_bounded_and_says_what_it_lost(world, venue, monkeypatch):
    monkeypatch.setattr("bookcast._mailbox.EVENTS_MAX", 50)
    application = subscribed(world, "x:A")
    application.sleep()
    for _ in range(500):
        venue.trade("A")
        world.run(0.01)
        assert application.call(application.engine.book("x:A")).state == "live"
    application.wake()
    world.run(0.1)
    assert application.of(TradeGap) and len(application.events) < 60


@pytest.mark.parametrize(
    ("limit", "patterns"),
    [("subscriptions", ["x:A", "x:B", "x:C"]), ("instruments", ["x:*"]), ("requests", ["x:A", "x:B", "x:C"])],
)
def test_passing_a_limit_raises_and_names_it(world, limit, patterns):
    world.handler("h", world.venue("ABC"))
    world.relay("r", "h", **{limit: 2})
    with pytest.raises(Refused, match=f"--max-{limit}") as refusal:
        subscribed(world, *patterns)
    assert refusal.value.reason is CloseReason.LIMIT_EXCEEDED


def test_a_full_relay_gives_a_retry_time_and_the_client_waits_for_it(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("r", "h", sessions=1)
    first, second = subscribed(world), subscribed(world, name="d")
    assert second.of(Notice)[0].reason is CloseReason.BUSY
    world.run(5)
    assert relay_counters(world).closes["busy"] <= 3
    first.host.kill()
    world.run(5)
    assert second.is_current(venue)


def test_a_storm_is_spread_by_jitter_and_never_reaches_the_handler(world, venue):
    applications = [world.application(f"c{number}", "r") for number in range(100)]
    for application in applications:
        application.subscribe("x:*")
    world.run(0.5)
    snapshots = world.hosts["r"].node.feeds.counters.snapshots
    for link in world.hosts["r"].listener.links.values():
        link.down.put("closed the connection")
    opened = []
    for _ in range(30):
        world.run(0.005)
        opened.append(relay_counters(world).sessions_opened)
    assert opened[-1] == 200 and max(after - before for before, after in pairwise(opened)) < 25
    assert world.hosts["r"].node.feeds.counters.snapshots == snapshots


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"depth": 0}, "depth must be"),
        ({"depth": 1.5}, "depth must be"),
        ({"interval": -1}, "interval must be"),
        ({"interval": 1, "every_update": True}, "contradict"),
        ({"books": False, "trades": False}, "needs books"),
    ],
)
def test_a_bad_subscription_raises_with_the_remedy(world, options, cause):
    with pytest.raises(ValueError, match=cause):
        world.application("c", "r").subscribe("x:A", **options)


def test_book_helpers(world, venue):
    venue.update("A", [("97.5", "1"), ("-0.5", "2")], [("101.25", "1")])
    book = subscribed(world, "x:A").books["x:A"]
    assert (book.best_bid, book.best_ask, book.mid, book.spread) == ((99, 5), (101, 7), 100, 2)
    assert (book.bids.size_to("98"), book.asks.size_to(D("101.5")), book.asks.size_to(1)) == (11, 8, 0)
    assert book.asks.fill(9) == (9, D("910.25"), 102)
    assert (book.average_fill_price("sell", 10), book.average_fill_price("buy", 17)) == (D("98.5"), None)
    assert book.bids.grouped(2) == [(98, 11), (96, 1), (-2, 2)] and book.asks.grouped("2") == [(102, 16)]
    assert book.bids[-1] == (D("-0.5"), 2) and book.bids[1:3] == [(98, 6), (D("97.5"), 1)]
    with pytest.raises(TypeError, match="not exact"):
        book.bids.size_to(98.1)


@pytest.mark.parametrize("seed", range(40))
def test_trades_that_are_dropped_and_asked_for_again_have_no_repeat_and_no_unmarked_hole(world, venue, seed):
    """Within each subscription, from its history on, however little the application has read meanwhile."""
    rng, application = random.Random(seed), world.application("c", "r", checked=False)
    world.route("c", "r").delay_ns = rng.choice([0, 1, 30]) * 10**6
    if seed % 2:
        application.subscribe("x:A", trades=False, depth=1)
    world.run(0.3)

    def trade_for_a_while():
        if rng.random() < 0.5:
            application.sleep()
        for _ in range(rng.choice([0, 1, 30])):
            venue.trade("A")
            world.run(0.02)
        if rng.random() < 0.5:
            application.wake()
            world.run(0.2)

    for _ in range(8):
        close, start = application.subscribe("x:A", depth=1), len(application.events)
        tape = history(application, "x:A", 3) if rng.random() < 0.5 else []
        trade_for_a_while()
        close()
        events = application.events[start:]
        tape += [
            int(each.id) if isinstance(each, Trade) else None for each in events if type(each) in (Trade, TradeGap)
        ]
        assert all(None in pair or pair[1] == pair[0] + 1 for pair in pairwise(tape)), tape
        assert (numbers := list(filter(None, tape))) == sorted(set(numbers))
        trade_for_a_while()


def test_trades_stay_in_order_when_every_update_ends_in_the_middle_of_a_message():
    mailbox = Mailbox(SECOND)
    receiver = Receiver(mailbox, int, lambda key: SubscriptionSpec(), print)
    records = [FeedRecord(0, FeedNews("x", "live", "e")), Open(0, "x:A", SubscriptionSpec(every_update=True))]
    first, second = (TradeRecord(0, seq, 1, 0, 1, 1, str(seq), (1, 0), (1, 0), None) for seq in (1, 2))
    records += TapeRecord(0, 0, None, None, None), first, Open(0, "x:A", SubscriptionSpec()), second
    receiver.apply(records, first=True)
    assert [event.id for event in mailbox.take_all(0)] == ["1", "2"]
