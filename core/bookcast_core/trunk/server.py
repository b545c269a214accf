"""The serving end of the trunk, in handlers and relays alike. It never waits for a reader."""

from collections.abc import Callable
from typing import Any, Final, Literal

from bookcast_core import __version__, kinds
from bookcast_core.book import BookState
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import SECOND, check_time
from bookcast_core.log import NEVER, Page
from bookcast_core.ports import Listener
from bookcast_core.trunk.followers import Followers
from bookcast_core.trunk.monitor import Monitor
from bookcast_core.trunk.offer import Offer
from bookcast_core.wire import PAGE_BYTES, VERSION, CloseReason, Malformed, Record, close_record, pack, version_refusal

REQUESTS: Final = (kinds.POLL, kinds.REPLAY, kinds.FETCH, kinds.DRAIN, kinds.INSPECT)
REVOKED: Final = "the key has been revoked"

_RECENT_EVENTS: Final = 1000  # a follower gets this many however old, for terminals that ask for the last trades
_RECENT_STATE_NS: Final = 10 * SECOND
_RECENT_STATE_BYTES: Final = 32 << 10


class TrunkServer:
    def __init__(
        self, listener: Listener, identify: Callable[[], dict[str, Any]], report: Callable[[int], dict[str, Any]]
    ) -> None:
        """`identify` gives what any follower may know of the node, and `report` what an admin may."""
        self.feeds: dict[str, Feed[BookState]] = {}  # by epoch
        self.followers = Followers()
        self.monitor = Monitor()
        self._listener = listener
        self._identify = identify
        self._report = report

    def publish(self, feed: Feed[BookState], records: list[bytes], as_of_ns: int, now_ns: int) -> None:
        """Send a new batch."""
        seq = feed.batches.head + 1
        message = feed.topic + pack([kinds.BATCH, seq, as_of_ns, records, feed.heard_ns])
        feed.as_of_ns = as_of_ns
        feed.batches.append(seq, as_of_ns, message)
        self.forward(message, now_ns)

    def forward(self, message: bytes, sent_ns: int) -> None:
        """The stamp, on the handler's clock, lets the next node time this hop alone."""
        self._listener.publish(message + pack([kinds.STAMP, sent_ns]))

    def beat(self, feed: Feed[BookState]) -> None:
        if feed.as_of_ns != NEVER:
            self._listener.publish(feed.topic + pack([kinds.BEAT, feed.batches.head, feed.as_of_ns, feed.heard_ns]))

    def report(self, now_ns: int) -> dict[str, Any]:
        """The part of a node's report that is the same for every role."""
        common = {
            "address": str(self._listener.address),
            "version": __version__,
            "draining": self.followers.draining_since_ns is not None,
            "followers": self.followers.addresses(now_ns),
            "upstreams": [],
            "session_count": 0,
            "sessions": [],
            "recent_closes": [],
        }
        return self._identify() | common | self._listener.facts() | self.monitor.report(self.feeds.values(), now_ns)

    def permits(self, peer: bytes, right: Literal["follow", "admin"] | None) -> bool:
        """Tells the peer if not."""
        grant = self._listener.grant(peer)
        if grant and (right is None or getattr(grant, right)):
            return True
        lacks = (
            f"the key {grant.name} lacks the {right} right: `bookcast keys grant {grant.name} --{right}`"
            if grant
            else REVOKED
        )
        self._listener.send(peer, [close_record(CloseReason.UNAUTHORIZED, lacks)])
        return False

    def serve(self, peer: bytes, request: Record, now_ns: int) -> None:
        """Answer one of `REQUESTS`. Books must be exactly as of the last batch."""
        if not self.permits(peer, _right_needed(request)):
            return
        match request:
            case [kinds.POLL | kinds.DRAIN | kinds.INSPECT, int(version), *_] if version != VERSION:
                reply = close_record(CloseReason.VERSION_MISMATCH, version_refusal(version))
            case [kinds.DRAIN, int(), bool(force), *_]:
                reply = pack([kinds.DRAINING, self.followers.request_drain(self.feeds, now_ns, force=force)])
            case [kinds.INSPECT, int(), int(sessions), *_]:
                reply = pack([kinds.REPORT, self._report(min(max(sessions, 0), 1 << 20))])
            case [kinds.POLL, int(), int(asked_ns), dict(introduction), *_]:
                self.followers.hear(introduction, now_ns)
                draining = self.followers.draining_since_ns is not None
                offers = [Offer.of(feed, now_ns, draining)._asdict() for feed in self.feeds.values()]
                stream_port, advertised = self._listener.stream_ports
                ports = {"stream_port": stream_port, "advertised_ports": [self._listener.address.port, advertised]}
                reply = pack([kinds.STATUS, VERSION, asked_ns, ports | {"feeds": offers} | self._identify()])
            case [kinds.REPLAY | kinds.FETCH, str(epoch), *_] if epoch not in self.feeds:
                return  # the follower's next poll tells it what is served now
            case [kinds.REPLAY, str(epoch), int(request_id), int(cursor), int(room), *_]:
                reply = _replay(self.feeds[epoch], request_id, cursor, min(room, PAGE_BYTES))
            case [kinds.FETCH, str(epoch), int(request_id), since_ns, list(wanted), int(room), *_]:
                reply = _fetch(self.feeds[epoch], request_id, since_ns, wanted, min(room, PAGE_BYTES))
            case _:
                raise Malformed("a trunk request has the wrong shape")
        self._listener.send(peer, [reply])


def _right_needed(request: Record) -> Literal["follow", "admin"] | None:
    match request:
        case [kinds.POLL, _, _, dict(introduction), *_] if not introduction:
            return None  # any client may ask which feeds are healthy
        case [kinds.DRAIN | kinds.INSPECT, *_]:
            return "admin"
    return "follow"


def _replay(feed: Feed[BookState], request_id: int, cursor: int, room: int) -> bytes:
    page = feed.batches.read(cursor, room) or Page([], cursor)
    batches = page.items if isinstance(page, Page) else None
    return pack([kinds.REPLAYED, feed.epoch, request_id, feed.batches.head, len(feed.instruments), batches])


def _fetch(feed: Feed[BookState], request_id: int, since_ns: int | None, wanted: list[Any], room: int) -> bytes:
    parts = [pack([kinds.FETCHED, feed.epoch, request_id, feed.batches.head])]
    for instrument_id, cursor in wanted:
        if room <= 0:
            break
        if 0 <= instrument_id < len(feed.instruments) and not feed.instruments[instrument_id].withheld:
            records = _instrument_page(feed.instruments[instrument_id], cursor, since_ns, feed.as_of_ns, room)
            room -= sum(map(len, records))
            parts += records
    return b"".join(parts)


def _instrument_page(
    instrument: Instrument[BookState], cursor: int | None, since_ns: int | None, as_of_ns: int, room: int
) -> list[bytes]:
    """Its definition, a page of its events and, once those reach the head, its snapshot."""
    log = instrument.events
    if cursor is None:
        cursor = 0 if since_ns is None else min(log.cursor_since(check_time(since_ns)), log.head - _RECENT_EVENTS)
    start = log.index_after(cursor)
    after = log.cursor_at(start)
    page = log.read(after, room)
    events, reached = page if isinstance(page, Page) else ([], after)
    stamps = log.stamps[start : start + len(events)].tolist()
    after_stamp = log.stamps[start - 1] if start else log.floor_stamp
    records = [instrument.definition_record(), pack([kinds.HISTORY, instrument.id, after, after_stamp, stamps, events])]
    if reached == log.head:
        if since_ns is None:
            records.append(_recent_states(instrument, as_of_ns, min(room, _RECENT_STATE_BYTES)))
        records.append(instrument.book.snapshot())
    return records


def _recent_states(instrument: Instrument[BookState], as_of_ns: int, room: int) -> bytes:
    log = instrument.states
    start = len(log.items)
    while (
        start
        and log.stamps[start - 1] >= as_of_ns - _RECENT_STATE_NS
        and (room := room - len(log.items[start - 1])) > 0
    ):
        start -= 1
    return pack([kinds.STATES, instrument.id, log.cursor_at(start), log.stamps[start:].tolist(), log.items[start:]])
