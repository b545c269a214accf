"""Very deep books and very many logs give the same answers by their quicker paths."""

import random

import pytest

from bookcast_core.book.levels import Levels
from bookcast_core.log import Log, LogPool


def sides_of(model):
    ordered = sorted(key for key, size in model.items() if size)
    keys = [[key for key in ordered if key % 2 == side] for side in (0, 1)]
    return tuple((each, [model[key] for key in each]) for each in keys)


@pytest.mark.parametrize("seed", range(4))
def test_many_changes_to_a_deep_book_equal_a_plain_fold(seed):
    rng, levels, model = random.Random(seed), Levels(), dict.fromkeys(range(-10_000, 10_000), 1)
    levels.pending = dict(model)
    for _ in range(12):
        low, step = rng.randrange(-15_000, 15_000), rng.choice([1, 2])
        changes = {rng.randrange(low, low + 9000, step): rng.randrange(3) for _ in range(rng.choice([300, 4000]))}
        levels.pending |= changes
        model |= changes
        assert levels.sides() == sides_of(model)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda keys, sizes: None,
        lambda keys, sizes: keys.reverse(),
        lambda keys, sizes: sizes.__setitem__(5, 0),
        lambda keys, sizes: keys.__setitem__(5, keys[4]),
        lambda keys, sizes: keys.__setitem__(5, keys[5] + 1),
        lambda keys, sizes: keys.__setitem__(-5, keys[-5] + 1),
    ],
)
def test_a_very_deep_snapshot_is_the_same_book_in_any_order(spoil):
    keys, sizes, levels = [*range(-70_000, 0, 2), *range(-70_001, 0, 2)], list(range(1, 70_002)), Levels()
    spoil(keys, sizes)
    levels.load(keys, sizes)
    assert levels.sides() == sides_of(dict(zip(keys, sizes)))


def test_a_pool_of_many_quiet_logs_keeps_its_budget_and_their_history_a_few_logs_at_a_time():
    class Counted(Log):
        def __getattribute__(self, name):
            visits[0] += name == "size"
            return super().__getattribute__(name)

    pool, visits, worst = LogPool(16 << 20), [0], 0
    quiet, busy = [Counted(pool) for _ in range(30_000)], Log(pool)
    for log in quiet:
        log.append(1, 0, b"x")
    for seq in range(1, 6000):
        visits[0] = 0
        busy.append(seq, seq, bytes(4000))
        worst = max(worst, visits[0])
        assert pool.used <= pool.budget
    assert busy.floor and all(log.items for log in quiet) and 0 < worst < 10_000


def test_a_log_can_still_be_written_after_its_full_pool_has_let_go_of_it():
    pool = LogPool(10_000)
    log = Log(pool)
    for seq in range(1, 200):
        log.append(seq, seq, bytes(100))
    pool.forget()
    log.append(200, 200, bytes(5000))
    assert log.read(199, 1) == ([bytes(5000)], 200)
