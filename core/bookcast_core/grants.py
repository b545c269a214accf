"""What each key or token may do."""

import fnmatch
import hashlib
import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Final

from bookcast_core.credentials import BadFile, is_key, read_toml
from bookcast_core.subscription import check_pattern, fold, suggest

_FIELDS: Final = ("key", "token", "instruments", "follow", "admin")
_TOKEN_HASH: Final = re.compile("sha256:[0-9a-f]{64}")


@dataclass(frozen=True)
class Grant:
    name: str
    instruments: tuple[str, ...] = ()  # folded globs, for sessions
    follow: bool = False  # a trunk, and so every feed of the node, whole
    admin: bool = False

    def allows(self, folded_name: str) -> bool:
        return "*" in self.instruments or self._allowed.match(folded_name) is not None

    @cached_property
    def _allowed(self) -> re.Pattern[str]:
        return re.compile("|".join(map(fnmatch.translate, self.instruments)) or "(?!)")


EVERYTHING: Final = Grant("", ("*",), follow=True, admin=True)  # on a network with no keys


def hash_token(token: str) -> str:
    """A token is 256 random bits, so a fast hash is enough. What a file or a paste adds around it is ignored."""
    return "sha256:" + hashlib.sha256(token.lstrip("\ufeff").strip().encode(errors="replace")).hexdigest()


def load_grants(path: Path) -> dict[str, Grant]:
    """By public key, and by the hash of a token."""
    grants: dict[str, Grant] = {}
    for name, fields in read_toml(path).items():
        where = f"{path}, [{name}]"
        if not isinstance(fields, dict):
            raise BadFile(f"{path}: {name} must be a [section], with a key and its rights")
        for unknown in fields.keys() - _FIELDS:
            raise BadFile(f"{where}: unknown setting {unknown!r}; {suggest(unknown, _FIELDS)}")
        key, token, patterns = fields.get("key"), fields.get("token"), fields.get("instruments", [])
        follow, admin = fields.get("follow", False), fields.get("admin", False)
        if token is not None and not (isinstance(token, str) and _TOKEN_HASH.fullmatch(token)):
            raise BadFile(f"{where}: token must be the hash that `bookcast keys token` writes, never the token itself")
        if not (is_key(key) or (key is None and token)):
            raise BadFile(f"{where}: key must be a public key of 40 characters")
        for what, value in ("key", key), ("token", token):
            if value in grants:
                raise BadFile(f"{where} has the same {what} as [{grants[value].name}]")
        if not (isinstance(follow, bool) and isinstance(admin, bool)):
            raise BadFile(f"{where}: follow and admin must be true or false")
        try:
            folded = {fold(check_pattern(each)) for each in (patterns if isinstance(patterns, list) else [patterns])}
        except ValueError as error:
            raise BadFile(f"{where}: {error}") from None
        grants |= dict.fromkeys(filter(None, (key, token)), Grant(name, tuple(sorted(folded)), follow, admin))
    return grants


def digest(grants: dict[str, Grant]) -> str:
    """Equal on two nodes if their grants are, however the files are laid out."""
    return f"{zlib.crc32(repr(sorted(grants.items())).encode()):08x}"
