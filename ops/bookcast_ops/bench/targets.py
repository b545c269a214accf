"""Bookcast's targets. Each uses one part only, so that a ratio compares runs that were interleaved."""

import operator
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from bookcast_ops.bench.driver import Server
from bookcast_ops.bench.parts import Outcome, Rows
from bookcast_ops.bench.run import BOOKCAST
from bookcast_ops.bench.suite import BATCHED, CURVE, NATS_TLS, PLAIN, REDIS_TLS

_SIGNS: Final = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


class Target(NamedTuple):
    part: str
    measure: str
    figure: Callable[[Rows], float | None]
    sign: str
    bound: float

    def judge(self, outcome: Outcome) -> tuple[float | None, str]:
        try:
            value = self.figure(outcome["rows"])
        except (KeyError, TypeError, ZeroDivisionError):  # the part or one of its cases failed
            return None, "not measured"
        return value, "met" if value is not None and _SIGNS[self.sign](value, self.bound) else "not met"


def _times(ours: Server, peers: Iterable[Server]) -> Callable[[Rows], float]:
    return lambda rows: rows[str(ours)]["capacity"] / max(rows[str(peer)]["capacity"] for peer in peers)


def _of(name: str, case: str = str(BOOKCAST)) -> Callable[[Rows], float | None]:
    return lambda rows: rows[case][name]


def _ratio(worst: Callable[[list[float]], float]) -> Callable[[Rows], float]:
    return lambda rows: worst([row["ratio"] for row in rows.values()])


def _p99_ms(rows: Rows) -> float | None:
    """Returns None unless every update was delivered, since a p99 with losses is meaningless."""
    ours = rows[str(BOOKCAST)]
    return float(ours["p99_ms"]) if ours["delivered_ratio"] == 1 else None


def _p99_times(rows: Rows) -> float | None:
    ours = _p99_ms(rows)
    return ours and ours / min(rows[str(peer)]["p99_ms"] for peer in PLAIN + BATCHED)


TARGETS: Final = [
    Target("capacity", "Capacity, times the best plain peer's", _times(BOOKCAST, PLAIN), ">=", 10),
    Target("capacity", "Capacity, times the best batched peer's", _times(BOOKCAST, BATCHED), ">=", 5),
    Target(
        "encrypted", "Encrypted, times the best plain peer's with TLS", _times(CURVE, [REDIS_TLS, NATS_TLS]), ">=", 2
    ),
    Target("equal", "On 8,000 equal instruments, times the best peer's", _times(BOOKCAST, PLAIN), ">=", 1.5),
    Target("latency-100", "p99 at 100 sessions and 20,000/s, times the best peer's", _p99_times, "<=", 2.5),
    Target("end-to-end", "p99 from venue socket to application, in ms", _of("p99_ms", "500 events/s"), "<", 5),
    Target("latency-500", "p99 at 500 sessions and 33,000/s, in ms", _p99_ms, "<", 15),
    Target("burst", "Events lost in a burst, in the worst run", _of("events_lost"), "<=", 0),
    Target("burst", "Seconds from the burst's end until normal", _of("recovery_s"), "<=", 1),
    Target("sdk", "SDK's folding, times nats-py's, as one of 500 sessions", _of("ratio", "fan_out"), ">=", 8),
    Target("sdk", "SDK's folding, times nats-py's, alone on its relay", _of("ratio", "busy"), ">=", 8),
    Target("handler", "Levels per CPU second, times cryptofeed's, on the worst capture", _ratio(min), ">=", 3),
    Target("handler-relays", "Handler CPU with 20 relays, times that with 1, at worst", _ratio(max), "<=", 1.25),
    Target("idle", "An idle relay's share of a core", _of("relay_cpu"), "<", 0.03),
]
