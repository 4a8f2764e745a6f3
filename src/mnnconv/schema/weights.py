"""The weights of a convolution as its table stores them. Those that the IR holds as integers stay integers."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, I8, I32, U8, Const, ShapeError, Value, constant, ops
from mnnconv.schema import packing
from mnnconv.schema import tables as t

_REARRANGING = (ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Slice)


@dataclass(frozen=True)
class Int8Weights:
    """Row r is `(integers[r] - zero[r]) * scale[r]`, with int8 integers and zero points."""

    integers: np.ndarray
    scale: np.ndarray
    zero: np.ndarray

    @staticmethod
    def of(weights: Value, rows: int) -> Int8Weights | None:
        """`weights` in equal rows, if they are dequantized bytes with one scale to a row. Symmetric, if they fit."""
        steps = []
        while isinstance(weights.op, _REARRANGING):
            steps.append((weights.op, [constant(x) for x in weights.inputs[1:]]))
            weights = weights.inputs[0]
        if not isinstance(op := weights.op, ops.Dequantize) or not weights.fixed or not weights.type.size:
            return None
        q, scale, zero = (np.asarray(constant(x)) for x in weights.inputs)
        if q.dtype not in (I8, U8):
            return None
        channel = np.broadcast_to(op.along(np.arange(scale.size, dtype=I32).reshape(scale.shape), q.ndim), q.shape)
        for step, parameters in reversed(steps):
            q, channel = step.eval(q, *parameters), step.eval(channel, *parameters)
        q, channel = signed(q).reshape(rows, -1), channel.reshape(rows, -1)
        if (channel != channel[:, :1]).any():
            return None
        return Int8Weights(q, scale.reshape(-1)[channel[:, 0]], signed(zero).reshape(-1)[channel[:, 0]])._centred()

    def _centred(self) -> Int8Weights:
        if not self.zero.any():
            return self
        steps = self.integers.astype(np.int16) - self.zero[:, None]
        if steps.min() < -128 or steps.max() > 127:
            return self
        return Int8Weights(steps.astype(I8), self.scale, np.zeros_like(self.zero))

    def floats(self) -> np.ndarray:
        return (self.integers - self.zero[:, None].astype(F32)) * self.scale[:, None].astype(F32)

    def value(self, shape: tuple[int, ...]) -> Value:
        """The weights in a shape whose first axis is the rows."""
        return ops.Dequantize(0)(self.integers.reshape(shape), self.scale.astype(F32), self.zero)


def signed(integers: np.ndarray) -> np.ndarray:
    """Bytes as int8, with uint8 moved down by 128."""
    return np.asarray(integers ^ np.uint8(128)).view(I8) if integers.dtype == U8 else integers


def store_weights(common: t.Convolution2DCommon, weights: Value, bias: Value) -> t.Convolution2D:
    """The table for weights and a bias that depend on constants alone."""
    table = t.Convolution2D(common=common, bias=constant(bias))
    if (found := Int8Weights.of(weights, common.outputCount)) is None:
        table.weight = constant(weights)
    else:
        offset = -found.zero.astype(float) * found.scale if found.zero.any() else None
        table.quanParameter = packing.pack(packing.Groups(found.integers, found.scale, offset))
    return table


def load_weights(table: t.Convolution2D, leading: int, kernel: tuple[int, int]) -> Value:
    """The weights as floats of shape [leading, the rest, *kernel]."""
    data = table.weight
    if table.quanParameter is not None and (data is None or not data.size):
        data = packing.unpack_floats(table.quanParameter)
    return Const(shaped(data, leading, kernel))


def load_integers(table: t.Convolution2D, leading: int, kernel: tuple[int, int]) -> Value:
    """As `load_weights`, but as dequantized int8 where each output channel has one scale and a whole zero point."""
    assert table.quanParameter
    groups = packing.unpack(table.quanParameter)
    shape = shaped(groups.integers, leading, kernel).shape
    zero = np.zeros(len(groups.scale)) if groups.offset is None else -groups.offset / groups.scale
    whole = np.clip(np.rint(zero), -128, 127)
    if len(zero) != leading or not (np.abs(zero - whole) < 1e-3).all():
        return Const(groups.floats().reshape(shape))
    return Int8Weights(groups.integers, groups.scale, whole.astype(I8)).value(shape)


def shaped(data: np.ndarray | None, leading: int, kernel: tuple[int, int]) -> np.ndarray:
    if data is None or not data.size or data.size % (leading * math.prod(kernel)):
        raise ShapeError("its weights do not fit its channels and kernel")
    return data.reshape(leading, -1, *kernel)
