"""The reading end of the trunk: one subscription to one epoch of one feed.

Batches apply in order. A hole is filled by replay; if the upstream's log cannot, every instrument is withheld
and joined again from a snapshot. One request is in flight at a time, and each reply is one page.

It works in rounds: a reply, then what has come on the stream, then the next request. A long round takes many turns.
The feed's proof moves only when a whole batch has been applied, so nothing half done is ever shown as current.
"""

import logging
from collections.abc import Callable
from typing import Final, NamedTuple

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.replica import Replica
from bookcast_core.feed import INSTRUMENTS_MAX, Feed
from bookcast_core.freshness import MS, SECOND
from bookcast_core.log import NEVER
from bookcast_core.metering.meters import Latencies
from bookcast_core.protocol import kinds
from bookcast_core.protocol.trunk import Batch, Beat, Replayed, read_streamed
from bookcast_core.protocol.wire import Malformed
from bookcast_core.transport.ports import Link, Network
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.loader import Loader
from bookcast_core.trunk.mirror import BATCH_COST, INTERNAL_ERROR, RECORD_COST, Mirror
from bookcast_core.trunk.offer import LAGGING_NS, Offer
from bookcast_core.trunk.requester import PageRequester
from bookcast_core.trunk.upstream import Reply, Upstream
from bookcast_core.trunk.work import PART_BYTES, Job, Steps

_MESSAGES_AT_ONCE: Final = 16
_READS_PER_ROUND: Final = 16
_HELD_BYTES: Final = 64 << 20
_HELD_OVERHEAD: Final = 2048  # This also bounds how many batches are sorted to rejoin the stream.
_MESSAGE_BYTES_PER_COST: Final = 500
_FREED_ENTRIES_PER_COST: Final = 32
_STREAM_SILENT_NS: Final = 1500 * MS

log = logging.getLogger("bookcast.trunk")


class FollowerOutput(NamedTuple):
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
        output: FollowerOutput,
    ) -> None:
        """Events are backfilled from `since_ns` on the handler's clock, or from as far back as the log goes."""
        self.feed: Feed[Replica] = Feed(offer.name, offer.source, offer.epoch, offer.started_ns, log_bytes)
        self.feed.prove(offer.as_of_ns, offer.heard_ns)
        self.feed.batches.restart(offer.seq, offer.as_of_ns)
        self.mirror = Mirror(self.feed, counters)
        self.upstream: Upstream
        self._network = network
        self._counters = counters
        self._output = output
        self._since_ns = since_ns
        self._loader = Loader(self.mirror)
        self._requester = PageRequester()
        self._reply: Reply | None = None
        self._job: Job | None = Job(self.mirror.expect(offer.instruments))
        self._batches: Joiner[bytes] = Joiner(_HELD_BYTES, seq=offer.seq)
        self._stream: Link | None = None
        self._stream_heard_ns = 0
        self._stream_patience_ns = _STREAM_SILENT_NS
        self._excused_ns = NEVER  # when the upstream last reported a fault above it
        self._caught_up_ns = network.now_ns()  # when nothing was last left to read

    def attach(self, upstream: Upstream) -> None:
        """Follow this upstream from now on. It must offer the same epoch."""
        self.close()
        self.upstream = upstream
        self._requester.forget()

    def close(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None

    def dismantle(self) -> Steps:
        """Free an epoch that is over. An instrument that someone still holds stays whole."""
        mirror, self._job = self.mirror, None
        mirror.forget_changes()
        mirror.unjoined.clear()
        for pool in self.feed.pools:
            pool.forget()
        while mirror.copies:
            yield RECORD_COST + mirror.copies[-1].objects() // _FREED_ENTRIES_PER_COST
            mirror.copies.pop()
        yield len(self.feed.batches.items) // _FREED_ENTRIES_PER_COST
        self.feed.batches.restart(self.feed.batches.head, self.feed.as_of_ns)

    def is_busy(self, now_ns: int) -> bool:
        """Any lag is then this node's own."""
        return now_ns - self._caught_up_ns > LAGGING_NS // 2

    def trouble(self, now_ns: int) -> str | None:
        """What is wrong with the hop to the upstream."""
        if problem := self.upstream.problem(now_ns):
            return problem
        offer = self._offer()
        if offer is None:
            return "no longer serves this epoch of the feed"
        if offer.fault:
            self._excused_ns = now_ns
        # News that a fault is over may come before the stream's next proof does.
        if now_ns - max(self.feed.proved_ns, self._excused_ns) <= LAGGING_NS:
            return None
        if self.is_busy(now_ns):
            return "has sent more than this node has yet taken in"
        return "is lagging" if now_ns - self._stream_heard_ns < LAGGING_NS else "has a silent stream"

    def turn(self, allowance: int) -> bool:
        """True if work is left. It raises nothing: after a bug of its own it loads the feed again."""
        try:
            return self._work(allowance)
        except Exception:
            self._counters.note_bug(f"following {self.feed.name}")
            self._job = Job(self._skip_to_newest(INTERNAL_ERROR))
            return False

    def _work(self, allowance: int) -> bool:
        upstream, feed = self.upstream, self.feed
        for reply in upstream.replies.get(feed.epoch, ()):
            if self._requester.accept(reply.header.request_id, self._network.now_ns()):
                self._reply = reply
        if clock := upstream.clocks.get(feed.epoch):
            feed.clock_offset_ns = clock.offset_ns
        job = self._job or Job(self._round())
        try:
            self._job = None if job.run(allowance) else job
        finally:
            self.mirror.close_runs()
        if self._job:
            return True
        now_ns = self._network.now_ns()
        if clock and not upstream.failure:
            self._keep_subscribed(now_ns)
            if not self._reply and self._requester.is_ready(upstream, now_ns):
                self._ask(now_ns)
        if self._stream and self._stream.failure:
            self.close()
        return self._reply is not None

    def _offer(self) -> Offer | None:
        offer = self.upstream.offers.get(self.feed.name)
        return offer if offer and offer.epoch == self.feed.epoch else None

    def _keep_subscribed(self, now_ns: int) -> None:
        upstream, offer = self.upstream, self._offer()
        if self._stream and upstream.heard_ns - self._stream_heard_ns > self._stream_patience_ns:
            # The node answers but its stream does not: a dead connection, or one huge batch on a slow link.
            self._stream_patience_ns = min(2 * self._stream_patience_ns, 60 * SECOND)
            self.close()
        if self._stream is None and offer and upstream.heard_ns > self._stream_heard_ns:
            self._stream = self._network.follow(upstream.address._replace(port=upstream.stream_port), self.feed.topic)
            self._stream_heard_ns = now_ns
            if offer.seq > self.feed.batches.head:
                self._batches.leave()

    def _ask(self, now_ns: int) -> None:
        feed = self.feed
        if self._batches.seq is None:
            self._requester.ask(self.upstream, kinds.REPLAY, feed.epoch, [feed.batches.head], now_ns)
        elif wanted := self._loader.choose(now_ns):
            self._requester.ask(self.upstream, kinds.FETCH, feed.epoch, [self._since_ns, wanted], now_ns)

    def _round(self) -> Steps:
        reply, self._reply = self._reply, None
        if reply:
            try:
                yield from self._on_reply(reply)
            except Malformed as error:
                self._refuse(error)
                self._requester.due_ns = self._network.now_ns() + SECOND
        for _ in range(_READS_PER_ROUND):
            messages = self._stream.receive(_MESSAGES_AT_ONCE) if self._stream else []
            if messages:
                self._stream_heard_ns = self.upstream.streamed_ns = now_ns = self._network.now_ns()
                for message in messages:
                    if len(message) > PART_BYTES:
                        yield len(message) // _MESSAGE_BYTES_PER_COST
                    try:
                        record, sent_ns = read_streamed(message, self.feed.epoch)
                        if isinstance(record, Batch) and self._is_next(record, message):
                            yield from self._apply(message, record)
                            self._time_arrival(sent_ns, now_ns)
                        elif isinstance(record, Beat):
                            self._on_beat(record, message, now_ns)
                    except Malformed as error:
                        self._refuse(error)
                self._stream_heard_ns = self._network.now_ns()  # Time spent on the messages is not silence.
                if self.feed.arrival_age_ns < LAGGING_NS:
                    self._stream_patience_ns = _STREAM_SILENT_NS
            if len(messages) < _MESSAGES_AT_ONCE:
                self._caught_up_ns = self._network.now_ns()
                return

    def _refuse(self, error: Malformed) -> None:
        self._counters.note_malformed(f"a message from upstream {self.upstream.address}", error)

    def _is_next(self, batch: Batch, message: bytes) -> bool:
        """A batch that comes too early is held until the hole before it is filled."""
        verdict = self._batches.offer(batch.seq - 1, batch.seq, message, len(message) + _HELD_OVERHEAD)
        if verdict is Verdict.APPLY:
            return True
        self._counters.holes += verdict is Verdict.GAP
        self._counters.overflows += verdict is Verdict.OVERFLOW
        return False

    def _on_beat(self, beat: Beat, message: bytes, now_ns: int) -> None:
        feed = self.feed
        if beat.seq == feed.batches.head:
            feed.prove(beat.as_of_ns, beat.heard_ns)
            feed.arrival_age_ns = now_ns - feed.proved_ns
            self._output.forward(message, now_ns - feed.clock_offset_ns)
        elif beat.seq > feed.batches.head and self._batches.seq is not None:
            self._counters.holes += 1
            self._batches.leave()

    def _time_arrival(self, sent_ns: int | None, now_ns: int) -> None:
        feed = self.feed
        feed.arrival_age_ns = now_ns - feed.proved_ns
        if sent_ns is not None:
            self._output.latencies[f"hop {feed.name}"].add(max(now_ns - feed.clock_offset_ns - sent_ns, 0))

    def _apply(self, message: bytes, batch: Batch) -> Steps:
        feed = self.feed
        as_of_ns = max(feed.as_of_ns, batch.as_of_ns)
        try:
            yield from self.mirror.take(batch.encoded_records, as_of_ns, len(message))
        except Malformed as error:
            self._refuse(error)
            offer = self._offer()
            yield from self._start_again(
                batch.seq, offer.instruments if offer else 0, "a malformed batch came from upstream"
            )
            return
        feed.prove(batch.as_of_ns, batch.heard_ns)
        feed.batches.append(batch.seq, as_of_ns, message)
        self._counters.batches += 1
        self._output.forward(message, self._network.now_ns() - feed.clock_offset_ns)

    def _apply_late(self, messages: list[bytes]) -> Steps:
        for message in messages:
            yield BATCH_COST + len(message) // _MESSAGE_BYTES_PER_COST
            batch, _ = read_streamed(message, self.feed.epoch)
            if isinstance(batch, Batch) and batch.seq == self.feed.batches.head + 1:
                yield from self._apply(message, batch)

    def _start_again(self, seq: int, instruments: int, reason: str) -> Steps:
        """Give up on the batches up to `seq`. The head moves last, as our own followers take it to cover every book."""
        self.mirror.hold_for(())
        for instrument in self.mirror.copies:
            yield RECORD_COST
            self.mirror.withhold(instrument, reason)
        yield from self.mirror.expect(instruments)
        yield len(self.feed.batches.items) // _FREED_ENTRIES_PER_COST
        self.feed.batches.restart(seq, self.feed.as_of_ns)

    def _skip_to_newest(self, reason: str) -> Steps:
        offer = self._offer()
        seq = max(self.feed.batches.head, self._batches.seq or 0, offer.seq if offer else 0)
        yield from self._start_again(seq, offer.instruments if offer else 0, reason)
        self._batches = Joiner(_HELD_BYTES, seq=seq)

    def _on_reply(self, reply: Reply) -> Steps:
        feed, page = self.feed, reply.header
        before = feed.batches.head
        if not isinstance(page, Replayed):
            yield from self._loader.load(page.head, reply.records)
            if self._loader.progress:
                self._requester.due_ns = 0
            return
        if page.batches is not None:
            yield from self._apply_late(page.batches)
            self._counters.replayed += feed.batches.head - before
        elif before < page.head and page.instruments <= INSTRUMENTS_MAX:
            log.warning("%s: batches %d to %d are lost; fetching snapshots", feed.name, before + 1, page.head)
            yield from self._start_again(page.head, page.instruments, "batches were lost on the trunk")
        else:
            raise Malformed("a replay's sequence or instrument count is out of range")
        held = self._batches.join(feed.batches.head)
        yield from self._apply_late(held or [])
        if held is not None or feed.batches.head > before:
            self._requester.due_ns = 0
