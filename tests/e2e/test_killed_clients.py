"""Clients die at random under TLS and CURVE, and the node and a bystander's tape are none the worse.

For a longer run: `KILL_ROUNDS=200 KILL_SEED=7 pytest tests/e2e/test_killed_clients.py`.
"""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import trustme

from bookcast import Client, Trade, TradeGap
from bookcast_ops.runtime.processes import NodeProcess
from support import victims
from support.keys import Keys

ROUNDS = int(os.environ.get("KILL_ROUNDS", 4))
SEED = int(os.environ.get("KILL_SEED", 0))
MARKET = "handler", "sim", "BTCUSD", "ETHUSD", "--rate", 300

pytestmark = pytest.mark.timeout(120 + 30 * ROUNDS)


def json_tape(address, authority):
    """The trade ids of each message. It never reconnects."""
    with victims.secure_socket(address, authority) as gateway:
        gateway.send(json.dumps({"subscribe": "sim:BTCUSD"}))
        while message := json.loads(gateway.recv(60)):
            assert not [event for event in message["events"] if event["type"] in ("gap", "closed")]
            yield [int(event["id"]) for event in message["events"] if event["type"] == "trade"]
            gateway.send(json.dumps({"ack": message["seq"]}))


def sdk_tape(address, key):
    with Client(address, key=key, max_age=60) as client:
        client.subscribe("sim:BTCUSD")
        while True:
            events = client.poll(0.1)
            assert not [each for each in events if type(each) is TradeGap or getattr(each, "kind", 0) == "disconnected"]
            yield [int(event.id) for event in events if type(event) is Trade]


def kill_clients(node, readers, secret, tape):
    """Each round ends one client in each way, all at once."""
    ids, rng = [], random.Random(SEED)

    def read_more():
        count = len(ids)
        while len(ids) == count:
            ids.extend(next(tape))

    with closing(tape), ThreadPoolExecutor(len(victims.ENDINGS)) as pool:
        read_more()
        for _ in range(ROUNDS):
            deaths = [
                pool.submit(ending, random.Random(rng.random()), rng.choice(readers), node.address, secret)
                for ending in victims.ENDINGS
            ]
            while not all(death.done() for death in deaths):
                ids.extend(next(tape))
            for death in deaths:
                death.result()
            read_more()
            log = "\n".join(node.log.copy())
            assert node.process.poll() is None and "Traceback" not in log, log
    assert ids == list(range(ids[0], ids[-1] + 1))
    node.process.terminate()
    assert node.wait() == 0 and "Traceback" not in "".join(node.log)


def test_a_gateway_outlives_its_tls_clients(tmp_path):
    authority, pem = trustme.CA(), tmp_path / "gateway.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    trusted = authority.cert_pem.bytes().decode()
    with (
        NodeProcess(*MARKET) as handler,
        NodeProcess("gateway", "--upstream", handler.address, "--tls-cert", pem) as gateway,
    ):
        kill_clients(gateway, [victims.read_json, victims.read_msgpack], trusted, json_tape(gateway.address, trusted))


def test_a_relay_outlives_its_curve_clients(tmp_path):
    keys = Keys(tmp_path / "keys")
    handler_options, relay_options, key = keys.node("handler"), keys.node("relay"), keys.new("alice", "--allow", "*")
    with (
        NodeProcess(*MARKET, *handler_options) as handler,
        NodeProcess("relay", "--upstream", handler.address, *relay_options) as relay,
    ):
        kill_clients(relay, [victims.read_with_the_sdk], key, sdk_tape(relay.address, key))
