"""The handler's turn: read the source, publish one batch, answer followers."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Final, Protocol, runtime_checkable

from bookcast_core.book.replica import STALE, BookState
from bookcast_core.feed import LOG_BYTES_DEFAULT, Feed
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.log import NEVER
from bookcast_core.protocol.requests import ChangeSymbols, Hello, OtherVersion, TrunkRequest, read_requests
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.protocol.trunk import SymbolStates
from bookcast_core.protocol.wire import CloseReason, Malformed, close_record, pack
from bookcast_core.tape.bars import Rules
from bookcast_core.transport.ports import Listener, Network
from bookcast_core.trunk.monitor import BEAT_NS
from bookcast_core.trunk.server import TrunkServer
from bookcast_handler.publish.publication import JITTER_NS, Publication

REQUEST_BYTES_MAX: Final = 1 << 20

_REQUESTS_PER_TURN: Final = 64
_SURVEY_PAUSE_NS: Final = 5000  # checks of whether every book is stale are this far apart, per book
_ALERT_NS: Final = 60 * SECOND

log = logging.getLogger("bookcast.handler")


class Source(Protocol):
    """Where a feed comes from."""

    name: str  # the feed's name, unless the operator gives another
    kind: str  # live, replay or sim

    def start(self, publication: Publication, now_ns: int) -> None: ...

    def step(self, now_ns: int) -> int:
        """Processes a bounded amount of input. Returns when to call again, which is past if input is waiting."""

    def status(self) -> dict[str, Any]:
        """Returns the counters and alerts that operators see."""


@runtime_checkable
class Adjustable(Protocol):
    """A source whose symbols can change while it runs."""

    def set_symbols(self, symbols: Iterable[str]) -> None: ...

    def symbols(self) -> dict[str, str | None]: ...


@dataclass(slots=True)
class HandlerCounters:
    malformed: int = 0  # requests that were refused
    sessions_refused: int = 0  # clients that took this handler for a relay


class Handler:
    def __init__(
        self,
        network: Network,
        listener: Listener,
        source: Source,
        epoch: str,
        *,
        feed_name: str | None = None,
        names: Mapping[str, str] | None = None,
        log_bytes: int = LOG_BYTES_DEFAULT,
        bars: Rules | None = None,
    ) -> None:
        """`epoch` must never have been used before. `names` maps symbols to the names that they are published as."""
        now_ns = network.now_ns()
        self.finished = False
        self.counters = HandlerCounters()
        self.feed: Feed[BookState] = Feed(feed_name or source.name, source.kind, epoch, now_ns, log_bytes)
        self.feed.path = [epoch]
        self.publication = Publication(self.feed, names, bars)
        self._network = network
        self._listener = listener
        self._source = source
        self._trunk = TrunkServer(listener, self._identify, self.report)
        self._trunk.monitor.latencies = self.publication.latencies
        self._trunk.feeds[epoch] = self.feed
        self._beat_ns = self._survey_ns = now_ns
        source.start(self.publication, now_ns)

    def turn(self) -> int:
        feed, outbox = self.feed, self.publication.outbox
        now_ns = outbox.stamp = self._network.now_ns()
        due_ns = self._source.step(now_ns)
        if self.publication.bulk.is_pending():
            self.publication.bulk.work()
        read_ns = min(now_ns, due_ns, self.publication.waiting_since_ns, self.publication.bulk.doubt_since_ns)
        as_of_ns, review_ns = self._prove(read_ns)
        beating = now_ns >= self._beat_ns
        self.publication.write_digests(now_ns, beating=beating)
        if beating:
            self._beat_ns = now_ns + BEAT_NS
            self._trunk.monitor.tick([feed], {}, now_ns)
        feed.as_of_ns, feed.arrival_age_ns = as_of_ns, now_ns - as_of_ns
        if records := outbox.take():
            sent_ns = self._network.now_ns()
            self._trunk.publish(feed, records, as_of_ns, sent_ns)
            self.publication.latencies["processing"].add(sent_ns - read_ns)
        elif beating:
            self._trunk.beat(feed)
        received = self._listener.receive(_REQUESTS_PER_TURN)
        now_ns = self._network.now_ns()
        if received and now_ns >= self._survey_ns:
            self._survey_ns = now_ns + len(feed.instruments) * _SURVEY_PAUSE_NS
            feed.cut_off = all(instrument.book.fields["state"] == STALE for instrument in feed.instruments)
        for peer, message in received:
            self._serve(peer, message, now_ns)
        self.finished = self._trunk.followers.have_left(self._trunk.feeds, now_ns)
        return now_ns if self.publication.has_work() else min(due_ns, review_ns, self._beat_ns)

    def report(self, sessions: int) -> dict[str, Any]:
        now_ns = self._network.now_ns()
        report, status = self._trunk.report(now_ns), self._source.status()
        report["alerts"] += status.pop("alerts", [])
        report["counters"] |= asdict(self.counters) | {"late_trades": self.publication.clock.late_trades} | status
        latency_ns, seen_ns = self.publication.negative_latency or (0, NEVER)
        if self.feed.source == "live" and now_ns - seen_ns < _ALERT_NS:
            report["alerts"].append(
                f"negative feed latency ({latency_ns / MS:.1f} ms): this clock is behind the venue's"
            )
        return report

    def stop(self) -> None:
        self._trunk.followers.request_drain(self._trunk.feeds, self._network.now_ns(), force=True)

    def _prove(self, read_ns: int) -> tuple[int, int]:
        """Input is processed up to `read_ns`. Returns until when the books are current, and when to check again."""
        feed, sign = self.feed, self.publication.sign_of_life
        if sign is None:
            feed.heard_ns = feed.fault = None
            return max(feed.as_of_ns, read_ns), FAR_FUTURE
        as_of_ns = max(feed.as_of_ns, min(read_ns, sign.heard_ns + sign.heartbeat_ns))
        overdue_ns = sign.heard_ns + sign.heartbeat_ns + JITTER_NS
        feed.heard_ns = sign.heard_ns if sign.heard_ns < as_of_ns else None
        feed.fault = f"handler: {sign.fault}" if read_ns >= overdue_ns else None
        return as_of_ns, overdue_ns if overdue_ns > self.publication.outbox.stamp else FAR_FUTURE

    def _serve(self, peer: bytes, message: bytes, now_ns: int) -> None:
        if len(message) > REQUEST_BYTES_MAX:
            self.counters.malformed += 1
            detail = f"a request may have {REQUEST_BYTES_MAX:,} bytes"
            self._listener.send(peer, [close_record(CloseReason.LIMIT_EXCEEDED, detail)])
            return
        try:
            match next(read_requests(message)):
                case Hello():
                    self.counters.sessions_refused += 1
                    address = self._listener.address
                    detail = (
                        f"this is a handler, and clients connect to a relay: run `bookcast relay --upstream {address}`"
                    )
                    self._listener.send(peer, [close_record(CloseReason.WRONG_ROLE, detail)])
                case OtherVersion() as request:
                    self._listener.send(peer, [close_record(CloseReason.VERSION_MISMATCH, request.refusal())])
                case ChangeSymbols() as request if self._trunk.permits(peer, "admin"):
                    self._listener.send(peer, [self._change_symbols(request.added, request.removed)])
                case TrunkRequest() as request:
                    self._trunk.serve(peer, request, now_ns)
        except Malformed as error:
            if not self.counters.malformed:
                log.warning("refused a malformed request (%s); any more are only counted", error)
            self.counters.malformed += 1
            self._listener.send(peer, [close_record(CloseReason.PROTOCOL_ERROR, str(error)[:200])])

    def _change_symbols(self, added: list[str], removed: list[str]) -> bytes:
        source = self._source
        if not isinstance(source, Adjustable):
            return pack(SymbolStates({}, "only a live venue's symbols can be listed or changed"))
        refusal, present = None, {canonical(symbol): symbol for symbol in source.symbols()}
        leaving = set(map(canonical, removed))
        if unknown := next((symbol for symbol in removed if canonical(symbol) not in present), None):
            refusal = f"it does not follow {unknown!r:.60}; {suggest(unknown[:200], [*present.values()])}"
        elif added or removed:
            try:
                source.set_symbols([*(symbol for key, symbol in present.items() if key not in leaving), *added])
            except ValueError as error:
                refusal = str(error)
        return pack(SymbolStates(source.symbols(), refusal))

    def _identify(self) -> dict[str, Any]:
        return {"role": "handler", "node": self.feed.epoch}
