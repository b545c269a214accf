"""The grants that stand after their file has changed. A mistake in it never blocks a revocation or widens a right."""

import re
from collections import defaultdict
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Final

from bookcast_core.auth.credentials import BadFile
from bookcast_core.auth.grants import NO_KEYS, Entry, Grant, parse_grants
from bookcast_core.protocol.globs import Glob
from bookcast_core.protocol.subscription import canonical

_SETTING: Final = re.compile(r"^[^\w\n]*+(\w{1,20})\b[^\w\n]*+(\w{0,20})", re.MULTILINE)
_QUOTED: Final = re.compile(r"""["']([^"'\n]*)["']?""")


def regrant(path: Path, old: dict[str, Grant], old_text: str, text: str) -> tuple[dict[str, Grant], list[str]]:
    """The new grants, and what is wrong with the file. Raises `BadFile` if the whole file looks like an accident."""
    if _is_cut_short(old_text, text):
        raise BadFile(f"{path} has been cut short in the middle of a line")
    found = parse_grants(path, text)
    new: dict[str, Grant] = {}
    broken: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in found.entries:
        owners = sorted({old[secret].name for secret in entry.secrets if secret in old})
        if entry.grant and len(owners) > 1:  # a header was deleted or commented out, and its settings were not
            found.problems.append(f"{path}, [{entry.name}] mixes the key and token of [{owners[0]}] and [{owners[1]}]")
        elif entry.grant:
            if found.is_toml:
                new |= dict.fromkeys(entry.secrets, entry.grant)
            else:
                new |= {secret: _least(old[secret], entry.grant) for secret in entry.secrets if secret in old}
            continue
        broken[canonical(entry.name)].append(entry)
    for secret, grant in old.items():
        for entry in broken.get(canonical(grant.name), ()):
            if secret in entry.text:
                new[secret] = _least(new.get(secret, grant), _still_claimed(entry))
    if old and not (new or found.sound() or NO_KEYS.strip() in text):
        raise BadFile("; ".join([f"{path} has no key in it", *found.problems[:1]]))
    return new, found.problems


def covers(wide: str, narrow: str) -> bool:
    """Whether one canonical pattern surely selects all that another does."""
    if wide == narrow:
        return True
    literals = Glob(narrow).literals
    if len(literals) == 1:
        return Glob(wide).selects(narrow)
    # Only a star can stand for a wildcard, and it matches a character that no pattern holds.
    return "?" not in wide and "[" not in wide and Glob(wide).selects("\ud800".join(literals))


def _is_cut_short(old_text: str, text: str) -> bool:
    """A cut at the end of a line is not told from deleting the last lines, and so it counts as an edit."""
    kept = text.rstrip("\0")  # a crash can leave zeros where the rest was
    if not old_text.startswith(kept) or len(kept) == len(old_text):
        return False
    last_line, its_rest = kept.rpartition("\n")[2], old_text[len(kept) :].partition("\n")[0]
    return kept != text or bool(last_line.strip() and its_rest.strip())


def _least(one: Grant, other: Grant) -> Grant:
    patterns = _covered(one.instruments, other.instruments)
    patterns |= _covered(set(other.instruments) - _covered(other.instruments, patterns), one.instruments)
    return Grant(one.name, tuple(sorted(patterns)), one.follow and other.follow, one.admin and other.admin)


def _covered(patterns: Collection[str], by: Collection[str]) -> set[str]:
    same = set(patterns) & set(by)
    return same | {each for each in patterns if each not in same and any(covers(wide, each) for wide in by)}


def _still_claimed(entry: Entry) -> Grant:
    """The most that a broken entry can mean, allowing for slips of spelling and punctuation."""
    settings = _SETTING.findall(entry.text.lower())

    def is_true(name: str) -> bool:
        values = [value for setting, value in settings if get_close_matches(setting, [name])]
        return bool(values) and all(get_close_matches(value, ["true"]) for value in values)

    lines = (line for line in entry.text.split("\n") if not line.lstrip().startswith(("key", "token")))
    quoted = {canonical(each) for line in lines for each in _QUOTED.findall(line)}
    unclosed = {each.rstrip("], ") for each in quoted if "[" not in each}
    return Grant(entry.name, tuple((quoted | unclosed) - {""}), is_true("follow"), is_true("admin"))
