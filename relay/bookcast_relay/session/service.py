"""Serves the sessions that need more than the sweep: first their requests, and then what they have missed."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from bookcast_core.freshness import MS
from bookcast_core.protocol import kinds
from bookcast_core.protocol.replies import Answer
from bookcast_core.protocol.requests import BarsQuery, ListQuery, Resync, Subscribe, TradesQuery, Unsubscribe
from bookcast_core.protocol.wire import CATCH_UP, PAGE_BYTES, pack
from bookcast_relay.catchup.catch_up import CatchUp, first_dirty_ns
from bookcast_relay.catchup.deltas import NetDeltas
from bookcast_relay.chores import Chore, advance
from bookcast_relay.counters import RelayCounters
from bookcast_relay.fanout.delivery import SEND_COST, Delivery
from bookcast_relay.fanout.directory import Directory
from bookcast_relay.session.demands import Demand
from bookcast_relay.session.inbox import QueuedRequest
from bookcast_relay.session.queries import answer
from bookcast_relay.session.state import Attachment, Backlog, Interest, Place, Session

_ATTACHMENTS_PER_PAGE: Final = 256
_PAGE_NS: Final = 3 * MS
_REQUESTS_PER_BATCH: Final = 1024
_SPENT_BACKLOGS_PER_PAGE: Final = 4
_CATCH_UP_COST: Final = 20
_REQUEST_COST: Final = 20
_BYTES_PER_COST: Final = 100


@dataclass(eq=False, repr=False)
class Service:
    _delivery: Delivery
    _directory: Directory
    _counters: RelayCounters
    _clock: Callable[[], int]
    ready: bool = False  # Once the directory is complete, a name that is not in it can be called unknown.
    splices: deque[tuple[int, Attachment]] = field(default_factory=deque)  # Each is looked at again at its time.

    def has_requests(self, session: Session) -> bool:
        return bool(session.task or session.inbox or session.arrivals or (session.unconfirmed and self.ready))

    def work(self, session: Session, now_ns: int) -> int:
        """One step for one session. Returns the cost."""
        cost = SEND_COST
        if self.has_requests(session):
            session.task = session.task or self._serve(session)
            cost, more = advance(session.task)
            session.task = session.task if more else None
        if not (session.undecoded or self.has_requests(session)):  # Restated subscriptions must all be merged first.
            cost += self._catch_up(session, now_ns)
        elif len(session.outbox) > 1:
            self._delivery.send(session, now_ns)
        return cost

    def _serve(self, session: Session) -> Chore:
        while session.inbox:
            request = session.inbox[0].request
            if isinstance(request, Subscribe | Unsubscribe):
                yield from self._change_subscriptions(session, type(request))
                continue
            _take(session)
            if isinstance(request, Resync):
                self._resync(session, request.name)
                yield _REQUEST_COST
            elif isinstance(request, ListQuery | TradesQuery | BarsQuery):
                yield from self._answer(session, request)
        yield from self._directory.match_arrivals(session)
        yield from self._confirm(session, self._directory.version)

    def _change_subscriptions(self, session: Session, kind: type[Subscribe | Unsubscribe]) -> Chore:
        """A run of requests of one kind only adds or only removes, so instruments need hear only of its outcome."""
        directory, version = self._directory, self._directory.version
        changed: dict[Interest, None] = {}
        for _ in range(_REQUESTS_PER_BATCH):
            if not (session.inbox and isinstance(request := session.inbox[0].request, kind)):
                break
            number, received_ns, cost = request.number, _take(session).received_ns, _REQUEST_COST
            session.unconfirmed.pop(number, None)
            if number in session.subscriptions:
                changed[directory.unsubscribe(session, number)] = None
                if kind is Subscribe:  # A number that is used again ends its old subscription first.
                    yield from self._match(changed)
            if isinstance(request, Subscribe):
                demand, cost = Demand(request.spec, received_ns - request.age_ns), cost + len(request.pattern)
                changed[directory.subscribe(session, number, request.pattern, demand)] = None
                session.unconfirmed[number] = None
            yield cost + 3 * len(session.subscriptions).bit_length()
        yield from self._match(changed)
        yield from self._confirm(session, version)

    def _match(self, changed: dict[Interest, None]) -> Chore:
        for interest in changed:
            if interest.demands is None or interest.demands.total != interest.applied:
                yield from self._directory.match(interest)
        changed.clear()

    def _confirm(self, session: Session, version: int) -> Chore:
        """Tells the client how many instruments each new pattern matches. Counts older than `version` are redone."""
        for number in list(session.unconfirmed) if self.ready else ():
            interest = session.subscriptions[number].interest
            if interest.counted_version < version:
                yield from self._directory.match(interest)
            if not self.ready:
                return
            # This depends only on the pattern and the grant, so it reveals nothing of the directory.
            beyond = None if interest.matches or session.grant.allows(interest.pattern) else session.grant.instruments
            session.outbox.append(pack([kinds.SUBSCRIBED, number, interest.matches, beyond]))
            del session.unconfirmed[number]
            yield 3 + len(session.outbox[-1]) // _BYTES_PER_COST

    def _resync(self, session: Session, key: str) -> None:
        if attachment := session.attachments.get(key):
            self._delivery.queue(attachment)
            attachment.void()
            self._counters.resyncs += 1
            session.resyncs += 1

    def _answer(self, session: Session, request: ListQuery | TradesQuery | BarsQuery) -> Chore:
        fields = (yield from answer(self._directory, session.grant, request)) if self.ready else None
        session.outbox.append(pack(Answer(request.query, fields if self.ready else None)))
        yield _REQUEST_COST + len(session.outbox[-1]) // _BYTES_PER_COST

    def _catch_up(self, session: Session, now_ns: int) -> int:
        """Send one page of what the session has missed. Returns the cost."""
        delivery, window, backlogs = self._delivery, session.window, session.backlogs
        room = first_room = max(1, min(window.limit - window.bytes, PAGE_BYTES))
        until_ns, cost = self._clock() + _PAGE_NS, SEND_COST
        caught_up: list[Attachment] = []
        for _ in range(_ATTACHMENTS_PER_PAGE):
            attachment = _next_queued(session)
            if attachment is None or room <= 0 or (cost > SEND_COST and self._clock() > until_ns):
                break
            channel, waiting, cost = attachment.channel, backlogs[0].attachments, cost + _CATCH_UP_COST
            if channel.listing.ended_ns is not None:
                self._directory.retire(attachment)
                continue
            page = self._page(attachment, room, now_ns)
            if page.records:
                session.outbox.append(channel.listing.prefix + b"".join(page.records))
                room -= len(session.outbox[-1])
            if not page.done:
                waiting.rotate(-1)  # One long tape must not hold up the other instruments.
                cost += _PAGE_NS // 2000
                break
            waiting.popleft()
            attachment.place = Place.PARKED
            if channel.instrument.withheld:
                continue
            if attachment.is_ahead():
                channel.ahead[attachment] = None
            else:
                caught_up.append(attachment)
        _next_queued(session)
        timed = session.intervals or any(attachment.spec.interval_ns for attachment in caught_up)
        # A reader that keeps falling behind would only drop out of the sweep again. It gets one catch-up per
        # acknowledgement instead, until one comes promptly.
        if not backlogs and window.late_acks > 1 and caught_up and not timed:
            for attachment in caught_up:
                attachment.place = Place.QUEUED
            backlogs.append(Backlog(delivery.proof, delivery.proof, deque(caught_up)))
            delivery.pause(session)
        else:
            for attachment in caught_up:
                delivery.join(attachment, now_ns)
        delivery.send(session, now_ns, flags=CATCH_UP)
        return cost + (first_room - room) // _BYTES_PER_COST

    def _page(self, attachment: Attachment, room: int, now_ns: int) -> CatchUp:
        channel, splice_due_ns = attachment.channel, attachment.splice_due_ns
        try:
            page = CatchUp(attachment, room, now_ns, self._counters)
        except Exception:
            channel.deltas = NetDeltas(channel.instrument)  # Other sessions share these, and they may be half merged.
            raise
        if attachment.splice_due_ns and attachment.splice_due_ns != splice_due_ns:
            self.splices.append((attachment.splice_due_ns, attachment))
        return page


def _take(session: Session) -> QueuedRequest:
    queued = session.inbox.popleft()
    session.inbox_bytes -= queued.size
    return queued


def _next_queued(session: Session) -> Attachment | None:
    """The next attachment to catch up. None if there is none, or if clearing spent backlogs took a page's work."""
    backlogs = session.backlogs
    for _ in range(_SPENT_BACKLOGS_PER_PAGE):
        if not backlogs:
            break
        backlog = backlogs[0]
        if not backlog.ordered:
            queued = [each for each in backlog.attachments if each.place is Place.QUEUED]
            backlog.attachments, backlog.ordered = deque(sorted(queued, key=first_dirty_ns)), True
        while backlog.attachments:
            if backlog.attachments[0].place is Place.QUEUED:
                return backlog.attachments[0]
            backlog.attachments.popleft()
        backlogs.popleft()
    return None
