"""Changes one value deep inside a message and encodes it again, so that most inputs get past the first check.

It goes through msgpack, JSON, the binaries that hold more msgpack, and the base64 of `resume`.
"""

import base64
import json

from bookcast_core.protocol import wire
from fuzz import inputs

_INTEGERS = [
    sign * (2**bits + near) for bits in (0, 7, 31, 59, 62, 63, 64, 900) for near in (-1, 0) for sign in (1, -1)
]
_TEXTS = ["", " ", "*", "[", "x:*", "x:A", "x:[!a]?", "\0", "\n", "ß" * 200, "x" * 201, "9" * 5000, "full", "stale"]
_OTHERS = [None, True, False, 1.0, 0.5, 1e300, float("nan"), float("inf"), [], [[]], [None, 1], [1, 61], {}, {"a": 1}]
# What an encoder refuses to write. Each name is put in as text, and then swapped for its msgpack or its JSON.
_UNWRITABLE = {
    "<nested>": (b"\x91" * 1000 + b"\x00", b"[" * 900 + b"]" * 900),
    "<nested 60>": (b"\x91" * 60 + b"\x00", b"[" * 60 + b"]" * 60),
    "<nested maps>": (b"\x81\xa1a" * 1000 + b"\x00", b'{"a":' * 900 + b"0" + b"}" * 900),
    "<surrogate>": (b"\xa3\xed\xa0\x80", b'"\\ud800"'),
    "<huge>": (b"\xc7\x80\x01" + b"\x7f" * 128, b"9" * 5000),
    "<odd number>": (b"\xd6\xff\x00\x00\x00\x01", b"1e999"),
    "<odd key>": (b"\x81\xc4\x01a\x01", b'{"":0,"":1}'),
    "<binary>": (b"\xc4\x01\xff", b'"\xff"'),
}
_JUNK = [*_INTEGERS, *_TEXTS, *_OTHERS, *_UNWRITABLE]


class Mutator:
    def __init__(self, rng, seeds, scramble=None):
        """`scramble` changes bytes with no regard to their structure."""
        self._rng = rng
        self._seeds = seeds
        self._scramble = scramble or self._flip

    def mutate(self, data):
        rng = self._rng
        scenario, steps = inputs.decode(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            at, lot = rng.randrange(len(steps)), rng.random()
            if lot < 0.8:
                [at] = rng.choices(range(len(steps)), [min(len(step.message), 300) + 1 for step in steps])
                steps[at] = steps[at]._replace(message=self._bytes(steps[at].message))
            elif lot < 0.85:
                steps[at] = steps[at]._replace(wait_ms=rng.choice([0, 1, 100, 2500]))
            elif lot < 0.9:
                steps.insert(at, rng.choice(inputs.decode(rng.choice(self._seeds))[1]))
            elif lot < 0.98:
                self._reshape(steps)
                steps = steps or [inputs.Step(0, 0, b"")]
            else:
                scenario = rng.randrange(256)
        return inputs.encode(scenario, steps)

    def _flip(self, data):
        at = self._rng.randrange(len(data) + 1)
        rest = data[at + 1 :] if self._rng.random() < 0.8 else b""
        return data[:at] + self._rng.randbytes(1) + rest

    def _bytes(self, data):
        if self._rng.random() < 0.9:
            try:
                return self._json(data) if data.startswith(b'{"') else self._msgpack(data)
            except (ValueError, TypeError, RecursionError):  # an earlier change has left it with no structure
                pass
        return self._scramble(data)

    def _json(self, data):
        encoded = json.dumps(self._value(json.loads(data), 0.95), default=bytes.hex).encode()
        for name, (_, raw) in _UNWRITABLE.items():
            encoded = encoded.replace(json.dumps(name).encode(), raw)
        return encoded

    def _msgpack(self, data):
        values = wire.unpack(data)
        if values and self._rng.random() < 0.9:
            at = self._rng.randrange(len(values))
            values[at] = self._value(values[at], 0.95)
        else:
            self._reshape(values)
        encoded = b"".join(map(wire.pack, values))
        for name, (raw, _) in _UNWRITABLE.items():
            encoded = encoded.replace(wire.pack(name), raw)
        return encoded

    def _value(self, value, descent=0.8):
        rng = self._rng
        if rng.random() > descent:
            return rng.choice(_JUNK)
        if isinstance(value, list | dict) and value:
            value = value.copy()
            keys = list(value) if isinstance(value, dict) else range(len(value))
            [key] = rng.choices(keys, [4 if isinstance(value[each], bytes | list | dict) else 1 for each in keys])
            if rng.random() < 0.9:
                value[key] = self._value(value[key])
            elif isinstance(value, list):
                self._reshape(value)
            else:
                del value[key]
            return value
        if isinstance(value, bytes):
            return self._bytes(value)
        if isinstance(value, str) and len(value) % 4 == 0 and value.startswith(("k", "l")):  # an entry of `resume`
            return base64.b64encode(self._bytes(base64.b64decode(value))).decode()
        if type(value) is int and rng.random() < 0.7:
            near = [
                value + 1,
                value - 1,
                -value,
                value * 1000,
                value + 10**10,
                rng.randrange(100),
                float(value % 2**63),
            ]
            return rng.choice([*near, rng.choice(_INTEGERS)])
        if isinstance(value, str) and rng.random() < 0.7:
            return rng.choice([rng.choice(_TEXTS), self._scramble(value.encode()).decode(errors="replace")])
        return rng.choice(_JUNK)

    def _reshape(self, items):
        if not items:
            return
        rng = self._rng
        at, other = rng.randrange(len(items)), rng.randrange(len(items))
        match rng.randrange(4):
            case 0:
                del items[at]
            case 1:
                del items[at:]
            case 2:
                items.insert(other, items[at])
            case _:
                items[at], items[other] = items[other], items[at]
