"""Helpers for raising: they recognise the casts, reshapes and shape arithmetic that lowering adds around an op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from mnnconv.ir import BOOL, I32, I64, Const, Value, ancestors, build, named, ops

#: A size: a number, an axis of a tensor, or None where nothing is known.
Size = int | tuple[Value, int] | None

_RESHAPES = (ops.Reshape, ops.Squeeze, ops.Unsqueeze)
# How far back the searches below go, which keeps raising linear in the size of the file.
_REACH = 8
# The most elements that a tensor of sizes has.
_MAX_SHAPE = 32


def first_form(forms: Mapping[Callable[[Value], Value | None], Any]) -> Callable[[Value], Value]:
    """A function that gives what the first of `forms` makes of a value, or else the value.

    Each form is mapped to the classes of op that it looks for, and is tried only on their results.
    """

    @cache
    def candidates(kind: type) -> list[Callable[[Value], Value | None]]:
        return [form for form, kinds in forms.items() if issubclass(kind, kinds)]

    def apply(y: Value) -> Value:
        kind: type = type(y.op)
        for form in candidates(kind):
            if result := form(y):
                return result
        return y

    return apply


def source_through(y: Value, *kinds: type) -> Value | None:
    """The tensor that ops of these kinds, from the last to the first, made `y` of. It is each one's first input."""
    for kind in kinds:
        if not isinstance(y.op, kind):
            return None
        y = y.inputs[0]
    return y


def again(result: Value, *inputs: Value, **attributes: object) -> Value:
    """The op that gave `result`, under its name, with other inputs and attributes."""
    assert result.node
    with named(result.node.name):
        return replace(result.node.op, **attributes).apply(*inputs)[result.index]


def depends_on_shapes_alone(x: Value) -> bool:
    """Stock computes such values on the CPU."""
    nodes = ancestors([x], stop=lambda value: isinstance(value.op, ops.Shape))
    sources = [x, *(value for node in nodes for value in node.inputs)]
    return all(value.node or isinstance(value, Const) for value in sources)


def was_bool(x: Value) -> Value | None:
    """The bool tensor that `x` is a cast of."""
    return x.inputs[0] if isinstance(x.op, ops.Cast) and x.inputs[0].dtype == BOOL else None


def as_bool(x: Value) -> Value:
    return was_bool(x) or x.astype(BOOL)


def is_zero(x: Value) -> bool:
    """Whether `x` is a constant of zeros, or a broadcast of one."""
    source = x.inputs[0] if isinstance(x.op, ops.Broadcast) else x
    return isinstance(source, Const) and not source.array.any()


def unreshaped(x: Value) -> list[Value]:
    """`x`, and the tensors before it that hold the same elements in the same order."""
    chain = [x]
    while isinstance(chain[-1].op, _RESHAPES) and len(chain) < _REACH:
        chain.append(chain[-1].inputs[0])
    return chain


def with_shape(x: Value, *dims: int | Value) -> Value:
    """A reshape in which a size of 0 means 0."""
    return ops.Reshape(allow_zero=True)(x, build.vector(*dims))


def size_of(x: Value, axis: int) -> Size:
    """The static size of an axis. A dynamic one is given as (tensor, axis), for the earliest tensor that has it."""
    size = x.shape[axis]
    if size is not None:
        return size
    for _ in range(_REACH):
        if not isinstance(x.op, ops.Dense | ops.Pointwise):
            break
        x = x.inputs[0]
    return x, axis


def sizes_of(x: Value) -> list[Size]:
    return [size_of(x, axis) for axis in range(x.rank)]


def sizes_in(shape: Value) -> list[Size]:
    """The elements of a shape tensor, each as a `Size`."""
    return _symbols(shape, _REACH).ravel().tolist() if (shape.type.size or 99) <= 32 else [None]


def wanted_sizes(reshape: Value) -> list[Size]:
    """The sizes that a reshape asks for."""
    return sizes_of(reshape) if reshape.type.static else sizes_in(reshape.inputs[1])


def _symbols(x: Value, reach: int) -> np.ndarray:
    if isinstance(x.op, ops.Cast) and {x.dtype, x.inputs[0].dtype} == {I32, I64} and reach:
        return _symbols(x.inputs[0], reach - 1)
    op, symbols = x.op, np.empty(x.type.sizes, object)
    items: Sequence[Any] = sizes_of(x.inputs[0]) if isinstance(op, ops.Shape) else x.items
    if op and op.copies and reach and len(x.inputs) <= 9:
        moved = x.inputs[op.data]
        parameters = [v.array for v in x.inputs[len(moved) :] if isinstance(v, Const)]
        if len(moved) + len(parameters) == len(x.inputs) and all(0 < (v.type.size or 0) <= _MAX_SHAPE for v in moved):
            nearer = reach // 2 if len(moved) > 1 else reach - 1
            found = op.eval(*(_symbols(v, nearer) for v in moved), *parameters)
            items = found.ravel().tolist() if isinstance(found, np.ndarray) else [found]
    for i, item in enumerate(items):
        symbols.reshape(-1)[i] = item
    return symbols


def same(a: Value, b: Value, reach: int = 3 * _REACH) -> bool:
    """Whether two values are computed by the same ops from the same tensors."""
    compared: set[tuple[Value, Value]] = set()
    pending = [(a, b, reach)]
    while pending:
        a, b, reach = pending.pop()
        if a is b or (a, b) in compared:
            continue
        compared.add((a, b))
        if isinstance(a, Const) and isinstance(b, Const):
            if a.type != b.type or not np.array_equal(a.array, b.array):
                return False
        elif not reach or a.op is None or (a.op, a.index, len(a.inputs)) != (b.op, b.index, len(b.inputs)):
            return False
        pending += [(x, y, reach - 1) for x, y in zip(a.inputs, b.inputs, strict=True)]
    return True


def reversed_positions(x: Value, axis: int) -> Value:
    """The indices that gather an axis backwards."""
    return x.dim(axis) - 1 - build.arange(x.dim(axis))


def is_size(x: Value) -> bool:
    """Whether a small integer tensor is known to hold nothing negative."""
    return all(size is not None and (isinstance(size, tuple) or size >= 0) for size in sizes_in(x))


def reshaped(x: Value, shape: Value, *, allow_zero: bool = False) -> Value:
    """A reshape of `x`, merged with the reshapes before it. If it undoes them, the tensor before them."""
    y = ops.Reshape(allow_zero)(x, shape)
    wanted = sizes_of(y) if y.type.static else sizes_in(shape)
    if not allow_zero:
        wanted = [size_of(x, axis) if size == 0 and x.shape[axis] != 0 else size for axis, size in enumerate(wanted)]
    chain = unreshaped(x)
    for earlier in reversed(chain):
        have = sizes_of(earlier)
        if len(have) == len(wanted) and all(want in (-1, size) for want, size in zip(wanted, have, strict=True)):
            return earlier
    if (product := _with_leading_axes(chain[-1], wanted)) is not None:
        return product
    if len(chain) > 1 and y.type.static and y.type.size:
        return chain[-1].reshape(*y.type.sizes)
    if len(chain) > 1 and (allow_zero or (None not in shape.items and 0 not in shape.items)):
        return ops.Reshape(allow_zero)(chain[-1], shape)
    return y


def _with_leading_axes(y: Value, wanted: Sequence[Size]) -> Value | None:
    """A dense layer between a flattening reshape and its inverse, as that layer on the unflattened tensor."""
    if y.node is None or not isinstance(y.op, ops.Dense) or list(wanted[-1:]) != [y.shape[-1]]:
        return None
    chain = unreshaped(y.inputs[0])
    measured = [size[0] for size in wanted if isinstance(size, tuple) and unreshaped(size[0])[-1] is chain[-1]]
    for x in (*chain[1:], *measured):
        if x.rank == len(wanted) and sizes_of(x)[:-1] == list(wanted[:-1]):
            with named(y.node.name):
                return y.op(x, *y.inputs[1:])
    return None
