"""One session at a time, with any of the relays: hello, acknowledgements, silence, and trying again."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, Final, Protocol

from bookcast._events import Refused
from bookcast._mailbox import Mailbox
from bookcast_core import __version__, kinds
from bookcast_core.address import Address
from bookcast_core.freshness import MS, SECOND, check_time
from bookcast_core.ports import Link, Network
from bookcast_core.wire import (
    BAD_RECORD,
    BEHIND,
    CATCH_UP,
    NO_REPLY,
    PAGE_BYTES,
    VERSION,
    CloseReason,
    Malformed,
    Record,
    pack,
    unpack,
)

_ACK_NS: Final = 75 * MS
_SILENCE_NS: Final = 1500 * MS
_SILENCE_NS_MAX: Final = 60 * SECOND
_GREETING_NS: Final = 750 * MS
_BACKOFF_NS: Final = 50 * MS
_BACKOFF_NS_MAX: Final = SECOND
_STEADY_NS: Final = 2 * SECOND
_MESSAGES_PER_READ: Final = 4096
_REQUEST_BYTES: Final = 60 << 10
_HANDSHAKE_TRIES: Final = 4  # a relay that dies in mid-handshake looks like one that refuses
_INCURABLE: Final = (
    CloseReason.UNAUTHORIZED,
    CloseReason.VERSION_MISMATCH,
    CloseReason.WRONG_ROLE,
    CloseReason.LIMIT_EXCEEDED,
)
_REASONS: Final = {reason.value: reason for reason in CloseReason}


class Owner(Protocol):
    def restate(self, now_ns: int) -> Iterable[Record]:
        """All that a relay needs to carry on where the last left off."""
        ...

    def on_data(self, records: list[Record], sent_ns: int, ages: list[Any]) -> None: ...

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
        self.addresses = rng.sample(addresses, len(addresses))  # so that a crowd spreads itself
        self.number = 0  # of attempts so far
        self.established = False
        self.behind = False  # the relay has more for us than it has sent
        self.timed = False  # some subscription has had an interval
        self.sent_ns = 0  # of the newest message, at the earliest
        self.heard_ns = 0
        self.problem: str | None = None
        self.refusal: Refused | None = None
        self._network = network
        self._mailbox = mailbox
        self._owner = owner
        self._random = rng
        self._introduction = {"name": name, "sdk": f"python {__version__}", "heartbeat_ns": mailbox.max_age_ns * 3 // 8}
        self._silence_ns = max(_SILENCE_NS, mailbox.max_age_ns * 3 // 4)
        self._link: Link | None = None
        self._seq = self._acked_seq = self._unacked_bytes = 0
        self._acked_ns = self._opened_ns = self._deadline_ns = 0
        self._failures = self._silences = 0
        self._forgiven = False
        self._not_before_ns: dict[Address, int] = {}
        self._refusals: dict[Address, str] = {}
        self._handshakes: dict[Address, int] = {}  # failed in a row
        self._timing: tuple[int, int, bool] | None = None
        self._reported: dict[Address, str] = {}

    @property
    def address(self) -> Address:
        return self.addresses[0]

    def send(self, records: Iterable[Record]) -> None:
        """Dropped if there is no connection: `restate` makes up for it."""
        parts, size = [], 0
        for record in records if self._link else ():
            parts.append(pack(record))
            size += len(parts[-1])
            if size > _REQUEST_BYTES and self._link:
                self._link.send(b"".join(parts))
                parts, size = [], 0
        if parts and self._link:
            self._link.send(b"".join(parts))

    def step(self, away_ns: int) -> int:
        """Read, acknowledge and reconnect. Returns when to be called again."""
        clock, link = self._network.now_ns, self._link
        if link:
            for message in link.receive(_MESSAGES_PER_READ):
                if self._link is link:
                    self._on_message(message, clock())
        now_ns = clock()
        if self._link and self._link.failure:
            self._on_failure(self._link.failure, self._link.refused, now_ns)
        elif self._link and now_ns >= self._deadline_ns:
            self._on_deadline(away_ns, now_ns)
        if self._link is None and now_ns >= self._deadline_ns:
            self._dial(now_ns)
        if self._link is None or self._seq == self._acked_seq:
            return self._deadline_ns
        if self.behind or self._unacked_bytes >= PAGE_BYTES or now_ns - self._acked_ns >= _ACK_NS:
            self.send([[kinds.ACK, self._seq, now_ns, away_ns, self._timing]])
            self._timing = None
            self._acked_seq, self._acked_ns, self._unacked_bytes = self._seq, now_ns, 0
            return self._deadline_ns
        return self._acked_ns + _ACK_NS

    def _note_age(self, age_ns: int, conflated: bool) -> None:
        """How old a message's newest data was when it was read. It goes to the relay, for its operators."""
        _, worst_ns, was_conflated = self._timing or (0, 0, False)
        self._timing = age_ns, age_ns if age_ns > worst_ns else worst_ns, conflated or was_conflated

    def move_to(self, address: Address, cause: str) -> None:
        self._lose("moved", CloseReason.CLIENT_CLOSED, cause, self._network.now_ns())
        self.addresses.sort(key=lambda each: each != address)
        self._deadline_ns = 0

    def close(self) -> None:
        if self._link:
            self.send([[kinds.CLOSE, CloseReason.CLIENT_CLOSED.value, "", 0]])
            self._link.close()
        self._link, self.established, self.behind = None, False, False

    def _dial(self, now_ns: int) -> None:
        self._link = self._network.dial(self.address)
        self.number += 1
        self._seq = self._acked_seq = self._unacked_bytes = self._acked_ns = 0
        self._opened_ns = now_ns
        first_round = self._failures < len(self.addresses) - 1  # another relay is worth trying sooner
        self._deadline_ns = now_ns + (_GREETING_NS if first_round else self._patience_ns())
        self._forgiven = False
        self.send([[kinds.HELLO, VERSION, now_ns, self._introduction], *self._owner.restate(now_ns)])

    def _patience_ns(self) -> int:
        """A slow link may be in the middle of one large snapshot, so each silence in a row is given longer."""
        if not self._silences:
            return self._silence_ns
        return max(self._silence_ns, min(self._silence_ns << min(self._silences, 8), _SILENCE_NS_MAX))

    def _on_deadline(self, away_ns: int, now_ns: int) -> None:
        if away_ns > _ACK_NS and not self._forgiven:
            # If the whole process was stopped, its sockets have yet to be read.
            self._forgiven, self._deadline_ns = True, now_ns + _ACK_NS
            return
        self._silences += self.established
        self._lose("silence", CloseReason.SILENT, "is silent", now_ns)

    def _on_message(self, message: bytes, now_ns: int) -> None:
        try:
            records = unpack(message)
            match records.pop(0):
                case [kinds.DATA, seq, flags, sent_ns, ages, *_] if seq == self._seq + 1 and type(ages) is list:
                    self._on_data(records, flags, sent_ns, ages, now_ns)
                    self._unacked_bytes += len(message)
                case [kinds.DATA, int(seq), *_] if seq <= self._seq:
                    pass
                case [kinds.DATA, int(seq), *_] if seq > self._seq + 1:
                    cause = f"skipped session messages {self._seq + 1} to {seq - 1}"
                    self._lose("session_gap", CloseReason.PROTOCOL_ERROR, cause, now_ns)
                case [kinds.CLOSE, str(word), str(detail), int(retry_ms), *_]:
                    self._on_close(word, detail, retry_ms, now_ns)
                case [int(kind), *_] if kind not in (kinds.DATA, kinds.CLOSE):
                    pass
                case _:
                    raise Malformed("a message has the wrong header")
        except BAD_RECORD as error:
            self._lose("malformed", CloseReason.PROTOCOL_ERROR, f"sent a malformed message: {error}", now_ns)

    def _on_data(self, records: list[Record], flags: int, sent_ns: int, ages: list[Any], now_ns: int) -> None:
        behind = bool(flags & BEHIND)  # first, as it proves that `flags` is an integer
        if not self.established:
            self._establish()
        self.sent_ns = sent_ns if check_time(sent_ns) < now_ns else now_ns
        self.heard_ns = now_ns
        self._owner.on_data(records, self.sent_ns, ages)
        if records and records[-1][0] < kinds.FIRST_UNSEQUENCED and any(ages):
            self._note_age(now_ns - self.sent_ns + min(filter(None, ages)), bool(flags & CATCH_UP) or self.timed)
        if flags & NO_REPLY and self._acked_seq == self._seq:
            self._acked_seq += 1
        self._seq, self.behind, self._forgiven = self._seq + 1, behind, False
        if now_ns - self._opened_ns > _STEADY_NS and not behind:
            self._failures = self._silences = 0
        self._deadline_ns = now_ns + self._patience_ns()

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
        """One relay may just be set up wrongly, so it takes all of them, unless the fault is plainly ours."""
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

    def _lose(self, kind: str, reason: CloseReason | None, cause: str, now_ns: int) -> None:
        address, established = self.address, self.established
        self.problem = f"relay {address} {cause}"
        if self._reported.get(address) != self.problem:
            self._reported[address] = self.problem
            self._mailbox.notify(kind if established else "unreachable", self.problem, reason=reason)
        self.close()
        self._owner.on_lost(self.problem, silent=reason is CloseReason.SILENT)
        self.addresses.append(self.addresses.pop(0))
        self.addresses.sort(key=lambda each: max(self._not_before_ns.get(each, 0), now_ns))
        rounds = min(self._failures // len(self.addresses), 10)
        self._failures += 1
        wait_ns = int(self._random.random() * min(_BACKOFF_NS << rounds, _BACKOFF_NS_MAX))
        self._deadline_ns = max(now_ns + wait_ns, self._not_before_ns.get(self.address, 0))
