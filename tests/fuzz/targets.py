"""The four parsers. A target has scenarios, each of which records its seeds from real traffic and runs any input.

An input fails if an exception leaves a turn, a bug is logged, an error is not the documented one, or a bystander is
harmed.
"""

import json
import tempfile
import zlib
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from click.testing import CliRunner

import bookcast
from bookcast_core.archive import segments
from bookcast_core.protocol import kinds, wire
from bookcast_ops import Failure
from bookcast_ops.commands import export
from bookcast_relay.session.close import Close
from fuzz import inputs
from fuzz.inputs import Step
from fuzz.stage import (
    WANTS,
    Bystander,
    Caller,
    Puppet,
    Stage,
    ask_questions,
    no_logged_bugs,
    record_output,
    record_requests,
    trade_for,
)
from support.archives import start_recorder, stop_recorder
from support.gateway_rig import Gateway, Script

_INPUTS_PER_NETWORK = 200


class Network:
    """A handler `h`, a relay `r` that also speaks JSON, and a bystander. It lasts for many inputs, to save time."""

    def __init__(self):
        world = self.world = Stage()
        self.venue = world.venue("AB")
        world.handler("h", self.venue)
        self.gateway = Gateway(world, "r", "h")
        world.run(0.3)
        trade_for(world, self.venue, 1.4)
        self.bystander, self.caller, self.inputs = Bystander(world, self.venue, "r"), Caller(world), 0


class Requests:
    """Into a running network."""

    def __init__(self):
        self._network = None

    def run(self, steps):
        network, self._network = self._network or Network(), None
        self.play(network, steps)
        if any(network.world.hosts[name].node.report(0)["draining"] for name in "hr"):
            return  # as it was asked to
        network.bystander.check()
        network.inputs += 1
        self._network = network if network.inputs < _INPUTS_PER_NETWORK else None


class SessionRequests(Requests):
    def seeds(self):
        network = Network()
        world, by_peer = network.world, record_requests(network.gateway)
        for number, spec in enumerate(WANTS):
            application = world.application(f"c{number}", "r")
            application.subscribe("x:A", **spec)
            cancel = application.subscribe("x:*", **spec)
            world.run(0.1)
            ask_questions(world, application)
            network.venue.trade("A")
            world.run(0.1)
            network.gateway.host.drop_connections()  # so that it restates its cursors
            world.run(0.2)
            application.engine.connection.send([[kinds.RESYNC, "x:A"]])
            cancel()
            world.run(0.1)
            application.engine.close()
            application.host.kill()
        for messages in by_peer.values():
            # They are played with no waits, so the relay will not have sent as much.
            yield [each for each in messages if (first := wire.unpack(each)[0])[0] != kinds.ACK or first[1] <= 2]

    def play(self, network, steps):
        network.caller.play("r", steps)


class TrunkRequests(Requests):
    def __init__(self, node):
        super().__init__()
        self._node = node

    def seeds(self):
        network = Network()
        world = network.world
        by_peer = record_requests(world.hosts[self._node].listener)
        world.relay("follower", self._node)
        world.run(0.3)
        world.route(self._node, "follower").stream_loss = 0.5  # so that it asks for replays
        trade_for(world, network.venue, 0.4)
        messages = {wire.unpack(message)[0][0]: message for each in by_peer.values() for message in each}
        yield [message for kind, message in sorted(messages.items()) if kind < kinds.HELLO]
        for record in [kinds.INSPECT, 1, 5], [kinds.SYMBOLS, 1, ["A"], ["B"]], [kinds.DRAIN, 1, False]:
            yield [wire.pack(record)]

    def play(self, network, steps):
        network.caller.play(self._node, steps)


class Reader(Script):
    """It believes anything, but what it is sent must be JSON."""

    def _take(self, event):
        assert isinstance(event["type"], str)


class JsonRequests(Requests):
    def seeds(self):
        network = Network()
        script = Script(network.gateway)
        network.world.run(0.1)
        trade_for(network.world, network.venue, 0.2)
        for depth in 5, "full":
            requests = [
                {"name": "n", "token": "t", "resume": script.resume},
                {"subscribe": ["x:*", "x:A"], "depth": depth, "interval": 0.1, "books": True, "trades": True},
                {"ack": 1, "list": "x:*"},
                {"subscribe": "*", "resume": script.resume, "unsubscribe": ["x:A", "x:*"]},
                {"ack": 2},
            ]
            yield [json.dumps(request).encode() for request in requests]

    def play(self, network, steps):
        gateway, world = network.gateway, network.world
        script = Reader(gateway, first_frame=False)
        form = gateway.forms[script.peer]
        with suppress(wire.Malformed, Close):
            form.greet(steps[0].message, gateway.host.now_ns())
            for wait_ms, _, frame in steps:
                if script.peer in gateway.forms:
                    form.on_frame(frame, gateway.host.now_ns())
                    gateway.finish(form)
                    world.run((wait_ms + 2) / 1000)
        script.to_relay(wire.close_record(wire.CloseReason.CLIENT_CLOSED, ""))
        world.run(0.002)
        script.disconnect()


class RelayMessages:
    """Into the SDK, which has asked for one of `WANTS`."""

    def __init__(self, spec):
        self._spec = spec

    def seeds(self):
        for seconds in 0.2, 2.2:
            world = Stage()
            venue = world.venue("AB")
            world.handler("h", venue)
            listener = world.relay("r", "h").listener
            world.run(0.3)
            listener.publish, steps = lambda message: None, record_output(listener)
            self._connect(world, answered=True)
            trade_for(world, venue, seconds)
            world.hosts["h"].kill()
            world.handler("h", venue)
            world.run(0.4)
            yield steps

    def run(self, steps):
        world = Stage()
        puppet = Puppet(world, "r")
        world.run(0.3)
        application = self._connect(world, answered=False)
        with suppress(bookcast.Refused):
            puppet.play(steps)
        for event in application.events:  # a book's levels are converted only when they are read
            assert repr(event)
            if isinstance(event, bookcast.Book):
                assert repr((list(event.bids), list(event.asks), event.mid, event.age, event.last_price, event.volume))

    def _connect(self, world, answered):
        application = world.application("c", "r", checked=False)
        application.subscribe("x:*", **self._spec)
        world.at(world.now + 30_000_000, partial(ask_questions, world, application, answered))
        return application


class UpstreamMessages:
    """Into a relay that also follows a sound feed, and so into its clients of both forms."""

    def seeds(self):
        for seconds in 0.3, 2.2:
            world, _ = self._start()
            venue = world.venue("AB")
            steps = record_output(world.handler("h", venue).listener)
            world.run(0.1)
            venue.trade("A")
            world.run(0.3)
            world.route("h", "r").stream_loss = 0.2
            trade_for(world, venue, seconds)
            yield steps

    def run(self, steps):
        world, bystander = self._start()
        with suppress(bookcast.Refused):
            Puppet(world, "h").play(steps)
            bystander.check()

    def _start(self):
        world = Stage()
        venue = world.venue("A", name="the sound feed")
        world.handler("sound", venue)
        gateway = Gateway(world, "r", "sound", "h")
        bystander = Bystander(world, venue, "r")
        for number, spec in enumerate(WANTS):
            world.application(f"c{number}", "r", checked=False).subscribe("x:*", **spec)
        Reader(gateway, subscribe="x:*", list="*")
        Reader(gateway, depth="full", subscribe="x:*")
        return world, bystander


class Segments:
    """Each message is a block's records. They are compressed and checksummed here, unless `framed` already."""

    def __init__(self, read, framed=False):
        self._read, self._framed = read, framed

    def seeds(self):
        files = _recorded_segments()
        if self._framed:
            yield [Step(0, number, data) for number, data in enumerate(files)]
        else:
            yield [Step(0, number, records) for number, data in enumerate(files) for records in _blocks(data)]

    def run(self, steps):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name, "archive")
            folder.mkdir()
            for number in {step.channel for step in steps}:
                parts = [step.message for step in steps if step.channel == number]
                if not self._framed:
                    parts = [segments.PREAMBLE, *map(segments.block, parts), segments.seal()]
                (folder / segments.segment_name("x", number + 1)).write_bytes(b"".join(parts))
            self._read(folder)


@cache
def _recorded_segments():
    with tempfile.TemporaryDirectory() as name:
        world = Stage()
        venue = world.venue("AB")
        world.handler("h", venue)
        start_recorder(world, Path(name), "h", segment_bytes=1024)
        world.run(0.3)
        trade_for(world, venue, 2.5)
        world.hosts["h"].kill()
        world.run(2.5)
        world.handler("h", venue)
        trade_for(world, venue, 1.5)
        stop_recorder(world)
        return [path.read_bytes() for path in sorted(Path(name).glob("*.bca"))]


def _blocks(data):
    rest = data.removeprefix(segments.PREAMBLE).removesuffix(segments.seal())
    while rest:
        end = 8 + int.from_bytes(rest[:4])
        yield zlib.decompress(rest[8:end])
        rest = rest[end:]


def _replay(spec, start, folder):
    with suppress(segments.ArchiveError), bookcast.replay(folder, start=start) as replay:
        replay.subscribe("*", **spec)
        for event in replay:
            assert repr(event)
            if isinstance(event, bookcast.Book):
                assert repr((list(event.bids), list(event.asks), event.mid, event.age, event.last_price, event.volume))
        assert repr(replay.instruments())


def _export(table, folder):
    arguments = [table, str(folder), str(folder.with_name("table.csv")), "--interval", "1"]
    error = CliRunner().invoke(export.command, arguments).exception
    if error and not isinstance(error, SystemExit | Failure):
        raise error


class Target:
    def __init__(self, *scenarios):
        self._scenarios = scenarios

    def seeds(self):
        return [
            inputs.encode(number, [step if isinstance(step, Step) else Step(0, 0, step) for step in steps])
            for number, scenario in enumerate(self._scenarios)
            for steps in scenario.seeds()
        ]

    def run(self, data):
        scenario, steps = inputs.decode(data)
        with no_logged_bugs():
            self._scenarios[scenario % len(self._scenarios)].run(steps)


TARGETS = {
    "session": Target(SessionRequests(), *map(RelayMessages, WANTS)),
    "trunk": Target(TrunkRequests("h"), TrunkRequests("r"), UpstreamMessages()),
    "json": Target(JsonRequests()),
    "archive": Target(
        *(Segments(partial(_replay, spec, None)) for spec in WANTS),
        Segments(partial(_replay, WANTS[0], "1970-01-01T00:00:02")),
        *(Segments(partial(_export, table)) for table in ("trades", "bars", "levels", "books")),
        Segments(partial(_replay, WANTS[0], None), framed=True),
    ),
}
