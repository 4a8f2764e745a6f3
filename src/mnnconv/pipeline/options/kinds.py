"""The types of options. Each reads its value from a word of the command line, and from TOML or Python.

A type argument is the type that the code reads: `Integer[int]` with a default, and `Integer[int | None]` without.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Union

from mnnconv.errors import UsageError
from mnnconv.files import PathLike, native_path
from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.base import Option, Options
from mnnconv.pipeline.options.parsers import Dims

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")
Group = TypeVar("Group", bound=Options)
_Range = float | Sequence[float] | str

_LARGEST = 2**31 - 1


def _plain(value: Any) -> Any:
    """NumPy's scalars and arrays as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def _of_type(value: Any, kind: type, what: str) -> Any:
    if type(_plain(value)) is not kind:
        raise UsageError(f"it must be {what}, not {value!r}")
    return _plain(value)


def _path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fspath(value):
        raise UsageError(f"it must be a path, not {value!r}")
    return native_path(os.path.expanduser(value))  # noqa: PTH111, as Path.expanduser raises for an unknown user


def _text(value: Any) -> str:
    """A number or a list of numbers as it would stand on the command line. None is an open size."""
    value = value.ravel().tolist() if hasattr(value, "ravel") else value
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return ",".join(map(parsers.size_text, items))


def _by_name(value: Any) -> Mapping[str, Any]:
    """A table by input name. A value alone gets the name "", which stands for the only input.

    TOML reads the unquoted key `input.1`, as PyTorch names an input, as a table in a table. It is joined again.
    """
    if not isinstance(value, Mapping):
        return {"": value}
    named: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, Mapping):
            named |= {f"{name}.{rest}": inner for rest, inner in _by_name(item).items()}
        else:
            named[name] = item
    return named


class Switch(Option[bool | None, bool]):
    """True or false. On the command line it is true alone, and may take a value, as stock's switches do."""

    default = False

    def read(self, value: Any) -> bool:
        return _of_type(value, bool, "true or false")


class Flag(Switch):
    """A switch that takes no value on the command line, where it gives the opposite of its default."""


class Integer(Option[int | None, T]):
    metavar = "N"

    def __init__(self, flags: str, help: str, *, least: int = 1, most: int = _LARGEST, **details: Any) -> None:
        super().__init__(flags, help, **details)
        self.least, self.most = least, most

    def parse(self, text: str) -> int:
        try:
            value = int(text)
        except ValueError:
            raise UsageError(f"{text!r} is not an integer") from None
        return self.read(value)

    def read(self, value: Any) -> int:
        value = _of_type(value, int, "an integer")
        if value < self.least and self.most == _LARGEST:
            raise UsageError(f"it must be {self.least} or more, not {value}")
        if not self.least <= value <= self.most:
            raise UsageError(f"it must be from {self.least} to {self.most}, not {value}")
        return value


_COUNT = Integer[int]("", "", least=0)


class IntegerOrAuto(Option[int | Literal["auto"] | None, int | Literal["auto"] | None]):
    """0 or more, or the word `auto`."""

    metavar, offers = "N|auto", ("auto",)

    def parse(self, text: str) -> int | Literal["auto"]:
        return "auto" if text.lower() == "auto" else _COUNT.parse(text)

    def read(self, value: Any) -> int | Literal["auto"]:
        return "auto" if isinstance(value, str) and value.lower() == "auto" else _COUNT.read(value)


class Text(Option[str | None, T]):
    """Any text, or one of `choices` in any case."""

    metavar = "TEXT"

    def __init__(self, flags: str, help: str = "", *, choices: Sequence[str] = (), **details: Any) -> None:
        self.metavar = f"[{'|'.join(choices)}]" if choices else self.metavar
        self.choices = self.offers = choices
        super().__init__(flags, help, **details)

    def parse(self, text: str) -> str:
        if not self.choices:
            return text
        if text.lower() not in self.choices:
            raise UsageError(f"{text!r} is not one of {', '.join(self.choices)}")
        return text.lower()

    def read(self, value: Any) -> str:
        return self.parse(_of_type(value, str, "a string"))


class Value(Option[float | str | Sequence[float] | None, T]):
    """What `parser` makes of the text. In TOML and Python, a number or a list of numbers may stand for the text."""

    def __init__(self, flags: str, help: str, parser: Callable[[str], Any], **details: Any) -> None:
        super().__init__(flags, help, **details)
        self.parser = parser

    def parse(self, text: str) -> Any:
        return self.parser(text)

    def read(self, value: Any) -> Any:
        return self.parser(_text(value))


class File(Option[PathLike | None, T]):
    """A file or a folder that is read."""

    metavar, names_files = "PATH", True

    def parse(self, text: str) -> Path:
        return _path(text)

    def read(self, value: Any) -> Path:
        return _path(value)

    def relative_to(self, value: Path, folder: Path) -> Path:
        return folder / value

    def files_read(self, value: Path) -> Sequence[Path]:
        return [value]


class NewFile(File[T]):
    """A file or a folder that is written."""

    metavar = "FILE"

    def files_read(self, value: Path) -> Sequence[Path]:
        return ()


class Names(Option[str | Sequence[str] | None, tuple[str, ...]]):
    """A list of names, or one text with commas between them."""

    metavar, repeats, default = "NAMES", True, ()

    def parse(self, text: str) -> tuple[str, ...]:
        return parsers.names(text)

    def read(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, str):
            return self.combine([self.parse(value)])
        names = value if isinstance(value, Iterable) else [value]
        return self.combine([[_of_type(name, str, "a name") for name in names]])

    def combine(self, values: Sequence[Sequence[str]]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for names in values for name in names))


class Words(Names):
    """Names that are each one word of the command line, and may hold commas."""

    def parse(self, text: str) -> tuple[str, ...]:
        return (text,)


class _ByInput(Option[T, Mapping[str, Any]]):
    repeats = True
    default: Any = MappingProxyType({})

    def combine(self, values: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return {name: item for value in values for name, item in value.items()}


class Shapes(_ByInput[Mapping[str, Sequence[int | None] | str] | Sequence[int | None] | str | None]):
    metavar = "NAME:SIZES"

    def parse(self, text: str) -> dict[str, Dims]:
        return parsers.shapes(text)

    def read(self, value: Any) -> dict[str, Dims]:
        if isinstance(value, str):
            return self.parse(value)
        return {name: parsers.dims(_text(sizes)) for name, sizes in _by_name(value).items()}


class ShapeRanges(
    _ByInput[Mapping[str, Sequence[int | range | None] | str] | Sequence[int | range | None] | str | None]
):
    """Shapes in which a size may be a range."""

    metavar = "NAME:SIZES"

    def parse(self, text: str) -> dict[str, parsers.DimRanges]:
        return parsers.shapes(text, parsers.size_ranges)

    def read(self, value: Any) -> dict[str, parsers.DimRanges]:
        if isinstance(value, str):
            return self.parse(value)
        return {name: parsers.size_ranges(_text(sizes)) for name, sizes in _by_name(value).items()}


class Ranges(_ByInput[Mapping[str, _Range] | _Range | None]):
    metavar = "[NAME:]LOW,HIGH"

    def parse(self, text: str) -> dict[str, tuple[float, float]]:
        return dict([parsers.value_range(text)])

    def read(self, value: Any) -> dict[str, tuple[float, float]]:
        if isinstance(value, str):
            return self.parse(value)
        return {name: parsers.value_range(_text(bounds))[1] for name, bounds in _by_name(value).items()}


_Input = Union[PathLike, "np.ndarray"]
_NamedInputs = tuple[tuple[str, Union[Path, "np.ndarray"]], ...]


class InputFiles(Option[Mapping[str, _Input] | _Input | None, _NamedInputs]):
    """Files, each with the name of its input. In Python, an array may stand for a file."""

    metavar, repeats, default = "[NAME=]FILE", True, ()
    names_files = True

    def parse(self, text: str) -> tuple[str, Path]:
        return parsers.input_file(text)

    def read(self, value: Any) -> _NamedInputs:
        return tuple((name, item if hasattr(item, "dtype") else _path(item)) for name, item in _by_name(value).items())

    def combine(self, values: Sequence[tuple[str, Path]]) -> _NamedInputs:
        return tuple(values)

    def relative_to(self, value: Sequence[tuple[str, Path]], folder: Path) -> _NamedInputs:
        return tuple((name, folder / path) for name, path in value)

    def files_read(self, value: _NamedInputs) -> Sequence[Path]:
        return [item for _, item in value if isinstance(item, Path)]


class Table(Option[Mapping[str, Any] | bool | None, Group | None]):
    """A group of options under one key, which has no flag. `false` stands for no table, to override a default."""

    def __init__(self, group: type[Group], help: str) -> None:
        super().__init__("", help)
        self.group = group

    def read(self, value: Any) -> Group | None:
        if value is False:
            return None
        if not isinstance(value, Mapping):
            raise UsageError(f"it must be a table, not {value!r}")
        return self.group.of(self.group.read_table(value))

    def relative_to(self, value: Group | None, folder: Path) -> Group | None:
        return value and value.relative_to(folder)

    def files_read(self, value: Group | None) -> Sequence[Path]:
        return value.files_read() if value else ()
