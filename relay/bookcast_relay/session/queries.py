"""Answers to a session's questions, a page at a time. Each is a chore that returns its answer."""

from collections.abc import Generator
from itertools import islice
from typing import Any, Final

from bookcast_core.auth.grants import Grant
from bookcast_core.protocol import kinds
from bookcast_core.protocol.wire import Record
from bookcast_core.tape.bars import Rules
from bookcast_core.tape.events import TradeMark, backwards, last_trade
from bookcast_relay.fanout.channel import Channel
from bookcast_relay.fanout.directory import Directory

_PAGE_ITEMS: Final = 1000
_EVENTS_PER_STEP: Final = 256

Query = Generator[int, None, dict[str, Any] | None]


def list_instruments(directory: Directory, grant: Grant, pattern: str, after: str) -> Query:
    items = []
    for step in directory.select(pattern, after):
        if isinstance(step, Channel) and grant.allows(step.key):
            items.append(step.instrument.definition | {"feed": step.feed.name, "source": step.feed.source})
            if len(items) == _PAGE_ITEMS:
                break
        yield 3 if isinstance(step, Channel) else step
    return {"items": items, "more": len(items) == _PAGE_ITEMS, "version": directory.version}


def list_bars(directory: Directory, grant: Grant, key: str, interval_ns: int, count: int) -> Query:
    """The built bars that make up the last `count` of an interval, oldest first."""
    channel = directory.channels.get(key)
    if channel is None or not grant.allows(key):
        return {"items": []}
    instrument = channel.instrument
    if instrument.withheld:
        return None
    rules = Rules.from_fields(instrument.definition.get("bars"))
    about = {"name": instrument.name, "rules": rules._asdict(), "closed": channel.feed.bars_closed}
    page = instrument.bars.page(rules, interval_ns, instrument.events.head, count)
    yield 500
    return page | about


def list_trades(directory: Directory, grant: Grant, key: str, count: int, cursor: int | None) -> Query:
    """Trades up to `cursor`, newest first. They stop at a gap, so that what is returned has no hole."""
    channel = directory.channels.get(key)
    if channel is None or not grant.allows(key):
        return {"items": [], "more": False}
    log = channel.instrument.events
    if channel.instrument.withheld or (cursor or 0) > log.head:
        return None
    cursor = before = log.head if cursor is None else cursor
    wanted = min(count, _PAGE_ITEMS)
    items: list[Record] = []
    stop = None  # the first record that is left out
    while stop is None and (records := list(islice(backwards(log, before), min(wanted + 1, _EVENTS_PER_STEP)))):
        for record in records:
            if len(items) == wanted or record[0] == kinds.GAP:
                stop = record
                break
            if record[0] == kinds.TRADE:
                items.append(record)
        before = records[-1][2] - 1  # a sequence, as the log may have lost its oldest entries by the next step
        yield 2 * len(records) + 2
    more = stop is not None and len(items) == _PAGE_ITEMS < count
    place = {"name": channel.instrument.name, "epoch": channel.feed.epoch, "event_seq": cursor}
    mark = TradeMark.of(items[0]) if items else last_trade(log, cursor if stop is None else stop[2])
    return {"items": items, "more": more, "trade": mark and [mark.id, mark.ts_event]} | place
