import fcntl
import os
import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click
import tomlkit
import zmq

from bookcast_core.credentials import Credentials, read_text
from bookcast_core.grants import hash_token, load_grants
from bookcast_core.subscription import check_pattern, fold, suggest
from bookcast_ops import Failure
from bookcast_ops.logs import printable

_NETWORK = "network"
_GRANTS = "grants.toml"
_NAME = re.compile(r"[a-z0-9][a-z0-9._@-]{0,63}")

_folder_option = click.option(
    "--dir",
    "folder",
    type=click.Path(path_type=Path),
    default="keys",
    envvar="BOOKCAST_KEYS_DIR",
    help="The keys' folder.",
)


def _name(ctx: click.Context, param: click.Parameter, value: str) -> str:
    if not _NAME.fullmatch(fold(value)) or fold(value) == _NETWORK:
        raise click.BadParameter(
            f"{value!r} cannot name a key: use up to 64 letters, digits and . _ @ -, such as relay-a"
        )
    return fold(value)


def _patterns(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    try:
        return [check_pattern(value).strip() for value in values]
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _rights(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        _folder_option,
        click.option("--admin", is_flag=True, help="top, check, drain and the like."),
        click.option("--follow", is_flag=True, help="Follow a trunk: every feed of a node, whole."),
        click.option("--allow", "patterns", multiple=True, callback=_patterns, metavar="PATTERN", help="Instruments."),
        click.argument("name", callback=_name),
    ):
        command = option(command)
    return command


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
    with _editing(folder) as grants:
        if _find(grants, name):
            raise Failure(f"{name} is already in {folder / _GRANTS}")
        if as_token:
            grants[name] = {"token": _write_token(path)}
        else:
            network = Credentials.load(folder / f"{_NETWORK}.key")
            public, secret = (key.decode() for key in zmq.curve_keypair())
            _write_key(path, Credentials(public, secret, network.public_key, network.secret_key if node else None))
            grants[name] = {"key": public}
        _add_rights(grants[name], patterns, follow or node, admin)
    click.echo(f"Made {path}. Copy {folder / _GRANTS} to every node.")


@command.command()
@click.argument("name", callback=_name)
@_folder_option
def token(name: str, folder: Path) -> None:
    """Make NAME.token, with the rights that NAME has. Any token that it had is revoked."""
    path = folder / f"{name}.token"
    with _editing(folder) as grants:
        entry = grants[_require(grants, name)]
        path.unlink(missing_ok=True)
        entry["token"] = _write_token(path)
    click.echo(f"Made {path}. Copy {folder / _GRANTS} to every node.")


@command.command()
@_rights
def grant(name: str, patterns: list[str], follow: bool, admin: bool, folder: Path) -> None:
    """Give a key more rights."""
    if not (patterns or follow or admin):
        raise click.UsageError("say what to grant: --allow PATTERN, --follow or --admin")
    with _editing(folder) as grants:
        _add_rights(grants[_require(grants, name)], patterns, follow, admin)
    click.echo(f"Granted. Copy {folder / _GRANTS} to every node.")


@command.command()
@_rights
def revoke(name: str, patterns: list[str], follow: bool, admin: bool, folder: Path) -> None:
    """Take away the rights given, or with none given, the whole key and its token."""
    with _editing(folder) as grants:
        section = _require(grants, name)
        entry = grants[section]
        held = _held_patterns(entry)
        for pattern in patterns:
            if fold(pattern) not in map(fold, held):
                raise Failure(f"{name} has no pattern {pattern!r} to take away; it has {', '.join(held) or 'none'}")
        if patterns:
            entry["instruments"] = [each for each in held if fold(each) not in map(fold, patterns)]
        for right in ["follow"] * follow + ["admin"] * admin:
            entry.pop(right, None)
        if not (patterns or follow or admin):
            del grants[section]
    click.echo(f"Revoked. It takes effect on each node as its {_GRANTS} changes.")


@command.command("list")
@_folder_option
def list_keys(folder: Path) -> None:
    """Show each key's rights."""
    for each in dict.fromkeys(load_grants(folder / _GRANTS).values()):
        rights = ["follow"] * each.follow + ["admin"] * each.admin + list(each.instruments)
        click.echo(printable(f"{each.name:<24}{', '.join(rights) or 'nothing'}"))


def _write_key(path: Path, credentials: Credentials) -> None:
    fields = {name: value for name, value in vars(credentials).items() if value}
    _write_secret(path, "# A Bookcast key. Keep it secret.\n" + tomlkit.dumps(fields))


def _write_token(path: Path) -> str:
    """Returns its hash, which is all that the grants hold."""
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


@contextmanager
def _editing(folder: Path) -> Iterator[Any]:
    """Keeps comments, and replaces the file whole, so that no node reads half of it."""
    path = folder / _GRANTS
    if not path.exists():
        raise Failure(f"there is no {path}: run `bookcast keys init`, or give --dir")
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a revocation must not be lost to another edit
        load_grants(path)
        grants = tomlkit.parse(read_text(path))
        yield grants
        path.with_suffix(".new").write_text(tomlkit.dumps(grants), encoding="utf-8")
        path.with_suffix(".new").replace(path)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    finally:
        os.close(lock)


def _find(grants: Any, name: str) -> str | None:
    return next((section for section in grants if fold(section) == name), None)


def _require(grants: Any, name: str) -> str:
    if section := _find(grants, name):
        return section
    raise Failure(f"no key is named {name!r}; {suggest(name, list(grants))}")


def _held_patterns(entry: Any) -> list[str]:
    held = entry.get("instruments", [])
    return [held] if isinstance(held, str) else list(held)


def _add_rights(entry: Any, patterns: list[str], follow: bool, admin: bool) -> None:
    if patterns:
        entry["instruments"] = list({fold(each): each for each in [*_held_patterns(entry), *patterns]}.values())
    for right in ["follow"] * follow + ["admin"] * admin:
        entry[right] = True
