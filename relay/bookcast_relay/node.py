"""The relay's turn: drain the trunk, sweep, then spend a bounded time on those who are behind."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any, Final

from bookcast_core import kinds
from bookcast_core.address import Address
from bookcast_core.book import Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.ports import Listener, Network
from bookcast_core.trunk.feeds import Feeds, Slot
from bookcast_core.trunk.follower import Outlet
from bookcast_core.trunk.mirror import Mirror
from bookcast_core.trunk.server import REQUESTS, TrunkServer
from bookcast_core.wire import BAD_RECORD, CloseReason, pack, requests
from bookcast_relay.channel import Channel, Outboxes
from bookcast_relay.limits import Limits
from bookcast_relay.reporting import report_sessions
from bookcast_relay.session import Close
from bookcast_relay.sessions import Sessions

_REQUESTS_PER_TURN: Final = 1024
_TICK_NS: Final = 100 * MS
_SPARE_NS_MIN: Final = MS
_SPARE_NS_MAX: Final = 12 * MS
_CHORES_PER_ROUND: Final = 8
_DRAIN_STEP_NS: Final = 4 * MS
_DRAIN_NS_MAX: Final = 10_000 * MS
_DRAIN_RETRY_MS: Final = 500
_SLACK_NS_MAX: Final = 500 * MS

log = logging.getLogger("bookcast.relay")


class Relay:
    def __init__(
        self, network: Network, listener: Listener, upstreams: Sequence[Address], node_id: str, limits: Limits
    ) -> None:
        self.finished = False
        self._trunk = TrunkServer(listener, self._identify, self.report)
        self._latencies = self._trunk.monitor.latencies
        self.sessions = Sessions(listener, limits, self._latencies)
        outlet, label = Outlet(self._trunk.forward, self._latencies), f"relay {listener.address}"
        self.feeds = Feeds(
            network, upstreams, node_id, label, limits.log_bytes, outlet, self._oldest_needed_ns, listener.address
        )
        self._network = network
        self._listener = listener
        self._node_id = node_id
        self._delivery = self.sessions.delivery
        self._channels: dict[int, dict[int, Channel]] = {}  # by slot and id
        self._conflicts: dict[int, str] = {}  # by slot: the first instrument that another feed already had
        self._bars_closed: dict[int, object] = {}  # by slot
        self._announced: object = None
        self._tick_ns = self._drain_total = 0

    def turn(self) -> int:
        delivery, clock = self._delivery, self._network.now_ns
        # One from each session at least, or acknowledgements would queue and make sound sessions look slow.
        received = self._listener.receive(_REQUESTS_PER_TURN + len(self.sessions.by_peer))
        started_ns = clock()
        self.sessions.enforce_grants(started_ns)
        for peer, message in received:
            self._on_request(peer, message, started_ns)
        batches = self.feeds.counters.batches
        wake_ns = self.feeds.turn()
        for slot in self.feeds.slots.values():
            self._sweep(slot)
        delivery.proof = tuple(
            slot.serving.feed.proved_ns if slot.serving else None for slot in self.feeds.slots.values()
        )
        now_ns = clock()
        wake_ns = min(wake_ns, delivery.cadences.schedule(delivery.proof, now_ns))
        self._announce(now_ns)
        delivery.send_urgent(now_ns, len(self.sessions.by_peer), now_ns - started_ns, storm=self.sessions.in_storm)
        if now_ns >= self._tick_ns:
            self._tick_ns = now_ns + _TICK_NS
            self.sessions.tick(now_ns)
            taken, given = self.feeds.counters, self.sessions.counters
            totals = {"updates": taken.updates, "events": taken.events}
            totals |= {"messages": given.messages_sent, "bytes": given.bytes_sent}
            self._trunk.monitor.tick(self._trunk.feeds.values(), totals, now_ns)
        now_ns = clock()
        if self.feeds.counters.batches != batches:
            self._latencies["processing"].add(now_ns - started_ns)
        spare_ns = (now_ns - started_ns) // (1 if self.sessions.in_storm else 4)
        busy = self._use_spare_time(now_ns + min(max(spare_ns, _SPARE_NS_MIN), _SPARE_NS_MAX))
        self.sessions.close_the_lost(now_ns)
        if (since_ns := self._trunk.followers.draining_since_ns) is not None:
            self._drain(since_ns, now_ns)
        # A turn's sockets are served after it, so its length delays acknowledgements several times over.
        delivery.slack_ns = min(max(4 * (clock() - started_ns), delivery.slack_ns * 7 // 8), _SLACK_NS_MAX)
        return now_ns if busy or delivery.urgent else min(wake_ns, self._tick_ns)

    def report(self, sessions: int) -> dict[str, Any]:
        now_ns, feeds = self._network.now_ns(), self.feeds
        report = self._trunk.report(now_ns) | report_sessions(self.sessions, sessions, now_ns)
        report["upstreams"] = [str(upstream.address) for upstream in feeds.upstreams]
        report["counters"] = asdict(self.sessions.counters) | asdict(feeds.counters)
        report["alerts"] += (
            [*feeds.refusals, *self._conflicts.values()] if report["feeds"] else [feeds.waiting_for(now_ns)]
        )
        for feed in report["feeds"]:
            feed |= feeds.describe_hop(feed["name"])
        return report

    def stop(self) -> None:
        self._trunk.followers.request_drain(self._trunk.feeds, self._network.now_ns(), force=True)

    def _drain(self, since_ns: int, now_ns: int) -> None:
        """Sessions go at a steady pace, so that the other relays see no storm."""
        sessions = self.sessions
        if sessions.refusal is None:
            log.info("draining %d sessions", len(sessions.by_peer))
            sessions.refusal = Close(CloseReason.DRAINING, "the relay is draining", _DRAIN_RETRY_MS)
            self._drain_total = len(sessions.by_peer)
        step_ns = min(_DRAIN_STEP_NS, _DRAIN_NS_MAX // (self._drain_total + 1))
        while len(sessions.by_peer) > max(0, self._drain_total - (now_ns - since_ns) // step_ns):
            sessions.close(next(iter(sessions.by_peer)), sessions.refusal, now_ns)
        if not sessions.by_peer and self._trunk.followers.have_left(self._trunk.feeds, now_ns):
            self.feeds.close()
            self.finished = True

    def _on_request(self, peer: bytes, message: bytes, now_ns: int) -> None:
        sessions = self.sessions
        try:
            records = list(requests(message))
            if records[0][0] in REQUESTS:
                self._trunk.serve(peer, records[0], now_ns)
            elif not sessions.said_goodbye(peer):
                sessions.on_message(peer, records, now_ns)
        except BAD_RECORD as error:
            sessions.counters.malformed += 1
            sessions.close(peer, Close(CloseReason.PROTOCOL_ERROR, f"malformed request: {error}"), now_ns)

    def _sweep(self, slot: Slot) -> None:
        """`delivery.proof` is still last turn's here, which is right for whatever now leaves the sweep."""
        delivery, follower = self._delivery, slot.follower
        if slot.serving:
            mirror, channels = slot.serving.mirror, self._channels[slot.number]
            to_send = delivery.urgent
            self._sweep_states(mirror, channels)
            for copy, events in mirror.happened.items():
                if channel := channels.get(copy.id):
                    channel.sweep_events(events, to_send)
                    for attachment in list(channel.splicing):
                        delivery.queue(attachment)
            if mirror.shifted:
                for copy in mirror.shifted:
                    for attachment in channels[copy.id].attachments if copy.id in channels else ():
                        delivery.queue(attachment)
                        if copy.withheld:
                            attachment.state_seq, attachment.synced = None, False
                self._list(slot, mirror.feed, mirror.shifted)
            if mirror.feed.bars_closed != self._bars_closed.get(slot.number):
                self._bars_closed[slot.number] = mirror.feed.bars_closed
                for channel in channels.values():
                    channel.sweep_closed(to_send)
            mirror.forget_changes()
        if slot.serving is not follower:
            follower.mirror.forget_changes()
            if not follower.mirror.unjoined:
                self._adopt(slot)

    def _sweep_states(self, mirror: Mirror, channels: dict[int, Channel]) -> None:
        delivery, changed = self._delivery, mirror.changed
        to_send, with_next_heartbeat = delivery.urgent, Outboxes()
        for instrument_id, digests in mirror.verified.items():
            if channel := channels.get(instrument_id):
                channel.note_digest()
                if digests:
                    channel.sweep_state(digests, to_send if instrument_id in changed else with_next_heartbeat)
        for instrument_id, records in changed.items():
            if channel := channels.get(instrument_id):
                channel.sweep_state(records, to_send)
                while channel.ahead:
                    delivery.queue(channel.ahead.pop())

    def _adopt(self, slot: Slot) -> None:
        """Serve the epoch that has just finished loading."""
        if slot.serving:
            del self._trunk.feeds[slot.serving.feed.epoch]
            for channel in self._channels[slot.number].values():
                self.sessions.directory.unlist(channel, slot.number)
        slot.serving = slot.follower
        feed = self._trunk.feeds[slot.serving.feed.epoch] = slot.serving.feed
        self._channels[slot.number] = {}
        self._conflicts.pop(slot.number, None)
        self._delivery.change_epoch(slot.number, feed.proved_ns, self.sessions.by_peer.values())
        self._list(slot, feed, feed.instruments)
        log.info("serving %s: %d instruments", feed.name, len(feed.instruments))

    def _list(self, slot: Slot, feed: Feed[Replica], copies: Iterable[Instrument[Replica]]) -> None:
        channels, directory = self._channels[slot.number], self.sessions.directory
        several = len(self.feeds.slots) > 1
        listed: dict[str, Channel] = {}
        for copy in copies:
            if copy.name and copy.id not in channels:
                channel = Channel(feed, copy, pack([kinds.FROM, slot.number]) if several else b"")
                if owner := directory.channels.get(channel.key) or listed.get(channel.key):
                    cause = f"feeds {owner.feed.name} and {feed.name} both claim {copy.name}; the first keeps it"
                    if self._conflicts.setdefault(slot.number, cause) is cause:
                        log.error("%s", cause)
                else:
                    channels[copy.id] = listed[channel.key] = channel
        directory.add(listed)
        if several:  # the first feed needed no prefix while it was the only one
            for channel in self._channels.get(0, {}).values():
                channel.prefix = channel.prefix or pack([kinds.FROM, 0])

    def _announce(self, now_ns: int) -> None:
        serving = [(slot.number, slot.serving.feed) for slot in self.feeds.slots.values() if slot.serving]
        news = [(number, feed.epoch, feed.fault) for number, feed in serving] or self.feeds.waiting_for(now_ns)
        if news == self._announced:
            return
        self._announced = news
        self.sessions.announce(None, None if serving else {"fault": news})
        for number, feed in serving:
            description = {"name": feed.name, "source": feed.source, "epoch": feed.epoch, "fault": feed.fault}
            self.sessions.announce(number, description)
        if serving and len(serving) == len(self.feeds.slots):
            self.sessions.become_ready()

    def _use_spare_time(self, until_ns: int) -> bool:
        """Timed views, unhurried messages and catching up, by turns. True if work is left."""
        delivery, clock = self._delivery, self._network.now_ns
        now_ns = clock()
        while delivery.cadences.rounds or delivery.unhurried or delivery.needy:
            if now_ns > until_ns:
                return True
            if delivery.needy:
                self.sessions.work(now_ns)
            for _ in range(_CHORES_PER_ROUND):
                if delivery.cadences.rounds:
                    delivery.cadences.publish_one(delivery.unhurried)
            due, by_peer = list(islice(delivery.unhurried, _CHORES_PER_ROUND)), self.sessions.by_peer
            for session in due:
                del delivery.unhurried[session]
            # Some may have closed during a round.
            delivery.send_unhurried([session for session in due if by_peer.get(session.peer) is session], now_ns)
            now_ns = clock()
        return False

    def _oldest_needed_ns(self) -> int:
        proofs = (self._delivery.proof_for(session) for session in self.sessions.by_peer.values() if session.backlogs)
        return min((proved_ns for proof in proofs for proved_ns in proof if proved_ns is not None), default=FAR_FUTURE)

    def _identify(self) -> dict[str, Any]:
        return {"role": "relay", "node": self._node_id, "above": self.feeds.above()}
