"""A script's subscriptions and questions. It hands each of the relay's records to the script's books or tapes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from bookcast_core.protocol import kinds, replies
from bookcast_core.protocol.globs import is_glob
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.records import BarsClosed, EventRecord, FieldsRecord, Record, StateRecord, Sync, ViewRecord
from bookcast_core.protocol.requests import ListQuery, Subscribe, Unsubscribe
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical, merge
from bookcast_core.protocol.wire import RawRecord, convert
from bookcast_core.tape.cursor import Origin
from bookcast_core.tape.interleave import Interleaver
from bookcast_core.tape.resume import Cursor
from bookcast_relay.gateway.json.books import Books, Source, Update
from bookcast_relay.gateway.json.request_parser import Request
from bookcast_relay.gateway.json.resume_entries import Live, Resume, Since, Tape
from bookcast_relay.gateway.json.steps import STEP_BYTES, Steps, for_each
from bookcast_relay.gateway.json.tapes import Tapes
from bookcast_relay.gateway.json.translation import Piece, Translator, decimal, encode
from bookcast_relay.session.close import over_limit

_GLOBS_MAX: Final = 64
_LISTINGS_MAX: Final = 16
_LONG_AGO_NS: Final = 1 << 59

Ask = Callable[[Record | RawRecord], None]  # It sends a request to the relay.


class _Subscription(NamedTuple):
    number: int
    spec: SubscriptionSpec
    since: Since | None


class JsonSession:
    def __init__(self, translator: Translator, ask: Ask, wall_clock: Callable[[], int]) -> None:
        self.books = Books(translator.note_failure)
        self.resume = Resume()
        self.events: list[bytes | Update] = []  # These wait for the next message.
        self._tapes = Tapes(self._post_event, self.resume)
        self._translations = translator.at({})
        self._translator = translator
        self._ask = ask
        self._wall_clock = wall_clock
        self._numbers = itertools.count()
        self._subscriptions: dict[str, _Subscription] = {}  # By canonical pattern.
        self._globs: PatternIndex[str] = PatternIndex()
        self._unconfirmed: dict[int, str] = {}  # Patterns as they were typed, by number.
        self._listings: dict[int, str] = {}  # Patterns, by query.
        self._unanswered: list[int] = []  # These queries came before there was a directory.
        self._interleaver: Interleaver[str, bytes | Update] = Interleaver()
        self._open_bars: dict[str, tuple[str, bytes]] = {}  # These have changed. Each comes with its epoch.

    def request(self, request: Request) -> Steps:
        yield from for_each(request.resume, self._restore)
        if request.unsubscribe:
            yield from self._unsubscribe(request.unsubscribe)
        yield from for_each(request.subscribe, lambda pattern: self._subscribe(pattern, request.spec))
        if request.subscribe or request.unsubscribe:
            yield from for_each(list(self._tapes.with_bars), self._narrow)
        if request.listing is not None:
            if len(self._listings) >= _LISTINGS_MAX:
                raise over_limit(f"a script may have {_LISTINGS_MAX} lists under way")
            self._listings[query := next(self._numbers)] = request.listing
            self._ask(ListQuery(query, request.listing, ""))

    def ask_again(self) -> None:
        while self._unanswered:
            query = self._unanswered.pop()
            self._ask(ListQuery(query, self._listings[query], ""))

    def receive(self, chunks: Sequence[bytes]) -> Steps:
        room, with_bars = STEP_BYTES, self._tapes.with_bars
        for chunk in chunks:
            key, translated = self._translations[chunk]
            if key and key not in with_bars:
                self.books.due[key] = translated.json  # Most chunks are one view, and need no more than this.
                if (room := room - len(chunk)) < 0:
                    room = STEP_BYTES
                    yield
                continue
            for piece in (translated,) if key else translated:
                if steps := self._on_piece(piece):
                    yield from steps
                if (room := room - piece.size) < 0:
                    room = STEP_BYTES
                    yield
        if self._open_bars:
            yield from for_each(list(self._open_bars), self._preview_bars)
        self._interleaver.flush(self.events)

    def clear(self) -> Steps:
        """Frees the session in steps, because freeing a large one at once would hold up the others."""
        yield from for_each(list(self._tapes.followed), self._forget)
        yield from for_each(list(self.resume.restored), self.resume.restored.pop)

    def _on_piece(self, piece: Piece) -> Steps | None:
        record, key = piece.record, piece.key
        if not key:
            if isinstance(record, replies.Subscribed):
                self._on_subscribed(record)
            elif isinstance(record, replies.Answer):
                self._on_listing(record)
            return self._on_feed(record.number, record.news) if isinstance(record, replies.FeedRecord) else None
        source = self.books.sources[piece.feed]
        if isinstance(record, replies.Open) and not source.barred and self._asked_for(key):
            self._interleaver.flush(self.events)  # If `every_update` ends here, later trades must not overtake these.
            self._tapes.open(key, record)
            self.books.open(key, record.name, source, record.spec)
            self._narrow(key)
        elif source.barred or key not in self._tapes.followed:
            pass
        elif isinstance(record, StateRecord):
            if key in self._tapes.with_bars and isinstance(record, FieldsRecord) and "bars" in record.fields:
                self._open_bars[key] = source.origin.epoch, record.fields["bars"]
            if not isinstance(record, ViewRecord):
                return self.books.apply(piece, self._ask, self._interleaver.add_update)
            self.books.due[key] = piece.json
        elif isinstance(record, Sync):
            self.books.sync(key, record.reason)
        elif isinstance(record, EventRecord | replies.TapeRecord | BarsClosed | replies.Recent):
            self._tapes.take(piece, source.origin)
        return None

    def _tell(self, kind: str, **fields: object) -> None:
        self.events.append(encode({"type": kind, **fields}))

    def _post_event(self, key: str, state_seq: int, event: bytes) -> None:
        if self._tapes.followed[key].asked.every_update:
            self._interleaver.add_event(key, state_seq, event)
        else:
            self.events.append(event)

    def _preview_bars(self, key: str) -> None:
        epoch, packed = self._open_bars.pop(key)
        if self.books.is_in_step(key):
            self._tapes.preview_bars(key, epoch, packed)

    def _restore(self, text: str) -> None:
        if isinstance(entry := self.resume.restore(text), Tape):
            # Nothing says how long the script was away, so the relay assumes the worst.
            cursor = Cursor(entry.epoch, None, False, entry.event_seq, True, entry.mark(), 0)
            self._ask([kinds.CURSOR, entry.key, cursor.to_fields(_LONG_AGO_NS)])

    def _subscribe(self, pattern: str, spec: SubscriptionSpec) -> None:
        key, number, wall_ns = canonical(pattern), next(self._numbers), self._wall_clock()
        if is_glob(key):
            self._globs.add(key, key)
            if len(self._globs) > _GLOBS_MAX:
                raise over_limit(f"a script may have {_GLOBS_MAX} patterns with wildcards")
        old, restored = self._subscriptions.get(key), self.resume.take(Since, key)
        since = ((old.since if old else restored) or Since(key, wall_ns)) if spec.trades or spec.bars else None
        self.resume.put(Since, key, since)
        self._subscriptions[key], self._unconfirmed[number] = _Subscription(number, spec, since), pattern
        age_ns = min(max(wall_ns - since.wall_ns, 0), _LONG_AGO_NS) if since else 0
        self._ask(Subscribe(number, pattern, spec, age_ns))
        if old:  # The old one ends only now, so that its instruments keep their places.
            self._end(old.number)

    def _unsubscribe(self, patterns: Sequence[str]) -> Steps:
        keys, unknown = [], []

        def end(pattern: str) -> None:
            if (key := canonical(pattern)) not in self._subscriptions:
                unknown.append(pattern)
                return
            keys.append(key)
            self._end(self._subscriptions.pop(key).number)
            self._globs.discard(key, key)
            self.resume.put(Since, key, None)

        def reconsider(key: str) -> None:
            if key in self._tapes.followed and not self._asked_for(key):
                self._tapes.keep_bars(key, ())
                self._forget(key)
                self.resume.put(Tape, key, None)

        yield from for_each(patterns, end)
        yield from for_each(list(self._tapes.followed) if any(map(is_glob, keys)) else keys, reconsider)
        if unknown:
            self._tell("notice", text=f"there is no subscription to {unknown[0]!r} to end")

    def _forget(self, key: str) -> None:
        self._tapes.forget(key)
        self.books.forget(key)

    def _end(self, number: int) -> None:
        self._ask(Unsubscribe(number))
        self._unconfirmed.pop(number, None)

    def _asked_for(self, key: str) -> list[SubscriptionSpec]:
        patterns = key, *self._globs.selecting(key)
        return [self._subscriptions[each].spec for each in patterns if each in self._subscriptions]

    def _narrow(self, key: str) -> None:
        """For bars, the relay sends trades and a book. The script gets those only if it has asked for them too."""
        if key in self._tapes.with_bars and (specs := self._asked_for(key)):
            asked = self._tapes.followed[key].asked = merge(specs)
            self.books.mute(key, muted=not asked.books)

    def _on_feed(self, number: int | None, news: replies.FeedNews) -> Steps:
        if number is None:
            self._tell("notice", text=news.fault or "the gateway has no feed")
            return
        name, kind, epoch = news.name, news.source, news.epoch
        source = self.books.sources.get(number)
        if source is None or source.origin.epoch != epoch:
            source = Source(name, Origin(kind, epoch), barred=kind != "live" and (Live, name) in self.resume.restored)
            self._translations = self._translator.at(self._translations.epochs | {number: epoch})
            if kind == "live":
                self.resume.put(Live, name, Live(name))
            self._interleaver.flush(self.events)  # Sequences begin again, so the two epochs cannot be interleaved.
            yield from self.books.change_epoch(number, source)
        barred = f"gateway: its {name} is a {kind}, and cannot stand in for live"
        source.fault = barred if source.barred else news.fault
        self._tell("feed", feed=name, source=kind, epoch=epoch, fault=source.fault)

    def _on_subscribed(self, record: replies.Subscribed) -> None:
        if (pattern := self._unconfirmed.pop(record.number, None)) is None:
            return
        self._tell("subscribed", pattern=pattern, matches=record.matches)
        if record.entitled is not None:
            self._tell("notice", text=f"{pattern!r} is outside what the token allows: {', '.join(record.entitled)}")
        elif not record.matches:
            self._tell("notice", text=f'{pattern!r} matches no instrument yet; {{"list": "*"}} gives their names')

    def _on_listing(self, answer: replies.Answer) -> None:
        if answer.fields is None:
            self._unanswered.append(answer.query)
            return
        pattern, page = self._listings[answer.query], convert(answer.fields, replies.ListAnswer)
        self._tell("instruments", pattern=pattern, instruments=list(map(_describe, page.items)), more=page.more)
        if page.more:
            self._ask(ListQuery(answer.query, pattern, page.items[-1].name))
        else:
            del self._listings[answer.query]


def _describe(listed: replies.ListedInstrument) -> dict[str, Any]:
    about = {"instrument": listed.name, "feed": listed.feed, "source": listed.source}
    return {**about, "tick": decimal(listed.tick), "lot": decimal(listed.lot)}
