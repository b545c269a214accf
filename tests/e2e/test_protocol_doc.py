"""The examples in docs/protocol.md are the bytes that the real nodes send."""

import json
import re

from bookcast_core.book.replica import LIVE
from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.protocol import kinds, wire
from bookcast_core.tape.bars import Rules
from bookcast_core.transport.address import Address
from bookcast_handler.publish.node import Handler
from simulator.network import Host, Listener
from simulator.world import World
from support.paths import ROOT

MANUAL = (ROOT / "docs" / "protocol.md").read_text()
EXAMPLES = re.findall(r"^([<>]) (\[.*\])\n  ([0-9a-f]+)$", MANUAL, re.MULTILINE)


class Script:
    name, kind = "x", "live"

    def start(self, publication, now_ns):
        self.writer = publication.define("x:A", "0.01", "1")
        self.writer.stage_snapshot([("100.00", "5")], [("100.02", "7")])
        self.writer.commit(1000, 1001, LIVE)

    def step(self, now_ns):
        return FAR_FUTURE


def converse(requests):
    """The relay's records, up to its first digest. Headers hold times, so they are left out."""
    world, script = World(), Script()
    host = Host(world, "h")
    host.run(Handler(host, Listener(host), script, "00000000000000e1", bars=Rules(())))
    world.relay("r", "h")
    world.run(0.1)
    link = Host(world, "c").dial(Address("r", 1))
    link.send(requests)
    world.run(0.01)
    writer = script.writer
    writer.stage([("99.99", "3")], [])
    writer.commit(2000, 2001, LIVE)
    writer.stage([("100.00", "0")], [("100.01", "2")])
    writer.commit(2010, 2021, LIVE)
    writer.trade("7", (10001, -2), (1, 0), "buy", 3000, 3001)
    writer.digest()
    host.wake()
    world.run(0.01)
    return [raw for message in link.receive(100) for raw in wire.frames(message) if raw[1] != kinds.DATA]


def readable(data):
    return json.loads(json.dumps(wire.unpack_one(data), default=lambda value: f"0x{value.hex()}"))


def test_each_example_reads_as_its_bytes_do():
    assert len(EXAMPLES) > 10
    assert [json.loads(text) for _, text, _ in EXAMPLES] == [readable(bytes.fromhex(data)) for *_, data in EXAMPLES]


def test_a_real_relay_answers_the_examples_requests_with_the_examples_bytes():
    requests = b"".join(bytes.fromhex(data) for way, _, data in EXAMPLES if way == ">")
    assert [raw.hex() for raw in converse(requests)] == [data for way, _, data in EXAMPLES if way == "<"]


def test_every_kind_and_close_reason_is_documented():
    numbers = {name: value for name, value in vars(kinds).items() if name.isupper() and not name.startswith("FIRST")}
    assert [name for name, value in numbers.items() if f"| {name} | `[{value}" not in MANUAL] == []
    assert [reason for reason in wire.CloseReason if f"| `{reason}` |" not in MANUAL] == []


def test_the_big_integer_example():
    assert f"`{wire.pack(2**64).hex()}`" in MANUAL
