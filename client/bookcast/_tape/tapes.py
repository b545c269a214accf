"""Turns what each instrument's tape cursor lets through into the application's trades, gaps, breaks and phases."""

from collections.abc import Iterable

from bookcast._books.tracked import Tracked
from bookcast._calls.undo import Journal
from bookcast._events import Phase, Trade, TradeBreak, TradeGap
from bookcast._mailbox import Mailbox
from bookcast_core.protocol.records import BreakRecord, EventRecord, GapRecord, PhaseRecord, TradeRecord
from bookcast_core.tape.cursor import Origin, Told
from bookcast_core.tape.repeats import Repeats
from bookcast_core.tape.series import Bar


class Tapes:
    def __init__(self, mailbox: Mailbox, journal: Journal, repeats: Repeats | None) -> None:
        self._mailbox = mailbox
        self._journal = journal
        self._repeats = repeats

    def take(self, tracked: Tracked, event: EventRecord, origin: Origin) -> None:
        tape = tracked.tape
        if self._repeats and event.seq > tape.seq:
            self._journal.append((Repeats.forget, self._repeats, tape.name, *origin, event))
        self.post(tracked, event.state_seq, tape.take(event, origin, self._repeats))

    def post(self, tracked: Tracked, state_seq: int, told: Iterable[Told]) -> None:
        """`state_seq` is the state that the events followed."""
        name, post = tracked.name, self._mailbox.post
        for each in told:
            if isinstance(each, TradeRecord):
                post(tracked, state_seq, Trade.from_record(name, each), len(each.trade_id), each.seq)
            elif isinstance(each, Bar):
                post(tracked, state_seq, each)
            elif isinstance(each, GapRecord):
                size = len(each.reason) + len(each.after_id or "") + len(each.before_id or "")
                post(tracked, state_seq, TradeGap(name, each.after_id, each.before_id, each.reason), size)
            elif isinstance(each, BreakRecord):
                size = len(each.trade_id)
                post(tracked, state_seq, TradeBreak(name, each.trade_id, each.ts_event, each.ts_recv), size)
            elif isinstance(each, PhaseRecord):
                if tracked.spec.books and not tracked.spec.every_update:
                    post(tracked, state_seq, None)  # The book as it stood when the phase began comes first.
                post(tracked, state_seq, Phase(name, each.phase, each.ts_event, each.ts_recv), len(each.phase))
