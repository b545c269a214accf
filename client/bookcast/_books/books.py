"""Keeps each instrument's book in step with the relay's, and asks for a snapshot when it is not."""

from collections.abc import Callable

from bookcast._books.tracked import Stream, Tracked
from bookcast._mailbox import Mailbox
from bookcast_core.book.replica import OutOfStep
from bookcast_core.protocol.records import Digest, Record, SnapshotRecord, StateRecord, updates_of
from bookcast_core.protocol.requests import Resync
from bookcast_core.protocol.wire import CloseReason


class Books:
    def __init__(self, mailbox: Mailbox, send: Callable[[Record], None]) -> None:
        self.changed: dict[Tracked, None] = {}  # These have changed in the message that is being read.
        self._mailbox = mailbox
        self._send = send

    def take_state(self, tracked: Tracked, record: StateRecord, epoch: str) -> None:
        if isinstance(record, SnapshotRecord):
            if tracked.rebuild(record, epoch):
                self._on_change(tracked)
        elif tracked.book_epoch == epoch:
            for update in updates_of(record):
                if tracked.replica.apply(update):
                    self._on_change(tracked)

    def verify(self, tracked: Tracked, digest: Digest, epoch: str) -> None:
        if tracked.flaw:
            self._send(Resync(tracked.name))  # Digests pace the tries for a snapshot that can be read.
        elif tracked.book_epoch == epoch:
            tracked.replica.verify(digest)

    def sync(self, tracked: Tracked, stream: Stream, withheld: str | None) -> None:
        tracked.stream, tracked.withheld = stream, withheld
        if withheld is not None:
            tracked.replica.leave()
        self._on_change(tracked)

    def resync(self, tracked: Tracked, error: OutOfStep) -> None:
        self.post()
        tracked.drop_updates()
        self._mailbox.notify(error.kind, f"{tracked.name}: {error}; rebuilding the book", tracked.name)
        tracked.withheld = f"client: {error}"
        self._on_change(tracked)
        self._send(Resync(tracked.name))

    def spoil(self, tracked: Tracked, flaw: str | None = None) -> None:
        """A record of the book could not be read. With a `flaw`, that has kept happening, and the book says so."""
        if flaw and not tracked.flaw:
            self._mailbox.notify("malformed", f"{tracked.name}: {flaw}", tracked.name, CloseReason.PROTOCOL_ERROR)
            self._send(Resync(tracked.name))
        tracked.flaw = flaw or tracked.flaw
        tracked.replica.leave()
        self._on_change(tracked)

    def post(self) -> None:
        self._mailbox.flush()
        for tracked in self.changed:
            self._mailbox.book_is_due(tracked)

    def _on_change(self, tracked: Tracked) -> None:
        tracked.touch()
        self.changed[tracked] = None
        if tracked.spec.every_update and not tracked.unsound():
            self._mailbox.post_update(tracked)
