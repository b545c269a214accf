"""Chores leave everything sound at each yield. Here each is put off at every one, while the network fails around it."""

import pytest

from bookcast_core.freshness import MS
from bookcast_relay import chores, faults, node
from bookcast_relay.fanout import delivery
from bookcast_relay.session import registry, service
from simulator.chaos import Chaos


@pytest.fixture(autouse=True)
def overloaded(monkeypatch):
    turn, start = node.Relay.turn, chores.Chores.start

    def put_off(chore):
        yield 1
        yield from chore

    def fail(self, error, activity):
        pytest.fail(f"an internal error while {activity}: {error!r}")

    for module in chores, registry, delivery:
        monkeypatch.setattr(module, "STEP_COST", 1)
    monkeypatch.setattr(service, "_ATTACHMENTS_PER_PAGE", 1)
    monkeypatch.setattr(chores.Budget, "spend", lambda self, cost: False)
    monkeypatch.setattr(chores.Chores, "start", lambda self, chore: start(self, put_off(chore)))
    monkeypatch.setattr(chores.Chores, "step", lambda self: start(self, self._waiting.popleft()))
    monkeypatch.setattr(node.Relay, "turn", lambda self: max(turn(self), self._network.now_ns() + 5 * MS))
    monkeypatch.setattr(faults.Faults, "note", fail)


@pytest.mark.parametrize("seed", range(20))
def test_the_promises_hold_with_one_step_of_work_a_turn(seed):
    chaos = Chaos(seed)
    chaos.run()
    assert all(application.events for application in chaos.applications)
