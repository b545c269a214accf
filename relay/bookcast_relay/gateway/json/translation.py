"""The relay's records as JSON. A chunk that many sessions share is translated once."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import repeat
from typing import Any, Final
from weakref import WeakValueDictionary

import msgspec

from bookcast_core.book.numbers import Number, Scale, to_decimal
from bookcast_core.book.replica import LIVE, PARTIAL, STALE
from bookcast_core.protocol import records
from bookcast_core.protocol.replies import REPLIES, FromFeed, Open
from bookcast_core.protocol.subscription import canonical
from bookcast_core.protocol.wire import frames, unpack_one
from bookcast_core.tape.series import Bar
from bookcast_relay.gateway.json.steps import STEP_BYTES

UNTRANSLATABLE: Final = "gateway: the feed sent a record of this instrument that cannot be put into JSON"

_GENERATION_BYTES: Final = 32 << 20
_BYTES_PER_ENTRY: Final = 1024
_BYTES_PER_BYTE: Final = 16  # A byte from the wire takes about this much memory once decoded and translated.
_LEVELS_PER_PART: Final = STEP_BYTES // 8

encode: Final = msgspec.json.Encoder().encode

log = logging.getLogger("bookcast.gateway")


def decimal(number: Number | None) -> str | None:
    """Writes a number exactly, and never with an exponent."""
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


def stale_summary(reason: str) -> dict[str, Any]:
    return summary(None, None, None, {"state": STALE, "reason": reason})


def book(name: str, about: dict[str, Any], bids: Iterable[bytes] = (), asks: Iterable[bytes] = ()) -> bytes:
    head = encode({"type": "book", "instrument": name} | about)
    return b'%b,"bids":[%b],"asks":[%b]}' % (head[:-1], b",".join(bids), b",".join(asks))


def gap(name: str, record: records.GapRecord) -> bytes:
    between = {"after_id": record.after_id, "before_id": record.before_id}
    return encode({"type": "gap", "instrument": name, **between, "reason": record.reason})


def bar(given: Bar) -> bytes:
    fields = {"type": "bar", **asdict(given), "start": str(given.start)}
    return encode({name: f"{value:f}" if isinstance(value, Decimal) else value for name, value in fields.items()})


def notice(text: str) -> bytes:
    return encode({"type": "notice", "text": text})


@lru_cache(1 << 16)  # Most levels of a view were also in the one before.
def _level(scale: Scale, key: int, size: int) -> bytes:
    return '["{:f}","{:f}"]'.format(*scale.level(key, size)).encode()


def _view(name: str, view: records.ViewRecord) -> bytes:
    about = summary(view.seq, view.ts_event, view.ts_recv, view.fields)
    if about["state"] == STALE:
        return book(name, about)  # It gets no levels, so that careless code cannot act on it.
    sides: tuple[list[bytes], list[bytes]] = [], []
    for key, level in sorted(zip(view.keys, map(_level, repeat(view.scale), view.keys, view.sizes)), reverse=True):
        sides[key & 1].append(level)
    return book(name, about, *sides)


def _event(name: str, event: records.EventRecord) -> bytes:
    """An event's JSON. It is empty for gaps and bars, which each session writes for itself."""
    details: dict[str, Any]
    if isinstance(event, records.TradeRecord):
        kind, details = "trade", {"id": event.trade_id, "price": decimal(event.price), "size": decimal(event.size)}
        details |= {"side": event.side, "late": bool(event.late)}
    elif isinstance(event, records.PhaseRecord):
        kind, details = "phase", {"phase": event.phase}
    elif isinstance(event, records.BreakRecord):
        kind, details = "break", {"id": event.trade_id}
    else:
        return b""
    times = {"ts_event": str(event.ts_event), "ts_recv": str(event.ts_recv)}
    return encode({"type": kind, "instrument": name, **details, **times})


@dataclass(slots=True)
class Piece:
    """One record, and what all its sessions can share of it."""

    record: records.Record
    feed: int
    size: int  # This is the record's length on the wire.
    key: str = ""  # This is the instrument's canonical name, if the record is about one.
    json: bytes = b""
    scale: Scale | None = None  # `parts` were written with this scale.
    parts: list[bytes] | None = None  # These are its levels in JSON, as far as any session has needed them.
    _updates: "list[Piece] | None" = None

    def updates(self) -> "list[Piece]":
        """A run's updates one by one, or else the piece itself."""
        if not isinstance(self.record, records.Run) or self.record.count == 1:
            return [self]
        self._updates = self._updates or [Piece(each, self.feed, 0, self.key) for each in self.record.updates()]
        return self._updates

    def changes(self, record: records.LevelsRecord, scale: Scale) -> Iterator[bytes]:
        """Its levels, a few hundred at a time.

        The scale is the session's own, from its last snapshot: the relay's book may have been rescaled since.
        """
        if self.parts is None or scale != self.scale:
            self.parts, self.scale = [], scale
        parts, keys, sizes = self.parts, record.keys, record.sizes
        for number, start in enumerate(range(0, len(keys), _LEVELS_PER_PART)):
            if number == len(parts):
                end = start + _LEVELS_PER_PART
                parts.append(b",".join(map(_change, repeat(scale), keys[start:end], sizes[start:end])))
            yield parts[number]


def _change(scale: Scale, key: int, size: int) -> bytes:
    level = _level(scale, key, size) if size else _level(Scale(scale.price_exponent, 0, scale.origin), key, 0)
    return (b'["ask",' if key & 1 else b'["bid",') + level[1:]


class _Names(dict[int, tuple[str, str]]):
    """One epoch's names by id, as spelt and in canonical form. It is a subclass so that it can be held weakly."""


class Translations(dict[bytes, tuple[Any, Any]]):
    """Caches chunks for the sessions whose feeds are at the same epochs, so that ids mean the same to them all.

    A chunk that is one view gives its instrument's key and its piece, which is all that a session needs of it. Any
    other gives None and its pieces. Those of a long chunk are translated only as they are asked for.
    """

    def __init__(self, epochs: dict[int, str], shared: "Translator") -> None:
        self.epochs = epochs
        self._shared = shared
        self._named = {number: shared.epochs.setdefault(epoch, _Names()) for number, epoch in epochs.items()}
        self._older: dict[bytes, tuple[Any, Any]] = {}
        self._pieces: dict[tuple[int, bytes], Piece] = {}
        self._room = _GENERATION_BYTES

    def __missing__(self, chunk: bytes) -> tuple[Any, Any]:
        if len(chunk) > STEP_BYTES:
            return None, self._split(chunk)
        self._make_room(len(chunk))
        translated = self[chunk] = self._older.get(chunk) or self._translate(chunk)
        return translated

    def _make_room(self, size: int) -> None:
        self._room -= _BYTES_PER_ENTRY + _BYTES_PER_BYTE * size
        if self._room < 0:
            self._older, self._pieces, self._room = dict(self), {}, _GENERATION_BYTES
            self.clear()

    def _translate(self, chunk: bytes) -> tuple[Any, Any]:
        pieces = list(self._split(chunk))
        if len(pieces) == 1 and isinstance(pieces[0].record, records.ViewRecord):
            return pieces[0].key, pieces[0]
        return None, pieces

    def _split(self, chunk: bytes) -> Iterator[Piece]:
        """Caches each record too, because a catch-up is one session's own chunk, but is made of shared records."""
        feed = 0
        for data in frames(chunk):
            if (piece := self._pieces.get((feed, data))) is None:
                if len(chunk) > STEP_BYTES:  # A short chunk has already made room for all its pieces.
                    self._make_room(len(data))
                piece = self._pieces[feed, data] = self._piece(feed, REPLIES.read(unpack_one(data)), len(data))
            if isinstance(piece.record, FromFeed):
                feed = piece.record.number
            else:
                yield piece

    def _piece(self, feed: int, record: records.Record, size: int) -> Piece:
        if not isinstance(record, records.InstrumentRecord | records.BarsClosed) or record.id is None:
            return Piece(record, feed, size)
        names = self._named[feed]
        if isinstance(record, Open):
            names[record.id] = record.name, canonical(record.name)
        name, key = names[record.id]
        json = b""
        try:
            if isinstance(record, records.ViewRecord):
                json, record.keys, record.sizes = _view(name, record), [], []  # Its levels need not be kept twice.
            elif isinstance(record, records.EventRecord):
                json = _event(name, record)
        except Exception:
            reason = self._shared.note_failure(name)
            lost = records.GapRecord.found(None, None, reason)
            json = book(name, stale_summary(reason)) if isinstance(record, records.ViewRecord) else gap(name, lost)
        return Piece(record, feed, size, key, json)


class Translator:
    """A gateway's `Translations`. Each lasts as long as a session uses it."""

    def __init__(self) -> None:
        self.failures = 0
        self.epochs: WeakValueDictionary[str, _Names] = WeakValueDictionary()
        self._by_epochs: WeakValueDictionary[frozenset[tuple[int, str]], Translations] = WeakValueDictionary()

    def at(self, epochs: dict[int, str]) -> Translations:
        return self._by_epochs.setdefault(frozenset(epochs.items()), Translations(epochs, self))

    def note_failure(self, name: str) -> str:
        """Call it while handling the exception. Returns the reason to give for the instrument."""
        self.failures += 1
        if self.failures.bit_count() == 1:  # Logging only at powers of two keeps a flood out of the log.
            log.exception("a record of %r cannot be put into JSON (%d so far)", name, self.failures)
        return UNTRANSLATABLE
