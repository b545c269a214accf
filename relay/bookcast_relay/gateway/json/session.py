"""A script's subscriptions and tapes: the part of the SDK that a ten-line script does not have."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from bookcast_core.protocol import kinds
from bookcast_core.protocol.globs import is_glob
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical
from bookcast_core.protocol.wire import CloseReason, Record
from bookcast_core.tape.cursor import Cursor
from bookcast_core.tape.events import PHASES_LOST, TradeMark
from bookcast_core.tape.repeats import REPEATED, Repeats
from bookcast_relay.gateway.json import resume_entries
from bookcast_relay.gateway.json.books import Books, Source
from bookcast_relay.gateway.json.request_parser import Request
from bookcast_relay.gateway.json.resume_entries import Entry, Live, Since, Tape
from bookcast_relay.gateway.json.steps import STEP_BYTES, Steps, for_each
from bookcast_relay.gateway.json.translation import Piece, Translator, decimal, encode, gap
from bookcast_relay.session.state import Close

_GLOBS_MAX: Final = 64
_LISTINGS_MAX: Final = 16
_RESUMED_MAX: Final = 200_000
_RESUMED_BYTES_MAX: Final = 128 << 20
_EVENTS_REMEMBERED: Final = 2048
_LONG_AGO_NS: Final = 1 << 59


@dataclass(slots=True)
class _Followed:
    name: str
    trades: bool
    epoch: str = ""  # of its place in the events
    event_seq: int = 0
    trade: TradeMark | None = None
    in_gap: bool = False  # it has been told of one since its last trade


class JsonSession:
    def __init__(self, translator: Translator, ask: Callable[[Record], None], wall_clock: Callable[[], int]) -> None:
        self.books = Books(translator.note_failure)
        self.events: list[bytes] = []  # for the next message
        self.translations = translator.at({})
        self._translator = translator
        self._ask = ask
        self._wall_clock = wall_clock
        self._numbers = itertools.count()
        self._subscriptions: dict[str, tuple[int, Since | None]] = {}  # by canonical pattern
        self._globs: PatternIndex[None] = PatternIndex()
        self._unconfirmed: dict[int, str] = {}  # patterns as typed, by number
        self._listings: dict[int, str] = {}  # patterns, by query
        self._unanswered: list[int] = []  # queries that came before there was a directory
        self._followed: dict[str, _Followed] = {}  # by canonical name
        self._resumed: dict[tuple[type[Entry], str], Any] = {}  # entries that the script handed back
        self._resumed_bytes = 0
        self._resume: dict[str, Entry | None] = {}  # those that have changed since the last message
        self._repeats = Repeats(_EVENTS_REMEMBERED)

    def request(self, request: Request) -> Steps:
        yield from for_each(request.resume, self._restore)
        if request.unsubscribe:
            yield from self._unsubscribe(request.unsubscribe)
        yield from for_each(request.subscribe, lambda pattern: self._subscribe(pattern, request.spec))
        if request.listing is not None:
            if len(self._listings) >= _LISTINGS_MAX:
                raise Close(CloseReason.LIMIT_EXCEEDED, f"a script may have {_LISTINGS_MAX} lists under way")
            self._listings[query := next(self._numbers)] = request.listing
            self._ask([kinds.LIST, query, request.listing, ""])

    def ask_again(self) -> None:
        while self._unanswered:
            query = self._unanswered.pop()
            self._ask([kinds.LIST, query, self._listings[query], ""])

    def take_resume(self, members: list[bytes]) -> Steps:
        """Adds the members of the next message's `resume`."""

        def add(label: str) -> None:
            entry = changed[label]
            members.append(encode({label: entry and resume_entries.encode(entry)})[1:-1])

        changed, self._resume = self._resume, {}
        return for_each(changed, add)

    def receive(self, chunks: Sequence[bytes]) -> Steps:
        room = STEP_BYTES
        for chunk in chunks:
            key, translated = self.translations[chunk]
            if key:
                self.books.due[key] = translated
                room -= len(chunk)
            for piece in () if key else translated:
                if steps := self._on_piece(piece):
                    yield from steps
                room -= piece.size
                if room < 0:
                    room = STEP_BYTES
                    yield
            if room < 0:
                room = STEP_BYTES
                yield

    def clear(self) -> Steps:
        """Freeing a large session at once would hold up the others."""
        yield from for_each(list(self._followed), self._forget)
        yield from for_each(list(self._resumed), self._resumed.pop)

    def _on_piece(self, piece: Piece) -> Steps | None:
        record, key = piece.record, piece.key
        kind = record[0]
        if kind == kinds.FEED:
            return self._on_feed(record[1], record[2])
        if kind == kinds.SUBSCRIBED:
            self._on_subscribed(*record[1:4])
        elif kind == kinds.ANSWER:
            self._on_listing(record[1], record[2])
        elif not key or (source := self.books.sources[piece.feed]).barred:
            pass
        elif kind == kinds.OPEN:
            self._open(key, record[2], source, SubscriptionSpec.from_fields(record[3]))
        elif (followed := self._followed.get(key)) is None:
            pass
        elif kind == kinds.VIEW:
            self.books.due[key] = piece.json
        elif kind < kinds.FIRST_EVENT:
            return self.books.apply(piece, self._resync)
        elif kind < kinds.FIRST_UNSEQUENCED:
            self._on_event(followed, piece, source)
        elif kind == kinds.SYNC:
            self.books.sync(key, record[2])
        else:
            self._place_tape(key, followed, source.epoch, record)
        return None

    def _resync(self, name: str) -> None:
        self._ask([kinds.RESYNC, name])

    def _restore(self, text: str) -> None:
        entry = resume_entries.decode(text)
        self._resumed[type(entry), entry.key] = entry
        self._resumed_bytes += len(text)
        if len(self._resumed) > _RESUMED_MAX or self._resumed_bytes > _RESUMED_BYTES_MAX:
            detail = f'"resume" may have {_RESUMED_MAX:,} entries, of {_RESUMED_BYTES_MAX:,} bytes in all'
            raise Close(CloseReason.LIMIT_EXCEEDED, detail)
        if isinstance(entry, Tape):
            # Nothing says how long the script was away, so the relay assumes the worst.
            cursor = Cursor(entry.epoch, None, False, entry.event_seq, True, entry.mark(), 0)
            self._ask([kinds.CURSOR, entry.key, cursor.to_fields(_LONG_AGO_NS)])

    def _subscribe(self, pattern: str, spec: SubscriptionSpec) -> None:
        key, number, wall_ns = canonical(pattern), next(self._numbers), self._wall_clock()
        if is_glob(key):
            self._globs.add(key, None)
            if len(self._globs) > _GLOBS_MAX:
                raise Close(CloseReason.LIMIT_EXCEEDED, f"a script may have {_GLOBS_MAX} patterns with wildcards")
        label = resume_entries.label(Since, key)
        old_number, since = self._subscriptions.get(key, (None, self._resumed.pop((Since, key), None)))
        since = self._resume[label] = (since or Since(key, wall_ns)) if spec.trades else None
        self._subscriptions[key], self._unconfirmed[number] = (number, since), pattern
        age_ns = min(max(wall_ns - since.wall_ns, 0), _LONG_AGO_NS) if since else 0
        self._ask([kinds.SUBSCRIBE, number, pattern, spec.to_fields(), age_ns])
        if old_number is not None:  # only now, so that its instruments keep their places
            self._end(old_number)

    def _unsubscribe(self, patterns: Sequence[str]) -> Steps:
        keys, unknown = [], []

        def end(pattern: str) -> None:
            if (key := canonical(pattern)) not in self._subscriptions:
                unknown.append(pattern)
                return
            keys.append(key)
            self._end(self._subscriptions.pop(key)[0])
            self._globs.discard(key, None)
            self._resume[resume_entries.label(Since, key)] = None

        def reconsider(key: str) -> None:
            if key in self._followed and not self._is_wanted(key):
                self._forget(key)
                self._resume[key] = None

        yield from for_each(patterns, end)
        yield from for_each(list(self._followed) if any(map(is_glob, keys)) else keys, reconsider)
        if unknown:
            self.events.append(notice(f"there is no subscription to {unknown[0]!r} to end"))

    def _forget(self, key: str) -> None:
        del self._followed[key]
        self.books.forget(key)

    def _end(self, number: int) -> None:
        self._ask([kinds.UNSUBSCRIBE, number])
        self._unconfirmed.pop(number, None)

    def _is_wanted(self, key: str) -> bool:
        return key in self._subscriptions or self._globs.selects(key)

    def _open(self, key: str, name: str, source: Source, spec: SubscriptionSpec) -> None:
        if not self._is_wanted(key):
            return
        followed = self._followed.setdefault(key, _Followed(name, spec.trades))
        followed.name, followed.trades = name, spec.trades
        if tape := self._resumed.pop((Tape, key), None):
            followed.epoch, followed.event_seq, followed.trade = tape.epoch, tape.event_seq, tape.mark()
        if not spec.trades:
            self._resume[key] = None
        self.books.open(key, name, source, spec)

    def _place_tape(self, key: str, followed: _Followed, epoch: str, record: Record) -> None:
        _, _, event_seq, mark, reason, before_id = record[:6]
        if reason:
            self._tell_gap(followed, before_id, reason)
        if epoch != followed.epoch or event_seq > followed.event_seq:
            followed.epoch, followed.event_seq = epoch, event_seq
            followed.trade = TradeMark.parse(mark) if mark else followed.trade
        self._mark(key, followed)

    def _on_event(self, followed: _Followed, piece: Piece, source: Source) -> None:
        record = piece.record
        if record[2] <= followed.event_seq:
            return
        if record[2] - record[3] > followed.event_seq:
            self._tell_gap(followed, None, "the relay skipped events")
        kind, followed.event_seq = record[0], record[2]
        if not piece.json:
            return
        if not self._repeats.is_repeat(piece.key, source.kind, source.epoch, record):
            self.events.append(piece.json)
            if kind == kinds.TRADE:
                followed.trade, followed.in_gap = TradeMark.of(record), False
            elif kind == kinds.GAP:
                followed.in_gap = True
        elif kind == kinds.TRADE and not followed.in_gap:
            self._tell_gap(followed, None, REPEATED)
        self._mark(piece.key, followed)

    def _tell_gap(self, followed: _Followed, before_id: str | None, reason: str) -> None:
        if followed.trades or reason == PHASES_LOST:
            self.events.append(gap(followed.name, followed.trade and followed.trade.id, before_id, reason))
            followed.in_gap = True

    def _mark(self, key: str, followed: _Followed) -> None:
        if followed.trades:
            self._resume[key] = Tape.at(key, followed.epoch, followed.event_seq, followed.trade)

    def _on_feed(self, number: int | None, fields: dict[str, Any]) -> Steps:
        if number is None:
            self.events.append(notice(fields["fault"]))
            return
        name, kind, epoch = fields["name"], fields["source"], fields["epoch"]
        source = self.books.sources.get(number)
        if source is None or source.epoch != epoch:
            source = Source(name, kind, epoch, barred=kind != "live" and (Live, name) in self._resumed)
            self.translations = self._translator.at(self.translations.epochs | {number: epoch})
            if kind == "live":
                self._resume[resume_entries.label(Live, name)] = Live(name)
            yield from self.books.change_epoch(number, source)
        barred = f"gateway: its {name} is a {kind}, and cannot stand in for live"
        source.fault = barred if source.barred else fields["fault"]
        self.events.append(
            encode({"type": "feed", "feed": name, "source": kind, "epoch": epoch, "fault": source.fault})
        )

    def _on_subscribed(self, number: int, matches: int, entitled: list[str] | None) -> None:
        if (pattern := self._unconfirmed.pop(number, None)) is None:
            return
        self.events.append(encode({"type": "subscribed", "pattern": pattern, "matches": matches}))
        if entitled is not None:
            self.events.append(notice(f"{pattern!r} is outside what the token allows: {', '.join(entitled)}"))
        elif not matches:
            self.events.append(notice(f'{pattern!r} matches no instrument yet; {{"list": "*"}} gives their names'))

    def _on_listing(self, query: int, answer: dict[str, Any] | None) -> None:
        if answer is None:
            self._unanswered.append(query)
            return
        pattern, more = self._listings[query], answer["more"]
        listed = list(map(self._describe, answer["items"]))
        self.events.append(encode({"type": "instruments", "pattern": pattern, "instruments": listed, "more": more}))
        if more:
            self._ask([kinds.LIST, query, pattern, listed[-1]["instrument"]])
        else:
            del self._listings[query]

    def _describe(self, definition: dict[str, Any]) -> dict[str, Any]:
        about = {"instrument": definition["name"], "feed": definition["feed"], "source": definition["source"]}
        try:
            return about | {size: decimal(definition.get(size)) for size in ("tick", "lot")}
        except Exception:
            self._translator.note_failure(definition["name"])
            return about | {"tick": None, "lot": None}


def notice(text: str) -> bytes:
    return encode({"type": "notice", "text": text})
