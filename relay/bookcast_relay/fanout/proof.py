"""How current the relay's data is, and how a header says so."""

from collections.abc import Container, Iterable
from typing import Any

from bookcast_core.feed import Feed
from bookcast_core.freshness import FAR_FUTURE

# Two times on the relay's clock for each feed, in turn: up to when it is current, and when its source was last heard
# by then. They travel together, so whatever holds back the one holds back the other.
Proof = tuple[int | None, ...]


def proof_of(feeds: Iterable[Feed[Any] | None]) -> Proof:
    times: list[int | None] = []
    for feed in feeds:
        if feed is None:
            times += None, None
        else:
            heard_ns = feed.as_of_ns if feed.heard_ns is None else min(feed.heard_ns, feed.as_of_ns)
            times += feed.proved_ns, heard_ns + feed.clock_offset_ns
    return tuple(times)


def replaced(proof: Proof, number: int, feed: Feed[Any]) -> Proof:
    """Puts in the proof of a feed's new epoch, because what was proved of the old one says nothing about it."""
    return (proof + (None,) * 2 * number)[: 2 * number] + proof_of([feed]) + proof[2 * number + 2 :]


def proved(proof: Proof) -> tuple[int | None, ...]:
    """For each feed, the time up to which it is current."""
    return proof[::2]


def older(proof: Proof, other: Proof) -> Proof:
    """The earlier of each pair of times. `other` may be shorter, if it dates from before some feeds appeared."""
    pairs = zip(proof, other + (None,) * len(proof))
    return tuple([None if now is None or then is None else now if now < then else then for now, then in pairs])


def held_back(proof: Proof, other: Proof, numbers: Container[int]) -> Proof:
    """Like `older`, but it holds back only the feeds with those numbers."""
    times = enumerate(zip(proof, older(proof, other)))
    return tuple([then if index // 2 in numbers else now for index, (now, then) in times])


def quiet(proof: Proof) -> list[int]:
    """For each feed, how long before its proof the source was last heard."""
    pairs = zip(proof[::2], proof[1::2])
    return [0 if at is None or heard is None else min(at - heard, FAR_FUTURE) for at, heard in pairs]
