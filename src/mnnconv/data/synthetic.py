"""Inputs for a model when the user gives none: sizes that its graph accepts, and seeded values that mean something."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.ir import BOOL, F32, Const, Dims, Graph, ShapeError, Type, Value, ops, specialize
from mnnconv.ir.ops.control import failing_assertion
from mnnconv.ir.types import show

Shape = tuple[int, ...]
Bounds = tuple[float, float]

#: What models are trained on: centred data, pixels, pixels scaled to 1, and small signals. The first is the default.
FLOAT_RANGES: tuple[Bounds, ...] = ((-1, 1), (0, 255), (0, 1), (0, 0.1))

# In order of preference. Image sides divide by 32, which networks with skip connections need.
_IMAGE_SIDES = (224, 256, 128, 32, 8, 3, 1)
_LENGTHS = (64, 512, 16, 8, 4, 2, 1)
_SIXTEEN_BITS = ((-(2**15), 2**15 - 1), (0, 2**16 - 1))  # the ranges of int32 inputs that stand for narrower ones
_LONE_IMAGE = (None, None, 3)  # H,W,C, with no batch
_CHANNELS = (None, (1, 3), (-1, 3), (1, 1), (-1, 1))  # the axis and the size of an image's unknown channels


def guess_shapes(graph: Graph, known: Mapping[str, Dims]) -> dict[str, Shape]:
    """Sizes for every input: the first guess that passes shape inference and the graph's assertions.

    `known` may be partial.
    """
    partial = {x.name: known.get(x.name, x.shape) for x in graph.inputs}
    failures: dict[tuple[Shape, ...], ShapeError] = {}
    likeliest = [borrowed(shape, list(known.values())) for shape in partial.values()]
    for shapes in itertools.chain(candidates(likeliest), candidates(list(partial.values()))):
        if shapes in failures:
            continue
        if shapes != tuple(partial.values()):
            try:
                _check_fit(graph, shapes)
            except ShapeError as error:
                failures[shapes] = error
                continue
        return dict(zip(partial, shapes, strict=True))
    unknown = ", ".join(f"{name!r} {show(shape)}" for name, shape in partial.items() if None in shape)
    reason = next(iter(failures.values()))
    raise UsageError(f"no usual sizes fit {unknown} ({reason}); give them with --inputShape NAME:SIZES")


def _check_fit(graph: Graph, shapes: tuple[Shape, ...]) -> None:
    sized = specialize(graph, [Type(x.dtype, shape) for x, shape in zip(graph.inputs, shapes, strict=True)])
    if (failing := failing_assertion(sized)) and isinstance(failing.op, ops.Assert):
        raise ShapeError(failing.op.message)


def borrowed(shape: Dims, given: list[Dims]) -> Dims:
    """Open sizes from a given input of the same rank, as a mask takes those of its ids; else the batch alone."""
    for other in sorted(given, key=lambda other: len(other) != len(shape)):
        lent = other if len(other) == len(shape) else other[:1]
        shape = tuple(lent[axis] if dim is None and axis < len(lent) else dim for axis, dim in enumerate(shape))
    return shape


def candidates(shapes: list[Dims]) -> Iterator[tuple[Shape, ...]]:
    """Usual sizes in place of the unknown ones, the likeliest first."""
    sizes = zip(_IMAGE_SIDES, _LENGTHS, strict=True)
    for (side, length), channels, lone_batch in itertools.product(sizes, _CHANNELS, (False, True)):
        yield tuple(_filled(s, side if _is_image(s) else length, channels, lone_batch) for s in shapes)


def _is_image(shape: Dims) -> bool:
    return (len(shape) == 4 and shape[2] is None) or shape == _LONE_IMAGE


def _filled(shape: Dims, size: int, channels: tuple[int, int] | None, lone_batch: bool) -> Shape:
    """The batch is 1. With `lone_batch`, a shape's only unknown size is its batch, as in a recurrent state."""
    dims = list(shape)
    if lone_batch and dims.count(None) == 1:
        size = 1
    if len(dims) > 1 and dims[0] is None and shape != _LONE_IMAGE:
        dims[0] = 1
    if channels and len(dims) > 2 and dims[channels[0]] is None:
        dims[channels[0]] = channels[1]
    return tuple(size if dim is None else dim for dim in dims)


def guess_values(graph: Graph, x: Value, shape: Shape, floats: Bounds, rng: np.random.Generator) -> np.ndarray:
    """Floats are uniform in `floats`. Integers stay within what they index."""
    if re.search(r"(?i)mask", x.name) and len(shape) > 1:
        return np.broadcast_to(np.arange(shape[-1]) < shape[-1] - shape[-1] // 4, shape).astype(x.dtype)
    if x.dtype == BOOL:
        return np.asarray(rng.random(shape) < 0.5) if shape else np.array(False)
    if x.dtype == F32:
        if not shape:  # a setting rather than data; dropout is repeatable only when it keeps everything
            return np.array(1 if re.search(r"(?i)keep", x.name) else 0.5, F32)
        return uniform(x.dtype, shape, floats, rng)
    return uniform(x.dtype, shape, integer_range(graph, x), rng)


def uniform(dtype: np.dtype, shape: Shape, bounds: Bounds, rng: np.random.Generator) -> np.ndarray:
    """Integers include both bounds."""
    low, high = bounds
    if dtype == F32:
        return np.asarray(rng.uniform(low, high, shape), dtype)
    least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low < least or high > most or low % 1 or high % 1:
        raise UsageError(f"{low:g}{f' to {high:g}' * (low != high)} does not fit in {dtype}")
    return np.asarray(rng.integers(int(low), int(high), shape, endpoint=True), dtype)


def integer_range(graph: Graph, x: Value) -> tuple[int, int]:
    """Follow `x` through the integer ops that move or adjust it, to the tables that it indexes."""
    carriers = {x}
    tables: list[int] = []
    choices: list[int] = []  # constants that it is tested against
    bounds: dict[str, int] = {}  # constants that it is clamped to
    for node in graph.nodes:
        if carriers.isdisjoint(node.inputs):
            continue
        match node.op, node.inputs:
            case (ops.Gather(axis=axis) | ops.GatherElements(axis=axis), [table, index]) if index in carriers:
                tables.append(table.shape[axis] or 1)
            case (ops.Binary(kind="eq"), [_, Const(array)] | [Const(array), _]) if array.size == 1:
                choices.append(int(array.item()))
            case ops.Binary("max" | "min" as kind), [_, Const(array)] if array.size == 1:
                bounds[kind] = int(array.item())
                carriers.add(node.output)
            case _ if (node.op.copies or node.op.elementwise) and node.output.dtype.kind in "iu":
                if not carriers.isdisjoint(node.inputs[node.op.data]):
                    carriers.add(node.output)
    info = np.iinfo(x.dtype)
    if tables:
        return 0, min(min(tables) - 1, info.max)
    if x.dtype.itemsize == 1:
        return info.min, info.max
    if (clamped := (bounds.get("max", 0), bounds.get("min", 0))) in _SIXTEEN_BITS:
        return clamped
    if x.type.size == 1:
        return (choices[0],) * 2 if choices else (1, 1)
    return (0, 255) if x.rank == 4 else (1, 4)
