"""Questions put to the relay: the directory, recent trades, and why a pattern matches nothing."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import count
from typing import Any, Final, TypeVar

from bookcast._calls.undo import Derived
from bookcast._checks import BadMessage, check_bars_page, parsed
from bookcast._connection.connection import Connection
from bookcast._events import Bar, Instrument, Trade
from bookcast._mailbox import Mailbox
from bookcast._receiver import Receiver
from bookcast._subscriptions import Pattern, Patterns, bar_intervals, sendable
from bookcast._tape.series import Series
from bookcast_core.book.numbers import to_decimal
from bookcast_core.freshness import FAR_FUTURE, MS, SECOND
from bookcast_core.protocol import kinds
from bookcast_core.protocol.patterns import NameIndex
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_core.protocol.wire import Malformed, Record, required
from bookcast_core.tape import events
from bookcast_core.tape.bars import HISTORY_BARS_MAX, Closed, Rules
from bookcast_core.tape.cursor import Cursor
from bookcast_core.tape.events import TradeMark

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
        match record:
            case [kinds.ANSWER, int(query_id), answer, *_] if query_id in self._answers:
                self._answers.pop(query_id).append(answer)
            case [kinds.SUBSCRIBED, int(pattern_id), int(matches), beyond, *_] if pattern_id in self._patterns.by_id:
                pattern = self._patterns.by_id[pattern_id]
                self._patterns.unconfirmed.discard(pattern_id)
                if beyond and isinstance(beyond, list) and not pattern.warned:
                    entitled = ", ".join(each for each in beyond if isinstance(each, str))
                    message = f"this key may see nothing that matches {pattern.text!r}, only {entitled}"
                    self._mailbox.notify("not_entitled", message)
                elif not matches and not pattern.warned:
                    self._unmatched.append(pattern)
                pattern.warned = not matches

    def on_lost(self) -> None:
        self._answers.clear()

    def step(self) -> int:
        if self._explaining is None and self._unmatched:
            self._explaining = self._explain_unmatched()
        wake_ns = next(self._explaining, None) if self._explaining else FAR_FUTURE
        if wake_ns is None:
            self._explaining = None
        return wake_ns or 0

    def bookmarks(self, patterns: Iterable[Pattern]) -> Iterator[Record]:
        keys: dict[str, None] = {}
        for pattern in patterns if self._bookmarks else ():
            if pattern.spec.trades:
                keys |= dict.fromkeys(self._bookmarked.get().select(pattern.filed[0]))
        for key in keys:
            now_ns, mark, tracked = self._clock(), self._bookmarks.get(key), self._receiver.tracked.get(key)
            if mark and now_ns - mark.proved_ns < _BOOKMARK_NS and not (tracked and tracked.tape_has_trades):
                yield [kinds.CURSOR, key, mark.to_fields(now_ns)]

    def forget_bookmark(self, key: str) -> None:
        if key in self._bookmarks:
            self._set_bookmark(key, None)

    def instruments(self, pattern: str) -> Operation[list[Instrument]]:
        found: list[Instrument] = []
        more = True
        while more:
            answer = yield from self._ask(kinds.LIST, sendable(pattern), found[-1].name if found else "")
            page, more = parsed(_instruments_page, answer)
            found += page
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
            if tracked and tracked.tape_has_trades and (tracked.asked.trades or tracked.asked.bars):
                # End just before the first trade that the stream has yet to hand over.
                waiting_seq = self._mailbox.first_waiting_seq(tracked)
                epoch, cursor = tracked.event_epoch, waiting_seq - 1 if waiting_seq else tracked.event_seq
            first = page = yield from self._ask(kinds.TRADES, key, last, cursor)
            if "name" not in first:
                raise (yield from self._unknown(instrument))
            trades = parsed(_trades_page, page)
            while page["more"] and page["epoch"] == first["epoch"]:
                page = yield from self._ask(kinds.TRADES, key, last - len(trades), page["items"][-1][2] - 1)
                trades += parsed(_trades_page, page)
            if page.get("epoch") == first["epoch"] == (epoch or first["epoch"]):
                break
            yield self._clock() + _RETRY_NS
        if cursor is None:
            mark = first["trade"] and parsed(TradeMark.parse, first["trade"])
            self._mailbox.journal.append((self._set_bookmark, key, self._bookmarks.get(key)))
            self._set_bookmark(key, Cursor(first["epoch"], None, False, first["event_seq"], True, mark, self._clock()))
            while self._clock() - self._bookmarks[oldest := next(iter(self._bookmarks))].proved_ns >= _BOOKMARK_NS:
                self.forget_bookmark(oldest)
        return trades[::-1]

    def bars(self, instrument: str, interval: float, last: int) -> Operation[list[Bar]]:
        key, interval_ns = bars_question(instrument, interval, last)
        answer = yield from self._ask(kinds.BARS, key, interval_ns, HISTORY_BARS_MAX)
        if "name" not in answer:
            raise (yield from self._unknown(instrument))
        parsed(_check_bars_answer, answer)
        return final_bars(self._receiver, answer, interval_ns, last)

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
        placed = tracked is not None and tracked.tape_has_trades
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


def final_bars(receiver: Receiver, answer: dict[str, Any], interval_ns: int, last: int) -> list[Bar]:
    """A history, ending just before the first final bar that the stream has yet to hand over."""
    key = canonical(answer["name"])
    history = Series(answer["name"], interval_ns, Rules.from_fields(answer["rules"]))
    if history.base_ns is None:
        raise ValueError(f"{answer['name']} {history.rules.refusal(interval_ns)}")
    found = [*history.add_page(answer), *history.close(Closed.parse(answer["closed"]))]
    bars: list[Bar] = []
    for each in found:
        if isinstance(each, Bar):
            bars.append(each)
        else:
            bars.clear()  # like trades, they stop at a hole
    tracked = receiver.tracked.get(key)
    if live := tracked and tracked.series.get(interval_ns):
        bars = [bar for bar in bars if bar.start < live.handed_ns]
    else:
        receiver.tapes.mark_bars(key, interval_ns, history.final_ns)
    return bars[-last:] if last else []


def _instruments_page(answer: dict[str, Any]) -> tuple[list[Instrument], bool]:
    items = required(answer, "items", list)
    if not all(isinstance(fields, dict) for fields in items):
        raise Malformed("an instrument's definition must be a map")
    return [instrument_of(fields) for fields in items], bool(answer["more"])


def _trades_page(answer: dict[str, Any]) -> list[Trade]:
    name, items = required(answer, "name", str), required(answer, "items", list)
    required(answer, "epoch", str)
    required(answer, "event_seq", int)
    if answer["trade"] is not None:
        TradeMark.parse(answer["trade"])
    if answer["more"] and not items:
        raise Malformed("an empty page cannot have more after it")
    for record in items:
        events.check(record)
        if record[0] != kinds.TRADE:
            raise Malformed("a page of trades holds another event")
    return [Trade.from_record(name, record) for record in items]


def _check_bars_answer(answer: dict[str, Any]) -> None:
    required(answer, "name", str)
    check_bars_page(answer["rules"], answer)
    Closed.parse(answer["closed"])


def instrument_of(fields: dict[str, Any]) -> Instrument:
    tick, lot = (to_decimal(fields[size]) if fields.get(size) else None for size in ("tick", "lot"))
    name, feed, source = (required(fields, key, str) for key in ("name", "feed", "source"))
    return Instrument(name, feed, source, tick, lot)
