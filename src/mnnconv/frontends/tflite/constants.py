"""The numbers of a constant tensor, however the file packs them."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.tflite.model import ABSENT, Blocks, Level, Sparsity, Subgraph, TFLiteTensor
from mnnconv.ir import F32, I32, I64, Const, Value, ops
from mnnconv.ir.types import require

_PLAIN = {"FLOAT16", "FLOAT32", "FLOAT64", "BOOL"} | {f"{u}INT{bits}" for u in ("", "U") for bits in (8, 16, 32, 64)}
_PACKED = {"INT4": (4, np.int8), "UINT4": (4, np.uint8), "INT2": (2, np.int8)}
_WIDER = {"INT16": I32, "UINT16": I32, "UINT32": I64, "UINT64": I64}
# A sparse tensor may stand for this many elements, or for a thousand times its bytes. More is damage.
_MAX_SPARSE = 1 << 24


def constant_of(tensor: TFLiteTensor, graph: Subgraph) -> Value:
    """Integers stay as they are stored, in a dtype of the IR. Those that are scaled by blocks come dequantized."""
    array = _stored(tensor)
    if tensor.blocks is None:
        return Const(array.astype(_WIDER.get(tensor.type, array.dtype), copy=False), tensor.name)
    weights = _dequantized(array, bits_of(tensor), tensor.blocks, graph)
    weights.name = tensor.name
    return weights


def bits_of(tensor: TFLiteTensor) -> int:
    """The width of integers that are held in bytes."""
    return _PACKED[tensor.type][0] if tensor.type in _PACKED else 8


def _stored(tensor: TFLiteTensor) -> np.ndarray:
    require(min(tensor.shape, default=0) >= 0, f"the constant {tensor.name!r} has no shape")
    data = np.zeros(0, np.uint8) if tensor.data is None else tensor.data
    elements, size = _elements(data, tensor.type), math.prod(tensor.shape)
    if tensor.sparsity:
        require(size <= max(_MAX_SPARSE, 1000 * data.size), f"the sparse constant {tensor.name!r} is too large")
        return _densified(elements, tensor.shape, tensor.sparsity)
    require(elements.size >= size, f"the constant {tensor.name!r} has {elements.size} of its {size} elements")
    return elements[:size].reshape(tensor.shape)


def _elements(data: np.ndarray, kind: str) -> np.ndarray:
    if kind in _PACKED:
        # The first element is in the lowest bits. Shifting it to the top and back extends its sign.
        bits, integer = _PACKED[kind]
        raised = data[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
        return (raised.view(integer) >> (8 - bits)).ravel()
    if kind == "BFLOAT16":
        return (_elements(data, "UINT16").astype(np.uint32) << 16).view(F32)
    if kind not in _PLAIN:
        raise UnsupportedError(f"constants of type {kind.lower()} are not supported")
    if kind == "BOOL":
        return data != 0
    dtype = np.dtype(kind.lower())
    return np.require(data[: data.size - data.size % dtype.itemsize].view(dtype), requirements="A")


def _dequantized(array: np.ndarray, bits: int, blocks: Blocks, graph: Subgraph) -> Value:
    scale = _stored(graph.tensors[blocks.scales]).astype(F32).reshape(-1, 1)
    require(array.size == scale.size * blocks.size, "the scales do not fit the blocks of the weights")
    require(array.dtype.kind in "iu" and array.itemsize == 1, "weights in blocks must be integers of up to 8 bits")
    offset = np.zeros((), F32)
    if blocks.zeros != ABSENT:
        offset = -_stored(graph.tensors[blocks.zeros]).astype(F32).reshape(scale.shape) * scale
    op = ops.Dequantize(bits=bits, block=(1, blocks.size))
    return op(array.reshape(-1, blocks.size), scale, array.dtype.type(0), offset).reshape(*array.shape)


def _densified(elements: np.ndarray, shape: tuple[int, ...], sparsity: Sparsity) -> np.ndarray:
    """Walks the levels, keeping for each entry of the current one its offset in the dense array."""
    rank, size = len(shape), math.prod(shape)
    axes = list(range(rank + len(sparsity.blocked)))
    require(sorted(sparsity.order) == axes and len(sparsity.levels) == len(axes), "a sparse constant lacks an axis")
    strides = [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for inner, axis in enumerate(sparsity.blocked, rank):
        require(0 <= axis < rank, "a sparse constant has blocks on an axis that it lacks")
        strides.append(strides[axis])
        strides[axis] *= sparsity.levels[sparsity.order.index(inner)].size
    offsets = np.zeros(1, I64)
    for axis, level in zip(sparsity.order, sparsity.levels, strict=True):
        offsets = _children(offsets, level, strides[axis], size)
    inside = offsets.size <= elements.size and ((offsets >= 0) & (offsets < size)).all()
    require(inside, "the indices of a sparse constant do not fit it")
    dense = np.zeros(size, elements.dtype)
    dense[offsets] = elements[: offsets.size]
    return dense.reshape(shape)


def _children(offsets: np.ndarray, level: Level, stride: int, limit: int) -> np.ndarray:
    if level.segments is None or level.indices is None:
        require(0 <= offsets.size * level.size <= limit and level.size <= limit, "a sparse constant has a bad size")
        return (offsets[:, None] + np.arange(level.size) * stride).ravel()
    counts = np.diff(level.segments.astype(I64))
    fits = counts.size == offsets.size and (counts >= 0).all() and counts.sum() == level.indices.size
    require(fits, "the segments of a sparse constant do not fit its indices")
    return np.repeat(offsets, counts) + level.indices.astype(I64) * stride
