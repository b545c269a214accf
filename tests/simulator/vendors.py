"""The ways in which the same trade reaches two handlers under different ids and stamps."""

import re
import zlib

from bookcast_core.freshness import MS

_SPAN = 10**7

# Each takes the venue's own number for the trade.
IDS = {
    "counted": lambda number: number,
    "opaque": lambda number: f"{zlib.crc32(b'%d' % number):08x}-{number}",
    "its own words": lambda number: f"v{number}",
    "its own counter": lambda number: 5 * _SPAN + number,
}

# Each takes the venue's stamp, and the time of arrival.
STAMPS = {
    "the venue's": lambda ts_event, ts_recv: ts_event,
    "rounded": lambda ts_event, ts_recv: ts_event // MS * MS,
    "earlier": lambda ts_event, ts_recv: ts_event - 40 * MS,
    "later": lambda ts_event, ts_recv: ts_event + 40 * MS,
    "on arrival": lambda ts_event, ts_recv: ts_recv,
}


def number_of(trade_id):
    return int(re.search(r"\d+$", trade_id)[0]) % _SPAN
