"""Venues' frames, as lines of a capture."""

import json
import zlib


def frame(**payload):
    return {"ts_recv": 1, "kind": "frame", "data": json.dumps(payload)}


def snapshot(last, bids=(("1", "1"),), asks=(("9999", "1"),), symbol="X"):
    return {
        "ts_recv": 1,
        "kind": "snapshot",
        "symbol": symbol,
        "data": json.dumps({"lastUpdateId": last, "bids": bids, "asks": asks}),
    }


def depth(first, last, bids=(), asks=(), **more):
    return frame(**{"e": "depthUpdate", "E": 1, "s": "X", "U": first, "u": last, "b": bids, "a": asks} | more)


def trade(number, price="1", size="1", time=1):
    return frame(e="trade", s="X", t=number, p=price, q=size, T=time, m=False)


def kraken(kind, asks, result, symbol="X", second=None):
    """`result` is the asks that the venue has afterwards."""
    checksum = zlib.crc32("".join(f"{price:.1f}".replace(".", "") + str(size) for price, size in result).encode())
    levels = [{"price": float(price), "qty": size} for price, size in asks]
    stamp = {"timestamp": f"2026-01-01T00:00:{second:02d}Z"} if second else {}
    return frame(
        channel="book", type=kind, data=[{"symbol": symbol, "bids": [], "asks": levels, "checksum": checksum} | stamp]
    )
