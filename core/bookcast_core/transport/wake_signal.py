"""A descriptor that any thread or signal handler can make readable."""

import socket
from contextlib import suppress
from typing import Final

_BYTES_READ: Final = 1 << 16


class WakeSignal:
    """Ring it after handing something over, and reset it before looking for that.

    It has no lock and no flag, so an exception at any point leaves it working.
    """

    def __init__(self) -> None:
        self._heard, self._rung = socket.socketpair()
        self._heard.setblocking(False)
        self._rung.setblocking(False)

    def fileno(self) -> int:
        return self._heard.fileno()

    def ring(self) -> None:
        try:
            self._rung.send(b"!")
        except OSError as error:
            # It is ringing already, or another thread has closed it. A signal handler's TimeoutError has no number.
            if error.errno is None:
                raise

    def reset(self) -> None:
        with suppress(BlockingIOError):
            self._heard.recv(_BYTES_READ)

    def close(self) -> None:
        self._rung.close()
        self._heard.close()
