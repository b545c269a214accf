"""What one script is told of its instruments' events and bars, and how it resumes them on another connection."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.records import BarsClosed, EventRecord, GapRecord, PhaseRecord, open_bars
from bookcast_core.protocol.replies import Open, Recent, TapeRecord
from bookcast_core.protocol.subscription import SubscriptionSpec
from bookcast_core.protocol.wire import SEQ_MAX
from bookcast_core.tape.cursor import Origin, TapeCursor, Told
from bookcast_core.tape.events import PHASES_LOST
from bookcast_core.tape.repeats import Repeats
from bookcast_core.tape.series import Bar
from bookcast_relay.gateway.json import resume_entries, translation
from bookcast_relay.gateway.json.resume_entries import BarsEnd, Resume, Tape
from bookcast_relay.gateway.json.translation import Piece

_EVENTS_REMEMBERED: Final = 2048

Post = Callable[[str, int, bytes], None]  # It takes a canonical name, the state that an event followed, and its JSON.


@dataclass(slots=True)
class _Followed:
    tape: TapeCursor
    asked: SubscriptionSpec  # With bars this may be less than the relay sends, because bars need trades and a book.


class Tapes:
    """One script's tapes. Each dictionary is keyed by canonical name."""

    def __init__(self, post: Post, resume: Resume) -> None:
        self.followed: dict[str, _Followed] = {}
        self.with_bars: dict[str, None] = {}
        self._post = post
        self._resume = resume
        self._repeats = Repeats(_EVENTS_REMEMBERED)

    def open(self, key: str, record: Open) -> None:
        followed = self.followed.get(key)
        if followed is None:
            followed = self.followed[key] = _Followed(TapeCursor(record.name), record.spec)
        if place := self._resume.take(Tape, key):
            followed.tape.move_to(place.epoch, place.event_seq, place.mark())
        followed.tape.name, followed.asked = record.name, record.spec
        followed.tape.follow(trades=record.spec.trades)
        self.keep_bars(key, record.spec.bars)
        self.with_bars.pop(key, None)
        if record.spec.bars:
            self.with_bars[key] = None
        if not record.spec.trades:
            self._resume.put(Tape, key, None)

    def keep_bars(self, key: str, intervals_ns: tuple[int, ...]) -> None:
        """Ends the bars of any other interval, so that a later subscription to them starts afresh."""
        tape = self.followed[key].tape
        for interval_ns in tape.series.keys() - intervals_ns:
            self._resume.put(BarsEnd, resume_entries.series_key(key, interval_ns), None)
        tape.keep_bars(intervals_ns)

    def forget(self, key: str) -> None:
        del self.followed[key]
        self.with_bars.pop(key, None)

    def take(self, piece: Piece, origin: Origin) -> None:
        """Takes an event, or a record that places the tape or its bars."""
        key, record = piece.key, piece.record
        followed = self.followed[key]
        tape = followed.tape
        if isinstance(record, EventRecord):
            for told in tape.take(record, origin, self._repeats):
                if told is not record:
                    self._tell(key, record.state_seq, [told])
                elif piece.json and (followed.asked.trades or isinstance(record, PhaseRecord)):
                    self._post(key, record.state_seq, piece.json)
        elif isinstance(record, TapeRecord):
            self._tell(key, 0, tape.place(record, origin.epoch))
        elif isinstance(record, BarsClosed):
            self._tell(key, SEQ_MAX, tape.close_bars(record.closed))
            return
        elif isinstance(record, Recent):
            if record.rules.base(record.interval_ns) is None:
                self._post(key, 0, translation.notice(f"{tape.name} {record.rules.refusal(record.interval_ns)}"))
            had = self._resume.take(BarsEnd, resume_entries.series_key(key, record.interval_ns))
            self._tell(key, 0, tape.start_bars(record, had.end_ns if had else None))
            self._note_bars(key, record.interval_ns, tape.series[record.interval_ns].final_ns)
        if tape.has_trades and tape.epoch:
            self._resume.changed[key] = Tape.at(key, tape.epoch, tape.seq, tape.trade)

    def preview_bars(self, key: str, epoch: str, packed: bytes) -> None:
        """Tells the provisional bars, given the open ones of a book that is in step."""
        if key in self.with_bars and (tape := self.followed[key].tape).epoch == epoch:
            self._tell(key, SEQ_MAX, tape.preview_bars(open_bars({"bars": packed})))

    def _tell(self, key: str, state_seq: int, told: Iterable[Told]) -> None:
        followed = self.followed[key]
        for each in told:
            if isinstance(each, Bar):
                self._post(key, state_seq, translation.bar(each))
                if each.final:
                    interval_ns = round(each.interval * SECOND)
                    self._note_bars(key, interval_ns, each.start + interval_ns)
            elif isinstance(each, GapRecord) and (followed.tape.wants_trades or each.reason == PHASES_LOST):
                self._post(key, state_seq, translation.gap(followed.tape.name, each))

    def _note_bars(self, key: str, interval_ns: int, end_ns: int) -> None:
        series = resume_entries.series_key(key, interval_ns)
        self._resume.put(BarsEnd, series, BarsEnd(series, end_ns))
