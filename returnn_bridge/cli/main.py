"""The command and its subcommands, each of which is the ``command`` of a module here."""

from __future__ import annotations

import importlib
from typing import Any

import click

from returnn_bridge import __version__
from returnn_bridge.core.errors import Error

COMMANDS = ("tokenize",)


class _Commands(click.Group):
    """Imports a subcommand when it is named, so that none waits for another's libraries."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__package__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Error as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="returnn-bridge")
def main() -> None:
    """Prepare training data for returnn_bridge."""
