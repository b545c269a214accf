"""Answers to a session's questions, a page at a time. Each is a chore that returns its answer."""

from collections.abc import Generator
from typing import Any, Final

from bookcast_core.auth.grants import Grant
from bookcast_core.protocol import kinds
from bookcast_core.protocol.records import TradeRecord, is_kind
from bookcast_core.protocol.requests import BarsQuery, ListQuery, TradesQuery
from bookcast_core.protocol.wire import convert, unpack_one
from bookcast_core.tape.events import last_trade
from bookcast_relay.fanout.channel import Channel
from bookcast_relay.fanout.directory import Directory
from bookcast_relay.session.state import SessionChannel

_PAGE_ITEMS: Final = 1000
_EVENTS_PER_STEP: Final = 256

Query = Generator[int, None, dict[str, Any] | None]


def answer(directory: Directory, grant: Grant, request: ListQuery | TradesQuery | BarsQuery) -> Query:
    if isinstance(request, ListQuery):
        return _list_instruments(directory, grant, request.pattern, request.after)
    channel = directory.channels.get(request.name) if grant.allows(request.name) else None
    if isinstance(request, BarsQuery):
        return _list_bars(channel, request.interval_ns, request.count)
    return _list_trades(channel, request.count, request.event_seq)


def _list_instruments(directory: Directory, grant: Grant, pattern: str, after: str) -> Query:
    items = []
    for step in directory.select(pattern, after):
        if isinstance(step, Channel) and grant.allows(step.key):
            items.append(step.instrument.definition | {"feed": step.feed.name, "source": step.feed.source})
            if len(items) == _PAGE_ITEMS:
                break
        yield 3 if isinstance(step, Channel) else step
    return {"items": items, "more": len(items) == _PAGE_ITEMS, "version": directory.version}


def _list_bars(channel: SessionChannel | None, interval_ns: int, count: int) -> Query:
    """The built bars that make up the last `count` of an interval, oldest first."""
    if channel is None:
        return {"items": []}
    instrument = channel.instrument
    if instrument.withheld:
        return None
    rules = instrument.rules
    about = {"name": instrument.name, "rules": rules, "closed": channel.feed.bars_closed}
    page = instrument.bars.page(rules, interval_ns, instrument.events.head, count)
    yield 500
    return page | about


def _list_trades(channel: SessionChannel | None, count: int, cursor: int | None) -> Query:
    """Trades up to `cursor`, newest first. They stop at a gap, so that what is returned has no hole."""
    if channel is None:
        return {"items": [], "more": False}
    log = channel.instrument.events
    if channel.instrument.withheld or (cursor or 0) > log.head:
        return None
    cursor = before = log.head if cursor is None else cursor
    wanted = min(count, _PAGE_ITEMS)
    items: list[object] = []
    stop = None  # This is the sequence of the first event that is left out.
    while stop is None and (end := log.index_after(before)):
        start = max(end - min(wanted + 1, _EVENTS_PER_STEP), 0)
        for index in range(end - 1, start - 1, -1):
            if len(items) == wanted or is_kind(log.items[index], kinds.GAP):
                stop = log.seqs[index]
                break
            if is_kind(log.items[index], kinds.TRADE):
                items.append(unpack_one(log.items[index]))
        before = log.seqs[start] - 1  # It is a sequence, as the log may lose its oldest entries before the next step.
        yield 2 * (end - start) + 2
    more = stop is not None and len(items) == _PAGE_ITEMS < count
    place = {"name": channel.instrument.name, "epoch": channel.feed.epoch, "event_seq": cursor}
    mark = convert(items[0], TradeRecord).mark() if items else last_trade(log, cursor if stop is None else stop)
    return {"items": items, "more": more, "trade": mark and [mark.id, mark.ts_event]} | place
