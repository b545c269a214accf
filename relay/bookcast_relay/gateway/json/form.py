"""The JSON form, which docs/gateway.md describes.

A script has no clock with which to tell how long a message waited for it. So none waits: the next is written only when
the last has been acknowledged, from what is true at that moment.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Final

import msgspec

from bookcast_core.freshness import MS, SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import CloseRecord
from bookcast_core.protocol.replies import DataHeader
from bookcast_core.protocol.requests import Ack
from bookcast_core.protocol.wire import BEHIND, VERSION, Malformed, convert, pack, unpack_one
from bookcast_relay.gateway.forms import FormEndpoints
from bookcast_relay.gateway.json import request_parser
from bookcast_relay.gateway.json.books import STALE_NS
from bookcast_relay.gateway.json.session import Ask, JsonSession
from bookcast_relay.gateway.json.steps import Steps
from bookcast_relay.gateway.json.translation import Translator, encode, notice

_HEARTBEAT_NS: Final = 250 * MS
_GATHER_NS: Final = 200 * MS  # A script that is ready may be kept waiting this long for the rest of a catch-up.
_SILENCE_NS_MAX: Final = 400 * MS
_AWAY_NS: Final = 1 << 59  # Claiming to have been away keeps the relay from taking a slow script for a slow link.
_UNACKNOWLEDGED: Final = "client: it has not acknowledged the last message, so it has been sent nothing newer"
_TRANSLATING: Final = "gateway: it is still putting a large message into JSON for this session"


class JsonForm:
    """Requests, the relay's messages and writing to the script are jobs, which are done in order and in steps."""

    def __init__(self, ends: FormEndpoints, translator: Translator, wall_clock: Callable[[], int]) -> None:
        self._ends = ends
        self._ask: Ask = lambda record: ends.to_relay(pack(record))
        self._session = JsonSession(translator, self._ask, wall_clock)
        self._jobs: deque[Steps] = deque()
        self._now_ns = 0  # This is the time of the step that is being taken.
        self._greeted = False
        self._seq = 0  # This numbers the last message to the script.
        self._sent_ns = 0
        self._ready_ns: int | None = 0  # This is when the script acknowledged that message, or None until it does.
        self._writing = False  # The next message is being put together.
        self._warned = False
        self._relay_seq = 0
        self._held = False  # The relay has sent something that the script has not been sent.
        self._held_ns: int | None = None  # Data for the script has waited since then, here or in the relay.
        self._behind = False  # The relay has more to send.

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def work(self, now_ns: int) -> None:
        self._now_ns, jobs = now_ns, self._jobs
        try:
            for _ in jobs[0] if jobs else ():
                return
        except Exception:
            jobs.clear()  # Later jobs could build on a message that was only half applied.
            raise
        if jobs:
            jobs.popleft()

    def restates(self, frame: bytes) -> bool:
        return b'"resume"' in frame or b'"subscribe"' in frame

    def greet(self, frame: bytes, now_ns: int) -> str | None:
        request, self._sent_ns = request_parser.parse(frame), now_ns
        self._ask([kinds.HELLO, VERSION, now_ns, {"name": request.name, "sdk": "json", "heartbeat_ns": _HEARTBEAT_NS}])
        return request.token

    def on_frame(self, frame: bytes, now_ns: int) -> None:
        if (seq := request_parser.bare_ack(frame)) is None:
            request = request_parser.parse(frame)
            if self._greeted and (request.token is not None or request.name is not None):
                raise Malformed('"token" and "name" belong in the first request only')
            self._greeted, seq = True, request.ack
            self._start(self._session.request(request), now_ns)
        if seq is not None:
            self._on_ack(seq, now_ns)

    def on_message(self, parts: Sequence[bytes], now_ns: int) -> None:
        self._start(self._receive(convert(unpack_one(parts[0]), DataHeader), parts[1:], now_ns), now_ns)

    def on_close(self, record: bytes) -> None:
        self._jobs.clear()
        self._start(self._say_goodbye(convert(unpack_one(record), CloseRecord)), self._now_ns)

    def tick(self, now_ns: int) -> None:
        self._session.ask_again()
        silent_ns = now_ns - self._sent_ns
        if self._writing:
            return
        if self._ready_ns is None and not self._warned and silent_ns > STALE_NS:
            self._warned = self._writing = True
            self._jobs.appendleft(self._warn())
            self.work(now_ns)
        elif self._ready_ns is not None and self._jobs and silent_ns > _SILENCE_NS_MAX:
            self._writing = True
            self._jobs.appendleft(self._keep_alive())
            self.work(now_ns)

    def _start(self, job: Steps, now_ns: int) -> None:
        self._jobs.append(job)
        if len(self._jobs) == 1:
            self.work(now_ns)

    def _on_ack(self, seq: int, now_ns: int) -> None:
        if not 0 < seq <= self._seq:
            raise Malformed(f'"ack" must be the "seq" of a message, and the last sent was {self._seq}')
        if seq == self._seq and self._ready_ns is None:
            self._acknowledge(now_ns)
            self._ready_ns = now_ns
            if self._held and not self._behind:
                self._start(self._flush(), now_ns)

    def _receive(self, header: DataHeader, chunks: Sequence[bytes], arrived_ns: int) -> Steps:
        if self._held_ns is None and (chunks or header.flags & BEHIND):
            self._held_ns = arrived_ns
        if chunks:
            yield from self._session.receive(chunks)
        for number, source in self._session.books.sources.items():
            if proof := header.proof(number, header.sent_ns):
                proved_ns, quiet_ns = proof
                source.proved_ns = max(source.proved_ns, proved_ns)
                source.heard_ns = max(source.heard_ns, proved_ns - quiet_ns)
        self._relay_seq, self._held, self._behind = header.seq, True, bool(header.flags & BEHIND)
        if self._ready_ns is not None and self._behind and self._now_ns - self._ready_ns < _GATHER_NS:
            self._acknowledge(self._now_ns)
        else:
            yield from self._flush()

    def _acknowledge(self, now_ns: int) -> None:
        """Acknowledges to the relay. All that is held goes in the script's next message, so the window bounds it.

        The script has yet to read it, though, so the relay is told how long it has waited.
        """
        unread_ns = 0 if self._held_ns is None else max(now_ns - self._held_ns, 1)
        self._ask(Ack(self._relay_seq, now_ns, _AWAY_NS, None, unread_ns))

    def _flush(self) -> Steps:
        if self._ready_ns is None or not self._held:
            return
        session, resume, self._writing = self._session, list[bytes](), True
        waiting, session.events, events = session.events, [], list[bytes]()
        yield from session.resume.take_changes(resume)
        if waiting:
            yield from session.books.write(waiting, events, self._now_ns, behind=self._behind)
        yield from session.books.take(events, lambda: self._now_ns, behind=self._behind)
        self._held, self._held_ns = session.books.has_more, None
        self._send_and_wait(events, resume)

    def _keep_alive(self) -> Steps:
        """A long job must not look like silence, nor leave the script with old books that it takes for current."""
        books, events = self._session.books, list[bytes]()
        if self._now_ns - books.proved_ns > STALE_NS:
            yield from books.condemn(events, _TRANSLATING)
        self._send_and_wait(events, [])

    def _warn(self) -> Steps:
        events: list[bytes] = []
        yield from self._session.books.condemn(events, _UNACKNOWLEDGED)
        advice = f'nothing more is sent until you acknowledge this message: {{"ack": {self._seq + 1}}}'
        self._send([*events, notice(advice)], [])
        self._ready_ns = None

    def _say_goodbye(self, goodbye: CloseRecord) -> Steps:
        events: list[bytes] = []
        yield from self._session.books.condemn(events, f"gateway: closed ({goodbye.reason}): {goodbye.detail}")
        events.append(encode({"type": "closed", **msgspec.structs.asdict(goodbye)}))
        self._send(events, [])
        yield from self._session.clear()

    def _send_and_wait(self, events: list[bytes], resume: list[bytes]) -> None:
        self._send(events, resume)
        self._sent_ns, self._ready_ns, self._warned = self._now_ns, None, False

    def _send(self, events: list[bytes], resume: list[bytes]) -> None:
        self._seq, self._writing = self._seq + 1, False
        ages = {
            source.name: None if source.heard_ns == NEVER else (self._now_ns - source.heard_ns) // MS * MS / SECOND
            for source in self._session.books.sources.values()
        }
        pieces = events or [b""]  # The envelope joins the first and last pieces, so the rest are copied only once.
        pieces[0] = b'{"seq":%d,"events":[%b' % (self._seq, pieces[0])
        pieces[-1] += b'],"ages":%b,"resume":{%b}}' % (encode(ages), b",".join(resume))
        self._ends.to_client(b",".join(pieces))
