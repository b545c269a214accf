"""One attempt at a session: its link, and the messages that have come over it, which are read a part at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final

from bookcast._connection.requests import Acknowledgements, Requests
from bookcast_core.freshness import check_time
from bookcast_core.protocol.wire import Malformed, Record
from bookcast_core.transport.ports import Link

RECORDS_PER_PART: Final = 128

Header = tuple[int, int, list[Any], list[Any]]  # flags, when it was sent, and each feed's age and quiet


def parse_header(record: Record) -> Header:
    flags, sent_ns, ages = record[2], record[3], record[4]
    quiet = record[5] if len(record) > 5 and type(record[5]) is list else []
    if not isinstance(flags, int) or type(ages) is not list:
        raise Malformed("a message has the wrong header")
    for time_ns in ages + quiet if quiet else ages:
        if time_ns is not None:
            check_time(time_ns)
    return flags, check_time(sent_ns), ages, quiet


def parts_of(records: list[Record]) -> Iterator[list[Record]]:
    """No cut falls among one instrument's records, whose books and events have to be interleaved."""
    start = 0
    while start < len(records):
        end = start + RECORDS_PER_PART
        while end < len(records) and _subject(records[end]) == _subject(records[end - 1]):
            end += 1
        yield records[start:end]
        start = end


def _subject(record: object) -> object:
    return record[1:2] if type(record) is list else None


class Session:
    def __init__(self, link: Link, opening: Iterator[Record], changes: Callable[[], Iterator[Record]]) -> None:
        self.link = link
        self.requests = Requests(link, opening, changes)
        self.acks = Acknowledgements(link)
        self.unread: deque[bytes] = deque()  # no more than the relay's window, as none is acknowledged yet
        self.reading: Iterator[bool] | None = None  # the rest of a long message
