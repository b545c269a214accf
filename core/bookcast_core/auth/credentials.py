"""A key file: all that a client or a node needs to join a secured network."""

import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

PUBLIC_KEY_CHARACTERS: Final = 40

_Z85_KEY: Final = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")


class BadFile(ValueError):
    """A file that users write or copy cannot be used. The message names it, and never quotes a secret."""


def read_text(path: Path, errors: str = "strict") -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise BadFile(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(path, read_text(path))


def parse_toml(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path} is not valid TOML: {error}") from None


def is_key(value: object) -> bool:
    return isinstance(value, str) and _Z85_KEY.fullmatch(value) is not None


@dataclass(frozen=True)
class Credentials:
    public_key: str
    secret_key: str = field(repr=False)
    network_public_key: str
    network_secret_key: str | None = field(default=None, repr=False)  # Only a node's file has this.

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Credentials":
        fields = read_toml(Path(path).expanduser())
        names = ["public_key", "secret_key", "network_public_key"]
        names += ["network_secret_key"] if "network_secret_key" in fields else []
        for name in names:
            if not is_key(fields.get(name)):
                raise BadFile(f"{path} is not a key file from `bookcast keys new`: its {name} is missing or damaged")
        return cls(*(fields[name] for name in names))
