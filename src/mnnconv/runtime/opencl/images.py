"""Pooling and resizing."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import F32, I32, Node, ops
from mnnconv.runtime.opencl import quads
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.epilogue import Epilogue, layer_step
from mnnconv.runtime.opencl.windows import image, pair, sliding
from mnnconv.runtime.planning.flow import Flow, Step
from mnnconv.runtime.planning.layer import Layer, follow
from mnnconv.runtime.planning.tensor import Tensor


def sampling(flow: Flow, node: Node) -> Step[Builder]:
    return layer_step(
        follow(flow, node, channels=1, residual=True), _pool if isinstance(node.op, ops.Pool) else _resize
    )


def _images(layer: Layer, b: Builder) -> tuple[Tensor, Tensor]:
    return quads.readable(b, image(b[layer.node.inputs[0]].move(1, -1))), image(b.quad_output(layer.output, 1))


def _pool(layer: Layer, b: Builder) -> str:
    op, sizes = layer.node.op, layer.node.inputs[0].type.sizes[2:]
    assert isinstance(op, ops.Pool)
    x, y = _images(layer, b)
    margins = op.explicit_pads(sizes, op.window) if op.count_pads else [(0, 0)] * len(sizes)
    ends = [size + after for size, (_, after) in zip(sizes, margins, strict=True)]
    counted = (*pair([-before for before, _ in margins], 0), *pair(ends))
    arguments = sliding(op, x, op.window) | Epilogue.of(b, layer, channels=1).for_image(b, y)
    b.spread("images.pool", (quads.count(y),), x=x, average=op.kind == "average", counted=counted, **arguments)
    return f"{op.kind} pool"


def _resize(layer: Layer, b: Builder) -> str:
    op, (source, target) = layer.node.op, layer.node.inputs
    assert isinstance(op, ops.Resize)
    x, y = _images(layer, b)
    axes = [(np.zeros((1, 1), I32), np.ones((1, 1), F32)), *map(op.taps, source.type.sizes[2:], target.items)][-2:]
    cells, weights = (Tensor.of(np.concatenate(tables, axis=None)) for tables in zip(*axes, strict=True))
    tables = {"taps": [table.shape[1] for table, _ in axes], "cells": cells, "weights": weights}
    arguments = tables | Epilogue.of(b, layer, channels=1).for_image(b, y)
    b.spread("images.resize", (quads.count(y),), x=x, x_spacing=x.strides[:3], **arguments)
    return f"{op.mode} resize"
