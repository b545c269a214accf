"""One session at a time, with any of the relays: hello, reading, silence, and trying again."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Final, Protocol

from bookcast._connection.errors import BadMessage, parsed
from bookcast._connection.requests import ACK_NS, Request
from bookcast._connection.session import RECORDS_PER_PART, Session, parts_of
from bookcast._events import Refused
from bookcast._mailbox import Mailbox
from bookcast_core import __version__
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import CloseRecord, EventRecord, Record, Run, StateRecord, Unreadable
from bookcast_core.protocol.replies import REPLIES, DataHeader
from bookcast_core.protocol.wire import BEHIND, CATCH_UP, NO_REPLY, VERSION, CloseReason, close_record, unpack
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Network

_MESSAGES_PER_READ: Final = 4096
_SILENCE_NS: Final = 1500 * MS
_SILENCE_NS_MAX: Final = 60 * SECOND
_GREETING_NS: Final = 750 * MS
_BACKOFF_NS: Final = 50 * MS
_BACKOFF_NS_MAX: Final = SECOND
_STEADY_NS: Final = 2 * SECOND
_HANDSHAKE_TRIES: Final = 4  # a relay that dies in mid-handshake looks like one that refuses
_INCURABLE: Final = (
    CloseReason.UNAUTHORIZED,
    CloseReason.VERSION_MISMATCH,
    CloseReason.WRONG_ROLE,
    CloseReason.LIMIT_EXCEEDED,
)
_DATA_TYPES: Final = (Run, StateRecord, EventRecord)
_REASONS: Final = {reason.value: reason for reason in CloseReason}


class Owner(Protocol):
    def restate(self, address: Address) -> Iterator[Request]:
        """The cursors by which a relay carries on where the last left off. All subscriptions become changes."""
        ...

    def changes(self) -> Iterator[Request]:
        """The changes of subscription since the last call."""
        ...

    def unread_ns(self, now_ns: int) -> int: ...

    def on_records(self, records: list[Record], *, first: bool) -> None: ...

    def on_proof(self, header: DataHeader, sent_ns: int) -> None: ...

    def on_lost(self, cause: str, *, silent: bool) -> None: ...


class Connection:
    def __init__(
        self,
        network: Network,
        addresses: Sequence[Address],
        name: str,
        mailbox: Mailbox,
        owner: Owner,
        rng: random.Random,
    ) -> None:
        self.addresses = rng.sample(addresses, len(addresses))  # The order is random, so that a crowd spreads itself.
        self.number = 0  # How many attempts there have been.
        self.established = False
        self.behind = False  # the relay has more for us than it has sent
        self.busy = False  # the last step ran out of time
        self.timed = False  # some subscription has had an interval
        self.sent_ns = 0  # The earliest that the newest message can have been sent.
        self.heard_ns = 0
        self.problem: str | None = None
        self.refusal: Refused | None = None
        self._network = network
        self._mailbox = mailbox
        self._owner = owner
        self._random = rng
        self._introduction = {"name": name, "sdk": f"python {__version__}", "heartbeat_ns": mailbox.max_age_ns * 3 // 8}
        self._silence_ns = max(_SILENCE_NS, mailbox.max_age_ns * 3 // 4)
        self._session: Session | None = None
        self._opened_ns = self._deadline_ns = 0
        self._failures = self._silences = 0
        self._forgiven = False
        self._not_before_ns: dict[Address, int] = {}
        self._refusals: dict[Address, str] = {}
        self._handshakes: dict[Address, int] = {}  # How many have failed in a row, for each relay.
        self._reported: dict[Address, str] = {}

    @property
    def address(self) -> Address:
        return self.addresses[0]

    def send(self, record: Request) -> None:
        """Queues a request for the next `flush`. With no connection it is dropped, and `restate` makes up for it."""
        if self._session:
            self._session.requests.queued.append(record)

    def flush(self, out_of_time: Callable[[], bool], *, changed: bool) -> None:
        """`changed` is whether the owner has changes of subscription."""
        if self._session and not self._session.requests.flush(out_of_time, changed=changed):
            self.busy = True

    def step(self, away_ns: int, out_of_time: Callable[[], bool]) -> int:
        """Read, acknowledge and reconnect. Returns when to be called again."""
        self.busy = self._session is not None and not self._read(self._session, away_ns, out_of_time)
        now_ns = self._network.now_ns()
        if self._session and not self.busy:
            if failure := self._session.link.failure:
                self._on_failure(failure, self._session.link.refused, now_ns)
            elif now_ns >= self._deadline_ns:
                self._on_deadline(away_ns, now_ns)
        if self._session is None and now_ns >= self._deadline_ns:
            self._dial(now_ns)
        ack_ns = self.acknowledge(now_ns, away_ns)
        return ack_ns if ack_ns < self._deadline_ns else self._deadline_ns

    def acknowledge(self, now_ns: int, away_ns: int) -> int:
        if not (self._session and self.established):
            return FAR_FUTURE
        return self._session.acks.step(now_ns, away_ns, self._owner.unread_ns(now_ns), urgent=self.behind)

    def move_to(self, address: Address, cause: str) -> None:
        self._lose("moved", CloseReason.CLIENT_CLOSED, cause, self._network.now_ns())
        self.addresses.sort(key=lambda each: each != address)
        self._deadline_ns = 0

    def restart(self, cause: str) -> None:
        """Ends the session for a reason of the client's own, and so calls the same relay again at once."""
        if self.established:
            self._leave("disconnected", CloseReason.CLIENT_CLOSED, cause)
        else:
            self.close()
            self._owner.on_lost(self.problem or f"relay {self.address} {cause}", silent=False)
        self._deadline_ns = 0

    def close(self) -> None:
        session = self._session
        self._session, self.established, self.behind, self.busy = None, False, False, False
        if session and session.requests.begun:
            session.link.send(close_record(CloseReason.CLIENT_CLOSED, ""))
        if session:
            session.link.close()

    def _dial(self, now_ns: int) -> None:
        opening = chain([[kinds.HELLO, VERSION, now_ns, self._introduction]], self._owner.restate(self.address))
        self._session = Session(self._network.dial(self.address), opening, self._owner.changes)
        self.number += 1
        self._opened_ns = now_ns
        first_round = self._failures < len(self.addresses) - 1  # another relay is worth trying sooner
        self._deadline_ns = now_ns + (_GREETING_NS if first_round else self._silence_allowed_ns())
        self._forgiven = False

    def _silence_allowed_ns(self) -> int:
        """A slow link may be in the middle of one large snapshot, so each silence in a row is given longer."""
        if not self._silences:
            return self._silence_ns
        return max(self._silence_ns, min(self._silence_ns << min(self._silences, 8), _SILENCE_NS_MAX))

    def _on_deadline(self, away_ns: int, now_ns: int) -> None:
        if away_ns > ACK_NS and not self._forgiven:
            # If the whole process was stopped, its sockets have yet to be read.
            self._forgiven, self._deadline_ns = True, now_ns + ACK_NS
            return
        self._silences += self.established
        self._lose("silence", CloseReason.SILENT, "is silent", now_ns)

    def _read(self, session: Session, away_ns: int, out_of_time: Callable[[], bool]) -> bool:
        """False if time ran out first."""
        if not session.unread:
            session.unread += session.link.receive(_MESSAGES_PER_READ)
        while self._session is session and (session.reading or session.unread):
            try:
                if session.reading is None:
                    self._on_message(session, session.unread.popleft(), away_ns)
                elif not next(session.reading, False):
                    session.reading = None
            except BadMessage as error:
                cause = f"sent a malformed message: {error}"
                self._lose("malformed", CloseReason.PROTOCOL_ERROR, cause, self._network.now_ns())
            if self._session is session and (session.reading or session.unread) and out_of_time():
                return False
        return True

    def _on_message(self, session: Session, message: bytes, away_ns: int) -> None:
        now_ns, values, expected = self._network.now_ns(), parsed(unpack, message), session.acks.seq + 1
        header = REPLIES.read_leniently(values.pop(0) if values else None)
        if isinstance(header, DataHeader) and header.seq == expected:
            if not self.established:
                self._establish()
            session.requests.unanswered = 0
            self.sent_ns = sent_ns = header.sent_ns if header.sent_ns < now_ns else now_ns
            self.heard_ns, left_ns = now_ns, now_ns - away_ns
            self._mailbox.stamp(sent_ns if sent_ns > left_ns else left_ns)
            if len(values) > RECORDS_PER_PART:
                session.reading = self._read_in_parts(session, header, values, len(message))
            else:
                self._owner.on_records(records := REPLIES.read_all(values), first=True)
                self._finish_message(session, header, records, len(message))
        elif isinstance(header, DataHeader) and header.seq > expected:
            cause = f"skipped session messages {expected} to {header.seq - 1}"
            self._lose("session_gap", CloseReason.PROTOCOL_ERROR, cause, now_ns)
        elif isinstance(header, CloseRecord):
            self._on_close(header.reason, header.detail, header.retry_ms, now_ns)
        elif isinstance(header, Unreadable):
            raise BadMessage(f"a message has the wrong header: {header.problem}")

    def _read_in_parts(self, session: Session, header: DataHeader, values: list[object], size: int) -> Iterator[bool]:
        for number, part in enumerate(parts_of(values)):
            self._owner.on_records(part, first=not number)
            yield True
        self._finish_message(session, header, part, size)

    def _finish_message(self, session: Session, header: DataHeader, last_part: list[Record], size: int) -> None:
        flags, now_ns = header.flags, self.heard_ns
        self._owner.on_proof(header, self.sent_ns)
        if last_part and any(header.ages) and isinstance(last_part[-1], _DATA_TYPES):
            age_ns = min(filter(None, header.ages))
            session.acks.note_age(now_ns - self.sent_ns + age_ns, flags & CATCH_UP != 0 or self.timed)
        session.acks.count(size, excused=bool(flags & NO_REPLY))
        self.behind, self._forgiven = bool(flags & BEHIND), False
        if now_ns - self._opened_ns > _STEADY_NS and not self.behind:
            self._failures = self._silences = 0
        self._deadline_ns = now_ns + self._silence_allowed_ns()

    def _establish(self) -> None:
        self.established, self.problem = True, None
        self._refusals.pop(self.address, None)
        self._handshakes.pop(self.address, None)
        self._reported.clear()
        self._mailbox.notify("connected", f"connected to relay {self.address}")

    def _on_failure(self, failure: str, refused: bool, now_ns: int) -> None:
        tries = self._handshakes[self.address] = self._handshakes.get(self.address, 0) + 1 if refused else 0
        if tries >= _HANDSHAKE_TRIES:
            self._refuse(CloseReason.UNAUTHORIZED, f"relay {self.address} {failure}")
        self._lose("disconnected", CloseReason.UNAUTHORIZED if refused else CloseReason.DISCONNECTED, failure, now_ns)

    def _refuse(self, reason: CloseReason, message: str) -> None:
        """One relay may just be set up wrongly, so the client gives up only if all refuse, or it is at fault."""
        self._refusals[self.address] = message
        if reason is CloseReason.LIMIT_EXCEEDED or len(self._refusals) == len(self.addresses):
            self.refusal = Refused("; ".join(self._refusals.values()), reason)

    def _on_close(self, word: str, detail: str, retry_ms: int, now_ns: int) -> None:
        address, reason = self.address, _REASONS.get(word)
        if reason is not None and reason in _INCURABLE:
            self._refuse(reason, f"{address}: {detail}")
            retry_ms = 1000
        retry_ns = min(max(retry_ms, 0), 60_000) * MS
        self._not_before_ns[address] = now_ns + int(retry_ns * self._random.uniform(1, 2))
        verb = "closed the session" if self.established else "refused the session"
        self._lose("disconnected", reason, f"{verb} ({word}): {detail}", now_ns)

    def _leave(self, kind: str, reason: CloseReason | None, cause: str) -> None:
        address = self.address
        self.problem = f"relay {address} {cause}"
        if self._reported.get(address) != self.problem:
            self._mailbox.notify(kind if self.established else "unreachable", self.problem, reason=reason)
            self._reported[address] = self.problem
        self.close()
        self._owner.on_lost(self.problem, silent=reason is CloseReason.SILENT)

    def _lose(self, kind: str, reason: CloseReason | None, cause: str, now_ns: int) -> None:
        self._leave(kind, reason, cause)
        self.addresses = self.addresses[1:] + self.addresses[:1]
        self.addresses.sort(key=lambda each: max(self._not_before_ns.get(each, 0), now_ns))
        rounds = min(self._failures // len(self.addresses), 10)
        self._failures += 1
        wait_ns = int(self._random.random() * min(_BACKOFF_NS << rounds, _BACKOFF_NS_MAX))
        self._deadline_ns = max(now_ns + wait_ns, self._not_before_ns.get(self.address, 0))
