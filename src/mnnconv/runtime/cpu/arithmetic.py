"""Element-wise arithmetic between strided views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mnnconv.ir import F32, I8, I32, Type, ops
from mnnconv.ir.symbolic import is_symbolic, roughly_less
from mnnconv.ir.types import broadcast
from mnnconv.runtime.cpu.loops import loops_of, walk_of
from mnnconv.runtime.cpu.script import FUNCTION_COST, PASS_COST, Script
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.runtime.planning.layout import dense, dense_copy, leading_order
from mnnconv.runtime.planning.view import View

JOINED_ROWS = 64


def compute(
    script: Script,
    op: str,
    operands: Sequence[View],
    y: View | None = None,
    clip: ops.Clip = NO_CLIP,
    function: str = "identity",
    alpha: float = 0,
    dtype: np.dtype = F32,
) -> View:
    """y = function(clip(op(*operands))), by the names in `operations.h` and `epilogue.h`.

    The innermost axis of `y` has a stride of one. Without `y`, the result is a new tensor of `dtype`.
    """
    if y is None:
        shape = Type(dtype, broadcast(*(x.shape for x in operands))).sizes
        y = View.empty(shape, leading_order(shape, operands), dtype)
    views = [_along(script, x, y) for x in operands]
    settings = {"op": op, "low": clip.low, "high": clip.high, "function": function, "alpha": alpha}
    loops = loops_of(y, views)
    if loops[1][0] == 1 or not roughly_less(loops[0][0], script.machine.lanes):
        _call(script, views, y, settings)
        for x in views:
            if x.buffer.temporary and not y.buffer.overwrites:
                script.allow_in_place(x, y)
        return y
    # Rows shorter than a vector. In place, each load would wait for the store of the row before, which it overlaps.
    for *parts, target in _longer_rows(script, [*views, y], loops):
        _call(script, parts, target, settings)
    return y


def _call(script: Script, operands: Sequence[View], y: View, settings: dict[str, Any]) -> None:
    names = "abcd"[: len(operands)]
    items, walk = walk_of(loops_of(y, operands), [f"{name}_strides" for name in "y" + names])
    cost = PASS_COST * len(operands) + (0 if settings["function"] == "identity" else FUNCTION_COST)
    tensors = dict(zip(names, operands, strict=True))
    script.call("elementwise", items, script.machine.vectors(y.size) * cost, y=y, **tensors, **settings, **walk)


def _longer_rows(script: Script, tensors: list[View], loops: list[list[int]]) -> list[list[View]]:
    """The operands and the output with each JOINED_ROWS rows merged into one, and then their remaining rows.

    Layouts that do not allow this are returned as they are.
    An operand with an element per column, such as a picture's mean colour, is repeated to the new length.
    """
    (columns, y_step, *steps), (rows, y_stride, *strides), *outer = loops
    layouts = list(zip([*steps, y_step], [*strides, y_stride], strict=True))
    if outer or is_symbolic(columns) or any(layout not in [(1, columns), (1, 0), (0, 0)] for layout in layouts):
        return [tensors]
    # A symbolic count always leaves some rows over, so that one plan serves every remainder.
    whole = (rows - 1 if is_symbolic(rows) else rows) // JOINED_ROWS
    rest = rows - whole * JOINED_ROWS
    if not whole:
        return [tensors]
    length = JOINED_ROWS * columns
    bodies, tails = [], []
    for x, (step, stride) in zip(tensors, layouts, strict=True):
        source = dense_copy(script, x.view((JOINED_ROWS, columns), (0, 1))) if step and not stride else x
        bodies.append(source.view((whole, length), (JOINED_ROWS * stride, step)))
        tails.append(source.view((rest * columns,), (step,), whole * JOINED_ROWS * stride))
    return [bodies, tails] if rest else [bodies]


def _along(script: Script, x: View, y: View) -> View:
    """`x` broadcast to `y`, with a stride of zero or one along the innermost axis of `y`."""
    view = x.broadcast(y.shape)
    order = y.order
    innermost = next((axis for axis in reversed(order) if y.shape[axis] > 1), None)
    if innermost is None or view.strides[innermost] in (0, 1):
        return view
    return dense_copy(script, view.unbroadcast(), order).broadcast(y.shape)


def widen(script: Script, x: View) -> View:
    """Bytes as int32."""
    return _convert(script, "from_signed_byte" if x.dtype == I8 else "from_unsigned_byte", x, I32)


def narrow(script: Script, x: View, dtype: np.dtype) -> View:
    """The low byte of each int32."""
    return _convert(script, "to_byte", x, dtype)


def _convert(script: Script, kind: str, x: View, dtype: np.dtype) -> View:
    order = x.order
    y = View.empty(x.shape, order, dtype)
    script.call("convert", y.size, y.size // 4, kind=kind, x=dense(script, x, order), y=y)
    return y
