"""The options that say which build of stock MNN runs a file, and how."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from mnnconv.errors import UsageError
from mnnconv.files import PathLike
from mnnconv.pipeline.options.base import Option, Options
from mnnconv.pipeline.options.kinds import Flag, Text
from mnnconv.stock.settings import Backend, Level, StockSettings
from mnnconv.system import split_command


class Command(Option[PathLike | Sequence[PathLike] | None, tuple[str, ...]]):
    """A program and its arguments: a list, or one text that is split at spaces outside quotes. No shell runs it."""

    metavar, names_files, default = "COMMAND", True, ()

    def parse(self, text: str) -> tuple[str, ...]:
        if os.path.isfile(text):  # noqa: PTH113, as Path.is_file raises for a text that is too long for a path
            return self.read([text])
        try:
            return self.read(split_command(text))
        except ValueError as error:
            raise UsageError(f"{text!r} is not a command: {error}") from None

    def read(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            return self.parse(value)
        words = value if isinstance(value, Sequence) else [value]
        if not words or not all(isinstance(word, str | os.PathLike) and "\0" not in os.fspath(word) for word in words):
            raise UsageError(f"it must be a command or a list of its words, not {value!r}")
        return tuple(os.path.expanduser(word) for word in words)  # noqa: PTH111, as in `kinds`

    def relative_to(self, value: tuple[str, ...], folder: Path) -> tuple[str, ...]:
        """A program without a folder in its name is looked up in PATH."""
        program, *arguments = value
        return (os.fspath((folder / program).absolute()), *arguments) if Path(program).name != program else value


class StockOptions(Options, section="Stock MNN"):
    """Each of the others implies `stock`, unless that is stated to be false."""

    stock: Flag = Flag("--stock", "Also run the file in stock MNN; by default, in the installed package.")
    stock_python: Command = Command(
        "--stock-python", "The command of another Python that has MNN: an emulated Arm one, or an older release."
    )
    stock_precision: Text[Level] = Text(
        "--stock-precision", "Stock's precision; high by default. low is float16.", choices=get_args(Level)
    )
    stock_backend: Text[Backend] = Text(
        "--stock-backend", "Stock's backend; cpu by default.", choices=get_args(Backend)
    )
    stock_memory: Text[Level] = Text(
        "--stock-memory",
        "Stock's memory mode; by default the one that the file asks for. low keeps packed weights packed.",
        choices=get_args(Level),
    )

    def stock_settings(self) -> StockSettings | None:
        stated = {key: value for key, value in self.stated.items() if key in StockOptions.declared}
        if not stated.pop("stock", bool(stated)):
            return None
        return StockSettings(**{key.removeprefix("stock_"): value for key, value in stated.items()})
