"""Numbers the market's messages, and packs them for two lines that each lose, delay and repeat packets."""

import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Final

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_handler.multicast.protocol import framed
from bookcast_ops.standin.multicast.dialects import Dialect
from bookcast_ops.standin.multicast.orders import OrderFlow

PAYLOAD_BYTES_MAX: Final = 1400

_HISTORY_MESSAGES: Final = 500_000
_EVENTS_PER_STEP: Final = 2000


@dataclass(frozen=True, slots=True)
class LineFaults:
    """The share of packets that suffers each fault. The two lines are affected independently."""

    loss: float = 0
    reorder: float = 0
    repeat: float = 0
    delay_ns: int = 2 * MS  # the longest delay of a packet that is reordered or repeated


class Exchange:
    """Every `now_ns` here is wall-clock time, because it is stamped on the messages."""

    def __init__(self, dialect: type[Dialect], market: OrderFlow, rate: float, faults: LineFaults, now_ns: int) -> None:
        self.market = market
        self.dialect = dialect(market, now_ns)
        self.faults = faults
        self.counts: Counter[str] = Counter()
        self.opens_ns = now_ns  # only heartbeats are sent before this time
        self.events_max = FAR_FUTURE
        self.next = 1
        self._rate = rate
        self._random = random.Random(len(market.symbols))
        self._history: list[tuple[bytes, int]] = []  # each message, and its offset in the session's bytes
        self._offset = 0
        self._in_flight: list[tuple[int, int, int, bytes]] = []  # when due, order of sending, line, packet
        self._beat_ns = now_ns

    def step(self, now_ns: int) -> list[tuple[int, bytes]]:
        """The packets that are due, each with its line."""
        first = self.next
        if now_ns >= self.opens_ns and first == 1:
            self.record(self.dialect.opening(now_ns))
        for _ in range(_EVENTS_PER_STEP):
            if now_ns < (event_ns := self._event_ns()):
                break
            self.counts["events"] += 1
            self.record(self.dialect.encode(self.market.next(), event_ns))
        if self.next > first or now_ns >= self._beat_ns:
            self._beat_ns = now_ns + SECOND
            for line in range(2):  # the lines carry the same messages, and need not pack them alike
                packets = list(self.packets(range(first, self.next), self._random.randint(1, 40), now_ns))
                for packet in packets or [self.dialect.packet(self.next, self._offset, [], now_ns)]:
                    self._send(line, packet, now_ns)
        due = []
        while self._in_flight and self._in_flight[0][0] <= now_ns:
            due.append(heappop(self._in_flight)[2:])
        return due

    def wake_ns(self) -> int:
        opening_ns = self.opens_ns if self.next == 1 else FAR_FUTURE
        packet_ns = self._in_flight[0][0] if self._in_flight else FAR_FUTURE
        return min(self._event_ns(), self._beat_ns, opening_ns, packet_ns)

    def restart(self) -> None:
        """Begin a new session, with empty books."""
        self.dialect.session += 1
        self.market.clear()
        self.next, self._offset, self._history = 1, 0, []

    def record(self, messages: list[bytes]) -> None:
        if len(self._history) > 2 * _HISTORY_MESSAGES:
            del self._history[:_HISTORY_MESSAGES]
        for message in messages:
            self._history.append((message, self._offset))
            self._offset += 2 + len(message)
        self.next += len(messages)

    def packets(self, numbers: range, most: int, now_ns: int) -> Iterator[bytes]:
        """Packs the messages of `numbers` that are still in the history, up to `most` in a packet."""
        oldest = self.next - len(self._history)
        first, stop = numbers.start, min(numbers.stop, self.next)
        while oldest <= first < stop:
            kept = self._history[first - oldest : min(first + most, stop) - oldest]
            start = kept[0][1]
            messages = [message for message, offset in kept if offset + len(message) + 2 - start <= PAYLOAD_BYTES_MAX]
            yield self.dialect.packet(first, start, messages, now_ns)
            first += len(messages)

    def retransmit(self, request: bytes, now_ns: int) -> list[bytes]:
        self.counts["retransmit_requests"] += 1
        packets = self.packets(self.dialect.wanted(request), 100, now_ns)
        return [packet for _, packet in zip(range(self.dialect.answer_packets), packets)]

    def snapshot(self, request: bytes, login: bytes, now_ns: int) -> bytes:
        self.counts["snapshot_requests"] += 1
        frames = self.dialect.snapshot(request, login, self.next - 1, now_ns)
        return b"".join([framed(frame, self.dialect.order) for frame in frames])

    def _event_ns(self) -> int:
        events = self.counts["events"]
        return self.opens_ns + round(events * SECOND / self._rate) if events < self.events_max else FAR_FUTURE

    def _send(self, line: int, packet: bytes, now_ns: int) -> None:
        faults, draw = self.faults, self._random.random
        delays = [] if draw() < faults.loss else [draw() * (draw() < faults.reorder)]
        delays += [draw()] * (bool(delays) and draw() < faults.repeat)
        self.counts["lost_packets"] += not delays
        for delay in delays:
            self.counts["packets"] += 1
            heappush(self._in_flight, (now_ns + round(delay * faults.delay_ns), self.counts["packets"], line, packet))
