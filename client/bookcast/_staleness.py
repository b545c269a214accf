"""Marks the books of each stream stale or live by the age of its proof, and names the hop at fault."""

from typing import Final

from bookcast._connection import Connection
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast._tracked import Stream
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.log import NEVER

AWAY_NS: Final = 100 * MS  # an application that makes no call for longer has been away
GRACE_NS: Final = 500 * MS  # and is given this long to be caught up


class Staleness:
    def __init__(self, connection: Connection, receiver: Receiver, mailbox: Mailbox, now_ns: int) -> None:
        self.watched_ns = now_ns  # up to when the connection was being watched
        self.absence_ended_ns = NEVER
        self.next_expiry_ns = FAR_FUTURE
        self.flips = 0
        self._connection = connection
        self._receiver = receiver
        self._mailbox = mailbox
        self._pruned_ns = now_ns

    def review(self, now_ns: int) -> None:
        receiver = self._receiver
        if receiver.old_streams and now_ns - self._pruned_ns > SECOND:
            in_use = {tracked.stream for tracked in receiver.tracked.values()}
            receiver.old_streams = [stream for stream in receiver.old_streams if stream in in_use]
            self._pruned_ns = now_ns
        flipped, next_expiry_ns = {}, FAR_FUTURE
        for stream in (*receiver.streams.values(), *receiver.old_streams):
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
            for tracked in receiver.tracked.values():
                if tracked.stream in flipped and not tracked.queued:
                    self._mailbox.book_is_due(tracked)
            self.flips += 1
            for stream, expired in flipped.items():
                stream.expired = expired
        self.next_expiry_ns = next_expiry_ns

    def _blame(self, stream: Stream, now_ns: int) -> str:
        connection, max_age_ns = self._connection, self._mailbox.max_age_ns
        relay = f"relay {connection.address}"
        if stream.ended:
            return stream.ended
        if stream.fault:
            return stream.fault
        if now_ns < self.absence_ended_ns + GRACE_NS or now_ns > self.watched_ns + AWAY_NS:
            return "client: the application has not been reading"
        if now_ns - connection.heard_ns > max(max_age_ns // 2, 500 * MS):
            return f"{relay} is silent"
        if connection.behind or now_ns - connection.sent_ns > max_age_ns // 2:
            return f"client: the link from {relay} is lagging"
        return f"{relay}: its feed is lagging"
