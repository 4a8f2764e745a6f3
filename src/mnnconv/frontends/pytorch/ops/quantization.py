"""Quantization as PT2E exports it, and the fake quantization of training."""

from __future__ import annotations

import math
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.table import aten, cast, translates
from mnnconv.frontends.recipes.axes import along
from mnnconv.ir import F32, I8, U8, Const, Type, Value, constant, normal_axis, ops
from mnnconv.ir.ops.reduction import limits

_RANGE = ("quant_min", "quant_max")


def _parameters(x: Value, scale: Any, zero: Any, axis: int | None, dtype: Any) -> tuple[int | None, Value, Value]:
    scale, zero = cast(scale, F32), cast(0 if zero is None else zero, dtype)
    if constant(scale) is None or constant(zero) is None:
        raise UnsupportedError("scales that are computed in the run are not supported; quantize statically")
    if axis is None:
        return None, scale.reshape(), zero.reshape()
    return normal_axis(axis, x.rank), scale.reshape(-1), ops.Broadcast()(zero.reshape(-1), [scale.type.size])


@translates("quantized_decomposed.quantize_per_tensor")
def quantize(
    x: Value, *, scale: Any, zero_point: Any, axis: int | None = None, quant_min: int, quant_max: int, result: Type
) -> Value:
    """A range that is narrower than the dtype's is a clip beforehand."""
    axis, scale, zero = _parameters(x, scale, zero_point, axis, result.dtype)
    if (quant_min, quant_max) != limits(result.dtype):
        low, high = ((bound - zero.astype(F32)) * scale for bound in (quant_min, quant_max))
        if axis is None and isinstance(low, Const) and isinstance(high, Const):
            lowest, highest = limits(result.dtype)
            x = ops.Clip(
                low.items[0] if quant_min > lowest else -math.inf, high.items[0] if quant_max < highest else math.inf
            )(x)
        else:
            low, high = (along(bound, axis or 0, x.rank) for bound in (low, high))
            x = ops.Binary("min")(ops.Binary("max")(x, low), high)
    return ops.Quantize(axis)(x, scale, zero)


@translates("quantized_decomposed.dequantize_per_tensor", ignores=(*_RANGE, "out_dtype"))
def dequantize(q: Value, *, scale: Any, zero_point: Any, axis: int | None = None) -> Value:
    axis, scale, zero = _parameters(q, scale, zero_point, axis, q.dtype)
    return ops.Dequantize(axis)(q, scale, zero)


@translates("quantized_decomposed.quantize_per_channel")
def quantize_channels(
    x: Value, *, scales: Value, zero_points: Value, axis: int, quant_min: int, quant_max: int, result: Type
) -> Value:
    bounds = {"quant_min": quant_min, "quant_max": quant_max}
    return quantize(x, scale=scales, zero_point=zero_points, axis=axis, result=result, **bounds)


@translates("quantized_decomposed.dequantize_per_channel", ignores=(*_RANGE, "out_dtype"))
def dequantize_channels(q: Value, *, scales: Value, zero_points: Value | None, axis: int) -> Value:
    return dequantize(q, scale=scales, zero_point=zero_points, axis=axis)


@aten("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine")
def fake_quantize(
    x: Value, *, scale: Any, zero_point: Any, axis: int | None = None, quant_min: int, quant_max: int
) -> Value:
    stored = Type(U8 if quant_min >= 0 else I8, x.shape)
    if not limits(stored.dtype)[0] <= quant_min <= quant_max <= limits(stored.dtype)[1]:
        raise UnsupportedError("quantization to more than 8 bits is not supported")
    settings = {"scale": scale, "zero_point": zero_point, "axis": axis}
    return dequantize(quantize(x, quant_min=quant_min, quant_max=quant_max, result=stored, **settings), **settings)
