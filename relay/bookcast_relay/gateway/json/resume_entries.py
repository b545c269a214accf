"""The `resume` object of the JSON form. A script merges each message's into one, and hands that back unread."""

import base64
from functools import lru_cache
from typing import Final

import msgspec

from bookcast_core.protocol.wire import BAD_RECORD, Malformed, pack, requests
from bookcast_core.tape.events import ID_CHARACTERS_MAX, TradeMark

_ADVICE: Final = '"resume" must be the "resume" objects of earlier messages, merged and unchanged'


class Tape(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """How far an instrument's events have been sent."""

    key: str
    epoch: str
    event_seq: int
    trade: tuple[str, int] | None  # the last one's id and `ts_event`
    details: tuple[int, int, int, int, int] | None = None  # how much later it was received, its price and its size

    @classmethod
    def at(cls, key: str, epoch: str, event_seq: int, mark: TradeMark | None) -> "Tape":
        if mark is None:
            return cls(key, epoch, event_seq, None)
        trade_id, ts_event, ts_recv, price, size = mark
        details = (ts_recv - ts_event, *price, *size) if ts_recv is not None and price and size else None
        return cls(key, epoch, event_seq, (trade_id if len(trade_id) <= ID_CHARACTERS_MAX else "", ts_event), details)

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


Entry = Tape | Since | Live

_LABELS: Final = {Tape: "", Since: "pattern ", Live: "feed "}


def label(kind: type[Entry], key: str) -> str:
    return _LABELS[kind] + key


@lru_cache(4096)  # the sessions that keep up are all at the same place
def encode(entry: Entry) -> str:
    return base64.b64encode(pack(msgspec.to_builtins(entry))).decode()


def texts(resume: object) -> tuple[str, ...]:
    if resume == []:  # how some languages write an empty object
        return ()
    try:
        return tuple(text for text in msgspec.convert(resume, dict[str, str | None]).values() if text is not None)
    except msgspec.ValidationError:
        raise Malformed(_ADVICE) from None


def decode(text: str) -> Entry:
    try:
        [record] = requests(base64.b64decode(text))
        entry: Entry = msgspec.convert(record, Entry)
    except (*BAD_RECORD, msgspec.ValidationError):
        raise Malformed(_ADVICE) from None
    return entry
