"""Fourier transforms and the features of audio models. A complex tensor is a pair of real ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mnnconv.frontends.recipes import fourier
from mnnconv.frontends.registry import Registry
from mnnconv.frontends.tensorflow.ops import arrays
from mnnconv.frontends.tensorflow.table import RESTATED, Symbolic, number, translates
from mnnconv.ir import Const, Value, build, ops
from mnnconv.ir.limits import check_folded
from mnnconv.ir.types import require

on_complex = Registry(ignores=(*RESTATED, "Treal", "Tcomplex"))


@dataclass(frozen=True)
class Complex(Symbolic):
    ops = on_complex
    what = "a complex tensor"

    real: Value
    imaginary: Value

    @staticmethod
    def of(pairs: Value) -> Complex:
        return Complex(pairs.slice(-1, 0, 1).squeeze(-1), pairs.slice(-1, 1, 2).squeeze(-1))

    def pairs(self) -> Value:
        return build.stack([self.real, self.imaginary], -1)

    def power(self) -> Value:
        return self.real * self.real + self.imaginary * self.imaginary


@translates("Complex")
def from_parts(real: Value, imaginary: Value) -> Complex:
    return Complex(ops.Broadcast()(real, ops.Shape()(imaginary)), ops.Broadcast()(imaginary, ops.Shape()(real)))


@translates("RFFT", ignores=["Treal", "Tcomplex"])
def rfft(x: Value, length: Value) -> Complex:
    return Complex.of(fourier.dft(x.unsqueeze(-1), x.rank - 1, length, onesided=True))


@on_complex("IRFFT")
def irfft(z: Complex, length: Value) -> Value:
    return fourier.dft(z.pairs(), -2, length, backward=True, onesided=True).squeeze(-1)


def fft(backward: bool, z: Complex) -> Complex:
    return Complex.of(fourier.dft(z.pairs(), -2, backward=backward))


def _moved(move: Callable[[Value, Value], Value], z: Complex, parameter: Value) -> Complex:
    return Complex(move(z.real, parameter), move(z.imaginary, parameter))


on_complex("FFT")(functools.partial(fft, False))
on_complex("IFFT")(functools.partial(fft, True))
on_complex("Real")(lambda z: z.real)
on_complex("Imag")(lambda z: z.imaginary)
on_complex("Conj")(lambda z: Complex(z.real, -z.imaginary))
on_complex("ComplexAbs")(lambda z: ops.Unary("sqrt")(z.power()))
on_complex("Angle")(lambda z: ops.Binary("atan2")(z.imaginary, z.real))
on_complex("Reshape")(functools.partial(_moved, arrays.reshape))
on_complex("Transpose")(functools.partial(_moved, arrays.transpose))
on_complex("ExpandDims")(functools.partial(_moved, arrays.expand_dims))
on_complex("Pad")(functools.partial(_moved, arrays.pad))


@on_complex("Shape")
def shape_of(z: Complex, *, out_type: str = "int32") -> Value:
    return arrays.shape_of(z.real, out_type=out_type)


@on_complex("Mul")
def multiply(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imaginary * b.imaginary, a.real * b.imaginary + a.imaginary * b.real)


@translates("AudioSpectrogram")
def spectrogram(samples: Value, *, window_size: int, stride: int, magnitude_squared: bool = False) -> Value:
    """[time, channels] gives [channels, frames, bins]: a Hann window, filled with zeros to a power of two."""
    require(samples.rank == 2 and 1 < window_size <= 1 << 20 and stride > 0, "bad samples, window or stride")
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * np.arange(window_size) / window_size)
    frames = fourier.frames(samples.transpose((1, 0)), 1, window_size, stride) * hann
    power = rfft(frames, Const(1 << (window_size - 1).bit_length())).power()
    return power if magnitude_squared else ops.Unary("sqrt")(power)


def _mel(hertz: np.ndarray | float) -> np.ndarray:
    return 1127 * np.log1p(np.divide(hertz, 700))


@translates("Mfcc")
def mfcc(
    power: Value,
    sample_rate: Value,
    *,
    upper_frequency_limit: float = 4000,
    lower_frequency_limit: float = 20,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Value:
    """The cosine transform of the logarithms of triangular filters, evenly spaced in mels, over the magnitudes."""
    check_folded((power.shape[-1] or 0) * max(filterbank_channel_count, 1))
    bins, count = np.arange(number(build.vector(power.dim(-1)), "the number of bins")), filterbank_channel_count
    require(0 < dct_coefficient_count <= count <= 1 << 12, "bad numbers of filters or coefficients")
    require(0 <= lower_frequency_limit < upper_frequency_limit < math.inf, "bad frequency limits")
    width = number(sample_rate, "the sample rate") / 2 / (len(bins) - 1)
    require(width > 0, "the sample rate must be positive")
    used = (bins >= int(1.5 + lower_frequency_limit / width)) & (bins <= int(upper_frequency_limit / width))
    edges, spacing = np.linspace(_mel(lower_frequency_limit), _mel(upper_frequency_limit), count + 2, retstep=True)
    filters = np.maximum(1 - np.abs(_mel(bins * width)[:, None] - edges[1:-1]) / spacing, 0) * used[:, None]
    energies = ops.Clip(1e-12)(ops.MatMul()(ops.Unary("sqrt")(power), filters))
    cosines = np.cos(np.outer(np.arange(count) + 0.5, np.arange(dct_coefficient_count)) * math.pi / count)
    return ops.MatMul()(ops.Unary("log")(energies), cosines * math.sqrt(2 / count))
