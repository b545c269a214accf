"""What a node says of each feed that it serves."""

from typing import Annotated, Final

from msgspec import Meta, Struct

from bookcast_core.book.replica import BookState
from bookcast_core.feed import INSTRUMENTS_MAX, Feed
from bookcast_core.freshness import SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol.records import Seq, Time
from bookcast_core.protocol.requests import Id

LAGGING_NS: Final = SECOND
TEXT_CHARACTERS_MAX: Final = 1000

_HOPS_MAX: Final = 1000

_Text = Annotated[str, Meta(max_length=TEXT_CHARACTERS_MAX)]


class Offer(Struct):
    """Times are on the handler's clock."""

    name: _Text
    source: _Text
    epoch: Id
    seq: Seq
    instruments: Annotated[int, Meta(ge=0, le=INSTRUMENTS_MAX)]
    started_ns: Time
    as_of_ns: Time
    clock_ns: Time  # The latest that the handler's clock can read now.
    path: Annotated[list[Id], Meta(max_length=_HOPS_MAX)]
    fault: str | None = None
    cut_off: bool = False
    draining: bool = False
    heard_ns: Time | None = None  # The source's last sign of life, where that is earlier than `as_of_ns`.
    overdue: bool = False  # `fault` says that the source is silent, and every hop from it is sound.
    ended_at: int | None = None  # It counts from 1970.

    def __post_init__(self) -> None:
        self.fault = self.fault and self.fault[:TEXT_CHARACTERS_MAX]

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

    @property
    def healthy(self) -> bool:
        return not (self.fault or self.cut_off or self.draining) and self.clock_ns - self.as_of_ns < LAGGING_NS
