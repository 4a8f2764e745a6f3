"""What click lacks for stock's command lines: switches that may take a value, and help in sections."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

from mnnconv.errors import UsageError

if TYPE_CHECKING:
    from click.types import OptionHelpExtra

_TRUE = ("1", "true", "t", "yes", "on")
_FALSE = ("0", "false", "f", "no", "off")
# How similar an unknown word is to a flag: enough to be taken as a misspelling of it, and enough for a suggestion.
_NEAR_CERTAIN, _WORTH_SUGGESTING = 0.8, 0.6


class Option(click.Option):
    """An option that the help lists under `section`. Spellings among `aliases` work, but are not listed."""

    def __init__(self, *args: Any, section: str = "Options", aliases: tuple[str, ...] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.section = section
        self.aliases = aliases

    def get_help_extra(self, ctx: click.Context) -> OptionHelpExtra:
        return {}  # the help says in words what click would add in brackets


class Switch(Option):
    """`--flag` alone is true; `--flag=0`, `--flag False` and `--fp16 FP16` mean what they say."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, type=click.BOOL, metavar="", **kwargs)

    def meaning(self, word: str) -> bool | None:
        """Whether `word` turns the switch on or off; None if it does neither, as a file's name does not."""
        word = word.lower()
        if word in (*_TRUE, self.opts[0].lstrip("-").lower()):
            return True
        return False if word in _FALSE else None


class Parsed(click.ParamType):
    """A value that an option's own parser reads. `offers` and `names_files` are for the shell's completion."""

    name = "value"

    def __init__(self, parse: Callable[[str], Any], offers: Sequence[str], *, names_files: bool) -> None:
        self.parse, self.offers, self.names_files = parse, offers, names_files

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value) if isinstance(value, str) else value
        except UsageError as error:
            self.fail(str(error), param, ctx)


class Command(click.Command):
    """`stray` says what an extra argument most likely needs. `first` are the sections that the help starts with."""

    allow_extra_args = True

    def __init__(
        self, *args: Any, stray: str = "--help shows the usage", first: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init__(*args, **{"no_args_is_help": True, **kwargs})
        self.stray, self.first = stray, first

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if extra := super().parse_args(ctx, list(_canonical(args, options_by_spelling(self, ctx)))):
            raise UsageError(f"unexpected argument {extra[0]!r}; {self.stray}")
        return []

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in self.first}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "section", "Output"), []).append((record[0].strip(), record[1]))
        sections["Output"] = sections.pop("Output")  # it comes last
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def options_by_spelling(command: click.Command, context: click.Context) -> dict[str, click.Option]:
    options = [param for param in command.get_params(context) if isinstance(param, click.Option)]
    return {name: option for option in options for name in (*option.opts, *getattr(option, "aliases", ()))}


def _canonical(arguments: list[str], options: dict[str, click.Option]) -> Iterator[str]:
    """The same command line with each alias replaced by its flag, and each switch followed by its value."""
    pending = arguments[::-1]
    while pending:
        word = pending.pop()
        name, equals, value = word.partition("=")
        if word == "--":
            yield from (word, *pending[::-1])
            return
        if not word.startswith("-") or word == "-":
            yield word
        elif name in options:
            yield from _with_value(options[name], value if equals else None, pending, options)
        elif word[:2] in options and not options[word[:2]].is_flag and not _nearest(name, options, _NEAR_CERTAIN):
            yield word  # a short option with its value attached
        else:
            close = _nearest(name, options, _WORTH_SUGGESTING)
            raise UsageError(f"unknown flag {name}; " + (f"did you mean {close}?" if close else "--help lists them"))


def _with_value(
    option: click.Option, value: str | None, pending: list[str], options: dict[str, click.Option]
) -> list[str]:
    """The flag and its value, which is taken from `pending` unless it came after an equals sign."""
    name = max(option.opts, key=len)
    if isinstance(option, Switch):
        if value is None:
            value = pending.pop() if pending and option.meaning(pending[-1]) is not None else "true"
        if (meaning := option.meaning(value)) is None:
            raise UsageError(f"{name} takes true or false, not {value!r}")
        return [name, str(meaning)]
    if option.is_flag:
        return [name if value is None else f"{name}={value}"]
    if value is None and (not pending or pending[-1] in options):
        raise UsageError(f"{name} needs a value")
    return [name, pending.pop() if value is None else value]


def _nearest(name: str, options: dict[str, click.Option], cutoff: float) -> str | None:
    import difflib

    def bare(flag: str) -> str:
        return flag.replace("-", "").replace("_", "").lower()

    flags = {bare(flag): flag for flag in reversed(options) if flag.startswith("--")}
    close = difflib.get_close_matches(bare(name), flags, n=1, cutoff=cutoff)
    return flags[close[0]] if close else None
