"""Sends sessions their messages, takes those out of window out of the sweep, and brings them back."""

from collections import deque
from collections.abc import Iterable
from itertools import islice
from typing import Final

from msgspec.msgpack import encode

from bookcast_core import kinds
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.ports import Listener
from bookcast_core.wire import BEHIND, CATCH_UP, NO_REPLY, PAGE_BYTES
from bookcast_relay.cadences import Cadences
from bookcast_relay.catch_up import CatchUp, first_dirty_ns
from bookcast_relay.channel import Outboxes
from bookcast_relay.counters import RelayCounters
from bookcast_relay.session import Attachment, Backlog, Place, Proof, Session, older

_NEWCOMER_NS: Final = 3 * SECOND
_STORM_PACE_NS: Final = 100 * MS
_REPLY_EVERY_NS: Final = 8 * SECOND
_QUIET_BYTES: Final = 1024
_HEADER_BYTES: Final = 32
_TURNS_PER_ROUND: Final = 4
_READING_NS_PER_SEND: Final = 10_000
_SENDS_PER_TURN_MIN: Final = 34
_ATTACHMENTS_PER_PAGE: Final = 256


class Delivery:
    def __init__(self, listener: Listener, counters: RelayCounters, silence_ns: int) -> None:
        self.urgent: Outboxes = {}  # sent as soon as can be, longest waiting first
        self.unhurried: Outboxes = {}  # timed views and heartbeats: spread over turns
        self.needy: dict[Session, None] = {}  # in window, with requests or a backlog
        self.unreachable: list[Session] = []
        self.cadences = Cadences()
        self.splices: deque[tuple[int, Attachment]] = deque()  # by deadline
        self.proof: Proof = ()
        self.slack_ns = 0
        self._listener = listener
        self._counters = counters
        self._reply_every_ns = min(_REPLY_EVERY_NS, silence_ns // 4)

    def post(self, session: Session, record: bytes) -> None:
        session.outbox.append(record)
        if not session.paused:
            self.urgent[session] = session.outbox

    def send_urgent(self, now_ns: int, sessions: int, reading_ns: int, *, storm: bool) -> None:
        """Serves those who have waited longest, up to a share of all `sessions`.

        The trunk is read again before the next share, so an update waits for one round of sessions and not two.
        That pays only while reading is cheap, so the share grows with `reading_ns`, the time that it just took.
        In a storm, those who have just joined are sent less often, to leave time for the rest to join.
        """
        urgent = self.urgent
        due: Iterable[Session] = urgent
        if storm:
            due = (
                session
                for session in urgent
                if now_ns - session.opened_ns >= _NEWCOMER_NS or now_ns - session.sent_ns >= _STORM_PACE_NS
            )
        ages = _ages(self.proof, now_ns)
        share = max(-(-sessions // _TURNS_PER_ROUND), _SENDS_PER_TURN_MIN, reading_ns // _READING_NS_PER_SEND)
        for session in list(islice(due, share)):
            if len(urgent.pop(session)) > 1:
                self.send(session, now_ns, ages)

    def send(
        self, session: Session, now_ns: int, ages: list[int | None] | None = None, flags: int = 0, quiet: bool = False
    ) -> None:
        outbox, window = session.outbox, session.window
        size = sum(map(len, outbox), _HEADER_BYTES)
        if ages is None or session.backlogs or session.intervals:
            ages = _ages(self.proof_for(session), now_ns)
        if quiet and size <= _QUIET_BYTES:
            window.pass_over()
            flags = NO_REPLY
        elif not window.send(size, now_ns, self.slack_ns) or session.paused:
            flags |= BEHIND
            if not session.paused:
                self._pause(session)
        elif session.backlogs:
            flags |= BEHIND
        outbox[0] = encode((kinds.DATA, window.seq, flags, now_ns + session.clock.offset_ns, ages))
        if not self._listener.send(session.peer, outbox):
            self.unreachable.append(session)
        outbox[:] = (b"",)
        session.sent_ns = now_ns
        self._counters.messages_sent += 1
        self._counters.bytes_sent += size

    def send_unhurried(self, sessions: Iterable[Session], now_ns: int) -> None:
        """Replies cost more than the heartbeats that ask for them, so a quiet session is asked only now and then."""
        ages = _ages(self.proof, now_ns)
        for session in sessions:
            quiet = (
                now_ns - session.sent_ns >= session.heartbeat_ns
                and now_ns - session.heard_ns < self._reply_every_ns
                and not (session.window.bytes or session.paused or session.backlogs)
            )
            self.send(session, now_ns, ages, 0, quiet)

    def proof_for(self, session: Session) -> Proof:
        """A header vouches for every instrument of the session, so it is as old as the one furthest behind."""
        proof = self.cadences.limit(self.proof, session.intervals)
        return older(proof, session.backlogs[0].proof) if session.backlogs else proof

    def change_epoch(self, slot_number: int, proved_ns: int, sessions: Iterable[Session]) -> None:
        """What was proved of the old epoch says nothing of the new."""
        proof = [*self.proof, *[None] * (slot_number + 1 - len(self.proof))]
        proof[slot_number] = proved_ns
        self.proof = tuple(proof)
        for session in sessions:
            for backlog in session.backlogs:
                backlog.proof = older(self.proof, backlog.proof)

    def queue(self, attachment: Attachment) -> None:
        """Take an attachment out of the sweep, to be caught up."""
        attachment.channel.leave(attachment)
        if attachment.place is not Place.PARKED:
            return
        session = attachment.session
        attachment.place = Place.QUEUED
        backlog = self._newest_backlog(session)
        backlog.attachments.append(attachment)
        if not session.paused:
            self.needy[session] = None

    def resume_if_drained(self, session: Session, now_ns: int) -> None:
        if session.paused and session.window.has_drained(now_ns):
            session.paused = False
            self.needy[session] = None

    def catch_up(self, session: Session, now_ns: int) -> None:
        """Send one page of what the session has missed."""
        window, backlogs, outbox = session.window, session.backlogs, session.outbox
        room = max(1, min(window.limit - window.bytes, PAGE_BYTES))
        caught_up: list[Attachment] = []
        for _ in range(_ATTACHMENTS_PER_PAGE):
            attachment = self._next_queued(session)
            if attachment is None or room <= 0:
                break
            splice_due_ns = attachment.splice_due_ns
            page = CatchUp(attachment, room, now_ns, self._counters)
            channel = attachment.channel
            if page.records:
                outbox.append(channel.prefix + b"".join(page.records))
                room -= len(outbox[-1])
            if attachment.splice_due_ns and attachment.splice_due_ns != splice_due_ns:
                self.splices.append((attachment.splice_due_ns, attachment))
            waiting = backlogs[0].attachments
            if not page.done:
                waiting.rotate(-1)  # one long tape must not hold up the other instruments
                break
            waiting.popleft()
            if channel.instrument.withheld:
                attachment.place = Place.PARKED
            elif attachment.is_ahead():
                attachment.place = Place.PARKED
                channel.ahead.append(attachment)
            else:
                caught_up.append(attachment)
        # A reader that keeps falling behind would only drop out of the sweep again. It gets one catch-up per
        # acknowledgement instead, until one comes promptly.
        if self._next_queued(session) is None and window.late_acks > 1 and caught_up and not session.intervals:
            backlogs.append(Backlog(self.proof, self.proof, deque(caught_up)))
            session.paused = True
        else:
            for attachment in caught_up:
                if (view := attachment.channel.join(attachment)) and view.interval_ns:
                    self.cadences.add(view, self.proof, now_ns)
                    session.intervals.add(view.interval_ns)
        self.send(session, now_ns, flags=CATCH_UP)

    def forget(self, session: Session) -> None:
        for waiting in (self.urgent, self.unhurried, self.needy):
            waiting.pop(session, None)
        session.backlogs.clear()

    def _newest_backlog(self, session: Session) -> Backlog:
        backlogs = session.backlogs
        if not backlogs or backlogs[-1].turn is not self.proof or backlogs[-1].ordered:
            backlogs.append(Backlog(self.proof, self.cadences.limit(self.proof, session.intervals), deque()))
        return backlogs[-1]

    def _next_queued(self, session: Session) -> Attachment | None:
        backlogs = session.backlogs
        while backlogs:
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

    def _pause(self, session: Session) -> None:
        session.paused = True
        self._counters.pauses += 1
        self.needy.pop(session, None)
        for attachment in session.attachments.values():
            if attachment.place is Place.SWEPT:
                self.queue(attachment)


def _ages(proof: Proof, now_ns: int) -> list[int | None]:
    return [None if proved_ns is None else min(max(now_ns - proved_ns, 0), FAR_FUTURE) for proved_ns in proof]
