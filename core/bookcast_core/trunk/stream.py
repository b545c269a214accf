"""The messages of the trunk's stream, as a follower reads them."""

from operator import countOf

import msgspec

from bookcast_core.freshness import check_time, optional_time
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import BAD_RECORD, SEQ_MAX, Malformed, unpack


class StreamMessage(msgspec.Struct, gc=False):
    """A BATCH, or with no records a BEAT. Times are on the handler's clock."""

    seq: int
    as_of_ns: int
    heard_ns: int | None
    records: list[bytes] | None
    sent_ns: int | None  # by the last hop


def parse_stream(message: bytes, epoch: str) -> StreamMessage | None:
    """None for padding, and for a kind that is not known. It raises only `Malformed`."""
    values = unpack(message)
    try:
        record, last = values[1], values[-1]
        kind = record[0]
        if values[0] != epoch or type(kind) is not int:
            raise Malformed("it is not of this epoch, or has no kind")
        if kind == kinds.BATCH:
            records, heard_at = record[3], 4
            if type(records) is not list or countOf(map(type, records), bytes) != len(records):
                raise Malformed("its records must be binaries")
        elif kind == kinds.BEAT:
            records, heard_at = None, 3
        else:
            return None
        if type(record[1]) is not int or record[1] >= SEQ_MAX:
            raise Malformed("its sequence is out of range")
        heard_ns = optional_time(record[heard_at]) if len(record) > heard_at else None
        sent_ns = check_time(last[1]) if last[0] == kinds.STAMP else None
        return StreamMessage(record[1], check_time(record[2]), heard_ns, records, sent_ns)
    except BAD_RECORD as error:
        raise Malformed(f"a stream message has the wrong header ({error})") from error
