"""The relay's turn: read requests, drain the trunk, sweep, then do chores. Each part has a bounded time."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Final

from bookcast_core.freshness import MS
from bookcast_core.protocol.requests import TrunkRequest, read_requests
from bookcast_core.protocol.wire import CloseReason
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Listener, Network
from bookcast_core.trunk.failover import FeedSelector, Slot
from bookcast_core.trunk.follower import FollowerOutput
from bookcast_core.trunk.server import TrunkServer
from bookcast_relay.chores import Budget
from bookcast_relay.fanout.pace import Pace
from bookcast_relay.fanout.proof import proof_of
from bookcast_relay.fanout.sweep import Sweep
from bookcast_relay.limits import Limits
from bookcast_relay.session.close import Close, over_limit
from bookcast_relay.session.registry import Sessions
from bookcast_relay.session.reporting import report_sessions

_TICK_NS: Final = 100 * MS
_REQUESTS_NS: Final = 8 * MS
_REQUESTS_AT_ONCE: Final = 32
_TRUNK_REQUEST_COST: Final = 30
_SENDING_NS_MAX: Final = 28 * MS
_DRAIN_STEP_NS: Final = 4 * MS
_DRAIN_NS_MAX: Final = 10_000 * MS
_DRAIN_RETRY_MS: Final = 500
_DRAIN_NS_PER_TURN: Final = 4 * MS

log = logging.getLogger("bookcast.relay")


class Relay:
    def __init__(
        self,
        network: Network,
        listener: Listener,
        upstreams: Sequence[Address],
        node_id: str,
        limits: Limits,
        sending_ns_max: int = _SENDING_NS_MAX,
        public: Address | None = None,
    ) -> None:
        """`sending_ns_max` is for a listener that does most of the work of a send after the turn.

        `public` is where clients reach it, if that is not where operators do.
        """
        self.finished = False
        self._role, self._name = limits.role, f"{limits.role} {public or listener.address}"
        self._trunk = TrunkServer(listener, self._identify, self.report)
        self._latencies = self._trunk.monitor.latencies
        self.sessions = Sessions(listener, limits, self._latencies, network.now_ns)
        output = FollowerOutput(self._trunk.forward, self._latencies)
        self.feeds = FeedSelector(
            network,
            upstreams,
            node_id,
            self._name,
            limits.log_bytes,
            output,
            self.sessions.oldest_needed_ns,
            listener.address,
        )
        self._network = network
        self._listener = listener
        self._node_id = node_id
        self._pace = Pace(network.now_ns, sending_ns_max)
        self._request_bytes = limits.request_bytes
        self._delivery = self.sessions.delivery
        self._sweep = Sweep(self._delivery, self.sessions.directory)
        self._received: deque[tuple[bytes, bytes]] = deque()  # The last turn had no time for these requests.
        self._behind_since_ns: int | None = None  # This is set while more requests wait than a turn can read.
        self._announced: object = None
        self._has_directory = False
        self._tick_ns = self._drain_total = 0

    def turn(self, unread_since_ns: int | None = None) -> int:
        sessions, delivery, clock = self.sessions, self._delivery, self._network.now_ns
        started_ns = clock()
        busy = self._read_requests()
        self._behind_since_ns = (self._behind_since_ns or started_ns) if busy else None
        batches, wake_ns = self.feeds.counters.batches, started_ns
        if not self._pace.is_sending:
            trunk_ns, wake_ns = clock(), self._read_trunk()
            now_ns = clock()
            self._pace.note_reading(now_ns - started_ns, now_ns - trunk_ns, len(sessions.by_peer), more=self.feeds.busy)
        self._pace.send(delivery, started_ns, storm=sessions.in_storm)
        now_ns = clock()
        if now_ns >= self._tick_ns:
            self._tick(now_ns)
        now_ns = clock()
        if self.feeds.counters.batches != batches:
            self._latencies["processing"].add(now_ns - started_ns)
        busy |= self._use_spare_time(now_ns - started_ns)
        if (since_ns := self._trunk.followers.draining_since_ns) is not None:
            busy |= self._drain(since_ns, now_ns)
        delivery.note_delay(clock() - min(self._behind_since_ns or started_ns, unread_since_ns or started_ns))
        if busy or self._is_ready() != sessions.service.ready:
            return now_ns
        return delivery.next_due_ns(now_ns, min(wake_ns, self._tick_ns))

    def report(self, sessions: int) -> dict[str, Any]:
        now_ns, feeds = self._network.now_ns(), self.feeds
        report = self._trunk.report(now_ns) | report_sessions(self.sessions, sessions, now_ns)
        report["name"], report["upstreams"] = self._name, [str(upstream.address) for upstream in feeds.upstreams]
        report["neighbours"] |= {
            str(each.address): f"{each.role} {each.address}" for each in feeds.upstreams if each.role
        }
        report["counters"] |= asdict(self.sessions.counters) | asdict(feeds.counters)
        report["alerts"] += (
            [*feeds.refusals, *self._sweep.conflicts.values()] if report["feeds"] else [feeds.waiting_for(now_ns)]
        )
        for feed in report["feeds"]:
            feed |= feeds.describe_hop(feed["name"])
        return report

    def stop(self) -> None:
        self._trunk.followers.request_drain(self._trunk.feeds, self._network.now_ns(), force=True)

    def _read_trunk(self) -> int:
        """Reads the feeds and sweeps what they brought. Returns when they next need a turn."""
        delivery, wake_ns, slots = self._delivery, self.feeds.turn(), self.feeds.slots.values()
        for slot in slots:
            self._serve(slot)
        now_ns = self._network.now_ns()
        delivery.end_sweep(proof_of([slot.serving.feed if slot.serving else None for slot in slots]), now_ns)
        self._announce(now_ns)
        return wake_ns

    def _read_requests(self) -> bool:
        """Returns True if more may be waiting. The clock is read after each message, as `ClockBound` requires."""
        received = self._received
        if not received:
            received += self._listener.receive(_REQUESTS_AT_ONCE)
        self.sessions.enforce_grants()
        if not received:
            return False
        budget = Budget(self._network.now_ns, _REQUESTS_NS)
        turn_ns = budget.now_ns
        while received:
            peer, message = received.popleft()
            cost = self._on_request(peer, message, turn_ns, budget.now_ns)
            if not received:
                received += self._listener.receive(_REQUESTS_AT_ONCE)
            if not budget.spend(cost):
                break
        return bool(received)

    def _on_request(self, peer: bytes, message: bytes, turn_ns: int, now_ns: int) -> int:
        """Returns the cost."""
        try:
            if len(message) > self._request_bytes:
                raise over_limit(f"a message may have {self._request_bytes:,} bytes (--max-request-bytes)")
            records = read_requests(message)
            first = next(records)
            if not isinstance(first, TrunkRequest):
                return self.sessions.on_message(peer, message, first, records, now_ns)
            self._trunk.serve(peer, first, turn_ns)
        except Exception as error:
            return self.sessions.refuse(peer, error, now_ns) + len(message) // 1000
        return _TRUNK_REQUEST_COST + len(message) // 1000

    def _serve(self, slot: Slot) -> None:
        if slot.serving:
            self._sweep.sweep(slot.number, slot.serving.mirror)
        slot.forget_changes()
        if slot.has_loaded_epoch:
            if old := slot.adopt():
                del self._trunk.feeds[old.feed.epoch]
            feed = slot.follower.feed
            self._trunk.feeds[feed.epoch] = feed
            self._sweep.adopt(slot, several=len(self.feeds.slots) > 1)
            log.info("serving %s: %d instruments", feed.name, len(feed.instruments))

    def _announce(self, now_ns: int) -> None:
        serving = [(slot.number, slot.serving.feed) for slot in self.feeds.slots.values() if slot.serving]
        unreached = self.feeds.unreached(now_ns)
        news = [(number, feed.epoch, feed.fault, feed.ended_at) for number, feed in serving], unreached
        if news != self._announced:
            self.sessions.announce(None, None if serving else {"fault": self.feeds.waiting_for(now_ns)})
            for number, feed in serving:
                description = {"name": feed.name, "source": feed.source, "epoch": feed.epoch, "fault": feed.fault}
                rare = {"ended_at": feed.ended_at, "unreached": unreached}
                self.sessions.announce(number, description | {key: each for key, each in rare.items() if each})
            self._announced = news
            self._has_directory |= bool(serving) and len(serving) == len(self.feeds.slots)
        self.sessions.set_ready(self._is_ready())

    def _is_ready(self) -> bool:
        return self._has_directory and not self._sweep.adopting

    def _tick(self, now_ns: int) -> None:
        self._tick_ns = now_ns + _TICK_NS
        self.sessions.tick(now_ns)
        taken, given = self.feeds.counters, self.sessions.counters
        totals = {"updates": taken.updates, "events": taken.events}
        totals |= {"messages": given.messages_sent, "bytes": given.bytes_sent}
        self._trunk.monitor.tick(self._trunk.feeds.values(), totals, now_ns)

    def _use_spare_time(self, taken_ns: int) -> bool:
        """Gives each kind of waiting work a step in turn, until the spare time is used. True if work is left."""
        sessions, delivery = self.sessions, self._delivery
        if not delivery.has_spare_work:
            return False
        budget = self._pace.spare_time(taken_ns, storm=sessions.in_storm)
        while budget and delivery.has_spare_work:
            cost = sessions.close_ending(budget.now_ns) + delivery.step_chores()
            cost += sessions.work(self._network.now_ns()) + delivery.step_unhurried(self._network.now_ns)
            if not budget.spend(cost):
                break
        return delivery.has_spare_work

    def _drain(self, since_ns: int, now_ns: int) -> bool:
        """Closes sessions at a steady pace, so that other relays are not flooded. True if it is behind that pace."""
        sessions = self.sessions
        if sessions.refusal is None:
            log.info("draining %d sessions", len(sessions.by_peer))
            sessions.refusal = Close(CloseReason.DRAINING, f"the {self._role} is draining", _DRAIN_RETRY_MS)
            self._drain_total = len(sessions.by_peer)
        step_ns = min(_DRAIN_STEP_NS, _DRAIN_NS_MAX // (self._drain_total + 1))
        budget = Budget(self._network.now_ns, _DRAIN_NS_PER_TURN)
        while len(sessions.by_peer) > max(0, self._drain_total - (now_ns - since_ns) // step_ns):
            if not budget.spend(sessions.close(next(iter(sessions.by_peer)), sessions.refusal, now_ns)):
                return True
        if not sessions.by_peer and self._trunk.followers.have_left(self._trunk.feeds, now_ns):
            self.feeds.close()
            self.finished = True
        return False

    def _identify(self) -> dict[str, Any]:
        unreached = self.feeds.unreached(self._network.now_ns())
        return {"role": self._role, "node": self._node_id, "above": self.feeds.above(), "unreached": unreached}
