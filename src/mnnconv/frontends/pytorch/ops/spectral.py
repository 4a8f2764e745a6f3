"""Complex tensors, as two real ones, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.shape import pad_
from mnnconv.frontends.pytorch.ops.table import Ints, Sizes, Table, cast
from mnnconv.frontends.recipes import fourier
from mnnconv.frontends.registry import Function
from mnnconv.ir import F32, Const, Value, build, normal_axis, ops, patches
from mnnconv.ir.ops import Binary, Unary

#: The translations for ops that take or give a complex tensor.
translates_complex = Table()
translates_complex.views |= {
    f"aten.{name}": lambda *_: True for name in ("real", "imag", "conj", "_conj", "view_as_real", "view_as_complex")
}
#: These do to each part of their first argument what they do to a real tensor. So do the views.
PART_BY_PART = frozenset(
    f"aten.{name}"
    for name in "clone lift_fresh_copy cat stack index index_select gather flip roll repeat neg sum mean".split()  # noqa: SIM905
)


class Complex:
    """`pairs` is the tensor [..., 2] that the parts were taken from, if any."""

    def __init__(self, real: Value, imag: Value, pairs: Value | None = None) -> None:
        self.real, self.imag, self.pairs = real, imag, pairs

    @staticmethod
    def of(x: Any) -> Complex:
        """From a tensor or a number, real or complex."""
        if isinstance(x, Complex):
            return x
        if isinstance(x, Value):
            return Complex(x.astype(F32), build.full(x.dims(), 0))
        return Complex(cast(x.real, F32), cast(x.imag, F32))


def _aten(names: str, ignores: Sequence[str] = ()) -> Callable[[Function], Function]:
    return translates_complex(*(f"aten.{name}" for name in names.split()), ignores=ignores)


_aten("real")(lambda z: z.real)
_aten("imag")(lambda z: z.imag)
_aten("conj _conj conj_physical _conj_physical")(lambda z: Complex(z.real, -z.imag))
_aten("angle")(lambda z: Binary("atan2")(z.imag, z.real))
_aten("abs")(lambda z: Unary("sqrt")(Unary("square")(z.real) + Unary("square")(z.imag)))
_aten("sym_size")(lambda z, *, dim: z.real.dim(dim))
_aten("to type_as _to_copy", ignores=("copy", "other"))(Complex.of)


@_aten("view_as_real")
def as_pairs(z: Complex) -> Value:
    return z.pairs or build.stack([z.real, z.imag], -1)


@_aten("view_as_complex")
def from_pairs(x: Value) -> Complex:
    return Complex(build.take(x, 0, -1), build.take(x, 1, -1), x)


@_aten("complex")
def from_parts(real: Value, *, imag: Value) -> Complex:
    shape = ops.Shape()(real + imag)
    return Complex(ops.Broadcast()(real, shape), ops.Broadcast()(imag, shape))


@_aten("polar")
def polar(radius: Value, *, angle: Value) -> Complex:
    return Complex(radius * Unary("cos")(angle), radius * Unary("sin")(angle))


@_aten("exp")
def exponential(z: Complex) -> Complex:
    return polar(Unary("exp")(z.real), angle=z.imag)


@_aten("constant_pad_nd")
def padded(z: Complex, *, pad: Sizes, value: complex = 0) -> Complex:
    return Complex(pad_(z.real, pad=pad, value=value.real), pad_(z.imag, pad=pad, value=value.imag))


@_aten("mul")
def multiply(x: Any, *, other: Any) -> Complex:
    if isinstance(x, Complex) and not isinstance(other, Complex | complex):
        return Complex(x.real * cast(other, F32), x.imag * cast(other, F32))
    a, b = Complex.of(x), Complex.of(other)
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@_aten("div")
def divide(x: Any, *, other: Any) -> Complex:
    if not isinstance(other, Complex | complex):
        return multiply(x, other=1 / cast(other, F32))
    b = Complex.of(other)
    return divide(multiply(x, other=Complex(b.real, -b.imag)), other=b.real * b.real + b.imag * b.imag)


@_aten("add")
def add(x: Any, *, other: Any, alpha: Any = 1) -> Complex:
    a, b = Complex.of(x), multiply(Complex.of(other), other=alpha)
    return Complex(a.real + b.real, a.imag + b.imag)


@_aten("sub")
def subtract(x: Any, *, other: Any, alpha: Any = 1) -> Complex:
    return add(x, other=other, alpha=-alpha)


def _transformed(x: Value, axis: int, normalization: int, length: Any = None, **direction: bool) -> Value:
    """Of pairs. A normalisation of 1 divides by the root of the length, and one of 2 by the length."""
    length = x.dim(axis) if length is None else length
    exponent = int(direction.get("backward", False)) - normalization / 2
    y = fourier.dft(x, axis, length, **direction)
    return y * Binary("pow")(cast(length, F32), exponent) if exponent else y


@_aten("_fft_c2c")
def complex_to_complex(z: Complex, *, dim: Ints, normalization: int, forward: bool) -> Complex:
    """An imaginary part that is known to be zero is left out of the first product."""
    for axis in reversed(dim):
        is_real = isinstance(z.imag, Const) and not z.imag.array.any()
        parts = z.real.unsqueeze(-1) if is_real else as_pairs(z)
        z = from_pairs(_transformed(parts, normal_axis(axis, z.real.rank), normalization, backward=not forward))
    return z


@_aten("_fft_r2c")
def real_to_complex(x: Value, *, dim: Ints, normalization: int, onesided: bool) -> Complex:
    last = _transformed(x.unsqueeze(-1), normal_axis(dim[-1], x.rank), normalization, onesided=onesided)
    return complex_to_complex(from_pairs(last), dim=dim[:-1], normalization=normalization, forward=True)


@_aten("_fft_c2r")
def complex_to_real(z: Complex, *, dim: Ints, normalization: int, last_dim_size: Any) -> Value:
    pairs = as_pairs(complex_to_complex(z, dim=dim[:-1], normalization=normalization, forward=False))
    axis = normal_axis(dim[-1], z.real.rank)
    return _transformed(pairs, axis, normalization, last_dim_size, backward=True, onesided=True).squeeze(-1)


def _window(window: Value | None, length: int | None, n_fft: int) -> Value:
    """Centred among zeros."""
    length = length or n_fft
    before = (n_fft - length) // 2
    return build.pad(window or build.full([length], 1), [(before, n_fft - length - before)])


@_aten("stft.default", ignores=("return_complex",))
def stft(
    x: Value,
    *,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
) -> Complex:
    frames = fourier.frames(x, -1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft)
    z = real_to_complex(frames, dim=[-1], normalization=int(normalized), onesided=onesided is not False)
    order = (*range(x.rank - 1), x.rank, x.rank - 1)
    return Complex(z.real.transpose(order), z.imag.transpose(order))


@_aten("istft")
def inverse_stft(
    z: Complex,
    *,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Value:
    """The frames are overlapped and added, and divided by the same sum of the squared window."""
    if return_complex:
        raise UnsupportedError("a complex signal is not supported")
    weights, hop = _window(window, win_length, n_fft).unsqueeze(1), hop_length or n_fft // 4
    frames = complex_to_real(z, dim=[-2], normalization=1 if normalized else 2, last_dim_size=n_fft) * weights
    count = frames.dim(-1)
    total, steps = (count - 1) * hop + n_fft, ops.Windowed(strides=(hop,), dilations=(1,), pads=((0, 0),))
    signal, envelope = (
        patches.col2im(x, [total], [n_fft], steps).squeeze(1)
        for x in (frames.reshape(-1, n_fft, count), ops.Broadcast()(weights * weights, build.vector(1, 1, count)))
    )
    start = n_fft // 2 if center else 0
    length = total - 2 * start if length is None else length
    y = signal.slice(1, start, start + length) / envelope.slice(1, start, start + length)
    y = build.pad(y, [(0, 0), (0, length - y.dim(1))])
    return y if z.real.rank == 3 else y.squeeze(0)
