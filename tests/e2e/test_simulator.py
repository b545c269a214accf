"""Seeded chaos, and proof that it can fail."""

import logging

import pytest

from bookcast_core.book.joiner import Joiner
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol import kinds, wire
from bookcast_core.tape.repeats import Repeats
from bookcast_core.tape.splice import Splice, Splicer
from bookcast_handler.publish.bars import BarClock
from bookcast_handler.publish.node import Handler
from bookcast_relay.catchup.deltas import NetDeltas
from simulator.chaos import Chaos
from simulator.world import BrokenPromise, World


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize("first", range(0, 300, 25))
def test_the_promises_hold_and_everyone_converges(first):
    for seed in range(first, first + 25):
        print(f"replay with: make simulate SEEDS={seed}")
        chaos = Chaos(seed)
        chaos.run()
        assert all(application.events for application in chaos.applications)


def test_a_seed_always_gives_the_same_run():
    def transcript():
        chaos = Chaos(7)
        chaos.run()
        return [repr(event) for application in chaos.applications for event in application.events]

    assert transcript() == transcript()


def skip_deletes(monkeypatch):
    real = NetDeltas.after

    def after(self, cursor):
        record = wire.unpack_one(real(self, cursor))
        if record[0] == kinds.DELTA:
            record[6:8] = [key for key, size in zip(*record[6:8]) if size], [size for size in record[7] if size]
        return wire.pack(record)

    monkeypatch.setattr(NetDeltas, "after", after)


def join_one_too_far(monkeypatch):
    real = Joiner.join
    monkeypatch.setattr(Joiner, "join", lambda self, seq: real(self, seq + (seq > 1)))


def reuse_epochs(monkeypatch):
    real = World.handler

    def handler(self, name, *arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(World, "new_id", lambda _: name)
            return real(self, name, *arguments, **options)

    monkeypatch.setattr(World, "handler", handler)


def splice_one_too_late(monkeypatch):
    real = Splicer.place
    monkeypatch.setattr(
        Splicer, "place", lambda self, now_ns: (found := real(self, now_ns)) and Splice(found.cursor + 1, True)
    )


def splice_one_too_early(monkeypatch):
    real = Splicer.place
    monkeypatch.setattr(Repeats, "is_repeat", lambda *_: False)
    monkeypatch.setattr(
        Splicer, "place", lambda self, now_ns: (found := real(self, now_ns)) and Splice(max(found.cursor - 1, 0), False)
    )


def close_bars_by_our_own_clock(monkeypatch):
    monkeypatch.setattr(BarClock, "hear", lambda self, ts_recv, heard_ns, heartbeat_ns: self.advance(ts_recv))


def take_a_silent_venue_for_a_quiet_one(monkeypatch):
    monkeypatch.setattr(Handler, "_prove", lambda self, read_ns: (read_ns, FAR_FUTURE))


def take_arrival_for_freshness(monkeypatch):
    monkeypatch.setattr("bookcast_relay.fanout.delivery._ages", lambda proof, now_ns: [0] * len(proof))


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (skip_deletes, "a live book is wrong"),
        (join_one_too_far, None),
        (reuse_epochs, None),
        (splice_one_too_late, None),
        (splice_one_too_early, "a trade is repeated"),
        (close_bars_by_our_own_clock, "a short or wrong bar is complete"),
        (take_a_silent_venue_for_a_quiet_one, "an old book is live"),
        (take_arrival_for_freshness, "an old book is live"),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, complaint):
    plant(monkeypatch)
    with pytest.raises(BrokenPromise, match=complaint):
        for seed in range(300):
            Chaos(seed).run()
