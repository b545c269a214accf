"""Marks the books of each stream stale or live by the age of its proof, and names the hop at fault."""

from typing import Final

from bookcast._books.tracked import Stream, Tracked
from bookcast._connection.connection import Connection
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast._subscriptions import Patterns
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.log import NEVER

AWAY_NS: Final = 100 * MS  # an application that makes no call for longer has been away
GRACE_NS: Final = 500 * MS  # On its return, it is given this long to be caught up.

_BOOKS_PER_REVIEW: Final = 4096


class Staleness:
    def __init__(
        self, connection: Connection, receiver: Receiver, patterns: Patterns, mailbox: Mailbox, now_ns: int
    ) -> None:
        self.watched_ns = now_ns  # up to when the connection was being watched
        self.absence_ended_ns = NEVER
        self.next_expiry_ns = FAR_FUTURE
        self.flips = 0
        self._connection = connection
        self._receiver = receiver
        self._patterns = patterns
        self._mailbox = mailbox
        self._pruned_ns = now_ns
        self._flipped: set[Stream] = set()  # These turned stale or live, and some of their books are still to tell.
        self._unchecked: list[Tracked] = []  # Instruments that may be in those streams. The next one is last.

    def review(self, now_ns: int) -> None:
        receiver, feeds = self._receiver, self._receiver.feeds
        if feeds.old_streams and now_ns - self._pruned_ns > SECOND:
            in_use = {tracked.stream for tracked in receiver.tracked.values()}
            feeds.old_streams = [stream for stream in feeds.old_streams if stream in in_use]
            self._pruned_ns = now_ns
        flipped, next_expiry_ns = {}, FAR_FUTURE
        for stream in (*feeds.streams.values(), *feeds.old_streams):
            expiry_ns = stream.proof.proved_ns + self._mailbox.max_age_ns
            if now_ns < expiry_ns and not stream.condemned:
                next_expiry_ns = expiry_ns if expiry_ns < next_expiry_ns else next_expiry_ns
                expired = None
            else:
                expired = self._blame(stream, now_ns)
            if expired != stream.expired:
                flipped[stream] = expired
        if flipped:
            # The books are due before the streams change, so that an exception here cannot keep the news back.
            self._unchecked = [*reversed(receiver.tracked.values())]
            self._flipped.update(flipped)
            self.flips += 1
            for stream, expired in flipped.items():
                stream.expired = expired
        if self._flipped:
            self._announce_some()
        self.next_expiry_ns = now_ns if self._flipped else next_expiry_ns

    def _announce_some(self) -> None:
        """The application has to read these before it could read the rest, so the rest lose nothing by waiting."""
        unchecked, flipped, due = self._unchecked, self._flipped, 0
        while unchecked and due < _BOOKS_PER_REVIEW:
            share = [each for each in reversed(unchecked[-_BOOKS_PER_REVIEW:]) if each.stream in flipped]
            for tracked in share:
                self._mailbox.book_is_due(tracked)
            due += len(share)
            del unchecked[-_BOOKS_PER_REVIEW:]
        if not unchecked:
            flipped.clear()

    def _blame(self, stream: Stream, now_ns: int) -> str:
        connection, max_age_ns = self._connection, self._mailbox.max_age_ns
        relay = f"relay {connection.address}"
        if stream.ended:
            return self._blame_ended(stream, stream.ended)
        if stream.fault:
            return stream.fault
        if now_ns < self.absence_ended_ns + GRACE_NS or now_ns > self.watched_ns + AWAY_NS:
            return "client: the application has not been reading"
        if now_ns - connection.heard_ns > max(max_age_ns // 2, 500 * MS):
            return f"{relay} is silent"
        if connection.behind or now_ns - connection.sent_ns > max_age_ns // 2:
            return f"client: the link from {relay} is lagging"
        return f"{relay}: its feed is lagging"

    def _blame_ended(self, stream: Stream, cause: str) -> str:
        """What ended a stream may be long mended, so the present connection has the say, once it has spoken."""
        feeds, relay = self._receiver.feeds, f"relay {self._connection.address}"
        if not feeds.streams:
            return feeds.no_feed or cause
        successor = next((each for each in feeds.streams.values() if each.name == stream.name), None)
        if successor is None:
            return feeds.unreached or f"{relay} has no feed named {stream.name}"
        if successor.fault or not stream.severed:
            return successor.fault or cause
        if self._patterns.unconfirmed or self._connection.behind:
            return stream.expired or cause  # its book is on the way, so another reason would only be noise
        return f"{relay} does not offer this instrument to this client"
