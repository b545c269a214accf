"""Random damage to records."""

import copy

from bookcast_core.protocol import wire

JUNK = [
    None,
    True,
    -1,
    0,
    1,
    2**63,
    2**70,
    -(2**63),
    1.5,
    float("nan"),
    "",
    "x" * 300,
    b"\xff",
    [],
    [[]],
    [None, 1],
    {},
    {"a": 1},
]


def mutate(message, rng):
    if rng.random() < 0.2:
        data = bytearray(message[: rng.randint(1, len(message))])
        data[rng.randrange(len(data))] = rng.randrange(256)
        return bytes(data)
    records = wire.unpack(message)
    holder = records
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if isinstance(holder[key], list | dict) and holder[key] and (holder is records or rng.random() < 0.8):
            holder = holder[key]
        elif rng.random() < 0.15:
            del holder[key]
            break
        else:
            holder[key] = copy.deepcopy(rng.choice(JUNK))
            break
    return b"".join(map(wire.pack, records))
