"""/metrics, /healthz and /readyz. The HTTP thread reads only the report that the node's loop last left for it."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, Final
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, Metric, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer

from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenError
from bookcast_core.transport.ports import Node
from bookcast_ops.monitor.tree import Report, unready

_REFRESH_SECONDS: Final = 1
_STUCK_SECONDS: Final = 5
_QUANTILES: Final = {"p50_ms": "0.5", "p99_ms": "0.99", "p999_ms": "0.999", "max_ms": "1"}

_Sample = tuple[str, str, dict[str, str], float]  # name, meaning, labels and value


class _QuietHandler(WSGIRequestHandler):
    timeout = 5

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Exporter:
    def __init__(self, address: Address) -> None:
        self._report: Report | None = None
        self._refreshed = -float(_REFRESH_SECONDS)
        registry = CollectorRegistry(auto_describe=False)
        registry.register(self)
        self._metrics = make_wsgi_app(registry)
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        server = type("Server", (ThreadingWSGIServer,), {"address_family": family, "handle_error": lambda *_: None})
        try:
            self._server: ThreadingWSGIServer = make_server(
                address.host.strip("*"), address.port, self._route, server, _QuietHandler
            )
        except OSError as error:
            raise ListenError(f"cannot serve metrics on {address}: {error.strerror}") from None
        threading.Thread(target=self._server.serve_forever, name="bookcast-metrics", daemon=True).start()

    def refresh(self, node: Node) -> None:
        if time.monotonic() - self._refreshed >= _REFRESH_SECONDS:
            self._report, self._refreshed = node.report(0), time.monotonic()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        age = time.monotonic() - self._refreshed
        for name, meaning, labels, value in _samples(self._report, age) if self._report else []:
            kind = "counter" if name.endswith("_total") else "gauge"
            family = families.setdefault(name, Metric(f"bookcast_{name.removesuffix('_total')}", meaning, kind))
            family.add_sample(f"bookcast_{name}", labels, value)
        return families.values()

    def _route(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path, report = environ["PATH_INFO"], self._report
        if path == "/metrics":
            body: Iterable[bytes] = self._metrics(environ, start_response)
            return body
        stuck = report is None or time.monotonic() - self._refreshed > _STUCK_SECONDS
        problem = "its loop is not turning" if stuck else unready(report) if report and path == "/readyz" else None
        status = "503 Service Unavailable" if problem else "200 OK"
        if path not in ("/healthz", "/readyz"):
            status, problem = "404 Not Found", "try /metrics, /healthz or /readyz"
        start_response(status, [("Content-Type", "text/plain; charset=utf-8"), ("X-Content-Type-Options", "nosniff")])
        return [f"{problem or 'ok'}\n".encode()]


def _samples(report: Report, age: float) -> Iterator[_Sample]:
    yield "report_age_seconds", "Since the node's loop last reported", {}, age
    yield "info", "Always 1", {name: report[name] for name in ("role", "address", "version")}, 1
    yield "ready", "Whether /readyz passes", {}, unready(report) is None
    yield "alerts", "Alerts that the node has raised; `bookcast top` shows them", {}, len(report["alerts"])
    yield "sessions", "Sessions", {}, report["session_count"]
    yield "session_lag_seconds", "The worst session's lag", {}, report.get("session_lag_ms", 0) / 1000
    yield "cpu_ratio", "Of one core", {}, report["cpu_percent"] / 100
    yield "memory_bytes", "Resident", {}, report["memory_bytes"]
    yield "log_bytes", "Held in logs", {}, report["log_bytes"]
    yield "log_budget_bytes", "The most that logs may hold", {}, report["log_budget"]
    yield "keys_refused_total", "Keys and tokens refused", {}, report["keys_refused"]
    yield "grants_problem", "Whether the grants file is empty, broken or gone", {}, bool(report["grants_problem"])
    yield "worst_turn_seconds", "Of the loop, this minute and the last", {}, report["worst_turn_ms"] / 1000
    yield "worst_turn_cpu_seconds", "The same, in CPU time", {}, report["worst_turn_cpu_ms"] / 1000
    if "untranslatable" in report:
        yield "untranslatable_total", "Records that could not be put into JSON", {}, report["untranslatable"]
    if "origins_refused" in report:
        yield "origins_refused_total", "Requests refused for their Origin or Host", {}, report["origins_refused"]
    for name, rate in report["rates"].items():
        yield "rate_per_second", "Over the last second", {"of": name}, rate
    for feed in report["feeds"]:
        labels = {"feed": feed["name"]}
        yield "feed_lag_seconds", "The age of the feed at this node", labels, feed["lag_ms"] / 1000
        yield "feed_lag_batches", "Behind the upstream", labels, feed["lag_seqs"]
        yield "feed_fault", "Whether a hop above is at fault", labels, feed["fault"] is not None
        yield "feed_instruments", "Instruments", labels, feed["instruments"]
        yield "feed_stale_instruments", "Instruments whose book is stale", labels, feed["stale"]
        if feed.get("standby_ready") is not None:
            yield "feed_standby_ready", "Whether another upstream could take over", labels, feed["standby_ready"]
    for stage, figures in report["latency"].items():
        for key, share in _QUANTILES.items():
            yield "latency_seconds", "In the last whole minute", {"stage": stage, "rank": share}, figures[key] / 1000
    for name, value in report["counters"].items():
        if isinstance(value, dict):
            for reason, count in value.items():
                yield f"{name}_total", "By reason", {"reason": reason}, count
        elif isinstance(value, int) and not name.endswith(("_ns", "_us", "_ms", "_max", "_bytes")):
            yield f"{name}_total", name.replace("_", " ").capitalize(), {}, value
        elif isinstance(value, int | float):
            yield "source_gauge", "A measurement of the handler's source, named with its unit", {"name": name}, value
