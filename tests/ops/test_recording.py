"""Live equals replay: a live run, its raw capture and its archive."""

import errno
import os
import threading
from contextlib import closing
from dataclasses import replace

import pytest

import bookcast
from bookcast import Bar, Book, Client, Phase, Trade, TradeGap
from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol.wire import convert
from bookcast_core.tape.bars import Rules
from bookcast_handler.files.capture import Capture, Entry
from bookcast_handler.files.capture_replay import Replay
from bookcast_handler.venue import Print
from bookcast_ops.runtime.processes import NodeProcess
from simulator.world import World
from support.archives import start_recorder, stop_recorder, transcript
from support.journals import WANT, RigSource, new_journal, watch
from support.paths import TESTS
from support.realtime import bookcast as run
from support.realtime import first, wait_for


def replayed(path, speed=None):
    world, source = World(), Replay(Capture(path), speed=speed, start_after_ns=SECOND // 2)
    application = watch(world, source)
    world.run_until(lambda: source.ended, 100_000)
    world.run(0.3)
    return application.events


def misdated(message):
    """A trade that is stamped for a bar which has closed."""
    return replace(message, ts_event=message.ts_event - 3500 * MS) if isinstance(message, Print) else message


@pytest.mark.parametrize("venue", ["binance", "kraken", "coinbase", "bybit-linear"])
def test_a_live_run_its_capture_and_its_archive_are_the_same(world, tmp_path, venue):
    with closing(new_journal(tmp_path / "raw", venue)) as journal:
        source = RigSource(venue, journal, gap_every=41, repeat_every=29)
        rig, application = source.rig, watch(world, source)
        start_recorder(world, tmp_path / "archive", "h", segment_bytes=4096)
        world.run(5)
        rig.delay_ns, publish = 1200 * MS, rig.exchange.publish
        rig.exchange.publish = lambda messages, *frame: publish(list(map(misdated, messages)), *frame)
        world.run(4)
        rig.exchange.publish = publish
        rig.delay_ns, rig.tamper_reply = 0, lambda path, reply: (500, "", None) if "rade" in path else reply
        world.run(2)
        rig.reachable = False
        rig.drop_connections()
        world.run(2)
        rig.reachable = True
        world.run(5)
        for symbol in rig.symbols:
            rig.live._context.journaled.give_up(symbol, rig.wall)
        world.run(2)
        source.running = False
        world.run(0.3)
        stop_recorder(world)
    assert application.of(TradeGap) or venue == "kraken"  # which sends the missed trades again
    assert any(trade.late for trade in application.of(Trade))
    assert {bar.incomplete for bar in application.of(Bar) if bar.final} == {True, False}
    archive = bookcast.replay(tmp_path / "archive")
    archive.subscribe("*", **WANT)
    live = transcript(application.events)
    for events in (replayed(journal.path), replayed(journal.path, speed=7), list(archive)):
        again = transcript(events)
        for key, items in live.items():
            # The end of a replay also closes the bars that the live run still had open.
            assert (again[key] if isinstance(key[1], str) else again[key][: len(items)]) == items, key


def test_a_full_disk_raises_an_alert_and_marks_the_hole_and_distribution_goes_on(world, tmp_path, monkeypatch):
    full, write = threading.Event(), os.write

    def write_until_full(descriptor, data):
        if full.is_set() and threading.current_thread().name == "bookcast-record":
            write(descriptor, data[:7])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data)

    monkeypatch.setattr(os, "write", write_until_full)
    with closing(new_journal(tmp_path, "kraken")) as journal:
        source = RigSource("kraken", journal)
        application = watch(world, source)
        world.run(3)
        full.set()
        world.run(1)
        wait_for(journal.alerts)
        journal._queue_bytes = 1
        world.run(4)
        assert "No space left" in source.rig.alerts() and "has a hole" in source.rig.alerts()
        assert set(application.states().values()) == {"live"} and not application.of(TradeGap)
        journal._queue_bytes = 1 << 20
        full.clear()
        world.run(4)
        wait_for(lambda: len(journal.alerts()) == 1)
    events = replayed(tmp_path)
    books = {event.instrument: event for event in events if isinstance(event, Book)}
    assert {book.reason for book in books.values()} == {"handler: the recording has a hole here"}
    assert any(isinstance(event, TradeGap) for event in events)
    assert [event for event in events if isinstance(event, Trade)][-1] == application.of(Trade)[-1]


def test_a_capture_of_the_second_format_still_opens():
    events = replayed(TESTS / "formats" / "capture-2.jsonl.gz")
    books = [event for event in events if isinstance(event, Book) and event.state == "live"]
    trades = [event for event in events if isinstance(event, Trade)]
    assert (len(books), str(books[-1].mid), len(trades), str(sum(each.size for each in trades))) == (
        42,
        "159.680",
        7,
        "184.43",
    )


def test_a_replay_waits_for_its_own_recording(world, tmp_path):
    with closing(new_journal(tmp_path / "first", "kraken")) as journal:
        watch(world, RigSource("kraken", journal))
        world.run(3)
    with closing(new_journal(tmp_path / "second", "kraken", queue_bytes=8000)) as slow:
        source = Replay(Capture(journal.path), speed=None)
        source.journal = slow
        other = World()
        other.handler_of("h", source)
        wait_for(lambda: other.run(0.02) or source.ended)
    assert list(Capture(slow.path)) == list(Capture(journal.path))


@pytest.mark.parametrize(
    "entry", [Entry(1, "frame", "{}", socket=99), Entry(1, "socket", 5), Entry(1, "doubt", None, "?")]
)
def test_a_note_that_makes_no_sense_leaves_no_book_live(world, tmp_path, entry):
    with closing(new_journal(tmp_path, "kraken")) as journal:
        watch(world, RigSource("kraken", journal))
        world.run(2)
        journal.write(entry)
    books = {event.instrument: event.state for event in replayed(tmp_path) if isinstance(event, Book)}
    assert set(books.values()) == {"stale"}


def test_the_handler_command_records_a_live_venue_and_replays_it(tmp_path):
    def finals(client, until):
        found = []
        first(client, lambda event: found.append(event) or until(event, found))
        return [event for event in found if isinstance(event, Trade) or (isinstance(event, Bar) and event.final)]

    def follow(handler, until):
        with NodeProcess("relay", "--upstream", handler.address) as relay, Client(relay.address) as client:
            client.subscribe("*", bars=0.2)
            return finals(client, until)

    with NodeProcess("venue", "binance", "--gap-every", 50) as venue:
        live = "binance", "BTCUSDT", "--endpoint", f"http://{venue.address.split('/')[-1]}"
        with NodeProcess("handler", *live, "--bars", "0.2", "--record", tmp_path) as handler:
            seen = follow(handler, lambda _, found: sum(isinstance(each, Bar) and each.final for each in found) > 3)
            handler.process.terminate()
            assert handler.wait() == 0
    source = Replay(capture := Capture(tmp_path), speed=None, start_after_ns=SECOND // 2)
    world = World()
    world.handler_of("h", source, bars=convert(capture.header.bars, Rules))
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("*", bars=0.2)
    world.run_until(lambda: application.of(Phase), 10)
    assert [event for event in application.events if event in seen] == seen


@pytest.mark.parametrize(
    ("cause", "arguments"),
    [
        ("--bars takes seconds", ["--bars", "1m"]),
        ("`bookcast record`", ["--record", "x"]),
        ("archive", ["--from", "1"]),
    ],
)
def test_options_that_cannot_work_are_refused(cause, arguments):
    result = run("handler", "sim", "--listen", "127.0.0.1:0", *arguments)
    assert result.returncode == 1 and cause in result.stderr
