"""Lets one thread end another's wait."""

import socket
from contextlib import suppress


class Bell:
    """Ring after handing something over. Reset before looking for it."""

    def __init__(self) -> None:
        self._heard, self._rung = socket.socketpair()
        self._heard.setblocking(False)
        self._ringing = False

    def fileno(self) -> int:
        return self._heard.fileno()

    def ring(self) -> None:
        if not self._ringing:
            self._ringing = True
            self._rung.send(b"!")

    def reset(self) -> None:
        with suppress(BlockingIOError):
            self._heard.recv(4096)
        self._ringing = False

    def close(self) -> None:
        self._heard.close()
        self._rung.close()
