"""One instrument's state, and a copy of it kept in step by records."""

from typing import Any, Final, Literal

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.levels import Levels
from bookcast_core.book.numbers import Scale, check_exponent, check_number
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import SEQ_MAX, Malformed, Record, pack, unpack_flat

State = Literal["live", "partial", "stale"]
LIVE: Final = "live"
PARTIAL: Final = "partial"
STALE: Final = "stale"

NO_SNAPSHOT_YET: Final = "handler: waiting for the venue's snapshot"
REMOVED: Final = "the symbol was removed"  # stale by the operator's wish, and so no fault

LEVELS_MAX: Final = 250_000  # in one book, enforced at its source: every hop takes a snapshot in one step

_SHORT_RUN_LEVELS: Final = 6
_APPLY: Final = Verdict.APPLY  # looking up a member of an enumeration is slow, and this is done for every record


class BookState:
    """Levels, and `fields`: state, reason, phase, last price and volume."""

    __slots__ = (
        "_encoded",
        "barrier_seq",
        "fields",
        "id",
        "levels",
        "scale",
        "seq",
        "status_seq",
        "ts_event",
        "ts_recv",
    )

    def __init__(self, instrument_id: int) -> None:
        self.id = instrument_id
        self.seq = 0
        self.ts_event = 0
        self.ts_recv = 0
        self.scale = Scale()
        self.levels = Levels()
        self.fields: dict[str, Any] = {"state": STALE, "reason": NO_SNAPSHOT_YET}
        self.barrier_seq = 0  # no delta may be merged across this
        self.status_seq = 0  # the last change that cannot wait for an interval
        self._encoded: dict[int | None, tuple[int, bytes]] = {}

    def snapshot(self, depth: int | None = None) -> bytes:
        """The whole book, or a view of its top. Encoded once however many ask."""
        seq, data = self._encoded.get(depth, (-1, b""))
        if seq != self.seq:
            kind = kinds.VIEW if depth else kinds.SNAPSHOT
            keys, sizes = self.levels.columns(depth)
            data = pack([kind, self.id, self.seq, 1, self.ts_event, self.ts_recv, keys, sizes, self.fields, self.scale])
            self._encoded[depth] = self.seq, data
        return data

    def digest_record(self) -> bytes:
        return pack([kinds.DIGEST, self.id, self.seq, self.levels.digest()])


class OutOfStep(Exception):
    """The copy can no longer be trusted, and has left the stream until a snapshot joins it again."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Replica(BookState):
    """Applies state records in sequence and checks digests. Raises `OutOfStep` when either fails."""

    __slots__ = ("_joiner",)

    def __init__(self, instrument_id: int) -> None:
        super().__init__(instrument_id)
        self._joiner: Joiner[Record] = Joiner(0)  # it holds nothing: a follower keeps what comes during a fetch

    @property
    def is_joined(self) -> bool:
        return self._joiner.seq is not None

    def resume_at(self, seq: int) -> None:
        """For a caller that has made the book right as of that sequence, by some other way than a snapshot."""
        self._joiner.resume_at(seq)
        self.seq = seq

    def leave(self) -> None:
        """Take no more updates until a snapshot joins, which must be no older than this book."""
        self._joiner.leave()

    def restart(self) -> None:
        """Take no more updates until a snapshot joins, which may have any sequence."""
        self._joiner.restart()

    def apply(self, record: Record) -> bool:
        """True if the record moved the book on."""
        seq = record[2]
        after = seq - record[3]
        if not (type(seq) is int and 0 <= after < seq < SEQ_MAX):
            raise Malformed("a state record's sequence is out of range")
        verdict = self._joiner.offer(after, seq, record)
        if verdict is not _APPLY:
            if verdict is Verdict.GAP:
                raise OutOfStep("instrument_gap", f"updates {self.seq + 1} to {after} are missing")
            return False
        self._fold(record)
        return True

    def join(self, snapshot: Record) -> bool:
        """Rebuild from a snapshot. False if it is too old."""
        if not (type(snapshot[2]) is int and 0 <= snapshot[2] < SEQ_MAX):
            raise Malformed("a snapshot's sequence is out of range")
        if self._joiner.join(snapshot[2]) is None:
            return False
        self._fold(snapshot)
        return True

    def verify(self, record: Record) -> bool:
        """Check a DIGEST record. False if it is for another sequence, and so says nothing."""
        if record[2] != self._joiner.seq:
            return False
        if record[3] != self.levels.digest():
            self._joiner.leave()
            raise OutOfStep("digest_mismatch", f"the digest at sequence {self.seq} does not match")
        return True

    def _fold(self, record: Record) -> None:
        """A bad record may be left half applied."""
        if record[0] <= kinds.VIEW:
            ts_event, ts_recv, keys, sizes = record[4], record[5], record[6], record[7]
            count = len(keys)
            if count != len(sizes) or not (type(ts_event) is type(ts_recv) is int):
                raise Malformed("a state record needs integer times, and columns of one length")
            if record[0]:
                self._fold_fields(record)
            pending = self.levels.pending
            # `| 0` and the sum both prove that every element is an integer. Each is the faster at its lengths.
            if count <= _SHORT_RUN_LEVELS:
                index = 0
                for key in keys:
                    pending[key | 0] = sizes[index] | 0
                    index += 1  # noqa: SIM113 (enumerate costs more than it saves here)
            elif type(sum(keys, sum(sizes))) is not int:
                raise Malformed("a state record's columns must be integers")
            elif record[0] == kinds.SNAPSHOT:
                self.levels.load(keys, sizes)
            else:
                pending.update(zip(keys, sizes))
            self.ts_event, self.ts_recv = ts_event, ts_recv
        self.seq = record[2]

    def _fold_fields(self, record: Record) -> None:
        fields = check_fields(record[8])
        if record[0] == kinds.DELTA:
            self.fields = self.fields | fields
        else:
            price_exponent, size_exponent, origin = record[9][:3]
            if type(origin) is not int or "state" not in fields:
                raise Malformed("a snapshot needs an integer origin and a state")
            self.scale = Scale(check_exponent(price_exponent), check_exponent(size_exponent), origin)
            self.levels = Levels()
            self.fields = fields
            self.barrier_seq = record[2]
            self._encoded.clear()
        if "state" in fields or "phase" in fields:
            self.status_seq = record[2]


def check_fields(fields: object) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise Malformed("a state record's fields must be a map")
    for name, value in fields.items():
        if name in ("last", "volume"):
            check_number(value)
        elif name in ("state", "reason", "phase") and not isinstance(value, str | None):
            raise Malformed(f"field {name!r} must be text")
    return fields


def updates_of(run: Record) -> list[Record]:
    """A run as runs of one update each."""
    kind, instrument_id, seq, count, ts_event, ts_recv, keys, sizes = run[:8]
    if count == 1:
        return [run]
    if type(count) is not int:
        raise Malformed("a run's count must be an integer")
    steps = unpack_flat(run[8], 3 * count)
    seq, ts_event, ts_recv = seq - count, ts_event - sum(steps[1::3]), ts_recv - sum(steps[2::3])
    if sum(steps[0::3]) != len(keys):
        raise Malformed("a run's steps do not match its keys")
    updates: list[Record] = []
    end, each = 0, iter(steps)
    for length, event_step, recv_step in zip(each, each, each):
        start, end, seq = end, end + length, seq + 1
        ts_event, ts_recv = ts_event + event_step, ts_recv + recv_step
        updates.append([kind, instrument_id, seq, 1, ts_event, ts_recv, keys[start:end], sizes[start:end]])
    return updates
