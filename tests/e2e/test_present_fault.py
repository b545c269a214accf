"""A stale book names the hop that is at fault now, whatever has restarted below it meanwhile."""

import pytest

from bookcast import Book


def reason(application, name):
    return application.of(Book, name)[-1].reason


@pytest.mark.parametrize("restarted", [["edge"], ["core"], ["core", "edge"]])
def test_nodes_that_restart_below_a_frozen_handler_are_not_blamed(world, restarted):
    venue, upstreams = world.venue("A"), {"core": "h", "edge": "core"}
    world.handler("h", venue)
    for name, upstream in upstreams.items():
        world.relay(name, upstream)
    application = world.application("c", "edge")
    application.subscribe("x:*")
    world.run_until(lambda: application.is_live(1), 5)
    world.hosts["h"].freeze()
    for name in restarted:
        world.hosts[name].kill()
        world.run(2.5)
        world.relay(name, upstreams[name])
    world.run(4)
    assert reason(application, "x:A") == "relay core:1: upstream h:1 is silent"
    world.hosts["h"].thaw()
    world.run_until(lambda: application.is_live(1), 10)


def test_a_relay_that_restarts_with_one_of_its_feeds_says_why_it_lacks_the_other(world):
    world.handler("h", world.venue("A"))
    world.handler("k", world.venue("B", name="y"))
    world.relay("r", "h", "k")
    application = world.application("c", "r")
    application.subscribe("*")
    world.run_until(lambda: application.is_live(2), 5)
    world.hosts["k"].kill()
    world.hosts["r"].kill()
    world.relay("r", "h", "k")
    world.run(4)
    assert (reason(application, "x:A"), reason(application, "y:B")) == (None, "relay r:1: upstream k:1 is unreachable")


def test_a_fault_that_is_over_does_not_circle_between_relays_that_follow_each_other(world):
    venue = world.venue("A")
    relays = world.relay("a", "h", "b"), world.relay("b", "a")
    world.run(1)
    assert "h:1 is unreachable" in relays[0].node.report(0)["unreached"]
    world.handler("h", venue)
    world.run(2)
    assert [each.node.report(0)["unreached"] for each in relays] == [None, None]


def test_a_session_that_waits_to_be_caught_up_on_one_feed_keeps_the_other_current(world, monkeypatch):
    venue = world.venue("A")
    world.handler("h", venue)
    world.handler("k", world.venue("B", name="y"))
    sessions = world.relay("r", "h", "k").node.sessions
    application = world.application("c", "r")
    application.subscribe("*")
    world.run_until(lambda: application.is_live(2), 5)
    monkeypatch.setattr(sessions, "work", lambda now_ns: sessions.delivery.needy.clear() or 0)  # as behind a crowd
    venue.update("NEW", [("1", "1")])
    world.run(3)
    assert application.states() == {"x:A": "stale", "y:B": "live"}
