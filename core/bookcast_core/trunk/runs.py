"""Runs as a follower takes them in: checked as they are decoded, and joined with no look at their steps."""

from collections.abc import Callable
from typing import Annotated, Final

import msgspec

from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import SEQ_MAX, as_array

_Time = Annotated[int, msgspec.Meta(gt=-(1 << 62), lt=1 << 62)]


class Run(msgspec.Struct, array_like=True, tag=kinds.RUN, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """One with more elements, or an integer beyond 64 bits, does not decode as this, and goes the slower way."""

    id: Annotated[int, msgspec.Meta(ge=0)]
    seq: Annotated[int, msgspec.Meta(lt=SEQ_MAX)]
    count: Annotated[int, msgspec.Meta(ge=1)]
    ts_event: _Time
    ts_recv: _Time
    keys: list[int]
    sizes: list[int]
    steps: bytes | None = None


decode_run: Final[Callable[[bytes], Run]] = msgspec.msgpack.Decoder(Run).decode
encode: Final = msgspec.msgpack.encode
_decode_list: Final[Callable[[bytes], list[Run]]] = msgspec.msgpack.Decoder(list[Run]).decode


def decode_runs(data: bytearray, count: int) -> list[Run]:
    return _decode_list(as_array(data, count))


def join_runs(records: list[bytes]) -> Run:
    """Raises ValueError unless each is well formed and follows the one before."""
    runs = map(decode_run, records)
    before = first = next(runs)
    keys, sizes = first.keys, first.sizes
    steps = [first.steps or b"" if first.count > 1 else encode((len(keys), 0, 0))[1:]]
    for run in runs:
        if run.seq - run.count != before.seq or len(keys) != len(sizes):
            raise ValueError("the runs do not join")
        keys += run.keys
        sizes += run.sizes
        if run.count > 1:
            steps.append(run.steps or b"")
        else:
            steps.append(encode((len(run.keys), run.ts_event - before.ts_event, run.ts_recv - before.ts_recv))[1:])
        before = run
    count = before.seq - first.seq + first.count
    return Run(first.id, before.seq, count, before.ts_event, before.ts_recv, keys, sizes, b"".join(steps))
