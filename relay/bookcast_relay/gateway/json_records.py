"""The relay's records as JSON. A chunk that many sessions share is translated once."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from typing import Any, Final
from weakref import WeakValueDictionary

import msgspec

from bookcast_core import kinds
from bookcast_core.book import LIVE, PARTIAL, STALE
from bookcast_core.numbers import Number, Scale, to_decimal
from bookcast_core.subscription import fold
from bookcast_core.wire import Record, split

_GENERATION_BYTES: Final = 32 << 20
_BYTES_PER_ENTRY: Final = 1024
_BYTES_PER_BYTE: Final = 16  # decoded and translated
_ABOUT_INSTRUMENT: Final = frozenset((*range(kinds.FIRST_UNSEQUENCED), kinds.OPEN, kinds.SYNC, kinds.TAPE))

encode: Final = msgspec.json.Encoder().encode


def decimal(number: Number | None) -> str | None:
    """Exact, and never with an exponent."""
    return None if number is None else f"{to_decimal(number):f}"


def summary(seq: int | None, ts_event: int | None, ts_recv: int | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """What a book has beside its levels."""
    state = fields.get("state")
    sound = state in (LIVE, PARTIAL)
    return {
        "state": state if sound else STALE,
        "reason": fields.get("reason") or (None if sound else f"handler: the book is {state}"),
        "phase": fields.get("phase"),
        "seq": seq,
        "ts_event": None if ts_event is None else str(ts_event),
        "ts_recv": None if ts_recv is None else str(ts_recv),
        "last_price": decimal(fields.get("last")),
        "volume": decimal(fields.get("volume")),
    }


def book(name: str, about: dict[str, Any], bids: Iterable[bytes] = (), asks: Iterable[bytes] = ()) -> bytes:
    head = encode({"type": "book", "instrument": name} | about)
    return b'%b,"bids":[%b],"asks":[%b]}' % (head[:-1], b",".join(bids), b",".join(asks))


def gap(name: str, after_id: str | None, before_id: str | None, reason: str) -> bytes:
    return encode({"type": "gap", "instrument": name, "after_id": after_id, "before_id": before_id, "reason": reason})


@lru_cache(1 << 16)  # most levels of a view were in the last one
def _level(scale: Scale, key: int, size: int) -> bytes:
    return '["{:f}","{:f}"]'.format(*scale.level(key, size)).encode()


def _view(name: str, record: Record) -> bytes:
    _, _, seq, _, ts_event, ts_recv, keys, sizes, fields, scale = record[:10]
    about = summary(seq, ts_event, ts_recv, fields)
    if about["state"] == STALE:
        return book(name, about)  # with no levels, so that careless code cannot act on it
    sides: tuple[list[bytes], list[bytes]] = [], []
    for key, level in sorted(zip(keys, map(_level, repeat(Scale(*scale[:3])), keys, sizes)), reverse=True):
        sides[key & 1].append(level)
    return book(name, about, *sides)


def _event(name: str, record: Record) -> bytes:
    details: dict[str, Any]
    match record[0], record[7:]:
        case kinds.TRADE, [trade_id, price, size, side, *late]:
            kind, details = "trade", {"id": trade_id, "price": decimal(price), "size": decimal(size), "side": side}
            details["late"] = late[:1] == [True]
        case kinds.GAP, [after_id, before_id, reason, *_]:
            return gap(name, after_id, before_id, reason)
        case kinds.PHASE, [phase, *_]:
            kind, details = "phase", {"phase": phase}
        case kinds.BREAK, [trade_id, *_]:
            kind, details = "break", {"id": trade_id}
        case _:
            return b""
    return encode({"type": kind, "instrument": name, **details, "ts_event": str(record[5]), "ts_recv": str(record[6])})


@dataclass(slots=True)
class Piece:
    """One record, and what all its sessions can share of it."""

    record: Record
    feed: int
    key: str = ""  # the instrument's folded name, if it is about one
    json: bytes = b""
    scale: Scale | None = None  # by which `json` was written, for a record that has none of its own

    def changes(self, scale: Scale) -> bytes:
        """The scale is the session's own, from its last snapshot: the relay's book may have been rescaled since."""
        if scale != self.scale:
            sides = b'["bid",', b'["ask",'
            levels = zip(*self.record[6:8])
            changes = (
                sides[key & 1] + (_level(scale, key, size) if size else _gone(scale, key))[1:] for key, size in levels
            )
            self.json, self.scale = b",".join(changes), scale
        return self.json


def _gone(scale: Scale, key: int) -> bytes:
    return _level(scale._replace(size_exponent=0), key, 0)


@dataclass(eq=False)
class _Epoch:
    names: dict[int, tuple[str, str]] = field(default_factory=dict)  # by id: as spelt, and folded


class Translations(dict[bytes, tuple[Any, Any]]):
    """By chunk, for the sessions whose feeds are at the same epochs, so that ids mean the same to them all.

    A chunk that is one view gives its instrument's key and its JSON, which is all that a session needs of it. Any
    other gives None and its pieces.
    """

    def __init__(self, epochs: dict[int, str], shared: "Translator") -> None:
        self.epochs = epochs
        self._named = {number: shared.epochs.setdefault(epoch, _Epoch()) for number, epoch in epochs.items()}
        self._older: dict[bytes, tuple[Any, Any]] = {}
        self._pieces: dict[tuple[int, bytes], Piece] = {}
        self._room = _GENERATION_BYTES

    def __missing__(self, chunk: bytes) -> tuple[Any, Any]:
        self._room -= _BYTES_PER_ENTRY + _BYTES_PER_BYTE * len(chunk)
        if self._room < 0:
            self._older, self._pieces, self._room = dict(self), {}, _GENERATION_BYTES
            self.clear()
        translated = self[chunk] = self._older.get(chunk) or self._translate(chunk)
        return translated

    def _translate(self, chunk: bytes) -> tuple[Any, Any]:
        """A catch-up is one session's own chunk, but it is made of records that others have had."""
        feed, pieces = 0, []
        for record, data in split(chunk):
            if record[0] == kinds.FROM:
                feed = record[1]
            else:
                piece = self._pieces[feed, data] = self._pieces.get((feed, data)) or self._piece(feed, record)
                pieces.append(piece)
        if len(pieces) == 1 and pieces[0].record[0] == kinds.VIEW:
            return pieces[0].key, pieces[0].json
        return None, pieces

    def _piece(self, feed: int, record: Record) -> Piece:
        kind = record[0]
        if kind not in _ABOUT_INSTRUMENT:
            return Piece(record, feed)
        names = self._named[feed].names
        if kind == kinds.OPEN:
            names[record[1]] = record[2], fold(record[2])
        name, key = names[record[1]]
        if kind == kinds.VIEW:
            return Piece(record[:4], feed, key, _view(name, record))
        is_event = kinds.FIRST_EVENT <= kind < kinds.FIRST_UNSEQUENCED
        return Piece(record, feed, key, _event(name, record) if is_event else b"")


class Translator:
    """A gateway's `Translations`. Each lasts as long as a session uses it."""

    def __init__(self) -> None:
        self.epochs: WeakValueDictionary[str, _Epoch] = WeakValueDictionary()
        self._by_epochs: WeakValueDictionary[frozenset[tuple[int, str]], Translations] = WeakValueDictionary()

    def at(self, epochs: dict[int, str]) -> Translations:
        return self._by_epochs.setdefault(frozenset(epochs.items()), Translations(epochs, self))
