"""A dense layer on one row of floats whose weights are int8, as a classifier's last layer often is."""

from __future__ import annotations

from functools import partial

from mnnconv.ir import Const, Node, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dense import MIN_DOT_DEPTH
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.int8.weights import Weights
from mnnconv.runtime.planning.layer import NO_CLIP
from mnnconv.runtime.planning.views import adjacent, dense


def can_dot(node: Node) -> bool:
    """Its other inputs need no Dequantize, so that nothing is asked of one but the weights' integers."""
    if not isinstance(node.op, ops.Dense):
        return False
    x, w, bias = node.inputs
    weights, depth = Weights.of(w, 0), w.type.sizes[1]
    one_row = x.type.size == depth >= MIN_DOT_DEPTH and not isinstance(x.op, ops.Dequantize)
    return one_row and isinstance(bias, Const) and weights is not None and weights.symmetric


def step(flow: Flow, node: Node) -> Step:
    return Step([node], partial(_emit, node))


def _emit(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Dense)
    x, w, bias = node.inputs
    integers, scale, _ = w.inputs
    (outputs, depth), clip = w.type.sizes, node.op.act or NO_CLIP
    b.call(
        "int8_dot",
        outputs,
        outputs * b.machine.vectors(depth),
        x=adjacent(b, b[x]),
        w=dense(b, b[integers]),
        scale=dense(b, b[scale].broadcast((outputs,))),
        bias=dense(b, b[bias]),
        depth=depth,
        y=b.output(node.output, range(x.rank)),
        low=clip.low,
        high=clip.high,
    )
    return "dot with int8 weights"
