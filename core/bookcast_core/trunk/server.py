"""The serving end of the trunk, in handlers and relays alike. It never waits for a reader."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Final, Literal

from bookcast_core import __version__
from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed
from bookcast_core.log import NEVER
from bookcast_core.protocol import kinds, requests
from bookcast_core.protocol.trunk import Batch, Beat, Draining, HopStamp, ReportRecord
from bookcast_core.protocol.wire import PAGE_BYTES, VERSION, CloseReason, Malformed, close_record, pack
from bookcast_core.transport.ports import Listener
from bookcast_core.trunk import pages
from bookcast_core.trunk.counters import ServerCounters
from bookcast_core.trunk.followers import Followers
from bookcast_core.trunk.monitor import Monitor
from bookcast_core.trunk.offer import Offer

REVOKED: Final = "the key has been revoked"

_REPORTS_PER_TURN: Final = 3
_REPORT_RETRY_MS: Final = 100


@dataclass(slots=True)
class _Turn:
    now_ns: int
    room: int = PAGE_BYTES  # All the pages of one turn share this.
    served: set[tuple[bytes, str]] = field(default_factory=set)  # Each peer gets one page of each epoch in a turn.
    reports: dict[int, bytes] = field(default_factory=dict)  # by the number of sessions asked for


class TrunkServer:
    def __init__(
        self, listener: Listener, identify: Callable[[], dict[str, Any]], report: Callable[[int], dict[str, Any]]
    ) -> None:
        """`identify` gives what any follower may know of the node, and `report` what an admin may."""
        self.feeds: dict[str, Feed[BookState]] = {}  # by epoch
        self.followers = Followers()
        self.monitor = Monitor()
        self.counters = ServerCounters()
        self._turn = _Turn(NEVER)
        self._listener = listener
        self._identify = identify
        self._report = report

    def publish(self, feed: Feed[BookState], records: list[bytes], as_of_ns: int, now_ns: int) -> None:
        """Send a new batch."""
        seq = feed.batches.head + 1
        message = feed.topic + pack(Batch(seq, as_of_ns, records, feed.heard_ns))
        feed.as_of_ns = as_of_ns
        feed.batches.append(seq, as_of_ns, message)
        self.forward(message, now_ns)

    def forward(self, message: bytes, sent_ns: int) -> None:
        """The stamp, on the handler's clock, lets the next node time this hop alone."""
        self._listener.publish(message + pack(HopStamp(sent_ns)))

    def beat(self, feed: Feed[BookState]) -> None:
        if feed.as_of_ns != NEVER:
            self._listener.publish(feed.topic + pack(Beat(feed.batches.head, feed.as_of_ns, feed.heard_ns)))

    def report(self, now_ns: int) -> dict[str, Any]:
        """The part of a node's report that is the same for every role."""
        identity, followers = self._identify(), self.followers.names(now_ns)
        common = {
            "name": f"{identity['role']} {self._listener.address}",
            "address": str(self._listener.address),
            "version": __version__,
            "draining": self.followers.draining_since_ns is not None,
            "followers": sorted(followers),
            "neighbours": followers,
            "upstreams": [],
            "session_count": 0,
            "sessions": [],
            "recent_closes": [],
        }
        facts = self._listener.facts()
        facts["counters"] = facts.get("counters", {}) | asdict(self.counters)
        return identity | common | facts | self.monitor.report(self.feeds.values(), now_ns)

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

    def serve(self, peer: bytes, request: requests.TrunkRequest, now_ns: int) -> None:
        """Answers a request, or raises `Malformed`. The books must have all of the last batch.

        Requests with the same `now_ns` are one turn's, and share its allowance of work.
        """
        if now_ns != self._turn.now_ns:
            self._turn = _Turn(now_ns)
        try:
            if self.permits(peer, _right_needed(request)) and (reply := self._answer(peer, request, now_ns)):
                self._listener.send(peer, [reply])
        except Malformed:
            raise
        except Exception as error:
            self.counters.note_bug(f"serving a {type(request).__name__}")
            detail = f"it hit an internal error ({type(error).__name__}), and has logged it"
            self._listener.send(peer, [close_record(CloseReason.INTERNAL_ERROR, detail)])

    def _answer(self, peer: bytes, request: requests.TrunkRequest, now_ns: int) -> bytes | None:
        match request:
            case requests.Drain():
                return pack(Draining(self.followers.request_drain(self.feeds, now_ns, force=request.force)))
            case requests.Inspect():
                return self._inspect(min(max(request.sessions, 0), 1 << 20))
            case requests.Poll():
                self.followers.hear(request.introduction, now_ns)
                return pack([kinds.STATUS, VERSION, request.asked_ns, self._status(now_ns)])
            case requests.ReplayRequest(epoch=epoch) if epoch in self.feeds:
                reply, cost = pages.replay(self.feeds[epoch], request, self._room(peer, epoch, request.room))
            case requests.FetchRequest(epoch=epoch) if epoch in self.feeds:
                room = self._room(peer, epoch, request.room)
                reply, cost = pages.fetch(self.feeds[epoch], request, room, self.counters)
            case _:
                return None  # The follower's next poll tells it which epochs are served now.
        self._turn.room -= cost
        return reply

    def _status(self, now_ns: int) -> dict[str, Any]:
        draining = self.followers.draining_since_ns is not None
        offers = [Offer.of(feed, now_ns, draining) for feed in self.feeds.values()]
        stream_port, advertised = self._listener.stream_ports
        ports = {"stream_port": stream_port, "advertised_ports": [self._listener.address.port, advertised]}
        return ports | {"feeds": offers} | self._identify()

    def _inspect(self, sessions: int) -> bytes:
        reports = self._turn.reports
        if sessions not in reports:
            if len(reports) >= _REPORTS_PER_TURN:
                return close_record(CloseReason.BUSY, "too many are asking for its report at once", _REPORT_RETRY_MS)
            reports[sessions] = pack(ReportRecord(self._report(sessions)))
        return reports[sessions]

    def _room(self, peer: bytes, epoch: str, asked: int) -> int:
        """The bytes that a page may have. With none it is empty, and the follower asks again."""
        turn = self._turn
        if turn.room <= 0 or (peer, epoch) in turn.served:
            self.counters.pages_put_off += 1
            return 0
        turn.served.add((peer, epoch))
        self.counters.pages_served += 1
        return min(max(asked, 1), turn.room)


def _right_needed(request: requests.TrunkRequest) -> Literal["follow", "admin"] | None:
    if isinstance(request, requests.Poll) and request.introduction == requests.Introduction():
        return None  # Any client may ask which feeds are healthy.
    return "admin" if isinstance(request, requests.Drain | requests.Inspect) else "follow"
