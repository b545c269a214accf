"""The reading end of the trunk: one subscription to one epoch of one feed.

Batches apply in order. A hole is filled by replay; if the upstream's log cannot, every instrument is withheld
and joined again from a snapshot. One request is in flight at a time, and each reply is one page.
"""

import logging
from collections.abc import Callable
from itertools import islice
from typing import Final, NamedTuple

from bookcast_core import kinds
from bookcast_core.book import Replica
from bookcast_core.feed import INSTRUMENTS_MAX, Feed
from bookcast_core.freshness import MS, SECOND, check_time, optional_time
from bookcast_core.joiner import Joiner, Verdict
from bookcast_core.log import NEVER
from bookcast_core.meters import Latencies
from bookcast_core.ports import Link, Network
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.mirror import Mirror
from bookcast_core.trunk.offer import LAGGING_NS, Offer
from bookcast_core.trunk.upstream import Upstream
from bookcast_core.wire import BAD_RECORD, PAGE_BYTES, Malformed, Record, unpack

_BATCHES_PER_TURN: Final = 256
_HELD_BYTES: Final = 64 << 20
_FETCH_INSTRUMENTS: Final = 512
_RETRY_NS: Final = 50 * MS
_PAGE_BYTES_MIN: Final = 2048
_STREAM_SILENT_NS: Final = 1500 * MS

_Proof = tuple[int, int | None]  # as of when, and when the source was last heard

log = logging.getLogger("bookcast.trunk")


class Outlet(NamedTuple):
    """Where a follower passes on each stream message that it has applied, and its timings."""

    forward: Callable[[bytes, int], None]
    latencies: Latencies


class Follower:
    def __init__(
        self,
        network: Network,
        offer: Offer,
        log_bytes: int,
        since_ns: int | None,
        counters: TrunkCounters,
        outlet: Outlet,
    ) -> None:
        """Events are backfilled from `since_ns` on the handler's clock, or from as far back as the log goes."""
        self.feed: Feed[Replica] = Feed(offer.name, offer.source, offer.epoch, offer.started_ns, log_bytes)
        self.feed.prove(offer.as_of_ns, offer.heard_ns)
        self.feed.batches.restart(offer.seq, offer.as_of_ns)
        self.mirror = Mirror(self.feed, counters)
        self.mirror.expect(offer.instruments)
        self.mirror.withheld_at_seq = offer.seq
        self.upstream: Upstream
        self._network = network
        self._counters = counters
        self._outlet = outlet
        self._since_ns = since_ns
        self._batches: Joiner[bytes] = Joiner(_HELD_BYTES, seq=offer.seq)
        self._stream: Link | None = None
        self._stream_heard_ns = 0
        self._stream_patience_ns = _STREAM_SILENT_NS
        self._excused_ns = NEVER  # when the upstream last reported a fault above it
        self._request_id = 0
        self._request_due_ns = 0
        self._request_connection = 0
        self._asked_ns: int | None = None  # while a request is in flight
        self._page_bytes = PAGE_BYTES

    def attach(self, upstream: Upstream) -> None:
        """Follow this upstream from now on. It must offer the same epoch."""
        self.close()
        self.upstream = upstream
        self._request_id += 1
        self._request_due_ns, self._asked_ns = 0, None

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    def trouble(self, now_ns: int) -> str | None:
        """What is wrong with the hop to the upstream."""
        if problem := self.upstream.problem(now_ns):
            return problem
        offer = self.upstream.offers.get(self.feed.name)
        if offer is None or offer.epoch != self.feed.epoch:
            return "no longer serves this epoch of the feed"
        if offer.fault:
            self._excused_ns = now_ns
        # News that a fault is over may come before the stream's next proof does.
        if now_ns - max(self.feed.proved_ns, self._excused_ns) > LAGGING_NS:
            return "is lagging" if now_ns - self._stream_heard_ns < LAGGING_NS else "has a silent stream"
        return None

    def turn(self) -> None:
        upstream, feed = self.upstream, self.feed
        messages = self._stream.receive(_BATCHES_PER_TURN) if self._stream else []
        now_ns = self._network.now_ns()
        for reply in upstream.replies.get(feed.epoch, ()):
            try:
                self._on_reply(reply, now_ns)
            except BAD_RECORD as error:
                self._refuse(error)
                self._request_due_ns = now_ns + SECOND
        for message in messages:
            self._stream_heard_ns = upstream.streamed_ns = now_ns
            try:
                self._on_stream(message, now_ns)
            except BAD_RECORD as error:
                self._refuse(error)
        self.mirror.close_runs()
        if clock := upstream.clocks.get(feed.epoch):
            feed.clock_offset_ns = clock.offset_ns
            if not upstream.failure:
                self._keep_subscribed(now_ns)
                self._recover(now_ns)
        if self._stream and self._stream.failure:
            self.close()

    def _keep_subscribed(self, now_ns: int) -> None:
        upstream = self.upstream
        if upstream.streamed_ns == now_ns and self.feed.arrival_age_ns < LAGGING_NS:
            self._stream_patience_ns = _STREAM_SILENT_NS
        if self._stream and upstream.heard_ns - self._stream_heard_ns > self._stream_patience_ns:
            # The node answers but its stream does not: a dead connection, or one huge batch on a slow link.
            self._stream_patience_ns = min(2 * self._stream_patience_ns, 60 * SECOND)
            self.close()
        if self._stream is None and upstream.heard_ns > self._stream_heard_ns:
            self._stream = self._network.follow(upstream.address._replace(port=upstream.stream_port), self.feed.topic)
            self._stream_heard_ns = now_ns
            if upstream.offers[self.feed.name].seq > self.feed.batches.head:
                self._batches.leave()

    def _refuse(self, error: Exception) -> None:
        if not self._counters.malformed_upstream:
            log.warning("upstream %s sent a malformed message: %s", self.upstream.address, error)
        self._counters.malformed_upstream += 1

    def _on_stream(self, message: bytes, now_ns: int) -> None:
        feed = self.feed
        match unpack(message):
            case [feed.epoch, [kinds.BATCH, int(seq), as_of_ns, list(records), *rest], *stamps] if seq < 1 << 62:
                proof = _proof(as_of_ns, rest)
                verdict = self._batches.offer(seq - 1, seq, message, len(message))
                if verdict is Verdict.APPLY:
                    self._apply(message, seq, proof, records)
                    self._time_arrival(stamps, now_ns)
                self._counters.holes += verdict is Verdict.GAP
                self._counters.overflows += verdict is Verdict.OVERFLOW
            case [feed.epoch, [kinds.BEAT, int(seq), as_of_ns, *rest], *_]:
                if seq == feed.batches.head:
                    feed.prove(*_proof(as_of_ns, rest))
                    feed.arrival_age_ns = now_ns - feed.proved_ns
                    self._outlet.forward(message, now_ns - feed.clock_offset_ns)
                elif seq > feed.batches.head and self._batches.seq is not None:
                    self._counters.holes += 1
                    self._batches.leave()
            case [feed.epoch, [int(kind), *_], *_] if kind not in (kinds.BATCH, kinds.BEAT):
                pass
            case _:
                raise Malformed("a stream message has the wrong header")

    def _apply(self, message: bytes, seq: int, proof: _Proof, records: list[bytes]) -> None:
        feed = self.feed
        as_of_ns = max(feed.as_of_ns, proof[0])
        try:
            self.mirror.apply(records, as_of_ns)
        except BAD_RECORD as error:
            self._refuse(error)
            offer = self.upstream.offers.get(feed.name)
            count = offer.instruments if offer and offer.epoch == feed.epoch else 0
            self._start_again(seq, count, "a malformed batch came from upstream")
            return
        feed.prove(*proof)
        feed.batches.append(seq, as_of_ns, message)
        self._counters.batches += 1
        self._outlet.forward(message, self._network.now_ns() - feed.clock_offset_ns)

    def _time_arrival(self, stamps: list[Record], now_ns: int) -> None:
        feed = self.feed
        feed.arrival_age_ns = now_ns - feed.proved_ns
        if stamps and stamps[-1][0] == kinds.STAMP:
            hop_ns = now_ns - feed.clock_offset_ns - check_time(stamps[-1][1])
            self._outlet.latencies[f"hop {feed.name}"].add(max(hop_ns, 0))

    def _apply_late(self, message: bytes) -> None:
        _, seq, as_of_ns, records, *rest = unpack(message)[1]
        if seq == self.feed.batches.head + 1:
            self._apply(message, self.feed.batches.head + 1, _proof(as_of_ns, rest), records)

    def _start_again(self, seq: int, instruments: int, reason: str) -> None:
        """Give up on the batches up to `seq`."""
        self.feed.batches.restart(seq, self.feed.as_of_ns)
        for instrument in self.mirror.copies:
            self.mirror.withhold(instrument, reason)
        self.mirror.expect(instruments)
        self.mirror.withheld_at_seq = seq

    def _recover(self, now_ns: int) -> None:
        upstream, feed = self.upstream, self.feed
        if self._asked_ns is not None:
            # Replies come in order, so the answer to a later poll proves that none is on its way.
            if upstream.connections == self._request_connection and upstream.answered_ns <= self._asked_ns:
                return
            self._asked_ns, self._page_bytes = None, max(self._page_bytes // 8, _PAGE_BYTES_MIN)
        if now_ns < self._request_due_ns:
            return
        request: Record
        if self._batches.seq is None:
            request = [kinds.REPLAY, feed.epoch, self._request_id + 1, feed.batches.head, self._page_bytes]
        elif self.mirror.unjoined:
            wanted = [[copy.id, cursor] for copy, cursor in islice(self.mirror.unjoined.items(), _FETCH_INSTRUMENTS)]
            request = [kinds.FETCH, feed.epoch, self._request_id + 1, self._since_ns, wanted, self._page_bytes]
        else:
            return
        self._request_id += 1
        self._asked_ns, self._request_connection = now_ns, upstream.connections
        upstream.send(request)

    def _on_reply(self, reply: list[Record], now_ns: int) -> None:
        feed = self.feed
        before = feed.batches.head
        if self._asked_ns is None or reply[0][2] != self._request_id:
            return
        # A page that takes long to cross the link holds up the polls that show the upstream to be alive.
        page_bytes = self._page_bytes * 2 if now_ns - self._asked_ns < SECOND else self._page_bytes // 2
        self._asked_ns, self._page_bytes = None, min(max(page_bytes, _PAGE_BYTES_MIN), PAGE_BYTES)
        match reply[0]:
            case [kinds.FETCHED, _, _, int(seq), *_]:
                progress = seq >= self.mirror.withheld_at_seq and self.mirror.load(reply[1:])
            case [kinds.REPLAYED, _, _, int(seq), int(count), None, *_] if (
                before < seq < 1 << 62 and count <= INSTRUMENTS_MAX
            ):
                log.warning("%s: batches %d to %d are lost; fetching snapshots", feed.name, before + 1, seq)
                self._start_again(seq, count, "batches were lost on the trunk")
                progress = self._rejoin_stream()
            case [kinds.REPLAYED, _, _, int(), int(), list(messages), *_]:
                for message in messages:
                    self._apply_late(message)
                self._counters.replayed += feed.batches.head - before
                progress = self._rejoin_stream() or feed.batches.head > before
            case _:
                raise Malformed("a reply has the wrong shape")
        self._request_due_ns = now_ns if progress else now_ns + _RETRY_NS

    def _rejoin_stream(self) -> bool:
        held = self._batches.join(self.feed.batches.head)
        for message in held or ():
            self._apply_late(message)
        return held is not None


def _proof(as_of_ns: object, rest: list[object]) -> _Proof:
    return check_time(as_of_ns), optional_time(rest[0]) if rest else None
