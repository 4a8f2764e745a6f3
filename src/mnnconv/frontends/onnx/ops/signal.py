"""Fourier transforms and filter banks."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.frontends.onnx.ops import late_axes
from mnnconv.frontends.onnx.ops.table import known, translates
from mnnconv.frontends.onnx.tensors import dtype_of
from mnnconv.frontends.recipes import fourier
from mnnconv.ir import Const, Value
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require


@translates("DFT")
def dft(
    x: Value,
    length: Value | None = None,
    chosen: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Value:
    if axis is None:
        axis = -2 if opset >= 20 else 1

    def transformed(along: int) -> Value:
        return fourier.dft(x, along, length, backward=bool(inverse), onesided=bool(onesided))

    if chosen and late_axes.is_late(chosen):
        return late_axes.by_cases(chosen, x.rank, range(x.rank - 1), transformed)
    return transformed(*known(chosen or [axis], "the axis"))


@translates("STFT")
def stft(
    x: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Value:
    x = x.unsqueeze(2) if x.rank == 2 else x
    frames = fourier.frames(x, 1, window.dim(0) if window else length or x.dim(1), step)
    return fourier.dft(frames * window.unsqueeze(1) if window else frames, 2, onesided=bool(onesided))


@translates("MelWeightMatrix")
def mel_weight_matrix(*parameters: Value, output_datatype: int = 1) -> Value:
    """Triangles whose corners lie on whole frequency bins, evenly spaced on the mel scale."""
    bands, length, rate, low, high = (known(x, "every input")[0] for x in parameters)
    require(min(bands, length, rate) > 0 and 0 <= low <= high < math.inf, "bad sizes or frequencies")
    check_folded((bands + 2) * (length // 2 + 1))
    low, high = 2595 * np.log10(1 + np.array([low, high]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(bands + 2) * (high - low) / (bands + 2)) / 2595) - 1)
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    start, peak, end = corners[:-2], corners[1:-1], corners[2:]
    slopes = np.where(
        bins < peak, (bins - start) / np.maximum(peak - start, 1), (end - bins) / np.maximum(end - peak, 1)
    )
    return Const(np.where(bins == peak, 1, slopes.clip(0)).astype(dtype_of(output_datatype)))
