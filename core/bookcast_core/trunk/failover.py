"""Which upstream each feed is taken from. Upstreams with the same feed name and source are alternatives."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from bookcast_core.freshness import MS, SECOND
from bookcast_core.transport.address import Address
from bookcast_core.transport.ports import Network
from bookcast_core.trunk.counters import TrunkCounters
from bookcast_core.trunk.follower import Follower, FollowerOutput
from bookcast_core.trunk.mirror import INTERNAL_ERROR
from bookcast_core.trunk.offer import LAGGING_NS, Offer
from bookcast_core.trunk.upstream import SILENT_NS, Upstream
from bookcast_core.trunk.work import TURN_COST, Job

_DWELL_NS: Final = 5 * SECOND  # An upstream that answers is kept this long, so that two poor ones do not alternate.
_OVERDUE_NS: Final = 750 * MS  # A standby must hear its source for this long while the handler in use does not.
_BACKFILL_MARGIN_NS: Final = 10 * SECOND
_REVIEW_NS: Final = 25 * MS
_HOPS_MAX: Final = 32
_SMALL_COST: Final = TURN_COST // 4

log = logging.getLogger("bookcast.trunk")


@dataclass(eq=False)
class Slot:
    """A feed's place in this node, across epochs."""

    number: int
    follower: Follower  # This holds the feed's one subscription.
    chosen_ns: int
    serving: Follower | None = None  # A follower is served only once its directory and books are loaded.
    has_standby: bool = False
    unrivalled_ns: int = 0  # The last time at which no standby was hearing the source better.
    troubled_ns: int = 0  # when its present or last fault began

    @property
    def has_loaded_epoch(self) -> bool:
        """A new epoch has its directory and books, and can take the place of the one that is served."""
        return self.serving is not self.follower and not self.follower.mirror.unjoined

    def adopt(self) -> Follower | None:
        """Serve the epoch that has loaded. Returns the follower of the one before."""
        old, self.serving = self.serving, self.follower
        return old

    def forget_changes(self) -> None:
        """Call it after each turn. An epoch that is still loading has changes too, which nobody reads."""
        for follower in self.follower, self.serving or self.follower:
            follower.mirror.forget_changes()


class FeedSelector:
    def __init__(
        self,
        network: Network,
        addresses: Sequence[Address],
        node_id: str,
        label: str,
        log_bytes: int,
        output: FollowerOutput,
        oldest_needed_ns: Callable[[], int],
        address: Address | None = None,
    ) -> None:
        """`address` is where this node serves, by which operators find it."""
        self._identity = {"node": node_id, "name": label, "address": address and str(address)}
        self.counters = TrunkCounters()
        self.upstreams = [Upstream(network, address, self.counters) for address in addresses]
        self.busy = False  # the last turn left work undone
        self.slots: dict[str, Slot] = {}
        self.refusals: list[str] = []  # upstreams that are set up wrongly, and why
        self._network = network
        self._node_id = node_id
        self._label = label
        self._log_bytes = log_bytes
        self._output = output
        self._oldest_needed_ns = oldest_needed_ns
        self._followers: list[Follower] = []  # Those in use now, or at the last review.
        self._dismantling: list[Job] = []
        self._started_ns = network.now_ns()
        self._review(self._started_ns)

    def turn(self) -> int:
        """It raises nothing, and does about `TURN_COST` of work at most."""
        wake_ns = min([upstream.turn() for upstream in self.upstreams])
        busy = bool(self._dismantling)
        if busy:
            self._dismantle()
        for slot in self.slots.values():
            busy |= slot.follower.turn(TURN_COST // len(self.slots))
        self.busy, now_ns = busy, self._network.now_ns()
        if now_ns >= self._review_ns or any(upstream.news for upstream in self.upstreams):
            self._review(now_ns)
        return now_ns if busy else wake_ns  # A review can wait for the next poll.

    def close(self) -> None:
        for slot in self.slots.values():
            slot.follower.close()
        for upstream in self.upstreams:
            upstream.close()

    def above(self) -> dict[str, int]:
        """Every node upstream of this one, with its distance in hops."""
        found: dict[str, int] = {}
        for upstream in self.upstreams:
            for node, hops in upstream.above.items():
                if hops < found.get(node, _HOPS_MAX):
                    found[node] = hops
        return found

    def waiting_for(self, now_ns: int) -> str:
        """Why there is no feed to serve yet."""
        return self.unreached(now_ns) or f"{self._label}: waiting for a feed"

    def unreached(self, now_ns: int) -> str | None:
        """Why some feed may be missing, in the words of the node that sees the fault."""
        causes = [f"upstream {each.address} {problem}" for each in self.upstreams if (problem := each.problem(now_ns))]
        if self.refusals or causes:
            return f"{self._label}: {'; '.join([*self.refusals, *causes])}"
        return next(filter(None, map(self._unreached_by, self.upstreams)), None)

    def describe_hop(self, name: str) -> dict[str, Any]:
        """Says how the hop to the upstream is doing, for operators."""
        slot = self.slots[name]
        follower = slot.follower
        offer = follower.upstream.offers.get(name)
        behind = offer.seq - follower.feed.batches.head if offer and offer.epoch == follower.feed.epoch else 0
        # An upstream that has never answered may have been meant for this feed.
        alternatives = sum(name in each.offers or not each.has_answered for each in self.upstreams) - 1
        standby = slot.has_standby if alternatives > 0 else None
        return {"upstream": str(follower.upstream.address), "lag_seqs": max(behind, 0), "standby_ready": standby}

    def _unreached_by(self, upstream: Upstream) -> str | None:
        """In a loop of relays, a fault that is over would be passed round for ever."""
        return None if self._node_id in upstream.above else upstream.unreached

    def _dismantle(self) -> None:
        try:
            if not self._dismantling[-1].run(_SMALL_COST):
                return
        except Exception:
            self.counters.note_bug("freeing an epoch that is over")
        self._dismantling.pop()

    def _review(self, now_ns: int) -> None:
        self._review_ns = now_ns + _REVIEW_NS
        known, self.refusals = self.refusals, [cause for each in self.upstreams for cause in each.unusable]
        for name in dict.fromkeys(name for upstream in self.upstreams for name in upstream.offers):
            try:
                self._choose(name, now_ns)
            except Exception:
                self.counters.note_bug(f"choosing an upstream for {name}")
        for slot in self.slots.values():
            try:
                self._judge_hop(slot, now_ns)
            except Exception:
                feed = slot.follower.feed
                self.counters.note_bug(f"judging the upstream of {feed.name}")
                feed.fault, feed.blames_source = f"{self._label}: {INTERNAL_ERROR}", False
        in_use = {each for slot in self.slots.values() for each in (slot.follower, slot.serving)}
        self._dismantling += [Job(each.dismantle()) for each in self._followers if each not in in_use]
        self._followers = [each for each in self._followers if each in in_use]
        for upstream in self.upstreams:
            mine = (slot for slot in self.slots.values() if slot.follower.upstream is upstream)
            following = {slot.follower.feed.epoch: slot.has_standby for slot in mine}
            upstream.introduction = self._identity | {"following": following}
        if not self.slots and self._node_id in self.above():
            self.refusals.append("a loop of relays: following these upstreams leads back here, and to no handler")
        for cause in self.refusals:
            if cause not in known:
                log.error("%s", cause)

    def _choose(self, name: str, now_ns: int) -> None:
        slot = self.slots.get(name)
        candidates = [
            (upstream, offer)
            for upstream in self.upstreams
            if (offer := upstream.offers.get(name)) and self._is_usable(upstream, offer, slot, now_ns)
        ]
        current = slot.follower.upstream if slot else None
        candidates.sort(key=lambda candidate: candidate[0] is not current)  # it never fails back by itself
        healthy = [(upstream, offer) for upstream, offer in candidates if offer.healthy]
        others = [candidate for candidate in healthy if candidate[0] is not current]
        offered = next((offer for upstream, offer in candidates if upstream is current), None)
        if slot:
            slot.has_standby = bool(others)
            if not (others and offered and offered.overdue):
                slot.unrivalled_ns = now_ns
        if not candidates:
            return
        if slot is None:
            upstream, offer = min(healthy or candidates, key=lambda candidate: candidate[1].source != "live")
            preferred = self.upstreams[: self.upstreams.index(upstream)]
            undecided = any(not each.has_answered and not each.problem(now_ns) for each in preferred)
            if not undecided or now_ns - self._started_ns > SILENT_NS:
                self.slots[name] = Slot(len(self.slots), self._new_follower(upstream, offer, None), now_ns)
            return
        if offered is None or offered.epoch != slot.follower.feed.epoch:
            self._move(slot, *(healthy or candidates)[0], slot.follower.trouble(now_ns) or "is unusable", now_ns)
        elif others and (cause := self._cause_to_leave(slot, offered, now_ns)):
            self._move(slot, *others[0], cause, now_ns)

    def _is_usable(self, upstream: Upstream, offer: Offer, slot: Slot | None, now_ns: int) -> bool:
        if upstream.problem(now_ns):
            return False
        if self._node_id in offer.path:
            if len(self.upstreams) == 1:
                self.refusals.append(
                    f"a loop of relays: upstream {upstream.address} takes {offer.name} from this relay"
                )
            return False
        if slot and offer.source != slot.follower.feed.source:
            self.refusals.append(
                f"upstream {upstream.address} offers {offer.name} from a {offer.source} source, which cannot stand in"
                f" for the {slot.follower.feed.source} one; restart this relay to change source"
            )
            return False
        return True

    def _cause_to_leave(self, slot: Slot, offer: Offer, now_ns: int) -> str | None:
        # Two connections to a quiet venue hear from it at different moments, and either may be a little late.
        if offer.fault and (not offer.overdue or now_ns - slot.unrivalled_ns > _OVERDUE_NS):
            return f"reports a fault ({offer.fault})"
        if offer.draining:
            return "is draining"
        if offer.cut_off:
            return "is cut off from the venue"
        settled = now_ns - slot.chosen_ns > _DWELL_NS and not slot.follower.is_busy(now_ns)
        return slot.follower.trouble(now_ns) if settled else None

    def _move(self, slot: Slot, upstream: Upstream, offer: Offer, cause: str, now_ns: int) -> None:
        old = slot.follower
        if upstream is old.upstream and offer.epoch == old.feed.epoch:
            return
        action = "following its new epoch" if upstream is old.upstream else f"failing over to {upstream.address}"
        log.warning("%s: upstream %s %s; %s", offer.name, old.upstream.address, cause, action)
        self.counters.failovers += upstream is not old.upstream
        slot.chosen_ns = slot.unrivalled_ns = now_ns
        old.close()
        same = next((each for each in (old, slot.serving) if each and each.feed.epoch == offer.epoch), None)
        if same:
            slot.follower = same
            self._attach(same, upstream)
        else:
            needed_ns = min(self._oldest_needed_ns(), (slot.serving or old).feed.proved_ns) - _BACKFILL_MARGIN_NS
            slot.follower = self._new_follower(upstream, offer, needed_ns - upstream.clocks[offer.epoch].offset_ns)

    def _new_follower(self, upstream: Upstream, offer: Offer, since_ns: int | None) -> Follower:
        feeds = len({name for each in self.upstreams for name in each.offers} | set(self.slots))
        for slot in self.slots.values():
            slot.follower.feed.set_log_bytes(self._log_bytes // feeds)
        follower = Follower(self._network, offer, self._log_bytes // feeds, since_ns, self.counters, self._output)
        self._followers.append(follower)
        self._attach(follower, upstream)
        return follower

    def _attach(self, follower: Follower, upstream: Upstream) -> None:
        feed = follower.feed
        log.info("following %s (%s, epoch %s) from %s", feed.name, feed.source, feed.epoch, upstream.address)
        follower.attach(upstream)
        follower.turn(_SMALL_COST)

    def _judge_hop(self, slot: Slot, now_ns: int) -> None:
        follower = slot.follower
        feed, upstream = follower.feed, follower.upstream
        offer = upstream.offers.get(feed.name)
        fault, blames_source = None, False
        if trouble := follower.trouble(now_ns):
            # An upstream that has restarted during an outage is sound itself, and knows where the fault is.
            beyond = None if offer or upstream.problem(now_ns) else self._unreached_by(upstream)
            fault = beyond or f"{self._label}: upstream {upstream.address} {trouble}"
        elif offer and self._node_id in offer.path:
            fault = f"{self._label}: upstream {upstream.address} leads back to this relay"
        elif offer:
            fault, feed.cut_off, feed.path = offer.fault, offer.cut_off, [*offer.path, self._node_id]
            blames_source, feed.ended_at = offer.overdue, offer.ended_at
            if not fault and feed.blames_source and now_ns - feed.proved_ns > LAGGING_NS:
                fault, blames_source = feed.fault, True  # the source is back, and the proof of that is on its way
        if fault != feed.fault:
            slot.troubled_ns = slot.troubled_ns if feed.fault else now_ns
            recovery = f"current again after {(now_ns - slot.troubled_ns) / SECOND:.1f} s"
            log.log(logging.WARNING if fault else logging.INFO, "%s: %s", feed.name, fault or recovery)
        feed.fault, feed.blames_source = fault, blames_source
        if slot.serving and slot.serving is not follower:
            slot.serving.feed.blames_source = False
            slot.serving.feed.fault = fault or f"{self._label}: loading a new epoch from upstream {upstream.address}"
