"""The replies to REPLAY and FETCH. Each comes with its cost, in bytes of encoding or their equal in time."""

from typing import Final

from bookcast_core.book.replica import BookState
from bookcast_core.feed import Feed, Instrument
from bookcast_core.freshness import SECOND
from bookcast_core.log import Page
from bookcast_core.protocol.records import Sync
from bookcast_core.protocol.requests import FetchRequest, ReplayRequest
from bookcast_core.protocol.trunk import Fetched, History, Replayed, States
from bookcast_core.protocol.wire import pack
from bookcast_core.trunk.counters import ServerCounters

UNSERVABLE: Final = "an upstream hit an internal error while serving it"

_RECENT_EVENTS: Final = 1000  # a follower gets this many however old, for terminals that ask for the last trades
_RECENT_STATE_NS: Final = 10 * SECOND
_RECENT_STATE_BYTES: Final = 32 << 10
_INSTRUMENT_COST: Final = 256
_SKIP_COST: Final = 16
_COPIED_BYTES_PER_COST: Final = 8


def replay(feed: Feed[BookState], request: ReplayRequest, room: int) -> tuple[bytes, int]:
    cursor = request.after_seq
    page = (feed.batches.read(cursor, room) if room > 0 else None) or Page([], cursor)
    batches = page.items if isinstance(page, Page) else None
    reply = pack(Replayed(feed.epoch, request.request_id, feed.batches.head, len(feed.instruments), batches))
    return reply, len(reply) // _COPIED_BYTES_PER_COST


def fetch(feed: Feed[BookState], request: FetchRequest, room: int, counters: ServerCounters) -> tuple[bytes, int]:
    """An instrument that is only rejoining is left out. One that may never come is refused, so that nobody waits."""
    parts, cost = [pack(Fetched(feed.epoch, request.request_id, feed.batches.head))], 0
    for each in request.wanted:
        if cost >= room:
            break
        cost, cursor, since_ns = cost + _SKIP_COST, each.event_seq, request.since_ns
        if not 0 <= each.id < len(feed.instruments):
            continue
        instrument, records = feed.instruments[each.id], list[bytes]()
        refusal = instrument.withheld if instrument.set_aside else None
        if refusal or not instrument.withheld:
            try:
                records += [instrument.definition_record()] if instrument.name else []
                records += [] if refusal else _contents(instrument, cursor, since_ns, feed.as_of_ns, room - cost)
            except Exception:
                counters.note_bug(f"serving {instrument.name!r}")
                refusal = UNSERVABLE
            records += [pack(Sync(instrument.id, refusal))] if refusal else []
            cost += _INSTRUMENT_COST + sum(map(len, records))
            parts += records
    return b"".join(parts), cost


def _contents(
    instrument: Instrument[BookState], cursor: int | None, since_ns: int | None, as_of_ns: int, room: int
) -> list[bytes]:
    """A page of its events and, once those reach the head, its snapshot."""
    log = instrument.events
    if cursor is None:
        cursor = 0 if since_ns is None else min(log.cursor_since(since_ns), log.head - _RECENT_EVENTS)
    start = log.index_after(cursor)
    after = log.cursor_at(start)
    page = log.read(after, room)
    events, reached = page if isinstance(page, Page) else ([], after)
    stamps = log.stamps[start : start + len(events)].tolist()
    after_stamp = log.stamps[start - 1] if start else log.floor_stamp
    records = [pack(History(instrument.id, after, after_stamp, stamps, events))]
    if reached == log.head:
        if since_ns is None:
            records.append(_recent_states(instrument, as_of_ns, min(room, _RECENT_STATE_BYTES)))
        records.append(instrument.book.snapshot())
    return records


def _recent_states(instrument: Instrument[BookState], as_of_ns: int, room: int) -> bytes:
    log = instrument.states
    start = len(log.items)
    while (
        start
        and log.stamps[start - 1] >= as_of_ns - _RECENT_STATE_NS
        and (room := room - len(log.items[start - 1])) > 0
    ):
        start -= 1
    return pack(States(instrument.id, log.cursor_at(start), log.stamps[start:].tolist(), log.items[start:]))
