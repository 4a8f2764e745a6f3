"""Make a command of a function and the class of its options."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from mnnconv.cli import parsing
from mnnconv.cli.terminal import Terminal
from mnnconv.pipeline.options.base import Option, Options
from mnnconv.pipeline.options.kinds import File, Flag, NewFile, Switch
from mnnconv.pipeline.outputs import JUNIT, PAGE, ClobberError, FileUse, Kind, Output, protect

#: The heading of options that the help leaves out.
HIDDEN = "hidden"


class ResultFile(NewFile[Path | None]):
    """A file that the command itself writes, beside those of its job."""

    def __init__(self, flags: str, help: str, kind: Kind, **details: Any) -> None:
        super().__init__(flags, help, **details)
        self.kind = kind


class CommandOptions(Options, section="Output"):
    """The options of every command."""

    json: Flag = Flag("--json", "Print the result as JSON.")
    quiet: Flag = Flag("-q --quiet", "Print no progress and no notes.")
    debug: Switch = Switch("--debug", "Print each step, what the frameworks say, and the traceback of an error.")

    def files(self) -> FileUse:
        """The files that the flags name, apart from those that a job writes."""
        writes = [
            Output(path, option.kind, self.spelling(key))
            for key, path in self.stated.items()
            if isinstance(option := self.declared[key], ResultFile)
        ]
        return FileUse(tuple(filter(os.path.exists, self.files_read())), tuple(writes))


class JunitOptions(CommandOptions, section="Output"):
    junit: ResultFile = ResultFile("--junit", "Write the checks as JUnit XML.", JUNIT)


class ModelArgument(Options):
    model: File[Path] = File("MODEL.mnn", required=True)


def html_option(contents: str) -> ResultFile:
    return ResultFile("--html", f"Write a report as one HTML page, {contents}.", PAGE, section="Output")


Group = TypeVar("Group", bound=CommandOptions)


def takes(
    group: type[Group], **attributes: Any
) -> Callable[[Callable[[Group, Terminal], int | None]], parsing.Command]:
    """The function returns its exit code, and its docstring is the help. `attributes` are those of `Command`."""

    def decorate(action: Callable[[Group, Terminal], int | None]) -> parsing.Command:
        @click.pass_context
        def callback(context: click.Context, /, **values: Any) -> int | None:
            options, terminal = group.of(_stated(group, context, values), from_flags=True), context.obj
            protect(options.files())
            terminal.json, terminal.quiet, terminal.junit = options.json, options.quiet, options.stated.get("junit")
            if options.debug:
                terminal.debug = True
                terminal.trace("mnnconv")
            try:
                return action(options, terminal)
            except ClobberError:
                terminal.junit = None  # it may be the file that must not be written
                raise

        parameters = [_parameter(option) for option in group.declared.values() if option.flags]
        return parsing.Command(None, callback=callback, params=parameters, help=action.__doc__, **attributes)

    return decorate


def _parameter(option: Option) -> click.Parameter:
    kind = parsing.Parsed(option.parse, option.offers, names_files=option.names_files)
    if not option.flags[0].startswith("-"):
        count = -1 if option.repeats else 1
        return click.Argument([option.key], type=kind, metavar=option.flags[0], required=option.required, nargs=count)
    names = [*option.flags, option.key]
    shown: dict[str, Any] = {"help": option.help, "section": option.section, "hidden": option.section == HIDDEN}
    if isinstance(option, Flag):
        return parsing.Option(names, aliases=option.aliases, is_flag=True, **shown)
    if isinstance(option, Switch):
        return parsing.Switch(names, aliases=option.aliases, **shown)
    return parsing.Option(
        names,
        aliases=option.aliases,
        type=kind,
        metavar=option.metavar,
        multiple=option.repeats,
        required=option.required,
        **shown,
    )


def _stated(group: type[Options], context: click.Context, values: Mapping[str, Any]) -> dict[str, Any]:
    stated = {}
    for key, value in values.items():
        option = group.declared[key]
        if value is None or context.get_parameter_source(key) is not click.core.ParameterSource.COMMANDLINE:
            continue
        if isinstance(option, Flag):
            stated[key] = not option.default
        else:
            stated[key] = option.combine(value) if option.repeats else value
    return stated
