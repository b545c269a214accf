"""The records that only an archive has, and the news that its reader tells among them."""

from typing import Annotated, Any, Final

from msgspec import Meta, Struct

from bookcast_core.protocol import records
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import Malformed, convert
from bookcast_core.tape.bars import Closed

SEGMENT: Final = 96
MARK: Final = 97
SEAL: Final = 98
TIME: Final = 99


class Bookmark(Struct, array_like=True):
    """How far an instrument's tape has been archived."""

    key: str
    epoch: str | None
    event_seq: records.Seq
    trade: records.TradeMark | None
    phase: records.PhaseMark | None = None


_Text = Annotated[str, Meta(min_length=1)]


class SegmentHeader(Struct):
    feed: _Text
    source: _Text
    epoch: _Text
    ts_recv: records.Stamp = 0
    bookmarks: list[Any] = []  # Only a recorder reads these, so a bad one must not cost a reader the segment.
    began: records.Stamp | None = None
    continues: bool = False  # The same recorder wrote the segment before.


class Segment(records.Record, tag=SEGMENT):
    header: SegmentHeader


class Mark(records.InstrumentRecord, tag=MARK):
    """The instrument's events go on after `event_seq`."""

    event_seq: records.Seq
    trade: records.TradeMark | None
    gap: str | None
    repeats: int = 0  # How many events up to there are left out, because an earlier epoch gave them.


class TimeRecord(records.Record, tag=TIME):
    """With an id, it gives the time of that instrument's next state. With none, the recorder was running then."""

    id: int | None
    time_ns: records.Stamp
    whole_ns: records.Stamp = 0  # No trade from before this time is still to come.


read_archived: Final = records.RecordReader(*records.FEED_TYPES, Segment, Mark, TimeRecord).read_all


def header_of(first: object) -> SegmentHeader:
    return convert(first, Segment).header


def key_of(record: records.Define) -> str:
    """The canonical name of the instrument that it defines."""
    name: str = record.fields["name"]
    if not (canonical(name) and name.isprintable()):
        raise Malformed("an instrument's name is empty or not printable")
    return canonical(name)


class Defined(records.Record):
    """An instrument's definition, with the feed that it is in."""

    fields: dict[str, Any]
    feed: str
    source: str
    epoch: str


class FeedClosed(records.Record):
    feed: str
    closed: Closed


class Damage(records.Record):
    """Some of the archive cannot be read."""

    message: str


class Passed(records.Record):
    """The recorder was running at this time."""


class Moving(records.Record):
    """The book goes on in a new epoch, whose snapshot follows at once."""


class Tick(records.Record):
    """Time is about to pass a multiple of the interval that the reader asked for."""


class Ready(records.Record):
    """The instruments are known, and nothing has happened to them yet."""
