"""Pooling and resizing."""

from __future__ import annotations

from mnnconv.ir import Node, ops
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.epilogue import Epilogue, layer_step
from mnnconv.runtime.gpu.windows import image, pair, sliding
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.resize import resize_taps
from mnnconv.runtime.planning.view import View


def sampling(flow: Dataflow, node: Node) -> Step[Builder]:
    return layer_step(
        fuse_epilogue(flow, node, channels=1, residual=True), _pool if isinstance(node.op, ops.Pool) else _resize
    )


def _images(layer: FusedOp, b: Builder) -> tuple[View, View]:
    return vec4.readable(b, image(b[layer.node.inputs[0]].move(1, -1))), image(b.vec4_output(layer.output, 1))


def _pool(layer: FusedOp, b: Builder) -> str:
    op, sizes = layer.node.op, layer.node.inputs[0].type.sizes[2:]
    assert isinstance(op, ops.Pool)
    x, y = _images(layer, b)
    margins = op.explicit_pads(sizes, op.window) if op.count_pads else [(0, 0)] * len(sizes)
    ends = [size + after for size, (_, after) in zip(sizes, margins, strict=True)]
    counted = (*pair([-before for before, _ in margins], 0), *pair(ends))
    arguments = sliding(op, x, op.window) | Epilogue.of(b, layer, channels=1).for_image(b, y)
    b.launch_tuned("images.pool", (vec4.count(y),), x=x, average=op.kind == "average", counted=counted, **arguments)
    return f"{op.kind} pool"


def _resize(layer: FusedOp, b: Builder) -> str:
    op = layer.node.op
    assert isinstance(op, ops.Resize)
    x, y = _images(layer, b)
    down, across = (0, 1) if layer.output.rank == 4 else (None, 0)
    (line_cells, line_weights), (pixel_cells, pixel_weights) = (
        resize_taps(layer.node, axis) for axis in (down, across)
    )
    tables = {
        "taps": [line_cells.shape[1], pixel_cells.shape[1]],
        "line_cells": line_cells,
        "line_weights": line_weights,
        "pixel_cells": pixel_cells,
        "pixel_weights": pixel_weights,
    }
    arguments = tables | Epilogue.of(b, layer, channels=1).for_image(b, y)
    b.launch_tuned("images.resize", (vec4.count(y),), x=x, x_spacing=x.strides[:3], **arguments)
    return f"{op.mode} resize"
