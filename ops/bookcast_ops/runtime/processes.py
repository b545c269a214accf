"""Nodes as child processes on loopback, for the demo, the benchmark and tests."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Final, Self

from bookcast_ops import Failure

_LISTENING: Final = re.compile(r"listening on (\S+) ")
_START_SECONDS: Final = 60
_STOP_SECONDS: Final = 20


class NodeProcess:
    """Runs `bookcast ARGUMENTS`. Unless they say otherwise, it listens on a port that the system picks."""

    def __init__(self, *arguments: object, within: Sequence[str] = ()) -> None:
        """`within` is a command to run it under, such as `ip netns exec NAME`, where it has its own ports."""
        words = [str(argument) for argument in arguments]
        self._description = f"`bookcast {' '.join(words)}`"
        self.log: deque[str] = deque(maxlen=1000)
        self._address: str | None = None
        self._started = threading.Event()
        listen = [] if within else ["--listen", "127.0.0.1:0"]
        command = [sys.executable, "-m", "bookcast_ops", words[0], *listen, *words[1:]]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("BOOKCAST_")}
        self.process = subprocess.Popen(
            [*within, *command], env=environment, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    @property
    def address(self) -> str:
        """The address that the node listens on. It blocks until the node has logged it."""
        self._started.wait(_START_SECONDS)
        if self._address is None:
            raise Failure(f"{self._description} did not start: {self.log[-1] if self.log else 'it said nothing'}")
        return self._address

    def wait(self) -> int:
        status = self.process.wait(_STOP_SECONDS)
        self._reader.join()
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.wait()

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line.rstrip())
                if self._address is None and (match := _LISTENING.search(line)):
                    self._address = match[1]
                    self._started.set()
        self._started.set()


@contextmanager
def child(target: Callable[..., None], *arguments: object) -> Iterator[tuple[Connection, int]]:
    """Runs `target(*arguments, pipe)` in a new process. Gives the pipe's other end, and the process's id."""
    pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_run_child, args=(target, *arguments, child_pipe))
    process.start()
    child_pipe.close()
    try:
        yield pipe, process.pid or 0
    except (EOFError, BrokenPipeError):
        raise Failure("a child process has died") from None
    finally:
        process.kill()
        process.join()


def _run_child(target: Callable[..., None], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    with suppress(EOFError, BrokenPipeError):
        target(*arguments)
