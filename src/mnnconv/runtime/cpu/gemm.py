"""Packing weights, and calling the product kernel on views of any layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from mnnconv.ir import I32
from mnnconv.ir.symbolic import ceil_div, clamp, hint, if_less, maximum, minimum, roughly_less, round_up, same
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import PASS_COST, Script
from mnnconv.runtime.planning.view import Sizes, View, merge_axes

# Enough rows to spread the cost of fetching a panel; a multiple of every tile's height.
MIN_BLOCK_ROWS = 96
MAX_BLOCK_ROWS = 1024
# Enough steps to spread the cost of loading and storing a tile's sums.
MIN_BLOCK_DEPTH = 128
CACHE_LINE_FLOATS = 16
# Threads that share out a product's rows each read all its weights. If they share out its columns, they must exchange
# their data between layers, which costs this many times as much for each float.
EXCHANGE_COST = 16
# Converting a product's input to halves pays only if this many of its floats lie side by side.
MIN_HALF_RUN = 16


@dataclass(slots=True)
class Panels:
    """The layout of a [depth, columns] matrix that `matrix` in `gemm.h` describes."""

    machine: Machine
    depth: int
    columns: int
    panel: int
    half: bool = False

    @staticmethod
    def of(machine: Machine, depth: int, columns: int, half: bool = False) -> Panels:
        """Panels as even as can be, since a narrow one is slow."""
        vectors = machine.vectors(columns)
        count = ceil_div(vectors, machine.panel_vectors)
        return Panels(machine, depth, columns, ceil_div(vectors, count) * machine.lanes, half)

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.panel)

    @property
    def height(self) -> int:
        """The floats that a column takes."""
        return 1 + ceil_div(self.depth, 2) if self.half else self.depth

    @property
    def size(self) -> int:
        """The floats that the packed matrix takes."""
        return self.height * self.machine.padded(self.columns)

    def room(self, rows: int) -> int:
        """The floats of scratch for that many rows of the input as halves: `narrowed_size` in `gemm.h`."""
        return CACHE_LINE_FLOATS + rows * odd_lines(self.height + CACHE_LINE_FLOATS) if self.half else 0

    @property
    def stays_cached(self) -> bool:
        return not roughly_less(self.machine.cache // 4, 4 * self.size)

    def arguments(self, data: View, streamed: bool = True) -> dict[str, Any]:
        blocks = ceil_div(self.height * self.panel * 4, _block_bytes(self.machine))
        shape = {"depth": self.depth, "columns": self.columns, "panel": self.panel, "half": self.half}
        return {"data": data, **shape, "depth_block": ceil_div(self.height, blocks), "streamed": streamed}

    def fill(self, script: Script, w: View, packed: View, batch_rank: int = 0) -> None:
        """Pack `w`, which is [batch axes, depth axes, columns], as one matrix after the other."""
        if self.half:
            matrices, floats = math.prod(w.shape[:batch_rank]), replace(self, half=False)
            unrounded = View.empty((matrices * floats.size,))
            floats.fill(script, w, unrounded, batch_rank)
            floats.narrow(script, unrounded, packed, matrices)
            return
        if w.rank == 2 and not batch_rank:
            loops = [[self.depth, w.strides[0], 1, 0]]
        else:
            batch, depth = w.shape[:batch_rank], w.shape[batch_rank:-1]
            row_strides = (0,) * len(batch) + _row_major(depth, 1)
            matrix_strides = _row_major(batch, self.size) + (0,) * len(depth)
            loops = merge_axes(w.shape[:-1], w.strides[:-1], row_strides, matrix_strides) or [[1, 0, 0, 0]]
            loops.sort(
                key=lambda loop: abs(hint(loop[1]))
            )  # in the order of the source, so that it is a plain transpose
        rows, strides, count = nest(loops, "x_strides", "row_strides", "matrix_strides")
        per_panel = count // loops[0][0]
        script.call(
            "pack",
            self.count * per_panel,
            self.machine.vectors(w.size) * PASS_COST,
            x=w,
            y=packed,
            depth=self.depth,
            columns=self.columns,
            panel=self.panel,
            column_stride=w.strides[-1],
            items_per_panel=per_panel,
            rows=rows,
            **strides,
        )

    def narrow(self, script: Script, floats: View, halves: View, matrices: int) -> None:
        """Convert matrices of this layout that follow each other."""
        work = matrices * self.machine.vectors(self.size) * PASS_COST
        script.call("narrow", matrices * self.count, work, w=self.arguments(floats), y=halves)


def _block_bytes(machine: Machine) -> int:
    """A block of weights and the one being prefetched fill at most a quarter of the second-level cache.

    The widest vectors read weights about as fast as that cache gives them. So there a block is kept in the first-level
    cache, if that leaves it long enough.
    """
    most, nearby = machine.cache // 8, machine.first_cache * 2 // 3
    long_enough = nearby >= MIN_BLOCK_DEPTH * 4 * machine.lanes * machine.panel_vectors
    return min(most, nearby) if machine.lanes == CACHE_LINE_FLOATS and long_enough else most


def takes_halves(machine: Machine, w: View, channels: int) -> bool:
    """Whether a layer with these weights and input channels is multiplied in 16 bits.

    Products of two computed tensors are not, as those are often coordinates. Nor are layers that read a picture.
    """
    return machine.half and w.buffer.origin is not None and channels >= MIN_HALF_RUN


def named(algorithm: str, half: bool) -> str:
    return f"{algorithm} in halves" if half else algorithm


def _row_major(shape: Sequence[int], unit: int) -> Sizes:
    return tuple([unit * math.prod(shape[i + 1 :]) for i in range(len(shape))]) if shape else ()


@dataclass(slots=True)
class Matrices:
    """Packed matrices. `strides` lead from one to the next along the leading axes of a product's result."""

    layout: Panels
    data: View
    strides: Sizes = ()


def pack(b: Builder, w: View, batch_rank: int = 0, half: bool = False) -> Matrices:
    """`w` is [batch axes, depth axes, columns]. A batch axis of one element broadcasts."""
    batch = w.shape[:batch_rank]
    layout = Panels.of(b.machine, math.prod(w.shape[batch_rank:-1]), w.shape[-1], half)
    size = math.prod(batch) * layout.size
    form = ("panels", batch_rank, half)
    data = b.prepare([w], form, size, lambda script, data: layout.fill(script, w, data, batch_rank))
    if not batch:
        return Matrices(layout, data)
    strides = _row_major(batch, layout.size)
    return Matrices(layout, data, tuple(stride if n > 1 else 0 for n, stride in zip(batch, strides, strict=True)))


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
        w=layout.arguments(w.data, streamed=not layout.stays_cached),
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


def odd_lines(floats: int) -> int:
    """Rounded up to an odd number of cache lines. Data that far apart does not compete for the same cache sets."""
    return (ceil_div(floats, CACHE_LINE_FLOATS) // 2 * 2 + 1) * CACHE_LINE_FLOATS
