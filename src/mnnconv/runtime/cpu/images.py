"""Pooling and resizing. Their kernels take two axes; both ops are separable, so more axes take more passes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mnnconv.ir import F32, Node, channels_last, ops
from mnnconv.ir.symbolic import hints
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.windows import spacing
from mnnconv.runtime.planning.layout import adjacent, dense
from mnnconv.runtime.planning.resize import resize_taps
from mnnconv.runtime.planning.view import Sizes, View

# One pass: input and output as [images, lines, pixels, channels], and the op's axes that are its lines and its pixels.
Pass = tuple[View, View, int | None, int | None]


def _passes(b: Builder, node: Node) -> Iterator[Pass]:
    x = adjacent(b, b[node.inputs[0]].move(1, -1))
    y = b.output(node.output, channels_last(x.rank)).move(1, -1)
    last = x.rank - 3
    if last == 0:
        yield x.unsqueeze(1), y.unsqueeze(1), None, 0
        return
    for axis in range(last - 1):
        x = dense(b, x)
        target = View.empty((*y.shape[: axis + 2], *x.shape[axis + 2 :]))
        yield _folded(x, axis + 1, 1).unsqueeze(1), _folded(target, axis + 1, 1).unsqueeze(1), None, axis
        x = target
    yield _folded(x, last, 2), _folded(y, last, 2), last - 1, last


def _planar_passes(b: Builder, node: Node) -> Iterator[Pass]:
    """For an image with too few channels to fill a vector: a pass along each axis, with the other one as channels."""
    x, y = b[node.inputs[0]].move(3, 1), b.dense_output(node.output)
    wide = View.empty((x.shape[0], y.shape[3], *x.shape[2:]))
    yield _folded(dense(b, x), 1, 1).unsqueeze(2), _folded(wide, 1, 1).unsqueeze(2), 1, None
    yield _folded(dense(b, wide.move(1, 3)), 2, 1).unsqueeze(2), _folded(y, 2, 1).unsqueeze(2), 0, None


def _folded(x: View, first: int, count: int) -> View:
    """Keep `count` axes from `first` on. The axes before them are merged into one, and so are those after."""
    end = first + count
    folded = x.reshape((math.prod(x.shape[:first]), *x.shape[first:end], math.prod(x.shape[end:])))
    assert folded is not None
    return folded


def image_arguments(x: View, y: View) -> dict[str, Any]:
    return {"x": x, "x_spacing": spacing(x), "y": y, "y_spacing": spacing(y), "channels": y.shape[-1]}


def pool_axis(op: ops.Pool, name: str, axis: int | None, inputs: Sizes, outputs: Sizes) -> dict[str, Any]:
    """A C `window` under `name`, and for an average the counts of cells. The sizes are those of the spatial axes."""
    if axis is None:
        size, stride, dilation, (before, after), length, count = 1, 1, 1, (0, 0), 1, 1
    else:
        size, stride, dilation = op.window[axis], op.strides[axis], op.dilations[axis]
        (before, after), length, count = op.explicit_pads(inputs, op.window)[axis], inputs[axis], outputs[axis]
    window = {"size": size, "stride": stride, "dilation": dilation, "pad": before, "input": length, "output": count}
    if op.kind == "max":
        return {name: window}
    low, high = (0, before + length + after) if op.count_pads else (before, before + length)
    counts = View.table([count], F32, cell_counts, count, size, stride, dilation, low, high)
    return {name: window, f"{name}_counts": counts}


def cell_counts(windows: int, size: int, stride: int, dilation: int, low: int, high: int) -> np.ndarray:
    """For each window along a padded axis, how many of its cells lie from `low` up to `high`."""
    cells = np.add.outer(np.arange(windows) * stride, np.arange(size) * dilation)
    return ((cells >= low) & (cells < high)).sum(1, F32)


def pool(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.Pool)
    sizes = node.inputs[0].type.sizes[2:], node.types[0].sizes[2:]
    for x, y, down, across in _passes(b, node):
        work = y.size // y.shape[-1] * b.machine.vectors(y.shape[-1]) * 2 * math.prod(op.window)
        windows = pool_axis(op, "down", down, *sizes) | pool_axis(op, "across", across, *sizes)
        b.call("pool", y.shape[0] * y.shape[1], work, **image_arguments(x, y), **windows)
    return f"{op.kind} pool"


def resize(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.Resize)
    source = node.inputs[0]

    def describe(name: str, axis: int | None) -> dict[str, Any]:
        cells, weights = resize_taps(node, axis)
        return {f"{name}_taps": cells.shape[1], f"{name}_cells": cells, f"{name}_weights": weights}

    few_channels = source.rank == 4 and 2 * source.type.sizes[1] <= b.machine.lanes
    grows = math.prod(hints(node.types[0].sizes)) > 2 * math.prod(hints(source.type.sizes))
    for x, y, down, across in (_planar_passes if few_channels and grows else _passes)(b, node):
        taps = describe("down", down) | describe("across", across)
        work = y.size // y.shape[-1] * b.machine.vectors(y.shape[-1]) * (4 + taps["down_taps"] * taps["across_taps"])
        b.call(
            "resize",
            y.shape[0] * y.shape[1],
            work,
            **image_arguments(x, y),
            lines=y.shape[1],
            columns=y.shape[2],
            **taps,
        )
    return f"{op.mode} resize"
