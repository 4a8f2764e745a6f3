"""Stock's `--testdir` folders: `input.json`, and each tensor as whitespace-separated numbers in `<name>.txt`."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv.data.reference import Reference
from mnnconv.errors import InvalidModelError, suggestion
from mnnconv.files import native_path, read_text
from mnnconv.ir import INT_MAX, Dims, Graph, Value
from mnnconv.ir.types import show


def read(folder: Path, graph: Graph) -> Reference:
    """Unlike stock, which lets both pass, it refuses a missing file and one of the wrong length."""
    inputs, output_names = read_inputs(folder, graph), _description(folder)[1]
    files = {name: _file(folder, name, str(position)) for position, name in enumerate(output_names or graph.outputs)}
    return Reference(inputs, {name: _numbers(path) for name, path in files.items()}, str(folder), shaped=False)


def read_inputs(folder: Path, graph: Graph) -> dict[str, np.ndarray]:
    described = _description(folder)[0]
    names = [x.name for x in graph.inputs]
    for name in described:
        if name not in names:
            hint = suggestion(name, names)
            raise InvalidModelError(f"{folder / 'input.json'}: the model has no input {name!r}{hint}")
    return {x.name: _input(folder, x, described.get(x.name, {})) for x in graph.inputs}


def _description(folder: Path) -> tuple[dict[str, dict[str, Any]], list[str]]:
    path = folder / "input.json"
    try:
        description = json.loads(read_text(path))
        inputs = {str(entry["name"]): entry for entry in description.get("inputs", [])}
        outputs = description.get("outputs", [])
        if isinstance(outputs, list):
            return inputs, [str(name) for name in outputs]
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not valid JSON: {error}") from None
    except (AttributeError, KeyError, TypeError):
        pass
    raise InvalidModelError(f'{path} must look like {{"inputs": [{{"name": "x", "shape": [1, 3]}}], "outputs": ["y"]}}')


def _input(folder: Path, x: Value, entry: Mapping[str, Any]) -> np.ndarray:
    where = f"{folder / 'input.json'}: input {x.name!r}"
    shape, value = entry.get("shape", x.shape), entry.get("value")
    if "shape" in entry and not (isinstance(shape, list) and all(type(size) is int for size in shape)):
        raise InvalidModelError(f"{where}: the shape must be a list of integers")
    dims = tuple(None if size is None or size < 0 else size for size in shape)
    if value is None:
        path = _file(folder, x.name)
        return _shaped(_numbers(path), dims, path).astype(x.dtype)
    if not isinstance(value, int | float) or None in dims:
        raise InvalidModelError(f"{where}: a value must be one number, and needs a shape with every size")
    if math.prod(shape) > INT_MAX:
        raise InvalidModelError(f"{where}: {show(dims)} is too large for MNN")
    return np.full(shape, float(value)).astype(x.dtype)


def _shaped(numbers: np.ndarray, dims: Dims, path: Path) -> np.ndarray:
    known = math.prod(size for size in dims if size is not None)
    if dims.count(None) > 1:
        raise InvalidModelError(f"the shape of {path} is {show(dims)}; give its sizes in input.json")
    if numbers.size != known and (None not in dims or not known or numbers.size % known):
        raise InvalidModelError(f"{path} has {numbers.size} numbers, which do not fill {show(dims)}")
    return numbers.reshape([numbers.size // max(known, 1) if size is None else size for size in dims])


def _file(folder: Path, *names: str) -> Path:
    """A tensor's name may hold slashes, but it cannot lead out of the folder."""
    inside = [name.lstrip("/") for name in names if ".." not in Path(name).parts]
    for name in inside:
        if (path := folder / native_path(f"{name}.txt")).is_file():
            return path
    raise InvalidModelError(f"{folder} has no {' or '.join(repr(f'{name}.txt') for name in names)}")


def _numbers(path: Path) -> np.ndarray:
    try:
        return np.array(read_text(path).split(), np.float64)
    except ValueError as error:
        raise InvalidModelError(f"{path} must hold numbers separated by white space: {str(error)[:100]}") from None
