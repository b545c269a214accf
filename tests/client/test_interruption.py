"""An exception at each line that an SDK call runs, in turn, loses and repeats nothing."""

import asyncio
import gc
import itertools
import random
import signal
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import bookcast
import bookcast_core
from bookcast import AsyncClient, Bar, Book, Client, Notice, Phase, Trade, TradeBreak, TradeGap
from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from simulator.world import World
from support.applications import are_consecutive, trade_numbers
from support.realtime import wait_for
from support.virtual_clients import blocking, virtual_client

OURS = tuple(f"{Path(package.__file__).parent}/" for package in (bookcast, bookcast_core))
ERRORS = (KeyboardInterrupt, ValueError, TimeoutError, KeyError, TypeError, SystemExit, RuntimeError, ZeroDivisionError)


class Saboteur:
    """Raises at each line once, at the first call that runs it `skips` times in all. A call is retried until it ends.

    So the lines that recover from one exception are themselves interrupted.
    """

    def __init__(self, skips=0):
        self.hit, self.met, self.skips = set(), Counter(), skips
        self._errors = itertools.cycle(ERRORS)
        self._raised = None

    def __call__(self, function, *arguments, **options):
        while True:
            self._raised, tracer = None, sys.gettrace()
            gc.disable()  # the finalisers of an earlier world's relays are not the SDK's
            sys.settrace(self._on_call)
            try:
                result = function(*arguments, **options)
            except BaseException as error:
                if self._raised is None:
                    raise
                assert error is self._raised, f"{self._raised!r} became {error!r}"
            else:
                assert self._raised is None, f"{self._raised!r} was swallowed"
                return result
            finally:
                sys.settrace(tracer)
                gc.enable()

    def _on_call(self, frame, event, _):
        return self._on_line if frame.f_code.co_filename.startswith(OURS) else None

    def _on_line(self, frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in self.hit:
            self.met[place] += 1
            if self.met[place] > self.skips:
                self.hit.add(place)
                if asyncio._get_running_loop() and asyncio.current_task() is None:
                    raise ValueError("in a callback, so the loop logs it and the call must go on")
                self._raised = next(self._errors)(f"at {place}")
                raise self._raised
        return self._on_line

    def files(self):
        return {Path(file).name for file, _ in self.hit}


def tape(events, instrument):
    kept = (Trade, TradeBreak, Phase, TradeGap, Bar)
    found = [each for each in events if isinstance(each, kept) and each.instrument == instrument]
    return [each for each in found if getattr(each, "final", True)]


def play(kind, seed, attempt):
    """One client is interrupted and one is not, through a reconnect and a failover. They must have the same tapes."""
    world, rng = World(seed), random.Random(seed)
    venue = world.venue("ABCD")
    handlers = [world.handler(name, venue) for name in ("h", "standby")]
    relay = world.relay("r", "h", "standby")
    world.run(0.5)
    venue.trade("D")
    control, judge = world.application("control", "r"), world.application("judge", "r")
    judge.sleep()
    judge.depths = {None, 2}
    client, network = virtual_client(kind, world, "r")
    for pattern, options in ("x:A", {"bars": [1, 2]}), ("x:B*", {"every_update": True}), ("x:C", {"depth": 2}):
        control.subscribe(pattern, **options)
        attempt(client.subscribe, pattern, **options)
    attempt(client.subscribe, "x:typo")
    control.subscribe("x:C", depth=2, bars=1)

    def read(seconds):
        until_ns = world.now + seconds * SECOND
        while world.now < until_ns:
            roll = rng.random()
            if roll < 0.1:
                judge._check_book(attempt(client.book, "x:A"))
                world.run(0.03)
            for event in attempt(client.poll, 0.05) if roll < 0.5 or not venue.open else [attempt(next, client)]:
                judge.take(event)

    def announce(kind, *fields):
        for host in handlers:
            for key in ("x:a", "x:b"):
                host.node.publication.writers[key]._event(kind, world.now, world.now + 1, *fields)
            host.wake()

    venue.open = False
    read(0.1)
    venue.open = True
    venue.keep_busy(40)
    read(0.4)
    announce(kinds.PHASE, "halted")
    announce(kinds.BREAK, "1")
    venue.trade("A")
    venue.trade("B")
    assert len(attempt(client.instruments)) == 4
    history = attempt(client.trades, "x:D")
    venue.trade("D")
    handle = attempt(client.subscribe, "x:D", "x:A", depth=2)
    read(0.3)
    relay.drop_connections()
    announce(kinds.GAP, None, None, "the venue lost some")
    venue.trade("A")
    venue.trade("B")
    read(0.9)
    venue.trade("D")
    bars = attempt(client.bars, "x:C", 1)
    attempt(client.subscribe, "x:C", depth=2, bars=1)
    read(0.2)
    attempt(handle.close)
    assert trade_numbers(history + judge.of(Trade, "x:D")) == list(range(1, len(history + judge.of(Trade, "x:D")) + 1))
    assert len(history + judge.of(Trade, "x:D")) >= 3
    # Thousands of exceptions in a row can outlast `max_age`, and the updates of that time are then rightly stale.
    for _, books in itertools.groupby(judge.of(Book, "x:B"), lambda book: "too late" in (book.reason or "")):
        updates = list(dict.fromkeys(book.seq for book in books if book.state == "live"))
        assert not updates or are_consecutive(updates)
    handlers[0].kill()
    read(1.2)
    announce(kinds.PHASE, "open")
    read(1.6)
    venue.open = False
    read(0.6)

    for name in ("x:A", "x:B"):
        assert tape(judge.events, name) == tape(control.events, name)
    streamed, expected = ([bar for bar in each.of(Bar, "x:C") if bar.final] for each in (judge, control))
    assert bars + streamed == expected and judge.of(Trade, "x:C") == control.of(Trade, "x:C")
    assert {type(each) for each in tape(judge.events, "x:A")} == {Trade, TradeBreak, Phase, TradeGap, Bar}
    assert judge.is_current(venue, "ABC") and attempt(client.book, "x:D").state == "stale"
    assert "malformed" not in judge.notices() and {"epoch_change", "unmatched"} <= set(judge.notices())
    sessions = [each for each in relay.node.sessions.by_peer.values() if each.name == "client"]
    assert len(sessions[-1].subscriptions) == 5 and len(network.host.links) == 1
    attempt(client.close)
    assert not network.host.links


@pytest.mark.parametrize(("kind", "skips"), [(Client, 0), (AsyncClient, 0), (Client, 3), (Client, 40)])
def test_an_exception_at_each_line_leaves_the_tape_whole(kind, skips):
    saboteur = Saboteur(skips)
    for seed in itertools.count(100 * skips):
        hits = len(saboteur.hit)
        play(kind, seed, saboteur)
        if len(saboteur.hit) == hits or (skips and seed % 100 == 2):
            break
    assert len(saboteur.hit) > 800
    assert saboteur.files() >= {"calls.py", "undo.py", "series.py", "queries.py", "levels.py", "wire.py"}


@contextmanager
def no_descriptor_left(kind, relay):
    def use():
        client = blocking(kind(relay.address))
        client.instruments()
        client.close()

    use()
    before = psutil.Process().num_fds()
    yield
    wait_for(lambda: psutil.Process().num_fds() <= before + 3 * (kind is AsyncClient))  # the loop's own


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a half-made object's sockets are closed as it is dropped
@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_an_exception_at_each_line_on_real_sockets_leaks_none(kind, relay):
    attempt, events = Saboteur(), []
    with no_descriptor_left(kind, relay):
        client = blocking(kind(relay.address))
        attempt(client.fileno)
        attempt(client.subscribe, "sim:BTCUSD")
        while len(trade_numbers(events)) < 30:
            events += [attempt(next, client), *attempt(client.poll, 0.05)]
        attempt(client.close)
    assert are_consecutive(trade_numbers(events)) and not [each for each in events if isinstance(each, TradeGap)]
    assert "malformed" not in {each.kind for each in events if isinstance(each, Notice)}
    assert attempt.files() >= {"sockets.py", "wakeup.py", "waits.py" if kind is AsyncClient else "wake_signal.py"}


@pytest.mark.timeout(method="thread")
def test_a_storm_of_real_signals_leaves_the_tape_whole(relay):
    def interrupt(_, frame):
        if frame.f_code.co_filename.startswith(OURS) and frame.f_code.co_name != "wait" and rng.random() < 0.3:
            raise ValueError("the alarm")

    rng, events, interruptions = random.Random(0), [], 0
    with Client(relay.address) as client:
        client.subscribe("sim:BTCUSD", every_update=True)
        old = signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
        try:
            while interruptions < 100 or len(trade_numbers(events)) < 30:
                try:
                    events += client.poll(0.05)
                    for event in client:
                        events.append(event)
                        break
                except ValueError as error:
                    assert str(error) == "the alarm"
                    interruptions += 1
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, old)
    assert are_consecutive(trade_numbers(events))
    assert "malformed" not in {each.kind for each in events if isinstance(each, Notice)}
