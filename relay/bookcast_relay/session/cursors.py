"""The cursors that a session has restated and not yet used."""

import sys
from dataclasses import dataclass, field
from typing import Final

from bookcast_core.tape.resume import Cursor

_CURSOR_BYTES: Final = 400  # A cursor takes about this much memory, apart from its strings.


@dataclass(eq=False, slots=True)
class Cursors:
    """Holds cursors by canonical name. `bytes` is the memory that they take."""

    _by_key: dict[str, Cursor] = field(default_factory=dict)
    bytes: int = 0

    def __len__(self) -> int:
        return len(self._by_key)

    def put(self, key: str, cursor: Cursor) -> None:
        self.pop(key)
        self._by_key[key] = cursor
        self.bytes += _size(key, cursor)

    def pop(self, key: str) -> Cursor | None:
        if cursor := self._by_key.pop(key, None):
            self.bytes -= _size(key, cursor)
        return cursor

    def keys(self) -> list[str]:
        return list(self._by_key)


def _size(key: str, cursor: Cursor) -> int:
    texts = key, cursor.epoch, cursor.trade and cursor.trade.id, cursor.phase and cursor.phase.phase
    return _CURSOR_BYTES + sum(map(sys.getsizeof, texts))
