"""Writes a capture from a thread of its own, so that the disk never holds up the books."""

import gzip
import logging
import os
import secrets
import threading
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Final

import msgspec

from bookcast_handler.files.capture import CaptureError, Entry, Header

QUEUE_BYTES: Final = 64 << 20

_ENTRY_BYTES: Final = 200
_MEMBER_BYTES: Final = 256 << 10  # encoding holds the interpreter's lock, so it is done in small pieces
_PAUSE_SECONDS: Final = 0.25

log = logging.getLogger("bookcast.handler")


class CaptureWriter:
    """Each write is a whole gzip member, so a kill or a full disk costs only what was not yet written."""

    def __init__(self, folder: Path, header: Header, queue_bytes: int = QUEUE_BYTES) -> None:
        self.path = folder / f"{header.venue}-{datetime.now(UTC):%Y%m%dT%H%M%S}-{secrets.token_hex(2)}.jsonl.gz"
        self.dropped = 0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("xb", buffering=0)
            self._append(gzip.compress(msgspec.json.encode(header) + b"\n"))
        except OSError as error:
            raise CaptureError(f"cannot record to {folder}: {error.strerror}") from None
        self._queue: deque[tuple[Entry, int]] = deque()
        self._queue_bytes = queue_bytes
        self._bytes_in = self._bytes_out = 0  # each is changed by one thread only
        self._failure: str | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="bookcast-record", daemon=True)
        self._thread.start()
        log.info("recording to %s", self.path)

    def has_room(self) -> bool:
        return self._bytes_in - self._bytes_out < self._queue_bytes

    def write(self, entry: Entry) -> None:
        size = _ENTRY_BYTES + (len(entry.data) if isinstance(entry.data, str) else 0)
        self._bytes_in += size
        self._queue.append((entry, size))

    def alerts(self) -> list[str]:
        alerts = [f"cannot write {self.path}: {self._failure}"] if self._failure else []
        if self.dropped:
            alerts.append(f"the disk did not keep up, so {self.path} has a hole")
        return alerts

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        self._file.close()

    def _run(self) -> None:
        encoder, queue = msgspec.json.Encoder(), self._queue
        while queue or not self._closing.is_set():
            if self._bytes_in - self._bytes_out < min(_MEMBER_BYTES, self._queue_bytes):
                self._closing.wait(_PAUSE_SECONDS)
            entries, size = [], 0
            while queue and size < _MEMBER_BYTES:
                entry, entry_size = queue.popleft()
                entries.append(entry)
                size += entry_size
            if entries and not self._persist(gzip.compress(encoder.encode_lines(entries), 1)):
                log.error("the end of %s is lost: %s", self.path, self._failure)
                return
            self._bytes_out += size

    def _persist(self, member: bytes) -> bool:
        """Retries until the member is written. Returns False if the handler stops first."""
        while True:
            try:
                self._append(member)
            except OSError as error:
                if not self._failure:
                    log.warning("alert: cannot write %s: %s; trying again", self.path, error.strerror)
                self._failure = error.strerror or str(error)
                if self._closing.wait(_PAUSE_SECONDS):
                    return False
            else:
                self._failure = None
                return True

    def _append(self, member: bytes) -> None:
        start, rest = self._file.tell(), memoryview(member)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError:
            self._file.seek(start)
            self._file.truncate()
            raise
