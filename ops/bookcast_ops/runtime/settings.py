"""Any option can also come from the environment or a TOML file. Flags win, then the environment, then the file."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

import click
from click.core import ParameterSource

from bookcast_core.auth.credentials import BadFile, read_toml
from bookcast_core.protocol.subscription import suggest
from bookcast_core.transport.address import Address
from bookcast_ops.runtime import logs

_SHARED: Final = ("config", "key", "grants", "log-format")  # these may be set once, for every command


def configurable(command: click.Command, sections: Sequence[str]) -> click.Command:
    if isinstance(command, click.Group) or "config" in _by_setting(command):
        return command
    config = click.Option(
        ["--config"],
        type=click.Path(path_type=Path),
        metavar="FILE",
        is_eager=True,
        expose_value=False,
        callback=partial(_use_file, sections),
        help="Settings, in TOML.",
    )
    log_format = click.Option(
        ["--log-format"],
        type=click.Choice(["plain", "json"], case_sensitive=False),
        default="plain",
        expose_value=False,
        callback=lambda ctx, param, value: logs.set_up(as_json=value == "json"),
    )
    command.params += [config, log_format]
    for name, param in _by_setting(command).items():
        param.envvar = [_variable(command.name, name), *([_variable(name)] if name in _SHARED else [])]
    return command


def expected_nodes(ctx: click.Context) -> list[Address]:
    """Returns the settings file's `nodes`, which lists the nodes that should be running."""
    return list(ctx.meta.get("nodes", []))


def reread(ctx: click.Context, name: str) -> Any:
    """Reads a setting from the file again. Returns None if it is absent, or if a flag or variable overrides it."""
    if "config" not in ctx.meta or ctx.get_parameter_source(name) is not ParameterSource.DEFAULT_MAP:
        return None
    return _read(ctx, *ctx.meta["config"]).get(name)


def _variable(*words: str | None) -> str:
    return "_".join(["bookcast", *map(str, words)]).replace("-", "_").upper()


def _spelling(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def _by_setting(command: click.Command) -> dict[str, click.Parameter]:
    return {_spelling(max(param.opts, key=len).lstrip("-")): param for param in command.params}


def _use_file(sections: Sequence[str], ctx: click.Context, param: click.Parameter, path: Path | None) -> None:
    name = str(ctx.command.name)
    known = [_variable(name, setting) for setting in _by_setting(ctx.command)]
    others = tuple(_variable(section, "") for section in sections if section.startswith(f"{name}-"))
    for variable in os.environ:
        if variable.startswith(_variable(name, "")) and variable not in known and not variable.startswith(others):
            raise BadFile(f"unknown setting {variable} in the environment; {suggest(variable, known)}")
    if path:
        ctx.meta["config"] = path, sections
        ctx.default_map = _read(ctx, path, sections)


def _read(ctx: click.Context, path: Path, sections: Sequence[str]) -> dict[str, Any]:
    params = _by_setting(ctx.command)
    given: dict[str, object] = {}
    own: dict[str, object] = {}
    for name, value in read_toml(path).items():
        setting, known = _spelling(name), sections if isinstance(value, dict) else [*_SHARED[1:], "nodes"]
        if setting not in known and isinstance(value, dict):
            raise BadFile(f"{path}: unknown section [{name}]; {suggest(setting, known)}")
        if setting not in known:
            remedy = f"put it under [{ctx.command.name}]" if setting in params else suggest(setting, known)
            raise BadFile(f"{path}: unknown setting {name!r} outside any section; {remedy}")
        if setting == "nodes":
            ctx.meta["nodes"] = _addresses(path, value)
        elif isinstance(value, dict):
            own |= value if setting == ctx.command.name else {}
        elif setting in params:
            given[setting] = value
    for name, value in own.items():
        if _spelling(name) not in params:
            raise BadFile(f"{path}, [{ctx.command.name}]: unknown setting {name!r}; {suggest(name, [*params])}")
        given[_spelling(name)] = value
    return {str(params[name].name): _checked(ctx, params[name], path, name, value) for name, value in given.items()}


def _addresses(path: Path, value: object) -> list[Address]:
    try:
        return [Address.parse(str(each)) for each in (value if isinstance(value, list) else [value])]
    except ValueError as error:
        raise BadFile(f"{path}: bad value for nodes: {error}") from None


def _checked(ctx: click.Context, param: click.Parameter, path: Path, name: str, value: object) -> Any:
    """Converts the value from text, as for a flag, so that an integer setting refuses 1.5 in the file too."""
    several = param.multiple or param.nargs != 1
    values = value if isinstance(value, list) else [value]
    if (isinstance(value, list) and not several) or any(isinstance(each, list | dict) for each in values):
        raise BadFile(f"{path}: {name} takes {'a list of values' if several else 'one value'}")
    texts = [str(each) for each in values]
    if isinstance(param.type, click.Path):
        texts = [str(path.parent / Path(text).expanduser()) for text in texts]
    try:
        converted = [param.type(text, param, ctx) for text in texts]
    except click.BadParameter as error:
        raise BadFile(f"{path}: bad value for {name}: {error.message}") from None
    return texts if several else converted[0] if isinstance(converted[0], bool) else texts[0]
