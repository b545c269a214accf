"""What one script is to be told of its books. The gateway judges for it what the SDK would judge for itself."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Final

from bookcast_core.book.joiner import Joiner, Verdict
from bookcast_core.book.numbers import Scale
from bookcast_core.book.replica import STALE
from bookcast_core.freshness import FAR_FUTURE, MS
from bookcast_core.log import NEVER
from bookcast_core.protocol.records import FieldsRecord, LevelsRecord, SnapshotRecord, StateRecord
from bookcast_core.protocol.requests import Resync
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.tape.cursor import Origin
from bookcast_relay.gateway.json.steps import Steps, for_each
from bookcast_relay.gateway.json.translation import Piece, encode, stale_summary, summary

STALE_NS: Final = 1500 * MS  # Even with a heartbeat's delay, this is within the promised 2 s.

_REVIVED_BYTES: Final = 2 << 20  # One message carries this much of books that are current again. The rest follow.
_UPDATES_PER_STEP: Final = 64
_JOINING: Final = "gateway: waiting for a snapshot"
_NEW_EPOCH: Final = "gateway: the feed's new epoch does not have this instrument, or not yet"
_CATCHING_UP: Final = "client: it fell behind, and is being caught up"
_TOO_LATE: Final = "client: this update is being read too late"
_UNPROVED: Final = "gateway: nothing has proved the feed current lately"


@dataclass(eq=False, slots=True)
class Source:
    """One epoch of one feed."""

    name: str
    origin: Origin
    barred: bool  # It is a replay or a simulation, and so cannot stand in for the live feed that the script had.
    fault: str | None = None
    proved_ns: int = NEVER
    heard_ns: int = NEVER  # This is the venue's last sign of life.
    expired: str | None = None  # While its books are stale, this says why.


@dataclass(slots=True)
class _Ladder:
    """A full book, which is sent as changes."""

    scale: Scale
    joiner: Joiner[None]
    fields: dict[str, Any]
    place: tuple[int, int, int] = (0, 0, 0)  # The sequence, `ts_event` and `ts_recv` of the newest update.
    reset: bool = True
    is_posted: bool = False  # Its newest update has gone to the script as one of its own.
    changes: list[bytes] = field(default_factory=list)
    fault: str | None = None  # This says why the book is unusable until the next snapshot.


@dataclass(slots=True)
class _Watch:
    name: str
    source: Source
    full: bool
    every_update: bool = False
    muted: bool = False  # The script wants only bars, for which the relay has to send a book.
    withheld: str | None = _JOINING
    said: str | None = None  # The script was last told that the book is stale for this reason.
    ladder: _Ladder | None = None


@dataclass(slots=True)
class Update:
    """One update for an `every_update` script. Whether it is still current is judged only when it is written."""

    watch: _Watch
    ladder: _Ladder  # A copy, with only this update's changes.
    proved_ns: int  # When its feed was last proved current, as the update arrived.


class Books:
    """One script's books. Each dictionary is keyed by canonical name."""

    def __init__(self, note_failure: Callable[[str], str]) -> None:
        self.proved_ns = FAR_FUTURE  # This is the oldest proof among books that the script believes are current.
        self.sources: dict[int, Source] = {}
        self.due: dict[str, bytes] = {}  # These views have changed since the last message.
        self._views: dict[str, bytes] = {}  # The newest views are kept, to be sent when stale books recover.
        self._watches: dict[str, _Watch] = {}
        self._sound: set[str] = set()  # These books are current, so their views can be sent without being judged.
        self._to_judge: dict[str, None] = {}
        self._note_failure = note_failure
        self._room = 0

    @property
    def has_more(self) -> bool:
        """Whether the last `take` left some for the next."""
        return bool(self._to_judge)

    def change_epoch(self, number: int, source: Source) -> Steps:
        old, self.sources[number] = self.sources.get(number), source

        def withhold(key: str) -> None:
            if (watch := self._watches[key]).source is old:
                watch.withheld, watch.ladder, self._to_judge[key] = _NEW_EPOCH, None, None

        return for_each(self._watches, withhold)

    def open(self, key: str, name: str, source: Source, spec: SubscriptionSpec) -> None:
        if not spec.books:
            self.forget(key)
            return
        watch = self._watches.setdefault(key, _Watch(name, source, False))
        watch.name, watch.source, watch.full = name, source, spec.view_depth is None
        watch.every_update, watch.muted = spec.every_update, False
        watch.withheld, watch.ladder, self._to_judge[key] = _JOINING, watch.ladder if watch.full else None, None

    def mute(self, key: str, *, muted: bool) -> None:
        if (watch := self._watches.get(key)) and watch.muted != muted:
            watch.muted, self._to_judge[key] = muted, None

    def is_in_step(self, key: str) -> bool:
        return key in self._watches and not self._watches[key].withheld

    def forget(self, key: str) -> None:
        self._sound.discard(key)
        self._views.pop(key, None)
        if watch := self._watches.pop(key, None):
            watch.ladder = None  # No more updates will come, so the last that waits must not pass for the newest.

    def sync(self, key: str, withheld: str | None) -> None:
        if watch := self._watches.get(key):
            watch.withheld, self._to_judge[key] = withheld and f"gateway: {withheld}", None
            watch.ladder = None if withheld else watch.ladder

    def apply(self, piece: Piece, ask: Callable[[Resync], None], post: Callable[[str, int, Update], None]) -> Steps:
        """Takes a state record of a full book. If updates are missing, it asks the relay for a snapshot."""
        if (watch := self._watches.get(piece.key)) is None:
            return
        for number, each in enumerate(piece.updates() if watch.every_update else (piece,), 1):
            record, ladder = each.record, watch.ladder
            assert isinstance(record, StateRecord)
            if isinstance(record, SnapshotRecord) and (ladder is None or ladder.joiner.join(record.seq) is not None):
                ladder = watch.ladder = _Ladder(record.scale, Joiner(0, seq=record.seq), {})
            elif ladder is None or ladder.fault:
                return
            elif (verdict := ladder.joiner.offer(record.seq - record.count, record.seq, None)) is Verdict.GAP:
                self.sync(piece.key, f"updates {ladder.place[0] + 1} to {record.seq - record.count} are missing")
                ask(Resync(watch.name))
                return
            elif verdict is not Verdict.APPLY:
                continue
            if isinstance(record, LevelsRecord):
                yield from self._extend(watch, ladder, each, record)
                if watch.every_update and not (watch.withheld or ladder.fault):
                    post(piece.key, record.seq, Update(watch, replace(ladder), watch.source.proved_ns))
                    ladder.reset, ladder.changes, ladder.is_posted = False, [], True
            if not number % _UPDATES_PER_STEP:
                yield

    def _extend(self, watch: _Watch, ladder: _Ladder, piece: Piece, record: LevelsRecord) -> Steps:
        ladder.place, ladder.is_posted = (record.seq, record.ts_event, record.ts_recv), False
        self._to_judge[piece.key] = None
        if isinstance(record, FieldsRecord):
            ladder.fields = ladder.fields | record.fields
        try:
            for number, part in enumerate(piece.changes(record, ladder.scale)):
                ladder.changes.append(part)
                if number:
                    yield
        except Exception:
            ladder.fault, ladder.changes = self._note_failure(watch.name), []

    def write(self, waiting: list[bytes | Update], events: list[bytes], now_ns: int, *, behind: bool) -> Steps:
        """Adds the events that have been waiting, and judges each update among them."""

        def write_one(event: bytes | Update) -> None:
            if isinstance(event, bytes):
                events.append(event)
                return
            watch, ladder = event.watch, event.ladder
            replaced = watch.ladder is None or watch.ladder.place != ladder.place
            late = _TOO_LATE if replaced and now_ns - event.proved_ns > STALE_NS else None
            watch.said = watch.withheld or watch.source.expired or late
            events.extend(self._take_levels(watch.name, ladder, watch.said))

        self._review(now_ns, behind)
        return for_each(waiting, write_one)

    def take(self, events: list[bytes], clock: Callable[[], int], *, behind: bool) -> Steps:
        """Adds an event for each book that has changed, or turned stale or current.

        A long event is added in pieces, cut at its commas, so that a deep book is copied only once.
        """
        self._review(clock(), behind)
        due, self.due = self.due, {}
        self._views |= due
        if not self._to_judge and self._sound.issuperset(due):
            events += due.values()
            return
        self._to_judge |= dict.fromkeys(due)
        self._room, later = _REVIVED_BYTES, dict[str, None]()
        while self._to_judge:
            keys, self._to_judge = self._to_judge, {}
            yield from for_each(keys, lambda key: self._judge(key, events, later))
            self._review(clock(), behind)  # A proof may have expired meanwhile.
        self._to_judge = later

    def condemn(self, events: list[bytes], reason: str) -> Steps:
        """Says that every book is stale, until the next `take`."""

        def condemn_one(key: str) -> None:
            self._to_judge[key] = None
            if not self._watches[key].muted:
                events.append(_stale(self._watches[key], reason))

        self.proved_ns = FAR_FUTURE
        return for_each(self._watches, condemn_one)

    def _review(self, now_ns: int, behind: bool) -> None:
        self.proved_ns = FAR_FUTURE
        for source in self.sources.values():
            if now_ns - source.proved_ns > STALE_NS:
                expired = source.fault or (_CATCHING_UP if behind else _UNPROVED)
            else:
                expired, self.proved_ns = None, min(self.proved_ns, source.proved_ns)
            if expired != source.expired:
                source.expired = expired
                self._to_judge |= {key: None for key, watch in self._watches.items() if watch.source is source}

    def _judge(self, key: str, events: list[bytes], later: dict[str, None]) -> None:
        watch = self._watches.get(key)
        self._sound.discard(key)
        if watch is None:
            self._views.pop(key, None)
        if watch is None or watch.muted:
            return
        ladder = watch.ladder if watch.full else None
        held = ladder if watch.full else self._views.get(key)
        reason = watch.withheld or watch.source.expired or (ladder and ladder.fault) or (None if held else _JOINING)
        revived = watch.said and not reason
        if revived and self._room <= 0:
            later[key] = None
        elif reason and not (ladder and ladder.changes):
            if reason != watch.said:
                events.append(_stale(watch, reason))
        elif revived or not (ladder and ladder.is_posted):
            pieces = self._take_levels(watch.name, ladder, reason) if ladder else [self._views[key]]
            events += pieces
            watch.said = reason
            self._room -= sum(map(len, pieces)) if revived else 0
            if not ladder:
                self._sound.add(key)

    def _take_levels(self, name: str, ladder: _Ladder, reason: str | None) -> list[bytes]:
        seq, ts_event, ts_recv = ladder.place
        start, fields = {"type": "levels", "instrument": name}, ladder.fields
        try:
            about = summary(seq, ts_event, ts_recv, fields | {"state": STALE, "reason": reason} if reason else fields)
            head = encode(start | about | {"reset": ladder.reset})
        except Exception:
            head = encode(start | stale_summary(self._note_failure(name)) | {"reset": ladder.reset})
        pieces = ladder.changes or [b""]
        pieces[0] = b'%b,"changes":[%b' % (head[:-1], pieces[0])
        pieces[-1] += b"]}"
        ladder.reset, ladder.changes = False, []
        return pieces


def _stale(watch: _Watch, reason: str) -> bytes:
    watch.said = reason
    kind = b"levels" if watch.full else b"book"
    return b'{"type":"%b","instrument":%b,%b' % (kind, encode(watch.name), _stale_tail(reason, watch.full))


@lru_cache(64)  # All of a session's books may turn stale at once, for one reason.
def _stale_tail(reason: str, full: bool) -> bytes:
    return encode(stale_summary(reason) | ({"reset": False, "changes": []} if full else {"bids": [], "asks": []}))[1:]
