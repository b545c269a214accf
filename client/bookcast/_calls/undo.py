"""How the SDK survives an exception at any line: from a signal handler, or from a bug of its own.

Before a change that must not outlive an unfinished call, a step that undoes it goes into a journal. Undoing can be
interrupted too, so every step may be run twice.
"""

from collections import deque
from collections.abc import Callable, MutableSequence
from typing import Any, Final, Generic, TypeVar

T = TypeVar("T")

Journal = MutableSequence[tuple[Any, ...]]  # each step is a function and its arguments

NO_JOURNAL: Final[Journal] = deque(maxlen=0)


def undo(journal: Journal) -> None:
    while journal:
        function, *arguments = journal[-1]
        function(*arguments)
        journal.pop()


def restore_item(items: dict[Any, Any], key: object, value: object) -> None:
    """Puts an item back as it was. A value of None means that it was absent."""
    if value is None:
        items.pop(key, None)
    else:
        items[key] = value


class Derived(Generic[T]):
    """An index of other state. Borrow it to change either: if it is never given back, it is built afresh."""

    def __init__(self, build: Callable[[], T]) -> None:
        self._build = build
        self._index: T | None = None

    def get(self) -> T:
        if self._index is None:
            self._index = self._build()
        return self._index

    def borrow(self) -> T:
        index = self.get()
        self._index = None
        return index

    def give_back(self, index: T) -> None:
        self._index = index
