"""A little seeded fuzzing of each parser, and each input that has ever made one fail. `make fuzz` does much more."""

import random

import pytest

from bookcast_core.protocol.subscription import SubscriptionSpec
from fuzz.mutation import Mutator
from fuzz.targets import TARGETS, SessionRequests, Target
from support.paths import TESTS

REGRESSIONS = sorted((TESTS / "fuzz").glob("regressions/*"))


@pytest.mark.parametrize("name", TARGETS)
def test_changed_messages_harm_nobody_else_and_meet_no_bug(name):
    target, rng = TARGETS[name], random.Random(0)
    seeds = target.seeds()
    mutator = Mutator(rng, seeds)
    for data in [*seeds, *(mutator.mutate(rng.choice(seeds)) for _ in range(40))]:
        target.run(data)


@pytest.mark.parametrize("path", REGRESSIONS, ids=lambda path: path.name)
def test_an_input_that_once_failed_now_passes(path):
    TARGETS[path.name.split("-")[0]].run(path.read_bytes())


def test_a_bug_that_a_node_contains_is_still_a_finding(monkeypatch):
    target = Target(SessionRequests())
    seed = target.seeds()[0]
    target.run(seed)
    monkeypatch.setattr(SubscriptionSpec, "as_served", lambda spec: None.absent)
    with pytest.raises(AssertionError, match="a bug was logged"):
        target.run(seed)
