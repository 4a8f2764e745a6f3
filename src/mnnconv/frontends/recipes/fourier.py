"""Discrete Fourier transforms, as matrix products. A last axis of size 2 holds real and imaginary parts."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I32, Const, Value, as_value, build, inverse, normal_axis, ops
from mnnconv.ir.types import require

# The matrix grows as the square of the length: 64 MB for a real signal of this one.
MAX_LENGTH = 4096


def dft(
    x: Value, axis: int, length: int | Value | None = None, *, backward: bool = False, onesided: bool = False
) -> Value:
    """The transform along `axis` of `x` [..., 1 or 2], cut or filled with zeros to `length`.

    Forward and one-sided, it is NumPy's `rfft`. Backward and one-sided, it is `irfft`, and the last size is 1.
    """
    axis = normal_axis(axis, x.rank)
    require(axis < x.rank - 1 and x.shape[-1] in (1, 2, None), f"cannot transform axis {axis} of {x.type}")
    if x.shape[-1] is None:
        x = build.pad(x, [*[(0, 0)] * (x.rank - 1), (0, 2 - x.dim(-1))]).reshape(*[0] * (x.rank - 1), 2)
    if length is None:
        length = 2 * (x.dim(axis) - 1) if backward and onesided else x.dim(axis)
    n = _size(length)
    if isinstance(n, int) and not 0 < n <= MAX_LENGTH:
        raise UnsupportedError(f"a Fourier transform of length {n}; the longest is {MAX_LENGTH}")
    half = n // 2 + 1
    x = x.slice(axis, 0, half if backward and onesided else n)
    matrix = _matrix(n, x.dim(axis), half if onesided and not backward else n, backward).slice(1, 0, x.dim(-1))
    if backward and onesided:
        # Each frequency stands for its mirror image too, unless it is its own.
        mirrored = ops.Binary("ne")(build.arange(x.dim(axis)) * 2 % n, 0).astype(F32) + 1
        matrix = matrix.slice(3, 0, 1) * mirrored.unsqueeze(1, 2, 3)
    perm = [*(other for other in range(x.rank - 1) if other != axis), axis, x.rank - 1]
    rows, parts, *results = matrix.dims()
    moved = x.transpose(perm)
    y = ops.MatMul()(moved.reshape(-1, rows * parts), matrix.reshape(rows * parts, build.volume(results)))
    return y.reshape(*moved.dims()[:-2], *results).transpose(inverse(perm))


def _size(length: int | Value) -> int | Value:
    length = as_value(length).reshape().astype(I32)
    return int(length.array) if isinstance(length, Const) else length


def _matrix(n: int | Value, rows: int | Value, columns: int | Value, backward: bool) -> Value:
    """[rows, 2, columns, 2]: what each part of an input adds to each part of an output."""
    step = (2 if backward else -2) * math.pi
    if isinstance(n, int) and isinstance(rows, int) and isinstance(columns, int):
        angles = np.outer(np.arange(rows), np.arange(columns)) % n * (step / n)
        cos: Value = Const(np.cos(angles))
        sin: Value = Const(np.sin(angles))
    else:
        turns = (build.arange(rows).unsqueeze(1) * build.arange(columns) % n).astype(F32) / as_value(n).astype(F32)
        cos, sin = ops.Unary("cos")(turns * step), ops.Unary("sin")(turns * step)
    matrix = build.stack([build.stack([cos, sin], 2), build.stack([-sin, cos], 2)], 1)
    return matrix / as_value(n).astype(F32) if backward else matrix


def frames(x: Value, axis: int, length: int | Value, step: int | Value) -> Value:
    """Replaces `axis` with two: the whole windows that start `step` apart, and the `length` cells of each."""
    length, step = _size(length), _size(step)
    starts = build.arange((x.dim(axis) - length) // step + 1) * step
    return ops.Gather(normal_axis(axis, x.rank), negative=False)(x, starts.unsqueeze(1) + build.arange(length))
