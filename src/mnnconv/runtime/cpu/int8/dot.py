"""A dense layer on one row of floats whose weights are int8, as a classifier's last layer often is."""

from __future__ import annotations

from functools import partial

import numpy as np

from mnnconv.ir import Const, Node, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.dense import MIN_DOT_DEPTH
from mnnconv.runtime.cpu.int8.weights import Weights
from mnnconv.runtime.planning.fusion import NO_CLIP
from mnnconv.runtime.planning.layout import dense


def can_dot(node: Node) -> bool:
    """Whether this is a dense layer, or a convolution of one pixel, whose weights alone are int8."""
    if not isinstance(node.op, ops.Dense | ops.Conv) or not isinstance(node.inputs[1].op, ops.Dequantize):
        return False
    x, w, bias = node.inputs
    (_, depth, *kernel), weights = w.type.sizes, Weights.of(w, 0)
    if weights is None or not weights.symmetric or isinstance(x.op, ops.Dequantize) or not isinstance(bias, Const):
        return False
    pointwise = isinstance(node.op, ops.Dense) or not np.any(node.op.explicit_pads(x.type.sizes[2:], kernel))
    return pointwise and depth >= MIN_DOT_DEPTH and x.type.size == depth


def step(flow: Dataflow, node: Node) -> Step:
    return Step([node], partial(_emit, node))


def _emit(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Dense | ops.Conv)
    x, w, bias = node.inputs
    integers, scale, _ = w.inputs
    (outputs, depth), clip = w.type.sizes[:2], node.op.act or NO_CLIP
    b.call(
        "int8_dot",
        outputs,
        outputs * b.machine.vectors(depth),
        x=dense(b, b[x]),
        w=dense(b, b[integers]),
        scale=dense(b, b[scale].broadcast((outputs,))),
        bias=dense(b, b[bias]),
        depth=depth,
        y=b.dense_output(node.output),
        low=clip.low,
        high=clip.high,
    )
    return "dot with int8 weights"
