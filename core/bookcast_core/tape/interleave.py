"""Puts an `every_update` reader's books and events back in the order that the venue gave them.

A relay may send an instrument's events before or after its updates, but each event says which state it followed.
"""

import heapq
from collections import defaultdict
from collections.abc import MutableSequence
from operator import itemgetter
from typing import Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Interleaver(Generic[K, T]):
    def __init__(self) -> None:
        self._updates: defaultdict[K, list[tuple[int, T]]] = defaultdict(list)
        self._events: defaultdict[K, list[tuple[int, T]]] = defaultdict(list)

    def add_update(self, instrument: K, seq: int, update: T) -> None:
        self._updates[instrument].append((seq, update))

    def add_event(self, instrument: K, state_seq: int, event: T) -> None:
        self._events[instrument].append((state_seq, event))

    def flush(self, into: MutableSequence[T]) -> None:
        for instrument in self._updates | self._events if self._updates or self._events else ():
            updates, events = self._updates.pop(instrument, ()), self._events.pop(instrument, None)
            into.extend(map(itemgetter(1), heapq.merge(updates, events, key=itemgetter(0)) if events else updates))

    def clear(self) -> None:
        self._updates.clear()
        self._events.clear()
