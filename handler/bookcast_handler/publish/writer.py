"""The one writer of an instrument's book and tape. It numbers every change and encodes it, once."""

from typing import Any, Final, Literal

from bookcast_core.book import numbers
from bookcast_core.book.levels import Levels
from bookcast_core.book.numbers import Number, Scale
from bookcast_core.book.replica import STALE, BookState, State
from bookcast_core.feed import Instrument
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import EventRecord, FieldsRecord, Record, Run, SnapshotRecord, content_of
from bookcast_core.protocol.wire import pack, pack_flat
from bookcast_core.tape.splice import DELAY_NS
from bookcast_handler.publish import conversion
from bookcast_handler.publish.bars import BarClock, Bars
from bookcast_handler.publish.conversion import Converter, Draft, NeedsFinerScale, TextLevels

Side = Literal["buy", "sell"]

_REASON_CHARACTERS_MAX: Final = 500


class Outbox:
    """Holds the records of the next batch."""

    def __init__(self) -> None:
        self.records: list[bytes] = []
        self.open_runs: dict[Writer, None] = {}
        self.stamp = 0  # the handler's time in this turn, with which log entries are stamped

    def take(self) -> list[bytes]:
        for writer in self.open_runs:
            writer.close_run()
        records = self.records.copy()
        self.open_runs.clear()
        self.records.clear()
        return records


class Writer:
    """Changes are staged, can be inspected, and are then committed as one update: nobody sees half a venue event."""

    def __init__(self, instrument: Instrument[BookState], outbox: Outbox, clock: BarClock) -> None:
        self.instrument = instrument
        self.bars = Bars(clock, self._event)
        self.book = instrument.book
        self._outbox = outbox
        self._barrier = False  # the next commit must publish the whole book as a snapshot
        self._keys: list[int] = []  # the open run's keys, followed by the staged ones
        self._sizes: list[int] = []
        self._run_count = 0
        self._run_length = 0
        self._run_steps: list[int] = []
        self._recurs_until_ns: dict[str, int] = {}  # By phase. A standby may be ahead or behind, so twice the delay.
        definition = instrument.definition
        self._set_scale(Scale(definition.get("tick", (0, 0))[1], definition.get("lot", (0, 0))[1]))

    def key(self, side: int, price: str) -> int:
        """Returns a price's key. The price must have been staged before, so that the scale holds it exactly."""
        return self.book.scale.key(side, self._converter.price_of(price))

    def stage(self, bids: TextLevels, asks: TextLevels) -> None:
        """Raises ValueError, with nothing changed, if a number is bad."""
        try:
            keys, sizes = self._converter.columns(bids, asks)
        except NeedsFinerScale:
            book = Draft(self.book.scale, self.book.levels)
            finer = conversion.rescaled(book, conversion.finer_scale(book.scale, bids, asks))
            self.stage_draft(conversion.amended(finer, bids, asks))
        else:
            self.stage_keys(keys, sizes)

    def stage_keys(self, keys: list[int], sizes: list[int]) -> None:
        self.book.levels.pending.update(zip(keys, sizes))
        self._keys += keys
        self._sizes += sizes

    def stage_snapshot(self, bids: TextLevels, asks: TextLevels) -> None:
        """Raises ValueError, with nothing changed, if a number is bad."""
        self.stage_draft(conversion.draft(self.book.scale, bids, asks))

    def stage_draft(self, book: Draft) -> None:
        self.book.levels, self._barrier = book.levels, True
        self._set_scale(book.scale)

    def stage_cut(self, depth: int) -> None:
        """Delete all but the best `depth` levels of each side."""
        if self._barrier:  # the whole book will be sent, so the deleted levels need not be listed
            self.stage_draft(conversion.copied(self.book.scale, *self.book.levels.columns(depth)))
        else:
            beyond = [key for keys, _ in self.book.levels.sides() for key in keys[:-depth]]
            self.stage_keys(beyond, [0] * len(beyond))

    def commit(self, ts_event: int, ts_recv: int, state: State, reason: str | None = None) -> None:
        book = self.book
        if state != book.fields["state"] or reason != book.fields["reason"]:
            if state != STALE:
                self.bars.begin(ts_event, ts_recv)
            self._commit_fields(ts_event, ts_recv, {"state": state, "reason": reason})
        elif self._barrier:
            self._commit_fields(ts_event, ts_recv, {})
        else:
            self._extend_run(ts_event, ts_recv)

    def commit_level(self, key: int, size: int, ts_event: int, ts_recv: int) -> None:
        """Does `stage_keys` and `commit` in one step, for a single level of a live book that has nothing staged."""
        self.book.levels.pending[key] = size
        self._keys.append(key)
        self._sizes.append(size)
        self._extend_run(ts_event, ts_recv)

    def mark_stale(self, reason: str, ts_recv: int) -> None:
        """Publishes the book as stale and empty, and drops any staged changes."""
        self.book.levels = Levels()
        self._barrier = True
        self.commit(self.book.ts_event, ts_recv, STALE, f"handler: {as_reason(reason)}")

    def trade(self, trade_id: str, price: Number, size: Number, side: Side | None, ts_event: int, ts_recv: int) -> None:
        volume = numbers.add(self.book.fields.get("volume", (0, 0)), size)
        if self.bars.add(price, size, ts_event, ts_recv):
            self._event(kinds.TRADE, ts_event, ts_recv, trade_id, price, size, side, True)
        else:
            self._event(kinds.TRADE, ts_event, ts_recv, trade_id, price, size, side)
        fields: dict[str, Any] = {"last": price, "volume": volume}
        if open_bars := self.bars.open_bars():  # packed apart, so that only those who want bars decode them
            fields["bars"] = pack(open_bars)
        self._commit_fields(ts_event, ts_recv, fields)

    def trade_gap(self, after_id: str | None, before_id: str | None, reason: str, ts_event: int, ts_recv: int) -> None:
        self.bars.gap()
        self._event(kinds.GAP, ts_event, ts_recv, after_id, before_id, reason)

    def trade_break(self, trade_id: str, ts_event: int, ts_recv: int) -> None:
        self._event(kinds.BREAK, ts_event, ts_recv, trade_id)

    def phase(self, phase: str, ts_event: int, ts_recv: int) -> None:
        self._commit_fields(ts_event, ts_recv, {"phase": phase})
        recurs = (True,) if ts_event == ts_recv < self._recurs_until_ns.get(phase, 0) else ()
        self._event(kinds.PHASE, ts_event, ts_recv, phase, *recurs)
        self._recurs_until_ns[phase] = ts_recv + 2 * DELAY_NS

    def repeat(self, record: Record) -> None:
        """Publish one update or event of another epoch, under this one's numbers."""
        book = self.book
        if isinstance(record, EventRecord):
            self._event(*content_of(record))
        elif isinstance(record, Run):
            self.stage_keys(record.keys, record.sizes)
            self.commit(record.ts_event, record.ts_recv, book.fields["state"], book.fields["reason"])
        elif isinstance(record, FieldsRecord):
            if isinstance(record, SnapshotRecord):
                book.levels, book.fields, self._barrier = Levels(), {"reason": None}, True
                self._set_scale(record.scale)
            self.stage_keys(record.keys, record.sizes)
            self._commit_fields(record.ts_event, record.ts_recv, record.fields)

    def digest(self) -> None:
        self.close_run()
        self._outbox.records.append(self.book.digest_record())

    def close_run(self) -> None:
        if count := self._run_count:
            book, length = self.book, self._run_length
            keys, sizes = self._keys, self._sizes
            self._keys, self._sizes = keys[length:], sizes[length:]
            del keys[length:], sizes[length:]
            run = [kinds.RUN, book.id, book.seq, count, book.ts_event, book.ts_recv, keys, sizes]
            if count > 1:
                run.append(pack_flat(self._run_steps))
            self._publish_state(pack(run))
            self._run_count, self._run_length, self._run_steps = 0, 0, []

    def _extend_run(self, ts_event: int, ts_recv: int) -> None:
        """Adds the staged changes to the open run, as its next update."""
        book, length = self.book, len(self._keys)
        if not self._run_count:
            self._outbox.open_runs[self] = None
        self._run_count += 1
        self._run_steps += length - self._run_length, ts_event - book.ts_event, ts_recv - book.ts_recv
        self._run_length = length
        book.seq += 1
        book.ts_event = ts_event
        book.ts_recv = ts_recv

    def _commit_fields(self, ts_event: int, ts_recv: int, fields: dict[str, Any]) -> None:
        self.close_run()
        book = self.book
        keys, sizes = ([], []) if self._barrier else (self._keys, self._sizes)
        # The delta is packed first, even if a snapshot is sent, so that an unencodable value changes nothing.
        delta = pack([kinds.DELTA, book.id, book.seq + 1, 1, ts_event, ts_recv, keys, sizes, fields])
        book.seq += 1
        book.ts_event, book.ts_recv = ts_event, ts_recv
        book.fields.update(fields)
        self._publish_state(book.snapshot() if self._barrier else delta)
        self._barrier, self._keys, self._sizes = False, [], []

    def _publish_state(self, record: bytes) -> None:
        self.instrument.states.append(self.book.seq, self._outbox.stamp, record)
        self._outbox.records.append(record)

    def _event(self, kind: int, ts_event: int, ts_recv: int, *details: object) -> None:
        self.close_run()
        log, outbox = self.instrument.events, self._outbox
        record = pack([kind, self.book.id, log.head + 1, 1, self.book.seq, ts_event, ts_recv, *details])
        log.append(log.head + 1, outbox.stamp, record)
        outbox.records.append(record)

    def _set_scale(self, scale: Scale) -> None:
        self.book.scale = scale
        self._converter = Converter(scale)


def as_reason(text: str) -> str:
    """Makes any text short and encodable, so that a bad reason can never stop a book from going stale."""
    return text[:_REASON_CHARACTERS_MAX].encode(errors="backslashreplace").decode()[:_REASON_CHARACTERS_MAX]
