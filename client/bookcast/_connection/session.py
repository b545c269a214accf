"""One attempt at a session: its link, and the messages that have come over it, which are read a part at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Final

from bookcast._connection.requests import Acknowledgements, Request, Requests
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.replies import REPLIES
from bookcast_core.transport.ports import Link

RECORDS_PER_PART: Final = 128


def parts_of(values: list[object]) -> Iterator[list[Record]]:
    """No cut falls among one instrument's records, whose books and events have to be interleaved."""
    part: list[Record] = []
    starts = range(0, len(values), RECORDS_PER_PART)
    for record in (each for start in starts for each in REPLIES.read_all(values[start : start + RECORDS_PER_PART])):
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
