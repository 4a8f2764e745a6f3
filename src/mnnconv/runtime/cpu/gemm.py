"""Calling the product kernel on views of any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mnnconv.ir import I32
from mnnconv.ir.symbolic import ceil_div, clamp, hint, if_less, maximum, minimum, roughly_less, round_up, same
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.packing import CACHE_LINE_FLOATS, Matrices, Panels
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.view import Sizes, View, merge_axes

# Enough rows to spread the cost of fetching a panel; a multiple of every tile's height.
MIN_BLOCK_ROWS = 96
MAX_BLOCK_ROWS = 1024
# Threads that share out a product's rows each read all its weights. If they share out its columns, they must exchange
# their data between layers, which costs this many times as much for each float.
EXCHANGE_COST = 16


def depth_offsets(x: View, first_axis: int) -> View | None:
    """The offset of each element of the axes from `first_axis` on, or None if they are consecutive."""
    if x.rank == first_axis + 1 and x.adjacent:
        return None
    loops = merge_axes(x.shape[first_axis:], x.strides[first_axis:])
    if not loops or (len(loops) == 1 and loops[0][1] == 1):
        return None
    return View.table([math.prod(x.shape[first_axis:])], I32, list_offsets, tuple(map(tuple, loops)))


def list_offsets(loops: Sequence[Sequence[int]]) -> np.ndarray:
    """The offset of each round of some loops, which are (extent, stride) from the innermost."""
    return _counters(tuple([extent for extent, _ in loops])) @ np.array([stride for _, stride in loops], I32)


@lru_cache(32)
def _counters(extents: Sizes) -> np.ndarray:
    """The counter of each loop in each round. It is kept, as a new shape mostly changes only the strides."""
    return np.indices(extents[::-1], I32).reshape(len(extents), math.prod(extents))[::-1].T


def multiply(
    script: Script, x: View, w: Matrices, y: View, post: Epilogue = NO_EPILOGUE, grouped: bool = False
) -> None:
    """y[..., n] = post(the sum over k of x[..., k] * w[k, n]), where k stands for all the further axes of `x`.

    If `grouped`, the first axis counts groups of channels, each with its own part of the epilogue's vectors.
    """
    machine, layout, outer = script.machine, w.layout, y.rank - 1
    zeros = (0,) * outer
    residual = post.residual.strides if post.residual else zeros
    channels = (layout.columns, *zeros[1:]) if grouped else zeros
    views = ((*w.strides, *zeros), channels, y.strides, residual)

    # The rows are the innermost axes that share a matrix and are evenly spaced in the output. The others repeat it.
    loops = merge_axes(y.shape[:outer], *views)
    rows, _, _, y_stride, residual_stride = loops[0] if loops and loops[0][1:3] == [0, 0] else (1, 0, 0, 0, 0)
    cut = next(axis for axis in range(outer + 1) if same(math.prod(y.shape[axis:outer]), rows))
    pixels, pixel_strides, _ = nest(merge_axes(x.shape[cut:outer], x.strides[cut:outer]), "x_pixel_strides")
    names = ("x_strides", "w_strides", "channel_strides", "y_strides", "residual_strides")
    batch, strides, entries = nest(merge_axes(y.shape[:cut], x.strides, *views), *names)

    row_floats = clamp(x.buffer.size // 4 // (rows * entries), 1, layout.depth)  # windows overlap
    blocks, panels_first = blocking(layout, rows, entries, layout.height if layout.half else row_floats)
    block_rows = ceil_div(rows, blocks)
    offsets = round_up(2 * block_rows, CACHE_LINE_FLOATS) if pixels["rank"] > 1 else 0  # in floats
    script.call(
        "convolve",
        entries * blocks * layout.count,
        entries * maximum(rows, 4) * layout.size // machine.lanes,
        scratch=4 * (offsets + layout.room(block_rows)),
        room=offsets,
        x=x,
        depth_offsets=depth_offsets(x, outer),
        w=layout.arguments(w.data, streamed=not layout.stays_cached, rows=rows),
        y=y,
        post=post.arguments(residual_stride),
        pixels=pixels,
        y_stride=y_stride,
        rows=rows,
        row_blocks=blocks,
        panels_first=panels_first,
        threads=machine.threads,
        batch=batch,
        **pixel_strides,
        **strides,
    )
    if post.residual:
        script.allow_in_place(post.residual, y)


def blocking(layout: Panels, rows: int, entries: int, row_floats: int) -> tuple[int, int]:
    """The number of blocks of rows, and whether threads should share out the panels rather than those.

    Small weights stay in the cache, so blocks can be short. Large weights are streamed past a block that is as tall
    as the cache allows.
    """
    machine = layout.machine
    height = MIN_BLOCK_ROWS
    if not layout.stays_cached:
        height = clamp(machine.cache // 2 // (row_floats * 4), 2 * MIN_BLOCK_ROWS, MAX_BLOCK_ROWS)
    blocks = ceil_div(rows, height)
    threads = machine.threads
    if threads == 1:
        return blocks, False
    shares_panels = hint(layout.count) % threads == 0 or hint(layout.count) >= 4 * threads
    if shares_panels and roughly_less(EXCHANGE_COST * rows * row_floats, layout.size * threads):
        return blocks, if_less(blocks, threads, 1, 0)
    if roughly_less(entries, 4 * threads):
        blocks = minimum(round_up(blocks, threads), ceil_div(rows, 6))
    return blocks, False


def shared_blocks(machine: Machine, parts: int, blocks: int, rows: int, weights: int) -> int:
    """At least `blocks` blocks of rows, such that threads get equal shares: of a block's `parts`, or of the blocks.

    There are `weights` packed weights for each float in a row of the input.
    """
    threads = machine.threads
    for_each_thread = round_up(blocks, threads)
    if parts % threads == 0:
        single = if_less(EXCHANGE_COST * rows, weights * threads, 1, for_each_thread)
        return minimum(rows, if_less(1, blocks, for_each_thread, single))
    return minimum(rows, for_each_thread)


def nearest_count(rows: int, block_rows: int) -> int:
    """How many blocks give each about `block_rows` rows. There is at least one."""
    return maximum(1, (2 * rows + block_rows) // (2 * block_rows))
