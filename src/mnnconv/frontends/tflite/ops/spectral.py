"""The Fourier transform of audio front ends, and the ways back to real numbers."""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.tflite.storage import Complex
from mnnconv.frontends.tflite.table import known, translates
from mnnconv.ir import F32, Value, ops
from mnnconv.ir.types import require

MAX_LENGTH = 4096


def _waves(cells: int, length: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The real and imaginary parts of exp(-2πi * cell * bin / length)."""
    angles = np.outer(np.arange(cells), np.arange(bins)) % length * (-2 * np.pi / length)
    return np.cos(angles).astype(F32), np.sin(angles).astype(F32)


@translates("RFFT2D")
def rfft_2d(x: Value, lengths: Value) -> Complex:
    """Products with the transform's matrices. The input is cut, or filled up with zeros, to `lengths`."""
    height, width = known(lengths, "lengths that are")
    require(x.rank >= 2 and min(height, width) > 0, "it needs two axes and their lengths")
    if max(height, width) > MAX_LENGTH or None in x.shape[-2:]:
        raise UnsupportedError(f"a transform longer than {MAX_LENGTH}, or of axes whose sizes are unknown")
    x, product = x.slice(-2, 0, height).slice(-1, 0, width), ops.MatMul()
    real, imag = (product(x, part) for part in _waves(x.dim(-1), width, width // 2 + 1))
    if height == 1:
        return Complex(real, imag)
    cos, sin = (part.T for part in _waves(x.dim(-2), height, height))
    return Complex(product(cos, real) - product(sin, imag), product(cos, imag) + product(sin, real))


@translates("REAL")
def real_part(z: Complex) -> Value:
    return z.real


@translates("IMAG")
def imaginary_part(z: Complex) -> Value:
    return z.imag


@translates("COMPLEX_ABS")
def magnitude(z: Complex) -> Value:
    return ops.Unary("sqrt")(z.real * z.real + z.imag * z.imag)
