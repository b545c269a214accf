"""The stand-in multicast venue on real sockets."""

import asyncio
import errno
import socket
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from typing import Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.listening import ListenError
from bookcast_handler.multicast.sockets import LineAddress
from bookcast_ops.runtime.runner import StopFlag, wall_ns
from bookcast_ops.standin.multicast.exchange import Exchange

_PORT_ATTEMPTS: Final = 20
_REQUEST_SECONDS: Final = 15


def line_sender(line: LineAddress) -> socket.socket:
    """A group's packets stay on loopback unless the line names an interface."""
    sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    if line.is_group:
        interface = line._replace(interface=line.interface or "127.0.0.1").membership()
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, interface)
    return sender


class Server:
    """Retransmission is served by UDP and snapshots by TCP, on one port number."""

    def __init__(self, exchange: Exchange, lines: Sequence[LineAddress], listen: Address, login: bytes = b"") -> None:
        self._exchange = exchange
        self._login = login
        self._cleanup = ExitStack()
        try:
            self._lines = [(self._cleanup.enter_context(line_sender(line)), line.address) for line in lines]
            self._tcp, self._udp = self._bind(listen)
        except OSError as error:
            self._cleanup.close()
            raise ListenError(f"cannot serve on {listen} and {', '.join(map(str, lines))}: {error.strerror}") from None
        self.address = Address(*self._tcp.getsockname())

    async def run(self, stop: StopFlag, restart_every_ns: int = 0) -> None:
        exchange, loop = self._exchange, asyncio.get_running_loop()
        restart_ns = exchange.opens_ns + restart_every_ns
        with self._cleanup, closing(await asyncio.start_server(self._serve_snapshot, sock=self._tcp)):
            loop.add_reader(self._udp, self._retransmit)
            while not stop.count:
                if restart_every_ns and wall_ns() >= restart_ns:
                    restart_ns += restart_every_ns
                    exchange.restart()
                for line, packet in exchange.step(wall_ns()):
                    for sender, address in self._lines[line : line + 1]:
                        sender.sendto(packet, address)
                await asyncio.sleep(min(max(0, exchange.wake_ns() - wall_ns()), 50 * MS) / SECOND)
            loop.remove_reader(self._udp)

    def _bind(self, listen: Address) -> tuple[socket.socket, socket.socket]:
        attempts = 1 if listen.port else _PORT_ATTEMPTS  # a free TCP port may be taken for UDP
        while True:
            tcp = self._cleanup.enter_context(socket.create_server((listen.host.replace("*", ""), listen.port)))
            udp = self._cleanup.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
            udp.setblocking(False)
            try:
                udp.bind(tcp.getsockname())
                return tcp, udp
            except OSError as error:
                if error.errno != errno.EADDRINUSE or not (attempts := attempts - 1):
                    raise

    def _retransmit(self) -> None:
        with suppress(OSError):
            request, peer = self._udp.recvfrom(2048)
            for packet in self._exchange.retransmit(request, wall_ns()):
                self._udp.sendto(packet, peer)

    async def _serve_snapshot(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, EOFError), closing(writer):
            async with asyncio.timeout(_REQUEST_SECONDS):
                length = int.from_bytes(await reader.readexactly(2), self._exchange.dialect.order)
                writer.write(self._exchange.snapshot(await reader.readexactly(length), self._login, wall_ns()))
                while await reader.read(1024):  # closing over unread heartbeats would reset the connection
                    pass
