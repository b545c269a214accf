"""The suite's parts and targets. A hint is a capacity seen on a 2-core Arm VM: it only says where a search starts."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

from bookcast_ops.bench import end_to_end, gateway, handler, sdk
from bookcast_ops.bench.driver import Server
from bookcast_ops.bench.limits import scenarios
from bookcast_ops.bench.parts import Capacities, Contender, Outcome, Repeats, Rows, fan_out
from bookcast_ops.bench.run import BOOKCAST, Crowd
from bookcast_ops.bench.search import RATE_MAX, Figures
from bookcast_ops.bench.workload import Workload

REDIS, NATS, XPUB = PLAIN = [Server(name) for name in ("redis", "nats", "xpub")]
REDIS_BATCHED, NATS_BATCHED, XPUB_BATCHED = BATCHED = [replace(server, batched=True) for server in PLAIN]
CURVE, REDIS_TLS, NATS_TLS = (replace(server, encrypted=True) for server in (BOOKCAST, REDIS, NATS))
THREE_TIERS: Final = Server(tiers=3)

_FAN_OUT: Final = Workload(0, 2, 500)
_HINTS: Final = {
    BOOKCAST: 340_000,
    REDIS: 42_000,
    NATS: 27_000,
    XPUB: 28_000,
    REDIS_BATCHED: 180_000,
    NATS_BATCHED: 55_000,
    XPUB_BATCHED: 72_000,
}
_SIGNS: Final = {">=": operator.ge, "<=": operator.le, "<": operator.lt}
_SDK_REGIMES: Final = ("fan_out", "busy")
_LATENCY: Final = ("p50_ms", "p99_ms", "max_ms", "delivered_ratio", "relay_cpu", "load_cpu", "load_limited")


def _at(
    rate: int, sessions: int, server: Server = BOOKCAST, seconds: float = 2, viewers: int = 0
) -> Callable[[], Figures]:
    workload = replace(_FAN_OUT, rate=rate, seconds=seconds)
    return partial(fan_out, server, workload, Crowd(sessions, viewers=viewers))


def _limits(names: Iterable[str]) -> Repeats:
    cases: dict[str, Callable[[], Figures]] = {name: partial(scenarios.measure, name) for name in names}
    return Repeats("Each limit at its maximum: the worst turns, in ms", cases, scenarios.COLUMNS, times=1)


def _roughly(title: str, workload: Workload, sessions: int, hints: dict[Server, int]) -> Capacities:
    contenders = [Contender(server, hint, rough=True) for server, hint in hints.items()]
    return Capacities(f"{title}: capacity, to within about 20%", workload, sessions, contenders)


PARTS: Final[dict[str, Capacities | Repeats]] = {
    "capacity": Capacities("Capacity with 500 sessions", _FAN_OUT, 500, [Contender(*each) for each in _HINTS.items()]),
    "encrypted": Capacities(
        "Capacity with 500 sessions, encrypted",
        _FAN_OUT,
        500,
        [Contender(CURVE, 68_000), Contender(REDIS_TLS, 27_000), Contender(NATS_TLS, 18_000)],
    ),
    # There is hardly anything to batch: an instrument seldom has two updates in a millisecond.
    "equal": Capacities(
        "Capacity on 8,000 instruments of equal weight",
        Workload(0, 1.5, 8000, weights="equal"),
        500,
        [
            Contender(BOOKCAST, 134_000),
            Contender(REDIS, 950_000),
            Contender(NATS, 580_000, rough=True),
            Contender(XPUB, 250_000, rough=True),
        ],
    ),
    "hot": _roughly(
        "90% of the feed on one instrument",
        replace(_FAN_OUT, weights="hot"),
        500,
        {BOOKCAST: 270_000, REDIS_BATCHED: 190_000},
    ),
    "everything": _roughly(
        "100 sessions, each on all 500 instruments",
        replace(_FAN_OUT, everything=True),
        100,
        {BOOKCAST: 460_000, REDIS_BATCHED: 120_000},
    ),
    "binance": _roughly(
        "Updates of 30 to 600 levels, on 100 instruments",
        Workload(0, 2, 100, levels="binance"),
        500,
        {BOOKCAST: 4900, REDIS_BATCHED: 6500},
    ),
    "sessions-10": _roughly("10 sessions", _FAN_OUT, 10, {BOOKCAST: 1_000_000, REDIS_BATCHED: RATE_MAX}),
    "sessions-100": _roughly("100 sessions", _FAN_OUT, 100, {BOOKCAST: 700_000, REDIS_BATCHED: 2_500_000}),
    "sessions-5000": _roughly("5,000 sessions", _FAN_OUT, 5000, {BOOKCAST: 1500, REDIS_BATCHED: 1500}),
    "latency-100": Repeats(
        "100 sessions at 20,000 updates/s", {str(server): _at(20_000, 100, server, 1) for server in _HINTS}, _LATENCY
    ),
    "latency-500": Repeats(
        "500 sessions at 33,000 updates/s",
        {str(server): _at(33_000, 500, server) for server in (BOOKCAST, REDIS, REDIS_BATCHED)},
        _LATENCY,
    ),
    "burst": Repeats(
        "500 sessions, and 1 s at 500,000 updates/s amid 20,000",
        {str(BOOKCAST): partial(fan_out, BOOKCAST, Workload(20_000, 3.5, 500, burst_rate=500_000), Crowd(500))},
        ("events_due", "events_lost", "recovery_s", "closed_sessions", *_LATENCY),
    ),
    "tiers": Repeats(
        "Three tiers of relays on one core, with 100 sessions at 20,000 updates/s",
        {str(THREE_TIERS): _at(20_000, 100, THREE_TIERS)},
        _LATENCY,
    ),
    "views": Repeats(
        "100 sessions at 20,000 updates/s, beside 5,000 at depth=10, interval=1",
        {str(BOOKCAST): _at(20_000, 100, viewers=5000)},
        (*_LATENCY, "kb_per_session"),
        times=1,
    ),
    "idle": Repeats("An idle relay with 1,000 sessions", {str(BOOKCAST): _at(0, 1000, seconds=9)}, ("relay_cpu",)),
    "load": Repeats(
        "Latency against load, with 500 sessions",
        {
            f"{server} at {rate:,}": _at(rate, 500, server, 1)
            for server, hint in _HINTS.items()
            for rate in (2000, hint // 4000 * 1000, hint * 6 // 10_000 * 1000)
        },
        _LATENCY,
        times=1,
    ),
    "end-to-end": Repeats("From a venue's socket to the application", {"500 events/s": end_to_end.measure_latency}),
    "sdk": Repeats(
        "Updates folded per CPU second", {name: partial(sdk.measure_fold, name, 1) for name in _SDK_REGIMES}
    ),
    "sdk-regimes": Repeats(
        "Updates folded per CPU second, in other regimes",
        {name: partial(sdk.measure_fold, name, 1) for name in sdk.REGIMES if name not in _SDK_REGIMES},
        times=1,
    ),
    "handler": Repeats(
        "The handler, from a venue's frame to the trunk",
        {name: partial(handler.measure_frames, name) for name in handler.CAPTURES},
    ),
    "handler-trades": Repeats("The handler's cost of a trade", {"usdm": handler.measure_trades}),
    "handler-relays": Repeats(
        "The handler's share of a core, with 1 relay and with 20",
        {name: partial(handler.measure_relays, name, 2) for name in ("realistic", "busy")},
    ),
    "gateway": Repeats(
        "A gateway with 1,000 WebSockets at depth=10, interval=0.1",
        {
            "msgpack": gateway.measure,
            "msgpack, 500 stalled": partial(gateway.measure, stalled=500),
            "json": partial(gateway.measure, form="json"),
        },
        times=1,
    ),
    "watch": Repeats(
        "Lines per CPU second of `bookcast watch`", {"500 instruments": end_to_end.measure_watch}, times=1
    ),
    "start-up": Repeats("Start-up", {"commands": end_to_end.measure_start_up}),
    "limits": _limits(scenarios.SCENARIOS),
}
WHOLE_SUITE: Final = list(PARTS)
PARTS.update({f"limits-{name}": _limits([name]) for name in scenarios.SCENARIOS})


class Target(NamedTuple):
    """A target uses one part only, so that a ratio compares runs that were interleaved."""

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
