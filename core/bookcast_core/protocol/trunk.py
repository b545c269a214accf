"""What a follower reads from its upstream. What passes these checks is accepted by every later hop."""

from typing import Annotated, Any, Final

import msgspec
from msgspec import Meta, Struct

from bookcast_core.book.numbers import Number
from bookcast_core.protocol import kinds, records, wire
from bookcast_core.protocol.requests import FEEDS_MAX, Id
from bookcast_core.tape.bars import BarInterval

_SHORT_BYTES: Final = 128  # A record this short cannot hold an integer or a map that a client would refuse.
_HEADER_BYTES: Final = 11
_DELTA_LENGTH: Final = 1 + len(records.Delta.__struct_fields__)
_SEQUENCED: Final = (records.StateRecord, records.EventRecord)
_UNSIGNED_ENDS: Final = {0xCC: 4, 0xCD: 5, 0xCE: 7}  # Where an id of one, two or four bytes ends, by its marker.
_LONG_PARTS: Final = {  # The places in a record that may hold more than a request may, and have checks of their own.
    kinds.RUN: slice(6, 9),
    kinds.DELTA: slice(6, 8),
    kinds.SNAPSHOT: slice(6, 8),
    kinds.HISTORY: slice(4, 6),
    kinds.STATES: slice(3, 5),
}


class Batch(records.Record, tag=kinds.BATCH):
    """Times are on the handler's clock."""

    seq: records.Seq
    as_of_ns: records.Time
    encoded_records: list[bytes]
    heard_ns: records.Time | None = None


class Beat(records.Record, tag=kinds.BEAT):
    seq: records.Seq
    as_of_ns: records.Time
    heard_ns: records.Time | None = None


class HopStamp(records.Record, tag=kinds.STAMP):
    sent_ns: records.Time


class NodeStatus(Struct):
    node: Id
    stream_port: int
    feeds: Annotated[list[Any], Meta(max_length=FEEDS_MAX)]  # Each is checked apart, so that a bad one spoils no other.
    role: Id | None = None
    advertised_ports: list[int] | None = None
    above: dict[Id, records.Time] | None = None
    unreached: str | None = None


class Status(records.Record, tag=kinds.STATUS):
    version: int
    asked_ns: records.Time
    node: NodeStatus


class PageReply(records.Record):
    epoch: str
    request_id: int
    head: records.Seq


class Replayed(PageReply, tag=kinds.REPLAYED):
    instruments: int
    batches: list[bytes] | None  # It is None if the log no longer has them.


class Fetched(PageReply, tag=kinds.FETCHED):
    pass


class History(records.InstrumentRecord, tag=kinds.HISTORY):
    after: records.Seq
    after_stamp: Annotated[int, Meta(ge=-(1 << 62), le=1 << 62)]
    stamps: list[records.Time]
    events: list[bytes]


class States(records.InstrumentRecord, tag=kinds.STATES):
    after: records.Seq
    stamps: list[records.Time]
    chunks: list[bytes]


class Draining(records.Record, tag=kinds.DRAINING):
    refusal: str | None


class SymbolStates(records.Record, tag=kinds.FOLLOWING):
    states: dict[str, str | None]
    refusal: str | None


class ReportRecord(records.Record, tag=kinds.REPORT):
    report: dict[str, Any]


encode: Final = msgspec.msgpack.encode  # It is quicker than `pack`, but only for integers within 64 bits.
decode_plain_run: Final = msgspec.msgpack.Decoder(records.PlainRun).decode

_decode_plain_runs: Final = msgspec.msgpack.Decoder(list[records.PlainRun]).decode
_decode_usual_bars: Final = msgspec.msgpack.Decoder(
    list[tuple[BarInterval, records.Stamp, Number, Number, Number, Number, Number, bool, int, int | None]]
).decode
_read_reply: Final = records.RecordReader(
    Status, Replayed, Fetched, Draining, SymbolStates, ReportRecord, records.CloseRecord
).read
_read_streamed: Final = records.RecordReader(Batch, Beat, HopStamp).read
_read_record: Final = records.RecordReader(*records.FEED_TYPES, records.ViewRecord, History, States).read


def read_reply(message: bytes) -> tuple[records.Record, bytes]:
    """The first record of a node's reply, and the rest, which are still encoded."""
    first = next(wire.frames(message), b"")
    return _read_reply(_only_value(first)), message[len(first) :]


def read_streamed(message: bytes, epoch: str) -> tuple[records.Record, int | None]:
    """The record in a message of the stream, and when the last hop sent it."""
    values = wire.unpack(message)
    if len(values) < 2 or values[0] != epoch:
        raise wire.Malformed("a stream message must begin with its epoch")
    last = _read_streamed(values[-1]) if len(values) > 2 else None
    return _read_streamed(values[1], binaries=True), last.sent_ns if isinstance(last, HopStamp) else None


def peek(data: bytes) -> tuple[int, object]:
    """A record's kind and what follows it, most often an instrument's id, however bad the rest may be."""
    if len(data) > 2 and 0x90 < data[0] < 0xA0 and data[1] < 0x80:
        if (first := data[2]) < 0x80:
            return data[1], first
        if (end := _UNSIGNED_ENDS.get(first)) and end <= len(data):
            return data[1], int.from_bytes(data[3:end])
        return data[1], _only_value(next(wire.frames(data[2:_HEADER_BYTES])))
    kind, *rest = wire.as_record(_only_value(data))
    return kind, rest[0] if rest else None


def decode_for_relaying(data: bytes) -> records.Record:
    """Checks even the parts that a follower has no use for, because the bytes go on to clients as they are."""
    raw = wire.as_record(wire.unpack_one(data) if len(data) <= _SHORT_BYTES else _only_value(data))
    record = _read_record(raw, binaries=raw[0] == kinds.RUN)
    is_all_known = (
        type(record) is records.Delta and len(raw) == _DELTA_LENGTH and records.KNOWN_FIELDS.issuperset(record.fields)
    )
    if len(data) > _SHORT_BYTES and not is_all_known:
        del raw[_LONG_PARTS.get(raw[0], slice(0))]
        wire.check_depth(raw)
        next(wire.requests(wire.pack(raw)))
    if isinstance(record, records.ViewRecord):
        raise wire.Malformed("a view has no place on the trunk")
    if isinstance(record, _SEQUENCED) and record.count > max(record.seq, 1):
        raise wire.Malformed("a record spans more sequences than there have been")
    if isinstance(record, records.Run) and record.count > 1:
        record.read_steps()
    elif isinstance(record, records.FieldsRecord) and "bars" in record.fields:
        try:
            _decode_usual_bars(record.fields["bars"])  # This is done for each trade, so it has to be quick.
        except msgspec.DecodeError:
            records.open_bars(record.fields)
    return record


def decode_plain_runs(data: bytearray, count: int) -> list[records.PlainRun]:
    return _decode_plain_runs(wire.as_array(data, count))


def join_runs(encoded: list[bytes]) -> records.PlainRun | None:
    """One run with all their updates, or None unless each follows the one before. They must be plain."""
    runs = map(decode_plain_run, encoded)
    before = first = next(runs)
    keys, sizes = first.keys, first.sizes
    steps = [first.steps or b"" if first.count > 1 else encode((len(keys), 0, 0))[1:]]
    for run in runs:
        if run.seq - run.count != before.seq or len(keys) != len(sizes):
            return None
        keys += run.keys
        sizes += run.sizes
        if run.count > 1:
            steps.append(run.steps or b"")
        else:
            steps.append(encode((len(run.keys), run.ts_event - before.ts_event, run.ts_recv - before.ts_recv))[1:])
        before = run
    count = before.seq - first.seq + first.count
    return records.PlainRun(first.id, before.seq, count, before.ts_event, before.ts_recv, keys, sizes, b"".join(steps))


def _only_value(data: bytes) -> object:
    values = wire.unpack(data)
    if len(values) != 1:
        raise wire.Malformed("a record is one array")
    return values[0]
