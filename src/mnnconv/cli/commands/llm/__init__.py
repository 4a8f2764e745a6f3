"""`mnnconv llm`: one module for each subcommand, as in the package above."""

from __future__ import annotations

import importlib

import click

from mnnconv.errors import UsageError, suggestion

SUBCOMMANDS = {
    "export": "Export a Hugging Face folder for MNN's language-model engine.",
    "verify": "Check an exported folder against its source.",
    "chat": "Chat with a folder's model.",
    "bench": "Time a prompt and the decoding after it.",
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in SUBCOMMANDS:
            hint = suggestion(cmd_name, SUBCOMMANDS) or f"; start with one of {', '.join(SUBCOMMANDS)}"
            raise UsageError(f"unknown command 'llm {cmd_name}'{hint}")
        found: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        found.name = cmd_name
        return found

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(SUBCOMMANDS.items()))


command = _Group(
    help="""Export, verify and run language models. Each command has --json.

    \b
      mnnconv llm export SmolLM2-135M-Instruct -o smol
      mnnconv llm chat smol
    """
)
