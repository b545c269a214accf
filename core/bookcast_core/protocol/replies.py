"""What a relay sends to a session, beside the records of its instruments."""

from typing import Any, Final

from msgspec import Struct

from bookcast_core.protocol import kinds, records
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import Malformed, convert, unpack_one
from bookcast_core.tape.bars import Closed, Rules


class DataHeader(records.Record, tag=kinds.DATA):
    seq: int
    flags: int
    sent_ns: records.Time
    ages: list[records.Time | None]
    quiet: list[records.Time | None] | None = None

    def proof(self, feed: int, sent_ns: int) -> tuple[int, int] | None:
        """When a feed was current, and for how long its venue had been quiet by then. None if it does not say."""
        if feed >= len(self.ages) or (age_ns := self.ages[feed]) is None:
            return None
        quiet_ns = self.quiet[feed] or 0 if self.quiet and feed < len(self.quiet) else 0
        return sent_ns - age_ns if age_ns > 0 else sent_ns, quiet_ns if quiet_ns > 0 else 0


class FeedNews(Struct):
    name: str = ""
    source: str = ""
    epoch: str = ""
    fault: str | None = None
    unreached: str | None = None  # Why the relay may lack some other feed.


class FeedRecord(records.Record, tag=kinds.FEED):
    number: records.Seq | None  # If it is None, the relay has no feed, and `news.fault` says why.
    news: FeedNews

    def __post_init__(self) -> None:
        if self.number is not None and not (self.news.name and self.news.source and self.news.epoch):
            raise Malformed("a feed needs a name, a source and an epoch")


class FromFeed(records.Record, tag=kinds.FROM):
    number: int


class Open(records.InstrumentRecord, tag=kinds.OPEN):
    name: str
    spec: SubscriptionSpec


class Subscribed(records.Record, tag=kinds.SUBSCRIBED):
    number: int
    matches: int
    entitled: list[str] | None


class Answer(records.Record, tag=kinds.ANSWER):
    query: int
    fields: dict[str, Any] | None  # Their type depends on the question. None means that the relay is not ready.


class Expired(records.InstrumentRecord, tag=kinds.EXPIRED):
    pass


class TapeRecord(records.InstrumentRecord, tag=kinds.TAPE):
    event_seq: records.Seq
    trade: records.TradeMark | None
    gap: str | None
    before_id: str | None


class BarsPage(Struct):
    items: list[bytes]
    gap: bool

    def __post_init__(self) -> None:
        self.bars()

    def bars(self) -> list[records.BarRecord]:
        return [convert(unpack_one(data), records.BarRecord) for data in self.items]


class Recent(records.InstrumentRecord, tag=kinds.RECENT):
    interval_ns: int
    rules: Rules
    page: BarsPage


class BarsAnswer(BarsPage):
    name: str
    rules: Rules
    closed: Closed


class ListedInstrument(records.Definition, kw_only=True):
    feed: str
    source: str


class _PagedAnswer(Struct):
    items: list[Any]
    more: bool

    def __post_init__(self) -> None:
        if self.more and not self.items:
            raise Malformed("an empty page cannot have more after it")


class ListAnswer(_PagedAnswer):
    items: list[ListedInstrument]


class TradesAnswer(_PagedAnswer):
    items: list[records.TradeRecord]
    name: str
    epoch: str
    event_seq: records.Seq
    trade: records.TradeMark | None


REPLIES: Final = records.RecordReader(
    *records.STATE_TYPES,
    *records.EVENT_TYPES,
    *(records.ViewRecord, records.Digest, records.Sync, records.BarsClosed, records.CloseRecord),
    *(DataHeader, FeedRecord, FromFeed, Open, Subscribed, Answer, Expired, TapeRecord, Recent),
)
