"""Compares a relay's books with the handler's, level by level, at equal sequences."""

from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from bookcast_core.book.replica import REMOVED, STALE, Replica
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import SECOND
from bookcast_core.log import Page
from bookcast_core.protocol.records import SnapshotRecord, StateRecord, decode_all, updates_of
from bookcast_core.protocol.wire import MESSAGE_BYTES_MAX, convert, unpack_one
from bookcast_core.transport.address import Address
from bookcast_ops import Failure
from bookcast_ops.monitor.probe import Following


class Comparison(NamedTuple):
    compared: int
    differences: list[str]
    stale: list[str]  # names with reasons; a stale book has no levels, so comparing it would prove nothing

    @property
    def passed(self) -> bool:
        return bool(self.compared) and not (self.differences or self.stale)

    def lines(self) -> list[str]:
        if self.passed:
            return [f"all {self.compared} books are equal"]
        lines = self.differences or [f"{self.compared} books are equal" if self.compared else "nothing was compared"]
        return lines + [f"{len(self.stale)} stale books were not compared, such as {each}" for each in self.stale[:1]]


def compare(handler: Address, relay: Address, name: str) -> Comparison:
    """Copies the handler's books, waits until the relay's are as new, and rolls each copy forward to compare."""
    with closing(Following(handler)) as above:
        truth = above.load()[name]
        starts, start_seq = [each.book.snapshot() for each in truth.instruments], truth.batches.head
        newest = [each.book.seq for each in truth.instruments]
        with closing(Following(relay)) as below:
            copy = below.load().get(name)
            if copy is None or copy.epoch != truth.epoch:
                raise Failure(f"{relay} has changed its upstream for {name}: try again")
            if not below.run_until(lambda: _has_reached(copy, newest, start_seq), 10 * SECOND):
                raise Failure(f"{relay} is too far behind to be compared")
            if below.out_of_step:  # a snapshot from the relay failed the handler's digest, and was fetched again
                return Comparison(0, [f"{below.out_of_step} of its snapshots did not match the handler's digests"], [])
        reached = [each.book.seq for each in copy.instruments]
        if not above.run_until(lambda: _has_reached(truth, reached, 0), 10 * SECOND):
            raise Failure(f"{relay} is ahead of its handler")
    return judge(truth, starts, copy)


def judge(truth: Feed[Replica], starts: list[bytes], copy: Feed[Replica]) -> Comparison:
    compared, stale = 0, []
    for original, _, theirs in zip(truth.instruments, starts, copy.instruments):
        state, reason = theirs.book.fields["state"], theirs.book.fields.get("reason")
        if withheld := original.withheld or theirs.withheld:
            stale.append(f"{original.name} ({withheld})")
        elif state != STALE:
            compared += 1
        elif not (reason or "").endswith(REMOVED):
            stale.append(f"{original.name} ({reason})")
    return Comparison(compared, list(_differences(truth, starts, copy)), stale)


def _differences(truth: Feed[Replica], starts: list[bytes], copy: Feed[Replica]) -> Iterator[str]:
    for original, start, theirs in zip(truth.instruments, starts, copy.instruments):
        if original.withheld or theirs.withheld:
            continue
        book, ours = theirs.book, _at(original, start, theirs.book.seq)
        if ours is None:
            yield f"{original.name}: sequence {book.seq} is not one that the handler published"
        elif (original.name, ours.scale, ours.fields) != (theirs.name, book.scale, book.fields):
            yield f"{original.name}: its name, scale or state differs at sequence {book.seq}"
        elif ours.levels.sides() != book.levels.sides():
            yield f"{original.name}: the levels differ at sequence {book.seq}"


def _has_reached(feed: Feed[Replica], seqs: list[int], batch_seq: int) -> bool:
    enough = feed.batches.head >= batch_seq and len(feed.instruments) >= len(seqs)
    pairs = zip(feed.instruments, seqs)
    return enough and all(each.set_aside or (each.book.seq >= seq and not each.withheld) for each, seq in pairs)


def _at(instrument: Instrument[Replica], start: bytes, seq: int) -> Replica | None:
    book = Replica(instrument.id)
    book.join(convert(unpack_one(start), SnapshotRecord))
    page = instrument.states.read(book.seq, MESSAGE_BYTES_MAX)
    for record in decode_all(b"".join(page.items)) if isinstance(page, Page) else ():
        # The two followers may have grouped the updates into different runs, so apply them one by one.
        for update in updates_of(record) if isinstance(record, StateRecord) else ():
            if update.seq <= seq:
                book.apply(update)
    return book if book.seq == seq else None
