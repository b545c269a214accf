"""What a node's report says of its process and its host."""

import ctypes
import logging
import struct
import sys
import time
from typing import Any, Final

import psutil

from bookcast_ops.runtime.logs import History

_TIME_ERROR: Final = 5
_MAX_ERROR_US: Final = struct.Struct("@Illl")  # the start of struct timex: modes, offset, frequency, maximum error


class Vitals:
    def __init__(self) -> None:
        self._process = psutil.Process()
        self._history = History()
        self._started = self._sampled = time.monotonic()
        self._cpu_percent = self._process.cpu_percent()
        logging.getLogger("bookcast").addHandler(self._history)

    def facts(self) -> dict[str, Any]:
        now = time.monotonic()
        if now - self._sampled >= 0.5:
            self._sampled, self._cpu_percent = now, self._process.cpu_percent()
        return {
            "uptime_s": round(now - self._started),
            "cpu_percent": self._cpu_percent,
            "memory_bytes": self._process.memory_info().rss,
            "clock": _clock_discipline(),
            "history": self._history.recent(),
        }


def _clock_discipline() -> str:
    if sys.platform != "linux":
        return "unknown"
    timex = ctypes.create_string_buffer(512)  # with no mode set, the call only reads
    state = ctypes.CDLL(None).adjtimex(timex)
    if state < 0 or state == _TIME_ERROR:
        return "unknown" if state < 0 else "not synchronised"
    return f"synchronised to within {_MAX_ERROR_US.unpack_from(timex)[3] / 1000:.1f} ms"
