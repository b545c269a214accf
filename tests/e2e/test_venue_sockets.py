"""Handlers on `bookcast venue`, over real sockets on loopback."""

import asyncio
import os
import ssl
import threading
import urllib.error
import urllib.request
from collections import defaultdict
from contextlib import closing, contextmanager

import pytest
import trustme
from aiohttp import web

from bookcast import Book, Client, Trade, TradeGap
from bookcast_core.transport.address import Address
from bookcast_handler.websocket.live.ports import Kind
from bookcast_handler.websocket.live.reader import Reader
from bookcast_handler.websocket.venues import find_venue
from bookcast_handler.websocket.venues.kraken import Kraken
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess
from support import recordings
from support.realtime import bookcast, first, free_address, wait_for

NEW_CAPTURES = ["coinbase/btc-eth", "bybit-linear/four-pairs"]


def counters(handler):
    return probe.status(Address.parse(handler.address))["counters"]


@pytest.mark.parametrize("name", NEW_CAPTURES)
def test_a_capture_gives_its_expected_result_by_replay(captures, name):
    application, source = recordings.play(captures / f"{name}.jsonl.gz", every_update=False)
    books = application.books
    found = {each: recordings.summary(book, application.of(Trade, each)) for each, book in books.items()}
    assert found == recordings.expected(captures, name)
    assert not application.of(TradeGap) and not source.status()["unreadable"] and not source.status()["gaps"]


@pytest.mark.parametrize("name", sorted({*recordings.ALL, *NEW_CAPTURES}))
def test_a_capture_gives_its_expected_result_over_a_socket(captures, name):
    expected = recordings.expected(captures, name)
    venue, symbols = name.partition("/")[0], [each.partition(":")[2] for each in expected]
    books, trades = {}, defaultdict(list)
    upstream, endpoint = free_address(), free_address()
    with (
        NodeProcess("relay", "--upstream", upstream) as relay,
        NodeProcess("venue", "--replay", captures / f"{name}.jsonl.gz", "--speed", "max", "--listen", endpoint) as mock,
        Client(relay.address) as client,
    ):
        client.subscribe("*", depth=20)
        live = venue, *symbols, "--endpoint", f"http://{mock.address}", "--listen", upstream, "--stream-port", 0

        def has_arrived():
            for event in client.poll(0.1):
                assert not isinstance(event, TradeGap)
                if isinstance(event, Book):
                    books[event.instrument] = event
                elif isinstance(event, Trade):
                    trades[event.instrument].append(event)
            ended = any("has ended" in line for line in list(mock.log))
            return ended and {each: recordings.summary(book, trades[each]) for each, book in books.items()} == expected

        with NodeProcess("handler", *live) as handler:
            wait_for(has_arrived)
            assert not any(counters(handler)[each] for each in ("unreadable", "checksum_failures", "audit_failures"))


def test_an_operator_rides_out_faults_and_changes_symbols():
    faults = "--gap-every", 150, "--repeat-every", 7, "--disconnect-every", 2, "--429-every", 9
    with (
        NodeProcess("venue", "binance", *faults) as mock,
        NodeProcess("handler", "Binance", "btcusdt,ETHUSD", "--endpoint", f"ws://{mock.address}/") as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
        Client(relay.address) as client,
    ):
        client.subscribe("*")
        epoch = first(client, lambda event: isinstance(event, Book) and event.state == "live").epoch
        assert (
            "binance has no symbol 'ETHUSD'; did you mean ETHUSDT?"
            in probe.status(Address.parse(handler.address))["alerts"]
        )
        assert bookcast("symbols", "remove", "ethusd", "--handler", handler.address).stdout == "BTCUSDT\n"
        added = bookcast("symbols", "add", "solusdt", "ETHUSTD", "--handler", handler.address)
        assert (added.returncode, added.stdout) == (1, "BTCUSDT\nSOLUSDT\n")
        assert "did you mean ETHUSDT" in added.stderr
        assert "did you mean SOLUSDT" in bookcast("symbols", "remove", "SOLUSD", "--handler", handler.address).stderr
        book = first(client, lambda e: isinstance(e, Book) and e.state == "live" and e.instrument == "binance:SOLUSDT")
        assert book.epoch == epoch
        wait_for(lambda: all(map(counters(handler).get, ("duplicates", "reconnects", "recoveries"))))
        for node in (handler, mock):
            node.process.terminate()
            assert node.wait() == 0
            assert "Traceback" not in "".join(node.log)


def test_the_stand_in_bans_a_client_that_ignores_429():
    def status(url):
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).status, False
        except urllib.error.HTTPError as error:
            return error.code, int(error.headers["Retry-After"]) > 0

    with NodeProcess("venue", "binance") as mock:
        statuses = [status(f"http://{mock.address}/api/v3/depth?symbol=BTCUSDT&limit=5000") for _ in range(33)]
    assert statuses == [(200, False)] * 24 + [(429, True)] * 8 + [(418, True)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["handler", "krakn", "BTC/USD"], "did you mean kraken?"),
        (["handler", "kraken", "--endpoint", "http://127.0.0.1:1"], "give the symbols"),
        (["handler", "kraken", "BTC/USD", "--endpoint", "localhost:7200"], "is not a server's URL"),
        (["venue", "bybit"], "bybit-spot"),
        (["venue", "--replay", "absent.jsonl"], "No such file"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    result = bookcast(*arguments)
    assert result.returncode and message in result.stderr and "Traceback" not in result.stderr


@contextmanager
def serving(handle, tls=None):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start():
        runner = web.ServerRunner(web.Server(handle), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner

    runner = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def next_input(reader):
    wait_for(reader.peek)
    return reader.pop()


def test_a_full_queue_pushes_back_and_drops_nothing_and_pings_are_answered():
    sent, pongs, count = [], [], 400

    async def flood(request):
        socket = web.WebSocketResponse(autoping=False)
        await socket.prepare(request)
        await socket.ping(b"there?")
        pongs.append((await socket.receive()).data)
        for number in range(count):
            await socket.send_str(f"{number:<250000}")
            sent.append(number)
        await socket.close()
        return socket

    with serving(flood) as address, closing(Reader(queue_bytes=8 << 20)) as reader:
        reader.connect(1, f"ws://{address}")
        wait_for(lambda: reader.pushbacks)
        assert reader.fill() == 1 and len(sent) < count
        inputs = [next_input(reader) for _ in range(count + 3)]
    assert [int(item.data) for item in inputs[2:-1]] == list(range(count))
    assert [item.kind for item in (*inputs[:2], inputs[-1])] == [Kind.OPENED, Kind.PING, Kind.CLOSED]
    assert pongs == [b"there?"]


def test_the_answer_to_a_ping_is_reported():
    async def listen(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.receive()
        return socket

    with serving(listen) as address, closing(Reader()) as reader:
        reader.connect(1, f"ws://{address}")
        assert next_input(reader).kind is Kind.OPENED
        reader.ping(1)
        assert next_input(reader).kind is Kind.PING


def test_a_certificate_that_nobody_vouches_for_is_refused():
    async def welcome(request):
        return web.Response(text="{}")

    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    with serving(welcome, tls) as address, closing(Reader()) as reader:
        reader.connect(1, f"wss://{address}")
        reader.get(2, f"https://{address}")
        answers = [next_input(reader), next_input(reader)]
    assert {item.kind for item in answers} == {Kind.CLOSED, Kind.REPLY}
    assert all("CERTIFICATE_VERIFY_FAILED" in item.data and not item.status for item in answers)


def test_a_venue_plugs_in_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "acme_venue.py").write_text(
        "from bookcast_handler.websocket.venues.kraken import Kraken\nclass Acme(Kraken): ..."
    )
    metadata = tmp_path / "acme_venue-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: acme-venue\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[bookcast.venues]\nacme = acme_venue:Acme\nbroken = no_such_module:X\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert issubclass(find_venue("ACME"), Kraken)
    with pytest.raises(ValueError, match="no_such_module:X failed to load"):
        find_venue("broken")
    with (
        NodeProcess("venue", "kraken") as mock,
        NodeProcess("handler", "acme", "ETH/USD", "--endpoint", f"http://{mock.address}") as handler,
    ):
        wait_for(lambda: counters(handler)["joins"])
        assert [each.name for each in probe.load_feeds(Address.parse(handler.address))["acme"].instruments] == [
            "acme:ETH/USD"
        ]
