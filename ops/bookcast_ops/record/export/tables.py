"""The rows of each table, one at a time."""

from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import zip_longest
from typing import Any, Final, NamedTuple

from bookcast import Bar, Event, Notice, Replay, Trade, TradeBreak, TradeGap
from bookcast_core.archive.reader import Archive, Item, Track
from bookcast_core.archive.records import Damage, Defined, Tick
from bookcast_core.book.replica import STALE
from bookcast_core.freshness import SECOND
from bookcast_core.protocol.patterns import PatternIndex, select
from bookcast_core.protocol.records import Delta, LevelsRecord, SnapshotRecord, Sync
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_ops import Failure

Row = tuple[Any, ...]
Columns = dict[str, type]

_SILENCE_NS_MAX: Final = 7 * 86_400 * SECOND  # a longer silence means a wrong stamp, and is not sampled


class Selection(NamedTuple):
    archive: Archive
    patterns: Sequence[str]
    warn: Callable[[str], None]


class Table(NamedTuple):
    columns: Columns
    rows: Iterator[Row]


def trades(selection: Selection) -> Table:
    """Gaps and breaks are rows too, with no price or size, so that no total can hide one."""

    def rows() -> Iterator[Row]:
        for event in _events(selection, trades=True):
            if isinstance(event, Trade):
                details = event.price, event.size, event.side, event.late
                yield event.instrument, "trade", event.id, event.ts_event, event.ts_recv, *details
            elif isinstance(event, TradeBreak):
                yield event.instrument, "break", event.id, event.ts_event, event.ts_recv, None, None, None, None
            elif isinstance(event, TradeGap):
                yield event.instrument, "gap", event.after_id, None, None, None, None, None, None

    columns = {"instrument": str, "kind": str, "id": str, "ts_event": int, "ts_recv": int}
    return Table(columns | {"price": Decimal, "size": Decimal, "side": str, "late": bool}, rows())


def bars(selection: Selection, interval: float) -> Table:
    rows = (
        (bar.instrument, bar.start, bar.open, bar.high, bar.low, bar.close, bar.volume, bar.incomplete)
        for bar in _events(selection, trades=False, bars=interval)
        if isinstance(bar, Bar) and bar.final
    )
    prices = dict.fromkeys(("open", "high", "low", "close", "volume"), Decimal)
    return Table({"instrument": str, "start": int, **prices, "incomplete": bool}, rows)


def levels(selection: Selection) -> Table:
    """`clear` empties the book, `set` gives a level's new total, and `state` is a change of state alone."""

    def rows() -> Iterator[Row]:
        for ts_recv, track, record in _items(selection):
            assert track
            book = track.book
            if isinstance(record, Sync):
                yield track.name, track.epoch, None, None, ts_recv, STALE, "clear", None, None, None
            elif isinstance(record, LevelsRecord):
                head = track.name, track.epoch, record.seq, record.ts_event, ts_recv, book.fields["state"]
                if isinstance(record, SnapshotRecord):
                    yield *head, "clear", None, None, None
                elif isinstance(record, Delta) and "state" in record.fields and not record.keys:
                    yield *head, "state", None, None, None
                for key, size in zip(record.keys, record.sizes):
                    yield *head, "set", "ask" if key & 1 else "bid", *book.scale.level(key, size)

    columns = {"instrument": str, "epoch": str, "seq": int, "ts_event": int, "ts_recv": int, "state": str}
    return Table(columns | {"action": str, "side": str, "price": Decimal, "size": Decimal}, rows())


def books(selection: Selection, interval_ns: int, depth: int) -> Table:
    """Samples each book at every multiple of the interval. A stale book is one row, with no levels."""

    def rows() -> Iterator[Row]:
        chosen: dict[Track, None] = {}
        due_ns = 0
        for now_ns, track, record in _items(selection, tick_ns=interval_ns):
            if track:
                chosen[track] = None
                due_ns = due_ns or (0 if isinstance(record, Defined) else now_ns + -now_ns % interval_ns)
                continue
            if due_ns and now_ns > due_ns + interval_ns + _SILENCE_NS_MAX:
                due_ns = now_ns + -now_ns % interval_ns
            if not 0 < due_ns < now_ns:
                continue
            tops = [(each.name, row) for each in chosen for row in _top(each, depth)]
            while due_ns and due_ns < now_ns:
                yield from ((name, due_ns, *row) for name, row in tops)
                # Once every book is stale, sampling stops until the next record, so a weekend adds no rows.
                due_ns = due_ns + interval_ns if any(row[0] != STALE for _, row in tops) else 0

    prices = dict.fromkeys(("bid_price", "bid_size", "ask_price", "ask_size"), Decimal)
    return Table({"instrument": str, "ts": int, "state": str, "level": int, **prices}, rows())


def _top(track: Track, depth: int) -> list[Row]:
    book, nothing = track.book, (None, None)
    state = STALE if track.withheld else book.fields["state"]
    sides = [list(map(book.scale.level, keys[::-1], sizes[::-1])) for keys, sizes in book.levels.top(depth)]
    pairs = enumerate(zip_longest(*sides, fillvalue=nothing) if state != STALE else (), 1)
    return [(state, level, *bid, *ask) for level, (bid, ask) in pairs] or [(state, None, *nothing, *nothing)]


def _events(selection: Selection, **spec: Any) -> Iterator[Event]:
    replay = Replay(selection.archive)
    replay.subscribe(*selection.patterns, books=False, **spec)
    for event in replay:
        if isinstance(event, Notice) and event.kind in ("unmatched", "no_bars"):
            raise Failure(event.message)
        if isinstance(event, TradeGap):  # the SDK itself logs a torn segment
            selection.warn(f"{event.instrument} may lack trades after {event.after_id}: {event.reason}")
        yield event


def _items(selection: Selection, tick_ns: int = 0) -> Iterator[Item]:
    patterns, tracks = PatternIndex((canonical(each), None) for each in selection.patterns), selection.archive.tracks
    chosen: set[Track] = set()
    for ts_recv, track, record in selection.archive.play(tick_ns):
        if isinstance(record, Damage):
            selection.warn(record.message)
        elif track and isinstance(record, Defined) and patterns.selects(track.key):
            chosen.add(track)
        if track in chosen or isinstance(record, Tick):
            yield ts_recv, track, record
    for pattern in selection.patterns:
        if not select(canonical(pattern), tracks):
            hint = suggest(pattern, [track.name for track in tracks.values()])
            raise Failure(f"no instrument matches {pattern!r}; {hint}")
