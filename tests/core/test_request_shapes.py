import random

import pytest

from bookcast_core.protocol.wire import Malformed, pack, requests


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (b"\x92\x45" + b"\x91" * 1000 + b"\x01", "nested 64 deep"),
        (b"\x92\x45" + b"\x81\xa1a" * 1000 + b"\x01", "nested 64 deep"),
        (b"\x92\x45" + b"\x91" * 100_000 + b"\x01", "not msgpack"),
        (pack([69, [[[]] * 4000] * 3]), "20,480 values"),
        (pack([69, [[1 << 70] * 4000] * 3]), "20,480 values"),
        (pack([69, [[1] * 4000] * 6]), "20,480 values"),
        (pack([69, [1] * 5000]), "not msgpack"),
        (pack([69, "x" * 100])[:-1], "ends inside"),
        (b"", "starts with its kind"),
        (pack([]), "starts with its kind"),
        (pack([[69]]), "starts with its kind"),
        (pack("x" * 100), "starts with its kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_of_a_harmful_shape_is_refused_by_name(message, cause):
    with pytest.raises(Malformed, match=cause):
        list(requests(message))


def test_the_limits_are_for_each_record_and_records_are_decoded_as_they_are_taken():
    record = [66, 1, "d:*", {"bars": [1 << 70]}, "x" * 1000]
    taken = requests(pack(record) * 500 + b"\xc1")
    assert [next(taken) for _ in range(500)] == [record] * 500
    with pytest.raises(Malformed):
        next(taken)


def test_a_fetch_of_as_many_instruments_as_an_array_may_hold_is_accepted():
    fetch = [54, "epoch", 1, None, [[number, None] for number in range(4096)], 1000]
    assert list(requests(pack(fetch))) == [fetch]


def test_damaged_requests_raise_nothing_but_malformed():
    rng, refused = random.Random(1), 0
    for _ in range(3000):
        message = bytearray(pack([66, 1, "d:*", {"depth": 5, "bars": [1, 1 << 70]}, 0]) * rng.choice([1, 4]))
        message[rng.randrange(len(message))] = rng.randrange(256)
        try:
            assert all(type(record[0]) is int for record in requests(bytes(message)))
        except Malformed:
            refused += 1
    assert 0 < refused < 3000
