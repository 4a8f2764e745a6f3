"""Ops that a session leaves to NumPy, in terms of those that have kernels. Integer results are the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from mnnconv.ir import BOOL, F32, I32, Const, Node, Value, build, ops

_COMBINE: dict[str, ops.BinaryKind] = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
_OVERFLOW = ops.Assert("its int64 result does not fit in the 32 bits that MNN computes in")
_INT32_END = 2.0**31


def with_kernels(node: Node) -> Value | None:
    """For a node of static shapes that has no kernel."""
    if len(node.types) != 1:
        return None
    if not node.output.type.size:
        return Const(np.zeros(node.output.type.sizes, node.output.dtype))
    if isinstance(node.op, ops.Reshape):  # to a scalar, as no kernel takes the empty tensor that is its shape
        return _shaped_as(node, node.inputs[0]) if not node.output.rank else None
    if not all(x.type.size for x in node.inputs):
        return None
    match node.op, node.inputs:
        case ops.CheckedCast(), [x]:
            inside = ops.Binary("and")(ops.Binary("ge")(x, -_INT32_END), ops.Binary("lt")(x, _INT32_END))
            return _checked(x.astype(I32), inside)
        case ops.CheckedBinary("add" | "sub" | "mul" as kind), [a, b]:
            y = ops.Binary(kind)(a, b)
            return _checked(y, _fits(y, ops.Binary(kind)(a.astype(F32), b.astype(F32))))
        case ops.CheckedReduce("sum", axes), [x]:
            return _shaped_as(node, _checked_sum(x, axes))
        case ops.CheckedReduce("prod", axes), [x]:
            return _shaped_as(node, _checked_product(x, axes))
        case ops.Reduce(kind, axes), [x] if x.dtype != F32 and kind != "mean":
            return _shaped_as(node, _reduced(x.astype(I32), ops.Binary(_COMBINE[kind]), axes).astype(x.dtype))
        case ops.ArgReduce(axis, kind), [x] if x.dtype != F32:
            return _shaped_as(node, _first_extreme(x.astype(I32), kind, axis))
        case ops.CumSum() as op, [x] if x.dtype != BOOL:
            return _running_sum(op, x if x.dtype == F32 else x.astype(I32)).astype(x.dtype)
        case ops.GatherElements(axis), [x, indices]:
            return ops.GatherND()(x, _coordinates(indices, axis))
        case ops.ScatterElements(axis, "replace"), [x, indices, updates]:
            return ops.ScatterND()(x, _coordinates(indices, axis), updates)
        case ops.Unary("abs"), [x] if x.dtype == I32:
            return ops.Binary("max")(x, -x)
        case ops.Unary("sign"), [x] if x.dtype == I32:
            return ops.Binary("min")(ops.Binary("max")(x, -1), 1)
    return None


def _shaped_as(node: Node, y: Value) -> Value:
    return y.reshape(*node.output.type.sizes) if node.output.rank else y.squeeze(*range(y.rank))


def _reduced(x: Value, combine: Callable[[Value, Value], Value], axes: Sequence[int]) -> Value:
    """Each round combines the two halves of an axis, until it has a size of 1."""
    for axis in axes:
        while (size := x.type.sizes[axis]) > 1:
            half = size // 2
            combined = combine(x.slice(axis, 0, half), x.slice(axis, half, 2 * half))
            x = build.concat([combined, x.slice(axis, size - 1)], axis) if size % 2 else combined
    return x


def _checked(y: Value, holds: Value) -> Value:
    """`y`, in a run where all of `holds` is true."""
    return _OVERFLOW(y, ops.Binary("gt")(build.reduce("min", holds.astype(F32)), 0))


def _fits(wrapped: Value, rounded: Value) -> Value:
    """From a result in int32 and the same in floats. Wrapping moves it by 2^32 or more, and rounding by far less."""
    return ops.Binary("lt")(ops.Unary("abs")(rounded - wrapped.astype(F32)), _INT32_END)


def _checked_sum(x: Value, axes: tuple[int, ...]) -> Value:
    """Partial sums may wrap, if as many do upwards as downwards."""
    wraps: list[Value] = [Const(np.float32(0))]

    def add(a: Value, b: Value) -> Value:
        y = a + b
        lost = (a.astype(F32) + b.astype(F32) - y.astype(F32)) / (2 * _INT32_END)
        wraps.append(build.reduce("sum", ops.Unary("round")(lost), axes, keepdims=True))
        return y

    total = _reduced(x, add, axes)
    return _checked(total, ops.Binary("eq")(sum(wraps[1:], wraps[0]), 0))


def _checked_product(x: Value, axes: tuple[int, ...]) -> Value:
    """With a factor of zero it fits, although the product of the floats may be NaN."""
    product, floats = _reduced(x, ops.Binary("mul"), axes), x.astype(F32)
    has_zero = ops.Binary("eq")(build.reduce("min", ops.Unary("abs")(floats), axes, keepdims=True), 0)
    fits = _fits(product, build.reduce("prod", floats, axes, keepdims=True))
    return _checked(product, ops.Binary("or")(fits, has_zero))


def _first_extreme(x: Value, kind: ops.BinaryKind, axis: int) -> Value:
    size = x.type.sizes[axis]
    positions = Const(np.indices(x.type.sizes, I32, sparse=True)[axis])
    is_extreme = ops.Binary("eq")(x, _reduced(x, ops.Binary(kind), [axis]))
    return _reduced(ops.Select()(is_extreme, positions, Const(np.int32(size))), ops.Binary("min"), [axis])


def _running_sum(op: ops.CumSum, x: Value) -> Value:
    """Each round doubles the number of terms that an element has summed."""
    size = x.type.sizes[op.axis]

    def shifted(y: Value, steps: int) -> Value:
        kept = y.slice(op.axis, steps) if op.reverse else y.slice(op.axis, 0, size - steps)
        widths = [(0, 0)] * y.rank
        widths[op.axis] = (0, steps) if op.reverse else (steps, 0)
        return build.pad(kept, widths)

    if op.exclusive:
        x = shifted(x, 1) if size > 1 else Const(np.zeros(x.type.sizes, x.dtype))
    for power in range((size - 1).bit_length()):
        x = x + shifted(x, 1 << power)
    return x


def _coordinates(indices: Value, axis: int) -> Value:
    """Each element's own coordinates along a new last axis, with its value in place of that of `axis`."""
    parts: list[Value] = [Const(own) for own in np.indices(indices.type.sizes, I32)]
    parts[axis] = indices.astype(I32)
    return build.stack(parts, indices.rank)
