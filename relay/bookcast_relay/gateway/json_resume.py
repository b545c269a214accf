"""The `resume` object of the JSON form. A script merges each message's into one, and hands that back unread."""

import base64
from functools import lru_cache
from typing import Final

import msgspec

from bookcast_core.events import TradeMark
from bookcast_core.wire import BAD_RECORD, pack, unpack_one


class Tape(msgspec.Struct, frozen=True, array_like=True, tag=0):
    """How far an instrument's events have been sent."""

    key: str
    epoch: str
    event_seq: int
    trade: TradeMark | None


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


def parse(resume: object) -> tuple[Entry, ...]:
    if resume == []:  # how some languages write an empty object
        return ()
    try:
        texts = msgspec.convert(resume, dict[str, str | None]).values()
        return tuple(msgspec.convert(unpack_one(base64.b64decode(text)), Entry) for text in texts if text is not None)
    except (*BAD_RECORD, msgspec.ValidationError):
        raise ValueError('"resume" must be the "resume" objects of earlier messages, merged and unchanged') from None
