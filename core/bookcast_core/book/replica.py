"""One instrument's state, and a copy of it kept in step by records."""

from dataclasses import dataclass, field
from typing import Any, Final, Literal

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.levels import Levels
from bookcast_core.book.numbers import Scale
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Delta, Digest, FieldsRecord, Run, SnapshotRecord, StateRecord, ViewRecord
from bookcast_core.protocol.wire import pack

State = Literal["live", "partial", "stale"]
LIVE: Final = "live"
PARTIAL: Final = "partial"
STALE: Final = "stale"

NO_SNAPSHOT_YET: Final = "handler: waiting for the venue's snapshot"
REMOVED: Final = "the symbol was removed"  # The operator made the book stale, so it is not a fault.

LEVELS_MAX: Final = 250_000  # The source limits a book to this, as every hop takes in a snapshot in one step.

_SHORT_SNAPSHOT_LEVELS: Final = 6
_APPLY: Final = Verdict.APPLY  # looking up a member of an enumeration is slow, and this is done for every record


@dataclass(eq=False, slots=True)
class BookState:
    """Levels, and `fields`: state, reason, phase, last price and volume."""

    id: int
    seq: int = 0
    ts_event: int = 0
    ts_recv: int = 0
    scale: Scale = field(default_factory=Scale)
    levels: Levels = field(default_factory=Levels)
    fields: dict[str, Any] = field(default_factory={"state": STALE, "reason": NO_SNAPSHOT_YET}.copy)
    barrier_seq: int = 0  # The last snapshot's sequence. No delta may be merged across it.
    status_seq: int = 0  # The last change of state or phase, which must not wait for a subscriber's interval.
    _encoded: dict[int | None, tuple[int, bytes]] = field(default_factory=dict)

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
        self._joiner: Joiner[None] = Joiner(0)  # It holds nothing, as a follower keeps what comes during a fetch.

    @property
    def is_joined(self) -> bool:
        return self._joiner.seq is not None

    def resume_at(self, seq: int) -> None:
        """Joins at that sequence without a snapshot. The caller must have made the book right as of then."""
        self._joiner.resume_at(seq)
        self.seq = seq

    def leave(self) -> None:
        """Take no more updates until a snapshot joins, which must be no older than this book."""
        self._joiner.leave()

    def restart(self) -> None:
        """Take no more updates until a snapshot joins, which may have any sequence."""
        self._joiner.restart()

    def apply(self, record: StateRecord) -> bool:
        """True if the record moved the book on."""
        seq = record.seq
        verdict = self._joiner.offer(seq - record.count, seq, None)
        if verdict is not _APPLY:
            if verdict is Verdict.GAP:
                raise OutOfStep("instrument_gap", f"updates {self.seq + 1} to {seq - record.count} are missing")
            return False
        if type(record) is Run or type(record) is Delta:
            if type(record) is Delta:
                self._set_fields(self.fields | record.fields, record)
            if len(keys := record.keys) == 1:  # This is the commonest update, and `zip` costs more than it does.
                self.levels.pending[keys[0]] = record.sizes[0]
            else:
                self.levels.pending.update(zip(keys, record.sizes))
            self.ts_event, self.ts_recv = record.ts_event, record.ts_recv
        elif isinstance(record, SnapshotRecord):
            self._load(record)
        self.seq = seq
        return True

    def join(self, snapshot: SnapshotRecord) -> bool:
        """Rebuilds the book from a snapshot. False if it is too old."""
        if self._joiner.join(snapshot.seq) is None:
            return False
        self._load(snapshot)
        self.seq = snapshot.seq
        return True

    def verify(self, record: Digest) -> bool:
        """False if the digest is for another sequence, and so says nothing."""
        if record.seq != self._joiner.seq:
            return False
        if record.digest != self.levels.digest():
            self._joiner.leave()
            raise OutOfStep("digest_mismatch", f"the digest at sequence {self.seq} does not match")
        return True

    def _load(self, snapshot: SnapshotRecord) -> None:
        self.scale, self.levels, self.barrier_seq = snapshot.scale, Levels(), snapshot.seq
        self._encoded.clear()
        self._set_fields(snapshot.fields, snapshot)
        if isinstance(snapshot, ViewRecord) or len(snapshot.keys) <= _SHORT_SNAPSHOT_LEVELS:
            self.levels.pending.update(zip(snapshot.keys, snapshot.sizes))
        else:
            self.levels.load(snapshot.keys, snapshot.sizes)
        self.ts_event, self.ts_recv = snapshot.ts_event, snapshot.ts_recv

    def _set_fields(self, fields: dict[str, Any], record: FieldsRecord) -> None:
        self.fields = fields
        if "state" in record.fields or "phase" in record.fields:
            self.status_seq = record.seq
