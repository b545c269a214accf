"""`bookcast gateway` as a process, met with another WebSocket library than its own."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from decimal import Decimal
from types import SimpleNamespace

import pytest
from websockets.exceptions import ConnectionClosed

from bookcast import Client, Refused
from bookcast_core.book.replica import Replica
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import SnapshotRecord, StateRecord
from bookcast_core.protocol.replies import REPLIES
from bookcast_core.protocol.wire import pack
from bookcast_core.transport.address import Address
from bookcast_ops.bench.gateway import measure
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess
from bookcast_relay.gateway.site import STATIC
from support.paths import ROOT
from support.realtime import bookcast, free_address, wait_for
from support.web_clients import events, get, goodbye, hello, records, stream


@pytest.fixture(scope="module")
def market():
    with NodeProcess("handler", "sim", "BTCUSD", "ETHUSD", "--rate", 300) as node:
        yield node


@pytest.fixture(scope="module")
def gateway(market):
    options = "--allow-origin", "HTTPS://Desk.example.com:443/", "--max-request-bytes", 65536
    with NodeProcess("gateway", "--upstream", market.address, *options) as node:
        yield node


def control(gateway):
    assert gateway.address
    return Address("127.0.0.1", int(re.search(r"control port (\d+)", "".join(gateway.log))[1]))


def test_both_forms_give_the_same_book_and_nothing_is_deflated(gateway):
    with stream(gateway) as binary, stream(gateway) as text:
        assert "permessage-deflate" in binary.request.headers["Sec-WebSocket-Extensions"]
        assert "Sec-WebSocket-Extensions" not in binary.response.headers
        binary.send(hello() + pack([kinds.SUBSCRIBE, 1, "sim:btcusd", {"every_update": True}, 0]))
        replica, incoming = Replica(0), map(REPLIES.read, records(binary))
        replica.join(next(record for record in incoming if isinstance(record, SnapshotRecord)))
        text.send(json.dumps({"subscribe": "sim:BTCUSD"}))
        book = next(each for each in events(text) if each.get("state") == "live" and each["seq"] > replica.seq)
        while replica.seq < book["seq"]:
            if isinstance(record := next(incoming), StateRecord):
                replica.apply(record)
    assert replica.seq == book["seq"]
    for name, side in zip(("bids", "asks"), replica.levels.top(10)):
        assert [tuple(map(Decimal, level)) for level in book[name]] == [*map(replica.scale.level, *side)][::-1]


def test_the_ten_line_script_runs_and_is_the_one_in_the_manual(gateway):
    path = ROOT / "docs" / "examples" / "gateway.py"
    assert path.read_text().partition('"""\n\n')[2] in (ROOT / "docs" / "gateway.md").read_text()
    command = sys.executable, path, f"ws://{gateway.address}/stream", "sim:BTC*"
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert any(re.match(r"sim:BTCUSD bids \[\['[\d.]+', '[\d.]+'\]\] asks", line) for line in script.stdout)
            assert any("'type': 'trade'" in line for line in script.stdout)
        finally:
            script.kill()


@pytest.mark.parametrize(
    ("frames", "reason", "words"),
    [
        ([b""], "protocol_error", "must begin with a hello"),
        ([b"\xc1"], "protocol_error", "not msgpack"),
        ([hello(), b"\x95\x42\x01" + b"\x91" * 1000 + b"\x00\x80\x00"], "protocol_error", "nested"),
        (['{"subscribe": ' + "[" * 5000 + "]" * 5000 + "}"], "protocol_error", "malformed request"),
        ([hello(token=7)], "protocol_error", ".token"),
        ([pack([kinds.HELLO, 2, 0, {}])], "version_mismatch", "version 2"),
        ([hello(), "{}"], "protocol_error", "first frame was binary"),
        (["{}", hello()], "protocol_error", "first frame was text"),
        (['{"subscibe": "sim:*"}'], "protocol_error", "did you mean subscribe"),
        ([hello(), bytes(65537)], "limit_exceeded", "--max-request-bytes"),
        (["{}", "{}" + " " * 65534, "bad"], "protocol_error", "one JSON object"),
        (["{}", *["{}" + " " * 60_000] * 200], "limit_exceeded", "--max-request-rate"),
        ([pack([kinds.INSPECT, 1, 0])], "protocol_error", "must begin with a hello"),
        ([hello(), pack([kinds.DRAIN, 1, True])], "unauthorized", "sessions only"),
        ([hello(), pack([kinds.SYMBOLS, 1, [], []])], "unauthorized", "sessions only"),
        ([hello(), b"\x93\xcc" + pack([kinds.DRAIN, 1, True])[1:]], "unauthorized", "admin right"),
        ([hello(), b"\x96\xcc" + pack([kinds.FETCH, "e", 1, None, [], 9])[1:]], "unauthorized", "follow right"),
        ([hello(), pack([float(kinds.DRAIN), 1, True])], "protocol_error", "starts with its kind"),
        ([hello(), pack([float(kinds.FETCH), "e", 1, None, [], 9])], "protocol_error", "starts with its kind"),
        ([hello(), pack([float(kinds.POLL), 1, 0, {"node": "n"}])], "protocol_error", "starts with its kind"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_reason(gateway, frames, reason, words):
    with stream(gateway) as client:
        with suppress(ConnectionClosed):
            for frame in frames:
                client.send(frame)
        said, detail = goodbye(client)
    assert said == reason and words in detail
    assert not probe.status(control(gateway))["draining"]


def test_connections_that_say_nothing_are_closed_and_cannot_keep_a_client_out(market):
    options = "--max-strangers", 2, "--max-hello-seconds", 2
    with NodeProcess("gateway", "--upstream", market.address, *options) as gateway, ExitStack() as stack:
        session = stack.enter_context(stream(gateway))
        session.send("{}")
        session.recv(60)
        oldest, mute = stack.enter_context(stream(gateway)), stack.enter_context(stream(gateway))
        bare = stack.enter_context(socket.create_connection(Address.parse(gateway.address), 60))
        for client, words in (oldest, "--max-strangers"), (mute, "--max-hello-seconds"):
            with pytest.raises(ConnectionClosed, match=words):
                client.recv(60)
        assert bare.recv(1) == b""
        session.send('{"list": "*"}')
        assert next(each for each in events(session) if each["type"] == "instruments")


def test_a_client_that_acknowledges_without_reading_is_closed(market):
    with NodeProcess("gateway", "--upstream", market.address, "--max-unread-bytes", 65536) as gateway:
        narrow = socket.socket()
        narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        narrow.connect(Address.parse(gateway.address))
        with stream(gateway, sock=narrow, max_queue=1, close_timeout=0) as client:
            client.send(hello() + pack([kinds.SUBSCRIBE, 1, "sim:*", {}, 0]))
            next(record for record in records(client) if record[0] == kinds.TRADE)

            def is_closed():
                report = probe.status(control(gateway))
                if report["session_count"]:
                    seq = report["counters"]["messages_sent"]
                    asks = pack([kinds.TRADES, 1, "sim:BTCUSD", 1000, None]) * 50
                    client.send(pack([kinds.ACK, seq, 0, 1 << 40]) + asks)
                return report["recent_closes"]

            [close] = wait_for(is_closed)
    assert close["reason"] == "too_slow" and "--max-unread-bytes" in close["detail"]


def test_the_pages_files_have_their_types_and_are_revalidated(gateway):
    assert get(gateway, "/")[2] == (STATIC / "index.html").read_bytes()
    types = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css", ".html": "text/html"}
    for path in (path for path in STATIC.rglob("*") if path.suffix in types):
        url = f"/static/{path.relative_to(STATIC)}"
        status, headers, body = get(gateway, url)
        assert (status, headers.get_content_type(), body) == (200, types[path.suffix], path.read_bytes())
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-cache", "nosniff")
        assert get(gateway, url, If_None_Match=headers["ETag"])[0] == 304
    policy = dict(each.strip().split(" ", 1) for each in headers["Content-Security-Policy"].split(";"))
    assert policy["default-src"] == "'self'" and "script-src" not in policy
    for path in "/static/../site.py", "/static/%2e%2e%2fsite.py", f"/static/{STATIC.parent}/site.py", "/nothing":
        assert get(gateway, path)[0] == 404
    assert get(gateway, "/stream")[0] == 400


def test_other_sites_and_other_names_are_refused(gateway):
    port = gateway.address.rpartition(":")[2]
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec_WebSocket_Version": "13"}
    upgrade["Sec_WebSocket_Key"] = "AAAAAAAAAAAAAAAAAAAAAA=="
    for host, origin, allowed in [
        (gateway.address, f"http://{gateway.address}", True),
        (f"LocalHost:{port}", f"http://localhost:{port}", True),
        (gateway.address, "https://desk.example.com", True),
        ("desk.example.com", "https://desk.example.com", True),  # through a proxy
        (gateway.address, "http://desk.example.com", False),
        (gateway.address, "https://desk.example.com.other.example", False),
        (gateway.address, "http://127.0.0.1:1", False),
        (gateway.address, "null", False),
        (gateway.address, "", False),
        (f"rebound.example:{port}", f"http://rebound.example:{port}", False),
    ]:
        assert get(gateway, "/stream", Host=host, Origin=origin, **upgrade)[0] == (101 if allowed else 403), origin
    status, _, body = get(gateway, "/tree", Host=f"rebound.example:{port}")
    assert status == 403 and "--allow-origin" in json.loads(body)["error"]
    assert get(gateway, "/tree", Origin="https://desk.example.com")[1]["Access-Control-Allow-Origin"]


def test_operators_see_a_gateway_as_any_node_and_its_drain_gives_a_reason():
    with ExitStack() as stack:
        handler, metrics = stack.enter_context(NodeProcess("handler", "sim", "BTCUSD")), free_address()
        gateway = stack.enter_context(NodeProcess("gateway", "--upstream", handler.address, "--metrics", metrics))
        client = stack.enter_context(stream(gateway))
        client.send('{"subscribe": "sim:*", "name": "desk"}')
        assert any(each.get("state") == "live" for each in events(client))

        def tree():
            nodes = {each["role"]: each for each in json.loads(get(gateway, "/tree")[2])["nodes"]}
            return nodes if nodes.keys() == {"gateway", "handler"} and nodes["gateway"].get("sessions") else None

        shown = wait_for(tree)["gateway"]
        assert (shown["url"], shown["sessions"][0]["name"]) == (f"http://{gateway.address}/", "desk")
        top = json.loads(bookcast("top", handler.address, "--once", "--json", "--timeout", 30).stdout)["nodes"]
        assert next(each for each in top if each["role"] == "gateway").keys() == shown.keys()
        assert b'role="gateway"' in get(SimpleNamespace(address=metrics), "/metrics")[2]
        with Client(str(control(gateway))) as misled, pytest.raises(Refused, match="that is a gateway"):
            misled.instruments()

        assert probe.drain(control(gateway), force=False) is None
        assert goodbye(client)[0] == "draining" and client.close_code == 1001 and gateway.wait() == 0
        check = bookcast("check", handler.address, "--timeout", 30)
        assert check.returncode == 2 and f"gateway {gateway.address} is unreachable" in check.stdout


def test_sigterm_drains_and_a_client_that_left_is_forgotten(market):
    with NodeProcess("gateway", "--upstream", market.address) as gateway, stream(gateway) as staying:
        staying.send(hello())
        for abrupt in False, True:
            with stream(gateway) as leaving:
                leaving.send(hello())
                leaving.recv(60)
                if abrupt:
                    leaving.socket.shutdown(socket.SHUT_RDWR)
        closes = {"client_closed": 1, "disconnected": 1}
        wait_for(lambda: probe.status(control(gateway))["counters"]["closes"] == closes)
        gateway.process.send_signal(signal.SIGTERM)
        assert goodbye(staying)[0] == "draining" and gateway.wait() == 0
    assert not [line for line in gateway.log if " INFO " not in line]


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark's sinks use epoll")
@pytest.mark.parametrize("form", ["msgpack", "json"])
def test_the_benchmark_runs_and_checks_its_books(form):
    figures = measure(sessions=6, stalled=2, form=form, rate=500, seconds=0.3, instruments=30)
    assert figures["wrong_books"] == figures["closed_sessions"] == 0 and 0 < figures["p50_ms"] <= figures["p99_ms"]
