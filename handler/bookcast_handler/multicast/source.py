"""A live multicast feed as a handler's source."""

import logging
from collections.abc import Sequence
from typing import Any, Final, NamedTuple, Protocol

from bookcast_core.freshness import SECOND
from bookcast_handler.multicast.channel import Channel
from bookcast_handler.multicast.directory import StockDirectory, check_symbols
from bookcast_handler.multicast.lines import SILENCE_NS
from bookcast_handler.multicast.protocol import FeedProtocol
from bookcast_handler.multicast.services import RecoveryTimeouts, Services
from bookcast_handler.publish.publication import Publication

_DROP_ALERT_NS: Final = 60 * SECOND

log = logging.getLogger("bookcast.handler")

Datagram = tuple[int, int, bytes]  # when it arrived by the wall clock, its line's index, and its payload


class Arrivals(NamedTuple):
    datagrams: list[Datagram]  # in order of arrival; the retransmission service's index follows the lines'
    wall_ns: int  # the wall clock at the start of the read
    unread_since: int | None  # if more datagrams are waiting, the wall time up to which all were read


class Receiver(Protocol):
    names: list[str]  # one for each line
    services: Services
    warnings: list[str]

    def read(self) -> Arrivals:
        """Returns a bounded number of datagrams, without blocking."""

    def kernel_drops(self) -> int: ...


class Multicast:
    kind = "live"

    def __init__(
        self, protocol: FeedProtocol, symbols: Sequence[str], receiver: Receiver, timeouts: RecoveryTimeouts
    ) -> None:
        check_symbols(symbols)
        self.name = protocol.venue
        self._protocol = protocol
        self._symbols = symbols
        self._receiver = receiver
        self._timeouts = timeouts
        self._drops = 0
        self._dropped_ns = -_DROP_ALERT_NS
        self._alerts: list[str] = []

    def start(self, publication: Publication, now_ns: int) -> None:
        directory, receiver = StockDirectory(self.name, self._symbols, publication), self._receiver
        self.channel = Channel(self._protocol, directory, receiver.services, self._timeouts, len(receiver.names))
        self._lines = [*self.channel.lines.all, None]
        self._started_ns = self._read_ns = self._review_ns = now_ns
        self._publication = publication

    def step(self, now_ns: int) -> int:
        channel, lines, read_ns = self.channel, self._lines, self._read_ns
        datagrams, wall_ns, unread_since = self._receiver.read()
        offset_ns = now_ns - wall_ns
        for ts_recv, index, packet in datagrams:
            # The wall clock can step, so clamp each arrival time to between the last read and now.
            arrived_ns = ts_recv + offset_ns
            arrived_ns = read_ns if arrived_ns < read_ns else now_ns if arrived_ns > now_ns else arrived_ns
            channel.on_packet(lines[index], packet, arrived_ns, ts_recv)
        read_ns = self._read_ns = (
            now_ns if unread_since is None else max(read_ns, min(now_ns, unread_since + offset_ns))
        )
        if datagrams and (drops := self._receiver.kernel_drops()) != self._drops:
            self._drops, self._dropped_ns = drops, now_ns
            channel.doubt(now_ns)
        wake_ns = channel.tick(now_ns, read_ns, wall_ns)
        if now_ns >= self._review_ns:
            self._review(now_ns)
        self._publication.waiting_since_ns = channel.overdue_since_ns(now_ns)
        self._publication.sign_of_life = channel.sign_of_life()
        return min(wake_ns if unread_since is None else read_ns, self._review_ns)

    def status(self) -> dict[str, Any]:
        return self.channel.status() | {"kernel_drops": self._receiver.kernel_drops(), "alerts": self._alerts}

    def _review(self, now_ns: int) -> None:
        self._review_ns = now_ns + SECOND // 4
        channel, receiver = self.channel, self._receiver
        alerts = [*receiver.warnings, *channel.alerts()]
        if now_ns - self._started_ns >= SILENCE_NS:
            silent = channel.lines.silent(self._read_ns)
            for line, name in zip(channel.lines.all, receiver.names):
                if line in silent:
                    alerts.append(f"line {line.name} ({name}) is silent")
                elif not line.end:
                    alerts.append(f"line {line.name} ({name}) carries another session: are both lines of one feed?")
        if now_ns - self._dropped_ns < _DROP_ALERT_NS:
            alerts.append(
                "the kernel has dropped packets in the last minute: raise --receive-buffer, or filter symbols"
            )
        for alert in alerts:
            if alert not in self._alerts:
                log.warning("%s", alert)
        self._alerts = alerts
