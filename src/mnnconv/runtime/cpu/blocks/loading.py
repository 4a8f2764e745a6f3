"""From a graph with packed weights to one with `BlockDense` layers. No weight becomes a float on the way."""

from __future__ import annotations

from functools import cache

import numpy as np

from mnnconv.ir import U8, Const, Graph, Node, Value, ancestors, channels_first, channels_last, constant, ops, rewrite
from mnnconv.ir.packed import Nibbles, PackedWeights, fits_float16, is_blocked, unpack_weights
from mnnconv.memory import allocate
from mnnconv.passes.operands import RESHAPES
from mnnconv.runtime.block_dense import PANEL, BlockDense, Blocks, Panels

# So many activations share a scale at most, as one outlier costs them all their precision.
MAX_BLOCK = 128


def with_block_layers(graph: Graph) -> Graph:
    """Packed weights that are not those of a dense layer become floats. The result holds on to no part of a file."""
    matrices = dict.fromkeys(node.inputs[1] for node in graph.all_nodes() if _is_dense(node))
    found = {w: weights for w in matrices if (weights := _blocks_of(w))}
    free = allocate(sum(panels.size for panels, _ in found.values()))
    laid_out = {}
    for w, (panels, blocks) in found.items():  # in the order of use, so prefetching runs on into the next
        data, free = free[: panels.size], free[panels.size :]
        panels.pack(blocks, data)
        laid_out[w] = panels, Const(data)

    def replace(node: Node) -> Value | None:
        if not _is_dense(node) or node.inputs[1] not in laid_out:
            return None
        assert isinstance(node.op, ops.Dense | ops.Conv)
        x, w, bias = node.inputs
        panels, data = laid_out[w]
        op, padded = BlockDense(panels, node.op.act), np.pad(np.asarray(constant(bias)), (0, -panels.columns % PANEL))
        if isinstance(node.op, ops.Dense):
            return op(x, data, padded)
        return op(x.transpose(channels_last(x.rank)), data, padded).transpose(channels_first(x.rank))

    return _with_own_constants(unpack_weights(rewrite(graph, replace))) if laid_out else unpack_weights(graph)


def _is_dense(node: Node) -> bool:
    """Whether this is a dense layer with blocked weights, or a convolution of one pixel that equals one."""
    if not isinstance(node.op, ops.Dense | ops.Conv):
        return False
    x, w, bias = node.inputs
    if not w.fixed or not bias.fixed or not any(is_blocked(source.output) for source in ancestors([w])):
        return False
    if isinstance(node.op, ops.Dense):
        return True
    kernel = w.type.sizes[2:]
    one_pixel = {*x.shape[2:], *kernel} == {1} and not np.any(node.op.explicit_pads(kernel, kernel))
    return one_pixel and node.op.groups == 1


def _blocks_of(w: Value) -> tuple[Panels, Blocks] | None:
    columns, depth = w.type.sizes[:2]
    if not (found := _as_stored(w) or _recoded(w)):
        return None
    blocks, block, bits = found
    half = fits_float16(blocks.scale) and fits_float16(blocks.offset)
    return Panels(columns, depth, block, bits, half, bool(blocks.offset.any())), blocks


def _as_stored(w: Value) -> tuple[Blocks, int, int] | None:
    """The weights, their block size and their width, if a file holds the codes as the kernel takes them."""
    while isinstance(w.op, RESHAPES) and w.inputs[0].shape[:2] == w.shape[:2]:
        w = w.inputs[0]
    match w:
        case Value(op=ops.Dequantize(bits=8, block=(1, block, *_)), inputs=[Const(codes), *parameters]):
            bits = 8
        case Value(
            op=ops.Dequantize(block=(1, block, *_)),
            inputs=[Value(op=Nibbles(), inputs=[Const(codes)]), *parameters],
        ):
            bits = 4
        case _:
            return None
    (columns, depth), (scale, zero, offset) = w.type.sizes[:2], (np.asarray(constant(x)) for x in parameters)
    size = _kernel_block(block, depth)
    if codes.dtype != U8 or np.any(zero != 1 << (bits - 1)) or size % 8 or depth % block or block % size:
        return None

    def for_each_block(x: np.ndarray) -> np.ndarray:
        x = x.reshape(columns, -1) if x.ndim else np.broadcast_to(x, (columns, depth // block))
        return x if size == block else x.repeat(block // size, 1)

    codes = np.ascontiguousarray(codes).reshape(columns, depth // size, -1)
    return Blocks(codes, for_each_block(scale), for_each_block(offset)), size, bits


def _recoded(w: Value) -> tuple[Blocks, int, int] | None:
    """The same for any width and any blocks."""
    if not (weights := PackedWeights.of(w)):
        return None
    columns, depth = weights.shape[:2]
    block = _kernel_block(weights.block[1], depth)
    weights = weights.with_block((1, block, *weights.block[2:])).padded()
    bits = 4 if weights.bits <= 4 else 8
    codes = weights.integers.reshape(columns, -1, block).view(U8) + np.uint8(1 << (bits - 1))
    codes = np.ascontiguousarray(np.pad(codes, [(0, 0), (0, 0), (0, -block % 8)]))
    if bits == 4:
        codes = codes[..., 0::2] << 4 | codes[..., 1::2]
    return Blocks(codes, weights.scale.reshape(columns, -1), weights.offset.reshape(columns, -1)), block, bits


def _kernel_block(block: int, depth: int) -> int:
    """A long block is cut into equal ones, of whole octets if it can be. A whole row may also end in a short one."""
    if block <= MAX_BLOCK:
        return block
    sizes = [size for size in range(MAX_BLOCK, 0, -1) if block % size == 0]
    well_filled = (size for size in sizes if size % 8 == 0 and size >= MAX_BLOCK // 4)
    return next(well_filled, MAX_BLOCK // 2 if block == depth else sizes[0])


def _with_own_constants(graph: Graph) -> Graph:
    """Constants are views of their file, so the smallest would keep all of it in memory."""

    @cache
    def own(x: Value) -> Value:
        return Const(x.array.copy(), x.name) if isinstance(x, Const) and not x.array.flags.writeable else x

    def replace(node: Node) -> tuple[Value, ...] | None:
        inputs = tuple(map(own, node.inputs))
        return None if inputs == node.inputs else node.op.apply(*inputs)

    return rewrite(graph, replace)
