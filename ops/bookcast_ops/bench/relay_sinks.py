"""Light Bookcast sessions: they speak the real protocol, but read only each message's header while the clock runs."""

from typing import Final

import zmq

from bookcast_core.auth.credentials import Credentials
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds, wire
from bookcast_core.protocol.records import CloseRecord
from bookcast_core.protocol.replies import DataHeader
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import BEHIND, CATCH_UP, NO_REPLY, PAGE_BYTES, VERSION, pack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import DONTWAIT, Socket, is_readable, now_ns
from bookcast_ops import Failure
from bookcast_ops.bench import zmtp
from bookcast_ops.bench.limits.clients import NAME, subscription
from bookcast_ops.bench.sinks import Sink, dial

_ACK_NS: Final = 75 * MS
_HEADER_BYTES_MAX: Final = 64


class RelaySink(Sink):
    """A session on a plain socket. Unless it is sampled, it keeps only the messages that may be conflated."""

    def __init__(self, ranks: list[int], relay: Address, patterns: list[str], spec: SubscriptionSpec) -> None:
        super().__init__(ranks)
        self.away_ns = 0  # how long it stays away between reads
        self._relay = relay
        self._patterns = patterns
        self._spec = spec
        self._reset()

    def _reset(self) -> None:
        self.live_ns = self.due_ns = FAR_FUTURE
        self._frames = zmtp.Frames()
        self._greeted = self._caught_up = False
        self._newest = b""
        self._seq = self._acked_ns = self._unacked_bytes = 0

    @property
    def proved_ns(self) -> int:
        """The time up to which it has received the feed. Raises `Failure` if a message went missing."""
        if not self._newest:
            return NEVER
        header = wire.convert(wire.unpack_one(next(wire.frames(self._newest))), DataHeader)
        if header.seq != self._seq:
            raise Failure(f"a session has had {self._seq} of {header.seq} messages")
        proved_ns, _ = header.proof(0, header.sent_ns) or (NEVER, 0)
        return proved_ns

    def is_ready(self) -> bool:
        return self.live_ns < FAR_FUTURE and self.proved_ns > 0

    def is_done(self, end_ns: int) -> bool:
        return self.proved_ns >= end_ns

    def open(self) -> int:
        self._reset()
        self.socket = dial(self._relay)
        self.socket.sendall(zmtp.opening(b"DEALER"))
        self.socket.setblocking(False)
        return self.socket.fileno()

    def read(self) -> None:
        Sink.read(self)
        self._acknowledge_if_due()

    def take(self, data: memoryview) -> None:
        for message in self._frames.feed(data):
            if self._greeted:
                self._on_message(message)
            else:  # the relay's READY
                self._greeted = True
                self._say_hello()

    def _send(self, message: bytes) -> None:
        try:
            self.socket.sendall(zmtp.frame(message))
        except OSError as error:
            self.ended = self.ended or str(error)

    def _say_hello(self) -> None:
        requests = (subscription(index, pattern, self._spec) for index, pattern in enumerate(self._patterns))
        self._send(b"".join(map(pack, [[kinds.HELLO, VERSION, now_ns(), {"name": NAME}], *requests])))

    def _on_message(self, message: bytes | memoryview) -> None:
        header = bytes(message[:_HEADER_BYTES_MAX])
        if header[1] != kinds.DATA:
            self.ended = wire.convert(wire.unpack_one(bytes(message)), CloseRecord).detail
            return
        # The header is [DATA, seq, flags, ...], and msgpack gives a sequence one, two, three or five bytes.
        seq = self._seq = self._seq + 1
        flags = header[3 if seq < 1 << 7 else 4 if seq < 1 << 8 else 5 if seq < 1 << 16 else 7]
        self._newest = header
        if self.sampled or flags & CATCH_UP:
            self.kept.append((now_ns(), bytes(message)))
            self._caught_up |= bool(flags & CATCH_UP)
        if self.live_ns == FAR_FUTURE and self._caught_up and not flags & BEHIND:
            self.live_ns = now_ns()
        if not flags & NO_REPLY:
            self._owe_acknowledgement(len(message), flags)

    def _owe_acknowledgement(self, size: int, flags: int) -> None:
        self._unacked_bytes += size
        self.due_ns = 0 if flags & BEHIND or self._unacked_bytes >= PAGE_BYTES else self._acked_ns + _ACK_NS

    def _acknowledge_if_due(self) -> bool:
        time_ns = now_ns()
        if time_ns < self.due_ns:
            return False
        self._send(pack([kinds.ACK, self._seq, time_ns, self.away_ns]))
        self._acked_ns, self._unacked_bytes, self.due_ns = time_ns, 0, FAR_FUTURE
        return True


class CurveSink(RelaySink):
    """An encrypted session. It uses a libzmq socket, whose threads do the decryption."""

    context: zmq.Context[Socket]  # it has two I/O threads, so that the sampled sessions have their own
    key: Credentials

    def open(self) -> int:
        self._reset()
        dealer = self._dealer = self.context.socket(zmq.DEALER)
        dealer.linger, dealer.reconnect_ivl, dealer.affinity = 0, -1, 2 if self.sampled else 1
        dealer.curve_serverkey = self.key.network_public_key.encode()
        dealer.curve_publickey, dealer.curve_secretkey = self.key.public_key.encode(), self.key.secret_key.encode()
        dealer.connect(f"tcp://{self._relay}")
        self._say_hello()
        self.read()
        return dealer.fileno()

    def read(self) -> None:
        while True:  # the descriptor is edge-triggered and a send may consume the edge, so read again after one
            while is_readable(self._dealer):
                message = self._dealer.recv(DONTWAIT)
                self.received += len(message)
                self._on_message(message)
            if not self._acknowledge_if_due():
                return

    def close(self) -> None:
        self._dealer.close()

    def _send(self, message: bytes) -> None:
        try:
            self._dealer.send(message, DONTWAIT)
        except zmq.Again:
            self.ended = self.ended or "the relay closed the connection"
