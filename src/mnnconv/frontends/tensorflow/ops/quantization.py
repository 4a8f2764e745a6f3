"""The ops of quantization-aware training, and tensors stored as bytes with a range."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from mnnconv.frontends.tensorflow.ranges import half_away, real_sums
from mnnconv.frontends.tensorflow.table import choose, number, translates
from mnnconv.ir import F32, I8, Const, Value, build, normal_axis, ops
from mnnconv.ir.types import require

_max, _min = ops.Binary("max"), ops.Binary("min")
LIMITS = {name: np.iinfo(name[1:]) for name in ("qint8", "quint8", "qint16", "quint16", "qint32")}


def _half_up(x: Value) -> Value:
    return ops.Unary("floor")(x + 0.5)


def along(parameter: Value, axis: int | None, x: Value) -> Value:
    """A vector along `axis`, or a single number, shaped to broadcast with `x`."""
    return parameter.reshape() if axis is None else parameter.unsqueeze(*range(1, x.rank - axis))


@dataclass(frozen=True)
class _Grid:
    """The numbers (q - zero) * step for the integers q from `low` to `high`, for each channel along `axis` if any."""

    step: Value
    zero: Value
    low: int
    high: int
    axis: int | None
    half_up: bool

    def snap(self, x: Value) -> Value:
        """Rounds `x` to the grid. A constant grid of bytes becomes Quantize and Dequantize, to run in int8."""
        step, zero = along(self.step, self.axis, x), along(self.zero, self.axis, x)
        usable = ops.Select()(ops.Binary("gt")(step, 0), step, 1.0)
        nearest = (_half_up if self.half_up else ops.Unary("round"))(x / usable)
        levels = ops.Clip(self.low, self.high)(nearest + zero)
        if not (
            isinstance(step, Const) and isinstance(zero, Const) and step.array.all() and self.high - self.low < 256
        ):
            return (levels - zero) * step
        shift = 128 if self.high > 127 else 0
        shape = () if self.axis is None else (-1,)
        parameters = step.reshape(*shape), (zero - shift).astype(I8).reshape(*shape)
        if isinstance(levels, Const):
            return ops.Dequantize(self.axis)((levels - shift).astype(I8), *parameters)
        if (self.low - shift, self.high - shift) != (-128, 127):
            x = _min(_max(x, (self.low - zero) * step), (self.high - zero) * step)
        return ops.Dequantize(self.axis)(ops.Quantize(self.axis)(x, *parameters), *parameters)


@translates("FakeQuantWithMinMaxVars", "FakeQuantWithMinMaxVarsPerChannel")
def fake_quant(x: Value, least: Value, most: Value, *, num_bits: int = 8, narrow_range: bool = False) -> Value:
    """The range is moved a little, so that 0 lies on the grid."""
    require(2 <= num_bits <= 16, f"cannot quantize to {num_bits} bits")
    low, high = int(narrow_range), 2**num_bits - 1
    step = (most - least) / (high - low)
    zero = _half_up(ops.Clip(low, high)(low - least / _max(step, np.finfo(F32).tiny)))
    return _Grid(step, zero, low, high, None if least.type.size == 1 else x.rank - 1, half_up=True).snap(x)


@translates("FakeQuantWithMinMaxArgs")
def fake_quant_by_attributes(
    x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    return fake_quant(x, Const(float(min)), Const(float(max)), num_bits=num_bits, narrow_range=narrow_range)


def symmetric_step(least: Value, most: Value, low: float, high: float) -> Value:
    """The finest step at which the integers from `low` to `high` cover the range, with 0 at 0."""
    return _max(least / low, most / high) if low else most / high


@translates("QuantizeAndDequantizeV2", "QuantizeAndDequantizeV4")
def quantize_and_dequantize(
    x: Value,
    least: Value,
    most: Value,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: str = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    require(2 <= num_bits <= 32, f"cannot quantize to {num_bits} bits")
    half_up = choose({"HALF_TO_EVEN": False, "HALF_UP": True}, round_mode, "round_mode")
    channels = None if axis == -1 else normal_axis(axis, x.rank)
    if not range_given:
        others = [other for other in range(x.rank) if other != channels]
        least, most = build.reduce("min", x, others), build.reduce("max", x, others)
    if signed_input:
        high = 2 ** (num_bits - 1) - 1
        low = -high if narrow_range else -high - 1
    else:
        low, high = 0, 2**num_bits - 1
    step = symmetric_step(least, most, low, high)
    return _Grid(step, build.full(step.dims(), 0), low, high, channels, half_up).snap(x)


@translates("QuantizeAndDequantizeV3")
def quantize_and_dequantize_by_input(
    x: Value,
    least: Value,
    most: Value,
    bits: Value,
    *,
    signed_input: bool = True,
    range_given: bool = True,
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    return quantize_and_dequantize(
        x,
        least,
        most,
        signed_input=signed_input,
        num_bits=number(bits, "the number of bits"),
        range_given=range_given,
        narrow_range=narrow_range,
        axis=axis,
    )


@translates("Dequantize", ignores=["dtype"])
def dequantize(
    q: Value,
    least: Value,
    most: Value,
    *,
    T: str,
    mode: str = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    """This stores weights and says nothing of how to compute with them, so constants fold to floats."""
    limits = choose(LIMITS, T, "type")
    if sums := real_sums(q, most):
        return sums
    least, most = (along(x, None if axis == -1 else normal_axis(axis, q.rank), q) for x in (least, most))
    symmetric = choose({"SCALED": True, "MIN_COMBINED": False, "MIN_FIRST": False}, mode, "mode")
    if symmetric:
        low = limits.min + 1 if narrow_range and limits.min < 0 else limits.min
        return q.astype(F32) * symmetric_step(least, most, low, limits.max)
    step = (most - least) / float(limits.max - limits.min)
    if mode == "MIN_FIRST":  # which moves the range, so that 0 lies on the grid
        moved = half_away(least / _max(step, np.finfo(F32).tiny)) * step
        least = ops.Select()(ops.Binary("gt")(step, 0), moved, least)
    return (q.astype(F32) - float(limits.min)) * step + least
