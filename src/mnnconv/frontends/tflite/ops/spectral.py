"""The Fourier transform of audio front ends, and the ways back to real numbers."""

from __future__ import annotations

from mnnconv.frontends.recipes.fourier import dft
from mnnconv.frontends.tflite.storage import Complex
from mnnconv.frontends.tflite.table import known, translates
from mnnconv.ir import Value, build, ops


@translates("RFFT2D")
def rfft_2d(x: Value, lengths: Value) -> Complex:
    """The last two axes are cut, or filled up with zeros, to `lengths`."""
    height, width = known(lengths, "lengths that are")
    parts = dft(x.unsqueeze(-1), -2, width, onesided=True)
    parts = parts.slice(-3, 0, 1) if height == 1 else dft(parts, -3, height)
    return Complex(build.take(parts, 0, -1), build.take(parts, 1, -1))


@translates("REAL")
def real_part(z: Complex) -> Value:
    return z.real


@translates("IMAG")
def imaginary_part(z: Complex) -> Value:
    return z.imag


@translates("COMPLEX_ABS")
def magnitude(z: Complex) -> Value:
    return ops.Unary("sqrt")(z.real * z.real + z.imag * z.imag)
