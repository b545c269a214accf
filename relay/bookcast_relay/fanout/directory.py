"""Instruments by name, and which subscriptions select them, now or when they are listed."""

import itertools
from collections import defaultdict
from collections.abc import Generator, Iterator
from typing import Final

from bookcast_core.protocol.globs import is_glob
from bookcast_core.protocol.patterns import NameIndex, PatternIndex
from bookcast_relay.catchup.catch_up import cursor_of
from bookcast_relay.chores import Chore
from bookcast_relay.fanout.channel import Channel
from bookcast_relay.fanout.delivery import Delivery
from bookcast_relay.fanout.proof import proved
from bookcast_relay.limits import Limits
from bookcast_relay.session.close import over_limit
from bookcast_relay.session.demands import Demand, Demands, put
from bookcast_relay.session.state import Attachment, Interest, Place, Session, SessionChannel, Subscription

_BAR_INTERVALS_MAX: Final = 32
# A session's further globs are matched in its own time, so that they cannot delay a listing for anyone else.
_SHARED_GLOBS_MAX: Final = 64
_ATTACH_COST: Final = 8
_PAGE_COST: Final = 4
_DETACH_COST: Final = 3


class Directory:
    def __init__(self, delivery: Delivery, limits: Limits) -> None:
        self.channels: dict[str, SessionChannel] = {}  # by canonical name
        self.version = 0  # This rises whenever `channels` changes.
        self._names = NameIndex()
        self._shared: PatternIndex[Interest] = PatternIndex()
        self._with_own_globs: dict[Session, None] = {}
        self._keys = itertools.count()
        self._delivery = delivery
        self._limits = limits

    def subscribe(self, session: Session, number: int, pattern: str, demand: Demand) -> Interest:
        """Adds a subscription. It has no effect on instruments until `match` is run."""
        if len(session.subscriptions) >= self._limits.subscriptions:
            raise over_limit(f"a session may have {self._limits.subscriptions:,} patterns (--max-subscriptions)")
        interest, key = session.interests.get(pattern) or self._open_interest(session, pattern), next(self._keys)
        interest.demands = _checked(put(interest.demands, key, demand))
        session.subscriptions[number] = Subscription(interest, key)
        return interest

    def unsubscribe(self, session: Session, number: int) -> Interest:
        """Removes a subscription. That has no effect on instruments until `match` is run."""
        interest, key = session.subscriptions.pop(number)
        interest.demands = put(interest.demands, key, None)
        return interest

    def match(self, interest: Interest) -> Chore:
        """Give every instrument that an interest selects its present demand, and count them."""
        interest.applied = interest.demands.total if interest.demands else None
        interest.matches, interest.counted_version = 0, self.version
        for step in self.select(interest.pattern):
            if isinstance(step, Channel):
                interest.matches += self._apply(interest, step)
            yield _ATTACH_COST if isinstance(step, Channel) else step
        if interest.demands is None:
            self._close_interest(interest)

    def select(self, pattern: str, after: str = "") -> Iterator[SessionChannel | int]:
        """The channels that a pattern selects, in order, and between them the costs of looking."""
        for keys, tried in self._names.scan(pattern, after):
            yield _PAGE_COST + tried * (1 + len(keys[0] if keys else pattern) // 8)
            yield from filter(None, map(self.channels.get, keys))

    def match_arrivals(self, session: Session) -> Chore:
        """Match new listings against the globs that are the session's own."""
        while session.arrivals:
            keys, session.arrivals = session.arrivals, {}
            for key in keys:
                interests = (yield from _selecting(session.own_globs, key)) if session.own_globs else []
                for interest in interests:
                    if channel := self.channels.get(key):
                        self._apply(interest, channel)
                    yield _ATTACH_COST

    def forget(self, session: Session) -> Chore:
        """Free all that a closed session held, in whatever state it was left."""
        self._with_own_globs.pop(session, None)
        while session.interests:
            try:
                self._close_interest(session.interests.popitem()[1])
            except Exception as error:
                self._delivery.fail(session, error)
            yield _DETACH_COST
        while session.attachments:
            try:
                self._detach(session.attachments.popitem()[1])
            except Exception as error:
                self._delivery.fail(session, error)
            yield _DETACH_COST

    def is_wanted(self, key: str) -> bool:
        """Whether some session follows the instrument of that name."""
        return key in self.channels and bool(self.channels[key].attachments)

    def add(self, channel: SessionChannel) -> Chore:
        """List an instrument, in place of any of an ended epoch that has its name."""
        key = channel.key
        if old := self.channels.get(key):
            yield from self.unlist(old)
        self.channels[key] = channel
        self._names.add(key)
        self.version += 1
        for session in self._with_own_globs:
            session.arrivals[key] = None
            self._delivery.wake(session)
        yield 2 * _ATTACH_COST + len(self._with_own_globs)
        by_session = defaultdict(list)
        for interest in (yield from _selecting(self._shared, key)):
            by_session[interest.session].append(interest)
            yield 1
        for session, interests in by_session.items():
            try:
                for interest in interests:
                    self._apply(interest, channel)
            except Exception as error:
                self._delivery.fail(session, error)
            yield _ATTACH_COST * len(interests)
        channel.matched = True
        yield from self._delivery.queue_each(list(channel.attachments))

    def unlist(self, channel: SessionChannel) -> Chore:
        """Removes a channel whose epoch is over. Its sessions keep their places, as if they had reconnected."""
        for attachment in list(channel.attachments):
            try:
                self.retire(attachment)
            except Exception as error:
                self._delivery.fail(attachment.session, error)
            yield 2 * _ATTACH_COST
        if self.channels.get(channel.key) is channel:
            del self.channels[channel.key]
            self._names.discard(channel.key)
            self.version += 1
        channel.listing.channels.pop(channel.instrument.id, None)
        channel.listing.with_bars.pop(channel, None)
        yield _ATTACH_COST

    def retire(self, attachment: Attachment) -> None:
        """Turn an attachment to an ended epoch into a cursor."""
        session, channel, place = attachment.session, attachment.channel, attachment.place
        if place is Place.GONE:
            return
        proved_ns = channel.listing.ended_ns or channel.feed.proved_ns
        if place is Place.SWEPT:
            attachment.note_place()
        elif place is Place.QUEUED and session.backlogs:
            behind = proved(session.backlogs[0].proof)[channel.listing.number :]
            proved_ns = min(proved_ns, behind[0]) if behind and behind[0] is not None else proved_ns
        self._detach(attachment)
        if not session.closed and (cursor := cursor_of(attachment, proved_ns)):
            session.cursors.put(channel.key, cursor)

    def _open_interest(self, session: Session, pattern: str) -> Interest:
        interest = session.interests[pattern] = Interest(session, pattern, next(self._keys))
        if not is_glob(pattern) or session.shared_globs < _SHARED_GLOBS_MAX:
            session.shared_globs += is_glob(pattern)
            self._shared.add(pattern, interest)
        else:
            session.own_globs = session.own_globs or PatternIndex()
            session.own_globs.add(pattern, interest)
            self._with_own_globs[session] = None
        return interest

    def _close_interest(self, interest: Interest) -> None:
        session, pattern = interest.session, interest.pattern
        interest.demands = None
        session.interests.pop(pattern, None)
        if interest in self._shared.under(pattern):
            self._shared.discard(pattern, interest)
            session.shared_globs -= is_glob(pattern)
        elif session.own_globs is not None:
            session.own_globs.discard(pattern, interest)
            if not session.own_globs:
                self._with_own_globs.pop(session, None)

    def _apply(self, interest: Interest, channel: SessionChannel) -> bool:
        """Give one instrument an interest's present demand, which is harmless to do twice. False if it is barred."""
        session, demand = interest.session, interest.demands.total if interest.demands else None
        if attachment := session.attachments.get(channel.key):
            self._restate(attachment, _checked(put(attachment.demands, interest.key, demand)))
        elif session.closed or not session.grant.allows(channel.key):
            return False
        elif demand and channel.listing.ended_ns is None:
            self._attach(session, channel, Demands(interest.key, demand, demand))
        return True

    def _attach(self, session: Session, channel: SessionChannel, demands: Demands) -> None:
        if len(session.attachments) >= self._limits.instruments:
            raise over_limit(f"a session may follow {self._limits.instruments:,} instruments (--max-instruments)")
        attachment = session.attachments[channel.key] = Attachment(session, channel, demands, demands.total.spec)
        channel.attachments[attachment] = None
        self._delivery.queue(attachment)

    def _restate(self, attachment: Attachment, demands: Demands | None) -> None:
        if demands is None:
            self._detach(attachment)
            return
        old, new = attachment.spec, demands.total.spec
        attachment.demands = demands
        if new == old:
            return
        self._delivery.queue(attachment)
        if new.trades != old.trades and (new.trades or attachment.is_splicing()):
            # The attachment's place in the tape is found again, from what it has had so far.
            cursor = cursor_of(attachment, attachment.channel.feed.proved_ns)
            attachment.resumed = cursor._replace(event_seq=None) if cursor and attachment.phase_splicer else cursor
            attachment.event_seq = None
            attachment.stop_splicing()
        attachment.spec, attachment.opened, attachment.synced = new, False, False
        if (old.books, old.view_depth) != (new.books, new.view_depth):
            attachment.state_seq = None
        if new.trades and not old.trades and attachment.resumed:
            attachment.resumed = attachment.resumed._replace(trades=False)

    def _detach(self, attachment: Attachment) -> None:
        channel = attachment.channel
        attachment.session.attachments.pop(channel.key, None)
        channel.attachments.pop(attachment, None)
        channel.ahead.pop(attachment, None)
        self._delivery.leave(attachment)
        attachment.place = Place.GONE


def _selecting(index: PatternIndex[Interest], key: str) -> Generator[int, None, list[Interest]]:
    found, globs = list(index.under(key)), index.candidates(key)
    yield len(key) + len(globs) // 16
    for glob in globs:
        if glob.selects(key):
            found += index.under(glob.text)
        yield 1 + (len(key) + len(glob.text)) // 4
    return found


def _checked(demands: Demands | None) -> Demands | None:
    if demands and len(demands.total.spec.bars) > _BAR_INTERVALS_MAX:
        raise over_limit(f"a session may have bars of {_BAR_INTERVALS_MAX} intervals for one instrument")
    return demands
