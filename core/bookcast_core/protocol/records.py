"""The records about an instrument, which the trunk, sessions and archives share. docs/protocol.md explains each.

A record is checked once, as it is given its type, so the code that uses it needs no further care.
"""

from typing import Annotated, Any, Final, Literal, Union, cast

import msgspec
from msgspec import Meta, Struct

from bookcast_core.book.numbers import Number, Scale
from bookcast_core.protocol import kinds, wire
from bookcast_core.tape.bars import INTERVALS_MAX, BarInterval, Closed, Rules

NAME_CHARACTERS_MAX: Final = 200
TRADE_ID_CHARACTERS_MAX: Final = 1000  # The source enforces it.

Seq = Annotated[int, Meta(ge=0, lt=wire.SEQ_MAX)]
Stamp = Annotated[int, Meta(gt=-(1 << 62), lt=1 << 62)]  # Nanoseconds since 1970.
Time = Annotated[int, Meta(gt=-(1 << 60), lt=1 << 60)]  # A clock reading or a duration. Sums of a few fit 64 bits.

# These end in an element that may be left out. Whatever else stands in its place is skipped as unknown.
_SHORTEST: Final = {kinds.RUN: 8, kinds.TRADE: 11, kinds.DATA: 5}
_UNEVEN: Final = "a state record needs columns of one length"
_PHASE_CHARACTERS_COMPARED: Final = 200
_OPEN_BARS_MAX: Final = 1024 * INTERVALS_MAX
_decode_usual_steps: Final = msgspec.msgpack.Decoder(list[int]).decode


class Record(Struct, array_like=True, gc=False):
    """A plain `Record` stands for one of a kind that the reader does not know, and so must skip."""


class InstrumentRecord(Record):
    id: Seq


class StateRecord(InstrumentRecord):
    """It spans the state sequences from `seq - count + 1` to `seq`. One of an unknown kind only moves them on."""

    seq: Seq
    count: Annotated[int, Meta(ge=1, lt=wire.SEQ_MAX)]


class LevelsRecord(StateRecord):
    ts_event: Stamp
    ts_recv: Stamp
    keys: list[int]
    sizes: list[int]


class PlainRun(LevelsRecord, tag=kinds.RUN, forbid_unknown_fields=True):
    """A run as a follower decodes it, straight from its bytes. The few with more elements go the usual way."""

    steps: bytes | None = None

    def read_steps(self) -> list[int]:
        """Three for each update. They are checked only here, because most readers never split a run."""
        steps = self.steps or b""
        array = wire.as_array(steps, min(3 * self.count, len(steps) + 1))
        try:
            values = _decode_usual_steps(array)
        except msgspec.DecodeError:
            values = wire.convert(wire.unpack_one(array), list[int])
        lengths = values[::3]
        if sum(lengths) != len(self.keys) or min(lengths) < 0:
            raise wire.Malformed("a run's steps do not match its keys")
        return values


class Run(PlainRun, tag=kinds.RUN, forbid_unknown_fields=False):
    def __post_init__(self) -> None:
        if len(self.keys) != len(self.sizes):
            raise wire.Malformed(_UNEVEN)

    def updates(self) -> list["Run"]:
        """The same changes, as runs of one update each."""
        if self.count == 1:
            return [self]
        steps, updates, end = self.read_steps(), [], 0
        seq, each = self.seq - self.count, iter(steps)
        ts_event, ts_recv = self.ts_event - sum(steps[1::3]), self.ts_recv - sum(steps[2::3])
        for length, event_step, recv_step in zip(each, each, each):
            start, end, seq = end, end + length, seq + 1
            ts_event, ts_recv = ts_event + event_step, ts_recv + recv_step
            updates.append(Run(self.id, seq, 1, ts_event, ts_recv, self.keys[start:end], self.sizes[start:end]))
        return updates


class _KnownFields(Struct):
    state: str | None = None
    reason: str | None = None
    phase: str | None = None
    last: Number = (0, 0)
    volume: Number = (0, 0)


KNOWN_FIELDS: Final = frozenset(("bars", *_KnownFields.__struct_fields__))


class FieldsRecord(LevelsRecord):
    fields: dict[str, Any]  # This stays a map, because a relay passes on the fields that it does not know.

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.sizes):
            raise wire.Malformed(_UNEVEN)
        wire.convert(self.fields, _KnownFields)
        if type(self.fields.get("bars", b"")) is not bytes:
            raise wire.Malformed("a book's open bars must be a binary")
        if not KNOWN_FIELDS.issuperset(self.fields):
            wire.check_depth(self.fields)


class Delta(FieldsRecord, tag=kinds.DELTA):
    pass


class SnapshotRecord(FieldsRecord, tag=kinds.SNAPSHOT):
    scale: Scale

    def __post_init__(self) -> None:
        FieldsRecord.__post_init__(self)
        if "state" not in self.fields:
            raise wire.Malformed("a snapshot needs a state")


class ViewRecord(SnapshotRecord, tag=kinds.VIEW):
    """A snapshot of only the top of a book."""


class EventRecord(InstrumentRecord):
    """It spans the event sequences from `seq - count + 1` to `seq`. One of an unknown kind only moves them on."""

    seq: Annotated[int, Meta(ge=1, lt=wire.SEQ_MAX)]
    count: Annotated[int, Meta(ge=1, lt=wire.SEQ_MAX)]
    state_seq: Seq
    ts_event: Stamp
    ts_recv: Stamp


class TradeMark(Struct, array_like=True, frozen=True, gc=False):
    """A trade by which a reader finds its place in another epoch. The more that is known of it, the surer the place."""

    id: str
    ts_event: int
    ts_recv: int | None = None
    price: Number | None = None
    size: Number | None = None

    def bounded(self) -> "TradeMark":
        """Drops an id that is too long to keep. The place is then found by the time."""
        return self if len(self.id) <= TRADE_ID_CHARACTERS_MAX else msgspec.structs.replace(self, id="")


class PhaseMark(Struct, array_like=True, frozen=True, gc=False):
    """The last phase that a reader had. It has no times if only a book showed it, and no name if there was none."""

    phase: str | None
    ts_event: int | None = None
    ts_recv: int | None = None
    recurs: bool | None = None

    def bounded(self) -> "PhaseMark":
        return msgspec.structs.replace(self, phase=self.phase and self.phase[:_PHASE_CHARACTERS_COMPARED])


class TradeRecord(EventRecord, tag=kinds.TRADE):
    trade_id: str
    price: Number
    size: Number
    side: Literal["buy", "sell"] | None
    late: bool | None = None

    def mark(self) -> TradeMark:
        return TradeMark(self.trade_id, self.ts_event, self.ts_recv, self.price, self.size)


class GapRecord(EventRecord, tag=kinds.GAP):
    after_id: str | None
    before_id: str | None
    reason: str

    @classmethod
    def found(cls, after_id: str | None, before_id: str | None, reason: str) -> "GapRecord":
        """A gap that a reader has found for itself. It has no place in any sequence."""
        return cls(0, 1, 1, 0, 0, 0, after_id, before_id, reason)


class PhaseRecord(EventRecord, tag=kinds.PHASE):
    phase: str
    recurs: bool | None = None  # It was stamped on arrival, too soon after its namesake to be told from it by time.

    def mark(self) -> PhaseMark:
        return PhaseMark(self.phase, self.ts_event, self.ts_recv, self.recurs).bounded()


class BreakRecord(EventRecord, tag=kinds.BREAK):
    trade_id: str


class BarRecord(EventRecord, tag=kinds.BAR):
    """One bar of an interval that the handler builds."""

    interval_ns: BarInterval
    start: Stamp
    open: Number
    high: Number
    low: Number
    close: Number
    volume: Number
    incomplete: bool
    whole_since: int  # It is certain that nothing traded from this time until `start`.
    previous_end: int | None  # When the bar before it in this epoch ended.

    @property
    def end(self) -> int:
        return self.start + self.interval_ns


class Definition(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=NAME_CHARACTERS_MAX)]
    tick: Number | None = None
    lot: Number | None = None
    bars: Rules | None = None

    @property
    def rules(self) -> Rules:
        return self.bars or Rules(())


class Define(InstrumentRecord, tag=kinds.DEFINE):
    fields: dict[str, Any]  # Those of a `Definition`, and any that a relay passes on without knowing them.

    def __post_init__(self) -> None:
        wire.convert(self.fields, Definition)
        wire.check_depth(self.fields)


class Digest(InstrumentRecord, tag=kinds.DIGEST):
    seq: int
    digest: int


class Sync(InstrumentRecord, tag=kinds.SYNC):
    reason: str | None


class BarsClosed(Record, tag=kinds.CLOSED):
    id: int | None  # It is None on the trunk and in an archive, where the record is about every instrument.
    through_ns: int
    ended: bool

    @classmethod
    def of(cls, instrument_id: int | None, closed: Closed) -> "BarsClosed":
        return cls(instrument_id, closed.through_ns, closed.ended)

    @property
    def closed(self) -> Closed:
        return Closed(self.through_ns, self.ended)


class CloseRecord(Record, tag=kinds.CLOSE):
    reason: str
    detail: str
    retry_ms: int = 0


class Unreadable(Record):
    """Stands for a malformed record, with what can still be told of it, so that it need spoil only its instrument."""

    problem: str
    kind: int | None = None
    id: int | None = None
    seq: int | None = None


class RecordReader:
    """Gives records their types, for a reader who knows these kinds."""

    def __init__(self, *types: type[Record]) -> None:
        self._types = {each.__struct_config__.tag: each for each in types}
        # msgspec compiles a struct's types only once, but a bare union's for every call.
        self._batch: Any = msgspec.defstruct("Batch", [("records", list[Union[types]])])  # type: ignore  # noqa: UP007

    def read(self, value: object, *, binaries: bool = False) -> Record:
        raw = wire.as_record(value)
        if record_type := self._types.get(raw[0]):
            try:
                return wire.convert(raw, record_type, binaries=binaries)
            except wire.Malformed:
                return wire.convert(raw[: _SHORTEST.get(raw[0])], record_type, binaries=binaries)
        if kinds.RUN in self._types and raw[0] < kinds.FIRST_UNSEQUENCED:
            return wire.convert(raw[1:], StateRecord if raw[0] < kinds.FIRST_EVENT else EventRecord)
        return Record()

    def read_leniently(self, value: object) -> Record:
        """Gives `Unreadable` where `read` would raise."""
        try:
            return self.read(value)
        except wire.Malformed as error:
            head = [each if type(each) is int else None for each in value[:3]] if type(value) is list else []
            return Unreadable(str(error), *head)

    def read_all(self, values: list[object]) -> list[Record]:
        """As `read_leniently` for each, but in one call if all are well formed and of known kinds."""
        try:
            return list(wire.convert({"records": values}, self._batch).records)
        except wire.Malformed:
            return list(map(self.read_leniently, values))


STATE_TYPES: Final = (Run, Delta, SnapshotRecord)
EVENT_TYPES: Final = (TradeRecord, GapRecord, PhaseRecord, BreakRecord, BarRecord)
FEED_TYPES: Final = (*STATE_TYPES, *EVENT_TYPES, Define, Digest, Sync, BarsClosed)

_read_logged: Final = RecordReader(*FEED_TYPES).read


def decode(data: bytes) -> Record:
    """One record of a node's own logs."""
    return _read_logged(wire.unpack_one(data))


def decode_event(data: bytes) -> EventRecord:
    return cast(EventRecord, decode(data))


def decode_all(data: bytes) -> list[Record]:
    return list(map(_read_logged, wire.unpack(data)))


def is_kind(data: bytes, kind: int) -> bool:
    """Tells a checked record's kind, nearly always without decoding it: in a short array, it is the second byte."""
    return data[1] == kind if data[0] < 0xA0 and data[1] < 0x80 else bool(wire.unpack_one(data)[0] == kind)


def updates_of(record: StateRecord) -> list[Run] | list[StateRecord]:
    return record.updates() if isinstance(record, Run) else [record]


def content_of(event: EventRecord) -> tuple[Any, ...]:
    """An event's kind, times and details, without its numbers. `late` and `recurs` are left out unless true."""
    details = msgspec.structs.astuple(event)[len(EventRecord.__struct_fields__) :]
    details = details[:-1] if isinstance(event, TradeRecord | PhaseRecord) and not details[-1] else details
    return event.__struct_config__.tag, event.ts_event, event.ts_recv, *details


def open_bars(fields: dict[str, Any]) -> list[BarRecord]:
    """The bars that a book's fields hold. They are checked only here, because most readers never want them."""
    tails = wire.unpack_one(fields["bars"]) if fields.get("bars") else []
    if type(tails) is not list or len(tails) > _OPEN_BARS_MAX or not all(type(each) is list for each in tails):
        raise wire.Malformed("a book's open bars must be a short array of arrays")
    return [wire.convert([kinds.BAR, 0, 1, 1, 0, 0, 0, *tail], BarRecord) for tail in tails]
