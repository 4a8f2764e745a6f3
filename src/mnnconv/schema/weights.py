"""The weights of a convolution as its table stores them. Those that the IR holds as integers stay integers."""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, I8, I32, U8, Const, ShapeError, Value, ancestors, constant, ops
from mnnconv.ir.op import current_name
from mnnconv.ir.packed import MIN_BLOCK_SIZE, MIN_PACKED_SIZE, Nibbles, PackedWeights, fits_float16, run_length
from mnnconv.ir.types import require
from mnnconv.schema import packing
from mnnconv.schema import tables as t

log = logging.getLogger(__name__)

#: The kernels of stock's low-memory mode take blocks of a multiple of this many input channels.
BLOCK_MULTIPLE = 16
#: Fewer weights than this save no more in float16 than their table costs.
MIN_FLOAT16_WEIGHTS = 32
_REARRANGING = (ops.Reshape, ops.Squeeze, ops.Unsqueeze, ops.Transpose, ops.Slice)


@dataclass(frozen=True)
class Int8Weights:
    """Row r is `(integers[r] - zero[r]) * scale[r]`, with int8 integers and zero points."""

    integers: np.ndarray
    scale: np.ndarray
    zero: np.ndarray

    @staticmethod
    def of(weights: Value, rows: int) -> Int8Weights | None:
        """`weights` in equal rows, if they are dequantized bytes with one scale to a row. Symmetric, if they fit."""
        steps = []
        while isinstance(weights.op, _REARRANGING):
            steps.append((weights.op, [constant(x) for x in weights.inputs[1:]]))
            weights = weights.inputs[0]
        if not isinstance(op := weights.op, ops.Dequantize) or not weights.fixed or not weights.type.size:
            return None
        if op.block is not None:
            return None
        q, scale, zero = (np.asarray(constant(x)) for x in weights.inputs)
        if q.dtype not in (I8, U8):
            return None
        channel = np.broadcast_to(op.along(np.arange(scale.size, dtype=I32).reshape(scale.shape), q.ndim), q.shape)
        for step, parameters in reversed(steps):
            q, channel = step.eval(q, *parameters), step.eval(channel, *parameters)
        q, channel = signed(q).reshape(rows, -1), channel.reshape(rows, -1)
        if (channel != channel[:, :1]).any():
            return None
        return Int8Weights(q, scale.reshape(-1)[channel[:, 0]], signed(zero).reshape(-1)[channel[:, 0]])._centred()

    def _centred(self) -> Int8Weights:
        if not self.zero.any():
            return self
        steps = self.integers.astype(np.int16) - self.zero[:, None]
        if steps.min() < -128 or steps.max() > 127:
            return self
        return Int8Weights(steps.astype(I8), self.scale, np.zeros_like(self.zero))

    def floats(self) -> np.ndarray:
        return (self.integers - self.zero[:, None].astype(F32)) * self.scale[:, None].astype(F32)

    def value(self, shape: tuple[int, ...], bits: int = 8) -> Value:
        """The weights in a shape whose first axis is the rows."""
        return ops.Dequantize(0, bits)(self.integers.reshape(shape), self.scale.astype(F32), self.zero)


def signed(integers: np.ndarray) -> np.ndarray:
    """Bytes as int8, with uint8 moved down by 128."""
    return np.asarray(integers ^ np.uint8(128)).view(I8) if integers.dtype == U8 else integers


def store_weights(common: t.Convolution2DCommon, weights: Value, bias: Value, *, transposed: bool) -> t.Convolution2D:
    """The table for weights and a bias that depend on constants alone. `transposed` is for a deconvolution."""
    table = t.Convolution2D(common=common, bias=constant(bias))
    packed = PackedWeights.of(weights)
    if packed and (groups := as_groups(packed, common.outputCount, transposed=transposed)):
        table.quanParameter = packing.pack(groups)
        return table
    floats = np.asarray(constant(weights))
    if floats.size >= MIN_FLOAT16_WEIGHTS and fits_float16(floats):
        table.quanParameter = packing.pack_halves(floats)
        return table
    if comes_from_integers(weights):
        log.warning(
            "the integer weights of %r are stored as float32: an MNN file cannot hold their scales", current_name()
        )
    table.weight = floats
    return table


def comes_from_integers(weights: Value) -> bool:
    """Whether they are computed from enough packed integers for their size to matter."""
    sources = (node.inputs[0] for node in ancestors([weights]) if isinstance(node.op, ops.Dequantize))
    return sum(q.type.size or 0 for q in sources if q.dtype in (I8, U8)) >= MIN_PACKED_SIZE


def as_groups(weights: PackedWeights, outputs: int, *, transposed: bool = False) -> packing.Groups | None:
    """The weights as equal runs that each have a scale, a whole number for each output; None if stock cannot."""
    shape, block = weights.shape, weights.block
    # A run covers the last axes, as far as one block spans them, and a part of the axis before those.
    partial = max((axis for axis in range(len(shape)) if block[axis] < shape[axis]), default=0)
    run = (*[1] * partial, math.gcd(block[partial], shape[partial]), *shape[partial + 1 :])
    runs, size = weights.with_block(run), weights.integers.size
    parameters = np.stack([runs.scale.ravel(), runs.offset.ravel()], 1)
    length = math.gcd(math.prod(run) * run_length(parameters, 0), size)
    if transposed:  # stock always expands these to floats, so any runs will do that are worth their scales
        fits = length >= MIN_BLOCK_SIZE
    else:
        length = math.gcd(length, size // outputs)
        fits = length == size // outputs or length % (BLOCK_MULTIPLE * math.prod(shape[2:])) == 0
    if not fits:
        return None
    scale, offset = parameters[np.arange(0, size, length) // math.prod(run)].T
    integers = weights.integers.reshape(-1, length)
    # On Arm cores with sdot, the low-memory mode overruns a buffer with 4-bit rows of an odd number of quads.
    overruns = weights.bits == 4 and math.prod(shape[2:]) == 1 and shape[1] % 8 == 4
    bits = 5 if overruns else weights.bits
    return packing.Groups(integers, scale, None if weights.symmetric else offset, bits, weights.half_scales)


def load_weights(table: t.Convolution2D, leading: int, kernel: tuple[int, int]) -> Value:
    """The weights in the shape [leading, the rest, *kernel]. Integers stay packed."""
    stored, data = table.quanParameter, table.weight
    if stored is None or (data is not None and data.size):
        return Const(shaped(data, leading, kernel))
    if not packing.has_integers(stored) or (stored.index is not None and stored.index.size):
        return Const(shaped(packing.unpack_floats(stored), leading, kernel))
    if kernel == (1, 1) and (codes := packing.stored_codes(stored)) and len(codes.scale) % leading == 0:
        return _as_stored(codes, leading, half_scales=stored.scaleStorage == "FP16")
    return _blocked(packing.unpack(stored), leading, kernel)


def _as_stored(codes: packing.Codes, leading: int, *, half_scales: bool) -> Value:
    """The weights of a 1x1 convolution, over the file's own bytes."""
    count, grid = codes.data.size * 8 // codes.bits, (leading, -1, 1, 1)
    require(count and count % len(codes.scale) == 0, "its weights do not fit their scales")
    shape = (leading, count // leading, 1, 1)
    q = Nibbles(shape)(codes.data) if codes.bits == 4 else codes.data.reshape(shape)
    op = ops.Dequantize(bits=codes.bits, block=(1, count // len(codes.scale), 1, 1), half_scales=half_scales)
    offset = np.float32(0) if codes.offset is None else codes.offset.reshape(grid)
    return op(q, codes.scale.reshape(grid), np.uint8(1 << (codes.bits - 1)), offset)


def _blocked(groups: packing.Groups, leading: int, kernel: tuple[int, int]) -> Value:
    integers = shaped(groups.integers, leading, kernel)
    count, length = groups.integers.shape
    block: tuple[int, ...]
    if count % leading == 0 and length % math.prod(kernel) == 0:
        shape, block = integers.shape, (1, length // math.prod(kernel), *kernel)
    else:
        shape, block = (count, length), (1, length)
    grid = ops.Dequantize.count_blocks(shape, block)
    scale = groups.scale.reshape(grid)
    offset = np.zeros_like(scale) if groups.offset is None else groups.offset.reshape(grid)
    packed = PackedWeights(integers.reshape(shape), scale, offset, block, groups.bits, groups.half_scales)
    return packed.value().reshape(*integers.shape)


def load_integers(table: t.Convolution2D, leading: int, kernel: tuple[int, int]) -> Value:
    """As `load_weights`, but in the form that int8 ops take where each output has one scale and a whole zero point."""
    assert table.quanParameter
    groups = packing.unpack(table.quanParameter)
    shape = shaped(groups.integers, leading, kernel).shape
    zero = np.zeros(len(groups.scale)) if groups.offset is None else -groups.offset / groups.scale
    whole = np.clip(np.rint(zero), -128, 127)
    if len(zero) != leading or not (np.abs(zero - whole) < 1e-3).all():
        return _blocked(groups, leading, kernel)
    return Int8Weights(groups.integers, groups.scale, whole.astype(I8)).value(shape, groups.bits)


def shaped(data: np.ndarray | None, leading: int, kernel: tuple[int, int]) -> np.ndarray:
    if data is None or not data.size or data.size % (leading * math.prod(kernel)):
        raise ShapeError("its weights do not fit its channels and kernel")
    return data.reshape(leading, -1, *kernel)
