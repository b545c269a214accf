"""A follower joins runs and folds them late. Nobody downstream may be able to tell."""

import random
from itertools import pairwise

import pytest

from bookcast_core.book.replica import LIVE, BookState, Replica
from bookcast_core.feed import Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Run, decode, decode_all
from bookcast_core.protocol.wire import Malformed, as_array, pack, pack_flat, unpack_one
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.mirror import Mirror
from bookcast_handler.publish.publication import Publication


class Pair:
    def __init__(self, instruments):
        self.publication = Publication(Feed[BookState]("x", "sim", "e", 0, 1 << 28))
        self.counters = TrunkCounters()
        self.mirror = Mirror(Feed[Replica]("x", "sim", "e", 0, 1 << 28), self.counters)
        self.writers = [self.publication.define(f"x:{number}") for number in range(instruments)]
        for writer in self.writers:
            writer.stage_snapshot([("100", "1")], [])
            writer.commit(1, 1, LIVE)
        self.turn(self.publication.outbox.take())

    def turn(self, *batches):
        """What the relay would pass on, by id."""
        for batch in batches:
            list(self.mirror.take(batch, 0, sum(map(len, batch))))
        self.mirror.close_runs()
        passed = {number: list(records) for number, records in self.mirror.verified.items()}
        for number, records in self.mirror.changed.items():
            passed[number] = passed.get(number, []) + records
        self.mirror.forget_changes()
        return passed


def one_by_one(records):
    return [update for each in decode_all(b"".join(records)) if isinstance(each, Run) for update in each.updates()]


@pytest.mark.parametrize("seed", range(20))
def test_every_update_keeps_its_levels_and_times_however_runs_are_joined(seed):
    rng, pair, now_ns = random.Random(seed), Pair(300), 10**18
    chosen = [0, 127, 128, 255, 256, 299]  # ids of each length
    published, passed = {number: [] for number in chosen}, {number: [] for number in chosen}
    for _ in range(40):
        batches = []
        for _ in range(rng.randint(1, 8)):
            for _ in range(rng.randint(1, 12)):
                number, now_ns = rng.choice(chosen), now_ns + rng.choice([0, 7, 10**5, 10**10])
                writer, ts_event, count = pair.writers[number], now_ns - rng.randrange(10**6), rng.choice([0, 1, 3, 50])
                keys = rng.choices(range(-80, 80), k=count)
                sizes = rng.choices([0, 1, 70_000, 2**64 - 1, 2**70], [50, 50, 50, 1, 0.2], k=count)
                writer.stage_keys(keys, sizes)
                writer.commit(ts_event, now_ns, LIVE)
                published[number].append(Run(number, writer.book.seq, 1, ts_event, now_ns, keys, sizes))
                if rng.random() < 0.03:
                    writer.trade("1", (1, 0), (1, 0), None, ts_event, now_ns)
                elif rng.random() < 0.03:
                    writer.digest()
            batches.append(pair.publication.outbox.take())
        for number, records in pair.turn(*batches).items():
            passed[number] += records
        number = rng.choice(chosen)
        assert pair.mirror.copies[number].book.snapshot() == pair.writers[number].book.snapshot()
    assert not pair.mirror.unjoined and pair.counters.updates == sum(each.book.seq for each in pair.writers)
    for number in chosen:
        for records in passed[number], pair.mirror.copies[number].states.items:
            assert one_by_one(records) == published[number]


def run(number, seq, keys=(0,), sizes=(1,)):
    return pack([kinds.RUN, number, seq, 1, 5, 5, list(keys), list(sizes)])


def test_a_turns_runs_go_on_as_one():
    [record] = Pair(1).turn([run(0, 2)], [run(0, 3, [2])], [run(0, 4, [4])])[0]
    assert unpack_one(record)[:8] == [kinds.RUN, 0, 4, 3, 5, 5, [0, 2, 4], [1, 1, 1]]


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize(
    "spoil",
    [
        lambda seq: run(0, seq + 9),
        lambda seq: run(0, seq, [0, 2]),
        lambda seq: run(0, seq, [0], [1.5]),
        lambda seq: run(0, seq, ["0"]),
        lambda seq: run(0, seq)[:-1],
        lambda seq: b"\x9a" + run(0, seq)[1:] + b"\xc0" + b"\x91" * 200_000 + b"\x00",
    ],
)
def test_a_bad_run_among_good_ones_withholds_its_instrument_alone(spoil, place):
    pair, records = Pair(2), [run(0, seq) for seq in (2, 3, 4)]
    records[place] = spoil(2 + place)
    passed = pair.turn([*records, run(1, 2)])
    assert passed.get(0, []) == records[:place] and passed[1] == [run(1, 2)]
    assert [bool(each.withheld) for each in pair.mirror.copies] == [True, False]


def test_uneven_columns_cannot_make_up_for_each_other():
    pair = Pair(1)
    assert pair.turn([run(0, 2, [0, 2], [1]), run(0, 3, [4], [1, 1])]) == {} and pair.mirror.copies[0].withheld


@pytest.mark.parametrize("seed", range(4))
def test_a_fuzzed_run_is_passed_on_only_if_it_gives_a_reader_the_relays_book(seed):
    rng = random.Random(seed)
    for _ in range(500):
        pair, records = Pair(2), [bytearray(run(0, seq, [-40, seq], [300, 0])) for seq in (2, 3, 4)]
        readers = [Replica(number) for number in range(2)]
        for reader, writer in zip(readers, pair.writers):
            reader.join(decode(writer.book.snapshot()))
        rng.choice(records)[rng.randrange(len(records[0]))] = rng.randrange(256)
        try:
            passed = pair.turn([*map(bytes, records)])
        except Malformed:  # the follower then withholds every instrument
            continue
        for number, reader in enumerate(readers):
            for record in decode_all(b"".join(passed.get(number, []))):
                reader.apply(record)
            copy = pair.mirror.copies[number]
            assert copy.withheld or copy.book.levels.sides() == reader.levels.sides()


@pytest.mark.parametrize("count", [0, 15, 16, 65_535, 65_536])
def test_flat_values_come_back_and_must_be_as_many_as_was_said(count):
    values = list(range(-5, count - 5))
    assert unpack_one(as_array(pack_flat(values), count)) == values
    with pytest.raises(Malformed):
        unpack_one(as_array(pack_flat([*values, 1]), count))


@pytest.mark.parametrize("instruments", [1, 7, 1000])
@pytest.mark.parametrize("turn_ms", [1, 200])
def test_digests_come_round_every_two_seconds_and_never_all_at_once(instruments, turn_ms):
    publication, times = Pair(instruments).publication, {number: [] for number in range(instruments)}
    for now_ns in range(SECOND, 11 * SECOND, turn_ms * MS):
        publication.write_digests(now_ns, beating=True)
        records = publication.outbox.take()
        assert len(records) <= instruments * turn_ms // 1500 + 2 or now_ns < 1.01 * SECOND
        for record in records:
            times[unpack_one(record)[1]].append(now_ns)
    for each in times.values():
        assert len(each) in (5, 6) and max(later - then for then, later in pairwise(each)) <= 2.2 * SECOND
