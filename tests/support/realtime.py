"""Helpers for tests on real sockets. They wait for conditions, and never assert how long something took."""

import socket
import subprocess
import sys
import time

from bookcast import Book

_reserved = []


def free_address():
    """For a node that must be named before it starts. The port stays reserved, though nothing listens on it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{holder.getsockname()[1]}"
    _reserved.append(holder) if sys.platform == "linux" else holder.close()
    return address


def bookcast(*arguments, timeout=120):
    command = [sys.executable, "-m", "bookcast_ops", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def first(client, condition, seconds=60):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        for event in client.poll(0.5):
            if condition(event):
                return event
    raise AssertionError("no such event came")


def is_live(event):
    return isinstance(event, Book) and event.state == "live"


def is_consecutive(trades):
    numbers = [int(trade.id) for trade in trades]
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def one_line(result):
    assert result.returncode == 1
    [line] = result.stderr.splitlines()
    return line
