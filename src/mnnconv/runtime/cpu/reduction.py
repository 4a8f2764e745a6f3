"""Reductions and normalisations. Their kernels see dense memory as [outer, count, inner], whatever its layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from functools import partial

from mnnconv.ir import I32, Node, channels_last, ops
from mnnconv.ir.symbolic import ceil_div, roughly_less
from mnnconv.runtime.cpu.arithmetic import compute
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.script import FUNCTION_COST, PASS_COST, Script
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.layout import dense, scalar
from mnnconv.runtime.planning.view import View

_KINDS = {"sum": "sum", "mean": "sum", "prod": "product", "max": "highest", "min": "lowest"}
STRIP_VECTORS = 4  # as in reduce.c


def _around(x: View, order: Sequence[int], axes: Sequence[int]) -> tuple[int, int, int]:
    """The elements outside, in and inside `axes`, which are neighbours in `order`."""
    count = math.prod(x.shape[axis] for axis in axes)
    inner = math.prod(x.shape[axis] for axis in order[order.index(axes[-1]) + 1 :]) if axes else 1
    return x.size // (count * inner), count, inner


def _reduced(script: Script, x: View, kind: ops.ReduceKind, axes: Collection[int]) -> View:
    """Reduce `axes` to size 1. Axes that are not neighbours in memory take a pass each, the outermost first."""
    order = x.order
    runs = itertools.groupby((axis for axis in order if x.shape[axis] > 1), axes.__contains__)
    for run in [list(run) for chosen, run in runs if chosen]:
        x = _one_pass(script, dense(script, x, order), order, kind, run)
    return x


def _one_pass(
    script: Script,
    x: View,
    order: Sequence[int],
    kind: ops.ReduceKind,
    axes: Sequence[int],
    centre: View | None = None,
) -> View:
    """`x` is dense in `order`. With `centre`, it is the squared distances from that which are reduced."""
    outer, count, inner = _around(x, order, axes)
    y = View.empty([1 if axis in axes else size for axis, size in enumerate(x.shape)], order)
    items = outer * ceil_div(inner, STRIP_VECTORS * script.machine.lanes)
    settings = {"kind": _KINDS[kind], "average": kind == "mean", "count": count, "inner": inner}
    script.call("reduce", items, script.machine.vectors(x.size) * PASS_COST, x=x, centre=centre, y=y, **settings)
    return y


def _without(x: View, axes: Collection[int]) -> View:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    return x.transpose(kept)


def reduce(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.Reduce)
    y = _reduced(b, b[node.inputs[0]], op.kind, op.axes)
    b[node.output] = y if op.keepdims else _without(y, op.axes)
    return f"reduce {op.kind}"


def arg_reduce(node: Node, b: Builder) -> str:
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.ArgReduce)
    order = x.order
    _, count, inner = _around(x, order, [op.axis])
    y = View.empty([1 if axis == op.axis else size for axis, size in enumerate(x.shape)], order, I32)
    b.call(
        "find_extreme", y.size, 2 * x.size, kind=_KINDS[op.kind], x=dense(b, x, order), y=y, count=count, inner=inner
    )
    b[node.output] = y if op.keepdims else _without(y, [op.axis])
    return f"arg{op.kind}"


def softmax(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Softmax)
    x, axis, machine = b[node.inputs[0]], node.op.axis, b.machine
    order = x.order
    outer, count, inner = _around(x, order, [axis])
    if not roughly_less(
        machine.lanes // 2, count * inner
    ):  # vectors would be mostly empty: run them across the other axes
        order = (axis, *(other for other in order if other != axis))
        outer, inner = 1, outer * inner
    x, y = dense(b, x, order), b.dense_output(node.output, order)
    items = outer * machine.vectors(inner)
    b.call("softmax", items, machine.vectors(x.size) * FUNCTION_COST, x=x, y=y, count=count, inner=inner)
    b.allow_in_place(x, y)
    return "softmax"


def layer_norm(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.LayerNorm)
    x, *affine = (b[value] for value in node.inputs)
    order = (*(axis for axis in x.order if axis < op.axis), *range(op.axis, x.rank))
    x, y = dense(b, x, order), b.dense_output(node.output, order)
    vectors = dict(zip(("gamma", "beta"), (dense(b, v) for v in affine), strict=False))
    count = math.prod(x.shape[op.axis :])
    work = b.machine.vectors(x.size) * 2 * PASS_COST
    b.call("layer_norm", x.size // count, work, x=x, y=y, count=count, rms=op.rms, epsilon=op.epsilon, **vectors)
    b.allow_in_place(x, y)
    return "layer norm"


def group_norm(flow: Dataflow, node: Node) -> Step:
    """A scale and a shift per channel, and an activation, are fused into the last pass."""
    reader = flow.sole_reader(node.output)
    affine = reader if reader and reader.op == ops.ChannelAffine(1) and reader.inputs[0] is node.output else None
    layer = fuse_epilogue(flow, affine or node)
    return Step([node, *layer.nodes] if affine else layer.nodes, partial(_group_norm, node, layer))


def _group_norm(node: Node, layer: FusedOp, b: Builder) -> str:
    """The statistics are spread over each group's channels, so that the large passes run along whole pixels."""
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.GroupNorm)
    image = range(2, x.rank)
    order = channels_last(x.rank) if x.order[-1] == 1 else tuple(range(x.rank))
    x = dense(b, x, order)

    def group_means(centre: View | None) -> View:
        by_channel = _one_pass(b, x, order, "mean", image, centre)
        members = by_channel.split(1, op.groups, x.shape[1] // op.groups)
        spread = View.empty((*x.shape[:2], *[1] * len(image)))
        b.copy(_reduced(b, members, "mean", [2]), spread.split(1, *members.shape[1:3]))
        return spread

    mean = group_means(None)
    scale = compute(b, "add", [group_means(mean), scalar(op.epsilon)], function="rsqrt")
    shift = scalar(0)
    if layer.node is not node:
        gamma, shift = (b[v].split(0, x.shape[1], *[1] * len(image)) for v in layer.node.inputs[1:])
        scale = compute(b, "mul", [scale, gamma])
    y = b.output(layer.output, order)
    compute(b, "standardize", [x, mean, scale, shift], y, layer.clip, layer.function, layer.alpha)
    return layer.describe("group norm")
