"""Reads a frame that holds several symbols' items, so that a bad item spoils only its own symbol."""

from collections.abc import Callable
from typing import Final, Generic, TypeVar

import msgspec

from bookcast_handler.venue import Garbled, Message

T = TypeVar("T")

_decode_apart: Final = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_fields: Final = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class BatchReader(Generic[T]):
    def __init__(self, item: type[T], symbol_field: str, *, books: bool) -> None:
        self._decode_all = msgspec.json.Decoder(list[item]).decode  # type: ignore[valid-type]
        self._decode_one = msgspec.json.Decoder(item).decode
        self._symbol_field = symbol_field
        self._books = books

    def read(self, array: msgspec.Raw, translate: Callable[[T], Message]) -> list[Message]:
        """Raises ValueError if a bad item does not even name its symbol."""
        try:
            return [*map(translate, self._decode_all(array))]
        except ValueError:
            return [self._read_one(item, translate) for item in _decode_apart(array)]

    def _read_one(self, item: msgspec.Raw, translate: Callable[[T], Message]) -> Message:
        try:
            return translate(self._decode_one(item))
        except ValueError as error:
            symbol = _decode_fields(item).get(self._symbol_field)
            if symbol is None:
                raise
            return Garbled(msgspec.json.decode(symbol, type=str), str(error), self._books)


def in_trade_order(messages: list[Message]) -> list[Message]:
    """Sorts trades by id. An unreadable one has no id, so it goes last, and the skipped id shows the hole."""
    return sorted(messages, key=lambda message: (isinstance(message, Garbled), getattr(message, "id", 0)))
