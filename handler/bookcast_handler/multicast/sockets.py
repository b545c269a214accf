"""The lines and the recovery services, on Linux sockets."""

import errno
import ipaddress
import os
import socket
import struct
import sys
import time
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from operator import itemgetter
from typing import Final, NamedTuple

from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import Address
from bookcast_handler.multicast.services import Services
from bookcast_handler.multicast.source import Arrivals, Datagram

RECEIVE_BUFFER_DEFAULT: Final = 64 << 20

# Linux's numbers for options that Python does not name.
_SO_RCVBUFFORCE: Final = 33
_SO_TIMESTAMPNS: Final = 35
_SO_MEMINFO: Final = 55
_IP_MULTICAST_ALL: Final = 49
_MEMINFO: Final = struct.Struct("9I")  # the last field is the count of dropped packets
_TIMESPEC: Final = struct.Struct("ll")

_BYTES_PER_READ: Final = 256 << 10  # from each socket
_PACKET_COST_BYTES: Final = 100
_ARRIVAL: Final = itemgetter(0)


class LineAddress(NamedTuple):
    address: Address
    interface: str | None = None  # by name, or by one of its addresses

    @classmethod
    def parse(cls, text: str) -> "LineAddress":
        where, _, interface = text.strip().partition("@")
        try:
            address = Address.parse(where.lower().removeprefix("udp://"))
            group = ipaddress.IPv4Address(address.host).is_multicast
        except ValueError:
            raise ValueError(f"{text!r} is not a line: write an IPv4 GROUP:PORT, or GROUP:PORT@INTERFACE") from None
        if interface and not group:
            raise ValueError(f"{text!r} names an interface, but {address.host} is not a multicast group")
        return cls(address, interface.strip() or None)

    @property
    def is_group(self) -> bool:
        return ipaddress.IPv4Address(self.address.host).is_multicast

    def membership(self) -> bytes:
        """Returns the `ip_mreqn` structure that Linux takes to join this line's group."""
        local, index = bytes(4), 0
        try:
            local = ipaddress.IPv4Address(self.interface or 0).packed
        except ValueError:
            indexes = {name: index for index, name in socket.if_nameindex()}
            if self.interface not in indexes:
                raise ValueError(f"there is no interface {self.interface!r}; there are {', '.join(indexes)}") from None
            index = indexes[self.interface]
        return struct.pack("4s4si", socket.inet_aton(self.address.host), local, index)

    def __str__(self) -> str:
        return f"{self.address}@{self.interface}" if self.interface else str(self.address)


def _resolve(address: Address) -> tuple[str, int]:
    """Host names are resolved once, at start-up, because a look-up would block the handler's loop."""
    try:
        return socket.gethostbyname(address.host), address.port
    except (OSError, UnicodeError):
        raise ValueError(f"cannot find an IPv4 address for {address.host}") from None


def _send_request(opened: socket.socket, server: tuple[str, int], request: bytes) -> None:
    with suppress(OSError):  # a failed send is handled like a lost request: it is repeated, and then given up
        opened.sendto(request, server)


class _SnapshotConnection:
    def __init__(self, server: tuple[str, int]) -> None:
        self._socket = socket.socket()
        self._socket.setblocking(False)
        self._unsent = b""
        if (code := self._socket.connect_ex(server)) not in (0, errno.EINPROGRESS):
            self.close()
            raise OSError(code, os.strerror(code))

    def send(self, data: bytes) -> None:
        self._unsent += data

    def receive(self) -> bytes:
        try:
            if self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent) :]
            data = self._socket.recv(_BYTES_PER_READ)
        except BlockingIOError:
            return b""
        if not data:
            raise ConnectionError("it closed the connection before the snapshot was whole")
        return data

    def close(self) -> None:
        self._socket.close()


class SocketReceiver:
    """Reads in the handler's thread. The kernel's buffer is the only queue, and it stamps each packet's arrival."""

    def __init__(
        self,
        lines: Sequence[LineAddress],
        retransmit: Address | None = None,
        snapshot: Address | None = None,
        login: bytes = b"",
        buffer_bytes: int = RECEIVE_BUFFER_DEFAULT,
    ) -> None:
        """Raises ValueError if a line cannot be opened."""
        if sys.platform != "linux":
            raise ValueError("live multicast needs Linux; --replay works anywhere")
        self.warnings: list[str] = []
        self.sockets: list[socket.socket] = []
        self._buffer_bytes = buffer_bytes
        with ExitStack() as opening:
            self._cleanup = opening
            self.lines = [self._join(line) for line in lines]
            retransmitter = partial(_send_request, self._open(), _resolve(retransmit)) if retransmit else None
            snapshots = partial(_SnapshotConnection, _resolve(snapshot)) if snapshot else None
            self.services = Services(retransmitter, snapshots, login)
            self._cleanup = opening.pop_all()
        self.names = [str(line) for line in self.lines]
        self._queues: list[list[Datagram]] = [[] for _ in self.sockets]

    def read(self) -> Arrivals:
        """Merges the sockets' packets by arrival time, so that a backlog on one does not look like loss."""
        wall_ns = time.time_ns()
        queues = self._queues
        unfinished = [queue[-1][0] for index, queue in enumerate(queues) if not self._fill(index, queue)]
        horizon = min(unfinished, default=None)
        datagrams: list[Datagram] = []
        for queue in queues:
            whole = horizon is None or not queue or queue[-1][0] <= horizon
            count = len(queue) if whole else bisect_right(queue, horizon or 0, key=_ARRIVAL)
            datagrams += queue[:count]
            del queue[:count]
        datagrams.sort(key=_ARRIVAL)
        return Arrivals(datagrams, wall_ns, horizon)

    def kernel_drops(self) -> int:
        infos = (each.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size) for each in self.sockets)
        return sum(_MEMINFO.unpack(info)[-1] for info in infos)

    def close(self) -> None:
        self._cleanup.close()

    def _fill(self, index: int, queue: list[Datagram]) -> bool:
        """Reads a bounded amount into `queue`. Returns True if that emptied the socket."""
        receive, stamp = self.sockets[index].recvmsg, _TIMESPEC.unpack
        room = _BYTES_PER_READ - sum(len(each[2]) + _PACKET_COST_BYTES for each in queue)
        try:
            while room > 0:
                packet, ancillary, _, _ = receive(65_535, 64)
                seconds, nanoseconds = stamp(ancillary[0][2])
                queue.append((seconds * SECOND + nanoseconds, index, packet))
                room -= len(packet) + _PACKET_COST_BYTES
        except BlockingIOError:
            return True
        return False

    def _open(self) -> socket.socket:
        opened = self._cleanup.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        opened.setblocking(False)
        opened.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
        wanted = self._buffer_bytes
        try:
            opened.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, wanted)
        except PermissionError:  # only CAP_NET_ADMIN may pass the system's limit
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, wanted)
        granted = opened.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF) // 2  # Linux reports it doubled
        if granted < wanted:
            self.warnings[:] = [
                f"the kernel granted a receive buffer of {granted:,} bytes, not {wanted:,}, so a burst may be "
                f"dropped: run `sysctl -w net.core.rmem_max={wanted}`"
            ]
        self.sockets.append(opened)
        return opened

    def _join(self, line: LineAddress) -> LineAddress:
        opened = self._open()
        try:
            if line.is_group:
                opened.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # several handlers may join a group
                opened.setsockopt(socket.IPPROTO_IP, _IP_MULTICAST_ALL, 0)  # hear only this socket's own group
                opened.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, line.membership())
            opened.bind(line.address)
        except OSError as error:
            raise ValueError(f"cannot receive on {line}: {error.strerror}") from None
        return line._replace(address=Address(*opened.getsockname()))
