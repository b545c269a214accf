"""Answers to a session's questions, a page at a time."""

from heapq import nsmallest
from typing import Any, Final

from bookcast_core import kinds
from bookcast_core.bars import Rules
from bookcast_core.events import backwards, last_trade
from bookcast_core.grants import Grant
from bookcast_core.subscription import matching
from bookcast_relay.channel import Channel

_PAGE_ITEMS: Final = 1000


def list_instruments(channels: dict[str, Channel], grant: Grant, pattern: str, after: str) -> dict[str, Any]:
    keys = nsmallest(_PAGE_ITEMS, (key for key in matching(pattern, channels) if key > after and grant.allows(key)))
    page = [channels[key] for key in keys]
    items = [each.instrument.definition | {"feed": each.feed.name, "source": each.feed.source} for each in page]
    return {"items": items, "more": len(keys) == _PAGE_ITEMS}


def list_bars(
    channels: dict[str, Channel], grant: Grant, key: str, interval_ns: int, count: int
) -> dict[str, Any] | None:
    """The built bars that make up the last `count` of an interval, oldest first."""
    channel = channels.get(key)
    if channel is None or not grant.allows(key):
        return {"items": []}
    instrument = channel.instrument
    if instrument.withheld:
        return None
    rules = Rules.from_fields(instrument.definition.get("bars"))
    about = {"name": instrument.name, "rules": rules._asdict(), "closed": channel.feed.bars_closed}
    return instrument.bars.page(rules, interval_ns, instrument.events.head, count) | about


def list_trades(
    channels: dict[str, Channel], grant: Grant, key: str, count: int, cursor: int | None
) -> dict[str, Any] | None:
    """Trades up to `cursor`, newest first. They stop at a gap, so that what is returned has no hole."""
    channel = channels.get(key)
    if channel is None or not grant.allows(key):
        return {"items": [], "more": False}
    log = channel.instrument.events
    if channel.instrument.withheld or (cursor or 0) > log.head:
        return None
    cursor = log.head if cursor is None else cursor
    items: list[Any] = []
    more = False
    for record in backwards(log, cursor):
        more = len(items) == _PAGE_ITEMS < count
        if more or len(items) == count or record[0] == kinds.GAP:
            break
        if record[0] == kinds.TRADE:
            items.append(record)
    place = {"name": channel.instrument.name, "epoch": channel.feed.epoch, "event_seq": cursor}
    mark = last_trade(log, cursor)
    return {"items": items, "more": more, "trade": mark and [mark.id, mark.ts_event]} | place
