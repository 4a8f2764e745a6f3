"""What may come next on a command line, for the scripts in `shells/`.

They ask `mnnconv --complete WORDS...` for every program. click's own scripts would run the program being completed,
which may be stock MNN's, and its parser does not know our switches and aliases.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from mnnconv.cli import STOCK_SCRIPTS, parsing
from mnnconv.cli.app import find_command
from mnnconv.cli.commands import COMMANDS
from mnnconv.cli.commands.llm import SUBCOMMANDS
from mnnconv.errors import UsageError

#: The answer that leaves it to the shell's completion of files.
FILES = ":files"


def complete(words: Sequence[str]) -> list[str]:
    """`words` run from the program to the word being typed. Each line is a word, perhaps with a tab and its help."""
    program, *before, typed = _with_values_attached(words)
    if (name := Path(program).stem) in STOCK_SCRIPTS:
        return _in_command(find_command(*STOCK_SCRIPTS[name]), before, typed)
    if before[:1] == ["help"]:
        before = before[1:]
    if not before:
        return _matching(typed, {"--help": "", "--version": ""} if typed.startswith("-") else COMMANDS)
    try:
        command = find_command(before.pop(0))
        if isinstance(command, click.Group):
            if not before:
                return _matching(typed, SUBCOMMANDS)
            command = command.resolve_command(click.Context(command), [before.pop(0)])[1] or command
    except UsageError:
        return []
    return _in_command(command, before, typed)


def _with_values_attached(words: Sequence[str]) -> list[str]:
    """bash makes three words of `--flag=value`."""
    joined: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        if "=" in (previous, word) and word:
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def _in_command(command: click.Command, before: Sequence[str], typed: str) -> list[str]:
    context = click.Context(command, help_option_names=["-h", "--help"])
    options = parsing.options_by_spelling(command, context)
    flag, equals, _ = typed.partition("=")
    if equals and flag in options:
        return _values(options[flag], typed, f"{flag}=")
    previous = options.get(before[-1]) if before else None
    if previous and not (previous.is_flag or isinstance(previous, parsing.Switch)):
        return _values(previous, typed)
    argument = next((x for x in command.params if isinstance(x, click.Argument)), None)
    if argument and not typed.startswith("-"):
        return _values(argument, typed)
    return _matching(typed, {item.value: item.help or "" for item in command.shell_complete(context, typed or "-")})


def _values(parameter: click.Parameter, typed: str, prefix: str = "") -> list[str]:
    kind = parameter.type
    if not isinstance(kind, parsing.Parsed):
        return []
    return [FILES] if kind.names_files else _matching(typed, {prefix + word: "" for word in kind.offers})


def _matching(typed: str, helps: dict[str, str]) -> list[str]:
    """Choices are read in any case, as in `-f ONNX`."""
    return [f"{word}\t{text}".rstrip() for word, text in helps.items() if word.lower().startswith(typed.lower())]
