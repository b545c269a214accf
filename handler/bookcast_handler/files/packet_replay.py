"""A source that plays a packet capture or an ITCH file through the live channel's logic, on the file's own clock."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Address
from typing import Any, Final

from bookcast_core.freshness import FAR_FUTURE
from bookcast_core.transport.address import Address
from bookcast_handler.files.capture import CaptureError
from bookcast_handler.files.packets import UNNUMBERED, PacketFile, Recorded
from bookcast_handler.multicast.channel import Channel
from bookcast_handler.multicast.directory import StockDirectory, check_symbols
from bookcast_handler.multicast.lines import Line
from bookcast_handler.multicast.services import RecoveryTimeouts, Services
from bookcast_handler.publish.publication import Publication

_BYTES_PER_TURN: Final = 64 << 10
_STEP_COST_BYTES: Final = 200

log = logging.getLogger("bookcast.handler")


class PacketReplay:
    kind = "replay"

    def __init__(
        self,
        file: PacketFile,
        symbols: Sequence[str],
        timeouts: RecoveryTimeouts,
        speed: float | None = 1.0,
        start_after_ns: int = 0,
        lines: Sequence[Address] = (),
    ) -> None:
        """A `speed` of None plays at full speed. `lines` defaults to the first two that carry the feed."""
        check_symbols(symbols)
        self.name = file.protocol.venue
        self.ended = False
        self._file = file
        self._packets = iter(file)
        self._symbols = symbols
        # A capture may hold the retransmissions that its recorder asked for, so a hole waits long enough for those.
        self._timeouts = replace(timeouts, reorder_ns=timeouts.reorder_ns + timeouts.retransmit_ns)
        self._speed = speed
        self._start_ns = start_after_ns
        self._chosen = [(IPv4Address(line.host).packed, line.port) for line in lines]
        self._next: Recorded | None = None
        self._origin: int | None = None
        self._clock = 0  # the file's time, which is never allowed to go backwards
        self._wake = FAR_FUTURE
        self._faults: list[str] = []

    def start(self, publication: Publication, now_ns: int) -> None:
        self._start_ns += now_ns
        self.directory = StockDirectory(self.name, self._symbols, publication)
        self.channel = Channel(
            self._file.protocol, self.directory, Services(), self._timeouts, 2, beats=self._file.has_heartbeats
        )
        self._publication = publication
        self._lines = dict(zip(self._chosen, self.channel.lines.all))

    def step(self, now_ns: int) -> int:
        if self.ended or now_ns < self._start_ns:
            return FAR_FUTURE if self.ended else self._start_ns
        due_ns = self._play_some(now_ns)
        sign = None if self.ended else self.channel.sign_of_life()
        self._publication.sign_of_life = sign and sign.replayed(self._position_ns(now_ns), now_ns)
        return due_ns

    def status(self) -> dict[str, Any]:
        return self.channel.status() | {"alerts": [*self._faults, *self.channel.alerts()]}

    def close(self) -> None:
        self._packets.close()

    def _position_ns(self, now_ns: int) -> int:
        """Returns the present on the file's clock, which keeps running between packets."""
        if not (self._speed and self._next and self._origin):
            return self._clock
        return min(self._next.ts_recv, self._origin + int((now_ns - self._start_ns) * self._speed))

    def _play_some(self, now_ns: int) -> int:
        due_ns, room = now_ns, _BYTES_PER_TURN
        while room > 0:
            packet = self._next = self._next or self._read()
            if packet is None:
                return self._end(now_ns)
            self._origin = packet.ts_recv if self._origin is None else self._origin
            timer_first = self._wake <= packet.ts_recv and self._file.has_heartbeats
            moment = max(self._clock, self._wake if timer_first else packet.ts_recv)
            if self._speed:
                due_ns = self._start_ns + int((moment - self._origin) / self._speed)
                if due_ns > now_ns:
                    break
            self._clock = moment
            room -= _STEP_COST_BYTES
            if not timer_first:
                self._next = None
                room -= len(packet.payload)
                self._play(packet)
            self._wake = self.channel.tick(moment, moment, moment)
        return due_ns

    def _read(self) -> Recorded | None:
        try:
            return next(self._packets, None)
        except CaptureError as error:
            log.error("%s; the replay ends there", error)
            self._faults.append(str(error))
            return None

    def _play(self, packet: Recorded) -> None:
        protocol, channel, line = self._file.protocol, self.channel, self._lines.get(packet.destination)
        try:
            session, first, count, _ = protocol.header(packet.payload)
            if not line or first == UNNUMBERED:
                messages = protocol.messages(packet.payload, max(0, count))
                if first == UNNUMBERED and channel.session is None:
                    channel.counters.updates += len(messages)
                    channel.books.builder.apply(messages, packet.ts_recv)  # earlier orders are unknown: trades only
                    return
                line = line or self._adopt(packet.destination, channel.session in (None, session))
                if not line and self._chosen and IPv4Address(packet.destination[0]).is_multicast:
                    return
        except ValueError:
            if not line:
                return  # the packet is other traffic that was captured with the feed
        channel.on_packet(line, packet.payload, self._clock, packet.ts_recv)

    def _adopt(self, destination: tuple[bytes, int], same_feed: bool) -> Line | None:
        lines, known = self.channel.lines.all, list(self._lines)
        answer = known and IPv4Address(known[0][0]).is_multicast and not IPv4Address(destination[0]).is_multicast
        if self._chosen or len(known) == len(lines) or answer or not same_feed:
            return None
        line = self._lines[destination] = lines[len(known)]
        return line

    def _end(self, now_ns: int) -> int:
        channel, counters, clock = self.channel, self.channel.counters, self._clock
        channel.flush(clock)
        if channel.tick(clock, clock, clock) <= clock:
            return now_ns
        self.directory.clock.end(clock)
        if self.directory.clock.busy:
            return now_ns
        self.ended, self._publication.feed.ended_at = True, clock
        self.directory.close(clock)
        if channel.session is None:
            self._faults.append("books stay stale: no packet was numbered from the start of a session on these lines")
            log.warning("%s", self._faults[-1])
        for advice in self.directory.unmatched_advice():
            log.warning("%s", advice)
        figures = counters.updates, counters.trades, counters.restarts, counters.gaps
        log.info("the replay has ended after %d messages, %d trades, %d restarts and %d gaps", *figures)
        return FAR_FUTURE
