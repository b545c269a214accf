"""A record gets its type once, and its bytes are those that the msgpack package would write."""

import random

import grimp
import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import EventRecord, Record, Run, StateRecord, TradeRecord, Unreadable
from bookcast_core.protocol.replies import REPLIES, Open
from bookcast_core.protocol.requests import OtherVersion, read_requests
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import Malformed, pack, unpack, unpack_one
from support.damage import mutate

TRADE = [kinds.TRADE, 3, 9, 1, 4, 100, 101, "7", [10001, -2], [1, 0], "buy"]
PLAIN = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.text() | st.binary()


@given(st.recursive(PLAIN, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)))
def test_values_are_encoded_as_the_msgpack_package_encodes_them(value):
    assert pack(value) == msgpack.packb(value)


def test_an_integer_beyond_64_bits_survives_inside_a_typed_record():
    trade = REPLIES.read([*TRADE[:9], [2**200, -60], None, True])
    assert isinstance(trade, TradeRecord) and REPLIES.read(unpack_one(pack(trade))) == trade
    assert (trade.size, trade.late) == ((2**200, -60), True)


def test_an_unknown_kind_keeps_only_what_moves_a_sequence_on():
    assert REPLIES.read([9, 1, 5, 2, "new"]) == StateRecord(1, 5, 2)
    assert REPLIES.read([25, 1, 5, 1, 4, 10, 11, "new"]) == EventRecord(1, 5, 1, 4, 10, 11)
    assert REPLIES.read([120, "new"]) == Record()


def test_a_malformed_record_still_says_whose_it_is():
    unreadable = REPLIES.read_leniently([*TRADE[:8], [1, 61], [1, 0], None])
    assert (type(unreadable), unreadable.kind, unreadable.id, unreadable.seq) == (Unreadable, kinds.TRADE, 3, 9)
    assert "<= 60" in unreadable.problem


def test_an_error_that_is_not_the_records_fault_is_not_blamed_on_it(monkeypatch):
    def interrupt(value):
        raise ValueError("from a signal handler")

    monkeypatch.setattr("bookcast_core.protocol.wire.check_depth", interrupt)
    with pytest.raises(ValueError, match="from a signal handler"):
        REPLIES.read_leniently([kinds.DELTA, 0, 1, 1, 0, 0, [], [], {"new": 1}])


def test_nil_in_a_requests_map_means_the_default():
    [request] = read_requests(pack([kinds.SUBSCRIBE, 1, "x:*", dict.fromkeys(("books", "bars", "interval_ns")), 0]))
    assert request.spec == SubscriptionSpec()


@pytest.mark.parametrize("kind", [kinds.HELLO, kinds.POLL, kinds.DRAIN, kinds.INSPECT, kinds.SYMBOLS])
def test_another_version_is_recognised_whatever_its_shape(kind):
    assert list(read_requests(pack([kind, 2, "anything"]))) == [OtherVersion(2)]


def test_damaged_records_are_read_or_malformed_and_those_that_are_read_can_be_used():
    run = [kinds.RUN, 0, 3, 2, 1, 1, [0, 2], [1, 1], bytes([1, 0, 0, 1, 5, 5])]
    sound, rng, read = [TRADE, run, [kinds.OPEN, 0, "x:A", {"depth": 5, "bars": [10**9]}]], random.Random(0), 0
    for _ in range(5000):
        try:
            for record in map(REPLIES.read, unpack(mutate(pack(rng.choice(sound)), rng))):
                if isinstance(record, Run):
                    assert len(record.updates()) == record.count
                elif isinstance(record, Open):
                    assert record.spec.as_served().bars == tuple(sorted(set(record.spec.bars)))
                read += 1
        except Malformed:
            continue
    assert 300 < read < 5000


def test_no_source_file_is_in_an_import_circle():
    packages = "bookcast", "bookcast_core", "bookcast_handler", "bookcast_ops", "bookcast_relay"
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = ((module, each) for module in graph.modules for each in graph.find_modules_directly_imported_by(module))
    assert [(module, each) for module, each in imports if graph.chain_exists(each, module)] == []


def test_a_message_reads_the_same_in_one_call_as_record_by_record():
    rng = random.Random(16)
    run = [kinds.RUN, 3, 9, 2, 100, 101, [5, -6], [7, 0], pack([1, 0, 0, 1, 1, 1])[1:]]
    delta = [kinds.DELTA, 3, 10, 1, 100, 101, [5], [2**70], {"state": "live"}]
    known = [run, TRADE, delta, [kinds.SYNC, 3, None]]
    oddities = [None, True, 1.0, -1, 2**64, "", b"", [], {}, 15, 31, 99]
    for _ in range(3000):
        values = [list(each) for each in rng.choices(known, k=3)]
        changed = rng.choice(values)
        place = rng.randrange(len(changed) + 1)
        changed[place : place + rng.randrange(2)] = rng.choices(oddities, k=rng.randrange(2))
        assert repr(REPLIES.read_all(values)) == repr(list(map(REPLIES.read_leniently, values)))
