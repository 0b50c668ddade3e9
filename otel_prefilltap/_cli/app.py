"""The command group. Each command is `command` in the module of its name, imported only when used."""

import io
import sys
from importlib import import_module

import click

from .._errors import UserError
from .._text import escape_controls
from . import NEEDS


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(NEEDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in NEEDS:
            return None
        command: click.Command = import_module(f".{cmd_name}", __package__).command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except UserError as error:
            click.ClickException(escape_controls(str(error))).show()
            ctx.exit(error.exit_code)


@click.group(
    cls=_LazyGroup,
    commands=[click.Command(name) for name in NEEDS],  # what click suggests for a misspelt one
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
    epilog="Example: prefilltap demo && prefilltap report traces.jsonl",
)
@click.version_option(package_name="otel-prefilltap")
def app() -> None:
    """Find which phase of your LLM calls is slow, for whom, and what to change."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows, or the C locale, cannot take every name
