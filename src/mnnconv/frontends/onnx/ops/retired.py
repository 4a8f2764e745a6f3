"""Image ops that left the standard with opset 10. Old models hold them, and onnxruntime still runs them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.ir import F32, INT_MAX, Value, ops


@translates("ImageScaler")
def image_scaler(x: Value, *, bias: Sequence[float] = (), scale: float = 1.0) -> Value:
    return ops.ChannelAffine()(x, np.full(len(bias), scale, F32), np.array(bias, F32)) if bias else x * scale


@translates("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@translates("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`scale`, the height and width to keep, overrides the right and bottom borders."""
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or INT_MAX, -right or INT_MAX]
    return ops.Slice((2, 3), (1, 1))(x, [top, left], ends)
