"""The quantization grid: the scale, zero point and range of an int8 tensor."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import I8, U8, Const, Value, ops
from mnnconv.schema import tables as t
from mnnconv.schema.weights import signed


@dataclass(frozen=True)
class Grid:
    """`(q - zero) * scale`, for q from `low` to `high`."""

    scale: float
    zero: int
    low: int = -128
    high: int = 127

    @staticmethod
    def of(y: Value) -> Grid | None:
        """The grid of a Quantize or a Dequantize, if an annotation can say it."""
        match y.op, y.inputs:
            case ops.Quantize() | ops.Dequantize(), [_, Const(scale), Const(zero)]:
                if scale.size == 1 and zero.dtype in (I8, U8) and 1e-30 < scale.item() < 1e30 and not y.fixed:
                    return Grid(scale.item(), signed(zero).item())
        return None

    @staticmethod
    def read(info: t.TensorQuantInfo) -> Grid | None:
        """None for a scale of 0, which stock's quantizer gives to a tensor that was always zero."""
        integers = info.zero, info.min, info.max
        if not 0 < info.scale < math.inf or info.type not in ("DT_INT8", "DT_INVALID") or np.isnan(integers).any():
            return None
        return Grid(float(info.scale), *(int(min(max(n, -128), 127)) for n in integers))

    def table(self) -> t.TensorQuantInfo:
        return t.TensorQuantInfo(scale=self.scale, zero=self.zero, min=self.low, max=self.high, type="DT_INT8")

    @property
    def whole(self) -> Grid:
        return Grid(self.scale, self.zero)

    @property
    def ends(self) -> ops.Clip:
        """The least and the greatest number."""
        return ops.Clip((self.low - self.zero) * self.scale, (self.high - self.zero) * self.scale)

    @property
    def is_relu6(self) -> bool:
        return self.low == self.zero and abs(self.ends.high - 6) <= self.scale / 2

    def within(self, clip: ops.Clip | None) -> Grid:
        """Rounding is monotonic, so a clip before it is a narrower range of integers."""
        if clip is None:
            return self
        ends = np.rint(np.array([clip.low, clip.high]) / self.scale) + self.zero
        low, high = np.clip([self.low, self.high], *np.clip(ends, -128, 127)).astype(int).tolist()
        return replace(self, low=low, high=high)

    def clip(self) -> ops.Clip | None:
        """What must come before the rounding to keep the integers in their range."""
        low = self.ends.low if self.low > -128 else -math.inf
        high = self.ends.high if self.high < 127 else math.inf
        return None if self == self.whole else ops.Clip(low, high)

    def parameters(self) -> tuple[Value, Value]:
        return Const(np.float32(self.scale)), Const(np.int8(self.zero))

    def rounded(self, x: Value) -> Value:
        clip, parameters = self.clip(), self.parameters()
        return ops.Dequantize()(ops.Quantize()(clip(x) if clip else x, *parameters), *parameters)
