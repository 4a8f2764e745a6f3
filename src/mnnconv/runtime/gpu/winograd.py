"""Winograd's method for 3 x 3 windows: a transform, a batch of products, and a transform back."""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import F32, ops
from mnnconv.ir.symbolic import ceil_div, hint
from mnnconv.runtime.gpu import gemm, vec4
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.epilogue import Epilogue
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.layout import reshaped
from mnnconv.runtime.planning.transforms import transform
from mnnconv.runtime.planning.view import View

TILES = (6, 4)
MIN_CHANNELS = 32
# With fewer tiles, fetching the enlarged weights costs more than is saved. A trial would find them in cache.
MIN_TILES = 32


def tiles(context: DeviceContext, op: ops.Conv, w: View, y: View) -> list[int]:
    """The sizes of tile worth trying, where 0 is the direct method. In halves the transforms would lose too much."""
    plain = w.shape[2:] == (3, 3) and op.strides == op.dilations == (1, 1) and w.buffer.origin
    if not plain or context.float_dtype != F32 or min(w.shape[:2]) < MIN_CHANNELS:
        return [0]
    return [0, *(tile for tile in TILES if hint(y.shape[0] * math.prod(_counts(tile, y))) >= MIN_TILES)]


def _counts(tile: int, y: View) -> tuple[int, int]:
    return ceil_div(y.shape[1], tile - 2), ceil_div(y.shape[2], tile - 2)


def convolve(script: Script, tile: int, x: View, w: View, y: View, post: Epilogue, pad: tuple[int, int]) -> str:
    at, g, bt = transform(tile, 3).matrices
    defines = [f"TILE={tile}", f"BT={_literals(bt)}", f"AT={_literals(at)}"]
    counts = _counts(tile, y)
    before, after = (vec4.empty((tile**2, y.shape[0] * math.prod(counts), t.shape[-1]), y.dtype) for t in (x, y))
    reading = {"x": x, "x_spacing": x.strides[:3], "x_size": x.shape[1:3], "pad": pad, "channels": x.shape[-1]}
    items = (vec4.count(before) // tile**2, tile)
    script.launch_tuned("winograd.transform_input", items, defines, tiles=counts, y=before, **reading)
    tiling = gemm.multiply(script, before, _transformed(script, w, g), after)
    items = (vec4.count(after) // tile**2, tile - 2)
    script.launch_tuned("winograd.transform_output", items, defines, tiles=counts, x=after, **post.for_image(script, y))
    return f"winograd {tile - 2}x{tile - 2}, {tiling}"


def _literals(matrix: np.ndarray) -> str:
    return ",".join(f"{number:.9e}f" for number in matrix.flat)


def _transformed(script: Script, w: View, g: np.ndarray) -> View:
    """G w Gt as [positions, channels, outputs], which is the product of G (x) G with the taps."""
    outputs, channels = w.shape[:2]
    positions = len(g) ** 2
    result = vec4.empty((positions, channels, outputs), F32)

    def fill(target: Script) -> None:
        taps = reshaped(target, w, (outputs, channels, 9)).transpose((1, 2, 0))
        staged = vec4.empty(taps.shape, F32)
        target.copy(taps, staged)
        factors = np.zeros((positions, 12), F32)
        factors[:, :9] = np.kron(g, g)
        gemm.multiply(target, View.of(factors).slice(1, 0, 9), staged, result.move(1, 0))

    return script.prepare([w], "winograd", result, fill)
