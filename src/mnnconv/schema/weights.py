"""The weights of a convolution as its table stores them."""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, Const, ShapeError, Value, constant
from mnnconv.schema import tables as t


def store_weights(common: t.Convolution2DCommon, weights: Value, bias: Value) -> t.Convolution2D:
    """The table for weights and a bias that depend on constants alone."""
    return t.Convolution2D(common=common, weight=constant(weights), bias=constant(bias))


def load_weights(table: t.Convolution2D, leading: int, kernel: tuple[int, int]) -> Value:
    """The weights as [leading, the rest, *kernel]."""
    data, packed = table.weight, table.quanParameter
    if packed is not None and (data is None or not data.size):
        if packed.type != 3 or packed.buffer is None:
            raise UnsupportedError("convolution weights compressed to integers")
        data = packed.buffer.view("<f2").astype(F32)
    if data is None or not data.size or data.size % (leading * np.prod(kernel)):
        raise ShapeError("its weights do not fit its channels and kernel")
    return Const(data.reshape(leading, -1, *kernel))
