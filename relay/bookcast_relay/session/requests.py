"""A client's records, checked once and turned into forms of bounded size. Only here is a fault the client's."""

import sys
from typing import Final, NamedTuple

from bookcast_core.freshness import MS, check_time
from bookcast_core.protocol import kinds
from bookcast_core.protocol.subscription import SubscriptionSpec, canonical, check_bars, check_pattern
from bookcast_core.protocol.wire import VERSION, CloseReason, Malformed, Record, optional, version_refusal
from bookcast_core.tape.bars import check_intervals
from bookcast_core.tape.cursor import Cursor
from bookcast_relay.session.demands import Demand
from bookcast_relay.session.state import Close

HEARTBEAT_NS: Final = 650 * MS
QUEUED: Final = (kinds.SUBSCRIBE, kinds.UNSUBSCRIBE, kinds.RESYNC, kinds.LIST, kinds.TRADES, kinds.BARS)

_HEARTBEAT_NS_MIN: Final = 50 * MS
_KNOWN: Final = (kinds.HELLO, kinds.ACK, kinds.CURSOR, *QUEUED)
_REQUEST_BYTES: Final = 400  # apart from its texts


class Hello(NamedTuple):
    asked_ns: int
    name: str
    sdk: str
    heartbeat_ns: int


def read_hello(record: Record) -> Hello:
    match record:
        case [kinds.HELLO, int(version), *_] if version != VERSION:
            raise Close(CloseReason.VERSION_MISMATCH, version_refusal(version))
        case [kinds.HELLO, int(), asked_ns, dict(fields), *_]:
            name, sdk = ((optional(fields, key, str) or "")[:100] for key in ("name", "sdk"))
            heartbeat_ns = max(optional(fields, "heartbeat_ns", int) or HEARTBEAT_NS, _HEARTBEAT_NS_MIN)
            try:
                return Hello(check_time(asked_ns), name, sdk, min(heartbeat_ns, HEARTBEAT_NS))
            except ValueError as error:
                raise Malformed(str(error)) from None
        case [kind, *_] if kind in (kinds.ACK, kinds.CURSOR, kinds.CLOSE, *QUEUED):
            raise Close(CloseReason.UNKNOWN_SESSION, "a session must begin with a hello")
    raise Malformed("a session must begin with a hello")


def read_request(record: Record, now_ns: int) -> Record:
    """Any record after the hello. Raises `Malformed`, and for one of an unknown kind returns only the kind."""
    try:
        return _read_request(record, now_ns)
    except ValueError as error:
        raise Malformed(str(error)) from None


def size_of(request: Record) -> int:
    return _REQUEST_BYTES + sum(sys.getsizeof(each) for each in request if isinstance(each, str))


def _read_request(record: Record, now_ns: int) -> Record:
    match record:
        case [kinds.ACK, int(seq), asked_ns, int(away_ns), *rest]:
            timing = _read_timing(rest[0]) if rest and rest[0] is not None else None
            unread_ns = check_time(rest[1]) if len(rest) > 1 and rest[1] is not None else 0
            return [kinds.ACK, seq, check_time(asked_ns), away_ns, timing, unread_ns]
        case [kinds.CURSOR, name, dict(fields), *_]:
            return [kinds.CURSOR, _key(name), Cursor.from_fields(fields, now_ns)]
        case [kinds.SUBSCRIBE, int(number), pattern, dict(spec), age_ns, *_]:
            demand = Demand(check_bars(SubscriptionSpec.from_fields(spec)).as_served(), now_ns - check_time(age_ns))
            return [kinds.SUBSCRIBE, number, _key(pattern), demand]
        case [kinds.UNSUBSCRIBE, int(), *_]:
            return record[:2]
        case [kinds.RESYNC, name, *_]:
            return [kinds.RESYNC, _key(name)]
        case [kinds.LIST, int(query), pattern, str(after), *_]:
            return [kinds.LIST, query, _key(pattern), canonical(after[:1000])]
        case [kinds.TRADES, int(query), name, int(count), int() | None as cursor, *_] if count >= 0:
            return [kinds.TRADES, query, _key(name), count, cursor]
        case [kinds.BARS, int(query), name, interval_ns, int(count), *_] if count > 0:
            return [kinds.BARS, query, _key(name), *check_intervals([interval_ns]), count]
        case [kind, *_] if kind not in _KNOWN:
            return [kind]
    raise Malformed("a request has the wrong shape")


def _read_timing(timing: object) -> tuple[int, int, bool]:
    match timing:
        case [newest_ns, worst_ns, conflated, *_]:
            return check_time(newest_ns), check_time(worst_ns), bool(conflated)
    raise Malformed("an acknowledgement's timing has the wrong shape")


def _key(pattern: object) -> str:
    return canonical(check_pattern(pattern))
