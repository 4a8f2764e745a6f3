"""All printing. Results go to stdout; progress, notices and errors to stderr.

Text from a model or a user stays text: markup is never parsed, and control characters are shown as escapes.
"""

from __future__ import annotations

import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TextIO

import click

from mnnconv.errors import UsageError
from mnnconv.system import obeys_escapes, writing_to_pipe

if TYPE_CHECKING:
    from mnnconv.cli.junit import Case
    from mnnconv.errors import Problem

PATIENCE = 5.0  # output that is not a terminal shows progress only after this many seconds
_CI_COMMAND = re.compile(r"^ *::|##(?:vso)?\[", re.MULTILINE)  # what the runners of CI services obey in a log
# What prose must not pass on: the controls but for tab and line feed, and what reorders or breaks a line.
_CONTROL = re.compile("[\\x00-\\x08\\x0b-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069]")
_ERASE = "\r\x1b[K"


class Styled(NamedTuple):
    text: str
    colour: str


Cell = str | Styled


class Block(NamedTuple):
    """A table that was printed. A line is one row with None for `headings`."""

    headings: Sequence[str] | None
    rows: Sequence[Sequence[Cell]]


def plain(text: str) -> str:
    """`text` on one line, with nothing that a terminal or a CI log would act on."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _for_log(text: str, stream: TextIO) -> str:
    """`text` without commands to a CI runner, in the characters that `stream` has."""
    text = _CI_COMMAND.sub(lambda found: f"{found[0][:-1]}\\x{ord(found[0][-1]):02x}", text)
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def verdict(passed: bool) -> Styled:
    return Styled("ok", "green") if passed else Styled("FAILED", "red")


def _decorated(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and obeys_escapes(stream)


def _echo(text: str = "", stream: TextIO | None = None, **options: Any) -> None:
    with writing_to_pipe():
        click.echo(text, stream, **options)


class Terminal(logging.Handler):
    """The output of one command. With `json`, stdout gets the `result` alone, whether the command fails or not."""

    def __init__(self, *, json: bool = False) -> None:
        super().__init__()
        self.json = json
        self.debug = False
        self.quiet = False
        self.junit: Path | None = None
        self.notices: list[str] = []
        #: The results as text, which a page repeats. They are kept under `json` too.
        self.printed: list[Block] = []
        self._logger = logging.getLogger("mnnconv")
        self._started = time.monotonic()
        self._status = self._mid_line = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._listen(self._logger, logging.INFO)
        self._undo.callback(setattr, self._logger, "propagate", self._logger.propagate)
        self._logger.propagate = False  # frameworks add handlers to the root logger
        self._logger.addHandler(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._erase_status()
        self._logger.removeHandler(self)
        self._undo.close()

    def trace(self, logger: str) -> None:
        """Print the debug messages of a part of the package."""
        self._listen(logging.getLogger(logger), logging.DEBUG)

    def _listen(self, logger: logging.Logger, level: int) -> None:
        self._undo.callback(logger.setLevel, logger.level)
        logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno >= logging.WARNING:
            self.notice(message)
        elif self.debug or record.levelno < logging.INFO:
            self._write(sys.stderr, [message], multiline=True)
        else:
            self.progress(message)

    def progress(self, message: str) -> None:
        if self.quiet:
            return
        if _decorated(sys.stderr):
            text = plain(message)[: shutil.get_terminal_size().columns - 4]
            _echo(_ERASE + click.style(f"{text}...", dim=True), nl=False, err=True, color=True)
            self._status = True
        elif time.monotonic() - self._started > PATIENCE:
            self._write(sys.stderr, [f"{message}..."])

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
            if not self.quiet:
                self._write(sys.stderr, [Styled("note: ", "yellow"), message])

    def error(self, message: str) -> None:
        self._write(sys.stderr, [Styled("error: ", "red"), message], multiline=True)

    def traceback(self, error: BaseException) -> None:
        """Every line after the first is indented, so that no name in a message can start one."""
        import traceback

        text = "".join(traceback.format_exception(error)).rstrip()
        self._write(sys.stderr, [text.replace("\n", "\n  ")], multiline=True)

    def fail(self, message: str, code: int, problems: Iterable[Problem] = ()) -> int:
        """End a command that has no result."""
        self.error(message)
        listed = [{"reason": problem.reason, "node": problem.node} for problem in problems]
        with suppress(OSError):  # stdout itself may be what failed
            self.result({"passed": False, "exit_code": code, "error": message, "problems": listed})
        if self.junit:
            from mnnconv.cli import junit

            junit.write_error(self.junit, message)
        return code

    def line(self, *cells: Cell) -> None:
        self.printed.append(Block(None, [cells]))
        self._print(cells)

    def _print(self, cells: Sequence[Cell]) -> None:
        """A closed pipe, as after `head`, does not keep the command from writing its files."""
        if not self.json:
            with suppress(BrokenPipeError):
                self._write(sys.stdout, cells)

    def stream(self, pieces: Iterable[str]) -> str:
        """Print prose as it comes, and give all of it. A line's escapes never change once it has them."""
        text, printed = "", 0
        try:
            for piece in pieces:
                text += piece
                if not self.json:
                    self._erase_status()
                    shown = _for_log(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text), sys.stdout)
                    _echo(shown[printed:], nl=False)
                    printed = len(shown)
                    self._mid_line = True
        finally:
            self._end_line()
        return text

    def questions(self) -> Iterator[str]:
        """The lines of stdin that are not blank. A terminal gets a prompt for each."""
        while True:
            self._erase_status()
            if sys.stdin.isatty():
                _echo("> ", nl=False, err=True)
            try:
                line = sys.stdin.readline()
            except UnicodeDecodeError as error:
                raise UsageError(f"the input is not {error.encoding} text") from None
            if not line:
                return
            if line.strip():
                yield line.rstrip("\r\n")

    def facts(self, rows: Mapping[str, Cell]) -> None:
        self.table([], [[Styled(label, "bright_black"), value] for label, value in rows.items()])

    def table(self, headings: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
        """A heading that starts with `>` aligns its column to the right. No cell is ever cut."""
        from rich.cells import cell_len

        right = [heading.startswith(">") for heading in headings]
        head = [[Styled(heading.removeprefix(">"), "bright_black") for heading in headings]] if headings else []
        self.printed.append(block := Block(headings, list(rows)))
        lines = [*head, *block.rows]
        lengths = [[cell_len(plain(_text(cell))) for cell in line] for line in lines]
        widths = [max(column) for column in zip(*lengths, strict=True)]
        for line, used in zip(lines, lengths, strict=True):
            cells: list[Cell] = []
            for index, cell in enumerate(line):
                padding = " " * (widths[index] - used[index])
                cells += [padding, cell, "  "] if right and right[index] else [cell, padding, "  "]
            self._print(cells)

    def result(self, document: Mapping[str, Any], cases: Sequence[Case] = ()) -> None:
        """The result for programs: `document` under `--json`, and `cases` under `--junit`."""
        if self.junit and cases:
            from mnnconv.cli import junit

            path, self.junit = self.junit, None  # if it cannot be written, the error must not go there too
            junit.write(path, cases)
        if self.json:
            import json

            self._erase_status()
            _echo(json.dumps({**document, "notices": self.notices}, indent=2, default=_jsonable, allow_nan=False))

    def _write(self, stream: TextIO, cells: Iterable[Cell], *, multiline: bool = False) -> None:
        """With `multiline`, a line break is kept if an indent follows it, so that no name can start a line."""
        self._erase_status()
        self._end_line()
        colour = _decorated(stream)
        parts = []
        for cell in cells:
            text = "\n  ".join(map(plain, _text(cell).split("\n  "))) if multiline else plain(_text(cell))
            parts.append(click.style(text, fg=cell.colour) if colour and isinstance(cell, Styled) else text)
        _echo(_for_log("".join(parts).rstrip(" "), stream), stream, color=colour)

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            _echo()

    def _erase_status(self) -> None:
        if self._status:
            _echo(_ERASE, nl=False, err=True, color=True)
            self._status = False


def _jsonable(value: Any) -> Any:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return os.fspath(value) if isinstance(value, Path) else value.item()  # else it is one of NumPy's scalars


def _text(cell: Cell) -> str:
    return cell.text if isinstance(cell, Styled) else cell
