"""The venue's side of each protocol. The layouts are written out again here, as a check on the handler's."""

import struct
from abc import ABC, abstractmethod
from typing import ClassVar, Final

from bookcast_handler.multicast.itch import midnight_ns, trading_day
from bookcast_handler.multicast.protocol import ByteOrder, framed
from bookcast_ops.standin.multicast.orders import Added, Event, Order, OrderFlow, Reduced, Replaced, Status, Trade


class Dialect(ABC):
    order: ClassVar[ByteOrder]
    answer_packets: ClassVar[int]  # at most, for one retransmission request

    def __init__(self, market: OrderFlow, wall_ns: int) -> None:
        self.session = 1
        self._market = market
        self._midnight_ns = midnight_ns(trading_day(wall_ns))
        self._locates = {symbol: number for number, symbol in enumerate(market.symbols, 1)}

    @abstractmethod
    def opening(self, ts: int) -> list[bytes]:
        """Returns the messages that open a session: system events, and each symbol's listing and status."""

    @abstractmethod
    def encode(self, event: Event, ts: int) -> list[bytes]: ...

    @abstractmethod
    def packet(self, first: int, offset: int, messages: list[bytes], ts: int) -> bytes:
        """`offset` is the first message's position in the session's stream of bytes."""

    @abstractmethod
    def wanted(self, request: bytes) -> range:
        """Returns the sequence numbers that a retransmission request asks for, or none if it is malformed."""

    @abstractmethod
    def snapshot(self, request: bytes, login: bytes, last: int, ts: int) -> list[bytes]:
        """The frames that answer a request. A blank `login` admits anyone."""


class Iex(Dialect):
    order = "little"
    answer_packets = 1000

    def opening(self, ts: int) -> list[bytes]:
        messages = [struct.pack("<ccq", b"S", code, ts) for code in (b"O", b"S", b"R")]
        for symbol in self._market.symbols:
            messages += self.encode(Status(symbol, symbol in self._market.halted), ts)
        return messages

    def encode(self, event: Event, ts: int) -> list[bytes]:
        match event:
            case Added(order) | Reduced(order, _, None):
                return [self._level(order, ts)]
            case Reduced(order, shares, number):
                return [self._trade(b"T", order, shares, number, ts), self._level(order, ts)]
            case Replaced(old, order):
                return [self._level(old, ts, ends=False), self._level(order, ts)]
            case Trade(order, number, broken):
                return [self._trade(b"B" if broken else b"T", order, order.shares, number, ts)]
            case Status(symbol, halted):
                return [struct.pack("<ccq8s4s", b"H", b"H" if halted else b"T", ts, _padded(symbol), b"    ")]

    def packet(self, first: int, offset: int, messages: list[bytes], ts: int) -> bytes:
        body = b"".join([framed(message, "little") for message in messages])
        header = struct.pack("<BBHIIHHqqq", 1, 0, 0x8004, 1, self.session, len(body), len(messages), offset, first, ts)
        return header + body

    def wanted(self, request: bytes) -> range:
        if len(request) != 32 or request[:16] != struct.pack("<BBHIII", 1, 1, 0x8004, 1, self.session, 1):
            return range(0)
        first, last = struct.unpack_from("<qq", request, 16)
        return range(first, min(last + 1, first + 1000))

    def snapshot(self, request: bytes, login: bytes, last: int, ts: int) -> list[bytes]:
        if len(request) != 57 or request[:49] != b"r" + request[1:41] + struct.pack("<II", 1, self.session):
            return [b"eS"]
        if login.strip() and request[1:41] != login:
            return [b"eA"]
        if struct.unpack_from("<q", request, 49)[0] > last:
            return [b"eR"]
        messages = self.opening(ts)
        for symbol, levels in self._market.levels.items():
            messages += [self._level(Order(symbol, 0, *level, 0), ts) for level in levels]
        frames = [b"d" + self.packet(last, 0, [message], ts) for message in messages]
        length = sum(map(len, frames)) + 2 * len(frames)
        return [struct.pack("<cq", b"s", length), *frames, struct.pack("<cq", b"x", last)]

    def _level(self, order: Order, ts: int, *, ends: bool = True) -> bytes:
        size = self._market.levels[order.symbol].get((order.selling, order.price), 0)
        return struct.pack(
            "<cBq8sIq", b"5" if order.selling else b"8", ends, ts, _padded(order.symbol), size, order.price
        )

    def _trade(self, kind: bytes, order: Order, shares: int, number: int | None, ts: int) -> bytes:
        return struct.pack("<cBq8sIqq", kind, 0, ts, _padded(order.symbol), shares, order.price, number)


class Nasdaq(Dialect):
    order = "big"
    answer_packets = 1

    def opening(self, ts: int) -> list[bytes]:
        messages = [self._message(b"S", "", ts, "c", code) for code in (b"O", b"S", b"Q")]
        for symbol in self._market.symbols:
            messages.append(self._message(b"R", symbol, ts, "8s2sI14s", _padded(symbol), b"QN", 100, b" " * 14))
            messages += self.encode(Status(symbol, symbol in self._market.halted), ts)
        return messages

    def encode(self, event: Event, ts: int) -> list[bytes]:
        fields: tuple[object, ...]
        match event:
            case Added(order):
                side = b"S" if order.selling else b"B"
                kind, fields = b"A", ("QcI8sI", order.reference, side, order.shares, _padded(order.symbol), order.price)
            case Reduced(order, shares, None) if shares == order.shares:
                kind, fields = b"D", ("Q", order.reference)
            case Reduced(order, shares, None):
                kind, fields = b"X", ("QI", order.reference, shares)
            case Reduced(order, shares, number):
                kind, fields = b"E", ("QIQ", order.reference, shares, number)
            case Replaced(old, order):
                kind, fields = b"U", ("QQII", old.reference, order.reference, order.shares, order.price)
            case Trade(order, number, False):
                kind, fields = b"P", ("QcI8sIQ", 0, b"B", order.shares, _padded(order.symbol), order.price, number)
            case Trade(order, number, _):
                kind, fields = b"B", ("Q", number)
            case Status(symbol, halted):
                return [self._message(b"H", symbol, ts, "8sc5s", _padded(symbol), b"H" if halted else b"T", b" " * 5)]
        return [self._message(kind, order.symbol, ts, *fields)]

    def packet(self, first: int, offset: int, messages: list[bytes], ts: int) -> bytes:
        header = b"%010d" % self.session + struct.pack(">QH", first, len(messages))
        return header + b"".join([framed(message, "big") for message in messages])

    def wanted(self, request: bytes) -> range:
        if len(request) != 20 or request[:10] != b"%010d" % self.session:
            return range(0)
        first, count = struct.unpack_from(">QH", request, 10)
        return range(first, first + count)

    def snapshot(self, request: bytes, login: bytes, last: int, ts: int) -> list[bytes]:
        if len(request) != 47 or request[:1] != b"L" or (login.strip() and request[1:17] != login):
            return [b"JA"]
        messages = self.opening(ts)
        for levels in self._market.orders.values():
            messages += [self.encode(Added(order), ts)[0] for queue in levels.values() for order in queue]
        return [b"A%010d%20d" % (self.session, 1), *(b"S" + each for each in messages), b"SG%20d" % (last + 1)]

    def _message(self, kind: bytes, symbol: str, ts: int, layout: object, *fields: object) -> bytes:
        time_of_day = (ts - self._midnight_ns) % (1 << 48)
        return struct.pack(f">cHQ{layout}", kind, self._locates.get(symbol, 0), time_of_day, *fields)


def _padded(symbol: str) -> bytes:
    return symbol.encode().ljust(8)


MULTICAST_DIALECTS: Final[dict[str, type[Dialect]]] = {"iex": Iex, "nasdaq": Nasdaq}
