"""Work that may be long is a generator. It yields about every millisecond, so that other sessions can be served."""

from collections.abc import Callable, Iterable, Iterator
from typing import Final, TypeVar

STEP_BYTES: Final = 4096  # One step translates about this many bytes of records.

_STEP_ITEMS: Final = 128

Steps = Iterator[None]
T = TypeVar("T")


def for_each(items: Iterable[T], action: Callable[[T], object]) -> Steps:
    for count, item in enumerate(items, 1):
        action(item)
        if not count % _STEP_ITEMS:
            yield
