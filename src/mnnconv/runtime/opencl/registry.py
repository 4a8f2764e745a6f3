"""Which nodes the OpenCL backend runs, and the function that makes a step of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import numpy as np

from mnnconv.ir import BOOL, DTYPES, F32, I32, INT_MAX, Const, Node, Op, ops
from mnnconv.runtime.opencl import attention, dense, elementwise, reduction, separable
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.convolution import can_convolve, convolution
from mnnconv.runtime.opencl.images import sampling
from mnnconv.runtime.opencl.script import MAX_LOOPS
from mnnconv.runtime.opencl.windows import planar
from mnnconv.runtime.planning import movement
from mnnconv.runtime.planning.flow import Flow, Step

FLOATS, WORDS = {F32}, {F32, I32, BOOL}
# Positions are 32-bit, and filling a quad can make a tensor four times as large.
MAX_SIZE = INT_MAX // 4


class Entry(NamedTuple):
    """`dtypes` are those that the op's data may have."""

    step: Callable[[Flow, Node], Step[Builder]]
    dtypes: Collection[np.dtype] = FLOATS
    condition: Callable[[Node], bool] = lambda node: True


def _alone(emit: Callable[[Node, Builder], str]) -> Callable[[Flow, Node], Step[Builder]]:
    return lambda flow, node: Step([node], partial(emit, node))


def _settled(node: Node) -> bool:
    return all(isinstance(x, Const) for x in node.inputs[1:])


ENTRIES: dict[type[Op], Entry] = {
    **dict.fromkeys([ops.Conv, ops.ConvTranspose], Entry(convolution, FLOATS, can_convolve)),
    ops.Dense: Entry(dense.dense, FLOATS, dense.can_multiply),
    ops.MatMul: Entry(dense.matmul, FLOATS, dense.can_multiply),
    **dict.fromkeys([ops.Pool, ops.Resize], Entry(sampling, FLOATS, lambda node: planar(node) and _settled(node))),
    ops.Reduce: Entry(_alone(reduction.reduce)),
    ops.ArgReduce: Entry(_alone(reduction.arg_reduce), FLOATS, reduction.can_rank),
    ops.Softmax: Entry(_alone(reduction.softmax)),
    ops.LayerNorm: Entry(_alone(reduction.layer_norm)),
    ops.GroupNorm: Entry(_alone(reduction.group_norm)),
    ops.Cast: Entry(_alone(elementwise.cast), DTYPES),
    **dict.fromkeys([ops.Quantize, ops.Dequantize], Entry(_alone(elementwise.quantization), DTYPES)),
    ops.Gather: Entry(_alone(elementwise.gather), DTYPES),
    ops.Transpose: Entry(_alone(movement.transpose), DTYPES),
    ops.Broadcast: Entry(_alone(movement.broadcast), DTYPES),
    ops.Slice: Entry(_alone(movement.strided_slice), DTYPES, _settled),
    ops.Concat: Entry(_alone(movement.concat), DTYPES),
    ops.Tile: Entry(_alone(movement.tile), DTYPES, lambda node: 2 * node.inputs[0].rank <= MAX_LOOPS),
    ops.Pad: Entry(_alone(movement.pad), DTYPES, movement.can_pad),
    **dict.fromkeys([ops.Reshape, ops.Squeeze, ops.Unsqueeze], Entry(_alone(movement.reshape), DTYPES)),
    **dict.fromkeys(
        [ops.Unary, ops.Binary, ops.Select, ops.Clip, ops.LeakyRelu, ops.Elu, ops.ChannelAffine, ops.PRelu],
        Entry(elementwise.elementwise, WORDS, elementwise.can_compute),
    ),
}


def supports(node: Node) -> bool:
    entry = ENTRIES.get(type(node.op))
    if entry is None or any(x.dtype not in entry.dtypes for x in node.inputs[node.op.data]):
        return False
    types = [*(x.type for x in node.inputs), *node.types]
    return all(len(t.shape) <= MAX_LOOPS and math.prod(t.sizes) <= MAX_SIZE for t in types) and entry.condition(node)


def step_from(flow: Flow, node: Node) -> Step[Builder]:
    return attention.match(flow, node) or separable.match(flow, node) or ENTRIES[type(node.op)].step(flow, node)
