"""Weights as the product kernel reads them: in panels of floats, of halves, or of floats that are scaled for pairs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mnnconv.ir.symbolic import ceil_div, hint, if_less, roughly_less, round_up
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.paired import GROUP, LONG_BLOCK_ROWS
from mnnconv.runtime.cpu.script import PASS_COST, Script
from mnnconv.runtime.planning.view import Sizes, View, merge_axes

# Enough steps to spread the cost of loading and storing a tile's sums.
MIN_BLOCK_DEPTH = 128
CACHE_LINE_FLOATS = 16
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
    paired: bool = False
    count: int = field(init=False)  # of panels
    height: int = field(init=False)  # the floats that a column takes
    padded: int = field(init=False)  # the columns in whole vectors
    size: int = field(init=False)  # the floats that the packed matrix takes

    def __post_init__(self) -> None:
        self.count = ceil_div(self.columns, self.panel)
        self.height = 1 + ceil_div(self.depth, 2) if self.half else self.depth
        self.padded = self.machine.padded(self.columns)
        self.size = self.height * self.padded
        if self.paired:
            self.size += self.machine.padded(self.depth) + 2 * self.padded

    @staticmethod
    def of(machine: Machine, depth: int, columns: int, half: bool = False, paired: bool = False) -> Panels:
        """Panels as even as can be, since a narrow one is slow."""
        vectors = machine.vectors(columns)
        count = ceil_div(vectors, machine.panel_vectors)
        return Panels(machine, depth, columns, ceil_div(vectors, count) * machine.lanes, half, paired)

    def room(self, rows: int) -> int:
        """The floats of scratch for that many staged rows of the input: `staged_size` in `gemm.h`."""
        staged = self.half or self.paired
        return CACHE_LINE_FLOATS + rows * odd_lines(self.height + CACHE_LINE_FLOATS) if staged else 0

    def named(self, algorithm: str) -> str:
        return f"{algorithm} in pairs" if self.paired else named(algorithm, self.half)

    @property
    def stays_cached(self) -> bool:
        return not roughly_less(self.machine.cache // 4, 4 * self.size)

    def arguments(self, data: View, streamed: bool = True, rows: int = LONG_BLOCK_ROWS) -> dict[str, Any]:
        shape = {"depth": self.depth, "columns": self.columns, "panel": self.panel, "half": self.half}
        block_bytes = _most_bytes(self.machine) if self.half else _block_bytes(self.machine)
        depth_block, scales = self._depth_block(block_bytes), None
        if self.paired:
            depth_block = if_less(rows, LONG_BLOCK_ROWS, depth_block, self._depth_block(_most_bytes(self.machine)))
            scales, data = data, self._after_scales(data)
        return {"data": data, "scales": scales, **shape, "depth_block": depth_block, "streamed": streamed}

    def _depth_block(self, block_bytes: int) -> int:
        steps = ceil_div(self.height, ceil_div(self.height * self.panel * 4, block_bytes))
        return round_up(steps, GROUP) if self.paired else steps

    def _after_scales(self, data: View) -> View:
        """The scales of pairs come first, so that the layer before prefetches them."""
        return data.slice(0, self.size - self.depth * self.padded, None)

    def fill(self, script: Script, w: View, packed: View, batch_rank: int = 0) -> None:
        """Pack `w`, which is [batch axes, depth axes, columns], as one matrix after the other."""
        if self.half:
            matrices, floats = math.prod(w.shape[:batch_rank]), replace(self, half=False)
            unrounded = View.empty((matrices * floats.size,))
            floats.fill(script, w, unrounded, batch_rank)
            floats.to_halves(script, unrounded, packed, matrices)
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
            y=self._after_scales(packed) if self.paired else packed,
            depth=self.depth,
            columns=self.columns,
            padded=self.padded,
            panel=self.panel,
            column_stride=w.strides[-1],
            items_per_panel=per_panel,
            rows=rows,
            **strides,
        )
        if self.paired:
            matrix = self.arguments(packed)
            script.call("balance", 1, 0, w=matrix, y=matrix["data"], scales=packed)

    def to_halves(self, script: Script, floats: View, halves: View, matrices: int) -> None:
        """Convert matrices of this layout that follow each other."""
        work = matrices * self.machine.vectors(self.size) * PASS_COST
        items, operands = matrices * self.count, {"w": self.arguments(floats), "y": halves}
        if script.machine is self.machine:
            script.call("narrow", items, work, **operands)
        else:
            script.call(
                "narrow_foreign", items, work, padded=self.padded, float16=self.machine.isa == "neon", **operands
            )


def _most_bytes(machine: Machine) -> int:
    """A block of weights and the one being prefetched fill at most a quarter of the second-level cache."""
    return machine.cache // 8


def _block_bytes(machine: Machine) -> int:
    """The widest vectors read weights about as fast as the second-level cache gives them.

    So there a block is kept in the first-level cache, if that leaves it long enough. Halves gain more from a
    longer one.
    """
    most, nearby = _most_bytes(machine), machine.first_cache * 2 // 3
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


def pack(b: Builder, w: View, batch_rank: int = 0, half: bool = False, paired: bool = False) -> Matrices:
    """`w` is [batch axes, depth axes, columns]. A batch axis of one element broadcasts. Pairs take no batch."""
    batch = w.shape[:batch_rank]
    layout = Panels.of(b.machine, math.prod(w.shape[batch_rank:-1]), w.shape[-1], half, paired)
    size = math.prod(batch) * layout.size
    form = ("panels", batch_rank, half, paired)
    data = b.prepare([w], form, size, lambda script, data: layout.fill(script, w, data, batch_rank))
    if not batch:
        return Matrices(layout, data)
    strides = _row_major(batch, layout.size)
    return Matrices(layout, data, tuple(stride if n > 1 else 0 for n, stride in zip(batch, strides, strict=True)))


def odd_lines(floats: int) -> int:
    """Rounded up to an odd number of cache lines. Data that far apart does not compete for the same cache sets."""
    return (ceil_div(floats, CACHE_LINE_FLOATS) // 2 * 2 + 1) * CACHE_LINE_FLOATS
