from types import SimpleNamespace

from bookcast_core.freshness import MS
from bookcast_relay.chores import Chores
from bookcast_relay.fanout.cadences import Cadences
from bookcast_relay.fanout.proof import older


class ChangedView:
    restate, seq = False, 0
    channel = SimpleNamespace(
        instrument=SimpleNamespace(book=SimpleNamespace(seq=1)), listing=SimpleNamespace(ended_ns=None)
    )

    def __init__(self, session, interval_ns):
        self.members, self.interval_ns = {session: []}, interval_ns

    def publish(self, to_send):
        to_send |= self.members


def test_a_session_with_more_views_than_can_be_served_holds_up_no_other():
    cadences, to_send = Cadences(Chores(), on_fault=None), {}
    for _ in range(10_000):
        cadences.add(ChangedView("greedy", 10 * MS), (0,), 0)
    cadences.add(ChangedView("modest", 50 * MS), (0,), 0)
    for now_ns in range(0, 200 * MS, MS):
        cadences.schedule((now_ns,), now_ns)
        for _ in range(5 * bool(cadences.rounds)):
            cadences.publish_one(to_send)
    assert list(to_send) == ["modest"]
    assert older((200 * MS,), cadences.covered([50 * MS])) == (200 * MS,)
    assert older((200 * MS,), cadences.covered([10 * MS, 50 * MS])) == (10 * MS,)
