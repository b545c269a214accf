"""A node tells operators its worst recent turn."""

import gc
import selectors
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

from bookcast_core.freshness import MS, SECOND
from bookcast_core.metering.turns import TurnMeter
from bookcast_core.transport.address import Address
from bookcast_ops.monitor import probe
from bookcast_ops.runtime import runner


class Clocks:
    now_ns = cpu_ns = 0

    def __init__(self):
        self.meter = TurnMeter(lambda: self.now_ns, lambda: self.cpu_ns)

    def turn(self, elapsed_ms, cpu_ms, after_seconds=0):
        self.now_ns += after_seconds * SECOND
        self.meter.start()
        self.now_ns += elapsed_ms * MS
        self.cpu_ns += cpu_ms * MS
        self.meter.stop()
        facts = self.meter.facts()
        return facts["worst_turn_ms"], facts["worst_turn_cpu_ms"]


def test_the_worst_elapsed_and_cpu_times_may_be_of_different_turns():
    clocks = Clocks()
    assert [clocks.turn(90, 2), clocks.turn(30, 30), clocks.turn(5, 5)] == [(90, 2), (90, 30), (90, 30)]


def test_the_wait_between_turns_is_not_counted():
    assert Clocks().turn(3, 1, after_seconds=5) == (3, 1)


def test_a_long_turn_is_shown_for_at_least_a_minute_and_then_forgotten():
    clocks = Clocks()
    clocks.turn(400, 300, after_seconds=59)
    assert [clocks.turn(2, 1, after_seconds=seconds) for seconds in (1, 59, 1)] == [(400, 300), (400, 300), (2, 1)]


def test_a_running_node_reports_its_worst_turn(handler):
    address = Address.parse(handler.address)
    while not (report := probe.status(address))["worst_turn_cpu_ms"]:
        pass
    assert report["worst_turn_ms"] > 0


def test_a_working_node_collects_though_it_frees_as_much_as_it_makes():
    """Otherwise a failover leaves the next pass every object of the new epoch to walk."""
    meter, old = runner.report_vitals(SimpleNamespace()), [[] for _ in range(30_000)]
    gc.collect()
    meter.start()
    new = [old.pop().clear() or [] for _ in range(30_000)]
    time.sleep(0.02)
    meter.stop()
    assert len(gc.get_objects(0)) + len(gc.get_objects(1)) < len(new) // 10


def test_an_event_loop_is_handed_ready_sockets_a_share_at_a_time_and_none_that_has_gone(monkeypatch):
    monkeypatch.setattr(runner, "_SOCKETS_PER_TURN", 4)
    with ExitStack() as stack, runner.TimedSelector(TurnMeter()) as selector:
        sockets = [stack.enter_context(each) for _ in range(5) for each in socket.socketpair()]
        for each in sockets:
            selector.register(each, selectors.EVENT_WRITE)
        first = [key.fileobj for key, _ in selector.select(0)]
        selector.unregister(gone := next(each for each in sockets if each not in first))
        rest = [key.fileobj for _ in range(2) for key, _ in selector.select(0)]
        assert len(first) == 4 and sorted([*first, *rest, gone], key=sockets.index) == sockets
        behind_since_ns = selector.behind_since_ns
        for _ in range(3):
            selector.select(0)
        assert selector.behind_since_ns == behind_since_ns is not None
        for each in list(selector.get_map())[4:]:
            selector.unregister(each)
        assert len(selector.select(0)) == 4 and selector.behind_since_ns is None
