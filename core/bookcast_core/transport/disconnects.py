"""Counts the connections that end with nothing read from them. That is all ZeroMQ shows of a message it refused."""

import logging
import secrets
import sys
from typing import Final

import zmq

from bookcast_core.transport.sockets import DONTWAIT, Socket, is_readable, open_socket

_EVENTS: Final = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
_HANDSHAKE_FAILURES: Final = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)
_EVENTS_PER_TURN: Final = 512

log = logging.getLogger("bookcast.trunk")


class DisconnectCounter:
    def __init__(self, router: Socket) -> None:
        self.total = 0
        self.unheard = 0  # Connections that ended after their handshake, and before any request.
        self._silent: set[int] = set()  # the descriptors of connections that have sent nothing yet
        self._ended: set[int] = set()  # The descriptors of connections that ended without sending anything.
        self._failed_handshakes = 0
        self._router = router
        self._monitor = open_socket(zmq.PAIR)
        self._monitor.rcvhwm = 0  # a full monitor would stop ZeroMQ's thread
        endpoint = f"inproc://hangups-{secrets.token_hex(8)}"
        router.monitor(endpoint, _EVENTS | _HANDSHAKE_FAILURES)
        self._monitor.connect(endpoint)

    def note(self, requests: list[zmq.Frame]) -> None:
        """Call it each turn, with what has just been read."""
        self._read_events()
        if self._silent or self._ended:
            heard = {int(frame.get(zmq.SRCFD)) for frame in requests}
            self._silent -= heard
            self._ended -= heard
        # A request can still be read after its connection has ended.
        if self._ended and not is_readable(self._router):
            before, self.unheard = self.unheard, self.unheard + len(self._ended)
            self._ended.clear()
            if self.unheard.bit_length() > before.bit_length():  # This is logged ever more rarely.
                log.warning(
                    "a connection ended before its first request (%d so far): it gave up, or was cut off for a"
                    " message of over %s bytes, which is far beyond --max-request-bytes",
                    self.unheard,
                    f"{int(self._router.maxmsgsize):,}",
                )

    def close(self) -> None:
        if not self._monitor.closed:
            self._router.monitor(None, 0)
            self._monitor.close()

    def _read_events(self) -> None:
        for _ in range(_EVENTS_PER_TURN):
            if not is_readable(self._monitor):
                return
            header = self._monitor.recv_multipart(DONTWAIT)[0]
            event, descriptor = (int.from_bytes(part, sys.byteorder) for part in (header[:2], header[2:]))
            if event == zmq.EVENT_ACCEPTED:
                self._silent.add(descriptor)
            elif event != zmq.EVENT_DISCONNECTED:
                self._failed_handshakes += 1  # it names no descriptor, and its disconnection follows
            else:
                self.total += 1
                if descriptor in self._silent and self._failed_handshakes:
                    self._failed_handshakes -= 1
                elif descriptor in self._silent:
                    self._ended.add(descriptor)
                self._silent.discard(descriptor)
