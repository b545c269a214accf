"""top, check, verify, latency, metrics, settings and the deployment files."""

import json
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bookcast import Client
from bookcast_core.freshness import MS
from bookcast_core.metering.meters import Histogram
from bookcast_ops.monitor.problems import Severity, Thresholds, problems
from bookcast_ops.monitor.verify import judge as judge_books
from bookcast_ops.runtime.processes import NodeProcess
from support.applications import subscribed
from support.operators import DEPLOY, nodes, tool
from support.realtime import bookcast, first, free_address, is_live, one_line, wait_for


def judge(world):
    reports = [
        host.node.report(5) | {"down": None, "grants_digest": None}
        for host in world.hosts.values()
        if host.listener and host.alive and not host.frozen
    ]
    return [(problem.severity, problem.text) for problem in problems(reports, Thresholds())]


def test_top_finds_the_tree_from_any_node_and_puts_the_worst_first(handler, relay, tmp_path):
    with NodeProcess("relay", "--upstream", relay.address) as edge, Client(edge.address, name="sleeper") as sleeper:
        sleeper.subscribe("sim:*")
        first(sleeper, is_live)
        everyone = {handler.address, relay.address, edge.address}
        for start in everyone:
            assert {node["address"] for node in nodes(start, "--timeout", 30)} == everyone
        worst = wait_for(
            lambda: (node := nodes(handler.address, "--timeout", 30)[0]).get("session_lag_ms", 0) > 3000 and node
        )
        assert (worst["role"], worst["address"], worst["sessions"][0]["name"]) == ("relay", edge.address, "sleeper")
        assert "sleeper lags" in bookcast("top", edge.address, "--once", "--timeout", 30).stdout
        assert bookcast("verify", edge.address, "--timeout", 30).stdout.count("all 2 books are equal") == 2
        edge.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: [node["down"] for node in nodes(handler.address)] == ["does not answer", None, None])
        edge.process.kill()
        absent = free_address()
        (tmp_path / "settings.toml").write_text(f'nodes = ["{absent}"]\n')
        result = bookcast("check", handler.address, "--config", tmp_path / "settings.toml", "--timeout", 30)
        [line] = result.stdout.splitlines()
        assert result.returncode == 2 and f"node {absent} is unreachable" in line and f"relay {edge.address} " in line


def test_check_exits_as_a_monitoring_plugin(handler):
    result = wait_for(lambda: (result := bookcast("check", handler.address)).returncode == 0 and result)
    assert re.fullmatch(r"BOOKCAST OK - all 1 nodes are well \| nodes=1 sessions=0 lag=[\d.]+ms\n", result.stdout)
    assert bookcast("check", handler.address, "--warn-lag-ms", 0, "--timeout", 30).returncode == 1
    assert bookcast("check", "--warn-lag-ms", "soon").returncode == 3


def test_a_slow_session_is_the_first_problem_within_two_seconds(world, venue):
    venue.keep_busy(50)
    subscribed(world, name="healthy")
    subscribed(world, name="slow").sleep()
    assert judge(world) == []
    assert world.run_until(lambda: judge(world), 3) < 2 and "session slow lags" in judge(world)[0][1]


def test_a_lost_standby_and_differing_symbols_are_warnings(world):
    venue = world.venue("AB")
    world.handler("h", venue)
    world.handler("s", venue, symbols="A")
    world.relay("r", "h", "s")
    world.run(0.5)
    assert judge(world) == [
        (Severity.WARNING, "the symbols of x differ between handler h:1, relay r:1 and handler s:1")
    ]
    world.hosts["s"].kill()
    world.run(0.5)
    assert judge(world) == [(Severity.WARNING, "relay r:1 has no ready standby for x")]


def test_each_hop_is_timed_alone_with_no_synchronised_clocks(world):
    venue = world.venue("A")
    world.handler("h", venue)
    world.relay("top", "h")
    world.relay("r", "top")
    subscribed(world)
    subscribed(world, name="d", interval=0.1)
    world.route("h", "top").delay_ns, world.route("top", "r").delay_ns = 40 * MS, 5 * MS
    venue.keep_busy(100)
    world.run(3)
    top, edge = (world.hosts[name].node.report(0)["latency"] for name in ("top", "r"))
    assert 40 <= top["hop x"]["p50_ms"] < 44 and 5 <= edge["hop x"]["p50_ms"] < 8
    assert 46 <= edge["application"]["p50_ms"] < 53 and "application, conflated" in edge


def test_a_negative_feed_latency_raises_an_alert(world, venue):
    venue.update("A", [("99", "1")])
    world.run(0.1)
    handler = world.hosts["h"].node
    assert handler.report(0)["alerts"] == []
    handler.publication.time_feed("book", -1300 * MS)
    assert handler.report(0)["alerts"] == ["negative feed latency (-1300.0 ms): this clock is behind the venue's"]


@given(st.lists(st.integers(-(10**10), 10**11), min_size=1, max_size=300), st.sampled_from([500, 990, 999]))
def test_a_percentile_is_never_too_low_and_barely_too_high(values, per_mille):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    exact = sorted(values)[-(-len(values) * per_mille // 1000) - 1]
    assert exact <= histogram.percentile_ns(per_mille) <= exact + abs(exact) // 32 + 1024


def test_verify_sees_one_wrong_level(world, venue):
    world.relay("q", "h")
    world.run(0.1)
    truth, copy = (world.hosts[name].node.feeds.slots["x"].serving.feed for name in "qr")
    starts = [each.book.snapshot() for each in truth.instruments]
    venue.keep_busy(100)
    world.run(0.3)
    world.hosts["r"].freeze()
    world.run(0.3)
    assert judge_books(truth, starts, copy).lines() == ["all 3 books are equal"]
    copy.instruments[1].book.levels.pending[-400] = 1
    assert judge_books(truth, starts, copy).lines() == [
        f"x:B: the levels differ at sequence {copy.instruments[1].book.seq}"
    ]


def test_metrics_health_and_readiness(handler):
    def get(path):
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{path}") as reply:
                return reply.status, reply.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()

    address, promtool = free_address(), tool("promtool")
    with NodeProcess(
        "relay", "--upstream", handler.address, "--upstream", free_address(), "--metrics", address
    ) as relay:
        assert relay.address
        wait_for(lambda: get("/readyz") == get("/healthz") == (200, "ok\n"))
        text = get("/metrics")[1]
        subprocess.run([promtool, "check", "metrics"], input=text, text=True, check=True)
        subprocess.run([promtool, "check", "rules", DEPLOY / "alerts.yml"], check=True)
        named = set(re.findall(r"bookcast_\w+", (DEPLOY / "alerts.yml").read_text()))
        assert {name for name in named if f"\n{name}" not in text} == {"bookcast_untranslatable_total"}  # a gateway's
        handler.process.kill()
        wait_for(lambda: get("/readyz")[0] == 503 and get("/healthz")[0] == 200)


@pytest.mark.parametrize("role", ["handler", "relay", "gateway"])
def test_the_units_are_valid_and_hardened(tmp_path, role):
    analyze, text = tool("systemd-analyze"), (DEPLOY / f"bookcast-{role}@.service").read_text()
    instances = [tmp_path / f"bookcast-{role}@{name}.service" for name in "ab"]
    for instance in instances:
        instance.write_text(text.replace("/opt/bookcast/bin/bookcast", sys.executable))
    result = subprocess.run([analyze, "verify", *instances], capture_output=True, text=True)
    assert result.returncode == 0 and "bookcast" not in result.stderr
    subprocess.run([analyze, "security", "--offline=true", "--threshold=20", instances[0]], check=True)


def test_a_flag_beats_the_environment_which_beats_the_file(handler, tmp_path, monkeypatch):
    settings = tmp_path / "settings.toml"
    settings.write_bytes(
        f'\ufeffnodes = "{handler.address}"\r\n\r\n[Check]\r\nWarn_Lag_Ms = 0\r\ntimeout = 30\r\n'.encode()
    )
    monkeypatch.setenv("BOOKCAST_CONFIG", str(settings))
    lenient = "--critical-lag-ms", 1e6
    assert bookcast("check", *lenient).returncode == 1
    monkeypatch.setenv("BOOKCAST_CHECK_WARN_LAG_MS", "1e6")
    assert bookcast("check", *lenient).returncode == 0
    assert bookcast("check", *lenient, "--warn-lag-ms", 0).returncode == 1
    monkeypatch.setenv("BOOKCAST_CHECK_WARN_LAG", "1")
    assert "did you mean BOOKCAST_CHECK_WARN_LAG_MS" in bookcast("check").stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[relay]\nupstrem = 'a:1'", "did you mean upstream"),
        ("[rely]\n", "did you mean relay"),
        ("listen = 'a:1'", "put it under [relay]"),
        ("[relay]\nmax-sessions = 1.5", "bad value for max-sessions"),
        ("[relay]\nlisten = 7400", "bad value for listen: '7400' is not an address"),
        ("[relay]\nlisten = ['a:1']", "listen takes one value"),
        ("[relay\n", "not valid TOML"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, text, cause):
    (tmp_path / "settings.toml").write_text(text)
    assert cause in one_line(bookcast("relay", "--config", tmp_path / "settings.toml"))


def test_sighup_reloads_symbols(tmp_path):
    def listed():
        return bookcast("symbols", "--handler", handler.address).stdout.split()

    settings = tmp_path / "settings.toml"
    with NodeProcess("venue", "kraken", "BTC/USD", "ETH/USD") as venue:
        text = f'log-format = "json"\n[handler]\nvenue = "kraken"\nendpoint = "http://{venue.address}"\n'
        settings.write_text(text + 'symbols = ["BTC/USD"]\n')
        with NodeProcess("handler", "--config", settings) as handler:
            wait_for(lambda: listed() == ["BTC/USD"])
            settings.write_text(text + 'symbols = ["ETH/USD"]\n')
            handler.process.send_signal(signal.SIGHUP)
            wait_for(lambda: listed() == ["ETH/USD"])
            settings.write_text("[handler")
            handler.process.send_signal(signal.SIGHUP)
            wait_for(lambda: "were not reloaded" in " ".join(json.loads(line)["message"] for line in list(handler.log)))
            assert listed() == ["ETH/USD"]


@pytest.mark.parametrize("host", ["localhost", "[::1]"])
def test_host_names_and_ipv6(host):
    if host == "[::1]":
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("this host has no IPv6 loopback")
    with (
        NodeProcess("handler", "sim", "--listen", f"{host}:0") as handler,
        NodeProcess("relay", "--upstream", handler.address, "--listen", f"{host}:0") as relay,
        Client(relay.address) as client,
    ):
        client.subscribe("sim:BTCUSD")
        assert first(client, is_live) and relay.address.startswith(host)
