"""Brings a session's requests within bounds before they are queued: names in canonical form, and specs as served."""

import sys
from typing import Final, NamedTuple

from bookcast_core.freshness import MS
from bookcast_core.protocol import requests
from bookcast_core.protocol.records import Record
from bookcast_core.protocol.subscription import canonical, check_bars, check_pattern
from bookcast_core.protocol.wire import CloseReason, Malformed
from bookcast_relay.session.close import Close

HEARTBEAT_NS: Final = 650 * MS

_HEARTBEAT_NS_MIN: Final = 50 * MS
_NAME_CHARACTERS_MAX: Final = 100
_AFTER_CHARACTERS_MAX: Final = 1000
_REQUEST_BYTES: Final = 400  # A request takes about this much memory, apart from its strings.


class QueuedRequest(NamedTuple):
    request: requests.SessionRequest
    size: int  # The bytes of memory that it holds.
    received_ns: int


def bounded_hello(record: Record) -> requests.Hello:
    """Raises `Close` or `Malformed` unless the record can begin a session."""
    if isinstance(record, requests.OtherVersion):
        raise Close(CloseReason.VERSION_MISMATCH, record.refusal())
    if isinstance(record, requests.SessionRequest):
        raise Close(CloseReason.UNKNOWN_SESSION, "a session must begin with a hello")
    if not isinstance(record, requests.Hello):
        raise Malformed("a session must begin with a hello")
    greeting = record.greeting
    greeting.name, greeting.sdk = greeting.name[:_NAME_CHARACTERS_MAX], greeting.sdk[:_NAME_CHARACTERS_MAX]
    greeting.heartbeat_ns = min(max(greeting.heartbeat_ns or HEARTBEAT_NS, _HEARTBEAT_NS_MIN), HEARTBEAT_NS)
    return record


def bounded(request: requests.SessionRequest, now_ns: int) -> QueuedRequest:
    """Raises `Malformed` if a name, a pattern or a spec cannot be used."""
    texts = []
    try:
        if isinstance(request, requests.Subscribe | requests.ListQuery):
            request.pattern = canonical(check_pattern(request.pattern))
            texts.append(request.pattern)
        elif isinstance(request, requests.Restate | requests.Resync | requests.TradesQuery | requests.BarsQuery):
            request.name = canonical(check_pattern(request.name))
            texts.append(request.name)
        if isinstance(request, requests.Subscribe):
            request.spec = check_bars(request.spec.checked()).as_served()
    except ValueError as error:
        raise Malformed(str(error)) from None
    if isinstance(request, requests.ListQuery):
        request.after = canonical(request.after[:_AFTER_CHARACTERS_MAX])
        texts.append(request.after)
    return QueuedRequest(request, _REQUEST_BYTES + sum(map(sys.getsizeof, texts)), now_ns)
