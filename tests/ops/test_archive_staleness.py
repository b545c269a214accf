"""However an archive is read, its books are stale when those of the live run were."""

import csv

import pytest

import bookcast
from bookcast import Book, Phase, Trade, TradeGap
from bookcast_core.archive.reader import Archive
from bookcast_core.freshness import MS, SECOND
from bookcast_handler.files.archive_replay import ArchiveReplay
from bookcast_handler.publish.publication import SignOfLife
from bookcast_ops.record.archivist import Archivist
from simulator.world import World
from support.archives import export, start_recorder, stop_recorder

SLACK_NS = 350 * MS  # the recorder's beats and a client's heartbeats do not fall together


def freeze_handler(world, venue):
    world.hosts["x"].freeze()
    world.run(7)
    world.hosts["x"].thaw()


def silence_venue(world, venue):
    source = world.hosts["x"].source
    source.connected = False  # and nothing tells the handler
    world.run(7)
    source.connected = True


def cut_trunk(world, venue):
    routes = world.route("x", "recorder"), world.route("x", "r")
    for cut in (True, False):
        for route in routes:
            route.cut = cut
        world.run(7 * cut)


def report_signs_of_life(world, host):
    """The model source says when it last heard its venue, as a live adapter does."""
    publication, step = host.node.publication, host.source.step

    def listening(now_ns):
        if host.source.connected:
            publication.sign_of_life = SignOfLife(now_ns, 100 * MS, "the venue is silent")
        return min(step(now_ns), now_ns + 50 * MS)

    host.source.step = listening


def spells(timed_books):
    """When each stale spell began and ended, from the first live book on."""
    changes = []
    for time_ns, state in timed_books:
        if (state == "stale") == (len(changes) % 2 == 1):
            changes.append(time_ns)
    return changes[1:]


def watch(world, application, name, done):
    seen = []
    while not done():
        world.run(0.01)
        if book := application.books.get(name):
            seen.append((world.now, book.state))
    return seen


@pytest.fixture(scope="module", params=[freeze_handler, silence_venue, cut_trunk])
def outage(request, tmp_path_factory):
    """The archive of two feeds, one of which fails for 7 s, with that feed's stale spell as a client saw it."""
    world, folder = World(), tmp_path_factory.mktemp("archive")
    venues = [world.venue("A", name) for name in "xy"]
    for venue in venues:
        report_signs_of_life(world, world.handler(venue.name, venue))
    start_recorder(world, folder, "x", "y")
    world.relay("r", "x", "y")
    application, seen = world.application("c", "r"), []
    application.subscribe("*")

    def look():
        seen.extend((world.now, book.state) for name, book in application.books.items() if name == "x:A")
        world.at(world.now + 10 * MS, look)

    look()
    world.run(0.5)
    for venue in venues:
        venue.keep_busy(20)
    world.run(2.5)
    request.param(world, venues[0])
    world.run(5)
    for venue in venues:
        venue.open = False
    world.run(0.2)
    stop_recorder(world)
    live = spells(seen)
    assert len(live) == 2 and 4 * SECOND < live[0] < 5 * SECOND and live[1] >= 10 * SECOND
    return folder, live, venues[0]


def about(times, slack_ns=SLACK_NS):
    """Recovery waits for a reconnection, whose moment is drawn at random."""
    return [pytest.approx(times[0], abs=slack_ns), pytest.approx(times[1], abs=3 * slack_ns)]


def test_a_backtest_sees_the_stale_spell_and_the_whole_tape(outage):
    folder, live, venue = outage
    events, now_ns, seen = list(bookcast.replay(folder)), 0, []
    for event in events:
        if event.instrument == "y:A":
            now_ns = max(now_ns, event.ts_recv or 0)
            assert not (seen[1:] and now_ns > SECOND and isinstance(event, Book) and event.state == "stale")
        elif isinstance(event, Book):
            seen.append((now_ns, event.state))
    assert spells(seen) == about(live)
    tape = [event for event in events if isinstance(event, Trade | TradeGap) and event.instrument == "x:A"]
    assert [trade.id for trade in tape] == [trade[0] for trade in venue.trades["A"]]


@pytest.mark.parametrize(("table", "time"), [("books", "ts"), ("levels", "ts_recv")])
def test_an_export_shows_the_stale_spell(outage, tmp_path, table, time):
    folder, live, _ = outage
    assert export(table, folder, tmp_path / "out.csv", "--interval", 0.05).exit_code == 0
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    timed = {
        name: [(int(row[time]), row["state"]) for row in rows if row["instrument"] == name] for name in ("x:A", "y:A")
    }
    assert (spells(timed["x:A"]), spells(timed["y:A"])) == (about(live), [])


def test_a_replay_that_starts_inside_the_spell_starts_stale(outage):
    books = [event for event in bookcast.replay(outage[0], start=7, end=9) if isinstance(event, Book)]
    assert {book.state for book in books if book.instrument == "x:A"} == {"stale"}


def test_a_handler_serves_the_stale_spell_for_as_long_as_it_lasted(outage, world):
    folder, live, _ = outage
    world.handler_of("h", ArchiveReplay(Archive(folder, start=1), start_after_ns=SECOND))
    world.relay("r", "h")
    application = world.application("c", "r", checked=False)
    application.subscribe("*")
    assert spells(watch(world, application, "x:A", lambda: application.of(Phase))) == about(live)


def test_a_quiet_feed_stays_live(world, tmp_path):
    quiet, busy = world.venue("A", "x"), world.venue("A", "y")
    world.handler("x", quiet)
    world.handler("y", busy)
    busy.keep_busy(20)
    start_recorder(world, tmp_path, "x", "y")
    world.run(10)
    stop_recorder(world)
    states = [book.state for book in bookcast.replay(tmp_path) if isinstance(book, Book) and book.instrument == "x:A"]
    assert "stale" not in states[states.index("live") :]


def test_a_failover_in_time_leaves_no_stale_book(world, tmp_path):
    venue = world.venue("AB")
    world.handler("h", venue)
    world.handler("standby", venue)
    start_recorder(world, tmp_path, "h", "standby")
    venue.keep_busy(60)
    world.run(2)
    world.hosts["h"].kill()
    world.run(2)
    stop_recorder(world)
    books = [book for book in bookcast.replay(tmp_path) if isinstance(book, Book) and book.instrument == "x:A"]
    assert len({book.epoch for book in books if book.state == "live"}) == 2
    assert spells((0, book.state) for book in books) == []
    assert (books[-1].bids, books[-1].asks) in [state[1:] for state in venue.history["A"][-3:]]


def test_a_paused_recorder_vouches_for_no_book_and_loses_no_trade(world, tmp_path):
    venue = world.venue("A")
    world.handler("h", venue)
    start_recorder(world, tmp_path / "archive", "h")
    world.run(0.3)
    venue.keep_busy(20)
    world.run(2.7)
    world.hosts["recorder"].freeze()
    world.run(5)
    world.hosts["recorder"].thaw()
    world.run(3)
    venue.open = False
    world.run(0.1)
    stop_recorder(world)
    events = list(bookcast.replay(tmp_path / "archive"))
    assert [each.id for each in events if isinstance(each, Trade)] == [trade[0] for trade in venue.trades["A"]]
    assert "archive: the recorder was paused or overloaded" in {
        each.reason for each in events if isinstance(each, Book)
    }
    assert export("books", tmp_path / "archive", tmp_path / "out.csv", "--interval", 0.05).exit_code == 0
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert spells((int(row["ts"]), row["state"]) for row in rows) == about([4800 * MS, 8 * SECOND])


def test_a_bug_in_archiving_one_instrument_leaves_it_stale_and_the_others_whole(world, tmp_path, monkeypatch):
    venue, events_of = world.venue("AB"), Archivist._events

    def failing(self, feed, instrument, *rest):
        if instrument.name == "x:A" and world.now > SECOND:
            raise RuntimeError("a bug")
        return events_of(self, feed, instrument, *rest)

    monkeypatch.setattr(Archivist, "_events", failing)
    world.handler("h", venue)
    start_recorder(world, tmp_path, "h")
    world.run(0.3)
    venue.keep_busy(60)
    world.run(3)
    venue.open = False
    world.run(0.1)
    stop_recorder(world)
    events = list(bookcast.replay(tmp_path))
    reasons = {each.instrument: each.reason for each in events if isinstance(each, Book)}
    assert reasons == {"x:A": "archive: the recorder hit an internal error", "x:B": None}
    assert sum(isinstance(each, Trade) and each.instrument == "x:B" for each in events) == len(venue.trades["B"])
