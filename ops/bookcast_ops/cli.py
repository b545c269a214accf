"""The `bookcast` command."""

import importlib
import pkgutil
from typing import Any

import click

from bookcast_core import __version__
from bookcast_core.auth.credentials import BadFile
from bookcast_core.transport.listening import ListenError
from bookcast_ops import Failure, commands
from bookcast_ops.runtime import settings

_HELPERS = ("grants-editor", "multicast-options", "options", "recording-options")  # these modules hold no command


class _Commands(click.Group):
    """Loads only the subcommand that is run, and turns its expected failures into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__))
        return sorted(name for name in names if name not in _HELPERS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}").command
        return settings.configurable(command, self.list_commands(ctx))

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BadFile, Failure, ListenError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__, prog_name="bookcast")
def main() -> None:
    """Market data from a venue to thousands of terminals: correct books and a complete tape."""
