"""Runs a scenario by name, and judges it."""

import gc
import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.transport.sockets import now_ns
from bookcast_ops import Failure
from bookcast_ops.bench.limits import of_feeds, of_gateways, of_sessions, source
from bookcast_ops.bench.limits.rig import Rig
from bookcast_ops.bench.search import Figures
from bookcast_ops.runtime.runner import raise_descriptor_limit

TURN_MS_MAX: Final = 50
REFUSAL_MS_MAX: Final = 1000
COLUMNS: Final = ("relay", "gateway", "handler", "sdk", "elapsed", "refusal", "stale", "lost_trades", "peak_mb")

SCENARIOS: Final[dict[str, Callable[[Rig], None]]] = {
    "sessions": partial(of_sessions.sessions, role="relay"),
    "joining": of_sessions.joining,
    "globs": of_sessions.globs,
    "overlapping": of_sessions.overlapping,
    "intervals": of_sessions.intervals,
    "instruments": of_sessions.instruments,
    "requests": of_sessions.requests,
    "request-bytes": partial(of_sessions.request_bytes, role="relay"),
    "window": of_sessions.window,
    "silence": of_sessions.silence,
    "feed": of_feeds.feed,
    "log": of_feeds.log,
    "follower": of_feeds.follower,
    "values": of_feeds.values,
    "deep-book": of_feeds.deep_book,
    "gateway-sessions": partial(of_sessions.sessions, role="gateway"),
    "gateway-request-bytes": partial(of_sessions.request_bytes, role="gateway"),
    "request-rate": of_gateways.request_rate,
    "strangers": of_gateways.strangers,
    "unread": of_gateways.unread,
    "json": of_gateways.json_limits,
    "json-resume": of_gateways.json_resume,
}


def measure(name: str, scale: float = 1) -> Figures:
    """In the result, `faults` is empty if the scenario passed, and `unfinished` says why it stopped early."""
    print(f" {name}", file=sys.stderr)
    raise_descriptor_limit()
    started_ns, unfinished = now_ns(), ""
    with ExitStack() as stack:
        gc.collect()  # the SDK runs in this process, so clear the last scenario's garbage
        stack.callback(gc.set_threshold, *gc.get_threshold())
        source.avoid_full_collections()
        logging.disable(logging.WARNING)  # each pattern that matches nothing would be a line
        stack.callback(logging.disable, logging.NOTSET)
        rig = Rig(stack, scale)
        try:
            SCENARIOS[name](rig)
        except Failure as failure:
            unfinished = str(failure)
    faults = [unfinished] * bool(unfinished)
    faults += [f"a turn of the {role} took {ms:g} ms" for role, ms in rig.cpu_ms.items() if ms > TURN_MS_MAX]
    faults += [f"a refusal took {rig.refusal_ms:.0f} ms"] * (rig.refusal_ms > REFUSAL_MS_MAX)
    faults += [f"the bystander's {harm.instrument}: {harm.kind} ({harm.detail})" for harm in rig.harms[:1]]
    return rig.cpu_ms | {
        "elapsed": rig.elapsed_ms,
        "refusal": rig.refusal_ms or None,
        "stale": any(harm.kind == "stale" for harm in rig.harms),
        "lost_trades": any(harm.kind == "lost trades" for harm in rig.harms),
        "peak_mb": rig.peak_mb,
        "seconds": (now_ns() - started_ns) / SECOND,
        "unfinished": unfinished,
        "faults": "; ".join(faults),
    }
