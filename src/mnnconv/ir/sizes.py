"""Which unknown sizes are equal.

A type says only that a size is unknown. Here it is a product of symbols, followed through ops and through shape
arithmetic, so that a rule can prove `[B*S, 768]` reshaped to `[B, S, 768]` to be the shape that it started from.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import I32, I64, INT_MAX, Const, LateConst, Node, Value, ancestors, ops
from mnnconv.ir.op import is_small
from mnnconv.ir.symbolic import is_symbolic, same

#: The size that one or more axes give when they are broadcast together.
Symbol = tuple[int, ...]
MAX_BROADCAST = 8


@dataclass(frozen=True)
class Unknown:
    """A positive factor times some symbols."""

    factor: int
    symbols: tuple[Symbol, ...]


Size = int | Unknown
Sizes = tuple[Size, ...]
#: Some axes of a reshape's input, and the axes of its output that hold the same elements.
Run = tuple[list[int], list[int]]


class _Facts(NamedTuple):
    dims: Sizes
    items: tuple[Size | None, ...]


# Values never change, so what is learnt of one holds for as long as it lives.
_facts: WeakKeyDictionary[Value, _Facts] = WeakKeyDictionary()
_axes = itertools.count()

_KEEP_SHAPE = (
    ops.PerChannel, ops.Softmax, ops.CumSum, ops.LayerNorm, ops.GroupNorm, ops.LRN, ops.Quantize, ops.Dequantize,
    ops.ScatterElements, ops.ScatterND,
)  # fmt: skip


def dims(x: Value) -> Sizes:
    return x.type.sizes if x.type.static else _learn(x).dims


def items(x: Value) -> tuple[Size | None, ...]:
    """The elements of a short integer vector or scalar, with None for each that is not a size. Else empty."""
    if not _is_shape(x):
        return ()
    if isinstance(x, LateConst):
        return tuple(None if is_symbolic(n) else n for n in x.items)
    return x.items if isinstance(x, Const) else _learn(x).items


def without_units(x: Value) -> Sizes:
    return tuple(n for n in dims(x) if n != 1)


def volume(factors: Iterable[Size]) -> Size:
    factor, symbols = 1, list[Symbol]()
    for size in factors:
        factor *= size if isinstance(size, int) else size.factor
        symbols += () if isinstance(size, int) else size.symbols
    return Unknown(factor, tuple(sorted(symbols))) if symbols and factor else factor


def broadcast(*shapes: Sequence[Size | None]) -> list[Size | None]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [functools.reduce(_broadcast_pair, column) for column in columns][::-1]


def runs(source: Sizes, target: Sizes) -> list[Run]:
    """A reshape, cut into the smallest parts that exchange no elements. Axes of size 1 are in none."""
    before, after = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (source, target))
    cuts = {volume(target[axis] for axis in after[:j]): j for j in range(1, len(after))}
    found, first, start = [], 0, 0
    for i in range(1, len(before)):
        end = cuts.get(volume(source[axis] for axis in before[:i]), 0)
        if end > start and 0 not in source:
            found.append((before[first:i], after[start:end]))
            first, start = i, end
    return [*found, (before[first:], after[start:])] if before or after else []


def target(source: Sizes, wanted: Sizes) -> list[int] | None:
    """The constant shape, with 0 and -1, that makes a reshape give `wanted`."""
    shape = []
    for axis, n in enumerate(wanted):
        if isinstance(n, Unknown):
            shape.append(0 if source[axis : axis + 1] == (n,) else -1)
        else:
            shape.append(n)
    return shape if shape.count(-1) <= 1 and 0 not in wanted else None


def reshaped(x: Value, wanted: Sizes) -> Value | None:
    """`x` in the shape `wanted`, if that needs no shape arithmetic."""
    if same(dims(x), wanted):
        return x
    shape = target(dims(x), wanted)
    return _with_unit_axes(x, wanted) if shape is None else x.reshape(*shape)


def _with_unit_axes(x: Value, wanted: Sizes) -> Value | None:
    """`x` in the shape `wanted`, if one squeeze or unsqueeze gives that."""
    short, long = sorted((dims(x), wanted), key=len)
    extra: list[int] = []
    for axis, n in enumerate(long):
        if short[axis - len(extra) :][:1] != (n,):
            extra.append(axis)
    if len(extra) != len(long) - len(short) or any(long[axis] != 1 for axis in extra):
        return None
    return x.unsqueeze(*extra) if long is wanted else x.squeeze(*extra)


def _is_shape(x: Value) -> bool:
    return x.rank <= 1 and x.dtype in (I32, I64) and is_small(x.type) and x.shape != (0,)


def _learn(x: Value) -> _Facts:
    if x not in _facts:
        for node in ancestors([x], stop=lambda y: y in _facts or (y.type.static and not _is_shape(y))):
            for y in node.outputs:
                _facts.setdefault(y, _Facts(_filled(y, _output_dims(node, y)), _output_items(node, y)))
        _facts.setdefault(x, _Facts(_filled(x, ()), x.items if _is_shape(x) else ()))
    return _facts[x]


def _filled(x: Value, found: Sequence[Size | None]) -> Sizes:
    """The type's sizes, else those found, else new symbols."""
    known = [size if n is None else n for n, size in itertools.zip_longest(x.shape, found)]
    return tuple(Unknown(1, ((next(_axes),),)) if n is None else n for n in known)


def _output_dims(node: Node, y: Value) -> Sequence[Size | None]:
    """The leading sizes of `y` that follow from those of the inputs."""
    if y.type.static or not node.inputs:
        return ()
    op, (x, *rest) = node.op, node.inputs
    shape = dims(x)
    if op.elementwise:
        return broadcast(*map(dims, node.inputs))
    match op:
        case ops.Transpose(perm):
            return [shape[axis] for axis in perm]
        case ops.Reshape(allow_zero):
            return _reshape_dims(shape, items(rest[0]), allow_zero)
        case ops.Squeeze(axes) | ops.Reduce(axes=axes, keepdims=False):
            return [n for axis, n in enumerate(shape) if axis not in axes]
        case ops.Unsqueeze(axes):
            remaining = iter(shape)
            return [1 if axis in axes else next(remaining) for axis in range(y.rank)]
        case ops.Reduce(axes=axes) | ops.Slice(axes) | ops.Pad(axes):
            return [None if axis in axes else n for axis, n in enumerate(shape)]
        case ops.Concat(joined):
            return [None if axis == joined else n for axis, n in enumerate(shape)]
        case ops.Gather(axis):
            return [*shape[:axis], *dims(rest[0]), *shape[axis + 1 :]]
        case ops.Broadcast() if items(rest[0]):
            return broadcast(shape, items(rest[0]))
        case ops.Random():
            return items(x)
        case ops.Tile() if items(rest[0]):
            return [None if k is None else volume([n, k]) for n, k in zip(shape, items(rest[0]), strict=True)]
        case ops.Range() if items(x) == (0,) and items(rest[1]) == (1,):
            return items(rest[0])
        case ops.Dense():
            return shape[:-1]
        case ops.MatMul(transpose_a, transpose_b):
            other = dims(rest[0])
            rows, columns = shape[-1 if transpose_a else -2], other[-2 if transpose_b else -1]
            return [*broadcast(shape[:-2], other[:-2]), rows, columns]
        case ops.Recurrent():
            length, batch, _ = shape
            return [length, None, batch] if y.index == 0 else [None, batch]
        case ops.Windowed() | ops.Resize() | ops.DepthToSpace() | ops.SpaceToDepth():
            return shape[:1]
    return shape if isinstance(op, _KEEP_SHAPE) else ()


def _reshape_dims(source: Sizes, shape: Sequence[Size | None], allow_zero: bool) -> list[Size | None]:
    found = [source[i] if n == 0 and not allow_zero else n for i, n in enumerate(shape)]
    gaps = [i for i, n in enumerate(found) if n in (None, -1)]
    given = volume(n for n in found if n is not None and n != -1)
    for i in gaps:
        found[i] = _quotient(volume(source), given) if len(gaps) == 1 else None
    return found


def _output_items(node: Node, y: Value) -> tuple[Size | None, ...]:
    if not _is_shape(y):
        return ()
    found = _computed_items(node) or [None] * len(y.items)
    return tuple(size if n is None else n for n, size in zip(y.items, found, strict=True))


def _computed_items(node: Node) -> Sequence[Size | None]:
    op = node.op
    if isinstance(op, ops.Shape):
        return dims(node.inputs[0])
    data, parameters = node.inputs[op.data], node.inputs[len(node.inputs[op.data]) :]
    if not all(map(_is_shape, data)):
        return ()
    arrays = [np.array(items(x), object).reshape(x.type.sizes) for x in data]
    match op:
        case ops.Cast():
            return items(data[0])
        case ops.Binary("mul"):
            return [_product(pair) for pair in np.broadcast(*arrays)]
        case ops.Binary("div" | "floordiv"):
            return [_quotient(a, b) for a, b in np.broadcast(*arrays)]
        case ops.Binary("min" | "max" as kind):
            return [_extreme(a, b, INT_MAX if kind == "min" else 0) for a, b in np.broadcast(*arrays)]
        case ops.Reduce("prod"):
            return [_product(items(data[0]))]
    constants = [x.array for x in parameters if isinstance(x, Const)]
    if op.copies and len(constants) == len(parameters):
        return np.array(op.eval(*arrays, *constants), object).ravel().tolist()
    return ()


def _extreme(a: Size | None, b: Size | None, bound: int) -> Size | None:
    """The smaller or the larger of two sizes, given the `bound` that no size passes."""
    unknown = {a, b} - {bound}
    return size if len(unknown) == 1 and isinstance(size := unknown.pop(), Unknown) else None


def _product(factors: Sequence[Size | None]) -> Size | None:
    positive = [n for n in factors if isinstance(n, Unknown) or (n is not None and n > 0)]
    return volume(positive) if len(positive) == len(factors) else None


def _quotient(a: Size | None, b: Size | None) -> Size | None:
    """a / b where that is exact."""
    if a is None or b is None:
        return None
    top, bottom = (Unknown(n, ()) if isinstance(n, int) else n for n in (a, b))
    left = Counter(top.symbols)
    left.subtract(bottom.symbols)
    if min(top.factor, bottom.factor) <= 0 or top.factor % bottom.factor or min(left.values(), default=0) < 0:
        return None
    return volume([Unknown(top.factor // bottom.factor, tuple(left.elements()))])


def _broadcast_pair(a: Size | None, b: Size | None) -> Size | None:
    if a == b or 1 in (a, b):
        return b if a == 1 else a
    match a, b:
        case Unknown(1, [first]), Unknown(1, [second]) if len(joint := {*first, *second}) <= MAX_BROADCAST:
            return Unknown(1, (tuple(sorted(joint)),))
    return next((n for n in (a, b) if isinstance(n, int)), None)
