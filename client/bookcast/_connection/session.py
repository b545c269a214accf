"""One attempt at a session: its link, and the messages that have come over it, which are read a part at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from bookcast._connection.requests import Acknowledgements, Request, Requests
from bookcast_core.protocol.records import Record
from bookcast_core.transport.ports import Link

RECORDS_PER_PART: Final = 128


def parts_of(records: Iterable[Record]) -> Iterator[list[Record]]:
    """No cut falls among one instrument's records, whose books and events have to be interleaved."""
    part: list[Record] = []
    for record in records:
        if len(part) >= RECORDS_PER_PART and getattr(record, "id", None) != getattr(part[-1], "id", -1):
            yield part
            part = []
        part.append(record)
    yield part


class Session:
    def __init__(self, link: Link, opening: Iterator[Request], changes: Callable[[], Iterator[Request]]) -> None:
        self.link = link
        self.requests = Requests(link, opening, changes)
        self.acks = Acknowledgements(link)
        self.unread: deque[bytes] = deque()  # no more than the relay's window, as none is acknowledged yet
        self.reading: Iterator[bool] | None = None  # the rest of a long message
