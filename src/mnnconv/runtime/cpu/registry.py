"""The ops that the CPU backend runs."""

from __future__ import annotations

from mnnconv.ir import BOOL, F32, I8, I32, INT_MAX, U8, Node, Op, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.runtime.block_dense import BlockDense
from mnnconv.runtime.cpu import attention, blocks, dense, images, int8, ranking, reduction, separable
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.convolution import convolution
from mnnconv.runtime.cpu.dataflow import Dataflow
from mnnconv.runtime.cpu.elementwise import can_compute, cast, elementwise
from mnnconv.runtime.cpu.gather import assertion, can_gather, can_scatter, gather, gather_nd, scatter_nd
from mnnconv.runtime.cpu.recurrent import recurrent
from mnnconv.runtime.planning.append import Append, append
from mnnconv.runtime.planning.registry import (
    ELEMENTWISE,
    Entry,
    Registry,
    constant_parameters,
    movement_entries,
    unfused,
)

MAX_RANK = 10  # as in loops.h
MAX_WINDOW_LINES = 4096  # the depthwise kernel lists them on its stack
FLOATS, WORDS, ANY = {F32}, {F32, I32, BOOL}, {F32, I32, BOOL, I8, U8}


def _can_convolve(node: Node) -> bool:
    """The view of all windows has two axes for each of the input's."""
    kernel = node.inputs[1].type.sizes[2:]
    return 2 * node.inputs[0].rank <= MAX_RANK and (len(kernel) == 1 or kernel[0] <= MAX_WINDOW_LINES)


def _has_spare_axis(node: Node) -> bool:
    return node.output.rank < MAX_RANK


ENTRIES: dict[type[Op], Entry] = {
    ops.Conv: Entry(convolution, FLOATS, _can_convolve),
    ops.ConvTranspose: Entry(convolution, FLOATS, _can_convolve),
    ops.Dense: Entry(dense.dense, FLOATS),
    BlockDense: Entry(blocks.step, FLOATS),
    ops.MatMul: Entry(dense.matmul, FLOATS, _has_spare_axis),
    ops.Attention: Entry(unfused(attention.attention), FLOATS, _has_spare_axis),
    ops.Rotary: Entry(unfused(attention.rotary), FLOATS),
    ops.Pool: Entry(unfused(images.pool), FLOATS),
    ops.Resize: Entry(unfused(images.resize), FLOATS, constant_parameters),
    ops.Reduce: Entry(unfused(reduction.reduce), FLOATS),
    ops.ArgReduce: Entry(unfused(reduction.arg_reduce), FLOATS),
    ops.TopK: Entry(unfused(ranking.top_k), FLOATS),
    FixedSizeNMS: Entry(unfused(ranking.fixed_size_nms), FLOATS),
    ops.Softmax: Entry(unfused(reduction.softmax), FLOATS),
    ops.LayerNorm: Entry(unfused(reduction.layer_norm), FLOATS),
    ops.GroupNorm: Entry(reduction.group_norm, FLOATS),
    ops.Cast: Entry(unfused(cast), ANY, lambda node: node.output.dtype in ANY),
    ops.Gather: Entry(unfused(gather), ANY, can_gather),
    ops.GatherND: Entry(unfused(gather_nd), ANY, lambda node: node.op == ops.GatherND() and can_gather(node)),
    ops.ScatterND: Entry(unfused(scatter_nd), ANY, can_scatter),
    ops.Assert: Entry(unfused(assertion), ANY),
    **dict.fromkeys([ops.Quantize, ops.Dequantize], Entry(int8.conversion, ANY, int8.converts)),
    **dict.fromkeys([ops.RNN, ops.LSTM, ops.GRU], Entry(unfused(recurrent), FLOATS)),
    **dict.fromkeys(ELEMENTWISE, Entry(elementwise, WORDS, can_compute)),
    Append: Entry(unfused(append), FLOATS),
    **movement_entries(ANY, MAX_RANK),
}

REGISTRY: Registry[Dataflow, Builder] = Registry(
    entries=ENTRIES, fusions=[int8.match, separable.match], dtypes=ANY, max_rank=MAX_RANK, max_elements=INT_MAX
)
