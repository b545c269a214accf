"""The JSON form keeps the SDK's promises for a script that knows nothing. Every script checks them as it reads."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import Malformed, pack, unpack
from bookcast_relay.gateway.json import request_parser, resume_entries, translation
from bookcast_relay.gateway.json.form import JsonForm
from bookcast_relay.gateway.json.translation import Translator
from bookcast_relay.session.close import Close
from simulator.world import World
from support.gateway_rig import Gateway, Script

DEPTHS = pytest.mark.parametrize("depth", [2, "full"])


@pytest.fixture
def gateway(world, venue):
    gateway = Gateway(world, "g", "h")
    world.run(0.3)
    return gateway


def current(world, venue, *scripts):
    world.run_until(lambda: all(script.is_current(venue) for script in scripts), 10)


def test_numbers_are_exact_text_and_fields_have_names(world, venue, gateway):
    script = Script(gateway, subscribe=" X:a ", depth=1.0)
    script.depth = 1
    world.run(0.1)
    venue.update("A", [("99.000000000000000000001", "12345678901234567890123.5")])
    venue.trade("A", "0.00000001", "1e20")
    world.run(0.1)
    book, [trade] = script.books["x:A"], script.of("trade")
    assert book["bids"] == [["99.000000000000000000001", "12345678901234567890123.5"]]
    assert (trade["price"], trade["size"], trade["side"]) == ("0.00000001", "100000000000000000000", "buy")
    assert (book["last_price"], trade["ts_event"]) == ("0.00000001", str(venue.trades["A"][0][3]))
    assert script.of("subscribed") == [{"type": "subscribed", "pattern": " X:a ", "matches": 1}]


@DEPTHS
def test_a_quiet_book_stays_live_and_a_frozen_feed_is_said_to_be_stale(world, venue, gateway, depth):
    script = Script(gateway, depth=depth)
    world.run(5)
    assert script.is_current(venue) and all(each.get("state") != "stale" for each in script.events)
    world.hosts["h"].freeze()
    assert world.run_until(lambda: set(script.states().values()) == {"stale"}, 3) < 2
    assert "upstream h:1 is silent" in script.books["x:A"]["reason"]
    world.hosts["h"].thaw()
    current(world, venue, script)


@DEPTHS
def test_a_script_that_sleeps_is_told_so_reads_nothing_old_and_loses_no_trade(world, venue, gateway, depth):
    script, other = Script(gateway, depth=depth), Script(gateway, depth=depth)
    world.run(0.1)
    venue.keep_busy(100)
    world.run(0.5)
    script.asleep = True
    world.run(8)
    [warning] = map(json.loads, script.inbox)
    assert [each.get("state") for each in warning["events"]] == ["stale"] * 3 + [None]
    assert f'{{"ack": {warning["seq"]}}}' in warning["events"][-1]["text"]
    script.wake()
    venue.open = False
    current(world, venue, script, other)
    assert not script.of("gap") and len(script.of("trade")) == sum(map(len, venue.trades.values()))
    assert all(each.get("state") != "stale" for each in other.events)


def test_a_very_slow_script_with_many_books_still_sees_them_all_live(world):
    venue = world.venue([f"S{number}" for number in range(600)])
    world.handler("h", venue)
    script = Script(Gateway(world, "g", "h"), pace=1.8)
    world.run(8)
    script.events.clear()
    world.run(4)
    assert len({each["instrument"] for each in script.of("book") if each["state"] == "live"}) == 600


def test_changes_from_before_a_rescale_keep_their_own_scale(world, venue, gateway):
    script = Script(gateway, depth="full")
    current(world, venue, script)
    seen = []
    for price in "97", "96.5", "95", "94.125":  # the gateway reads a run, a rescale and a run all at once
        gateway.host.freeze()
        venue.update("A", [("90", price)])
        world.run(0.005)
        venue.update("A", [(price, "1")])
        world.run(0.005)
        venue.update("A", [("91", price)])
        world.run(0.005)
        gateway.host.thaw()
        current(world, venue, script)
        seen.append(script.of("levels", "x:A")[-1]["reset"])
    assert seen == [False, True, False, True]


def test_each_update_is_translated_once_however_many_read_it(world, venue, gateway, monkeypatch):
    scripts = [Script(gateway) for _ in range(5)]
    current(world, venue, *scripts)
    calls = []
    for name in "_view", "_event":
        real = getattr(translation, name)
        monkeypatch.setattr(translation, name, lambda *given, real=real: calls.append(real) or real(*given))
    scripts[0].asleep = True  # it will be caught up, with a chunk of its own
    world.run(1)
    calls.clear()
    venue.trade("A")
    world.run(0.1)
    scripts[0].wake()
    world.run(0.1)
    assert len(calls) == len(set(calls)) == 2 and all(len(script.of("trade")) == 1 for script in scripts)


def test_resuming_elsewhere_brings_every_trade_even_of_an_instrument_listed_meanwhile(world, venue, gateway):
    other, script = Gateway(world, "g2", "r"), Script(gateway)
    world.run(0.2)
    venue.trade("A")
    world.run(0.1)
    script.disconnect()
    venue.update("NEW", [("1", "1")])
    for symbol in "A", "B", "NEW":
        venue.trade(symbol)
    world.run(3)
    script.connect(other)
    current(world, venue, script)
    trades = sorted((each["instrument"], each["id"]) for each in script.of("trade"))
    assert trades == [("x:A", "1"), ("x:A", "2"), ("x:B", "1"), ("x:NEW", "1")] and not script.of("gap")


def test_trades_that_nobody_heard_are_a_gap(world, venue, gateway):
    script = Script(gateway, subscribe="x:A")
    world.run(0.1)
    venue.trade("A")
    world.run(0.1)
    script.disconnect()
    world.hosts["h"].kill()
    venue.trade("A")
    world.run(1)
    world.handler("h", venue)
    world.run(1)
    venue.trade("A")
    script.connect(gateway)
    world.run(1)
    assert [(each["after_id"], each["before_id"]) for each in script.of("gap")] == [("1", "3")]


def test_a_replay_cannot_stand_in_for_the_live_feed_that_a_script_resumes(world, venue, gateway):
    script = Script(gateway)
    current(world, venue, script)
    world.handler("old", venue, kind="replay")
    script.disconnect()
    script.connect(Gateway(world, "g2", "old"))
    world.run(1)
    assert not script.books and "cannot stand in for live" in script.of("feed")[-1]["fault"]


@DEPTHS
def test_feeds_with_the_same_ids_are_kept_apart_and_go_stale_apart(world, venue, depth):
    second = world.venue("CBA", name="y")
    script = Script(Gateway(world, "g", "h", "h2"), depth=depth)
    venue.keep_busy(50)
    world.run(1)
    world.handler("h2", second)
    second.keep_busy(50)
    world.run(1)
    world.hosts["h"].freeze()
    world.run(2)
    assert script.states() == {f"{feed}:{each}": "live" if feed == "y" else "stale" for feed in "xy" for each in "ABC"}


def test_changing_and_ending_subscriptions(world, venue, gateway):
    script = Script(gateway, subscribe=["x:*", "x:b"])
    world.run(0.1)
    venue.keep_busy(300)
    for depth in "full", 2, "full":
        script.ask({"subscribe": "X:*", "depth": depth})
        world.run(0.2)
        assert script.books["x:A"]["type"] == ("levels" if depth == "full" else "book")
    assert not script.of("gap") and len(script.of("trade")) > 20
    script.ask({"unsubscribe": ["x:*", "x:c"]})
    world.run(0.05)
    assert "no subscription to 'x:c'" in script.of("notice")[-1]["text"]
    script.events.clear()
    world.run(0.5)
    world.hosts["h"].freeze()
    world.run(2)
    assert {each["instrument"] for each in script.events if "instrument" in each} == {"x:B"}
    assert {label for label, entry in script.resume.items() if entry} == {"feed x", "pattern x:b", "x:b"}


def test_a_list_comes_whole_even_if_asked_before_there_is_a_feed(world):
    script = Script(Gateway(world, "g", "h"), subscribe="x:nothing", list="x:*")
    world.run(0.5)
    assert "upstream h:1 is unreachable" in script.of("notice")[-1]["text"]
    world.handler("h", world.venue([f"S{number}" for number in range(1100)]))
    world.run_until(lambda: len(script.of("instruments")) == 2, 5)
    pages = script.of("instruments")
    assert [(len(page["instruments"]), page["more"]) for page in pages] == [(1000, True), (100, False)]
    assert pages[0]["instruments"][0] == {
        "instrument": "x:S0",
        "feed": "x",
        "source": "live",
        "tick": None,
        "lot": None,
    }
    assert "matches no instrument" in script.of("notice")[-1]["text"]


@pytest.mark.parametrize("seed", range(6))
def test_the_promises_hold_through_random_trouble(seed):
    world, rng = World(seed), random.Random(seed)
    venue = world.venue()
    for name in "h1", "h2":
        world.handler(name, venue)
    gateways = [Gateway(world, "g1", "h1", "h2"), Gateway(world, "g2", "h2", "h1", log_bytes=64 << 10)]
    wishes = {}, {"depth": "full"}, {"interval": 0.3}, {"depth": "full", "interval": 0.1}, {"pace": 0.4}
    scripts = [Script(rng.choice(gateways), **wish) for wish in wishes]
    world.run(0.5)
    venue.keep_busy(60)
    for _ in range(8):
        script, name, seconds = rng.choice(scripts), rng.choice(["h1", "h2"]), rng.uniform(0.1, 2.5)
        trouble = rng.choice(["sleep", "move", "freeze", "restart"])
        if trouble == "sleep":
            script.asleep = True
        elif trouble == "move":
            script.disconnect()
        else:
            world.hosts[name].freeze() if trouble == "freeze" else world.hosts[name].kill()
        world.run(seconds)
        script.wake()
        world.handler(name, venue) if trouble == "restart" else world.hosts[name].thaw()
        if trouble == "move":
            script.connect(rng.choice(gateways))
        world.run(rng.uniform(0, 0.5))
    venue.open = False
    for symbol in venue.symbols:
        venue.trade(symbol)
    tapes = {f"x:{symbol}": len(trades) for symbol, trades in venue.trades.items()}
    world.run_until(lambda: all(script.last_trade == tapes and script.is_current(venue) for script in scripts), 15)


class FormEndpoints:
    def __init__(self):
        self.asked = []

    def to_relay(self, message):
        self.asked += unpack(message)


def feed(*frames):
    form = JsonForm(ends := FormEndpoints(), Translator(), lambda: 0)
    form.greet(frames[0], 0)
    for frame in frames:
        form.on_frame(frame, 0)
    return ends.asked


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        ("subscribe x:A", "one JSON object"),
        ('["x:A"]', "one JSON object"),
        ("[" * 100_000, "one JSON object"),
        ('{"subscibe": "x:A"}', "did you mean subscribe"),
        ('{"Subscribe": "x:A"}', "did you mean subscribe"),
        ('{"subscribe": 7}', "a pattern is text"),
        ('{"subscribe": "x:A", "depth": 51}', 'from 1 to 50, or "full"'),
        ('{"subscribe": "x:A", "depth": true}', 'from 1 to 50, or "full"'),
        ('{"subscribe": "x:A", "interval": "1"}', "number of seconds"),
        ('{"subscribe": "x:A", "trades": "no"}', "true or false"),
        ('{"subscribe": "x:A", "trades": false, "books": false}', "nothing to send"),
        ('{"depth": 5}', 'same object as "subscribe"'),
        ('{"ack": "1"}', '"ack" must be a number'),
        ('{"ack": null}', '"ack" must be a number'),
        ('{"ack": 1}', "the last sent was 0"),
        ('{"token": "secret"}', "first request only"),
        ('{"resume": {"x:a": "AAAA"}}', "merged and unchanged"),
        (json.dumps({"subscribe": [f"x:{number}*" for number in range(65)]}), "64 patterns with wildcards"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named(frame, words):
    with pytest.raises((ValueError, Close)) as caught:
        feed(b"{}", frame.encode())
    assert words in str(caught.value) and "secret" not in str(caught.value)


def test_requests_as_other_languages_write_them():
    frame = '\ufeff {"subscribe": "x:A", "depth": "FULL", "interval": 1.0, "token": null, "resume": []}\r\n'
    assert request_parser.parse(frame.encode()).spec == SubscriptionSpec(interval_ns=10**9)
    assert request_parser.parse(b'{ "ack" : 3.0 }').ack == request_parser.bare_ack(b'{"ack":3}') == 3


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
VALUES = st.recursive(SCALARS | st.sampled_from(["x:*", "full", "[", 10, 0.1]), st.lists, max_leaves=4)
ENTRIES = st.lists(st.integers(-1, 2) | VALUES, max_size=6).map(lambda entry: resume_entries.encode.__wrapped__(entry))
REQUESTS = st.dictionaries(
    st.sampled_from(request_parser._FIELDS), VALUES | st.dictionaries(st.text(max_size=2), ENTRIES), max_size=3
)


@given(st.lists(REQUESTS.map(lambda each: json.dumps(each).encode()) | st.binary(max_size=20), min_size=1, max_size=3))
def test_any_request_is_taken_or_refused_in_words(frames):
    try:
        assert all(record[0] >= 64 and pack(record) for record in feed(*frames))
    except (ValueError, Close) as error:
        assert str(error)


def test_damaged_requests_are_taken_or_refused():
    entries = resume_entries.Tape("x:a", "e1", 5, ("7", 9)), resume_entries.Since("x:*", 3), resume_entries.Live("x")
    resume = {str(number): resume_entries.encode(entry) for number, entry in enumerate(entries)}
    whole = json.dumps({"subscribe": ["x:*"], "depth": 5, "interval": 0.5, "list": "*", "resume": resume}).encode()
    assert len(feed(whole)) == 4
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        frame = bytearray(whole)
        for _ in range(rng.randint(1, 3)):
            frame[rng.randrange(len(frame))] = rng.choice([rng.randrange(256), *b'"{[,:0eAz/'])
        try:
            feed(bytes(frame))
        except Malformed:
            refused += 1
    assert 1000 < refused < 3000
