"""A fuzzer's input: which scenario to run, and the messages that one peer sends in it."""

from typing import NamedTuple

import msgpack

_STEPS_MAX = 200


class Step(NamedTuple):
    wait_ms: int  # before it is sent
    channel: int  # which of the peer's sockets, or which file
    message: bytes


def encode(scenario, steps):
    return bytes([scenario]) + msgpack.packb([list(step) for step in steps[:_STEPS_MAX]])


def decode(data):
    """Any bytes will do: those that `encode` did not make are one message."""
    scenario, rest = data[0] if data else 0, data[1:]
    try:
        steps = [Step(*step) for step in msgpack.unpackb(rest)[:_STEPS_MAX]]
    except (ValueError, TypeError, LookupError):
        steps = []
    if not steps or any(tuple(map(type, step)) != (int, int, bytes) for step in steps):
        return scenario, [Step(0, 0, rest)]
    return scenario, [Step(wait_ms % 4096, channel % 8, message) for wait_ms, channel, message in steps]
