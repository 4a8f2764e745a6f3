"""Steps whose sizes, scales, pads, repeats and bounds are inputs of the graph, with other values in each run."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from fuzzing.builder import Builder, Rejected, Traced
from fuzzing.steps import Step, any_tensor, random_axes, random_axis, resize_attributes, step

STEPS: list[Step] = []
INT32_MAX = 2**31 - 1

parameter_step = partial(step, into=STEPS)
Shape = tuple[int, ...]


def _fed(b: Builder, x: Traced, draw: Callable[[Shape], object], dtype: type = np.int64) -> Traced:
    """A new input, which `draw` makes for each run from the shape that `x` then has."""
    return b.input([np.array(draw(array.shape), dtype) for array in x.arrays])


def _partly_fed(b: Builder, constants: Sequence[float], fed: dict[int, Traced], dtype: type = np.int64) -> Traced:
    """A vector of `constants`, apart from the positions in `fed`, whose tensors hold one element each."""
    return b("Concat", *(fed.get(i, np.array([n], dtype)) for i, n in enumerate(constants)), axis=0)


@parameter_step(4)
def resize(b):
    """Any axes may change, the batch and the channels included. onnxruntime rejects what it cannot interpolate."""
    x, attributes = b.pick(lambda x: x.rank), resize_attributes(b)
    spatial = range(max(x.rank - 2, 0), x.rank)
    axes = b.rng.choice((spatial, range(1, min(x.rank, 3)), [axis % x.rank for axis in random_axes(b, x)]))

    def sizes(shape):
        return [b.rng.randint(1, 9) if axis in axes else size for axis, size in enumerate(shape)]

    def scales(shape):
        return [b.rng.choice((0.5, 1, 2, 2, 3)) if axis in axes else 1 for axis in range(x.rank)]

    match b.rng.randrange(5):
        case 0:
            return b("Resize", x, None, None, _fed(b, x, sizes), **attributes)
        case 1:
            return b("Resize", x, None, _fed(b, x, scales, np.float32), **attributes)
        case 2:
            fed = {axis: _fed(b, x, lambda _: [b.rng.choice((0.5, 1, 2, 4))], np.float32) for axis in axes}
            return b("Resize", x, None, _partly_fed(b, [1] * x.rank, fed, np.float32), **attributes)
        case 3:
            like = _fed(b, x, lambda shape: np.zeros(sizes(shape)), np.float32)
            return b("Resize", x, None, None, b("Shape", like), **attributes)
    fed = {axis: b("Shape", x, start=axis, end=axis + 1) for axis, size in enumerate(x.shape) if size is None}
    fed |= {axis: _fed(b, x, lambda _: [b.rng.randint(1, 9)]) for axis in axes}
    return b("Resize", x, None, None, _partly_fed(b, x.smallest_shape, fed), **attributes)


@parameter_step(3)
def pad(b):
    x, mode = b.pick(lambda x: x.rank, "fi"), b.rng.choice(("constant", "constant", "reflect", "edge", "wrap"))
    axes = random_axes(b, x)
    lowest = -1 if mode == "constant" else 0

    def widths(shape):
        return [b.rng.randint(lowest, min(3, shape[axis] - 1)) for axis in axes * 2]

    fill = b.rng.choice((x.dtype.type(0), x.dtype.type(2), _fed(b, x, lambda _: b.rng.randint(-2, 2), x.dtype.type)))
    if b.rng.random() < 0.5:
        return b("Pad", x, _fed(b, x, widths), fill, axes, mode=mode)
    axes = list(range(x.rank))
    return b("Pad", x, _fed(b, x, widths), fill, mode=mode)


@parameter_step(2)
def repeat(b):
    x = any_tensor(b)
    match b.rng.randrange(4):
        case 0:
            return b("Tile", x, _fed(b, x, lambda shape: b.rng.choices((1, 1, 2, 3), k=x.rank)))
        case 1:
            count = _fed(b, x, lambda _: [b.rng.randint(1, 3)])
            return b("Tile", x, _partly_fed(b, [1] * x.rank, {b.rng.randrange(x.rank): count}))
    added = b.rng.randrange(2)

    def target(shape):
        return [b.rng.choice((1, 2, 3) if size == 1 else (1, size)) for size in (1,) * added + shape]

    if x.dtype.kind == "f" and b.rng.random() < 0.3:
        return b("Add", x, b("ConstantOfShape", _fed(b, x, target)))
    return b("Expand", x, _fed(b, x, target))


@parameter_step(4)
def cut(b):
    x = any_tensor(b)
    axes = random_axes(b, x)[:2]
    if b.rng.random() < 0.2:

        def lengths(shape):
            first = b.rng.randint(1, max(shape[axes[0]] - 1, 1))
            return [first, shape[axes[0]] - first]

        return b("Split", x, _fed(b, x, lengths), axis=axes[0], outputs=2)
    steps = b.rng.choices((1, 1, 1, 2, 3, -1, -2), k=len(axes))

    def bounds(size, step):
        """A start and an end, each counted from either end of the axis, or beyond it."""
        first, last = sorted(b.rng.choices(range(size), k=2))
        start, end = (first, last + 1) if step > 0 else (last, first - 1)
        beyond = (size + 2, INT32_MAX) if end == size else (-size - 1, -INT32_MAX, INT32_MAX)
        ends = (end, end - size) if 0 <= end < size else beyond
        starts = (start, start - size, -size - 2) if start == 0 else (start, start - size)
        return b.rng.choice(starts), b.rng.choice(ends)

    runs = [[bounds(array.shape[axis], step) for axis, step in zip(axes, steps, strict=True)] for array in x.arrays]
    starts, ends = (b.input(list(np.array(runs)[..., side].copy())) for side in (0, 1))
    return b("Slice", x, starts, ends, axes, steps)


@parameter_step(2)
def reshape(b):
    x, rank = any_tensor(b), b.rng.randint(1, 4)

    def target(shape):
        left, sizes = math.prod(shape), []
        for _ in range(rank - 1):
            sizes.append(b.rng.choice([n for n in range(1, 9) if left % n == 0]))
            left //= sizes[-1]
        sizes.append(left)
        axis = b.rng.randrange(rank)
        sizes[axis] = b.rng.choice((sizes[axis], -1, 0 if shape[axis : axis + 1] == (sizes[axis],) else -1))
        return sizes

    return b("Reshape", x, _fed(b, x, target))


@parameter_step(3)
def count(b):
    """Ops with a scalar that decides a size, or which elements stay."""
    x = b.pick(lambda x: x.rank)

    def number(low, high, dtype=np.int64):
        return _fed(b, x, lambda _: b.rng.randint(low, high), dtype)

    match b.rng.randrange(5):
        case 0 if x.exact:
            axis = random_axis(b, x)
            k = _fed(b, x, lambda shape: [b.rng.randint(1, shape[axis])])
            return b("TopK", x, k, axis=axis, largest=b.rng.randrange(2), outputs=2)
        case 1:
            dtype, sign = b.rng.choice((np.int64, np.int32, np.float32)), b.rng.choice((1, -1))
            start, limit, stride = (sorted((sign * low, sign * high)) for low, high in ((-3, 2), (3, 9), (1, 3)))
            return b("Range", number(*start, dtype), number(*limit, dtype), number(*stride, dtype))
        case 2:
            indices = b.pick(lambda x: x.dtype == np.int64, "i")
            return b("OneHot", indices, number(1, 6), [0.0, 1.0], axis=b.rng.randint(-1, indices.rank))
        case 3:
            return b("Trilu", x, number(-3, 3), upper=b.rng.randrange(2))
        case 4:
            return b("Clip", x, number(-2, 1, np.float32), number(0, 2, np.float32))
    raise Rejected


@parameter_step()
def hashed_lookup(b):
    """int64 products that are far beyond int32 until a modulus reduces them."""
    x, rows = b.pick(), b.rng.choice((7, 64, 199))
    ids = _fed(b, x, lambda _: b.integers(b.rng.choice((0, -(2**20))), 2**20, 3))
    with b.large_numbers():
        hashed = b("Mul", ids, b.rng.choice((31, 1_000_003, 2_654_435_761)))
        if b.rng.random() < 0.5:
            hashed = b(b.rng.choice(("Add", "Sub")), hashed, b("Mul", ids, ids))
        if b.rng.random() < 0.5:
            hashed = b("Mod", hashed, b.rng.choice((46_349, 1_000_000_007, INT32_MAX)))
        index = b("Mod", hashed, rows)
    return b("Gather", b.random(rows, 4), index) if b.rng.random() < 0.7 else b("Cast", index, to=TensorProto.FLOAT)
