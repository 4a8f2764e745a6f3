"""Calling the product of bytes on a view of what each output reads."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from mnnconv.ir import U8
from mnnconv.ir.symbolic import ceil_div, clamp, maximum, minimum
from mnnconv.runtime.cpu import gemm, packing
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.int8.weights import OCTET, QUAD, Weights
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.planning.view import View, merge_axes

ROW_UNIT = 24  # as in convolve.c
INTP = np.dtype(np.intp)

Loops = tuple[tuple[int, int], ...]


def emit(b: Builder, x: View, w: Weights, y: View, groups: int, settings: dict[str, Any]) -> None:
    """`x` is [the axes of `y` but the last, kernel positions, channels].

    Groups narrower than a vector are bundled, with zero weights between them, until they fill one.
    """
    machine, outer = b.machine, y.rank - 1
    bundle = max(n for n in range(1, max(1, machine.lanes * groups // y.shape[-1]) + 1) if groups % n == 0)
    groups //= bundle
    columns, inputs = y.shape[-1] // groups, x.shape[-1] // groups

    window = x.slice(-1, 0, inputs).transpose(range(outer, x.rank))
    order = window.order
    unit = OCTET if machine.multiplies_octets else QUAD
    run, loops = _cover(window.transpose(order), unit)

    def arrange(steps: np.ndarray) -> np.ndarray:
        steps = np.moveaxis(steps, 1, -1)
        if bundle > 1:
            members = np.arange(len(steps)) // (columns // bundle) % bundle
            own = np.equal.outer(members, np.arange(inputs) // steps.shape[-1])
            steps = np.tile(steps, bundle) * own.reshape(len(steps), *[1] * (steps.ndim - 2), inputs)
        return steps.transpose(0, *(1 + axis for axis in order)).reshape(groups, columns, -1, run)

    form, panels = ("quads", groups, bundle, order, run), partial(packing.Panels.of, machine, columns=columns)
    layout, packed, places = w.pack(
        b, form, arrange, math.prod(extent for extent, _ in loops), panels, wide=not machine.dots_bytes, unit=unit
    )
    x = _with_room(b, x, -run % unit) if machine.dots_bytes else _widened(b, x)
    offsets = View.table([layout.depth], INTP, _depth_offsets, loops, places.tobytes(), not machine.dots_bytes, unit)

    pixels, strides, rows = nest(merge_axes(x.shape[:outer], x.strides[:outer]) or [[1, 0]], "x_pixel_strides")
    row_quads = clamp(x.buffer.size // QUAD // (rows * groups), 1, layout.depth)  # windows overlap
    blocks, panels_first = gemm.blocking(layout, rows, groups, row_quads)
    units = ceil_div(rows, ROW_UNIT)
    blocks = minimum(blocks, units)
    residual = settings.get("residual")
    b.call(
        "int8_convolve",
        groups * blocks * layout.count,
        groups * maximum(rows, 4) * (layout.depth + 4) * machine.vectors(columns) // 2,
        scratch=8 * ROW_UNIT * ceil_div(units, blocks),
        x=x,
        depth_offsets=offsets,
        pixels=pixels,
        x_group_stride=inputs * x.strides[-1],
        w=packed,
        depth=layout.depth,
        columns=columns,
        panel=layout.panel,
        streamed=not layout.stays_cached or groups > 1,
        residual_stride=residual and residual.pitch,
        y=y,
        y_stride=y.pitch,
        rows=rows,
        row_blocks=blocks,
        panels_first=panels_first,
        **strides,
        **settings,
    )
    if residual:
        b.allow_in_place(residual, y)


def _cover(window: View, unit: int) -> tuple[int, Loops]:
    """The length of the runs of adjacent bytes in a window, and the loops over the quads or octets that cover them."""
    loops = merge_axes(window.shape, window.strides)
    run = loops.pop(0)[0] if loops and loops[0][1] == 1 else 1
    return run, ((ceil_div(run, unit), unit), *((extent, stride) for extent, stride in loops))


def _depth_offsets(loops: Loops, places: bytes, wide: bool, unit: int) -> np.ndarray:
    """Where the input lies for each quad of the weights. `places` are those of `Weights.pack`."""
    offsets = gemm.list_offsets(loops).astype(INTP)[np.frombuffer(places, INTP)]
    if wide:
        return np.add.outer(2 * offsets, [0, QUAD]).ravel()
    return np.add.outer(offsets, range(0, unit, QUAD)).ravel()


def _extent(x: View) -> View:
    """Its buffer from the first byte that a view reads to the last."""
    reaches = [(size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return x.view([1 + sum(map(abs, reaches))], [1], sum(min(reach, 0) for reach in reaches))


def _with_room(b: Builder, x: View, spare: int) -> View:
    """The same view, in a buffer that goes on for `spare` bytes after it."""
    extent = _extent(x)
    if extent.offset + extent.size + spare <= x.buffer.size:
        return x
    copy = View.empty([extent.size + spare], dtype=x.dtype)
    b.copy(extent, copy.slice(0, 0, extent.size))
    return copy.view(x.shape, x.strides, x.offset - extent.offset)


def _widened(b: Builder, x: View) -> View:
    """A view of the first byte of each element of a 16-bit copy, with room for a quad to overhang."""
    extent = _extent(x)
    copy = View.empty([2 * (extent.size + QUAD - 1)], dtype=U8)
    b.call("int8_widen", extent.size, b.machine.vectors(extent.size), x=extent, y=copy)
    return copy.view(x.shape, [2 * stride for stride in x.strides], 2 * (x.offset - extent.offset))
