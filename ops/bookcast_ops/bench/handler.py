"""The handler's costs: a venue's frames beside cryptofeed, a trade, and each further relay."""

import importlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.requests import Introduction, Poll
from bookcast_core.protocol.trunk import Status
from bookcast_core.protocol.wire import VERSION, convert, pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import SocketNetwork, now_ns
from bookcast_core.trunk.offer import Offer
from bookcast_core.trunk.upstream import POLL_NS
from bookcast_ops import Failure
from bookcast_ops.bench.frames import Loaded, run_handler
from bookcast_ops.monitor import probe
from bookcast_ops.runtime.processes import NodeProcess
from bookcast_ops.runtime.runner import new_id

CAPTURES: Final = {
    "spot": "binance/btcusdt.jsonl.gz",
    "usdm": "binance-usdm/btcusdt.jsonl.gz",
    "coinm": "binance-coinm/btcusd-perp.jsonl.gz",
}
FEED_RATES: Final = {"idle": 0.001, "realistic": 500, "busy": 15_000}  # updates a second, between bursts

_PEER_PACKAGES: Final = ("cryptofeed==3.0.1", "click", "msgpack", "msgspec", "psutil", "pyzmq")
_OUR_PACKAGES: Final = ("bookcast_core", "bookcast_handler", "bookcast_ops")
_RELAYS: Final = 20


class Unavailable(Failure):
    """A measurement needs something that is not here, and is to be skipped."""


def measure_frames(capture: str = "spot", folder: Path | None = None, python: Path | None = None) -> dict[str, float]:
    """Compares levels per CPU second with cryptofeed's. Both run in `python`, which must have cryptofeed."""
    path = _find_capture(capture, folder)
    with tempfile.TemporaryDirectory() as ours:  # link only our packages, as the others are built for this Python
        for name in _OUR_PACKAGES:
            Path(ours, name).symlink_to(Path(importlib.import_module(name).__path__[0]).resolve())
        command = [str(python or _peer_python()), "-m", "bookcast_ops.bench.frames", str(path)]
        figures: dict[str, float] = json.loads(_output(command, os.environ | {"PYTHONPATH": ours}))
        return figures


def measure_trades(capture: str = "usdm", folder: Path | None = None) -> dict[str, float]:
    """Measures a trade's cost from frame to trunk, with bars of the default intervals."""
    loaded = Loaded(_find_capture(capture, folder), "trade")
    loaded.entries = loaded.frames
    seconds, handler = run_handler(loaded, paced=False)
    trades = len(loaded.frames)
    return {"trade_us": seconds / trades * 1e6, "trade_bytes": sum(map(len, handler.feed.batches.items)) / trades}


def measure_relays(feed: str = "realistic", seconds: float = 5.0) -> dict[str, float]:
    """Measures the CPU of two handlers that play the same market at once, one with 1 follower and one with 20."""
    network, market = SocketNetwork(), ("--rate", FEED_RATES[feed], "--origin", time.time())
    with ExitStack() as stack:
        nodes = [stack.enter_context(NodeProcess("handler", "sim", *market)) for _ in range(2)]
        addresses = [Address.parse(node.address) for node in nodes]
        followed = [addresses[0], *[addresses[1]] * _RELAYS]
        followers = [_Follower(stack, network, address, number) for number, address in enumerate(followed)]
        _follow(followers, 1)
        before = [cpu_seconds(node.process.pid) for node in nodes]
        _follow(followers, seconds)
        one, many = ((cpu_seconds(node.process.pid) - used) / seconds for node, used in zip(nodes, before))
    if not all(follower.answers and follower.messages for follower in followers):
        raise Failure("a follower heard nothing from its handler")
    return {"cpu_with_1": one, "cpu_with_20": many, "ratio": many / one}


def cpu_seconds(pid: int) -> float:
    """Returns a process's CPU time from its Linux clock, since the ticks in /proc are too coarse for an idle one."""
    return time.clock_gettime(~pid << 3 | 2)


class _Follower:
    """Subscribes and polls as a relay does, and only counts what comes."""

    def __init__(self, stack: ExitStack, network: SocketNetwork, handler: Address, number: int) -> None:
        self.answers = self.messages = 0
        status = probe.ask(handler, Poll(VERSION, 0, Introduction()), Status).node
        epoch = convert(status.feeds[0], Offer).epoch
        address = f"127.0.0.1:{7400 + number}"
        self._introduction = {"node": new_id(), "name": address, "address": address, "following": {epoch: False}}
        self._requests = network.dial(handler)
        self._stream = network.follow(handler._replace(port=status.stream_port), pack(epoch))
        stack.callback(self._requests.close)
        stack.callback(self._stream.close)

    def turn(self) -> None:
        self.answers += len(self._requests.receive(16))
        self.messages += len(self._stream.receive(1 << 20))
        self._requests.send(pack([kinds.POLL, VERSION, now_ns(), self._introduction]))


def _follow(followers: list[_Follower], seconds: float) -> None:
    """Runs the followers with their polls spread evenly, as on separate hosts, so that each wakes the handler."""
    start_ns, step_ns = now_ns(), POLL_NS // len(followers)
    for due_ns, follower in zip(range(start_ns, start_ns + round(seconds * SECOND), step_ns), cycle(followers)):
        time.sleep(max(0, due_ns - now_ns()) / SECOND)
        follower.turn()


def _find_capture(capture: str, folder: Path | None) -> Path:
    beside_checkout = Path(__file__).parents[3].parent / "shared" / "captures"
    path = Path(folder or os.environ.get("BOOKCAST_CAPTURES", beside_checkout), CAPTURES[capture])
    if not path.is_file():
        raise Unavailable(f"there is no {path}: set BOOKCAST_CAPTURES to a folder of the venues' recordings")
    return path


def _peer_python() -> Path:
    """Returns the Python of an environment that has cryptofeed. The environment is made on first use, and kept."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bookcast", "cryptofeed")
    python, installed = home / "bin" / "python", home / "installed"
    if not installed.exists():
        base = os.environ.get("BOOKCAST_PYTHON313", "python3.13")
        try:
            _output([base, "-m", "venv", home])
        except (OSError, Failure):
            raise Unavailable(f"{base} does not run: set BOOKCAST_PYTHON313 to a Python 3.13") from None
        _output([python, "-m", "pip", "install", *_PEER_PACKAGES])
        installed.touch()
    return python


def _output(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise Failure(f"`{' '.join(map(str, command))}` failed: {last_line}")
    return done.stdout
