"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.table import option, translates
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.windows import positions_of_maxima
from mnnconv.ir import F32, I64, Value, build, ops
from mnnconv.ir.ops import Binary, Unary
from mnnconv.ir.types import require

Ints = Sequence[int]


def geometry(count: int, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str = "NOTSET") -> dict[str, Any]:
    """The fields of `ops.Windowed` over `count` axes."""
    require(len(pads) in (0, 2 * count), f"pads {list(pads)} do not fit a {count}-D window")
    none = ((0, 0),) * count
    explicit = tuple(zip(pads[:count], pads[count:], strict=True)) or none
    modes = {"NOTSET": explicit, "": explicit, "VALID": none, "SAME_UPPER": "same_upper", "SAME_LOWER": "same_lower"}
    ones = (1,) * count
    return {
        "strides": tuple(strides) or ones,
        "dilations": tuple(dilations) or ones,
        "pads": option("auto_pad", auto_pad, modes),
    }


def pooling(window: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str, ceil_mode: int) -> dict[str, Any]:
    """The fields of `ops.Pool`, apart from its kind."""
    return geometry(len(window), strides, dilations, pads, auto_pad) | {
        "window": tuple(window),
        "ceil": bool(ceil_mode),
    }


def pooled(pool: ops.Pool, x: Value) -> Value:
    """onnxruntime rounds the count of windows toward zero, so one that overhangs by less than a stride is kept."""
    lenient = replace(pool, allow_oversize=True)
    lenient.infer(x)
    excess = lenient.excess(x.shape[2:])
    if any(more >= stride for more, stride in zip(excess, pool.strides, strict=True)):
        raise UnsupportedError("a window that is larger than its input by a stride or more, which leaves no output")
    if any(excess) and pool.count_pads and not pool.ceil:
        raise UnsupportedError("a window that is larger than its input and counts the padding has no settled meaning")
    return pool(x) if pool.ceil or pool.count_pads else lenient(x)


def _kernel(w: Value, kernel_shape: Ints) -> tuple[int, ...]:
    kernel = tuple(known_size(w, axis, "the shape of the weights") for axis in range(w.rank))[2:]
    require(tuple(kernel_shape) in ((), kernel), f"kernel_shape {list(kernel_shape)} is not that of the weights")
    return kernel


@translates("Conv")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    fields = geometry(len(_kernel(w, kernel_shape)), strides, dilations, pads, auto_pad)
    return ops.Conv(groups=group, **fields)(x, w, bias or np.zeros(w.dim(0), F32))


@translates("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    kernel = _kernel(w, kernel_shape)
    fields = geometry(len(kernel), strides, dilations, pads, auto_pad)
    extra = list(output_padding or [0] * len(kernel))
    if output_shape or isinstance(fields["pads"], str):
        cuts = []
        for i, (stride, extent) in enumerate(
            zip(fields["strides"], ops.Windowed(**fields).extents(kernel), strict=True)
        ):
            excess = extent + extra[i] - stride  # of the full result over size * stride
            if output_shape:
                excess += known_size(x, i + 2, "with output_shape, the size") * stride - output_shape[i - len(kernel)]
                extra[i] += max(-excess, 0)
            small, large = max(excess, 0) // 2, (max(excess, 0) + 1) // 2
            cuts.append((small, large) if auto_pad == "SAME_UPPER" else (large, small))
        fields["pads"] = tuple(cuts)
    op = ops.ConvTranspose(groups=group, output_pads=tuple(extra), **fields)
    return op(x, w, bias or np.zeros(w.dim(1) * group, F32))


@translates("MaxPool")
def max_pool(
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> tuple[Value, ...]:
    pool = ops.Pool(kind="max", **pooling(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode))
    y = pooled(pool, x.astype(F32))
    if outputs < 2:
        return (y.astype(x.dtype),)
    return y.astype(x.dtype), positions_of_maxima(pool, x.astype(F32), y, bool(storage_order)).astype(I64)


@translates("AveragePool")
def average_pool(
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    fields = pooling(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if ceil_mode and count_include_pad and max(dilations, default=1) > 1:
        raise UnsupportedError(
            "with ceil_mode, count_include_pad and dilations, ONNX's tests and onnxruntime compute different results"
        )
    return pooled(ops.Pool(kind="average", count_pads=bool(count_include_pad), **fields), x)


@translates("LpPool")
def lp_pool(
    x: Value,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    p: int = 2,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    pool = ops.Pool(
        kind="average", count_pads=True, **pooling(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    )
    powers = Binary("pow")(Unary("abs")(x), p)
    means = pooled(pool, powers)
    if pool.ceil and not isinstance(pool.pads, str):
        # An overhang is never counted in an average, so it is made padding.
        wider = tuple((before, after + s) for (before, after), s in zip(pool.pads, pool.strides, strict=True))
        crop = ops.Slice(tuple(range(2, x.rank)), (1,) * len(wider))
        means = crop(replace(pool, pads=wider, ceil=False)(powers), [0] * len(wider), build.vector(*means.dims()[2:]))
    return Binary("pow")(means * math.prod(pool.window), 1 / p)


@translates("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return build.reduce("mean", x, range(2, x.rank), keepdims=True)


@translates("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return build.reduce("max", x, range(2, x.rank), keepdims=True)


@translates("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    total = build.reduce("sum", Binary("pow")(Unary("abs")(x), p), range(2, x.rank), keepdims=True)
    return Binary("pow")(total, 1 / p)
