"""The relay's turn: read requests, drain the trunk, sweep, then do chores. Each part has a bounded time."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Final

from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.protocol.wire import CloseReason, requests
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Listener, Network
from bookcast_core.trunk.failover import Feeds, Slot
from bookcast_core.trunk.follower import Outlet
from bookcast_core.trunk.server import REQUESTS, TrunkServer
from bookcast_relay.chores import STEP_COST, Budget
from bookcast_relay.fanout.pace import Pace
from bookcast_relay.fanout.proof import proof_of, proved
from bookcast_relay.fanout.sweep import Sweep
from bookcast_relay.limits import Limits
from bookcast_relay.session.registry import Sessions
from bookcast_relay.session.reporting import report_sessions
from bookcast_relay.session.state import Close

_TICK_NS: Final = 100 * MS
_REQUESTS_NS: Final = 8 * MS
_REQUESTS_AT_ONCE: Final = 32
_TRUNK_REQUEST_COST: Final = 30
_SENDING_NS_MAX: Final = 28 * MS
_SPARE_NS_MIN: Final = MS
_SPARE_NS_MAX: Final = 8 * MS
_SPARE_NS_WHEN_LATE: Final = 5 * MS  # in a turn that has already taken `_LATE_NS`
_LATE_NS: Final = 15 * MS
_FULL_NS: Final = 25 * MS
_UNHURRIED_PER_STEP: Final = 64
_DRAIN_STEP_NS: Final = 4 * MS
_DRAIN_NS_MAX: Final = 10_000 * MS
_DRAIN_RETRY_MS: Final = 500
_DRAIN_NS_PER_TURN: Final = 4 * MS
_SLACK_NS_MAX: Final = 500 * MS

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
        outlet = Outlet(self._trunk.forward, self._latencies)
        self.feeds = Feeds(
            network, upstreams, node_id, self._name, limits.log_bytes, outlet, self._oldest_needed_ns, listener.address
        )
        self._network = network
        self._listener = listener
        self._node_id = node_id
        self._pace = Pace(network.now_ns, sending_ns_max)
        self._request_bytes = limits.request_bytes
        self._delivery = self.sessions.delivery
        self._sweep = Sweep(self._delivery, self.sessions.directory)
        self._received: deque[tuple[bytes, bytes]] = deque()  # the few that the last turn had no time for
        self._behind_since_ns: int | None = None  # while more requests wait than a turn can read
        self._announced: object = None
        self._has_directory = self._chores_put_off = False
        self._tick_ns = self._drain_total = 0

    def turn(self) -> int:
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
        # A turn's sockets are served after it, so its length delays acknowledgements several times over.
        delay_ns = clock() - (self._behind_since_ns or started_ns)
        delivery.slack_ns = min(max(4 * delay_ns, delivery.slack_ns * 7 // 8), _SLACK_NS_MAX)
        if busy or delivery.urgent or delivery.broken or self._is_ready() != sessions.service.ready:
            return now_ns
        return delivery.cadences.next_due_ns(min(wake_ns, self._tick_ns))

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
        """Returns when it is next due."""
        delivery, wake_ns, slots = self._delivery, self.feeds.turn(), self.feeds.slots.values()
        for slot in slots:
            self._serve(slot)
        delivery.advance_proof(proof_of([slot.serving.feed if slot.serving else None for slot in slots]))
        now_ns = self._network.now_ns()
        delivery.cadences.schedule(delivery.proof, now_ns)
        self._announce(now_ns)
        return wake_ns

    def _read_requests(self) -> bool:
        """True if more may be waiting. A message's time is read after the message, as a clock bound needs."""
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
                detail = f"a message may have {self._request_bytes:,} bytes (--max-request-bytes)"
                raise Close(CloseReason.LIMIT_EXCEEDED, detail)
            records = requests(message)
            first = next(records)
            if first[0] not in REQUESTS:
                return self.sessions.on_message(peer, message, first, records, now_ns)
            self._trunk.serve(peer, first, turn_ns)
        except Exception as error:
            return self.sessions.refuse(peer, error, now_ns) + len(message) // 1000
        return _TRUNK_REQUEST_COST + len(message) // 1000

    def _serve(self, slot: Slot) -> None:
        follower = slot.follower
        if slot.serving:
            self._sweep.sweep(slot.number, slot.serving.mirror)
        if slot.serving is not follower:
            follower.mirror.forget_changes()
            if not follower.mirror.unjoined:
                if slot.serving:
                    del self._trunk.feeds[slot.serving.feed.epoch]
                slot.serving = follower
                self._trunk.feeds[follower.feed.epoch] = follower.feed
                self._sweep.adopt(slot, several=len(self.feeds.slots) > 1)
                log.info("serving %s: %d instruments", follower.feed.name, len(follower.feed.instruments))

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
        """A step of each kind of work, by turns, for a share of the time already taken. True if work is left."""
        sessions, delivery, cadences = self.sessions, self._delivery, self._delivery.cadences
        waiting = delivery.ending, delivery.upkeep, delivery.chores, delivery.needy, cadences.rounds, delivery.unhurried
        if not any(waiting):
            return False
        # One step can be a whole snapshot, which a turn that has just loaded another has no room for.
        self._chores_put_off = taken_ns > _FULL_NS and not self._chores_put_off
        if self._chores_put_off:
            return True
        spare_ns = max(taken_ns // (1 if sessions.in_storm else 4), _SPARE_NS_MIN)
        budget = Budget(
            self._network.now_ns, min(spare_ns, _SPARE_NS_WHEN_LATE if taken_ns > _LATE_NS else _SPARE_NS_MAX)
        )
        while True:
            cost = sessions.close_ending(budget.now_ns)
            cost += sum(chores.step() for chores in (delivery.upkeep, delivery.chores) if chores)
            cost += sessions.work(self._network.now_ns())
            views_cost = 0
            while cadences.rounds and views_cost < STEP_COST:
                views_cost += cadences.publish_one(delivery.unhurried)
            if delivery.unhurried:
                cost += delivery.send_unhurried(_UNHURRIED_PER_STEP, self._network.now_ns())
            if not (budget.spend(cost + views_cost) and any(waiting)):
                return any(waiting)

    def _drain(self, since_ns: int, now_ns: int) -> bool:
        """Sessions go at a steady pace, so that the other relays see no storm. True if it is behind that pace."""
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

    def _oldest_needed_ns(self) -> int:
        proofs = (session.backlogs[0].proof for session in self.sessions.by_peer.values() if session.backlogs)
        return min(
            (time_ns for proof in proofs for time_ns in proved(proof) if time_ns is not None), default=FAR_FUTURE
        )

    def _identify(self) -> dict[str, Any]:
        unreached = self.feeds.unreached(self._network.now_ns())
        return {"role": self._role, "node": self._node_id, "above": self.feeds.above(), "unreached": unreached}
