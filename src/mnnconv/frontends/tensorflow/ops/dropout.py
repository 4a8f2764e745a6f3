"""Dropout that training has left in a graph, spelled out over uniform noise.

A dropout gives a fixed answer only at a rate of 0, where it is the identity. So it becomes an assertion of that rate.
"""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.registry import Registry
from mnnconv.frontends.tensorflow.messages import dtype_of
from mnnconv.frontends.tensorflow.table import RESTATED, Symbolic, translates
from mnnconv.ir import F32, Const, Value, ops

on_noise, on_masks = Registry(ignores=RESTATED), Registry(ignores=RESTATED)

_OTHER_USE = "random numbers are supported only as the mask of a dropout"
_ACTIVE = (
    "a dropout that is active gives random results; export the model for inference, or feed it a rate of 0 "
    "(--inputName makes a constant rate an input)"
)


@dataclass(frozen=True)
class Noise(Symbolic):
    """Uniform between `low` and `low + 1`."""

    ops = on_noise
    what = "the random numbers of RandomUniform, which only a dropout may use"

    low: Value | None = None


@dataclass(frozen=True)
class Mask(Symbolic):
    """True with the probability `keep`."""

    ops = on_masks
    what = Noise.what

    keep: Value


@translates("RandomUniform", ignores=["seed", "seed2", "dtype"])
@translates("StatelessRandomUniform", "StatelessRandomUniformV2", ignores=["Tseed", "dtype"])
def uniform(shape: Value, *seeds: None) -> Noise:
    return Noise()


def _operands(a: Noise | Value, b: Noise | Value) -> tuple[Noise, Value]:
    noise, other = (a, b) if isinstance(a, Noise) else (b, a)
    if not isinstance(noise, Noise) or not isinstance(other, Value) or other.rank:
        raise UnsupportedError(_OTHER_USE)
    return noise, other


@on_noise("Mul")
def scale(a: Noise | Value, b: Noise | Value) -> Noise:
    noise, factor = _operands(a, b)
    if factor.items != (1,):
        raise UnsupportedError(_OTHER_USE)
    return noise


@on_noise("Add", "AddV2")
def shift(a: Noise | Value, b: Noise | Value) -> Noise:
    noise, offset = _operands(a, b)
    if offset.items == (0,):
        return noise
    if noise.low is not None:
        raise UnsupportedError(_OTHER_USE)
    return Noise(offset)


@on_noise("Floor")
def floor(noise: Noise) -> Mask:
    """TF 1: x / keep * floor(keep + noise)"""
    if noise.low is None or (isinstance(noise.low, Const) and not 0 < noise.low.array <= 1):
        raise UnsupportedError(_OTHER_USE)
    return Mask(noise.low)


@on_noise("GreaterEqual")
def threshold(noise: Noise | Value, rate: Noise | Value) -> Mask:
    """TF 2: x / (1 - rate) where noise >= rate"""
    if not isinstance(noise, Noise) or noise.low is not None:
        raise UnsupportedError(_OTHER_USE)
    return Mask(1 - _operands(noise, rate)[1])


@on_masks("Cast", ignores=["Truncate"])
def cast(mask: Mask, *, DstT: str) -> Mask:
    if dtype_of(DstT) != F32:
        raise UnsupportedError(_OTHER_USE)
    return mask


@on_masks("Mul")
def drop(a: Mask | Value, b: Mask | Value) -> Value:
    mask, x = (a, b) if isinstance(a, Mask) else (b, a)
    if not isinstance(mask, Mask) or not isinstance(x, Value):
        raise UnsupportedError(_OTHER_USE)
    return _undropped(x, mask)


@on_masks("Select", "SelectV2")
def select(mask: Mask | Value, x: Mask | Value, zeros: Mask | Value) -> Value:
    while isinstance(zeros, Value) and isinstance(zeros.op, ops.Broadcast):
        zeros = zeros.inputs[0]
    if not (isinstance(mask, Mask) and isinstance(x, Value) and isinstance(zeros, Const)) or zeros.array.any():
        raise UnsupportedError(_OTHER_USE)
    return _undropped(x, mask)


def _undropped(x: Value, mask: Mask) -> Value:
    return ops.Assert(_ACTIVE)(x, ops.Binary("eq")(mask.keep, 1.0))
