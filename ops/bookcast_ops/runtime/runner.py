"""Runs a node as a process: signals, scheduling, the collector and the wait between turns."""

import ctypes
import gc
import logging
import os
import platform
import resource
import secrets
import selectors
import signal
import struct
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, Final, NamedTuple

import click
import psutil

from bookcast_core.freshness import MS
from bookcast_core.metering.garbage import collect_young
from bookcast_core.metering.turns import TurnMeter
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenConfig, SocketListener
from bookcast_core.transport.ports import Node
from bookcast_core.transport.sockets import SocketNetwork, flush_and_close_all, now_ns
from bookcast_ops.runtime.logs import History

_DRAIN_EVERY_NS: Final = 10 * MS  # of this thread's own work
_DRAIN_NS_MAX: Final = 100 * MS
_DRAIN_STEP_SECONDS: Final = 0.00005
_SOCKETS_PER_TURN: Final = 256
_COLLECT_AFTER_NS: Final = 10 * MS
_M_TRIM_THRESHOLD: Final = -1
_M_MMAP_THRESHOLD: Final = -3
_TIME_ERROR: Final = 5
_MAX_ERROR_US: Final = struct.Struct("@Illl")  # the start of struct timex: modes, offset, frequency, maximum error
_WALL_OFFSET_NS: Final = time.time_ns() - now_ns()

log = logging.getLogger("bookcast")


def new_id() -> str:
    """Returns an id for an epoch or a node. It is random, so that it is new even if a clock or file is wrong."""
    return secrets.token_hex(8)


def wall_ns() -> int:
    """Nanoseconds since 1970, kept by the monotonic clock so that they never step."""
    return now_ns() + _WALL_OFFSET_NS


def raise_descriptor_limit() -> None:
    """Raises the limit on open files, since ZeroMQ silently spins on accept when it runs out."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS calls its limit infinite, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class StopFlag:
    """Counts SIGINT and SIGTERM, since raising from a signal handler could cut a multipart message in half."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)

    def _on_signal(self, *_: object) -> None:
        self.count += 1


def exit_on_sigterm() -> None:
    """Makes SIGTERM raise KeyboardInterrupt, so that a command stops its child processes as it exits."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)


class NodeSettings(NamedTuple):
    listen_config: ListenConfig
    metrics: Address | None


def serve(
    role: str,
    settings: NodeSettings,
    request_bytes_max: int,
    build: Callable[[SocketNetwork, SocketListener], Node],
    reload: Callable[[], None] = lambda: None,
) -> None:
    """`reload` is called on SIGHUP, and raises ValueError to leave things as they are."""
    stop, hangups = StopFlag(), list[int]()
    signal.signal(signal.SIGHUP, lambda number, _: hangups.append(number))
    raise_descriptor_limit()
    tune_process()
    network = SocketNetwork()
    with ExitStack() as stack:
        stack.callback(flush_and_close_all)
        listener = stack.enter_context(closing(SocketListener(network, settings.listen_config, request_bytes_max)))
        turns = report_vitals(listener)
        node = build(network, listener)
        exporter = None
        if settings.metrics:
            from bookcast_ops.monitor.metrics import Exporter  # only those who ask for it pay for loading it

            exporter = stack.enter_context(closing(Exporter(settings.metrics)))
        log.info("%s listening on %s (stream port %d)", role, listener.bound, listener.stream_ports[0])
        gc.freeze()
        writer = SocketThread()
        while not node.finished and stop.count < 2:  # a second signal cuts the drain short
            turns.start()
            if stop.count:
                node.stop()
            if hangups:
                hangups.clear()
                _reload(listener, reload)
            wake_ns = node.turn()
            if exporter:
                exporter.refresh(node)
            turns.stop()
            writer.let_finish()
            network.wait(0 if node.finished else wake_ns)
    log.info("%s stopped", role)


class _CollectingMeter(TurnMeter):
    """Collects young garbage at the end of a turn, so that the pause is counted in that turn's time."""

    _uncollected_ns = 0

    def stop(self) -> None:
        self._uncollected_ns += self._now_ns() - self._started_ns
        if self._uncollected_ns > _COLLECT_AFTER_NS:
            self._uncollected_ns = 0
            collect_young()
        super().stop()


class _Vitals:
    """What a node's report says of its process and its host."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._history = History()
        self._started = self._sampled = time.monotonic()
        self._cpu_percent = self._process.cpu_percent()
        logging.getLogger("bookcast").addHandler(self._history)

    def facts(self) -> dict[str, Any]:
        now = time.monotonic()
        if now - self._sampled >= 0.5:
            self._sampled, self._cpu_percent = now, self._process.cpu_percent()
        return {
            "uptime_s": round(now - self._started),
            "cpu_percent": self._cpu_percent,
            "memory_bytes": self._process.memory_info().rss,
            "clock": _clock_discipline(),
            "history": self._history.recent(),
        }


def _clock_discipline() -> str:
    if sys.platform != "linux":
        return "unknown"
    timex = ctypes.create_string_buffer(512)  # with no mode set, the call only reads
    state = ctypes.CDLL(None).adjtimex(timex)
    if state < 0 or state == _TIME_ERROR:
        return "unknown" if state < 0 else "not synchronised"
    return f"synchronised to within {_MAX_ERROR_US.unpack_from(timex)[3] / 1000:.1f} ms"


def report_vitals(listener: SocketListener) -> TurnMeter:
    """Adds the process's own state to the node's report. The caller times its turns with the meter."""
    vitals, turns = _Vitals(), _CollectingMeter()
    listener.more_facts = lambda: vitals.facts() | turns.facts()
    return turns


class TimedSelector(selectors.DefaultSelector):
    """Times the turns of a node on an event loop. A turn is all that runs between two calls of `select`."""

    def __init__(self, turns: TurnMeter) -> None:
        super().__init__()
        self._turns = turns
        self._ready: list[tuple[selectors.SelectorKey, int]] = []
        self.behind_since_ns: int | None = None  # This is set while more sockets are ready than a turn can read.
        turns.start()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        """When thousands of sockets are ready at once, they are handed out in order over many turns."""
        self._turns.stop()
        try:
            if not self._ready:
                ready = super().select(timeout)
                self._ready = ready[_SOCKETS_PER_TURN:]
                self.behind_since_ns = (self.behind_since_ns or now_ns()) if self._ready else None
                return ready[:_SOCKETS_PER_TURN]
            share, self._ready = self._ready[:_SOCKETS_PER_TURN], self._ready[_SOCKETS_PER_TURN:]
            # Skip a socket whose registration has changed. The next `select` finds it if it is still ready.
            return [(key, events) for key, events in share if self.get_map().get(key.fd) is key]
        finally:
            self._turns.start()


def _reload(listener: SocketListener, reload: Callable[[], None]) -> None:
    if listener.authenticator:
        listener.authenticator.reload_soon()
    try:
        reload()
    except (ValueError, click.ClickException) as error:
        log.error("the settings were not reloaded: %s", error)


def tune_process() -> None:
    # A collection stalls every session. So keep young collections small, and almost never run a full one.
    gc.set_threshold(20_000, 0, 100_000_000)
    if sys.platform == "linux":
        # Set before ZeroMQ starts its thread. Otherwise each send wakes that thread, which preempts this one.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each sweep's buffers go back to the kernel, and the next sweep faults them in again.
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 << 20)


class SocketThread:
    """Lets ZeroMQ's thread finish writing a turn's data, since newer data would only grow old behind it."""

    _check_ns = 0

    def let_finish(self) -> None:
        os.sched_yield()
        # A yield is only a hint, and does nothing for a thread on another core. So sometimes wait until it is idle.
        if time.thread_time_ns() >= self._check_ns:
            until_ns = now_ns() + _DRAIN_NS_MAX
            while now_ns() < until_ns and self._is_busy():
                pass
            self._check_ns = time.thread_time_ns() + _DRAIN_EVERY_NS

    def _is_busy(self) -> bool:
        started_ns, worked_ns = now_ns(), time.process_time_ns() - time.thread_time_ns()
        time.sleep(_DRAIN_STEP_SECONDS)
        return time.process_time_ns() - time.thread_time_ns() - worked_ns >= (now_ns() - started_ns) // 2
