"""A bad value, or a bug of our own, ends only the instrument, request or upstream that met it."""

import random

import msgpack
import pytest

from bookcast_core.book.replica import LIVE, BookState, Replica
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import LevelsRecord, Run
from bookcast_core.protocol.requests import TrunkRequest, read_requests
from bookcast_core.protocol.trunk import decode_for_relaying, peek
from bookcast_core.protocol.wire import Malformed, pack, pack_flat, unpack, unpack_one
from bookcast_core.transport.address import Address
from bookcast_core.trunk.copy import MirroredInstrument
from bookcast_core.trunk.pages import UNSERVABLE
from simulator.network import Host
from support.damage import mutate
from support.trunk_rig import Origin, feed_at, feeds_of

MALFORMED = "a malformed record came from upstream"
OURS = "an internal error, which has been logged"
HOLE = "<hole>"
DEEP = b"\x91" * 1000 + b"\x00"


def with_raw(record, raw):
    """The record, with bytes that no packer would write in place of HOLE."""
    return pack(record).replace(pack(HOLE), raw)


def withheld(world, relay):
    return [each.withheld for each in feed_at(world, relay).instruments]


def tracebacks(caplog):
    return [record.exc_info[0] for record in caplog.records if record.exc_info]


def broken(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def origin(world):
    origin = Origin(world, "h")
    world.relay("r", "h")
    world.relay("e", "r")
    world.run(1)
    return origin


def test_a_book_that_cannot_be_encoded_keeps_no_relay_from_serving_the_rest(world, caplog):
    origin = Origin(world, "h")
    world.run(0.1)
    book = origin.writers[1].book
    book.seq, book.fields["reason"] = book.seq + 1, "caf\udce9"
    world.relay("r", "h")
    world.relay("e", "r")
    application = world.application("c", "e", checked=False)
    application.subscribe("x:*")
    world.run(1.5)
    assert application.states() == {"x:A": "live", "x:B": "stale"} and UNSERVABLE in application.books["x:B"].reason
    assert 0 < origin.trunk.counters.serving_errors < 4 and set(tracebacks(caplog)) == {UnicodeEncodeError}
    book.fields["reason"] = None
    world.run_until(lambda: application.is_live(2), 3)


@pytest.mark.parametrize("raw", [b"\xa1\xff", b"\x81\x01\x02", DEEP, b"\xc8\x01\x00\x01" + bytes(256)], ids=len)
def test_a_snapshot_that_cannot_be_decoded_keeps_no_relay_from_serving_the_rest(world, monkeypatch, raw):
    origin, snapshot = Origin(world, "h", "ABC"), BookState.snapshot
    spoilt = with_raw([kinds.SNAPSHOT, 1, 1, 1, 1, 1, [], [], {"state": LIVE, "x": HOLE}, [0, 0, 0]], raw)
    world.run(0.1)
    monkeypatch.setattr(
        BookState, "snapshot", lambda book: spoilt if book is origin.writers[1].book else snapshot(book)
    )
    world.relay("r", "h")
    world.relay("e", "r")
    world.run(1)
    assert withheld(world, "r") == withheld(world, "e") == [None, MALFORMED, None]
    monkeypatch.undo()
    world.run_until(lambda: not any(withheld(world, "e")), 3)


def delta(fields):
    return [kinds.DELTA, 1, 2, 1, 1, 1, [], [], fields]


BAD_RECORDS = {
    "text that is not UTF-8": with_raw(delta({"reason": HOLE}), b"\xa1\xff"),
    "a deep field": with_raw(delta({"new": HOLE}), DEEP),
    "a deep number": with_raw(delta({"last": [HOLE, 0]}), DEEP),
    "a deep tail": with_raw([kinds.RUN, 1, 2, 1, 1, 1, [], [], None, HOLE], DEEP),
    "a bad tail": with_raw([kinds.RUN, 1, 2, 1, 1, 1, [], [], None, HOLE], b"\xa1\xff"),
    "an integer that no client reads": pack(delta({"last": [1 << 2000, 0]})),
    "a long extension": pack(delta({"reason": msgpack.ExtType(9, bytes(500))})),
    "too many fields": pack(delta({str(number): 0 for number in range(300)})),
    "bars that are no bars": pack(delta({"bars": pack([[1, 2]])})),
    "a truth value for a key": pack([kinds.RUN, 1, 2, 1, 1, 1, [True], [1]]),
    "a run with no steps": pack([kinds.RUN, 1, 3, 2, 1, 1, [0, 2], [1, 1]]),
    "steps that miss a key": pack([kinds.RUN, 1, 3, 2, 1, 1, [0, 2], [1, 1], pack_flat([1, 0, 0, 0, 0, 0])]),
    "steps that go back": pack([kinds.RUN, 1, 3, 2, 1, 1, [0, 2], [1, 1], pack_flat([3, 0, 0, -1, 0, 0])]),
    "steps that are not whole": pack([kinds.RUN, 1, 3, 2, 1, 1, [0, 2], [1, 1], pack_flat([1, 0, 0, 1, 0.5, 0])]),
    "a view": pack([kinds.VIEW, 1, 2, 1, 1, 1, [], [], {"state": LIVE}, [0, 0, 0]]),
    "a trade with no price": pack([kinds.TRADE, 1, 1, 1, 1, 1, 1, "1", None, [1, 0], None]),
    "a deep definition": with_raw([kinds.DEFINE, 1, {"name": "x:B", "new": HOLE}], DEEP),
    "a new name": pack([kinds.DEFINE, 1, {"name": "x:C"}]),
}


@pytest.mark.parametrize("record", BAD_RECORDS.values(), ids=BAD_RECORDS)
def test_a_bad_record_withholds_its_instrument_alone_and_reaches_no_client(world, origin, record, caplog):
    application = world.application("c", "e", checked=False)
    application.subscribe("x:*", every_update=True)
    world.run(0.5)
    origin.writers[1].book.seq = 3
    origin.inject(record)
    origin.update()
    world.run(2)
    for counters in (feeds_of(world, name).counters for name in "re"):
        assert (counters.malformed_upstream, counters.following_errors, counters.snapshots) == (1, 0, 3)
    assert application.is_live(2) and application.notices() == ["connected"] and not tracebacks(caplog)


@pytest.mark.parametrize("value", [0, 127, 128, 255, 256, 65_535, 65_536, 99_999, 1 << 32, -1, None, "id"])
def test_a_records_id_is_read_in_each_of_its_encodings_whatever_follows(value):
    assert peek(with_raw([kinds.DELTA, value, HOLE], DEEP)) == (kinds.DELTA, value)


def test_a_bad_event_in_a_history_becomes_a_gap(world):
    origin = Origin(world, "h")
    origin.writers[0].trade("1", (1, 0), (1, 0), None, 1, 1)
    origin.feed.instruments[0].events.append(2, 0, with_raw([kinds.BREAK, 0, 2, 1, 1, 1, 1, HOLE], b"\xa1\xff"))
    origin.writers[0].trade("2", (1, 0), (1, 0), None, 1, 1)
    world.run(0.1)
    world.relay("r", "h")
    world.run(0.3)
    loaded = feed_at(world, "r").instruments[0]
    assert [unpack_one(each)[0] for each in loaded.events.items] == [kinds.TRADE, kinds.GAP, kinds.TRADE]
    assert not loaded.withheld


@pytest.mark.parametrize("method", ["take_run", "take_state", "take_event"])
def test_a_bug_with_one_instrument_is_logged_as_ours_and_withholds_it_alone(world, origin, monkeypatch, caplog, method):
    monkeypatch.setattr(MirroredInstrument, method, broken(KeyError("a bug")))
    origin.update(1)
    origin.writers[1].trade("1", (1, 0), (1, 0), None, 1, 1)
    world.run_until(lambda: world.run(0.0001) or withheld(world, "r") == [None, OURS] or caplog.records, 1)
    monkeypatch.undo()
    world.run(2.5)
    counters = feeds_of(world, "r").counters
    assert counters.following_errors and not counters.malformed_upstream and set(tracebacks(caplog)) == {KeyError}
    assert counters.snapshots == 3 and not any(withheld(world, "e"))
    assert feed_at(world, "e").instruments[1].book.snapshot() == origin.writers[1].book.snapshot()


def test_a_bug_with_one_feed_reloads_it_and_leaves_another_alone(world, caplog):
    first, second = Origin(world, "h"), Origin(world, "g", feed="y")
    world.relay("r", "h", "g")
    world.run(1)
    feeds = feeds_of(world, "r")
    feeds.slots["x"].follower.mirror.take = broken(RuntimeError("a bug"))
    for origin in (first, second):
        origin.update()
    world.run(1)
    assert (feeds.counters.following_errors, feeds.counters.snapshots, tracebacks(caplog)) == (1, 6, [RuntimeError])
    for origin in (first, second):
        assert feed_at(world, "r", origin.feed.name).instruments[0].book.snapshot() == origin.writers[0].book.snapshot()


def test_a_bug_with_one_upstream_is_not_blamed_on_it_and_the_standby_takes_over(world, caplog):
    _, standby = Origin(world, "h"), Origin(world, "s")
    world.relay("r", "h", "s")
    world.run(1)
    feeds = feeds_of(world, "r")
    feeds.upstreams[0]._on_status = broken(TypeError("a bug"))
    world.run(0.5)
    assert feed_at(world, "r").epoch == standby.feed.epoch and "internal error" in feeds.upstreams[0].failure
    assert (feeds.counters.following_errors, feeds.counters.malformed_upstream) == (1, 0)


def test_a_bug_in_judging_one_hop_is_that_feeds_fault_until_it_is_gone(world, caplog):
    Origin(world, "h"), Origin(world, "g", feed="y")
    world.relay("r", "h", "g")
    world.run(1)
    follower = feeds_of(world, "r").slots["x"].follower
    follower.trouble = broken(KeyError("a bug"))
    world.run(0.5)
    assert [feed_at(world, "r", name).fault for name in "xy"] == [f"relay r:1: {OURS}", None]
    del follower.trouble
    world.run(0.5)
    assert feed_at(world, "r").fault is None and set(tracebacks(caplog)) == {KeyError}


def test_a_bug_in_freeing_an_old_epoch_does_not_disturb_the_new_one(world, monkeypatch, caplog):
    primary, standby = Origin(world, "h"), Origin(world, "s")
    world.relay("r", "h", "s")
    world.run(1)
    monkeypatch.setattr(MirroredInstrument, "objects", broken(KeyError("a bug")))
    primary.host.kill()
    world.run(1)
    feed = feed_at(world, "r")
    assert (feed.epoch, feed.fault, withheld(world, "r")) == (standby.feed.epoch, None, [None, None])
    assert (feeds_of(world, "r").counters.following_errors, tracebacks(caplog)) == (1, [KeyError])


@pytest.mark.parametrize("field", ["path", "epoch", "seq", "clock_ns", "fault", "heard_ns"])
def test_one_unusable_offer_is_reported_and_leaves_the_upstreams_other_feeds(world, field):
    def spoil(message):
        records = unpack(message)
        if records[0][0] != kinds.STATUS:
            return [message]
        feeds = records[0][3]["feeds"]
        feeds.insert(0, feeds[0] | {"name": "y", field: HOLE})
        return [with_raw(records[0], DEEP)]

    Origin(world, "h")
    world.route("h", "r").tamper = spoil
    world.relay("r", "h")
    world.run(1)
    feeds = feeds_of(world, "r")
    assert list(feeds.slots) == ["x"] and withheld(world, "r") == [None, None] and feed_at(world, "r").fault is None
    assert "cannot be followed" in feeds.refusals[0] and not feeds.counters.following_errors


def test_a_bug_while_serving_one_request_is_told_to_that_peer_as_ours(world, origin, monkeypatch, caplog):
    monkeypatch.setattr(origin.trunk.monitor, "report", broken(KeyError("a bug")))
    link = Host(world, "top").dial(Address("h", 1))
    link.send(pack([kinds.INSPECT, 1, 0]))
    world.run(0.5)
    assert [unpack_one(reply)[:2] for reply in link.receive(9)] == [[kinds.CLOSE, "internal_error"]]
    assert (origin.trunk.counters.serving_errors, tracebacks(caplog)) == (1, [KeyError])
    assert feed_at(world, "e").fault is None


def test_no_request_is_taken_for_a_bug_of_ours(world, origin):
    epoch, rng, refused = origin.feed.epoch, random.Random(0), 0
    introduction = {"node": "n", "name": "n", "address": "a:1", "following": {epoch: True}}
    sound = [
        [kinds.POLL, 1, 0, introduction],
        [kinds.REPLAY, epoch, 1, 0, 4096],
        [kinds.FETCH, epoch, 1, 5, [[0, None], [1, 1]], 4096],
        [kinds.INSPECT, 1, 5],
    ]
    origin.host.listener.grant = lambda peer: world.hosts["r"].listener.grant(peer)
    for now_ns in range(5000):
        try:
            if isinstance(request := next(read_requests(mutate(pack(rng.choice(sound)), rng))), TrunkRequest):
                origin.trunk.serve(b"peer", request, now_ns)
        except Malformed:
            refused += 1
    assert refused > 1000 and origin.trunk.counters.serving_errors == 0


@pytest.mark.parametrize("seed", range(6))
def test_no_message_from_upstream_is_taken_for_a_bug_of_ours(world, seed):
    rng, venue = random.Random(seed), world.venue("AB")

    def spoil(message):
        records = unpack(message)
        if len(records) > 1 and records[1][0] == kinds.BATCH and rng.random() < 0.3:
            records[1][3] = [mutate(each, rng) if rng.random() < 0.5 else each for each in records[1][3]]
            return [b"".join(map(pack, records))]
        return [mutate(message, rng) if rng.random() < 0.1 else message]

    world.route("h", "r").tamper = spoil
    world.handler("h", venue)
    world.relay("r", "h")
    venue.keep_busy(100)
    world.run(8)
    counters = feeds_of(world, "r").counters
    assert counters.malformed_upstream > 10 and counters.following_errors == 0


def test_whatever_state_record_passes_the_check_a_client_can_read_and_a_relay_can_encode_again():
    rng, passed = random.Random(0), 0
    fields = {"state": LIVE, "last": [1, 0], "new": {"a": [1]}}
    sound = [
        [kinds.RUN, 0, 3, 2, 1, 1, [0, 2], [1, 1], pack_flat([1, 0, 0, 1, 5, 5])],
        [kinds.DELTA, 0, 2, 1, 1, 1, [0], [1], fields],
        [kinds.SNAPSHOT, 0, 2, 1, 1, 1, [0], [1], fields, [0, 0, 0]],
    ]
    for _ in range(5000):
        data, book = mutate(pack(rng.choice(sound)), rng), Replica(0)
        try:
            record = decode_for_relaying(data)
            if not isinstance(record, LevelsRecord):
                continue
            book.resume_at(max(record.seq - record.count, 0))
            book.apply(record)
        except Malformed:
            continue
        passed += 1
        if isinstance(record, Run):
            assert len(record.updates()) == record.count
        assert len(unpack(data + book.snapshot())) == 2
    assert passed > 500
