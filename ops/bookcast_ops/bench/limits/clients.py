"""The clients that drive a limit: the real SDK, and light sessions that can say anything and stop reading."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from bookcast import Book, Client, Refused, Trade, TradeGap
from bookcast_core.metering.turns import TurnMeter
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import CloseRecord, GapRecord, Sync, TradeRecord
from bookcast_core.protocol.replies import REPLIES, Answer, DataHeader, Subscribed
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import NO_REPLY, VERSION, RawRecord, pack, unpack
from bookcast_core.transport.address import Address
from bookcast_core.transport.sockets import now_ns
from bookcast_ops.bench import websocket, zmtp
from bookcast_ops.bench.sinks import Sink, dial

NAME: Final = "bookcast bench"

_MESSAGE_BYTES: Final = 60_000
_COUNTED: Final = {Subscribed: "subscribed", Answer: "answer", TradeRecord: "trade", GapRecord: "gap"}


def subscription(number: int, pattern: str, spec: SubscriptionSpec) -> RawRecord:
    return [kinds.SUBSCRIBE, number, pattern, spec.to_fields(), 0]


class Driver(Sink):
    """A client that drives a limit. `seen` counts each `trade`, `gap`, `answer` and `subscribed`."""

    def __init__(self, address: Address) -> None:
        super().__init__([])
        self.seen: Counter[str] = Counter()
        self.live: set[str | int] = set()  # its live books, by name or id
        self._address = address

    def _on_book(self, instrument: str | int, *, live: bool) -> None:
        (self.live.add if live else self.live.discard)(instrument)


class Reader(Driver):
    """An application on the SDK, whose turn is a `poll(0)`."""

    def __init__(self, address: Address, turns: TurnMeter) -> None:
        super().__init__(address)
        self.client = Client(str(address))
        self.sampled = True
        self.holding: str | None = None  # if set, it reads only this book, and leaves the stream unread
        self._turns = turns

    def open(self) -> int:
        return self.client.fileno()

    def read(self) -> None:
        self._turns.start()
        try:
            events = [self.client.book(self.holding)] if self.holding else self.client.poll(0)
        except Refused as refusal:
            self.ended, events = f"{refusal.reason}: {refusal}", []
        self._turns.stop()
        for event in events:
            if isinstance(event, Book):
                self._on_book(event.instrument, live=event.state != "stale")
            elif isinstance(event, Trade | TradeGap):
                self.seen["trade" if isinstance(event, Trade) else "gap"] += 1

    def close(self) -> None:
        self.client.close()


class Session(Driver):
    """Speaks the session protocol to a relay, on a plain socket."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self.acknowledging = True
        self.seq = 0
        self._frames = zmtp.Frames()
        self._greeted = False

    def open(self) -> int:
        self.socket = dial(self._address)
        self.socket.sendall(zmtp.opening(b"DEALER"))
        while not self._greeted and not self.ended:
            self.read()
        return self.socket.fileno()

    def hello(self, *requests: RawRecord) -> None:
        self.say([[kinds.HELLO, VERSION, now_ns(), {"name": NAME}], *requests])

    def subscribe(self, patterns: Iterable[str], spec: SubscriptionSpec, first: int = 0) -> None:
        self.say(subscription(number, pattern, spec) for number, pattern in enumerate(patterns, first))

    def say(self, records: Iterable[RawRecord], message_bytes: int = _MESSAGE_BYTES) -> None:
        message = bytearray()
        for data in map(pack, records):
            if len(message) + len(data) > message_bytes:
                self.send(bytes(message))
                message.clear()
            message += data
        self.send(bytes(message))

    def acknowledge(self) -> None:
        self.acknowledging = True
        self.send(pack([kinds.ACK, self.seq, now_ns(), 0]))

    def send(self, message: bytes) -> None:
        with suppress(ConnectionError):  # the next read reports why the connection ended
            self.socket.sendall(self._frame(message))

    def take(self, data: memoryview) -> None:
        for message in self._frames.feed(data):
            if self._greeted:
                self._on_message(bytes(message))
            self._greeted = True

    def _frame(self, message: bytes) -> bytes:
        return zmtp.frame(message)

    def _on_message(self, message: bytes) -> None:
        header, *records = map(REPLIES.read, unpack(message))
        if isinstance(header, CloseRecord):
            self.ended = f"{header.reason}: {header.detail}"
        elif isinstance(header, DataHeader):
            self.seq = header.seq
            for record in records:
                if isinstance(record, Sync):
                    self._on_book(record.id, live=record.reason is None)
                elif kind := _COUNTED.get(type(record)):
                    self.seen[kind] += 1
            if self.acknowledging and not header.flags & NO_REPLY:
                self.acknowledge()


class WebSession(Session):
    """Speaks the session protocol to a gateway, on a WebSocket."""

    kind = websocket.BINARY

    def open(self) -> int:
        self.socket, self._web_frames = websocket.connect(self._address), websocket.Frames()
        return self.socket.fileno()

    def take(self, data: memoryview) -> None:
        for kind, message in self._web_frames.feed(data):
            if kind == websocket.CLOSE:
                self.ended = self.ended or message[2:].decode()
            elif kind == self.kind:
                self._on_message(message)

    def _frame(self, message: bytes) -> bytes:
        return websocket.frame(self.kind, message)


class Script(WebSession):
    """Speaks a gateway's JSON form."""

    kind = websocket.TEXT

    def ask(self, **request: object) -> None:
        self.send(json.dumps(request).encode())

    def hello(self, *requests: RawRecord) -> None:
        self.ask(name=NAME)

    def acknowledge(self) -> None:
        self.acknowledging = True
        self.ask(ack=self.seq)

    def _on_message(self, message: bytes) -> None:
        fields = json.loads(message)
        self.seq = fields["seq"]
        for event in fields["events"]:
            match event:
                case {"type": "closed"}:
                    self.ended = f"{event['reason']}: {event['detail']}"
                case {"type": "book" | "levels", "state": state, "instrument": instrument}:
                    self._on_book(instrument, live=state != "stale")
                case {"type": "instruments", "more": more}:
                    self.seen["answer"] += not more
                case {"type": kind}:
                    self.seen[kind] += 1
        if self.acknowledging and not self.ended:
            self.acknowledge()
