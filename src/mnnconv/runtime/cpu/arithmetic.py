"""Element-wise arithmetic between strided views."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.ir import ops
from mnnconv.runtime.cpu.loops import loops_of, walk_of
from mnnconv.runtime.cpu.script import FUNCTION_COST, PASS_COST, Script
from mnnconv.runtime.planning.layer import NO_CLIP
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import leading_order, relaid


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
    items, walk = walk_of(loops_of(y, views), [f"{name}_strides" for name in "y" + names])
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
