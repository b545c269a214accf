"""What each key or token may do, and the file that says so. One bad entry leaves the others readable."""

import hashlib
import json
import re
import tomllib
import zlib
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, Final, NamedTuple

from bookcast_core.auth.credentials import BadFile, is_key, parse_toml, read_text
from bookcast_core.protocol.patterns import PatternIndex
from bookcast_core.protocol.subscription import canonical, check_pattern, suggest

# A file with no key is taken for an accident unless it has this line. As a comment, it suits every version.
NO_KEYS: Final = "# Every key has been revoked on purpose.\n"

_FIELDS: Final = ("key", "token", "instruments", "follow", "admin")
_TOKEN_HASH: Final = re.compile("sha256:[0-9a-f]{64}")
_HEADER: Final = re.compile(r"^[ \t]*+(?:\[|[\w.@-]++\])", re.MULTILINE)  # It allows one missing bracket.
_BEFORE_COMMENT: Final = re.compile(r"""^(?:[^#"'\n]|"(?:\\.|[^"\\\n])*+"?|'[^'\n]*+'?)*+""", re.MULTILINE)
_UNDECODED: Final = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Grant:
    name: str
    instruments: tuple[str, ...] = ()  # The canonical globs that its sessions may subscribe to.
    follow: bool = False  # It may follow the trunk, which carries every feed of the node in full.
    admin: bool = False

    def allows(self, canonical_name: str) -> bool:
        return "*" in self.instruments or self._allowed.selects(canonical_name)

    @cached_property
    def _allowed(self) -> PatternIndex[None]:
        return PatternIndex((pattern, None) for pattern in self.instruments)


EVERYTHING: Final = Grant("", ("*",), follow=True, admin=True)  # Every peer has this if there are no keys.


class Entry(NamedTuple):
    name: str
    text: str  # its settings, without comments
    grant: Grant | None = None  # None if it is broken
    secrets: tuple[str, ...] = ()  # its public key and its token's hash


@dataclass
class GrantsFile:
    entries: list[Entry] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    is_toml: bool = True  # If not, each section was read alone, and a line may be under the wrong one.

    def sound(self) -> dict[str, Grant]:
        """The grants that have no problem, each under its public key and its token's hash."""
        return {secret: entry.grant for entry in self.entries if entry.grant for secret in entry.secrets}


def hash_token(token: str) -> str:
    """A token is 256 random bits, so a fast hash is enough. What a file or a paste adds around it is ignored."""
    return "sha256:" + hashlib.sha256(token.lstrip("\ufeff").strip().encode(errors="replace")).hexdigest()


def load_grants(path: Path) -> dict[str, Grant]:
    """Raises `BadFile` at any problem, because a node that is starting has no earlier grants to fall back on."""
    found = parse_grants(path, grants_text(path))
    if found.problems:
        raise BadFile(found.problems[0])
    return found.sound()


def grants_text(path: Path) -> str:
    """One stray byte must not hide a revocation, so it is left for `parse_grants` to report."""
    return read_text(path, errors="surrogateescape")


def parse_grants(path: Path, text: str) -> GrantsFile:
    found = GrantsFile()
    try:
        if _UNDECODED.search(text):
            raise BadFile(f"{path} is not UTF-8 text: save it as UTF-8")
        _add_entries(found, path, parse_toml(path, text))
    except BadFile as error:
        found.problems.append(str(error))
        found.is_toml = False
        for name, section in sections(_UNDECODED.sub("\ufffd", text)):
            try:
                _add_entries(found, path, tomllib.loads(section))
            except (ValueError, RecursionError):
                found.problems.append(f"{path}, [{name:.64}]: it cannot be read")
                found.entries.append(Entry(name, "\n".join(_BEFORE_COMMENT.findall(section))))
    _break_duplicates(found, path)
    return found


def sections(text: str) -> list[tuple[str, str]]:
    """Cuts text that may not be TOML before each header, and gives each piece with its name."""
    starts = [0, *(match.start() for match in _HEADER.finditer(text)), len(text)]
    pieces = [text[start:end] for start, end in pairwise(starts)]
    names = [re.split(r"[]#\n]", piece, maxsplit=1)[0].strip(" \t[\"'") for piece in pieces[1:]]
    return list(zip(["", *names], pieces))


def digest(grants: dict[str, Grant]) -> str:
    """Equal on two nodes if their grants are, however the files are laid out."""
    return f"{zlib.crc32(repr(sorted(grants.items())).encode()):08x}"


def _add_entries(found: GrantsFile, path: Path, tables: dict[str, Any]) -> None:
    for name, fields in tables.items():
        if not isinstance(fields, dict):
            found.problems.append(f"{path}: {name} must be a [section], with a key and its rights")
            continue
        lines = (f"{key} = {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in fields.items())
        secrets = tuple(value for value in (fields.get("key"), fields.get("token")) if isinstance(value, str))
        entry = Entry(name, "\n".join(lines), None, secrets)
        try:
            entry = entry._replace(grant=_grant(name, fields))
        except ValueError as error:
            found.problems.append(f"{path}, [{name}]: {error}")
        found.entries.append(entry)


def _grant(name: str, fields: dict[str, Any]) -> Grant:
    for unknown in sorted(fields.keys() - _FIELDS):
        raise ValueError(f"unknown setting {unknown!r}; {suggest(unknown, _FIELDS)}")
    key, token, patterns = fields.get("key"), fields.get("token"), fields.get("instruments", [])
    follow, admin = fields.get("follow", False), fields.get("admin", False)
    if token is not None and not (isinstance(token, str) and _TOKEN_HASH.fullmatch(token)):
        raise ValueError("token must be the hash that `bookcast keys token` writes, never the token itself")
    if not (is_key(key) or (key is None and token)):
        raise ValueError("key must be a public key of 40 characters")
    if not (isinstance(follow, bool) and isinstance(admin, bool)):
        raise ValueError("follow and admin must be true or false")
    folded = {canonical(check_pattern(each)) for each in (patterns if isinstance(patterns, list) else [patterns])}
    return Grant(name, tuple(sorted(folded)), follow, admin)


def _break_duplicates(found: GrantsFile, path: Path) -> None:
    holders: defaultdict[str, list[int]] = defaultdict(list)
    for index, entry in enumerate(found.entries):
        for secret in set(entry.secrets):
            holders[secret].append(index)
    for secret, indexes in holders.items():
        if len(indexes) > 1:
            first, second = (found.entries[index].name for index in indexes[:2])
            found.problems.append(
                f"{path}, [{second}] has the same {'key' if is_key(secret) else 'token'} as [{first}]"
            )
            for index in indexes:
                found.entries[index] = found.entries[index]._replace(grant=None)
