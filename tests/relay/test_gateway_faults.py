"""The JSON form tells the truth about age, lag and repeats, and a gateway's own faults stay where they happen."""

import json

import pytest

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import TradeMark
from bookcast_core.protocol.wire import CloseReason, pack
from bookcast_core.tape.repeats import REPEATED
from bookcast_relay.gateway import control
from bookcast_relay.gateway.connection import Connection, Traffic
from bookcast_relay.gateway.json import resume_entries, translation
from bookcast_relay.gateway.json.form import JsonForm
from bookcast_relay.gateway.limits import GatewayLimits
from support.gateway_rig import Gateway, Script


@pytest.fixture
def gateway(world, venue):
    gateway = Gateway(world, "g", "h")
    world.run(0.3)
    return gateway


class Conversation:
    """A script subscribed to everything, whose relay says only what the test gives it."""

    def __init__(self):
        self.messages, self.seq = [], 0
        self.form = JsonForm(self, translation.Translator(), lambda: 0)
        self.form.greet(b'{"subscribe": "*"}', 0)
        self.form.on_frame(b'{"subscribe": "*"}', 0)

    def to_relay(self, message):
        pass

    def to_client(self, frame):
        self.messages.append(json.loads(frame))

    def hear(self, *records, age_ns=0, quiet_ns=0):
        self.seq += 1
        now_ns = self.seq * SECOND
        header = [kinds.DATA, self.seq, 0, now_ns, [age_ns], [quiet_ns]]
        self.form.on_message([pack(header), *map(pack, records)], now_ns)
        while self.form.busy:
            self.form.work(now_ns)
        self.form.on_frame(json.dumps({"ack": self.messages[-1]["seq"]}).encode(), now_ns)
        return self.messages[-1]


def opening(epoch):
    return [
        [kinds.FEED, 0, {"name": "x", "source": "live", "epoch": epoch, "fault": None}],
        [kinds.OPEN, 0, "x:A", {"depth": 10}],
        [kinds.TAPE, 0, 0, None, None, None],
        [kinds.VIEW, 0, 1, 1, 0, 0, [0], [5], {"state": "live"}, [0, 0, 7]],
        [kinds.SYNC, 0, None],
    ]


def trade(seq, trade_id, ts_event=10):
    return [kinds.TRADE, 0, seq, 1, 1, ts_event, ts_event + 1, trade_id, [7, 0], [1, 0], "buy"]


def test_a_feeds_age_counts_its_venues_quiet_and_its_books_stay_live():
    message = Conversation().hear(*opening("e"), age_ns=100 * MS, quiet_ns=5 * SECOND)
    assert message["ages"] == {"x": 5.1}
    assert [each["state"] for each in message["events"] if each["type"] == "book"] == ["live"]


def test_trades_that_a_new_epoch_repeats_become_one_gap():
    conversation = Conversation()
    conversation.hear(*opening("old"), trade(1, "a"), trade(2, "b"))
    message = conversation.hear(*opening("new"), trade(1, "a", 99), trade(2, "b", 99), trade(3, "c", 99))
    tape = [each.get("id") or each["reason"] for each in message["events"] if each["type"] in ("trade", "gap")]
    assert tape == [REPEATED, "c"]


@pytest.mark.parametrize(("length", "kept"), [(1000, 1000), (1001, 0), (300_000, 0)])
def test_resume_holds_a_whole_mark_but_no_long_id(length, kept):
    message = Conversation().hear(*opening("e"), trade(1, "7" * length))
    assert [each["id"] for each in message["events"] if each["type"] == "trade"] == ["7" * length]
    assert resume_entries.decode(message["resume"]["x:a"]).mark() == TradeMark("7" * kept, 10, 11, (7, 0), (1, 0))


def test_a_pattern_goes_on_matching_when_an_instrument_has_it_for_a_name(world, venue, gateway):
    venue.update("A1", [("1", "1")])
    script = Script(gateway, subscribe="x:A*")
    world.run(0.3)
    venue.update("A*", [("1", "1")])
    world.run(0.3)
    script.disconnect()
    script.connect(gateway)
    for symbol in "A1", "A*", "B":
        venue.trade(symbol)
    world.run(0.3)
    assert sorted(each["instrument"] for each in script.of("trade")) == ["x:A*", "x:A1"] and not script.of("gap")


def test_a_slow_scripts_lag_is_how_long_its_events_have_waited(world, venue, gateway):
    script = Script(gateway)
    world.run(0.3)
    script.pace = 1.2
    venue.keep_busy(100)
    world.run(5)
    [session] = gateway.relay.sessions.by_peer.values()
    assert gateway.host.now_ns() - session.unread_since_ns > SECOND
    script.pace, venue.open = 0, False
    world.run(3)
    assert session.unread_since_ns is None


def test_a_record_that_cannot_be_translated_costs_only_its_instrument(world, venue, gateway, monkeypatch, caplog):
    script, sound = Script(gateway), translation._event
    world.run(0.3)
    monkeypatch.setattr(translation, "_event", lambda name, record: 1 / 0 if name == "x:A" else sound(name, record))
    venue.trade("A")
    venue.trade("B")
    world.run(0.3)
    assert [(each["instrument"], each["reason"]) for each in script.of("gap")] == [("x:A", translation.UNTRANSLATABLE)]
    assert [each["instrument"] for each in script.of("trade")] == ["x:B"]
    assert gateway.translator.failures == 1 and "ZeroDivisionError" in caplog.text


def test_a_large_book_is_translated_in_steps_beside_another_session(world, venue, gateway):
    venue.update("A", [(str(price), "1") for price in range(-9000, 0)])
    world.run(0.5)
    gateway.step_ns = 5 * MS
    large, other = Script(gateway, subscribe="x:A", depth="full"), Script(gateway, subscribe="x:B")
    world.run_until(lambda: other.states() == {"x:B": "live"}, 1)
    assert large.states().get("x:A") != "live"
    world.run_until(lambda: large.states() == {"x:A": "live"}, 10)
    assert len(large.books["x:A"]["bids"]) >= 9000


def test_a_bug_in_serving_a_connection_ends_it_with_a_true_reason_and_a_traceback(caplog):
    traffic = Traffic()
    connection = Connection(b"peer", None, None, traffic, GatewayLimits())
    connection.run(lambda: 1 / 0)
    assert traffic.endings[connection].reason == CloseReason.INTERNAL_ERROR and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(
    ("record", "admitted"),
    [
        ([kinds.INSPECT, 2, 0], True),
        ([kinds.DRAIN, 1, "malformed"], True),
        ([kinds.HELLO, 2, 0, {}], False),
        ([kinds.POLL, 2, 0, {}], False),
        ("no record", False),
    ],
)
def test_the_control_port_admits_a_request_by_its_kind_alone(record, admitted):
    assert control._is_an_operators(pack(record)) is admitted
