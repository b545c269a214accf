"""A firm's own feed, through a real relay to the SDK."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from decimal import Decimal

import pytest

from bookcast import Book, Client, Trade, TradeGap
from bookcast_handler.publisher import Publisher
from bookcast_ops.runtime.processes import NodeProcess
from support.paths import ROOT
from support.realtime import first, wait_for


@contextmanager
def published(heartbeat=1000):
    with (
        Publisher("Desk", "127.0.0.1:0", heartbeat=heartbeat) as feed,
        NodeProcess("relay", "--upstream", feed.address) as relay,
        Client(relay.address) as client,
    ):
        feed.define("GOLD", tick="0.01", lot=1)
        feed.snapshot("GOLD", [("99.5", 5)], [(Decimal("100.5"), "7")])
        client.subscribe("desk:*")
        first(client, lambda event: feed.heartbeat() or (isinstance(event, Book) and event.seq > 0))
        yield feed, client


def book(client, condition):
    def found():
        client.poll(0.05)
        latest = client.book("desk:GOLD")
        return latest if latest and condition(latest) else None

    return wait_for(found)


def tape(client, count):
    events = []
    wait_for(
        lambda: events.extend(e for e in client.poll(0.1) if isinstance(e, Trade | TradeGap)) or len(events) >= count
    )
    return [event.id if isinstance(event, Trade) else "gap" for event in events]


def test_books_trades_and_staleness_reach_a_client():
    with published() as (feed, client):
        feed.update("gold", bids=[("99.5", 0), ("99.0000000000001", "26000000000000.12345678")])
        found = book(client, lambda found: found.bids and found.bids[0][0] < Decimal("99.5"))
        assert list(found.bids) == [(Decimal("99.0000000000001"), Decimal("26000000000000.12345678"))]
        for trade_id in (7, 7, 42):
            feed.trade("GOLD", trade_id, "100.5", 1, "buy")
        feed.mark_stale(reason="the line is down")
        feed.update("GOLD", bids=[("1", 1)])
        feed.trade("GOLD", "x", "100.5", 1)
        assert tape(client, 4) == ["7", "42", "gap", "x"]
        assert not book(client, lambda found: found.reason == "handler: the line is down").bids
        feed.snapshot("GOLD", [(98, 1)], [])
        assert list(book(client, lambda found: found.state == "live").bids) == [(98, 1)]


def test_a_change_that_is_refused_leaves_no_wrong_book_or_silent_hole():
    with published() as (feed, client):
        for level, error in (
            ((99.1, 1), TypeError),
            (("x", 1), ValueError),
            ((99, -1), ValueError),
            ((9,), ValueError),
        ):
            feed.snapshot("GOLD", [(98, 1)], [])
            book(client, lambda found: found.state == "live")
            with pytest.raises(error):
                feed.update("GOLD", [(97, 1), level])
            book(client, lambda found: "cannot be used" in (found.reason or ""))
        with pytest.raises(ValueError, match="did you mean GOLD"):
            feed.update("GOLDD")
        with pytest.raises(ValueError, match="'BUY'"):
            feed.trade("GOLD", 1, 98, 1, "BUY")
        with pytest.raises(ValueError, match=r"ts_event: 1\.5 is not a time"):
            feed.trade("GOLD", 2, 98, 1, ts_event=1.5)
        assert tape(client, 2) == ["gap", "gap"]
    with pytest.raises(RuntimeError, match="closed"):
        feed.heartbeat()


def test_a_silent_publishers_books_are_stale_until_it_speaks():
    with published(heartbeat=0.2) as (feed, client):
        assert not book(client, lambda found: found.reason == "handler: the publisher has gone silent").asks
        assert book(client, lambda found: feed.heartbeat() or found.state == "live").asks[0] == (Decimal("100.5"), 7)


def test_threads_lose_no_trade():
    with published() as (feed, client):

        def trade(name):
            for number in range(3000):
                feed.trade("GOLD", f"{name}{number}", 100, 1)

        threads = [threading.Thread(target=trade, args=(name,)) for name in "ab"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        ids = tape(client, 6000)
        for name in "ab":
            assert [each for each in ids if each[0] == name] == [f"{name}{number}" for number in range(3000)]


def test_the_example_in_the_docs_runs():
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/publisher.md").read_text(), re.S)[1]
    assert len(example.splitlines()) <= 15
    quick = example.replace("127.0.0.1:7300", "127.0.0.1:0").replace("sleep(0.5)", "sleep(0)")
    assert subprocess.run([sys.executable, "-c", quick], timeout=60).returncode == 0
