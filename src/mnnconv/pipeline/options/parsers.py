"""Parsers of values as people write them: sizes, durations, shapes and ranges. Each raises `UsageError`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.files import read_text

Dims = tuple[int | None, ...]

_BYTES = {
    "": 1, "b": 1,
    "k": 10**3, "kb": 10**3, "kib": 2**10,
    "m": 10**6, "mb": 10**6, "mib": 2**20,
    "g": 10**9, "gb": 10**9, "gib": 2**30,
}  # fmt: skip
_SECONDS = {"": 1e-3, "us": 1e-6, "ms": 1e-3, "s": 1.0}
DimRanges = tuple[int | range | None, ...]

_SIZE = r"(?:-1|\d+|\?)"
_SIZE_RANGE = r"\d+-\d+(?:/\d+)?"
_SIZES = rf"[\[(]?\s*(?:{_SIZE}(?:\s*[,x]\s*{_SIZE})*)?\s*[\])]?"
_BETWEEN_SHAPES = r";|(?:(?<=[\d?\])]),|(?<=[\])]) )\s*(?=[^,;:=\])]*[:=])"  # after sizes, and before a name


def size(text: str) -> int:
    """Bytes, from `4500000`, `4.5MB` or `4MiB`."""
    return round(_quantity(text, _BYTES, "a size, such as 4.5MB"))


def duration(text: str) -> float:
    """Seconds, from `20ms` or `0.5s`. A bare number is in milliseconds."""
    return _quantity(text, _SECONDS, "a time, such as 20ms")


def _quantity(text: str, units: Mapping[str, float], what: str) -> float:
    found = re.fullmatch(r"\s*(\d*\.?\d+(?:e[-+]?\d{1,2})?)\s*([a-z]*)\s*", text.lower())
    if not found or found[2] not in units or not float(found[1]):
        raise UsageError(f"{text!r} is not {what}")
    return float(found[1]) * units[found[2]]


def limit(text: str) -> float:
    if (value := number(text)) < 0:
        raise UsageError(f"{text!r} is negative")
    return value


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise UsageError(f"{text!r} is not a number")


def numbers(text: str) -> tuple[float, ...]:
    """Fractions too, since a scale is mostly written as 1/255."""
    parsed = []
    for part in text.strip("[]() ").split(","):
        top, slash, bottom = part.partition("/")
        if slash and not number(bottom):
            raise UsageError(f"{part!r} divides by zero")
        parsed.append(number(top) / (number(bottom) if slash else 1))
    return tuple(parsed)


def share(text: str) -> float:
    return number(text[:-1]) / 100 if text.endswith("%") else number(text)


def crop(text: str) -> tuple[float, float]:
    """The shares of the height and of the width. One number stands for both."""
    shares = [share(part.strip()) for part in text.split(",")]
    if len(shares) > 2:
        raise UsageError(f"{text!r} is not a share, such as 0.875, or one for the height and one for the width")
    return shares[0], shares[-1]


def release(text: str) -> tuple[int, ...]:
    """`3`, `3.2` or `3.2.4`."""
    parts = text.split(".")
    if len(parts) > 3 or not all(part.isascii() and part.isdigit() and len(part) < 9 for part in parts):
        raise UsageError(f"{text!r} is not a release of MNN, such as 3.2 or 3.2.4")
    return tuple(map(int, parts))


def names(text: str) -> tuple[str, ...]:
    return tuple(name for name in map(str.strip, text.split(",")) if name)


def dims(text: str) -> Dims:
    """`1,3,224,224` or `1x3x224x224`; `-1` or `?` leaves a size open, and nothing at all is a scalar."""
    if not re.fullmatch(_SIZES, text.strip()):
        raise UsageError(f"{text!r} is not a list of sizes, such as 1,3,224,224")
    sizes = tuple(None if size in ("-1", "?") else int(size) for size in re.findall(_SIZE, text))
    if any(size and size >= 2**31 for size in sizes):
        raise UsageError(f"{text!r} has a size that is too large for MNN")
    return sizes


def size_ranges(text: str) -> DimRanges:
    """`dims`, in which a size may also be a range with both ends included: `8-128`, or with a step `128-640/32`."""
    ranges = {}
    for axis, size in enumerate(re.findall(rf"{_SIZE_RANGE}|{_SIZE}", text)):
        if re.fullmatch(_SIZE_RANGE, size):
            low, high, step = (*map(int, re.split("[-/]", size)), 1)[:3]
            if low > high or not step or high >= 2**31:
                raise UsageError(f"{size!r} is not a range of sizes, such as 8-128 or 128-640/32")
            ranges[axis] = range(low, high + 1, step)
    try:
        sizes = dims(re.sub(_SIZE_RANGE, "?", text))
    except UsageError:
        raise UsageError(f"{text!r} is not a list of sizes or ranges, such as 1,8-128") from None
    return tuple(ranges.get(axis, size) for axis, size in enumerate(sizes))


def size_text(size: object) -> str:
    """A size as it is written on the command line."""
    if not isinstance(size, range):
        return "?" if size is None else str(size)
    bounds = f"{size.start}-{size.stop - 1}"
    return bounds if size.step == 1 else f"{bounds}/{size.step}"


def image_size(text: str) -> tuple[int, int]:
    sizes = [size for size in dims(text) if size]
    if len(sizes) not in (1, 2) or len(sizes) != len(dims(text)):
        raise UsageError(f"{text!r} is not a height and a width, such as 224,224")
    return sizes[0], sizes[-1]


def shapes(text: str, parse: Callable[[str], Any] = dims) -> dict[str, Any]:
    """`name:1,224,224,3`, or several joined by `;` or `,`. A name may hold colons; bare sizes get the name ""."""
    result = {}
    for part in filter(str.strip, re.split(_BETWEEN_SHAPES, text)):
        name, sizes = _labelled(part.strip())
        try:
            result[name] = parse(sizes)
        except UsageError as error:
            raise UsageError(f"{error}; write NAME:1,3,224,224") from None
    return result


def _labelled(text: str) -> tuple[str, str]:
    """What is before and after the last `:` or `=`."""
    position = max(text.rfind(":"), text.rfind("="))
    return text[: max(position, 0)], text[position + 1 :]


def value_range(text: str) -> tuple[str, tuple[float, float]]:
    """`name:low,high`; one number is a constant, and without a name it gets the name ""."""
    name, numbers = _labelled(text)
    bounds = [number(bound) for bound in numbers.split(",")]
    if len(bounds) > 2 or bounds != sorted(bounds):
        raise UsageError(f"{text!r} is not a range, such as 0,255 or image:0,255")
    return name, (bounds[0], bounds[-1])


def input_file(text: str) -> tuple[str, Path]:
    """`name=file.npy`, or a file alone, which gets the name ""."""
    if "=" not in text or Path(text).is_file():
        return "", Path(text)
    name, _, path = text.partition("=")
    return name, Path(path).expanduser()


def input_config(path: Path) -> dict[str, Dims]:
    """Stock's `--inputConfigFile`: lines `input_size = 2`, `input_names = a,b` and `input_dims = 1x3x8x8,1x4`."""
    entries = dict(_assignments(read_text(path).splitlines()))
    try:
        listed, sizes = names(entries["input_names"]), [dims(part) for part in names(entries["input_dims"])]
    except KeyError as key:
        raise InvalidModelError(f"{path} has no line `{key.args[0]} = ...`") from None
    except UsageError as error:
        raise InvalidModelError(f"{path}: {error}") from None
    count = str(len(listed))
    if len(sizes) != len(listed) or entries.get("input_size", count) != count:
        raise InvalidModelError(f"{path}: input_size, input_names and input_dims must agree on the number of inputs")
    return dict(zip(listed, sizes, strict=True))


def _assignments(lines: Iterable[str]) -> Iterable[tuple[str, str]]:
    for line in lines:
        key, equals, value = line.partition("#")[0].partition("=")
        if equals:
            yield key.strip(), value.strip()
