"""What a node says of each feed that it serves."""

from typing import Any, Final, NamedTuple

from bookcast_core.book.replica import BookState
from bookcast_core.feed import INSTRUMENTS_MAX, Feed
from bookcast_core.freshness import SECOND, check_time, optional_time
from bookcast_core.log import NEVER
from bookcast_core.protocol.wire import Malformed, optional, required

LAGGING_NS: Final = SECOND
TEXT_CHARACTERS_MAX: Final = 1000
ID_CHARACTERS_MAX: Final = 200
FEEDS_MAX: Final = 256  # from one upstream


def check_id(value: object) -> str:
    """Of a node or an epoch."""
    if not isinstance(value, str) or len(value) > ID_CHARACTERS_MAX:
        raise Malformed(f"an id is text of up to {ID_CHARACTERS_MAX} characters")
    return value


class Offer(NamedTuple):
    """Times are on the handler's clock."""

    name: str
    source: str
    epoch: str
    seq: int
    instruments: int
    started_ns: int
    as_of_ns: int
    clock_ns: int  # the latest that it can be now
    path: list[str]
    fault: str | None
    cut_off: bool
    draining: bool
    heard_ns: int | None  # the source's last sign of life, where that is earlier than `as_of_ns`
    overdue: bool  # `fault` says that the source is silent, and every hop from it is sound
    ended_at: int | None  # since 1970

    @classmethod
    def of(cls, feed: Feed[BookState], now_ns: int, draining: bool) -> "Offer":
        return cls(
            feed.name,
            feed.source,
            feed.epoch,
            feed.batches.head,
            len(feed.instruments),
            feed.started_ns,
            feed.started_ns if feed.as_of_ns == NEVER else feed.as_of_ns,
            now_ns - feed.clock_offset_ns,
            feed.path,
            feed.fault,
            feed.cut_off,
            draining,
            feed.heard_ns,
            feed.fault is not None and feed.blames_source,
            feed.ended_at,
        )

    @classmethod
    def from_fields(cls, fields: object) -> "Offer":
        if not isinstance(fields, dict):
            raise Malformed("a feed must be a map")
        path: list[Any] = required(fields, "path", list)
        fault = optional(fields, "fault", str)
        offer = cls(
            required(fields, "name", str),
            required(fields, "source", str),
            check_id(fields.get("epoch")),
            required(fields, "seq", int),
            required(fields, "instruments", int),
            check_time(fields.get("started_ns")),
            check_time(fields.get("as_of_ns")),
            check_time(fields.get("clock_ns")),
            [check_id(node) for node in path],
            fault and fault[:TEXT_CHARACTERS_MAX],
            bool(fields.get("cut_off")),
            bool(fields.get("draining")),
            optional_time(fields.get("heard_ns")),
            bool(fields.get("overdue")),
            optional(fields, "ended_at", int),
        )
        if not (0 <= offer.seq < 1 << 62 and 0 <= offer.instruments <= INSTRUMENTS_MAX):
            raise Malformed("a feed's sequence or instrument count is out of range")
        if max(len(offer.name), len(offer.source), len(path)) > TEXT_CHARACTERS_MAX:
            raise Malformed("a feed's name, source or path is too long")
        return offer

    @property
    def healthy(self) -> bool:
        return not (self.fault or self.cut_off or self.draining) and self.clock_ns - self.as_of_ns < LAGGING_NS
