"""The `resume` object of the JSON form. A script merges each message's into one, and hands that back unread."""

import base64
from functools import lru_cache
from typing import Any, Final, TypeVar

import msgspec

from bookcast_core.protocol.records import TradeMark
from bookcast_core.protocol.wire import Malformed, pack, requests
from bookcast_relay.gateway.json.steps import Steps, for_each
from bookcast_relay.session.close import over_limit

_ENTRIES_MAX: Final = 200_000
_BYTES_MAX: Final = 128 << 20
_ADVICE: Final = '"resume" must be the "resume" objects of earlier messages, merged and unchanged'


class Tape(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """How far an instrument's events have been sent."""

    key: str
    epoch: str
    event_seq: int
    trade: tuple[str, int] | None  # This is the last trade's id and `ts_event`.
    details: tuple[int, int, int, int, int] | None = None  # This is its `ts_recv - ts_event`, its price and its size.

    @classmethod
    def at(cls, key: str, epoch: str, event_seq: int, mark: TradeMark | None) -> "Tape":
        if mark is None:
            return cls(key, epoch, event_seq, None)
        ts_event, ts_recv, price, size = mark.ts_event, mark.ts_recv, mark.price, mark.size
        details = (ts_recv - ts_event, *price, *size) if ts_recv is not None and price and size else None
        return cls(key, epoch, event_seq, (mark.bounded().id, ts_event), details)

    def mark(self) -> TradeMark | None:
        if self.trade is None or self.details is None:
            return self.trade and TradeMark(*self.trade)
        return TradeMark(*self.trade, self.trade[1] + self.details[0], self.details[1:3], self.details[3:])


class Since(msgspec.Struct, frozen=True, array_like=True, tag=1):
    """When a pattern was first asked for: where the trades start of an instrument listed while the script was away."""

    key: str
    wall_ns: int


class Live(msgspec.Struct, frozen=True, array_like=True, tag=2):
    """A feed that was live, so that no replay can stand in for it."""

    key: str


class BarsEnd(msgspec.Struct, frozen=True, array_like=True, tag=3):
    """When the last final bar of one instrument and interval ended."""

    key: str
    end_ns: int


Entry = Tape | Since | Live | BarsEnd
E = TypeVar("E", bound=Entry)

_LABELS: Final[dict[type, str]] = {Tape: "", Since: "pattern ", Live: "feed ", BarsEnd: "bars "}


class Resume:
    """The entries that a script has handed back, and those that it has yet to be sent."""

    def __init__(self) -> None:
        self.changed: dict[str, Entry | None] = {}  # A tape's label is its instrument's canonical name.
        self.restored: dict[tuple[type, str], Any] = {}
        self._bytes = 0

    def restore(self, text: str) -> Entry:
        entry = decode(text)
        self.restored[type(entry), entry.key] = entry
        self._bytes += len(text)
        if len(self.restored) > _ENTRIES_MAX or self._bytes > _BYTES_MAX:
            raise over_limit(f'"resume" may have {_ENTRIES_MAX:,} entries, of {_BYTES_MAX:,} bytes in all')
        return entry

    def take(self, kind: type[E], key: str) -> E | None:
        entry: E | None = self.restored.pop((kind, key), None)
        return entry

    def put(self, kind: type[E], key: str, entry: E | None) -> None:
        """The script gets the entry with its next message. None tells it to drop the one that it has."""
        self.changed[_LABELS[kind] + key] = entry

    def take_changes(self, members: list[bytes]) -> Steps:
        """Adds the members of the next message's `resume`."""

        def add(name: str) -> None:
            entry = changed[name]
            members.append(msgspec.json.encode({name: entry and encode(entry)})[1:-1])

        changed, self.changed = self.changed, {}
        return for_each(changed, add)


def series_key(key: str, interval_ns: int) -> str:
    return f"{interval_ns} {key}"


@lru_cache(4096)  # Sessions that keep up are all at the same place, so they share entries.
def encode(entry: Entry) -> str:
    return base64.b64encode(pack(entry)).decode()


def texts(resume: object) -> tuple[str, ...]:
    if resume == []:  # Some languages write an empty object this way.
        return ()
    try:
        return tuple(text for text in msgspec.convert(resume, dict[str, str | None]).values() if text is not None)
    except msgspec.ValidationError:
        raise Malformed(_ADVICE) from None


def decode(text: str) -> Entry:
    try:
        [record] = requests(base64.b64decode(text))
        entry: Entry = msgspec.convert(record, Entry)
    except (ValueError, msgspec.ValidationError):
        raise Malformed(_ADVICE) from None
    return entry
