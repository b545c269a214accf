"""The documented deployment, on hosts made of network namespaces that can reach only each other."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from pathlib import Path

import pytest

from bookcast_ops.runtime.processes import NodeProcess
from support.paths import ROOT
from support.realtime import wait_for

MANUAL = (ROOT / "docs" / "operations.md").read_text()
HOSTS = ["handler-a", "handler-b", "relay-core", "relay-edge-a", "relay-edge-b", "desk"]
IPS = {host: f"10.77.0.{number}" for number, host in enumerate(HOSTS, 1)}


def blocks(language):
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)]


def run(*command, **options):
    return subprocess.run([str(word) for word in command], text=True, capture_output=True, **{"check": True} | options)


@pytest.fixture
def on():
    """Gives the words that run a command on a host."""
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    prefix = f"bookcast-{secrets.token_hex(3)}-"
    switch = prefix + "switch"
    if run("ip", "netns", "add", switch, check=False).returncode:
        pytest.skip("may not make network namespaces")
    with ExitStack() as stack:
        stack.callback(run, "ip", "netns", "delete", switch)
        run("ip", "-n", switch, "link", "add", "br0", "up", "type", "bridge")
        for number, host in enumerate(HOSTS):
            name = prefix + host
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
            etc = Path("/etc/netns", name)  # what `ip netns exec` shows as /etc
            etc.mkdir(parents=True)
            stack.callback(shutil.rmtree, etc)
            (etc / "hosts").write_text("".join(f"{ip} {each}\n" for each, ip in IPS.items()))
            run("ip", "-n", switch, "link", "add", f"port{number}", "type", "veth", "peer", "eth0", "netns", name)
            run("ip", "-n", switch, "link", "set", f"port{number}", "master", "br0", "up")
            run("ip", "-n", name, "address", "add", f"{IPS[host]}/24", "dev", "eth0")
            for device in ("eth0", "lo"):
                run("ip", "-n", name, "link", "set", device, "up")
        yield lambda host: ["ip", "netns", "exec", prefix + host]


def test_a_partition_is_named_and_the_network_recovers(on, tmp_path):
    def operate(*arguments):
        command = sys.executable, "-m", "bookcast_ops", *arguments, "relay-edge-b:7400", "--key", keys / "operator.key"
        return run(*on("desk"), *command, "--timeout", 10, check=False)

    def check():
        return operate("check", "--warn-session-lag-ms", 1e9)

    def until_book(condition):
        return next(event for event in map(json.loads, watch.stdout) if event["type"] == "book" and condition(event))

    def partition(host, other):
        rules = f"table ip cut {{ chain input {{ type filter hook input priority 0; ip saddr {IPS[other]} drop; }}; }}"
        run(*on(host), "nft", "-f", "-", input=rules)

    keys = tmp_path / "keys"
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    run("sh", "-ec", blocks("sh")[0], cwd=tmp_path, env=os.environ | path)
    handler_settings, relay_settings = blocks("toml")
    with ExitStack() as stack:
        for host in reversed(HOSTS[:-1]):
            role = host.partition("-")[0]
            text = handler_settings if role == "handler" else relay_settings
            text = re.sub(r'advertise = "[\w-]+', f'advertise = "{host}', text)
            if "edge" in host:
                text = re.sub(r"upstream = .*", 'upstream = ["relay-core:7400"]', text)
            (keys / f"{host}.toml").write_text(text)
            node = NodeProcess(role, "--config", keys / f"{host}.toml", "--key", keys / f"{host}.key", within=on(host))
            stack.enter_context(node)
        command = [
            sys.executable,
            "-m",
            "bookcast_ops",
            "watch",
            "sim:BTCUSD",
            "--json",
            "--interval",
            "0.2",
            "--depth",
            "1",
        ]
        command += ["--relay", "relay-edge-a:7400", "--relay", "relay-edge-b:7400", "--key", keys / "desk.key"]
        watch = stack.enter_context(subprocess.Popen([*on("desk"), *command], stdout=subprocess.PIPE, text=True))
        stack.callback(watch.kill)
        until_book(lambda book: book["state"] == "live")
        wait_for(lambda: "all 5 nodes are well" in check().stdout)

        partition("relay-edge-a", "relay-core")
        fault = "relay relay-edge-a:7400: upstream relay-core:7400 is silent"
        wait_for(
            lambda: (result := check()).returncode == 2 and result.stdout.startswith(f"BOOKCAST CRITICAL - {fault}")
        )
        worst = json.loads(operate("top", "--once", "--json").stdout)["nodes"][0]
        assert (worst["address"], worst["feeds"][0]["fault"]) == ("relay-edge-a:7400", fault)

        partition("relay-edge-b", "relay-core")
        until_book(lambda book: book["state"] == "stale" and "upstream relay-core:7400 is silent" in book["reason"])
        for host in ("relay-edge-a", "relay-edge-b"):
            run(*on(host), "nft", "delete", "table", "ip", "cut")
        until_book(lambda book: book["state"] == "live")
        wait_for(lambda: check().returncode == 0)
        assert operate("verify").stdout.count("all 2 books are equal") == 3
