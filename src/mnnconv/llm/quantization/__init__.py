"""Turning a model's float weights into blocks of integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from mnnconv.ir import F32, I8
from mnnconv.ir.packed import PackedWeights
from mnnconv.llm.source import Source
from mnnconv.llm.weights import Ends, Layer, Matrix, Model


def quantize(
    source: Source,
    model: Model,
    *,
    bits: int,
    block: int | None,
    text: str | None,
    threads: int,
    progress: Callable[[str, int, int], None],
) -> Iterator[tuple[int, Layer] | Ends]:
    """Each weight goes to the nearest step of its block's range."""

    def rounded(weights: Matrix) -> PackedWeights:
        assert isinstance(weights, np.ndarray)
        size, half = math.gcd(block or 64, weights.shape[1]), 1 << (bits - 1)
        blocks = weights.reshape(len(weights), -1, size)
        scale = np.maximum(np.ptp(blocks, axis=2) / (2 * half - 1), 1e-7).astype(np.float16).astype(F32)
        offset = (blocks.min(2) + half * scale).astype(np.float16).astype(F32)
        integers = np.rint((blocks - offset[..., None]) / scale[..., None]).clip(-half, half - 1).astype(I8)
        return PackedWeights(integers.reshape(weights.shape), scale, offset, (1, size), bits, half_scales=True)

    return model.converted(rounded, lambda done, total: progress("rounding", done, total))
