"""Winograd's method for 3 x 3 windows: a transform, a batch of products, and a transform back."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, ops
from mnnconv.runtime.opencl import gemm, quads
from mnnconv.runtime.opencl.epilogue import Epilogue
from mnnconv.runtime.opencl.script import Script, divide_up
from mnnconv.runtime.opencl.workshop import Workshop
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.transforms import transform
from mnnconv.runtime.planning.views import reshaped

TILES = (6, 4)
MIN_CHANNELS = 32
# With fewer tiles, fetching the enlarged weights costs more than is saved. A trial would find them in cache.
MIN_TILES = 32


def tiles(shop: Workshop, op: ops.Conv, w: Tensor, y: Tensor) -> list[int]:
    """The sizes of tile worth trying, where 0 is the direct method. In halves the transforms would lose too much."""
    plain = w.shape[2:] == (3, 3) and op.strides == op.dilations == (1, 1) and w.buffer.origin
    if not plain or shop.real == 2 or min(w.shape[:2]) < MIN_CHANNELS:
        return [0]
    return [0, *(tile for tile in TILES if y.shape[0] * math.prod(_counts(tile, y)) >= MIN_TILES)]


def _counts(tile: int, y: Tensor) -> tuple[int, int]:
    return divide_up(y.shape[1], tile - 2), divide_up(y.shape[2], tile - 2)


def convolve(script: Script, tile: int, x: Tensor, w: Tensor, y: Tensor, post: Epilogue, pad: tuple[int, int]) -> str:
    at, g, bt = transform(tile, 3).matrices
    defines = [f"TILE={tile}", f"BT={_literals(bt)}", f"AT={_literals(at)}"]
    counts = _counts(tile, y)
    before, after = (quads.empty((tile**2, y.shape[0] * math.prod(counts), t.shape[-1]), y.itemsize) for t in (x, y))
    reading = {"x": x, "x_spacing": x.strides[:3], "x_size": x.shape[1:3], "pad": pad, "channels": x.shape[-1]}
    items = (quads.count(before) // tile**2, tile)
    script.spread("winograd.transform_input", items, defines, tiles=counts, y=before, **reading)
    cut = gemm.multiply(script, before, _transformed(script, w, g), after)
    items = (quads.count(after) // tile**2, tile - 2)
    script.spread("winograd.transform_output", items, defines, tiles=counts, x=after, **post.for_image(script, y))
    return f"winograd {tile - 2}x{tile - 2}, {cut}"


def _literals(matrix: np.ndarray) -> str:
    return ",".join(f"{number:.9e}f" for number in matrix.flat)


def _transformed(script: Script, w: Tensor, g: np.ndarray) -> Tensor:
    """G w Gt as [positions, channels, outputs], which is the product of G (x) G with the taps."""
    outputs, channels = w.shape[:2]
    positions = len(g) ** 2
    result = quads.empty((positions, channels, outputs), 4)

    def fill(target: Script) -> None:
        taps = reshaped(target, w, (outputs, channels, 9)).transpose((1, 2, 0))
        staged = quads.empty(taps.shape, 4)
        target.copy(taps, staged)
        factors = np.zeros((positions, 12), F32)
        factors[:, :9] = np.kron(g, g)
        gemm.multiply(target, Tensor.of(factors).slice(1, 0, 9), staged, result.move(1, 0))

    return script.prepare([w], "winograd", result, fill)
