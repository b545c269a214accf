"""The Python SDK and the JavaScript client follow the same transcripts, and agree beyond them."""

import copy
import random

import pytest

from bookcast_core.protocol.wire import pack, unpack
from simulator.chaos import WANTS, Chaos
from transcripts import play, reading

PLAYERS = {"python": play.play_python, "javascript": play.play_javascript}
OWN_CHOICES = {"acked": None, "unread_ns": None}
ODD_VALUES = [None, True, -1, 0, 1, 3, 61, 1.5, 2**53 + 1, 2**62, -(2**63), 2**200, "", "x", b"\xc1", [], [[]], {}]


@pytest.fixture(scope="module")
def scripts():
    return {name: reading.script_of(reading.read(name)) for name in reading.NAMES}


@pytest.fixture(scope="module", params=PLAYERS)
def outcomes(request, scripts):
    return dict(zip(scripts, PLAYERS[request.param](list(scripts.values()))))


@pytest.mark.parametrize("name", reading.NAMES)
def test_transcript(name, scripts, outcomes):
    reading.check(reading.read(name), scripts[name], outcomes[name])


def assert_alike(scripts):
    played = play.play_python(scripts)
    for script, ours, theirs in zip(scripts, played, play.play_javascript(scripts), strict=True):
        for turn, python, javascript in zip(script["turns"], ours, theirs, strict=True):
            assert javascript | OWN_CHOICES == python | OWN_CHOICES, turn
    return [event for outcomes in played for outcome in outcomes for event in outcome["events"]]


def test_the_clients_agree_on_all_that_the_transcripts_leave_unsaid(scripts):
    assert assert_alike(list(scripts.values()))


class Witness:
    """An application in the simulator that writes down, as a script, all that happens to it."""

    finished = False

    def __init__(self, chaos, relay, spec):
        self.host, self.random = chaos.world._host("witness"), random.Random(relay + str(spec))
        self.turns, self.cancels, self.wants = [], [], [spec, self.random.choice(WANTS)]
        self.script = {"addresses": [f"{relay}:1"], "turns": self.turns}
        self.engine, self.started_ns, self.due_ns = None, self.host.now_ns(), 0
        self.host.run(self)

    def now_ns(self):
        return self.turns[-1]["at_ns"]

    def dial(self, address):
        link = self.host.dial(address)
        receive = link.receive
        cut_ns = self.now_ns() + self.random.randrange(60 * 10**9)  # a few links go silent, whatever the seed

        def noting(limit):
            messages = receive(limit)
            messages = messages if self.now_ns() < cut_ns else []
            self.turns[-1] |= {"messages": [each.hex() for each in messages], "failure": link.failure}
            return messages

        link.receive = noting
        return link

    def turn(self):
        turn = {"at_ns": self.host.now_ns() - self.started_ns, "away": self.host.now_ns() > self.due_ns}
        self.turns.append(turn)
        self.engine = self.engine or play.Engine(self, self.script["addresses"], "witness", 2.0, play.Dice())
        if not turn["away"]:
            self.engine.waited()
        roll = self.random.random()
        if self.wants and (roll < 0.02 or not self.cancels):
            turn |= {"subscribe": ["x:[AB]" if self.cancels else "x:*"], "options": self.wants.pop(0)}
            self.cancels.append(play.subscribe(self.engine, turn["subscribe"], **turn["options"]))
        elif len(self.cancels) == 2 and roll < 0.005:
            turn["unsubscribe"] = 1
            self.cancels.pop()()
        play.finish(self.engine.poll(0))
        if roll > 0.997:
            self.host.freeze()
            self.host.world.at(self.host.world.now + self.random.randrange(3 * 10**9), self.host.thaw)
        self.due_ns = self.host.now_ns() + min(self.engine.wake_ns - self.now_ns(), 10**8)
        return self.due_ns


def test_the_clients_agree_through_seeded_failures_of_a_whole_network():
    scripts = []
    for seed in range(20):
        chaos = Chaos(seed)
        scripts.append(Witness(chaos, f"r{seed % 3 + 1}", WANTS[seed % len(WANTS)]).script)
        chaos.run()
    events = assert_alike(scripts)
    seen = {event.get("kind") or event.get("state") or event["type"] for event in events}
    assert seen >= {"live", "stale", "trade", "trade_gap", "bar", "epoch_change", "silence", "disconnected"}


def damaged(message, rng):
    if rng.random() < 0.25:
        at = rng.randrange(len(message))
        return message[:at] + rng.choice((b"", rng.randbytes(1) + message[at + 1 :], b"\xdd\xff\xff\xff\xff"))
    records = holder = unpack(message)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], list | dict) and holder[key] and rng.random() < 0.85):
            break
        holder = holder[key]
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    return b"".join(map(pack, records))


def test_no_damaged_message_breaks_the_javascript_client(scripts):
    """It never throws, never shows a live book that the SDK shows otherwise, and is right again in a new session."""
    rng, fuzzed = random.Random(9), []
    names = [name for name in reading.NAMES if not any({"ask", "addresses"} & set(step) for step in reading.read(name))]
    fresh = [
        [81, 0, {"name": "new", "source": "live", "epoch": "new", "fault": None}],
        [83, 0, "new:A", {}],
        [2, 0, 1, 1, 0, 0, [0], [5], {"state": "live"}, [0, 0, 7]],
        [84, 0, None],
    ]
    for _ in range(1000):
        turns = copy.deepcopy([turn for turn in scripts[rng.choice(names)]["turns"] if "away" in turn])
        at = rng.choice([index for index, turn in enumerate(turns) if "messages" in turn])
        turns[at] |= {"messages": [damaged(bytes.fromhex(turns[at]["messages"][0]), rng).hex()], "books": ["x:A"]}
        end_ns = turns[at]["at_ns"] + 200 * 10**9
        turns[at + 1 :] = [
            {"at_ns": turns[at]["at_ns"], "failure": "dropped the connection"},
            {"at_ns": end_ns, "subscribe": ["new:A"]},
            {"at_ns": end_ns, "messages": [b"".join(map(pack, [[80, 1, 0, end_ns, [0]], *fresh])).hex()]},
            {"at_ns": end_ns, "books": ["new:A"]},
        ]
        fuzzed.append({"addresses": ["r:1"], "turns": turns})
    refused = 0
    for script, ours, theirs in zip(fuzzed, play.play_javascript(fuzzed), play.play_python(fuzzed), strict=True):
        [book], [reference] = ours[-5]["books"], theirs[-5]["books"]
        if book["state"] == "stale":
            assert book["reason"] and not book["bids"] and not book["asks"], script
        elif reference["state"] != "stale" and reference["seq"] == book["seq"]:
            assert (book["bids"], book["asks"]) == (reference["bids"], reference["asks"]), script
        assert ours[-1]["books"][0]["bids"] == [["7", "5"]], script
        refused += any(event.get("reason") == "protocol_error" for event in ours[-5]["events"])
    assert refused > len(fuzzed) / 3
