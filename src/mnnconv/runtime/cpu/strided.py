"""Copies and element-wise arithmetic between strided views: the tools that the ops are built from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.ir import F32, ops
from mnnconv.runtime.cpu.script import Script, nest
from mnnconv.runtime.cpu.tensor import Tensor, merge_axes

# The elements in a patch, the unit of work: few enough for a second pass to find them in the first-level cache.
PATCH = 4096
# A transposed patch is about square, so that both sides use whole cache lines.
TRANSPOSED_COLUMNS = 64
# Cycles per vector of a pass through the second-level cache, and of a transcendental function.
PASS_COST, FUNCTION_COST = 4, 20

NO_CLIP = ops.Clip()


def scalar(number: float, dtype: np.dtype = F32) -> Tensor:
    return Tensor.of(np.array(number, dtype))


def _loops(y: Tensor, operands: Sequence[Tensor]) -> list[list[int]]:
    """In the order of `y`'s memory, and at least two."""
    order = y.order
    loops = merge_axes([y.shape[i] for i in order], *([x.strides[i] for i in order] for x in (y, *operands)))
    return loops + [[1] * (2 + len(operands)) for _ in range(2 - len(loops))]


def _walk(loops: list[list[int]], names: Sequence[str], rows: int | None = None) -> tuple[int, dict[str, Any]]:
    """The number of patches, and the arguments that describe them. Loop `rows` is the second axis of a transpose."""
    columns = min(loops[0][0], PATCH)
    if rows is not None:
        columns = min(columns, TRANSPOSED_COLUMNS * max(1, TRANSPOSED_COLUMNS // loops[rows][0]))
    elif columns * loops[1][0] < TRANSPOSED_COLUMNS:
        rows = max(range(1, len(loops)), key=lambda i: loops[i][0])
    loops.insert(1, loops.pop(rows or 1))
    height = PATCH // columns
    if height > 16:
        height -= height % 16
    loop_nest, strides, rounds = nest(loops, *names)
    width, length = loops[0][0], loops[1][0]
    items = rounds // (width * length) * math.ceil(width / columns) * math.ceil(length / height)
    return items, {"shape": {"loops": loop_nest, "patch_columns": columns, "patch_rows": height}, **strides}


def copy(script: Script, x: Tensor, y: Tensor) -> None:
    """y = x, broadcast."""
    if not y.size:
        return
    loops = _loops(y, [x if x.shape == y.shape else x.broadcast(y.shape)])
    rows = None if loops[0][2] in (0, 1) else next((i for i, loop in enumerate(loops) if loop[2] == 1), None)
    items, walk = _walk(loops, ("y_strides", "x_strides"), rows)
    script.call("copy", items, script.machine.vectors(y.size) * PASS_COST, x=x, y=y, size=y.itemsize, **walk)


def relaid(script: Script, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """A dense copy, with its axes in `order`."""
    y = Tensor.empty(x.shape, order, x.itemsize)
    copy(script, x, y)
    return y


def dense(script: Script, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """`x` if it is dense with its axes in `order`, and otherwise a copy that is."""
    return x if (x if order is None else x.transpose(order)).contiguous else relaid(script, x, order)


def adjacent(script: Script, x: Tensor) -> Tensor:
    """`x` if its last axis has a stride of one, and otherwise a row-major copy."""
    return x if x.adjacent else relaid(script, x)


def pitched(script: Script, x: Tensor) -> Tensor:
    """`x` if it is a matrix of evenly spaced rows, and otherwise a row-major copy."""
    return relaid(script, x) if x.pitch is None else x


def reshaped(script: Script, x: Tensor, shape: Sequence[int]) -> Tensor:
    """A view if there can be one, and otherwise a row-major copy."""
    if view := x.reshape(shape):
        return view
    return relaid(script, x).view(shape, Tensor.empty(shape).strides)


def padded(script: Script, x: Tensor, widths: Sequence[tuple[int, int]], order: Sequence[int] | None = None) -> Tensor:
    """A copy of `x` amid zeros."""
    y = Tensor.empty([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], order)
    surround(script, x, y, widths, scalar(0))
    return y


def surround(script: Script, x: Tensor, y: Tensor, widths: Sequence[tuple[int, int]], fill: Tensor) -> None:
    """Write `x` into `y`, and `fill` into the margins."""
    for axis, (before, after) in enumerate(widths):
        end = before + x.shape[axis]
        if before:
            copy(script, fill, y.slice(axis, 0, before))
        if after:
            copy(script, fill, y.slice(axis, end, None))
        y = y.slice(axis, before, end)
    copy(script, x, y)


def leading_order(shape: Sequence[int], operands: Sequence[Tensor]) -> tuple[int, ...]:
    """The order of the operand that a result should follow: the largest, and rather one that a kernel laid out."""

    def weight(x: Tensor) -> tuple[int, bool]:
        return math.prod(size for size, stride in zip(x.shape, x.strides, strict=True) if stride), x.buffer.temporary

    leader = max(operands, key=weight)
    missing = len(shape) - leader.rank
    return (*range(missing), *(axis + missing for axis in leader.order))


def compute(
    script: Script,
    op: str,
    operands: Sequence[Tensor],
    y: Tensor | None = None,
    clip: ops.Clip = NO_CLIP,
    function: str = "identity",
    alpha: float = 0,
) -> Tensor:
    """y = function(clip(op(*operands))), by the names in `operations.h` and `epilogue.h`.

    The innermost axis of `y` has a stride of one.
    """
    if y is None:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        y = Tensor.empty(shape, leading_order(shape, operands))
    views = [_along(script, x, y) for x in operands]
    names = "abc"[: len(views)]
    items, walk = _walk(_loops(y, views), [f"{name}_strides" for name in "y" + names])
    work = script.machine.vectors(y.size) * (PASS_COST * len(views) + FUNCTION_COST * (function != "identity"))
    settings = {"op": op, "low": clip.low, "high": clip.high, "function": function, "alpha": alpha}
    script.call("elementwise", items, work, y=y, **dict(zip(names, views, strict=True)), **settings, **walk)
    for x in views:
        if x.buffer.temporary and not y.buffer.overwrites:
            script.offer(x, y)
    return y


def _along(script: Script, x: Tensor, y: Tensor) -> Tensor:
    """`x` broadcast to `y`, with a stride of zero or one along the innermost axis of `y`."""
    view = x.broadcast(y.shape)
    order = y.order
    innermost = next((axis for axis in reversed(order) if y.shape[axis] > 1), None)
    if innermost is None or view.strides[innermost] in (0, 1):
        return view
    own = view.view([size if stride else 1 for size, stride in zip(y.shape, view.strides, strict=True)], view.strides)
    return relaid(script, own, order).broadcast(y.shape)
