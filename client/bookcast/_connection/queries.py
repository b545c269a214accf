"""Questions put to the relay: the directory, recent trades, and why a pattern matches nothing."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from typing import Any, Final, TypeVar

from bookcast._calls.undo import Derived
from bookcast._connection.connection import Connection
from bookcast._connection.errors import BadMessage, parsed
from bookcast._events import Bar, Instrument, Trade
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast._subscriptions import Pattern, Patterns, bar_intervals, sendable
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.patterns import NameIndex
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.replies import Answer, BarsAnswer, ListAnswer, Subscribed, TradesAnswer
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.protocol.wire import RawRecord, convert
from bookcast_core.tape.bars import HISTORY_BARS_MAX
from bookcast_core.tape.resume import Cursor

T = TypeVar("T")
Operation = Generator[int, None, T]

_RETRY_NS: Final = 100 * MS
_BOOKMARK_NS: Final = 60 * SECOND
_SUGGESTIONS_MAX: Final = 10
_NOTICES_PER_STEP: Final = 100


class Queries:
    def __init__(
        self, clock: Callable[[], int], connection: Connection, receiver: Receiver, patterns: Patterns, mailbox: Mailbox
    ) -> None:
        self._clock = clock
        self._connection = connection
        self._receiver = receiver
        self._patterns = patterns
        self._mailbox = mailbox
        self._ids = count(1)
        self._answers: dict[int, list[Any]] = {}  # where each query that is on its way wants its answer put
        self._bookmarks: dict[str, Cursor] = {}  # where a history ended, for a subscription that follows it
        self._bookmarked = Derived(lambda: NameIndex(self._bookmarks))
        self._unmatched: deque[Pattern] = deque()
        self._explaining: Operation[None] | None = None

    def on_record(self, record: Record) -> None:
        if isinstance(record, Answer) and record.query in self._answers:
            self._answers.pop(record.query).append(record.fields)
        elif isinstance(record, Subscribed) and (pattern := self._patterns.by_id.get(record.number)):
            self._patterns.unconfirmed.discard(pattern.id)
            if record.entitled and not pattern.warned:
                message = f"this key may see nothing that matches {pattern.text!r}, only {', '.join(record.entitled)}"
                self._mailbox.notify("not_entitled", message)
            elif not record.matches and not pattern.warned:
                self._unmatched.append(pattern)
            pattern.warned = not record.matches

    def on_lost(self) -> None:
        self._answers.clear()

    def step(self) -> int:
        if self._explaining is None and self._unmatched:
            self._explaining = self._explain_unmatched()
        wake_ns = next(self._explaining, None) if self._explaining else FAR_FUTURE
        if wake_ns is None:
            self._explaining = None
        return wake_ns or 0

    def bookmarks(self, patterns: Iterable[Pattern]) -> Iterator[RawRecord]:
        keys: dict[str, None] = {}
        for pattern in patterns if self._bookmarks else ():
            if pattern.spec.trades:
                keys |= dict.fromkeys(self._bookmarked.get().select(pattern.filed[0]))
        for key in keys:
            now_ns, mark, tracked = self._clock(), self._bookmarks.get(key), self._receiver.tracked.get(key)
            if mark and now_ns - mark.proved_ns < _BOOKMARK_NS and not (tracked and tracked.tape.has_trades):
                yield [kinds.CURSOR, key, mark.to_fields(now_ns)]

    def forget_bookmark(self, key: str) -> None:
        if key in self._bookmarks:
            self._set_bookmark(key, None)

    def instruments(self, pattern: str) -> Operation[list[Instrument]]:
        found: list[Instrument] = []
        more = True
        while more:
            answer = yield from self._ask(kinds.LIST, sendable(pattern), found[-1].name if found else "")
            page = parsed(convert, answer, ListAnswer)
            found += map(Instrument.from_listing, page.items)
            more = page.more
        return found

    def trades(self, instrument: str, last: int) -> Operation[list[Trade]]:
        key = canonical(sendable(instrument))
        if type(last) is not int or not 0 <= last < 1 << 62:
            raise ValueError(f"last must be a whole number of trades, not {last!r}")
        while True:
            while self._is_loading(key):
                yield FAR_FUTURE
            tracked = self._receiver.tracked.get(key)
            epoch = cursor = None
            if tracked and tracked.tape.has_trades and (tracked.asked.trades or tracked.asked.bars):
                # End just before the first trade that the stream has yet to hand over.
                waiting_seq = self._mailbox.first_waiting_seq(tracked)
                epoch, cursor = tracked.tape.epoch, waiting_seq - 1 if waiting_seq else tracked.tape.seq
            answer = yield from self._ask(kinds.TRADES, key, last, cursor)
            if "name" not in answer:
                raise (yield from self._unknown(instrument))
            first = page = parsed(convert, answer, TradesAnswer)
            trades = [Trade.from_record(page.name, record) for record in page.items]
            while page.more and page.epoch == first.epoch:
                answer = yield from self._ask(kinds.TRADES, key, last - len(trades), page.items[-1].seq - 1)
                page = parsed(convert, answer, TradesAnswer)
                trades += [Trade.from_record(page.name, record) for record in page.items]
            if page.epoch == first.epoch == (epoch or first.epoch):
                break
            yield self._clock() + _RETRY_NS
        if cursor is None:
            self._mailbox.journal.append((self._set_bookmark, key, self._bookmarks.get(key)))
            self._set_bookmark(key, Cursor(first.epoch, None, False, first.event_seq, True, first.trade, self._clock()))
            while self._clock() - self._bookmarks[oldest := next(iter(self._bookmarks))].proved_ns >= _BOOKMARK_NS:
                self.forget_bookmark(oldest)
        return trades[::-1]

    def bars(self, instrument: str, interval: float, last: int) -> Operation[list[Bar]]:
        key, interval_ns = bars_question(instrument, interval, last)
        answer = yield from self._ask(kinds.BARS, key, interval_ns, HISTORY_BARS_MAX)
        if "name" not in answer:
            raise (yield from self._unknown(instrument))
        return final_bars(self._receiver, parsed(convert, answer, BarsAnswer), interval_ns, last)

    def _set_bookmark(self, key: str, mark: Cursor | None) -> None:
        names = self._bookmarked.borrow()
        self._bookmarks.pop(key, None)
        if mark:
            self._bookmarks[key] = mark
            names.add(key)
        else:
            names.discard(key)
        self._bookmarked.give_back(names)

    def _unknown(self, instrument: str) -> Operation[KeyError]:
        names = [each.name for each in (yield from self.instruments("*"))]
        return KeyError(f"unknown instrument {instrument!r}; {suggest(instrument, names)}")

    def _is_loading(self, key: str) -> bool:
        """A subscription to its trades exists, and the relay has not yet said where they start."""
        asked, tracked = self._patterns.asked_for(key), self._receiver.tracked.get(key)
        placed = tracked is not None and tracked.tape.has_trades
        return bool(asked and asked.trades and not placed and (self._patterns.unconfirmed or self._connection.behind))

    def _ask(self, kind: int, *arguments: object) -> Operation[dict[str, Any]]:
        """Asks again after a reconnect, and while the relay is not ready."""
        connection = self._connection
        while True:
            while not connection.established:
                yield FAR_FUTURE
            query_id, number = next(self._ids), connection.number
            answers = self._answers[query_id] = []
            connection.send([kind, query_id, *arguments])
            while not answers and connection.number == number:
                yield FAR_FUTURE
            if answers and isinstance(answers[0], dict):
                return answers[0]
            retry_ns = self._clock() + _RETRY_NS
            while self._clock() < retry_ns:
                yield retry_ns

    def _explain_unmatched(self) -> Operation[None]:
        """Close matches are looked for here, so that one client's typing costs the relay nothing."""
        try:
            names = [each.name for each in (yield from self.instruments("*"))]
        except BadMessage:
            names = []
        for number in range(len(self._unmatched)):
            text = self._unmatched[0].text
            hint = f"; {suggest(text, names)}" if number < _SUGGESTIONS_MAX else ""
            self._mailbox.notify("unmatched", f"no instrument matches {text!r}{hint}")
            self._unmatched.popleft()
            if (hint and len(names) > _NOTICES_PER_STEP) or not (number + 1) % _NOTICES_PER_STEP:
                yield 0


def bars_question(instrument: str, interval: float, last: int) -> tuple[str, int]:
    """The canonical name, and the interval in nanoseconds."""
    if type(last) is not int or last < 0:
        raise ValueError(f"last must be a whole number of bars, not {last!r}")
    return canonical(sendable(instrument)), bar_intervals([interval])[0]


def final_bars(receiver: Receiver, answer: BarsAnswer, interval_ns: int, last: int) -> list[Bar]:
    bars = receiver.bars.history(answer, interval_ns, receiver.tracked.get(canonical(answer.name)))
    return bars[-last:] if last else []
