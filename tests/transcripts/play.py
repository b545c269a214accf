"""Plays scripts to either client, on a network that does only what the script says.

A script is `addresses` and `turns`. Each turn is a moment, with what arrives and what the application does, and gives
an outcome: its events, books, requests and dialling, in one form for both clients.
"""

import dataclasses
import json
import math
import re
import shutil
import subprocess
from decimal import Decimal
from pathlib import Path

import pytest

from bookcast import Book, Instrument, Refused
from bookcast._engine import Engine
from bookcast_core.book.numbers import EXACT
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import unpack

BOOK_FIELDS = "instrument state reason epoch seq updates ts_event ts_recv bids asks mid spread phase last_price volume"


class Dice:
    """Always the middle, so that both clients wait equally long."""

    def random(self):
        return 0.5

    def uniform(self, low, high):
        return (low + high) / 2

    def sample(self, items, count):
        return list(items)


class Link:
    failure, refused = None, False

    def __init__(self, network):
        self.network, self.inbox = network, []

    def send(self, message):
        self.network.sent.append(message.hex())

    def receive(self, limit):
        messages, self.inbox = self.inbox, []
        return messages

    def close(self):
        pass


class Network:
    def __init__(self, at_ns):
        self.at_ns, self.sent, self.dialled = at_ns, [], []

    def now_ns(self):
        return self.at_ns

    def dial(self, address):
        self.dialled.append(str(address))
        self.link = Link(self)
        return self.link


def describe(value):
    if isinstance(value, Decimal):
        return format(EXACT.normalize(value), "f")
    if isinstance(value, Book):
        old = value.last_live
        fields = {name: describe(getattr(value, name)) for name in BOOK_FIELDS.split()}
        last_live = old and {"seq": old.seq, "bids": describe(old.bids), "asks": describe(old.asks)}
        return fields | {"type": "book", "age": None if value.age == math.inf else value.age, "last_live": last_live}
    if dataclasses.is_dataclass(value):
        fields = {field.name: describe(getattr(value, field.name)) for field in dataclasses.fields(value)}
        kind = re.sub("(?<=.)(?=[A-Z])", "_", type(value).__name__).lower()
        return fields if isinstance(value, Instrument) else fields | {"type": kind}
    return value if isinstance(value, str | int | float | dict | None) else [describe(each) for each in value]


def finish(operation):
    """A list of the operation's result, or an empty one while it has to wait."""
    try:
        next(operation)
    except StopIteration as done:
        return [done.value]
    return []


def subscribe(engine, patterns, books=True, trades=True, depth=None, interval=None, every_update=False, bars=None):
    return engine.subscribe(patterns, books, trades, depth, interval, every_update, bars)


def play_python(scripts):
    return [[tidy(outcome) for outcome in _python_outcomes(**script)] for script in scripts]


def _python_outcomes(addresses, turns):
    network = Network(turns[0]["at_ns"])
    engine = Engine(network, addresses, "transcript", 2.0, Dice())
    cancels, questions = [], []
    for turn in turns:
        events, network.at_ns = [], turn["at_ns"]
        if not turn.get("away"):
            engine.waited()
        network.link.inbox += map(bytes.fromhex, turn.get("messages", ()))
        network.link.failure = network.link.failure or turn.get("failure")
        if "subscribe" in turn:
            cancels.append(subscribe(engine, turn["subscribe"], **turn.get("options", {})))
        if "unsubscribe" in turn:
            cancels[turn["unsubscribe"]]()
        if "ask" in turn:
            questions.append(engine.ask(getattr(engine.queries, turn["ask"][0])(*turn["ask"][1:]), 10))
        try:
            for question in list(questions):
                for items in finish(question):
                    events.append({"type": "answer", "items": describe(items)})
                    questions.remove(question)
            if turn.get("poll", True):
                [polled] = finish(engine.poll(0))
                events += polled
        except Refused as refusal:
            events.append({"type": "refused", "reason": refusal.reason})
        books = []
        for name in turn.get("books", ()):
            engine._grace_ns = 0  # take the book as it is, without waiting for a better
            books += finish(engine.book(name))
        yield {"events": describe(events), "books": describe(books), "sent": network.sent, "dialled": network.dialled}
        network.sent, network.dialled = [], []


def node(*arguments, stdin=""):
    if not shutil.which("node"):
        pytest.skip("Node.js is not on PATH")
    done = subprocess.run(["node", *map(str, arguments)], input=stdin, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr
    return done.stdout


def play_javascript(scripts):
    text = node(Path(__file__).with_name("play.js"), stdin=json.dumps(scripts))
    played = json.loads(text, object_hook=lambda fields: int(fields["integer"]) if "integer" in fields else fields)
    return [[tidy(outcome) for outcome in outcomes] for outcomes in played]


def tidy(outcome):
    """Leaves out what a client may choose: when it acknowledges, its introduction, and its words for bad bytes."""
    records = [record for message in outcome.pop("sent") for record in unpack(bytes.fromhex(message))]
    for each in outcome["events"] + outcome["books"]:
        for name in ("reason", "message"):
            if each.get(name):
                each[name] = re.sub("(?s)(malformed (?:message|record)).*", r"\1", each[name])
    return outcome | {
        "acked": max((record[1] for record in records if record[0] == kinds.ACK), default=None),
        "unread_ns": [record[5] for record in records if record[0] == kinds.ACK],
        "requests": [each[:3] if each[0] == kinds.HELLO else each for each in records if each[0] != kinds.ACK],
    }
