"""Winograd convolution: whether it pays, with which tile, and its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from mnnconv.ir import F32
from mnnconv.ir.symbolic import ceil_div, clamp, estimate, hints, if_less, minimum
from mnnconv.runtime.cpu import gemm, packing
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.cpu.windows import Convolution, spacing
from mnnconv.runtime.planning.layout import adjacent
from mnnconv.runtime.planning.transforms import Transform, transform
from mnnconv.runtime.planning.view import Sizes, View

Tiling = tuple[Transform, Transform]

# The tiles that the kernel has.
TILES = ((4, 4), (6, 6), (8, 8), (1, 6), (6, 1), (1, 8), (8, 1))
# A tiling may multiply the rounding error by this much. That leaves a 3x3 kernel tiles of 6 at most: tiles of 8 would
# be about a tenth faster, with six times the error.
MAX_ERROR_GROWTH = 40
# The same for tilings in halves, which leaves tiles of 4. Larger ones compete with them in floats.
MAX_HALF_ERROR_GROWTH = 2

# The cost model counts multiply-adds of vectors. Transforming one vector of one position of a tile costs this many:
INPUT_COST, OUTPUT_COST = 10, 10
# And fetching one vector of weights from main memory this many:
FETCH_COST = 20
MIN_GAIN = 1.1
MANY_PIXELS = 1024

MIN_BLOCK_TILES, MAX_BLOCK_TILES = 24, 96


def tilings(machine: Machine, conv: Convolution) -> Iterator[Tiling]:
    """The tilings that can compute a convolution within the bound on error."""
    plain = conv.groups == 1 and conv.strides == conv.dilations == (1, 1)
    if not plain or conv.x.shape[-1] < machine.lanes or not conv.w.buffer.origin:
        return
    for tile in TILES:
        if all(size == k == 1 or size > k > 1 for size, k in zip(tile, conv.kernel, strict=True)):
            down, across = map(transform, tile, conv.kernel)
            if down.error_growth * across.error_growth <= MAX_ERROR_GROWTH:
                yield down, across


def takes_halves(machine: Machine, conv: Convolution, tiling: Tiling | None) -> bool:
    """Whether a tiling, or with None the direct method, multiplies in 16 bits."""
    if not packing.takes_halves(machine, conv.w, conv.x.shape[-1]):
        return False
    return not tiling or tiling[0].error_growth * tiling[1].error_growth <= MAX_HALF_ERROR_GROWTH


def cost(machine: Machine, conv: Convolution, tiling: Tiling | None) -> float:
    """The multiply-adds of vectors that a tiling takes, or with None the direct method, at the present sizes."""
    inputs, outputs = conv.x.shape[-1], machine.vectors(conv.shape[-1])
    if tiling:
        rows, matrices = _tile_count(hints(conv.shape), tiling), tiling[0].tile * tiling[1].tile
        transforms = rows * matrices * (INPUT_COST * machine.vectors(inputs) + OUTPUT_COST * outputs)
    else:
        rows, matrices, transforms = math.prod(hints(conv.shape[:-1])), math.prod(conv.kernel), 0
    # With few rows the time goes into fetching the weights, which overlaps the arithmetic only in part.
    steps = inputs / 2 if takes_halves(machine, conv, tiling) else inputs
    return matrices * steps * outputs * math.hypot(rows, FETCH_COST) + transforms


def choose(machine: Machine, conv: Convolution) -> Tiling | None:
    """The cheapest tiling, or None if the direct method is about as cheap."""
    best = min(tilings(machine, conv), key=lambda tiling: cost(machine, conv, tiling), default=None)
    if best:  # beyond MANY_PIXELS the choice no longer changes
        estimate(minimum(math.prod(conv.shape[:-1]), MANY_PIXELS))
    return best if best and cost(machine, conv, best) * MIN_GAIN < cost(machine, conv, None) else None


def _tile_count(shape: Sizes, tiling: Tiling) -> int:
    images, lines, columns, _ = shape
    return images * ceil_div(lines, tiling[0].step) * ceil_div(columns, tiling[1].step)


def emit(b: Builder, conv: Convolution, y: View, tiling: Tiling) -> None:
    machine, x = b.machine, adjacent(b, conv.x)
    layout = packing.Panels.of(machine, x.shape[-1], y.shape[-1], takes_halves(machine, conv, tiling))
    tiles, positions = _tile_count(conv.shape, tiling), tiling[0].tile * tiling[1].tile
    form = ("winograd", tiling)
    w = b.prepare([conv.w], form, positions * layout.size, lambda s, data: _transform(s, conv.w, tiling, layout, data))

    row_pitch = packing.odd_lines(layout.depth)
    blocks = _block_count(machine, tiles, 4 * positions * (row_pitch + layout.panel + layout.room(1)), layout)
    rows = ceil_div(tiles, blocks)
    input_pitch, output_pitch = packing.odd_lines(rows * row_pitch), packing.odd_lines(rows * layout.panel)
    down, across = (
        {**t.arguments, "pad": conv.pads[axis], "input": x.shape[1 + axis], "output": y.shape[1 + axis]}
        for axis, t in enumerate(tiling)
    )
    b.call(
        "winograd",
        blocks * layout.count,
        tiles * positions * layout.size // machine.lanes,
        scratch=4 * positions * (input_pitch + output_pitch + layout.room(rows)),
        x=x,
        zeros=View.of(np.zeros(layout.depth, F32)),
        x_spacing=spacing(x),
        down=down,
        across=across,
        w=layout.arguments(w),
        y=y,
        y_spacing=spacing(y),
        residual_spacing=conv.post.residual and spacing(conv.post.residual),
        post=conv.post.arguments(),
        tiles=tiles,
        blocks=blocks,
        row_pitch=row_pitch,
        input_pitch=input_pitch,
        output_pitch=output_pitch,
    )
    if conv.post.residual:
        b.allow_in_place(conv.post.residual, y)


def _block_count(machine: Machine, tiles: int, tile_bytes: int, layout: packing.Panels) -> int:
    """Blocks whose transformed data fills half of the cache, but long enough to hide the fetching of the weights."""
    blocks = ceil_div(tiles, clamp(machine.cache // 2 // tile_bytes, MIN_BLOCK_TILES, MAX_BLOCK_TILES))
    too_few = 3 * MIN_BLOCK_TILES * (blocks - 1) // 2
    blocks = if_less(tiles, too_few, gemm.nearest_count(tiles, MIN_BLOCK_TILES), blocks)
    return gemm.shared_blocks(machine, layout.count, blocks, tiles, 2 * layout.columns)


def _transform(script: Script, w: View, tiling: Tiling, layout: packing.Panels, data: View) -> None:
    """G w Gt is one small product for each input channel of each panel: kron(G, G) times its [taps, width] weights."""
    channels = layout.depth
    g = View.of(np.kron(tiling[0].matrices[1], tiling[1].matrices[1]).astype(F32))
    positions, taps = g.shape
    for first in range(0, layout.columns, layout.panel):
        source = w.slice(0, first, first + layout.panel).transpose((3, 1, 2, 0))
        one, panel = (
            packing.Panels.of(script.machine, taps, source.shape[-1]),
            replace(layout, columns=source.shape[-1]),
        )
        packed, width = View.empty((channels * one.size,)), panel.padded
        one.fill(script, source, packed, batch_rank=1)
        panels = data.slice(0, first * positions * layout.height, None)
        floats = View.empty((positions * channels * width,)) if layout.half else panels
        target = floats.view((channels, positions, one.columns), (width, channels * width, 1))
        gemm.multiply(
            script, g.broadcast((channels, positions, taps)), packing.Matrices(one, packed, (one.size,)), target
        )
        if layout.half:
            panel.to_halves(script, floats, panels, positions)
