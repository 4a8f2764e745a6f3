"""A file's tables as JSON, in the form that stock's converter writes and reads."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any, cast

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import PathLike, read_text, writing
from mnnconv.schema import model
from mnnconv.schema import tables as t
from mnnconv.schema.raising import check_indexes
from mnnconv.schema.tables.base import Array, Kind, Scalar, Union, Vector, fields, is_absent

# Stock prints numbers that JSON lacks as C does. A string is matched first so that its text stays as it is.
_NOT_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|-?\b(?:inf|nan)\b')
_SPELLINGS = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN", "-nan": "NaN"}


def to_json(mnn_path: PathLike, json_path: PathLike) -> None:
    """External weights are included, so the result stands alone."""
    net = model.load(mnn_path)
    with writing(json_path) as file:
        for piece in _dump(net, ""):
            file.write(piece.encode())
        file.write(b"\n")


def from_json(json_path: PathLike, mnn_path: PathLike) -> model.Written:
    text = _NOT_FINITE.sub(lambda match: _SPELLINGS.get(match[0], match[0]), read_text(json_path))
    try:
        net = cast("t.Net", _parse(t.Net, json.loads(text, strict=False), "the model"))
        check_indexes(net)
    except (ValueError, RecursionError, InvalidModelError) as error:
        raise InvalidModelError(f"{os.fspath(json_path)} is not an MNN model in JSON: {error}") from None
    return model.save(net, mnn_path)


def _dump(value: Any, indent: str) -> Iterator[str]:
    """A line for each field, and one for a whole vector of numbers."""
    inner = indent + "  "
    if isinstance(value, t.Unlisted):
        raise UnsupportedError(f"the parameter table {value.tag}")
    if isinstance(value, t.Table):
        yield "{"
        for i, (name, item) in enumerate(_entries(value)):
            yield f'{"," if i else ""}\n{inner}"{name}": '
            yield from _dump(item, inner)
        yield f"\n{indent}}}"
    elif isinstance(value, list) and value and isinstance(value[0], t.Table):
        for i, item in enumerate(value):
            yield f"{',' if i else '['}\n{inner}"
            yield from _dump(item, inner)
        yield f"\n{indent}]"
    elif isinstance(value, np.ndarray) and value.dtype.kind == "f":
        yield f"[{', '.join(map(_number, value.tolist()))}]"
    elif isinstance(value, float):
        yield _number(value)
    else:
        yield json.dumps(value.tolist() if isinstance(value, np.ndarray) else value, ensure_ascii=False)


def _number(number: float) -> str:
    """Nine digits give a float32 back exactly. Stock reads no infinity, so that is a number too large for one."""
    if math.isinf(number):
        return "1e39" if number > 0 else "-1e39"
    text = f"{number:.9g}"
    return "NaN" if math.isnan(number) else text if "." in text or "e" in text else text + ".0"


def _entries(table: t.Table) -> Iterator[tuple[str, Any]]:
    for field in fields(type(table)):
        value = getattr(table, field.name)
        if isinstance(field.kind, Union):
            yield f"{field.name}_type", "NONE" if value is None else type(value).__name__
        if not is_absent(value):
            yield field.name, value


def _parse(kind: Kind, value: Any, where: str) -> Any:
    if isinstance(kind, Scalar):
        if kind.names and isinstance(value, str):
            if value not in kind.numbers:
                raise ValueError(f"{where} cannot be {value!r}")
            return value
        return kind.held(_numbers([value], kind.dtype, where).item())
    wanted = str if kind is str else list if isinstance(kind, Array | Vector) else dict
    if not isinstance(value, wanted):
        raise ValueError(
            f"{where} must be {'a string' if wanted is str else 'a list' if wanted is list else 'an object'}"
        )
    if isinstance(kind, Array):
        return _numbers(cast("list", value), kind.dtype, where)
    if isinstance(kind, Vector):
        return [_parse(kind.element, item, where) for item in value]
    return value if kind is str else _parse_table(cast("type[t.Table]", kind), cast("dict", value))


def _parse_table(cls: type[t.Table], given: dict[str, Any]) -> t.Table:
    present = {}
    for field in fields(cls):
        kind, where = field.kind, f"{cls.__name__}.{field.name}"
        if isinstance(kind, Union):
            tag = _parse(kind.tag, given.pop(f"{field.name}_type", "NONE"), where)
            if tag == "NONE":
                continue
            if tag not in t.Table.named:
                raise UnsupportedError(f"the parameter table {tag}")
            kind = t.Table.named[tag]
            given.setdefault(field.name, {})
        if field.name in given:
            present[field.name] = _parse(kind, given.pop(field.name), where)
    if given:
        raise ValueError(f"{cls.__name__} has no field {next(iter(given))!r}")
    return cls(**present)


def _numbers(values: list[Any], dtype: np.dtype, where: str) -> np.ndarray:
    given = np.array(values)
    if given.ndim == 1 and given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array = given.astype(dtype)
        if dtype.kind == "f" or np.array_equal(array, given):
            return array
    raise ValueError(f"{where} must hold numbers of type {dtype.name}")
