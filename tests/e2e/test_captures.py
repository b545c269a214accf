"""Real recordings through real handler and relay processes."""

from collections import defaultdict

import pytest

from bookcast import Book, Client, Phase, Trade, TradeGap
from bookcast_ops.runtime.processes import NodeProcess
from support import recordings
from support.realtime import free_address


@pytest.mark.parametrize("name", recordings.ALL)
def test_a_client_ends_with_the_expected_books_and_trades(captures, name):
    expected = recordings.expected(captures, name)
    upstream = free_address()
    books, trades, closed = {}, defaultdict(list), set()
    with NodeProcess("relay", "--upstream", upstream) as relay, Client(relay.address) as client:
        client.subscribe("*")
        replay = "--replay", captures / f"{name}.jsonl.gz", "--speed", "max"
        with NodeProcess("handler", *replay, "--listen", upstream, "--stream-port", 0):
            for event in client:
                assert not isinstance(event, TradeGap)
                if isinstance(event, Book):
                    books[event.instrument] = event
                elif isinstance(event, Trade):
                    trades[event.instrument].append(event)
                elif isinstance(event, Phase):
                    closed.add(event.instrument)
                if closed == set(expected) and all(book.state != "stale" for book in books.values()):
                    break
    assert {name: recordings.summary(book, trades[name]) for name, book in books.items()} == expected
