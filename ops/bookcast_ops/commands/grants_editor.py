"""Edits the grants file in place. It keeps comments, and can revoke while another part of the file is broken."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from bookcast_core.auth.credentials import BadFile
from bookcast_core.auth.grants import NO_KEYS, grants_text, parse_grants, sections
from bookcast_core.protocol.subscription import canonical, suggest
from bookcast_ops import Failure


class GrantsEditor:
    def __init__(self, path: Path) -> None:
        text = grants_text(path)
        self._path = path
        self._found = parse_grants(path, text)
        text = text.replace(NO_KEYS, "")
        pieces = [("", text)] if self._found.is_toml else sections(text)
        self._parts = [(canonical(name), _parse(piece)) for name, piece in pieces]  # a document, or unreadable text

    def require_sound(self) -> None:
        """Call this before an edit that adds a right, which is refused while the file has a mistake."""
        if self._found.problems:
            raise BadFile(self._found.problems[0])

    def add(self, name: str, fields: dict[str, str]) -> Any:
        if any(canonical(entry.name) == name for entry in self._found.entries):
            raise Failure(f"{name} is already in {self._path}")
        document = self._parts[-1][1]
        document[name] = fields
        return document[name]

    def entries(self, name: str) -> list[Any]:
        """Every entry of this name: a file that was edited by hand may have several."""
        self._require(name)
        if any(section == name and isinstance(part, str) for section, part in self._parts):
            raise Failure(f"{self._path}, [{name}] cannot be read: mend it, or revoke the whole key")
        return [document[section] for document, section in self._tables() if canonical(section) == name]

    def remove(self, name: str) -> None:
        self._require(name)
        self._parts = [(section, part) for section, part in self._parts if section != name or not isinstance(part, str)]
        for document, section in self._tables():
            if canonical(section) == name:
                del document[section]
        self.remove_copies(name, "key", "token")

    def remove_copies(self, name: str, *settings: str) -> None:
        """Takes a key or token out of every entry, as a copy under another name would keep it alive."""
        text = "\n".join(entry.text for entry in self._found.entries if canonical(entry.name) == name)
        for document, section in self._tables():
            for setting in settings:
                if isinstance(value := document[section].get(setting), str) and f'"{value}"' in text:
                    del document[section][setting]

    def text(self) -> str:
        text = "".join(part if isinstance(part, str) else tomlkit.dumps(part) for _, part in self._parts)
        return text if parse_grants(self._path, text).sound() else NO_KEYS + text

    def _require(self, name: str) -> None:
        names = [entry.name for entry in self._found.entries]
        if name not in map(canonical, names):
            raise Failure(f"no key is named {name!r}; {suggest(name, names)}")

    def _tables(self) -> list[tuple[Any, str]]:
        documents = (part for _, part in self._parts if not isinstance(part, str))
        return [(each, section) for each in documents for section in each if isinstance(each[section], dict)]


@contextmanager
def editing(path: Path) -> Iterator[GrantsEditor]:
    """Yields an editor, and then replaces the file atomically, so that no node reads half of it."""
    if not path.exists():
        raise Failure(f"there is no {path}: run `bookcast keys init`, or give --dir")
    lock = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a revocation must not be lost to another edit
        editor = GrantsEditor(path)
        yield editor
        real = path.resolve()  # nodes may read the file that a link points to
        with real.with_suffix(".new").open("w", encoding="utf-8", errors="surrogateescape") as file:
            file.write(editor.text())
            file.flush()
            os.fsync(file)
        real.with_suffix(".new").replace(real)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    finally:
        os.close(lock)


def _parse(text: str) -> Any:
    try:
        return tomlkit.parse(text)
    except (TOMLKitError, ValueError, RecursionError):
        return text
