"""How large a graph's tensors get, from a run on a small sample of made-up input.

A tensor's sample has its rank, and along each axis its first few elements. Layers keep all their channels and only a
few positions, so a run costs about one reading of the weights. The result is what the network really computes for an
image that repeats every few pixels. A tensor that cannot be worked out that way has no sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from mnnconv.ir import BOOL, F32, Const, Graph, Node, Op, ShapeError, Type, Value, constant, ops, sizes
from mnnconv.ir.noise import table
from mnnconv.passes.operands import RESHAPES

# How many positions a convolution, and how many rows a matrix product, is run on.
_POSITIONS, _ROWS = 16, 8
# The size that stands for an unknown one.
_UNKNOWN_SIZE = 4
_MAX_INPUT, _MAX_SAMPLE = 1 << 12, 1 << 17
# An op that pads by more than this would make a sample too large.
_MAX_MARGIN = 256
# Packed weights of more elements than this take too long to unpack.
_MAX_UNPACKED = 1 << 20

# The size of these ops' results does not depend on that of their input, so noise can stand for an unknown one.
_NORMALISING = (ops.LayerNorm, ops.GroupNorm, ops.Softmax)
# These run on a sample as it is.
_ANY_SHAPE = (ops.Transpose, ops.Squeeze, ops.Unsqueeze, ops.Softmax, ops.GroupNorm, ops.LRN, ops.DepthToSpace)
# The results of these are about as large as their input, whose sample can stand for theirs.
_RESAMPLING = (ops.Pool, ops.Resize, ops.GridSample, ops.Tile, ops.Slice, ops.Pad)


def samples(graph: Graph, input_peak: float) -> Iterator[tuple[Value, np.ndarray]]:
    """Each float tensor that has a sample, given float inputs of noise from 0 to `input_peak`."""
    known = {x: _input_sample(x, input_peak) for x in graph.inputs}
    yield from ((x, array) for x, array in known.items() if x.dtype == F32 and array.size)
    unread = graph.use_counts()
    for node in graph.nodes:
        if not node.types or (y := node.output).fixed or y.type.size == 0:
            continue
        arrays = [_constant(x) if x.fixed else known.get(x) for x in node.inputs]
        for x in node.inputs:
            unread[x] -= 1
            if not unread[x]:
                known.pop(x, None)
        try:
            result = _sample(node, arrays)
        except (ShapeError, ValueError, IndexError, MemoryError):  # the op cannot run on this sample
            continue
        if result is not None and result.size:
            known[y] = result = _limited(result, y.type)
            if y.dtype == F32:
                yield y, result


def _constant(x: Value) -> np.ndarray | None:
    return constant(x) if isinstance(x, Const) or (x.type.size or math.inf) <= _MAX_UNPACKED else None


def _input_sample(x: Value, peak: float) -> np.ndarray:
    """Bytes span their range. Other integers are token ids or masks, and are 0 or 1."""
    noise = _noise(x.type)
    if x.dtype == F32:
        return noise * np.float32(peak)
    if x.dtype.itemsize == 1 and x.dtype != BOOL:
        return (noise * min(peak + 1, 255) + np.iinfo(x.dtype).min).astype(x.dtype)
    return np.asarray(noise > 0.25, x.dtype)


def _noise(type: Type) -> np.ndarray:
    """Numbers from 0 to 1: the fractional parts of the golden ratio times the squares."""
    shape = _halved([_UNKNOWN_SIZE if n is None else n for n in type.shape], _MAX_INPUT)
    squares = np.arange(1, math.prod(shape) + 1, dtype=float) ** 2
    return (squares * (math.sqrt(5) - 1) / 2 % 1).astype(F32).reshape(shape)


def _halved(shape: Sequence[int], limit: int) -> list[int]:
    shape = list(shape)
    while math.prod(shape) > limit:
        shape[shape.index(max(shape))] //= 2
    return shape


def _limited(array: np.ndarray, type: Type) -> np.ndarray:
    if array.shape == type.shape and array.size <= _MAX_SAMPLE:
        return array
    shape = [min(have, size or have) for have, size in zip(array.shape, type.shape, strict=True)]
    return _fitted(array, _halved(shape, _MAX_SAMPLE))


def _fitted(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """`array`, cut or repeated along each axis."""
    if array.shape == tuple(shape):
        return array
    array = array[tuple(map(slice, shape))]
    for axis, size in enumerate(shape):
        if array.shape[axis] < size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _sample(node: Node, given: Sequence[np.ndarray | None]) -> np.ndarray | None:
    op, first = node.op, given[0] if given else None
    if isinstance(op, ops.Recurrent):
        return _noise(node.types[0]) * 2 - 1
    if isinstance(op, ops.Random):
        return np.resize(table(op.kind), _noise(node.types[0]).shape)
    if first is None and isinstance(op, _NORMALISING):
        first = _noise(node.inputs[0].type)
    if first is None or not first.size:
        return None
    if isinstance(op, RESHAPES):
        return _reshaped(first, node.inputs[0], node.output)
    if isinstance(op, ops.Assert):
        return first
    if isinstance(op, ops.Broadcast):
        return first.reshape((1,) * (node.output.rank - first.ndim) + first.shape)
    arrays = [first, *(array for array in given[1:] if array is not None)]
    if len(arrays) < len(given):
        return first if isinstance(op, _RESAMPLING) else None
    return _computed(node, arrays)


def _computed(node: Node, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    op, x = node.op, arrays[0]
    whole = [axis for axis, size in enumerate(node.inputs[0].shape) if x.shape[axis] == size]
    if _widest_margin(op, arrays) > _MAX_MARGIN:
        return None
    if op.elementwise:
        return op.compute(_broadcast(arrays, node.inputs))[0]
    match op:
        case ops.Conv() | ops.ConvTranspose():
            return _convolved(op, node.inputs[0], *arrays)
        case ops.Dense():
            return op.compute([_fitted(x, [*_few_rows(x.shape[:-1]), arrays[1].shape[1]]), *arrays[1:]])[0]
        case ops.MatMul():
            return _multiplied(op, node.inputs, *arrays)
        case ops.PerChannel(axis):
            return op.compute([x, *(_fitted(vector, [x.shape[axis]]) for vector in arrays[1:])])[0]
        case ops.LayerNorm(axis):
            return op.compute([x, *(_fitted(parameter, x.shape[axis:]) for parameter in arrays[1:])])[0]
        case ops.Concat(axis):
            common = np.min([part.shape for part in arrays if part.size], 0)
            parts = [_fitted(part, [*common[:axis], part.shape[axis], *common[axis + 1 :]]) for part in arrays]
            return np.concatenate(parts, axis)
        case ops.Gather(axis):
            indexes = _fitted(arrays[1], _halved(arrays[1].shape, max(_MAX_SAMPLE * x.shape[axis] // x.size, 1)))
            return x.take(indexes, axis, mode="wrap")
        case ops.Reduce(kind, axes):
            left_out = math.prod((node.inputs[0].shape[axis] or x.shape[axis]) / x.shape[axis] for axis in axes)
            result = op.compute([x])[0]
            return np.asarray(result * left_out, result.dtype) if kind == "sum" else result
        case ops.Slice(axes) | ops.Pad(axes) if set(axes) <= set(whole) and all(v.fixed for v in node.inputs[1:]):
            return op.compute(arrays)[0]
    if isinstance(op, _ANY_SHAPE):
        return op.compute(arrays)[0]
    return x if isinstance(op, _RESAMPLING) else None


def _widest_margin(op: Op, arrays: Sequence[np.ndarray]) -> int:
    """The most cells that an op puts around or between those of its input."""
    if isinstance(op, ops.Conv | ops.ConvTranspose):
        pads = () if isinstance(op.pads, str) else np.ravel(op.pads)
        return max(*op.strides, *op.dilations, *pads, *getattr(op, "output_pads", ()))
    return int(arrays[1].max(initial=0)) if isinstance(op, ops.Pad) else 0


def _broadcast(arrays: Sequence[np.ndarray], operands: Sequence[Value]) -> list[np.ndarray]:
    """The samples, cut to the shortest along each axis that they do not broadcast along."""
    if len({array.shape for array in arrays if array.size > 1}) <= 1:
        return list(arrays)
    common: dict[int, int] = {}
    for array, x in zip(arrays, operands, strict=True):
        for axis in range(-x.rank, 0):
            if x.shape[axis] != 1:
                common[axis] = min(array.shape[axis], common.get(axis, _MAX_SAMPLE))
    return [array[tuple(slice(common.get(axis)) for axis in range(-array.ndim, 0))] for array in arrays]


def _few_rows(leading: Sequence[int]) -> list[int]:
    return _halved(leading, _ROWS)


def _convolved(
    op: ops.Conv | ops.ConvTranspose, image: Value, x: np.ndarray, w: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Of an image that repeats the sample, at stride 1. A small image is convolved whole, with its padding."""
    channels = len(w) if isinstance(op, ops.ConvTranspose) else w.shape[1] * op.groups
    x = _fitted(x, [1, channels, *_halved(x.shape[2:], _POSITIONS)])
    plane, kernel = x.shape[2:], w.shape[2:]
    if isinstance(op, ops.ConvTranspose):
        return op.compute([x, w, bias])[0]
    if plane == image.shape[2:] and max(kernel) > 1:
        return op.compute([x, w, bias])[0]
    cells = np.indices(kernel).reshape(len(kernel), -1, 1) + np.indices(plane).reshape(len(plane), 1, -1)
    windows = x.reshape(channels, -1)[:, np.ravel_multi_index(tuple(cells), plane, mode="wrap")]
    y = w.reshape(op.groups, len(w) // op.groups, -1) @ windows.reshape(op.groups, -1, math.prod(plane))
    y = (y.reshape(len(w), -1) + bias[:, None]).reshape(1, len(w), *plane)
    return op.act.eval(y) if op.act else y


def _multiplied(op: ops.MatMul, operands: Sequence[Value], a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A sum is scaled up for the terms that the samples lack, unless a softmax has weighted those it has."""
    a = a.swapaxes(-1, -2) if op.transpose_a else a
    b = b.swapaxes(-1, -2) if op.transpose_b else b
    terms = min(a.shape[-1], b.shape[-2])
    batch = [min(pair) for pair in zip(*_same_rank(a.shape[:-2], b.shape[:-2]), strict=True)]
    rows = a.shape[-2] if operands[0].fixed else min(a.shape[-2], _POSITIONS)
    y = _fitted(a, [*batch[len(batch) + 2 - a.ndim :], rows, terms])
    y = y @ _fitted(b, [*batch[len(batch) + 2 - b.ndim :], terms, b.shape[-1]])
    if not terms or any(isinstance(x.op, ops.Softmax) for x in operands):
        return y
    return y * np.float32((operands[1].shape[-1 if op.transpose_b else -2] or terms) / terms)


def _same_rank(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Each shape, led by the axes that only the other has."""
    return b[: max(len(b) - len(a), 0)] + a, a[: max(len(a) - len(b), 0)] + b


def _reshaped(array: np.ndarray, x: Value, y: Value) -> np.ndarray:
    """Each group of axes that exchanges elements is merged, and then split as far as its sample reaches."""
    if array.shape == x.shape and y.type.static:
        return array.reshape(y.type.sizes)
    runs = sizes.runs(sizes.dims(x), sizes.dims(y))
    # With the inner axes of a group whole, the merged sample is the start of the real axis: channels stay in place.
    inner = {axis for before, _ in runs for axis in before[1:]}
    filled = [x.shape[axis] or n if axis in inner else n for axis, n in enumerate(array.shape)]
    array = _fitted(array, filled) if math.prod(filled) <= _MAX_SAMPLE else array
    merged = [math.prod(array.shape[axis] for axis in before) for before, _ in runs]
    shape = [1] * y.rank
    for (_, after), count in zip(runs, merged, strict=True):
        for axis in reversed(after):
            shape[axis] = min(y.shape[axis] or count, count)
            count //= shape[axis]
    kept = [math.prod(shape[axis] for axis in after) for _, after in runs]
    return _fitted(array.reshape(merged), kept).reshape(shape)
