"""One attempt at a session: its link, and the messages that have come over it, which are read a part at a time."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

from bookcast._requests import Acknowledgements, Requests
from bookcast_core.freshness import check_time
from bookcast_core.ports import Link
from bookcast_core.wire import Malformed, Record

RECORDS_PER_PART: Final = 128

_MESSAGES_PER_READ: Final = 4096


class Header(NamedTuple):
    flags: int
    sent_ns: int
    ages: list[Any]
    quiet: list[Any]


def parse_header(record: Record) -> Header:
    _, _, flags, sent_ns, ages, *rest = record
    quiet = rest[0] if rest and type(rest[0]) is list else []
    if not isinstance(flags, int) or type(ages) is not list:
        raise Malformed("a message has the wrong header")
    for time_ns in ages + quiet:
        if time_ns is not None:
            check_time(time_ns)
    return Header(flags, check_time(sent_ns), ages, quiet)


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

    def fetch(self) -> None:
        if not self.unread:
            self.unread += self.link.receive(_MESSAGES_PER_READ)
