"""What a script may ask in JSON. Every mistake raises `Malformed`, with words that say how to put it right."""

import re
from typing import Any, Final, NamedTuple

import msgspec

from bookcast_core.freshness import SECOND
from bookcast_core.protocol.subscription import VIEW_DEPTH_MAX, SubscriptionSpec, check_bars, check_pattern, suggest
from bookcast_core.protocol.wire import REQUEST_ITEMS_MAX, Malformed
from bookcast_core.tape.bars import check_intervals
from bookcast_relay.gateway.json import resume_entries

_DEPTH_DEFAULT: Final = 10
_OPTIONS: Final = ("depth", "interval", "books", "trades", "bars", "every_update")
_FIELDS: Final = ("subscribe", "unsubscribe", "list", "ack", "resume", "token", "name", *_OPTIONS)
_BARE_ACK: Final = re.compile(rb'\{"ack": ?([1-9][0-9]{0,15})\}')
_EXAMPLE: Final = '{"subscribe": "binance:BTC*"}'


class Request(NamedTuple):
    ack: int | None = None
    token: str | None = None
    name: str | None = None
    resume: tuple[str, ...] = ()  # Each is read later, by `resume_entries.decode`.
    unsubscribe: tuple[str, ...] = ()
    subscribe: tuple[str, ...] = ()
    spec: SubscriptionSpec = SubscriptionSpec()
    listing: str | None = None


def bare_ack(frame: bytes) -> int | None:
    """Reads a request that is only an acknowledgement. Nearly all are, so they skip the cost of `parse`."""
    match = _BARE_ACK.fullmatch(frame)
    return int(match[1]) if match else None


def parse(frame: bytes) -> Request:
    try:
        return _parse(frame)
    except ValueError as error:
        raise Malformed(str(error)) from None


def _parse(frame: bytes) -> Request:
    try:
        given = msgspec.json.decode(frame.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise ValueError(f"a request is one JSON object, such as {_EXAMPLE} ({error})") from None
    if not isinstance(given, dict):
        raise ValueError(f"a request is one JSON object, such as {_EXAMPLE}")
    for name in given:
        if name not in _FIELDS:
            raise ValueError(f"unknown field {name[:20]!r}; {suggest(name[:20], _FIELDS)}")
    fields = {name: value for name, value in given.items() if value is not None}
    if "subscribe" not in fields and (options := [name for name in _OPTIONS if name in fields]):
        raise ValueError(f'"{options[0]}" belongs in the same object as "subscribe"')
    ack = _whole(fields.get("ack"))
    if ack is None and "ack" in given:
        raise ValueError('"ack" must be a number: the "seq" of the message that you have dealt with')
    return Request(
        ack,
        _text(fields, "token"),
        _text(fields, "name"),
        resume_entries.texts(fields.get("resume", {})),
        _patterns(fields, "unsubscribe"),
        _patterns(fields, "subscribe"),
        _spec(fields),
        check_pattern(fields["list"]) if "list" in fields else None,
    )


def _whole(value: object) -> int | None:
    """Accepts 5.0 as 5, because some languages write every number with a point."""
    if type(value) is float and value.is_integer():
        return int(value)
    return value if type(value) is int else None


def _text(fields: dict[str, Any], name: str) -> str | None:
    if not isinstance(value := fields.get(name), str | None):
        raise ValueError(f'"{name}" must be text')
    return value


def _patterns(fields: dict[str, Any], name: str) -> tuple[str, ...]:
    value = fields.get(name, [])
    if isinstance(value, list) and len(value) > REQUEST_ITEMS_MAX:
        raise ValueError(f'"{name}" may have {REQUEST_ITEMS_MAX:,} patterns in one request')
    return tuple(map(check_pattern, value if isinstance(value, list) else [value]))


def _spec(fields: dict[str, Any]) -> SubscriptionSpec:
    books, trades, interval = fields.get("books", True), fields.get("trades", True), fields.get("interval", 0)
    every_update, bars = fields.get("every_update", False), _bar_intervals(fields.get("bars", []))
    if not (isinstance(books, bool) and isinstance(trades, bool) and isinstance(every_update, bool)):
        raise ValueError('"books", "trades" and "every_update" must be true or false')
    if not (books or trades or bars):
        raise ValueError('with "books" and "trades" both false, and no "bars", there is nothing to send')
    given = fields.get("depth", "full" if every_update else _DEPTH_DEFAULT)
    full = isinstance(given, str) and given.strip().lower() == "full"
    depth = None if full else _whole(given)
    if not full and not 1 <= (depth or 0) <= VIEW_DEPTH_MAX:
        raise ValueError(f'"depth" must be a whole number from 1 to {VIEW_DEPTH_MAX}, or "full"')
    if every_update and not (full and books):
        raise ValueError('"every_update" sends each change of the full book: leave out "depth" and "books"')
    if type(interval) not in (int, float) or not (interval == 0 or 0.01 <= interval <= 3600):
        raise ValueError('"interval" must be a number of seconds from 0.01 to 3600, or 0')
    return check_bars(SubscriptionSpec(books, trades, depth, round(interval * SECOND), every_update, bars)).checked()


def _bar_intervals(value: Any) -> tuple[int, ...]:
    given = value if isinstance(value, list) else [value]
    if not all(type(each) in (int, float) and abs(each) < 1e8 for each in given):
        raise ValueError('"bars" must be a number of seconds, such as 60, or a list of them')
    return check_intervals(round(each * SECOND) for each in given)
