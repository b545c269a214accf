"""The `bookcast` command, as a user runs it."""

import json
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import pytest
import zmq
from rich.console import Console
from websockets.sync.client import connect

from bookcast import Client, Notice
from bookcast_core.protocol.requests import Introduction, Poll
from bookcast_core.protocol.trunk import Status
from bookcast_core.transport.address import Address
from bookcast_ops.monitor import probe
from bookcast_ops.monitor.watch import Screen
from bookcast_ops.rehearsal.audience import SeenBook, differences
from bookcast_ops.runtime.processes import NodeProcess
from bookcast_relay.gateway.site import STATIC
from support.applications import subscribed
from support.paths import ROOT
from support.realtime import bookcast, first, is_live, one_line, wait_for
from support.recordings import write_capture
from support.web_clients import events


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_every_process_exits_cleanly_on_a_signal(handler, relay, number):
    command = [
        sys.executable,
        "-m",
        "bookcast_ops",
        "watch",
        "sim:*",
        "--relay",
        relay.address,
        "--depth",
        "2",
        "--json",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        latest = {}
        while "trade" not in latest or latest.get("book", {}).get("state") != "live":
            event = json.loads(watch.stdout.readline())
            latest[event["type"]] = event
        watch.send_signal(number)
        assert (watch.communicate()[1], watch.returncode) == ("", 0)
    assert len(latest["book"]["bids"]) == 2 and isinstance(latest["trade"]["price"], str)
    for node in (relay, handler):
        node.process.send_signal(number)
        assert node.wait() == 0 and node.log[-1].endswith("stopped")


def test_mistakes_get_one_line_that_names_the_cause(handler, tmp_path):
    capture = write_capture(tmp_path / "capture", [{"capture": 1, "venue": "kraken", "symbols": ["BTC/USD"]}])
    free = "--listen", "127.0.0.1:0"
    for arguments, cause in {
        (
            "handler",
            "sim",
            "--listen",
            handler.address,
        ): f"cannot listen on {handler.address}: the port is already in use",
        (
            "relay",
            "--upstream",
            handler.address,
            *free,
            "--stream-port",
            Address.parse(handler.address).port,
        ): "stream port",
        ("watch", "*", "--relay", handler.address): "this is a handler, and clients connect to a relay",
        ("handler", "kraken", "btcusd", "--replay", capture, *free): "unknown symbol 'BTCUSD'",
        ("handler", "binance", "--replay", capture, *free): "is a capture of kraken, not of binance",
        ("handler", "--replay", tmp_path / "absent", *free): "No such file",
        ("handler", "krakken", *free): "did you mean kraken",
    }.items():
        assert cause in one_line(bookcast(*arguments))


def test_bytes_that_are_not_the_protocol_are_refused_and_counted(handler, relay):
    with Client(relay.address) as client, zmq.Context() as context:
        client.subscribe("sim:*")
        for node in (handler, relay):
            address = Address.parse(node.address)
            for port in (address.port, probe.ask(address, Poll(1, 0, Introduction()), Status).node.stream_port):
                with socket.create_connection((address.host, port), timeout=60) as raw, suppress(ConnectionResetError):
                    raw.sendall(b"GET / HTTP/1.1\r\nHost: bookcast\r\n\r\n")
                    assert len(b"".join(iter(lambda: raw.recv(4096), b""))) <= 64
            with context.socket(zmq.DEALER) as peer:
                peer.connect(f"tcp://{address}")
                for frames in ([b"\xc1"], [b""], [b"two", b"frames"], [b"\xdd\xff\xff\xff\xff"], [b"\x91" * 5000]):
                    peer.send_multipart(frames)
                    assert b"protocol_error" in peer.recv()
            assert probe.status(address)["counters"]["malformed"] == 5
        assert first(client, is_live)


def test_drain_and_check_map(handler, tmp_path):
    (tmp_path / "map").write_text("ETHUSD, sim:BTCUSD\n")
    with (
        NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 300) as standby,
        NodeProcess("handler", "sim", "ETHUSD", "--symbol-map", tmp_path / "map") as wrong,
        NodeProcess("relay", "--upstream", handler.address, "--upstream", standby.address) as relay,
        Client(relay.address) as client,
    ):
        assert (
            bookcast("check-map", handler.address, standby.address).stdout == "the standby covers all 2 instruments\n"
        )
        result = bookcast("check-map", handler.address, wrong.address)
        assert (
            result.returncode == 1
            and "sim:BTCUSD: the mid is" in result.stdout
            and "ETHUSD: the standby lacks" in result.stdout
        )
        client.subscribe("sim:*")
        nodes = {probe.status(Address.parse(node.address))["node"]: node for node in (handler, standby)}
        primary = nodes.pop(first(client, is_live).epoch)
        [(epoch, spare)] = nodes.items()
        wait_for(lambda: bookcast("drain", primary.address).returncode == 0)
        assert primary.wait() == 0 and first(client, lambda event: is_live(event) and event.epoch == epoch)
        assert "no standby is ready" in one_line(bookcast("drain", spare.address))
        assert bookcast("drain", relay.address).stdout.endswith("has exited\n") and relay.wait() == 0


def test_the_screen_shows_a_ladder_greys_it_and_keeps_names_as_text(world, venue):
    def draw(height):
        screen.show(application.events)
        console = Console(width=120)
        with console.capture() as captured:
            console.print(screen.render(120, height))
        return captured.get()

    application, screen = subscribed(world), Screen(depth=5)
    application.events.append(Notice("unmatched", "[bold]x[/bold]\x1b[2J"))
    venue.trade("A", "100.5")
    world.run(0.1)
    assert all(text in draw(40) for text in ("x:A live", "99", "@ 100.5", "[bold]x[/bold]?[2J"))
    world.hosts["h"].freeze()
    world.run(2)
    assert all(text in draw(40) for text in ("x:A stale", "99", "upstream h:1 is silent"))
    assert "instrument" in draw(14)


def test_bench_reports_its_figures():
    result = bookcast("bench", "--sessions", 12, "--rate", 2000, "--duration", 0.5, "--stopped", 2, "--json")
    figures = json.loads(result.stdout)
    assert 0 < figures["p50_ms"] <= figures["p99_ms"] and 0 < figures["delivered_ratio"] <= 1


def test_the_demo_would_notice_a_difference(world, venue):
    venue.trade("A")
    venue.trade("A")
    world.run(0.1)
    feed = world.hosts["r"].node.feeds.slots["x"].serving.feed
    right = SeenBook("x:A", 1, "live", [(99, 5)], [(101, 7)], 2)
    assert differences([right], Counter(), feed) == []
    wrong = [right._replace(bids=[(99, Decimal("5.1"))]), right._replace(last_trade_id=1)]
    assert len(differences(wrong, Counter(lost=1), feed)) == 3


@pytest.mark.timeout(400)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(tmp_path, source):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    pip = sys.executable, "-m", "pip", "--quiet"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(*pip, "--python", tmp_path / "venv/bin/python", "install", "--no-compile", package)
    [installed] = tmp_path.glob("venv/lib/*/site-packages/bookcast_relay/gateway/static")
    shipped = {path.relative_to(installed) for path in installed.rglob("*")}
    assert Path("index.html") in shipped and shipped == {path.relative_to(STATIC) for path in STATIC.rglob("*")}
    demo = tmp_path / "venv/bin/bookcast", "demo", "--duration", "3"
    if source == "git":
        assert "books equal the handler's" in run(*demo)
        return
    with subprocess.Popen([*demo, "--stay"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as staying:
        try:
            assert any("books equal the handler's" in line for line in staying.stdout)
            address = next(found for line in staying.stdout if (found := re.search(r"http://(\S+)/", line)))[1]
            with connect(f"ws://{address}/stream", proxy=None) as client:
                client.send('{"subscribe": "sim:*"}')
                assert any(each["type"] == "trade" for each in events(client))
        finally:
            staying.terminate()
    assert staying.returncode == 0


def test_help_lists_every_command_and_no_helper_module():
    listed = re.findall(r"^  ([a-z-]+)  ", bookcast("--help").stdout.partition("Commands:")[2], re.MULTILINE)
    assert {"handler", "relay", "check-map"} <= set(listed) and "options" not in listed
    assert "No such command" in bookcast("options").stderr
