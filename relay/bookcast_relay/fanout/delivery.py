"""Sends sessions their messages, and takes out of the sweep those that are out of window or have missed something."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Final

from msgspec.msgpack import encode

from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import BEHIND, NO_REPLY, CloseReason
from bookcast_core.transport.ports import Listener
from bookcast_relay.chores import STEP_COST, Budget, Chore, Chores, Series
from bookcast_relay.counters import RelayCounters
from bookcast_relay.fanout.cadences import Cadences
from bookcast_relay.fanout.proof import Proof, held_back, older, proved, quiet
from bookcast_relay.faults import Faults
from bookcast_relay.session.close import Close
from bookcast_relay.session.state import Attachment, Backlog, Outboxes, Place, Session, SessionChannel

SEND_COST: Final = 6

_NEWCOMER_NS: Final = 3 * SECOND
_STORM_PACE_NS: Final = 100 * MS
_REPLY_EVERY_NS: Final = 8 * SECOND
_IDLE_BYTES: Final = 1024
_HEADER_BYTES: Final = 32
_SENDS_PER_CLOCK: Final = 8
_BACKLOG_ATTACHMENTS: Final = 1024  # This is capped because a backlog is sorted in one step.
_COVERED_NS_PER_INTERVAL: Final = 20_000
_QUEUE_COST: Final = 3
_UNHURRIED_PER_STEP: Final = 64
_SLACK_NS_MAX: Final = 500 * MS

_Freshness = tuple[list[int | None]] | tuple[list[int | None], list[int]]  # These are the last fields of a header.


class Delivery:
    def __init__(self, listener: Listener, counters: RelayCounters, silence_ns: int) -> None:
        self.urgent: Outboxes = {}  # These are sent as soon as possible, the longest waiting first.
        self.unhurried: Outboxes = {}  # These hold timed views and heartbeats, which can be spread over turns.
        self.needy: dict[Session, None] = {}  # These have room in their windows, and requests or a backlog to serve.
        self.resumed: dict[Session, None] = {}  # These are needy too, and their windows have just reopened.
        self.ending: dict[Session, Close] = {}  # These are closed, but have not yet been told why.
        self.broken: dict[SessionChannel, str] = {}  # A bug of ours has hit these, so they must be fetched again.
        self.upkeep, self.chores = Chores(), Chores()  # Upkeep is apart so that sessions' chores cannot crowd it out.
        self.faults = Faults(counters)
        self.cadences = Cadences(self.upkeep, self.break_channel)
        self.swept: Proof = ()  # The feeds have been swept up to these times.
        self.proof: Proof = ()  # Headers give this. It lags `swept` until every recalled attachment is queued.
        self.slack_ns = 0
        self._recalls = Series(self.upkeep)
        self._holds: deque[Proof] = deque()  # Each unfinished recall holds the proof back to its entry here.
        self._listener = listener
        self._counters = counters
        self._reply_every_ns = min(_REPLY_EVERY_NS, silence_ns // 4)

    @property
    def has_spare_work(self) -> bool:
        """Whether anything waits for the time that a turn has left after its sweep."""
        return bool(self.ending or self.upkeep or self.chores or self.needy or self.cadences.rounds or self.unhurried)

    def next_due_ns(self, now_ns: int, latest_ns: int) -> int:
        return now_ns if self.urgent or self.broken else self.cadences.next_due_ns(latest_ns)

    def note_delay(self, delay_ns: int) -> None:
        """Lets windows allow for a long turn, which delays acknowledgements by several times its length."""
        self.slack_ns = min(max(4 * delay_ns, self.slack_ns * 7 // 8), _SLACK_NS_MAX)

    def end_sweep(self, swept: Proof, now_ns: int) -> None:
        self.advance_proof(swept)
        self.cadences.schedule(self.proof, now_ns)

    def step_chores(self) -> int:
        """Returns the cost."""
        return sum(chores.step() for chores in (self.upkeep, self.chores) if chores)

    def step_unhurried(self, clock: Callable[[], int]) -> int:
        """Publish some timed views, and send some of the messages that can wait. Returns the cost."""
        cost = 0
        while self.cadences.rounds and cost < STEP_COST:
            cost += self.cadences.publish_one(self.unhurried)
        return cost + self._send_unhurried(clock()) if self.unhurried else cost

    def advance_proof(self, swept: Proof) -> None:
        self.swept, self.proof = swept, older(swept, self._holds[0]) if self._holds else swept

    def proof_for(self, session: Session, now_ns: int) -> Proof:
        """A header vouches for all that the session has of each feed, so it is as old as the one furthest behind."""
        proof = self._limit_by_views(session, now_ns)
        return held_back(proof, session.backlogs[0].proof, session.feeds_behind) if session.backlogs else proof

    def post(self, session: Session, record: bytes) -> None:
        session.outbox.append(record)
        self.urgent[session] = session.outbox

    def send_urgent(self, budget: Budget, share: int, *, storm: bool) -> int:
        """Serves up to `share` of those who have waited longest. Returns how many the budget left unserved.

        In a storm, those who have just joined are sent less often, to leave time for the rest to join.
        """
        urgent, now_ns = self.urgent, budget.now_ns
        due: Iterable[Session] = urgent
        if storm:
            due = (
                session
                for session in urgent
                if now_ns - session.opened_ns >= _NEWCOMER_NS or now_ns - session.sent_ns >= _STORM_PACE_NS
            )
        freshness = _freshness(self.proof, now_ns)
        for count, session in enumerate(list(islice(due, share)), 1):
            # A paused session's outbox waits, and is sent with its next catch-up.
            if len(urgent.pop(session)) > 1 and not session.paused:
                self.send(session, now_ns, freshness)
            elif session.closed:
                del session.outbox[1:]
            if not count % _SENDS_PER_CLOCK and not budget.spend(_SENDS_PER_CLOCK * SEND_COST):
                return share - count
        return 0

    def _send_unhurried(self, now_ns: int) -> int:
        """Returns the cost. Replies cost more than heartbeats, so an idle session is asked for one only seldom."""
        freshness, due = _freshness(self.proof, now_ns), list(islice(self.unhurried, _UNHURRIED_PER_STEP))
        for session in due:
            del self.unhurried[session]
            idle = (
                now_ns - session.sent_ns >= session.heartbeat_ns
                and now_ns - session.heard_ns < self._reply_every_ns
                and not (session.window.bytes or session.paused or session.backlogs)
                and session.unread_since_ns is None  # Only a reply can say that its application has caught up.
            )
            if session.closed:
                del session.outbox[1:]
            else:
                self.send(session, now_ns, freshness, 0, idle)
        return len(due) * SEND_COST

    def send(
        self, session: Session, now_ns: int, freshness: _Freshness | None = None, flags: int = 0, idle: bool = False
    ) -> None:
        outbox, window = session.outbox, session.window
        try:
            size = sum(map(len, outbox), _HEADER_BYTES)
            if freshness is None or session.backlogs or session.intervals:
                freshness = _freshness(self.proof_for(session, now_ns), now_ns)
            if idle and size <= _IDLE_BYTES:
                window.pass_over()
                flags = NO_REPLY
            elif not window.send(size, now_ns, self.slack_ns) or session.paused:
                flags |= BEHIND
                if not session.paused:
                    self._counters.pauses += 1
                    self.pause(session)
            elif session.backlogs:
                flags |= BEHIND
            outbox[0] = encode((kinds.DATA, window.seq, flags, now_ns + session.clock.offset_ns, *freshness))
            if not self._listener.send(session.peer, outbox):
                raise Close(CloseReason.DISCONNECTED, "the connection was lost")
        except Exception as error:
            self.fail(session, error)
            return
        outbox[:] = (b"",)
        session.sent_ns = now_ns
        self._counters.messages_sent += 1
        self._counters.bytes_sent += size

    def fail(self, session: Session, error: Exception) -> None:
        """End a session for what serving it has raised. It is sent nothing more but the reason."""
        if isinstance(error, Close):
            close = Close(error.reason, str(error), error.retry_ms)  # A copy does not keep the traceback alive.
        else:
            close = Close(CloseReason.INTERNAL_ERROR, self.faults.note(error, f"serving session {session.name!r}"))
        if not session.closed:
            session.closed = session.paused = True
            self.ending[session] = close
            self.needy.pop(session, None)

    def start(self, session: Session, chore: Chore) -> int:
        """Begin a chore whose faults are confined to one session. Returns the cost so far."""
        return self.chores.start(self._confined(session, chore))

    def wake(self, session: Session) -> None:
        if not session.paused:
            self.needy[session] = None

    def pause(self, session: Session) -> None:
        session.paused = True
        session.pauses += 1
        self.needy.pop(session, None)
        self.start(session, self._leave_sweep(session, session.pauses))

    def resume_if_drained(self, session: Session, now_ns: int) -> None:
        if session.paused and session.window.has_drained(now_ns):
            session.paused = False
            self.resumed.pop(session, None)
            self.needy[session] = self.resumed[session] = None

    def join(self, attachment: Attachment, now_ns: int) -> None:
        attachment.join_sweep()
        if (view := attachment.view) and view.interval_ns:
            session = attachment.session
            self.cadences.add(view, self.proof, now_ns)
            if view.interval_ns not in session.intervals:
                session.covered = 0, ()
            session.intervals[view.interval_ns] = session.intervals.get(view.interval_ns, 0) + 1

    def leave(self, attachment: Attachment) -> None:
        """Take an attachment out of the sweep, without noting where it had got to."""
        view, intervals = attachment.view, attachment.session.intervals
        attachment.leave_sweep()
        if view and view.interval_ns:
            if not view.members:
                self.cadences.remove(view)
            if (others := intervals.pop(view.interval_ns, 0) - 1) > 0:
                intervals[view.interval_ns] = others

    def queue(self, attachment: Attachment) -> None:
        """Take an attachment out of the sweep, to be caught up."""
        session, place = attachment.session, attachment.place
        if place is Place.QUEUED or place is Place.GONE or session.closed or not attachment.channel.matched:
            return
        if not session.backlogs:
            session.feeds_behind = set()
        session.feeds_behind.add(attachment.channel.listing.number)
        backlog = self._newest_backlog(session)  # This comes first, so that its proof allows for the view being left.
        if place is Place.SWEPT:
            attachment.note_place()
            self.leave(attachment)
        attachment.place = Place.QUEUED
        backlog.attachments.append(attachment)
        self.wake(session)

    def queue_each(self, attachments: list[Attachment], *, void: bool = False) -> Chore:
        for attachment in attachments:
            try:
                self.queue(attachment)
                if void:
                    attachment.void()
            except Exception as error:
                self.fail(attachment.session, error)
            yield _QUEUE_COST

    def recall(self, attachments: list[Attachment]) -> None:
        """Queue attachments that may have missed something. Until the last is queued, no header moves on."""
        if attachments:
            self._hold(self.swept)
            self._recalls.add(self._recall(attachments, void=False))

    def cut(self, channel: SessionChannel, last_event_seq: int) -> None:
        """The relay can no longer vouch for an instrument, so its sessions need a snapshot."""
        if channel.attachments:
            intervals = [interval_ns for _, interval_ns in channel.views if interval_ns]
            channel.cut(last_event_seq)
            self._hold(older(self.swept, self.cadences.covered(intervals)) if intervals else self.swept)
            self._recalls.add(self._recall(list(channel.attachments), void=True))

    def break_channel(self, channel: SessionChannel, error: Exception, unsent_events: int = 0) -> None:
        """A bug has shown itself while sweeping an instrument. Its sessions keep their other instruments."""
        self.broken[channel] = self.faults.note(error, f"sweeping {channel.instrument.name}")
        log = channel.instrument.events
        self.cut(channel, log.cursor_at(max(len(log.items) - unsent_events, 0)) - (unsent_events > len(log.items)))

    def _hold(self, proof: Proof) -> None:
        """Keeps headers from passing `proof`. Earlier holds are lowered to it, so only the first need be read."""
        holds = self._holds
        holds.append(proof)
        for index in range(len(holds) - 2, -1, -1):
            if holds[index] is proof or (held := older(holds[index], proof)) == holds[index]:
                break
            holds[index] = held
        if proof is not self.swept:
            self.advance_proof(self.swept)

    def _confined(self, session: Session, chore: Chore) -> Chore:
        try:
            yield from chore
        except Exception as error:
            self.fail(session, error)

    def _recall(self, attachments: list[Attachment], *, void: bool) -> Chore:
        yield from self.queue_each(attachments, void=void)
        self._holds.popleft()

    def _limit_by_views(self, session: Session, now_ns: int) -> Proof:
        """Holds the proof back to the session's timed views. An older answer is safe, so a costly one is reused."""
        if not session.intervals:
            return self.proof
        if now_ns >= session.covered[0] or len(session.intervals) == 1:
            due_ns = now_ns + len(session.intervals) * _COVERED_NS_PER_INTERVAL
            session.covered = due_ns, self.cadences.covered(session.intervals)
        return older(self.proof, session.covered[1])

    def _newest_backlog(self, session: Session) -> Backlog:
        backlogs = session.backlogs
        newest = backlogs[-1] if backlogs and len(backlogs[-1].attachments) < _BACKLOG_ATTACHMENTS else None
        if newest is None or newest.turn is not self.proof or newest.ordered:
            newest = Backlog(self.proof, self._limit_by_views(session, session.sent_ns), deque())
            backlogs.append(newest)
        return newest

    def _leave_sweep(self, session: Session, pause: int) -> Chore:
        """Takes a paused session out of the sweep in steps. Attachments not yet reached are still swept."""
        for attachment in list(session.attachments.values()):
            if session.closed or not session.paused or session.pauses != pause:
                return
            if attachment.place is Place.SWEPT:
                self.queue(attachment)
                yield _QUEUE_COST
            else:
                yield 1


def _freshness(proof: Proof, now_ns: int) -> _Freshness:
    times = proved(proof)
    return (_ages(times, now_ns),) if times == proof[1::2] else (_ages(times, now_ns), quiet(proof))


def _ages(times: Iterable[int | None], now_ns: int) -> list[int | None]:
    return [None if proved_ns is None else min(max(now_ns - proved_ns, 0), FAR_FUTURE) for proved_ns in times]
