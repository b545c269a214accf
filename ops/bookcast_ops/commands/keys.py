import os
import re
import secrets
from pathlib import Path
from typing import Any

import click
import tomlkit
import zmq

from bookcast_core.auth.credentials import Credentials, is_key
from bookcast_core.auth.grants import Entry, grants_text, hash_token, parse_grants
from bookcast_core.auth.reloading import covers
from bookcast_core.protocol.subscription import canonical, check_pattern
from bookcast_ops import Failure
from bookcast_ops.commands.grants_editor import editing
from bookcast_ops.commands.options import FILE, stacked
from bookcast_ops.runtime.logs import printable

_NETWORK = "network"
_GRANTS = "grants.toml"
_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")

_folder_option = click.option(
    "--dir", "folder", type=FILE, default="keys", envvar="BOOKCAST_KEYS_DIR", help="The keys' folder."
)


def _name(ctx: click.Context, param: click.Parameter, value: str) -> str:
    if not _NAME.fullmatch(canonical(value)) or canonical(value) == _NETWORK:
        raise click.BadParameter(
            f"{value!r} cannot name a key: use up to 64 letters, digits and . _ @ -, such as relay-a"
        )
    return canonical(value)


def _patterns(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    try:
        return [check_pattern(value).strip() for value in values]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


_rights = stacked(
    click.argument("name", callback=_name),
    click.option("--allow", "patterns", multiple=True, callback=_patterns, metavar="PATTERN", help="Instruments."),
    click.option("--follow", is_flag=True, help="Follow a trunk: every instrument, whatever --allow says."),
    click.option("--admin", is_flag=True, help="top, check, drain and the like."),
    _folder_option,
)


@click.group("keys")
def command() -> None:
    """Make keys and tokens, and grant and revoke their rights."""


@command.command()
@_folder_option
def init(folder: Path) -> None:
    """Start a network: its own key, and an empty grants file."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    _write_key(folder / f"{_NETWORK}.key", Credentials(public, secret, public, secret))
    (folder / _GRANTS).touch()
    click.echo(f"Made {folder / _NETWORK}.key, which stays here, and {folder / _GRANTS}, which every node reads.")


@command.command()
@click.option("--node", is_flag=True, help="For a handler, relay or gateway. It follows, and has the network's secret.")
@click.option("--token", "as_token", is_flag=True, help="Make NAME.token instead, for a client of a gateway.")
@_rights
def new(name: str, patterns: list[str], follow: bool, admin: bool, folder: Path, node: bool, as_token: bool) -> None:
    """Make NAME.key: the one file that a client, an operator or a node needs."""
    if not (patterns or follow or admin or node):
        raise click.UsageError("say what the key is for: --allow PATTERN, --follow, --admin or --node")
    if as_token and (node or follow):
        raise click.UsageError("a token opens only a gateway's sessions and its tree: --node and --follow need a key")
    path = folder / f"{name}.{'token' if as_token else 'key'}"
    with editing(folder / _GRANTS) as grants:
        grants.require_sound()
        entry = grants.add(name, {"token" if as_token else "key": ""})
        _add_rights(name, entry, patterns, follow or node, admin)  # first, so that a refusal leaves no file behind
        if as_token:
            entry["token"] = _write_token(path)
        else:
            network = Credentials.load(folder / f"{_NETWORK}.key")
            public, secret = (key.decode() for key in zmq.curve_keypair())
            _write_key(path, Credentials(public, secret, network.public_key, network.secret_key if node else None))
            entry["key"] = public
    click.echo(f"Made {path}. Copy {folder / _GRANTS} to every node.")


@command.command()
@click.argument("name", callback=_name)
@_folder_option
def token(name: str, folder: Path) -> None:
    """Make NAME.token, with the rights that NAME has. Any token that it had is revoked."""
    path = folder / f"{name}.token"
    with editing(folder / _GRANTS) as grants:
        entry = grants.entries(name)[0]
        grants.remove_copies(name, "token")
        path.unlink(missing_ok=True)
        entry["token"] = _write_token(path)
    click.echo(f"Made {path}. Copy {folder / _GRANTS} to every node.")


@command.command()
@_rights
def grant(name: str, patterns: list[str], follow: bool, admin: bool, folder: Path) -> None:
    """Give a key more rights."""
    if not (patterns or follow or admin):
        raise click.UsageError("say what to grant: --allow PATTERN, --follow or --admin")
    with editing(folder / _GRANTS) as grants:
        grants.require_sound()
        _add_rights(name, grants.entries(name)[0], patterns, follow, admin)
    click.echo(f"Granted. Copy {folder / _GRANTS} to every node.")


@command.command()
@_rights
def revoke(name: str, patterns: list[str], follow: bool, admin: bool, folder: Path) -> None:
    """Take away the rights given, or with none given, the whole key and its token."""
    with editing(folder / _GRANTS) as grants:
        if patterns or follow or admin:
            _take_rights(name, grants.entries(name), patterns, follow, admin)
        else:
            grants.remove(name)
    click.echo(f"Revoked. It takes effect on each node as its {_GRANTS} changes.")


@command.command("list")
@_folder_option
def list_keys(folder: Path) -> None:
    """Show how far each name's key and token reach. Exits 1 if the file has a mistake.

    follow reads every instrument. admin sees the names and health of all instruments, nodes and sessions, and can drain
    a node or change its symbols, but reads no price. Patterns ignore case. A token never follows.
    """
    path = folder / _GRANTS
    found = parse_grants(path, grants_text(path))
    for entry in found.entries:
        click.echo(printable(f"{entry.name:<23} {_reach(entry)}"))
    if found.problems:
        raise Failure(printable("; ".join(found.problems)))
    if not found.entries:
        click.echo(f"{path} lists no key. Unless `keys revoke` emptied it, running nodes keep what they had.", err=True)


def _reach(entry: Entry) -> str:
    if entry.grant is None:
        return "broken: running nodes let it keep up to what it had"
    patterns = [repr(each) if re.search(r"[\s,]|^\w+$", each) else each for each in entry.grant.instruments]
    follows = entry.grant.follow and any(map(is_key, entry.secrets))
    if follows and patterns and "*" not in patterns:
        patterns = ["* (its patterns do not limit a follower)"]
    return ", ".join(["follow (every instrument)"] * follows + ["admin"] * entry.grant.admin + patterns) or "nothing"


def _write_key(path: Path, credentials: Credentials) -> None:
    fields = {name: value for name, value in vars(credentials).items() if value}
    _write_secret(path, "# A Bookcast key. Keep it secret.\n" + tomlkit.dumps(fields))


def _write_token(path: Path) -> str:
    """Writes a new token and returns its hash, which is all that the grants file holds."""
    secret = f"bookcast_{secrets.token_hex(32)}"
    _write_secret(path, f"{secret}\n")
    return hash_token(secret)


def _write_secret(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
    except OSError as error:
        raise Failure(f"cannot create {path}: {error.strerror}") from None


def _held_patterns(entry: Any) -> list[str]:
    held = entry.get("instruments", [])
    return [each for each in (held if isinstance(held, list) else [held]) if isinstance(each, str)]


def _add_rights(name: str, entry: Any, patterns: list[str], follow: bool, admin: bool) -> None:
    held = {canonical(each): each for each in [*_held_patterns(entry), *patterns]}
    if follow and "key" not in entry:
        raise Failure(f"{name} has only a token, and following needs a key")
    if (follow or (patterns and entry.get("follow"))) and held and "*" not in held:
        raise Failure(
            f"{name} cannot both follow and be limited to {', '.join(held.values())}: a follower or a node reads every"
            " instrument. Make one key for each use, or allow '*'"
        )
    if patterns:
        entry["instruments"] = list(held.values())
    for right in ["follow"] * follow + ["admin"] * admin:
        entry[right] = True


def _take_rights(name: str, entries: list[Any], patterns: list[str], follow: bool, admin: bool) -> None:
    held, taken = [each for entry in entries for each in _held_patterns(entry)], set(map(canonical, patterns))
    for pattern in patterns:
        if canonical(pattern) not in map(canonical, held):
            raise Failure(f"{name} has no pattern {pattern!r} to take away; it has {', '.join(held) or 'none'}")
    for entry in entries:
        if patterns:
            entry["instruments"] = [each for each in _held_patterns(entry) if canonical(each) not in taken]
        for right in ["follow"] * follow + ["admin"] * admin:
            entry.pop(right, None)
    wider = [
        each for each in held if canonical(each) not in taken and any(covers(canonical(each), lost) for lost in taken)
    ]
    wider += ["follow"] * any(patterns and entry.get("follow") for entry in entries)
    if wider:
        click.echo(printable(f"warning: {name} can still read that, through {', '.join(wider)}"), err=True)
