"""What one script is to be told of its books. The gateway judges for it what the SDK would judge for itself."""

from dataclasses import dataclass, field
from typing import Any, Final

from bookcast_core import kinds
from bookcast_core.book import STALE
from bookcast_core.freshness import MS
from bookcast_core.log import NEVER
from bookcast_core.numbers import Scale
from bookcast_core.subscription import Want
from bookcast_relay.gateway.json_records import Piece, book, encode, summary

STALE_NS: Final = 1500 * MS  # with a heartbeat's delay, still within the promised 2 s

_JOINING: Final = "gateway: waiting for the relay's snapshot"
_NEW_EPOCH: Final = "gateway: the feed's new epoch does not have this instrument, or not yet"
_CATCHING_UP: Final = "client: it fell behind, and is being caught up"
_UNPROVED: Final = "gateway: nothing has proved the feed current lately"


@dataclass(eq=False, slots=True)
class Source:
    """One epoch of one feed."""

    epoch: str
    barred: bool  # a replay or a simulation, where there was a live feed
    fault: str | None = None
    proved_ns: int = NEVER
    expired: str | None = None  # why its books are stale, while they are


@dataclass(slots=True)
class _Ladder:
    """A full book, which is sent as changes."""

    scale: Scale
    place: list[int]  # sequence and times
    fields: dict[str, Any]
    reset: bool = True
    changes: list[bytes] = field(default_factory=list)


@dataclass(slots=True)
class _Watch:
    name: str
    source: Source
    full: bool
    withheld: str | None = _JOINING
    said: str | None = None  # the reason that the gateway last gave for its being stale
    ladder: _Ladder | None = None


class Books:
    """Each dictionary is by folded name."""

    def __init__(self) -> None:
        self.sources: dict[int, Source] = {}
        self.due: dict[str, bytes] = {}  # views that have changed
        self._views: dict[str, bytes] = {}  # the newest, for when a stale book is current again
        self._watches: dict[str, _Watch] = {}
        self._sound: set[str] = set()  # whose views can go as they come
        self._to_judge: dict[str, None] = {}

    def change_epoch(self, number: int, source: Source) -> None:
        old, self.sources[number] = self.sources.get(number), source
        for key, watch in self._watches.items():
            if watch.source is old:
                watch.withheld, watch.ladder, self._to_judge[key] = _NEW_EPOCH, None, None

    def open(self, key: str, name: str, source: Source, want: Want) -> None:
        if not want.books:
            self.forget(key)
            return
        watch = self._watches.setdefault(key, _Watch(name, source, False))
        watch.name, watch.source, watch.full = name, source, want.view_depth is None
        watch.withheld, watch.ladder, self._to_judge[key] = _JOINING, watch.ladder if watch.full else None, None

    def forget(self, key: str) -> None:
        self._sound.discard(key)
        for each in self._watches, self._views:
            each.pop(key, None)

    def sync(self, key: str, withheld: str | None) -> None:
        if watch := self._watches.get(key):
            watch.withheld, self._to_judge[key] = withheld and f"gateway: {withheld}", None
            watch.ladder = None if withheld else watch.ladder

    def apply(self, piece: Piece) -> bool:
        """A state record of a full book. False if updates are missing, and it needs a snapshot."""
        watch, record = self._watches.get(piece.key), piece.record
        if watch is None:
            return True
        kind, seq, ladder = record[0], record[2], watch.ladder
        if kind == kinds.SNAPSHOT and (ladder is None or seq >= ladder.place[0]):
            ladder = watch.ladder = _Ladder(Scale(*record[9][:3]), [], {})
        elif ladder is None or seq <= ladder.place[0]:
            return True
        elif seq - record[3] > ladder.place[0]:
            self.sync(piece.key, f"updates {ladder.place[0] + 1} to {seq - record[3]} are missing")
            return False
        elif kind > kinds.VIEW:
            ladder.place[0] = seq
            return True
        ladder.place, self._to_judge[piece.key] = [seq, record[4], record[5]], None
        if kind != kinds.RUN:
            ladder.fields |= record[8]
        if changes := piece.changes(ladder.scale):
            ladder.changes.append(changes)
        return True

    def take(self, now_ns: int, *, behind: bool) -> list[bytes]:
        """One event for each book that has changed, or turned stale or current."""
        for source in self.sources.values():
            old = now_ns - source.proved_ns > STALE_NS
            expired = (source.fault or (_CATCHING_UP if behind else _UNPROVED)) if old else None
            if expired != source.expired:
                source.expired = expired
                self._to_judge |= {key: None for key, watch in self._watches.items() if watch.source is source}
        due, self.due = self.due, {}
        self._views |= due
        if not self._to_judge and self._sound.issuperset(due):
            return [*due.values()]
        keys, self._to_judge = self._to_judge | due, {}
        return [event for key in keys if (event := self._judge(key))]

    def condemn(self, reason: str) -> list[bytes]:
        """Says that every book is stale, until the next `take`."""
        self._to_judge |= dict.fromkeys(self._watches)
        return [_stale(watch, reason) for watch in self._watches.values()]

    def _judge(self, key: str) -> bytes | None:
        watch = self._watches.get(key)
        if watch is None:
            self._views.pop(key, None)
            return None
        held = watch.ladder if watch.full else self._views.get(key)
        reason = watch.withheld or watch.source.expired or (None if held else _JOINING)
        self._sound.discard(key)
        if isinstance(held, _Ladder) and (held.changes or not reason):
            watch.said = reason
            return _take_levels(watch.name, held, reason)
        if reason:
            return None if reason == watch.said else _stale(watch, reason)
        watch.said = None
        self._sound.add(key)
        return self._views[key]


def _stale(watch: _Watch, reason: str) -> bytes:
    watch.said, about = reason, summary(None, None, None, {"state": STALE, "reason": reason})
    return _levels(watch.name, about, False, []) if watch.full else book(watch.name, about)


def _take_levels(name: str, ladder: _Ladder, reason: str | None) -> bytes:
    seq, ts_event, ts_recv = ladder.place
    about = summary(seq, ts_event, ts_recv, ladder.fields | ({"state": STALE, "reason": reason} if reason else {}))
    event = _levels(name, about, ladder.reset, ladder.changes)
    ladder.reset, ladder.changes = False, []
    return event


def _levels(name: str, about: dict[str, Any], reset: bool, changes: list[bytes]) -> bytes:
    head = encode({"type": "levels", "instrument": name, **about, "reset": reset})
    return b'%b,"changes":[%b]}' % (head[:-1], b",".join(changes))
