"""Compares a relay's books with the handler's, level by level, at equal sequences."""

from collections.abc import Iterator
from contextlib import closing

from bookcast_core import kinds
from bookcast_core.address import Address
from bookcast_core.book import Replica, updates_of
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import SECOND
from bookcast_core.log import Page
from bookcast_core.wire import MESSAGE_BYTES_MAX, unpack, unpack_one
from bookcast_ops import Failure
from bookcast_ops.probe import Following


def compare(handler: Address, relay: Address, name: str) -> tuple[int, list[str]]:
    """How many books were compared, and what differs.

    It takes the handler's books, then the relay's once those are as new, and rolls the first forward to the second.
    """
    with closing(Following(handler)) as above:
        truth = above.load()[name]
        starts, start_seq = [each.book.snapshot() for each in truth.instruments], truth.batches.head
        with closing(Following(relay)) as below:
            copy = below.load().get(name)
            if copy is None or copy.epoch != truth.epoch:
                raise Failure(f"{relay} has changed its upstream for {name}: try again")
            newest = [unpack_one(start)[2] for start in starts]
            if not below.run_until(lambda: _has_reached(copy, newest, start_seq), 10 * SECOND):
                raise Failure(f"{relay} is too far behind to be compared")
            if below.out_of_step:  # its snapshot failed the handler's digest, and was fetched again
                return len(starts), [f"{below.out_of_step} of its snapshots did not match the handler's digests"]
        reached = [each.book.seq for each in copy.instruments]
        if not above.run_until(lambda: _has_reached(truth, reached, 0), 10 * SECOND):
            raise Failure(f"{relay} is ahead of its handler")
    return len(starts), list(differences(truth, starts, copy))


def differences(truth: Feed[Replica], starts: list[bytes], copy: Feed[Replica]) -> Iterator[str]:
    for original, start, theirs in zip(truth.instruments, starts, copy.instruments):
        book, ours = theirs.book, _at(original, start, theirs.book.seq)
        if ours is None:
            yield f"{original.name}: sequence {book.seq} is not one that the handler published"
        elif (original.name, ours.scale, ours.fields) != (theirs.name, book.scale, book.fields):
            yield f"{original.name}: its name, scale or state differs at sequence {book.seq}"
        elif ours.levels.sides() != book.levels.sides():
            yield f"{original.name}: the levels differ at sequence {book.seq}"


def _has_reached(feed: Feed[Replica], seqs: list[int], batch_seq: int) -> bool:
    enough = feed.batches.head >= batch_seq and len(feed.instruments) >= len(seqs)
    return enough and all(each.book.seq >= seq and not each.withheld for each, seq in zip(feed.instruments, seqs))


def _at(instrument: Instrument[Replica], start: bytes, seq: int) -> Replica | None:
    book = Replica(instrument.id)
    book.join(unpack_one(start))
    page = instrument.states.read(book.seq, MESSAGE_BYTES_MAX)
    for record in unpack(b"".join(page.items)) if isinstance(page, Page) else ():
        # Two followers join runs at different places.
        for update in updates_of(record) if record[0] == kinds.RUN else (record,):
            if update[0] < kinds.FIRST_EVENT and update[2] <= seq:
                book.apply(update)
    return book if book.seq == seq else None
