"""Turns a transcript into a script, and checks what a client did against what the transcript expects."""

import json
from pathlib import Path

from bookcast_core.freshness import MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import pack

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("*.jsonl"))
START_NS = 100 * SECOND
TICK_MS = 25
_ACTIONS = {"subscribe", "options", "unsubscribe", "ask", "failure", "poll"}
_ARRIVALS = {"data", "records", "flags", "ages_ms", "quiet_ms", "delay_ms", "message", "wait_ms", "away_ms"}
_EXPECTATIONS = {"events", "books", "requests", "acked", "unread_ms", "dialled"}


def read(name):
    lines = (Path(__file__).parent / f"{name}.jsonl").read_text("utf-8").splitlines()
    steps = [json.loads(line, object_hook=_binary) for line in lines if line.strip()]
    for step in steps:
        assert set(step) <= {"about", "addresses", "after"} | _ACTIONS | _ARRIVALS | _EXPECTATIONS, step
    return (read(steps[0]["after"]) if "after" in steps[0] else []) + steps


def _binary(fields):
    return b"".join(map(pack, fields["msgpack"])) if "msgpack" in fields else fields


def script_of(steps):
    """Each turn has the number of its step."""
    now_ns, turns = START_NS, []
    for number, step in enumerate(steps):
        for _ in range(step.get("wait_ms", 0) // TICK_MS - 1):
            now_ns += TICK_MS * MS
            turns.append({"step": number, "at_ns": now_ns})
        now_ns += (TICK_MS * ("wait_ms" in step) + step.get("away_ms", 0)) * MS
        turn = {"step": number, "at_ns": now_ns, "away": "away_ms" in step, "books": list(step.get("books", ()))}
        records = step.get("message")
        if "data" in step:
            ages = [age and age * MS for age in step.get("ages_ms", [0])]
            header = [kinds.DATA, step["data"], step.get("flags", 0), now_ns - step.get("delay_ms", 0) * MS, ages]
            if "quiet_ms" in step:
                header.append([quiet * MS for quiet in step["quiet_ms"]])
            records = [header, *step.get("records", ())]
        if records:
            turn["messages"] = [b"".join(map(pack, records)).hex()]
        turns.append(turn | {name: step[name] for name in _ACTIONS if name in step})
    return {"addresses": steps[0].get("addresses", ["r:1"]), "turns": turns}


def check(steps, script, outcomes):
    for number, step in enumerate(steps):
        own = [outcome for turn, outcome in zip(script["turns"], outcomes, strict=True) if turn["step"] == number]
        found = {
            name: [each for outcome in own for each in outcome[name]] for name in ("events", "requests", "dialled")
        }
        found["books"] = dict(zip(step.get("books", ()), own[-1]["books"]))
        found["acked"] = max(outcome["acked"] or 0 for outcome in own)
        found["unread_ms"] = [unread_ns // MS for outcome in own for unread_ns in outcome["unread_ns"]]
        expected = {"events": []} | {name: step[name] for name in _EXPECTATIONS if name in step}
        assert _like(found, expected) == expected, step


def _like(found, expected):
    """`found` without the keys that `expected` does not mention."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {name: _like(found[name], value) for name, value in expected.items() if name in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(_like, found, expected))
    return found
