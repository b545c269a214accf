"""What the operator's commands, metrics and alerts say while something is wrong."""

import io
import json
import signal
import subprocess
import threading
import time
import urllib.error
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console

from bookcast import Client, Trade
from bookcast_core.book.replica import REMOVED
from bookcast_ops.monitor.top import render
from bookcast_ops.monitor.verify import judge
from bookcast_ops.runtime.processes import NodeProcess
from support.operators import DEPLOY, nodes, tool
from support.realtime import bookcast, free_address, wait_for
from support.trunk_rig import Origin, feed_at


def metrics(address):
    """By name, whatever the labels. Empty until the node has started."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
    except urllib.error.URLError:
        return {}
    return {sample.name.removeprefix("bookcast_"): sample.value for family in families for sample in family.samples}


def screen(reports):
    console = Console(file=io.StringIO(), width=200)
    console.print(render(reports, 10, 200))
    return console.file.getvalue()


def test_every_book_below_a_frozen_core_relay_is_counted_as_stale(relay):
    address = free_address()
    with NodeProcess("relay", "--upstream", relay.address, "--metrics", address) as edge:
        wait_for(lambda: metrics(address).get("ready") and metrics(address)["feed_stale_instruments"] == 0)
        relay.process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: metrics(address)["feed_stale_instruments"] == 2)
            assert " 2/2 " in screen(nodes(edge.address, "--timeout", 2))
            check, verify = (bookcast(name, edge.address, "--timeout", 2) for name in ("check", "verify"))
        finally:
            relay.process.send_signal(signal.SIGCONT)
        assert check.returncode == 2 and "2 of 2 books of sim are stale" in check.stdout
        assert verify.returncode == 1 and "nothing was compared: 2 of 2 books of sim are stale" in verify.stdout


@pytest.mark.parametrize("victim", ["handler", "relay", "gateway"])
def test_each_command_that_surveys_the_tree_names_a_dead_node(victim):
    with (
        NodeProcess("handler", "sim", "BTCUSD", "--rate", 20) as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
        NodeProcess("gateway", "--upstream", relay.address) as gateway,
    ):
        wait_for(lambda: "all 3 nodes are well" in bookcast("check", relay.address, "--timeout", 30).stdout)
        starts = [node["address"] for node in nodes(relay.address, "--timeout", 30)]
        {"handler": handler, "relay": relay, "gateway": gateway}[victim].process.kill()
        for command in ["verify"], ["check"], ["top", "--once"]:
            result = bookcast(*command, *starts, "--timeout", 5)
            assert "is unreachable" in result.stdout and not result.stderr


def test_verify_and_check_map_compare_nothing_while_the_venue_is_frozen():
    with (
        NodeProcess("venue", "kraken", "BTC/USD") as venue,
        NodeProcess("handler", "kraken", "BTC/USD", "--endpoint", f"http://{venue.address}") as handler,
        NodeProcess("relay", "--upstream", handler.address) as relay,
    ):
        wait_for(lambda: bookcast("verify", relay.address, "--timeout", 30).returncode == 0)
        venue.process.send_signal(signal.SIGSTOP)
        try:
            wait_for(lambda: all(node["feeds"][0]["stale"] for node in nodes(relay.address, "--timeout", 30)))
            verify = bookcast("verify", relay.address, "--timeout", 30)
            check_map = bookcast("check-map", handler.address, handler.address)
        finally:
            venue.process.send_signal(signal.SIGCONT)
    assert verify.returncode == 1 and "nothing was compared" in verify.stdout and "equal" not in verify.stdout
    assert check_map.returncode == 1 and "on the primary, 1 of 1 books of kraken are stale" in check_map.stdout


@pytest.mark.parametrize(
    ("reasons", "passed", "lines"),
    [
        (["a gap"], False, ["2 books are equal", "1 stale books were not compared, such as x:A (handler: a gap)"]),
        (
            ["a gap"] * 3,
            False,
            ["nothing was compared", "3 stale books were not compared, such as x:A (handler: a gap)"],
        ),
        ([REMOVED], True, ["all 2 books are equal"]),
        ([REMOVED] * 3, False, ["nothing was compared"]),
    ],
)
def test_verify_counts_only_live_books(world, reasons, passed, lines):
    origin = Origin(world, "h", "ABC")
    world.relay("r", "h")
    for writer, reason in zip(origin.writers, reasons):
        writer.mark_stale(reason, 2)
    world.run(1)
    feed = feed_at(world, "r")
    found = judge(feed, [each.book.snapshot() for each in feed.instruments], feed)
    assert (found.passed, found.lines()) == (passed, lines)


def test_a_bot_that_sleeps_for_each_trade_is_shown_to_lag(handler):
    address, done = free_address(), threading.Event()

    def bot():
        with Client(relay.address, name="dozy") as client:
            client.subscribe("sim:*")
            for event in client:
                if done.is_set():
                    return
                time.sleep(0.5 * isinstance(event, Trade))

    with NodeProcess("relay", "--upstream", handler.address, "--metrics", address) as relay:
        thread = threading.Thread(target=bot, daemon=True)
        thread.start()
        try:
            wait_for(lambda: metrics(address).get("session_lag_seconds", 0) > 4)
            reports, check = nodes(relay.address, "--timeout", 30), bookcast("check", relay.address, "--timeout", 30)
        finally:
            done.set()
            thread.join()
    assert reports[0]["sessions"][0]["lag_ms"] > 4000 and "session dozy lags by" in screen(reports)
    assert check.returncode != 0 and "session dozy lags by" in check.stdout


def test_the_metrics_show_an_empty_or_broken_grants_file_and_a_cut_follower(tmp_path):
    for words in (["init"], ["new", "node", "--node"], ["new", "other", "--follow"]):
        assert bookcast("keys", *words, "--dir", tmp_path).returncode == 0
    address, grants = free_address(), tmp_path / "grants.toml"
    whole = grants.read_text()
    grants.write_text("")
    keys = "--key", tmp_path / "node.key", "--grants", grants
    with NodeProcess("relay", "--upstream", free_address(), *keys, "--metrics", address):
        for text, problem in (("", 1), (whole, 0), ("", 1), (whole, 0), (whole + "folow = true\n", 1)):
            grants.write_text(text)
            wait_for(lambda: metrics(address).get("grants_problem") == problem)  # noqa: B023
        grants.write_text(whole.partition("[other]")[0])
        found = wait_for(lambda: (found := metrics(address))["grants_problem"] == 0 and found)
    assert (found["follower_cuts_total"], found["serving_errors_total"]) == (1, 0)
    assert 0 < found["worst_turn_cpu_seconds"] < 60 and found["worst_turn_seconds"] > 0


@pytest.mark.parametrize(
    ("metric", "values", "alert"),
    [
        ("grants_problem", "0 0 0 0 1", "BookcastGrantsProblem"),
        ("internal_errors_total", "0 0 1 1 1", "BookcastInternalError"),
        ("following_errors_total", "0 0 1 1 1", "BookcastInternalError"),
        ("serving_errors_total", "0 0 1 1 1", "BookcastInternalError"),
        ("untranslatable_total", "0 0 1 1 1", "BookcastInternalError"),
        ("serving_errors_total", "1 1 1 1 1", None),
        ("worst_turn_seconds", "1 1 1 1 1", "BookcastLongTurn"),
        ("worst_turn_seconds", "0 0 0 1 1", None),
        ("follower_stalls_total", "0 0 1 1 1", "BookcastFollowerStalled"),
        ("session_lag_seconds", "0 0 20 30 40", "BookcastSessionLagging"),
    ],
)
def test_each_rule_fires_when_it_should(tmp_path, metric, values, alert):
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "4m",
        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
    }
    series = [{"series": f"bookcast_{metric}", "values": values}]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    (tmp_path / "case.yml").write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": [case]}))
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "case.yml"], check=True)
