"""Reductions, softmax and normalisations: kernels that combine the elements of rows."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from mnnconv.ir import Node, ops
from mnnconv.ir.symbolic import ceil_div, hint, same
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.formula import Source, source
from mnnconv.runtime.gpu.script import Script, loops
from mnnconv.runtime.planning.layout import reshaped
from mnnconv.runtime.planning.view import View

GROUP = 256
LONG_ROW = 4096  # from here on, one work-group is slow over a row
MAX_POSITIONS = 1 << 24  # as in `find_extreme`
_KINDS = {"sum": "sum", "mean": "sum", "prod": "product", "max": "highest", "min": "lowest"}
_TEAMS = {"none": 1, "fast": 3, "wide": 9}


def over_rows(script: Script, kernel: str, x: View, y: View, mask: View | None = None, **settings: Any) -> None:
    """The rows lie along the last axis, in which `y` has one element if the kernel reduces."""
    views = {name: in_precision(script, view) for name, view in {"x": x, "mask": mask}.items() if view} | {"y": y}
    x = views["x"]
    order = [axis for axis in x.order if axis != x.rank - 1]
    nest = loops([x.shape[i] for i in order], **{name: [v.strides[i] for i in order] for name, v in views.items()})
    steps = {f"{name}_step": view.strides[-1] for name, view in views.items() if view.shape[-1] > 1}
    defines, arguments = [], {**views, **nest, **steps, **settings}
    if kernel != "find_extreme" and not mask and (filling := _filling(script, x.transpose((*order, x.rank - 1)))):
        defines, arguments = filling.defines, filling.arguments | arguments
    launch_teams(script, kernel, x, defines, arguments)


def launch_teams(script: Script, kernel: str, x: View, defines: Sequence[str], arguments: dict[str, Any]) -> None:
    """Launch a kernel of rows.cl with the best size of team for the rows of `x`."""
    device, length, count = script.context.device, x.shape[-1], x.size // x.shape[-1]
    group = min(GROUP, 1 << device.largest_group.bit_length() - 1)

    def emit(target: Script, team: int) -> None:
        items, sizes = (ceil_div(count, group // team) * group,), {"count": count, "length": length, "team": team}
        target.launch(f"rows.{kernel}", items, group, [f"GROUP={group}", *defines], **sizes, **arguments)

    # Enough items to fill the device, and enough to read a row in whole cache lines if its elements are adjacent.
    ideal = min(max(device.units * 4 * group / hint(count), 16 if x.adjacent else 1), max(hint(length) / 2, 1))
    teams = sorted((1 << power for power in range(group.bit_length())), key=lambda team: abs(math.log(team / ideal)))
    problem = f"{kernel} {count}x{length} {x.adjacent} {len(defines)}"
    script.choose(problem, teams[: _TEAMS[script.context.tuning]], emit)


def _filling(script: Script, x: View) -> Source | None:
    """How a kernel computes the rows `x` as it reads them, if they have yet to be computed and are a whole tensor."""
    whole = same(x.size * x.itemsize, x.buffer.size) and same(x.unbroadcast().size, x.size)
    if not (whole and hint(x.shape[-1]) <= LONG_ROW and (found := script.formula_of(x))):
        return None
    script.take_over(x, stores=True)
    formula, x = found
    return source(formula, x, range(x.rank), lanes=1)


def in_precision(script: Script, x: View) -> View:
    """`x` in the dtype of the floats that kernels store. A broadcast axis is not expanded."""
    if x.dtype == script.context.float_dtype:
        return x
    return vec4.copied(script, x.unbroadcast(), script.context.float_dtype).broadcast(x.shape)


def as_rows(script: Script, x: View, axes: Sequence[int]) -> View:
    """The other axes, and then `axes` as one."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in axes))
    return reshaped(script, x.transpose((*kept, *axes)), shape)


def _reduced_output(b: Builder, node: Node, axes: Collection[int], keepdims: bool) -> View:
    """A reduction's result as rows of one element. It is row-major, so that a pooled image is a matrix."""
    y = b.dense_output(node.output)
    kept = y.transpose([axis for axis in range(y.rank) if axis not in axes]) if keepdims else y
    return kept.unsqueeze(kept.rank)


def reduce(node: Node, b: Builder) -> str:
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.Reduce)
    rows = as_rows(b, x, [axis for axis in x.order if axis in op.axes])
    y = _reduced_output(b, node, op.axes, op.keepdims)
    over_rows(b, "reduce", rows, y, kind=_KINDS[op.kind], average=op.kind == "mean")
    return f"reduce {op.kind}"


def can_rank(node: Node) -> bool:
    assert isinstance(node.op, ops.ArgReduce)
    return node.inputs[0].type.sizes[node.op.axis] <= MAX_POSITIONS


def arg_reduce(node: Node, b: Builder) -> str:
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.ArgReduce)
    y = _reduced_output(b, node, [op.axis], op.keepdims)
    over_rows(b, "find_extreme", x.move(op.axis, -1), y, kind=_KINDS[op.kind])
    return f"arg{op.kind}"


def softmax(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Softmax)
    x, axis = b[node.inputs[0]], node.op.axis
    over_rows(b, "softmax", x.move(axis, -1), b.output(node.output, x.order).move(axis, -1), factor=1)
    return "softmax"
