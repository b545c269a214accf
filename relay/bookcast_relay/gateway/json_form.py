"""The JSON form, which docs/gateway.md describes.

A script has no clock with which to tell how long a message waited for it. So none waits: the next is written only when
the last has been acknowledged, from what is true at that moment.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from bookcast_core import kinds
from bookcast_core.freshness import MS
from bookcast_core.wire import BEHIND, VERSION, Record, new_packer, unpack_one
from bookcast_relay.gateway import json_requests
from bookcast_relay.gateway.forms import Ends
from bookcast_relay.gateway.json_books import STALE_NS
from bookcast_relay.gateway.json_records import Translator, encode
from bookcast_relay.gateway.json_session import JsonSession, notice

_HEARTBEAT_NS: Final = 250 * MS
_GATHER_NS: Final = 200 * MS  # for which a reader that is ready may be kept waiting for the rest of a catch-up
_AWAY_NS: Final = 1 << 59  # so that a script which takes its time is not thought to have a thin link
_UNACKNOWLEDGED: Final = "client: it has not acknowledged the last message, so it has been sent nothing newer"

_pack: Final = new_packer()


def _ask(ends: Ends, record: Record) -> None:
    ends.to_relay(_pack(record))


class JsonForm:
    def __init__(self, ends: Ends, translator: Translator, wall_clock: Callable[[], int]) -> None:
        self._ends = ends
        self._ask = partial(_ask, ends)
        self._session = JsonSession(translator, self._ask, wall_clock)
        self._greeted = False
        self._seq = 0  # of the last message to the script
        self._sent_ns = 0
        self._ready_ns: int | None = 0  # when the script acknowledged it
        self._warned = False
        self._relay_seq = 0
        self._held = False  # the relay has said something since
        self._behind = False  # and has more

    def greet(self, frame: bytes, now_ns: int) -> str | None:
        request = json_requests.parse(frame)
        self._ask([kinds.HELLO, VERSION, now_ns, {"name": request.name, "sdk": "json", "heartbeat_ns": _HEARTBEAT_NS}])
        return request.token

    def on_frame(self, frame: bytes, now_ns: int) -> None:
        if (seq := json_requests.bare_ack(frame)) is not None:
            self._on_ack(seq, now_ns)
            return
        request = json_requests.parse(frame)
        if self._greeted and (request.token is not None or request.name is not None):
            raise ValueError('"token" and "name" belong in the first request only')
        self._greeted = True
        self._session.request(request)
        if request.ack is not None:
            self._on_ack(request.ack, now_ns)

    def _on_ack(self, seq: int, now_ns: int) -> None:
        if not 0 < seq <= self._seq:
            raise ValueError(f'"ack" must be the "seq" of a message, and the last sent was {self._seq}')
        if seq == self._seq and self._ready_ns is None:
            self._acknowledge(now_ns)
            self._ready_ns = now_ns
            if self._held and not self._behind:
                self._flush(now_ns)

    def on_message(self, parts: Sequence[bytes], now_ns: int) -> None:
        session = self._session
        _, self._relay_seq, flags, sent_ns, ages = unpack_one(parts[0])
        session.receive(parts[1:])
        for number, source in session.books.sources.items():
            if number < len(ages) and ages[number] is not None:
                source.proved_ns = max(source.proved_ns, sent_ns - ages[number])
        self._held, self._behind = True, bool(flags & BEHIND)
        if self._ready_ns is not None:
            if self._behind and now_ns - self._ready_ns < _GATHER_NS:
                self._acknowledge(now_ns)
            else:
                self._flush(now_ns)

    def on_close(self, record: bytes) -> None:
        _, reason, detail, retry_ms = unpack_one(record)
        closed = encode({"type": "closed", "reason": reason, "detail": detail, "retry_ms": retry_ms})
        self._send([*self._session.books.condemn(f"gateway: closed ({reason}): {detail}"), closed], b"{}")

    def tick(self, now_ns: int) -> None:
        self._session.ask_again()
        if self._ready_ns is None and not self._warned and now_ns - self._sent_ns > STALE_NS:
            self._warned = True
            advice = f'nothing more is sent until you acknowledge this message: {{"ack": {self._seq + 1}}}'
            self._send([*self._session.books.condemn(_UNACKNOWLEDGED), notice(advice)], b"{}")

    def _acknowledge(self, now_ns: int) -> None:
        """What is held goes in the very next message, so the relay's window bounds it."""
        self._ask([kinds.ACK, self._relay_seq, now_ns, _AWAY_NS])

    def _flush(self, now_ns: int) -> None:
        session = self._session
        events, session.events = session.events, []
        events += session.books.take(now_ns, behind=self._behind)
        self._send(events, session.take_resume())
        self._sent_ns, self._ready_ns, self._held, self._warned = now_ns, None, False, False

    def _send(self, events: list[bytes], resume: bytes) -> None:
        self._seq += 1
        self._ends.to_client(b'{"seq":%d,"events":[%b],"resume":%b}' % (self._seq, b",".join(events), resume))
