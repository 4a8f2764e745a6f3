"""Convolution and pooling. An input may lack its batch axis."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import Ints, Sizes, aten, cast, spread
from mnnconv.frontends.recipes import windows
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.ir import F32, Value, build, ops, patches
from mnnconv.ir.ops import Binary

Numbers = Ints | int


def geometry(count: int, stride: Numbers, padding: Numbers, dilation: Numbers) -> dict[str, Any]:
    """The fields of `ops.Windowed` over `count` axes."""
    pads = tuple((n, n) for n in spread(padding, count))
    return {"strides": spread(stride, count), "dilations": spread(dilation, count), "pads": pads}


def _batched(function: Callable[[Value], Value], x: Value, count: int) -> Value:
    x = x.astype(F32)
    return function(x) if x.rank == count + 2 else function(x.unsqueeze(0)).squeeze(0)


@aten(
    "conv1d conv2d conv3d convolution _convolution",
    ignores=("benchmark", "deterministic", "cudnn_enabled", "allow_tf32"),
)
def convolution(
    x: Value,
    *,
    weight: Value,
    bias: Value | None = None,
    stride: Numbers = 1,
    padding: Numbers | str = 0,
    dilation: Numbers = 1,
    transposed: bool = False,
    output_padding: Numbers = 0,
    groups: int = 1,
) -> Value:
    if x.dtype != F32:
        raise UnsupportedError("a convolution of integers is not supported")
    sizes = [known_size(weight, axis, "the shape of the weights") for axis in range(weight.rank)]
    count = weight.rank - 2
    fields = geometry(count, stride, 0 if isinstance(padding, str) else padding, dilation)
    if padding == "same":
        fields["pads"] = tuple(((n - 1) // 2, n // 2) for n in ops.Windowed(**fields).extents(sizes[2:]))
    op: ops.Windowed = ops.Conv(groups=groups, **fields)
    if transposed:
        op = ops.ConvTranspose(groups=groups, output_pads=spread(output_padding, count), **fields)
    channels = sizes[1] * groups if transposed else sizes[0]
    return _batched(lambda y: op(y, weight, bias or np.zeros(channels, F32)), x, count)


aten("conv_transpose1d conv_transpose2d conv_transpose3d")(partial(convolution, transposed=True))


def _max_pool(
    count: int,
    x: Value,
    /,
    *,
    kernel_size: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    dilation: Numbers = 1,
    ceil_mode: bool = False,
    outputs: int,
) -> tuple[Value, ...]:
    fields = geometry(count, stride or kernel_size, padding, dilation)
    pool = ops.Pool(kind="max", window=spread(kernel_size, count), ceil=ceil_mode, **fields)

    def positions(y: Value) -> Value:
        return windows.positions_of_maxima(pool, y, pool(y), column_major=False) % build.volume(y.dims()[2:])

    return tuple(_batched(function, x, count) for function in (pool, positions)[:outputs])


def _average_pool(
    count: int,
    x: Value,
    /,
    *,
    kernel_size: Numbers,
    stride: Numbers = (),
    padding: Numbers = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    fields = geometry(count, stride or kernel_size, padding, 1)
    counts_pads = count_include_pad and any(spread(padding, count))
    pool = ops.Pool(kind="average", window=spread(kernel_size, count), ceil=ceil_mode, count_pads=counts_pads, **fields)

    def divided_sums(y: Value) -> Value:
        """An overhang is never counted in an average, so it is made padding."""
        wider = tuple((a, b + step) for (a, b), step in zip(fields["pads"], pool.strides, strict=True))
        means = replace(pool, pads=wider, ceil=False, count_pads=True)(y)
        for axis in range(2, y.rank):
            means = means.slice(axis, 0, pool(y).dim(axis))
        return means * (math.prod(pool.window) / (divisor_override or 1))

    return _batched(divided_sums if divisor_override else pool, x, count)


def _adaptive_pool(kind: ops.ReduceKind, count: int, x: Value, /, *, output_size: Sizes) -> Value:
    sizes = x.dims()[-count:]
    wanted = list(output_size) * (count if len(output_size) == 1 else 1)
    pairs = list(zip(sizes, wanted, strict=True))
    if all(n == 1 for n in wanted):
        return build.reduce(kind, x, range(-count, 0), keepdims=True)
    if all(isinstance(size, int) and isinstance(n, int) and size % n == 0 for size, n in pairs):
        window = tuple(size // n for size, n in pairs)
        pool = ops.Pool(kind="max" if kind == "max" else "average", window=window, **geometry(count, window, 0, 1))
        return x if max(window) == 1 else _batched(pool, x, count)
    for axis, n in enumerate(wanted, x.rank - count):
        x = _adaptive_axis(kind, x, axis, n)
    return x


def _adaptive_axis(kind: ops.ReduceKind, x: Value, axis: int, count: Any) -> Value:
    """Window i runs from floor(i * size / count) to ceil((i + 1) * size / count)."""
    size, steps = x.dim(axis), build.arange(count).unsqueeze(1)
    starts, ends = steps * size // count, ((steps + 1) * size + (count - 1)) // count
    if kind == "max":  # a short window repeats its last cell
        cells = Binary("min")(starts + build.arange(build.reduce("max", ends - starts)), ends - 1)
        return build.reduce("max", ops.Gather(axis, negative=False)(x, cells), [axis + 1])
    inside = Binary("and")(Binary("ge")(build.arange(size), starts), Binary("lt")(build.arange(size), ends))
    last = [{axis: x.rank - 1, x.rank - 1: axis}.get(other, other) for other in range(x.rank)]
    return ops.MatMul(transpose_b=True)(x.transpose(last), inside.astype(F32) / cast(ends - starts, F32)).transpose(
        last
    )


for _count in 1, 2, 3:
    aten(f"max_pool{_count}d max_pool{_count}d_with_indices")(partial(_max_pool, _count))
    aten(f"avg_pool{_count}d")(partial(_average_pool, _count))
    aten(f"adaptive_avg_pool{_count}d")(partial(_adaptive_pool, "mean", _count))
    aten(f"adaptive_max_pool{_count}d")(partial(_adaptive_pool, "max", _count))
for _count in 2, 3:
    aten(f"_adaptive_avg_pool{_count}d")(partial(_adaptive_pool, "mean", _count))


@aten("col2im")
def col2im(x: Value, *, output_size: Sizes, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    window = ops.Windowed(**geometry(2, stride, padding, dilation))
    return _batched(lambda y: patches.col2im(y, output_size, spread(kernel_size, 2), window), x, 1)


@aten("im2col")
def im2col(x: Value, *, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Value:
    kernel, window = spread(kernel_size, 2), ops.Windowed(**geometry(2, stride, padding, dilation))
    return _batched(lambda y: patches.im2col(y, kernel, window), x, 2)
