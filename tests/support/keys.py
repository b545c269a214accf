"""A secured network's key files."""

from click.testing import CliRunner

from bookcast_ops.commands.keys import command as keys_command


class Keys:
    def __init__(self, folder):
        self.folder = folder
        self("init")

    def __call__(self, *arguments):
        result = CliRunner().invoke(keys_command, [*arguments, "--dir", str(self.folder)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    def new(self, name, *rights):
        self("new", name, *rights)
        return self.folder / f"{name}.key"

    def node(self, name):
        return "--key", self.new(name, "--node"), "--grants", self.folder / "grants.toml"
