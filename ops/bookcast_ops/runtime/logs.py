"""Logs, plain or as JSON lines. They record changes of state, so the newest also serve as a node's history."""

import json
import logging
import time
from collections import deque
from datetime import UTC, datetime
from typing import Any, Final

_HISTORY: Final = 40


def printable(text: object) -> str:
    """Names come from feeds and peers, and must not be able to steer a terminal or forge a line."""
    plain = str(text)
    return plain if plain.isprintable() else "".join(each if each.isprintable() else "?" for each in plain)


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {printable(record.message)}"


class _Json(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        return json.dumps(
            {"time": moment, "level": record.levelname.lower(), "logger": record.name, "message": record.message}
        )


class History(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self._entries: deque[tuple[float, str, str]] = deque(maxlen=_HISTORY)

    def emit(self, record: logging.LogRecord) -> None:
        self._entries.appendleft((time.monotonic(), record.levelname.lower(), record.getMessage()[:300]))

    def recent(self) -> list[dict[str, Any]]:
        """Returns the latest log entries, newest first."""
        now = time.monotonic()
        return [
            {"ago_s": round(now - then, 1), "level": level, "message": text}
            for then, level, text in self._entries.copy()
        ]


def set_up(*, as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else _Plain())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
