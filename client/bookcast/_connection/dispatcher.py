"""Stands between a connection and the client's state: it hands on what is read, and says what is to be sent."""

from collections.abc import Callable, Iterator
from typing import Final

from bookcast._connection.queries import Queries
from bookcast._connection.requests import Request
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast._subscriptions import Patterns
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.replies import DataHeader
from bookcast_core.protocol.requests import Unsubscribe
from bookcast_core.transport.address import Address

_RECORDS_IN_ONE_MESSAGE: Final = 50  # This many always fit, however long their names are.


class Dispatcher:
    receiver: Receiver  # these two need the connection, so they are set once it exists
    queries: Queries

    def __init__(self, clock: Callable[[], int], mailbox: Mailbox, patterns: Patterns) -> None:
        self.changes_seen = 0
        self._clock = clock
        self._mailbox = mailbox
        self._patterns = patterns

    def restate(self, address: Address) -> Iterator[Request]:
        self.receiver.feeds.relay = str(address)
        records = len(self.receiver.tracked) + len(self._patterns.by_id)
        self._patterns.restate(several_messages=records > _RECORDS_IN_ONE_MESSAGE)
        return self._cursors(list(self.receiver.tracked))

    def changes(self) -> Iterator[Request]:
        unsent = self._patterns.unsent
        if not unsent:
            return
        ids = list(unsent)
        yield from self.queries.bookmarks(list(filter(None, unsent.values())))
        for pattern_id in ids:
            if pattern_id in unsent:  # it may have been closed while the first of them were on their way
                pattern = unsent.pop(pattern_id)
                yield pattern.record(self._clock()) if pattern else Unsubscribe(pattern_id)

    def unread_ns(self, now_ns: int) -> int:
        """A conflated book is the newest whenever it is read, so an application that wants no more cannot lag."""
        arrived_ns = self._mailbox.oldest_arrival_ns() if self._patterns.unconflated else None
        return 0 if arrived_ns is None else now_ns - arrived_ns

    def on_records(self, records: list[Record], *, first: bool) -> None:
        self.changes_seen += 1
        for record in self.receiver.apply(records, first=first):
            self.queries.on_record(record)

    def on_proof(self, header: DataHeader, sent_ns: int) -> None:
        self.receiver.feeds.prove(header, sent_ns)

    def on_lost(self, cause: str, *, silent: bool) -> None:
        self.changes_seen += 1
        self.receiver.feeds.end_all(cause, silent=silent)
        self.queries.on_lost()

    def _cursors(self, keys: list[str]) -> Iterator[Request]:
        for key in keys:
            if (tracked := self.receiver.tracked.get(key)) and (cursor := tracked.cursor()):
                yield [kinds.CURSOR, tracked.name, cursor.to_fields(self._clock())]
