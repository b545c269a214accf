"""One symbol of a live source: its recent activity, and the requests that are open for it."""

from dataclasses import dataclass
from typing import Final

from bookcast_core.book.numbers import parse, to_decimal
from bookcast_core.freshness import SECOND
from bookcast_handler.venue import Message, Print, Snapshot, Update
from bookcast_handler.websocket.market import Symbol

_STALL_NS: Final = 3 * SECOND
_SKEW_NS: Final = SECOND  # a trade and its change to the book are stamped this close together
_HIDDEN_TRADES_MAX: Final = 3


@dataclass(eq=False)
class Task:
    """The state of a request to the venue that may have to be retried."""

    pending: bool = False
    answered: bool = False
    failures: int = 0
    due_ns: int = 0


class Followed:
    def __init__(self, name: str, symbol: Symbol) -> None:
        self.name = name  # in the venue's spelling
        self.writer, self.recovery, self.tape = symbol
        self.book_task, self.tape_task = Task(), Task()  # replaced at a break, so that old answers are ignored
        self.streaming = False  # an update has come since the subscription
        self.trading = False  # a trade has come since the subscription
        self.snapshot_ns = 0
        self.audit_ns = 0
        self.held_since_ns: int | None = None
        self._book_ts_event = 0
        self._unanswered_trades = 0
        self._suspect_ns: int | None = None
        self._crossed_ns: int | None = None

    def subscribed(self) -> None:
        """Resets the book's state for a new subscription. The count of failures is kept, for the backoff."""
        self.book_task = Task(failures=self.book_task.failures)
        self.streaming = False
        self._unanswered_trades, self._suspect_ns, self._crossed_ns = 0, None, None

    def note(self, message: Message, ts_recv: int, now_ns: int) -> None:
        self.trading |= isinstance(message, Print)
        if isinstance(message, Update | Snapshot):
            self.streaming, self._suspect_ns, self._unanswered_trades = True, None, 0
            self._book_ts_event = message.ts_event or ts_recv
            if isinstance(message, Snapshot):
                self.snapshot_ns, self.book_task.answered, self.book_task.due_ns = now_ns, True, 0
        elif isinstance(message, Print) and not message.resent and message.ts_event > self._book_ts_event + _SKEW_NS:
            self._unanswered_trades += 1
            conclusive = self._unanswered_trades >= _HIDDEN_TRADES_MAX or not self._is_inside_spread(message)
            if conclusive and self._suspect_ns is None and self.recovery.joined:
                self._suspect_ns = now_ns

    def stall(self, now_ns: int, *, may_cross: bool) -> str | None:
        """Returns why the book must be wrong even though its connection is healthy, or None."""
        if self._suspect_ns is not None and now_ns - self._suspect_ns >= _STALL_NS:
            return "the venue's depth has stopped while its trades go on"
        if self.recovery.outrun and now_ns - self.snapshot_ns >= _STALL_NS:
            return "the venue's depth has stopped while its snapshots change"
        (bids, _), (asks, _) = self.writer.book.levels.sides()
        price = self.writer.book.scale.price
        if may_cross or not (bids and asks) or price(bids[-1]) <= price(asks[-1]):
            self._crossed_ns = None
        elif self._crossed_ns is None:
            self._crossed_ns = now_ns
        elif now_ns - self._crossed_ns >= SECOND:
            return "the book is crossed"
        return None

    def _is_inside_spread(self, trade: Print) -> bool:
        """A trade inside the spread may have hit a hidden order, so the book need not change after it."""
        book = self.writer.book
        best = [book.scale.level(keys[-1], 0)[0] for keys, _ in book.levels.sides() if keys]
        try:
            return len(best) == 2 and best[0] < to_decimal(parse(trade.price)) < best[1]
        except ValueError:  # the tape counts and logs the bad price
            return False
