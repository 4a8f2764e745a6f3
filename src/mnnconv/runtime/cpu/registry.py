"""Which nodes the CPU backend runs, and the function that makes a step of each."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

import numpy as np

from mnnconv.ir import BOOL, F32, I8, I32, INT_MAX, U8, Const, Node, Op, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.runtime.cpu import attention, dense, images, int8, ranking, reduction, separable
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.convolution import convolution
from mnnconv.runtime.cpu.elementwise import can_compute, cast, elementwise
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.gather import can_gather, can_scatter, gather, gather_nd, scatter_nd
from mnnconv.runtime.cpu.recurrent import recurrent
from mnnconv.runtime.planning import movement

MAX_RANK = 10  # as in loops.h
MAX_WINDOW_LINES = 4096  # the depthwise kernel lists them on its stack
FLOATS, WORDS, ANY = {F32}, {F32, I32, BOOL}, {F32, I32, BOOL, I8, U8}


@dataclass(frozen=True)
class Entry:
    """`dtypes` are those that the op's data may have."""

    step: Callable[[Flow, Node], Step]
    dtypes: Collection[np.dtype]
    condition: Callable[[Node], bool] = lambda node: True


def alone(emit: Callable[[Node, Builder], str]) -> Callable[[Flow, Node], Step]:
    """For an op that is fused with nothing."""
    return lambda flow, node: Step([node], partial(emit, node))


def _constant_parameters(node: Node) -> bool:
    return all(isinstance(x, Const) for x in node.inputs[1:])


def _half_rank(node: Node) -> bool:
    """For ops that see each axis as two."""
    return node.inputs[0].rank <= MAX_RANK // 2


def _can_convolve(node: Node) -> bool:
    kernel = node.inputs[1].type.sizes[2:]
    return _half_rank(node) and (len(kernel) == 1 or kernel[0] <= MAX_WINDOW_LINES)


ENTRIES: dict[type[Op], Entry] = {
    ops.Conv: Entry(convolution, FLOATS, _can_convolve),
    ops.ConvTranspose: Entry(convolution, FLOATS, _can_convolve),
    ops.Dense: Entry(dense.dense, FLOATS),
    ops.MatMul: Entry(dense.matmul, FLOATS, lambda node: node.output.rank < MAX_RANK),
    ops.Pool: Entry(alone(images.pool), FLOATS),
    ops.Resize: Entry(alone(images.resize), FLOATS, _constant_parameters),
    ops.Reduce: Entry(alone(reduction.reduce), FLOATS),
    ops.ArgReduce: Entry(alone(reduction.arg_reduce), FLOATS),
    ops.TopK: Entry(alone(ranking.top_k), FLOATS),
    FixedSizeNMS: Entry(alone(ranking.fixed_size_nms), FLOATS),
    ops.Softmax: Entry(alone(reduction.softmax), FLOATS),
    ops.LayerNorm: Entry(alone(reduction.layer_norm), FLOATS),
    ops.GroupNorm: Entry(reduction.group_norm, FLOATS),
    ops.Cast: Entry(alone(cast), ANY, lambda node: node.output.dtype in ANY),
    ops.Transpose: Entry(alone(movement.transpose), ANY),
    ops.Broadcast: Entry(alone(movement.broadcast), ANY),
    ops.Slice: Entry(alone(movement.strided_slice), ANY, _constant_parameters),
    ops.Concat: Entry(alone(movement.concat), ANY),
    ops.Tile: Entry(alone(movement.tile), ANY, _half_rank),
    ops.Pad: Entry(alone(movement.pad), ANY, movement.can_pad),
    ops.Gather: Entry(alone(gather), ANY, can_gather),
    ops.GatherND: Entry(alone(gather_nd), ANY, lambda node: node.op == ops.GatherND() and can_gather(node)),
    ops.ScatterND: Entry(alone(scatter_nd), ANY, can_scatter),
    **dict.fromkeys([ops.Reshape, ops.Squeeze, ops.Unsqueeze], Entry(alone(movement.reshape), ANY)),
    **dict.fromkeys([ops.Quantize, ops.Dequantize], Entry(int8.conversion, ANY, int8.converts)),
    **dict.fromkeys([ops.RNN, ops.LSTM, ops.GRU], Entry(alone(recurrent), FLOATS)),
    **dict.fromkeys(
        [ops.Unary, ops.Binary, ops.Select, ops.Clip, ops.LeakyRelu, ops.Elu, ops.ChannelAffine, ops.PRelu],
        Entry(elementwise, WORDS, can_compute),
    ),
}

#: Patterns of several ops, each tried at the first node of its pattern before that node's own entry.
FUSIONS: list[Callable[[Flow, Node], Step | None]] = [int8.match, attention.match, separable.match]


def supports(node: Node) -> bool:
    entry = ENTRIES.get(type(node.op))
    if entry is None or not {x.dtype for x in node.inputs[node.op.data]}.issubset(entry.dtypes):
        return False
    shapes = [x.type.sizes for x in node.inputs] + [t.sizes for t in node.types]
    fits = max(map(len, shapes)) <= MAX_RANK and max(map(math.prod, shapes)) <= INT_MAX
    return fits and all(x.dtype in ANY or isinstance(x, Const) for x in node.inputs) and entry.condition(node)


def step_from(flow: Flow, node: Node) -> Step:
    for match in FUSIONS:
        if step := match(flow, node):
            return step
    return ENTRIES[type(node.op)].step(flow, node)
